"""Schedules runs across processes on Postgres, using Procrastinate as the job queue.

A job only signals that a run needs a process. Claiming the run provides mutual exclusion, so duplicate delivery of a
job is harmless.
"""

import asyncio
import hashlib
import logging
from contextlib import suppress
from typing import Any

import procrastinate

from quiesce.agent.manager import RunManager
from quiesce.agent.run import Run
from quiesce.checkpoints import runs
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.postgres import Postgres, leases
from quiesce.checkpoints.runs import QUEUED, Row
from quiesce.errors import UnknownRun
from quiesce.runtime.lifecycle import finalization
from quiesce.runtime.session import Session
from quiesce.server.service.scheduler import Scheduler

_TASK_NAME = "quiesce.advance"

log = logging.getLogger("quiesce")


def _get_queue_name(agent: str) -> str:
    return hashlib.sha256(agent.encode()).hexdigest()[:16]


class PostgresScheduler(Scheduler):
    def __init__(self, manager: RunManager[Run], concurrency: int) -> None:
        """`concurrency` is the maximum number of simultaneous jobs. With 0, this process only enqueues runs."""
        super().__init__(manager)
        self._concurrency, self._store = concurrency, manager.resources.store
        self._agent_names = manager.resources.identity.names
        # Defers jobs on the store's connection.
        self._producer = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        self._worker_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._concurrency:
            self._worker_task = asyncio.create_task(self._run_worker())

    async def dispatch(self, session: Session) -> None:
        await finalization.suspend_run(session)
        await self._enqueue(session.id)

    async def recover_run(self, row: Row) -> None:
        if not self.is_stopping and (row.cancel or row.status == "stopping" or row.kind != "chat"):
            await super().recover_run(row)  # finalization bypasses the queue
        else:
            await self._enqueue(row.id)

    async def recover_orphans(self) -> None:
        """Also restart the worker if an earlier agent version was detected after startup, to consume its queue."""
        await super().recover_orphans()
        if (
            (names := self._resources.identity.names) != self._agent_names
            and self._worker_task is not None
            and not self.is_stopping
        ):
            self._worker_task.cancel()
            self._agent_names = names
            await self.start()

    async def _enqueue(self, run_id: str) -> None:
        def defer_if_unowned(db: Connection) -> None:
            assert isinstance(db, Postgres)
            for candidate in runs.select_runs(db, "id = ?", run_id):
                with db.transaction(candidate.thread_id):
                    for row in runs.select_runs(db, "id = ? AND NOT ended AND status != 'waiting'", run_id):
                        if row.owner != QUEUED and runs.is_free(db, row):
                            self._defer_job(db, row)

        await self._store.db.run(defer_if_unowned)

    def _defer_job(self, db: Postgres, row: Row) -> None:
        """Mark `row` as queued and insert its job in the same transaction. Started runs have priority."""
        sql = "UPDATE runs SET owner = ?, crashes = ? WHERE id = ?"
        db.execute(sql, (QUEUED, row.crashes + (row.owner is not None), row.id))
        options: dict[str, Any] = {
            "queue": _get_queue_name(row.agent),
            "priority": int(row.status != "pending"),
            "connection": db.raw,
        }
        try:
            self._producer.configure_task(_TASK_NAME, **options).defer(run_id=row.id)
        except procrastinate.exceptions.ConnectorException as error:
            raise error.__cause__ or error from None

    async def _is_queued(self, run_id: str) -> bool:
        return any(row.owner == QUEUED for row in await self._store.queries.list_by_ids([run_id]))

    async def _run_job(self, run_id: str) -> None:
        """Claim the run and wait until it ends or pauses.

        Cancelling the job, as a broken connection does, does not stop the run.
        """
        while run_id in self._store.watched_runs and await self._is_queued(run_id):
            await asyncio.sleep(0.05)  # this process lost the run and is still stopping its tasks
        with suppress(UnknownRun):
            if task := await self.claim_run(run_id, lambda row: row.owner == QUEUED):
                await asyncio.wait([task])

    async def _run_worker(self) -> None:
        connection = self._store.db.connection
        assert isinstance(connection, Postgres)
        while not self.is_stopping:
            pool_options: dict[str, Any] = {"min_size": 1, "max_size": 3, "timeout": 3}
            app = procrastinate.App(
                connector=procrastinate.PsycopgConnector(
                    conninfo=connection.address.build_conninfo("jobs"), **pool_options
                )
            )
            app.task(name=_TASK_NAME, retry=procrastinate.RetryStrategy(wait=1))(self._run_job)
            try:
                await self._store.db.run(lambda db: db.execute("SELECT 1"))  # blocks until the database is reachable
                async with app.open_async():
                    await self._fetch_jobs(app)
            except Exception as error:
                log.warning("Fetching jobs failed and will be retried: %s", type(error).__name__)
            await asyncio.sleep(0.2)

    async def _fetch_jobs(self, app: procrastinate.App) -> None:
        lease_seconds, queues = leases.get_lease_seconds(), [_get_queue_name(name) for name in self._agent_names]

        async def retry_stalled_jobs() -> None:
            """Requeue the jobs whose worker died before it claimed the run."""
            while True:
                with suppress(procrastinate.exceptions.ProcrastinateException):
                    for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=lease_seconds):
                        if job.queue in queues:
                            await app.job_manager.retry_job(job)
                await asyncio.sleep(lease_seconds / 5)

        retry_task = asyncio.create_task(retry_stalled_jobs())
        try:
            await app.run_worker_async(
                queues=queues,
                concurrency=self._concurrency,
                delete_jobs="always",
                install_signal_handlers=False,
                fetch_job_polling_interval=0.5,
                shutdown_graceful_timeout=0.1,
                update_heartbeat_interval=lease_seconds / 5,
                stalled_worker_timeout=4 * lease_seconds,
            )
        finally:
            retry_task.cancel()

    async def stop(self, grace_seconds: float) -> list[Row]:
        self.is_stopping = True
        if self._worker_task is not None:
            self._worker_task.cancel()
        rows = await super().stop(grace_seconds)
        for row in rows:
            await self._enqueue(row.id)
        if self._worker_task is not None:
            await asyncio.wait([self._worker_task], timeout=5)
        return rows
