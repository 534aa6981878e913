"""Compensation: runs the undo and release hooks of the ledger's calls, in reverse order."""

import asyncio
import functools
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from langgraph.runtime import Runtime
from pydantic import TypeAdapter

from quiesce import events as ev
from quiesce.cancellation.scope import ToolInterruptedError
from quiesce.checkpoints.ledger import Ledger, LedgerEntry, mask_payload
from quiesce.checkpoints.tree import is_within, iter_lineage
from quiesce.errors import Declined, StorageError, ToolError, describe_error
from quiesce.redaction.vault import ANY_ORIGIN
from quiesce.runtime.calls import approval, outcomes
from quiesce.runtime.calls.executor import NOT_RUN
from quiesce.runtime.session import Session
from quiesce.tools.call import Call
from quiesce.tools.definition import Tool
from quiesce.tools.langchain import create_hook_context
from quiesce.tools.signature import is_async
from quiesce.utils import failpoints

RETRY_DELAYS = (0.05, 0.25)  # seconds between attempts of a hook


def _is_committed_by(ledger: Ledger, commit: ev.ToolCall, call: ev.ToolCall) -> bool:
    """Return whether `commit` covers `call`. It does not if `call` is in a sibling worker that had not completed."""
    concurrent_workers = (
        ledger.workers[id]
        for id in iter_lineage(call.worker)
        if id in ledger.workers and not is_within(commit.worker, id)
    )
    return all(worker.status == "completed" and worker.at <= commit.at for worker in concurrent_workers)


def _is_unfinished(ledger: Ledger, call: ev.ToolCall) -> bool:
    assert ledger.ending
    workers = (ledger.workers[id] for id in iter_lineage(call.worker) if id in ledger.workers)
    return ledger.ending.ending != "completed" or any(worker.status != "completed" for worker in workers)


def has_later_conflicting_call(session: Session) -> bool:
    """Return whether a tool that this worker would undo was later called by another session of the run.

    Undoing out of order could restore stale data.
    """
    undoable_tools: set[str] = set()
    for call_id, entry in session.root.ledger.entries.items():
        if "undo" in entry.call.hooks and entry.outcome != "error" and "undo" not in entry.hooks:
            if call_id in session.ledger.entries:
                undoable_tools.add(entry.call.tool)
            elif entry.call.tool in undoable_tools:
                return True
    return False


def list_due_hooks(ledger: Ledger) -> Iterator[tuple[LedgerEntry, list[ev.Hook], str]]:
    """Yield (entry, due hooks, reason for not undoing) for each started call, newest first."""
    assert ledger.ending
    commits: list[ev.ToolCall] = []
    for entry in reversed(ledger.entries.values()):
        if entry.outcome == "error" and entry.returned and entry.returned.message == NOT_RUN:
            continue
        may_have_effect = entry.outcome != "error"
        commits += [entry.call] if entry.call.commits and may_have_effect else []
        keep_reasons = (
            f"committed by {commit.tool}" for commit in commits if _is_committed_by(ledger, commit, entry.call)
        )
        keep_reason = next(keep_reasons, "") if ledger.ending.rollback else "kept as asked"
        is_unfinished = _is_unfinished(ledger, entry.call)
        # A failed worker may have started the undo.
        should_undo = "undo" in entry.hooks or (may_have_effect and not keep_reason and is_unfinished)
        hooks: list[ev.Hook] = ["undo", "release"] if should_undo else ["release"]
        reason = keep_reason or "it has no undo" if is_unfinished else ""
        yield entry, [hook for hook in hooks if hook in entry.call.hooks], reason


async def run_due_hooks(session: Session) -> None:
    outcomes.record_late_results(session)
    for entry, hooks, _ in list_due_hooks(session.ledger):
        for hook in hooks:
            if hook not in entry.hooks or entry.hooks[hook].result == "failed":
                session.journal.require_ownership()
                hook_run = await run_hook(session, entry, hook)
                session.resources.cache.invalidate()
                failpoints.hit("hook.returned")
                session.journal.record(hook_run)
                with suppress(StorageError):  # a storage error must not prevent the remaining hooks
                    await session.journal.flush()
                failpoints.hit("hook.recorded")


