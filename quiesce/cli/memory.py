"""The implementation of the `quiesce memory` commands."""

import time

from quiesce.cli import render
from quiesce.cli.context import COMPLETED, CommandContext
from quiesce.errors import InputError
from quiesce.memory.entry import MemoryEntry
from quiesce.settings import LOCAL_USER


def _resolve_user_id(user: str | None) -> str:
    return LOCAL_USER if user is None else user


def _print_memories(ctx: CommandContext, entries: list[MemoryEntry], empty_message: str = "") -> int:
    if ctx.as_json:
        render.print_json({"memories": [entry.to_dict() for entry in entries]})
    elif not entries:
        render.print_status(empty_message)
    for entry in () if ctx.as_json else entries:
        date, kind = (
            time.strftime("%Y-%m-%d", time.localtime(entry.at)),
            "superseded" if entry.superseded_by else entry.kind,
        )
        render.print_output(f"{entry.id:<16}  {date}  {kind:<10}  {' '.join(entry.text.split())}")
    return COMPLETED


async def list_memories(ctx: CommandContext, user: str | None, limit: int) -> int:
    async with ctx.agent as agent:
        entries = await agent.memory.entries(user_id=_resolve_user_id(user), limit=limit)
    return _print_memories(ctx, entries, f"Nothing is remembered about {_resolve_user_id(user)!r}.")


async def search_memories(ctx: CommandContext, user: str | None, text: str) -> int:
    async with ctx.agent as agent:
        return _print_memories(
            ctx, await agent.memory.search(text, user_id=_resolve_user_id(user)), "No memory matches the query."
        )


async def add_memory(ctx: CommandContext, user: str | None, text: str) -> int:
    async with ctx.agent as agent:
        return _print_memories(ctx, [await agent.memory.add(text, user_id=_resolve_user_id(user))])


async def correct_memory(ctx: CommandContext, user: str | None, id: str, text: str) -> int:
    async with ctx.agent as agent:
        return _print_memories(ctx, [await agent.memory.correct(id, text, user_id=_resolve_user_id(user))])


async def delete_memories(ctx: CommandContext, user: str | None, id: str | None, delete_all: bool) -> int:
    if delete_all == (id is not None):
        raise InputError("Pass either a memory's id or --all.")
    async with ctx.agent as agent:
        deleted_count = await agent.memory.forget(user_id=_resolve_user_id(user), id=id)
    if ctx.as_json:
        render.print_json({"forgotten": deleted_count})
    else:
        render.print_output(
            f"Forgot {deleted_count:,}. Conversations stay until `quiesce delete`, and a host's store is not covered."
        )
    return COMPLETED
