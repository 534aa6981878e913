"""Behaviour specific to the embedded graph that `agent.compile()` returns."""

import asyncio
import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from langgraph_sdk import get_client
from support.checks import wait_until
from support.server import build_script, tool_call

from quiesce import Agent, Call, InputError, ThreadBusy
from quiesce.testing import ScriptedModel, call

APPROVAL_INPUT = {"messages": build_script(tool_call("book", room="1"), tool_call("book", room="vip"), "Done.")}


@pytest.fixture
def graph(agent, thread):
    return agent.compile(InMemorySaver()).with_config(configurable={"thread_id": thread})


@pytest.mark.parametrize(
    ("resume_value", "is_booked"), [("yes", True), (True, True), (" Y ", True), ("同意", True), ("no", False)]
)
async def test_plain_resume_value_is_parsed_as_decision(graph, server, thread, resume_value, is_booked):
    await graph.ainvoke(APPROVAL_INPUT)
    assert (await graph.ainvoke(Command(resume=resume_value)))["quiesce"]["status"] == "completed"
    assert ("book vip" in server.list_actions(thread)) == is_booked


@pytest.mark.parametrize(
    "response",
    [
        "maybe",
        {"decisions": [{"type": "approve"}] * 2},
        {"decisions": [{"type": "approve", "id": "old-1"}]},
        {"decisions": [{"type": "edit", "edited_action": {"name": "invite", "args": {"who": "x"}}}]},
        {"decisions": [{"type": "edit", "edited_action": {"name": "book", "args": {}}}]},
    ],
)
async def test_invalid_decision_interrupts_again(graph, server, thread, response):
    first_interrupt = (await graph.ainvoke(APPROVAL_INPUT))["__interrupt__"][0].value
    second_interrupt = (await graph.ainvoke(Command(resume=response)))["__interrupt__"][0].value
    assert len(second_interrupt["action_requests"][0]["description"]) > len(
        first_interrupt["action_requests"][0]["description"]
    )
    assert server.list_actions(thread) == ["book 1"]
    assert (await graph.ainvoke(Command(resume="yes")))["quiesce"]["answer"] == "Done."


async def test_new_message_denies_pending_approval_and_continues_run(graph, server, thread):
    request = (await graph.ainvoke(APPROVAL_INPUT))["__interrupt__"][0].value["action_requests"][0]
    output = await graph.ainvoke({"messages": "Never mind. My password=hunter2024"})
    assert server.list_actions(thread) == ["book 1"] and request["id"].startswith(output["quiesce"]["id"])
    assert "hunter2024" not in repr(output) and output["quiesce"]["receipt"]["standing"]
    assert [message.type for message in output["messages"]][:7] == ["human", "ai", "tool", "ai", "tool", "human", "ai"]


async def test_new_message_answers_pending_question(graph, server):
    await graph.ainvoke({"messages": build_script(tool_call("ask_user", question="Which?"), "Thanks.")})
    assert (await graph.ainvoke({"messages": "The red one"}))["quiesce"]["answer"] == "Thanks."
    assert server.requests[-1]["messages"][-1]["content"] == "The red one"


async def test_message_to_busy_thread_is_rejected_and_not_stored(graph, server, thread):
    run_task = asyncio.create_task(
        graph.ainvoke({"messages": build_script(tool_call("sleep_for", seconds=1), "Done.")})
    )
    await wait_until(lambda: server.list_actions(thread))
    with pytest.raises(ThreadBusy):
        await graph.ainvoke({"messages": "Hello?"})
    await run_task
    assert len((await graph.aget_state(graph.config)).values["messages"]) == 4


async def test_externally_cancelled_run_does_not_resume(graph, agent, server, thread):
    request = (await graph.ainvoke(APPROVAL_INPUT))["__interrupt__"][0].value["action_requests"][0]
    await (await agent.get(request["id"].split("-")[0])).cancel()
    assert (await graph.ainvoke(Command(resume="yes")))["quiesce"]["status"] == "cancelled"
    assert server.list_actions(thread) == ["book 1", "unbook 1"]


async def test_replay_from_paused_checkpoint_interrupts_again(graph, server, thread):
    await graph.ainvoke(APPROVAL_INPUT)
    paused_config = (await graph.aget_state(graph.config)).config
    await graph.ainvoke(Command(resume="yes"))
    assert "__interrupt__" in await graph.ainvoke(None, paused_config)
    assert server.list_actions(thread) == ["book 1", "book vip"]


async def test_breakpoint_does_not_end_run(graph, server, thread):
    await graph.ainvoke({"messages": build_script(tool_call("book", room="1"), "Done.")}, interrupt_before=["think"])
    assert (await graph.ainvoke(None))["quiesce"]["answer"] == "Done." and server.list_actions(thread) == ["book 1"]


async def test_recursion_limit_ends_run_and_rolls_back(graph, server, thread):
    with pytest.raises(GraphRecursionError):
        await graph.ainvoke({"messages": build_script(tool_call("book", room="1"), "Done.")}, {"recursion_limit": 4})
    assert server.list_actions(thread) == ["book 1", "unbook 1"]


