"""Terminal output. Control characters in text from a model, tool or file are escaped, not interpreted."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group
from rich.panel import Panel
from rich.text import Text

from quiesce import events as ev
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.tree import get_parent_id
from quiesce.errors import QuiesceError
from quiesce.utils.text import format_call, to_one_line, to_text

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


@cache
def get_console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_status(text: str, style: str = "dim", end: str = "\n") -> None:
    """Print `text` to stderr. Write errors are ignored, so that a closed terminal cannot block a run's cleanup."""
    with suppress(OSError):
        if sys.stderr.isatty():
            get_console().print(escape_controls(text), style=style, end=end)
        else:
            print(escape_controls(text), file=sys.stderr, end=end, flush=True)


def print_output(text: str, end: str = "\n") -> None:
    try:
        print(escape_controls(text) if sys.stdout.isatty() else text, end=end, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails again
        if not isinstance(error, BrokenPipeError):
            raise QuiesceError(
                f"Can't write the output: {error.strerror}. Use `quiesce runs` and `quiesce show` to read it."
            ) from None


def print_json(value: Any) -> None:
    print_output(json.dumps(value, ensure_ascii=sys.stdout.isatty() or sys.stdout.encoding != "utf-8"))


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_output("  ".join(map(set_cell_size, row, widths, strict=True)).rstrip())


def print_request(request: ev.Request) -> None:
    """Print `request` to stderr. An approval shows the tool and all arguments, untruncated."""
    if request.kind == "question":
        print_status(f"Question {request.id}: {request.why}", "bold")
        return
    if request.kind == "retry":
        print_status(f"{request.why} The work so far is kept. Try the model again? ({request.id})", "bold")
        return
    if request.kind == "limit":
        print_status(f"{request.why} Allow more? ({request.id})", "bold")
        return
    lines = [Text(request.tool, "bold")]
    for name, value in request.args.items():
        formatted_value = value if isinstance(value, str) and "\n" in value else json.dumps(value, ensure_ascii=False)
        lines.append(
            Text.assemble(
                (f"  {escape_controls(name)}: ", "cyan"), escape_controls(formatted_value).replace("\n", "\n  │ ")
            )
        )
    body = Group(*lines, Text(escape_controls(request.why), "yellow"))
    get_console().print(
        Panel(
            body,
            title=Text(f"Approve? {request.id}{request.worker and f', for worker {request.worker}'}"),
            title_align="left",
            expand=False,
        ),
        soft_wrap=False,
    )


def format_event(event: ev.Event, limit: int) -> str:
    """Format `event` for display, with its worker as a prefix and its values truncated according to `limit`."""
    return (f"[{event.worker.partition('.')[2]}] " if event.worker else "") + _format_event_body(event, limit)


def format_worker_tree(ledger: Ledger, run_id: str) -> Iterator[str]:
    """Yield the lines of a tree of the workers under `run_id`."""
    workers = [worker for worker in ledger.workers.values() if get_parent_id(worker.worker) == run_id]
    for worker in workers:
        is_last, call_count = (
            worker is workers[-1],
            sum(entry.call.worker == worker.worker for entry in ledger.entries.values()),
        )
        fields = [
            worker.worker,
            worker.name,
            f"{worker.status}, {call_count} call{'s' * (call_count != 1)}:",
            to_one_line(worker.goal, 80),
        ]
        yield ("└─ " if is_last else "├─ ") + " ".join(filter(None, fields))
        yield from (
            ("   " if is_last else "│  ") + child_line for child_line in format_worker_tree(ledger, worker.worker)
        )


def _format_event_body(event: ev.Event, limit: int) -> str:
    match event:
        case ev.WorkerChange():
            detail = event.reason or event.answer or (event.goal if event.status == "pending" else "")
            return f"{event.name or 'worker'} {event.status}{detail and ': '}{to_one_line(detail, limit)}"
        case ev.UserMessage() | ev.Text() | ev.Reasoning():
            return to_one_line(event.text, limit * 10)
        case ev.StatusChange():
            return f"{event.status}: {event.reason}" if event.reason else event.status
        case ev.Plan():
            return "\n".join(f"[{'x' if step.done else ' '}] {to_one_line(step.step, limit)}" for step in event.steps)
        case ev.Notice():
            return f"{event.kind}: {to_one_line(event.text, limit * 3)}"
        case ev.Retry():
            return event.reason
        case ev.ModelCall():
            return (
                f"{event.input_tokens:,} tokens in, {event.output_tokens:,} out, {event.seconds:.2f} s, {event.purpose}"
            )
        case ev.Request():
            return f"{event.id} {format_call(event.tool, event.args, limit)}: {event.why}"
        case ev.Decision():
            return f"{event.id} {event.verdict} {to_text(event.args or event.message or '')}".strip()
        case ev.ToolCall():
            return format_call(event.tool, event.args, limit)
        case ev.ToolReturn():
            return f"{event.tool}: {to_one_line(event.result.text, limit)} ({event.seconds:.2f} s)"
        case ev.Deregister():
            return event.ending if event.rollback else f"{event.ending}, keeping its work"
        case ev.HookRun():
            return f"{event.hook} {event.tool}: {event.result} {event.note}".strip()
        case ev.Interruption():
            return "stopped " + ", ".join(name or "the call" for name in event.stopped)
        case ev.Cleanup() | ev.EarlierRun():
            return str(event.receipt)
    return event.type


class ProgressPrinter:
    """Prints a run's events as they occur.

    A piped stdout receives only the final answer, because a model also emits text before its tool calls.
    """

    def __init__(self, *, as_json: bool) -> None:
        self.streams_to_stdout = not as_json and (
            sys.stdout.isatty() or os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        )
        self.has_streamed = False  # whether model text has been written to stdout
        self._steps: list[str] = []
        self._streaming_type: type | None = None

    def print_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Retry) and not event.void and self._streaming_type is ev.Text:
            return  # the text resumes at the same offset
        if type(event) is not self._streaming_type:
            self.end_line()
        match event:
            case ev.Text() if self.streams_to_stdout:
                with suppress(QuiesceError):
                    print_output(event.text, end="")
                self._streaming_type, self.has_streamed = ev.Text, True
            case ev.Text() | ev.Reasoning():
                print_status(event.text, end="")
                self._streaming_type = type(event)
            case ev.ToolCall():
                print_status(f"→ {format_event(event, 120)}", "cyan")
            case ev.WorkerChange() if event.status not in ("executing", "waiting"):
                print_status(format_event(event, 120), "magenta")
            case ev.Plan() if not event.worker and (steps := [step.step for step in event.steps]) != self._steps:
                self._steps = steps
                print_status(f"Plan:\n{format_event(event, 120)}", "magenta")
            case ev.Notice():
                print_status(format_event(event, 120), "dim" if event.kind == "progress" else "yellow")
            case ev.ToolReturn() if event.artifact is None:
                print_status(f"← {format_event(event, 200)}", "dim" if event.outcome == "ok" else "yellow")
            case ev.Retry():
                print_status(f"Trying again: {to_one_line(event.reason.split('. ')[0], 200)}", "yellow")

    def end_line(self) -> None:
        if self._streaming_type is ev.Text and self.streams_to_stdout:
            with suppress(QuiesceError):
                print_output("")
        elif self._streaming_type is not None:
            print_status("")
        self._streaming_type = None
