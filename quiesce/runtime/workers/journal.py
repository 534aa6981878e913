"""`WorkerJournal`: a worker has no row of its own, so its events go to its parent's journal."""

import time
from dataclasses import replace

from quiesce import events as ev
from quiesce.checkpoints import tree
from quiesce.checkpoints.drafts import Draft
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.store import StoredRun
from quiesce.runtime.journal import Ownership, RunJournal
from quiesce.runtime.session import Resources, Session

_PRIVATE_EVENTS = (ev.Text, ev.Reasoning, ev.UserMessage, ev.StatusChange, ev.Deregister, ev.Cleanup)


class WorkerJournal(RunJournal):
    def __init__(self, parent: Session, worker_id: str, ledger: Ledger) -> None:
        super().__init__(parent.resources.store, parent.row, ledger, parent.vault, Ownership.OWNED)
        self.draft = Draft(worker_id)  # its text is not streamed
        self._parent, self._worker_id = parent.journal, worker_id

    def report_status(self, status: ev.Status, reason: str | None = None, answer: str | None = None) -> None:
        last_change = self._parent.ledger.workers[self._worker_id]
        self._parent.record(replace(last_change, status=status, reason=reason, answer=answer, at=time.time()))

    def record(self, *events: ev.Event, emit: bool = True) -> None:
        if self.is_released:
            return
        for event in events:
            self.ledger.add(event)
            # So that it is not resumed after a crash.
            if isinstance(event, ev.Deregister) and event.ending == "failed":
                self.report_status("stopping", event.reason)
        shared_events = (
            event
            for event in events
            if not isinstance(event, _PRIVATE_EVENTS) and not (isinstance(event, ev.Retry) and event.void)
        )
        self._parent.record(
            *(event if event.worker else replace(event, worker=self._worker_id) for event in shared_events)
        )

    async def flush(self, *, power_safe: bool = False) -> None:
        await self._parent.flush(power_safe=power_safe)

    def require_ownership(self) -> None:
        self._parent.require_ownership()

    def close(self) -> None:
        """Report the worker's final status, or "waiting" if it has none, and close the journal."""
        ending, cleanup = self.ledger.ending, self.ledger.cleanup
        if not self.is_released and ending and cleanup:
            self.report_status(ending.ending, ending.reason, cleanup.answer)
        elif not self.is_released:
            self.report_status("waiting")
        super().close()


def open_worker_session(parent: Session, resources: Resources, worker_id: str) -> Session:
    """Return the session of a worker. It shares the vault, processes and `workdir` of its `parent`."""
    ledger = Ledger(tree.iter_worker_events(parent.ledger.events, worker_id))
    stored = StoredRun(parent.row, ledger, is_new=ledger.state.status == "pending")
    journal = WorkerJournal(parent, worker_id, ledger)
    session = Session(resources, stored, parent.vault, journal, parent.tasks.create_child(), parent)
    session.id, session.model.recalled_memories = worker_id, []
    journal.report_status("executing" if session.control.stopping is None else "stopping", ledger.state.reason)
    return session
