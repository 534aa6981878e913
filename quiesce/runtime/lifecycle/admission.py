"""Creates a session by admitting a new run or claiming a stored one.

Callers shield these functions, since cancelling one would leave the run owned but not executing.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.messages import BaseMessage

from quiesce import events as ev
from quiesce.checkpoints.runs import Kind, Row
from quiesce.checkpoints.store import AdmissionCheck
from quiesce.errors import InputError
from quiesce.redaction.personal import mask_data
from quiesce.redaction.vault import Vault
from quiesce.runtime.lifecycle import orphans, ownership
from quiesce.runtime.session import Resources, Session
from quiesce.utils import failpoints
from quiesce.utils.text import validate_id

MAX_MESSAGE_CHARS = 1_000_000
MAX_CRASHES = 10


def validate_goal(message: BaseMessage) -> None:
    if len(message.text) > MAX_MESSAGE_CHARS:
        raise InputError(
            f"The message is over {MAX_MESSAGE_CHARS:,} characters. Write it to a file and pass the file path."
        )
    if not message.text.strip() and (isinstance(message.content, str) or not message.content):
        raise InputError("The message is empty. It must contain text or content blocks.")


async def admit_run(
    resources: Resources,
    kind: Kind,
    goal: BaseMessage,
    *,
    thread_id: Any = None,
    user_id: Any = None,
    lane: str | None = None,
    anchor: str | None = None,
    attended: bool = False,
    workspace: Path | None = None,
    check: AdmissionCheck | None = None,
) -> Session:
    """Store a new run and open its session. Raise `ThreadBusy` if `lane`, by default the thread, has an open run."""
    validate_goal(goal)
    run_id = secrets.token_hex(8)
    resolved_thread_id = run_id if thread_id is None else validate_id(thread_id, "thread_id")
    resolved_user_id = None if user_id is None else validate_id(user_id, "user_id")
    vault = Vault(resources.config.secrets, seconds=resources.config.limits.secret_seconds)
    message = ev.UserMessage(vault.redact(str(goal.text)), (kind == "graph" and goal.id) or run_id, attended)
    title = mask_data(message.text, 200)
    row = Row(
        run_id,
        resources.identity.name,
        kind,
        resolved_thread_id,
        lane or f"chat:{resolved_thread_id}",
        anchor,
        resolved_user_id,
        str(workspace or resources.config.workspace),
        title,
    )
    with resources.store.db.keep_open():
        stored = await resources.store.admit_run(row, message, vault, check)
        failpoints.hit("admitted")
        return ownership.open_session(resources, stored)


async def claim_run(resources: Resources, run_id: str, predicate: Callable[[Row], bool], *, agent: str = "") -> Session:
    """Return a session for a stored run. It is already closed unless the run is unowned and satisfies `predicate`.

    `agent` is the name of another agent whose run may be claimed in order to finalize it.
    """
    with resources.store.db.keep_open():
        stored = await resources.store.claim_run(run_id, (*resources.identity.names, agent), predicate)
        session = ownership.open_session(resources, stored)
    row, wait_timeout = stored.row, resources.config.limits.wait_seconds
    if row.cancel:
        session.control.apply_cancel_and_timeouts(row.cancel)
    if stored.was_ending:
        session.control.stop("failed", "The disk could not be written.")
    if row.crashes >= MAX_CRASHES:  # otherwise it could crash every process that claims it
        session.control.stop("failed", f"Its process died {MAX_CRASHES} times in a row.")
    if row.status == "waiting" and time.time() - row.updated > wait_timeout:
        is_outage = any(request.kind == "retry" for request in session.ledger.pending_requests)
        rollback = not (is_outage and resources.config.on_failure == "keep")
        session.control.stop("cancelled", f"Nobody decided within {wait_timeout:g} seconds.", rollback=rollback)
    orphaned_tags = tuple(
        f"{row.id}/{call_id}" for call_id, entry in session.ledger.entries.items() if entry.returned is None
    )
    # The owner died during these calls. Their subprocesses must not run concurrently with a retry or an undo.
    if orphaned_tags and not session.journal.is_closed:
        with suppress(OSError):  # finalization reaps again, and a claimed run must be returned
            await orphans.reap_processes(session, orphaned_tags)
    return session
