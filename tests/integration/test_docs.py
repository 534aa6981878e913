"""The examples and the code in the docs run, and the diagram, links and reference match the source."""

import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import build_script, tool_call

from quiesce import Agent
from quiesce.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
EXAMPLES = {
    "book_a_room.py": 'Booked.\nReceipt: clean\n  stands: book_room(room="4")\n',
    "stop_clean.py": 'Webhooks: 1\nWebhooks: 0\nReceipt: clean\n  released: watch(url="agenda")\n'
    "  stopped: crunch(): the process PID (sleep)\n",
    "embed.py": "{'order': 'A-17', 'amount': 250}\nIt is refunded.\n",
    "refund_service.py": "Before the cancel: {'A-17': 250, 'B-20': 40}\nAfter the cancel: cancelled {'A-17': 250}\n",
    "research.py": "每周最多可以远程办公两天，须提前一天告知主管。（remote.md）\ncompleted, with 3 workers\n",
    "from_create_agent.py": "Booked in Oslo.\nBooking(city='Oslo', booked=True)\n",
}


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], input="y\n", capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("file", sorted((ROOT / "examples").glob("*.py")), ids=lambda file: file.name)
def test_example_prints_expected_output(file, server):
    output = run_python(file, build_script(tool_call("book_room", room="4"), "Booked."))
    assert re.sub(r"process \d+", "process PID", output).endswith(EXAMPLES[file.name])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs_and_links_resolve(page, server):
    text = page.read_text()
    if page != TUTORIAL and (blocks := re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)):
        Path("page.py").write_text("\n".join(blocks))
        run_python("page.py")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_tutorial_prints_documented_output():
    text = TUTORIAL.read_text()
    for name, source in re.findall(r"^```python\n# (\S+)\n(.*?)^```", text, re.M | re.S):
        Path(name).write_text(source)
    commands = re.findall(r"^\$ python (.*?)\n(.*?)(?=^\$|^```)", text, re.M | re.S)
    assert len(commands) == 6
    for arguments, expected in commands:
        if expected == "Killed\n":
            assert subprocess.run([sys.executable, *arguments.split()]).returncode == -signal.SIGKILL
        else:
            assert run_python(*arguments.split()) == expected


def test_reference_matches_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))
    assert generator["REFERENCE_PATH"].read_text() == generator["render_reference"]()


def test_diagram_matches_graph_edges():
    edges = set(re.findall(r"(\w+)\S* -\.?-> (\w+)", (ROOT / "docs" / "graph.md").read_text()))
    assert edges == {(edge.source, edge.target) for edge in Agent().compile().get_graph().edges}


def test_every_command_is_documented():
    page = (ROOT / "docs" / "commands.md").read_text()
    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert [name for name in names if f"| `{name}" not in page] == []
