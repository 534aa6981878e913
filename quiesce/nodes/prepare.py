"""`prepare`: starts a task. It validates the plan against the tools, and checks the first calls against the limits."""

from quiesce import events as ev
from quiesce.models.action_prompt import PLAN_TOOL
from quiesce.nodes.state import State, Update
from quiesce.policies import budget, control_tools, outage
from quiesce.policies.loop_detection import list_open_calls
from quiesce.runtime.calls import approval
from quiesce.runtime.session import Session
from quiesce.runtime.workers import delegate


async def prepare(state: State, session: Session) -> Update:
    return {"asking": await list_blocking_requests(session, state)}


async def list_blocking_requests(session: Session, state: State, *, record_requests: bool = False) -> list[str]:
    """Return the ids that need a decision before the last reply's calls can run.

    If `record_requests` is True, also record their `Request` events.
    """
    if session.control.stopping:
        return []
    if not (calls := list_open_calls(session, state)):
        return outage.list_pending_retry_calls(session)
    if plan_calls := [
        call for call in calls if call.name == PLAN_TOOL and control_tools.is_control_tool(session, PLAN_TOOL)
    ]:
        for call in (call for call in plan_calls if call.id not in session.ledger.returns):
            tool_return = control_tools.run_control_tool(session, state, call)
            session.journal.record(
                tool_return,
                *([ev.Plan([ev.Step(**step) for step in tool_return.artifact])] if tool_return.outcome == "ok" else []),
            )
        calls = list_open_calls(session, state)
    if not record_requests:
        session.control.set_status("executing")
    if (limit_requests := budget.check_limits(session, state, ask=record_requests)) or session.control.stopping:
        return list(dict.fromkeys([*limit_requests, *delegate.list_worker_requests(session)]))
    return [
        *[
            call.id
            for call in calls
            if await approval.needs_decision(session, state, call, record_request=record_requests)
        ],
        *delegate.list_worker_requests(session),
    ]
