"""The commands that start or continue a run."""

import secrets
import signal
import sys
import time
from collections.abc import Awaitable, Callable

from quiesce.agent.run import Run
from quiesce.cli import context, render
from quiesce.cli.context import CommandContext
from quiesce.cli.interactive import SignalHandler, follow_run, parse_edit
from quiesce.errors import InputError, ThreadBusy
from quiesce.models.local import DEFAULT_MODEL
from quiesce.runtime.lifecycle.admission import MAX_MESSAGE_CHARS
from quiesce.settings import LOCAL_USER
from quiesce.utils.text import decode_text, validate_id


async def _print_startup_notices(ctx: CommandContext) -> None:
    """Check that a model is configured, and print notices about the default model and recoverable runs."""
    model_chain = ctx.agent.manager.resources.models
    model_chain.require_model()
    if getattr(model_chain.clients[0].model, "source", None) == DEFAULT_MODEL:
        render.print_status(
            f"Using the small local model {DEFAULT_MODEL}. For a stronger one, set QUIESCE_MODEL, OPENAI_BASE_URL "
            "and OPENAI_API_KEY."
        )
    await ctx.report_recoverable_runs()


async def _resolve_user_id(ctx: CommandContext, thread_id: str | None, user_id: str | None) -> str | None:
    """Return `user_id` if set, otherwise the user of the thread's latest run, otherwise `LOCAL_USER`."""
    latest_rows = (
        await ctx.store.queries.list_latest(1, validate_id(thread_id, "thread_id"))
        if user_id is None and thread_id is not None
        else []
    )
    return latest_rows[0].user_id if latest_rows else LOCAL_USER if user_id is None else user_id


def _read_goal_from_stdin() -> str:
    data = sys.stdin.buffer.read(4 * MAX_MESSAGE_CHARS + 4)
    if len(data) == 4 * MAX_MESSAGE_CHARS + 4:
        raise InputError(f"The message is over {MAX_MESSAGE_CHARS:,} characters. Pass the path of a file instead.")
    try:
        return decode_text(data)
    except UnicodeError:
        raise InputError("The goal on stdin is not Unicode text. The input must be encoded as UTF-8.") from None


async def run_goal(ctx: CommandContext, text: str, thread_id: str | None, user_id: str | None) -> int:
    text = _read_goal_from_stdin() if text == "-" else text
    with SignalHandler(ctx) as signals:
        async with ctx.agent as agent:
            if text.strip():
                await _print_startup_notices(ctx)
            return await follow_run(
                ctx,
                await agent.start(
                    text, thread_id, await _resolve_user_id(ctx, thread_id, user_id), attended=ctx.is_interactive
                ),
                signals,
            )


async def run_chat(ctx: CommandContext, thread_id: str | None, user_id: str | None) -> int:
    thread_id, exit_code = thread_id or secrets.token_hex(8), context.COMPLETED
    unsent_messages: list[str] | None = [] if ctx.is_interactive else None
    with SignalHandler(ctx) as signals:
        async with ctx.agent as agent:
            await _print_startup_notices(ctx)
            user_id = await _resolve_user_id(ctx, thread_id, user_id)
            render.print_status(
                f"Ctrl-D exits. `{ctx.format_command('chat', '--thread', thread_id)}` resumes this thread."
            )
            for row in await ctx.store.queries.list_latest(1, thread_id):
                if row.status == "waiting" and row.kind == "chat":
                    exit_code = await follow_run(ctx, await agent.get(row.id), signals, time.time())
            while exit_code != context.WAITING and signals.caught_signal in (None, signal.SIGINT):
                signals.caught_signal = None
                try:
                    text = unsent_messages.pop(0) if unsent_messages else signals.read_input("> ")
                except EOFError, KeyboardInterrupt:
                    break
                if text.strip() in ("/exit", "/quit", "exit", "quit"):
                    break
                if text.strip():
                    run = await agent.start(text, thread_id, user_id, attended=ctx.is_interactive)
                    exit_code = await follow_run(ctx, run, signals, unsent_messages=unsent_messages)
                if signals.caught_signal and not sys.stdin.isatty():
                    break
    return context.COMPLETED if sys.stdin.isatty() and exit_code != context.WAITING else exit_code


async def _continue_run(ctx: CommandContext, id: str, action: Callable[[Run, str | None], Awaitable[object]]) -> int:
    """Apply `action` to the run that `id` identifies, and follow the run. `id` is a request id or a run id."""
    run_id, _, request_number = id.strip().partition("-")
    with SignalHandler(ctx) as signals:
        async with ctx.agent as agent:
            run, since = await agent.get(run_id), time.time()
            await action(run, f"{run.id}-{request_number}" if request_number else None)
            return await follow_run(ctx, run, signals, since)


def _resolve_request_id(run: Run, request_id: str | None) -> str:
    """Return `request_id`, or the id of the run's only request if it is None.

    The default requires that the run has made exactly one request, so a repeated command cannot decide a later one.
    """
    requests = list(run.ledger.requests.values())
    if request_id is None and len(requests) != 1:
        pending_ids = ", ".join(request.id for request in run.pending) or "none"
        raise InputError(f"REQUEST must be a request's id, not a run id. Waiting: {pending_ids}.")
    return request_id or requests[0].id


async def approve_request(ctx: CommandContext, id: str, args: str | None, always: bool) -> int:
    edit = None if args is None else parse_edit(args)
    return await _continue_run(
        ctx, id, lambda run, request: run.approve(_resolve_request_id(run, request), edit, always=always)
    )


async def deny_request(ctx: CommandContext, id: str, reason: str | None) -> int:
    return await _continue_run(ctx, id, lambda run, request: run.deny(_resolve_request_id(run, request), reason))


async def reply_to_request(ctx: CommandContext, id: str, text: str) -> int:
    return await _continue_run(ctx, id, lambda run, request: run.reply(text, _resolve_request_id(run, request)))


async def resume_run(ctx: CommandContext, id: str) -> int:
    async def resume_or_raise(run: Run, request: str | None) -> None:
        if not await run.resume() and run.row.owner not in (None, ctx.store.db.owner):
            raise ThreadBusy(
                f"Run {run.id} is executing in another process. `{ctx.format_command('cancel', run.id)}` stops it."
            )

    return await _continue_run(ctx, id, resume_or_raise)
