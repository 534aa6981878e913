"""The lifecycle graph: its nodes, and the conditional edges between them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import Runtime

from quiesce.nodes.act import act
from quiesce.nodes.approve import approve
from quiesce.nodes.cleanup import cleanup
from quiesce.nodes.deregister import deregister
from quiesce.nodes.intent import intent
from quiesce.nodes.prepare import prepare
from quiesce.nodes.reflect import reflect
from quiesce.nodes.state import Input, Output, State, Update, apply_update, has_calls
from quiesce.nodes.think import think
from quiesce.policies import review
from quiesce.runtime.session import Session
from quiesce.tools.langchain import set_tool_runtime
from quiesce.utils import failpoints, langgraph_compat
from quiesce.utils.throttle import wait_for_throttle

type Node = Callable[[State, Session], Awaitable[Update]]

_FINAL_NODES = (deregister, cleanup)
_INITIAL_VALUES: Update = {"step": 0, "asking": [], "complaint": "", "nudges": 0, "ending": "", "quiesce": {}}


@dataclass
class NodeEntry:
    """A node's session, and the corrections to apply to the host's state before the node reads it."""

    session: Session
    messages: list[AnyMessage]  # the corrected messages that the node receives
    write_messages: Callable[[list[Any]], Any] | None = None  # merges the corrections and the node's messages
    values: Update = field(default_factory=dict)


class Binding(Protocol):
    """The graph's runtime context, which maps the serializable state to the live session."""

    context: Any  # the host's own runtime context

    async def enter(self, node: str, state: State, config: RunnableConfig) -> NodeEntry: ...


def _route_calls(state: State) -> str:
    return "approve" if state["asking"] else "act"


def _has_pending_calls(state: State) -> bool:
    return has_calls(state) or bool(state["asking"])


# Each node's possible successors and routing function. Once `ending` is set, the successor is `deregister`.
_ROUTES: dict[Node, tuple[list[str], Callable[[State], str]]] = {
    intent: (["prepare", "reflect"], lambda state: "prepare" if _has_pending_calls(state) else "reflect"),
    prepare: (["approve", "act"], _route_calls),
    approve: (["approve", "act"], _route_calls),
    act: (["approve", "think"], lambda state: "approve" if state["asking"] else "think"),
    think: (
        ["approve", "act", "reflect"],
        lambda state: _route_calls(state) if _has_pending_calls(state) else "reflect",
    ),
    reflect: (["think"], lambda state: "think"),
}


async def _run_node(node: Node, stored_state: State, config: RunnableConfig, runtime: Runtime[Any]) -> Update:
    """Bind the state to its session, call `node`, and convert an exception or a stop into the `ending` value."""
    binding: Binding = runtime.context
    entry = await binding.enter(node.__name__, stored_state, config)
    session, control, is_final = entry.session, entry.session.control, node in _FINAL_NODES
    values = {**_INITIAL_VALUES, **entry.values} if node is intent else entry.values
    session.conversation.snapshot = state = cast(State, {**stored_state, **values, "messages": entry.messages})
    session.host.store = runtime.store
    if node is act:
        set_tool_runtime(runtime.override(context=binding.context))
    failpoints.hit(node.__name__)
    update: Update = {}
    try:
        if not is_final and control.stopping is None:
            await wait_for_throttle(len(session.resources.runs.sessions), control.halted)
        if not is_final:
            await session.load_tools()
        if is_final or control.stopping is None:
            update = await node(state, session)
            session.conversation.snapshot = apply_update(state, update)
        if control.is_abandoned:
            control.is_abandoned = False
            raise asyncio.CancelledError
    except asyncio.CancelledError:
        review.end_abandoned_run(session)
        raise
    except Exception as error:
        if is_final or isinstance(error, GraphBubbleUp):
            raise
        control.fail(error)
    if session.root.journal.is_dropped:
        session.journal.require_ownership()
    if entry.write_messages is not None:
        update["messages"] = entry.write_messages(update.get("messages", []))
    if control.stopping is not None:
        update["ending"] = control.stopping.ending
    stored_values: Mapping[str, Any] = stored_state  # each value that is written is a row in the checkpointer
    update = {**values, **update, "run_id": session.id}
    return {name: value for name, value in update.items() if name == "messages" or stored_values.get(name) != value}


def _wrap_node(node: Node) -> Any:
    async def run_node(state: State, config: RunnableConfig, runtime: Runtime[Any]) -> Update:
        return await _run_node(node, state, config, runtime)

    return run_node


def _create_router(select_successor: Callable[[State], str]) -> Any:
    def route(state: State) -> str:
        return "deregister" if state["ending"] else select_successor(state)

    async def route_async(state: State) -> str:  # without it, LangGraph would use the host's executor
        return route(state)

    return langgraph_compat.create_untraced_runnable(route, route_async, "route")


@functools.cache
def build_graph() -> CompiledStateGraph[State, Any, Input, Output]:
    """Return the compiled graph that executes every run, for all interfaces. It has no checkpointer."""
    graph: StateGraph[State, Any, Input, Output] = StateGraph(State, input_schema=Input, output_schema=Output)
    for node in (*_ROUTES, *_FINAL_NODES):
        graph.add_node(node.__name__, _wrap_node(node))
    graph.add_edge(START, "intent")
    for node, (successors, select_successor) in _ROUTES.items():
        graph.add_conditional_edges(node.__name__, _create_router(select_successor), [*successors, "deregister"])
    graph.add_edge("deregister", "cleanup")
    graph.add_edge("cleanup", END)
    return graph.compile(name="quiesce")
