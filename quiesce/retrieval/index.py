"""In-memory ranking of passages by keywords (BM25) and by vectors.

Passages are stored in segments, each with its postings in one sorted array. Each insertion creates a segment, and
segments of similar size are merged, so an update is cheap regardless of the index size.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quiesce.retrieval import bm25

KEYWORD_WEIGHT = 0.55
RERANK_COUNT = 30  # the number of extra candidates that are reranked
_INDEX_MASK = np.uint64(0xFFFFFFFF)


type Scores = NDArray[np.floating[Any]]
# Looks up packed sentence vectors by passage id.
type SentenceVectorLookup = Callable[[list[int]], Iterable[tuple[int, bytes]]]


class Passage(NamedTuple):
    id: int
    terms: bytes  # from `hash_terms`
    vector: bytes | None  # from `pack_vectors`
    at: float = 0.0


def pack_vectors(sentence_vectors: Sequence[Sequence[float]]) -> tuple[bytes, bytes | None]:
    """Return the normalized mean of `sentence_vectors` and, if there are several, a float16 copy of each."""

    def normalize_vectors(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        scaled: NDArray[np.float32] = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
        return scaled

    normalized = normalize_vectors(np.nan_to_num(np.asarray(sentence_vectors, np.float32)))
    return normalize_vectors(normalized.sum(0)).tobytes(), normalized.astype(np.float16).tobytes() if len(
        normalized
    ) > 1 else None


@dataclass
class _Segment:
    ids: NDArray[np.int64]
    times: NDArray[np.float64]
    lengths: NDArray[np.float32]
    alive: NDArray[np.bool_]
    postings: NDArray[np.uint64]  # the term hash in the high 32 bits, an index into `ids` in the low 32 bits
    counts: NDArray[np.uint16]
    vectors: NDArray[np.float32]  # zeros for a passage that has none

    @classmethod
    def from_passages(cls, passages: list[Passage]) -> _Segment:
        lengths = np.array([len(passage.terms) // 4 for passage in passages])
        keys = np.frombuffer(b"".join(passage.terms for passage in passages), np.uint32).astype(np.uint64) << np.uint64(
            32
        )
        keys |= np.repeat(np.arange(len(passages), dtype=np.uint64), lengths)
        postings, counts = np.unique(keys, return_counts=True)
        zero_vector = bytes(max(len(passage.vector or b"") for passage in passages))
        data = b"".join(
            passage.vector if passage.vector and len(passage.vector) == len(zero_vector) else zero_vector
            for passage in passages
        )
        vectors = np.frombuffer(data, np.float32).reshape(len(passages), len(zero_vector) // 4)
        ids, alive = np.array([passage.id for passage in passages], np.int64), np.ones(len(passages), bool)
        times = np.array([passage.at for passage in passages], np.float64)
        return cls(ids, times, lengths.astype(np.float32), alive, postings, counts.astype(np.uint16), vectors)

    def merge_with(self, other: _Segment) -> _Segment:
        alive = np.concatenate([self.alive, other.alive])
        postings = np.concatenate([self.postings, other.postings + np.uint64(len(self.ids))])
        indices = (postings & _INDEX_MASK).astype(np.intp)
        live_mask = alive[indices]
        postings = (postings & ~_INDEX_MASK | (np.cumsum(alive) - 1).astype(np.uint64)[indices])[live_mask]
        order = np.argsort(postings, kind="stable")
        width = max(self.vectors.shape[1], other.vectors.shape[1])
        vectors = [
            np.pad(segment.vectors, ((0, 0), (0, width - segment.vectors.shape[1]))) for segment in (self, other)
        ]
        return _Segment(
            np.concatenate([self.ids, other.ids])[alive],
            np.concatenate([self.times, other.times])[alive],
            np.concatenate([self.lengths, other.lengths])[alive],
            alive[alive],
            postings[order],
            np.concatenate([self.counts, other.counts])[live_mask][order],
            np.concatenate(vectors)[alive],
        )

    def compute_similarity(self, query: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each passage's cosine similarity to `query`.

        `@` is avoided because its BLAS threads busy-wait afterwards and slow down the embedding model.
        """
        has_same_dimension = self.vectors.shape[1] == len(query)
        similarity: NDArray[np.float32] = (
            np.vecdot(self.vectors, query) if has_same_dimension else np.zeros(len(self.ids), np.float32)
        )
        return similarity

    def get_postings(self, term: int) -> tuple[NDArray[np.intp], NDArray[np.uint16]]:
        start, end = self.postings.searchsorted(np.array([term << 32, term << 32 | 0xFFFFFFFF], np.uint64))
        return (self.postings[start:end] & _INDEX_MASK).astype(np.intp), self.counts[start:end]


