"""Undo and release hooks, and the cleanup receipt."""

import asyncio
import time

import pytest
from support.checks import wait_until
from support.server import build_script, tool_call

from quiesce import Agent, Call, DecisionError, Declined, Limits, ThreadBusy, ToolError, tool
from quiesce.agent.canary import canary
from quiesce.cancellation import processes
from quiesce.runtime.lifecycle import compensation, receipts
from quiesce.testing import ScriptedModel, assert_stops_clean, call

pytestmark = pytest.mark.usefixtures("storage")

MODEL_ERROR = RuntimeError("outage")


def create_hooked_tool(log, name="hold", *, result="r", **options):
    @tool(name=name, **options)
    def acquire_resource(label: str = ""):
        if isinstance(result, Exception):
            raise result
        return result

    acquire_resource.undo(lambda call: log.append(("undo", name, call.outcome, call.result)))
    acquire_resource.release(lambda call: log.append(("release", name, call.outcome, call.result)))
    return acquire_resource


@pytest.mark.parametrize(
    ("result", "final_reply", "expected"),
    [
        ("r", "Done.", [("release", "hold", "ok", "r")]),
        ("r", MODEL_ERROR, [("undo", "hold", "ok", "r"), ("release", "hold", "ok", "r")]),
        (ToolError("no"), MODEL_ERROR, [("release", "hold", "error", None)]),
        (ConnectionRefusedError(), MODEL_ERROR, [("release", "hold", "error", None)]),
        (KeyError("id"), MODEL_ERROR, [("undo", "hold", "unknown", None), ("release", "hold", "unknown", None)]),
    ],
)
async def test_hooks_run_according_to_call_and_run_outcome(result, final_reply, expected):
    log = []
    async with Agent(
        ScriptedModel([call("hold"), final_reply]), tools=[create_hooked_tool(log, result=result)]
    ) as agent:
        assert (await agent.run("Go")).receipt.clean
    assert log == expected


async def test_commit_prevents_rollback_of_earlier_calls(agent, server, thread):
    steps = (
        tool_call("book", room="1"),
        tool_call("invite", who="Li"),
        tool_call("book", room="2"),
        tool_call("book", room="vip"),
    )
    run = await (await agent.run(build_script(*steps), thread)).cancel()
    assert server.list_actions(thread) == ["book 1", "invite Li", "book 2", "unbook 2"]
    assert [item.note for item in run.receipt.standing] == ["committed by invite"] * 2


async def test_cancel_without_rollback_keeps_effects(agent, server, thread):
    run = await agent.run(
        build_script(tool_call("login"), tool_call("book", room="1"), tool_call("book", room="vip")), thread
    )
    await run.cancel(rollback=False)
    assert server.list_actions(thread) == ["login", "book 1", "unlogin"]
    assert run.receipt.standing[0].note == "kept as asked"


async def test_failing_hook_is_retried_reported_and_recovered():
    log, attempts, is_service_down = [], [], True

    @tool
    def acquire_token(address: str, call: Call):
        (call.workdir / "note").write_text("needed")
        return {"token": "abcdef-123456"}

    @acquire_token.release
    def release_token(call):
        attempts.append((call.args["address"], call.result["token"], (call.workdir / "note").read_text()))
        if is_service_down:
            raise OSError("service down")

    tools = [create_hooked_tool(log), acquire_token]
    async with Agent(
        ScriptedModel([call("hold"), call(acquire_token, address="li@example.com"), "Done."]), tools=tools
    ) as agent:
        run = await agent.run("Go", "t")
        assert (run.status, run.receipt.clean, len(attempts), len(log)) == ("completed", False, 3, 1)
        assert "service down" in run.receipt.leaked[0].note
        assert list((agent.manager.resources.store.home.volume / "work").iterdir())
        with pytest.raises(ThreadBusy, match="leak"):
            await agent.delete_thread("t")
    is_service_down = False
    async with Agent(tools=tools) as agent:
        (run,) = await agent.recover()
        assert (await run.wait()).receipt.clean and (run.status, run.answer) == ("completed", "Done.")
        assert await agent.recover() == []
        assert (await agent.get(run.id)).receipt.clean
    assert attempts[-1] == ("li@example.com", "abcdef-123456", "needed") and len(log) == 1
    assert not list((agent.manager.resources.store.home.volume / "work").iterdir())


async def test_hook_can_time_out_or_decline():
    hanging_tool, declining_tool = tool(lambda: 1, name="hang"), tool(lambda: 1, name="decline")
    hanging_tool.undo(lambda call: time.sleep(30))

    @declining_tool.undo
    def decline_undo(call):
        raise Declined("it has shipped")

    model = ScriptedModel([[call(hanging_tool), call(declining_tool)], MODEL_ERROR])
    async with Agent(model, tools=[hanging_tool, declining_tool], limits=Limits(hook_seconds=0.1)) as agent:
        receipt = (await agent.run("Go")).receipt
    assert receipt.leaked[0].note.startswith(
        "undo failed: timed out after 0.1 s. Fix the cause, then run `quiesce resume"
    )
    assert receipt.standing[0].note == "it has shipped"


