"""`agent.memory`: the API for reading and editing each user's long-term memory."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, Protocol

from langgraph.store.base import BaseStore

from quiesce.errors import InputError, describe_error
from quiesce.memory.backends import PAGE_SIZE, ChangeSet, MemoryBackend
from quiesce.memory.entry import MemoryEntry
from quiesce.memory.extraction_queue import ExtractionQueue
from quiesce.redaction.known_secrets import KnownSecrets
from quiesce.retrieval.embeddings import BATCH_SIZE, Embedder
from quiesce.utils.concurrency import run_in_thread
from quiesce.utils.text import validate_id

if TYPE_CHECKING:
    from quiesce.retrieval.index import PassageIndex

MAX_TEXT_CHARS, MAX_QUERY_CHARS, MAX_RESULTS = 10_000, 2000, 1000
MAX_INDEXES = 1000  # the size of the LRU cache of search indexes


class ExtractionBacklog(Protocol):
    """The interface to pending memory extraction from finished runs."""

    queue: ExtractionQueue

    def get_memory(self, host: BaseStore | None) -> Memory: ...

    def log_failure(self, text: str) -> None: ...

    async def process_backlog(self, user: str, memory: Memory) -> None: ...


@dataclass
class _CachedIndex:
    index: PassageIndex | None = None  # NumPy is imported only once there is something to search
    cursor: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, changes: ChangeSet, expected_cursor: Any) -> None:
        from quiesce.retrieval.index import Passage, PassageIndex

        with self.lock:
            if self.cursor == expected_cursor:  # otherwise a concurrent search has applied the changes
                index = PassageIndex() if changes.is_full_reload or self.index is None else self.index
                index.add([Passage(*row) for row in changes.rows])
                self.index, self.cursor = index, changes.cursor


def _parse_timestamp(at: datetime | date | str | float | None) -> float:
    try:
        at = datetime.fromisoformat(str(at)) if isinstance(at, str | date) else at
        seconds = time.time() if at is None else at.timestamp() if isinstance(at, datetime) else float(at)
        datetime.fromtimestamp(seconds)  # raises if the timestamp is out of range
        return seconds
    except ValueError, TypeError, OverflowError, OSError:
        raise InputError(f"`at` must be a datetime, an ISO date or a Unix time in seconds, not {at!r}.") from None


class Memory:
    """Per-user long-term memory, available as `agent.memory`."""

    def __init__(
        self, backend: MemoryBackend, embedder: Embedder | None, secrets: KnownSecrets, extractor: ExtractionBacklog
    ) -> None:
        self.backend, self._embedder, self._secrets, self._extractor = backend, embedder, secrets, extractor
        self._model = embedder.identity if embedder else ""
        self._indexes: OrderedDict[tuple[str, str], _CachedIndex] = OrderedDict()

    def with_store(self, store: BaseStore) -> Memory:
        """Return the memory that the compiled graph keeps in a host's store.

        Args:
            store: The host's LangGraph store.

        Returns:
            A `Memory` backed by `store`.

        Raises:
            InputError: `store` is not a `BaseStore`.
        """
        if not isinstance(store, BaseStore):
            raise InputError(f"`store` has type {type(store).__name__}, which is not a LangGraph store.")
        return self._extractor.get_memory(store)

    async def add(self, text: str, *, user_id: str, at: datetime | date | str | float | None = None) -> MemoryEntry:
        """Store a fact verbatim, except that known secrets are redacted.

        Args:
            text: The fact, of 1 to 10,000 characters.
            user_id: The user that the fact belongs to.
            at: The time of the fact: a datetime, a date, an ISO string or a Unix time. Defaults to now.

        Returns:
            The stored entry.

        Raises:
            InputError: `text`, `user_id` or `at` is invalid.
        """
        entry = MemoryEntry(self._sanitize_text(text), _parse_timestamp(at))
        return (await self.store_entries(validate_id(user_id, "user_id"), [entry]))[0]

    async def search(self, query: str, *, user_id: str, k: int = 5) -> list[MemoryEntry]:
        """Search a user's current facts.

        Args:
            query: The search text.
            user_id: The user whose facts are searched.
            k: The maximum number of results, from 1 to 1,000.

        Returns:
            The matching entries, most relevant first.

        Raises:
            InputError: `query`, `user_id` or `k` is invalid.
        """
        if not isinstance(query, str) or not isinstance(k, int) or not 0 < k <= MAX_RESULTS:
            raise InputError(f"`query` must be a str, and `k` must be a number from 1 to {MAX_RESULTS}.")
        return await self.find_entries(await self._wait_for_extraction(user_id), "", query, k)

    async def entries(self, *, user_id: str, limit: int = 1000) -> list[MemoryEntry]:
        """List a user's entries, including superseded facts and experiences.

        Args:
            user_id: The user whose entries are listed.
            limit: The maximum number of entries.

        Returns:
            The entries, newest first.

        Raises:
            InputError: `user_id` or `limit` is invalid.
        """
        if not isinstance(limit, int) or not 0 < limit < 2**31:
            raise InputError(f"`limit` must be a positive number, not {limit!r}.")
        return await self.backend.list_entries(await self._wait_for_extraction(user_id), limit)

    async def correct(self, id: str, text: str, *, user_id: str) -> MemoryEntry:
        """Replace a fact, and delete the old entry.

        Args:
            id: The id of the fact to replace.
            text: The new text.
            user_id: The user that the fact belongs to.

        Returns:
            The new entry, which has a new id.

        Raises:
            InputError: An argument is invalid, or `id` is unknown or identifies an experience.
        """
        text, old = (
            self._sanitize_text(text),
            await self._get_entry(user := await self._wait_for_extraction(user_id), id),
        )
        if old.scope:
            raise InputError(f"{id} is an experience, which can be forgotten but not corrected.")
        about = " ".join(word for word in old.about.split() if word.casefold() not in old.text.casefold())
        (new,) = await self.store_entries(user, [MemoryEntry(text, time.time(), about=about, standing=old.standing)])
        await self.backend.delete(user, [old.id])
        return new

    async def forget(self, *, user_id: str, id: str | None = None) -> int:
        """Delete one entry, or all of a user's entries and pending extraction jobs.

        Args:
            user_id: The user whose entries are deleted.
            id: The id of the entry to delete. None deletes all entries.

        Returns:
            The number of deleted entries.

        Raises:
            InputError: `user_id` is invalid, or `id` is unknown.
        """
        user = validate_id(user_id, "user_id")
        if id is not None:
            await self._wait_for_extraction(user)  # or a pending extraction could store the entry again
            return await self.backend.delete(user, [(await self._get_entry(user, id)).id])
        await self._extractor.queue.abandon(user, await self.backend.get_location())
        self._evict_indexes(user)
        return await self.backend.delete(user, None)

    def _evict_indexes(self, user: str) -> None:
        for key in [key for key in self._indexes.copy() if key[0] == user]:
            self._indexes.pop(key, None)

    def _sanitize_text(self, text: str) -> str:
        if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
            raise InputError(f"The memory `text` must be a str of 1 to {MAX_TEXT_CHARS:,} characters.")
        return self._secrets.scrub_text(text)

    async def _get_entry(self, user: str, id: str) -> MemoryEntry:
        if entries := await self.backend.list_entries(user, 1, id=validate_id(id, "memory's id").strip()):
            return entries[0]
        raise InputError(f"{user!r} has no memory {id!r}. `quiesce memory list` shows the ids.")

    async def _wait_for_extraction(self, user_id: str) -> str:
        """Validate `user_id`, wait for that user's pending extraction, and return the id."""
        await self._extractor.process_backlog(user := validate_id(user_id, "user_id"), self)
        return user

    async def _embed_texts(self, texts: list[str], *, query: bool = False) -> list[bytes | None]:
        """Embed `texts`. Return None for each if embedding is disabled or fails, so search uses only keywords."""
        if self._embedder is None or not texts:
            return [None] * len(texts)
        from quiesce.retrieval.index import pack_vectors

        try:
            return [pack_vectors([vector])[0] for vector in await self._embedder.embed(texts, query=query)]
        except Exception as error:
            self._extractor.log_failure(f"Computing memory embeddings failed: {describe_error(error)}")
            return [None] * len(texts)

    async def _embed_entries(self, entries: list[MemoryEntry]) -> list[MemoryEntry]:
        vectors = await self._embed_texts([entry.search_text for entry in entries])
        return [
            replace(entry, model=self._model, vector=vector) if vector else entry
            for entry, vector in zip(entries, vectors, strict=True)
        ]

    async def store_entries(
        self, user: str, new: list[MemoryEntry], superseded: list[MemoryEntry] | None = None
    ) -> list[MemoryEntry]:
        await self.backend.put(user, new := await self._embed_entries(new), superseded or [])
        return new

    async def backfill_embeddings(self, user: str) -> None:
        """Embed one batch of the entries of `user` that have no vector from the current embedding model."""
        unembedded = await self.backend.list_unembedded(user, self._model, 4 * BATCH_SIZE) if self._embedder else []
        if embedded := [entry for entry in await self._embed_entries(unembedded) if entry.model == self._model]:
            await self.backend.put(user, [], embedded)
            self._evict_indexes(user)

    async def _load_index(self, user: str, scope: str) -> PassageIndex | None:
        cached = self._indexes[user, scope] = self._indexes.pop((user, scope), _CachedIndex())
        if len(self._indexes) > MAX_INDEXES:
            self._indexes.popitem(last=False)
        while (
            changes := await self.backend.read_changes(user, scope, self._model, cursor := cached.cursor)
        ).cursor != cursor:
            await run_in_thread(cached.add, changes, cursor)
            if len(changes.rows) < PAGE_SIZE and cached.cursor == changes.cursor:
                break
        return cached.index

    async def find_entries(self, user: str, scope: str, query: str, limit: int) -> list[MemoryEntry]:
        if (index := await self._load_index(user, scope)) is None or not (query := query[:MAX_QUERY_CHARS]).strip():
            return []
        from quiesce.memory.ranking import rank_entries

        (vector,), candidate_count = await self._embed_texts([query], query=True), limit
        while True:  # remove index entries that any process has deleted or superseded
            seqs = await run_in_thread(rank_entries, index, query, vector, candidate_count)
            entries = {
                entry.seq: entry
                for entry in await self.backend.list_entries(user, len(seqs), seq=seqs, superseded_by=None)
            }
            if stale_seqs := [seq for seq in seqs if seq not in entries]:
                index.remove_ids(stale_seqs)
            if not stale_seqs or len(entries) >= limit:
                return [entries[seq] for seq in seqs if seq in entries][:limit]
            candidate_count = min(8 * candidate_count, 20 * MAX_RESULTS)
