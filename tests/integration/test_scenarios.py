"""The same scenarios, run through every entry point."""

import json
from datetime import date

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph_sdk import get_client
from support import interfaces, world
from support.checks import find_on_disk, is_alive, wait_until
from support.server import build_script, tool_call
from support.service import serve_agent

POSTGRES_INTERFACES = ["python", "terminal", "http", "ainvoke"]
STUDIO = pytest.param("studio", marks=pytest.mark.xdist_group("dev"))


@pytest.fixture(
    params=[
        *POSTGRES_INTERFACES,
        "invoke",
        "astream",
        "nested",
        STUDIO,
        *(f"{name} on postgres" for name in POSTGRES_INTERFACES),
    ]
)
def interface_name(request):
    if request.param.endswith("postgres"):
        request.getfixturevalue("database")
    return request.param.split()[0]


@pytest.fixture
async def interface(request, interface_name, agent, thread, tmp_path):
    match interface_name:
        case "http":
            async with serve_agent(agent) as client:
                yield interfaces.HttpInterface(agent, thread, client)
        case "python":
            yield interfaces.PythonInterface(agent, thread)
        case "terminal":
            yield interfaces.CliInterface(agent, thread)
        case "ainvoke":
            async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "host.db")) as saver:
                yield interfaces.GraphInterface(agent, thread, saver)
        case "invoke":
            with SqliteSaver.from_conn_string(str(tmp_path / "host.db")) as saver:
                yield interfaces.SyncGraphInterface(agent, thread, saver)
        case "astream":
            yield interfaces.StreamingGraphInterface(agent, thread, InMemorySaver())
        case "nested":
            yield interfaces.NestedGraphInterface(agent, thread, InMemorySaver())
        case "studio":
            url, home = request.getfixturevalue("dev_server")
            async with world.create_agent(home=home) as observer, get_client(url=url, api_key=None) as client:
                yield interfaces.StudioInterface(observer, thread, client)


def get_prompt_text(server):
    return "\n".join(message["content"] for message in server.requests[-1]["messages"] if message["role"] != "user")


def list_receipt_tools(run, section):
    return [item["tool"] for item in run["receipt"][section]]


async def test_model_call_count_is_tool_steps_plus_one(interface, server):
    run = await interface.send("你好")
    assert (run["status"], run["answer"], len(server.requests)) == ("completed", "Hello.", 1)
    assert date.today().isoformat() in get_prompt_text(server)
    run = await interface.send(
        build_script(tool_call("calculator", expression="6*7"), tool_call("book", room=42), "订好了。")
    )
    assert (run["answer"], run["usage"]["model_calls"], len(server.requests)) == ("订好了。", 3, 4)
    assert server.list_actions(interface.thread) == ["book 42"]
    assert [message["content"] for message in server.requests[-1]["messages"][1:3]] == ["你好", "Hello."]


async def test_each_call_is_decided_separately_and_runs_once(interface, server):
    calls = [tool_call("book", room=room) for room in ("open", "vip1", "vip2", "vip3")]
    run = await interface.send(build_script(tool_call("book", room="first"), calls, "Done."))
    assert [request["args"]["room"] for request in run["pending"]] == ["vip1", "vip2", "vip3"]
    assert server.list_actions(interface.thread) == ["book first"]
    run = await interface.decide(("approve", None))
    assert (run["status"], len(run["pending"])) == ("waiting", 2)
    run = await interface.decide(("deny", "too expensive"), ("approve", {"room": "vip9"}))
    assert run["status"] == "completed"
    assert server.list_actions(interface.thread) == ["book first", "book open", "book vip1", "book vip9"]
    assert "too expensive" in get_prompt_text(server) and "on purpose" in get_prompt_text(server)
    assert "vip9" in server.requests[-1]["messages"][-5]["tool_calls"][3]["function"]["arguments"]


async def test_ask_user_returns_reply_to_model(interface, server):
    run = await interface.send(build_script(tool_call("ask_user", question="Which room?"), "Thanks."))
    assert run["pending"][0]["why"] == "Which room?"
    run = await interface.decide(("reply", "四号"))
    assert (run["status"], server.requests[-1]["messages"][-1]["content"]) == ("completed", "四号")


