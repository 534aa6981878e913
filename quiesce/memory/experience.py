"""Summaries of finished runs for later recall. They are built from the ledger and never contain tool result text."""

import itertools

from quiesce.checkpoints.ledger import Ledger
from quiesce.utils.text import to_one_line

MAX_GOAL_CHARS, MAX_STEPS = 300, 15


def extract_goal(experience: str) -> str:
    return experience.partition(": ")[2].rpartition(" | Tools: ")[0]


def _summarize_outcomes(ledger: Ledger) -> str:
    last_outcomes = {entry.call.tool: entry.outcome for entry in ledger.entries.values()}
    failed = dict.fromkeys(entry.call.tool for entry in ledger.entries.values() if entry.outcome != "ok")
    approval_requests = (request for request in ledger.requests.values() if request.kind == "approval")
    denied = dict.fromkeys(
        request.tool
        for request in approval_requests
        if (decision := ledger.get_decision(request.call)) and decision.verdict == "deny"
    )
    notes = [
        *(f"{name} {'worked after a failed try' if last_outcomes[name] == 'ok' else 'failed'}" for name in failed),
        *(f"the user refused {name}" for name in denied),
    ]
    completed = ledger.ending and ledger.ending.ending == "completed"
    return "; ".join(notes[:5]) or ("these steps worked" if completed else "these steps were not enough")


def describe_experience(ledger: Ledger) -> str:
    """Return a one-line summary of the run in `ledger`, or "" if it called no tool or has not ended."""
    if not ledger.entries or ledger.ending is None:
        return ""
    calls = [entry.call for entry in ledger.entries.values()]
    steps = [name for name, _ in itertools.groupby(call.tool for call in calls)][:MAX_STEPS]
    goal = to_one_line(ledger.goal.text, MAX_GOAL_CHARS)
    intent = "to act" if any(call.effects for call in calls) else "to find out"
    outcome = ledger.ending.ending + " with doubts" * (
        ledger.ending.ending == "completed" and bool(ledger.ending.reason)
    )
    outcome_summary = _summarize_outcomes(ledger)
    return f"Goal ({intent}): {goal} | Tools: {', '.join(steps)} | Outcome: {outcome} | Lesson: {outcome_summary}"
