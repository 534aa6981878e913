"""Reads the checkpoints of a host graph during one embedded invocation."""

import asyncio
import itertools
import time
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from quiesce.errors import StorageError
from quiesce.utils.backoff import Backoff
from quiesce.utils.langgraph_compat import CHECKPOINTER_KEY, DURABILITY_KEY

WRITE_TIMEOUT_SECONDS = 60
POLL_BACKOFF = Backoff(first_seconds=0.002, max_seconds=0.1)


class HostCheckpoints:
    def __init__(
        self, graph: Pregel[Any, Any, Any, Any], saver: BaseCheckpointSaver[Any], config: RunnableConfig
    ) -> None:
        self._graph, self._saver, self._config = graph, saver, config
        self._options = options = config["configurable"]
        outer_options = (var_child_runnable_config.get() or config).get("configurable", {})
        is_same_thread = (
            outer_options.get("thread_id") == options.get("thread_id") and options.get(CHECKPOINTER_KEY) is not None
        )
        is_written = options.get(DURABILITY_KEY, "async") == "async"  # "exit" writes nothing until the end
        self._parents: dict[str, str] = dict(options.get("checkpoint_map", {})) if is_same_thread and is_written else {}

    def _create_config(self, namespace: str, **options: Any) -> RunnableConfig:
        return {"configurable": {"thread_id": self._options["thread_id"], "checkpoint_ns": namespace, **options}}

    async def is_last_run(self, run_id: str) -> bool:
        """Return whether the thread's last checkpoint belongs to the run `run_id`."""
        last_checkpoint = await self._saver.aget_tuple(self._config)
        return bool(last_checkpoint and last_checkpoint.checkpoint["channel_values"].get("run_id") == run_id)

    async def get_state(self, namespace: str) -> dict[str, Any]:
        """Return the embedded graph's last state in `namespace`, an earlier invocation of a host node."""
        return dict(
            (await self._graph.aget_state(self._create_config(namespace, **{CHECKPOINTER_KEY: self._saver}))).values
        )

    async def wait_for_parents(self) -> None:
        """Wait until the host's checkpoints that lead to this invocation are stored.

        By default LangGraph writes them while the node runs. After a crash that lost one, the host would enter the
        node under a new namespace, which starts a new run and repeats the effects.
        """
        deadline, retry_indexes = time.monotonic() + WRITE_TIMEOUT_SECONDS, itertools.count()
        # The namespace of a `@task` has no checkpoints, and repeats the id of its parent's.
        namespaces = {id: namespace for namespace, id in reversed(self._parents.items())}
        for checkpoint_id, namespace in namespaces.items():
            while await self._saver.aget_tuple(self._create_config(namespace, checkpoint_id=checkpoint_id)) is None:
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"The host's checkpoint {checkpoint_id} was not stored within {WRITE_TIMEOUT_SECONDS} s, so "
                        "the run was not started. Check the host's checkpointer."
                    )
                await asyncio.sleep(POLL_BACKOFF.get_delay(next(retry_indexes)))
