"""`RunView`: the read-only base class of `Run`, which tracks a run in any process."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

from quiesce import events as ev
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import QUEUED, Row
from quiesce.errors import QuiesceError
from quiesce.policies import review
from quiesce.runtime.session import Resources, Session

POLL_SECONDS = 0.02
FAILOVER_TIMEOUT_SECONDS = 5


class RunView:
    """A read-only view of a run.

    Its properties update live while this handle drives the run. Otherwise they reflect the last `await` on it.

    Attributes:
        id: The run's id.
        thread_id: The id of the run's thread.
        user_id: The id of the run's user, or None.
    """

    def __init__(self, resources: Resources, row: Row, ledger: Ledger) -> None:
        self.id, self.thread_id, self.user_id = row.id, row.thread_id, row.user_id
        self._resources, self.row, self.ledger = resources, row, ledger
        self._unread_events = deque(ledger.events)
        self.session: Session | None = None
        self.task: asyncio.Task[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._reported_requests = ledger.pending_requests or None
        self._orphaned_at: float | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.status}>"

    @property
    def status(self) -> ev.Status:
        """The run's status. "waiting" and the final statuses are reported only once they are stored."""
        status = self.ledger.state.status
        if self.session is not None and not self.session.journal.is_closed and status in (*ev.FINAL, "waiting"):
            return "stopping" if status in ev.FINAL else "executing"  # not yet stored
        return status

    @property
    def reason(self) -> str | None:
        """The reason that the run did not complete or that its answer is incomplete, or None."""
        return self.ledger.state.reason

    @property
    def answer(self) -> str | None:
        """The final answer, or None if the run has not ended or produced none."""
        return self.ledger.cleanup.answer if self.ledger.cleanup else None

    @property
    def output(self) -> Any:
        """The answer as an instance of the agent's `output` class. None without one, or until the run completes."""
        return review.parse_output(self._resources.config.output, self.ledger)

    @property
    def plan(self) -> list[ev.Step]:
        """The steps of the current plan, or an empty list if there is none."""
        return list(self.ledger.plan)

    @property
    def workers(self) -> list[ev.WorkerChange]:
        """The latest state of each worker, including nested workers."""
        return list(self.ledger.workers.values())

    @property
    def receipt(self) -> ev.Receipt | None:
        """The report of the run's cleanup, or None until the run has ended."""
        return self.ledger.cleanup.receipt if self.ledger.cleanup else None

    @property
    def usage(self) -> ev.Usage:
        """The run's total model calls, tokens and cost."""
        return self.ledger.usage

    @property
    def events(self) -> list[ev.Event]:
        """All events so far, in order, with streamed text merged into complete events."""
        return list(self.ledger.events)

    @property
    def pending(self) -> list[ev.Request]:
        """The requests that are waiting for a decision. A decision without an `id` applies to these."""
        self._mark_pending_reported()
        return self.ledger.pending_requests

    def to_dict(self) -> dict[str, Any]:
        """Summarize the run.

        Returns:
            A JSON-serializable dict with the ids, status, answer, plan, pending requests, receipt and usage.
        """
        self._mark_pending_reported()
        summary = review.summarize_run(self._resources.config.output, self.ledger)
        return {"id": self.id, "thread_id": self.thread_id, **summary, "status": self.status}

    def _mark_pending_reported(self) -> None:
        """Record the pending requests as reported, so that a decision without an id applies only to those."""
        self._reported_requests = self.ledger.pending_requests or self._reported_requests

    async def __aiter__(self) -> AsyncIterator[ev.Event]:
        """Iterate over the run's events until it ends or waits for a decision.

        Yields:
            Each event that this handle has not yielded before.

        Raises:
            QuiesceError: If the process that was executing the run died.
        """
        while True:
            while self._unread_events:
                event = self._unread_events.popleft()
                if isinstance(event, ev.Request):
                    self._reported_requests = [
                        *(
                            request
                            for request in self._reported_requests or ()
                            if request in self.ledger.pending_requests and request != event
                        ),
                        event,
                    ]
                yield event
            if not await self._wait_for_update() and not self._unread_events:
                self._check_idle_state()
                return

    async def wait(self) -> Self:
        """Wait until the run ends or needs a decision. Cancelling this call does not cancel the run.

        Returns:
            This handle.

        Raises:
            QuiesceError: If the process that was executing the run died.
        """
        await self.wait_until_idle()
        self._check_idle_state()
        return self

    def attach_session(self, session: Session) -> None:
        """Subscribe this handle to a session in this process. For internal use.

        Args:
            session: The session that has claimed the run.
        """
        self._unread_events.extend(session.ledger.events[len(self.ledger.events) :])
        self.session, self.row, self.ledger = session, session.row, session.ledger
        session.journal.listeners.append(self._handle_event)

    def _handle_event(self, event: ev.Event | None) -> None:
        if event is not None:
            self._unread_events.append(event)
        while self._waiters:
            with suppress(asyncio.InvalidStateError):
                self._waiters.pop().set_result(None)

    async def refresh(self) -> None:
        """Load the run's latest state from the database, unless this handle is attached to a live session.

        Raises:
            UnknownRun: If the run has been deleted.
        """
        if self.session is not None and self.session.journal.is_dropped:
            # The session's last events may not have been stored.
            self.row, events = await self._resources.store.read_run(self.id)
            self._unread_events.extend(events[len(self.ledger.events) :])
            self.session, self.ledger = None, Ledger(events)
        elif self.session is None or self.session.journal.is_closed:
            ledger, known_count = self.ledger, len(self.ledger.events)
            row, events = await self._resources.store.read_run(self.id, known_count)
            if ledger is self.ledger:
                self.row, self.session = row, None
                for event in events[len(ledger.events) - known_count :]:
                    ledger.add(event)
                    self._unread_events.append(event)

    async def _wait_for_update(self, *, owned_only: bool = False) -> bool:
        """Wait for the next event or poll interval, and return whether the run is still active.

        With `owned_only`, a run that is queued or awaiting failover counts as inactive.
        """
        session = self.session
        if session is not None and not session.journal.is_closed:
            if session.tasks.loop is asyncio.get_running_loop():
                self._waiters.append(waiter := session.tasks.loop.create_future())
                await waiter
            else:
                await asyncio.sleep(POLL_SECONDS)
            return True
        if (task := self.task) and not task.done() and task.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([task])  # the graph executes one more step after the run is released
            return True
        is_settled = session is not None and (
            session.control.failure is not None or not self.ledger.is_finalization_pending
        )
        if session is not None and is_settled and not session.journal.is_dropped and self.status in ev.FINAL:
            return False
        await self.refresh()
        is_active = self.row.owner not in (None, QUEUED) if owned_only else self._expects_progress()
        if is_active and not self._unread_events:
            await asyncio.sleep(POLL_SECONDS)
        return is_active

    def _expects_progress(self) -> bool:
        """Return whether the run has an owner or, on a shared database, is within the failover timeout."""
        if self.row.owner is not None or not self._resources.store.is_shared or self.status in (*ev.FINAL, "waiting"):
            self._orphaned_at = None
            return self.row.owner is not None
        self._orphaned_at = self._orphaned_at or time.monotonic()
        return time.monotonic() < self._orphaned_at + FAILOVER_TIMEOUT_SECONDS

    async def wait_until_idle(self, *, owned_only: bool = False) -> None:
        """Wait until no process is executing the run or about to. For internal use; see `wait`.

        Args:
            owned_only: Whether a run that is queued or awaiting failover counts as idle.
        """
        while await self._wait_for_update(owned_only=owned_only):
            if self.session is None:
                await asyncio.sleep(POLL_SECONDS)

    def _check_idle_state(self) -> None:
        """Record the pending requests, and raise if the run's completion was not stored or its process died."""
        self._mark_pending_reported()
        if self.session is not None:
            self.session.control.raise_if_unstored()
        if self.status not in (*ev.FINAL, "waiting"):
            raise QuiesceError(f"The process that was executing run {self.id} died. Resume or cancel the run.")
