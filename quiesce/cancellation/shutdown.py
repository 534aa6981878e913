"""The default SIGTERM handler: cancel the runs, wait for their cleanup, then re-raise the signal."""

import asyncio
import os
import signal
import threading
import time
from typing import Any, Literal, Protocol

from quiesce.utils.concurrency import interrupt_listeners, start_thread

TERMINATED = "Its process was told to terminate."
GRACE_SECONDS = 25  # less than the default termination grace period of Kubernetes, 30 s


class Stoppable(Protocol):
    loop: asyncio.AbstractEventLoop

    def stop(self, ending: Literal["cancelled"], reason: str) -> None: ...


_active_runs: set[Stoppable] = set()
_terminating = threading.Event()
os.register_at_fork(after_in_child=_active_runs.clear)


def _on_sigint(loop: asyncio.AbstractEventLoop) -> None:
    for run in _active_runs.copy():
        if run.loop is loop:
            run.stop("cancelled", "It was interrupted.")


interrupt_listeners.append(_on_sigint)


def _replace_sigterm_handler(expected_handler: Any, new_handler: Any) -> None:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == expected_handler:
        signal.signal(signal.SIGTERM, new_handler)


def register_run(run: Stoppable) -> None:
    _active_runs.add(run)
    _replace_sigterm_handler(signal.SIG_DFL, _on_sigterm)


def unregister_run(run: Stoppable) -> None:
    _active_runs.discard(run)
    if not _active_runs:
        _replace_sigterm_handler(_on_sigterm, signal.SIG_DFL)
        if _terminating.is_set():  # exit before the program starts its next job
            os.kill(os.getpid(), signal.SIGTERM)


def _on_sigterm(signal_number: int, frame: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not _active_runs:
        signal.raise_signal(signal.SIGTERM)
    _terminating.set()
    start_thread(_stop_runs_and_exit)


def _stop_runs_and_exit() -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while _active_runs and time.monotonic() < deadline:
        for run in _active_runs.copy():
            run.stop("cancelled", TERMINATED)
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGTERM)
