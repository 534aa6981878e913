"""`RunControl`: sets a run's final status and cancels its work."""

import asyncio
import contextvars
import time
from contextlib import suppress
from dataclasses import replace

from quiesce import events as ev
from quiesce.checkpoints.connection import StorageUnavailableError
from quiesce.errors import describe_error
from quiesce.redaction.vault import Vault
from quiesce.runtime.config import AgentConfig
from quiesce.runtime.drain import ActivityTracker
from quiesce.runtime.journal import Ownership, RunJournal
from quiesce.runtime.task_scope import TaskScope

CANCELLED = "It was cancelled."
PARENT_ENDED = "The run that it worked for ended first."
ABANDONED = "Its caller cancelled it, or stopped listening."


class RunControl:
    def __init__(
        self, config: AgentConfig, journal: RunJournal, tasks: TaskScope, vault: Vault, activity: ActivityTracker
    ) -> None:
        self.stopping = journal.ledger.ending  # set from any thread, before the `Deregister` event is recorded
        self.loop, self.halted, self.activity = tasks.loop, tasks.halted, activity
        self.children: list[RunControl] = []  # the controls of the running workers
        self.failure: Exception | None = None  # the error that prevented storing the final status
        self.finalization_lock = asyncio.Lock()
        self.can_pause = True
        self.is_pausing = False
        self.completes_on_close = False  # the caller reads a stream, and may close it after the answer
        self.is_abandoned = False  # the caller was cancelled, and the node has not re-raised that yet
        self._config, self._journal, self._tasks, self._vault = config, journal, tasks, vault
        self._started_at = time.monotonic() - journal.ledger.active_seconds

    @property
    def elapsed_seconds(self) -> float:
        """The run's execution time, excluding time spent queued or waiting for a decision."""
        return 0.0 if self._journal.ledger.state.status == "pending" else time.monotonic() - self._started_at

    def set_status(self, status: ev.Status) -> None:
        current = self._journal.ledger.state.status
        if current != status and self.stopping is None:
            if current == "pending":
                self._started_at = time.monotonic()
            self._journal.record(ev.StatusChange(status))

    def stop(
        self, ending: ev.Final, reason: str | None = None, *, rollback: bool = True, explain: bool = False
    ) -> None:
        """Set the run's final status and cancel its work. Only the first call has an effect. Thread-safe.

        Args:
            ending: The run's final status.
            reason: Why the run did not complete, or a caveat about its answer.
            rollback: Whether undo hooks run if the run does not complete.
            explain: Whether the answer is a summary of the partial results.
        """
        if self.stopping is not None or self._journal.is_released:
            return
        keeps_effects = ending != "cancelled" and self._config.on_failure == "keep"  # including a failed worker's
        self.stopping = ev.Deregister(ending, reason, rollback and not keeps_effects, explain)
        if ending != "completed":
            self._cancel_work()

    def fail(self, error: Exception) -> None:
        """Fail the run with `error`. The reason omits the storage location, because API clients can read it."""
        self.stop(
            "failed", error.public_message if isinstance(error, StorageUnavailableError) else describe_error(error)
        )

    def drop(self) -> None:
        """Cancel the run's work in this process without finalizing it or recording further events. Thread-safe."""
        if not self._journal.is_released:
            self._journal.ownership = Ownership.DROPPING
            self.stopping = self.stopping or ev.Deregister("failed")
            self._cancel_work()

    def _cancel_work(self) -> None:
        for scope in list(self._tasks.scopes.values()):
            if self._journal.is_dropped or not scope.is_hook:  # a failed worker's hook may be running
                scope.stop()
        for child in self.children.copy():
            child.stop("cancelled", PARENT_ENDED)
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.record_ending, context=contextvars.Context())

    def record_ending(self) -> None:
        """Record the `Deregister` event and resolve `halted`. Call it on the run's event loop."""
        if self.stopping is not None and self._journal.ledger.ending is None:
            reason = self.stopping.reason and self._vault.redact(self.stopping.reason)
            self._journal.record(replace(self.stopping, reason=reason), ev.StatusChange("stopping"))
        if not self.halted.done():
            self.halted.set_result(None)

    def apply_cancel_and_timeouts(self, cancel: str | None) -> None:
        """Apply the stored `cancel` request and the timeouts. Runs on the database thread, which tools cannot block."""
        now, limit = time.monotonic(), self._config.limits.seconds
        if cancel is not None:
            self.stop("cancelled", CANCELLED, rollback=cancel == "rollback")
        if limit is not None and self.elapsed_seconds > limit and not self._journal.ledger.goal.attended:
            self.stop("failed", f"It reached its limit of {limit:g} seconds.", explain=True)
        for scope in list(self._tasks.scopes.values()):
            if now > scope.deadline:
                scope.time_out()

    def raise_if_unstored(self) -> None:
        """Raise `failure` if the run completed but its final status could not be stored."""
        if self.failure is not None and self._journal.ledger.state.status == "completed":
            raise self.failure
