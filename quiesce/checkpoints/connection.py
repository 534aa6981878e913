"""The database interface of the storage layer, whose SQL is valid in both SQLite and Postgres."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from quiesce.errors import StorageError

type Statement = tuple[str, Sequence[Any]]


class LockedError(StorageError):
    """Another process, possibly suspended, holds a lock. The job is retried later and does not block other jobs."""


class StorageUnavailableError(StorageError):
    """Storage is inaccessible. `public_message` names only `resource` and omits its `location`."""

    def __init__(self, resource: str, location: str, reason: str) -> None:
        super().__init__(f"Can't use {location}: {reason}")
        self.public_message = f"Can't use {resource}: {reason}"


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


def format_placeholders(values: Sequence[Any]) -> str:
    """Return one SQL placeholder per item of `values`, or "NULL", which matches no row, if it is empty."""
    return ", ".join("?" * len(values)) or "NULL"


class Connection(ABC):
    """A database connection. Its methods block, and only the database thread calls them."""

    checkpoint_tables: ClassVar[tuple[str, ...]]
    location: str  # for error messages
    secrets: Sequence[str] = ()  # credentials in the database URL
    owner = ""  # the id under which other processes see this connection
    is_down = False  # whether the database is currently unreachable

    @abstractmethod
    def open(self) -> AbstractContextManager[None]:
        """Connect, migrate the schema and register `owner`."""

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Rows: ...

    def execute_all(self, statements: Iterable[Statement]) -> None:
        for sql, parameters in statements:
            self.execute(sql, parameters)

    @abstractmethod
    def transaction(self, key: str = "") -> AbstractContextManager[None]:
        """Open a write transaction. Transactions with the same `key` are serialized."""

    @abstractmethod
    def lock(self, key: str) -> None:
        """Acquire the lock `key` until the open transaction ends."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Open a read transaction with a consistent snapshot."""

    @abstractmethod
    def is_alive(self, owner: str) -> bool: ...

    @abstractmethod
    def sync(self) -> None:
        """Make committed transactions durable against power loss."""

    @abstractmethod
    def truncate_log(self, *, wait: bool) -> bool:
        """Remove deleted rows from the write-ahead log. Return False if the call has to be retried."""

    @abstractmethod
    def translate_error(self, error: Exception) -> Exception:
        """Return a `StorageError` if `error` is a database error, otherwise `error`."""

    def run_with_reconnect[T](self, operation: Callable[[], T], should_retry: Callable[[], bool]) -> T:
        """Call `operation`, and retry if the connection breaks. There is no timeout while `should_retry()` is true."""
        return operation()

    @property
    def has_valid_lease(self) -> bool:
        """Whether other processes still consider `owner` alive. Thread-safe."""
        return True
