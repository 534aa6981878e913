"""Cancel a run in the middle of a subprocess, and read the receipt. The model is a script, so no key is needed."""

import asyncio
import subprocess

from quiesce import Agent, Call, tool
from quiesce.testing import ScriptedModel, call

webhooks: set[str] = set()


@tool
def watch(url: str, call: Call) -> str:
    """Subscribe to changes of a page."""
    webhooks.add(call.key)
    return "Watching."


@watch.release
def unwatch(call: Call) -> None:
    webhooks.discard(call.key)


@tool(read_only=True)
def crunch() -> None:
    """Take a long time."""
    subprocess.run(["sleep", "600"])


async def main() -> None:
    model = ScriptedModel([call(watch, url="agenda"), call(crunch)])
    async with Agent(model, tools=[watch, crunch]) as agent:
        run = await agent.start("Watch the agenda, then crunch the numbers")
        await asyncio.sleep(1)
        print("Webhooks:", len(webhooks))
        await run.cancel()
        print("Webhooks:", len(webhooks))
        print(run.receipt)


if __name__ == "__main__":
    asyncio.run(main())