class PassageIndex:
    MERGE_THRESHOLD = 10_000  # In passages. Merging larger segments costs more than searching them separately.

    def __init__(self) -> None:
        self._segments: list[_Segment] = []

    def add(self, passages: list[Passage]) -> None:
        if not passages:
            return
        segments = [*self._segments, _Segment.from_passages(passages)]
        while len(segments) > 1 and segments[-2].alive.sum() < min(2 * len(segments[-1].ids), self.MERGE_THRESHOLD):
            segments[-2:] = [segments[-2].merge_with(segments[-1])]
        self._segments = [segment for segment in segments if segment.alive.any()]

    def retain_ids(self, ids: list[int]) -> None:
        retained_ids = np.array(ids, np.int64)
        for segment in self._segments:
            segment.alive &= np.isin(segment.ids, retained_ids)

    def remove_ids(self, ids: list[int]) -> None:
        for segment in self._segments:
            segment.alive &= ~np.isin(segment.ids, ids)

    def create_search(self) -> Search | None:
        """Return a `Search` over the current segments, or None if the index is empty."""
        segments = self._segments
        return Search(segments) if any(segment.alive.any() for segment in segments) else None

    def find_passages(
        self, terms: bytes, vector: bytes | None, limit: int, get_sentence_vectors: SentenceVectorLookup
    ) -> list[int]:
        """Return the ids of the top `limit` passages. If `vector` is None, a passage must contain one of `terms`."""
        if (search := self.create_search()) is None:
            return []
        scores = np.zeros(len(search.ids), np.float32)
        for indices, weights in search.iter_matches(terms):
            scores[indices] += weights
        return search.get_top_ids(
            search.blend_scores(scores, vector, get_sentence_vectors, RERANK_COUNT + limit), limit
        )


class Search:
    """The state of one query. Each array has one element per passage, in insertion order."""

    def __init__(self, segments: list[_Segment]) -> None:
        self._segments = segments
        self.ids, self.alive = (
            np.concatenate([segment.ids for segment in segments]),
            np.concatenate([segment.alive for segment in segments]),
        )
        self.similarity = np.zeros(len(self.ids), np.float32)  # cosine similarity to the query vector, or 0
        self._keyword_confidence = 0.0  # from 0 to 1; low if few query terms match, as in another language

    @property
    def times(self) -> NDArray[np.float64]:
        return np.concatenate([segment.times for segment in self._segments])

    def iter_matches(self, terms: bytes, k1: float = 1.2, b: float = 0.75) -> Iterator[tuple[NDArray[np.intp], Scores]]:
        """Yield, for each of `terms`, the indices of the passages that contain it and their BM25 weights."""
        lengths, passage_count = np.concatenate([segment.lengths for segment in self._segments]), int(self.alive.sum())
        relative_lengths = lengths / (lengths[self.alive].mean() or 1)
        starts = np.cumsum([0, *(len(segment.ids) for segment in self._segments)])
        for term in (unique_terms := sorted(set(np.frombuffer(terms, np.uint32).tolist()))):
            postings = [segment.get_postings(term) for segment in self._segments]
            indices = np.concatenate([indices + start for (indices, _), start in zip(postings, starts, strict=False)])
            live_mask = self.alive[indices]
            if match_count := int(live_mask.sum()):
                counts = np.concatenate([counts for _, counts in postings])
                idf = bm25.compute_idf(passage_count, match_count)
                self._keyword_confidence = min(1.0, self._keyword_confidence + 2 / len(unique_terms))
                yield indices, idf * live_mask * bm25.compute_term_weight(counts, relative_lengths[indices], k1, b)

    def blend_scores(
        self,
        keywords: Scores,
        vector: bytes | None,
        get_sentence_vectors: SentenceVectorLookup | None = None,
        rerank_count: int = 0,
    ) -> Scores:
        """Combine keyword and vector scores into the range 0 to about 1.

        The top `rerank_count` passages are reranked by the vectors from `get_sentence_vectors`.
        """
        scores: Scores = keywords / float(keywords.max() or 1)
        if vector is None:
            return scores
        query, weight = np.frombuffer(vector, np.float32), KEYWORD_WEIGHT * self._keyword_confidence
        self.similarity = similarity = np.concatenate([segment.compute_similarity(query) for segment in self._segments])
        if not (has_vector := self.alive & (similarity != 0)).any():
            return scores
        # Similarity ranges differ between models, so apply min-max normalization.
        min_similarity = similarity[has_vector].min() - 1e-6
        scale = (1 - weight) / (similarity[has_vector].max() - min_similarity)
        scores *= weight
        scores += scale * (similarity - min_similarity) * has_vector
        indices = {
            int(self.ids[index]): index for index in self._get_top_indices(scores, rerank_count) if has_vector[index]
        }
        # One relevant sentence can be diluted in the vector of its passage.
        for id, data in get_sentence_vectors(list(indices)) if get_sentence_vectors else ():
            max_similarity = (np.frombuffer(data, np.float16).reshape(-1, len(query)) @ query).max()
            scores[indices[id]] += scale * (max_similarity - similarity[indices[id]]) / 2
        return scores

    def _get_top_indices(self, scores: Scores, limit: int) -> list[int]:
        candidates = np.flatnonzero(scores > 0)
        if len(candidates) > limit > 0:
            candidates = candidates[scores[candidates] >= np.partition(scores[candidates], -limit)[-limit]]
        return (
            [int(index) for index in candidates[np.lexsort((-self.ids[candidates], -scores[candidates]))[:limit]]]
            if limit
            else []
        )

    def get_top_ids(self, scores: Scores, limit: int) -> list[int]:
        """Return the ids of the top `limit` passages by `scores`. Ties are ordered newest first."""
        return [int(self.ids[index]) for index in self._get_top_indices(scores, limit)]
