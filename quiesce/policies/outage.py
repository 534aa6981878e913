"""Preserves a run's effects during a model endpoint outage: retries for `retry_seconds`, then requests a decision."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from quiesce import events as ev
from quiesce.checkpoints.ledger import Ledger
from quiesce.errors import ModelError
from quiesce.runtime.session import Session
from quiesce.utils.backoff import Backoff

BACKOFF = Backoff(first_seconds=1, max_seconds=10, jitter=0.25)


def list_retry_requests(ledger: Ledger, worker: str = "") -> list[ev.Request]:
    """Return the `retry` requests of `worker`, by default the run itself, since its model last replied."""
    requests = [request for request in ledger.requests.values() if request.kind == "retry" and request.worker == worker]
    if not requests:
        return []
    replies = (event for event in reversed(ledger.events) if isinstance(event, ev.ModelCall) and event.worker == worker)
    replied_at = next((event.at for event in replies), 0.0)
    return [request for request in requests if request.at >= replied_at]


def _has_effects(session: Session) -> bool:
    return any(entry.call.effects and entry.outcome != "error" for entry in session.ledger.entries.values())


async def call_with_retries[T](
    session: Session, call_model: Callable[[], Awaitable[T]], on_retry: Callable[[ev.Retry], None]
) -> T | None:
    """Await `call_model`, and repeat it through a transient outage for `retry_seconds` if the run has had effects.

    Returns None if the run is stopped first. After a `retry` request, each approval is for one call only.
    """
    deadline, retry_count = time.monotonic() + session.config.limits.retry_seconds, 0
    while not session.control.stopping:
        try:
            return await call_model()
        except ModelError as error:
            delay = max(BACKOFF.get_delay(retry_count), error.retry_after or 0)
            if error.outage != "transient" or time.monotonic() + delay > deadline:
                raise
            if not _has_effects(session) or list_retry_requests(session.ledger):
                raise
            on_retry(ev.Retry(str(error)))
        retry_count += 1
        with session.root.control.activity.track("idle"):
            await asyncio.wait([session.control.halted], timeout=delay)
    return None


def request_retry(session: Session, error: ModelError) -> bool:
    """Record a `retry` request and return True if `error` is an outage and the run has effects and can pause."""
    if not error.outage or not _has_effects(session) or not session.root.control.can_pause or session.control.stopping:
        return False
    if session.model.partial_text:
        session.model.partial_text = ""
        session.journal.record(ev.Retry("The reply starts over.", void=True))
    request_id = session.get_next_request_id()
    session.journal.record(
        ev.Request(request_id, f"retry-{request_id}", "model", {}, "retry", session.vault.redact(str(error)))
    )
    return True


def list_pending_retry_calls(session: Session) -> list[str]:
    """Return the `call` of the session's undecided `retry` request, if it has one."""
    return [
        request.call for request in list_retry_requests(session.ledger) if request.id not in session.ledger.decisions
    ]


def fail_if_denied(session: Session) -> None:
    for request in list_retry_requests(session.ledger):
        if (decision := session.ledger.decisions.get(request.id)) and decision.verdict == "deny":
            session.root.control.stop("failed", request.why)
