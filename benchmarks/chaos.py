"""Run tasks in subprocesses under seeded cancels, slow services, tool faults, outages, kills and deploys."""

import argparse
import asyncio
import functools
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import chaos_world, victim, world
from support.checks import find_on_disk
from support.server import ScriptedServer, build_script, tool_call

from benchmarks.chaos_audit import audit_runs, print_report


def generate_script(rng, worker_suffix=""):
    """Return a random model script. Half of the top-level scripts delegate to workers.

    `worker_suffix` keeps the effects of different workers distinct, and is empty for a top-level script.
    """
    failing_call = tool_call("reserve", room=f"e{worker_suffix}", land_after=0, fault="exception")
    outage = {"outage": rng.choice([401, 429, 503]), "count": rng.choice([1, 2, 9]), "id": rng.random()}
    scenarios = [
        [tool_call("reserve", room=f"s{worker_suffix}", land_after=rng.random() * 3, fault="")],
        [tool_call("reserve_async", room=f"y{worker_suffix}", land_after=rng.random() * 3)],
        [tool_call("reserve", room=f"t{worker_suffix}", land_after=0.3 + rng.random(), fault="client timeout")],
        [failing_call, failing_call],
        [
            {
                **outage,
                "count": min(outage["count"], 2 if outage["outage"] == 401 else 9),
                "then": tool_call("book", room=f"o{worker_suffix}"),
            }
        ],
        [tool_call("login", scope=worker_suffix), tool_call("watch", page=f"p{worker_suffix}", token="$secret")],
        [tool_call("book", room=f"a{worker_suffix}", delay=rng.random() / 30)],
        [
            [
                tool_call("book", room=f"b{worker_suffix}"),
                tool_call("book", room=f"vip{worker_suffix}"),
                tool_call("calculator", expression="1+1"),
            ]
        ],
        [tool_call("spawn")],
        [tool_call("invite", who=f"Li{worker_suffix}")],
        [tool_call("sleep_for", seconds=rng.random() / 10)],
        [tool_call("raise_error", kind=rng.choice(["lost", "bug"]), where=worker_suffix)],
        [tool_call("book", room=f"flaky{worker_suffix}")],
    ]
    selected_scenarios = rng.sample(scenarios, rng.randint(1, 3) if worker_suffix else rng.randint(2, 6))
    if not worker_suffix and rng.random() < 0.5:
        worker_scripts = [generate_script(rng, str(index)) for index in range(rng.randint(1, 4))]
        selected_scenarios.insert(rng.randint(0, 2), [tool_call("delegate", tasks=worker_scripts)])
    final_step = rng.choice(["Done.", "Done.", "", "Done." if worker_suffix else tool_call("book", room="vip-last")])
    return build_script(*(step for scenario in selected_scenarios for step in scenario), final_step)


async def get_latest_run(agent, thread_id):
    rows = await agent.manager.resources.store.queries.list_latest(1, thread_id)
    return await agent.get(rows[0].id) if rows else None


async def run_trial(agent, seed, counts):
    """Start a run in a subprocess, inject a fault and recover the run. Return its ID, or None if it was lost."""
    rng, thread_id = random.Random(seed), f"thread-{seed}"
    fault = rng.choice(["nothing", "cancel", "sigterm", "kill at a point", "kill at a time", "kill at a time"])
    make_agent = functools.partial(chaos_world.create_agent, rng.randrange(chaos_world.VERSIONS))
    occurrence = rng.randint(1, 60) if fault == "kill at a point" else 0
    process = victim.start_process(generate_script(rng), thread_id, occurrence=occurrence, make_agent=make_agent)
    delay, recovery = rng.random(), rng.choice(["resume", "cancel"])
    exit_task = asyncio.create_task(victim.wait_for_exit(process))
    while not (run := await get_latest_run(agent, thread_id)) and not exit_task.done():
        await asyncio.sleep(0.01)
    await asyncio.wait([exit_task], timeout=delay)
    if not exit_task.done() and fault == "cancel":
        await run.cancel()
    elif not exit_task.done() and fault in ("sigterm", "kill at a time"):
        process.terminate() if fault == "sigterm" else process.kill()
    counts[f"process {({0: 'exited', -9: 'killed', -15: 'terminated'})[await exit_task]}"] += 1
    if (run := await get_latest_run(agent, thread_id)) is None:
        counts["lost runs"] += 1
        return None
    if recovery == "resume":
        await run.resume()
        while (await run.wait()).pending:
            await victim.decide_next_request(run)
    await run.cancel()
    await run.resume()  # run the hooks that the subprocess left pending, as a program does at startup
    if seed % 50 == 0:  # while other runs hold secrets
        counts["secrets on disk"] += len(await asyncio.to_thread(find_on_disk, agent.home, world.TOKEN))
    return run.id


async def main(runs, seed):
    counts, semaphore, start_time = Counter(), asyncio.Semaphore(8), time.monotonic()
    with ScriptedServer() as server, tempfile.TemporaryDirectory() as home_directory:
        os.environ.update(server.env, QUIESCE_HOME=home_directory)

        async def run_limited_trial(index):
            async with semaphore:
                return await run_trial(agent, seed * runs + index, counts)

        for version in range(chaos_world.VERSIONS - 1):  # register the previously deployed versions
            async with chaos_world.create_agent(version):
                pass
        async with chaos_world.create_agent(chaos_world.VERSIONS - 1) as agent:
            run_ids = await asyncio.gather(*map(run_limited_trial, range(runs)))
            await audit_runs(agent, server, filter(None, run_ids), counts)
        counts["repeated effects"] += len(server.duplicate_actions)
        counts["leaks"] += len(list(Path(home_directory, "work").iterdir()))
        counts["secrets on disk"] += len(find_on_disk(Path(home_directory), world.TOKEN)) + (
            world.TOKEN in repr(server.requests)
        )
    return print_report(counts, runs, start_time)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    raise SystemExit(asyncio.run(main(**vars(parser.parse_args()))))
