"""Measure the recall of `search_documents` on XQuAD and CMRC, or its speed on a large corpus of their sentences."""

import argparse
import asyncio
import json
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from langchain_core.embeddings import Embeddings

from quiesce import Agent
from quiesce.retrieval.embeddings import create_embedder
from quiesce.tools.builtin import document_searcher

QUERY_SETS = {
    "xquad_en": [("xquad_en", 1), ("xquad_zh", 5)],
    "xquad_zh": [("xquad_zh", 1)],
    "cmrc_zh": [("cmrc_zh", 1)],
}


def load_jsonl(data_directory, name):
    return [json.loads(line) for line in (data_directory / f"{name}.jsonl").open(encoding="utf-8")]


async def time_search(agent, query, k=5):
    """Return the top `k` hits for `query`, and the latency in milliseconds."""
    start_time = time.perf_counter()
    result = await agent.call("search_documents", query=query, k=k)
    assert result.status == "ok", result.message
    return result.data, 1000 * (time.perf_counter() - start_time)


async def measure_recall(data_directory, temp_directory, embeddings):
    for name, query_sets in QUERY_SETS.items():
        (documents_directory := temp_directory / name).mkdir()
        document_ids = [item["id"] for item in load_jsonl(data_directory, f"{name}.docs")]
        for index, item in enumerate(
            load_jsonl(data_directory, f"{name}.docs")
        ):  # files have no title, so only the text is ranked
            (documents_directory / f"{index}.md").write_text(item["text"], encoding="utf-8")
        async with Agent(
            tools=[document_searcher(documents_directory, embeddings=embeddings)], home=temp_directory / "home"
        ) as agent:
            for query_set, k in query_sets:
                cases, hit_count = load_jsonl(data_directory, f"{query_set}.queries"), 0
                for case in cases:
                    hits, _ = await time_search(agent, case["query"], k)
                    hit_count += case["doc"] in [document_ids[int(Path(hit["path"]).stem)] for hit in hits]
                print(f"{query_set} over {name}: recall@{k} {hit_count / len(cases):.3f}", flush=True)


class RandomPassageEmbeddings(Embeddings):
    """Embeddings that use random vectors for passages and a real model for queries.

    Embedding 100,000 passages takes hours, and search latency does not depend on the vector values.
    """

    def __init__(self, name):
        self._model, self._random = create_embedder(name), np.random.default_rng(0)

    def embed_documents(self, texts):
        return self._random.standard_normal((len(texts), 384), np.float32)

    def embed_query(self, text):
        raise NotImplementedError

    async def aembed_query(self, text):
        return (await self._model.embed([text], query=True))[0]


async def measure_speed(data_directory, temp_directory, embeddings, passage_count, file_count):
    (documents_directory := temp_directory / "docs").mkdir()
    rng = random.Random(0)
    texts = [
        " ".join(item["text"] for item in load_jsonl(data_directory, f"{name}.docs"))
        for name in ("xquad_en", "cmrc_zh")
    ]
    sentences_by_language = [
        [item for item in re.split(r"(?<=\. )|(?<=。)", text) if len(item.encode()) < 300] for text in texts
    ]
    for index in range(file_count):
        sections = (
            f"# {n}\n\n{''.join(rng.sample(sentences_by_language[index % 2], 5))}\n\n"
            for n in range(passage_count // file_count)
        )
        (documents_directory / f"{index}.md").write_text("".join(sections), encoding="utf-8")
    queries = [
        item["query"]
        for name in ("xquad_en", "cmrc_zh")
        for item in load_jsonl(data_directory, f"{name}.queries")[:150]
    ]
    for phase in ("indexing", "loading in a new agent"):
        search = document_searcher(documents_directory, embeddings=embeddings and RandomPassageEmbeddings(embeddings))
        async with Agent(tools=[search], home=temp_directory / "home") as agent:
            print(f"{phase}: {(await time_search(agent, 'first'))[1] / 1000:.1f} s", flush=True)
            durations_ms = sorted([(await time_search(agent, query))[1] for query in queries])
            (documents_directory / "0.md").write_text(f"An edit after {phase}", encoding="utf-8")
            await asyncio.sleep(2)
            print(
                f"  median {statistics.median(durations_ms):.0f} ms, "
                f"95% under {durations_ms[len(durations_ms) * 19 // 20]:.0f} ms; "
                f"after an edit {(await time_search(agent, 'edit'))[1]:.0f} ms; "
                f"{psutil.Process().memory_info().rss >> 20} MB"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds the .docs.jsonl and .queries.jsonl files")
    parser.add_argument("--embeddings", help='such as "local"; by default keywords alone')
    parser.add_argument("--passages", type=int, help="measure speed, on this many")
    parser.add_argument("--files", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        common_arguments = options.folder, Path(temp_directory), options.embeddings
        asyncio.run(
            measure_speed(*common_arguments, options.passages, options.files)
            if options.passages
            else measure_recall(*common_arguments)
        )
