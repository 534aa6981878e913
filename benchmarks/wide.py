"""Measure how Quiesce's overhead scales with task length, stored runs, result size, tool count and resource count."""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from langgraph.checkpoint.memory import InMemorySaver
from support.service import serve_agent

from benchmarks.endpoint import TEXT, build_task, lookup, serve_endpoint
from quiesce import Agent, Limits, tool
from quiesce.checkpoints import runs
from quiesce.testing import ScriptedModel, call


async def measure_ms(operation, repeat_count=1, clock=time.perf_counter):
    """Return the median duration of `repeat_count` calls to `operation`, in milliseconds."""
    durations = []
    for _ in range(repeat_count):
        start_time = clock()
        await operation()
        durations.append(1000 * (clock() - start_time))
    return statistics.median(durations)


def print_row(label, small, large):
    print(f"{label:<66} {small:9.1f} {large:9.1f} {large / small:7.2f}", flush=True)


def create_agent(**options):
    return Agent(**{"tools": [lookup], "home": tempfile.mkdtemp(dir="."), "limits": Limits(steps=5000), **options})


async def measure_steps():
    async with create_agent() as agent:
        await agent.run(build_task(50))
        short_task_ms = [await measure_ms(lambda: agent.run(build_task(50)), 3, time.process_time) / 50]
        long_task_ms = await measure_ms(lambda: agent.run(build_task(500)), 2, time.process_time) / 500
        short_task_ms.append(await measure_ms(lambda: agent.run(build_task(50)), 3, time.process_time) / 50)
        print_row("CPU ms a step, at 50 and 500 steps", statistics.mean(short_task_ms), long_task_ms)


async def measure_turns():
    """Measure a turn in a short and a long thread, alternating so that machine noise affects both equally."""
    async with create_agent() as agent:
        durations = {"short": 0.0, "long": 0.0}
        for thread_id in ["long"] * 980 + ["short"] * 30:
            await agent.run(build_task(0), thread_id)
        for thread_id in ["short", "long"] * 40:
            durations[thread_id] += (
                await measure_ms(lambda thread_id=thread_id: agent.run(build_task(0), thread_id), 1, time.process_time)
                / 40
            )
        print_row("CPU ms a turn, around turns 50 and 1,000", durations["short"], durations["long"])


async def measure_full_home():
    async def create_populated_agent(count):
        agent = create_agent(name="wide")
        (row,) = await agent.manager.resources.store.get_thread_runs(
            (await agent.run(build_task(0), user_id="ann")).thread_id
        )

        def insert_runs(db):
            with db.transaction():
                for run_id in (os.urandom(8).hex() for _ in range(count)):
                    db.execute(*runs.insert_run(replace(row, id=run_id, thread_id=run_id, lane=f"chat:{run_id}")))
                    db.execute(
                        "INSERT INTO archive SELECT ?, journal, messages, carried FROM archive LIMIT 1", (run_id,)
                    )

        await agent.manager.resources.store.db.run(insert_runs)
        return agent

    async def measure_start_ms(agent):
        start_time = time.perf_counter()
        run = await agent.start(build_task(0))
        duration = time.perf_counter() - start_time
        await run.wait()
        return 1000 * duration

    def run_list_command(agent):
        env = {**os.environ, "QUIESCE_HOME": str(agent.home)}
        return asyncio.to_thread(
            subprocess.run, [sys.executable, "-m", "quiesce", "runs"], env=env, stdout=-3, check=True
        )

    async def compare_sizes(label, measure, targets, repeat_count):
        rounds = [[await measure(target) for target in targets] for _ in range(repeat_count)]
        print_row(f"{label}, with 100 and 100,000 runs stored", *map(statistics.median, zip(*rounds, strict=True)))

    agents = [await create_populated_agent(100), await create_populated_agent(100_000)]
    async with serve_agent(agents[0], rate=10**6) as small_client, serve_agent(agents[1], rate=10**6) as large_client:
        await compare_sizes("ms for agent.start", measure_start_ms, agents, 60)
        await compare_sizes(
            "ms for POST /chat",
            lambda client: measure_ms(lambda: client.request_json("POST", "/chat", {"message": build_task(0)})),
            [small_client, large_client],
            30,
        )
        for path in ("/runs", "/threads", "/runs?status=waiting", "/runs?thread_id=none", "/metrics"):
            await compare_sizes(
                f"ms for GET {path}",
                lambda client, path=path: measure_ms(lambda: client.get(path)),
                [small_client, large_client],
                30,
            )
    await compare_sizes("ms for `quiesce runs`", lambda agent: measure_ms(lambda: run_list_command(agent)), agents, 3)


