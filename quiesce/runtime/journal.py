"""`RunJournal`: records a run's events in its ledger and in storage, and passes them to its listeners."""

import asyncio
import contextvars
import enum
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from quiesce import events as ev
from quiesce.checkpoints import runs
from quiesce.checkpoints.connection import Statement
from quiesce.checkpoints.drafts import Draft
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.checkpoints.store import Store
from quiesce.errors import RunLost
from quiesce.redaction.vault import Vault


class Ownership(enum.Enum):
    """The state of this process's claim on a run. Writes are allowed only in `OWNED`."""

    OWNED = enum.auto()
    RELEASING = enum.auto()  # being released, to wait or to resume in another process
    RELEASED = enum.auto()
    DROPPING = enum.auto()  # lost or handed off during a step; its work is being cancelled
    DROPPED = enum.auto()


class RunJournal:
    def __init__(self, store: Store, row: Row, ledger: Ledger, vault: Vault, ownership: Ownership) -> None:
        self.ledger, self.ownership = ledger, ownership
        self.draft = Draft(row.id, self.write if store.is_shared else None)
        self.listeners: list[Callable[[ev.Event | None], None]] = []  # None signals that the session has closed
        self.on_ownership_lost: Callable[[], None] | None = None  # called when another process is found to own the run
        self._store, self._row, self._vault, self._loop = store, row, vault, asyncio.get_running_loop()

    @property
    def is_released(self) -> bool:
        """Whether this session may no longer write."""
        return self.ownership is not Ownership.OWNED

    @property
    def is_dropped(self) -> bool:
        return self.ownership in (Ownership.DROPPING, Ownership.DROPPED)

    @property
    def is_closed(self) -> bool:
        """Whether this session has released the run, or never claimed it."""
        return self.ownership in (Ownership.RELEASED, Ownership.DROPPED)

    def write(self, *statements: Statement) -> None:
        """Queue `statements`, which are committed together by the next flush."""
        if not self.is_released:
            self._store.db.defer(*statements, owner=self._row.owner)

    def record(self, *events: ev.Event, emit: bool = True) -> None:
        """Add `events` to the ledger, queue them for storage and, with `emit`, pass them to the listeners."""
        if self.is_released:
            return
        self.write(*(statement for event in events for statement in runs.append_event(self._row.id, event)))
        for event in events:
            self.ledger.add(event)
            if emit:
                self.emit(event)

    def emit(self, event: ev.Event | None) -> None:
        for listener in self.listeners.copy():
            listener(event)

    def notify(self, kind: Literal["progress", "warning"], text: str) -> None:
        """Record a `Notice` event. Thread-safe."""

        def record_notice() -> None:
            if self.ledger.cleanup is None:
                self.record(ev.Notice(kind, self._vault.redact(text)))

        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(record_notice, context=contextvars.Context())

    async def flush(self, *, power_safe: bool = False) -> None:
        """Commit the queued statements, syncing to disk if `power_safe`. Raise `RunLost` if ownership was lost."""
        db = self._store.db
        await db.flush(power_safe=power_safe)
        while not db.connection.has_valid_lease and self._row.owner == db.owner and not self.is_dropped:
            await asyncio.sleep(0.05)
        self.require_ownership()

    def require_ownership(self) -> None:
        """Raise `RunLost` if this process has dropped the run, or another has taken it over."""
        if self._row.owner != self._store.db.owner and self.on_ownership_lost is not None:
            self.on_ownership_lost()
        if self.is_dropped:
            raise RunLost(f"Run {self._row.id} is no longer owned by this process.")

    def close(self) -> None:
        """Notify the listeners that the session has closed, and break reference cycles."""
        self.ownership = Ownership.DROPPED if self.is_dropped else Ownership.RELEASED
        self.emit(None)
        self.listeners, self.draft, self.on_ownership_lost = [], Draft(self._row.id), None
