"""The schema in SQLite's dialect, which `postgres` translates. Append only: a released migration never changes."""

from quiesce.errors import StorageError

MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE runs (
            seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, kind TEXT NOT NULL,
            thread_id TEXT NOT NULL, lane TEXT NOT NULL, anchor TEXT, user_id TEXT, workspace TEXT NOT NULL,
            goal TEXT NOT NULL, status TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL,
            owner TEXT, cancel TEXT, ended BOOLEAN NOT NULL, owing BOOLEAN NOT NULL)""",
        "CREATE UNIQUE INDEX runs_open ON runs (lane) WHERE NOT ended",
        "CREATE INDEX runs_owing ON runs (agent) WHERE owing",
        "CREATE INDEX runs_cancelled ON runs (owner) WHERE cancel IS NOT NULL",
        "CREATE INDEX runs_thread ON runs (thread_id, seq)",
        "CREATE TABLE journal (seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL, event BLOB NOT NULL)",
        "CREATE INDEX journal_run ON journal (run_id)",
        "CREATE TABLE archive (run_id TEXT PRIMARY KEY, journal BLOB NOT NULL, messages BLOB)",
        """CREATE TABLE secrets (
            run_id TEXT NOT NULL, name TEXT NOT NULL, sealed BLOB NOT NULL, expires REAL NOT NULL,
            PRIMARY KEY (run_id, name))""",
        # Messages for a run that another process owns, encrypted until that process has redacted their secrets.
        """CREATE TABLE inbox (
            seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL, id TEXT NOT NULL UNIQUE, sealed BLOB NOT NULL)""",
    ],
    [
        # `scope` is empty for a fact, and the agent's name for an experience, which is deleted with its run.
        """CREATE TABLE memories (
            seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, user_id TEXT NOT NULL, scope TEXT NOT NULL,
            run_id TEXT, text TEXT NOT NULL, about TEXT NOT NULL, standing BOOLEAN NOT NULL, at REAL NOT NULL,
            superseded_by TEXT, model TEXT NOT NULL, terms BLOB NOT NULL, vector BLOB)""",
        "CREATE INDEX memories_user ON memories (user_id, scope, seq, model)",
        "CREATE INDEX memories_standing ON memories (user_id) WHERE standing",
        "CREATE INDEX memories_run ON memories (run_id) WHERE run_id IS NOT NULL",
        # The memory extraction queue. `place` is empty for the home, or the id of a host's store.
        """CREATE TABLE lessons (
            seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, user_id TEXT NOT NULL, agent TEXT NOT NULL,
            thread_id TEXT NOT NULL, place TEXT NOT NULL, at REAL NOT NULL, said TEXT NOT NULL,
            experience TEXT NOT NULL, owner TEXT, attempts INTEGER NOT NULL DEFAULT 0)""",
        "CREATE INDEX lessons_user ON lessons (user_id)",
    ],
    [
        "ALTER TABLE runs ADD COLUMN crashes INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE archive ADD COLUMN carried BLOB",
        "CREATE INDEX runs_user ON runs (user_id, agent, seq)",
        "CREATE INDEX runs_ended ON runs (user_id, agent, status, seq) WHERE ended",
        "CREATE INDEX runs_status ON runs (status, seq) WHERE NOT ended",
        """CREATE TABLE submissions (
            user_id TEXT NOT NULL, agent TEXT NOT NULL, key TEXT NOT NULL, fingerprint TEXT NOT NULL,
            run_id TEXT NOT NULL UNIQUE, PRIMARY KEY (user_id, agent, key))""",
        "CREATE TABLE rates (user_id TEXT PRIMARY KEY, spent_until REAL NOT NULL)",
        # The remaining tables are for clusters. `pieces` holds the chunks of replies that are being streamed.
        "CREATE TABLE pieces (seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL, kind TEXT NOT NULL, text BLOB NOT NULL)",
        "CREATE INDEX pieces_run ON pieces (run_id, seq)",
        """CREATE TABLE volumes (
            agent TEXT NOT NULL, id TEXT NOT NULL, path TEXT NOT NULL, machine TEXT NOT NULL, owner TEXT NOT NULL)""",
    ],
    [],  # only Procrastinate's tables change
    [
        # `details` is JSON; see `runtime.identity`. `owner` is that of the process which last served the agent.
        "CREATE TABLE agents (name TEXT PRIMARY KEY, details BLOB, created REAL NOT NULL, owner TEXT)",
        "INSERT INTO agents (name, created) SELECT DISTINCT agent, 0 FROM runs",
    ],
]
FORMAT = len(MIGRATIONS)


def list_pending_statements(version: int, location: str) -> list[str]:
    """Return the statements that migrate a database from format `version` to `FORMAT`."""
    if version > FORMAT:
        raise StorageError(
            f"{location} is from a newer version of Quiesce (format {version}; this one reads {FORMAT}). "
            "Upgrade Quiesce, or use another database."
        )
    return [statement for statements in MIGRATIONS[version:] for statement in statements]
