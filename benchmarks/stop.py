"""Measure the milliseconds from a cancel to the stored receipt, for each type of blocking tool in the tests."""

import asyncio
import contextlib
import statistics
import tempfile
import time

from support import blocking_tools

from quiesce import Agent
from quiesce.testing import ScriptedModel, call


async def measure_cancel_ms(blocking_tool):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        async with Agent(ScriptedModel([call(blocking_tool)]), tools=[blocking_tool], home="home") as agent:
            cancel_times = blocking_tools.call_after_heartbeat(agent.stop)
            assert not (await agent.run("Go")).receipt.unstopped
            return 1000 * (time.monotonic() - cancel_times[0])


async def main():
    print(f"{'tool':<26}{'median':>7}{'worst':>7}")
    for blocking_tool in blocking_tools.BLOCKING_TOOLS:
        durations_ms = [await measure_cancel_ms(blocking_tool) for _ in range(7)]
        print(
            f"{blocking_tools.get_tool_name(blocking_tool):<26}{statistics.median(durations_ms):7.0f}{max(durations_ms):7.0f}"
        )


if __name__ == "__main__":
    asyncio.run(main())
