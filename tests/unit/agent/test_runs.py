"""Run handles, decisions, threads, and concurrent access to a home directory."""

import asyncio
import gc
import json
import sqlite3
import stat
import sys
import weakref

import pytest
from support import world
from support.checks import find_on_disk, wait_until
from support.server import build_script, tool_call

from quiesce import Agent, DecisionError, InputError, StorageError, ThreadBusy, UnknownRun, WrongAgent, tool
from quiesce.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("storage")

TWO_APPROVALS_SCRIPT = build_script(tool_call("book", room="vip1"), tool_call("book", room="vip2"), "Done.")


async def test_events_stream_in_order_and_replay_completely(agent):
    run = await agent.start(build_script(["Let me see. ", tool_call("calculator", expression="1+1")], "It is 2."))
    live_events = [event async for event in run]
    event_types = [event.type for event in live_events if event.type not in ("text", "model_call")]
    assert " ".join(event_types) == "message status status tool_call tool_result deregister status cleanup status"
    assert [e.status for e in live_events if e.type == "status"] == ["planning", "executing", "stopping", "completed"]
    replay = [event async for event in await agent.get(run.id[:8])]
    assert [e.text for e in replay if e.type == "text"] == ["Let me see. ", "It is 2."]
    assert "".join(e.text for e in live_events if e.type == "text") == "Let me see. It is 2."
    assert run.usage.total_tokens == 220


async def test_decision_applies_once_and_not_to_newer_request(agent, server, thread):
    run = await agent.run(TWO_APPROVALS_SCRIPT, thread)
    stale_handle = await agent.get(run.id)
    await run.approve()
    await (await agent.get(run.id)).wait()
    for handle in (stale_handle, run):
        with pytest.raises(DecisionError):
            await handle.approve()
    with pytest.raises(DecisionError, match="already decided"):
        await stale_handle.deny(f"{run.id}-1")
    assert server.list_actions(thread) == ["book vip1"] and run.pending[0].args["room"] == "vip2"
    await run.approve()
    assert (await run.wait()).answer == "Done."


async def test_only_one_concurrent_decision_succeeds(agent, server, thread):
    run = await agent.run(build_script(tool_call("book", room="vip"), "Done."), thread)
    async with world.create_agent() as other_agent:
        handles = [await owner.get(run.id) for owner in (agent, other_agent, agent, other_agent)]
        results = await asyncio.gather(*(handle.approve() for handle in handles), return_exceptions=True)
        await run.wait()
    assert results.count(None) == 1 and server.list_actions(thread) == ["book vip"]


async def test_request_can_be_approved_while_streaming(agent):
    run = await agent.start(TWO_APPROVALS_SCRIPT)
    async for event in run:
        if event.type == "request":
            await run.approve()
    assert run.answer == "Done."


@pytest.mark.parametrize("edit", [{"rom": "4"}, {"delay": "soon"}])
async def test_invalid_edit_leaves_run_waiting(agent, edit):
    run = await agent.run(TWO_APPROVALS_SCRIPT)
    with pytest.raises(DecisionError):
        await run.approve(args=edit)
    assert ((await run.wait()).status, run.pending[0].args["room"]) == ("waiting", "vip1")


async def test_busy_thread_rejects_second_message(agent, server, thread):
    first, second = await asyncio.gather(
        *(agent.start(t, thread) for t in (TWO_APPROVALS_SCRIPT, "Hi")), return_exceptions=True
    )
    assert isinstance(second, ThreadBusy) and first.id in str(second)
    await first.wait()
    with pytest.raises(ThreadBusy, match="waits for a decision"):
        await agent.start("Hi", thread)
    assert len(server.requests) == 1


async def test_other_agent_cannot_approve_cancel_or_resume_run(agent):
    run = await agent.run(TWO_APPROVALS_SCRIPT)
    foreign_handle = await Agent(tools=[world.book]).get(run.id)
    for operation in (foreign_handle.approve, foreign_handle.cancel, foreign_handle.resume):
        with pytest.raises(WrongAgent, match="world"):
            await operation()
    assert (await run.wait()).status == "waiting"


