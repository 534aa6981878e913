"""Load-test `quiesce serve` with a constant number of concurrent streamed runs, 10% of which are cancelled."""

import argparse
import asyncio
import multiprocessing
import random
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

import psutil

from benchmarks import served
from benchmarks.endpoint import END_MARKER, build_task


def monitor_health(port, pipe):
    """Poll `/health` until `pipe` receives a message, then send the latencies through `pipe`.

    Run this in a separate process, so that the latencies exclude pauses of the process that reads the streams.
    """
    latencies = []
    while not pipe.poll(0.1):
        start_time = time.monotonic()
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
        latencies.append(time.monotonic() - start_time)
    pipe.send(latencies)


async def main(stream_count, seconds, pause, server):
    counts, cancel_latencies, rng = Counter(), [], random.Random(0)
    benchmark_start_time, process = time.monotonic(), psutil.Process(server.pid)

    async def cancel_run(run_id, delay):
        await asyncio.sleep(delay)
        start_time = time.monotonic()
        async with http.post(f"/runs/{run_id}/cancel") as response:
            assert (await response.json())["receipt"]["clean"]
        cancel_latencies.append(time.monotonic() - start_time)

    async def simulate_user():
        while time.monotonic() < benchmark_start_time + seconds:
            run_id, text_deltas, event = (
                await served.submit_run(http, build_task(step_count := rng.randint(1, 5), pause=pause)),
                [],
                {},
            )
            cancel_task = rng.random() < 0.1 and asyncio.create_task(cancel_run(run_id, rng.uniform(0, 200 * pause)))
            counts["open"] += 1
            counts["most open"] = max(counts["most open"], counts["open"])
            async for event in served.iter_events(http, run_id):
                text_deltas += [event["text"]] if event["type"] == "text" else []
            counts["open"] -= 1
            is_complete = len("".join(text_deltas).split()) == 60 * step_count + 200 and "".join(text_deltas).endswith(
                END_MARKER
            )
            is_expected = {"completed": is_complete, "cancelled": cancel_task}.get(event["status"])
            counts[event["status"] if is_expected else "lost"] += 1
            await (cancel_task or asyncio.sleep(0))

    async def print_progress():
        print(f"{'seconds':>8} {'open':>6} {'ended':>7} {'RSS MB':>7} {'threads':>8} {'descriptors':>12} {'CPU %':>6}")
        process.cpu_percent()
        while True:
            await asyncio.sleep(seconds / 10)
            metrics = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds(), process.cpu_percent()
            row = (
                time.monotonic() - benchmark_start_time,
                counts["open"],
                counts["completed"] + counts["cancelled"],
                *metrics,
            )
            print("{:8.0f} {:6} {:7} {:7.0f} {:8} {:12} {:6.0f}".format(*row), flush=True)

    async with served.create_client(server.url) as http:
        progress_task = asyncio.create_task(print_progress())
        await asyncio.gather(*(simulate_user() for _ in range(stream_count)))
        assert progress_task.cancel(), progress_task.exception()
    print(", ".join(f"{counts[name]:,} {name}" for name in ("most open", "completed", "cancelled", "lost")))
    print(f"A cancel, ms: {served.format_percentiles(cancel_latencies)}")
    return counts["lost"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--pause", type=float, default=0.04, help="between tokens")
    parser.add_argument("--sync-ms", default="0", help="added to the sync before each call, as on a slow disk")
    options = parser.parse_args()
    with served.open_test_environment(model_calls=options.streams) as start_process:
        server = start_process(agent="benchmarks.served:effects", SYNC_MS=options.sync_ms).wait_until_ready_sync()
        parent_pipe, child_pipe = multiprocessing.Pipe()
        multiprocessing.Process(target=monitor_health, args=(server.port, child_pipe), daemon=True).start()
        child_pipe.close()
        lost_count = asyncio.run(main(options.streams, options.seconds, options.pause, server))
        parent_pipe.send("stop")
        print(f"/health, ms: {served.format_percentiles(parent_pipe.recv())}")
        raise SystemExit(bool(lost_count))
