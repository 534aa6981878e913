"""Cycle detection: distinguishes a repeating sequence of rounds from a legitimate repeated read."""

from collections.abc import Hashable

MAX_PERIOD = 12  # in rounds; the step budget stops longer cycles
SHORT_PERIOD = 3
NO_LOOP, HINT, DISABLE_TOOLS, END = range(4)


class CycleDetector:
    def __init__(self) -> None:
        self._rounds: list[Hashable] = []
        self._streaks: dict[int, int] = {}  # period -> consecutive rounds equal to the round `period` earlier

    def add_round(self, fingerprint: Hashable) -> tuple[int, int]:
        """Add the `fingerprint` of a round's calls and results. Return the verdict and the cycle's period in rounds."""
        periods = range(1, min(MAX_PERIOD, len(self._rounds)) + 1)
        self._streaks = {
            period: self._streaks.get(period, 0) + 1 for period in periods if self._rounds[-period] == fingerprint
        }
        self._rounds = [*self._rounds[-MAX_PERIOD:], fingerprint]
        verdicts = [(_get_verdict(period, streak), -period) for period, streak in self._streaks.items()]
        verdict, period = max(verdicts, default=(NO_LOOP, 0))
        return verdict, -period


def _get_verdict(period: int, streak: int) -> int:
    """Return the verdict for `streak` repeated rounds at `period`.

    Only a fully repeated cycle proves a loop. Before that, the model may be rereading or reverting a change.
    """
    if streak >= (SHORT_PERIOD if period <= SHORT_PERIOD else period + 1):
        return END
    if streak >= max(2, period):
        return DISABLE_TOOLS
    return HINT if period <= SHORT_PERIOD or streak > 1 else NO_LOOP
