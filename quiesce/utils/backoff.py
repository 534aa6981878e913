"""Exponential backoff."""

import random
from dataclasses import dataclass

_MAX_EXPONENT = 32


@dataclass(frozen=True)
class Backoff:
    """Delays that grow from `first_seconds` by `factor` up to `max_seconds`, each varied by the fraction `jitter`."""

    first_seconds: float
    max_seconds: float
    factor: float = 2
    jitter: float = 0

    def get_delay(self, retry_index: int, retry_after: float | None = None) -> float:
        """Return the delay in seconds for the zero-based `retry_index`. `retry_after`, if set, overrides it."""
        if retry_after is not None:
            return min(retry_after, self.max_seconds)
        delay = self.first_seconds * self.factor ** min(retry_index, _MAX_EXPONENT)
        return min(delay, self.max_seconds) * random.uniform(1 - self.jitter, 1 + self.jitter)