async def test_thread_rejects_other_user(agent):
    await agent.run("Hi", "t", user_id="ann")
    with pytest.raises(InputError, match="another user"):
        await agent.run("Hi", "t", user_id="bo")


async def test_processes_share_home_directory(agent):
    program = """
import asyncio
from support import world
from support.server import build_script, tool_call

async def main():
    async with world.create_agent() as agent:
        runs = await asyncio.gather(*(agent.run(build_script(tool_call("book", room="1"), "Done.")) for _ in range(25)))
        assert {run.status for run in runs} == {"completed"}
asyncio.run(main())
"""
    processes = [await asyncio.create_subprocess_exec(sys.executable, "-c", program) for _ in range(3)]
    assert [await process.wait() for process in processes] == [0] * 3
    assert len(await agent.manager.resources.store.queries.list_latest(100)) == 75


@pytest.mark.sqlite
async def test_locked_database_does_not_block_event_loop(agent):
    connection = sqlite3.connect(agent.home / "quiesce.db", isolation_level=None)
    connection.execute("BEGIN IMMEDIATE")
    run_task = asyncio.create_task(agent.run("Hi"))
    await asyncio.sleep(0.2)
    assert not run_task.done()
    connection.close()
    assert (await run_task).answer == "Hello."


@pytest.mark.parametrize(
    ("text", "message"), [(" \n", "empty"), ("x" * 1_000_001, "over 1,000,000"), (None, "text")], ids=range(3)
)
async def test_invalid_goal_raises_input_error(agent, text, message):
    with pytest.raises(InputError, match=message):
        await agent.start(text)


async def test_unknown_run_id_raises_unknown_run(agent):
    with pytest.raises(UnknownRun, match="quiesce runs"):
        await agent.get("nope")


@pytest.mark.sqlite
async def test_newer_schema_version_is_rejected_and_unmodified(home):
    await Agent(ScriptedModel(["Hi"])).run("Hi")
    with sqlite3.connect(home / "quiesce.db") as connection:
        connection.execute("PRAGMA user_version=99")
        with pytest.raises(StorageError, match="newer version"):
            await Agent(ScriptedModel(["Hi"])).run("Hi")
        assert connection.execute("SELECT count(*) FROM runs").fetchone() == (1,)


async def test_empty_reply_is_retried_up_to_limit():
    assert (await Agent(ScriptedModel(["", " ", "Here."])).run("Hi")).answer == "Here."
    run = await Agent(ScriptedModel(lambda prompt: "")).run("Hi")
    assert (run.status, run.usage.model_calls) == ("failed", 3)


async def test_partial_reply_of_cancelled_run_stays_in_history(agent, server):
    run = await agent.start(build_script({"hang": "The first part is "}), "t")
    async for event in run:
        if event.type == "text":
            await run.cancel()
    await agent.run("Go on", "t")
    assert server.requests[-1]["messages"][2]["content"].startswith("The first part is")


def test_run_sync_preserves_conversation():
    model = ScriptedModel(["One", "Two"])
    agent = Agent(model, instructions="Be brief.")
    assert [agent.run_sync(text, "t").answer for text in "ab"] == ["One", "Two"]
    assert [m.text for m in model.prompts[1][1:]] == ["a", "One", "b"] and "Be brief." in model.prompts[1][0].text


@pytest.mark.sqlite
async def test_storage_grows_linearly_with_step_count(tmp_path):
    async def measure_database_size(step_count):
        read, stop = tool(lambda n: f"{n}" + "x" * 2000, name="read"), tool(lambda: 1, name="stop", confirm=True)
        model = ScriptedModel([*(call(read, n=n) for n in range(step_count)), call(stop)])
        async with Agent(model, tools=[read, stop], home=tmp_path / str(step_count)) as agent:
            assert (await agent.run("Go")).status == "waiting"
        return (agent.home / "quiesce.db").stat().st_size

    assert await measure_database_size(40) < 2.1 * await measure_database_size(20)


