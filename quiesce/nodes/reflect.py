"""`reflect`: checks the answer against the goal, then ends the run or routes back to `think`."""

from langchain_core.messages import AIMessage

from quiesce import events as ev
from quiesce.context.prompt import FEEDBACK_KEY
from quiesce.models.replies import was_truncated
from quiesce.nodes.state import State, Update
from quiesce.policies import budget, progress, review
from quiesce.runtime.session import Session

MAX_RETRIES = 2  # applies to consecutive empty replies, and to rejected answers


def _stop_retrying(session: Session, state: State, reason: str, *, explain: bool = False) -> Update:
    """Complete the run with an earlier answer if there is one. Otherwise fail it with `reason`."""
    earlier_answer = review.complete_with_earlier_answer(session, state, reason)
    session.control.stop("failed", reason, explain=explain)
    return {"messages": earlier_answer}


async def reflect(state: State, session: Session) -> Update:
    last_message, limit = state["messages"][-1], budget.find_reached_limit(session, state)
    if not isinstance(last_message, AIMessage) or FEEDBACK_KEY in last_message.response_metadata:
        if limit:
            return _stop_retrying(session, state, limit[1], explain=True)
        if state["nudges"] == MAX_RETRIES:
            return _stop_retrying(
                session, state, "The model gave only empty replies. Raise its max_tokens, or try another model."
            )
        return {"nudges": state["nudges"] + 1}
    output_error = review.find_output_error(session, last_message.text)
    truncation_error = (
        was_truncated(last_message) and "The answer was cut off. Raise the model's max_tokens, or ask it to go on."
    )
    objection = (
        output_error
        or truncation_error
        or (
            None
            if session.conversation.list_unread(state)
            else await review.find_objection(session, state, last_message.text)
        )
    )
    if session.conversation.list_unread(state):
        return _stop_retrying(session, state, limit[1], explain=True) if limit else {}
    if (
        objection
        and not truncation_error
        and not limit
        and len(progress.get_progress(session, state).feedback) < MAX_RETRIES
    ):
        session.journal.record(ev.Notice("review", objection := session.vault.redact(objection)))
        last_message = last_message.model_copy(
            update={"response_metadata": {**last_message.response_metadata, FEEDBACK_KEY: objection}}
        )
        return {"messages": [last_message]}
    if output_error:
        return _stop_retrying(session, state, truncation_error or output_error)
    # An unresolved objection completes the run with a caveat, so finished work is not rolled back.
    caveat = (
        truncation_error
        or (objection and f"A check of the answer found: {objection}")
        or review.describe_unfinished_work(session, state, last_message.text)
    )
    session.control.stop("completed", caveat)
    return {}
