"""Adapters between event loops, threads and synchronous callers."""

import asyncio
import atexit
import contextvars
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from quiesce.errors import ConfigError

EXIT_TIMEOUT_SECONDS = 60

# Inside a tool: functions to call, from another thread, when the tool is stopped.
cancel_callbacks: contextvars.ContextVar[set[Callable[[], Any]]] = contextvars.ContextVar("quiesce_cancel_callbacks")


def require_native_threads() -> None:
    """Raise `ConfigError` in a process whose threads are greenlets, which cannot each run an event loop."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if (gevent and gevent.is_module_patched("threading")) or (eventlet and eventlet.is_monkey_patched("thread")):
        raise ConfigError(
            f"Quiesce needs native threads, and {'gevent' if gevent else 'eventlet'} has monkey-patched them in this "
            "process. Use threaded or asyncio workers (gunicorn --worker-class gthread), or run `quiesce serve` "
            "beside this host and call it over HTTP."
        )


async def run_shielded[T](function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` to completion even if the caller is cancelled, then re-raise the cancellation.

    A loop that shuts down cancels the inner task too. The task is then restarted, so `function` must be idempotent.
    """
    cancel_error: asyncio.CancelledError | None = None
    task = asyncio.ensure_future(function())
    while not task.done() or task.cancelled():
        if task.cancelled():
            task = asyncio.ensure_future(function())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancel_error = error
    if cancel_error is not None:
        raise cancel_error from task.exception()
    return task.result()


def start_thread[T](function: Callable[..., T], *args: Any) -> Future[T]:
    """Run `function` on a new thread. The host's executor may be saturated, and finalization can't wait for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_function, name="quiesce-helper", daemon=True)
    contextvars.Context().run(thread.start)
    return future


async def run_in_thread[T](function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(start_thread(function, *args))


def is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class SyncBridge:
    """Runs coroutines for a synchronous caller, on the caller's thread if it has no running loop."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._background_runner: tuple[Future[None], asyncio.Event] | None = None

    def _list_background_tasks(self) -> list[asyncio.Future[Any]]:
        return [task for task in background_tasks | _detached_tasks if task.get_loop() is self.loop and not task.done()]

    def run_in_background(self) -> None:
        """Run the loop on a thread until its background tasks finish or `stop_background` is called."""
        if not self._list_background_tasks():
            return
        stop_event = asyncio.Event()

        async def wait_for_tasks() -> None:
            stop_waiter = asyncio.ensure_future(stop_event.wait())
            while not stop_waiter.done() and (tasks := self._list_background_tasks()):  # a task may start another
                await asyncio.wait([stop_waiter, *tasks], return_when=asyncio.FIRST_COMPLETED)
            stop_event.set()
            await stop_waiter

        def run_loop() -> None:
            with _use_temporary_executor(self.loop):
                self.loop.run_until_complete(wait_for_tasks())

        _register_exit_wait()
        self._background_runner = start_thread(run_loop), stop_event

    def stop_background(self) -> None:
        if self._background_runner is not None:
            (runner_future, stop_event), self._background_runner = self._background_runner, None
            self.loop.call_soon_threadsafe(stop_event.set)
            runner_future.result()

    def close(self) -> None:
        self.stop_background()
        if tasks := [task for task in self._list_background_tasks() if task.cancel()]:
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.loop.close()

    def run[T](self, coroutine: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> T:
        """Run `coroutine` in `context` and return its result.

        SIGINT cancels it, and `KeyboardInterrupt` is raised once it has finished. The third SIGINT raises
        immediately.
        """
        task, interrupt_count = self.loop.create_task(coroutine, context=context), 0

        def handle_sigint(signal_number: int, frame: Any) -> None:
            nonlocal interrupt_count
            if (interrupt_count := interrupt_count + 1) == 3:
                raise KeyboardInterrupt
            self.loop.call_soon_threadsafe(task.cancel)
            for listener in interrupt_listeners:
                listener(self.loop)

        callbacks = cancel_callbacks.get(set())  # so that stopping a tool cancels a run that it started
        callbacks.add(cancel := functools.partial(self.loop.call_soon_threadsafe, task.cancel))
        is_main_thread = threading.current_thread() is threading.main_thread()
        if owns_handler := is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, handle_sigint)
        try:
            if is_event_loop_running():  # a notebook, or sync code called from async code
                start_thread(self.loop.run_until_complete, task).result()
            else:
                self.loop.run_until_complete(task)
            return task.result()
        finally:
            callbacks.discard(cancel)
            if owns_handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            if not task.done():  # the task finishes on the previous loop, which can't be reused
                self.loop, previous_loop = asyncio.new_event_loop(), self.loop
                previous_loop.call_soon_threadsafe(task.cancel)
                if not previous_loop.is_running():
                    start_thread(previous_loop.run_until_complete, task)
            if interrupt_count:
                raise KeyboardInterrupt from None


