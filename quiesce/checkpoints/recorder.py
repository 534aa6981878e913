"""The serializer and the statement recorder of the SQLite and Postgres checkpoint savers."""

from collections.abc import Iterable, Sequence
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from quiesce.checkpoints.connection import Statement

SERDE = JsonPlusSerializer(allowed_msgpack_modules=None)  # strict mode: deserializing can't call arbitrary code


class StatementRecorder(list[Statement]):
    """A substitute for a cursor that records statements for deferred execution."""

    def execute(self, sql: str, parameters: Sequence[Any]) -> None:
        self.append((sql, parameters))

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.extend((sql, row) for row in rows)
