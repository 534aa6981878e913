"""Ranking of memories by their terms, the terms of adjacent entries, a month in the query, and recency."""

import re
import time

import numpy as np

from quiesce.retrieval.index import PassageIndex, Scores
from quiesce.retrieval.tokenizer import hash_terms

SESSION_GAP_SECONDS = 1800  # consecutive entries within this interval form one session and share context
NEIGHBOR_WEIGHTS = {1: 0.6, -1: 0.4, 2: 0.3, -2: 0.3}  # the weight of a term for the entry at each offset
SESSION_WEIGHT = 0.3
AGE_WEIGHT, AGE_SECONDS = 0.2, 180 * 86_400  # AGE_WEIGHT is the maximum score penalty for age
MIN_SIMILARITY = 0.3  # for an entry that shares no term with the query

_STOP_WORDS = re.compile(
    r"\b(?:wh(?:en|ere|o|y|ich)|did|does|ha[sdve]{1,2}|w(?:as|ere|ould|ill)|[cs]h?ould|be(?:en|ing)|her|his|th(?:eir|em|ey)"
    r"|s?he|its|about|some|any|am|we|our|your|[stm])\b|什么|怎么|哪里|可以|请|一[个只些下]|[我你的了是吗呢吧啊有在和也都]",
    re.I,
)
_MONTHS = "January February March April May June July August September October November December"
_MONTH = re.compile(rf"\b({_MONTHS.replace(' ', '|')})\b(?! I\b)|(?<!\d)(1[0-2]|0?[1-9])月|\b\d{{4}}-(\d\d)\b")


def _compute_month_boost(query: str, times: Scores) -> Scores | float:
    """Return a score multiplier: 2 for each of `times` in a month that `query` names, and 1 otherwise."""
    query_months = [
        _MONTHS.split().index(word) + 1 if word else int(zh or iso) for word, zh, iso in _MONTH.findall(query)
    ]
    if not query_months:
        return 1.0
    months = (times + time.localtime().tm_gmtoff).astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
    years = [int(year) - 1970 for year in re.findall(r"(?<!\d)(?:19|20)\d\d(?!\d)", query)]
    boost: Scores = 1.0 + (np.isin(months % 12 + 1, query_months) & (np.isin(months // 12, years) | (not years)))
    return boost


def rank_entries(index: PassageIndex, query: str, vector: bytes | None, limit: int) -> list[int]:
    if (search := index.create_search()) is None:
        return []
    times = search.times
    session_ids = np.concatenate([[0], np.cumsum(np.abs(np.diff(times)) > SESSION_GAP_SECONDS)])
    scores, has_match = np.zeros(len(times), np.float32), np.zeros(len(times), bool)
    session_scores = np.zeros(session_ids[-1] + 1, np.float32)
    for indices, weights in search.iter_matches(hash_terms(_STOP_WORDS.sub(" ", query)), k1=0.9, b=0.4):
        has_match[indices] = True
        term_scores, session_maxima = np.zeros(len(times), np.float32), np.zeros(len(session_scores), np.float32)
        term_scores[indices], match_sessions = weights, session_ids[indices]
        for offset, factor in NEIGHBOR_WEIGHTS.items():  # a term counts once, with its highest weight
            neighbors = (indices + offset).clip(0, len(times) - 1)
            term_scores[neighbors] = np.maximum(
                term_scores[neighbors], factor * weights * (session_ids[neighbors] == match_sessions)
            )
        np.maximum.at(session_maxima, match_sessions, weights.astype(np.float32))
        scores += term_scores
        session_scores += session_maxima
    blended = search.blend_scores(
        (scores + SESSION_WEIGHT * session_scores[session_ids]) * has_match * search.alive, vector
    )
    age = np.maximum(time.time() - times, 0)
    recency = 1 - AGE_WEIGHT * age / (age + AGE_SECONDS)
    relevant = has_match | (search.similarity >= MIN_SIMILARITY)
    return search.get_top_ids(blended * relevant * recency * _compute_month_boost(query, times), limit)
