"""An unnamed agent serves the runs of its earlier versions, and never those of another agent."""

import asyncio
import logging
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from support import victim, world
from support.checks import run_cli, wait_until
from support.server import build_script, tool_call
from support.service import serve_agent

from quiesce import Agent, WrongAgent, tool

APPROVAL_SCRIPT = build_script(tool_call("book", room="1"), tool_call("book", room="vip"), "Done.")
TOOLS = [world.book, world.sleep_for]
INSTRUCTIONS = "You book meeting rooms. Be brief."
CHANGES = {
    "edited": {"instructions": "You book meeting rooms. Be polite."},
    "tool added": {"tools": [*TOOLS, world.invite]},
    "tool removed": {"tools": [world.book]},
    "both": {"instructions": "You book rooms. Be brief.", "tools": [*TOOLS, world.invite]},
}


def create_agent(**changes):
    return Agent(**{"tools": TOOLS, "instructions": INSTRUCTIONS, **changes})


async def create_waiting_run(thread, **changes):
    async with create_agent(**changes) as agent:
        return await agent.run(APPROVAL_SCRIPT, thread, "ann")


def downgrade_to_format_4(home):
    with closing(sqlite3.connect(home / "quiesce.db")) as db:
        db.executescript("DROP TABLE agents; PRAGMA user_version=4")


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_format_4", [False, True])
async def test_changed_agent_approves_and_cancels_earlier_runs(change, is_format_4, server, thread, home):
    approved, cancelled = await create_waiting_run(f"{thread}-a"), await create_waiting_run(f"{thread}-b")
    if is_format_4:
        downgrade_to_format_4(home)
    async with create_agent(**CHANGES[change]) as agent:
        run = await agent.get(approved.id)
        await run.approve()
        assert (await run.wait()).answer == "Done."
        assert (await (await agent.get(cancelled.id)).cancel()).receipt.undone
    assert server.list_actions(f"{thread}-b") == ["book 1", "unbook 1"]


async def test_changed_agent_recovers_killed_run(storage, server, thread):
    text = build_script(tool_call("book", room="1"), tool_call("sleep_for", seconds=0.5), "Done.")
    program = (
        f"from test_deploys import *; Agent(tools=TOOLS, instructions=INSTRUCTIONS).run_sync({text!r}, {thread!r})"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await wait_until(lambda: "note sleeping" in server.list_actions(thread))
    process.kill()
    await process.wait()
    agent = create_agent(**CHANGES["both"])
    await victim.expire_other_owners(agent)
    (run,) = await agent.recover()
    assert (await run.wait()).answer == "Done." and server.list_actions(thread).count("book 1") == 1


async def test_rolled_back_deploy_cancels_runs_of_both_versions(server, thread):
    first = await create_waiting_run(f"{thread}-a")
    second = await create_waiting_run(f"{thread}-b", instructions="用中文回答，并且替同事预订会议室。")
    async with create_agent() as agent:
        for run in (first, second):
            assert (await (await agent.get(run.id)).cancel()).receipt.clean


async def test_changed_graph_resumes_thread(server, thread):
    saver, config = InMemorySaver(), {"configurable": {"thread_id": thread}}
    async with create_agent() as agent:
        await agent.compile(saver).ainvoke({"messages": APPROVAL_SCRIPT}, config)
    output = await create_agent(**CHANGES["edited"]).compile(saver).ainvoke(Command(resume="yes"), config)
    assert output["quiesce"]["answer"] == "Done." and server.list_actions(thread) == ["book 1", "book vip"]


async def test_changed_service_lists_threads_and_approves_runs(storage, server, thread):
    run = await create_waiting_run(thread)
    async with serve_agent(create_agent(**CHANGES["edited"])) as client:
        assert [row["id"] for row in (await client.request_json("GET", "/threads"))["threads"]] == [thread]
        await client.approve(run.id)
        assert (await client.wait_until_settled(run.id))["answer"] == "Done."
        assert (await client.request_json("GET", "/health"))["unserved_runs"] == 0


async def test_agents_in_one_process_have_distinct_identities(server, thread):
    first, second = create_agent(), create_agent(**CHANGES["edited"])
    run = await second.get((await first.run(APPROVAL_SCRIPT, thread)).id)
    for operation in (run.approve, run.cancel, run.resume):
        with pytest.raises(WrongAgent):
            await operation()


@pytest.mark.parametrize("is_format_4", [False, True])
async def test_two_changed_agents_match_only_their_own_runs(is_format_4, server, thread, home):
    sales = {"instructions": "You sell rooms to guests. Be brief.", "tools": [world.login, world.book]}
    async with create_agent(**sales) as agent:
        selling = await agent.run(build_script(tool_call("login"), tool_call("book", room="vip")), f"{thread}-a")
    booking = await create_waiting_run(f"{thread}-b")
    if is_format_4:
        downgrade_to_format_4(home)
    seller, booker = create_agent(**sales | {"instructions": "You sell rooms. Be brief."}), create_agent()
    with pytest.raises(WrongAgent):
        await (await booker.get(selling.id)).approve()
    with pytest.raises(WrongAgent):
        await (await seller.get(booking.id)).approve()
    assert (await (await seller.get(selling.id)).cancel()).receipt.released


@pytest.mark.parametrize(
    "create_other_agent",
    [
        lambda: create_agent(tools=[world.invite]),
        lambda: create_agent(tools=[world.sleep_for, world.invite]),
        lambda: create_agent(name="named"),
        lambda: Agent(tools=TOOLS, instructions="Answer questions about invoices and refunds."),
        lambda: Agent(tools=[*TOOLS, world.invite], instructions="You handle refunds. Be brief."),
        lambda: Agent.from_config(None, tools=TOOLS),
    ],
)
async def test_different_agent_cannot_resume_run(create_other_agent, server, thread):
    run = await create_waiting_run(thread)
    with pytest.raises(WrongAgent):
        await (await create_other_agent().get(run.id)).approve()


async def test_unserved_run_is_reported_and_cancellable(storage, server, thread, caplog):
    run, same_name_tool = await create_waiting_run(thread), tool(lambda: None, name="book")
    same_name_tool.undo(lambda call: pytest.fail("Another agent's hook ran."))
    with caplog.at_level(logging.WARNING, "quiesce"):
        async with serve_agent(Agent(tools=[same_name_tool], name="other")) as client:
            assert (await client.request_json("GET", "/health"))["unserved_runs"] == 1 and run.id in caplog.text
            decision = {"decisions": [{"id": run.pending[0].id, "type": "approve"}]}
            assert (await client.post(f"/runs/{run.id}/decisions", json=decision)).status_code == 409
            receipt = (await client.request_json("POST", f"/runs/{run.id}/cancel"))["receipt"]
            assert not receipt["clean"] and not receipt["undone"] and "no such hook" in receipt["leaked"][0]["note"]
            assert (await client.wait_until_settled(await client.start("Hi", thread)))["answer"] == "Hello."
    async with create_agent() as agent:
        assert (await (await agent.recover())[0].wait()).receipt.clean and not server.active_resources[thread]


async def test_cli_reports_and_deletes_unserved_run(server, thread):
    run = await create_waiting_run(thread)
    Path("quiesce.yaml").write_text("tools: {enabled: [calculator]}")
    assert f"Run {run.id} is open, and no running agent serves it" in run_cli("doctor").stderr
    result = run_cli("delete", thread, "--force")
    assert result.returncode == 0 and "LEAKED: book" in result.stderr
