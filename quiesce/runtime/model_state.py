"""`ModelState`: which model a run uses, and its calls under the process's concurrency limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from quiesce.memory.entry import MemoryEntry
from quiesce.models.client import ModelClient
from quiesce.models.fallback import ModelChain
from quiesce.models.limiter import ConcurrencyLimiter
from quiesce.runtime.control import RunControl
from quiesce.runtime.journal import RunJournal
from quiesce.runtime.task_scope import TaskScope

LAST_TOKEN_SECONDS = 0.25  # between the last token of a reply and the end of its stream


class ModelState:
    def __init__(
        self,
        models: ModelChain,
        limiter: ConcurrencyLimiter,
        created: float,
        journal: RunJournal,
        control: RunControl,
        tasks: TaskScope,
    ) -> None:
        """`created` is the run's Unix time of creation, by which the `limiter` orders its calls."""
        self.recalled_memories: list[MemoryEntry] | None = None  # included in prompts, but not stored with the run
        self.partial_text = ""  # the text of an interrupted reply
        self.is_streaming_text = False  # a reply is in progress and has produced text
        self._models, self._limiter, self._created = models, limiter, created
        self._journal, self._control, self._tasks = journal, control, tasks

    @cached_property
    def client(self) -> ModelClient:
        """The model client in use. After a switch to the fallback, the run keeps using it."""
        return self._models.clients[0]

    async def call[T](self, request: Callable[[], Awaitable[T]]) -> tuple[T, float] | None:
        """Acquire a model slot and await `request`. Return (result, seconds), or None if the run stops first."""
        control, activity = self._control, self._control.activity

        async def call_in_slot() -> tuple[T, float]:
            with activity.track("idle"):
                await self._limiter.acquire(self._created)
            try:
                await activity.wait_if_draining(control.halted)
                self._journal.require_ownership()
                if self._journal.ledger.state.status == "pending":
                    control.set_status("planning")
                with activity.track("reading"):
                    started_at = time.monotonic()
                    return await request(), time.monotonic() - started_at
            finally:
                self._limiter.release()

        return await self._tasks.race(call_in_slot(), self._wait_for_last_token)

    async def _wait_for_last_token(self, task: asyncio.Task[Any]) -> bool:
        """Return whether `task` succeeds within `LAST_TOKEN_SECONDS` after the caller closed the stream.

        In that case the caller has read the complete reply.
        """
        if not (self.is_streaming_text and self._control.completes_on_close):
            return False
        await asyncio.wait([task], timeout=LAST_TOKEN_SECONDS)
        self._control.is_abandoned = task.done() and not task.cancelled() and task.exception() is None
        return self._control.is_abandoned
