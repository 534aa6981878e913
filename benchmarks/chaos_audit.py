"""Compare the runs of a chaos benchmark with the records of the service that their tools called."""

import asyncio
import time
from contextlib import suppress

import psutil

from quiesce.events import FINAL

VIOLATIONS = (
    *("false receipts", "repeated effects", "leaks", "lost runs"),
    *("work lost to an outage", "secrets on disk", "broken threads"),
)
SETTLEMENT_TIMEOUT_SECONDS = 90


def find_false_claims(run, changes):
    """Yield each claim in the receipts of `run` that `changes`, a list of (timestamp, key, is_active), contradicts."""
    keys_by_call_id = {event.id: event.key for event in run.events if event.type == "tool_call"}
    is_active_by_key = {key: is_active for _, key, is_active in changes}
    for event in (event for event in run.events if event.type == "cleanup"):
        receipt = event.receipt
        changed_later = {key for timestamp, key, _ in changes if timestamp > event.at}
        active_keys = {key for key in is_active_by_key if is_active_by_key[key]} | changed_later
        problem_keys = {keys_by_call_id.get(item.id) for item in receipt.problems}
        standing_keys = {keys_by_call_id[item.id] for item in receipt.standing}
        for item in (*receipt.undone, *receipt.released):
            if keys_by_call_id[item.id] in active_keys:
                yield f"{item} is reported as rolled back or released, but the service had it afterwards"
        for item in receipt.standing:
            if not is_active_by_key.get(keys_by_call_id[item.id]) or keys_by_call_id[item.id] in changed_later:
                yield f"{item} is reported as standing, but the service did not keep it"
        for key in active_keys - problem_keys - standing_keys:
            yield f"the service had {key} after the receipt, which does not say so"


def find_surviving_processes(pids, end_time):
    """Yield the live processes among `pids`. One that started after `end_time` only reuses the pid."""
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < end_time + 1:
                yield process


async def audit_run(agent, server, run, counts):
    thread_id, receipts = run.thread_id, [event.receipt for event in run.events if event.type == "cleanup"]
    requests = [event for event in run.events if event.type == "request"]
    counts[f"runs {run.status}"] += 1
    counts["runs with workers"] += bool(run.workers)
    counts["runs that waited through an outage"] += any(request.kind == "retry" for request in requests)
    counts["runs stored by another version"] += run.row.agent != agent.name
    counts["receipts compared"] += len(receipts)
    counts["runs whose receipt was updated"] += len(receipts) > 1
    counts["runs left with an unknown outcome"] += not run.receipt.clean
    counts["requests that landed after a receipt"] += sum(
        is_active and timestamp > next(event.at for event in run.events if event.type == "cleanup")
        for timestamp, _, is_active in server.changes[thread_id]
    )
    for claim in find_false_claims(run, server.changes[thread_id]):
        counts["false receipts"] += 1
        print(f"Run {run.id} of {thread_id}: {claim}")
    actions = server.list_actions(thread_id)
    effects = [action for action in actions if not action.startswith("note")]
    counts["repeated effects"] += len(effects) - len(set(effects))
    counts["lost runs"] += sum(worker.status not in FINAL for worker in run.workers)
    pids = [int(action.split()[-1]) for action in actions if action.startswith("note pid")]
    for leak in (*run.receipt.leaked, *run.receipt.unstopped, *find_surviving_processes(pids, run.events[-1].at)):
        counts["leaks"] += 1
        print(f"Run {run.id} leaked {leak}")
    counts["work lost to an outage"] += "answered" in (run.reason or "") and bool(run.receipt.undone)
    counts["broken threads"] += (await agent.run("Still there?", thread_id, run.user_id)).answer != "Hello."


async def audit_runs(agent, server, run_ids, counts):
    """Wait until no hook is pending, then audit each run in `run_ids` and update `counts`."""
    deadline = time.monotonic() + SETTLEMENT_TIMEOUT_SECONDS
    while (
        await agent.manager.resources.store.queries.list_pending_finalization(agent.manager.resources.identity.names)
        and time.monotonic() < deadline
    ):
        await asyncio.sleep(0.5)
    for run_id in run_ids:
        await audit_run(agent, server, await agent.get(run_id), counts)
    counts["lost runs"] += len(await agent.manager.resources.store.queries.list_open())


def print_report(counts, run_count, start_time):
    """Print `counts`, and return whether any violation count is nonzero."""
    print(f"{run_count} runs in {time.monotonic() - start_time:.0f} s")
    for name in (*sorted(counts.keys() - set(VIOLATIONS)), *VIOLATIONS):
        print(f"{counts[name]:6}  {name}")
    return any(counts[name] for name in VIOLATIONS)
