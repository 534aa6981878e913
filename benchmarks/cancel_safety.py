"""Cancel tools at random times inside real libraries, and check the host's resources after each round."""

import argparse
import asyncio
import math
import os
import statistics
import tempfile

from support.postgres import Postgres
from support.redis_server import run_redis
from support.workloads import WORKLOADS, EchoServer, Servers, cancel_at_random


async def main(cancels, seed, workloads):
    total_count = violation_count = 0
    with (
        Postgres(fsync="off") as postgres,
        run_redis() as redis_port,
        EchoServer() as echo_server,
        tempfile.TemporaryDirectory() as home,
    ):
        os.environ.update(QUIESCE_HOME=home, no_proxy="127.0.0.1")
        print(f"{'workload':<20}{'cancels':>8}{'median ms':>11}{'worst ms':>10}  violations")
        for name in workloads or WORKLOADS:
            servers = Servers(postgres.create(), redis_port, echo_server.url)
            cancel_count = math.ceil(cancels / len(workloads or WORKLOADS))
            violations, durations = await cancel_at_random(name, servers, cancel_count, seed)
            timing_columns = f"{1000 * statistics.median(durations):11.0f}{1000 * max(durations):10.0f}"
            print(f"{name:<20}{len(durations):8}{timing_columns}  {dict(violations) or 0}", flush=True)
            total_count, violation_count = total_count + len(durations), violation_count + violations.total()
    print(f"{total_count} cancels, {violation_count} violations")
    return bool(violation_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cancels", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("workloads", nargs="*", choices=list(WORKLOADS))
    raise SystemExit(asyncio.run(main(**vars(parser.parse_args()))))