async def test_cleanup_keeps_only_conversation_and_masked_audit_trail():
    person = {"mail": "li.lei@example.com", "phone": "13812345678", "card": "4111 1111 1111 1111"}
    lookup = tool(lambda: {**person, "id": "11010519491231002X"}, name="lookup")
    row_counts = {}

    async def count_rows(prompt):
        database = agent.manager.resources.store.db
        for table in ("checkpoints", "journal"):
            row_counts[table] = len(await database.run(lambda db, t=table: db.execute(f"SELECT * FROM {t}").fetchall()))
        return "Found."

    model = ScriptedModel([call(lookup), count_rows, "Yes."])
    async with Agent(model, tools=[lookup]) as agent:
        run = await agent.run("Find li.lei@example.com", "t")
        assert row_counts["checkpoints"] and row_counts["journal"]
        audit_trail = repr((await agent.get(run.id)).events)
        archives = [await agent.archive_thread("t", format) for format in ("markdown", "json")]
        for text in (audit_trail, *archives):
            assert "Found." in text and not any(value in text for value in (*person.values(), "19491231"))
        assert json.loads(archives[1])["runs"][0]["receipt"]["clean"]
        await agent.run("Sure?", "t")
        assert "13812345678" in model.prompts[-1][3].text
        for table in (*agent.manager.resources.store.db.connection.checkpoint_tables, "journal", "secrets"):
            assert not await agent.manager.resources.store.db.run(
                lambda db, t=table: db.execute(f"SELECT * FROM {t}").fetchall()
            )
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (agent.home, *agent.home.rglob("*")))


@pytest.mark.sqlite
async def test_delete_thread_erases_data_immediately(agent, server, thread):
    other_run = await agent.run("Keep me")
    await agent.run("a marked phrase", thread)
    run = await agent.run(
        build_script(tool_call("book", room="a marked phrase"), tool_call("book", room="vip")), thread
    )
    assert find_on_disk(agent.home, "a marked phrase")
    await agent.delete_thread(thread)
    assert not find_on_disk(agent.home, "a marked phrase") and not server.active_resources[thread]
    assert (await agent.get(other_run.id)).answer == "Hello."
    with pytest.raises(UnknownRun):
        await agent.get(run.id)


async def test_thread_is_erased_after_retention_period(server, storage):
    async with world.create_agent(retention_days=0.2 / 86400) as agent:
        run = await agent.run(build_script(tool_call("book", room="vip"), "a marked phrase"))
        assert await agent.manager.resources.store.queries.list_latest(1)
        assert storage == "postgres" or find_on_disk(agent.home, "a marked phrase")
        await run.approve()
        assert (await run.wait()).status == "completed"
        while await agent.manager.resources.store.queries.list_latest(1):
            await asyncio.sleep(0.05)
        await wait_until(lambda: not find_on_disk(agent.home, "a marked phrase"))


def test_sync_decisions_need_no_event_loop(server, thread):
    run = world.create_agent().run_sync(TWO_APPROVALS_SCRIPT, thread).approve_sync()
    assert run.cancel_sync().status == "cancelled" and server.list_actions(thread) == ["book vip1", "unbook vip1"]


async def test_ended_run_is_freed_without_cycle_collector():
    async def block_reply(prompt):
        await asyncio.sleep(60)

    model = ScriptedModel([call(world.calculator, expression="1+1"), "Done.", block_reply])
    async with Agent(model, tools=[world.calculator]) as agent:
        gc.disable()
        try:
            for method_name in ("wait", "cancel"):
                run = await agent.start("Go")
                session = weakref.ref(run.session)
                await wait_until(lambda method_name=method_name: method_name == "wait" or len(model.prompts) == 3)
                await getattr(run, method_name)()
                del run
                await wait_until(lambda session=session: session() is None, 2)
        finally:
            gc.enable()
