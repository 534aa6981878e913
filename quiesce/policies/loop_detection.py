"""Loop handling, in escalating order: add a hint, disable the tool, fail the run."""

from dataclasses import replace

from langchain_core.messages import AIMessage

from quiesce import events as ev
from quiesce.models.action_prompt import PLAN_TOOL
from quiesce.policies import progress
from quiesce.policies.cycles import END, HINT
from quiesce.policies.progress import get_call_key
from quiesce.runtime.calls.approval import PlannedCall, parse_calls
from quiesce.runtime.calls.messages import GOAL_CHANGED, NOTE_KEY
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session
from quiesce.utils.backoff import Backoff

POLL_BACKOFF = Backoff(first_seconds=0.25, max_seconds=10)


class _ParsedReplyCache:
    """Caches the parsed calls of the last reply, because `act` requests them again after each call."""

    def __init__(self, session: Session) -> None:
        self._message: object = None
        self.calls: list[PlannedCall] = []
        self.plan_calls: list[PlannedCall] = []
        self.completed_count = 0  # number of leading `calls` that have a result

    def parse_reply(self, session: Session, state: MessageState) -> _ParsedReplyCache:
        if (last_message := state["messages"][-1]) is not self._message:
            self._message, self.completed_count = last_message, 0
            self.calls = (
                parse_calls(last_message, session.id, state["step"]) if isinstance(last_message, AIMessage) else []
            )
            self.plan_calls = [call for call in self.calls if call.name == PLAN_TOOL and PLAN_TOOL not in session.tools]
        return self


def list_open_calls(session: Session, state: MessageState, max_count: int | None = None) -> list[PlannedCall]:
    """Return all calls of the last reply, or `max_count` of them starting at the first that has no result.

    A call that must not run has its `error` set.
    """
    reply, run_progress, ledger = (
        session.memoize(_ParsedReplyCache).parse_reply(session, state),
        progress.get_progress(session, state),
        session.ledger,
    )
    while reply.completed_count < len(reply.calls) and reply.calls[reply.completed_count].id in ledger.returns:
        reply.completed_count += 1
    calls = reply.calls if max_count is None else reply.calls[reply.completed_count : reply.completed_count + max_count]
    plan_results = [ledger.returns.get(call.id) for call in reply.plan_calls]

    def get_rejection_reason(call: PlannedCall) -> str | None:
        if call.error or call.id in ledger.entries or call.id in ledger.requests:
            return call.error
        if call.name in run_progress.disabled_tools:
            return f"{call.name} is switched off for this run. Use another way, or answer with what you have."
        if run_progress.denied and get_call_key(call.name, call.args) in run_progress.denied:
            return "The user has already refused this. Do not ask again."
        if any(result and result.outcome != "ok" for result in plan_results):
            return "Not run: mend the plan first."
        tool = session.tools.get(call.name)
        has_effects = not tool.read_only if tool else call.name == "give_up"
        return GOAL_CHANGED if has_effects and session.conversation.list_unread(state) else None

    return [replace(call, error=reason) if (reason := get_rejection_reason(call)) else call for call in calls]


def get_poll_delay(session: Session, state: MessageState, call: PlannedCall) -> float:
    """Return the delay in seconds before `call`. For a polling tool it grows with each identical result."""
    tool, run_progress = session.tools.get(call.name), progress.get_progress(session, state)
    if (
        tool is None
        or not tool.poll
        or call.error
        or call.name not in run_progress.used_tools
        or call.id in session.ledger.returns
    ):
        return 0.0
    return POLL_BACKOFF.get_delay(run_progress.poll_counts[get_call_key(call.name, call.args)])


def apply_loop_verdict(session: Session, state: MessageState) -> None:
    """Apply the loop verdict to the round whose results are the last messages in `state`."""
    run_progress = progress.get_progress(session, state)
    names = ", ".join(run_progress.repeating_tools)
    if session.conversation.list_unread(state):
        return
    if run_progress.verdict == END:
        session.control.stop(
            "failed", f"It kept repeating the same calls of {names}, with the same results.", explain=True
        )
    elif run_progress.verdict:
        reason = (
            "That gave the same result as before"
            if run_progress.verdict == HINT
            else f"{names} is now switched off, for repeating"
        )
        text = f"{reason}. Change course: use what you have, try another way, or say that it can't be done."
        metadata = state["messages"][-1].response_metadata
        metadata[NOTE_KEY] = f"{metadata.get(NOTE_KEY, '')} [{text}]".lstrip()
        session.journal.record(ev.Notice("loop", text))
