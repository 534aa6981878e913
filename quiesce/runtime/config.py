"""`AgentConfig`: the settings that every run of one agent reads."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from quiesce.redaction.filters import Filter
from quiesce.settings import ContextSettings, Limits, OnFailure


@dataclass(frozen=True)
class AgentConfig:
    """The validated arguments of `Agent`. A worker has a copy with its own `instructions` and no `output`."""

    instructions: str | None
    limits: Limits
    workspace: Path
    secrets: list[str]
    retention_seconds: float | None
    context: ContextSettings
    output: type[BaseModel] | None
    review: bool | None
    on_failure: OnFailure
    filters: list[Filter]
