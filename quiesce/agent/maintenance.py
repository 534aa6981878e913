"""`Maintenance`: an agent's periodic tasks, such as expiring runs and detecting its earlier versions."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.errors import QuiesceError, UnknownRun
from quiesce.graph.runner import GraphRunner
from quiesce.runtime.lifecycle import finalization, orphans, settlement
from quiesce.runtime.session import Resources
from quiesce.utils.concurrency import require_native_threads, run_shielded

INTERVAL_SECONDS = 60
MAX_REPORTED_RUNS = 5

logger = logging.getLogger("quiesce")


class Maintenance:
    def __init__(self, resources: Resources, runner: GraphRunner) -> None:
        config = resources.config
        self._interval = min(INTERVAL_SECONDS, config.limits.wait_seconds, config.retention_seconds or INTERVAL_SECONDS)
        self._resources, self._runner, self._orphans = resources, runner, orphans.OrphanReaper(resources)
        self._due_at = 0.0
        self._is_identified = False

    async def run_forever(self) -> None:
        """Run maintenance until cancelled. A shared database is polled more often, to detect orphaned work."""
        while True:
            await asyncio.sleep(orphans.POLL_SECONDS if self._resources.store.is_shared else self._interval)
            with suppress(QuiesceError, OSError):  # the next run reports it
                await self.run_if_due()
                await self._clear_orphans()

    async def run_if_due(self) -> None:
        """Once per interval, cancel runs that exceeded `wait_seconds` and delete expired secrets and threads."""
        if is_due := time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + self._interval
        if is_due or not self._is_identified:  # concurrent callers need the names during the first pass too
            await self.refresh_identity()
        if is_due:
            resources = self._resources
            await self._expire_runs()
            await self._schedule_settlements()
            await self._clear_orphans()
            await resources.store.erase_expired_data(resources.identity.names, resources.config.retention_seconds)

    async def refresh_identity(self) -> tuple[str, ...]:
        """Detect the agent's earlier versions, log the runs that no agent serves, and return the served agent names."""
        require_native_threads()
        identity = self._resources.identity
        reported_ids = {row.id for row in identity.unserved_runs}
        await self._resources.store.db.run(identity.refresh)
        self._is_identified = True
        for row in [row for row in identity.unserved_runs if row.id not in reported_ids][:MAX_REPORTED_RUNS]:
            logger.warning("%s", row.describe_unserved())
        return identity.names

    async def _expire_runs(self) -> None:
        cutoff = time.time() - self._resources.config.limits.wait_seconds
        if rows := await self._resources.store.queries.list_waiting(self._resources.identity.names, before=cutoff):
            await self._end_runs(rows, lambda row: row.status == "waiting" and row.updated < cutoff)
            logger.warning("Cancelled after wait_seconds with no decision: %s", ", ".join(row.id for row in rows))

    async def _schedule_settlements(self) -> None:
        """Schedule the pending settlements of runs that no process owns."""
        resources = self._resources
        for row in await resources.store.queries.list_pending_finalization(resources.identity.names):
            if row.id not in resources.runs.settlements and row.owner is None:
                with suppress(UnknownRun):
                    ledger = Ledger((await resources.store.read_run(row.id))[1])
                    settlement.schedule_settlement(resources, row.id, ledger, finalization.finalize_session)

    async def _clear_orphans(self) -> None:
        if rows := await self._orphans.reap_orphans():
            await self._end_runs(rows, lambda row: row.owing)

    async def _end_runs(self, rows: list[Row], predicate: Callable[[Row], bool]) -> None:
        async def end_run(row: Row) -> None:
            if task := await self._runner.claim_and_launch(row.id, predicate):
                await task

        await run_shielded(lambda: asyncio.gather(*map(end_run, rows), return_exceptions=True))
