"""Worker definitions, and their validation against the agent's tools."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from quiesce.errors import ConfigError
from quiesce.models.fallback import Model, ModelChain
from quiesce.tools.decorator import index_by_name
from quiesce.tools.definition import Tool
from quiesce.utils.text import suggest_name, to_one_line

DELEGATE = "delegate"


@dataclass(frozen=True)
class Worker:
    """A named worker that an agent can delegate tasks to.

    Args:
        instructions: The worker's instructions. Defaults to the agent's.
        tools: The worker's tools, as tools, functions or names of the agent's tools. Defaults to the agent's tools.
        model: The worker's model. Defaults to the agent's.
        description: The text that the delegating model reads to select a worker. Defaults to the first 200 characters
            of `instructions`.
    """

    instructions: str | None = None
    tools: Iterable[Any] | None = None
    model: Model | None = None
    description: str | None = None


@dataclass(frozen=True)
class WorkerSpec:
    """A validated `Worker`, with its tools resolved to names and its model to a `ModelChain`."""

    description: str
    instructions: str | None
    tools: list[str] | None
    models: ModelChain | None


class WorkerRegistry:
    """The agent's named workers. Tool names are unique across them, so no worker can redefine an agent's tool."""

    def __init__(
        self,
        workers: Mapping[str, Worker],
        agent_tools: dict[str, Tool[..., Any]],
        agent_models: ModelChain,
        *,
        has_tool_sources: bool,
    ):
        """If `has_tool_sources`, MCP servers will add to `agent_tools`, so unknown tool names are allowed."""
        if DELEGATE in agent_tools:
            raise ConfigError(f"The tool name {DELEGATE!r} is reserved when `workers` is set. Rename the tool.")
        self.tools: dict[str, Tool[..., Any]] = {}  # tools available only to named workers
        self.worker_specs: dict[str, WorkerSpec] = {}
        for name, worker in workers.items():
            if not isinstance(worker, Worker):
                raise ConfigError(f"The worker {name!r} must be a Worker(...), not a {type(worker).__name__}.")
            worker_tools = [worker.tools] if isinstance(worker.tools, str) else worker.tools
            tool_names = (
                None
                if worker_tools is None
                else [self._register_tool(name, tool, agent_tools, has_tool_sources) for tool in worker_tools]
            )
            model = None if worker.model is None else ModelChain(agent_models.resolve_related_model(worker.model))
            description = worker.description or to_one_line(worker.instructions or "", 200)
            self.worker_specs[name] = WorkerSpec(description, worker.instructions, tool_names, model)

    def _register_tool(
        self, worker_name: str, tool_or_name: Any, agent_tools: dict[str, Tool[..., Any]], has_tool_sources: bool
    ) -> str:
        """Register a worker's tool and return its name. Raise `ConfigError` if it is unknown or conflicts."""
        if isinstance(tool_or_name, str):
            if tool_or_name not in agent_tools and not has_tool_sources:
                raise ConfigError(
                    f"`tools` of worker {worker_name!r} contains the unknown tool name {tool_or_name!r}. "
                    f"{suggest_name(tool_or_name, agent_tools)}"
                )
            return tool_or_name
        (tool,) = index_by_name([tool_or_name]).values()
        registered = agent_tools.get(tool.name) or self.tools.setdefault(tool.name, tool)
        if registered is not tool and (tool_or_name is tool or registered.wrapped_object != tool_or_name):
            raise ConfigError(
                f"Tool {tool.name!r} of worker {worker_name!r} is not the agent's tool of that name. "
                "Tool names must be unique."
            )
        return tool.name

    @property
    def model_chains(self) -> list[ModelChain]:
        return [spec.models for spec in self.worker_specs.values() if spec.models]
