"""Interrupts a tool's code on a thread, at safe points only.

Nothing is raised asynchronously. While a thread is armed, `sys.monitoring` calls back at the safe points of its own
code, and the callback raises on that thread. Library frames run until they return.
"""

import asyncio
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from quiesce.cancellation import stacks
from quiesce.cancellation.safe_points import find_safe_points
from quiesce.cancellation.stacks import OwnCode, Protection

LATE_CLEANUP_SECONDS = 0.5  # for a cleanup clause that starts after the deadline, when a library call returns
_EVENTS = sys.monitoring.events
_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # the first two are reserved for no debugger, profiler or coverage tool

_running_threads: dict[int, InterruptibleThread] = {}  # by thread id


class ToolInterrupt(asyncio.CancelledError):
    """Raised in a tool to stop it. If the tool catches it, it is raised again at the next safe point."""


class _Monitor:
    """Keeps `sys.monitoring` events on while any thread is armed, so that they cost nothing otherwise."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tool_id: int | None = None
        self._armed: set[InterruptibleThread] = set()
        self._instrumented: dict[int, CodeType] = {}

    def add(self, thread: InterruptibleThread) -> None:
        with self._lock:
            if self._tool_id is None:
                self._tool_id = next(
                    (tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None
                )
                if self._tool_id is None:  # the receipt names the tool as not stopped
                    return
                sys.monitoring.use_tool_id(self._tool_id, "quiesce")
                sys.monitoring.register_callback(self._tool_id, _EVENTS.INSTRUCTION, _on_instruction)
                sys.monitoring.register_callback(self._tool_id, _EVENTS.PY_START, _on_frame_entry)
                sys.monitoring.register_callback(self._tool_id, _EVENTS.PY_RESUME, _on_frame_entry)
            self._armed.add(thread)
            sys.monitoring.set_events(self._tool_id, _EVENTS.PY_START | _EVENTS.PY_RESUME)

    def instrument(self, code: CodeType) -> None:
        with self._lock:
            if self._tool_id is not None and self._armed and id(code) not in self._instrumented:
                self._instrumented[id(code)] = code
                sys.monitoring.set_local_events(self._tool_id, code, _EVENTS.INSTRUCTION)

    def discard(self, thread: InterruptibleThread) -> None:
        with self._lock:
            self._armed.discard(thread)
            if self._tool_id is not None and not self._armed:
                sys.monitoring.set_events(self._tool_id, 0)
                while self._instrumented:
                    sys.monitoring.set_local_events(self._tool_id, self._instrumented.popitem()[1], 0)

    def reset_after_fork(self) -> None:
        _running_threads.clear()
        self._lock = threading.RLock()
        self._armed.clear()


_monitor = _Monitor()
os.register_at_fork(after_in_child=_monitor.reset_after_fork)


def _on_frame_entry(code: CodeType, offset: int) -> object:
    path = code.co_filename
    if stacks.is_library_file(path) and not path.startswith(tuple(stacks.tool_packages)):
        return sys.monitoring.DISABLE
    if (thread := get_current_thread()) and thread.is_armed:
        thread.instrument([sys._getframe(1)])
    return None


def _on_instruction(code: CodeType, offset: int) -> object:
    if not find_safe_points(code).contains(offset):
        return sys.monitoring.DISABLE
    if (thread := get_current_thread()) and thread.is_armed:
        thread.check_safe_point(sys._getframe(1), offset)
    return None


def get_current_thread() -> InterruptibleThread | None:
    """Return the `InterruptibleThread` of the current thread, or None."""
    return _running_threads.get(threading.get_ident())


class InterruptibleThread:
    """A tool's code on one thread: a function, or the steps of one coroutine."""

    def __init__(self, own_code: OwnCode, *, is_cleanup: bool = False) -> None:
        """If `is_cleanup`, a cleanup clause started this code, and it has the same protection as that clause."""
        self.own_code = own_code
        self.is_armed = False
        self.was_interrupted = False
        self.interrupted_cleanup = ""  # the file and line at which a stalled cleanup clause was interrupted
        self.is_cleanup = is_cleanup
        self._is_closed = False
        self._thread_id = 0
        self._deadline = math.inf
        self._protected: tuple[int, float] = (0, 0.0)  # the id of the protecting frame, and the protection's start time
        self._wakeup = threading.Lock()
        self._wakeup.acquire()

    def run[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with `args` on this thread, with interrupts allowed."""
        self._thread_id = thread_id = threading.get_ident()
        outer, _running_threads[thread_id] = _running_threads.get(thread_id), self
        try:
            return function(*args)
        finally:
            self._thread_id = 0
            if outer is None:
                _running_threads.pop(thread_id, None)
            else:
                _running_threads[thread_id] = outer

    def close(self) -> None:
        """Disarm the thread. Call it once the code has finished."""
        self._is_closed = True
        if self.is_armed:
            _monitor.discard(self)

    def arm(self, deadline: float, suspended: Iterable[FrameType] = ()) -> None:
        """Enable interrupts at every safe point of the thread. Thread-safe.

        Args:
            deadline: The monotonic time after which protected code is interrupted where it stalls.
            suspended: The frames of a coroutine that is between two steps.
        """
        if self.is_armed:
            return
        self._deadline = deadline
        _monitor.add(self)
        self.is_armed = True
        self.instrument([*self.get_stack(), *suspended])
        if self._wakeup.locked():
            self._wakeup.release()
        if self._is_closed:
            _monitor.discard(self)

    def instrument(self, frames: Iterable[FrameType]) -> None:
        for frame in filter(self.own_code.has_frame, frames):
            _monitor.instrument(frame.f_code)

    def get_stack(self, frame: FrameType | None = None) -> list[FrameType]:
        """Return the frames from `frame` outward to `run`, or [] if `run` is not among them, as in a greenlet."""
        stack: list[FrameType] = []
        frame = frame or sys._current_frames().get(self._thread_id)
        while frame is not None:
            if frame.f_code is InterruptibleThread.run.__code__ and frame.f_locals.get("self") is self:
                return stack
            stack.append(frame)
            frame = frame.f_back
        return []

    def find_protection(self, stack: list[FrameType]) -> Protection | None:
        protection = stacks.find_protection(stack, self.own_code)
        return Protection("cleanup", stack[-1]) if stack and self.is_cleanup and not protection else protection

    def is_grace_period_expired(self, protection: Protection) -> bool:
        """Return whether the grace period of `protection` has expired. That of an import never expires."""
        now = time.monotonic()
        if self._protected[0] != id(protection.frame):
            self._protected = id(protection.frame), now
        return protection.kind != "import" and now > max(self._deadline, self._protected[1] + LATE_CLEANUP_SECONDS)

    def record_interrupt(self, protection: Protection | None) -> None:
        self.was_interrupted = True
        if protection and protection.kind == "cleanup" and not self.interrupted_cleanup:
            frame = protection.frame
            self.interrupted_cleanup = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    def check_safe_point(self, frame: FrameType, offset: int) -> None:
        """Raise `ToolInterrupt` at this safe point, unless protected code is making progress."""
        if not self.own_code.has_frame(frame) or not (stack := self.get_stack(frame)):
            return
        if protection := self.find_protection(stack):
            points = find_safe_points(frame.f_code)
            is_stalled = offset in points.while_loops or (protection.kind == "callback" and offset in points.for_loops)
            if not (self.is_grace_period_expired(protection) and is_stalled):
                return
        self.record_interrupt(protection)
        raise ToolInterrupt

    def check_wait(self) -> None:
        """Raise `ToolInterrupt` from a patched sleep or wait, unless a library or protected code is waiting."""
        if (
            self.is_armed
            and (stack := self.get_stack(sys._getframe()))
            and stacks.is_interruptible_wait(stack, self.own_code)
        ):
            protection = self.find_protection(stack)
            if protection is None or self.is_grace_period_expired(protection):
                self.record_interrupt(protection)
                raise ToolInterrupt

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until `check_wait` raises `ToolInterrupt`."""
        deadline = time.monotonic() + seconds
        while True:
            self.check_wait()
            if (remaining := deadline - time.monotonic()) <= 0:
                return
            self._wakeup.acquire(timeout=min(remaining, 0.02) if self.is_armed else remaining)

    def is_blocked(self) -> bool:
        """Return whether the thread is armed and blocked in a native sleep or lock before a safe point."""
        return self.is_armed and stacks.is_blocked_before_safe_point(self.get_stack(), self.own_code)
