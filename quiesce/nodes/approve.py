"""`approve`: the only node that calls `interrupt()`. It has no side effects, because resuming re-executes the node."""

from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from quiesce import events as ev
from quiesce.errors import DecisionError
from quiesce.nodes import interrupts
from quiesce.nodes.prepare import list_blocking_requests
from quiesce.nodes.state import State, Update
from quiesce.runtime.calls import approval
from quiesce.runtime.control import CANCELLED
from quiesce.runtime.session import Session
from quiesce.utils import failpoints


def _request_decisions(session: Session, requests: list[ev.Request], error_message: str) -> Any:
    """Interrupt the graph and return the resume value. Resuming without a value approves pending model retries."""
    try:
        return interrupt(interrupts.build_interrupt_value(requests, error_message))
    except GraphInterrupt:
        row = session.row  # as it was claimed
        retries = [request for request in requests if request.kind == "retry" and request.at <= row.updated]
        if row.kind != "graph" or session.parent or all(request.id in session.ledger.decisions for request in retries):
            raise
        return {"decisions": [{"id": request.id, "type": "approve"} for request in retries]}


async def approve(state: State, session: Session) -> Update:
    """Apply the resume value and return the undecided call ids in `asking`. The graph loops until it is empty."""
    ledger, error_message = session.ledger, ""
    request_count = len(ledger.requests)
    blocking_ids = await list_blocking_requests(session, state, record_requests=True)
    # Decisions are matched by index in `asking`, so that list must be checkpointed before the interrupt.
    if blocking_ids and not session.control.stopping and set(blocking_ids) <= set(state["asking"]):
        requests = [ledger.requests[call_id] for call_id in state["asking"] if call_id in ledger.requests]
        session.control.is_pausing = True
        response = _request_decisions(session, requests, state["complaint"])
        session.control.is_pausing = False
        if interrupts.is_cancel(response):
            session.control.stop("cancelled", CANCELLED)
        elif len(ledger.requests) == request_count:  # a response that is older than a request does not decide it
            try:
                decisions = interrupts.parse_decisions(response, requests)
                approval.record_decisions(
                    session, [decision for decision in decisions if decision.id not in ledger.decisions]
                )
                failpoints.hit("decided")
            except DecisionError as error:
                error_message = session.vault.redact(str(error))
    return {
        "asking": [call_id for call_id in blocking_ids if not ledger.get_decision(call_id)],
        "complaint": error_message,
    }
