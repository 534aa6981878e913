"""Terminates the processes, threads and tasks that a run left in this process or machine after moving to another."""

import asyncio
import time
from contextlib import suppress

from quiesce import events as ev
from quiesce.cancellation import processes
from quiesce.checkpoints.ledger import REMOTE_MACHINE_TOOL, Ledger
from quiesce.checkpoints.runs import Row
from quiesce.runtime.session import Resources, Session
from quiesce.utils.concurrency import run_in_thread

PROCESS_GRACE_SECONDS = 1.0  # time for hooks to shut down the processes that finished calls left running
POLL_SECONDS = 0.2
_REMOTE_REAP_TIMEOUT_SECONDS = 2.0  # time for a live machine to detect that the run ended and reap its processes


async def reap_processes(
    session: Session, tags: processes.TagPrefixes, excluded_tags: processes.TagPrefixes = ()
) -> list[int]:
    """Terminate and record the processes that match `tags` but not `excluded_tags`. Return the surviving pids."""
    reaped: list[processes.ReapedProcess] = []
    surviving_pids = await run_in_thread(
        processes.reap_tagged_processes,
        session.resources.store.home.get_process_log(session.root.id),
        tags,
        excluded_tags,
        reaped.append,
    )
    session.journal.record(
        *(ev.Interruption(processes.get_call_id(process.tag), [process.description]) for process in reaped)
    )
    return surviving_pids


async def list_remote_processes(session: Session) -> list[ev.Item]:
    """Return a receipt item for each other machine that still has a process log for the run.

    A machine can terminate only its own processes, and deletes its log after doing so.
    """
    home, deadline = session.resources.store.home, time.monotonic() + _REMOTE_REAP_TIMEOUT_SECONDS
    while session.resources.store.is_shared and session.ledger.entries:
        logs = await run_in_thread(home.list_process_logs)
        machine_names = [name for run_id, name in logs if run_id == session.id and name != home.machine]
        if not machine_names or time.monotonic() > deadline:
            note = "processes that were started there may live on. Start Quiesce there again, or end them by hand"
            return [ev.Item("", REMOTE_MACHINE_TOOL, {"name": name}, note) for name in machine_names]
        await asyncio.sleep(0.05)
    return []


async def delete_unused_process_log(session: Session) -> None:
    """Delete the run's process log if it has no live process, since this machine may be offline when the run ends."""

    def delete_log() -> None:
        with suppress(OSError):
            if (
                process_log := session.resources.store.home.get_process_log(session.id)
            ).exists() and not processes.has_live_process(process_log, session.id):
                process_log.unlink()

    if session.resources.store.is_shared and any(scope.process_count for scope in session.tasks.scopes.values()):
        await run_in_thread(delete_log)


class OrphanReaper:
    """Terminates the local threads, tasks and processes of runs that have no session in this process."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._store, self._home = resources, resources.store, resources.store.home
        self._ending_since: dict[str, float] = {}
        self._reaped: dict[str, tuple[float, tuple[str, ...]]] = {}  # by run id: ledger read time, reaped call tags

    async def reap_orphans(self) -> list[Row]:
        """Reap orphans, and return the rows of the runs whose receipts can now be updated."""
        logs = await run_in_thread(self._home.list_process_logs) if self._home.machine else []
        logged_ids = {run_id for run_id, machine in logs if machine == self._home.machine}
        run_ids = list((logged_ids | set(self._resources.runs.retained)) - self._resources.runs.sessions.keys())[
            :10_000
        ]
        rows = {row.id: row for row in await self._store.queries.list_by_ids(run_ids)}
        if logged_ids.intersection(run_ids):  # other processes on this machine reap their own runs
            local_owners = await self._store.queries.list_machine_owners(self._home.machine)
            logged_ids -= {row.id for row in rows.values() if row.owner in local_owners}
        ending_ids = [
            run_id
            for run_id in run_ids
            if run_id not in rows or rows[run_id].ended or rows[run_id].status == "stopping"
        ]
        now = time.monotonic()
        self._ending_since = {run_id: self._ending_since.get(run_id, now) for run_id in ending_ids}
        self._reaped = {run_id: record for run_id, record in self._reaped.items() if run_id in logged_ids}
        for run_id in logged_ids.intersection(run_ids).difference(ending_ids):
            await self._reap_orphaned_calls(run_id)
        due_ids = [
            run_id
            for run_id in ending_ids
            if run_id not in rows or rows[run_id].ended or now > self._ending_since[run_id] + PROCESS_GRACE_SECONDS
        ]
        for run_id in due_ids:
            await self._stop_scopes(run_id, rows.get(run_id))
        reaped_ids = await asyncio.gather(
            *(run_in_thread(self._reap_run, run_id) for run_id in due_ids if run_id in logged_ids)
        )
        names = self._resources.identity.names
        return [
            rows[run_id]
            for run_id in reaped_ids
            if run_id in rows and rows[run_id].owing and rows[run_id].agent in names
        ]

    async def _stop_scopes(self, run_id: str, row: Row | None) -> None:
        """Stop the retained cancel scopes of `run_id`, unless the run completed."""
        if (retained := self._resources.runs.retained.get(run_id)) is None:
            return
        ending = row and row.status
        if ending == "stopping" and (deregister_event := Ledger((await self._store.read_run(run_id))[1]).ending):
            ending = deregister_event.ending
        for scope in retained.scopes.values():
            if ending in ("cancelled", "failed") and not scope.is_hook:
                scope.stop()
            scope.is_closed = not scope.is_unstopped
        if row is None or (row.ended and not row.owing):
            self._resources.runs.retained.pop(run_id, None)

    def _reap_run(self, run_id: str) -> str:
        """Terminate the run's processes. Return `run_id`, or "" if a process survives."""
        if processes.reap_tagged_processes(process_log := self._home.get_process_log(run_id), run_id, f"{run_id}/undo"):
            return ""
        process_log.unlink(missing_ok=True)
        return run_id

    async def _reap_orphaned_calls(self, run_id: str) -> None:
        """Terminate the processes of calls that were in flight when the run's owner died. The run continues."""
        checked_at, reaped_tags = self._reaped.get(run_id, (0.0, ()))
        if time.monotonic() > checked_at + 2:
            ledger = Ledger((await self._store.read_run(run_id))[1])
            orphaned_tags = tuple(
                f"{run_id}/{call_id}" for call_id, returned in ledger.returns.items() if returned.outcome == "unknown"
            )
            self._reaped[run_id] = time.monotonic(), orphaned_tags
            if orphaned_tags != reaped_tags:
                await run_in_thread(processes.reap_tagged_processes, self._home.get_process_log(run_id), orphaned_tags)