def _create_hook_call(session: Session, tool: Tool[..., Any], entry: LedgerEntry) -> Call:
    """Return the `Call` that is passed to the hooks of `entry`."""
    call = session.create_call(entry.call.key, {})
    call.outcome = entry.outcome
    try:
        call.args = approval.resolve_arguments(session, tool, entry.call.args, ANY_ORIGIN)
    except Exception:  # a secret has expired, or the tool has changed: the hook may need only the key
        call.args = dict(entry.call.args)
    if entry.call.id in session.tasks.results:
        call.result = session.tasks.results[entry.call.id]
    elif entry.returned and entry.outcome == "ok":
        try:
            call.result = session.vault.restore(entry.returned.data)
        except ToolError:
            raise Declined("A secret that the hook needs has expired.") from None
        with suppress(Exception):  # convert to the tool's declared return type
            call.result = TypeAdapter(tool.returns).validate_python(call.result)
    return call


def _get_provisional_reason(session: Session, entry: LedgerEntry) -> str | None:
    """Return why a hook that runs now is provisional and must run again, or None."""
    if (scope := session.tasks.scopes.get(entry.call.id)) and (
        scope.is_unstopped or entry.call.id in session.tasks.late_calls
    ):
        return "the call has not returned, so the hook runs again when it does"
    if entry.settles_at > time.time():
        due_at = datetime.fromtimestamp(math.ceil(entry.settles_at), UTC)
        return f"the call's request may still land, so the hook runs again at {due_at:%H:%M:%S} UTC"
    return None


async def run_hook(session: Session, entry: LedgerEntry, hook: ev.Hook) -> ev.HookRun:
    """Run one hook of a call, in the context of the request that made the call, or else in an empty one."""
    create_hook_run = functools.partial(ev.HookRun, entry.call.id, entry.call.tool, hook, worker=entry.call.worker)
    tool = session.find_tool(entry.call.tool)
    if tool is None or hook not in tool.hooks:
        return create_hook_run(
            "failed", f"this agent has no such hook, and the run is of the agent {session.row.agent!r}"
        )
    function, timeout_seconds = tool.hooks[hook], session.config.limits.hook_seconds
    try:
        call = _create_hook_call(session, tool, entry)
    except Declined as error:
        return create_hook_run("failed", str(error))
    provisional_reason = _get_provisional_reason(session, entry)
    context = session.tasks.hook_contexts.get(entry.call.id)
    if context is None:
        context = create_hook_context(Runtime(context=session.host.context, store=session.host.store))
    for attempt, retry_delay in enumerate((*RETRY_DELAYS, None)):
        scope = session.tasks.create_scope(f"{hook}{attempt}-{entry.call.id}", tool)
        scope.is_hook = True
        bound_hook = functools.partial(function, call)
        _, failure = await scope.run(bound_hook, is_async=is_async(function), seconds=timeout_seconds, context=context)
        if failure is None and scope.was_interrupted:
            failure = ToolInterruptedError()
        if provisional_reason:
            cause = (
                ""
                if failure is None
                else f" (its first run failed: {mask_payload(session.vault.redact(describe_error(failure)))})"
            )
            return create_hook_run("failed", provisional_reason + cause, is_provisional=True)
        if failure is None:
            return create_hook_run("done", session.vault.redact(call.note if isinstance(call.note, str) else ""))
        if isinstance(failure, Declined):
            return create_hook_run("declined", session.vault.redact(describe_error(failure)))
        if retry_delay is None or scope.is_unstopped or (scope.is_stop_requested and not scope.timed_out):
            break
        await asyncio.sleep(retry_delay)
    assert failure
    cause = (
        f"timed out after {timeout_seconds:g} s"
        if isinstance(failure, ToolInterruptedError)
        else describe_error(failure)
    )
    return create_hook_run("failed", session.vault.redact(cause))
