"""A cancelled run leaves no orphaned work and does not affect concurrent runs."""

import asyncio
import importlib
import io
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import pytest
from support.checks import is_alive, wait_until
from support.server import build_script, tool_call

from quiesce import Agent, Call, tool
from quiesce.testing import ScriptedModel, call

APPROVAL_TOOL = tool(lambda: None, name="approval", confirm=True)


@pytest.mark.parametrize("style", ["plain", "wait_for", "gather", "aiohttp"])
async def test_undo_waits_for_in_flight_request(style):
    log = []

    async def handle_connection(reader, writer):
        log.append("sent")
        await asyncio.sleep(0.4)
        log.append("applied")
        writer.write(b"HTTP/1.1 204 OK\r\n\r\n")
        writer.close()

    @tool
    async def send_request():
        if style == "aiohttp":
            await session.post(url)
        else:
            request = client.post(url)
            await {
                "plain": lambda awaitable: awaitable,
                "wait_for": lambda awaitable: asyncio.wait_for(awaitable, 9),
                "gather": asyncio.gather,
            }[style](request)
        log.append("continued")

    send_request.undo(lambda call: log.append("undo"))
    service = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{service.sockets[0].getsockname()[1]}"
    async with service, httpx.AsyncClient() as client, aiohttp.ClientSession() as session:
        run = await Agent(ScriptedModel([call(send_request)]), tools=[send_request]).start("Go")
        await wait_until(lambda: log)
        await run.cancel()
    assert log == ["sent", "applied", "undo"]


def run_with_acquire(lock, callback):
    lock.acquire()
    try:
        callback()
    finally:
        lock.release()


def run_with_acquire_timeout(lock, callback):
    if not lock.acquire(True, 9):
        raise TimeoutError
    try:
        callback()
    finally:
        lock.release()


def run_with_indexed_lock(lock, callback):
    locks = {"key": lock}
    is_acquired = locks["key"].acquire(timeout=9)
    if is_acquired:
        try:
            callback()
        finally:
            lock.release()


def run_with_context_manager(lock, callback):
    with next(iter([lock])):
        callback()


@pytest.mark.parametrize(
    "run_locked", [run_with_acquire, run_with_acquire_timeout, run_with_indexed_lock, run_with_context_manager]
)
@pytest.mark.parametrize("kind", [threading.Semaphore, threading.Lock, threading.RLock, threading.Condition])
async def test_cancelling_lock_waiter_does_not_block_next_waiter(kind, run_locked):
    lock, entered = kind(), []

    @tool(timeout=5, read_only=True)
    def wait_for_lock(name: str):
        entered.append(name)
        run_locked(lock, lambda: entered.append(f"{name} in"))

    lock.acquire()
    runs = []
    for name in "ab":
        runs.append(
            await Agent(ScriptedModel([call(wait_for_lock, name=name), "Done."]), tools=[wait_for_lock]).start("Go")
        )
        await wait_until(lambda name=name: name in entered)
        await asyncio.sleep(0.05)
    assert (await runs[0].cancel()).receipt.clean
    lock.release()
    await runs[1].wait()
    assert entered == ["a", "b", "b in"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_interrupting_lock_loop_releases_lock(is_async):
    lock = threading.Lock()

    def spin():
        while True:
            with lock:
                pass

    async def spin_async():
        spin()

    async with Agent(tools=[tool(spin_async if is_async else spin, name="spin", timeout=0.02)]) as agent:
        for _ in range(10):
            assert "timed out" in (await agent.call("spin")).message and lock.acquire(timeout=2)
            lock.release()


async def test_cancel_stops_background_thread_of_installed_tool(tmp_path, monkeypatch):
    (directory := tmp_path / "site-packages").mkdir()
    source = "import threading, time\ndef watch():\n    threading.Thread(target=loop, name='poller').start()\n"
    (directory / "installed.py").write_text(source + "def loop():\n    for _ in range(500): time.sleep(0.02)\n")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.delitem(sys.modules, "installed", raising=False)
    run = await Agent(
        ScriptedModel([call("watch"), call(APPROVAL_TOOL)]),
        tools=[importlib.import_module("installed").watch, APPROVAL_TOOL],
    ).run("Go")
    assert (await run.cancel()).receipt.clean
    await wait_until(lambda: "poller" not in [thread.name for thread in threading.enumerate()], 0.5)


async def test_hook_receives_original_result_object_after_approval():
    stream = io.StringIO()
    opener = tool(lambda: stream, name="opener")
    opener.release(lambda call: call.result.close())
    run = await Agent(ScriptedModel([call(opener), call(APPROVAL_TOOL), "Done."]), tools=[opener, APPROVAL_TOOL]).run(
        "Go"
    )
    await run.approve()
    assert (await run.wait()).receipt.clean and stream.closed


async def test_process_started_by_undo_keeps_running():
    started, halt = [], tool(lambda: None, name="halt")
    halt.undo(lambda call: started.append(subprocess.Popen(["sleep", "30"])))
    await Agent(ScriptedModel([call(halt), RuntimeError()]), tools=[halt]).run("Go")
    with started[0] as service:
        assert is_alive(service.pid)
        service.kill()


async def test_receipt_reports_work_in_shared_process_pool():
    with ProcessPoolExecutor(1) as pool:
        pool.submit(int).result()
        pool_tool = tool(
            lambda: pool.submit(subprocess.run, "touch started; sleep 2.5", shell=True).result(), name="use_pool"
        )
        run = await Agent(ScriptedModel([call(pool_tool)]), tools=[pool_tool]).start("Go")
        await wait_until(Path("started").exists)
        assert "pool of processes" in (await run.cancel()).receipt.unstopped[0].note


async def test_crashed_call_processes_are_killed_before_undo():
    program = """
import subprocess
from quiesce import Agent, tool
from quiesce.testing import ScriptedModel, call
export = tool(lambda: subprocess.run("echo $$ > pid; touch started; sleep 30", shell=True), name="export")
export.undo(print)
Agent(ScriptedModel([call(export)]), tools=[export]).run_sync("Go")
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await wait_until(Path("started").exists)
    process.kill()
    await process.wait()
    liveness, export = [], tool(lambda: None, name="export")
    export.undo(lambda call: liveness.append(is_alive(int(Path("pid").read_text()))))
    agent = Agent(tools=[export])
    await (await agent.get((await agent.manager.resources.store.queries.list_latest(1))[0].id)).cancel()
    assert liveness == [False]


async def test_double_sigint_in_blocking_call_completes_cleanup(server, thread):
    text = build_script(tool_call("book", room="1"), tool_call("sleep_for", seconds=30))
    program = f"""
import time
from support import world
undo = world.book.hooks["undo"]
world.book.undo(lambda call: (time.sleep(0.5), undo(call)))
try:
    world.create_agent().run_sync({text!r}, {thread!r})
except KeyboardInterrupt:
    raise SystemExit(7)
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await wait_until(lambda: "note sleeping" in server.list_actions(thread))
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        await asyncio.sleep(0.1)
    assert await process.wait() == 7 and not server.active_resources[thread]


async def test_failed_retry_keeps_idempotency_key_of_unknown_outcome():
    keys, errors = [], [TimeoutError(), ValueError()]

    @tool(idempotent=True, retries=0)
    def pay(call: Call):
        keys.append(call.key)
        if errors:
            raise errors.pop(0)

    await Agent(ScriptedModel([call(pay)] * 3 + ["Paid."]), tools=[pay]).run("Go")
    assert len(keys) == 3 and len(set(keys)) == 1
