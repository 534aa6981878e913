"""`UserScope`: one user's access to runs and threads. Other users' resources are reported as not found."""

import asyncio
import json
from collections import Counter
from contextlib import aclosing, suppress
from typing import Any

from quiesce import events as ev
from quiesce.agent.run import Run
from quiesce.checkpoints import listing, quotas
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.errors import DecisionError, InputError, UnknownRun
from quiesce.server.service.cursor import StreamCursor
from quiesce.server.service.event_stream import EventStream
from quiesce.server.service.service import Service
from quiesce.server.service.user_files import NotFoundError, UserFiles

TASK_SECONDS = 5  # how long `wait_for_answer` waits in any status other than "planning"
MAX_WAIT_SECONDS = 60
PAUSE_SECONDS = 2  # how long a decision waits for the run to pause


class DecisionTooEarlyError(DecisionError):
    """The run did not pause within `PAUSE_SECONDS`, so the client must retry the decision."""


def _require_pending(run: Run, request_ids: list[str]) -> None:
    for request_id in Counter(request_ids) - Counter(request.id for request in run.pending):
        raise DecisionError(f"Request {request_id} no longer waits: it was decided, or the run has ended.")


class UserScope:
    def __init__(self, service: Service, user_id: str) -> None:
        self.service, self.user_id = service, user_id
        self._resources, self._store, self._settings = service.resources, service.store, service.settings
        self._manager, self._dispatch = service.agent.manager, service.scheduler.dispatch
        self.files = UserFiles(self._resources.config.workspace, user_id, self._store.home, self._settings.upload_mb)

    async def consume_rate_limit(self) -> None:
        """Count one request against the user's rate limit. Raise `Overloaded` if it is exceeded."""
        await self._store.consume_rate_limit(self.user_id, self._settings.rate)

    async def submit(
        self, text: str, thread_id: str | None, idempotency_key: str | None, *, attended: bool
    ) -> tuple[Run, bool]:
        """Store a run. Return it, and whether an earlier submission with the same `idempotency_key` created it."""
        resources, settings = self._resources, self._settings

        def check_quotas(db: Connection, row: Row) -> None:
            if idempotency_key is not None:  # use an HMAC, because `text` may contain a secret
                fingerprint = self._store.home.derive_key(json.dumps([text, thread_id, attended])).hex()
                quotas.record_idempotency_key(db, row, resources.identity.names, idempotency_key, fingerprint)
            quotas.consume_rate_limit(db, self.user_id, settings.rate)
            quotas.require_queue_capacity(db, resources.identity.names, settings.queue + resources.limiter.free_count)

        options: dict[str, Any] = {"thread_id": thread_id, "user_id": self.user_id, "workspace": self.files.path}
        await self.files.create_directory()
        try:
            async with self.service.admission_semaphore:
                run = await self._manager.submit(
                    text, dispatch=self._dispatch, attended=attended, check=check_quotas, **options
                )
                return run, False
        except quotas.DuplicateSubmissionError as duplicate:
            return await self.get_run(duplicate.run_id), True

    @property
    def _agent_names(self) -> tuple[str, ...]:
        """The agents whose runs the user can read and cancel, including agents that no process serves."""
        return *self._resources.identity.names, *self._resources.identity.unserved_names

    def _is_accessible(self, row: Row) -> bool:
        return (row.user_id, row.kind) == (self.user_id, "chat") and row.agent in self._agent_names

    async def get_row(self, run_id: str) -> Row:
        session = self.service.notifier.get_local_session(run_id)
        for row in [session.row] if session else await self._store.queries.list_by_ids([run_id]):
            if self._is_accessible(row):
                return row
        raise NotFoundError("You have no such run.")

    async def get_run(self, run_id: str) -> Run:
        with suppress(UnknownRun):
            row, events = await self._store.read_run(run_id)
            if row.id == run_id and self._is_accessible(row):
                return self._manager.create_handle(row, Ledger(events))
        raise NotFoundError("You have no such run.")

    def create_event_stream(self, run_id: str, cursor: StreamCursor) -> EventStream:
        return EventStream(self._store, self.service.notifier, run_id, cursor)

    async def wait_for_answer(self, run_id: str) -> Run:
        """Return the run once it ends or pauses, or when the timeout for its current status expires."""
        stream, loop, status = self.create_event_stream(run_id, StreamCursor()), asyncio.get_running_loop(), ""
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(MAX_WAIT_SECONDS) as deadline,
                aclosing(stream.iter_batches(MAX_WAIT_SECONDS, lambda: self.service.is_stopping)) as batches,
            ):
                async for _ in batches:
                    if stream.status == "waiting":
                        break
                    if stream.status != status:
                        status = stream.status
                        deadline.reschedule(loop.time() + (MAX_WAIT_SECONDS if status == "planning" else TASK_SECONDS))
        return await self.get_run(run_id)

    async def decide(self, run_id: str, decisions: list[ev.Decision]) -> Run:
        run, request_ids = await self.get_run(run_id), [decision.id for decision in decisions]
        if set(request_ids) - {request.id for request in run.ledger.requests.values()}:
            raise NotFoundError("The run has made no such request. Its `pending` lists those that wait.")
        _require_pending(run, request_ids)
        try:
            await self._manager.decide(run, decisions, timeout=PAUSE_SECONDS, dispatch=self._dispatch)
        except TimeoutError:
            raise DecisionTooEarlyError(
                "Other workers of this run are still working. Send the decision again."
            ) from None
        except DecisionError as error:
            _require_pending(await self.get_run(run_id), request_ids)
            raise InputError(str(error)) from None
        return await self.get_run(run_id)

    async def send(self, run: Run, text: str) -> None:
        await self._manager.send(run, text, dispatch=self._dispatch)

    async def cancel(self, run_id: str, rollback: bool) -> Run:
        """Cancel the run, and wait up to `MAX_WAIT_SECONDS` for it to end. Cancellation continues after that."""
        if session := self.service.notifier.get_local_session(run_id):  # avoids queueing for a database read
            run = self._manager.create_handle(await self.get_row(run_id), Ledger())
            run.attach_session(session)
        else:
            run = await self.get_run(run_id)
        done, _ = await asyncio.wait([self.service.spawn_background(run.cancel(rollback))], timeout=MAX_WAIT_SECONDS)
        for task in done:
            task.result()
        return run

    async def list_runs(self, limit: int, cursor: int | None, **filters: str | None) -> listing.Page:
        filters |= {"user_id": self.user_id}
        return await self._store.queries.get_run_page(limit, cursor, self._agent_names, **filters)

    async def list_threads(self, limit: int, cursor: int | None) -> listing.Page:
        return await self._store.queries.get_thread_page(limit, cursor, self._agent_names, self.user_id)

    async def require_thread(self, thread_id: str) -> None:
        if not (rows := await self._store.queries.list_in_thread(thread_id)) or not all(map(self._is_accessible, rows)):
            raise NotFoundError("You have no such thread.")
