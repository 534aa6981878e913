"""`CancelScope`: one execution of a tool or a hook, with the threads, tasks and processes that it starts."""

import asyncio
import contextvars
import functools
import inspect
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quiesce.cancellation import isolation, processes, stacks
from quiesce.cancellation.stacks import OwnCode
from quiesce.cancellation.task_interrupt import InterruptibleTask, TaskFactory
from quiesce.cancellation.thread_interrupt import InterruptibleThread, get_current_thread
from quiesce.utils.concurrency import cancel_callbacks, detach_task, start_thread

# Each timeout is measured from the stop request.
IDLE_GRACE_SECONDS = 0.8  # for a worker thread to finish its item and wait for the next
COOPERATIVE_SECONDS = 1.0  # for a tool that reads `call.cancelled` to return by itself
CLEANUP_SECONDS = 1.6  # after which a cleanup clause is interrupted where it stalls
STOP_SECONDS = 1.8

current_scope: contextvars.ContextVar[CancelScope | None] = contextvars.ContextVar("quiesce_scope", default=None)
run_id_by_executor: weakref.WeakKeyDictionary[Any, str] = (
    weakref.WeakKeyDictionary()
)  # the run that created an executor


@contextmanager
def detach() -> Iterator[None]:
    """Exclude the threads, tasks and processes started in the `with` block from the current tool call.

    They belong to the host: Quiesce does not stop them when the call or its run ends. Outside a tool call or a hook,
    the block has no effect.
    """
    token = current_scope.set(None)
    tag = (
        os.environ.pop(processes.TAG_VARIABLE, None) if isolation.is_isolated else None
    )  # its children would inherit it
    try:
        yield
    finally:
        current_scope.reset(token)
        if tag is not None:
            os.environ[processes.TAG_VARIABLE] = tag


class ToolInterruptedError(Exception):
    """The result of `CancelScope.run` for a function that was stopped or timed out."""


@dataclass(eq=False)
class Child:
    """A thread, task or executor job of a scope. The optional fields that are set determine its kind."""

    description: str  # for the receipt; empty for the tool's own function
    thread: InterruptibleThread | None = None  # None for a job in another process or interpreter
    task: InterruptibleTask | None = None
    nested_task: InterruptibleTask | None = None  # of an `asyncio.run` on its thread
    future: Future[Any] | None = None  # of an executor's job
    is_host_job: bool = False  # the executor is the host's
    may_idle: bool = False  # it is a dedicated thread, which is not interrupted while it waits for work
    is_stopping: bool = False


