"""MCP servers, as real processes."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.checks import find_on_disk, is_alive, run_cli, wait_until
from support.server import build_script, tool_call
from support.site import find_free_port

from quiesce import Agent
from quiesce.testing import ScriptedModel, call
from quiesce.tools.builtin import mcp_servers
from quiesce.tools.schemas import RemoteTool

SERVER_SCRIPT = str(Path(__file__).parents[2] / "support" / "mcp_server.py")


def build_stdio_config(*args, **settings):
    return {"command": sys.executable, "args": [SERVER_SCRIPT, *args], **settings}


async def test_connection_is_reused_and_server_crash_returns_error(monkeypatch, home):
    monkeypatch.setenv("NOTES_KEY", key := "nothing-like-a-key")
    model = ScriptedModel([call("a_exit_process"), call("a_count_calls"), "The server failed."])
    async with Agent(model, tools=mcp_servers({"a": build_stdio_config(env={"KEY": "${NOTES_KEY}"})})) as agent:
        assert [(await agent.call("a_count_calls")).data for _ in range(2)] == [1, 2]
        assert (await agent.call("a_get_env", name="NOTES_KEY")).data == "unset"
        assert (await agent.call("a_get_env", name="KEY")).data.startswith("[[secret:")
        assert "is empty" in (await agent.call("a_notes.save", text="")).message
        run = await agent.run("Go")
        await run.approve()
        assert (await run.wait()).status == "completed" and [item.tool for item in run.receipt.unknown] == [
            "a_exit_process"
        ]
        assert "fatal error" in model.prompts[1][-1].text and model.prompts[2][-1].text == "1"
        (pid,) = (await agent.call("a_list_pids")).data
        subprocess.run(["kill", "-9", str(pid)])
        await wait_until(lambda: not agent.manager.resources.tools.sources[0]._connections[-1].is_usable)
        assert (await agent.call("a_notes_save", text="你好")).data == "Saved."
    assert Path("notes.txt").read_text() == "你好"
    assert find_on_disk(home, "a_exit_process") and not find_on_disk(home, key)


@pytest.mark.parametrize("blocking", [False, True])
async def test_cancel_stops_server_side_call(blocking):
    async with Agent(
        ScriptedModel([call("a_write_heartbeats", file="heartbeats", blocking=blocking)]),
        tools=mcp_servers({"a": build_stdio_config()}),
    ) as agent:
        run = await agent.start("Go")
        await wait_until(Path("heartbeats").exists)
        await run.cancel()
        await asyncio.sleep(3 if blocking else 1)
        heartbeats = Path("heartbeats").read_text()
        await asyncio.sleep(0.3)
        assert Path("heartbeats").read_text() == heartbeats and (await agent.call("a_count_calls")).data == 1


async def test_closing_agent_kills_server_processes():
    async with Agent(tools=mcp_servers({"a": build_stdio_config("ignore-sigterm")})) as agent:
        pids = (await agent.call("a_list_pids")).data
    assert len(pids) == 3 and not any(map(is_alive, pids))


@pytest.mark.parametrize("exit_statement", ["pass", "os.kill(os.getpid(), 9)"])
async def test_program_exit_kills_server_processes(exit_statement):
    program = f"""import asyncio, os, quiesce, quiesce.tools.builtin as b
agent = quiesce.Agent(tools=b.mcp_servers({{"a": {build_stdio_config("ignore-sigterm")!r}}}))
print(asyncio.run(agent.call("a_list_pids")).data, flush=True)
{exit_statement}"""
    pids = json.loads(subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, timeout=60).stdout)
    await wait_until(lambda: not any(map(is_alive, pids)), 3)
    assert len(pids) == 3


async def test_unavailable_server_disables_only_its_tools():
    servers = {
        "gone": {"command": "no-such-program"},
        "silent": {"command": "sleep", "args": [600], "timeout": 3},
        "closed": {"url": f"http://127.0.0.1:{find_free_port()}/mcp"},
        "off": {"command": "no-such-program", "disabled": True},
    }
    async with Agent(ScriptedModel(["Hello."]), tools=mcp_servers(servers)) as agent:
        run = await agent.run("Hi")
        warnings = sorted(event.text for event in run.events if event.type == "notice")
        assert run.answer == "Hello." and len(warnings) == 3 and "ConnectError" in warnings[0]
        assert "Can't run no-such-program" in warnings[1] and "within 3 s" in warnings[2]
        assert "Can't run" in (await agent.call("gone_tool")).message


@contextmanager
def run_http_server(port):
    process = subprocess.Popen([sys.executable, SERVER_SCRIPT, str(port)], stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_streamable_http_reconnects_after_restart():
    port = find_free_port()
    async with Agent(tools=mcp_servers({"a": {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"}})) as agent:
        for _ in range(2):
            with run_http_server(port):
                await wait_until(lambda: is_listening(port))
                assert (await agent.call("a_notes_save", text="x")).data == "Saved."
                assert [(await agent.call("a_count_calls")).data for _ in range(2)] == [1, 2]
        message = (await agent.call("a_notes_save", text="x")).message
        assert "MCP server 'a'" in message and "unknown" not in message


def test_cli_loads_two_servers_from_config_and_edits_arguments(server):
    Path("settings").mkdir()
    servers = {"a": build_stdio_config(tools=["count_calls"]), "笔记": build_stdio_config(tools=["notes.save"])}
    Path("settings/mcp.json").write_text(json.dumps({"mcpServers": servers}, indent="\t"), encoding="utf-8-sig")
    options = "--config", "settings/mcp.json", "--json"
    tool_names = json.loads(run_cli("doctor", *options).stdout)["tools"][-2:]
    save_tool = next(name for name in tool_names if name != "a_count_calls")
    waiting = json.loads(
        run_cli(
            "run", build_script(tool_call("a_count_calls"), tool_call(save_tool, text="one"), "Done."), *options
        ).stdout
    )
    completed = json.loads(
        run_cli("approve", waiting["pending"][0]["id"], "--args", '{"text": "two"}', *options).stdout
    )
    assert completed["status"] == "completed" and Path("settings/notes.txt").read_text() == "two"


def test_unsupported_schema_dialect_skips_local_validation():
    for subschema in ({"pattern": r"^\p{L}+$"}, {"items": [{"type": "string"}]}, {"$ref": "http://127.0.0.1:1/a"}):
        remote_tool = RemoteTool(print, {"properties": {"a": subschema, "b": subschema}})
        assert remote_tool.validate(args := {"a": "é", "b": ["x"]}) == args
