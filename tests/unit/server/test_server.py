"""The HTTP service: runs, streams, load limits and maintenance."""

import asyncio
import signal
import socket
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import world
from support.checks import wait_until
from support.server import build_script, tool_call
from support.service import TOKENS, Client, get_reply_text, serve_agent

from quiesce import Agent, Limits, tool
from quiesce import events as ev
from quiesce.checkpoints.drafts import Draft
from quiesce.models.limiter import ConcurrencyLimiter
from quiesce.server.service import maintenance, user_scope
from quiesce.server.service.cursor import StreamCursor
from quiesce.testing import ScriptedModel, call
from quiesce.utils.backoff import Backoff

LONG_REPLY = " ".join(f"word{number} 词" for number in range(20))


@pytest.fixture
async def client(storage, server):
    async with serve_agent(world.create_agent()) as client:
        yield client


async def test_chat_returns_200_for_answer_and_202_for_waiting_or_long_task(client, monkeypatch):
    monkeypatch.setattr(user_scope, "TASK_SECONDS", 0.2)
    chat_reply = await client.post("/chat", json={"message": build_script({"stream_with_delay": LONG_REPLY})})
    assert (chat_reply.status_code, chat_reply.json()["answer"]) == (200, LONG_REPLY)
    for step, status in ((tool_call("book", room="vip"), "waiting"), (tool_call("sleep_for", seconds=30), "executing")):
        task_reply = await client.post("/chat", json={"message": build_script(step, "Done.")})
        assert (task_reply.status_code, task_reply.json()["status"]) == (202, status)
        assert (await client.request_json("POST", f"{task_reply.headers['location']}/cancel"))["receipt"]["clean"]


async def test_client_disconnect_does_not_cancel_run(client, server, thread):
    body = {
        "message": build_script(tool_call("sleep_for", seconds=0.3), tool_call("book", room="4"), "Done."),
        "thread_id": thread,
    }
    request_task = asyncio.create_task(client.post("/chat", json=body))
    await wait_until(lambda: server.list_actions(thread))
    request_task.cancel()
    (run,) = (await client.request_json("GET", "/runs"))["runs"]
    assert (await client.wait_until_settled(run["id"]))["answer"] == "Done."


async def test_reconnecting_after_every_event_delivers_each_once(client):
    first_text, last_text = f"Mail li@example.com {LONG_REPLY} ", f"{LONG_REPLY} 13912345678"
    id = await client.start(
        build_script([{"stream_with_delay": first_text}, tool_call("book", room="4")], {"stream_with_delay": last_text})
    )
    events = []
    while batch := await client.events(id, events and events[-1]["sse"], lambda event: True):
        events += batch
    assert get_reply_text(events) == first_text + last_text and len({event["sse"] for event in events}) == len(events)
    replay = await client.events(id)
    assert get_reply_text(replay) == first_text + last_text and "li@example.com" in replay[0]["text"]
    assert [e["type"] for e in events if e["type"] != "text"] == [e["type"] for e in replay if e["type"] != "text"]
    assert (await client.get(f"/runs/{id}/events", params={"after": events[-1]["sse"]})).status_code == 204
    assert (await client.get(f"/runs/{id}/events", params={"after": "999"})).status_code == 422


@given(st.lists(st.sampled_from(["a", "b", "词", "read", "reconnect", "crash", "void", "complete"]), max_size=40))
def test_cursor_is_consistent_across_chunks_crashes_and_reconnects(operations):
    events, draft, cursor, received_events = [], Draft(""), StreamCursor(), []
    for operation in [*operations, "a", "complete", "read"]:
        if operation in ("read", "reconnect"):
            cursor = StreamCursor.parse(str(cursor)) if operation == "reconnect" else cursor
            received_events += [event.to_dict() for _, event in cursor.read(events[cursor.event_count :], draft)]
        elif operation in ("crash", "void", "complete"):
            text_events = [ev.Text(text)] if (text := draft.get_text_after("text", 0)) else []
            events += {"void": [ev.Retry("", void=True)], "complete": [*text_events, ev.ModelCall(1, 1, 1)]}.get(
                operation, []
            )
            draft.clear("text")
        else:
            draft.add("text", operation)
    assert get_reply_text(received_events) == get_reply_text([event.to_dict() for event in events])


