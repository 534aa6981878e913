"""Measure cross-machine cancel latency, and the failover time after a worker is killed, with the default lease."""

import asyncio
import os
import tempfile
import time

from support import postgres, world
from support.checks import wait_until
from support.server import ScriptedServer, build_script, tool_call
from support.service import ServiceProcess, serve_agent

from benchmarks.served import format_percentiles


async def main(server, workers):
    async def start_blocking_run(thread_id):
        run_id = await client.start(
            build_script(tool_call("book", room="4"), tool_call("sleep_for", seconds=600)), thread_id
        )
        await wait_until(lambda: "note sleeping" in server.list_actions(thread_id))
        return run_id

    async with serve_agent(world.create_agent(), work=False) as client:
        await workers[0].wait_until_ready()
        cancel_latencies = []
        for index in range(20):
            run_id, start_time = await start_blocking_run(str(index)), time.monotonic()
            assert (await client.request_json("POST", f"/runs/{run_id}/cancel"))["receipt"]["clean"]
            cancel_latencies.append(time.monotonic() - start_time)
        print(f"A cancel, to its receipt, ms: {format_percentiles(cancel_latencies)}")
        await start_blocking_run("killed")
        workers.append(ServiceProcess("worker", machine="b"))
        await workers[1].wait_until_ready()
        workers[0].kill()
        start_time = time.monotonic()
        await wait_until(lambda: server.list_actions("killed") == ["book 4", "note sleeping", "note sleeping"], 60)
        print(f"From a kill until the run goes on: {time.monotonic() - start_time:.1f} s")


if __name__ == "__main__":
    with ScriptedServer() as server, postgres.Postgres() as database, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(server.env, QUIESCE_HOME=f"{directory}/home")
        os.environ.update(QUIESCE_DATABASE_URL=database.url(), QUIESCE_SECRET_KEY=postgres.KEY)
        workers = [ServiceProcess("worker", machine="a")]
        try:
            asyncio.run(main(server, workers))
        finally:
            for worker in workers:
                worker.kill()
