"""SQL for runs. A function that takes a connection runs on the database thread."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from pydantic_core import from_json, to_json

from quiesce import events as ev
from quiesce.checkpoints import ledger
from quiesce.checkpoints.connection import Connection, Statement, format_placeholders
from quiesce.checkpoints.home import Home
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.tree import get_root_id
from quiesce.errors import InputError, WrongAgent

Kind = Literal["chat", "graph", "call", "worker"]
QUEUED = "queued"  # the `owner` of a run that a queued job will claim


@dataclass
class Row:
    """A row of `runs`. `kind` is the run's driver: an `Agent`, a host's graph, `Agent.call` or a parent run."""

    id: str
    agent: str
    kind: Kind
    thread_id: str
    lane: str  # at most one run of a lane is open
    anchor: str | None  # in a host's graph, the host's invocation that started it
    user_id: str | None
    workspace: str
    goal: str
    status: ev.Status = "pending"
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    owner: str | None = None  # the id of the connection that is executing it
    cancel: Literal["rollback", "keep"] | None = None  # a cancel request for the owner
    ended: bool = False
    owing: bool = False  # it ended with a pending hook, a call in flight or processes on another machine
    crashes: int = 0  # the number of owners that crashed since it last waited or was handed over

    def require_agent(self, names: Sequence[str]) -> None:
        """Raise unless the run is a root run of one of the agents `names`. The first is the agent's current name."""
        if self.kind == "worker":
            raise InputError(f"{self.id} is a worker. Decide, resume or cancel its run, {get_root_id(self.id)}.")
        if self.agent not in names:
            raise WrongAgent(
                f"Run {self.id} belongs to the agent {self.agent!r}, not to {names[0]!r}. Use the agent that "
                f"started it; if its definition has changed, pass name={self.agent!r}."
            )

    def describe_unserved(self) -> str:
        """Return the report for an unfinished run that no process serves."""
        state, hint = (
            ("has a pending hook", "delete its thread by force") if self.ended else ("is open", "cancel the run")
        )
        return (
            f"Run {self.id} {state}, and no running agent serves it. Start the agent {self.agent!r}, set that "
            f"`name` on the equivalent agent, or {hint}."
        )


COLUMNS = ", ".join(column.name for column in fields(Row))


def select_runs(db: Connection, where: str, *parameters: Any) -> list[Row]:
    return [Row(*row) for row in db.execute(f"SELECT {COLUMNS} FROM runs WHERE {where}", parameters)]


def is_owned(db: Connection, row: Row) -> bool:
    return row.owner not in (None, QUEUED) and (row.owner == db.owner or db.is_alive(str(row.owner)))


def is_free(db: Connection, row: Row) -> bool:
    """Return whether `row` can be claimed. It is read again, since its owner may have exited normally since."""
    return row.owner in (None, QUEUED) or (not is_owned(db, row) and select_runs(db, "id = ?", row.id) == [row])


def clear_dead_owners(db: Connection, rows: list[Row]) -> list[Row]:
    """Return `rows`, with `owner` set to None where that process has died."""
    dead_owners = {
        owner for owner in {row.owner for row in rows} - {db.owner, QUEUED} if owner and not db.is_alive(owner)
    }
    for row in rows:
        if row.owner in dead_owners and is_free(db, row):
            row.owner = None
    return rows


def match_agents(names: Sequence[str]) -> str:
    """Return an SQL condition that takes `names` as its parameters."""
    return f"agent IN ({format_placeholders(names)})"


def insert_run(row: Row) -> Statement:
    values = tuple(vars(row).values())
    return f"INSERT INTO runs ({COLUMNS}) VALUES ({format_placeholders(values)})", values


def read_events(db: Connection, run_id: str, skip: int = 0) -> list[ev.Event]:
    """Return the run's events after the first `skip`.

    Call it in a snapshot or as the owner, because finalization moves the events from `journal` to `archive`.
    """
    archived = db.execute("SELECT journal FROM archive WHERE run_id = ?", (run_id,)).fetchone()
    archived_events = ledger.unpack_items(archived and archived[0])
    sql = "SELECT event FROM journal WHERE run_id = ? ORDER BY seq LIMIT 2147483647 OFFSET ?"
    rows = db.execute(sql, (run_id, max(0, skip - len(archived_events))))
    return [*map(ev.Event.from_dict, archived_events[skip:]), *(ledger.decode_event(data) for (data,) in rows)]


