"""`act`: executes tool calls. Read-only calls run concurrently; calls with side effects run sequentially, in order."""

import asyncio
from itertools import takewhile

from langchain_core.messages import AIMessage

from quiesce import events as ev
from quiesce.nodes.state import State, Update, apply_update
from quiesce.policies import control_tools, loop_detection, progress
from quiesce.runtime.calls import approval, messages
from quiesce.runtime.calls.approval import PlannedCall
from quiesce.runtime.calls.executor import execute_call
from quiesce.runtime.session import Session
from quiesce.runtime.workers import delegate

MAX_CONCURRENT_CALLS = 32


def _get_concurrency_group(session: Session, call: PlannedCall) -> str | None:
    """Return the concurrency group of `call`, or None if it must run alone. Calls in one group run concurrently."""
    tool = session.tools.get(call.name)
    return None if tool is None else "delegating" if tool.run_on_session else "reading" if tool.read_only else None


def _get_next_batch(session: Session, state: State) -> list[PlannedCall]:
    calls = [
        call
        for call in loop_detection.list_open_calls(session, state, MAX_CONCURRENT_CALLS)
        if call.id not in session.ledger.returns
    ]
    group = calls and _get_concurrency_group(session, calls[0])
    return list(takewhile(lambda call: _get_concurrency_group(session, call) == group, calls)) if group else calls[:1]


async def _execute_batch(session: Session, state: State, batch: list[PlannedCall]) -> None:
    if control_tools.is_control_tool(session, batch[0].name):
        if batch[0].name == "read_result":
            await session.conversation.load_history()
        session.journal.record(control_tools.run_control_tool(session, state, batch[0]))
        return
    if delay_seconds := max(loop_detection.get_poll_delay(session, state, call) for call in batch):
        await asyncio.wait([session.control.halted], timeout=delay_seconds)
    tasks = [session.tasks.spawn(execute_call(session, call)) for call in batch]
    await session.tasks.wait_unless_halted(
        tasks[0] if len(tasks) == 1 else asyncio.gather(*tasks, return_exceptions=True)
    )
    for task in () if session.control.stopping else tasks:
        task.result()


async def act(state: State, session: Session) -> Update:
    session.control.set_status("executing")
    while batch := _get_next_batch(session, state):
        async with delegate.lock_shared_tool(session, batch[0]):
            # Check approval again: an earlier call may have created the file that this call would overwrite.
            if blocking_ids := [call.id for call in batch if await approval.needs_decision(session, state, call)]:
                return {"asking": blocking_ids}
            await _execute_batch(session, state, batch)
        if session.control.stopping:
            return {}
        if blocking_ids := delegate.list_worker_requests(session):
            return {"asking": blocking_ids}
    last_message = state["messages"][-1]
    # The host has supplied the tool results.
    if not isinstance(last_message, AIMessage) or not last_message.tool_calls:
        return {}
    result_messages = messages.build_result_messages(
        last_message, session.ledger, session.id, state["step"], session.config.context.result_chars
    )
    state = apply_update(state, {"messages": result_messages})
    if (plan := progress.get_progress(session, state).plan) != session.ledger.plan:
        session.journal.record(ev.Plan(plan))
    loop_detection.apply_loop_verdict(session, state)
    return {"messages": result_messages}
