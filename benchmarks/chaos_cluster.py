"""Run the `chaos` scripts over HTTP, on Postgres with three workers that are randomly killed, paused and redeployed."""

import argparse
import asyncio
import functools
import os
import random
import signal
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

from support import chaos_world, postgres, victim, world
from support.checks import find_on_disk
from support.server import ScriptedServer
from support.service import ServiceProcess, serve_agent

from benchmarks.chaos import generate_script
from benchmarks.chaos_audit import audit_runs, print_report

LEASE_SECONDS = 3  # shorter than the default of 15, so that more faults can be injected


def start_worker(machine, version):
    return ServiceProcess("worker", agent="support.chaos_world:agent", machine=machine, WORLD_VERSION=str(version))


async def send_with_retries(send, request, **options):
    """Repeat `request` after HTTP 503, which the server returns if it misses its short lease on a busy machine."""
    request.headers.setdefault("Idempotency-Key", uuid.uuid4().hex)
    for _ in range(60):
        if (reply := await send(request, **options)).status_code != 503:
            break
        await reply.aclose()
        await asyncio.sleep(1)
    return reply


async def run_trial(client, seed):
    rng = random.Random(seed)
    run_id = await client.start(generate_script(rng))

    async def submit_decisions():
        while (run := await client.wait_until_settled(run_id))["receipt"] is None:
            decisions = [{"id": item["id"], "type": victim.choose_decision(item)} for item in run["pending"]]
            if any(item["type"] == "cancel" for item in decisions):
                return
            if decisions:  # a worker may have retried the model first, which results in HTTP 409
                await client.post(f"/runs/{run_id}/decisions", json={"decisions": decisions})

    decision_task = asyncio.create_task(submit_decisions())
    await asyncio.wait([decision_task], timeout=rng.random() * 4 if rng.random() < 0.25 else 120)
    decision_task.result() if decision_task.done() else decision_task.cancel()
    await client.request_json("POST", f"/runs/{run_id}/cancel")
    return run_id


async def inject_faults(workers, rng, counts, stop_event):
    """Kill, terminate or pause one worker at a time until `stop_event` is set.

    A paused worker resumes after other workers have claimed its runs, or just before.
    """
    while not stop_event.is_set():
        await asyncio.sleep(rng.random())
        name, fault = rng.choice(list(workers)), rng.choice(["killed", "killed", "frozen", "frozen", "terminated"])
        counts[f"workers {fault}"] += 1
        if fault == "frozen":
            workers[name].signal(signal.SIGSTOP)
            await asyncio.sleep(LEASE_SECONDS * rng.uniform(0.7, 2.2))
            workers[name].signal(signal.SIGCONT)
            continue
        workers[name].signal(signal.SIGKILL if fault == "killed" else signal.SIGTERM)
        await workers[name].wait_for_exit()
        workers[name].kill()
        workers[name] = await start_worker(name, rng.randrange(chaos_world.VERSIONS)).wait_until_ready()


async def main(runs, seed):
    counts, semaphore, stop_event, start_time = Counter(), asyncio.Semaphore(30), asyncio.Event(), time.monotonic()
    with ScriptedServer() as server, postgres.Postgres() as database, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(server.env, QUIESCE_HOME=f"{directory}/home", QUIESCE_LEASE_SECONDS=str(LEASE_SECONDS))
        os.environ.update(QUIESCE_DATABASE_URL=database.url(), QUIESCE_SECRET_KEY=postgres.KEY)
        Path("quiesce.yaml").write_text("service: {canary_seconds: 0, runs: 10}")
        workers = {name: start_worker(name, 0) for name in "abc"}

        async def run_limited_trial(index):
            async with semaphore:
                return await run_trial(client, seed * runs + index)

        try:
            async with serve_agent(agent := chaos_world.create_agent(0), work=False, rate=10**6) as client:
                client.send = functools.partial(send_with_retries, client.send)
                await asyncio.gather(*(worker.wait_until_ready() for worker in workers.values()))
                fault_task = asyncio.create_task(inject_faults(workers, random.Random(seed), counts, stop_event))
                run_ids = await asyncio.gather(*map(run_limited_trial, range(runs)))
                stop_event.set()
                await fault_task
                await asyncio.sleep(3)  # let a worker that has just resumed rerun its hooks
                await audit_runs(agent, server, run_ids, counts)
            counts["leases lost"] = sum(log.read_text().count("taken for dead") for log in Path().glob("*.log"))
        finally:
            for worker in workers.values():
                worker.kill()
        counts["repeated effects"] += len(server.duplicate_actions)
        counts["leaks"] += len(list(Path(".quiesce-shared/work").iterdir())) + len(
            database.execute_sql("TABLE secrets")
        )
        database.execute_sql("CHECKPOINT")
        files_with_secret = [
            *find_on_disk(Path(directory), world.TOKEN),
            *find_on_disk(Path(database.folder), world.TOKEN),
        ]
        counts["secrets on disk"] += len(files_with_secret) + (world.TOKEN in repr(server.requests))
    return print_report(counts, runs, start_time)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    raise SystemExit(asyncio.run(main(**vars(parser.parse_args()))))
