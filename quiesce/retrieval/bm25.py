"""The BM25 formula, for floats or NumPy arrays. It imports no NumPy, so that tool search adds no start-up time."""

import math
from typing import Any


def compute_idf(document_count: int, matching_count: int) -> float:
    """Return the weight of a term that `matching_count` of `document_count` documents contain."""
    return math.log(1 + (document_count - matching_count + 0.5) / (matching_count + 0.5))


def compute_term_weight(frequency: Any, relative_length: Any, k1: float, b: float = 0.75) -> Any:
    """Return the saturated `frequency` of a term, in a document of `relative_length` times the mean length."""
    return frequency / (frequency + k1 * (1 - b + b * relative_length))
