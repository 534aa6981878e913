"""A tool that asks first and undoes itself. It uses the model that QUIESCE_MODEL names."""

import asyncio
import sys

from quiesce import Agent, Call, tool

bookings: dict[str, str] = {}


@tool(confirm=True)
def book_room(room: str, call: Call) -> str:
    """Book a meeting room."""
    bookings[call.key] = room
    return f"Booked room {room}."


@book_room.undo
def unbook(call: Call) -> None:
    bookings.pop(call.key, None)


agent = Agent(tools=[book_room])


async def main(goal: str) -> None:
    async with agent:
        run = await agent.run(goal)
        while run.status == "waiting":
            request = run.pending[0]
            if input(f"{request.tool} {request.args}? ") == "y":
                await run.approve(request.id)
            else:
                await run.deny(request.id)
            await run.wait()
        print(run.answer or run.reason, run.receipt, sep="\n")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "Book room 4"))
