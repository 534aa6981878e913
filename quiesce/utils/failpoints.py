"""Named points at each ledger and phase boundary, where tests kill the process."""

from collections.abc import Callable

POINTS = (
    "admitted",
    "intent",
    "prepare",
    "approve",
    "paused",
    "decided",
    "act",
    "call.logged",
    "call.returned",
    "call.recorded",
    "think",
    "reflect",
    "deregister",
    "ending.marked",
    "cleanup",
    "hook.returned",
    "hook.recorded",
    "ledger.walked",
    "ended",
)

listener: Callable[[str], None] | None = None


def hit(name: str) -> None:
    if listener is not None:
        listener(name)
