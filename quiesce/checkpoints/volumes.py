"""Verifies that all machines of an agent share one workspace volume."""

from pathlib import Path

from quiesce.checkpoints import runs
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.home import Home
from quiesce.errors import StorageError

SHARED_DIRECTORY = ".quiesce-shared"  # in the workspace
USERS_DIRECTORY = "workspaces"  # in the workspace; it has a subdirectory for each user of the service
PRIVATE_MARKER = ".quiesce-users"  # in `USERS_DIRECTORY`; it excludes that directory from document indexes


def get_agent_workspace(workspace: Path) -> Path:
    """Return the agent's workspace, given the `workspace` of one of its runs."""
    return workspace.parent.parent if workspace.parent.name == USERS_DIRECTORY else workspace


def register_volume(db: Connection, home: Home, agent: str) -> None:
    """Record this machine's volume, or raise `StorageError` if the other machines of `agent` use a different one.

    A machine with a separate volume could neither read a run's files nor roll them back.
    """
    local_volume = home.join_volume(), str(home.volume.parent)
    with db.transaction(f"volume {agent}"):
        registered = db.execute("SELECT id, path, owner FROM volumes WHERE agent = ?", (agent,)).fetchall()
        for volume_id, path, owner in registered:
            if (volume_id, path) != local_volume and (db.is_alive(owner) or _has_unfinished_runs(db, agent)):
                raise StorageError(
                    f"The workspace {local_volume[1]} is not the directory that this agent's other machines have "
                    f"at {path}. Mount the same volume at that path, and set agent.workspace to it."
                )
            if not db.is_alive(owner):
                db.execute("DELETE FROM volumes WHERE agent = ? AND owner = ?", (agent, owner))
        db.execute("INSERT INTO volumes VALUES (?, ?, ?, ?, ?)", (agent, *local_volume, home.machine, db.owner))


def list_machine_owners(db: Connection, machine: str) -> set[str]:
    return {owner for (owner,) in db.execute("SELECT owner FROM volumes WHERE machine = ?", (machine,))}


def _has_unfinished_runs(db: Connection, agent: str) -> bool:
    return any(
        runs.select_runs(db, f"{condition} AND agent = ? LIMIT 1", agent) for condition in ("NOT ended", "owing")
    )
