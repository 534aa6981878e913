"""An agent whose tools act on the test server's mock external service."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

from pydantic import SecretStr

from quiesce import Agent, Call, tool
from quiesce.tools.builtin import ask_user, calculator

TOKEN = "plain-looking-" + "value-77"


def post_action(action, call, name="", delay=0.0):
    body = json.dumps({"thread": call.thread_id, "key": call.key, "name": name, "delay": delay}).encode()
    with closing(HTTPConnection(os.environ["WORLD_URL"].removeprefix("http://"))) as connection:
        connection.request("POST", f"/world/{action}", body)
        assert connection.getresponse().status == 200


@tool(confirm=lambda room: room.startswith("vip"))
def book(room: str, call: Call, delay: float = 0) -> str:
    """Book a room."""
    time.sleep(1 if room.startswith("late") else 0)
    post_action("book", call, room, delay)
    return f"Booked {room}."


@book.undo
def unbook(call):
    if call.args["room"].startswith("flaky") and not (attempt_marker := call.workdir / call.args["room"]).exists():
        attempt_marker.touch()
        raise OSError("try again")
    post_action("unbook", call, call.args["room"])


@tool
def login(call: Call, scope: str = "") -> SecretStr:
    """Get a token."""
    post_action("login", call, scope)
    return SecretStr(TOKEN)


@login.release
def logout(call):
    post_action("unlogin", call, call.args["scope"])


@tool
def watch(page: str, token: SecretStr, call: Call) -> str:
    """Subscribe to a page."""
    assert token.get_secret_value() == TOKEN
    post_action("watch", call, page)
    return "Watching."


@watch.release
def unwatch(call):
    assert call.outcome != "ok" or call.args["token"].get_secret_value() == TOKEN
    post_action("unwatch", call, call.args["page"])


@tool(commits=True)
def invite(who: str, call: Call) -> str:
    """Send an invitation."""
    post_action("invite", call, who)
    return "Sent."


@tool(read_only=True)
def sleep_for(seconds: float, call: Call) -> str:
    """Take a while."""
    post_action("note", call, "sleeping")
    time.sleep(seconds)
    post_action("note", call, "slept")
    return "Done."


@tool(read_only=True)
def spawn(call: Call) -> int:
    """Leave a process and a file."""
    (call.workdir / "scratch").write_text("x")
    child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(900)"], stdout=-3, stderr=-3)
    post_action("note", call, f"pid {child.pid}")
    return child.pid


@tool
def raise_error(kind: str, where: str = "") -> str:
    """Fail."""
    raise {"lost": ConnectionResetError, "bug": KeyError}[kind](f"with password={TOKEN}")


TOOLS = [book, login, watch, invite, sleep_for, spawn, raise_error, calculator, ask_user]


def create_agent(**options):
    return Agent(tools=TOOLS, name="world", **{"workers": True, **options})


def __getattr__(name):
    """Create `agent` or `graph` lazily, from the importing process's environment."""
    if name in ("agent", "graph"):
        return create_agent() if name == "agent" else create_agent().compile()
    raise AttributeError(name)
