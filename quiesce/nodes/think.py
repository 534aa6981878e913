"""`think`: calls the model with the tool results. The model makes further calls or answers."""

from quiesce.errors import ModelError
from quiesce.nodes.model_call import call_model
from quiesce.nodes.prepare import list_blocking_requests
from quiesce.nodes.state import State, Update, apply_update
from quiesce.policies import outage, review
from quiesce.runtime.session import Session


async def think(state: State, session: Session) -> Update:
    last_message = state["messages"][-1]
    outage.fail_if_denied(session)
    if session.control.stopping or outage.list_pending_retry_calls(
        session
    ):  # a crash came between the request and its checkpoint
        return {"asking": await list_blocking_requests(session, state)}
    try:
        update = await call_model(session, state, after_empty_reply=state["nudges"] > 0)
    except ModelError as error:
        if earlier_answer := review.complete_with_earlier_answer(session, state, str(error)):
            return {"messages": earlier_answer}
        if outage.request_retry(session, error):
            return {"asking": await list_blocking_requests(session, state)}
        raise
    state = apply_update(state, update)
    return {
        **update,
        "asking": await list_blocking_requests(session, state),
        **({"nudges": 0} if state["messages"][-1] is not last_message else {}),
    }
