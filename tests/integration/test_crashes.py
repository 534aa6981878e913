"""Real processes, killed at every failpoint, against a service that logs side effects."""

import asyncio
import itertools
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from support import victim, world
from support.checks import COMMAND, assert_settled, find_on_disk, is_alive, run_cli, wait_until
from support.server import build_script, tool_call

from quiesce import Agent, Call, QuiesceError, ThreadBusy, tool
from quiesce.testing import ScriptedModel, call
from quiesce.utils import failpoints

TASK_STEPS = tool_call("login"), tool_call("book", room="vip"), tool_call("watch", page="p", token="$secret")
AGENT_OPTIONS = "--agent", "support.world:agent"


async def get_only_run(agent, thread):
    (row,) = await agent.manager.resources.store.queries.list_latest(2, thread)
    return await agent.get(row.id)


@pytest.fixture(params=["recover", "cancel", "recover on postgres"])
def recovery_mode(request):
    if request.param.endswith("postgres"):
        request.getfixturevalue("database")
    return request.param.split()[0]


@pytest.mark.parametrize("point", failpoints.POINTS)
async def test_kill_at_any_failpoint_causes_no_duplicate_or_leak(
    point, recovery_mode, agent, server, thread, instant_settling
):
    kill_count = 0
    for last_step in ("Done.", tool_call("book", room="vip-last")):
        for occurrence in itertools.count(1):
            name = f"{thread}-{kill_count}-{occurrence}"
            if (
                await victim.wait_for_exit(
                    victim.start_process(build_script(*TASK_STEPS, last_step), name, point=point, occurrence=occurrence)
                )
                == 0
            ):
                break
            kill_count += 1
            await victim.expire_other_owners(agent)
            run = await get_only_run(agent, name)
            if recovery_mode == "recover":
                await agent.recover()
                while (await run.wait()).status == "waiting" and run.pending[0].args["room"] == "vip":
                    await run.approve()
                assert last_step != "Done." or run.status == "completed"
            await run.cancel()
            actions = server.list_actions(name)
            assert_settled(run)
            assert len(set(actions)) == len(actions)
            expected_held = [("book", "vip")] if run.status == "completed" and "book vip" in actions else []
            assert list(server.active_resources[name].values()) == expected_held
            assert (await agent.run("Still there?", name)).status == "completed"
    assert kill_count and not server.duplicate_actions and not await agent.recover()
    assert not list((agent.manager.resources.store.home.volume / "work").iterdir()) and not find_on_disk(
        agent.home.parent, world.TOKEN
    )


async def test_recovery_marks_in_flight_effect_unknown_and_reruns_read(agent, server, thread):
    for step, is_rerun in ((tool_call("book", room="1", delay=30), False), (tool_call("sleep_for", seconds=0.5), True)):
        name = f"{thread}-{is_rerun}"
        process = victim.start_process(build_script(step, "Done."), name)
        await wait_until(lambda name=name: server.list_actions(name))
        assert await agent.recover() == []  # the owner process is still running
        process.kill()
        await victim.wait_for_exit(process)
        with pytest.raises(QuiesceError, match="died"):
            await (await get_only_run(agent, name)).wait()
        with pytest.raises(ThreadBusy, match="Resume or cancel"):
            await agent.start("Hello", name)
        (run,) = await agent.recover()
        assert (await run.wait()).status == "completed"
        assert server.list_actions(name) == (["note sleeping"] * 2 + ["note slept"] if is_rerun else ["book 1"])
        assert ("unknown" in server.requests[-1]["messages"][3]["content"]) != is_rerun


async def test_concurrent_recoveries_claim_run_once(storage, agent, server, thread):
    await victim.wait_for_exit(
        victim.start_process(build_script(tool_call("book", room="1"), "Done."), thread, point="act", occurrence=1)
    )
    await victim.expire_other_owners(agent)
    async with world.create_agent() as other_agent:
        (run,) = itertools.chain(*await asyncio.gather(agent.recover(), other_agent.recover()))
        await run.wait()
    assert server.list_actions(thread) == ["book 1"]


async def test_cli_reports_crashed_run_and_reaps_orphans(server, thread, home):
    process = victim.start_process(
        build_script(tool_call("spawn"), tool_call("book", room="1"), "Done."), thread, point="think", occurrence=2
    )
    await wait_until(lambda: process.exitcode is not None or len(server.list_actions(thread)) == 2)
    orphan_pid = int(server.list_actions(thread)[0].split()[-1])
    await wait_until(lambda: not is_alive(process.pid))
    listing = run_cli("runs", *AGENT_OPTIONS)
    run_id = listing.stdout.splitlines()[1].split()[0]
    assert is_alive(orphan_pid) and "crashed" in listing.stdout and f"quiesce resume {run_id}" in listing.stderr
    assert list((home / "work").iterdir())
    assert run_cli("resume", run_id, *AGENT_OPTIONS).stdout == "Done.\n"
    assert not is_alive(orphan_pid) and not list((home / "work").iterdir())


