"""The persistent queue of memory extraction jobs.

A job is inserted in the transaction that ends its run, and deleted only after its entries are stored. If a process
exits, the next process that serves the same user resumes the job.
"""

from typing import NamedTuple

from quiesce.checkpoints.connection import Connection, Statement, format_placeholders
from quiesce.checkpoints.database import Database

_NOT_TOMBSTONE = "said || experience != ''"  # an empty row is a tombstone for an abandoned job


class ExtractionJob(NamedTuple):
    run_id: str
    user_id: str
    agent: str
    thread_id: str
    place: str  # the location of the target `MemoryBackend`
    at: float
    said: str
    experience: str
    owner: str | None = None
    attempts: int = 0


_INSERT = f"INSERT INTO lessons ({', '.join(ExtractionJob._fields)})"


def build_insert(job: ExtractionJob) -> Statement:
    return f"{_INSERT} VALUES ({format_placeholders(job)}) ON CONFLICT DO NOTHING", job


def _select_jobs(db: Connection, user: str, location: str) -> list[ExtractionJob]:
    columns = ", ".join(ExtractionJob._fields)
    sql = f"SELECT {columns} FROM lessons WHERE user_id = ? AND place = ? AND {_NOT_TOMBSTONE} ORDER BY seq"
    return [ExtractionJob(*row) for row in db.execute(sql, (user, location))]


class ExtractionQueue:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def list_queued(self, user: str, location: str) -> list[ExtractionJob]:
        return await self._db.run(lambda db: _select_jobs(db, user, location))

    async def claim(self, user: str, location: str) -> ExtractionJob | None:
        """Claim the oldest job, because later facts may supersede earlier ones. Return None if the queue is empty.

        A job that another live process has claimed is returned with its `owner` set.
        """

        def claim_oldest(db: Connection) -> ExtractionJob | None:
            with db.transaction(f"lessons {user}"):
                for job in _select_jobs(db, user, location)[:1]:
                    if job.owner and job.owner != self._db.owner and db.is_alive(job.owner):
                        return job
                    db.execute("UPDATE lessons SET owner = ? WHERE run_id = ?", (self._db.owner, job.run_id))
                    return job._replace(owner=None)
            return None

        return await self._db.run(claim_oldest)

    def release_claim(self, user: str) -> None:
        self._db.defer(("UPDATE lessons SET owner = NULL WHERE user_id = ? AND owner = ?", (user, self._db.owner)))

    def record_failure(self, job: ExtractionJob) -> None:
        self._db.defer(("UPDATE lessons SET attempts = attempts + 1 WHERE run_id = ?", (job.run_id,)))

    async def is_queued(self, job: ExtractionJob) -> bool:
        """Return whether `job` is still queued: false after it is abandoned or its thread is deleted."""
        sql = f"SELECT 1 FROM lessons WHERE run_id = ? AND {_NOT_TOMBSTONE}"
        return bool(await self._db.run(lambda db: db.execute(sql, (job.run_id,)).fetchall()))

    async def remove(self, job: ExtractionJob) -> bool:
        """Delete `job`, and return whether it was still queued."""

        def delete_job(db: Connection) -> bool:
            with db.transaction():
                return bool(
                    db.execute(f"DELETE FROM lessons WHERE run_id = ? AND {_NOT_TOMBSTONE}", (job.run_id,)).rowcount
                )

        was_queued = await self._db.run(delete_job)
        self._db.mark_erased()
        return was_queued

    async def abandon(self, user: str, location: str) -> None:
        """Discard the jobs of `user` at `location`, and the future jobs of the user's active runs.

        The `location` "", which is the default database, matches every location.
        """

        def write_tombstones(db: Connection) -> None:
            with db.transaction(f"lessons {user}"):
                select_tombstones = "SELECT id, user_id, agent, thread_id, '', 0, '', '', NULL, 0 FROM runs"
                db.execute(
                    f"{_INSERT} {select_tombstones} WHERE NOT ended AND user_id = ? ON CONFLICT DO NOTHING", (user,)
                )
                sql = "UPDATE lessons SET said = '', experience = '' WHERE user_id = ? AND ? IN ('', place)"
                db.execute(sql, (user, location))

        await self._db.run(write_tombstones)
