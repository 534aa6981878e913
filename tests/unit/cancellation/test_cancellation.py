"""All tasks, threads and processes of a run stop within two seconds of a cancel or a timeout."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import InterpreterPoolExecutor
from pathlib import Path

import pytest
from support.blocking_tools import (
    BLOCKING_TOOLS,
    THROUGH_THE_FORK_SERVER,
    call_after_heartbeat,
    get_tool_name,
    hangs_in_native_code,
    mark_overrun,
    sleeps,
    starts_a_thread,
    write_heartbeat,
)
from support.checks import is_alive, run_cli, wait_until
from support.server import build_script, tool_call

from quiesce import Agent, Call, Limits, tool
from quiesce.cancellation.thread_interrupt import InterruptibleThread
from quiesce.testing import ScriptedModel, call


async def assert_no_activity(seconds=0.15):
    size = Path("beats").stat().st_size
    await asyncio.sleep(seconds)
    assert Path("beats").stat().st_size == size and not Path("overran").exists()
    assert not Path("pids").exists() or not any(is_alive(int(pid)) for pid in Path("pids").read_text().split())


@pytest.mark.parametrize("tool_function", [*BLOCKING_TOOLS, *THROUGH_THE_FORK_SERVER], ids=get_tool_name)
async def test_cancel_stops_tool(tool_function):
    async with Agent(ScriptedModel([call(tool_function)]), tools=[tool_function]) as agent:
        cancel_times = call_after_heartbeat(agent.stop)
        run = await agent.run("Go")
        assert time.monotonic() - cancel_times[0] < 2
        assert (run.status, run.receipt.clean, len(run.receipt.unknown)) == ("cancelled", False, 1)
        assert run.receipt.problems == run.receipt.unknown  # The tool has side effects and no undo hook.
        await assert_no_activity()


async def test_tool_does_not_continue_when_child_thread_is_interrupted_first(monkeypatch):
    arm = InterruptibleThread.arm
    monkeypatch.setattr(InterruptibleThread, "arm", lambda thread, deadline: time.sleep(0.1) or arm(thread, deadline))
    async with Agent(ScriptedModel([call(starts_a_thread)]), tools=[starts_a_thread]) as agent:
        call_after_heartbeat(agent.stop)
        await agent.run("Go")
        await assert_no_activity()


@pytest.mark.parametrize("tool_function", BLOCKING_TOOLS, ids=get_tool_name)
async def test_timeout_stops_tool_and_run_continues(tool_function):
    model = ScriptedModel([call(tool_function), "It timed out."])
    async with Agent(model, tools=[tool(tool_function, timeout=0.3)]) as agent:
        run = await agent.run("Go")
        assert (run.status, len(run.receipt.unknown), run.receipt.problems) == ("completed", 1, run.receipt.unknown)
        assert "timed out after 0.3 s" in model.prompts[-1][-1].text and "unknown" in model.prompts[-1][-1].text
        await assert_no_activity()


def test_process_started_after_cancel_does_not_run_target():
    Path("slow.py").write_text("import pathlib, time\npathlib.Path('beats').touch()\ntime.sleep(3)")
    program = """
import asyncio, multiprocessing, time
from quiesce import Agent
from quiesce.testing import ScriptedModel, call
from support.blocking_tools import call_after_heartbeat, mark_overrun

def start_process():
    multiprocessing.Process(target=mark_overrun).start()

multiprocessing.set_forkserver_preload(["slow"])
agent = Agent(ScriptedModel([call(start_process)]), tools=[start_process])
call_after_heartbeat(agent.stop)
print(asyncio.run(agent.run("Go")).status)
time.sleep(4)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.stdout == "cancelled\n" and not Path("overran").exists(), result.stderr


async def test_tool_can_use_subinterpreters():
    def compute_power():
        with InterpreterPoolExecutor(1) as pool:
            return pool.submit(pow, 2, exp=5).result()

    async with Agent(tools=[compute_power]) as agent:
        assert (await agent.call("compute_power")).data == 32


async def test_isolated_tool_is_stopped_in_native_code():
    isolated = tool(hangs_in_native_code, isolate=True, read_only=True)
    async with Agent(ScriptedModel([call(isolated)]), tools=[isolated]) as agent:
        run = await agent.start("Go")
        await wait_until(Path("beats").exists)
        assert (await run.cancel()).receipt.clean
        await assert_no_activity()


