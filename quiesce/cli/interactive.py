"""Follows a run in a terminal: prints progress, handles signals, prompts for decisions and reports the outcome."""

import asyncio
import json
import os
import signal
import sys
import termios
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from quiesce import events as ev
from quiesce.agent.run import Run
from quiesce.cancellation.shutdown import TERMINATED
from quiesce.cli import context, render
from quiesce.cli.context import CommandContext
from quiesce.errors import DecisionError, InputError
from quiesce.runtime.control import CANCELLED
from quiesce.runtime.lifecycle import settlement

_STOP_REASONS = {
    signal.SIGINT: CANCELLED,
    signal.SIGTERM: TERMINATED,
    signal.SIGHUP: "Its terminal was closed.",
}


class SignalHandler:
    """Stops the agent directly in the signal handler, because a tool may be blocking the event loop."""

    def __init__(self, ctx: CommandContext) -> None:
        self.caught_signal: signal.Signals | None = None
        self._agent = ctx.agent
        self._is_prompting = False

    def __enter__(self) -> SignalHandler:
        handled_signals = [
            signal_number
            for signal_number in _STOP_REASONS
            if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN
        ]
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal) for signal_number in handled_signals
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: Any) -> None:
        self.caught_signal = signal.Signals(signal_number)
        if self._is_prompting:
            self._is_prompting = False
            raise KeyboardInterrupt if signal_number == signal.SIGINT else EOFError
        self.apply_caught_signal()

    def apply_caught_signal(self) -> None:
        """Stop the agent if a signal has been caught."""
        if self.caught_signal:
            self._agent.stop(_STOP_REASONS[self.caught_signal])

    @contextmanager
    def _mark_prompting(self) -> Iterator[None]:
        self._is_prompting = True
        try:
            yield
        finally:
            self._is_prompting = False

    def read_input(self, prompt: str) -> str:
        """Read a line from stdin. It blocks the event loop, so call it only while no run is executing.

        Raises:
            KeyboardInterrupt: On SIGINT.
            EOFError: On end of input, SIGTERM or SIGHUP.
        """
        with self._mark_prompting():
            if sys.stdin.isatty() and sys.stdout.isatty():
                import readline  # noqa: F401 - enables line editing in `input`

                return input(prompt)
            if sys.stdin.isatty():
                render.print_status(prompt, "bold", end="")
            return input()


def parse_edit(text: str) -> dict[str, Any]:
    try:
        if isinstance(args := json.loads(text), dict):
            return args
    except ValueError, RecursionError:
        pass
    raise InputError('The arguments must be a JSON object, such as {"path": "notes.txt"}.')


async def _prompt_for_decision(run: Run, request: ev.Request, signals: SignalHandler) -> None:
    if request.kind == "question":
        return await run.reply(signals.read_input("Your reply: "), request.id)
    if request.kind == "retry":
        if (choice := signals.read_input("[r]etry, or [f]ail the run: ").strip().lower()) not in (
            "r",
            "retry",
            "f",
            "fail",
        ):
            raise InputError("Type r or f. Ctrl-D leaves the run waiting.")
        return await (run.approve(request.id) if choice.startswith("r") else run.deny(request.id))
    if request.kind == "limit":
        is_approved = signals.read_input("[y]es or [n]o: ").strip().lower() in ("y", "yes", "是")
        return await (run.approve(request.id) if is_approved else run.deny(request.id))
    allow_option = f"[a]llow the {request.scope} in this thread, " if request.scope else ""
    match (
        signals.read_input(f"[y]es, {render.escape_controls(allow_option)}[n]o, [e]dit or [c]ancel the run: ")
        .strip()
        .lower()
    ):
        case "a" | "allow" | "always":
            await run.approve(request.id, always=True)
        case "y" | "yes" | "是":
            await run.approve(request.id)
        case "n" | "no" | "否":
            await run.deny(request.id, signals.read_input("Why not? (Enter to skip) ").strip() or None)
        case "e" | "edit":
            await run.approve(request.id, parse_edit(signals.read_input("The arguments to change, as JSON: ")))
        case "c" | "cancel":
            await run.cancel()
        case _:
            raise InputError(f"Type y, {'a, ' if allow_option else ''}n, e or c.")
    return None


