"""Tracks the in-flight operations of a run and its workers, so that the run can be handed off between steps."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

ActivityKind = Literal["idle", "reading", "effect"]  # a model call is "reading", since it is safe to retry


class ActivityTracker:
    def __init__(self) -> None:
        self.is_draining = False
        self._counts: Counter[ActivityKind] = Counter()

    @contextmanager
    def track(self, kind: ActivityKind) -> Iterator[None]:
        self._counts[kind] += 1
        try:
            yield
        finally:
            self._counts[kind] -= 1

    async def wait_if_draining(self, halted: asyncio.Future[None]) -> None:
        """Block until `halted` resolves if the run is draining. Call it before starting an operation."""
        if self.is_draining:
            with self.track("idle"):
                await asyncio.wait([halted])

    @property
    def is_idle(self) -> bool:
        return self._counts["idle"] > 0 and not self._counts["reading"] and not self.has_effects

    @property
    def has_effects(self) -> bool:
        return self._counts["effect"] > 0
