"""Classifies a tool's call stack: whose code each frame runs, and whether an interrupt may be raised there.

Every stack is a list of frames, innermost first.
"""

import functools
import gc
import inspect
import os
import queue
import sys
import sysconfig
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, FunctionType, MethodType
from typing import Any, Literal

from quiesce.cancellation.safe_points import find_safe_points

_RUNTIME_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_PREFIXES = (_RUNTIME_DIRECTORY, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_FUNCTION_TYPES = (FunctionType, MethodType, CoroutineType)
_CONTEXT_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__del__")

# Module prefixes. These libraries hold no resource while they call the tool's code:
_PASS_THROUGH_MODULES = ("asyncio", "anyio", "langchain_core", "tenacity", "quiesce.cancellation")
# These only wait, and stay consistent if the wait raises:
_WAIT_MODULES = (
    *("threading", "queue", "concurrent.futures", "multiprocessing.pool"),
    *("tenacity", "backoff", "quiesce.cancellation"),
)
_ASYNC_WAIT_MODULES = (
    *("asyncio.tasks", "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.threads"),
    *("tenacity", "backoff", "quiesce.cancellation"),
)
_ANYIO_WAITS = ("sleep", "wait", "acquire", "__aexit__", "run_sync", "run_sync_in_worker_thread")
_THREAD_STARTERS = ("threading", "concurrent.futures.thread", "quiesce")
_TOOL_WRAPPERS = ("quiesce.tools.langchain", "quiesce.cancellation", "langchain_core")

tool_packages: set[str] = set()  # the path prefixes of every `OwnCode`


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_PREFIXES) or f"-packages{os.sep}" in path


def _get_module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in_modules(frame: FrameType, modules: tuple[str, ...]) -> bool:
    return f"{_get_module(frame)}.".startswith(tuple(f"{module}." for module in modules))


