"""Finalizes a run again when a call that kept its receipt open returns or reaches its timeout."""

import asyncio
import contextvars
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from quiesce.checkpoints.ledger import Ledger
from quiesce.errors import QuiesceError
from quiesce.events import StatusChange
from quiesce.runtime.lifecycle import admission
from quiesce.runtime.session import Resources, Session
from quiesce.utils.concurrency import detach_task, run_shielded

POLL_SECONDS = 0.05

type EndRun = Callable[[Session], Awaitable[None]]


def schedule_settlement(resources: Resources, run_id: str, ledger: Ledger, end_run: EndRun) -> None:
    """Schedule `end_run` for the ended run `run_id`, for when an in-flight call next returns or times out."""
    retained = resources.runs.retained.get(run_id)
    scopes = [retained.scopes[name] for name in retained.unstopped] if retained else []
    in_flight_ids = {scope.call_id for scope in scopes}
    provisional = (
        entry for call_id, entry in ledger.entries.items() if entry.is_provisional and call_id not in in_flight_ids
    )
    due_at = min((entry.settles_at for entry in provisional), default=math.inf)
    if not isinstance(ledger.events[-1], StatusChange):  # a process died between a hook and the updated receipt
        due_at = 0
    if not scopes and due_at == math.inf:
        return

    async def retry_finalization() -> None:
        await end_run(await admission.claim_run(resources, run_id, lambda row: row.ended and row.owing))

    async def wait_and_finalize() -> None:
        while time.time() < due_at and all(scope.is_unstopped for scope in scopes):
            await asyncio.sleep(POLL_SECONDS if scopes else due_at - time.time())
        with suppress(QuiesceError):  # the run was deleted, or the next maintenance schedules it again
            await run_shielded(retry_finalization)

    def on_done(task: asyncio.Task[None]) -> None:
        resources.store.db.release_reference()
        if resources.runs.settlements.get(run_id) is task:
            del resources.runs.settlements[run_id]

    resources.store.db.acquire_reference()  # stops other processes from claiming the run while a call is in flight here
    task = asyncio.get_running_loop().create_task(wait_and_finalize(), context=contextvars.Context())
    task.add_done_callback(on_done)
    detach_task(task)
    cancel_settlement(resources, run_id)
    resources.runs.settlements[run_id] = task


def cancel_settlement(resources: Resources, run_id: str) -> None:
    """Cancel the scheduled settlement of `run_id`. Its hooks remain pending."""
    if task := resources.runs.settlements.pop(run_id, None):
        with suppress(RuntimeError):  # its loop has closed
            task.get_loop().call_soon_threadsafe(task.cancel)


async def close_settlements(resources: Resources) -> None:
    """Await `wait_for_replies`, then cancel all settlements and the async calls that are still in flight."""
    await wait_for_replies(resources)
    tasks = [
        task for task in resources.runs.settlements.copy().values() if task.get_loop() is asyncio.get_running_loop()
    ]
    for run_id in list(resources.runs.settlements):
        cancel_settlement(resources, run_id)
    for retained in resources.runs.retained.copy().values():
        for scope in retained.scopes.values():
            scope.stop_awaiting_replies()
    if tasks:
        await asyncio.wait(tasks)


async def wait_for_replies(resources: Resources) -> None:
    """Wait up to `settle_seconds` for in-flight calls with hooks, and up to `hook_seconds` for their hooks."""
    for run_id, retained in resources.runs.retained.copy().items():
        for scope in (retained.scopes[name] for name in retained.unstopped if name in retained.hook_contexts):
            task = resources.runs.settlements.get(run_id)
            await scope.wait_stopped(resources.config.limits.settle_seconds)
            if task and not scope.is_unstopped and task.get_loop() is asyncio.get_running_loop():
                await asyncio.wait([task], timeout=resources.config.limits.hook_seconds)
