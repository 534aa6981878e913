"""An MCP server on the official SDK. A port argument selects HTTP; "ignore-sigterm" makes it ignore SIGTERM."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server, calls = MCPServer("test", log_level="ERROR"), []
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READ_ONLY)
def count_calls() -> int:
    """Count the calls."""
    calls.append(1)
    return len(calls)


@server.tool(annotations=READ_ONLY)
def list_pids() -> list[int]:
    return [os.getpid(), *(child.pid for child in children)]


@server.tool(annotations=READ_ONLY)
def get_env(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool(name="notes.save")
def save_note(text: str, file: str = "notes.txt") -> str:
    """Save a note."""
    if not text:
        raise ToolError("The note is empty.")
    Path(file).write_text(text)
    return "Saved."


@server.tool()
def exit_process() -> str:
    print("fatal error", file=sys.stderr, flush=True)
    os._exit(1)


@server.tool(annotations=READ_ONLY)
async def write_heartbeats(file: str, blocking: bool = False) -> str:
    while True:
        with open(file, "a") as output_file:
            output_file.write(".")
        time.sleep(0.02) if blocking else await asyncio.sleep(0.02)


children = []
if sys.argv[1:] == ["ignore-sigterm"]:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [
        subprocess.Popen(["sleep", "600"], start_new_session=is_new_session) for is_new_session in (False, True)
    ]
    server.run()
    time.sleep(600)
elif sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
