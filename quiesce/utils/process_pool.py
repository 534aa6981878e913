"""A pool of worker processes, for functions that hold the GIL or can't be interrupted.

The worker of a cancelled call is killed. An idle worker holds no run state, and exits when its agent closes, when
this process exits, or after `idle_seconds`.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from quiesce.errors import QuiesceError, ToolError, describe_error
from quiesce.utils.child_process import exit_with_parent, kill_child, open_reply_stream, spawn_child
from quiesce.utils.concurrency import run_in_thread, start_thread

_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()


@dataclass
class _Job:
    child: subprocess.Popen[bytes] | None = None
    is_cancelled: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def cancel(self) -> None:
        with self.lock:
            self.is_cancelled = True
            if self.child is not None:
                self.child.kill()


class ProcessPool:
    def __init__(
        self, module: str, max_workers: int, idle_seconds: float, memory: int = resource.RLIM_INFINITY
    ) -> None:
        self._module, self._memory_limit = module, memory
        self._max_workers, self._idle_seconds = max_workers, idle_seconds
        self._reset_state()
        _pools.add(self)

    def _reset_state(self) -> None:
        self._semaphore = threading.Semaphore(self._max_workers)
        self._idle_workers: list[tuple[subprocess.Popen[bytes], float]] = []
        self._spawn_lock = threading.Lock()

    def _acquire_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while True:
                child, idle_since = self._idle_workers.pop()
                if time.monotonic() - idle_since < self._idle_seconds - 2 and child.poll() is None:
                    return child
                kill_child(child)
        arguments = self._module, os.getpid(), self._idle_seconds, self._memory_limit
        return spawn_child(f"{__name__}:serve_requests", *arguments, stderr=subprocess.DEVNULL)

    def warm_up(self) -> None:
        """Start a worker in the background unless one is idle."""

        def start_worker() -> None:
            with self._spawn_lock:
                if not self._idle_workers and self._semaphore.acquire(blocking=False):
                    try:
                        self._idle_workers.append((self._acquire_worker(), time.monotonic()))
                    finally:
                        self._semaphore.release()

        if not self._idle_workers:
            start_thread(start_worker)

    async def call(self, function_name: str, *args: Any, seconds: int) -> Any:
        """Call `function_name` of the pool's module with a timeout of `seconds`. Raises `ToolError` on any failure."""
        job = _Job()
        try:
            return await run_in_thread(self._send_request, job, (function_name, args, seconds))
        finally:
            job.cancel()

    def _send_request(self, job: _Job, request: tuple[str, Any, int]) -> Any:
        with self._semaphore:
            if job.is_cancelled:
                return None
            with self._spawn_lock:
                child = self._acquire_worker()
            with job.lock:
                job.child = child
            assert child.stdin and child.stdout
            try:
                if job.is_cancelled:
                    raise EOFError
                pickle.dump(request, child.stdin)
                child.stdin.flush()
                value, failure = pickle.load(child.stdout)
            except OSError, EOFError, pickle.UnpicklingError:
                timed_out = kill_child(child) == -signal.SIGALRM
                raise ToolError(f"It took over {request[2]} s." if timed_out else "It crashed the reader.") from None
            with job.lock:
                job.child = None
                kill_child(child) if job.is_cancelled else self._idle_workers.append((child, time.monotonic()))
        if failure is not None:
            raise ToolError(failure)
        return value

    def close_idle_workers(self) -> None:
        with self._spawn_lock, suppress(IndexError):
            while True:
                kill_child(self._idle_workers.pop()[0])


def close_idle_workers() -> None:
    for pool in list(_pools):
        pool.close_idle_workers()


def _reset_after_fork() -> None:
    for pool in _pools:
        pool._reset_state()


os.register_at_fork(after_in_child=_reset_after_fork)


def serve_requests(module: str, parent_pid: int, idle_seconds: float, memory_limit: int) -> None:
    exit_with_parent(parent_pid)
    reply_stream = open_reply_stream()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    functions = import_module(module)
    reply: tuple[Any, str | None]
    while True:
        signal.alarm(int(idle_seconds))  # the signal ends the process, even inside native code
        function_name, args, timeout_seconds = pickle.load(sys.stdin.buffer)
        signal.alarm(timeout_seconds)
        try:
            reply = getattr(functions, function_name)(*args), None
        except MemoryError:
            reply = None, "It takes too much memory."
        except Exception as error:
            reply = None, str(error) if isinstance(error, QuiesceError) else f"{describe_error(error).rstrip('.')}."
        pickle.dump(reply, reply_stream)
        reply_stream.flush()
        del args, reply
