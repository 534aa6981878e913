"""Memory storage in Quiesce's database or in a host's LangGraph store. Entries are partitioned by user."""

import base64
import hashlib
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

from langgraph.store.base import BaseStore, GetOp, PutOp, SearchOp

from quiesce.checkpoints.connection import Connection, format_placeholders
from quiesce.checkpoints.database import Database
from quiesce.memory.entry import MemoryEntry
from quiesce.retrieval.tokenizer import hash_terms
from quiesce.utils.concurrency import run_in_thread

PAGE_SIZE = 10_000
_FIELD_NAMES = [field.name for field in fields(MemoryEntry)]


class ChangeSet(NamedTuple):
    """The current entries that an index lacks, as rows of `Passage` fields."""

    rows: list[tuple[int, bytes, bytes | None, float]]
    cursor: Any
    is_full_reload: bool = False  # whether `rows` replace the entire index


class MemoryBackend(ABC):
    async def get_location(self) -> str:
        """Return an id that is unique to this backend and stable across processes."""
        return ""

    @abstractmethod
    async def read_changes(self, user: str, scope: str, model: str, cursor: Any) -> ChangeSet: ...

    @abstractmethod
    async def list_entries(self, user: str, limit: int, **filters: Any) -> list[MemoryEntry]:
        """List entries, newest first. `filters` maps a field name to its required value or a list of allowed values."""

    @abstractmethod
    async def list_unembedded(self, user: str, model: str, limit: int) -> list[MemoryEntry]: ...

    @abstractmethod
    async def put(self, user: str, new: list[MemoryEntry], changed: list[MemoryEntry]) -> None:
        """Insert `new` and update `changed`. Updating a deleted entry does not restore it."""

    @abstractmethod
    async def delete(self, user: str, ids: list[str] | None) -> int: ...


class DatabaseBackend(MemoryBackend):
    def __init__(self, db: Database) -> None:
        self._db = db

    async def _select_rows(self, columns: str, condition: str, *parameters: Any) -> list[Any]:
        sql = f"SELECT {columns} FROM memories WHERE user_id = ? AND {condition}"
        return await self._db.run(lambda db: db.execute(sql, parameters).fetchall())

    async def _select_entries(self, condition: str, *parameters: Any) -> list[MemoryEntry]:
        return [MemoryEntry(*row) for row in await self._select_rows(", ".join(_FIELD_NAMES), condition, *parameters)]

    async def read_changes(self, user: str, scope: str, model: str, cursor: Any) -> ChangeSet:
        condition = f"scope = ? AND seq > ? AND superseded_by IS NULL ORDER BY seq LIMIT {PAGE_SIZE}"
        rows = await self._select_rows("seq, terms, vector, at, model", condition, user, scope, cursor or 0)
        passages = [
            (seq, terms, vector if vector_model == model else None, at) for seq, terms, vector, at, vector_model in rows
        ]
        return ChangeSet(passages, rows[-1][0] if rows else cursor)

    async def list_entries(self, user: str, limit: int, **filters: Any) -> list[MemoryEntry]:
        conditions, values = [], []
        for name, value in filters.items():
            if isinstance(value, bool):  # inlined, so that a partial index applies
                conditions.append(name if value else f"NOT {name}")
            elif value is None:
                conditions.append(f"{name} IS NULL")
            else:
                values += (allowed := value if isinstance(value, list) else [value])
                conditions.append(f"{name} IN ({format_placeholders(allowed)})")
        return await self._select_entries(
            f"{' AND '.join(conditions) or 'TRUE'} ORDER BY seq DESC LIMIT ?", user, *values, limit
        )

    async def list_unembedded(self, user: str, model: str, limit: int) -> list[MemoryEntry]:
        return await self._select_entries("model != ? LIMIT ?", user, model, limit)

    async def put(self, user: str, new: list[MemoryEntry], changed: list[MemoryEntry]) -> None:
        names = [name for name in _FIELD_NAMES if name != "seq"]
        insert = (
            f"INSERT INTO memories (user_id, terms, {', '.join(names)}) VALUES (?, ?, {format_placeholders(names)})"
        )
        update = "UPDATE memories SET superseded_by = coalesce(superseded_by, ?), model = ?, vector = ?"
        rows = [(user, hash_terms(entry.search_text), *(getattr(entry, name) for name in names)) for entry in new]
        changes = [(entry.superseded_by, entry.model, entry.vector, entry.id, user) for entry in changed]

        def write_entries(db: Connection) -> None:
            with db.transaction(f"memories {user}"):  # so `read_changes` cannot skip an uncommitted row
                db.execute_all((f"{insert} ON CONFLICT DO NOTHING", row) for row in rows)
                db.execute_all((f"{update} WHERE id = ? AND user_id = ?", change) for change in changes)

        await self._db.run(write_entries)

    async def delete(self, user: str, ids: list[str] | None) -> int:
        id_filter = "" if ids is None else f" AND id IN ({format_placeholders(ids)})"

        def delete_entries(db: Connection) -> int:
            with db.transaction():
                count = db.execute(f"DELETE FROM memories WHERE user_id = ?{id_filter}", (user, *(ids or ()))).rowcount
            self._db.truncate_log(wait=True)
            return count

        return await self._db.run(delete_entries)


