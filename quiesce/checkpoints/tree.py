"""Worker ids and events. A worker's events are stored in its root run's ledger, which orders the whole tree."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace

from quiesce import events as ev


def get_root_id(run_id: str) -> str:
    """Return the root run's id. A worker id is its parent's id, a dot and a number."""
    return run_id.partition(".")[0]


def get_parent_id(worker_id: str) -> str:
    return worker_id.rpartition(".")[0]


def iter_lineage(worker_id: str) -> Iterator[str]:
    """Yield `worker_id` and the ids of its ancestor workers."""
    while "." in worker_id:
        yield worker_id
        worker_id = get_parent_id(worker_id)


def is_within(worker_id: str, run_id: str) -> bool:
    return f"{worker_id}.".startswith(f"{run_id}.")


def _build_interim_receipt(calls: dict[str, ev.ToolCall], hooks: list[ev.HookRun]) -> ev.Receipt:
    """Build a worker's receipt from its `hooks`. The root run's receipt supersedes it."""
    receipt = ev.Receipt()
    for hook_run in hooks:
        done_section = receipt.undone if hook_run.hook == "undo" else receipt.released
        section = {"done": done_section, "declined": receipt.standing, "failed": receipt.leaked}[hook_run.result]
        section.append(ev.Item(hook_run.id, hook_run.tool, calls[hook_run.id].args, hook_run.note))
    return receipt


def iter_worker_events(events: Iterable[ev.Event], worker_id: str) -> Iterator[ev.Event]:
    """Yield the `events` of the worker `worker_id`, converted to those of a standalone run."""
    calls, hooks, answer, is_ending = dict[str, ev.ToolCall](), list[ev.HookRun](), None, False
    for event in events:
        if isinstance(event, ev.WorkerChange) and event.worker == worker_id:
            if event.status == "pending":
                yield ev.UserMessage(event.goal, worker_id, at=event.at)
            elif event.status in ("stopping", *ev.FINAL) and not is_ending:
                is_ending = True
                final_status: ev.Final = next((status for status in ev.FINAL if status == event.status), "failed")
                yield ev.Deregister(final_status, event.reason, at=event.at)
            if event.status in ev.FINAL:
                yield ev.Cleanup(_build_interim_receipt(calls, hooks), answer := event.answer, at=event.at)
            yield ev.StatusChange(event.status, event.reason, at=event.at)
        elif is_within(event.worker, worker_id):
            calls |= {event.id: event} if isinstance(event, ev.ToolCall) else {}
            hooks += [event] if isinstance(event, ev.HookRun) else []
            yield replace(event, worker="") if event.worker == worker_id else event
        elif isinstance(event, ev.Cleanup) and is_ending:
            sections = (getattr(event.receipt, section.name) for section in fields(ev.Receipt))
            receipt = ev.Receipt(*([item for item in items if item.id in calls] for items in sections))
            yield ev.Cleanup(receipt, answer, at=event.at)