interrupt_listeners: list[Callable[[asyncio.AbstractEventLoop], None]] = []  # a tool may be blocking that loop
background_tasks: set[asyncio.Task[None]] = set()  # tasks that outlive a run, and may be cancelled at any time
_detached_tasks: set[asyncio.Future[Any]] = set()
_idle_bridges: list[SyncBridge] = []


def detach_task(task: asyncio.Future[Any]) -> None:
    """Keep `task` running on a bridge's loop after its caller returns. Process exit does not wait for it."""
    _detached_tasks.add(task)
    task.add_done_callback(_detached_tasks.discard, context=contextvars.Context())


@contextmanager
def acquire_bridge() -> Iterator[SyncBridge]:
    """Yield a pooled bridge. Loops are reused because async clients bind to the first loop that they run on."""
    require_native_threads()
    try:
        bridge = _idle_bridges.pop()
    except IndexError:
        bridge = SyncBridge()
    bridge.stop_background()
    try:
        with _use_temporary_executor(bridge.loop):
            yield bridge
    finally:
        bridge.run_in_background()
        _idle_bridges.append(bridge)


def iterate_sync[T](stream: AsyncIterator[T]) -> Iterator[T]:
    """Iterate over the async generator `stream` from synchronous code."""
    context = contextvars.copy_context()

    async def read_next_item() -> list[T]:
        async for item in stream:
            return [item]
        return []

    async def close_stream() -> None:
        await stream.aclose()  # type: ignore[attr-defined]

    with acquire_bridge() as bridge:
        try:
            while items := bridge.run(read_next_item(), context):
                yield items[0]
        finally:
            bridge.run(close_stream(), context)


@contextmanager
def _use_temporary_executor(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    executor = ThreadPoolExecutor(thread_name_prefix="quiesce-bridge")
    loop.set_default_executor(executor)
    try:
        yield
    finally:
        executor.shutdown(wait=False)


@atexit.register
def _close_idle_bridges() -> None:
    while _idle_bridges:
        _idle_bridges.pop().close()


@functools.cache
def _register_exit_wait() -> None:
    """Wait for background tasks before `atexit` runs. By then executors reject jobs, so DNS lookups would fail."""

    def wait_for_background_tasks() -> None:
        deadline, loops = (
            time.monotonic() + EXIT_TIMEOUT_SECONDS,
            {bridge.loop for bridge in _idle_bridges if bridge._background_runner},
        )
        with suppress(KeyboardInterrupt):
            while time.monotonic() < deadline and any(task.get_loop() in loops for task in background_tasks.copy()):
                time.sleep(0.01)

    with suppress(RuntimeError):  # the interpreter is exiting already
        threading._register_atexit(wait_for_background_tasks)  # type: ignore[attr-defined]


def _reset_after_fork() -> None:
    """Drop the parent's bridges in a forked child. Their loops stay referenced: closing one affects the parent's."""
    _inherited_objects.extend([*_idle_bridges, *background_tasks, *_detached_tasks])
    _idle_bridges.clear()
    background_tasks.clear()
    _detached_tasks.clear()


_inherited_objects: list[object] = []
os.register_at_fork(after_in_child=_reset_after_fork)
