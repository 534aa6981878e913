"""Opening and closing a session: its registration with the agent, the database and the signal handlers."""

from quiesce.cancellation import shutdown
from quiesce.checkpoints import runs
from quiesce.checkpoints.store import StoredRun, WatchedRun
from quiesce.redaction.vault import Vault
from quiesce.runtime.journal import Ownership, RunJournal
from quiesce.runtime.session import Resources, Session
from quiesce.runtime.task_scope import RetainedState, TaskScope


def open_session(resources: Resources, stored: StoredRun) -> Session:
    """Return a session for `stored`. It is registered if the run was claimed, and is otherwise closed already."""
    store, config, run_id = resources.store, resources.config, stored.row.id
    vault = Vault(config.secrets, stored=stored.secrets, seconds=config.limits.secret_seconds)
    journal = RunJournal(
        store, stored.row, stored.ledger, vault, Ownership.OWNED if stored.is_claimed else Ownership.RELEASED
    )
    retained = (resources.runs.retained.pop(run_id, None) if stored.is_claimed else None) or RetainedState()
    session = Session(
        resources, stored, vault, journal, TaskScope(run_id, store.home.get_process_log(run_id), retained)
    )
    control = session.control
    control.can_pause = stored.row.kind != "call"
    if stored.is_claimed:
        vault.save = lambda *secret: journal.write(runs.store_secret(store.home, run_id, *secret))
        journal.on_ownership_lost = control.drop
        resources.tools.install_patches()
        store.db.acquire_reference()
        resources.models.acquire_pools()
        resources.runs.sessions[run_id] = session
        store.watched_runs[run_id] = WatchedRun(
            stored.row, control.apply_cancel_and_timeouts, session.conversation.deliver_message, control.drop
        )
        shutdown.register_run(control)
        for observer in resources.runs.observers:
            observer(session)
    return session


def retain_session(session: Session, unstopped: list[str]) -> None:
    """Retain the state that the run's next session in this process needs. `unstopped` lists cancel scope names."""
    retained = session.tasks.get_retained_state(unstopped)
    if retained.scopes or retained.hook_contexts or session.ledger.is_finalization_pending:
        session.resources.runs.retained[session.id] = retained


async def close_session(session: Session) -> None:
    """Unregister an ended or waiting run, and break its reference cycles so that its secrets are freed immediately."""
    resources, journal = session.resources, session.journal
    if session.parent is not None:
        journal.close()
        session.memos.clear()
        return
    if session.vault.save is None:  # it was never opened, or is being closed
        return
    session.vault.save = None
    if resources.runs.sessions.get(session.id) is session:  # a newer session may own the run by now
        del resources.runs.sessions[session.id]
    for scope in session.tasks.scopes.values():
        scope.is_closed = not scope.is_busy or (session.ledger.cleanup is not None and not scope.is_unstopped)
    try:
        await resources.models.release_pools()
    finally:
        resources.store.db.release_reference()
        shutdown.unregister_run(session.control)
        journal.close()
        session.memos.clear()
