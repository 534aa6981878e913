import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quiesce import Agent, ToolError
from quiesce.testing import ScriptedModel, call
from quiesce.tools.builtin import calculator, read_file, write_file

MODEL_FAILURE = RuntimeError("outage")


def create_file_agent(*replies):
    return Agent(ScriptedModel(replies), tools=[read_file, write_file])


@pytest.mark.parametrize(
    ("expression", "value"),
    [("0.1 + 0.2", 0.3), ("2^10", 1024), ("1,200 × 3", 3600), ("（1＋2）÷4", 0.75), ("round(2.5)", 3), ("2³", 8)],
)
def test_calculator_evaluates_expression(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize("expression", ["9**9**9", "factorial(10**6)", "__import__('os')", "1/0", "(" * 900, "'a'*9"])
def test_calculator_rejects_unsafe_or_invalid_expression(expression):
    with pytest.raises(ToolError):
        calculator(expression)


@given(st.integers(), st.integers(), st.sampled_from("+-*"))
def test_calculator_integer_arithmetic_is_exact(a, b, operator):
    assert calculator(f"({a}) {operator} ({b})") == {"+": a + b, "-": a - b, "*": a * b}[operator]


@pytest.mark.parametrize(
    "path", ["../secret.txt", "link.txt", "directory/secret.txt", "directory/new.txt", "dangling.txt"]
)
async def test_paths_outside_workspace_are_rejected(path, tmp_path):
    (tmp_path / "secret.txt").write_text("private")
    os.symlink(tmp_path / "secret.txt", "link.txt")
    os.symlink(tmp_path / "new.txt", "dangling.txt")
    os.symlink(tmp_path, "directory")
    async with create_file_agent() as agent:
        assert "outside the workspace" in (await agent.call("read_file", path=path)).message
        assert "outside the workspace" in (await agent.call("write_file", path=path, content="x")).message
    assert (tmp_path / "secret.txt").read_text() == "private" and not (tmp_path / "new.txt").exists()


async def test_home_directory_is_excluded_from_workspace():
    async with Agent(tools=[read_file], home=".quiesce") as agent:
        assert "own state" in (await agent.call("read_file", path=".quiesce/secret.key")).message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_read_file_normalizes_encoding_and_newlines(encoding):
    Path("a.txt").write_text("总计 5\nend\n", encoding=encoding, newline="\r\n")
    assert (await create_file_agent().call("read_file", path="a.txt")).data == "总计 5\nend\n"


@pytest.mark.parametrize(
    ("path", "content", "needs_approval"),
    [
        *((path, "x", False) for path in ("notes.txt", "报告/总结.md", "table.csv")),
        *((path, "x", True) for path in ("old.txt", "run.py", ".env", ".git/a.txt", "requirements.txt", "Makefile")),
        ("table.csv", "a,=CMD()", True),
    ],
)
async def test_write_approval_depends_on_path_and_content(path, content, needs_approval):
    Path("old.txt").write_text("old")
    run = await create_file_agent(call(write_file, path=path, content=content), "Done.").run("Go")
    assert run.status == ("waiting" if needs_approval else "completed")
    assert (Path(path).exists() and Path(path).read_text() == content) != needs_approval


async def test_second_write_to_same_path_requires_approval():
    run = await create_file_agent([call(write_file, path="a.txt", content=text) for text in "12"]).run("Go")
    assert (run.pending[0].args["content"], Path("a.txt").read_text()) == ("2", "1")


async def test_write_is_undone_and_restorable():
    Path("old.txt").write_text("old")
    writes = [call(write_file, path=path, content="report") for path in ("old.txt", "out/new.txt")]
    async with create_file_agent(writes, MODEL_FAILURE) as agent:
        run = await agent.run("Go", "t")
        await run.approve()
        assert len((await run.wait()).receipt.undone) == 2
        assert os.listdir() == ["old.txt"] and Path("old.txt").read_text() == "old"
        await agent.restore(run.id)
        assert Path("out/new.txt").read_text() == Path("old.restored.txt").read_text() == "report"
        assert list((agent.home / "kept").iterdir())
        await agent.delete_thread("t")
        assert not list((agent.home / "kept").iterdir())


async def test_undo_preserves_external_modification():
    def edit_file(prompt):
        Path("a.txt").write_text("mine")
        return MODEL_FAILURE

    run = await create_file_agent(call(write_file, path="a.txt", content="draft"), edit_file).run("Go")
    assert Path("a.txt").read_text() == "mine" and "someone has changed" in run.receipt.standing[0].note


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_overwrite_preserves_encoding_and_line_endings(encoding):
    Path("a.txt").write_text("一\n", encoding=encoding, newline="\r\n")
    await create_file_agent().call("write_file", path="a.txt", content="一\n二\n")
    assert Path("a.txt").read_bytes() == "一\r\n二\r\n".encode(encoding)
