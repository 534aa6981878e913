"""Interrupts a tool's asyncio task: at a safe point while it runs, and by a cancel while it waits."""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from quiesce.cancellation import stacks
from quiesce.cancellation.thread_interrupt import InterruptibleThread

# A library's short awaits are internal steps, such as returning a connection to a pool, which a cancel can leak. Its
# long awaits are where its own timeouts expire, so it handles cancellation there.
LONG_AWAIT_SECONDS = 0.1

type TaskFactory = Callable[..., asyncio.Future[Any]]


class InterruptibleTask:
    """One coroutine of a tool. Every method but `arm` must be called on its event loop."""

    task: asyncio.Future[Any]

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], thread: InterruptibleThread, parent: InterruptibleTask | None
    ) -> None:
        self.coroutine, self.thread, self.parent = coroutine, thread, parent
        self.has_aborted_request = False  # it was cancelled inside a library call
        self._suspended_at = time.monotonic()
        self._was_cancelled = False

    @types.coroutine
    def run_steps(self, wrap_factory: Callable[[Any, InterruptibleTask], TaskFactory]) -> Generator[Any, Any, Any]:
        """Await the coroutine one step at a time. During a step, the loop's task factory is that of `wrap_factory`."""
        loop, coroutine, thread = asyncio.get_running_loop(), self.coroutine, self.thread
        step: Callable[[Any], Any] = coroutine.send
        value: Any = None
        while True:
            if thread.is_armed:  # a frame that is resumed by `throw` has no entry event
                thread.instrument(stacks.get_await_stack(coroutine)[0])
            factory = loop.get_task_factory()
            loop.set_task_factory(wrap_factory(factory, self))
            try:
                awaited = thread.run(step, value)
            except StopIteration as stop_iteration:
                return stop_iteration.value
            finally:
                loop.set_task_factory(factory)
            self._suspended_at = time.monotonic()
            try:
                step, value = coroutine.send, (yield awaited)
            except GeneratorExit:
                raise
            except BaseException as error:
                step, value = coroutine.throw, error
                if isinstance(error, asyncio.CancelledError) and self.classify_await() == "library":
                    self.has_aborted_request = True

    def classify_await(self) -> str:
        return stacks.classify_await(self.coroutine, self.thread.own_code)

    def cancel_if_safe(self, deadline: float, *, awaits_reply: bool) -> None:
        """Cancel the task if it can unwind from the await that it is suspended in.

        Args:
            deadline: The monotonic time after which a library call is cancelled even if its awaits are short.
            awaits_reply: Whether a library call is allowed to complete, because its request may be in flight.
        """
        if self.task.done():
            return
        now, kind = time.monotonic(), self.classify_await()
        protection = self.thread.find_protection(stacks.get_await_stack(self.coroutine)[0])
        if protection is not None and not self.thread.is_grace_period_expired(protection):
            return
        if kind == "library exit" or (kind == "library" and protection and protection.kind == "cleanup"):
            return
        if kind == "library":
            is_long = now > self._suspended_at + LONG_AWAIT_SECONDS or now > deadline
            if awaits_reply or not is_long or self._was_cancelled:  # a second cancel would hit the library's cleanup
                return
        self._was_cancelled = True
        self.thread.record_interrupt(protection)
        self.has_aborted_request |= kind == "library"
        waiter = getattr(self.task, "_fut_waiter", None)
        if waiter is not None and self.thread.own_code.has_frame(stacks.get_await_stack(self.coroutine)[0][0]):
            self._cancel_without_waiter(waiter)
        else:
            self.task.cancel()

    def _cancel_without_waiter(self, waiter: Any) -> None:
        """Cancel the task but not the future or task `waiter` that it awaits, which may be the host's."""
        loop = self.task.get_loop()
        (cancelled := loop.create_future()).cancel()
        for wakeup_callback, context in waiter._callbacks or ():
            if getattr(wakeup_callback, "__self__", None) is self.task:
                waiter.remove_done_callback(wakeup_callback)
                loop.call_soon(wakeup_callback, cancelled, context=context)
