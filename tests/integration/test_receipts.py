"""A clean receipt has no unresolved outcomes, and a receipt is updated when an unknown outcome is resolved."""

import asyncio
import collections
import contextvars
import enum
import itertools
import math
import sqlite3
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import psycopg
import pytest
import requests
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.runtime import get_runtime
from langgraph.types import Command
from support.checks import wait_until
from support.slow_service import SlowService

from quiesce import Agent, Call, ConfigError, Limits, ToolError, ToolResult, tool
from quiesce.checkpoints import ledger
from quiesce.runtime.lifecycle import receipts
from quiesce.testing import ScriptedModel, call
from quiesce.tools.builtin import api_tools

MODEL_FAILURE = RuntimeError("The script fails the run.")
APPROVAL_TOOL = tool(lambda: None, name="approval", confirm=True)
SHORT_SETTLEMENT = Limits(settle_seconds=0.2)


@pytest.fixture
def service():
    with SlowService() as service:
        yield service


def create_booking_tool(kind, url, delay, timeout=30):
    address = f"{url}/bookings?delay={delay}"

    def post_booking(call: Call):
        timeout = 0.3 if kind == "client timeout" else None
        requests.post(address, headers={"Idempotency-Key": call.key}, timeout=timeout).raise_for_status()

    async def post_booking_async(call: Call):
        async with httpx.AsyncClient() as client:
            await client.post(address, headers={"Idempotency-Key": call.key})

    def post_in_process(call: Call):
        code = f"import requests; requests.post({address!r}, headers={{'Idempotency-Key': {call.key!r}}})"
        subprocess.run([sys.executable, "-c", code])

    if kind == "api":
        operations = {
            "book": {"method": "POST", "path": f"/bookings?delay={delay}", "undo": "unbook", "confirm": False},
            "unbook": {"method": "DELETE", "path": "/bookings/{id}", "hidden": True},
        }
        return api_tools("hotel", base_url=url, operations=operations)[0]
    book = tool(
        {"async": post_booking_async, "process": post_in_process}.get(kind, post_booking), name="book", timeout=timeout
    )
    book.undo(lambda call: requests.delete(f"{url}/bookings/{call.key}"))
    return book


@pytest.mark.parametrize("kind", ["sync", "async", "api", "client timeout", "process"])
async def test_request_applied_after_cancel_is_rolled_back(kind, service, storage):
    book = create_booking_tool(kind, service.url, 2.5, timeout=8 if kind == "process" else 4.5)
    async with Agent(ScriptedModel([call(book)]), tools=[book], limits=SHORT_SETTLEMENT) as agent:
        run = await agent.start("Go")
        await wait_until(lambda: service.log)
        await run.cancel()
        assert "applied" not in service.log and not run.receipt.clean and not run.receipt.undone
        assert f"quiesce resume {run.id}" in run.receipt.leaked[0].note
        await wait_until(lambda: run.receipt.clean)
        assert service.log[-2:] == ["applied", "deleted"] and not service.bookings
        stored = await agent.get(run.id)
        assert stored.receipt == run.receipt and len(stored.receipt.undone) == 1 and await agent.recover() == []


def test_run_sync_receipt_is_updated_after_settlement(service):
    book = create_booking_tool("client timeout", service.url, 0.6, timeout=1)
    run = Agent(ScriptedModel([call(book), MODEL_FAILURE]), tools=[book], limits=SHORT_SETTLEMENT).run_sync("Go")
    assert not run.receipt.clean
    asyncio.run(wait_until(lambda: run.receipt.clean))
    assert service.log == ["received", "not found", "applied", "deleted"]


