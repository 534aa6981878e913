"""CLI commands, run as subprocesses with and without a TTY."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import pytest
from support.checks import COMMAND, run_cli
from support.server import build_script, tool_call

from quiesce import Agent, ConfigError
from quiesce.settings import read_config
from quiesce.settings.files import load_env_file

AGENT_OPTIONS = "--agent", "support.world:agent"


def spawn_in_terminal(*arguments):
    return pexpect.spawn(COMMAND[0], [*COMMAND[1:], *arguments], encoding="utf-8", timeout=30, dimensions=(40, 200))


def wait_for_exit(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def test_help_imports_no_heavy_dependencies():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "approve" in result.stdout and not re.search(r"langchain|langgraph|pydantic|aiohttp|rich\b", result.stderr)


def test_run_without_tty_prints_resume_command(server):
    Path("my agent.yaml").write_text("tools: {enabled: [write_file]}")
    steps = ["I will write. ", tool_call("write_file", path="a.py", content="x = 1")], "Written."
    first = run_cli("run", "-", "--config", "my agent.yaml", input=build_script(*steps))
    assert (first.returncode, first.stdout) == (3, "") and '"x = 1"' in first.stderr
    command = shlex.split(re.search("To go on: quiesce (.*)", first.stderr)[1])
    second = run_cli(*command)
    assert (second.returncode, second.stdout, Path("a.py").read_text()) == (0, "Written.\n", "x = 1")
    assert "already decided" in run_cli(*command).stderr
    timeline = run_cli("show", command[1]).stdout
    kinds = re.findall(r"^ +\d+\.\d\d s  (\w+)", timeline, re.M)
    assert {"text", "model_call", "request", "decision", "tool_call", "tool_result", "status"} <= set(kinds)
    assert "Tokens: 200 in, 20 out" in timeline


def test_approval_prompt_denies_edits_and_approves(server, thread):
    rooms = [tool_call("book", room=f"vip{n}\x1b[2J") for n in (1, 2, 3)]
    child = spawn_in_terminal("run", build_script(rooms, "All done."), "--thread", thread, *AGENT_OPTIONS)
    for expected, user_input in (
        (r"vip1\\u001b\[2J.*\[y\]es", "what"),
        (r"Type y.*\[y\]es", "n"),
        ("Why not", "too expensive"),
        (r"vip2.*\[y\]es", "e"),
        ("as JSON", '{"room": "7"}'),
        (r"vip3.*\[y\]es", "y"),
    ):
        child.expect(expected)
        child.sendline(user_input)
    child.expect("All done.")
    assert wait_for_exit(child) == 0 and "\x1b[2J" not in child.before and "All done." not in child.before
    assert server.list_actions(thread) == ["book 7", "book vip3\x1b[2J"]


def test_sigint_cancels_turn_and_chat_continues(server, thread):
    child = spawn_in_terminal("chat", "--thread", thread, *AGENT_OPTIONS)
    for last_step, expected_output in (
        (tool_call("sleep_for", seconds=30), "→ sleep_for"),
        (tool_call("book", room="vip"), r"\[y\]es"),
    ):
        child.expect("> ")
        child.sendline(build_script(tool_call("book", room="1"), last_step))
        child.expect(expected_output)
        time.sleep(0.3)  # readline misses a signal that comes between its prompt and its wait
        child.sendintr()
        child.expect("rolled back: book")
    child.expect("> ")
    child.sendline("你好")
    child.expect("Hello.*> ")
    child.sendeof()
    assert wait_for_exit(child) == 0 and not server.active_resources[thread]
    assert server.requests[-1]["messages"][-1]["content"] == "你好"


def test_piped_chat_thread_can_be_archived_and_deleted(server):
    assert run_cli("chat", "--thread", "t", input="Hi\n\nmail me at li@example.com\n").stdout == "Hello.\nHello.\n"
    assert len(json.loads(run_cli("runs", "--json").stdout)["runs"]) == 2
    assert "l***@example.com" in run_cli("archive", "t").stdout
    assert run_cli("delete", "t").returncode == 0
    assert json.loads(run_cli("runs", "--json").stdout) == {"runs": []}


def test_doctor_runs_without_model():
    result = run_cli("doctor", "--json")
    assert result.returncode == 0 and json.loads(result.stdout)["ok"]


@pytest.mark.parametrize(
    ("files", "arguments", "code", "message"),
    [
        ({}, ["run", " "], 2, "empty"),
        ({}, ["run", "Hi"], 1, "OPENAI_API_KEY"),
        ({}, ["show", "nope"], 2, "No run 'nope'"),
        ({}, ["run", "Hi", "--agent", "nowhere:agent"], 2, "Can't load nowhere:agent"),
        ({"quiesce.yaml": "model: [a"}, ["run", "Hi"], 2, "quiesce.yaml, line 1"),
        ({".env": "A=1\n\nnot a line"}, ["runs"], 2, ".env, line 3"),
        ({"../home": "a file"}, ["run", "Hi"], 2, "QUIESCE_HOME"),
    ],
)
def test_invalid_input_prints_one_line_error(server, files, arguments, code, message):
    server.queued_responses.append((401, b"{}", {}))
    for name, text in files.items():
        Path(name).write_text(text)
    result = run_cli(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (code, "", 1) and message in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: x", "Did you mean 'model'"),
        ("model: {temprature: 1}", "Did you mean 'temperature'"),
        ("model: a\nmodel: b", "set twice"),
        ("limits: {steps: many}", "limits.steps"),
        ("tools: {enabled: [calculater]}", "Did you mean 'calculator'"),
        ("model: {name: 2024-13-45}", "Quote the value"),
        ("- a", "key: value"),
        ("[" * 5000, "YAML"),
    ],
    ids=range(8),
)
def test_invalid_config_raises_descriptive_error(text, message):
    Path("quiesce.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Agent.from_config("quiesce.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_parse_in_any_encoding(encoding, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path("quiesce.yaml").write_text("agent:\n  instructions: 请简短\n", encoding=encoding, newline="\r\n")
    Path(".env").write_text("QUIESCE_MODEL=模型\n", encoding=encoding, newline="\r\n")
    load_env_file()
    assert (read_config("quiesce.yaml").agent.instructions, os.environ["QUIESCE_MODEL"]) == ("请简短", "模型")


def test_settings_precedence_is_arguments_then_env_then_file(server, monkeypatch):
    Path("quiesce.yaml").write_text("model: {name: file, temperature: 0.1}")
    Agent.from_config("quiesce.yaml", model="argument").run_sync("Hi")
    Agent.from_config("quiesce.yaml").run_sync("Hi")
    monkeypatch.delenv("QUIESCE_MODEL")
    Agent.from_config("quiesce.yaml").run_sync("Hi")
    assert [(request["model"], request["temperature"]) for request in server.requests] == [
        ("argument", 0.1),
        ("scripted", 0.1),
        ("file", 0.1),
    ]


def test_input_typed_before_approval_prompt_is_discarded(server, thread):
    child = spawn_in_terminal(
        "run", build_script(tool_call("book", room="vip"), "Not booked."), "--thread", thread, *AGENT_OPTIONS
    )
    child.sendline("y")
    child.expect(r"\[y\]es")
    child.sendline("c")
    assert wait_for_exit(child) == 130 and not server.list_actions(thread)


def test_chat_input_is_appended_to_active_run(server):
    child = spawn_in_terminal("chat", *AGENT_OPTIONS)
    child.expect("> ")
    child.sendline(build_script(tool_call("sleep_for", seconds=1), "Done."))
    child.expect("→ sleep_for")
    child.sendline("换成五号")
    child.expect("Added to the request.*Hello.*> ")
    child.sendeof()
    assert wait_for_exit(child) == 0 and len(server.requests) == 2
    assert [message["role"] for message in server.requests[-1]["messages"][-2:]] == ["tool", "user"]


def test_step_limit_prompts_for_extension_on_tty(server):
    Path("quiesce.yaml").write_text("limits: {steps: 1}")
    child = spawn_in_terminal(
        "run", build_script(*(tool_call("calculator", expression=str(n)) for n in (111, 222, 333)))
    )
    for limit, user_input in ((1, "y"), (2, "n")):
        child.expect(rf"limit of {limit} steps. Allow more.*\[y\]es")
        child.sendline(user_input)
    child.expect("not finished.*222")
    assert wait_for_exit(child) == 1


@pytest.mark.parametrize(("shell", "code"), [("2>&1", 0), (">&-", 0), ("<&- | true", 0), (">/dev/full", 2)])
def test_closed_or_full_stdio_does_not_abort_run(server, shell, code):
    command = shlex.join([*COMMAND, "run", build_script(tool_call("write_file", path="a.txt", content="x"), "好 🎉")])
    result = subprocess.run(f"PYTHONIOENCODING=latin-1 {command} {shell}", shell=True, capture_output=True)
    assert result.returncode == code and b"Traceback" not in result.stderr + result.stdout and Path("a.txt").exists()


def test_no_break_space_in_config_is_reported():
    Path("quiesce.yaml").write_text("service:\n  tokens:\n    ann:\xa0secret\n")
    assert "line 3: a no-break space" in run_cli("runs").stderr
