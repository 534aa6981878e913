"""Limits on steps, tokens, time and cost, and requests to extend them in attended runs."""

from quiesce import events as ev
from quiesce.policies import progress
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session


def _list_limit_requests(session: Session, limit_name: str) -> list[ev.Request]:
    return [
        request
        for request in session.root.ledger.requests.values()
        if request.kind == "limit" and request.tool == limit_name
    ]


def _count_extensions(session: Session, limit_name: str) -> int:
    decisions = (session.root.ledger.decisions.get(request.id) for request in _list_limit_requests(session, limit_name))
    return sum(decision is not None and decision.verdict == "approve" for decision in decisions)


def find_reached_limit(
    session: Session, state: MessageState, prompt_tokens: int | None = None
) -> tuple[str, str] | None:
    """Return the name of the limit that the next model call would exceed and the stop reason, or None.

    If `prompt_tokens` is None, the next call is assumed to be the same size as the previous one.
    """
    limits, ledger, usage = session.config.limits, session.ledger, session.root.ledger.usage
    root_step = (state if session.parent is None else session.root.conversation.snapshot)["step"]
    next_call = ledger.last_step or ev.ModelCall(0, 0, 0)
    if prompt_tokens is not None:
        next_call = ev.ModelCall(prompt_tokens, 0, 0, session.model.client.settings.compute_cost(prompt_tokens))
    for name, used, limit, template in (
        ("steps", root_step + session.root.ledger.worker_step_count, limits.steps, "{:,} steps"),
        ("tokens", usage.total_tokens + next_call.input_tokens, limits.tokens, "{:,} tokens"),
        ("cost", usage.cost + next_call.cost, limits.cost, "{:g} in cost"),
        ("seconds", session.root.control.elapsed_seconds, limits.seconds, "{:g} seconds"),
    ):
        if limit is not None and used > limit and used > (limit := limit * (1 + _count_extensions(session, name))):
            return name, f"It reached its limit of {template.format(limit)}."
    budget = progress.get_progress(session, state).budget
    if state["step"] > budget and state["step"] > (
        budget := budget + progress.INITIAL_STEP_BUDGET * _count_extensions(session, "budget")
    ):
        return "budget", f"It used up its budget of {budget} steps, too many of which made no progress."
    return None


def check_limits(session: Session, state: MessageState, *, ask: bool = False) -> list[str]:
    """Fail the run if it has reached a limit, unless a user can extend the limit.

    In that case, return a list with the key of the extension request, and record the request if `ask` is true.
    """
    if (reached_limit := find_reached_limit(session, state)) is None:
        return []
    name, reason = reached_limit
    request_key = f"limit-{name}-{_count_extensions(session, name)}"
    if name == "budget" and session.parent is not None:  # the only per-worker limit
        session.control.stop("failed", reason)
        return []
    if not session.root.ledger.goal.attended or session.root.ledger.get_decision(request_key):
        session.root.control.stop("failed", reason, explain=True)
        return []
    if ask and request_key not in session.root.ledger.requests:
        session.root.journal.record(ev.Request(session.get_next_request_id(), request_key, name, {}, "limit", reason))
    return [request_key]


def check_prompt_limits(session: Session, state: MessageState, prompt_tokens: int) -> None:
    """Fail an unattended run if `prompt_tokens` would exceed its token or cost limit.

    Large tool results can make a prompt much larger than the previous one.
    """
    if (
        not session.root.ledger.goal.attended
        and (reached_limit := find_reached_limit(session, state, prompt_tokens))
        and reached_limit[0] in ("tokens", "cost")
    ):
        session.root.control.stop("failed", reached_limit[1], explain=True)
