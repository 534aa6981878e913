"""Synchronization of the document store and the index with the source directories, and search over them."""

import asyncio
import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from quiesce.checkpoints.home import Home
from quiesce.errors import StorageError, ToolError, describe_error
from quiesce.retrieval.documents import scanner
from quiesce.retrieval.documents.scanner import FileSignature
from quiesce.retrieval.documents.storage import DocumentStore, ParsedFile, Vectors
from quiesce.retrieval.embeddings import BATCH_SIZE, Embedder
from quiesce.retrieval.index import PassageIndex, pack_vectors
from quiesce.retrieval.parsers import chunks
from quiesce.retrieval.parsers.pool import DOCUMENT_SECONDS, parser_pool
from quiesce.retrieval.tokenizer import hash_terms
from quiesce.utils.concurrency import run_in_thread
from quiesce.utils.text import replace_surrogates

type Notify = Callable[[Literal["progress", "warning"], str], None]

# Scans longer than FAST_SCAN_SECONDS are spaced by SCAN_INTERVAL_FACTOR times their duration.
FAST_SCAN_SECONDS, SCAN_INTERVAL_FACTOR = 0.02, 20
RETRY_SECONDS = 30  # the delay before a failed embedding is retried
COMMIT_BATCH_SIZE = 256  # passages per transaction, and so the most work that an interruption loses
MAX_FAILURES, MAX_WARNINGS = 2, 20


class Hit(NamedTuple):
    path: Path
    section: str
    text: str


