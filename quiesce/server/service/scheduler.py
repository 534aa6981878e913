"""Schedules a service's runs. The base scheduler, used with SQLite, executes them immediately in this process."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakSet

from quiesce import events as ev
from quiesce.agent.manager import RunManager
from quiesce.agent.run import Run
from quiesce.checkpoints.runs import Row
from quiesce.errors import DecisionError, InputError, UnknownRun, WrongAgent
from quiesce.runtime.lifecycle import finalization, handoff
from quiesce.runtime.session import Session

log = logging.getLogger("quiesce")


class Scheduler:
    def __init__(self, manager: RunManager[Run]) -> None:
        self._manager, self._resources = manager, manager.resources
        self._sessions: WeakSet[Session] = WeakSet()  # excludes runs that the host application started
        self._tasks: set[asyncio.Task[None]] = set()
        self._reported_run_ids: set[str] = set()
        self.is_stopping = False

    async def start(self) -> None:
        pass

    async def dispatch(self, session: Session) -> None:
        """Execute `session`, whose run was just admitted or received a decision."""
        await self._launch_session(session, contextvars.copy_context())

    async def _launch_session(
        self, session: Session, context: contextvars.Context | None = None
    ) -> asyncio.Task[None] | None:
        if self.is_stopping and session.control.stopping is None and not session.row.ended:
            await finalization.suspend_run(session)
            await self.recover_run(session.row)
            return None
        self._sessions.add(session)
        self._tasks.add(task := self._manager.runner.launch(session, context=context))
        task.add_done_callback(self._tasks.discard)
        return task

    async def claim_run(self, run_id: str, predicate: Callable[[Row], bool]) -> asyncio.Task[None] | None:
        return await self._manager.runner.claim_and_launch(run_id, predicate, self._launch_session)

    async def recover_run(self, row: Row) -> None:
        """Claim and continue the orphaned run in `row`, unless the service is stopping."""
        if not self.is_stopping:
            await self.claim_run(
                row.id,
                lambda current_row: (
                    not current_row.ended and bool(current_row.status != "waiting" or current_row.cancel)
                ),
            )

    async def recover_orphans(self) -> None:
        for row in await self._resources.store.queries.list_orphaned():
            if row.agent in self._resources.identity.names:
                await self.log_claim_errors(row.id, self.recover_run(row))

    async def retry_model(self, run_id: str, request_ids: list[str]) -> None:
        """Approve the `retry` requests of a waiting run, unless they are already decided."""
        decisions = [ev.Decision(request_id, "approve") for request_id in request_ids]
        with suppress(DecisionError, TimeoutError):
            await self._manager.decide(await self._manager.get(run_id), decisions, timeout=0, dispatch=self.dispatch)

    async def log_claim_errors(self, run_id: str, claim: Awaitable[object]) -> None:
        """Await `claim`, logging a failure (such as a wrong key) once per run so that other runs still proceed."""
        try:
            await claim
        except (InputError, UnknownRun, WrongAgent) as error:
            if run_id not in self._reported_run_ids:
                self._reported_run_ids.add(run_id)
                log.error("Run %s cannot be claimed. %s", run_id, error)

    async def stop(self, grace_seconds: float) -> list[Row]:
        """Drain this scheduler's active sessions within `grace_seconds`, and return the rows of those handed off."""
        self.is_stopping = True
        sessions = [session for session in self._sessions if not session.journal.is_closed]
        await asyncio.gather(*(handoff.drain_session(session, grace_seconds) for session in sessions))
        if self._tasks:
            await asyncio.wait(self._tasks)
        return [session.row for session in sessions if session.journal.is_dropped]
