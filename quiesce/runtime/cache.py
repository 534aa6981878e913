"""An in-memory TTL cache for the results of read-only tools. Results that contain a secret are not cached."""

import hashlib
import threading
import time
from collections import OrderedDict
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from quiesce import events as ev
from quiesce.checkpoints.runs import Row
from quiesce.tools.definition import Tool

MAX_BYTES, MAX_ENTRIES = 50_000_000, 10_000


class CacheKey(NamedTuple):
    digest: bytes
    owner: tuple[object, ...]
    ttl_seconds: float

    @classmethod
    def create(cls, components: list[Any], owner: tuple[object, ...], ttl_seconds: float) -> CacheKey:
        return cls(hashlib.sha256(to_json(components)).digest(), owner, ttl_seconds)


class CacheHit(NamedTuple):
    value: ev.ToolResult
    public: bool


class ResultCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[object, tuple[float, bytes]] = OrderedDict()
        self._byte_count = self._generation = 0
        self._lock = threading.Lock()

    def invalidate(self) -> None:
        """Invalidate all private entries. Call it after a side effect, which may have made them stale."""
        self._generation += 1

    def create_key(self, tool: Tool[..., Any], args: dict[str, Any], row: Row) -> CacheKey:
        """Return the cache key of a call.

        Without a `user_id`, the key is scoped to the thread, since two threads may belong to different users. Only runs
        of kind "call" share entries across threads.
        """
        owner = (
            self._generation,
            row.user_id,
            row.user_id is None and row.kind != "call" and row.thread_id,
            row.workspace,
        )
        return CacheKey.create([tool.name, sorted(args.items())], owner, tool.cache)

    def get(self, key: CacheKey) -> CacheHit | None:
        for owner in (key.owner, None):
            expires_at, data = self._entries.get((key.digest, owner), (0, b""))
            if expires_at > time.monotonic():
                return CacheHit(ev.ToolResult("ok", *from_json(data)), owner is None)
        return None

    def put(self, key: CacheKey, result: ev.ToolResult, *, public: bool) -> None:
        data, entry_key = to_json([result.data, result.message]), (key.digest, None if public else key.owner)
        if b"[[secret:" in data or len(data) > MAX_BYTES // 10:
            return
        with self._lock:
            self._byte_count += len(data) - len(self._entries.pop(entry_key, (0, b""))[1])
            self._entries[entry_key] = (time.monotonic() + key.ttl_seconds, data)
            while self._byte_count > MAX_BYTES or len(self._entries) > MAX_ENTRIES:
                self._byte_count -= len(self._entries.popitem(last=False)[1][1])
