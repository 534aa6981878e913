"""Run finalization. The last two nodes, the graph wrapper and recovery call these idempotent functions."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage

from quiesce import events as ev
from quiesce.cancellation.scope import STOP_SECONDS
from quiesce.checkpoints import runs
from quiesce.checkpoints.home import open_private, remove_tree
from quiesce.checkpoints.ledger import encode_event
from quiesce.errors import RunLost, StorageError, describe_error
from quiesce.redaction import filters
from quiesce.redaction.credentials import PLACEHOLDER
from quiesce.runtime.calls import outcomes
from quiesce.runtime.calls.messages import build_closing_messages, summarize_partial_results
from quiesce.runtime.control import ABANDONED, PARENT_ENDED
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.lifecycle import (
    admission,
    compensation,
    handoff,
    history,
    orphans,
    ownership,
    receipts,
    settlement,
)
from quiesce.runtime.session import Session
from quiesce.utils import failpoints
from quiesce.utils.concurrency import run_in_thread, run_shielded

logger = logging.getLogger("quiesce")


async def deregister_run(session: Session) -> None:
    """Persist the run's final status, and wait for in-flight work to stop."""
    if session.journal.is_released:
        return
    session.control.stop("completed")
    session.control.record_ending()
    ledger = session.ledger
    # Without hooks, a crash before the final write leads to the same final status, so no flush is needed.
    if ledger.ending and (
        ledger.ending.ending != "completed" or any(entry.call.hooks for entry in ledger.entries.values())
    ):
        try:
            await session.journal.flush()
        except RunLost:
            raise
        except StorageError:
            with suppress(OSError):
                os.close(
                    open_private(
                        str(session.resources.store.home.get_ending_marker(session.root.id)), os.O_CREAT | os.O_WRONLY
                    )
                )
    failpoints.hit("ending.marked")
    if session.tasks.pending:
        await asyncio.wait(session.tasks.pending)
    for name, scope in list(session.tasks.scopes.items()):
        if ledger.ending and ledger.ending.ending != "completed" and not scope.is_hook:
            scope.stop()  # it may have been retained across a pause during which the run was stopped
        tool = session.find_tool(ledger.entries[name].call.tool) if name in ledger.entries else None
        awaits_reply = tool is not None and tool.hooks and not tool.is_async
        await scope.wait_stopped(session.config.limits.settle_seconds if awaits_reply else STOP_SECONDS)


async def clean_up_run(session: Session) -> None:
    """Run the due hooks, release the run's resources, erase its raw data and write the receipt."""
    async with session.control.finalization_lock:
        if session.root.journal.is_dropped:
            session.journal.require_ownership()
        if session.journal.is_released:
            return
        for worker in [worker for worker in session.ledger.workers.values() if worker.status not in ev.FINAL]:
            session.journal.record(replace(worker, status="cancelled", reason=PARENT_ENDED, at=time.time()))
        if session.parent is not None:
            await _end_worker(session, session.parent)
            return
        remaining = await _release_resources(session)
        failpoints.hit("ledger.walked")
        try:
            await _archive_run(session, remaining)
        except RunLost:
            raise
        except StorageError as error:
            session.control.failure = error
        failpoints.hit("ended")
        await ownership.close_session(session)


async def _end_worker(session: Session, parent: Session) -> None:
    """Finalize a worker. One that fails on its own is rolled back now; other hooks run when the root run ends."""
    ledger, answer = session.ledger, None
    assert ledger.ending
    if ledger.ending.ending == "completed":
        answer = str(session.conversation.snapshot["messages"][-1].text)
    elif parent.control.stopping is None and compensation.has_later_conflicting_call(session):
        answer = "What it did is rolled back when this run ends."
    elif parent.control.stopping is None:
        await _run_hooks_and_reap(session)
        answer = "\n".join(receipts.build_receipt(ledger, session.root.id).format_lines())
    session.journal.record(ev.Cleanup(ev.Receipt(), answer))
    await ownership.close_session(session)
    with suppress(StorageError):  # its parent's next write reports it
        await session.resources.store.db.flush()
    failpoints.hit("worker.ended")