async def _resolve_pending_request(run: Run, signals: SignalHandler) -> bool:
    """Prompt until the first pending request is decided. Return False on end of input."""
    request = run.pending[0]
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # discard input typed before the request was displayed
    render.print_request(request)
    while request in run.pending:
        try:
            await _prompt_for_decision(run, request, signals)
        except (DecisionError, InputError) as error:
            render.print_status(str(error), "red")
        except KeyboardInterrupt:
            render.print_status("")
            await run.cancel()
        except EOFError:
            render.print_status("")
            return False
    return True


@asynccontextmanager
async def _forward_stdin(run: Run, unsent_messages: list[str] | None) -> AsyncIterator[None]:
    """Send lines from stdin to `run`, appending rejected ones to `unsent_messages`. None disables forwarding."""
    if unsent_messages is None:
        yield
        return
    loop, send_tasks = asyncio.get_running_loop(), []

    async def send_message(text: str) -> None:
        try:
            await run.send(text)
            render.print_status("Added to the request.")
        except InputError:
            unsent_messages.append(text)

    def read_line() -> None:
        if not (line := os.read(sys.stdin.fileno(), 65536)):
            loop.remove_reader(sys.stdin)
        elif text := line.decode(sys.stdin.encoding, errors="replace").strip():
            send_tasks.append(loop.create_task(send_message(text)))

    loop.add_reader(sys.stdin, read_line)
    try:
        yield
    finally:
        loop.remove_reader(sys.stdin)
        await asyncio.gather(*send_tasks)


async def follow_run(
    ctx: CommandContext, run: Run, signals: SignalHandler, since: float = 0.0, unsent_messages: list[str] | None = None
) -> int:
    """Print the run's events from timestamp `since` until it ends or must wait, and return the exit code."""
    progress = render.ProgressPrinter(as_json=ctx.as_json)
    while True:
        signals.apply_caught_signal()  # a signal may have arrived before the run was registered
        async with _forward_stdin(run, unsent_messages):
            async for event in run:
                if event.at >= since and not (ctx.as_json and isinstance(event, ev.Text)):
                    progress.print_event(event)
        progress.end_line()
        if run.status == "waiting" and signals.caught_signal == signal.SIGINT:
            await run.cancel()
        elif not (
            run.pending
            and ctx.is_interactive
            and not signals.caught_signal
            and await _resolve_pending_request(run, signals)
        ):
            await settlement.wait_for_replies(ctx.agent.manager.resources)  # the process may be about to exit
            return report_run(ctx, run, is_answer_printed=progress.has_streamed and run.status == "completed")


def report_run(ctx: CommandContext, run: Run, *, is_answer_printed: bool = False) -> int:
    """Print the run's outcome or pending requests, and return the exit code."""
    if ctx.as_json:
        render.print_json(run.to_dict())
    elif run.answer is not None and not is_answer_printed:
        render.print_output(run.answer)
    if run.receipt is None:
        for request in run.pending:
            render.print_request(request)
            accept_args = ("reply", request.id, "TEXT") if request.kind == "question" else ("approve", request.id)
            render.print_status(
                f"To go on: {ctx.format_command(*accept_args)}\nor:       {ctx.format_command('deny', request.id)}",
                "bold",
            )
        render.print_status(f"Run {run.id} is waiting. `{ctx.format_command('cancel', run.id)}` ends it.")
        return context.WAITING
    if run.reason and run.reason != CANCELLED:
        has_failed = run.status == "failed"
        render.print_status(f"Error: {run.reason}" if has_failed else run.reason, "red" if has_failed else "yellow")
    if run.receipt.format_lines():
        render.print_status(str(run.receipt), "" if run.receipt.clean else "bold red")
    if run.ledger.is_finalization_pending:
        render.print_status(f"To finish the cleanup later: {ctx.format_command('resume', run.id)}", "bold")
    if run.status != "failed" or run.usage.model_calls:
        call_count, token_count = run.usage.model_calls, run.usage.total_tokens
        render.print_status(
            f"Run {run.id} {run.status}: {call_count} model call{'s' * (call_count != 1)}, {token_count:,} tokens."
        )
    if run.status == "completed":
        return context.COMPLETED if run.receipt.clean else context.NOT_CLEAN
    return context.FAILED if run.status == "failed" else context.CANCELLED
