"""Write a fixture home in the current storage format, with a completed, a waiting and a crashed run."""

import asyncio
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import world
from support.server import ScriptedServer, build_script, tool_call

from quiesce import Limits
from quiesce.checkpoints.migrations import FORMAT
from quiesce.utils import failpoints

NO_EXPIRY = Limits(wait_seconds=1e12, secret_seconds=1e12)
ACQUIRE_CALLS = tool_call("login"), tool_call("book", room="4")
WATCH_CALL = tool_call("watch", page="p", token="$secret")


def create_agent(**options):
    return world.create_agent(limits=NO_EXPIRY, **options)


async def populate_home(home):
    async with create_agent(home=home, workspace="/srv/workspace") as agent:
        await agent.memory.add("I like tea", user_id="ann")
        await agent.run(build_script(tool_call("book", room="一号"), "订好了。"), "finished", "ann")
        await agent.run(build_script(*ACQUIRE_CALLS, tool_call("book", room="vip"), WATCH_CALL, "Done."), "waiting")
        hit_points = []

        def kill_on_second_call(point):
            hit_points.append(point)
            if hit_points.count("call.returned") == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        failpoints.listener = kill_on_second_call
        await agent.run(build_script(*ACQUIRE_CALLS, WATCH_CALL, "Done."), "crashed")


if __name__ == "__main__":
    with ScriptedServer() as server, tempfile.TemporaryDirectory() as home:
        os.environ.update(server.env)
        if not (pid := os.fork()):
            asyncio.run(populate_home(home))
        os.waitpid(pid, 0)
        sqlite3.connect(f"{home}/quiesce.db").execute("PRAGMA wal_checkpoint(TRUNCATE)").connection.close()
        shutil.copytree(
            home, Path(__file__).with_name(f"format-{FORMAT}"), ignore=shutil.ignore_patterns("owners", ".*")
        )
