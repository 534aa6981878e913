"""Builds an agent's resources from constructor arguments or a config file."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr

from quiesce.checkpoints.store import Store
from quiesce.errors import ConfigError
from quiesce.memory.extractor import MemoryExtractor
from quiesce.models.fallback import ModelChain
from quiesce.models.limiter import ConcurrencyLimiter
from quiesce.policies.control_tools import FINAL_ANSWER
from quiesce.redaction.filters import create_filter
from quiesce.runtime.config import AgentConfig
from quiesce.runtime.identity import Identity
from quiesce.runtime.resources import AgentResources, RunRegistry
from quiesce.runtime.session import Resources, Session
from quiesce.runtime.tool_registry import ToolRegistry
from quiesce.runtime.workers.delegate import Delegate
from quiesce.runtime.workers.team import DELEGATE, Worker, WorkerRegistry
from quiesce.settings import (
    SECONDS_PER_DAY,
    ContextSettings,
    Limits,
    MemorySettings,
    PathLike,
    find_home,
    get_database_url,
    import_object,
    read_config,
)
from quiesce.settings.base import validate_settings
from quiesce.tools.builtin.config import load_configured_tools
from quiesce.tools.decorator import index_by_name
from quiesce.tools.definition import Tool, ToolSource


def _collect_secrets(
    explicit_secrets: Iterable[str | SecretStr],
    tools: list[Tool[..., Any] | ToolSource],
    model_chains: list[ModelChain],
) -> list[str]:
    """Return the unique secrets from `explicit_secrets`, the environment, the tools and the models."""
    secrets = [secret.get_secret_value() if isinstance(secret, SecretStr) else secret for secret in explicit_secrets]
    secrets += [os.environ.get(variable, "") for variable in ("QUIESCE_SECRET_KEY", "QUIESCE_TOKEN")]
    secrets += [secret for tool in tools for secret in tool.secrets]
    secrets += [secret for chain in model_chains for secret in chain.list_secrets()]
    return list(dict.fromkeys(filter(None, secrets)))


def _validate_arguments(arguments: dict[str, Any], tools: Mapping[str, Any], model_chains: list[ModelChain]) -> None:
    """Raise `ConfigError` if `output`, `on_failure`, `retention_days` or `limits.cost` is invalid."""
    output, limits, retention_days = arguments["output"], arguments["limits"], arguments["retention_days"]
    if output is not None and not (isinstance(output, type) and issubclass(output, BaseModel)):
        raise ConfigError(f"output must be a Pydantic model class, not {output!r}.")
    if output is not None and FINAL_ANSWER in tools:
        raise ConfigError(f"The tool name {FINAL_ANSWER!r} is reserved when output is set. Rename the tool.")
    if arguments["on_failure"] not in ("rollback", "keep"):
        raise ConfigError(f'on_failure must be "rollback" or "keep", not {arguments["on_failure"]!r}.')
    if retention_days is not None and not retention_days > 0:
        raise ConfigError("retention_days must be a positive number.")
    for client in (client for chain in model_chains for client in chain.clients) if limits and limits.cost else ():
        if client.settings.input_price is None or client.settings.output_price is None:
            raise ConfigError("limits.cost requires input_price and output_price in each model's settings.")


def create_resources(
    arguments: dict[str, Any], definition_location: str, drive_worker: Callable[[Session], Awaitable[None]]
) -> Resources:
    """Build the resources for the `Agent` constructor `arguments`. `definition_location` identifies the agent."""
    workers, memory, filters = arguments["workers"], arguments["memory"], arguments["filters"]
    tool_entries = [tool for entry in arguments["tools"] for tool in (entry if isinstance(entry, list) else [entry])]
    sources = [entry for entry in tool_entries if isinstance(entry, ToolSource)]
    tools = index_by_name(entry for entry in tool_entries if not isinstance(entry, ToolSource))
    model_chain = ModelChain(arguments["model"], arguments["fallback"])
    if not isinstance(workers, bool | Mapping):
        raise ConfigError(f"workers must be a bool or a dict of Worker(...) by name, not {type(workers).__name__}.")
    worker_registry = WorkerRegistry(
        {} if isinstance(workers, bool) else workers,
        tools if workers else {},
        model_chain,
        has_tool_sources=bool(sources),
    )
    tools |= {DELEGATE: Delegate(worker_registry.worker_specs)} if workers else {}
    _validate_arguments(arguments, tools, model_chains := [model_chain, *worker_registry.model_chains])
    secrets = _collect_secrets(
        arguments["secrets"], [*tools.values(), *worker_registry.tools.values(), *sources], model_chains
    )
    workspace, limiter = Path(os.path.expanduser(arguments["workspace"] or ".")).resolve(), ConcurrencyLimiter()
    store = Store(find_home(arguments["home"]), get_database_url(arguments["database_url"]), workspace)
    tool_names = [*tools, *worker_registry.tools, *(source.name for source in sources)]
    secrets += store.db.connection.secrets
    memory = (
        MemorySettings(facts=memory)
        if isinstance(memory, bool)
        else validate_settings(MemorySettings, memory, "memory")
    )
    config = AgentConfig(
        instructions=arguments["instructions"],
        limits=arguments["limits"] or Limits(),
        workspace=workspace,
        secrets=secrets,
        retention_seconds=arguments["retention_days"] and arguments["retention_days"] * SECONDS_PER_DAY,
        context=arguments["context"] or ContextSettings(),
        output=arguments["output"],
        review=arguments["review"],
        on_failure=arguments["on_failure"],
        filters=[create_filter(spec) for spec in ([filters] if isinstance(filters, str) else filters)],
    )
    return AgentResources(
        config=config,
        identity=Identity(
            arguments["name"], tool_names, arguments["instructions"], definition_location, store.location
        ),
        store=store,
        models=model_chain,
        worker_models=worker_registry.model_chains,
        limiter=limiter,
        extractor=MemoryExtractor(store, model_chain, limiter, memory, secrets),
        tools=ToolRegistry(tools, sources, worker_registry.tools),
        runs=RunRegistry(drive_worker),
    )


def _create_worker(section: Any) -> Worker:
    tools = section.tools and [import_object(name) if ":" in name else name for name in section.tools]
    return Worker(**{**dict(section), "tools": tools})


def load_agent_arguments(
    path: PathLike | None, fallback_model: str | None, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return the `Agent` arguments from the config file at `path`. Entries in `arguments` override the file."""
    config = read_config(path)
    section, model, workers = config.agent, config.model.merge_environment(override=True), config.workers
    model_argument = arguments.pop("model", None)
    name_override = {"name": model_argument if isinstance(model_argument, str) else model.name or fallback_model}
    retry_override = {} if section.max_retries is None else {"max_retries": section.max_retries}
    step_override = {} if section.max_iterations is None else {"steps": section.max_iterations}
    context_override = {} if section.context_limit_tokens is None else {"fold_tokens": section.context_limit_tokens}
    settings: dict[str, Any] = {
        "model": model.model_copy(update={**name_override, **retry_override})
        if isinstance(model_argument, str | None)
        else model_argument,
        "limits": config.limits.model_copy(update=step_override),
        "context": config.context.model_copy(update=context_override),
        "memory": config.memory,
        "workers": workers
        if isinstance(workers, bool)
        else {name: _create_worker(worker) for name, worker in workers.items()},
        "home": find_home(None, section.home),
        **section.model_dump(include={"name", "instructions", "workspace", "retention_days", "review", "filters"}),
        "on_failure": section.on_failure,
        **{key: value for key, value in arguments.items() if value is not None},
    }
    if "tools" not in settings:
        settings["tools"] = load_configured_tools(config, Path(path or ".").absolute().parent)
    return settings
