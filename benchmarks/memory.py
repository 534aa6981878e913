"""Measure the evidence recall of `agent.memory.search` on LoCoMo, or its speed for one user with many memories."""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.documents import RandomPassageEmbeddings
from quiesce import Agent, MemorySettings


def load_dataset(data_directory):
    turns, questions = (
        [json.loads(line) for line in (data_directory / f"{name}.jsonl").open()] for name in ("turns", "questions")
    )
    for turn in turns:
        turn["text"] = f"{turn['speaker']}: {turn['text']} {turn['caption'] or ''}"
        turn["at"] = datetime.strptime(turn["date"], "%I:%M %p on %d %B, %Y").timestamp()
    return turns, [item for item in questions if item["category"] < 5 and item["evidence"]]


async def measure_recall(memory, turns, questions):
    turn_ids = {(await memory.add(turn["text"], user_id=turn["conv"], at=turn["at"])).id: turn["id"] for turn in turns}
    recalls = []
    for question in questions:
        retrieved_ids = {turn_ids[hit.id] for hit in await memory.search(question["query"], user_id=question["conv"])}
        recalls.append(statistics.mean(item in retrieved_ids for item in question["evidence"]))
    print(f"evidence recall@5 {statistics.mean(recalls):.3f} over {len(recalls)} questions")


async def measure_speed(memory, turns, questions, memory_count):
    start_time = time.perf_counter()
    for index, turn in zip(range(memory_count), itertools.cycle(turns)):
        await memory.add(turn["text"], user_id="one", at=turn["at"] - 86_400 * (index // len(turns)))
    print(f"adding: {1000 * (time.perf_counter() - start_time) / memory_count:.2f} ms each")
    durations_ms = []
    for question in questions[:301]:
        start_time = time.perf_counter()
        assert await memory.search(question["query"], user_id="one")
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    first_duration_ms, durations_ms = durations_ms[0], sorted(durations_ms[1:])
    print(
        f"first search {first_duration_ms:.0f} ms; then median {statistics.median(durations_ms):.0f} ms, "
        f"95% under {durations_ms[285]:.0f} ms"
    )


async def main(data_directory, embeddings, memory_count):
    embeddings = RandomPassageEmbeddings(embeddings) if embeddings and memory_count else embeddings
    with tempfile.TemporaryDirectory() as home:
        async with Agent(home=home, memory=MemorySettings(embeddings=embeddings)) as agent:
            await (
                measure_speed(agent.memory, *load_dataset(data_directory), memory_count)
                if memory_count
                else measure_recall(agent.memory, *load_dataset(data_directory))
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds turns.jsonl and questions.jsonl")
    parser.add_argument("--embeddings", help='such as "local"; by default keywords alone')
    parser.add_argument("--memories", type=int, help="measure speed, with this many")
    options = parser.parse_args()
    asyncio.run(main(options.folder, options.embeddings, options.memories))
