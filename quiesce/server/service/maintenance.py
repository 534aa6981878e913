"""The service's periodic tasks: recovering orphaned runs, retrying failed hooks and model calls, and the canary."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from quiesce.agent.canary import canary
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.errors import QuiesceError, UnknownRun, describe_error
from quiesce.policies import outage
from quiesce.runtime.session import Resources
from quiesce.server.service.metrics import Metrics
from quiesce.server.service.scheduler import Scheduler
from quiesce.utils.backoff import Backoff

RECOVERY_INTERVAL_SECONDS = 1.0
HOOK_BACKOFF = Backoff(first_seconds=10, max_seconds=3600)
OUTAGE_BACKOFF = Backoff(first_seconds=2, max_seconds=300)
CLOCK_SKEW_SECONDS = 60  # between the machines that write run timestamps

log = logging.getLogger("quiesce")


class _RetryPlan(NamedTuple):
    updated: float  # the row's `updated` timestamp when its ledger was read
    due_at: float
    request_ids: list[str]


async def run_periodically(interval_seconds: float, callback: Callable[[], Awaitable[Any]]) -> None:
    """Await `callback()` every `interval_seconds` until cancelled, logging its exceptions."""
    while True:
        await asyncio.sleep(interval_seconds)
        try:
            await callback()
        except Exception as error:
            log.warning(
                "A periodic task failed: %s", describe_error(error), exc_info=not isinstance(error, QuiesceError)
            )


class ServiceMaintenance:
    def __init__(self, resources: Resources, scheduler: Scheduler, metrics: Metrics) -> None:
        self._resources, self._scheduler, self._metrics = resources, scheduler, metrics
        self.canary: dict[str, Any] | None = None
        self._hook_retries: dict[str, tuple[float, int]] = {}  # run id -> (due time, retry count)
        self._retry_plans: dict[str, _RetryPlan] = {}  # by run id
        self._scanned_at = 0.0

    async def recover_runs(self, *, is_startup: bool = False) -> None:
        """Recover orphaned runs, and retry failed hooks and model calls with exponential backoff.

        With `is_startup`, failed hooks are retried immediately.
        """
        await self._scheduler.recover_orphans()
        now, resources = time.monotonic(), self._resources
        initial_retry = (now if is_startup else now + HOOK_BACKOFF.get_delay(0), 0)
        rows = await resources.store.queries.list_pending_finalization(resources.identity.names)
        self._hook_retries = {row.id: self._hook_retries.get(row.id, initial_retry) for row in rows}
        for run_id, (due_at, retry_count) in self._hook_retries.items():
            if now >= due_at:
                self._hook_retries[run_id] = now + HOOK_BACKOFF.get_delay(retry_count + 1), retry_count + 1
                await self._scheduler.log_claim_errors(run_id, self._scheduler.claim_run(run_id, lambda row: row.owing))
        await self._retry_outages()

    async def _retry_outages(self) -> None:
        """Approve each `retry` request once its backoff has passed."""
        resources, plans = self._resources, self._retry_plans
        names = resources.identity.names
        since, self._scanned_at = self._scanned_at - CLOCK_SKEW_SECONDS, time.time()
        for row in await resources.store.queries.list_waiting(names, since):
            if row.kind == "chat" and (row.id not in plans or plans[row.id].updated != row.updated):
                with suppress(UnknownRun):
                    plans[row.id] = self._plan_retry(row, Ledger((await resources.store.read_run(row.id))[1]))
        for run_id, plan in list(plans.items()):
            if plan.request_ids and time.time() >= plan.due_at:
                del plans[run_id]
                await self._scheduler.log_claim_errors(run_id, self._scheduler.retry_model(run_id, plan.request_ids))
            elif not plan.request_ids and plan.updated < since:
                del plans[run_id]

    def _plan_retry(self, row: Row, ledger: Ledger) -> _RetryPlan:
        """Schedule the run's next model retry. Retries stop after `wait_seconds`, so that the run can expire."""
        pending = [request for request in ledger.pending_requests if request.kind == "retry"]
        history = outage.list_retry_requests(ledger, pending[0].worker) if pending else []
        if not history or time.time() > history[0].at + self._resources.config.limits.wait_seconds:
            return _RetryPlan(row.updated, 0.0, [])
        delay = OUTAGE_BACKOFF.get_delay(len(history) - 1)
        return _RetryPlan(row.updated, row.updated + delay, [request.id for request in pending])

    async def run_canary(self) -> None:
        """Run the canary and record the result. It is retried once, because load can cause a transient failure."""
        for _ in range(2):
            try:
                report = await canary()
                problems, stop_seconds = report.problems, report.stop_seconds
            except Exception as error:
                problems, stop_seconds = [describe_error(error)], 0.0
            if not problems:
                break
            log.warning("The canary failed: %s", " ".join(problems))
        self.canary = {"ok": not problems, "at": time.time(), "stop_seconds": round(stop_seconds, 3)}
        self._metrics.canary.set(not problems)
