"""The Postgres connection, for machines that share a database."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from quiesce.checkpoints.connection import Connection, LockedError, Rows, Statement, StorageUnavailableError
from quiesce.checkpoints.home import Home
from quiesce.checkpoints.postgres import leases, schema
from quiesce.checkpoints.postgres.address import Address
from quiesce.errors import StorageError
from quiesce.redaction.credentials import is_plain_word

RECONNECT_TIMEOUT_SECONDS = 10  # applies only while no run depends on the database
MIN_KEY_LENGTH = 16
_SET_SHORT_LOCK_TIMEOUT = "SET lock_timeout = 50"

log = logging.getLogger("quiesce")


@functools.lru_cache(maxsize=512)
def _translate_placeholders(sql: str) -> str:
    """Replace `?` with `%s` in `sql`. LangGraph's statements already use `%s`."""
    return sql.replace("?", "%s")


def _replace_nul_characters(parameters: Sequence[Any]) -> list[Any]:
    """Replace NUL, which a text column rejects, in string `parameters`. Messages and results are bytes and keep it."""
    return [value.replace("\0", "\ufffd") if type(value) is str else value for value in parameters]


class _NotCommittedError(psycopg.Error):
    pass


class Postgres(Connection):
    checkpoint_tables = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
    raw: psycopg.Connection[Any]
    _lease: leases.Lease

    def __init__(self, home: Home, url: str) -> None:
        self._home, self.address = home, Address(url)
        self.location = self.address.display_name
        self.secrets = [] if is_plain_word(password := self.address.password) or len(password) < 8 else [password]
        self._should_retry: Callable[[], bool] = bool
        self._down_since = 0.0

    @contextmanager
    def open(self) -> Iterator[None]:
        if len(os.environ.get("QUIESCE_SECRET_KEY", "")) < MIN_KEY_LENGTH:
            raise StorageError(
                f"With Postgres, set QUIESCE_SECRET_KEY to the same {MIN_KEY_LENGTH} or more characters on every "
                "machine. Generate it with `openssl rand -hex 32`."
            )
        self._home.load_key()
        self._connect()
        try:
            self.raw.execute("SET lock_timeout = 0")
            schema.prepare_schema(self.raw, self._home.derive_key("key check"), self.location)
            self.raw.execute(_SET_SHORT_LOCK_TIMEOUT)
            self._acquire_lease()
            try:
                yield
            finally:
                self._lease.release(self.raw)
        finally:
            self.raw.close()

    def _connect(self) -> None:
        self.raw = self.address.connect(self.owner)
        self.raw.execute(f"SET idle_in_transaction_session_timeout = {int(leases.get_lease_seconds() * 2000)}")
        self.raw.execute(_SET_SHORT_LOCK_TIMEOUT)
        self.is_down = False

    def _acquire_lease(self) -> None:
        self._lease = leases.Lease(self.address, self.raw)
        self.owner = self._lease.owner

    def _replace_expired_lease(self) -> None:
        log.warning("This process was taken for dead, so its runs go on elsewhere.")
        self._lease.is_expired = True
        self._acquire_lease()

    @property
    def has_valid_lease(self) -> bool:
        return self._lease.is_valid

    def _reconnect(self) -> None:
        if not self.is_down:
            log.warning("%s can't be reached. Runs are paused until it reconnects.", self.location)
            self.is_down, self._down_since = True, time.monotonic()
        while True:
            try:
                self._connect()
                leases.disconnect_owner(self.raw, self.owner)
                return
            except psycopg.OperationalError:
                self.is_down = True
                if not self._should_retry() and time.monotonic() > self._down_since + RECONNECT_TIMEOUT_SECONDS:
                    raise
                time.sleep(0.1)

    def run_with_reconnect[T](self, operation: Callable[[], T], should_retry: Callable[[], bool]) -> T:
        self._should_retry = should_retry
        while True:
            if self.raw.closed:
                self._reconnect()
            try:
                if self._lease.is_expired:
                    self._replace_expired_lease()
                return operation()
            except psycopg.errors.LockNotAvailable:
                raise LockedError(f"Lock acquisition timed out in {self.location}.") from None
            except psycopg.Error as error:
                if not self.raw.closed and not isinstance(error, psycopg.errors.DeadlockDetected | _NotCommittedError):
                    raise

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        return self.raw.execute(_translate_placeholders(sql), _replace_nul_characters(parameters), binary=True)

    def execute_all(self, statements: Iterable[Statement]) -> None:
        with self.raw.pipeline():
            super().execute_all(statements)

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(psycopg.Error):
                self.raw.rollback()
            raise

    @contextmanager
    def transaction(self, key: str = "") -> Iterator[None]:
        with self._rollback_on_error():
            while (commit_count := self._begin_transaction()) is None:
                self.raw.rollback()
                self._replace_expired_lease()
            if key:
                self.lock(key)
            yield
        try:
            self.raw.commit()
        except psycopg.Error:
            if not self.raw.closed:
                raise
            if self._read_commit_count() != commit_count:
                raise _NotCommittedError from None

    def _begin_transaction(self) -> int | None:
        """Begin a transaction and return the owner's incremented commit count, or None if its lease has expired."""
        sql = f"BEGIN; UPDATE owners SET commits = commits + 1 WHERE owner = '{self.owner}' RETURNING commits"
        (cursor := self.raw.execute(sql, prepare=False)).nextset()
        return next((int(commit_count) for (commit_count,) in cursor), None)

    def _read_commit_count(self) -> int | None:
        """Reconnect and return the owner's commit count, which shows whether an unacknowledged commit succeeded.

        The row lock waits until the previous connection has closed.
        """
        while True:
            self._reconnect()
            with suppress(psycopg.OperationalError):
                rows = self.execute("SELECT commits FROM owners WHERE owner = ? FOR UPDATE", (self.owner,))
                return next((int(commit_count) for (commit_count,) in rows), None)

    def lock(self, key: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (key,))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self._rollback_on_error():
            self.raw.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield
        self.raw.commit()

    def is_alive(self, owner: str) -> bool:
        return bool(self.execute("SELECT 1 FROM owners WHERE owner = ?", (owner,)).fetchall())

    def sync(self) -> None:
        """Do nothing: a Postgres commit is already durable."""

    def truncate_log(self, *, wait: bool) -> bool:
        """Do nothing: the server's vacuum and log retention settings determine when deleted data is removed."""
        return True

    def translate_error(self, error: Exception) -> Exception:
        if isinstance(error, OSError):
            return StorageUnavailableError(
                "a directory", error.filename, f"{error.strerror}. Check the workspace and the home."
            )
        if not isinstance(error, psycopg.Error):
            return error
        message = str(error).strip().partition("\n")[0].rpartition("failed: ")[2].removeprefix("FATAL:").strip(" .")
        redacted_message = message.replace(self.address.password, "***") if len(self.address.password) > 3 else message
        return StorageUnavailableError(
            "Postgres", self.location, f"{redacted_message}. Check QUIESCE_DATABASE_URL and the server."
        )
