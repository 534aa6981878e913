"""Compare Quiesce with its peers against one scripted endpoint, and write the table and the chart to the docs.

Requires: pip install -r benchmarks/peers.txt
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks import entrants, report
from benchmarks.endpoint import END_MARKER, build_task, fetch_counters, raise_descriptor_limit, serve_endpoint

CONCURRENT_TASK_COUNT = 200
FASTEST_BUILDERS = (entrants.build_quiesce, entrants.build_agno)  # sampled more often, to reduce noise


async def consume_stream(stream_reply, text):
    assert "".join([text_delta async for text_delta in stream_reply(text)]).endswith(END_MARKER)


async def measure_cpu_ms(operation, repeat_count=1):
    durations_ms = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        await operation()
        durations_ms.append(1000 * (time.process_time() - start_time))
    return statistics.median(durations_ms)


async def measure_sequential(stream_reply, get_answer, url):
    async def measure_first_token_ms():
        start_time, seconds = time.perf_counter(), None
        async for _ in stream_reply(build_task(0, pause=0.002, answer_tokens=10)):
            seconds = seconds or time.perf_counter() - start_time
        return 1000 * seconds

    async def run_without_streaming(text):
        assert (await get_answer(text)).endswith(END_MARKER)

    results, initial_request_bytes = {}, fetch_counters(f"{url}/sent")["request_bytes"]
    results["burst 50"] = await measure_cpu_ms(lambda: consume_stream(stream_reply, build_task(50)), 2)
    results["sent"] = (fetch_counters(f"{url}/sent")["request_bytes"] - initial_request_bytes) / 2000
    results["burst 5"] = await measure_cpu_ms(lambda: consume_stream(stream_reply, build_task(5)), 7)
    results["plain 5"] = await measure_cpu_ms(lambda: run_without_streaming(build_task(5)), 7)
    results["plain 50"] = await measure_cpu_ms(lambda: run_without_streaming(build_task(50)))
    return results | {"first token": statistics.median([await measure_first_token_ms() for _ in range(7)])}


async def measure_paced(stream_reply, get_answer, url):
    return {
        f"paced {step_count}": await measure_cpu_ms(
            lambda step_count=step_count: consume_stream(stream_reply, build_task(step_count, pause=0.01)),
            3 if step_count == 5 else 1,
        )
        for step_count in (5, 50)
    }


async def measure_concurrent(stream_reply, get_answer, url):
    start_time = time.perf_counter()
    await asyncio.gather(
        *(consume_stream(stream_reply, build_task(5, latency=0.2)) for _ in range(CONCURRENT_TASK_COUNT))
    )
    return {"crowd": CONCURRENT_TASK_COUNT / (time.perf_counter() - start_time)}


MEASUREMENTS = {"alone": measure_sequential, "paced": measure_paced, "crowd": measure_concurrent}


async def run_measurement(name, measurement, url):
    """Run `measurement` for the framework `name` and return its metrics. Each call needs a separate process."""

    async def run_with_framework(directory, operation):
        async with AsyncExitStack() as stack:
            return await operation(*await getattr(entrants, f"build_{name}")(stack, url, directory))

    async def warm_up_and_measure(stream_reply, get_answer):
        await consume_stream(stream_reply, build_task(2))
        await get_answer(build_task(2))
        return await MEASUREMENTS[measurement](stream_reply, get_answer, url)

    raise_descriptor_limit()
    with tempfile.TemporaryDirectory() as directory:
        if measurement not in ("tables", "file"):
            return await run_with_framework(directory, warm_up_and_measure)
        await run_with_framework(
            directory,
            lambda stream_reply, get_answer: consume_stream(
                stream_reply, build_task(50 if measurement == "file" else 0)
            ),
        )
        return {measurement: sum(file.stat().st_size for file in Path(directory).rglob("*") if file.is_file()) / 1000}


def main(rounds, should_write_docs):
    os.environ["OPENAI_API_KEY"] = "none"
    samples = defaultdict(lambda: defaultdict(list))

    def start_measurement(builder, measurement):
        name = builder.__name__.removeprefix("build_")
        command = [sys.executable, "-m", "benchmarks.speed", "--one", name, measurement, url]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def collect_samples(builder, process):
        output = process.communicate()[0]
        assert process.returncode == 0, builder
        for key, value in json.loads(output.splitlines()[-1]).items():
            samples[builder][key].append(value)

    with serve_endpoint() as url:
        schedule = [(measurement, entrants.DISPLAY_NAMES) for measurement in ("tables", "file", "crowd", "alone")]
        for measurement, builders in [
            *schedule,
            *[("crowd", FASTEST_BUILDERS)] * (rounds // 2),
            *[("alone", FASTEST_BUILDERS)] * rounds,
        ]:
            for builder in builders:
                fetch_counters(url)
                start_time = time.time()
                collect_samples(builder, start_measurement(builder, measurement))
                samples[builder]["start"].append(fetch_counters(url)["first_request_time"] - start_time)
        # Paced replies leave the cores mostly idle, so all frameworks are measured concurrently.
        for builder, process in [(builder, start_measurement(builder, "paced")) for builder in entrants.DISPLAY_NAMES]:
            collect_samples(builder, process)
    results = {
        builder: {key: statistics.median(values) for key, values in metrics.items()}
        for builder, metrics in samples.items()
    }
    for metrics in results.values():
        metrics["stored"] = metrics["file"] - metrics["tables"]
    print(table := report.format_table(results))
    if should_write_docs:
        report.write_docs(table, results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="further turns of the two fastest")
    parser.add_argument("--no-write", dest="write", action="store_false", help="leave the docs as they are")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    print(json.dumps(asyncio.run(run_measurement(*options.one)))) if options.one else main(
        options.rounds, options.write
    )