@pytest.mark.parametrize("is_killed", [False, True])
async def test_pending_hook_runs_after_restart(is_killed, service):
    program = f"""
from test_receipts import *
book = create_booking_tool({"sync" if is_killed else "client timeout"!r}, {service.url!r}, 2.5, timeout=3.5)
Agent(ScriptedModel([call(book), MODEL_FAILURE]), tools=[book], limits=SHORT_SETTLEMENT).run_sync("Go")
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await wait_until(lambda: service.log)
    if is_killed:
        process.kill()
    await process.wait()
    async with Agent(tools=[create_booking_tool("sync", service.url, 0)], limits=SHORT_SETTLEMENT) as agent:
        run = await (await agent.get((await agent.manager.resources.store.queries.list_latest(1))[0].id)).cancel()
        assert not run.receipt.clean or not service.bookings
        await wait_until(lambda: "deleted" in service.log)
        await wait_until(lambda: not agent.manager.resources.runs.settlements)
        assert (await run.wait()).receipt.clean and not service.bookings


@pytest.mark.parametrize("point", ["hook.returned", "hook.recorded", "ledger.walked"])
async def test_settlement_resumes_after_crash_during_settlement(point, service):
    program = f"""
import os
from test_receipts import *
from quiesce.utils import failpoints
book = create_booking_tool("client timeout", {service.url!r}, 0.6, timeout=2)
Agent(ScriptedModel([call(book), MODEL_FAILURE]), tools=[book], limits=SHORT_SETTLEMENT).run_sync("Go")
failpoints.listener = lambda name: name == {point!r} and os._exit(9)
asyncio.run(asyncio.sleep(20))
"""
    assert await (await asyncio.create_subprocess_exec(sys.executable, "-c", program)).wait() == 9
    async with Agent(tools=[create_booking_tool("sync", service.url, 0)], limits=SHORT_SETTLEMENT) as agent:
        run = await agent.get((await agent.manager.resources.store.queries.list_latest(1))[0].id)
        await wait_until(lambda: not agent.manager.resources.runs.settlements)
        assert (await run.wait()).receipt.clean and not service.bookings


async def test_other_agent_does_not_recover_run_with_call_in_flight(service):
    book = create_booking_tool("sync", service.url, 3, timeout=0.3)
    async with Agent(ScriptedModel([call(book), MODEL_FAILURE]), tools=[book], limits=SHORT_SETTLEMENT) as agent:
        run = await agent.run("Go")
        async with Agent(tools=[book]) as other:
            assert await other.recover() == [] and not (await other.get(run.id)).receipt.clean
        await wait_until(lambda: run.receipt.clean)
    assert "applied" in service.log and not service.bookings


async def test_insert_blocked_on_lock_is_undone_after_commit(postgres):
    url, deleted_rows = postgres.create(), []
    postgres.execute_sql("CREATE TABLE public.rooms (id int PRIMARY KEY)", url)

    @tool
    def book():
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("INSERT INTO rooms VALUES (1)")

    book.undo(lambda call: deleted_rows.extend(postgres.execute_sql("DELETE FROM rooms RETURNING id", url)))
    async with Agent(ScriptedModel([call(book)]), tools=[book], limits=SHORT_SETTLEMENT) as agent:
        with psycopg.connect(url) as blocker:
            blocker.execute("INSERT INTO rooms VALUES (1)")
            run = await agent.start("Go")
            await wait_until(lambda: postgres.execute_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            assert (await run.cancel()).receipt.unstopped
            blocker.rollback()
        await wait_until(lambda: run.receipt.clean)
    assert deleted_rows == [(1,)] and postgres.execute_sql("TABLE rooms", url) == []


def create_http_error(status, method="POST"):
    return requests.HTTPError(
        response=SimpleNamespace(status_code=status, headers={}, request=SimpleNamespace(method=method))
    )


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyError("id"), "unknown"),
        (SystemExit(1), "unknown"),
        (create_http_error(500), "unknown"),
        (type("EmptyDataError", (ValueError,), {})(), "unknown"),
        (create_http_error(404, "GET"), "unknown"),
        (ToolError("No rooms."), "error"),
        (create_http_error(409), "error"),
        (create_http_error(503), "error"),
        (sqlite3.IntegrityError(), "error"),
        (ConnectionRefusedError(), "error"),
    ],
    ids=repr,
)
async def test_only_definite_errors_skip_undo(error, outcome):
    undone = []

    @tool
    def book():
        raise error

    book.undo(lambda call: undone.append(call.outcome))
    run = await Agent(ScriptedModel([call(book), call(book), MODEL_FAILURE]), tools=[book]).run("Go")
    assert run.status == ("waiting" if outcome == "unknown" else "failed")
    assert (await run.cancel()).receipt.clean and undone == (["unknown"] if outcome == "unknown" else [])


async def test_repeat_of_unknown_call_is_rejected_without_approver():
    bookings = []
    book = tool(lambda: bookings.append(1) or {}["id"], name="book")
    output = (
        await Agent(ScriptedModel([call(book), call(book), "Not sure."]), tools=[book])
        .compile()
        .ainvoke({"messages": "Go"})
    )
    receipt = output["quiesce"]["receipt"]
    assert bookings == [1] and "nobody can approve" in output["messages"][-2].text
    assert not receipt["clean"] and "Check the service" in receipt["unknown"][0]["note"]


async def test_successful_idempotent_repeat_resolves_unknown_outcome():
    errors = [KeyError()]

    @tool(idempotent=True)
    def pay():
        if errors:
            raise errors.pop()

    receipt = (await Agent(ScriptedModel([call(pay), call(pay), "Paid."]), tools=[pay]).run("Go")).receipt
    assert receipt.clean and len(receipt.standing) == 1


async def test_result_after_killed_subprocess_is_unknown():
    export = tool(lambda: subprocess.run(["sleep", "30"]).returncode, name="export", timeout=0.2)
    receipt = (await Agent(ScriptedModel([call(export), "Done."]), tools=[export]).run("Go")).receipt
    assert receipt.unknown and not receipt.standing and "(sleep)" in receipt.stopped[0].note


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


class ExitOnStr:
    def __str__(self):
        raise SystemExit


def create_shared_tree():
    tree = []
    for _ in range(45):
        tree = [tree, tree]
    return tree


UNSERIALIZABLE_RESULTS = {
    "long integer": lambda: math.factorial(2000),
    "huge integer": lambda: 1 << 10**7,
    "integer key": lambda: {10**5000: 1},
    "integer in a deque": lambda: collections.deque([10**5000, itertools.count()]),
    "integer in an enum": lambda: enum.Enum("Big", {"A": 10**5000}).A,
    "surrogate": lambda: {"\ud800": "\udc00\0"},
    "unprintable": UnprintableError,
    "exiting": ExitOnStr,
    "shared tree": create_shared_tree,
    "unprintable message": lambda: ToolResult("error", ExitOnStr(), {"code": 10**5000}),
    "unprintable error": lambda: (_ for _ in ()).throw(UnprintableError()),
    "long integer error": lambda: {}[10**5000],
}


@pytest.mark.parametrize("name", UNSERIALIZABLE_RESULTS)
@pytest.mark.parametrize("last_reply", ["Done.", MODEL_FAILURE], ids=["completed", "failed"])
async def test_unserializable_result_does_not_block_finalization(name, last_reply):
    result_tool = tool(lambda: UNSERIALIZABLE_RESULTS[name](), name="get_result")
    result_tool.undo(lambda call: setattr(call, "note", ExitOnStr()))
    async with Agent(
        ScriptedModel([call(result_tool), last_reply, last_reply, last_reply]), tools=[result_tool], review=False
    ) as agent:
        run = await asyncio.wait_for(agent.run("Go"), 20)
        assert (await agent.get(run.id)).status == ("failed" if last_reply is MODEL_FAILURE else "completed")


async def test_long_integer_result_is_not_truncated():
    async with Agent(tools=[tool(lambda: math.factorial(2000), name="compute")]) as agent:
        digits = (await agent.call("compute")).data
    assert len(digits) == 5736 and digits.startswith("33162750924506332411")


def test_format_4_long_integer_is_decoded():
    event = ledger.decode_event(
        b'{"type": "tool_result", "id": "a", "tool": "b", "outcome": "ok", "data": %s}' % (b"9" * 5000)
    )
    assert event.data == "9" * 5000


async def test_finalization_error_is_raised_and_cancel_can_be_retried(monkeypatch):
    async with Agent(ScriptedModel([call(APPROVAL_TOOL)]), tools=[APPROVAL_TOOL]) as agent:
        run = await agent.run("Go")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(receipts, "build_receipt", lambda *arguments: 1 / 0)
            await run.cancel()
        assert (await run.cancel()).receipt.clean


tenant = contextvars.ContextVar("tenant", default=None)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("ending", ["expiry", "cancel"])
async def test_hook_never_gets_context_of_another_request(ending, is_restarted):
    contexts, book = [], tool(lambda: None, name="book")
    book.undo(lambda call: contexts.append((tenant.get(), get_runtime().context)))

    def create_agent():
        model = ScriptedModel(lambda prompt: call(APPROVAL_TOOL) if prompt[-1].type == "tool" else call(book))
        return Agent(model, tools=[book, APPROVAL_TOOL], limits=Limits(wait_seconds=0.3 if ending == "expiry" else 60))

    agent = create_agent()
    tenant.set("a")
    run = await agent.run("Go")
    agent = create_agent() if is_restarted else agent
    tenant.set("b")
    await asyncio.sleep(0.35)
    await (await agent.get(run.id)).cancel()
    assert contexts == [(None if is_restarted else "a", None)]


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_hook_gets_host_runtime_context(is_restarted):
    contexts, book, saver = [], tool(lambda: None, name="book"), InMemorySaver()
    book.undo(lambda call: contexts.append(get_runtime().context))
    config, model = {"configurable": {"thread_id": "t"}}, ScriptedModel([call(book), call(APPROVAL_TOOL)])
    graph = Agent(model, tools=[book, APPROVAL_TOOL]).compile(saver)
    await graph.ainvoke({"messages": "Go"}, config, context={"tenant": "a"})
    graph = Agent(model, tools=[book, APPROVAL_TOOL]).compile(saver) if is_restarted else graph
    await graph.ainvoke(Command(resume={"cancel": True}), config, context={"tenant": "a"})
    assert contexts == [{"tenant": "a"}]


async def test_on_failure_keep_skips_undo():
    log, book = [], tool(lambda: time.sleep(0), name="book")
    book.undo(lambda call: log.append("undo"))
    book.release(lambda call: log.append("release"))
    agent = Agent(
        ScriptedModel([call(book), MODEL_FAILURE, call(book), call(APPROVAL_TOOL)]),
        tools=[book, APPROVAL_TOOL],
        on_failure="keep",
    )
    run = await agent.run("Go")
    assert (run.status, log, run.receipt.standing[0].note) == ("failed", ["release"], "kept as asked")
    await (await agent.run("Go")).cancel()
    assert log == ["release", "undo", "release"]
    with pytest.raises(ConfigError, match="on_failure"):
        Agent(on_failure="ignore")


async def test_single_call_error_reports_rollback():
    book = tool(lambda: {}["id"], name="book")
    book.undo(lambda call: None)
    assert "rolled back: book()" in (await Agent(tools=[book]).call("book")).message


async def test_idempotent_retry_keeps_timed_out_request_pending():
    errors = [TimeoutError()]

    @tool(idempotent=True, timeout=1)
    def book():
        if errors:
            raise errors.pop()

    book.undo(lambda call: None)
    run = await Agent(ScriptedModel([call(book), MODEL_FAILURE]), tools=[book], limits=SHORT_SETTLEMENT).run("Go")
    assert "may still land" in run.receipt.leaked[0].note
    await wait_until(lambda: run.receipt.clean)


async def test_late_undo_preserves_effect_of_later_run():
    rooms, errors = set(), [TimeoutError()]

    @tool(timeout=1)
    def book(room: int):
        if errors:
            raise errors.pop()
        rooms.add(room)

    book.undo(lambda call: rooms.discard(call.args["room"]))
    model = ScriptedModel([call(book, room=4), MODEL_FAILURE, call(book, room=4), "Booked."])
    async with Agent(model, tools=[book], limits=SHORT_SETTLEMENT) as agent:
        first, second = await agent.run("Go"), await agent.run("Try again")
        await wait_until(lambda: first.receipt.clean)
    assert second.receipt.standing and rooms == {4}


@pytest.mark.parametrize("hook", ["undo", "release"])
async def test_tool_interrupted_between_statements_has_no_request_in_flight(hook):
    book = tool(lambda: time.sleep(30), name="book", timeout=0.1)
    getattr(book, hook)(lambda call: None)
    receipt = (await Agent(ScriptedModel([call(book), MODEL_FAILURE]), tools=[book]).run("Go")).receipt
    assert not receipt.leaked and receipt.clean == (hook == "undo")
