"""The compiled graph for embedding in a host graph.

LangGraph skips the remaining nodes when a run is cancelled, so `astream` finalizes the run in a `finally` block.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer

from quiesce.checkpoints.async_adapter import adapt_to_async
from quiesce.graph.builder import build_graph
from quiesce.graph.embedded import EmbeddedInvocation
from quiesce.graph.host_checkpoints import HostCheckpoints
from quiesce.nodes.state import Input, Output, State
from quiesce.runtime.session import Resources
from quiesce.utils import langgraph_compat
from quiesce.utils.concurrency import iterate_sync

_IS_INVOKED = "quiesce_is_invoked"  # an option that `invoke` and `ainvoke` pass on to `astream`


class EmbeddedGraph(CompiledStateGraph[State, Any, Input, Output]):
    """A `CompiledStateGraph` that finalizes its run however the invocation ends."""

    def __init__(
        self, *, resources: Resources, run_maintenance: Callable[[], Awaitable[None]], **graph_attributes: Any
    ) -> None:
        super().__init__(**graph_attributes)
        self.resources, self.run_maintenance = resources, run_maintenance  # `copy` passes every attribute back in

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        merged_config = langgraph_compat.merge_config(self, config)
        saver = langgraph_compat.get_checkpointer(self, merged_config)
        is_nested = langgraph_compat.is_nested(merged_config)
        outer_context = getattr(merged_config["configurable"].get(langgraph_compat.RUNTIME_KEY), "context", None)
        checkpoints = HostCheckpoints(self, adapt_to_async(saver), merged_config) if saver else None
        is_streamed = not options.pop(_IS_INVOKED, False) or langgraph_compat.has_host_stream(merged_config)
        invocation = EmbeddedInvocation(
            self.resources, merged_config, options.get("context") or outer_context, checkpoints, is_streamed=is_streamed
        )
        options["context"] = invocation
        if saver:  # a call must be in the checkpoint before it runs, or a crash could repeat it
            options["durability"] = "sync"
            if (async_saver := adapt_to_async(saver)) is not saver:
                config = {
                    **(config or {}),
                    "configurable": {**merged_config["configurable"], langgraph_compat.CHECKPOINTER_KEY: async_saver},
                }
        await self.run_maintenance()
        # Yielded after the run is released, since a host may resume as soon as it sees an interrupt.
        buffered_chunks: list[Any] = []
        failure: BaseException | None = None
        try:
            if isinstance(input, dict) and not is_nested:
                input = await invocation.admit_input(input)
            chunks: Any = super().astream(input, config, **options)
            async with aclosing(chunks):
                async for chunk in chunks:
                    if invocation.is_pausing:
                        buffered_chunks.append(chunk)
                    else:
                        yield chunk
        except GraphBubbleUp:
            await invocation.finalize(None)
            for chunk in buffered_chunks:
                yield chunk
            raise
        except BaseException as error:
            failure = error
            raise
        finally:
            await invocation.finalize(failure)
        for chunk in buffered_chunks:
            yield chunk

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        return iterate_sync(self.astream(input, config, **options))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        options[_IS_INVOKED] = True
        return super().invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        options[_IS_INVOKED] = True
        return await super().ainvoke(input, config, **options)


def create_embedded_graph(
    resources: Resources,
    run_maintenance: Callable[[], Awaitable[None]],
    checkpointer: Checkpointer,
    store: BaseStore | None,
) -> EmbeddedGraph:
    graph_attributes = {name: value for name, value in vars(build_graph()).items() if name != "__orig_class__"}
    return EmbeddedGraph(
        resources=resources,
        run_maintenance=run_maintenance,
        **{**graph_attributes, "checkpointer": checkpointer, "store": store},
    )
