"""Measure the recall of tool search on the queries and tools of the Berkeley Function Calling Leaderboard."""

import argparse
import json
import statistics
import time
from pathlib import Path

from quiesce.context.tool_search import ToolIndex

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds pool.jsonl and selection.jsonl")
    data_directory = parser.parse_args().folder
    tools, cases = (
        [json.loads(line) for line in (data_directory / f"{name}.jsonl").open()] for name in ("pool", "selection")
    )
    start_time = time.perf_counter()
    index, index_seconds, hit_count, durations_ms = ToolIndex(tools), time.perf_counter() - start_time, 0, []
    for case in cases:
        start_time = time.perf_counter()
        hit_count += case["tool"] in index.find_tools(case["query"])
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    print(f"{len(tools)} tools, indexed in {index_seconds * 1000:.0f} ms; {len(cases)} queries")
    print(
        f"recall@10 {hit_count / len(cases):.3f}; "
        f"median {statistics.median(durations_ms):.2f} ms, worst {max(durations_ms):.2f} ms"
    )