class HostStoreBackend(MemoryBackend):
    """A backend on a LangGraph store.

    A store has no change feed, so each write updates a version, and a new version triggers a full reload.
    """

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._id = ""
        self._cache: dict[str, tuple[Any, list[MemoryEntry]]] = {}

    async def _execute_batch(self, *operations: Any) -> list[Any]:
        try:
            return await self._store.abatch(operations)
        except NotImplementedError:  # the store has only synchronous methods
            return await run_in_thread(self._store.batch, operations)

    async def get_location(self) -> str:
        while not self._id:
            (item,) = await self._execute_batch(GetOp(("quiesce",), "id"))
            if item is None:
                await self._execute_batch(PutOp(("quiesce",), "id", {"id": secrets.token_hex(8)}, index=False))
            self._id = item.value["id"] if item else ""
        return self._id

    @staticmethod
    def _build_namespace(user: str, collection: str) -> tuple[str, ...]:
        """Return the namespace for `user`, hashed because stores match by prefix and reject some characters."""
        return "quiesce", collection, hashlib.sha256(user.encode()).hexdigest()[:32]

    async def _load_entries(self, user: str) -> tuple[Any, list[MemoryEntry]]:
        (version_item,) = await self._execute_batch(GetOp(self._build_namespace(user, "versions"), "version"))
        if version_item is None:
            return None, []
        if (cached := self._cache.get(user)) is None or cached[0] != version_item.value["version"]:
            items: list[Any] = []
            while len(items) % PAGE_SIZE == 0 and (
                page := (
                    await self._execute_batch(
                        SearchOp(self._build_namespace(user, "memories"), None, PAGE_SIZE, len(items))
                    )
                )[0]
            ):
                items += page
            entries = [
                MemoryEntry(**{**item.value, "vector": base64.b64decode(item.value["vector"]) or None})
                for item in items
            ]
            if len(self._cache) > 1000:
                self._cache.clear()
            cached = self._cache[user] = version_item.value["version"], sorted(entries, key=lambda entry: entry.seq)
        return cached

    async def read_changes(self, user: str, scope: str, model: str, cursor: Any) -> ChangeSet:
        version, entries = await self._load_entries(user)
        if version == cursor:
            return ChangeSet([], cursor)
        current = [entry for entry in entries if entry.scope == scope and entry.superseded_by is None]
        return ChangeSet(
            [
                (entry.seq, hash_terms(entry.search_text), entry.vector if entry.model == model else None, entry.at)
                for entry in current
            ],
            version,
            True,
        )

    async def list_entries(self, user: str, limit: int, **filters: Any) -> list[MemoryEntry]:
        allowed = {name: value if isinstance(value, list) else [value] for name, value in filters.items()}
        entries = reversed((await self._load_entries(user))[1])
        return [entry for entry in entries if all(getattr(entry, name) in allowed[name] for name in allowed)][:limit]

    async def list_unembedded(self, user: str, model: str, limit: int) -> list[MemoryEntry]:
        return [entry for entry in (await self._load_entries(user))[1] if entry.model != model][:limit]

    async def _write_items(self, user: str, values: dict[str, Any]) -> None:
        await self._execute_batch(
            *(PutOp(self._build_namespace(user, "memories"), key, value, index=False) for key, value in values.items())
        )
        await self._execute_batch(
            PutOp(self._build_namespace(user, "versions"), "version", {"version": secrets.token_hex(8)}, index=False)
        )

    async def put(self, user: str, new: list[MemoryEntry], changed: list[MemoryEntry]) -> None:
        now, existing_ids = (
            time.time_ns() // 1000,
            {entry.id for entry in (await self._load_entries(user))[1]} if changed else set(),
        )
        entries = [
            *(replace(entry, seq=now + index) for index, entry in enumerate(new)),
            *(entry for entry in changed if entry.id in existing_ids),
        ]
        await self._write_items(
            user,
            {
                entry.id: {**asdict(entry), "vector": base64.b64encode(entry.vector or b"").decode()}
                for entry in entries
            },
        )

    async def delete(self, user: str, ids: list[str] | None) -> int:
        deleted_ids = [entry.id for entry in (await self._load_entries(user))[1] if ids is None or entry.id in ids]
        await self._write_items(user, dict.fromkeys(deleted_ids))
        self._cache.pop(user, None)
        return len(deleted_ids)
