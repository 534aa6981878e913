"""The buffer for a model reply that is being streamed. The ledger records only the complete reply."""

import asyncio
from collections.abc import Callable
from io import StringIO

from quiesce.checkpoints.connection import Connection

PUBLISH_INTERVAL_SECONDS = 0.1


class Draft:
    """Streamed text by event type, `text` or `reasoning`. A restarted stream gets a new `StringIO`."""

    def __init__(self, run_id: str, write: Callable[..., None] | None = None) -> None:
        """If `write` is set, also store new chunks every `PUBLISH_INTERVAL_SECONDS`, for other machines to read."""
        self.texts: dict[str, StringIO] = {}
        self._run_id, self._write = run_id, write
        self._published_lengths: dict[str, int] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._first_seqs: dict[str, int] = {}  # by kind, the `seq` of the first loaded chunk
        self._last_seq = 0

    def add(self, kind: str, text: str) -> None:
        if kind not in self.texts:
            self.texts[kind] = StringIO()
        self.texts[kind].write(text)
        if self._write is not None and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(
                PUBLISH_INTERVAL_SECONDS, self._publish_chunks, self._write
            )

    def get_text_after(self, kind: str, start: int) -> str:
        if (text := self.texts.get(kind)) is None or text.tell() <= start:
            return ""
        text.seek(start)
        return text.read()

    def clear(self, *kinds: str) -> None:
        """Discard the text of `kinds`. Call it before recording the event that replaces that text."""
        for kind in kinds:
            self.texts.pop(kind, None)
            if self._published_lengths.pop(kind, 0) and self._write is not None:
                self._write(("DELETE FROM pieces WHERE run_id = ? AND kind = ?", (self._run_id, kind)))

    def _publish_chunks(self, write: Callable[..., None]) -> None:
        self._timer = None
        for kind in self.texts:
            if chunk := self.get_text_after(kind, start := self._published_lengths.get(kind, 0)):
                sql = "INSERT INTO pieces (run_id, kind, text) VALUES (?, ?, ?)"
                write((sql, (self._run_id, kind, chunk.encode())))
                self._published_lengths[kind] = start + len(chunk)

    def load(self, db: Connection) -> None:
        """Load the new chunks that another machine has stored. Call it in a snapshot."""
        sql = "SELECT kind, min(seq) FROM pieces WHERE run_id = ? GROUP BY kind"
        first_seqs = dict(db.execute(sql, (self._run_id,)))
        self.clear(*(kind for kind in self._first_seqs if self._first_seqs[kind] != first_seqs.get(kind)))
        self._first_seqs = first_seqs
        sql = "SELECT seq, kind, text FROM pieces WHERE run_id = ? AND seq > ? ORDER BY seq"
        for seq, kind, text in db.execute(sql, (self._run_id, self._last_seq)) if first_seqs else ():
            self.add(kind, text.decode())
            self._last_seq = seq
