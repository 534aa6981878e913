"""An async adapter for checkpointers that have only blocking methods."""

import asyncio
import copy
import functools
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver

_SYNC_METHODS = ("get_tuple", "put", "put_writes", "get_delta_channel_history")


def adapt_to_async(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """Return `saver` if it has async methods, otherwise a copy that runs its blocking methods in threads."""
    if "aput" in vars(saver) or type(saver).aput not in (BaseCheckpointSaver.aput, SqliteSaver.aput):
        return saver
    adapted = copy.copy(saver)
    for name in _SYNC_METHODS:
        setattr(adapted, f"a{name}", functools.partial(asyncio.to_thread, getattr(saver, name)))
    return adapted
