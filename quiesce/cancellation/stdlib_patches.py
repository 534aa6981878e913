"""Patches the standard library functions that wait or that start threads and processes.

Outside a tool, each wrapper calls the original function. Inside a tool, waits become interruptible, and new threads
and processes are added to the tool's `CancelScope`.
"""

import asyncio
import functools
import math
import multiprocessing.process
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import InterpreterPoolExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from quiesce.cancellation import processes
from quiesce.cancellation.scope import CancelScope, Child, current_scope, detach, run_id_by_executor
from quiesce.cancellation.stacks import is_library_file
from quiesce.cancellation.thread_interrupt import InterruptibleThread, ToolInterrupt, get_current_thread

POLL_SECONDS = 0.02

_replacements: dict[int, Any] = {}  # by the id of the original


class _BuiltinReplacement:
    """Like a built-in function, it is pickled by name, and does not become a method when a class stores it."""

    def __init__(self, wrapper: Callable[..., Any], module: Any) -> None:
        functools.update_wrapper(self, wrapper)
        self._wrapper, self.__module__ = wrapper, module.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._wrapper.__name__


def _get_open_scope() -> CancelScope | None:
    scope = current_scope.get()
    return None if scope is None or scope.is_closed else scope


def _patch_function(
    owner: Any, name: str, handler: Callable[..., Any], get_target: Callable[[], Any] = _get_open_scope
) -> None:
    """Call `handler(target, original, ...)` in place of `owner.name` whenever `get_target` finds one."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        target = get_target()
        return original(*args, **kwargs) if target is None else handler(target, original, *args, **kwargs)

    _replacements[id(original)] = replacement = _BuiltinReplacement(wrapper, owner) if owner in (os, time) else wrapper
    setattr(owner, name, replacement)


def _get_process_tag(scope: CancelScope) -> str:
    return f"{scope.tag}/cleanup" if scope.is_forced else scope.tag


def _tag_environment(scope: CancelScope, tag: str, env: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """Log that a process is about to start, and return its environment."""
    processes.log_process(scope.process_log, tag, None)
    scope.process_count += 1
    tags = f"{os.environ.get(processes.TAG_VARIABLE, '')} {tag}".strip()
    return {**(os.environ if env is None else env), processes.TAG_VARIABLE: tags}


def _log_started_process(scope: CancelScope, tag: str, pid: int) -> None:
    processes.log_process(scope.process_log, tag, pid)
    scope.process_count += 1  # incremented again, so that a concurrent stop repeats its scan


def _init_popen(scope: CancelScope, original: Any, popen: Any, *args: Any, **kwargs: Any) -> None:
    env = _tag_environment(scope, tag := _get_process_tag(scope), kwargs.get("env"))
    original(popen, *args, **(kwargs if len(args) > 10 else {**kwargs, "env": env}))  # `env` is the eleventh
    _log_started_process(scope, tag, popen.pid)


def _create_subprocess(scope: CancelScope, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Tag the environment of an asyncio subprocess, since uvloop starts processes without `Popen`."""
    return original(*args, **{**kwargs, "env": _tag_environment(scope, _get_process_tag(scope), kwargs.get("env"))})


def _run_system_command(scope: CancelScope, original: Any, command: Any) -> Any:
    tags = shlex.quote(_tag_environment(scope, _get_process_tag(scope))[processes.TAG_VARIABLE])
    return original(f"{processes.TAG_VARIABLE}={tags} exec /bin/sh -c {shlex.quote(os.fsdecode(command))}")


def _start_process(scope: CancelScope, original: Any, process: Any) -> None:
    tags = _tag_environment(scope, tag := _get_process_tag(scope))[processes.TAG_VARIABLE]
    process.run = functools.partial(processes.run_after_logging, scope.process_log, tag, tags, process.run)
    try:
        original(process)
    finally:
        del process.run
    if tag != _get_process_tag(scope):  # the stop came while the fork server was starting it
        process.kill()
    _log_started_process(scope, tag, process.pid)


def _after_fork_in_parent() -> None:
    if scope := _get_open_scope():
        processes.log_process(scope.process_log, scope.tag, None)
        scope.process_count += 1


def _after_fork_in_child() -> None:
    if scope := _get_open_scope():
        processes.log_process(scope.process_log, _get_process_tag(scope), os.getpid())


def _run_child(scope: CancelScope, child: Child, function: Callable[[], Any]) -> Any:
    assert child.thread
    token = current_scope.set(scope)
    try:
        return child.thread.run(function)
    except Exception:
        scope.has_aborted_request |= scope.is_stop_requested  # it may be an unobserved client timeout
        raise
    finally:
        current_scope.reset(token)
        scope.remove_child(child)


def _start_thread(scope: CancelScope, original: Any, thread: threading.Thread) -> None:
    """Start `thread`, and add it to `scope` if it runs the tool's own code. A library's thread may be shared."""
    target = getattr(thread, "_target", None) or getattr(thread, "function", None) or thread.run
    if not scope.own_code.has_target(target, getattr(thread, "_args", ())):
        original(thread)
        return
    run, child = thread.run, scope.add_thread(f"the thread {thread.name}", may_idle=True)

    def run_adopted() -> None:
        with suppress(ToolInterrupt):
            _run_child(scope, child, run)

    thread.run = run_adopted  # type: ignore[method-assign]
    try:
        original(thread)
    except BaseException:
        scope.remove_child(child)
        raise