@pytest.mark.parametrize("entry_point", ["command", "script"])
async def test_sigterm_cancels_run_gracefully(entry_point, agent, server, thread):
    text = build_script(tool_call("login"), tool_call("book", room="1"), tool_call("sleep_for", seconds=30))
    program = f"from support import world; world.create_agent().run_sync({text!r}, {thread!r}); print('continued')"
    command = (
        [*COMMAND, "run", text, "--thread", thread, *AGENT_OPTIONS]
        if entry_point == "command"
        else [sys.executable, "-c", program]
    )
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    await wait_until(lambda: "note sleeping" in server.list_actions(thread))
    process.terminate()
    assert (await process.communicate())[0] == b""
    assert process.returncode == (130 if entry_point == "command" else -signal.SIGTERM)
    assert (await get_only_run(agent, thread)).status == "cancelled" and not server.active_resources[thread]


@pytest.mark.parametrize("next_action", ["resume", "message", "recover"])
async def test_run_is_recovered_after_host_process_is_killed(next_action, agent, server, thread):
    config = {"configurable": {"thread_id": thread}}
    text = build_script(tool_call("book", room="1"), tool_call("book", room="2", delay=30), "Done.")
    program = f"""
from langgraph.checkpoint.sqlite import SqliteSaver
from support import world
with SqliteSaver.from_conn_string("host.db") as saver:
    world.create_agent().compile(saver).invoke({{"messages": {text!r}}}, {config})
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await wait_until(lambda: len(server.list_actions(thread)) == 2)
    process.kill()
    await process.wait()
    if next_action == "recover":
        await (await agent.recover())[0].wait()
    async with AsyncSqliteSaver.from_conn_string("host.db") as saver:
        output = await agent.compile(saver).ainvoke({"messages": "Hi"} if next_action == "message" else None, config)
    assert output["quiesce"]["status"] == ("failed" if next_action == "recover" else "completed")
    if next_action == "message":
        assert [item["args"]["room"] for item in output["quiesce"]["receipt"]["undone"]] == ["1"]
        assert output["quiesce"]["earlier_runs"][0]["receipt"]["leaked"][0]["args"]["room"] == "2"
    assert server.list_actions(thread) == [
        "book 1",
        "book 2",
        *([] if next_action == "resume" else ["unbook 2", "unbook 1"]),
    ]


async def test_full_disk_fails_run_without_corruption(agent, server, thread):
    earlier = await agent.run("Hi", thread)
    program = f"""
import os, resource
from quiesce import Agent, tool
from support import world

@tool
def fill_disk():
    size = os.path.getsize(os.environ["QUIESCE_HOME"] + "/quiesce.db-wal")
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    return "x" * 1_000_000

text = {build_script(tool_call("book", room="1"), tool_call("fill_disk"), tool_call("book", room="2"), "Done.")!r}
run = Agent(tools=[*world.TOOLS, fill_disk], name="world").run_sync(text, {thread!r})
print(run.status, run.reason)
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=subprocess.PIPE)
    output = (await process.communicate())[0].decode()
    assert output.startswith("failed Can't use the home: ") and "Free some disk space" in output
    (run,) = await agent.recover()
    assert (await run.wait()).status == "failed" and server.list_actions(thread) == ["book 1", "unbook 1"]
    assert await agent.manager.resources.store.db.run(lambda db: db.execute("PRAGMA integrity_check").fetchall()) == [
        ("ok",)
    ]
    assert (await agent.get(earlier.id)).answer == (await agent.run("Hi", thread)).answer == "Hello."


async def test_concurrent_calls_share_fsyncs_and_are_durable_before_execution(home, monkeypatch):
    synced_keys, run_count = [], 40

    def record_slow_fsync(descriptor):
        with closing(sqlite3.connect(home / "quiesce.db")) as other:
            events = [json.loads(event) for (event,) in other.execute("SELECT event FROM journal")]
        time.sleep(0.2)
        synced_keys.append({event["key"] for event in events if event["type"] == "tool_call"})

    @tool
    def check_synced(call: Call):
        return any(call.key in keys for keys in synced_keys)

    model = ScriptedModel(lambda prompt: "Sent." if prompt[-1].type == "tool" else call(check_synced))
    async with Agent(model, tools=[check_synced]) as agent:
        await agent.run("Hi")  # so that the home exists
        monkeypatch.setattr(os, "fsync", record_slow_fsync)
        runs = await asyncio.gather(*(agent.run("Go") for _ in range(run_count)))
    assert [event.data for run in runs for event in run.events if event.type == "tool_result"] == [True] * run_count
    assert len(synced_keys) <= run_count / 2
