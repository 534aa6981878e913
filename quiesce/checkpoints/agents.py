"""SQL for the `agents` table. Every function runs on the database thread."""

import time
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from quiesce import events as ev
from quiesce.checkpoints import runs
from quiesce.checkpoints.connection import Connection, format_placeholders

MAX_SCANNED_RUNS = 100


@dataclass
class AgentRecord:
    name: str
    details: dict[str, Any]  # empty for an agent that has not run since format 4
    created: float  # Unix time; 0 for an agent that was migrated from format 4
    is_running: bool


def list_agents(db: Connection) -> dict[str, AgentRecord]:
    rows = db.execute("SELECT name, details, created, owner FROM agents").fetchall()
    live_owners = {owner for owner in {row[3] for row in rows} if owner and db.is_alive(owner)}
    return {
        name: AgentRecord(name, from_json(details) if details else {}, created, owner in live_owners)
        for name, details, created, owner in rows
    }


def register_agent(db: Connection, name: str, details: dict[str, Any]) -> None:
    sql = """INSERT INTO agents VALUES (?, ?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET details = excluded.details, owner = excluded.owner"""
    db.execute(sql, (name, to_json(details), time.time(), db.owner))


def list_unfinished_runs(db: Connection, served_agents: set[str]) -> list[runs.Row]:
    """Return the runs that are open or have a pending hook, and whose agent is not in `served_agents`."""
    is_unserved = f"agent NOT IN ({format_placeholders(list(served_agents))})"
    return [
        row
        for condition in ("NOT ended", "owing")
        for row in runs.select_runs(db, f"{condition} AND {is_unserved}", *served_agents)
    ]


def list_used_tools(db: Connection, name: str) -> set[str]:
    """Return the tools called or requested by the unfinished runs of the agent `name`, else by its latest runs."""
    for condition in ("(owing OR NOT ended)", "TRUE"):
        rows = runs.select_runs(db, f"agent = ? AND {condition} ORDER BY seq DESC LIMIT ?", name, MAX_SCANNED_RUNS)
        events = (event for row in rows for event in runs.read_events(db, row.id))
        calls = (
            event
            for event in events
            if isinstance(event, ev.ToolCall) or (isinstance(event, ev.Request) and event.kind != "limit")
        )
        if tools := {call.tool for call in calls}:
            return tools
    return set()


def has_older_run(db: Connection, name: str, other_name: str) -> bool:
    """Return whether the agent `name` has a run that is older than a run of the agent `other_name`."""
    sql = "SELECT (SELECT min(seq) FROM runs WHERE agent = ?) < (SELECT max(seq) FROM runs WHERE agent = ?)"
    return bool(db.execute(sql, (name, other_name)).fetchone()[0])
