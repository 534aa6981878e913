"""Tunes garbage collection to keep a server's memory bounded without long pauses.

With 500 active runs, one full pass of Python's cycle collector stalls every stream for 0.3 s. Under load, objects that
survive a pass are therefore frozen and excluded from the next. Ended runs and closed connections have no reference
cycles, so reference counting still frees them. Cycles that tools and other libraries create are collected when the
server is idle, or when allocated blocks have grown by `MAX_BLOCK_GROWTH`.

glibc retains free pages between live ones, about 1 MB per minute under load. `malloc_trim` returns them to the OS.
"""

import ctypes
import gc
import sys
import time
from asyncio.selector_events import _SelectorSocketTransport  # type: ignore[attr-defined]
from collections.abc import Sized
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from quiesce.utils.langgraph_compat import break_loop_cycles
from quiesce.utils.throttle import BUSY_THRESHOLD

COLLECT_SECONDS, TRIM_SECONDS = 0.25, 5
MAX_BLOCK_GROWTH = 2_000_000  # about 150 MB

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def _break_cycles_after(cls: type, method_name: str, *attribute_names: str) -> None:
    """Patch `cls` to set `attribute_names` to None after `method_name` runs, which breaks their reference cycles."""
    original = getattr(cls, method_name)

    def call_and_clear(self: Any, error: Exception | None) -> None:
        try:
            original(self, error)
        finally:
            vars(self).update(dict.fromkeys(attribute_names))

    setattr(cls, method_name, call_and_clear)


class GcTuner:
    """Schedules garbage collection. It changes process-wide state, so use it only in a dedicated server process."""

    def __init__(self, runs: Sized, connections: Sized) -> None:
        self._runs, self._connections = runs, connections
        self._trimmed_at = time.monotonic()
        _break_cycles_after(_SelectorSocketTransport, "_call_connection_lost", "_read_ready_cb", "_write_ready")
        _break_cycles_after(H11Protocol, "connection_lost", "cycle", "timeout_keep_alive_task")
        break_loop_cycles()
        self._collect_all()

    def _collect_all(self) -> None:
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._baseline_block_count = sys.getallocatedblocks()

    async def collect_garbage(self) -> None:
        is_busy = max(len(self._runs), len(self._connections)) > BUSY_THRESHOLD
        if sys.getallocatedblocks() > self._baseline_block_count + (
            MAX_BLOCK_GROWTH if is_busy or len(self._runs) else MAX_BLOCK_GROWTH // 10
        ):
            self._collect_all()
        elif is_busy:
            gc.collect()
            gc.freeze()
        if _malloc_trim and time.monotonic() > self._trimmed_at + TRIM_SECONDS:
            _malloc_trim(ctypes.c_size_t(0))
            self._trimmed_at = time.monotonic()
