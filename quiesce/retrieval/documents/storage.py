"""A separate SQLite cache of document passages, which can be deleted at any time. All methods do blocking I/O."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from quiesce.checkpoints.home import Home, open_private
from quiesce.checkpoints.sqlite import BUSY_TIMEOUT_SECONDS, transaction
from quiesce.retrieval.documents.scanner import FileSignature
from quiesce.retrieval.index import Passage

FORMAT_VERSION = 1  # part of the file name; increment it when the schema, chunking or tokenization changes
_SCHEMA = """
PRAGMA journal_mode=WAL;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, whole INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS passages (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL, section TEXT NOT NULL, text TEXT NOT NULL,
    terms BLOB NOT NULL, vector BLOB, pieces BLOB);
CREATE INDEX IF NOT EXISTS passages_path ON passages (path);
CREATE TABLE IF NOT EXISTS stash (text TEXT NOT NULL, vector BLOB NOT NULL, pieces BLOB);
"""


class ParsedFile(NamedTuple):
    path: str
    signature: FileSignature
    passages: list[tuple[str, str, bytes]]  # (section, text, terms)


type Vectors = dict[str, tuple[bytes, bytes | None]]  # the output of `pack_vectors`, by passage text


class DocumentStore:
    def __init__(self, home: Home, name: str) -> None:
        self._home, self._path = home, home.path / "index" / f"{name}-{FORMAT_VERSION}.db"

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        with closing(
            sqlite3.connect(
                f"{self._path.as_uri()}?mode=rw", timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, uri=True
            )
        ) as db:
            db.execute("PRAGMA synchronous=NORMAL")
            db.execute("PRAGMA secure_delete=ON")
            yield db

    def _select_rows(self, sql: str, *parameters: Any) -> list[Any]:
        with self._open_connection() as db:
            return db.execute(sql, parameters).fetchall()

    def list_files(self) -> dict[str, tuple[str, bool]]:
        """Create the database if needed. Return each file's signature and whether all its passages have vectors."""
        with self._home.create_directories():
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if not self._path.exists():
                os.close(open_private(str(self._path), os.O_CREAT | os.O_WRONLY))
            with self._open_connection() as db:
                db.executescript(_SCHEMA)
        return {
            os.fsdecode(path): (signature, is_complete)
            for path, signature, is_complete in self._select_rows("SELECT * FROM files")
        }

    def discard(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def get_vectors(self, paths: list[str]) -> Vectors:
        sql = "SELECT text, vector, pieces FROM passages WHERE path = ? AND vector IS NOT NULL"
        with self._open_connection() as db:
            rows = [row for path in paths for row in db.execute(sql, (os.fsencode(path),))]
            rows += db.execute("SELECT * FROM stash")
        return {text: (vector, segment_vectors) for text, vector, segment_vectors in rows}

    def cache_vectors(self, vectors: Vectors) -> None:
        """Cache `vectors` until the next `apply_changes`."""
        with self._open_connection() as db, transaction(db):
            db.executemany("INSERT INTO stash VALUES (?, ?, ?)", [(text, *packed) for text, packed in vectors.items()])

    def apply_changes(self, deleted_paths: list[str], parsed_files: list[ParsedFile], vectors: Vectors | None) -> None:
        """Delete `deleted_paths` and replace `parsed_files`. `vectors` is None if embeddings are disabled."""
        with self._open_connection() as db, transaction(db):
            db.execute("DELETE FROM stash")
            for path in map(os.fsencode, [*deleted_paths, *(file.path for file in parsed_files)]):
                db.execute("DELETE FROM files WHERE path = ?", (path,))
                db.execute("DELETE FROM passages WHERE path = ?", (path,))
            for file in parsed_files:
                path = os.fsencode(file.path)
                is_complete = vectors is None or all(text in vectors for _, text, _ in file.passages)
                db.execute("INSERT INTO files VALUES (?, ?, ?)", (path, str(file.signature), is_complete))
                rows = [(path, *passage, *(vectors or {}).get(passage[1], (None, None))) for passage in file.passages]
                db.executemany("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)

    def list_ids(self) -> list[int]:
        return [id for (id,) in self._select_rows("SELECT id FROM passages INDEXED BY passages_path")]

    def list_passages_after(self, id: int, limit: int) -> list[Passage]:
        sql = "SELECT id, terms, vector FROM passages WHERE id > ? ORDER BY id LIMIT ?"
        return [Passage(*row) for row in self._select_rows(sql, id, limit)]

    def get_segment_vectors(self, ids: list[int]) -> list[tuple[int, bytes]]:
        placeholders = ", ".join("?" * len(ids))
        return self._select_rows(
            f"SELECT id, pieces FROM passages WHERE id IN ({placeholders}) AND pieces IS NOT NULL", *ids
        )

    def get_passages(self, ids: list[int]) -> dict[int, tuple[str, str, str, str]]:
        """Return the path, section, text and file signature of each passage in `ids`."""
        sql = "SELECT id, path, section, text, stamp FROM passages JOIN files USING (path) WHERE id IN"
        rows = self._select_rows(f"{sql} ({', '.join('?' * len(ids))})", *ids)
        return {id: (os.fsdecode(path), section, text, signature) for id, path, section, text, signature in rows}
