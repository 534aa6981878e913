"""The saver of langgraph-checkpoint-postgres, adapted to Quiesce's connection."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg.rows import dict_row


class PostgresCheckpointSaver(PostgresSaver):
    def __init__(self, db: Any, recorder: Any, serde: SerializerProtocol) -> None:
        self.serde, self._db, self._recorder = serde, db, recorder

    @contextmanager
    def _cursor(self, *, pipeline: bool = False) -> Iterator[Any]:
        if self._recorder is not None:
            yield self._recorder
        else:
            with self._db.raw.cursor(binary=True, row_factory=dict_row) as cursor:
                yield cursor
