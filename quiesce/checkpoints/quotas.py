"""The service's admission checks. Their state is in the database, so it persists across restarts."""

import time
from collections.abc import Sequence

from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.runs import Row, match_agents
from quiesce.errors import InputError, Overloaded

QUEUE_RETRY_SECONDS = 2


class DuplicateSubmissionError(Exception):
    """The idempotency key was already used for the run `run_id`."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id


def record_idempotency_key(db: Connection, row: Row, agents: Sequence[str], key: str, fingerprint: str) -> None:
    """Store `key` for the run `row`. Keys are scoped to a user, and are deleted with their run."""
    db.lock(f"user {row.user_id}")
    sql = f"SELECT fingerprint, run_id FROM submissions WHERE user_id = ? AND {match_agents(agents)} AND key = ?"
    for stored_fingerprint, run_id in db.execute(sql, (row.user_id, *agents, key)).fetchall():
        if stored_fingerprint not in (fingerprint, ""):
            raise InputError("This Idempotency-Key was used for a different request. Use a unique key per request.")
        raise DuplicateSubmissionError(run_id)
    db.execute("INSERT INTO submissions VALUES (?, ?, ?, ?, ?)", (row.user_id, row.agent, key, fingerprint, row.id))


def count_open_runs(db: Connection, agents: Sequence[str], status: str) -> int:
    sql = f"SELECT count(*) FROM runs WHERE NOT ended AND status = ? AND {match_agents(agents)} AND kind = 'chat'"
    return int(db.execute(sql, (status, *agents)).fetchone()[0])


def require_queue_capacity(db: Connection, agents: Sequence[str], capacity: float) -> None:
    if count_open_runs(db, agents, "pending") >= capacity:
        raise Overloaded(f"The queue is full (capacity: {capacity:g} pending runs).", QUEUE_RETRY_SECONDS)


def consume_rate_limit(db: Connection, user_id: str, requests_per_minute: int) -> None:
    """Advance the user's `spent_until` by one request. Raise `Overloaded` if it would be over a minute ahead."""
    db.lock(f"user {user_id}")
    now, record = time.time(), db.execute("SELECT spent_until FROM rates WHERE user_id = ?", (user_id,)).fetchone()
    spent_until = max(now, record[0] if record else 0) + 60 / requests_per_minute
    if (retry_after := spent_until - now - 60) > 0.001:
        raise Overloaded(f"Rate limit exceeded: more than {requests_per_minute:,} requests a minute.", retry_after)
    sql = "INSERT INTO rates VALUES (?, ?) ON CONFLICT (user_id) DO UPDATE SET spent_until = excluded.spent_until"
    db.execute(sql, (user_id, spent_until))
