"""Check that memory use stays constant over many completed, approved, cancelled and embedded runs in one process."""

import argparse
import asyncio
import gc
import multiprocessing
import os
import tempfile
import threading

import psutil
from support import world
from support.server import build_script, serve_until_killed, tool_call


async def run_scenario(agent, graph, index):
    match index % 4:
        case 0:
            run = await agent.run(
                build_script(tool_call("login"), tool_call("watch", page="p", token="$secret"), "Done.")
            )
        case 1:
            run = await agent.run(build_script(tool_call("book", room="vip"), "Done."))
            await run.approve()
        case 2:
            run = await agent.start(build_script(tool_call("book", room="1"), tool_call("sleep_for", seconds=30)))
            async for event in run:
                if event.type == "tool_call" and event.tool == "sleep_for":
                    await asyncio.sleep(0.01)
                    await run.cancel()
        case _:
            output = await graph.ainvoke({"messages": build_script(tool_call("calculator", expression="1+1"), "Done.")})
            run = await agent.get(output["quiesce"]["id"])
    assert (await run.wait()).status == ("cancelled" if index % 4 == 2 else "completed") and run.receipt.clean


async def main(run_count):
    print(f"{'runs':>7} {'RSS MB':>7} {'objects':>8} {'threads':>8} {'descriptors':>12}")
    async with world.create_agent() as agent:
        graph, process = agent.compile(), psutil.Process()
        for finished_count in range(8, run_count + 1, 8):
            await asyncio.gather(*(run_scenario(agent, graph, index) for index in range(8)))
            if finished_count % (run_count // 5) == 0:
                await asyncio.sleep(0.2)
                gc.collect()
                metrics = (
                    process.memory_info().rss / 1e6,
                    len(gc.get_objects()),
                    threading.active_count(),
                    process.num_fds(),
                )
                print("{:7} {:7.1f} {:8} {:8} {:12}".format(finished_count, *metrics), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000, help="a multiple of 40")
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_until_killed, args=(child_pipe,), daemon=True).start()
    with tempfile.TemporaryDirectory() as home_directory:
        os.environ.update(parent_pipe.recv(), QUIESCE_HOME=home_directory)
        asyncio.run(main(parser.parse_args().runs))
