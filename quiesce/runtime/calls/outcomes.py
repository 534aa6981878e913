"""Converts a tool's return value or exception into a ledger entry, including results that arrive after a stop."""

import functools
import time
from dataclasses import replace
from typing import Any

from quiesce import events as ev
from quiesce.cancellation.scope import CancelScope, ToolInterruptedError
from quiesce.errors import describe_error
from quiesce.runtime.calls import taint
from quiesce.runtime.session import Session
from quiesce.tools.definition import Tool
from quiesce.utils.failures import UNKNOWN_OUTCOME, Failure, classify_error
from quiesce.utils.text import to_text


def convert_value(
    session: Session, call_id: str, tool: Tool[..., Any], value: Any, *, origin: str | None, public: bool
) -> ev.ToolReturn:
    """Return the ledger entry for the `value` that `tool` returned.

    A serialization error does not change the outcome.
    """

    def redact_value(data: Any, origin: str | None) -> Any:
        try:
            return session.vault.redact_data(data, origin)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # the value's own methods can raise anything
            verb = "failed, and" if has_failed else "succeeded, but"
            return session.vault.redact(f"The call {verb} its result can't be shown. {describe_error(error)}")

    has_failed, message = isinstance(value, ev.ToolResult) and value.status == "error", ""
    if isinstance(value, ev.ToolResult):
        value, message = value.data, to_text(redact_value(value.message, None))
    if tool.hooks and not has_failed:
        session.tasks.results[call_id] = value
    tags = taint.compute_tags(tool, public=public, ok=not has_failed)
    return ev.ToolReturn(
        call_id, tool.name, "error" if has_failed else "ok", redact_value(value, origin), message, marks=tags
    )


def convert_result(
    session: Session, call_id: str, tool: Tool[..., Any], scope: CancelScope, *, origin: str | None, public: bool
) -> tuple[ev.ToolReturn, Failure | None]:
    """Return the entry for the attempt that ran in `scope`, as of now, and the failure if it raised or was stopped."""
    value, error = scope.get_result()
    is_error_result = isinstance(value, ev.ToolResult) and value.status == "error"
    if error is None and (is_error_result or not scope.was_interrupted):
        return convert_value(session, call_id, tool, value, origin=origin, public=public), None
    if error is None or isinstance(error, ToolInterruptedError):
        cause = f"It timed out after {tool.timeout:g} s and was stopped." if scope.timed_out else "It was stopped."
        hint = "Asking for less may help." if scope.timed_out else ""
        failure = Failure(
            is_uncertain=True, is_reply_lost=error is not None and classify_error(error).is_reply_lost, advice=hint
        )
    else:
        cause, failure = session.vault.redact(describe_error(error), origin), classify_error(error)
    entry = session.ledger.entries[call_id]
    may_be_in_flight = failure.is_reply_lost or scope.has_aborted_request or scope.is_unstopped
    if tool.read_only:
        is_unknown = bool(tool.hooks) and (may_be_in_flight or scope.is_stop_requested)
    else:
        is_unknown = may_be_in_flight or failure.is_uncertain
    create_return = functools.partial(
        ev.ToolReturn, call_id, tool.name, marks=taint.compute_tags(tool, public=public, ok=False)
    )
    hint = UNKNOWN_OUTCOME if is_unknown else failure.advice
    returned = create_return(
        "unknown" if is_unknown else "error", message=f"{cause.rstrip('.')}. {hint}" if hint else cause
    )
    if is_unknown and may_be_in_flight:
        settles_at = max(entry.call.at + entry.call.timeout, time.time() + session.config.limits.settle_seconds)
        returned = replace(returned, settles_at=settles_at)
    return returned, replace(failure, cause=cause)


def record_late_results(session: Session) -> None:
    """Replace the provisional entry of each call that has finished since it was stopped."""
    for call_id, entry in session.ledger.entries.items():
        scope, tool = session.tasks.scopes.get(call_id), session.find_tool(entry.call.tool)
        if scope is None or tool is None or call_id not in session.tasks.late_calls or scope.is_unstopped:
            continue
        session.tasks.late_calls.discard(call_id)
        if entry.returned is None or entry.outcome != "unknown":
            continue
        returned, _ = convert_result(session, call_id, tool, scope, origin=None, public=False)
        if returned.outcome == "error" and entry.call.commits and session.row.ended:
            continue  # the payloads that the earlier calls' undo hooks would need are erased
        session.journal.record(replace(returned, seconds=entry.returned.seconds, worker=entry.call.worker))


def record_interruptions(session: Session) -> None:
    """Record an `Interruption` event for each scope that has stopped something since the previous call."""
    for scope in list(session.tasks.scopes.values()):
        if scope.stopped or scope.interrupted_cleanup:
            stopped, cleanup = scope.pop_interruptions()
            session.journal.record(
                ev.Interruption(scope.call_id, [session.vault.redact(description) for description in stopped], cleanup)
            )
