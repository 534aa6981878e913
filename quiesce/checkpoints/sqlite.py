"""The SQLite database in the home directory."""

import os
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from quiesce.checkpoints import migrations
from quiesce.checkpoints.connection import Connection, Rows, StorageUnavailableError
from quiesce.checkpoints.home import Home, open_private

BUSY_TIMEOUT_SECONDS = 30

# The tables of langgraph-checkpoint-sqlite, created here so that concurrently starting processes migrate once.
_CHECKPOINT_TABLES = [
    """CREATE TABLE checkpoints (
        thread_id TEXT NOT NULL, checkpoint_ns TEXT NOT NULL DEFAULT '', checkpoint_id TEXT NOT NULL,
        parent_checkpoint_id TEXT, type TEXT, checkpoint BLOB, metadata BLOB,
        PRIMARY KEY (thread_id, checkpoint_ns, checkpoint_id))""",
    """CREATE TABLE writes (
        thread_id TEXT NOT NULL, checkpoint_ns TEXT NOT NULL DEFAULT '', checkpoint_id TEXT NOT NULL,
        task_id TEXT NOT NULL, task_path TEXT NOT NULL DEFAULT '', idx INTEGER NOT NULL,
        channel TEXT NOT NULL, type TEXT, value BLOB,
        PRIMARY KEY (thread_id, checkpoint_ns, checkpoint_id, task_id, idx))""",
]


@contextmanager
def transaction(raw: sqlite3.Connection) -> Iterator[None]:
    with raw:
        raw.execute("BEGIN IMMEDIATE")
        yield


class Sqlite(Connection):
    checkpoint_tables = ("checkpoints", "writes")
    raw: sqlite3.Connection

    def __init__(self, home: Home) -> None:
        self._home, self.location = home, str(home.path)

    @contextmanager
    def open(self) -> Iterator[None]:
        home = self._home
        with ExitStack() as stack:
            with home.create_directories():
                home.load_key()
                if not home.database.exists():  # closing any handle to it would drop this process's SQLite locks
                    os.close(open_private(str(home.database), os.O_CREAT | os.O_WRONLY))
                self.raw = sqlite3.connect(home.database, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None)
                stack.callback(self.raw.close)
                self._migrate_schema()
                self.owner = secrets.token_hex(8)
                lock = home.acquire_owner_lock(self.owner)
            stack.callback(Path(lock.lock_file).unlink, missing_ok=True)
            stack.callback(lock.release)
            self.raw.execute("PRAGMA synchronous=NORMAL")
            self.raw.execute("PRAGMA secure_delete=ON")
            yield

    def _migrate_schema(self) -> None:
        (version,) = self.raw.execute("PRAGMA user_version").fetchone()
        pending_statements = migrations.list_pending_statements(version, f"The home {self.location}")
        if not version:  # so that the file shrinks when a run's working data is deleted
            self.raw.executescript("PRAGMA page_size=1024; PRAGMA auto_vacuum=INCREMENTAL")
        self.raw.execute("PRAGMA journal_mode=WAL")
        if version < migrations.FORMAT:
            with self.transaction():
                for statement in [*pending_statements, *([] if version else _CHECKPOINT_TABLES)]:
                    self.raw.execute(statement)
                self.raw.execute(f"PRAGMA user_version={migrations.FORMAT}")

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        return self.raw.execute(sql, parameters)

    def transaction(self, key: str = "") -> AbstractContextManager[None]:
        return transaction(self.raw)

    def lock(self, key: str) -> None:
        """Do nothing: SQLite serializes all write transactions."""

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.raw:
            self.raw.execute("BEGIN")
            yield

    def is_alive(self, owner: str) -> bool:
        return self._home.is_alive(owner)

    def sync(self) -> None:
        descriptor = os.open(f"{self._home.database}-wal", os.O_RDWR)  # SQLite keeps no lock on this file
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def truncate_log(self, *, wait: bool) -> bool:
        self.raw.execute(f"PRAGMA busy_timeout={5000 if wait else 20}")
        try:
            with suppress(sqlite3.OperationalError):  # another process is writing
                self.raw.executescript("PRAGMA incremental_vacuum")
            return not self.raw.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            self.raw.execute(f"PRAGMA busy_timeout={BUSY_TIMEOUT_SECONDS * 1000}")

    def translate_error(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
        if "locked" in cause:
            hint = "Close the program that holds the database lock"
        elif "full" in cause or "space" in cause or "I/O" in cause:
            hint = "Free some disk space"
        else:
            hint = "Repair the database, or set QUIESCE_HOME to a writable directory"
        return StorageUnavailableError("the home", f"the home {self.location}", f"{cause}. {hint}.")