def _create_executor(scope: CancelScope, original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
    original(executor, *args, **kwargs)
    if scope.own_code.has_frame(sys._getframe(2)):  # asyncio's default executor is the host's, whoever first uses it
        run_id_by_executor[executor] = scope.run_id


def _submit_job(scope: CancelScope, original: Any, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_host_job = run_id_by_executor.get(executor) != scope.run_id
    unwrapped = function
    while isinstance(unwrapped, functools.partial):  # as from `asyncio.to_thread`, around `Context.run`
        unwrapped = unwrapped.args[0] if unwrapped.args and callable(unwrapped.args[0]) else unwrapped.func
    description = f"the executor job {getattr(unwrapped, '__name__', type(unwrapped).__name__)}"
    if isinstance(executor, ProcessPoolExecutor | InterpreterPoolExecutor):  # no interrupt can follow it there
        with detach() if is_host_job else nullcontext():  # a pool starts its workers on demand
            future = original(executor, function, *args, **kwargs)
        child = scope.add_child(Child(description, future=future, is_host_job=is_host_job))
    else:
        child = scope.add_thread(description, is_host_job=is_host_job)
        try:
            future = original(executor, _run_child, scope, child, functools.partial(function, *args, **kwargs))
        except BaseException:
            scope.remove_child(child)
            raise
        if scope.own_code.is_caller(sys._getframe(2)):
            child.future = future  # a library's job is never taken from the queue, since the library waits for it
    future.add_done_callback(lambda _: scope.remove_child(child))
    return future


async def _run_in_anyio_thread(scope: CancelScope, original: Any, function: Any, *args: Any, **options: Any) -> Any:
    child = scope.add_thread(f"the thread job {getattr(function, '__name__', type(function).__name__)}")
    assert child.thread
    try:
        return await original(_run_child, scope, child, functools.partial(function, *args), **options)
    finally:
        if not child.thread.get_stack():  # otherwise it is still running, and removes itself
            scope.remove_child(child)


def _sleep_interruptibly(thread: InterruptibleThread, original: Any, seconds: float) -> None:
    thread.sleep(seconds) if 0 < seconds < threading.TIMEOUT_MAX else original(seconds)


def _join_interruptibly(
    thread: InterruptibleThread, original: Any, target: threading.Thread, timeout: float | None = None
) -> None:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        original(target, min(POLL_SECONDS, deadline - time.monotonic()))
        if not target.is_alive() or time.monotonic() >= deadline:
            return
        thread.check_wait()


class _InterruptibleWaiter:
    """The lock that `Condition.wait` blocks on, which is behind events, queues, semaphores and futures."""

    def __init__(self, thread: InterruptibleThread, condition: Any, lock: Any) -> None:
        self._thread, self._condition, self._lock, self.release = thread, condition, lock, lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = time.monotonic() + (0 if not blocking else timeout if timeout >= 0 else math.inf)
        while not self._lock.acquire(timeout=max(0, min(POLL_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return False
            try:
                self._thread.check_wait()
            except ToolInterrupt:
                with self._condition:  # so that no notification is lost on this waiter
                    if self._lock.acquire(blocking=False):
                        return True
                    self._condition._waiters.remove(self)
                raise
        return True


def _allocate_lock(thread: InterruptibleThread, original: Any) -> Any:
    caller = sys._getframe(2)
    if caller.f_code is threading.Condition.wait.__code__:
        return _InterruptibleWaiter(thread, caller.f_locals["self"], original())
    return original()


def patch_imported_names(functions: Iterable[Any]) -> None:
    """Patch names bound by imports such as `from time import sleep`, in `functions`' globals and the application."""
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    application_namespaces = (
        namespace for namespace in namespaces if not is_library_file(str(namespace.get("__file__") or "<frozen >"))
    )
    for namespace in (*application_namespaces, *(getattr(function, "__globals__", {}) for function in functions)):
        namespace.update(
            {name: _replacements[id(value)] for name, value in list(namespace.items()) if id(value) in _replacements}
        )


@functools.cache
def install() -> None:
    _patch_function(subprocess.Popen, "__init__", _init_popen)
    _patch_function(asyncio, "create_subprocess_exec", _create_subprocess)
    _patch_function(asyncio, "create_subprocess_shell", _create_subprocess)
    _patch_function(os, "system", _run_system_command)
    _patch_function(multiprocessing.process.BaseProcess, "start", _start_process)
    _patch_function(threading.Thread, "start", _start_thread)
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        _patch_function(executor, "__init__", _create_executor)
        _patch_function(executor, "submit", _submit_job)
    if find_spec("anyio"):
        _patch_function(import_module("anyio.to_thread"), "run_sync", _run_in_anyio_thread)
    _patch_function(time, "sleep", _sleep_interruptibly, get_current_thread)
    _patch_function(threading.Thread, "join", _join_interruptibly, get_current_thread)
    _patch_function(threading, "_allocate_lock", _allocate_lock, get_current_thread)
    os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