async def test_stream_sends_heartbeats_while_waiting_and_resumes_after_decision(storage, server):
    async with serve_agent(world.create_agent(), heartbeat_seconds=0.05) as client:
        id, lines = await client.start(build_script(tool_call("book", room="vip"), "Done.")), []
        await client.wait_until_settled(id)
        async with client.stream("GET", f"/runs/{id}/events") as reply:
            async for line in reply.aiter_lines():
                lines.append(line)
                if line == ": heartbeat" and lines.count(line) == 3:
                    await client.approve(id)
    assert "event: decision" in lines and '"completed"' in lines[-2]


async def test_stalled_reader_does_not_block_run():
    @tool(read_only=True)
    def read_large_text(n: int) -> str:
        """Return a large text."""
        return "lorem ipsum " * 300_000

    reader_connected = asyncio.Event()

    async def call_after_connect(prompt):
        await reader_connected.wait()
        return [call(read_large_text, n=n) for n in range(4)]

    async with serve_agent(Agent(ScriptedModel([call_after_connect, "Done."]), tools=[read_large_text])) as client:
        id = await client.start("Go")
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled_socket:
            stalled_socket.sendall(f"GET /runs/{id}/events HTTP/1.1\r\nHost: localhost\r\n".encode())
            stalled_socket.sendall(f"Authorization: Bearer {TOKENS['ann']}\r\n\r\n".encode())
            await wait_until(lambda: len(client.app.service.notifier))
            reader_connected.set()
            assert (await client.wait_until_settled(id))["answer"] == "Done."


async def test_idempotency_key_creates_one_run(client, server, thread):
    body, key = (
        {"message": build_script(tool_call("book", room="4"), "Done."), "thread_id": thread},
        {"Idempotency-Key": "k"},
    )
    replies = await asyncio.gather(*(client.post(path, json=body, headers=key) for path in ["/runs", "/chat"] * 4))
    assert len({reply.json()["id"] for reply in replies}) == 1 and server.list_actions(thread) == ["book 4"]
    assert sum("idempotent-replayed" not in reply.headers for reply in replies) == 1
    conflicting_reply = await client.post("/runs", json={"message": "Else"}, headers=key)
    assert conflicting_reply.status_code == 422 and "different request" in conflicting_reply.text
    async with Client(client.url, TOKENS["bo"]) as bo_client:
        assert (await bo_client.request_json("POST", "/chat", {"message": "Else"}, headers=key))["answer"] == "Hello."


async def test_decisions_are_validated_and_applied_once(client, server, thread):
    id = await client.start(
        build_script([tool_call("book", room="vip1"), tool_call("book", room="vip2")], "Done."), thread
    )
    first_id, second_id = (request["id"] for request in (await client.wait_until_settled(id))["pending"])

    async def post_decisions(*decisions):
        return (await client.post(f"/runs/{id}/decisions", json={"decisions": decisions})).status_code

    approval = {"id": first_id, "type": "approve"}
    assert await post_decisions(approval, {"id": second_id, "type": "edit", "args": {"rom": "x"}}) == 422
    assert await post_decisions({**approval, "args": {"room": "x"}}) == 422
    assert (await post_decisions({**approval, "id": "nonsense"}), await post_decisions(approval, approval)) == (
        404,
        409,
    )
    assert (await client.post("/runs", json={"message": "Hi", "thread_id": thread})).status_code == 409
    assert sorted(await asyncio.gather(*(post_decisions(approval) for _ in range(3)))) == [200, 409, 409]
    assert await post_decisions({"id": second_id, "type": "deny"}) == 200
    assert (await client.wait_until_settled(id))["status"] == "completed" and server.list_actions(thread) == [
        "book vip1"
    ]


async def test_message_is_accepted_only_by_active_run(client, server, thread):
    id = await client.start(build_script(tool_call("sleep_for", seconds=0.5), "Done."), thread)
    await wait_until(lambda: server.list_actions(thread))
    await client.request_json("POST", f"/runs/{id}/messages", {"message": "And more"})
    await client.wait_until_settled(id)
    assert server.requests[-1]["messages"][-1]["content"] == "And more"
    assert (await client.post(f"/runs/{id}/messages", json={"message": "Late"})).status_code == 409


