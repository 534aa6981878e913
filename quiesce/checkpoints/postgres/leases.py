"""Leases, by which machines detect that an owner has failed.

An owner renews its lease on a dedicated thread and connection, so that no lock can delay the renewal. A process that
finds an expired lease terminates that owner's connection and deletes its row in `owners`. Each transaction updates
that row first, which fences off an owner that was only suspended or partitioned.
"""

import os
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

import psycopg

from quiesce.checkpoints.postgres.address import Address
from quiesce.errors import ConfigError

DEFAULT_LEASE_SECONDS = 15.0

# Leases can't be renewed while Postgres is down, so none expires until one lease duration after a restart.
_SELECT_EXPIRED_SQL = """SELECT owner FROM leases
    WHERE expires < now() AND pg_postmaster_start_time() < now() - %s * interval '1 s'"""
_DISCONNECT_SQL = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = 'quiesce ' || %s AND datname = current_database() AND pid != pg_backend_pid()"""


def get_lease_seconds() -> float:
    with suppress(ValueError):
        if 1 <= (seconds := float(os.environ.get("QUIESCE_LEASE_SECONDS") or DEFAULT_LEASE_SECONDS)) <= 3600:
            return seconds
    raise ConfigError("QUIESCE_LEASE_SECONDS must be a number from 1 to 3600.")


def disconnect_owner(raw: psycopg.Connection[Any], owner: str) -> None:
    """Terminate the other connections of `owner`, which aborts its open transactions."""
    with suppress(psycopg.errors.InsufficientPrivilege):  # it uses another role; its idle timeout ends it
        raw.execute(_DISCONNECT_SQL, (owner,))


def _delete_lease(raw: psycopg.Connection[Any], owner: str, condition: str = "TRUE") -> None:
    sql = f"""WITH deleted AS (DELETE FROM leases WHERE owner = %s AND {condition} RETURNING owner)
        DELETE FROM owners WHERE owner IN (SELECT owner FROM deleted)"""
    raw.execute(sql, (owner,))


class Lease:
    def __init__(self, address: Address, raw: psycopg.Connection[Any]) -> None:
        self.owner, self.is_expired = secrets.token_hex(8), False
        self._address, self._duration_seconds = address, get_lease_seconds()
        self._renewed_at, self._stop_event = time.time(), threading.Event()
        sql = """WITH new AS (INSERT INTO leases VALUES (%s, now() + %s * interval '1 s') RETURNING owner)
            INSERT INTO owners SELECT owner FROM new"""
        raw.execute(sql, (self.owner, self._duration_seconds))
        raw.execute("SELECT set_config('application_name', %s, false)", (f"quiesce {self.owner}",))
        with suppress(psycopg.errors.LockNotAvailable):
            self._expire_other_leases(raw)
        threading.Thread(target=self._run_renewal_loop, name="quiesce-lease", daemon=True).start()

    @property
    def is_valid(self) -> bool:
        """Whether the lease is unexpired. Uses the wall clock, which includes the time that a machine was suspended."""
        return not self.is_expired and abs(time.time() - self._renewed_at) < self._duration_seconds * 0.8

    def release(self, raw: psycopg.Connection[Any]) -> None:
        self._stop_event.set()
        with suppress(psycopg.Error):
            _delete_lease(raw, self.owner)

    def _run_renewal_loop(self) -> None:
        delay, has_reconnected = self._duration_seconds / 10, False
        while not self.is_expired and not self._stop_event.wait(delay):
            with suppress(psycopg.Error), self._address.connect("lease") as raw:
                raw.execute("SET lock_timeout = '500ms'")
                grace_deadline = time.monotonic() + (
                    self._duration_seconds if has_reconnected else 0
                )  # other owners may be reconnecting too
                while self._renew_lease(raw) and not self._stop_event.wait(self._duration_seconds / 10):
                    if time.monotonic() > grace_deadline:
                        self._expire_other_leases(raw)
            delay, has_reconnected = 0.2, True

    def _renew_lease(self, raw: psycopg.Connection[Any]) -> bool:
        now, sql = time.time(), "UPDATE leases SET expires = now() + %s * interval '1 s' WHERE owner = %s"
        self.is_expired = not raw.execute(sql, (self._duration_seconds, self.owner)).rowcount
        self._renewed_at = now
        return not self.is_expired

    def _expire_other_leases(self, raw: psycopg.Connection[Any]) -> None:
        for (owner,) in raw.execute(_SELECT_EXPIRED_SQL, (self._duration_seconds,)).fetchall():
            if owner != self.owner:
                disconnect_owner(raw, owner)
                _delete_lease(raw, owner, "expires < now()")
