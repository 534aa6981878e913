"""Throttles routine work on a busy event loop, so that cancel requests and health checks keep a low latency.

The loop runs every ready callback before it polls its sockets again. Routine work therefore waits here, and
`WAITERS_PER_ITERATION` waiters are released per loop iteration. Urgent work bypasses the throttle.

A cancel also needs the database thread, which competes with the loop for the GIL after each statement. While that
thread's job is delayed, the loop sleeps between iterations.
"""

import asyncio
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

BUSY_THRESHOLD = 20  # the number of runs or streams up to which nothing is throttled
WAITERS_PER_ITERATION = 2
MAX_JOB_DELAY_SECONDS, YIELD_SECONDS = 0.02, 0.003

_waiter_queues: dict[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = {}
_job_submit_times: dict[int, float] = {}  # by thread id, the monotonic time when its current job was submitted
os.register_at_fork(after_in_child=_job_submit_times.clear)


@contextmanager
def prioritize_thread(submitted_at: float) -> Iterator[None]:
    """Make throttled loops yield the GIL if this thread's job, submitted at monotonic `submitted_at`, is delayed."""
    _job_submit_times[threading.get_ident()] = submitted_at
    try:
        yield
    finally:
        del _job_submit_times[threading.get_ident()]


def _release_waiters(loop: asyncio.AbstractEventLoop) -> None:
    waiters = _waiter_queues[loop]
    for _ in range(min(WAITERS_PER_ITERATION, len(waiters))):
        if not (waiter := waiters.popleft()).done():
            waiter.set_result(None)
    if not waiters:
        del _waiter_queues[loop]
    elif time.monotonic() - min(_job_submit_times.copy().values(), default=math.inf) > MAX_JOB_DELAY_SECONDS:
        loop.call_later(YIELD_SECONDS, _release_waiters, loop)
    else:
        loop.call_soon(_release_waiters, loop)


async def wait_for_throttle(active_count: int, abort_future: asyncio.Future[None] | None = None) -> None:
    """If `active_count` exceeds `BUSY_THRESHOLD`, wait in the loop's queue, or until `abort_future` is done."""
    if active_count <= BUSY_THRESHOLD:
        return
    if (loop := asyncio.get_running_loop()) not in _waiter_queues:
        _waiter_queues[loop] = deque()
        loop.call_soon(_release_waiters, loop)
    _waiter_queues[loop].append(waiter := loop.create_future())
    await (
        waiter if abort_future is None else asyncio.wait([waiter, abort_future], return_when=asyncio.FIRST_COMPLETED)
    )
