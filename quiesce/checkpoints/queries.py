"""`RunQueries`: the named read queries on runs. In each result, a run whose owner has died has no `owner`."""

from collections.abc import Sequence
from typing import Any

from quiesce.checkpoints import listing, quotas, runs, volumes
from quiesce.checkpoints.connection import Connection, format_placeholders
from quiesce.checkpoints.database import Database
from quiesce.checkpoints.runs import QUEUED, Row, match_agents

_BATCH_SIZE = 1000


class RunQueries:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def _select_runs(self, where: str, *parameters: Any) -> list[Row]:
        return await self._db.run(lambda db: runs.clear_dead_owners(db, runs.select_runs(db, where, *parameters)))

    async def list_by_ids(self, run_ids: Sequence[str]) -> list[Row]:
        return await self._select_runs(f"id IN ({format_placeholders(run_ids)})", *run_ids) if run_ids else []

    async def list_latest(self, limit: int, thread_id: str | None = None) -> list[Row]:
        if thread_id is None:
            return await self._select_runs("TRUE ORDER BY seq DESC LIMIT ?", limit)
        return await self._select_runs("thread_id = ? ORDER BY seq DESC LIMIT ?", thread_id, limit)

    async def list_in_thread(self, thread_id: str) -> list[Row]:
        """Return a thread's runs, oldest first."""
        return await self._select_runs("thread_id = ? ORDER BY seq", thread_id)

    async def list_open(self) -> list[Row]:
        return await self._select_runs("NOT ended")

    async def list_orphaned(self) -> list[Row]:
        """Return the runs that should be executing and have no live owner."""
        where = "NOT ended AND (status != 'waiting' OR cancel IS NOT NULL) AND coalesce(owner, '') NOT IN (?, ?)"
        rows = await self._db.run(lambda db: runs.clear_dead_owners(db, runs.select_runs(db, where, db.owner, QUEUED)))
        return [row for row in rows if row.owner is None]

    async def list_pending_finalization(self, agents: Sequence[str]) -> list[Row]:
        """Return the ended runs of `agents` whose finalization has to run again."""
        return await self._select_runs(f"owing AND {match_agents(agents)}", *agents)

    async def list_recoverable(self) -> list[Row]:
        """Return the orphaned runs of all agents, and the unowned runs whose finalization has to be retried."""
        return [*await self.list_orphaned(), *(row for row in await self._select_runs("owing") if row.owner is None)]

    async def list_waiting(self, agents: Sequence[str], since: float = 0, before: float = 1e18) -> list[Row]:
        """Return the runs of `agents` that began to wait between the Unix times `since` and `before`."""
        where = f"NOT ended AND status = 'waiting' AND updated >= ? AND updated < ? AND {match_agents(agents)}"
        return await self._select_runs(where, since, before, *agents)

    async def list_embedded(self, thread_id: str, agents: Sequence[str], *, ended: bool, limit: int) -> list[Row]:
        """Return the ended or the open runs of `agents` in a thread of a host's graph, newest first."""
        where = f"thread_id = ? AND {match_agents(agents)} AND kind = 'graph' AND ended = ? ORDER BY seq DESC LIMIT ?"
        return await self._select_runs(where, thread_id, *agents, ended, limit)

    async def count_open(self, agents: Sequence[str], status: str) -> int:
        return await self._db.run(lambda db: quotas.count_open_runs(db, agents, status))

    async def get_run_page(
        self, limit: int, cursor: int | None, agents: Sequence[str], **filters: str | None
    ) -> listing.Page:
        return await self._db.run(lambda db: listing.select_run_page(db, limit, cursor, agents, **filters))

    async def get_thread_page(
        self, limit: int, cursor: int | None, agents: Sequence[str], user_id: str
    ) -> listing.Page:
        return await self._db.run(
            lambda db: listing.select_thread_page(db, limit, cursor, agents=agents, user_id=user_id)
        )

    async def list_machine_owners(self, machine: str) -> set[str]:
        return await self._db.run(lambda db: volumes.list_machine_owners(db, machine))

    async def get_versions(self, run_ids: list[str]) -> dict[str, Any]:
        """Return, by run id, a value that changes whenever the run has a new event or new streamed text."""

        def read_versions(db: Connection) -> dict[str, Any]:
            version_columns = (
                "(SELECT max(seq) FROM journal WHERE run_id = id), (SELECT max(seq) FROM pieces WHERE run_id = id)"
            )
            batches = (run_ids[index : index + _BATCH_SIZE] for index in range(0, len(run_ids), _BATCH_SIZE))
            sql = f"SELECT id, ended, {version_columns} FROM runs WHERE id IN "
            return {
                id: version for ids in batches for id, *version in db.execute(f"{sql}({format_placeholders(ids)})", ids)
            }

        return await self._db.run(read_versions) if run_ids else {}
