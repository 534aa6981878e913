"""Every private name of LangGraph that Quiesce uses. Each has a test, to run first after an upgrade."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._runnable import RunnableCallable
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph.message import _messages_delta_reducer
from langgraph.pregel import Pregel
from langgraph.pregel._loop import AsyncPregelLoop

# Keys of a config's `configurable`.
CHECKPOINTER_KEY = "__pregel_checkpointer"
DURABILITY_KEY = "__pregel_durability"
RUNTIME_KEY = "__pregel_runtime"


def create_messages_channel() -> DeltaChannel[Any]:
    """Return a channel that stores only changes, so that storage grows linearly with the conversation."""
    return DeltaChannel(_messages_delta_reducer, snapshot_frequency=10**9)  # type: ignore[arg-type]


def create_untraced_runnable(function: Callable[..., Any], coroutine: Callable[..., Awaitable[Any]], name: str) -> Any:
    """Return a runnable that has both a sync and an async form, and no tracing span."""
    return RunnableCallable(function, coroutine, name=name, trace=False)


def break_loop_cycles() -> None:
    """Patch LangGraph's loop to drop its reference cycle on exit. Call it only in a process that Quiesce owns."""
    original = AsyncPregelLoop.__aexit__

    async def exit_loop(loop: Any, *exception: Any) -> Any:
        try:
            return await original(loop, *exception)
        finally:
            loop._checkpointer_put_after_previous = None

    AsyncPregelLoop.__aexit__ = exit_loop  # type: ignore[method-assign, assignment]


def merge_config(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig | None) -> RunnableConfig:
    """Return the config that `graph` runs with: the enclosing node's, the graph's own and `config`."""
    return ensure_config(graph.config, config)


def get_checkpointer(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> BaseCheckpointSaver[Any] | None:
    return graph._resolve_checkpointer(config)


def is_nested(config: RunnableConfig) -> bool:
    """Return whether the invocation is inside a node of another graph."""
    return "__pregel_task_id" in config.get("configurable", {})


def has_host_stream(config: RunnableConfig) -> bool:
    """Return whether the enclosing graph streams this one's messages or updates to its caller."""
    handlers = getattr(config.get("callbacks"), "handlers", ())
    is_subgraph_stream = "__pregel_stream" in config["configurable"]
    return is_subgraph_stream or any(type(handler).__name__.startswith("StreamMessages") for handler in handlers)
