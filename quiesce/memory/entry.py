"""The record type of a stored fact or experience."""

import secrets
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class MemoryEntry:
    text: str
    at: float  # a Unix time
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    superseded_by: str | None = None  # the id of a newer fact that contradicts it
    scope: str = field(default="", repr=False)  # the agent name for an experience, "" for a fact
    run_id: str | None = field(default=None, repr=False)  # the run that produced an experience
    about: str = field(default="", repr=False)  # additional search keywords
    standing: bool = field(default=False, repr=False)  # applies to every request, like a language preference
    model: str = field(default="", repr=False)  # the embedding model that produced `vector`
    vector: bytes | None = field(default=None, repr=False)
    seq: int = field(default=0, repr=False)  # the insertion sequence number

    @property
    def kind(self) -> str:
        return "experience" if self.scope else "fact"

    @property
    def search_text(self) -> str:
        """The text to index. An experience is indexed by its goal only."""
        return self.about if self.scope else f"{self.text} {self.about}".strip()

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("id", "kind", "text", "at", "superseded_by")}
