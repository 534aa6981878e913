"""Tool search: BM25 over names, descriptions and parameters, in English and Chinese."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from quiesce.retrieval import bm25
from quiesce.retrieval.tokenizer import tokenize

MAX_QUERY_CHARS = 4000


def _iter_schema_texts(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema["properties"] if isinstance(schema.get("properties"), dict) else ()
        for key, part in schema.items():
            yield from map(str, part) if key == "enum" and isinstance(part, list) else _iter_schema_texts(part)
            if key == "description" and isinstance(part, str):
                yield part


class ToolIndex:
    def __init__(self, functions: list[dict[str, Any]]) -> None:
        self._names = [function["name"] for function in functions]
        term_counts = [
            Counter(
                tokenize(
                    " ".join(
                        [
                            *[function["name"]] * 3,
                            *[function["description"]] * 2,
                            *_iter_schema_texts(function["parameters"]),
                        ]
                    )
                )
            )
            for function in functions
        ]
        average_length = sum(count.total() for count in term_counts) / max(1, len(term_counts)) or 1
        self._postings: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for tool_index, count in enumerate(term_counts):
            for term, frequency in count.items():
                self._postings[term].append(
                    (tool_index, bm25.compute_term_weight(frequency, count.total() / average_length, k1=2.0))
                )

    def find_tools(self, query: str, limit: int = 10) -> list[str]:
        scores: dict[int, float] = defaultdict(float)
        for term in dict.fromkeys(tokenize(query[:MAX_QUERY_CHARS])):
            postings = self._postings.get(term, ())
            idf = bm25.compute_idf(len(self._names), len(postings))
            for tool_index, weight in postings:
                scores[tool_index] += idf * weight
        return [self._names[tool_index] for tool_index in heapq.nlargest(limit, scores, key=scores.__getitem__)]
