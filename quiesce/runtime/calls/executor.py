"""Executes one tool call with write-ahead logging. A call that may have taken effect is never silently repeated."""

import asyncio
import functools
import itertools
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quiesce import events as ev
from quiesce.cancellation.isolation import run_isolated
from quiesce.checkpoints.ledger import Ledger
from quiesce.errors import ToolError, UnknownRun
from quiesce.runtime.calls import approval, outcomes, taint
from quiesce.runtime.calls.approval import PlannedCall, ValidatedCall
from quiesce.runtime.session import Session
from quiesce.tools.langchain import capture_hook_context
from quiesce.utils import failpoints
from quiesce.utils.backoff import Backoff
from quiesce.utils.failures import UNKNOWN_OUTCOME

MAX_TIMEOUT_SECONDS = 86_400.0  # the assumed maximum request duration, in seconds, for a tool with no timeout
NOT_RUN = "Not run: the run ended first."
RETRY_BACKOFF = Backoff(first_seconds=0.2, max_seconds=30, factor=3, jitter=0.25)


def _prepare_call(session: Session, call: PlannedCall) -> ev.ToolReturn | ValidatedCall:
    """Return the validated call, or its `ToolReturn` if it must not be executed."""
    create_return = functools.partial(ev.ToolReturn, call.id, call.name)
    decision = session.ledger.get_decision(call.id)
    if call.error:
        return create_return("error", message=call.error)
    if decision and decision.verdict == "deny":
        reason = f" Their reason: {decision.message}" if decision.message else ""
        message = f"The user denied this call, so it did not run. Do not repeat it.{reason}"
        return create_return("error", message=message, marks=taint.LINKS)
    if decision and decision.verdict == "reply":
        if session.ledger.requests[call.id].kind == "question":
            return create_return("ok", decision.message, marks=taint.LINKS)
        return create_return(
            "error", message=f"The call did not run. The user replied instead: {decision.message}", marks=taint.LINKS
        )
    tool = session.tools.get(call.name)
    if (entry := session.ledger.entries.get(call.id)) and entry.call.effects and not (tool and tool.idempotent):
        return create_return(
            "unknown", message=f"The process died during this call. {UNKNOWN_OUTCOME}", settles_at=entry.settles_at
        )
    try:
        return approval.validate_call(session, call.name, approval.get_decided_args(session, call))
    except ToolError as error:
        message = session.vault.redact(str(error))
        return (
            create_return("unknown", message=message, settles_at=entry.settles_at)
            if entry
            else create_return("error", message=message)
        )


async def execute_call(session: Session, call: PlannedCall) -> None:
    """Execute `call` and record its result in the ledger, unless the run is stopping."""
    await session.root.control.activity.wait_if_draining(session.control.halted)
    if call.id in session.ledger.returns or session.control.stopping:
        return
    prepared = _prepare_call(session, call)
    if isinstance(prepared, ev.ToolReturn):
        session.journal.record(prepared)
        return
    tool, previous_entry = prepared.tool, session.ledger.entries.get(call.id)
    if tool.run_on_session:
        started_at = time.monotonic()
        session.journal.record(*([] if previous_entry else [ev.ToolCall(call.id, call.name, prepared.args, call.id)]))
        if returned := await tool.run_on_session(session, call.id, prepared.args):
            session.journal.record(replace(returned, seconds=time.monotonic() - started_at))
        session.tasks.approval_exempt_calls.clear()
        return
    if "undo" in tool.hooks and not previous_entry and not await _wait_for_earlier_undo(session, prepared):
        message = (
            NOT_RUN if session.control.stopping else "Not run: the same call is still being rolled back. Try later."
        )
        session.journal.record(ev.ToolReturn(call.id, call.name, "error", message=message))
        return
    await session.root.control.activity.wait_if_draining(session.control.halted)
    if session.control.stopping:
        return
    with session.root.control.activity.track("effect" if tool.hooks or not tool.read_only else "reading"):
        await _log_and_execute(session, call, prepared)


async def _wait_for_earlier_undo(session: Session, validated: ValidatedCall) -> bool:
    """Wait while an ended run has a pending undo for an identical call, which could also revert this call.

    Return False if the undo is still pending after the tool's timeout, or if the run stops first.
    """
    resources, tool = session.resources, validated.tool
    deadline = time.monotonic() + min(tool.timeout, MAX_TIMEOUT_SECONDS) + session.config.limits.hook_seconds
    for row in await resources.store.queries.list_pending_finalization(resources.identity.names):
        for poll_count in itertools.count():
            with suppress(UnknownRun):  # its thread was deleted
                entries = Ledger((await resources.store.read_run(row.id))[1]).entries.values()
                if any(
                    entry.is_provisional and (entry.call.tool, entry.call.args) == (tool.name, validated.args)
                    for entry in entries
                ):
                    if session.control.stopping or time.monotonic() > deadline:
                        return False
                    if not poll_count:
                        session.journal.record(ev.Notice("progress", f"{tool.name} waits for an earlier rollback."))
                    await asyncio.wait([session.control.halted], timeout=0.2)
                    continue
            break
    return True


