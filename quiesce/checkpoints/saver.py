"""LangGraph's checkpoint savers, adapted to the database thread and its deferred writes.

A run that an `Agent` drives has its own checkpoint thread, whose id is the run id. Earlier turns are stored in the
archive, so the checkpoints are deleted when the run ends.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.sqlite import SqliteSaver

from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.recorder import SERDE, StatementRecorder
from quiesce.checkpoints.sqlite import Sqlite
from quiesce.checkpoints.store import Store
from quiesce.checkpoints.tree import get_root_id


class _SqliteCheckpointSaver(SqliteSaver):
    """A `SqliteSaver` that neither commits nor creates tables."""

    def __init__(self, target: sqlite3.Connection | StatementRecorder) -> None:
        self.serde, self._target = SERDE, target

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[Any]:
        if isinstance(self._target, StatementRecorder):
            yield self._target
        else:
            with closing(self._target.cursor()) as cursor:
                yield cursor


def create_saver(db: Connection, recorder: StatementRecorder | None = None) -> BaseCheckpointSaver[Any]:
    """Return a saver for `db`. With a `recorder`, it writes to the recorder and may be used on any thread."""
    if isinstance(db, Sqlite):
        return _SqliteCheckpointSaver(db.raw if recorder is None else recorder)
    from quiesce.checkpoints.postgres.saver import PostgresCheckpointSaver

    return PostgresCheckpointSaver(db, recorder, SERDE)


class CheckpointSaver(BaseCheckpointSaver[int]):
    def __init__(self, store: Store) -> None:
        super().__init__(serde=SERDE)
        self._store = store
        self._empty_thread_ids: set[str] = set()

    @contextmanager
    def assume_empty(self, thread_id: str) -> Iterator[None]:
        """Skip the checkpoint query for `thread_id` in the block, since a new run has no checkpoint."""
        self._empty_thread_ids.add(thread_id)
        try:
            yield
        finally:
            self._empty_thread_ids.discard(thread_id)

    async def _run_read[T](self, operation: Callable[[BaseCheckpointSaver[Any]], T]) -> T:
        return await self._store.db.run(lambda db: operation(create_saver(db)))

    def _defer_write[T](self, config: RunnableConfig, operation: Callable[[BaseCheckpointSaver[Any]], T]) -> T | None:
        """Defer the writes of `operation`. Skip LangGraph's last save, after `cleanup` has erased the checkpoints."""
        if (run := self._store.watched_runs.get(get_root_id(config["configurable"]["thread_id"]))) is None:
            return None
        result = operation(create_saver(self._store.db.connection, statements := StatementRecorder()))
        self._store.db.defer(*statements, owner=run.row.owner)
        return result

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if config["configurable"]["thread_id"] in self._empty_thread_ids:
            return None
        return await self._run_read(lambda saver: saver.get_tuple(config))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._run_read(lambda saver: saver.get_delta_channel_history(config=config, channels=channels))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._defer_write(config, lambda saver: saver.put(config, checkpoint, metadata, new_versions)) or config

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._defer_write(config, lambda saver: saver.put_writes(config, writes, task_id, task_path))
