"""Admits, claims, reads and erases runs, safely across processes."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cryptography.fernet import InvalidToken

from quiesce import events as ev
from quiesce.checkpoints import quotas, runs, tree, volumes
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.database import Database
from quiesce.checkpoints.home import Home, WrongKeyError, remove_tree
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.queries import RunQueries
from quiesce.checkpoints.runs import QUEUED, Row
from quiesce.checkpoints.sqlite import Sqlite
from quiesce.errors import ForeignThread, ThreadBusy, UnknownRun, require_extra
from quiesce.redaction.vault import Vault

# Runs in the transaction that admits a run, and raises to reject the run.
type AdmissionCheck = Callable[[Connection, Row], None]


@dataclass
class WatchedRun:
    """A run that this process owns. The database thread calls its callbacks."""

    row: Row
    on_tick: Callable[[str | None], None]  # called on each tick, with the cancel request or None
    on_message: Callable[[str, str], None]  # at least once, with the id and text of a message from another process
    on_lease_lost: Callable[[], None]  # called when this process's lease has expired


@dataclass
class StoredRun:
    """A run as loaded from the database."""

    row: Row
    ledger: Ledger
    is_claimed: bool = False
    is_new: bool = False
    secrets: list[bytes] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    carried_state: dict[str, Any] = field(default_factory=dict)  # the state derived from the messages before `history`
    was_ending: bool = False


class Store:
    def __init__(self, path: Path, url: str | None = None, workspace: Path = Path()) -> None:
        """Store runs in SQLite under `path`, or, with a `url`, in Postgres with their files under `workspace`."""
        self.is_shared = bool(url)
        self.home = Home(path, workspace / volumes.SHARED_DIRECTORY if url else None)
        connection: Connection = Sqlite(self.home)
        if url:
            require_extra("postgres", "procrastinate", "QUIESCE_DATABASE_URL")
            from quiesce.checkpoints.postgres import Postgres

            connection = Postgres(self.home, url)
        self.db, self.location = Database(connection, self), connection.location
        self.queries = RunQueries(self.db)
        self.watched_runs: dict[str, WatchedRun] = {}
        self._registered_owner = ""  # the owner id that registered this machine's volume

    @property
    def has_active_runs(self) -> bool:
        return bool(self.watched_runs)

    def on_tick(self, db: Connection) -> None:
        if not self.watched_runs:
            return
        cancel_requests = dict(
            db.execute("SELECT id, cancel FROM runs WHERE owner = ? AND cancel IS NOT NULL", (db.owner,))
        )
        for run_id, watched in self.watched_runs.copy().items():
            watched.on_tick(cancel_requests.get(run_id)) if watched.row.owner == db.owner else watched.on_lease_lost()
        for run_id, message_id, ciphertext in db.execute(
            "SELECT run_id, id, sealed FROM inbox ORDER BY seq"
        ).fetchall():
            if recipient := self.watched_runs.get(run_id):
                with suppress(InvalidToken):
                    recipient.on_message(message_id, self.home.get_cipher(run_id).decrypt(ciphertext).decode())
                db.execute("DELETE FROM inbox WHERE id = ?", (message_id,))

    def join_cluster(self, db: Connection, agent: str) -> None:
        """Register this machine's volume for `agent`, once per owner id. Call it before owning a run."""
        if self.is_shared and self._registered_owner != db.owner:
            volumes.register_volume(db, self.home, agent)
            self._registered_owner = db.owner

    def _find_run(self, db: Connection, run_id: str) -> Row:
        """Return the run whose id is or starts with `run_id`. Raises `UnknownRun`."""
        prefix = run_id.strip().encode(errors="replace").decode()
        rows = runs.select_runs(db, "id >= ? AND id < ? LIMIT 2", prefix, prefix + "~") if prefix else []
        if len(rows) > 1:
            raise UnknownRun(f"Several runs start with {run_id!r}. Pass a longer `run_id` prefix.")
        if not rows:
            hint = "" if self.is_shared else "; QUIESCE_HOME sets the home directory"
            raise UnknownRun(f"No run {run_id!r} in {self.location}. `quiesce runs` lists them{hint}.")
        return rows[0]

    async def admit_run(
        self, row: Row, goal: ev.UserMessage, vault: Vault, check: AdmissionCheck | None = None
    ) -> StoredRun:
        """Store `row` as a new run that this process owns. Raises `ThreadBusy` if its lane has an open run."""
        secrets = vault.dump_entries()

        def run_queries(db: Connection) -> StoredRun:
            self.join_cluster(db, row.agent)
            with db.transaction(row.thread_id):
                if check is not None:
                    check(db, row)
                last_runs = runs.select_runs(db, "thread_id = ? ORDER BY seq DESC LIMIT 1", row.thread_id)
                if last_runs and row.kind == "chat" and last_runs[0].user_id != row.user_id:
                    raise ForeignThread(f"Thread {row.thread_id!r} belongs to another user. Use another thread_id.")
                if open_runs := last_runs and runs.select_runs(db, "lane = ? AND NOT ended", row.lane):
                    raise _build_busy_error(db, open_runs[0])
                history = runs.read_recent_messages(db, row.thread_id) if last_runs and row.kind == "chat" else ([], {})
                row.owner = db.owner
                secret_statements = (runs.store_secret(self.home, row.id, *secret) for secret in secrets)
                db.execute_all([runs.insert_run(row), *secret_statements, *runs.append_event(row.id, goal)])
            return StoredRun(row, Ledger([goal]), True, True, [data for _, data, _ in secrets], *history)

        return await self.db.run(run_queries)

    async def claim_run(self, run_id: str, agents: Sequence[str], should_claim: Callable[[Row], bool]) -> StoredRun:
        """Take ownership of a run if `should_claim` accepts it and no live process owns it.

        Every operation that resumes, decides or ends a run claims it first, so only one succeeds at a time.
        """

        def run_queries(db: Connection) -> StoredRun:
            self.join_cluster(db, agents[0])
            with db.transaction(self._find_run(db, run_id).thread_id):
                row = self._find_run(db, run_id)
                row.require_agent(agents)
                if runs.is_free(db, row) and row.id not in self.watched_runs:
                    has_crashed = row.owner not in (None, QUEUED)
                    if should_claim(
                        replace(row, owner=None if has_crashed else row.owner)
                    ) and not _is_in_flight_elsewhere(db, row):
                        row.owner, row.crashes = db.owner, row.crashes + has_crashed
                        sql = "UPDATE runs SET owner = ?, crashes = ? WHERE id = ?"
                        db.execute_all(
                            [(sql, (row.owner, row.crashes, row.id)), *runs.delete_run_data(row.id, "pieces")]
                        )
                        return self._load_working_data(db, row)
            row, events = self._read_run(db, run_id)
            return StoredRun(row, Ledger(events))

        return await self.db.run(run_queries)

    def _load_working_data(self, db: Connection, row: Row) -> StoredRun:
        stored = StoredRun(row, Ledger(runs.read_events(db, row.id)), is_claimed=True)
        sql = "SELECT sealed FROM secrets WHERE run_id = ? AND expires > ?"
        for (ciphertext,) in db.execute(sql, (row.id, time.time())).fetchall():
            try:
                stored.secrets.append(self.home.get_cipher(row.id).decrypt(ciphertext))
            except InvalidToken:
                raise WrongKeyError(row.id) from None
        if row.kind == "chat" and not row.ended:
            stored.history, stored.carried_state = runs.read_recent_messages(db, row.thread_id)
        stored.was_ending = self.home.get_ending_marker(row.id).exists()
        return stored

    def _read_run(self, db: Connection, run_id: str, skip: int = 0) -> tuple[Row, list[ev.Event]]:
        with db.snapshot():
            row = self._find_run(db, run_id)
            events = runs.read_events(db, row.id, skip)
        return runs.clear_dead_owners(db, [row])[0], events

    async def read_run(self, run_id: str, skip: int = 0) -> tuple[Row, list[ev.Event]]:
        """Return a run and its events after the first `skip`. `owner` is None unless a live process or job owns it."""
        if "." in run_id:
            return await self._read_worker(run_id, skip)
        return await self.db.run(lambda db: self._read_run(db, run_id, skip))

    async def _read_worker(self, run_id: str, skip: int) -> tuple[Row, list[ev.Event]]:
        root, events = await self.read_run(tree.get_root_id(run_id))
        worker_id = f"{root.id}.{run_id.partition('.')[2].strip()}"
        if (worker := Ledger(events).workers.get(worker_id)) is None:
            raise UnknownRun(f"Run {root.id} has no worker {worker_id}. `quiesce show {root.id}` lists them.")
        ended = worker.status in ev.FINAL
        row = replace(
            root, id=worker_id, kind="worker", status=worker.status, ended=ended, owner=None if ended else root.owner
        )
        return row, list(tree.iter_worker_events(events, worker_id))[skip:]

    async def get_thread_runs(self, thread_id: str) -> list[Row]:
        if rows := await self.queries.list_in_thread(thread_id):
            return rows
        raise UnknownRun(f"No thread {thread_id!r} in {self.location}. `quiesce runs` lists them.")

    async def read_conversation(self, thread_id: str) -> list[dict[str, Any]]:
        return await self.db.run(lambda db: runs.read_conversation(db, "thread_id", thread_id))

    async def register_machine(self, agent: str) -> None:
        """Check that this machine shares the workspace of the other machines of `agent`. Raises `StorageError`."""
        await self.db.run(lambda db: self.join_cluster(db, agent))

    async def consume_rate_limit(self, user_id: str, requests_per_minute: int) -> None:
        """Count a request against the limit `requests_per_minute` of `user_id`. Raises `Overloaded`."""

        def run_queries(db: Connection) -> None:
            with db.transaction():
                quotas.consume_rate_limit(db, user_id, requests_per_minute)

        await self.db.run(run_queries)

    async def request_cancel(self, run_id: str, agent: str, rollback: bool) -> None:
        sql = "UPDATE runs SET cancel = ? WHERE id = ? AND agent = ? AND NOT ended AND cancel IS NULL"
        await self.db.run(lambda db: db.execute_all([(sql, ("rollback" if rollback else "keep", run_id, agent))]))

    async def post_message(self, run_id: str, message_id: str, text: str) -> None:
        def run_queries(db: Connection) -> None:
            sql = """INSERT INTO inbox (run_id, id, sealed)
                SELECT id, ?, ? FROM runs WHERE id = ? AND NOT ended ON CONFLICT DO NOTHING"""
            db.execute(sql, (message_id, self.home.get_cipher(run_id).encrypt(text.encode(errors="replace")), run_id))

        await self.db.run(run_queries)

    async def erase_expired_data(self, agents: Sequence[str], retention_seconds: float | None) -> None:
        """Delete expired secrets, and the threads of `agents` that are older than `retention_seconds`."""

        def run_queries(db: Connection) -> None:
            now = time.time()
            db.execute("DELETE FROM rates WHERE spent_until < ?", (now,))
            if db.execute("DELETE FROM secrets WHERE expires <= ?", (now,)).rowcount:
                self.db.mark_erased()
            if retention_seconds is None:
                return
            expired = f"updated < ? AND ended AND NOT owing AND {runs.match_agents(agents)}"
            sql = f"SELECT thread_id FROM runs GROUP BY thread_id HAVING max(CASE WHEN {expired} THEN 0 ELSE 1 END) = 0"
            threads = db.execute(sql, (cutoff := now - retention_seconds, *agents)).fetchall()
            for (thread_id,) in threads:
                self._erase_thread_if(db, thread_id, lambda row: row.ended and not row.owing and row.updated < cutoff)
            if threads:
                self.db.truncate_log(wait=False)

        await self.db.run(run_queries)

    async def erase_thread(self, thread_id: str, *, force: bool) -> bool:
        """Securely erase a thread. Return False if a run is open or, without `force`, has a pending hook."""

        def run_queries(db: Connection) -> bool:
            if erased := self._erase_thread_if(db, thread_id, lambda row: row.ended and (force or not row.owing)):
                self.db.truncate_log(wait=True)
            return erased

        return await self.db.run(run_queries)

    def _erase_thread_if(self, db: Connection, thread_id: str, can_erase: Callable[[Row], bool]) -> bool:
        with db.transaction(thread_id):
            if not all(map(can_erase, rows := runs.select_runs(db, "thread_id = ?", thread_id))):
                return False
            for row in rows:
                remove_tree(self.home.get_retained_directory(row.id))
                remove_tree(self.home.get_work_directory(row.id))
                db.execute_all(runs.erase_run(row.id))
        self.db.mark_erased()
        return True


def _is_in_flight_elsewhere(db: Connection, row: Row) -> bool:
    """Return whether the ended run `row` has a call in flight in another live process, which will finalize it."""
    cleanup = Ledger(runs.read_events(db, row.id)).cleanup if row.owing else None
    return cleanup is not None and cleanup.owner not in ("", db.owner) and db.is_alive(cleanup.owner)


def _build_busy_error(db: Connection, row: Row) -> ThreadBusy:
    if row.owner == QUEUED or runs.is_owned(db, row):
        state = "is still running. Wait for it or cancel it"
    elif row.status == "waiting":
        state = "waits for a decision. Decide it, send the message to that run, or cancel it"
    else:
        state = "was orphaned by a process that died. Resume or cancel it"
    return ThreadBusy(f"Thread {row.thread_id!r} is busy: run {row.id} {state}, then send the message again.")
