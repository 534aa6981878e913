"""The unnamed agent of the chaos benchmarks. It varies by version and has tools with injected request faults."""

import os

import httpx

from quiesce import Agent, Call, Limits, tool
from support import world

VERSIONS = 3


def create_request(call, room, land_after):
    body = {"thread": call.thread_id, "key": call.key, "name": room, "land_after": land_after}
    return {"url": f"{os.environ['WORLD_URL']}/world/book", "json": body}


@tool(timeout=10)
def reserve(room: str, land_after: float, fault: str, call: Call) -> str:
    """Book a room on a slow service."""
    timeout = land_after / 3 if fault == "client timeout" else None
    reply = httpx.post(**create_request(call, room, land_after), timeout=timeout, verify=False)
    return reply.json()["confirmation"] if fault == "exception" else "Reserved."


@tool(timeout=10)
async def reserve_async(room: str, land_after: float, call: Call) -> str:
    """Book a room on a slow service."""
    async with httpx.AsyncClient(timeout=None, verify=False) as client:
        await client.post(**create_request(call, room, land_after))
    return "Reserved."


reserve.undo(world.unbook)
reserve_async.undo(world.unbook)


def create_agent(version=None):
    version = int(os.environ.get("WORLD_VERSION", 0)) if version is None else version
    added_tools = [tool(lambda: None, name=f"added_in_{number}") for number in range(1, version + 1)]
    return Agent(
        tools=[*world.TOOLS, reserve, reserve_async, *added_tools],
        instructions=f"You book rooms for the team. This is version {version}.",
        limits=Limits(retry_seconds=2, settle_seconds=0.3),
        workers=True,
    )


def __getattr__(name):
    if name == "agent":
        return create_agent()
    raise AttributeError(name)
