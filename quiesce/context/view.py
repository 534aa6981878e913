"""The part of a conversation that is shown whole, and the fold that stands for the rest.

No message is ever dropped. A fold rides on the reply that first saw it, so it is stored wherever messages are.
"""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from quiesce.runtime.conversation import MessageState
from quiesce.runtime.lifecycle import history
from quiesce.runtime.session import Session
from quiesce.utils.text import estimate_tokens


class Summary(TypedDict):
    through: str | None  # the id of the last message that it stands for
    summary: str  # by the model
    missed: int  # how many of the last messages before the fold the summary does not yet cover
    record: list[str]  # by us, so that a poor summary loses no id, amount or date


@dataclass
class ContextView:
    summary: Summary | None
    pinned: list[BaseMessage]  # what the user asked for, from before the fold
    recent: list[BaseMessage]
    system: list[str]
    missed: list[BaseMessage] = field(default_factory=list)


def estimate_message_tokens(message: BaseMessage) -> int:
    text = message.content if isinstance(message.content, str) else str(message.text)
    if message.type == "tool" or not isinstance(message, AIMessage):
        return 4 + estimate_tokens(text)
    calls: Any = [(call["name"], call["args"]) for call in message.tool_calls]
    return 4 + estimate_tokens(f"{text}{calls or ''}{message.additional_kwargs.get('reasoning_content', '')}")


def build_view(session: Session, state: MessageState, fold: Summary | None = None) -> ContextView:
    """With the latest fold, or with a new one."""
    messages = [*session.conversation.history, *state["messages"]]
    system = [str(message.text) for message in messages if message.type == "system"]
    messages = [message for message in messages if not isinstance(message, SystemMessage)] if system else messages
    if (fold := fold or history.find_last_summary(messages)) is None:
        return ContextView(None, [], messages, system)
    start = history.get_index_after_summary(fold, messages)
    goals = {said.id for said in session.ledger.user_messages}
    pinned = [message for message in messages[:start] if message.id in goals]
    if not pinned and not isinstance(messages[start], HumanMessage):
        pinned = [message for message in messages[:start] if message.type == "human"][-1:]
    return ContextView(fold, pinned, messages[start:], system, messages[max(0, start - fold["missed"]) : start])