async def test_isolated_tool_propagates_result_and_exception():
    @tool(isolate=True)
    def divide(divisor: int, call: Call) -> list:
        print("noise")
        return [os.getpid(), 6 // divisor, call.workdir.is_dir()]

    async with Agent(tools=[divide]) as agent:
        pid, *rest = (await agent.call("divide", divisor=2)).data
        assert pid != os.getpid() and rest == [3, True]
        assert "ZeroDivisionError" in (await agent.call("divide", divisor=0)).message


async def test_receipt_lists_unstopped_tool():
    reader, writer = os.pipe()

    def block_on_pipe():
        write_heartbeat()
        os.read(reader, 1)
        mark_overrun()

    async with Agent(ScriptedModel([call(block_on_pipe)]), tools=[block_on_pipe]) as agent:
        run = await agent.start("Go")
        await wait_until(Path("beats").exists)
        await asyncio.sleep(0.05)
        await run.cancel()
        assert not run.receipt.clean and run.receipt.unstopped[0].tool == "block_on_pipe"
        os.write(writer, b"x")
        await assert_no_activity()


async def test_cooperative_cancellation_and_finally_clause_both_run():
    exit_paths = []

    def poll_cancelled(call: Call):
        while not call.cancelled:
            write_heartbeat()
            time.sleep(0.01)
        exit_paths.append("cancelled")

    def sleep_with_finally():
        try:
            sleeps()
        finally:
            exit_paths.append("finally")

    tools = [tool(function, read_only=True) for function in (poll_cancelled, sleep_with_finally)]
    async with Agent(ScriptedModel([[call(poll_cancelled), call(sleep_with_finally)]]), tools=tools) as agent:
        run = await agent.start("Go")
        await wait_until(lambda: Path("beats").exists() and Path("beats").stat().st_size > 3)
        await run.cancel()
    assert sorted(exit_paths) == ["cancelled", "finally"]


async def test_cross_process_cancel_does_not_affect_other_runs(agent, server, thread):
    target_run = await agent.start(
        build_script(tool_call("book", room="1"), tool_call("sleep_for", seconds=30)), thread
    )
    other_run = await agent.start(build_script(tool_call("sleep_for", seconds=3), "Fine."))
    await wait_until(lambda: "note sleeping" in server.list_actions(thread))
    result = await asyncio.to_thread(run_cli, "cancel", target_run.id, "--agent", "support.world:agent")
    assert (result.returncode, target_run.status) == (0, "cancelled") and "rolled back: book" in result.stderr
    assert (await other_run.wait()).answer == "Fine."


@pytest.mark.parametrize("is_async", [False, True])
async def test_undo_waits_for_in_flight_request(is_async):
    log = []

    async def handle_connection(reader, writer):
        write_heartbeat()
        await asyncio.sleep(0.4)
        log.append("received")
        writer.close()

    async def send_async(port: int):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            await reader.read()
        finally:
            writer.close()

    def send_blocking(port: int):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.recv(1)

    sender = tool(send_async if is_async else send_blocking)
    sender.undo(lambda call: log.append(f"undo {call.outcome}"))
    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as service:
        model = ScriptedModel([call(sender, port=service.sockets[0].getsockname()[1])])
        async with Agent(model, tools=[sender]) as agent:
            run = await agent.start("Go")
            await wait_until(Path("beats").exists)
            await run.cancel()
    assert log[0] == "received" and log[1].startswith("undo") and run.receipt.clean


async def test_time_limit_stops_tool():
    async with Agent(ScriptedModel([call(sleeps)]), tools=[sleeps], limits=Limits(seconds=0.3)) as agent:
        run = await agent.run("Go")
    assert (run.status, run.reason) == ("failed", "It reached its limit of 0.3 seconds.")


def test_script_exits_without_leaking_threads_or_sockets(server):
    program = """
import asyncio, threading, psutil
from support import world
from support import blocking_tools
from support.server import build_script, tool_call

async def main():
    async with world.create_agent() as agent:
        assert (await agent.run(build_script(tool_call("spawn"), "Done."))).answer == "Done."
        await agent.start(build_script(tool_call("sleep_for", seconds=30)))
        await asyncio.sleep(0.3)

asyncio.run(main())
process = psutil.Process()
for thread in threading.enumerate()[1:]:
    thread.join(0.2)
open_files = [file for file in process.open_files() if "home" in file.path]
print(threading.active_count(), process.net_connections(), process.children(), open_files)
"""
    result = subprocess.run([sys.executable, "-X", "dev", "-c", program], capture_output=True, text=True, timeout=20)
    assert result.stdout == "1 [] [] []\n", result.stderr
    assert "Traceback" not in result.stderr and "unclosed" not in result.stderr.lower()