async def test_runs_and_threads_are_paginated(client):
    ids = [
        (await client.request_json("POST", "/chat", {"message": f"m{n}", "thread_id": f"t/{n % 3}"}))["id"]
        for n in range(7)
    ]

    async def fetch_all_pages(name, **params):
        page = await client.request_json("GET", f"/{name}", params={"limit": 2, **params})
        remaining_items = page["next_cursor"] and await fetch_all_pages(
            name, **{**params, "cursor": page["next_cursor"]}
        )
        return [*page[name], *(remaining_items or ())]

    assert [run["id"] for run in await fetch_all_pages("runs")] == ids[::-1]
    assert [run["title"] for run in await fetch_all_pages("runs", thread_id="t/0")] == ["m6", "m3", "m0"]
    assert await fetch_all_pages("runs", status="waiting") == []
    await client.request_json("DELETE", "/threads/t%2F2")
    assert [(thread["id"], thread["title"]) for thread in await fetch_all_pages("threads")] == [
        ("t/0", "m0"),
        ("t/1", "m1"),
    ]


async def test_model_calls_and_queue_are_bounded_and_waiting_run_holds_no_slot(storage, server):
    async with serve_agent(world.create_agent(limits=Limits(seconds=30)), model_calls=2, queue=2) as client:
        for _ in range(5):
            await client.wait_until_settled(await client.start(build_script(tool_call("book", room="vip"))))
        await wait_until(lambda: not server.open_streams)
        server.max_open_streams = 0
        hanging_ids = [await client.start(build_script({"hang": "…"})) for _ in range(2)]
        await wait_until(lambda: server.open_streams == 2)
        queued_ids = [await client.start("Hi") for _ in range(2)]
        rejected_reply = await client.post("/runs", json={"message": "Hi"})
        assert (rejected_reply.status_code, rejected_reply.headers["retry-after"]) == (
            429,
            "2",
        ) and "queue is full" in rejected_reply.text
        assert "quiesce_queue 2.0" in (await client.get("/metrics")).text
        assert (await client.request_json("POST", f"/runs/{queued_ids[0]}/cancel"))["status"] == "cancelled"
        assert (await client.run(queued_ids[1]))["status"] == "pending" and server.max_open_streams == 2
        await client.request_json("POST", f"/runs/{hanging_ids[0]}/cancel")
        assert (await client.wait_until_settled(queued_ids[1]))["answer"] == "Hello."
        await client.request_json("POST", f"/runs/{hanging_ids[1]}/cancel")


async def test_limiter_serves_oldest_first_and_cancel_leaks_no_slot():
    limiter, order = ConcurrencyLimiter(), []
    limiter.limit = 1
    await limiter.acquire(0)

    async def acquire_and_release(start_time):
        await limiter.acquire(start_time)
        order.append(start_time)
        limiter.release()

    tasks = {start_time: asyncio.create_task(acquire_and_release(start_time)) for start_time in (4, 1, 3, 2)}
    await asyncio.sleep(0)
    tasks[2].cancel()
    limiter.release()
    tasks[1].cancel()
    await asyncio.wait(tasks.values())
    assert (order, limiter.active_count) == ([3, 4], 0)


async def test_rate_limit_is_per_user(storage, server):
    async with (
        serve_agent(world.create_agent(), rate=3) as ann_client,
        Client(ann_client.url, TOKENS["bo"]) as bo_client,
    ):
        replies = [await ann_client.post("/chat", json={"message": "Hi"}) for _ in range(4)]
        assert [reply.status_code for reply in replies] == [200, 200, 200, 429]
        assert 1 <= int(replies[-1].headers["retry-after"]) <= 20
        assert (await bo_client.post("/chat", json={"message": "Hi"})).status_code == 200
        assert len((await ann_client.request_json("GET", "/runs"))["runs"]) == 3


