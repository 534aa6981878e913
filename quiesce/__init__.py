"""An agent runtime on LangGraph that always stops clean."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quiesce.errors import (
    ConfigError,
    DecisionError,
    Declined,
    InputError,
    QuiesceError,
    StorageError,
    ThreadBusy,
    ToolError,
    UnknownRun,
    WrongAgent,
)

if TYPE_CHECKING:
    from quiesce.agent.agent import Agent
    from quiesce.agent.run import Run
    from quiesce.events import Receipt, ToolResult
    from quiesce.runtime.workers.team import Worker
    from quiesce.settings import ContextSettings, Limits, MemorySettings, ModelSettings
    from quiesce.tools.call import Call
    from quiesce.tools.decorator import tool
    from quiesce.tools.definition import Tool

# Imported on first access, so that `quiesce --help` and isolated tools do not import LangGraph.
_LAZY_EXPORTS = {
    "Agent": "agent.agent",
    "Call": "tools.call",
    "ContextSettings": "settings",
    "Limits": "settings",
    "MemorySettings": "settings",
    "ModelSettings": "settings",
    "Receipt": "events",
    "Run": "agent.run",
    "Tool": "tools.definition",
    "ToolResult": "events",
    "Worker": "runtime.workers.team",
    "tool": "tools.decorator",
}

__all__ = [
    "Agent",
    "Call",
    "ConfigError",
    "ContextSettings",
    "DecisionError",
    "Declined",
    "InputError",
    "Limits",
    "MemorySettings",
    "ModelSettings",
    "QuiesceError",
    "Receipt",
    "Run",
    "StorageError",
    "ThreadBusy",
    "Tool",
    "ToolError",
    "ToolResult",
    "UnknownRun",
    "Worker",
    "WrongAgent",
    "tool",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'quiesce' has no attribute {name!r}")
    return getattr(import_module(f"quiesce.{_LAZY_EXPORTS[name]}"), name)
