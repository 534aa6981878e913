"""Prepares a host's messages for a new run: redacts secrets and adds the outcomes of earlier runs."""

from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, RemoveMessage
from langgraph.types import Overwrite

from quiesce import events as ev
from quiesce.checkpoints.ledger import Ledger
from quiesce.context.prompt import EARLIER_RUNS_KEY
from quiesce.graph.builder import NodeEntry
from quiesce.nodes.state import State
from quiesce.redaction.vault import ANY_ORIGIN, Vault
from quiesce.runtime.calls.messages import build_result_messages, describe_ending, get_end_message_id
from quiesce.runtime.session import Session

MAX_EARLIER_RUNS = 20


def redact_message[M: BaseMessage](vault: Vault, message: M) -> M:
    origin = ANY_ORIGIN if isinstance(message, AIMessage) else None

    def redact_part(part: Any) -> Any:
        if isinstance(part, str):
            return vault.redact(part, origin)
        return {**part, "text": redact_part(part["text"])} if part.get("type") == "text" else part

    content = message.content
    changes = {"content": redact_part(content) if isinstance(content, str) else [redact_part(part) for part in content]}
    if isinstance(message, AIMessage):
        changes["tool_calls"] = [
            {**call, "args": vault.redact_data(call["args"], origin)} for call in message.tool_calls
        ]
    is_unchanged = all(getattr(message, name) == value for name, value in changes.items())
    return message if is_unchanged else message.model_copy(update=changes)


async def _find_unreported_runs(session: Session, messages: list[AnyMessage]) -> dict[str, Ledger]:
    """Return the ledgers, by run id, of recent runs that ended outside the graph and are missing from `messages`."""
    message_ids = {message.id for message in messages[:-1]}
    reported_run_ids = {
        run_id for message in messages for run_id in message.response_metadata.get(EARLIER_RUNS_KEY, ())
    }
    queries, names = session.resources.store.queries, session.resources.identity.names
    ledgers = {}
    for row in (
        await queries.list_embedded(session.row.thread_id, names, ended=True, limit=MAX_EARLIER_RUNS)
        if message_ids
        else ()
    ):
        if row.status == "completed" and messages[-2].type == "ai":
            break
        if row.id not in reported_run_ids and get_end_message_id(row.id) not in message_ids:
            ledger = Ledger((await session.resources.store.read_run(row.id))[1])
            if ledger.goal.id in message_ids:
                ledgers[row.id] = ledger
        if row.status == "completed":  # its caller closed the stream before the answer was checkpointed
            break
    return dict(reversed(ledgers.items()))


def record_earlier_run(session: Session, run_id: str, ledger: Ledger) -> None:
    """Record the receipt of run `run_id` in `session`, if that run was cancelled or failed outside the graph."""
    is_known = any(earlier_run.id == run_id for earlier_run in session.ledger.earlier_runs)
    if ledger.ending and ledger.cleanup and ledger.ending.ending != "completed" and not is_known:
        session.journal.record(
            ev.EarlierRun(ledger.cleanup.receipt, run_id, ledger.ending.ending, ledger.ending.reason)
        )


async def repair_messages(session: Session, state: State) -> NodeEntry:
    """Redact the host's messages, and add the results and endings of the runs that ended outside the graph."""
    original_messages = list(state["messages"])
    messages = [redact_message(session.vault, message) for message in original_messages]
    earlier_ledgers = await _find_unreported_runs(session, messages)
    # The notes go on the new message, since a host's reducer can replace a message but cannot insert one.
    if notes := {
        run: describe_ending(ledger.ending, ledger.cleanup)
        for run, ledger in earlier_ledgers.items()
        if ledger.ending and ledger.cleanup
    }:
        metadata = {**messages[-1].response_metadata, EARLIER_RUNS_KEY: notes}
        messages[-1] = messages[-1].model_copy(update={"response_metadata": metadata})
    for run_id, ledger in earlier_ledgers.items():
        record_earlier_run(session, run_id, ledger)
    if (last_run_id := state.get("run_id")) in earlier_ledgers:
        reply_indexes = [index for index, message in enumerate(messages) if message.type in ("ai", "tool")]
        if reply_indexes and isinstance(last := messages[reply_indexes[-1]], AIMessage) and last.tool_calls:
            results = build_result_messages(
                last, earlier_ledgers[last_run_id], last_run_id, state["step"], session.config.context.result_chars
            )
            repaired_messages = [
                *messages[: reply_indexes[-1] + 1],
                *(result for result in results if result.id != last.id),
                *messages[reply_indexes[-1] + 1 :],
            ]
            return NodeEntry(
                session, repaired_messages, lambda new_messages: Overwrite([*repaired_messages, *new_messages])
            )
    changed = [
        message for message, original in zip(messages, original_messages, strict=True) if message is not original
    ]
    return NodeEntry(session, messages, (lambda new_messages: [*changed, *new_messages]) if changed else None)


def defer_host_messages(session: Session, state: State) -> NodeEntry:
    """Move messages that the host inserted between tool calls and their results to after the results."""
    messages, deferred = list(state["messages"]), list[AnyMessage]()
    while messages[-1].type in ("human", "system") and len(messages) > 1:
        deferred.insert(0, messages.pop())
    for message in deferred:
        session.conversation.append_user_message(str(message.id), str(message.text))
    removals = [RemoveMessage(id=str(message.id)) for message in deferred]
    return NodeEntry(session, messages, (lambda new_messages: [*removals, *new_messages]) if deferred else None)