async def test_response_cache_serves_only_public_answers(server):
    async with (
        serve_agent(world.create_agent(), cache_seconds=60) as ann_client,
        Client(ann_client.url, TOKENS["bo"]) as bo_client,
    ):

        async def count_model_calls(client, message, **fields):
            run = await client.request_json("POST", "/chat", {"message": message, **fields})
            assert run["status"] == "completed" and run["answer"] in ("Hello.", "Done.")
            return run["usage"]["model_calls"]

        for public_message in ("What is tea?", build_script(tool_call("calculator", expression="1+1"), "Done.")):
            assert await count_model_calls(ann_client, public_message) and not await count_model_calls(
                bo_client, public_message
            )
        for step in (tool_call("book", room="4"), tool_call("sleep_for", seconds=0), tool_call("login")):
            assert await count_model_calls(ann_client, build_script(step, "Done.")) and await count_model_calls(
                ann_client, build_script(step, "Done.")
            )
        assert not await count_model_calls(bo_client, "What is tea?", thread_id="t") and await count_model_calls(
            bo_client, "What is tea?", thread_id="t"
        )
        await bo_client.request_json("POST", "/memories", {"text": "I drink tea and coffee"})
        assert (
            await count_model_calls(bo_client, "What is tea?")
            and await count_model_calls(bo_client, "Is coffee good?")
            and await count_model_calls(ann_client, "Is coffee good?")
        )
    async with serve_agent(world.create_agent()) as ann_client:
        assert await count_model_calls(ann_client, "What is tea?") and await count_model_calls(
            ann_client, "What is tea?"
        )


async def test_maintenance_expires_waiting_runs_and_retries_leaked_hooks(storage, monkeypatch):
    monkeypatch.setattr(maintenance, "HOOK_BACKOFF", Backoff(0.1, 3600))
    resources, failure_flags = set(), [True]

    @tool
    def acquire_resource() -> None:
        """Acquire a resource."""
        resources.add("it")

    @acquire_resource.release
    def release_resource(call):
        assert not failure_flags
        resources.clear()

    model = ScriptedModel([call(acquire_resource), call("ask_user", question="Well?")])
    async with serve_agent(
        Agent(model, tools=[acquire_resource, world.ask_user], limits=Limits(wait_seconds=0.2))
    ) as client:
        await client.events(id := await client.start("Go"))
        run = await client.run(id)
        assert "Nobody decided" in run["reason"] and not run["receipt"]["clean"]
        assert "quiesce_runs_leaking 1.0" in (await client.get("/metrics")).text
        failure_flags.clear()
        await wait_until(lambda: not resources and not client.app.service.resources.runs.sessions)
        assert (await client.run(id))["receipt"]["clean"]


async def test_health_reports_canary_result(server, monkeypatch):
    async with serve_agent(world.create_agent(), canary_seconds=0.2) as client:
        health = await client.request_json("GET", "/health", headers={"Authorization": ""})
        assert health["status"] == "ok" and health["canary"]["ok"] and health["canary"]["stop_seconds"] < 2
        monkeypatch.setattr("quiesce.agent.canary.STOP_SECONDS", 0)
        await wait_until(lambda: not client.app.service.maintenance.canary["ok"])
        failing_reply = await client.get("/health")
        assert (failing_reply.status_code, failing_reply.json()["status"]) == (503, "canary failed")


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
async def test_restart_preserves_queued_active_and_waiting_runs(storage, launch, server, thread, stop_signal):
    Path("quiesce.yaml").write_text("service: {model_calls: 1, runs: 4, canary_seconds: 0}")
    first_process = await launch().wait_until_ready()
    async with Client(first_process.url) as client:
        waiting_id = await client.start(build_script(tool_call("book", room="vip"), "Done."))
        await client.wait_until_settled(waiting_id)
        booking_id = await client.start(
            build_script(tool_call("login"), tool_call("book", room="4", delay=1.5), "Booked."), thread
        )
        await wait_until(lambda: "book 4" in server.list_actions(thread))
        streaming_id = await client.start(build_script({"stream_with_delay": LONG_REPLY, "pause": 0.03}))
        received_events = await client.events(streaming_id, stop=lambda event: event["type"] == "text")
        queued_id = await client.start("Hi")
        stream_task = asyncio.create_task(client.events(waiting_id))
        first_process.signal(stop_signal)
        assert await first_process.wait_for_exit() == (0 if stop_signal == signal.SIGTERM else -9)
        await asyncio.gather(stream_task, return_exceptions=True)
    assert server.list_actions(thread) == ["login", "book 4"]
    async with Client((await launch().wait_until_ready()).url) as client:
        assert (
            get_reply_text([*received_events, *await client.events(streaming_id, received_events[-1]["sse"])])
            == LONG_REPLY
        )
        assert (await client.wait_until_settled(queued_id))["answer"] == "Hello."
        run = await client.wait_until_settled(booking_id)
        assert (run["answer"], len(run["receipt"]["unknown"])) == ("Booked.", stop_signal == signal.SIGKILL)
        assert server.list_actions(thread) == ["login", "book 4", "unlogin"]
        await client.approve(waiting_id)
        assert (await client.wait_until_settled(waiting_id))["answer"] == "Done."


