"""One test for each private name of LangGraph that Quiesce uses. Run them first after an upgrade."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel._loop import AsyncPregelLoop

from quiesce.utils import langgraph_compat

THREAD = {"configurable": {"thread_id": "1"}}
INPUT = {"messages": []}


def build_graph(node, checkpointer=None, state=MessagesState):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(checkpointer)


def capture_config(**options):
    """Return the config that a node receives when its graph is streamed with `options`."""
    configs = []
    list(build_graph(lambda state, config: configs.append(config), InMemorySaver()).stream(INPUT, THREAD, **options))
    return configs[0]


def test_config_keys_hold_checkpointer_durability_and_runtime():
    values = capture_config(durability="sync", context={"user_id": "ann"})["configurable"]
    assert isinstance(values[langgraph_compat.CHECKPOINTER_KEY], InMemorySaver)
    assert values[langgraph_compat.DURABILITY_KEY] == "sync"
    assert values[langgraph_compat.RUNTIME_KEY].context == {"user_id": "ann"}


def test_messages_channel_stores_only_changes():
    class State(TypedDict):
        messages: Annotated[list, langgraph_compat.create_messages_channel()]

    graph = build_graph(lambda state: {}, saver := InMemorySaver(), State)
    for text in ("first", "second"):
        state = graph.invoke({"messages": [HumanMessage(text, id=text)]}, THREAD)
    assert [message.text for message in state["messages"]] == ["first", "second"]
    assert "messages" not in saver.get(THREAD)["channel_values"]


async def test_untraced_runnable_has_both_forms_and_no_span():
    class SpanCounter(BaseCallbackHandler):
        span_count = 0

        def on_chain_start(self, *args, **kwargs):
            self.span_count += 1

    async def decrement(number):
        return number - 1

    runnable = langgraph_compat.create_untraced_runnable(lambda number: number + 1, decrement, "route")
    config = {"callbacks": [counter := SpanCounter()]}
    assert (runnable.invoke(1, config), await runnable.ainvoke(1, config), counter.span_count) == (2, 0, 0)


async def test_break_loop_cycles_clears_self_reference(monkeypatch):
    loops, original = [], AsyncPregelLoop.__aexit__

    async def record_exit(loop, *exception):
        loops.append((loop, loop._checkpointer_put_after_previous.__self__))
        return await original(loop, *exception)

    monkeypatch.setattr(AsyncPregelLoop, "__aexit__", record_exit)
    langgraph_compat.break_loop_cycles()
    await build_graph(lambda state: {}, InMemorySaver()).ainvoke(INPUT, THREAD)
    [(loop, referent)] = loops
    assert referent is loop and loop._checkpointer_put_after_previous is None


def test_merge_config_combines_graph_and_call():
    graph = build_graph(lambda state: {}).with_config(recursion_limit=7)
    config = langgraph_compat.merge_config(graph, THREAD)
    assert (config["recursion_limit"], config["configurable"]["thread_id"]) == (7, "1")


def test_get_checkpointer_prefers_enclosing_graph():
    graph, host_config = build_graph(lambda state: {}, saver := InMemorySaver()), capture_config()
    assert langgraph_compat.get_checkpointer(graph, THREAD) is saver
    assert langgraph_compat.get_checkpointer(graph, host_config) not in (saver, None)


def test_is_nested_only_inside_node():
    assert langgraph_compat.is_nested(capture_config()) and not langgraph_compat.is_nested(THREAD)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, False), ({"stream_mode": "messages"}, True), ({"subgraphs": True}, True)]
)
def test_has_host_stream_detects_streaming(options, expected):
    assert langgraph_compat.has_host_stream(capture_config(**options)) is expected
