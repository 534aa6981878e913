"""Measure latency-bound throughput with 1, 2 and 4 workers, and the Postgres cost of a step."""

import asyncio
import os
import time
from pathlib import Path

import psutil
from support import postgres

from benchmarks import served
from benchmarks.endpoint import build_task

RUNS_PER_WORKER, STEP_COUNT, LATENCY_SECONDS, DURATION_SECONDS = 8, 5, 0.5, 15
_STATISTICS_QUERY = """SELECT (SELECT sum(calls) FROM pg_stat_statements), pg_current_wal_lsn() - '0/0',
    pg_snapshot_xmax(pg_current_snapshot())::text::bigint, (SELECT count(*) FROM pg_stat_activity WHERE datname > '')"""


def read_database_statistics(database):
    """Return the totals of statements, WAL bytes, write transactions and CPU seconds, and the connection count."""
    postmaster = psutil.Process(int(Path(database.folder, "data/postmaster.pid").read_text().split()[0]))
    cpu_seconds = sum(postmaster.cpu_times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in postmaster.children())
    statements, wal_bytes, transactions, connections = map(float, database.execute_sql(_STATISTICS_QUERY)[0])
    return statements, wal_bytes, transactions, cpu_seconds, connections - 1


async def measure_throughput(url, worker_count, database):
    """Return the steps per second, the database statistics per step, and the connection count."""
    step_timestamps = []

    async def simulate_user(http):
        while True:
            async for event in served.iter_events(
                http, await served.submit_run(http, build_task(STEP_COUNT - 1, latency=LATENCY_SECONDS))
            ):
                step_timestamps.extend([event["at"]] if event["type"] == "model_call" else ())
            assert event["status"] == "completed"

    async with served.create_client(url) as http:
        user_tasks = asyncio.gather(*(simulate_user(http) for _ in range(worker_count * RUNS_PER_WORKER * 3 // 2)))
        await asyncio.sleep(4)
        start_time, start_statistics = time.time(), read_database_statistics(database)
        await asyncio.sleep(DURATION_SECONDS)
        end_time, end_statistics = time.time(), read_database_statistics(database)
        await asyncio.sleep(1)
        assert not user_tasks.done(), user_tasks.exception()
        user_tasks.cancel()
        await asyncio.gather(user_tasks, return_exceptions=True)
    step_count = sum(start_time <= timestamp < end_time for timestamp in step_timestamps)
    return (
        step_count / (end_time - start_time),
        [(new - old) / step_count for new, old in zip(end_statistics[:4], start_statistics, strict=False)],
        end_statistics[4],
    )


def main():
    settings = {"runs": RUNS_PER_WORKER, "canary_seconds": 0}
    with (
        postgres.Postgres(shared_preload_libraries="pg_stat_statements") as database,
        served.open_test_environment(**settings) as start_process,
    ):
        database.execute_sql("CREATE EXTENSION pg_stat_statements")
        os.environ.update(QUIESCE_DATABASE_URL=database.url(), QUIESCE_SECRET_KEY=postgres.KEY)
        server, workers, single_worker_rate = start_process("serve", "--no-work").wait_until_ready_sync(), [], None
        print("workers  steps/s  of linear | for a step: statements  commits  KB of log  CPU ms | connections")
        for worker_count in (1, 2, 4):
            workers += [
                start_process("worker", machine=index).wait_until_ready_sync()
                for index in range(len(workers), worker_count)
            ]
            rate, (statements, wal_bytes, commits, cpu_seconds), connections = asyncio.run(
                measure_throughput(server.url, worker_count, database)
            )
            single_worker_rate = single_worker_rate or rate
            print(
                f"{worker_count:7} {rate:8.1f} {rate / single_worker_rate / worker_count:10.2f} | "
                f"{statements:22.0f} {commits:8.1f} "
                f"{wal_bytes / 1000:10.1f} {cpu_seconds * 1000:7.1f} | {connections:11.0f}"
            )


if __name__ == "__main__":
    main()