async def test_drain_interrupts_calls_after_grace_period_and_repeats_only_safe_calls(storage, server, thread):
    jobs = [
        build_script(tool_call("sleep_for", seconds=1), "Read."),
        build_script(tool_call("book", room="4", delay=1), "Booked."),
    ]
    async with serve_agent(world.create_agent(), grace_seconds=0.1) as client:
        id = await client.start(build_script(tool_call("delegate", tasks=jobs), "Done."), thread)
        await wait_until(lambda: len(server.list_actions(thread)) == 2)
    async with serve_agent(world.create_agent()) as client:
        run = await client.wait_until_settled(id)
    assert (run["answer"], [item["tool"] for item in run["receipt"]["unknown"]]) == ("Done.", ["book"])
    assert sorted(server.list_actions(thread)) == ["book 4", "note sleeping", "note sleeping", "note slept"]


async def test_run_fails_after_repeated_process_crashes(agent, server, thread):
    run = await agent.run(build_script(tool_call("book", room="4"), tool_call("book", room="vip")), thread)
    sql = "UPDATE runs SET status = 'executing', owner = 'dead', crashes = 9"
    await agent.manager.resources.store.db.run(lambda db: db.execute(sql).rowcount)
    async with serve_agent(world.create_agent()) as client:
        await wait_until(
            lambda: "unbook 4" in server.list_actions(thread) and not client.app.service.resources.runs.sessions
        )
    assert "died 10 times" in (await agent.get(run.id)).reason


async def test_queue_time_does_not_count_against_time_limit():
    async def reply_slowly(prompt):
        await asyncio.sleep(0.25)
        return "Done."

    async with serve_agent(Agent(ScriptedModel(reply_slowly), limits=Limits(seconds=0.9)), model_calls=1) as client:
        start_time, ids = time.monotonic(), [await client.start("Hi") for _ in range(6)]
        assert [(await client.wait_until_settled(id))["status"] for id in ids] == ["completed"] * 6
        assert time.monotonic() - start_time > 1.4


async def test_cancelled_reply_replays_as_streamed(client):
    id = await client.start(build_script({"hang": "Write to li@example.com about " + "it " * 2000}))
    received_events = await client.events(id, stop=lambda event: event["type"] == "text")
    await client.request_json("POST", f"/runs/{id}/cancel")
    remaining_events = await client.events(id, received_events[-1]["sse"])
    assert "retry" not in [event["type"] for event in remaining_events] and get_reply_text(
        await client.events(id)
    ) == get_reply_text(received_events + remaining_events)


async def test_worker_decision_returns_409_while_sibling_is_active(client, monkeypatch):
    monkeypatch.setattr(user_scope, "PAUSE_SECONDS", 0.1)
    id = await client.start(
        build_script(
            tool_call("delegate", tasks=[build_script(tool_call("book", room="vip")), build_script({"hang": "…"})])
        )
    )
    request = (await client.events(id, stop=lambda event: event["type"] == "request"))[-1]
    reply = await client.post(f"/runs/{id}/decisions", json={"decisions": [{"id": request["id"], "type": "approve"}]})
    assert (reply.status_code, reply.headers["retry-after"]) == (409, "1")
    await client.request_json("POST", f"/runs/{id}/cancel")


async def test_unrecoverable_run_does_not_block_recovery_of_others(server, monkeypatch):
    async with serve_agent(world.create_agent(), grace_seconds=0.1) as client:
        ids = [
            await client.start(build_script(step, tool_call("sleep_for", seconds=1), "Done."))
            for step in (tool_call("login"), tool_call("spawn"))
        ]
        for id in ids:
            await client.events(id, stop=lambda event: event.get("tool") == "sleep_for")
    monkeypatch.setenv("QUIESCE_SECRET_KEY", "another")
    async with serve_agent(world.create_agent()) as client:
        assert (await client.wait_until_settled(ids[1]))["answer"] == "Done."