async def _log_and_execute(session: Session, call: PlannedCall, validated: ValidatedCall) -> None:
    """Commit the `ToolCall` event, execute the call, and record its result."""
    tool, previous_entry = validated.tool, session.ledger.entries.get(call.id)
    duplicate = (
        previous_entry.call if previous_entry else approval.find_uncertain_duplicate(session, call.name, validated.args)
    )
    key, has_effects = duplicate.key if duplicate else call.id, not tool.read_only
    options = tool.commits, list(tool.hooks), min(tool.timeout, MAX_TIMEOUT_SECONDS), tool.idempotent
    session.journal.record(ev.ToolCall(call.id, call.name, validated.args, key, has_effects, *options))
    not_run = ev.ToolReturn(call.id, call.name, "error", message=NOT_RUN)
    if previous_entry and (has_effects or tool.hooks):
        not_run = replace(not_run, outcome="unknown", settles_at=previous_entry.settles_at)
    if tool.hooks:
        session.tasks.hook_contexts[call.id] = capture_hook_context()
    try:
        await session.journal.flush(power_safe=has_effects or bool(tool.hooks))
    except Exception:
        session.journal.record(not_run)
        raise
    failpoints.hit("call.logged")
    if has_effects:
        session.tasks.approval_exempt_calls.clear()
    started_at = time.monotonic()
    returned = await _execute_with_retries(session, call, validated, key, not_run)
    if has_effects:
        session.resources.cache.invalidate()
    failpoints.hit("call.returned")
    session.journal.record(replace(returned, seconds=time.monotonic() - started_at))
    if has_effects or tool.hooks:
        await session.journal.flush()
    failpoints.hit("call.recorded")


async def _execute_with_retries(
    session: Session, call: PlannedCall, validated: ValidatedCall, key: str, last_result: ev.ToolReturn
) -> ev.ToolReturn:
    """Execute the call with caching and retries. Return `last_result` if the run stops before the first attempt."""
    tool, cache = validated.tool, session.resources.cache
    cache_key = cache.create_key(tool, validated.args, session.row) if tool.cache and not tool.hooks else None
    if cache_key and (hit := cache.get(cache_key)):
        return outcomes.convert_value(session, call.id, tool, hit.value, origin=validated.origin, public=hit.public)
    for attempt in range(tool.retries + 1):
        scope = session.tasks.create_scope(call.id, tool, awaits_replies=bool(tool.hooks))
        # Checked after the scope is registered, so that a stop from another thread cannot miss the scope.
        if session.control.stopping:
            break
        handle = session.create_call(key, validated.values, scope)
        handle.public, handle.get_messages = tool.public, session.conversation.list_messages
        function = tool.bind(handle)
        if tool.isolate:
            function = functools.partial(run_isolated, function)
        await scope.run(function, is_async=tool.is_async and not tool.isolate, seconds=tool.timeout)
        if scope.is_unstopped:
            session.tasks.late_calls.add(call.id)
        returned, failure = outcomes.convert_result(
            session, call.id, tool, scope, origin=validated.origin, public=handle.public
        )
        if cache_key and returned.outcome == "ok":
            cache.put(cache_key, ev.ToolResult("ok", returned.data, returned.message), public=handle.public)
        # A failure does not resolve an earlier unknown outcome.
        if last_result.outcome == "unknown" and returned.outcome != "ok":
            message = returned.message if returned.outcome == "unknown" else f"{returned.message} {UNKNOWN_OUTCOME}"
            returned = replace(returned, outcome="unknown", message=message)
        # An earlier request may still take effect.
        last_result = replace(returned, settles_at=max(last_result.settles_at, returned.settles_at))
        if (
            failure is None
            or not failure.is_retryable
            or attempt == tool.retries
            or (failure.retry_after or 0) > RETRY_BACKOFF.max_seconds
        ):
            break
        session.journal.record(ev.Retry(f"{call.name}: {failure.cause}"))
        await asyncio.wait([session.control.halted], timeout=RETRY_BACKOFF.get_delay(attempt, failure.retry_after))
        await session.journal.flush()
    return last_result


async def run_single_call(session: Session, name: str, args: dict[str, Any]) -> None:
    """Execute a run of kind "call", which consists of one call to the tool `name`."""
    session.control.set_status("executing")
    await session.load_tools()
    name = next((tool.name for tool in session.tools.values() if tool.original_name == name), name)
    await execute_call(session, PlannedCall(session.id, name, approval.redact_arguments(session, name, args)))
    if returned := session.ledger.returns.get(session.id):
        session.control.stop(*(("completed",) if returned.outcome == "ok" else ("failed", returned.message)))
    session.control.stop("failed", "A worker needs a person's decision, and a single call can't wait for one.")


def get_single_call_result(ledger: Ledger) -> ev.ToolResult:
    """Return the result of a run of kind "call". The message includes the receipt if anything was undone or leaked."""
    result = ev.ToolResult("error", message=ledger.state.reason or NOT_RUN)
    for returned in (candidate for candidate in ledger.returns.values() if not candidate.worker):
        if returned.outcome != "ok" or ledger.state.status == "completed":
            result = returned.result
            break
    receipt = ledger.cleanup and ledger.cleanup.receipt
    if receipt and (receipt.undone or receipt.leaked):
        return replace(result, message=f"{result.message}\n{receipt}".lstrip())
    return result