class OwnCode:
    """A tool's own code: all files outside installed libraries, and the package that defines the tool."""

    def __init__(self, functions: Iterable[Any] = ()) -> None:
        prefixes: list[str] = []
        for name in {(getattr(function, "__module__", None) or "").partition(".")[0] for function in functions}:
            if name in sys.modules and name not in ("quiesce", "langchain_core", *sys.stdlib_module_names):
                directories = [directory + os.sep for directory in getattr(sys.modules[name], "__path__", ())]
                prefixes += directories or filter(None, [getattr(sys.modules[name], "__file__", None)])
        self._prefixes = tuple(prefixes)
        tool_packages.update(prefixes)

    def has_file(self, path: str) -> bool:
        return path.startswith(self._prefixes) or not is_library_file(path)

    def has_frame(self, frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        if path.startswith("<"):  # generated code belongs to the module that it names
            path = getattr(sys.modules.get(_get_module(frame)), "__file__", None) or path
        return self.has_file(path)

    def has_target(self, target: Any, args: Iterable[Any] = ()) -> bool:
        """Whether a thread with this `target` and `args` runs own code, directly or as in `Context.run(function)`."""
        if isinstance(target, functools.partial):
            return self.has_target(target.func, (*target.args, *args))
        candidates = [
            target,
            type(target).__call__,
            *(candidate for candidate in args if type(candidate) in _FUNCTION_TYPES),
        ]
        codes = (
            getattr(inspect.unwrap(candidate), "__code__", getattr(candidate, "cr_code", None))
            for candidate in candidates
        )
        return any(self.has_file(code.co_filename) for code in codes if isinstance(code, CodeType))

    def is_caller(self, frame: FrameType | None) -> bool:
        """Whether `frame` is own code, or was called from it only through asyncio, an executor or a wrapper."""
        while frame is not None and _is_in_modules(frame, (*_PASS_THROUGH_MODULES, "concurrent.futures")):
            frame = frame.f_back
        return frame is not None and self.has_frame(frame)


@dataclass(frozen=True)
class Protection:
    """The reason that an interrupt is deferred, and the outermost frame that requires it."""

    kind: Literal["import", "cleanup", "callback"]
    frame: FrameType


def _is_passed_to(callee: FrameType, caller: FrameType) -> bool:
    """Whether the library frame `caller` decorates or was given the function of `callee`, so that it may raise."""
    decorated = caller.f_back and _get_receiver(caller.f_back, (*_get_callee(caller.f_back), ""))
    values = (decorated, *caller.f_locals.values())
    functions = (value for value in values if type(value) is FunctionType or type(value) is MethodType)
    return any(getattr(inspect.unwrap(function), "__code__", None) is callee.f_code for function in functions)


def find_protection(stack: list[FrameType], own_code: OwnCode) -> Protection | None:
    """Return None if an exception from the innermost own frame of `stack` would unwind correctly."""
    for frame in stack:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return Protection("import", frame)
    callback: Protection | None = None
    callers: list[FrameType] | None = None  # the library frames since the last own frame, outermost first
    for frame in reversed(stack):
        if not own_code.has_frame(frame):
            if callers is not None and not _is_in_modules(frame, _PASS_THROUGH_MODULES):
                callers.append(frame)
            continue
        if frame.f_lineno in find_safe_points(frame.f_code).cleanup_lines:
            return Protection("cleanup", frame)
        if any(caller.f_code.co_name in _CONTEXT_METHODS for caller in (*(callers or ()), frame)):
            return Protection("cleanup", frame)
        if callers and callback is None and not _is_passed_to(frame, callers[0]):
            callback = Protection("callback", frame)
        callers = []
    return callback


def _get_library_frames(stack: list[FrameType], own_code: OwnCode) -> list[FrameType]:
    """Return the frames of the library call that is in progress, without the wrappers around the tool itself."""
    frames = list(takewhile(lambda frame: not own_code.has_frame(frame), stack))
    if len(frames) == len(stack):
        while frames and _is_in_modules(frames[-1], _TOOL_WRAPPERS):
            frames.pop()
    return frames


def is_interruptible_wait(stack: list[FrameType], own_code: OwnCode) -> bool:
    """Return whether every library frame at the top of `stack` is a wait primitive."""
    return all(
        _is_in_modules(frame, _WAIT_MODULES) and frame.f_code.co_name not in ("start", "shutdown", "__exit__")
        for frame in _get_library_frames(stack, own_code)
    )


def is_blocked_before_safe_point(stack: list[FrameType], own_code: OwnCode) -> bool:
    """Whether the thread is in a native sleep or lock, after which the interrupt comes before any statement."""
    frames = _get_library_frames(stack, own_code)
    if len(frames) == len(stack) or not is_interruptible_wait(stack, own_code) or find_protection(stack, own_code):
        return False
    callers = stack[len(frames) :]
    if _get_callee(callers[0])[-1] not in ("sleep", "acquire", "__enter__"):
        return False
    for frame in callers:  # a helper may return into the middle of its caller's statement
        if own_code.has_frame(frame):
            if (outcome := find_safe_points(frame.f_code).predict_outcome(frame.f_lasti)) != "return":
                return outcome == "interrupt"
        elif not _is_in_modules(frame, _TOOL_WRAPPERS):
            return False
    return True


def _get_callee(frame: FrameType) -> tuple[str, ...]:
    return find_safe_points(frame.f_code).callees.get(frame.f_lasti, ("",))


def _get_receiver(frame: FrameType, callee: tuple[str, ...]) -> object:
    """Return the object whose method `callee` names, without running any descriptor."""
    receiver = frame.f_locals.get(callee[0], frame.f_globals.get(callee[0]))
    for name in callee[1:-1]:
        receiver = inspect.getattr_static(receiver, name, None)
    return receiver


def is_waiting_for_work(stack: list[FrameType], own_code: OwnCode) -> bool:
    """Whether the thread waits on a queue, a condition or an event that has no timeout."""
    frames = _get_library_frames(stack, own_code)
    if frames:
        name = frames[-1].f_code.co_qualname
        is_timer = name == "Event.wait" and frames[-1].f_locals.get("timeout") is not None
        is_blocked = any(frame.f_code is threading.Condition.wait.__code__ for frame in frames)
        return is_blocked and not is_timer and name.startswith(("Queue.get", "Condition.wait", "Event.wait"))
    if not stack:
        return False
    callee = _get_callee(stack[0])
    return callee[-1] == "get" and type(_get_receiver(stack[0], callee)) is queue.SimpleQueue


def may_wait_for_work(stack: list[FrameType], own_code: OwnCode) -> bool:
    """Return whether a function on `stack` contains a wait call that `is_waiting_for_work` detects."""
    sources = (queue.Queue, queue.SimpleQueue, threading.Condition, threading.Event)
    return any(
        callee[-1] in ("get", "wait", "wait_for") and issubclass(type(_get_receiver(frame, callee)), sources)
        for frame in filter(own_code.has_frame, stack)
        for callee in find_safe_points(frame.f_code).callees.values()
    )


def get_await_stack(awaitable: Any) -> tuple[list[FrameType], bool]:
    """Return the stack of a suspended coroutine, and whether it ends in an asyncio future."""
    stack: list[FrameType] = []
    while True:
        if type(awaitable).__name__.startswith("async_generator_a"):  # it has no attribute for its generator
            awaitable = next(
                (referent for referent in gc.get_referents(awaitable) if type(referent) is AsyncGeneratorType), None
            )
        for prefix, await_attribute in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if frame := getattr(awaitable, f"{prefix}_frame", None):
                stack.insert(0, frame)
                awaitable = getattr(awaitable, await_attribute)
                break
        else:
            return stack, awaitable is None or type(awaitable).__name__ == "FutureIter"


def _is_async_waiter(frame: FrameType) -> bool:
    is_anyio_wait = _is_in_modules(frame, ("anyio",)) and frame.f_code.co_name in _ANYIO_WAITS
    return is_anyio_wait or _is_in_modules(frame, _ASYNC_WAIT_MODULES)


def find_nested_task(stack: list[FrameType], own_code: OwnCode) -> Any:
    """Return the main task of the `asyncio.run` that own code is waiting in, or None."""
    frames = [frame for frame in _get_library_frames(stack, own_code) if not _is_in_modules(frame, _THREAD_STARTERS)]
    if frames and _is_in_modules(frames[-1], ("asyncio.runners",)):
        return next((frame.f_locals.get("task") for frame in frames if frame.f_code.co_qualname == "Runner.run"), None)
    return None


def is_in_process_pool(stack: list[FrameType]) -> bool:
    return any(_is_in_modules(frame, ("multiprocessing.pool",)) for frame in stack)


def classify_await(awaitable: Any, own_code: OwnCode) -> Literal["queue", "wait", "library", "library exit"]:
    """Classify what the suspended `awaitable` waits for. Only a library call can have a request in flight."""
    stack, is_future = get_await_stack(awaitable)
    frames = _get_library_frames(stack, own_code)
    if is_future and all(map(_is_async_waiter, frames)):
        return "queue" if frames and frames[-1].f_code.co_qualname == "Queue.get" else "wait"
    if any(_is_in_modules(frame, ("asyncio.subprocess",)) for frame in frames):
        return "wait"
    return "library exit" if any(frame.f_code.co_name == "__aexit__" for frame in frames) else "library"
