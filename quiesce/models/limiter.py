"""A limit on concurrent model calls."""

import asyncio
import heapq
import itertools
import math
import threading
from concurrent.futures import Future


class ConcurrencyLimiter:
    """A priority semaphore. The oldest run acquires first, so a burst of new runs does not delay active ones."""

    def __init__(self) -> None:
        self.limit: float = math.inf
        self.active_count = 0
        self._waiters: list[tuple[float, int, Future[None]]] = []
        self._sequence = itertools.count()
        self._lock = threading.Lock()  # runs may be on several event loops

    @property
    def free_count(self) -> float:
        return max(0, self.limit - self.active_count)

    async def acquire(self, start_time: float) -> None:
        """Acquire a slot for a run that started at `start_time`."""
        with self._lock:
            if self.active_count < self.limit:
                self.active_count += 1
                return
            waiter: Future[None] = Future()
            heapq.heappush(self._waiters, (start_time, next(self._sequence), waiter))
        try:
            await asyncio.wrap_future(waiter)
        except asyncio.CancelledError:
            if not waiter.cancel():  # the slot was already granted
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            while self._waiters:
                if (waiter := heapq.heappop(self._waiters)[2]).set_running_or_notify_cancel():
                    waiter.set_result(None)
                    return
            self.active_count -= 1
