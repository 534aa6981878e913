"""The database thread. It owns the connection, so that no event loop blocks on a lock, a disk or a network.

Writes are deferred: they are queued in order and committed in one transaction at the next `flush`, query or tick. A
failed batch stays queued and is retried, so a later write is never committed without the earlier ones.

A job waits only for the writes that were deferred before it. One commit and one fsync therefore serve all queued
jobs, and the cost per job does not grow with the queue length.
"""

import asyncio
import atexit
import contextvars
import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from quiesce.checkpoints.connection import Connection, LockedError, Statement
from quiesce.errors import StorageError
from quiesce.utils.throttle import prioritize_thread

TICK_SECONDS = 0.1
IDLE_TIMEOUT_SECONDS = 1.0


@dataclass
class _Job:
    operation: Callable[[Connection], Any] | None  # None is a request to close the connection
    future: Future[Any]
    sequence: int
    submitted_at: float = field(default_factory=time.monotonic)


class DatabaseClient(Protocol):
    def on_tick(self, db: Connection) -> None:
        """Do periodic work. Called on the database thread every `TICK_SECONDS`."""

    @property
    def has_active_runs(self) -> bool:
        """Whether runs depend on the database, so that operations are retried until an outage ends."""


class Database:
    """Runs operations on the database thread. Opens on first use, and closes when idle and unreferenced."""

    def __init__(self, connection: Connection, client: DatabaseClient) -> None:
        self.connection = connection
        self.retries_outages = True  # a process that has to exit sets it to False
        self._client = client
        self._deferred: deque[tuple[str | None, Sequence[Statement]]] = deque()
        self._blocked_jobs: deque[_Job] = deque()
        self._sequence_counter = itertools.count(1)
        self._written_sequence = self._synced_sequence = 0  # each covers the writes deferred before it
        self._needs_log_truncation = False
        self._reference_count = 0
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    @property
    def owner(self) -> str:
        return self.connection.owner

    def acquire_reference(self) -> None:
        """Keep the connection open, and `owner` alive for other processes, until the reference is released."""
        with self._lock:
            self._reference_count += 1

    def release_reference(self) -> None:
        with self._lock:
            self._reference_count -= 1

    @contextmanager
    def keep_open(self) -> Iterator[None]:
        self.acquire_reference()
        try:
            yield
        finally:
            self.release_reference()

    def defer(self, *statements: Statement, owner: str | None = None) -> None:
        """Queue `statements` for one atomic commit. They must not violate a constraint.

        The caller must hold a reference to the database. The statements are discarded if the lease of `owner` has
        expired by then, because it no longer owns its runs.
        """
        self._deferred.append((owner, statements))

    def mark_erased(self) -> None:
        """Record that the write-ahead log may still contain deleted data."""
        self._needs_log_truncation = True

    def truncate_log(self, *, wait: bool) -> None:
        """Remove deleted data from the write-ahead log. Call it on the database thread."""
        self._needs_log_truncation = not self.connection.truncate_log(wait=wait)

    async def flush(self, *, power_safe: bool = False) -> None:
        """Commit the deferred writes. With `power_safe`, also sync them to disk so that they survive power loss."""
        if power_safe:
            sequence = next(self._sequence_counter)
            await self.run(lambda db: self._sync_to_disk(sequence))
        elif self._deferred or self._thread is None:
            await self.run(lambda db: None)

    async def run[T](self, operation: Callable[[Connection], T]) -> T:
        """Run `operation` on the database thread. It is retried if the connection breaks before it commits."""
        return await asyncio.wrap_future(self.submit(operation))

    def submit[T](self, operation: Callable[[Connection], T] | None) -> Future[T]:
        job = _Job(operation, Future(), next(self._sequence_counter))
        job.future.set_running_or_notify_cancel()
        with self._lock:
            if self._pid != os.getpid():  # after a fork, the thread exists only in the parent
                self._pid, self._thread, self._jobs = os.getpid(), None, queue.SimpleQueue()
            self._jobs.put(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_thread, name="quiesce-database", daemon=True)
                contextvars.Context().run(self._thread.start)
        return job.future

    def close(self) -> None:
        """Close the connection unless it is still referenced. Blocks."""
        if (thread := self._thread) is not None and self._pid == os.getpid() and not self.connection.is_down:
            with suppress(StorageError):
                if self.submit(None).result():
                    thread.join()

    def _run_thread(self) -> None:
        while True:
            close_job: _Job | None = None
            failure: Exception | None = None
            atexit.register(self.close)
            try:
                with self.connection.open():
                    close_job = self._process_jobs_until_idle()
            except Exception as error:
                failure = self.connection.translate_error(error)
            atexit.unregister(self.close)
            with self._lock:
                while failure is not None and not self._jobs.empty():
                    self._jobs.get().future.set_exception(failure)
                is_drained = self._jobs.empty()
                if is_drained:
                    self._thread = None
            if close_job is not None:
                close_job.future.set_result(is_drained)
            if is_drained:
                return

    def _process_jobs_until_idle(self) -> _Job | None:
        last_job_at = last_tick_at = time.monotonic()
        while True:
            job = None
            with suppress(queue.Empty):
                job = self._jobs.get(timeout=TICK_SECONDS)
            now = time.monotonic()
            if job is not None and job.operation is not None:
                last_job_at = now
                try:
                    with prioritize_thread(job.submitted_at):
                        job.future.set_result(self._execute_operation(job.operation, job.sequence))
                except LockedError:
                    self._blocked_jobs.append(job)
                except Exception as error:
                    job.future.set_exception(self.connection.translate_error(error))
                if now - last_tick_at < TICK_SECONDS:
                    continue
            last_tick_at = now
            if self._blocked_jobs:
                self._jobs.put(self._blocked_jobs.popleft())
                last_job_at = now
            is_closing = job is not None and job.operation is None
            is_idle = is_closing or now - last_job_at > IDLE_TIMEOUT_SECONDS
            is_in_use = self._reference_count > 0 or bool(self._blocked_jobs)
            with prioritize_thread(job.submitted_at if job else now):
                self._run_tick(should_truncate=is_idle and self._needs_log_truncation, wait=not is_in_use)
            if is_idle and not is_in_use and (is_closing or not self._deferred):
                return job if is_closing else None
            if job is not None and is_closing:
                job.future.set_result(False)

    def _run_tick(self, *, should_truncate: bool, wait: bool) -> None:
        try:
            self.connection.run_with_reconnect(lambda: self._client.on_tick(self.connection), self._should_retry)
            self._execute_operation(
                lambda db: self.truncate_log(wait=wait) if should_truncate else None, next(self._sequence_counter)
            )
        except Exception as error:  # the next job that needs the database reports it
            if not isinstance(self.connection.translate_error(error), StorageError):
                raise

    def _should_retry(self) -> bool:
        return self.retries_outages and (bool(self._deferred) or self._client.has_active_runs)

    def _execute_operation[T](self, operation: Callable[[Connection], T], sequence: int) -> T:
        def commit_and_execute() -> T:
            if sequence > self._written_sequence:
                self._commit_deferred()
            return operation(self.connection)

        return self.connection.run_with_reconnect(commit_and_execute, self._should_retry)

    def _commit_deferred(self) -> None:
        db, sequence = self.connection, next(self._sequence_counter)
        if group_count := len(self._deferred):
            with db.transaction():
                groups = (self._deferred[index] for index in range(group_count))
                db.execute_all(statement for owner, group in groups if owner in (None, db.owner) for statement in group)
            for _ in range(group_count):
                self._deferred.popleft()
        self._written_sequence = sequence

    def _sync_to_disk(self, sequence: int) -> None:
        if sequence > self._synced_sequence:
            self._commit_deferred()  # include the writes of later jobs in this sync
            self.connection.sync()
            self._synced_sequence = self._written_sequence