class DocumentIndex:
    def __init__(self, roots: list[Path], embedder: Embedder | None) -> None:
        self.roots, self._embedder = roots, embedder
        self._name = hashlib.sha256(ascii([sorted(roots), embedder and embedder.identity]).encode()).hexdigest()[:16]
        self._refresh_lock, self._load_lock = threading.Lock(), threading.Lock()  # runs may be on several event loops
        self._home: Path | None = None
        self._unreadable: dict[str, tuple[FileSignature, str]] = {}
        self._retry_at = {"passages": 0.0, "query": 0.0}  # monotonic retry times after embedding failures
        self._failure_count = 0  # consecutive failed batches
        self.file_count, self.skipped = 0, list[str]()
        self._reset_index()

    def _reset_index(self) -> None:
        self._index, self._last_id, self._scan_after = PassageIndex(), 0, 0.0
        self._synced_signatures: dict[str, FileSignature] | None = None  # file signatures at the last synchronization

    def get_label(self, path: Path) -> str:
        return replace_surrogates(str(path.relative_to(os.path.commonpath([root.parent for root in self.roots]))))

    async def search(self, query: str, limit: int, home: Path, secrets: list[str], notify: Notify) -> list[Hit]:
        embedding = asyncio.ensure_future(self._embed_texts([[query]], notify, query=True))
        try:
            await self.refresh(home, secrets, notify)
            vector = next((passage_vector for passage_vector, _ in await embedding), None)
        finally:
            embedding.cancel()
        for _ in range(3):
            try:
                hits, is_current = await run_in_thread(self._find_hits, hash_terms(query), vector, limit)
            except sqlite3.Error:  # the database file may have been deleted
                self._reset_index()
                hits, is_current = [], False
            if is_current:
                break
            self._synced_signatures, self._scan_after = None, 0.0
            await self.refresh(home, secrets, notify)
        return hits

    def _find_hits(self, terms: bytes, vector: bytes | None, limit: int) -> tuple[list[Hit], bool]:
        """Return the hits whose files are unchanged, and whether no hit was stale."""
        ids = self._index.find_passages(terms, vector, limit, self._store.get_segment_vectors)
        stored = self._store.get_passages(ids)
        rows = [stored[id] for id in ids if id in stored]
        hits = [
            Hit(Path(path), section, text)
            for path, section, text, signature in rows
            if str(scanner.get_file_signature(path)) == signature
        ]
        return hits, len(hits) == len(ids)

    async def refresh(self, home: Path, secrets: list[str], notify: Notify) -> None:
        while not self._refresh_lock.acquire(blocking=False):
            await asyncio.sleep(0.003)
        try:
            if home != self._home:
                self._home, self._store = home, DocumentStore(Home(home), self._name)
                self._reset_index()
            if time.monotonic() >= self._scan_after:
                try:
                    await self._sync_index(home, secrets, notify)
                except sqlite3.DatabaseError as error:
                    if isinstance(error, sqlite3.OperationalError):
                        raise
                    await run_in_thread(self._store.discard)  # the file is corrupt, and can be rebuilt
                    self._reset_index()
                    await self._sync_index(home, secrets, notify)
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"Can't keep the index of the documents in the home: {describe_error(error)}.") from None
        finally:
            self._refresh_lock.release()

    async def _sync_index(self, home: Path, secrets: list[str], notify: Notify) -> None:
        def scan_roots() -> tuple[dict[str, FileSignature], dict[str, str], float]:
            start_time = time.thread_time()
            return *scanner.scan_directories(self.roots, home), time.thread_time() - start_time

        signatures, skip_reasons, scan_seconds = await run_in_thread(scan_roots)
        if is_retry_due := 0 < self._retry_at["passages"] < time.monotonic():
            self._retry_at["passages"], self._failure_count = 0.0, 0
        if is_retry_due or signatures != self._synced_signatures:
            if not (stored := await run_in_thread(self._store.list_files)):
                self._reset_index()
            await self._index_files(signatures, stored, secrets, notify)
            while await run_in_thread(self._load_batch):
                pass
            self._synced_signatures = signatures
        skip_reasons |= {
            path: reason for path, (signature, reason) in self._unreadable.items() if signatures.get(path) == signature
        }
        warnings = [
            f"{self.get_label(Path(path))} is skipped. {reason}" for path, reason in sorted(skip_reasons.items())
        ]
        new_warnings = sorted(set(warnings) - set(self.skipped))
        for warning in [
            *new_warnings[:MAX_WARNINGS],
            *([f"{len(new_warnings) - MAX_WARNINGS:,} more are skipped."] if new_warnings[MAX_WARNINGS:] else []),
        ]:
            notify("warning", warning)
        self.file_count, self.skipped = len(signatures.keys() - skip_reasons.keys()), warnings
        self._scan_after = (
            time.monotonic() + scan_seconds * SCAN_INTERVAL_FACTOR if scan_seconds > FAST_SCAN_SECONDS else 0.0
        )

    async def _index_files(
        self,
        signatures: dict[str, FileSignature],
        stored: dict[str, tuple[str, bool]],
        secrets: list[str],
        notify: Notify,
    ) -> None:
        pending_paths = [
            path
            for path, signature in sorted(signatures.items())
            if stored.get(path) != (str(signature), True) and self._unreadable.get(path, (None,))[0] != signature
        ]
        if deleted_paths := list(stored.keys() - signatures.keys()):
            await run_in_thread(self._store.apply_changes, deleted_paths, [], None)
        if not pending_paths:
            return
        if time.time_ns() - max(signatures[path][2] for path in pending_paths) < 2e7:
            await asyncio.sleep(0.02)  # timestamps are coarse, and a later edit must change the signature
        done_count, last_report_time, batch = 0, 0.0, list[ParsedFile]()

        def report_progress() -> None:
            nonlocal last_report_time
            if time.monotonic() > last_report_time + 2:
                last_report_time = time.monotonic()
                notify("progress", f"Indexing documents: {done_count:,} of {len(pending_paths):,} files.")

        for offset in range(0, len(pending_paths), 2):  # two files at a time, which leaves pool processes for web pages
            report_progress()
            batch += await asyncio.gather(
                *(self._parse_file(path, signatures[path], secrets) for path in pending_paths[offset : offset + 2])
            )
            if offset + 2 >= len(pending_paths) or sum(len(file.passages) + 1 for file in batch) >= COMMIT_BATCH_SIZE:
                parsed_files = [file for file in batch if file.path not in self._unreadable]
                vectors = self._embedder and await self._embed_files(parsed_files, notify, report_progress)
                await run_in_thread(self._store.apply_changes, [file.path for file in batch], parsed_files, vectors)
                done_count, batch = done_count + len(batch), []

    async def _parse_file(self, path: str, signature: FileSignature, secrets: list[str]) -> ParsedFile:
        self._unreadable.pop(path, None)
        try:
            return ParsedFile(
                path, signature, await parser_pool.call("parse_document", Path(path), secrets, seconds=DOCUMENT_SECONDS)
            )
        except ToolError as error:
            self._unreadable[path] = signature, str(error)
            return ParsedFile(path, signature, [])

    async def _embed_files(
        self, parsed_files: list[ParsedFile], notify: Notify, report_progress: Callable[[], None]
    ) -> Vectors:
        """Return the vectors of the passages in `parsed_files`, reusing the stored vectors of unchanged passages."""
        vectors = await run_in_thread(self._store.get_vectors, [file.path for file in parsed_files])
        texts = list(
            dict.fromkeys(text for file in parsed_files for _, text, _ in file.passages if text not in vectors)
        )
        batch_size = BATCH_SIZE // 4
        for offset in range(0, len(texts), batch_size):
            if self._failure_count == MAX_FAILURES:  # repeated failures are not specific to one batch
                break
            embedded = await self._embed_texts(
                list(map(chunks.split_segments, texts[offset : offset + batch_size])), notify
            )
            self._failure_count = 0 if embedded else self._failure_count + 1
            vectors |= zip(texts[offset : offset + batch_size], embedded, strict=False)
            # Save progress within a large file.
            if (offset + batch_size) % COMMIT_BATCH_SIZE == 0 and offset + batch_size < len(texts):
                await run_in_thread(
                    self._store.cache_vectors,
                    {
                        text: vectors[text]
                        for text in texts[offset + batch_size - COMMIT_BATCH_SIZE : offset + batch_size]
                        if text in vectors
                    },
                )
            report_progress()
        return vectors

    async def _embed_texts(
        self, texts: list[list[str]], notify: Notify, *, query: bool = False
    ) -> list[tuple[bytes, bytes | None]]:
        """Embed `texts`, each a list of segments. Return an empty list if there is no embedder or it fails."""
        if self._embedder is None or (query and time.monotonic() < self._retry_at["query"]):
            return []
        try:
            vectors = iter(await self._embedder.embed([segment for text in texts for segment in text], query=query))
            return [pack_vectors([next(vectors) for _ in text]) for text in texts]
        except Exception as error:
            self._retry_at["query" if query else "passages"] = time.monotonic() + RETRY_SECONDS
            notify(
                "warning",
                f"The embeddings failed, so for now documents are found by keywords alone. {describe_error(error)}",
            )
            return []

    def _load_batch(self) -> bool:
        """Load one batch of new passages into the index. Return False if none remain."""
        with self._load_lock:
            if passages := self._store.list_passages_after(self._last_id, PassageIndex.MERGE_THRESHOLD):
                self._index.add(passages)
                self._last_id = passages[-1].id
            else:
                self._index.retain_ids(self._store.list_ids())
            return bool(passages)
