"""Computes what the next run of a thread must load: the unsummarized messages and the taint state."""

from typing import Any

from langchain_core.messages import BaseMessage

from quiesce.runtime.calls import taint
from quiesce.runtime.session import Session

SUMMARY_KEY = "quiesce_fold"  # in a reply's `response_metadata`; see `context.view`


def find_last_summary(messages: list[BaseMessage]) -> Any:
    return next(filter(None, (message.response_metadata.get(SUMMARY_KEY) for message in reversed(messages))), None)


def get_index_after_summary(summary: Any, messages: list[BaseMessage]) -> int:
    """Return the index of the first message in `messages` that `summary` does not cover."""
    return next((index + 1 for index in reversed(range(len(messages))) if messages[index].id == summary["through"]), 0)


def build_carried_state(session: Session, run_messages: list[BaseMessage]) -> dict[str, Any]:
    """Return the state for the thread's next run. `run_messages` are all messages of the run that is ending."""
    messages, first_index = [*session.conversation.history, *run_messages], 0
    if summary := find_last_summary(messages):
        start_index = get_index_after_summary(summary, messages)
        user_index = next((index for index in reversed(range(start_index)) if messages[index].type == "human"), 0)
        first_index = max(0, min(user_index, start_index - max(1, summary["missed"])))
    return {
        "messages": len(messages) - first_index,
        **taint.get_taint_state(session, session.conversation.snapshot).export_state(run_messages),
    }
