"""Runs that kill their own process at a failpoint. They start from a fork server with preloaded imports."""

import asyncio
import multiprocessing
import os
import signal
from contextlib import suppress

from quiesce import DecisionError
from quiesce.utils import failpoints
from support import world


def choose_decision(request, cancel_at="vip-last"):
    """Cancel at the booking of `cancel_at`, deny what could repeat an effect, and approve the rest."""
    if request["args"].get("room") == cancel_at:
        return "cancel"
    return "deny" if "could repeat" in request["why"] else "approve"


async def decide_next_request(run, cancel_at="vip-last"):
    request = run.pending[0]
    verdict = choose_decision(request.to_dict(), cancel_at)
    with suppress(DecisionError):  # another process has cancelled it
        await (run.cancel() if verdict == "cancel" else getattr(run, verdict)(request.id))
    await run.wait()


def _run_until_failpoint(env, cwd, text, thread, point, occurrence, cancel_at, make_agent):
    os.environ.update(env)
    os.chdir(cwd)
    hit_points = []

    def record_failpoint(name):
        hit_points.append(name)
        if point in (name, None) and (hit_points.count(name) if point else len(hit_points)) == occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        async with make_agent() as agent:
            run = await agent.run(text, thread)
            while run.status == "waiting":
                await decide_next_request(run, cancel_at)

    failpoints.listener = record_failpoint
    asyncio.run(main())


def start_process(text, thread, *, point=None, occurrence=0, cancel_at="vip-last", make_agent=world.create_agent):
    """Start a run that decides by `choose_decision` and is killed at `occurrence` of `point` (None: any failpoint)."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.victim", "support.chaos_world"])
    env = {name: value for name, value in os.environ.items() if name.startswith(("QUIESCE_", "OPENAI_", "WORLD_"))}
    process = context.Process(
        target=_run_until_failpoint, args=(env, os.getcwd(), text, thread, point, occurrence, cancel_at, make_agent)
    )
    process.start()
    return process


async def wait_for_exit(process):
    while process.exitcode is None:  # joining on a thread would race with `multiprocessing` for the status
        await asyncio.sleep(0.005)
    return process.exitcode


async def expire_other_owners(agent):
    """On Postgres, delete the other owners' leases instead of waiting for them to expire."""
    if agent.manager.resources.store.is_shared:
        sql = "DELETE FROM owners WHERE owner != ?"
        await agent.manager.resources.store.db.run(lambda db: db.execute(sql, (db.owner,)).rowcount)
