"""Migrates a SQLite home to Postgres in one transaction."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.fernet import InvalidToken, MultiFernet
from pydantic_core import from_json

from quiesce.checkpoints import runs, volumes
from quiesce.checkpoints.connection import Connection, Statement, format_placeholders
from quiesce.checkpoints.home import Home, WrongKeyError, open_private, remove_tree
from quiesce.checkpoints.postgres.saver import PostgresCheckpointSaver
from quiesce.checkpoints.recorder import SERDE, StatementRecorder
from quiesce.checkpoints.sqlite import Sqlite
from quiesce.errors import InputError

_TABLES = ("runs", "journal", "archive", "secrets", "inbox", "memories", "lessons", "submissions", "agents")
_BOOLEAN_COLUMNS = ("ended", "owing", "standing")
_BATCH_SIZE = 500


class HomeMigration:
    def __init__(self, target: Home, agent: str) -> None:
        """`target` is the cluster home, with the shared volume of `agent`."""
        self._target, self._agent = target, agent
        self._home = Home(target.path)
        self._source = Sqlite(self._home)
        self.backup = target.path / "moved"

    def run(self, db: Connection) -> dict[str, int]:
        """Copy the home into `db`, and return the row count of each table."""
        if not self._home.database.exists():
            raise InputError(f"No database in {self._home.path}: nothing to move. Check QUIESCE_HOME.")
        with self._source.open(), self._home.create_directories():  # the setup lock excludes other processes
            if self._home.list_owners() != [self._source.owner]:
                raise InputError(f"Another process is using {self._home.path}. Stop it, and try again.")
            rows = runs.select_runs(self._source, "TRUE ORDER BY seq")
            with db.transaction("move"):
                if not self._is_already_migrated(db, rows):
                    for row in rows:
                        self._copy_files(row)
                        db.execute("SELECT 1")  # prevents an idle-in-transaction timeout during a long copy
                    statements = itertools.chain(
                        *map(self._iter_row_inserts, _TABLES), self._iter_checkpoint_inserts(db)
                    )
                    while batch := list(itertools.islice(statements, _BATCH_SIZE)):
                        db.execute_all(batch)
            row_counts = {name: self._source.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in _TABLES}
            self._archive_source()
        return row_counts

    def _is_already_migrated(self, db: Connection, rows: list[runs.Row]) -> bool:
        """Return whether an earlier, interrupted migration has already committed `rows` to `db`."""
        target_threads = dict(db.execute("SELECT id, thread_id FROM runs"))
        if any(row.id in target_threads for row in rows):
            return True
        for thread_id in sorted({row.thread_id for row in rows}.intersection(target_threads.values())):
            raise InputError(f"{db.location} has a thread {thread_id!r} too. Delete one of the two, and try again.")
        return False

    def _reencrypt_data(self, run_id: str, ciphertext: bytes) -> bytes:
        try:
            return MultiFernet(
                [self._target.get_cipher(run_id), self._home.copy_with_file_key().get_cipher(run_id)]
            ).rotate(ciphertext)
        except InvalidToken:
            raise WrongKeyError(run_id) from None

    def _iter_row_inserts(self, table: str) -> Iterator[Statement]:
        cursor = self._source.raw.execute(f"SELECT * FROM {table} ORDER BY rowid")
        for values in cursor:
            row = {column[0]: value for column, value in zip(cursor.description, values, strict=True)}
            row.pop("seq", None)  # Postgres assigns `seq` in the same order
            row |= {name: bool(row[name]) for name in _BOOLEAN_COLUMNS if name in row}
            row |= {"sealed": self._reencrypt_data(row["run_id"], row["sealed"])} if "sealed" in row else {}
            row |= {"fingerprint": ""} if "fingerprint" in row else {}  # it was derived from the old key
            placeholders = format_placeholders(list(row))
            sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({placeholders}) ON CONFLICT DO NOTHING"
            yield sql, list(row.values())

    def _iter_checkpoint_inserts(self, db: Connection) -> Iterator[Statement]:
        sql = "SELECT thread_id, checkpoint_ns, parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints"
        for thread_id, namespace, parent, kind, data, metadata in self._source.execute(sql):
            config: Any = {
                "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": parent}
            }
            checkpoint, statements = SERDE.loads_typed((kind, data)), StatementRecorder()
            PostgresCheckpointSaver(db, statements, SERDE).put(
                config, checkpoint, from_json(metadata), checkpoint["channel_versions"]
            )
            yield from statements
        columns = "thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type"
        for row in self._source.execute(f"SELECT {columns}, value FROM writes"):
            yield f"INSERT INTO checkpoint_writes ({columns}, blob) VALUES ({format_placeholders(row)})", row

    def _copy_files(self, row: runs.Row) -> None:
        source_home, target_home = self._home, self._target
        path_getters = [
            Home.get_work_directory,
            Home.get_retained_directory,
            Home.get_process_log,
            Home.get_ending_marker,
        ]
        if not any(get_path(source_home, row.id).exists() for get_path in path_getters):
            return
        if row.agent != self._agent:
            target_home = Home(
                target_home.path, volumes.get_agent_workspace(Path(row.workspace)) / volumes.SHARED_DIRECTORY
            )
        target_home.join_volume()
        for source, destination in (
            (get_path(source_home, row.id), get_path(target_home, row.id)) for get_path in path_getters
        ):
            if source.is_dir():
                remove_tree(destination)
                shutil.copytree(source, destination, symlinks=True, ignore=_list_special_files)
            elif source.exists():
                shutil.copy(source, destination)
        for file in (
            *target_home.get_work_directory(row.id).glob("*.backup"),
            *target_home.get_retained_directory(row.id).glob("[!.]*"),
        ):
            data = self._reencrypt_data(row.id, file.read_bytes())
            with open(file, "wb", opener=open_private) as output_file:
                output_file.write(data)

    def _archive_source(self) -> None:
        """Move the SQLite state to `backup`, so that no process resumes its runs and repeats their side effects."""
        self._source.truncate_log(wait=True)
        names = (self.backup.with_name(f"moved{number or ''}") for number in itertools.count())
        self.backup = next(name for name in names if not name.exists())
        self.backup.mkdir(mode=0o700)
        for name in (self._home.database.name, "secret.key", "work", "kept"):
            with suppress(FileNotFoundError):
                (self._home.path / name).rename(self.backup / name)
        for wal_file in self._home.path.glob(f"{self._home.database.name}-*"):
            wal_file.unlink()


def _list_special_files(directory: str, names: list[str]) -> list[str]:
    """Return the `names` in `directory` that can't be copied, such as sockets and pipes."""
    paths = [Path(directory, name) for name in names]
    return [path.name for path in paths if not (path.is_symlink() or path.is_dir() or path.is_file())]
