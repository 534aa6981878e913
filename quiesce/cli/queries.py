"""The read-only commands, `quiesce runs` and `quiesce show`."""

import time

from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.cli import render
from quiesce.cli.context import COMPLETED, CommandContext
from quiesce.utils.text import to_one_line


def _format_status(row: Row) -> str:
    if row.owing:
        return f"{row.status}, leaked"
    return row.status if row.ended or row.owner or row.status == "waiting" else "crashed"


def _format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


async def list_runs(ctx: CommandContext, limit: int, thread_id: str | None) -> int:
    rows = await ctx.store.queries.list_latest(limit, thread_id)
    if ctx.as_json:
        field_names = ("id", "thread_id", "agent", "user_id", "status", "goal", "created", "updated")
        summaries = [
            {**{name: getattr(row, name) for name in field_names}, "crashed": _format_status(row) == "crashed"}
            for row in rows
        ]
        render.print_json({"runs": summaries})
    elif not rows:
        render.print_status(f"No runs in {ctx.store.location}.")
    else:
        cells = [
            [row.id, _format_status(row), _format_timestamp(row.created), row.thread_id, to_one_line(row.goal, 50)]
            for row in rows
        ]
        render.print_table([["RUN", "STATUS", "STARTED", "THREAD", "GOAL"], *cells])
    await ctx.report_recoverable_runs()
    return COMPLETED


async def show_run(ctx: CommandContext, run_id: str) -> int:
    row, events = await ctx.store.read_run(run_id.partition("-")[0])
    ledger = Ledger(events)
    if ctx.as_json:
        event_dicts = [event.to_dict() for event in events]
        render.print_json({"id": row.id, "thread_id": row.thread_id, **ledger.to_summary(), "events": event_dicts})
        return COMPLETED
    render.print_output(
        f"Run {row.id}, {_format_status(row)}. Thread {row.thread_id}, agent {row.agent}, "
        f"{_format_timestamp(row.created)}."
    )
    for event in events:
        text = render.format_event(event, 400).replace("\n", "\n" + " " * 24)
        render.print_output(f"{max(0, event.at - row.created):8.2f} s  {event.type:<12}{text}")
    if ledger.workers:
        render.print_output("\n".join([row.id, *render.format_worker_tree(ledger, row.id)]))
    usage = ledger.usage
    render.print_output(
        f"Model calls: {usage.model_calls}. Tokens: {usage.input_tokens:,} in, {usage.output_tokens:,} out."
    )
    for request in ledger.pending_requests:
        render.print_request(request)
    return COMPLETED
