"""`cleanup`: runs the due hooks, erases raw payloads and writes the receipt."""

from quiesce.nodes.state import State, Update
from quiesce.policies import response_cache, review
from quiesce.runtime.calls.messages import build_closing_messages
from quiesce.runtime.lifecycle import finalization
from quiesce.runtime.session import Session
from quiesce.utils.concurrency import run_shielded


async def cleanup(state: State, session: Session) -> Update:
    await run_shielded(lambda: finalization.end_run(session))
    session.control.raise_if_unstored()
    response_cache.cache_response(session, state)
    ledger = session.ledger
    assert ledger.cleanup
    return {
        "messages": build_closing_messages(session, state, ledger.cleanup),
        "quiesce": {"id": session.id, **review.summarize_run(session.config.output, ledger)},
    }