async def test_hooks_are_shielded_from_repeated_cancels():
    log, slow_tool = [], tool(lambda: 1, name="slow")

    @slow_tool.undo
    async def undo_slowly(call):
        log.append("started")
        await asyncio.sleep(0.2)
        log.append("finished")

    model = ScriptedModel([call(slow_tool), lambda prompt: asyncio.sleep(30)] * 2)
    agent = Agent(model, tools=[slow_tool])
    for number, coroutine in enumerate([agent.run("Go"), agent.compile().ainvoke({"messages": "Go"})], 1):
        task = asyncio.create_task(coroutine)
        await wait_until(lambda number=number: len(model.prompts) == 2 * number)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0.01)
        assert task.cancelled() and log == ["started", "finished"] * number


async def test_no_call_starts_after_stop():
    log = []
    model = ScriptedModel([[call("first"), call("hold")]])
    async with Agent(model, tools=[tool(lambda: agent.stop(), name="first"), create_hooked_tool(log)]) as agent:
        run = await agent.run("Go")
    assert (run.status, log) == ("cancelled", [])


async def test_closing_agent_cancels_active_runs_and_keeps_waiting_runs(server, thread):
    from support import world

    async with world.create_agent() as agent:
        waiting_run = await agent.run(build_script(tool_call("book", room="vip")))
        active_run = await agent.start(
            build_script(tool_call("book", room="1"), tool_call("sleep_for", seconds=30)), thread
        )
        await wait_until(lambda: "note sleeping" in server.list_actions(thread))
    assert (active_run.status, (await agent.get(waiting_run.id)).status) == ("cancelled", "waiting")
    assert not server.active_resources[thread]


async def test_run_is_cancelled_after_wait_seconds():
    log = []
    tools, limits = [create_hooked_tool(log), create_hooked_tool([], "risky", confirm=True)], Limits(wait_seconds=0.2)
    async with Agent(ScriptedModel([call("hold"), call("risky")]), tools=tools, limits=limits) as agent:
        run = await agent.run("Go")
        await wait_until(lambda: len(log) == 2)
        with pytest.raises(DecisionError, match="late"):
            await run.approve()
        assert ((await run.wait()).status, run.reason) == ("cancelled", "Nobody decided within 0.2 seconds.")


async def test_repeating_call_with_unknown_outcome_requires_approval():
    keys = []

    def pay(amount: int, call: Call):
        keys.append(call.key)
        if len(keys) == 1:
            raise TimeoutError

    async with Agent(ScriptedModel([call(pay, amount=5), call(pay, amount="5"), "Paid."]), tools=[pay]) as agent:
        run = await agent.run("Go")
        assert "may have taken effect" in run.pending[0].why and len(keys) == 1
        await run.approve()
        assert (await run.wait()).status == "completed" and keys[0] == keys[1]


@pytest.mark.sqlite
async def test_canary_passes():
    report = await canary()
    assert report.ok, report.problems


@pytest.mark.parametrize("leak", ["process", "key", "directory", "secret"])
@pytest.mark.sqlite
async def test_canary_detects_injected_leak(leak, monkeypatch):
    if leak == "process":
        monkeypatch.setattr(processes, "reap_tagged_processes", lambda *arguments: [])
    elif leak == "key":
        monkeypatch.setattr(compensation, "list_due_hooks", lambda ledger: [])
        monkeypatch.setattr(receipts, "list_due_hooks", lambda ledger: [])
    elif leak == "directory":
        monkeypatch.setattr("quiesce.runtime.lifecycle.finalization.remove_tree", lambda path: None)
    else:
        monkeypatch.setattr("quiesce.redaction.vault.Vault.store_secret", lambda self, value, origin=None: value)
        monkeypatch.setattr("quiesce.checkpoints.ledger.pack_items", lambda items: repr(items).encode())
    assert leak in " ".join((await canary()).problems)


@pytest.mark.sqlite
async def test_assert_stops_clean_checks_user_tool():
    rooms = []

    @tool(confirm=True)
    def book(room: str):
        rooms.append(room)

    with pytest.raises(AssertionError, match=r"Before the run: \[\]. After it: \['4'\]"):
        await assert_stops_clean(book, {"room": "4"}, observe=lambda: rooms)
    book.undo(lambda call: rooms.remove(call.args["room"]))
    assert (await assert_stops_clean(book, {"room": "5"}, observe=lambda: rooms)).undone
    with pytest.raises(AssertionError, match="call failed"):
        await assert_stops_clean(book, {})