async def _run_hooks_and_reap(session: Session) -> list[int]:
    """Run the due hooks and terminate the processes that the calls left running. Return the surviving pids."""
    process_log = session.resources.store.home.get_process_log(root_id := session.root.id)
    call_tags = tuple(f"{root_id}/{call_id}" for call_id in session.ledger.entries)
    if process_log.exists():
        hooks_task = asyncio.ensure_future(compensation.run_due_hooks(session))
        try:
            await asyncio.wait([hooks_task], timeout=orphans.PROCESS_GRACE_SECONDS)
            if not hooks_task.done():
                await orphans.reap_processes(session, call_tags)
            await hooks_task
        finally:
            hooks_task.cancel()
    else:
        await compensation.run_due_hooks(session)
    # Processes started by an undo hook, such as a restarted service, are not terminated.
    tags = root_id if session.parent is None else call_tags
    surviving_pids = await orphans.reap_processes(session, tags, f"{root_id}/undo") if process_log.exists() else []
    outcomes.record_interruptions(session)
    return surviving_pids


async def _release_resources(session: Session) -> list[ev.Item]:
    """Release the run's resources. Return receipt items for the processes and directories that remain."""
    process_log, surviving_pids = (
        session.resources.store.home.get_process_log(session.id),
        await _run_hooks_and_reap(session),
    )
    unstopped = [
        ev.Item("", "process", {"pid": pid}, "it could not be killed. End it by hand") for pid in surviving_pids
    ]
    unstopped += await orphans.list_remote_processes(session)
    work_directory = session.resources.store.home.get_work_directory(session.id)
    if not session.ledger.has_failed_hooks and work_directory.exists():  # a pending hook may need the directory
        if session.resources.store.is_shared:  # another machine may now own the run and its directory
            await session.journal.flush()
        try:
            await run_in_thread(remove_tree, work_directory)
        except OSError as error:
            unstopped.append(
                ev.Item("", "workdir", {}, f"it could not be deleted: {describe_error(error)}. Delete it by hand")
            )
    if not surviving_pids and process_log.exists():
        await run_in_thread(process_log.unlink, True)
    return unstopped


def _get_answer(session: Session, receipt: ev.Receipt) -> str | None:
    ledger = session.ledger
    assert ledger.ending
    if ledger.cleanup:
        return ledger.cleanup.answer
    if ledger.ending.ending == "completed":
        return (
            str(session.conversation.snapshot["messages"][-1].text)
            if session.conversation.snapshot["messages"]
            else None
        )
    return (
        filters.apply_filters(session.config.filters, summarize_partial_results(ledger, receipt))
        if ledger.ending.explain
        else None
    )


def _build_archive(session: Session, cleanup: ev.Cleanup) -> tuple[list[dict[str, Any]], dict[str, Any]] | None:
    """Return the serialized messages and carried state to archive, or None unless this is an open chat run."""
    if session.row.kind != "chat" or session.row.ended:
        return None
    messages = session.conversation.snapshot["messages"] or [HumanMessage(session.ledger.goal.text, id=session.id)]
    state: MessageState = {**session.conversation.snapshot, "messages": messages}
    merged = {message.id: message for message in [*messages, *build_closing_messages(session, state, cleanup)]}
    serialized = [
        {"type": message.type, "data": message.model_dump(exclude_defaults=True)} for message in merged.values()
    ]
    return serialized, history.build_carried_state(session, list(merged.values()))


