"""`intent`: the first model call. A text reply completes the run, and a tool call starts a task."""

from langchain_core.messages import AIMessage

from quiesce.models.replies import was_truncated
from quiesce.nodes.model_call import call_model
from quiesce.nodes.state import State, Update, apply_update
from quiesce.runtime.session import Session


async def intent(state: State, session: Session) -> Update:
    if state["step"]:  # a waiting run is resuming in a new invocation of a host node
        return {}
    update = await call_model(session, state)
    state = apply_update(state, update)
    last_message = state["messages"][-1]
    needs_reflection = session.conversation.list_unread(state) or session.config.output or session.config.review
    if (
        isinstance(last_message, AIMessage)
        and state["step"]
        and not (last_message.tool_calls or was_truncated(last_message) or needs_reflection)
    ):
        session.control.stop("completed")
    return update
