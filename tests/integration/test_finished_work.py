"""Routine events, such as an outage or a closed stream, do not roll finished work back."""

import asyncio
import sys
from contextlib import aclosing

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from support import world
from support.checks import run_cli, wait_until
from support.server import build_delta, build_script, encode_sse, tool_call
from support.service import serve_agent

from quiesce import Agent, Limits, ModelSettings, tool
from quiesce.errors import ModelError
from quiesce.policies import outage
from quiesce.testing import ScriptedModel, call
from quiesce.utils.backoff import Backoff

APPROVAL_SCRIPT = build_script(tool_call("book", room="vip"), "Done.")
UNAUTHORIZED_RESPONSE = (401, b'{"error": {"message": "Bad key"}}', {})


def nest_graph(graph, saver=None):
    return StateGraph(MessagesState).add_node("agent", graph).add_edge(START, "agent").compile(saver)


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr(outage, "BACKOFF", Backoff(0.01, 0.1))


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_short_outage_is_retried(status, server, thread, short_backoff):
    async with world.create_agent(model=ModelSettings(max_retries=0)) as agent:
        run = await agent.run(APPROVAL_SCRIPT, thread)
        server.queued_responses += [(status, b"", {})] * 6
        await run.approve()
        assert (await run.wait()).answer == "Done." and server.list_actions(thread) == ["book vip"]
        assert sum(event.type == "retry" for event in run.events) == 6


@pytest.mark.parametrize(
    "reply",
    [
        (503, b"", {}),
        (429, b"", {"Retry-After": "900"}),
        (402, b"", {}),
        (400, b"Your credit balance is too low", {}),
        (400, b"API key expired", {}),
        (404, b"", {}),
    ],
)
async def test_long_outage_suspends_run_across_restart(reply, storage, server, thread, short_backoff):
    async with world.create_agent(model=ModelSettings(max_retries=0), limits=Limits(retry_seconds=0.2)) as agent:
        run = await agent.run(APPROVAL_SCRIPT, thread)
        server.queued_responses += [reply] * 100
        await run.approve()
        assert (await run.wait()).pending[0].kind == "retry"
        request_count = len(server.requests)
        await run.approve()
        assert (await run.wait()).pending[0].kind == "retry" and len(server.requests) == request_count + 1
    server.queued_responses.clear()
    async with world.create_agent() as agent:
        run = await agent.get(run.id)
        assert await run.resume() and (await run.wait()).answer == "Done."
    assert server.list_actions(thread) == ["book vip"]


async def test_outage_fails_run_without_effects_immediately():
    read_tool = tool(lambda: 1, name="read", read_only=True)
    model = ScriptedModel([call(read_tool), ModelError("Down.", outage="transient")])
    assert (await Agent(model, tools=[read_tool]).run("Go")).status == "failed" and len(model.prompts) == 2


async def test_third_party_connection_error_is_retried(short_backoff):
    book = tool(lambda: 1, name="book")
    model = ScriptedModel([call(book), httpx.ConnectError("refused"), "Done."])
    assert (await Agent(model, tools=[book]).run("Go")).answer == "Done."


async def test_cancel_interrupts_retry_backoff(server, thread):
    async with world.create_agent(model=ModelSettings(max_retries=0)) as agent:
        run = await agent.run(APPROVAL_SCRIPT, thread)
        server.queued_responses += [(503, b"", {"Retry-After": "50"})]
        await run.approve()
        await wait_until(lambda: any(event.type == "retry" for event in run.events))
        assert (await asyncio.wait_for(run.cancel(), 10)).receipt.undone


async def test_worker_effects_survive_outage(agent, server, thread):
    run = await agent.run(build_script(tool_call("delegate", tasks=[APPROVAL_SCRIPT]), "All done."), thread)
    server.queued_responses.append(UNAUTHORIZED_RESPONSE)
    await run.approve()
    assert (await run.wait()).pending[0].kind == "retry" and run.pending[0].worker
    await run.approve()
    assert (await run.wait()).answer == "All done." and server.list_actions(thread) == ["book vip"]


async def test_service_retries_outage_automatically(storage, server, thread):
    async with serve_agent(world.create_agent()) as client:
        run_id = await client.start(APPROVAL_SCRIPT, thread)
        await client.wait_until_settled(run_id)
        server.queued_responses += [UNAUTHORIZED_RESPONSE] * 2
        await client.approve(run_id)
        events = await client.events(run_id)
    assert [event["kind"] for event in events if event["type"] == "request"] == ["approval", "retry", "retry"]
    assert events[-1]["status"] == "completed" and server.list_actions(thread) == ["book vip"]


async def test_cli_prints_resume_command_after_outage(agent, server, thread):
    run, options = await agent.run(APPROVAL_SCRIPT, thread), ("--agent", "support.world:agent")
    server.queued_responses.append(UNAUTHORIZED_RESPONSE)
    result = await asyncio.to_thread(run_cli, "approve", run.pending[0].id, *options)
    assert result.returncode == 3 and "is kept" in result.stderr and f"quiesce approve {run.id}-2" in result.stderr
    assert (await asyncio.to_thread(run_cli, "resume", run.id, *options)).stdout == "Done.\n"


@pytest.mark.parametrize("input", [None, {"messages": "Are you back?"}])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_graph_resumes_after_outage(input, is_nested):
    log, book = [], tool(lambda: log.append("book"), name="book")
    book.undo(lambda call: log.append("undo"))
    agent = Agent(ScriptedModel([call(book), ModelError("No key.", outage="rejected"), "Done."]), tools=[book])
    graph = nest_graph(agent.compile(), InMemorySaver()) if is_nested else agent.compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    interrupt = (await graph.ainvoke({"messages": "Go"}, config))["__interrupt__"][0].value
    assert interrupt["action_requests"][0]["kind"] == "retry"
    assert (await graph.ainvoke(input, config))["messages"][-1].text == "Done." and log == ["book"]


