"""Notifies subscribers when a run has new events, in this process or another."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quiesce.runtime.session import Resources, Session

POLL_SECONDS = 0.05


class RunNotifier:
    """Sets an `asyncio.Event` per subscriber. It buffers no data, so a slow client uses no memory and blocks nobody."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._loop = resources, asyncio.get_running_loop()
        self._subscribers: dict[str, set[asyncio.Event]] = {}
        self._versions: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._subscribers)

    def get_local_session(self, run_id: str) -> Session | None:
        session = self._resources.runs.sessions.get(run_id)
        return session if session and session.tasks.loop is self._loop and not session.journal.is_dropped else None

    def observe(self, session: Session) -> None:
        if session.tasks.loop is self._loop:
            session.journal.listeners.append(lambda event: self.notify(session.id))
            self.notify(session.id)

    def notify(self, run_id: str) -> None:
        for wakeup in self._subscribers.get(run_id, ()):
            wakeup.set()

    def notify_all(self) -> None:
        for run_id in self._subscribers:
            self.notify(run_id)

    @contextmanager
    def subscribe(self, run_id: str) -> Iterator[asyncio.Event]:
        self._subscribers.setdefault(run_id, set()).add(wakeup := asyncio.Event())
        try:
            yield wakeup
        finally:
            self._subscribers[run_id].discard(wakeup)
            if not self._subscribers[run_id]:
                del self._subscribers[run_id]

    async def poll_remote_runs(self) -> None:
        """Notify the subscribers of changed runs that are not executing in this process, using one query."""
        run_ids = [run_id for run_id in self._subscribers if not self.get_local_session(run_id)]
        versions = await self._resources.store.queries.get_versions(run_ids)
        for run_id in run_ids:
            if run_id not in versions or versions[run_id] != self._versions.get(run_id):
                self.notify(run_id)
        self._versions = versions