class CancelScope:
    def __init__(self, tag: str, process_log: Path, own_code: OwnCode, *, awaits_replies: bool = False) -> None:
        """
        Args:
            tag: "RUN/CALL", or "RUN/HOOK-CALL", from their ids. It identifies the scope's processes.
            process_log: The file that lists those processes.
            own_code: The code in which an interrupt may be raised.
            awaits_replies: Whether an async library call is allowed to complete, until the timeout, after a stop.
        """
        self.tag, self.process_log, self.own_code = tag, process_log, own_code
        self.run_id = tag.partition("/")[0]
        self.call_id = processes.get_call_id(tag)
        self.is_hook = False
        self.is_cooperative = False
        self.is_closed = False  # its run has ended, so new threads, tasks and processes belong to the host
        self.process_count = 0
        self.deadline = math.inf
        self.stop_requested_at: float | None = None
        self.timed_out = False
        self.result: tuple[Any, BaseException | None] | None = None
        self.was_interrupted = False  # if True, a return value does not imply success
        self.has_aborted_request = False  # one of its requests was aborted, and may still arrive
        self.interrupted_cleanup = ""
        self.stopped: list[str] = []  # descriptions of the stopped children; an empty one is the function itself
        self._children: set[Child] = set()
        self._exempt_children: set[Child] = set()
        self._awaits_replies, self._reply_deadline = awaits_replies, 0.0
        self._was_in_flight = False  # when the stop was requested
        self._is_forced = False
        self._reaped_count = 0
        self._cancel_callbacks: set[Callable[[], Any]] = set()
        self._stop_lock = threading.RLock()
        self._loop = asyncio.get_running_loop()
        self._wakeup_future: asyncio.Future[None] = self._loop.create_future()

    async def run(
        self, function: Callable[[], Any], *, is_async: bool, seconds: float, context: contextvars.Context | None = None
    ) -> tuple[Any, BaseException | None]:
        """Run `function` in a copy of `context`, by default the current one, for at most `seconds`.

        Returns:
            (value, None) or (None, exception). The exception is `ToolInterruptedError` if `function` was stopped.
        """
        self.deadline = time.monotonic() + seconds
        self._reply_deadline = self.deadline if self._awaits_replies else 0.0
        context = contextvars.copy_context() if context is None else context.copy()
        context.run(current_scope.set, self)
        context.run(cancel_callbacks.set, self._cancel_callbacks)
        if is_async:
            self._start_task(function, context)
        else:
            arguments = self._run_function, function, self.add_thread("")
            thread = threading.Thread(target=context.run, args=arguments, name="quiesce-tool", daemon=True)
            contextvars.Context().run(thread.start)
        timer = self._loop.call_later(seconds, self.time_out)
        try:
            await self._wakeup_future
            if self._was_in_flight:
                await self.wait_stopped(STOP_SECONDS)
        except asyncio.CancelledError:
            self.stop()
            raise
        finally:
            timer.cancel()
            self.deadline = math.inf
        return self.get_result()

    def get_result(self) -> tuple[Any, BaseException | None]:
        """Return the current (value, exception) pair, as described in `run`."""
        if self.result is None or (self.result[1] is not None and self.was_interrupted):
            error = ToolInterruptedError()
            error.__context__ = self.result and self.result[1]
            while isinstance(error.__context__, asyncio.CancelledError):  # to what the tool was handling, if anything
                error.__context__ = error.__context__.__context__
            return None, error
        return self.result

    def _run_function(self, function: Callable[[], Any], child: Child) -> None:
        assert child.thread
        threading.current_thread()._daemonic = False  # type: ignore[attr-defined]  # or the tool's threads would inherit it
        try:
            value = child.thread.run(function)
        except BaseException as error:
            self._set_result(child, None, error)
            return
        if not inspect.isawaitable(value):
            self._set_result(child, value, None)
            return

        def start_task(context: contextvars.Context) -> None:  # for an async function behind a plain decorator
            self._start_task(lambda: value, context)
            self.remove_child(child)

        self._call_soon(start_task, contextvars.copy_context())

    def _start_task(self, function: Callable[[], Awaitable[Any]], context: contextvars.Context) -> None:
        async def await_function() -> Any:
            return await function()

        async def run_task() -> None:
            try:
                self._set_result(child, await task.run_steps(self._wrap_task_factory), None)
            except BaseException as error:
                self._set_result(child, None, error)
                if isinstance(error, KeyboardInterrupt):
                    raise

        child = self.add_thread("")
        assert child.thread
        task = InterruptibleTask(await_function(), child.thread, None)
        self._attach_task(child, task, self._loop.create_task(run_task(), context=context))

    def _set_result(self, child: Child, value: Any, error: BaseException | None) -> None:
        self.was_interrupted |= child.thread is not None and child.thread.was_interrupted
        self.has_aborted_request |= child.task is not None and child.task.has_aborted_request
        self.result = (value, error)
        self.remove_child(child)
        self._call_soon(self._wake_caller)

    def _wake_caller(self) -> None:
        if not self._wakeup_future.done():
            self._wakeup_future.set_result(None)

    def _call_soon(self, callback: Callable[..., None], *args: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())

    def add_thread(self, description: str, *, is_host_job: bool = False, may_idle: bool = False) -> Child:
        """Register code that is about to run on a thread. Call `remove_child` when it has finished."""
        creator = get_current_thread() if description else None
        protection = creator and creator.find_protection(creator.get_stack(sys._getframe()))
        is_cleanup = bool(description) and (self._is_forced or bool(protection and protection.kind == "cleanup"))
        thread = InterruptibleThread(self.own_code, is_cleanup=is_cleanup)
        return self.add_child(Child(description, thread, is_host_job=is_host_job, may_idle=may_idle))

    def add_child(self, child: Child) -> Child:
        self._children.add(child)
        if self._is_forced and not child.description:
            self._interrupt_child(child)
        elif self._is_forced:
            start_thread(self._supervise_children, [child])
        return child

    def remove_child(self, child: Child) -> None:
        """Unregister `child`, and record whether and where it was interrupted."""
        if child not in self._children:
            return
        self.has_aborted_request |= any(task and task.has_aborted_request for task in (child.task, child.nested_task))
        if child.thread is not None and child.thread.was_interrupted:
            self.was_interrupted |= self.result is None
            self.interrupted_cleanup = self.interrupted_cleanup or child.thread.interrupted_cleanup
            self.stopped.append(child.description)
        self._children.discard(child)
        if child.thread is not None:
            child.thread.close()

    def _attach_task(self, child: Child, task: InterruptibleTask, future: asyncio.Future[Any]) -> None:
        def on_done(future: asyncio.Future[Any]) -> None:
            if inspect.getcoroutinestate(task.coroutine) == inspect.CORO_CREATED:
                task.coroutine.close()
            if not child.description and self.result is None:  # it was cancelled before its first step
                self._set_result(child, None, asyncio.CancelledError())
            self.remove_child(child)

        task.task, child.task = future, task
        future.add_done_callback(on_done, context=contextvars.Context())

    def _wrap_task_factory(self, factory: Any, parent: InterruptibleTask) -> TaskFactory:
        """Return a task factory that adopts the tasks which the tool's own code creates or runs in."""
        task_factory = factory or (lambda loop, coroutine, **options: asyncio.Task(coroutine, loop=loop, **options))

        def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
            is_in_scope = current_scope.get() is self and not self.is_closed and inspect.iscoroutine(coroutine)
            if not is_in_scope or not (
                self.own_code.has_frame(coroutine.cr_frame) or self.own_code.is_caller(inspect.currentframe())
            ):
                future = task_factory(loop, coroutine, **options)
                if current_scope.get() is None:  # it is detached
                    detach_task(future)
                return future
            child = self.add_thread(f"the task {coroutine.__name__}")
            assert child.thread
            task = InterruptibleTask(coroutine, child.thread, parent)

            async def run_task() -> Any:
                return await task.run_steps(self._wrap_task_factory)

            self._attach_task(child, task, future := task_factory(loop, run_task(), **options))
            detach_task(future)
            return future

        return create_task

    def _list_children(self) -> list[Child]:
        """Return the children, the tool's function first. Tasks of a closed event loop are omitted."""
        children = (child for child in self._children.copy() if not (child.task and self._loop.is_closed()))
        return sorted(children, key=lambda child: child.description)

    @property
    def is_stop_requested(self) -> bool:
        return self.stop_requested_at is not None

    @property
    def is_forced(self) -> bool:
        """Whether interrupts are being delivered, in which case new children belong to cleanup code."""
        return self._is_forced

    @property
    def is_busy(self) -> bool:
        """Whether any child or unreaped process is still running."""
        return bool(self._children and self._list_children()) or self._has_unreaped_processes

    @property
    def _has_unreaped_processes(self) -> bool:
        return self._was_in_flight and self._reaped_count < self.process_count

    @property
    def is_unstopped(self) -> bool:
        """Whether a stop was requested, and a child or process that has to stop can still run."""
        return self.is_stop_requested and (self._has_unreaped_processes or bool(self.list_unstopped()))

    def list_unstopped(self) -> list[Child]:
        if self.stop_requested_at is None:
            return []
        is_recent_stop = time.monotonic() < self.stop_requested_at + 0.02  # a busy thread may be in a brief lock wait
        return [
            child
            for child in self._list_children()
            if child not in self._exempt_children
            and (is_recent_stop or not (child.thread and child.thread.is_blocked()))
        ]

    def list_running(self) -> list[str]:
        """Return descriptions of the children that keep running for the host."""
        children = self._list_children()
        running = (child for child in children if not self.is_stop_requested or child in self._exempt_children)
        return [child.description for child in running if child.description]

    def pop_interruptions(self) -> tuple[list[str], str]:
        """Return and clear `stopped` and `interrupted_cleanup`."""
        stopped, self.stopped = self.stopped, []
        cleanup, self.interrupted_cleanup = self.interrupted_cleanup, ""
        return stopped, cleanup

    async def wait_stopped(self, timeout_seconds: float) -> None:
        """Wait until the scope has stopped, at most until `timeout_seconds` after the stop request."""
        while self.is_unstopped and time.monotonic() < (self.stop_requested_at or 0) + timeout_seconds:
            await asyncio.sleep(0.003)

    def stop_awaiting_replies(self) -> None:
        """Cancel the library calls that `awaits_replies` allowed to continue."""
        self._reply_deadline = 0.0

    def time_out(self) -> None:
        if self.result is None and not self.is_stop_requested:
            self.timed_out = True
            self.stop()

    def stop(self) -> None:
        """Request a stop. Thread-safe. The processes of a call that has returned are reaped by run cleanup."""
        with self._stop_lock:
            if self.is_stop_requested:
                return
            self._was_in_flight = self.result is None
            self._exempt_children = {
                child for child in self._list_children() if child.is_host_job and not self._was_in_flight
            }
            self.stop_requested_at = time.monotonic()
        self._call_soon(self._wake_caller)
        if self.is_busy:
            start_thread(self._force_stop)

    def _force_stop(self) -> None:
        assert self.stop_requested_at is not None
        while self.is_cooperative and self.result is None:
            if time.monotonic() > self.stop_requested_at + COOPERATIVE_SECONDS:
                break
            time.sleep(0.005)
        self._is_forced = True
        children = self._list_children()
        uses_pool = any(child.thread and stacks.is_in_process_pool(child.thread.get_stack()) for child in children)
        self._interrupt_busy_children(children)
        for cancel in self._cancel_callbacks.copy():
            cancel()
        if self._was_in_flight:  # after the interrupts, since a tool would continue if its child process died first
            start_thread(self._reap_processes, COOPERATIVE_SECONDS if uses_pool else 0)
        self._supervise_children(children)

    def _supervise_children(self, children: list[Child]) -> None:
        """Interrupt each of `children`, or exempt it once it is idle."""
        while children := self._interrupt_busy_children(children):
            time.sleep(0.003)

    def _interrupt_busy_children(self, children: list[Child]) -> list[Child]:
        """Interrupt the busy `children`, and return the worker threads that may still become idle."""
        assert self.stop_requested_at is not None
        pending_children = []
        for child in children:
            if child.is_stopping or child in self._exempt_children or child not in self._children:
                continue
            if child.may_idle and child.thread:
                stack = child.thread.get_stack()
                if stacks.is_waiting_for_work(stack, self.own_code):
                    self._exempt_children.add(child)
                    continue
                is_worker = not stack or stacks.may_wait_for_work(stack, self.own_code)
                if is_worker and time.monotonic() < self.stop_requested_at + IDLE_GRACE_SECONDS:
                    pending_children.append(child)
                    continue
            self._interrupt_child(child)
        return pending_children

    def _interrupt_child(self, child: Child) -> None:
        assert self.stop_requested_at is not None
        child.is_stopping = True
        if child.thread and not self._was_in_flight:  # the clause that started it has finished
            child.thread.is_cleanup = False
        if child.task and not self._was_in_flight and child.task.classify_await() == "queue":
            self._exempt_children.add(child)
        elif child.future is not None and not (child.thread and child.thread.is_cleanup) and child.future.cancel():
            self.stopped.append(child.description)
            self.was_interrupted |= self.result is None
        elif child.thread is not None:
            child.thread.arm(self.stop_requested_at + CLEANUP_SECONDS)
            self._call_soon(self._cancel_task, child)

    def _cancel_task(self, child: Child) -> None:
        """Poll until the task of `child` ends. Subtasks go first, since a parent's cancel ignores their safe points."""
        assert self.stop_requested_at is not None
        if child.thread is None or child not in self._children:
            return
        now, deadline = time.monotonic(), self.stop_requested_at + CLEANUP_SECONDS
        cancel = functools.partial(
            InterruptibleTask.cancel_if_safe, deadline=deadline, awaits_reply=now < self._reply_deadline
        )
        if child.task is None:
            if nested := self._find_nested_task(child, child.thread):
                with suppress(RuntimeError):  # its loop has just closed
                    nested.task.get_loop().call_soon_threadsafe(cancel, nested)
        elif not any(
            other.task and other.task.parent is child.task for other in self._children.copy() - self._exempt_children
        ):
            cancel(child.task)
        self._loop.call_later(0.005 if now < deadline + 1 else 0.1, self._cancel_task, child)

    def _find_nested_task(self, child: Child, thread: InterruptibleThread) -> InterruptibleTask | None:
        """Return the main task of an `asyncio.run` that the code of `child` is waiting in."""
        stack = thread.get_stack()
        task = stacks.find_nested_task(stack, self.own_code)
        if task is None or task.done() or thread.find_protection(stack):
            return None
        if child.nested_task is None or child.nested_task.task is not task:
            child.nested_task = InterruptibleTask(task.get_coro(), thread, None)
            child.nested_task.task = task
        return child.nested_task

    def _reap_processes(self, grace_seconds: float) -> None:
        """Terminate the scope's processes. Those that cleanup code starts may run until the cleanup deadline.

        The tool first has `grace_seconds` to unwind, since `Pool.terminate` deadlocks once a worker has been killed.
        """
        assert self.stop_requested_at is not None
        while self.result is None and time.monotonic() < self.stop_requested_at + grace_seconds:
            time.sleep(0.003)
        deadline = self.stop_requested_at + CLEANUP_SECONDS
        while self.is_busy and time.monotonic() < deadline:
            self._reap_new_processes(self.process_count, excluded=f"{self.tag}/cleanup")
            time.sleep(0.003)
        if self.is_busy:
            self._reaped_count = 0
            self._reap_new_processes(self.process_count, excluded=())

    def _reap_new_processes(self, process_count: int, excluded: processes.TagPrefixes) -> None:
        def record_process(process: processes.ReapedProcess) -> None:
            self.was_interrupted |= self.result is None
            self.has_aborted_request |= process.had_connection
            self.stopped.append(process.description)

        try:
            if self._reaped_count < process_count:
                processes.reap_tagged_processes(self.process_log, self.tag, excluded, record_process)
        finally:
            self._reaped_count = process_count
