"""`deregister`: records the ending, admits no new call, and stops what is in flight."""

from quiesce.nodes.state import State, Update
from quiesce.runtime.lifecycle import finalization
from quiesce.runtime.session import Session


async def deregister(state: State, session: Session) -> Update:
    await finalization.deregister_run(session)
    return {}
