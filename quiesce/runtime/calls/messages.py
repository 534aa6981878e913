"""Builds the tool result messages and the closing messages of a run, which keep the thread's history valid."""

import hashlib
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage

from quiesce import events as ev
from quiesce.checkpoints.ledger import Ledger
from quiesce.runtime.calls import taint
from quiesce.runtime.calls.approval import PlannedCall, parse_calls
from quiesce.runtime.calls.executor import NOT_RUN
from quiesce.runtime.control import CANCELLED
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session
from quiesce.utils.data_tags import wrap_in_tags
from quiesce.utils.failures import UNKNOWN_OUTCOME
from quiesce.utils.text import format_call, to_one_line

GOAL_CHANGED = "Not run: the user has just added to the request. Make the call again if it is still wanted."
MAX_PARTIAL_RESULTS = 20

# In a message's `response_metadata`:
NOTE_KEY = "quiesce_note"  # a note for the model, hidden from the user
HASH_KEY = "quiesce_mark"  # the hash of a truncated result's full text
DENIED_KEY, SKIPPED_KEY = "quiesce_denied", "quiesce_skipped"


def get_short_id(message_id: str | None) -> str:
    """Return the short id by which the model refers to a result."""
    return (message_id or "")[-6:]


def truncate_result(text: str, message_id: str | None, limit: int) -> str:
    if len(text) <= limit:
        return text
    head_length, tail_length = limit * 3 // 8, limit // 8
    hint = f'read_result(id="{get_short_id(message_id)}", offset={head_length}) reads on, and its query searches'
    omitted_count = len(text) - head_length - tail_length
    return f"{text[:head_length]}\n[… {omitted_count:,} characters are left out. {hint}. …]\n{text[-tail_length:]}"


def _create_missing_result(ledger: Ledger, call: PlannedCall) -> ev.ToolReturn:
    """Return an error result for a call that has none in `ledger`."""
    reason = UNKNOWN_OUTCOME if call.id in ledger.entries else NOT_RUN
    if ledger.list_call_workers(call.id):
        reason = "Its workers were stopped."
    return ev.ToolReturn(call.id, call.name, "error", message=reason)


def build_result_messages(message: AIMessage, ledger: Ledger, run_id: str, step: int, limit: int) -> list[AnyMessage]:
    """Return a `ToolMessage` for each call in `message`, preceded by an updated `message` if arguments were edited."""
    results: list[AnyMessage] = []
    calls = list(message.tool_calls)
    for index, call in enumerate(parse_calls(message, run_id, step)):
        returned, decision = (
            ledger.returns.get(call.id) or _create_missing_result(ledger, call),
            ledger.get_decision(call.id),
        )
        text = truncate_result(full_text := returned.result.text, call.id, limit)
        metadata: dict[str, Any] = dict(taint.build_result_metadata(ledger, returned))
        if text is not full_text:
            metadata[HASH_KEY] = hashlib.sha256(full_text.encode()).hexdigest()[:16]
        if returned.message == GOAL_CHANGED:
            metadata[SKIPPED_KEY] = True
        if decision and decision.verdict == "deny":
            metadata[DENIED_KEY] = True
        elif decision and decision.args is not None:
            calls[index] = {**calls[index], "args": decision.args}
            metadata[NOTE_KEY] = "[The user changed this call's arguments on purpose before it ran. Do not redo it.]"
        status = "success" if returned.outcome == "ok" else "error"
        fields: dict[str, Any] = {"name": call.name, "id": call.id, "artifact": returned.artifact}
        results.append(
            ToolMessage(text, tool_call_id=call.provider_id, status=status, response_metadata=metadata, **fields)
        )
    return results if calls == message.tool_calls else [message.model_copy(update={"tool_calls": calls}), *results]


def summarize_partial_results(ledger: Ledger, receipt: ev.Receipt) -> str:
    """Summarize the results of an unfinished run. No model call is made, since the budget may be exhausted."""
    assert ledger.ending
    undone_ids = {item.id for item in receipt.undone}
    lines = dict.fromkeys(
        f"- {format_call(call.tool, call.args)}: {to_one_line(returned.result.text, 300)}"
        + (" (rolled back)" if call.id in undone_ids else "")
        for call in (entry.call for entry in ledger.entries.values())
        if (returned := ledger.returns.get(call.id))
    )
    remaining_steps = [f"- {step.step}" for step in ledger.plan if not step.done]
    parts = [
        f"The task is not finished. {ledger.ending.reason}",
        *(["So far:", *list(lines)[-MAX_PARTIAL_RESULTS:]] if lines else []),
        *(["Still to do:", *remaining_steps] if remaining_steps else []),
    ]
    return "\n".join(parts)


def get_end_message_id(run_id: str) -> str:
    return f"{run_id}-end"


def build_closing_messages(session: Session, state: MessageState, cleanup: ev.Cleanup) -> list[AnyMessage]:
    """Return the messages to append when the run ends. A message with the last message's id replaces it."""
    last_message, ledger = state["messages"][-1], session.ledger
    assert ledger.ending
    if ledger.ending.ending == "completed":
        if not isinstance(last_message, AIMessage) or not (
            lines := replace(cleanup.receipt, standing=[], running=[]).format_lines()
        ):
            return []
        note = f"[After this answer: {wrap_in_tags('; '.join(lines), 'receipt')}]"
        return [
            last_message.model_copy(update={"response_metadata": {**last_message.response_metadata, NOTE_KEY: note}})
        ]
    limit = session.config.context.result_chars
    closing_messages = (
        build_result_messages(last_message, ledger, session.id, state["step"], limit)
        if isinstance(last_message, AIMessage)
        else []
    )
    closing_messages += [
        HumanMessage(message.text, id=message.id) for message in session.conversation.list_unread(state)
    ]
    text = f"{cleanup.answer or session.model.partial_text}\n\n".lstrip() + format_ending_note(
        ledger.ending, cleanup.receipt
    )
    has_tool_data = cleanup.answer or cleanup.receipt.leaked  # tool results, or a hook's error text
    metadata = {"status": ledger.ending.ending, **({taint.TAINT_TAGS_KEY: taint.DATA} if has_tool_data else {})}
    return [*closing_messages, AIMessage(text, id=get_end_message_id(session.id), response_metadata=metadata)]


def format_ending_note(ending: ev.Deregister, receipt: ev.Receipt) -> str:
    outcome = "was cancelled" if ending.ending == "cancelled" else "failed"
    reason = "" if ending.reason == CANCELLED else ending.reason or ""
    return "[" + "\n".join([f"This run {outcome} before it finished. {reason}".strip(), *receipt.format_lines()]) + "]"


def describe_ending(ending: ev.Deregister, cleanup: ev.Cleanup) -> str:
    """Return a note for the model about a run whose last messages may be missing from the thread."""
    if ending.ending != "completed":
        return format_ending_note(ending, cleanup.receipt)
    return (
        "["
        + "\n".join([f"This run completed, with the answer: {cleanup.answer}", *cleanup.receipt.format_lines()])
        + "]"
    )


def strip_ending_note(text: str) -> str:
    """Return the model's text from the closing message of a stopped run, without the ending note."""
    return text.rpartition("\n\n[This run ")[0]
