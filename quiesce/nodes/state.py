"""The checkpointed graph state. It is serializable; live objects are passed in the runtime context."""

from typing import Annotated, Any, TypedDict, cast

from langchain_core.messages import AIMessage, AnyMessage

from quiesce.utils.langgraph_compat import create_messages_channel

Update = dict[str, Any]


class Input(TypedDict):
    messages: Annotated[list[AnyMessage], create_messages_channel()]


class Output(Input):
    quiesce: dict[str, Any]  # the run: id, status, reason, answer, receipt and usage


class State(Output):
    run_id: str
    step: int  # the number of model calls so far
    asking: list[str]  # ids of the calls that await a decision, in display order
    complaint: str  # the validation error of the last decision
    nudges: int  # the number of consecutive empty replies that were retried
    ending: str  # the final status, once it is set


def apply_update(state: State, update: Update) -> State:
    """Return `state` with `update` applied. The first new message replaces the last one if their ids match."""
    messages, new_messages = state["messages"], update.get("messages")
    if new_messages:
        messages = [*(messages[:-1] if new_messages[0].id == messages[-1].id else messages), *new_messages]
    return cast(State, {**state, **update, "messages": messages})


def has_calls(state: State) -> bool:
    last_message = state["messages"][-1]
    return isinstance(last_message, AIMessage) and bool(last_message.tool_calls)
