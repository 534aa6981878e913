"""`quiesce eval`, with a scripted model."""

import json
from pathlib import Path

import pytest
from support.checks import run_cli
from support.server import build_script, tool_call

from quiesce import ConfigError
from quiesce.evaluation import suites
from quiesce.evaluation.task import TaskEnvironment, mentions

TOOLS = {"book": {"description": "Book.", "parameters": {"room": "integer"}}}
BOOK_CALL = tool_call("book", room=4)


def test_tasks_are_scored_by_tool_calls(server):
    attempts = {
        "correct": [BOOK_CALL],
        "no call": [],
        "wrong room": [tool_call("book", room=14)],
        "twice": [BOOK_CALL, BOOK_CALL],
        "corrected": [tool_call("book", room="four"), BOOK_CALL],
    }
    tasks = [
        {"id": id, "goal": build_script(*steps, "Booked!"), "calls": [{"book": {"room": 4}}]}
        for id, steps in attempts.items()
    ]
    Path("custom.yaml").write_text(json.dumps({"tools": TOOLS, "tasks": tasks}))
    first, second = json.loads(run_cli("eval", "a", "b", "--suite", "custom.yaml", "--json").stdout)["models"]
    assert list(first["failed"]) == ["no call", "wrong room", "twice"] and second["model"] == "b"
    assert [first[key] for key in ("format", "tool", "arguments", "success")] == [0.833, 0.8, 0.6, 0.4]


def test_leaderboard_jsonl_format_is_supported(server):
    parameters = {"type": "dict", "properties": {"x": {"type": "float"}, "unit": {"type": "string", "default": "m"}}}
    case = {
        "id": "one",
        "messages": [{"role": "user", "content": build_script(tool_call("math_abs", x=-2), "2")}],
        "tools": [{"name": "math.abs", "description": "Absolute value.", "parameters": parameters}],
        "answers": [{"math.abs": {"x": [-2.0], "unit": ["", "metres"]}}],
    }
    Path("calls.jsonl").write_text(json.dumps(case) + "\r\n\r\n", encoding="utf-8-sig")
    assert run_cli("eval", "--suite", "calls.jsonl").stdout.split()[8:13] == ["scripted", *["100%"] * 4]


def test_unavailable_model_reports_error_without_score(server):
    server.queued_responses.append((401, b"{}", {}))
    result = run_cli("eval")
    assert (result.returncode, result.stdout) == (2, "") and "OPENAI_API_KEY" in result.stderr


def test_default_tasks_with_expected_calls_fail_on_text_only_answer():
    tasks = suites.load_suite()
    assert len(tasks) == 40 and sum(task.held_out for task in tasks) == 20
    assert all(TaskEnvironment(task).find_failure("Done!") for task in tasks if task.calls)


def test_mentions_matches_whole_values_only():
    assert mentions(36.0, 36) and mentions("共有112个", 112) and mentions("back_door", "front|back")
    assert not mentions("Room 14", 4) and not mentions(36.5, 36) and not mentions("note", "not")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "tasks: []", "no tasks"),
        ("a.yaml", "tasks: [{id: a, gaol: b}]", "Did you mean 'goal'"),
        ("a.yaml", "tasks: [{id: a, goal: b, tools: [calculater]}]", "Did you mean 'calculator'"),
        ("a.jsonl", '\n{"id": 1}', "line 2"),
    ],
)
def test_invalid_suite_raises_config_error_with_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        suites.load_suite(Path(name))