async def test_cancel_stops_undoes_and_releases_in_reverse_order(interface, server):
    steps = (
        tool_call("login"),
        tool_call("watch", page="p", token="$secret"),
        tool_call("book", room="4"),
        tool_call("spawn"),
    )
    work_directory, scratch_files = interface.agent.manager.resources.store.home.volume / "work", []

    def is_ready():
        if "note sleeping" not in server.list_actions(interface.thread):
            return False
        scratch_files.extend(path.relative_to(work_directory) for path in work_directory.rglob("scratch"))
        return True

    run = await interface.interrupt(build_script(*steps, tool_call("sleep_for", seconds=20), "Done."), is_ready)
    assert any(path.parts[0].startswith(run["id"]) for path in scratch_files)
    assert (run["status"], run["receipt"]["clean"]) == ("cancelled", True)
    assert (list_receipt_tools(run, "undone"), list_receipt_tools(run, "released")) == (["book"], ["watch", "login"])
    assert server.list_actions(interface.thread)[-4:] == ["note sleeping", "unbook 4", "unwatch p", "unlogin"]
    assert not is_alive(int(server.list_actions(interface.thread)[3].split()[-1]))
    assert not list(work_directory.glob(f"{run['id']}*"))
    assert (await interface.send("What happened?"))["answer"] == "Hello."
    assert 'rolled back: book(room="4"' in get_prompt_text(server)
    assert world.TOKEN not in json.dumps(server.requests) and not find_on_disk(interface.agent.home.parent, world.TOKEN)


async def test_cancel_closes_model_stream(interface, server):
    run = await interface.interrupt(build_script({"hang": "Let me think. "}), lambda: server.open_streams)
    assert run["status"] == "cancelled"
    await wait_until(lambda: not server.open_streams, 2)


async def test_waiting_run_can_be_cancelled(interface, server):
    await interface.send(build_script(tool_call("book", room="4"), tool_call("book", room="vip"), "Done."))
    run = await interface.cancel()
    assert (run["status"], run["pending"], server.list_actions(interface.thread)) == (
        "cancelled",
        [],
        ["book 4", "unbook 4"],
    )
    assert (await interface.send("Well?"))["status"] == "completed"
    assert "was cancelled" in get_prompt_text(server)


async def test_failed_run_is_rolled_back_and_thread_continues(interface, server):
    await interface.send(build_script(tool_call("book", room="vip"), "Done."))
    server.queued_responses.append((400, b'{"error": {"message": "Bad request"}}', {}))
    run = await interface.decide(("approve", None))
    assert (run["status"], run["answer"], list_receipt_tools(run, "undone")) == ("failed", None, ["book"])
    assert "Bad request" in run["reason"]
    assert (await interface.send("Again"))["status"] == "completed"
    assert "This run failed" in get_prompt_text(server)


@pytest.mark.parametrize("verdict", ["approve", "deny"])
async def test_rejected_api_key_keeps_effects_until_decision(interface, server, verdict):
    await interface.send(build_script(tool_call("book", room="vip"), "Done."))
    server.queued_responses.append((401, b'{"error": {"message": "Bad key"}}', {}))
    run = await interface.decide(("approve", None))
    assert [request["kind"] for request in run["pending"]] == ["retry"] and server.list_actions(interface.thread) == [
        "book vip"
    ]
    assert "OPENAI_API_KEY" in run["pending"][0]["why"]
    run = await interface.decide((verdict, None))
    if verdict == "approve":
        assert (run["answer"], server.list_actions(interface.thread)) == ("Done.", ["book vip"])
    else:
        assert (run["status"], list_receipt_tools(run, "undone")) == ("failed", ["book"]) and "Bad key" in run["reason"]


@pytest.mark.parametrize("interface_name", ["python", "http", "ainvoke", "invoke", "astream", "nested", STUDIO])
async def test_message_during_approval_denies_call_and_continues_run(interface, server):
    first = await interface.send(build_script(tool_call("book", room="4"), tool_call("book", room="vip"), "Done."))
    run = await interface.send_to_waiting(build_script(tool_call("book", room="vip2"), "Changed."))
    assert (run["id"], run["pending"][0]["args"]["room"]) == (first["id"], "vip2")
    run = await interface.send_to_waiting("Any update?")
    assert (run["id"], run["answer"], server.list_actions(interface.thread)) == (first["id"], "Hello.", ["book 4"])
    assert get_prompt_text(server).count("sent a new message") == 2 and list_receipt_tools(run, "standing") == ["book"]
    assert (await interface.send("Thanks"))["status"] == "completed" and "Booked 4" in get_prompt_text(server)
