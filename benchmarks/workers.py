"""Measure the duration of identical parallel jobs and the cancel latency of a worker tree, with a scripted model."""

import asyncio
import statistics
import tempfile
import time

from quiesce import Agent, Limits, tool
from quiesce.testing import ScriptedModel, call

MODEL_SECONDS, TOOL_SECONDS, STEP_COUNT = 0.1, 0.1, 3


@tool
def work(step: int, seconds: float) -> str:
    time.sleep(seconds)
    return "Done."


async def generate_reply(prompt):
    await asyncio.sleep(MODEL_SECONDS)
    jobs, seconds = prompt[1].text.split()
    step = len(prompt) // 2
    if jobs == "job":
        return call(work, step=step, seconds=seconds) if step <= STEP_COUNT else "Done."
    return call("delegate", tasks=[f"job {seconds}"] * int(jobs)) if step == 1 else "Done."


async def main(home):
    async with Agent(
        ScriptedModel(generate_reply), tools=[work], workers=True, home=home, limits=Limits(steps=1000)
    ) as agent:
        for job_count in (1, 3, 6):
            durations = []
            for _ in range(7):
                start_time = time.perf_counter()
                assert (await agent.run(f"{job_count} {TOOL_SECONDS}")).status == "completed"
                durations.append(time.perf_counter() - start_time)
            print(f"{job_count} jobs: {statistics.median(durations):.2f} s")
        run = await agent.start("50 600")
        await asyncio.sleep(1)
        start_time = time.perf_counter()
        assert (await run.cancel()).receipt.clean
        print(f"a cancel, with 3 at work and 47 queued: {1000 * (time.perf_counter() - start_time):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home_directory:
        asyncio.run(main(home_directory))