async def _archive_run(session: Session, remaining: list[ev.Item]) -> None:
    """Build the receipt, archive the run in one transaction, and emit its final events."""
    ledger, db = session.ledger, session.resources.store.db
    assert ledger.ending
    extractor = session.resources.extractor
    extraction_statements = (
        [] if session.row.ended else await extractor.build_enqueue_statements(session.row, ledger, session.host.store)
    )
    outcomes.record_interruptions(session)
    # Include calls that returned after the hooks ran, so that the next finalization records their results.
    unstopped = [
        name for name, scope in session.tasks.scopes.items() if scope.is_unstopped or name in session.tasks.late_calls
    ]
    remaining = [*remaining, *receipts.list_unstopped(ledger, session.tasks.scopes.values())]
    receipt = receipts.build_receipt(
        ledger, session.id, remaining, receipts.list_running(ledger, session.tasks.scopes.values())
    )
    cleanup, messages = ev.Cleanup(receipt, owner=db.owner if unstopped else ""), None
    try:
        cleanup = replace(cleanup, answer=_get_answer(session, receipt))
        messages = _build_archive(session, cleanup)
    except Exception:  # such as from an answer filter; the final status must still be stored
        logger.exception("Failed to build the answer or archived messages of run %s.", session.id)
    final_events: list[ev.Event] = [cleanup, ev.StatusChange(ledger.ending.ending, ledger.ending.reason)]
    session.journal.require_ownership()
    for event in final_events:
        ledger.add(event)
    if ledger.is_finalization_pending:
        session.tasks.earlier_ledgers.append(ledger)
        ownership.retain_session(session, unstopped)
        settlement.schedule_settlement(session.resources, session.id, ledger, finalize_session)
    pending_events = [
        event
        for entry in ledger.entries.values()
        if entry.has_failed_hook
        for event in (entry.call, entry.returned)
        if event
    ]
    required_secrets = [name for event in pending_events for name in PLACEHOLDER.findall(encode_event(event).decode())]
    session.resources.store.watched_runs.pop(session.id, None)  # its checkpoints are obsolete from here on
    session.journal.write(
        *runs.append_event(session.id, final_events[1]),
        *runs.archive_run(db.connection, session.id, ledger, messages, required_secrets),
        *extraction_statements,
    )
    try:
        await session.journal.flush()
        db.mark_erased()
        for earlier_ledger in session.tasks.earlier_ledgers:
            for event in ledger.events[len(earlier_ledger.events) :]:
                earlier_ledger.add(event)
        # After a failure, the model may be unavailable.
        if extraction_statements and session.row.user_id and ledger.ending.ending == "completed":
            extractor.start(session.row.user_id, extractor.get_memory(session.host.store))
        if (marker_path := session.resources.store.home.get_ending_marker(session.id)).exists():
            os.remove(marker_path)
    finally:
        for event in () if session.journal.is_dropped else final_events:
            session.journal.emit(event)


async def end_run(session: Session) -> None:
    await deregister_run(session)
    await clean_up_run(session)


async def finalize_session(session: Session, error: BaseException | None = None) -> None:
    """Finalize or pause the run after a graph invocation, however that ended. Shielded from cancellation."""
    if not session.journal.is_released:
        if isinstance(error, Exception):
            session.control.fail(error)
        elif not session.control.is_pausing:
            session.control.stop("cancelled", ABANDONED)
        try:
            await run_shielded(lambda: end_run(session) if session.control.stopping else _pause_run(session))
        except RunLost, OSError:  # such as from the shared volume; the next owner retries
            session.control.drop()
        except Exception as failure:  # report the error to waiters, which would otherwise block forever
            logger.exception("Failed to finalize run %s.", session.id)
            session.control.failure = failure
            session.control.drop()
    if session.journal.is_dropped:
        await run_shielded(lambda: _release_dropped_session(session))


async def _release_dropped_session(session: Session) -> None:
    if failed_entries := await handoff.release_dropped_run(session):
        # Record the calls again, so that their hooks become due again.
        reclaimed = await admission.claim_run(session.resources, session.id, lambda row: row.ended)
        reclaimed.journal.record(
            *(event for entry in failed_entries for event in (entry.call, entry.returned) if event)
        )
        await finalize_session(reclaimed)


async def _pause_run(session: Session) -> None:
    if session.journal.is_released:
        return None
    try:
        await session.journal.flush()
    except StorageError as error:
        session.control.fail(error)
    if session.control.stopping:
        return await end_run(session)
    if session.parent is not None:
        return await ownership.close_session(session)
    session.journal.record(waiting := ev.StatusChange("waiting"), emit=False)
    await suspend_run(session, waiting)
    return failpoints.hit("paused")


async def suspend_run(session: Session, *final_events: ev.Event) -> None:
    """Release a run that waits for a decision or a job, then emit `final_events`."""
    if session.journal.is_dropped:
        return await _release_dropped_session(session)
    await orphans.delete_unused_process_log(session)
    outcomes.record_interruptions(session)
    ownership.retain_session(session, [])
    return await handoff.disown_session(session, *final_events)