async def test_cancel_stops_run_with_unconsumed_stream(graph, agent, server, thread):
    stream = graph.astream({"messages": build_script(tool_call("book", room="1"), "Done.")}, stream_mode="updates")
    while "act" not in await anext(stream):
        pass
    (row,) = await agent.manager.resources.store.queries.list_latest(1)
    assert (await (await agent.get(row.id)).cancel()).status == "cancelled" and not server.active_resources[thread]
    await stream.aclose()


async def test_approval_without_checkpointer_fails_with_reason(agent):
    run = (await agent.compile().ainvoke(APPROVAL_INPUT))["quiesce"]
    assert "checkpointer" in run["reason"] and run["receipt"]["undone"]


async def test_parallel_nodes_are_separate_runs(agent, server, thread):
    host = StateGraph(MessagesState)
    for name in "ab":
        host.add_node(name, agent.compile()).add_edge(START, name)
    message = {"messages": build_script(tool_call("sleep_for", seconds=0.1), "Rested.")}
    output = await host.compile(InMemorySaver()).ainvoke(message, {"configurable": {"thread_id": thread}})
    assert [message.text for message in output["messages"]].count("Rested.") == 2


async def test_tokens_are_streamed_once(graph):
    chunks = [chunk async for chunk, _ in graph.astream({"messages": "Hi"}, stream_mode="messages")]
    assert "".join(chunk.text for chunk in chunks) == "Hello."
    events = [event async for event in graph.astream_events({"messages": "Hi"})]
    assert "".join(e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream") == "Hello."


async def test_host_history_is_normalized_and_redacted(agent, server):
    unanswered_call = AIMessage("", tool_calls=[{"name": "book", "args": {}, "id": "x"}])
    orphan_result = ToolMessage("stray", tool_call_id="y")
    messages = [
        HumanMessage("Hi"),
        unanswered_call,
        SystemMessage("Be kind."),
        orphan_result,
        HumanMessage("password=hunter2024"),
    ]
    saver = InMemorySaver()
    output = await agent.compile(saver).ainvoke({"messages": messages}, {"configurable": {"thread_id": "t"}})
    assert output["quiesce"]["answer"] == "Hello." and "Be kind." in server.requests[0]["messages"][0]["content"]
    assert "hunter2024" not in json.dumps(server.requests) + repr((saver.storage, saver.writes, saver.blobs))


async def test_user_id_is_read_from_config():
    def get_user_id(call: Call):
        return call.user_id

    graph = Agent(ScriptedModel([call(get_user_id), "Done."]), tools=[get_user_id]).compile()
    assert (await graph.ainvoke({"messages": "Hi"}, {"configurable": {"user_id": "ann"}}))["messages"][2].text == "ann"


@pytest.mark.parametrize(
    "graph_input", [{}, {"messages": []}, {"messages": " "}, {"messages": [{"text": "Hi"}]}, {"message": "Hi"}]
)
async def test_input_without_message_raises_input_error(agent, graph_input):
    with pytest.raises(InputError):
        await agent.compile().ainvoke(graph_input)


@pytest.mark.xdist_group("dev")
async def test_default_graph_writes_and_rolls_back_in_langgraph_dev(dev_server, server, thread):
    url, home = dev_server
    steps = [tool_call("write_file", path=path, content="x = 1") for path in ("out/notes.txt", "run.cfg")]
    async with get_client(url=url, api_key=None) as client:
        assert (
            "messages"
            in (
                await client.assistants.get_schemas(
                    (await client.assistants.search(graph_id="shipped"))[0]["assistant_id"]
                )
            )["input_schema"]["properties"]
        )
        message = {"messages": [{"type": "human", "content": [{"type": "text", "text": build_script(*steps)}]}]}
        parts = client.runs.stream(
            thread, "shipped", input=message, if_not_exists="create", stream_mode=["values", "messages-tuple"]
        )
        final_state = [part.data async for part in parts if part.event == "values"][-1]
        assert final_state["__interrupt__"][0]["value"]["review_configs"][0]["action_name"] == "write_file"
        assert (home.parent / "out/notes.txt").exists()
        output = await client.runs.wait(thread, "shipped", command={"resume": {"cancel": True}})
    assert output["quiesce"]["receipt"]["undone"] and not (home.parent / "out").exists()


async def test_message_sent_with_decision_follows_tool_results(graph, server, thread):
    await graph.ainvoke(APPROVAL_INPUT)
    output = await graph.ainvoke(Command(resume="yes", update={"messages": [HumanMessage("And thanks")]}))
    assert [message.type for message in output["messages"]][-4:] == ["ai", "tool", "human", "ai"]
    assert output["quiesce"]["status"] == "completed" and server.list_actions(thread) == ["book 1", "book vip"]


def test_paused_graph_accepts_sync_state_update(graph, server, thread):
    graph.invoke(APPROVAL_INPUT)
    graph.update_state(graph.config, {"nudges": 0})
    assert "__interrupt__" in graph.invoke(None) and server.list_actions(thread) == ["book 1"]
