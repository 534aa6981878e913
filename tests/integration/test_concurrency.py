"""Cancel latency and memory use of a server under load. `benchmarks.load` measures the timings."""

import asyncio
import platform
import socket
import threading
import time
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest
from support.checks import wait_until
from support.server import build_script, tool_call
from support.service import Client, serve_agent

from quiesce import Agent
from quiesce.server.service import gc_tuning
from quiesce.server.service.service import REQUESTS_PER_ITERATION
from quiesce.testing import ScriptedModel
from quiesce.utils import throttle

MEMORY_AGENT_SOURCE = '''
import gc
from quiesce import Agent, tool
from support import world

@tool(read_only=True)
async def count_garbage():
    gc.collect()
    gc.unfreeze()
    return gc.collect()

live_blocks = []

@tool(read_only=True)
async def fragment_heap():
    """Allocate 200 MB and free all but every 100th block."""
    live_blocks.extend([b"x" * size for size in [20_000] * 10_000][::100])
    return len(live_blocks)

agent = Agent(tools=[*world.TOOLS, count_garbage, fragment_heap])
'''


async def test_runs_and_connections_are_freed_under_load_without_full_gc(launch):
    async def count_garbage():
        events = await client.events(await client.start(build_script(tool_call("count_garbage"), "Done.")))
        return next(event["data"] for event in events if event["type"] == "tool_result")

    async def generate_traffic():
        async with Client(process.url) as other, AsyncExitStack() as stack:
            connections = [
                socket.create_connection(("127.0.0.1", process.port)) for _ in range(throttle.BUSY_THRESHOLD)
            ]
            for connection in map(stack.enter_context, connections):
                connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert connection.recv(12) == b"HTTP/1.1 200"  # the rest is unread, so closing resets it
            id = await other.start(build_script(tool_call("book", room="1"), {"hang": "Let me see"}))
            await stack.enter_async_context(other.stream("GET", f"/runs/{id}/events"))
            await other.events(
                await other.start(build_script(tool_call("sleep_for", seconds=3 * gc_tuning.COLLECT_SECONDS), "Done."))
            )
        assert (await client.request_json("POST", f"/runs/{id}/cancel"))["status"] == "cancelled"

    Path("memory_agent.py").write_text(MEMORY_AGENT_SOURCE)
    Path("quiesce.yaml").write_text("service: {canary_seconds: 0}")  # a finished canary leaves garbage
    process = await launch(agent="memory_agent:agent").wait_until_ready()
    async with Client(process.url) as client:
        for _ in range(2):  # the first iteration triggers lazy imports
            await generate_traffic()
            garbage_count = await count_garbage()
    assert garbage_count == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="malloc_trim requires glibc")
async def test_fragmented_free_memory_is_returned_to_os(launch):
    Path("memory_agent.py").write_text(MEMORY_AGENT_SOURCE)
    process = await launch(agent="memory_agent:agent").wait_until_ready()
    get_memory_info = psutil.Process(process.pid).memory_info
    initial_rss = get_memory_info().rss
    async with Client(process.url) as client:
        events = await client.events(await client.start(build_script(tool_call("fragment_heap"), "Done.")))
    assert [event["data"] for event in events if event["type"] == "tool_result"] == [100]
    await wait_until(lambda: get_memory_info().rss < initial_rss + 60e6, 3 * gc_tuning.TRIM_SECONDS)


async def test_event_loop_is_throttled_while_database_lags(monkeypatch):
    monkeypatch.setattr(throttle, "YIELD_SECONDS", 3600)
    with throttle.prioritize_thread(time.monotonic() + 3600):
        await asyncio.gather(*(throttle.wait_for_throttle(100) for _ in range(10)))
    async with Agent(ScriptedModel("Hi")) as agent:
        started, resume = threading.Event(), threading.Event()
        agent.manager.resources.store.db.submit(
            lambda db: (time.sleep(throttle.MAX_JOB_DELAY_SECONDS), started.set(), resume.wait(10))
        )
        await wait_until(started.is_set)
        waiters = [asyncio.create_task(throttle.wait_for_throttle(100)) for _ in range(10)]
        for _ in range(100):
            await asyncio.sleep(0)
        resume.set()
    assert sum(waiter.done() for waiter in waiters) == throttle.WAITERS_PER_ITERATION


async def test_health_and_cancel_bypass_request_semaphore(agent):
    async with serve_agent(agent) as client:
        id = await client.start(build_script({"hang": "Let me see"}))
        for _ in range(REQUESTS_PER_ITERATION):
            await client.app.service.request_semaphore.acquire()
        listing = asyncio.create_task(client.request_json("GET", "/runs"))
        assert (await client.request_json("GET", "/health"))["status"] == "ok"
        assert (await client.request_json("POST", f"/runs/{id}/cancel"))["status"] == "cancelled" and not listing.done()
        client.app.service.request_semaphore.release()
        assert [run["id"] for run in (await listing)["runs"]] == [id]