async def measure_interfaces(label, create_sized_agent, sizes):
    """Time one task at both `sizes` through each interface that accepts a custom agent."""

    async def measure_python(agent):
        async with agent:
            return await measure_ms(lambda: assert_completed(agent.run("Go")))

    async def assert_completed(run_coroutine):
        assert (run := await run_coroutine).status == "completed" and run.receipt.clean, run.reason

    async def measure_graph(agent):
        config = {"configurable": {"thread_id": "1"}}
        return await measure_ms(lambda: agent.compile(InMemorySaver()).ainvoke({"messages": "Go"}, config))

    async def measure_http(agent):
        async def stream_run():
            await client.events(await client.start("Go"))

        async with serve_agent(agent) as client:
            return await measure_ms(stream_run)

    for measure_interface in (measure_python, measure_graph, measure_http):
        print_row(
            f"{label}: {measure_interface.__name__.removeprefix('measure_')}",
            *[await measure_interface(create_sized_agent(size)) for size in sizes],
        )


async def measure_large_result():
    def create_sized_agent(size):
        def read() -> str:
            """Read a log."""
            lines = (f"{TEXT[n % 99 * 5000 :][:5000]} password=hunter{n:06}\n" for n in range(size // 5000))
            return text_by_size.setdefault(size, "".join(lines))

        text_by_size = {}
        return create_agent(model=ScriptedModel([call(read), "Done."]), tools=[read])

    await measure_interfaces(
        "ms with a result of 1 and 10 MB, a secret in each 5 KB", create_sized_agent, (10**6, 10**7)
    )


async def measure_many_tools():
    def create_sized_agent(count):
        tools = [tool(lookup, name=f"tool_{n}", description=TEXT[n * 150 :][:150]) for n in range(count)]
        return create_agent(model=ScriptedModel([*(call("tool_1", n=n) for n in range(5)), "Done."]), tools=tools)

    start_time = time.perf_counter()
    create_sized_agent(100)
    split_time = time.perf_counter()
    create_sized_agent(1000)
    print_row(
        "ms to make an agent of 100 and 1,000 tools",
        1000 * (split_time - start_time),
        1000 * (time.perf_counter() - split_time),
    )
    await measure_interfaces("ms for its first task of 5 steps", create_sized_agent, (100, 1000))


async def measure_many_resources():
    @tool
    def hold(n: int) -> None:
        """Take a resource."""

    hold.release(lambda call: None)

    def create_sized_agent(count, final_reply="Done."):
        return create_agent(model=ScriptedModel([[call(hold, n=n) for n in range(count)], final_reply]), tools=[hold])

    async def measure_cancel_ms(count):
        async with create_sized_agent(count, lambda prompt: asyncio.sleep(600)) as agent:
            async for event in (run := await agent.start("Go")):
                if event.type == "tool_result" and len(run.ledger.returns) == count:
                    break
            return await measure_ms(run.cancel)

    print_row(
        "ms to cancel with 100 and 1,000 resources held", await measure_cancel_ms(100), await measure_cancel_ms(1000)
    )
    await measure_interfaces("ms to take and release them in one step", create_sized_agent, (100, 1000))


async def measure_long_messages():
    async with create_agent(memory=False) as agent, serve_agent(agent) as client:

        async def run_python(text):
            await agent.run(text)

        async def run_graph(text):
            await agent.compile().ainvoke({"messages": text})

        async def run_http(text):
            await client.request_json("POST", "/chat", {"message": text})

        async def run_command(text):
            await asyncio.to_thread(
                subprocess.run,
                [sys.executable, "-m", "quiesce", "run", "-"],
                input=text.encode(),
                capture_output=True,
                check=True,
            )

        for run_interface in (run_python, run_graph, run_http, run_command):
            for label, texts in (
                ("a message of 100,000 and 1,000,000 characters", [(TEXT * 3)[:size] for size in (10**5, 10**6)]),
                (
                    "an answer of 2,000 and 20,000 tokens",
                    [build_task(0, answer_tokens=size) for size in (2000, 20_000)],
                ),
            ):
                print_row(
                    f"ms for {label}: {run_interface.__name__.removeprefix('run_')}",
                    *[
                        await measure_ms(lambda text=text, run_interface=run_interface: run_interface(text))
                        for text in texts
                    ],
                )


MEASUREMENTS = {
    function.__name__.removeprefix("measure_"): function
    for function in (
        measure_steps,
        measure_turns,
        measure_full_home,
        measure_large_result,
        measure_many_tools,
        measure_many_resources,
        measure_long_messages,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(MEASUREMENTS), help=", ".join(MEASUREMENTS))
    with serve_endpoint() as url, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(QUIESCE_MODEL="m", OPENAI_BASE_URL=url)
        print(f"{'':<66} {'small':>9} {'large':>9} {'ratio':>7}")
        for name in parser.parse_args().parts:
            asyncio.run(MEASUREMENTS[name]())