async def test_message_continues_run_when_host_node_appends_to_prompt(agent, server, thread):
    host = StateGraph(MessagesState).add_node("agent", agent.compile())
    host.add_node("enrich", lambda state: {"messages": [("system", "Be kind.")]})
    graph = host.add_edge(START, "enrich").add_edge("enrich", "agent").compile(InMemorySaver())
    for text in (build_script(tool_call("book", room="1"), tool_call("book", room="vip")), "Any update?"):
        output = await graph.ainvoke({"messages": text}, {"configurable": {"thread_id": thread}})
    assert output["messages"][-1].text == "Hello." and server.list_actions(thread) == ["book 1"]


@pytest.mark.parametrize("mode", ["updates", "messages", "custom"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_closing_stream_after_answer_completes_run(mode, is_nested, server, thread):
    agent, config = world.create_agent(review=True), {"configurable": {"thread_id": thread}}
    graph = nest_graph(agent.compile(), InMemorySaver()) if is_nested else agent.compile(InMemorySaver())
    input = {
        "messages": build_script(tool_call("book", room="1"), {"stream_with_delay": "It is finished", "pause": 0.05})
    }
    async with aclosing(graph.astream(input, config, stream_mode=mode, subgraphs=True)) as stream:
        async for _, chunk in stream:
            if "finished" in str(chunk) and "script" not in str(chunk):
                break
    run = await (await agent.get((await agent.manager.resources.store.queries.list_latest(1))[0].id)).wait()
    assert (run.status, run.answer, server.list_actions(thread)) == ("completed", "It is finished", ["book 1"])
    server.queued_responses.append((200, encode_sse(build_delta("stop", content="You are welcome.")), {}))
    await graph.ainvoke({"messages": "Thanks"}, config)
    assert str(server.requests[-1]["messages"]).count("It is finished") == 2  # in the script, and as the answer


async def test_closing_agent_after_answer_completes_run(server, thread):
    async with world.create_agent() as agent:
        run = await agent.start(
            build_script(tool_call("book", room="1"), {"stream_with_delay": "It is finished", "pause": 0.05}), thread
        )
        async for event in run:
            if event.type == "text" and "finished" in event.text:
                break
    assert run.status == "completed" and server.list_actions(thread) == ["book 1"]


async def test_exception_that_ends_run_includes_receipt(agent, thread):
    with pytest.raises(GraphRecursionError, match="rolled back: book"):
        await agent.compile().ainvoke(
            {"messages": build_script(tool_call("book", room="1"), "Done.")}, {"recursion_limit": 4}
        )


async def test_next_output_reports_rollback_between_turns(agent, thread):
    graph, config = agent.compile(InMemorySaver()), {"configurable": {"thread_id": thread}}
    await graph.ainvoke({"messages": build_script(tool_call("book", room="1"), tool_call("book", room="vip"))}, config)
    earlier = await (await agent.get((await agent.manager.resources.store.queries.list_latest(1))[0].id)).cancel()
    run = (await graph.ainvoke({"messages": "Hello"}, config))["quiesce"]
    assert run["earlier_runs"][0]["id"] == earlier.id and earlier.id in run["receipt"]["undone"][0]["note"]
    assert "earlier_runs" not in (await graph.ainvoke({"messages": "Hello"}, config))["quiesce"]


async def test_host_with_default_durability_repeats_no_effect(agent, server, thread):
    config = {"configurable": {"thread_id": thread}}
    text = build_script(tool_call("book", room="1"), tool_call("sleep_for", seconds=0.5), "Done.")
    program = f"""
import asyncio
from test_finished_work import *

class SlowSaver(AsyncSqliteSaver):
    async def aput(self, config, checkpoint, metadata, versions):
        await asyncio.sleep(2 if metadata["step"] == 0 and not config["configurable"]["checkpoint_ns"] else 0)
        return await super().aput(config, checkpoint, metadata, versions)

async def main():
    async with SlowSaver.from_conn_string("host.db") as saver:
        await nest_graph(world.create_agent().compile(), saver).ainvoke({{"messages": {text!r}}}, {config})

asyncio.run(main())
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await wait_until(lambda: "note sleeping" in server.list_actions(thread))
    process.kill()
    await process.wait()
    async with AsyncSqliteSaver.from_conn_string("host.db") as saver:
        assert (await nest_graph(agent.compile(), saver).ainvoke(None, config))["messages"][-1].text == "Done."
    assert [action for action in server.list_actions(thread) if "book" in action] == ["book 1"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("host", ["twice nested", "functional", "own thread", "own checkpoints"])
async def test_checkpoint_wait_does_not_deadlock_in_any_host(host, durability, agent):
    inner = agent.compile(InMemorySaver() if host == "own thread" else None)

    async def call_agent(state):
        return await inner.ainvoke(state, {"configurable": {"thread_id": "inner"}} if host == "own thread" else None)

    @entrypoint(checkpointer=InMemorySaver())
    async def workflow(state):
        return await task(call_agent)(state)

    middle = nest_graph(call_agent, True if host == "own checkpoints" else None)
    graph = workflow if host == "functional" else nest_graph(middle, InMemorySaver())
    for _ in range(2):
        invocation = graph.ainvoke({"messages": "Hi"}, {"configurable": {"thread_id": "t"}}, durability=durability)
        assert (await asyncio.wait_for(invocation, 10))["messages"][-1].text == "Hello."