def read_conversation(db: Connection, column: Literal["thread_id", "id"], value: str) -> list[dict[str, Any]]:
    """Return the messages of the ended runs whose `column` equals `value`."""
    sql = f"SELECT messages FROM runs JOIN archive ON run_id = id WHERE {column} = ? ORDER BY seq"
    return [message for (data,) in db.execute(sql, (value,)) for message in ledger.unpack_items(data)]


def read_recent_messages(db: Connection, thread_id: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the last messages of the thread that its next run needs, and the state carried from its last run."""
    sql = "FROM runs JOIN archive ON run_id = id WHERE thread_id = ? AND messages IS NOT NULL ORDER BY seq DESC LIMIT ?"
    last_row = db.execute(f"SELECT carried {sql}", (thread_id, 1)).fetchone()
    if not last_row or not last_row[0]:
        return read_conversation(db, "thread_id", thread_id) if last_row else [], {}
    carried_state, messages = from_json(last_row[0]), list[dict[str, Any]]()
    for (data,) in db.execute(f"SELECT messages {sql}", (thread_id, carried_state["messages"])).fetchall():
        if len(messages) < carried_state["messages"]:
            messages[:0] = ledger.unpack_items(data)
    return messages[-carried_state["messages"] :], carried_state


def append_event(run_id: str, event: ev.Event) -> list[Statement]:
    statements: list[Statement] = [
        ("INSERT INTO journal (run_id, event) VALUES (?, ?)", (run_id, ledger.encode_event(event)))
    ]
    if isinstance(event, ev.StatusChange):
        statements.append(("UPDATE runs SET status = ?, updated = ? WHERE id = ?", (event.status, event.at, run_id)))
    return statements


def store_secret(home: Home, run_id: str, name: str, data: bytes, expires: float) -> Statement:
    sql = """INSERT INTO secrets VALUES (?, ?, ?, ?)
        ON CONFLICT (run_id, name) DO UPDATE SET sealed = excluded.sealed, expires = excluded.expires"""
    return sql, (run_id, name, home.get_cipher(run_id).encrypt(data), expires)


def move_run(run_id: str, lane: str, anchor: str | None) -> Statement:
    return "UPDATE runs SET lane = ?, anchor = ? WHERE id = ?", (lane, anchor, run_id)


def build_release_statement(run_id: str) -> Statement:
    return "UPDATE runs SET owner = NULL, crashes = 0 WHERE id = ?", (run_id,)


def delete_run_data(run_id: str, *tables: str) -> list[Statement]:
    return [(f"DELETE FROM {table} WHERE run_id = ?", (run_id,)) for table in tables]


def archive_run(
    db: Connection,
    run_id: str,
    run_ledger: Ledger,
    conversation: tuple[list[Any], Any] | None,
    retained_secrets: list[str],
) -> list[Statement]:
    """Return statements that archive a run's audit trail and `conversation`, and delete its working data.

    `conversation` holds the messages and the carried state. The secrets named in `retained_secrets` are not deleted.
    """
    audit_trail = ledger.pack_items([event.to_dict() for event in run_ledger.build_audit_trail()])
    exclusion = f" AND name NOT IN ({format_placeholders(retained_secrets)})" if retained_secrets else ""
    return [
        (
            "INSERT INTO archive VALUES (?, ?, ?, ?) ON CONFLICT (run_id) DO UPDATE SET journal = excluded.journal",
            (
                run_id,
                audit_trail,
                conversation and ledger.pack_items(conversation[0]),
                conversation and to_json(conversation[1]),
            ),
        ),
        *delete_run_data(run_id, "journal", "inbox", "pieces"),
        *(
            (f"DELETE FROM {table} WHERE thread_id = ?", (thread_id,))
            for table in db.checkpoint_tables
            for thread_id in (run_id, *run_ledger.workers)
        ),
        (f"DELETE FROM secrets WHERE run_id = ?{exclusion}", (run_id, *retained_secrets)),
        (
            "UPDATE runs SET ended = TRUE, owing = ?, owner = NULL, cancel = NULL WHERE id = ?",
            (run_ledger.is_finalization_pending, run_id),
        ),
    ]


def erase_run(run_id: str) -> list[Statement]:
    """Return statements that delete an ended run and all its data."""
    return [
        *delete_run_data(run_id, "journal", "inbox", "archive", "secrets", "lessons", "memories", "submissions"),
        ("DELETE FROM runs WHERE id = ?", (run_id,)),
    ]
