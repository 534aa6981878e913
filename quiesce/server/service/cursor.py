"""A client's position in a run's event stream. It is sent as each event's id, so that the client can resume."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from quiesce import events as ev
from quiesce.checkpoints.drafts import Draft

CURSOR_PATTERN = r"^[0-9]{1,9}(-[0-9]{1,9}-[0-9]{1,9}-[0-9a-f]{1,8})?$"


def _compute_checksum(text: str, initial_value: int = 0) -> int:
    return zlib.crc32(text.encode(), initial_value)


@dataclass
class StreamCursor:
    """A position in a run's ledger and in its draft, the model response that is still streaming.

    A draft is not in the ledger and is lost in a crash, so its consumed prefix is verified against `checksum`.
    """

    event_count: int = 0  # ledger events consumed
    reasoning_offset: int = 0  # characters of the draft's reasoning consumed
    text_offset: int = 0  # characters of the draft's text consumed
    checksum: int = 0  # CRC-32 of the consumed draft text
    _verified_buffer: object = field(default=None, compare=False)  # the draft buffer that matched `checksum`

    @classmethod
    def parse(cls, event_id: str) -> StreamCursor:
        assert re.match(CURSOR_PATTERN, event_id)
        event_count, reasoning_offset, text_offset, checksum = [*event_id.split("-"), "0", "0", "0"][:4]
        return cls(int(event_count), int(reasoning_offset), int(text_offset), int(checksum, 16))

    def __str__(self) -> str:
        return (
            f"{self.event_count}-{self.reasoning_offset}-{self.text_offset}-{self.checksum:x}"
            if self.reasoning_offset or self.text_offset
            else f"{self.event_count}"
        )

    def read(self, events: list[ev.Event], draft: Draft) -> list[tuple[str, ev.Event]]:
        """Advance past `events` and `draft`, and return each unread event with its cursor id."""
        return [(str(self), event) for event in self._iter_unread(events, draft)]

    def _iter_unread(self, events: list[ev.Event], draft: Draft) -> Iterator[ev.Event]:
        for event in events:
            if isinstance(event, ev.Text):
                yield from self._reset_if_diverged(event.text)
                event, self.text_offset, self.checksum = replace(event, text=event.text[self.text_offset :]), 0, 0
            elif isinstance(event, ev.Reasoning):
                event, self.reasoning_offset = replace(event, text=event.text[self.reasoning_offset :]), 0
            elif isinstance(event, ev.Retry) and event.void:
                self.text_offset = self.checksum = 0
            elif isinstance(event, ev.Retry) and not event.worker:  # the reasoning restarts
                self.reasoning_offset = 0
            elif isinstance(event, ev.ModelCall) and event.purpose == "step" and not event.worker:
                yield from self._reset_if_diverged("")
                self.reasoning_offset = 0
            elif isinstance(event, ev.Cleanup):
                self.reasoning_offset = self.text_offset = self.checksum = 0
            self.event_count += 1
            if not isinstance(event, ev.Text | ev.Reasoning) or event.text:
                yield event
        if reasoning_delta := draft.get_text_after("reasoning", self.reasoning_offset):
            self.reasoning_offset += len(reasoning_delta)
            yield ev.Reasoning(reasoning_delta)
        if (text := draft.texts.get("text")) is not None and text.tell() >= self.text_offset:
            if self._verified_buffer is not text:
                yield from self._reset_if_diverged(text.getvalue())
                self._verified_buffer = text
            if text_delta := draft.get_text_after("text", self.text_offset):
                self.text_offset, self.checksum = (
                    self.text_offset + len(text_delta),
                    _compute_checksum(text_delta, self.checksum),
                )
                yield ev.Text(text_delta)

    def _reset_if_diverged(self, text: str) -> Iterator[ev.Event]:
        """Yield a voiding `Retry` and reset the offset, unless `text` starts with the consumed prefix."""
        if self.text_offset and (
            len(text) < self.text_offset or _compute_checksum(text[: self.text_offset]) != self.checksum
        ):
            self.text_offset = self.checksum = 0
            yield ev.Retry("The reply starts over.", void=True)
