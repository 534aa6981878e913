"""Releases an unfinished run so that another process can resume it."""

import asyncio
import time
from contextlib import suppress

from quiesce import events as ev
from quiesce.checkpoints import runs
from quiesce.checkpoints.home import remove_tree
from quiesce.checkpoints.ledger import Ledger, LedgerEntry
from quiesce.errors import StorageError, UnknownRun
from quiesce.runtime.journal import Ownership
from quiesce.runtime.lifecycle import compensation, orphans, ownership
from quiesce.runtime.session import Session
from quiesce.utils.concurrency import run_in_thread

RETRYABLE_DRAIN_SECONDS = 3.0  # drain timeout for model and read-only calls, which the next process can retry
HOOK_RERUN_TIMEOUT_SECONDS = 60.0


async def drain_session(session: Session, timeout_seconds: float) -> None:
    """Wait up to `timeout_seconds` for in-flight calls, then drop the run.

    A call with side effects that is interrupted is treated as in a crash.
    """
    activity, started_at = session.control.activity, time.monotonic()
    activity.is_draining = True
    while not session.journal.is_closed and (elapsed_seconds := time.monotonic() - started_at) < timeout_seconds:
        if not session.control.stopping and (
            activity.is_idle or (elapsed_seconds > RETRYABLE_DRAIN_SECONDS and not activity.has_effects)
        ):
            break
        await asyncio.sleep(0.02)
    session.control.drop()


async def disown_session(session: Session, *final_events: ev.Event) -> None:
    """Release ownership of the run. Emit `final_events` only after other processes can claim it."""
    session.resources.store.watched_runs.pop(session.id, None)
    if not session.journal.is_released:
        session.journal.ownership = Ownership.RELEASING  # before another process can claim it
    session.resources.store.db.defer(runs.build_release_statement(session.id), owner=session.row.owner)
    try:
        await session.resources.store.db.flush()
    finally:
        for event in final_events:
            session.journal.emit(event)
        await ownership.close_session(session)


async def release_dropped_run(session: Session) -> list[LedgerEntry]:
    """Wait until a dropped run's tasks and calls have stopped in this process, then release the run.

    Return the entries of calls that may have taken effect after their hooks ran, and whose hooks failed on retry.
    """
    if session.journal.is_closed:
        return []
    if session.tasks.pending:
        await asyncio.wait(session.tasks.pending)
    for scope in list(session.tasks.scopes.values()):
        await scope.wait_stopped(session.config.limits.settle_seconds)
    await orphans.delete_unused_process_log(session)
    store = session.resources.store
    with store.db.keep_open(), suppress(StorageError, UnknownRun):
        await disown_session(session)
        if session.row.owner != store.db.owner:
            return await _rerun_late_hooks(session)
    return []


async def _rerun_late_hooks(session: Session) -> list[LedgerEntry]:
    """Rerun the hooks of calls that may have taken effect after another machine ran those hooks.

    This applies to calls that were suspended or disconnected. Return the entries whose hooks failed.
    """
    deadline = time.monotonic() + HOOK_RERUN_TIMEOUT_SECONDS
    while True:
        row, events = await session.resources.store.read_run(session.id)
        stored_ledger = Ledger(events)
        late_entries = [
            (local_entry, stored_ledger.entries[call_id])
            for call_id, local_entry in reversed(session.ledger.entries.items())
            if local_entry.call.hooks and call_id in session.tasks.scopes and call_id in stored_ledger.entries
            if not local_entry.returned
            or call_id not in stored_ledger.returns
            or stored_ledger.returns[call_id].at != local_entry.returned.at
        ]
        if not late_entries or row.ended or stored_ledger.ending is None or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.1)
    hook_runs = [
        (local_entry, await compensation.run_hook(session, local_entry, hook))
        for local_entry, stored_entry in late_entries
        for hook in stored_entry.hooks
    ]
    failed_entries = {
        local_entry.call.id: local_entry for local_entry, hook_run in hook_runs if hook_run.result == "failed"
    }
    if row.ended and not row.owing and not failed_entries:
        with suppress(OSError):
            await run_in_thread(remove_tree, session.resources.store.home.get_work_directory(session.id))
    return list(failed_entries.values())
