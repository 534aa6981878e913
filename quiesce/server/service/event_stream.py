"""Streams a run's events from a cursor until the run ends."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quiesce import events as ev
from quiesce.agent.transcript import get_message_text
from quiesce.checkpoints import runs
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.drafts import Draft
from quiesce.checkpoints.ledger import AUDIT_TEXT_CHARS
from quiesce.checkpoints.store import Store
from quiesce.errors import RunLost, StorageError, UnknownRun
from quiesce.redaction.personal import mask_data
from quiesce.runtime.calls.messages import get_end_message_id, strip_ending_note
from quiesce.server.service.cursor import StreamCursor
from quiesce.server.service.notifier import RunNotifier
from quiesce.utils.throttle import wait_for_throttle

type Batch = list[tuple[str, ev.Event]]


def _extract_texts(message: dict[str, Any]) -> list[str]:
    """Return the text and reasoning of `message`. An end message yields only the partial response before its note."""
    text, reasoning = get_message_text(message), message["data"].get("additional_kwargs", {}).get("reasoning_content")
    if message["data"].get("id", "").endswith(get_end_message_id("")):
        return [strip_ending_note(text)]
    return [] if message["type"] == "tool" else [text, str(reasoning or "")]


def _restore_full_texts(db: Connection, run_id: str, events: list[ev.Event]) -> list[ev.Event]:
    """Replace the masked and truncated texts in an ended run's `events` with the originals from its conversation.

    The audit trail stores only masked text, but the run's own user may read the original.
    """
    originals: dict[str, list[str]] = {}
    for text in filter(
        None, (text for message in runs.read_conversation(db, "id", run_id) for text in _extract_texts(message))
    ):
        originals.setdefault(mask_data(text, AUDIT_TEXT_CHARS), []).append(text)
    return [
        replace(event, text=originals[event.text].pop(0))
        if isinstance(event, ev.Text | ev.Reasoning | ev.UserMessage) and originals.get(event.text)
        else event
        for event in events
    ]


class EventStream:
    def __init__(self, store: Store, notifier: RunNotifier, run_id: str, cursor: StreamCursor) -> None:
        self._store, self._notifier, self._run_id, self._cursor = store, notifier, run_id, cursor
        self._draft = Draft(run_id)  # loaded from the database when another machine runs it
        self.status: ev.Status = "pending"  # as of the last batch

    async def iter_batches(self, heartbeat_seconds: float, is_closed: Callable[[], bool]) -> AsyncGenerator[Batch]:
        """Yield batches of events until the run ends or `is_closed()` is true.

        An empty batch is yielded first if no event is available, and after each `heartbeat_seconds` without events.
        """
        loop, heartbeat_at = asyncio.get_running_loop(), 0.0
        with self._notifier.subscribe(self._run_id) as wakeup, suppress(UnknownRun):  # raised if the thread is deleted
            while not is_closed():
                wakeup.clear()
                if (batch := await self._read_batch()) or loop.time() >= heartbeat_at:
                    yield batch
                    heartbeat_at = loop.time() + heartbeat_seconds
                if self.status in ev.FINAL:
                    return
                if not wakeup.is_set():
                    timer = loop.call_at(heartbeat_at, wakeup.set)
                    try:
                        await wakeup.wait()
                    finally:
                        timer.cancel()
                await wait_for_throttle(len(self._notifier))

    async def _read_batch(self) -> Batch:
        if (session := self._notifier.get_local_session(self._run_id)) is None:
            return await self._store.db.run(self._read_stored_batch)
        cursor, events = replace(self._cursor), session.ledger.events[self._cursor.event_count :]
        batch, status = cursor.read(events, session.journal.draft), session.ledger.state.status
        try:
            if events:  # persist first, or a crash could lose events that the client has received
                await session.journal.flush()
        except RunLost:
            return []
        except StorageError:  # the run fails with this error, and the client must receive those events
            pass
        self._cursor, self.status, self._draft = cursor, status, Draft(self._run_id)
        return batch

    def _read_stored_batch(self, db: Connection) -> Batch:
        offset = self._cursor.event_count
        with db.snapshot():
            if not (rows := runs.select_runs(db, "id = ?", self._run_id)):
                raise UnknownRun(self._run_id)
            if rows[0].ended:
                events = _restore_full_texts(db, self._run_id, runs.read_events(db, self._run_id))[offset:]
            else:
                events = runs.read_events(db, self._run_id, offset)
            if self._store.is_shared:
                self._draft.load(db)
        self.status = rows[0].status
        return self._cursor.read(events, self._draft)
