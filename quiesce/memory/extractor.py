"""Background extraction of memories from finished runs."""

import asyncio
import contextvars
import logging
import time
from collections import deque
from contextlib import suppress
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.store.base import BaseStore

from quiesce.checkpoints.connection import Statement
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.checkpoints.store import Store
from quiesce.errors import ModelError, describe_error
from quiesce.memory import experience, facts
from quiesce.memory.backends import DatabaseBackend, HostStoreBackend
from quiesce.memory.entry import MemoryEntry
from quiesce.memory.extraction_queue import ExtractionJob, ExtractionQueue, build_insert
from quiesce.memory.manager import Memory
from quiesce.models.client import ModelRequest
from quiesce.models.fallback import ModelChain
from quiesce.models.limiter import ConcurrencyLimiter
from quiesce.models.replies import was_truncated
from quiesce.redaction.known_secrets import KnownSecrets
from quiesce.retrieval.embeddings import create_embedder
from quiesce.settings import MemorySettings
from quiesce.utils import concurrency

WAIT_SECONDS = 60  # the timeout for pending extraction when memory is read or the agent closes
RECALL_WAIT_SECONDS = 5  # the timeout, before a run, for pending extraction from other threads
MAX_INVALID_REPLIES, MAX_REJECTIONS, MAX_STORES = 3, 10, 16

log = logging.getLogger("quiesce")


class MemoryExtractor:
    def __init__(
        self,
        store: Store,
        models: ModelChain,
        limiter: ConcurrencyLimiter,
        settings: MemorySettings,
        secrets: list[str],
    ) -> None:
        self._limiter = limiter
        self._db, self._models, self.settings, self.queue = store.db, models, settings, ExtractionQueue(store.db)
        self._embedder = None if settings.embeddings is None else create_embedder(settings.embeddings, models.settings)
        secrets += self._embedder.secrets if self._embedder else ()
        self._secrets = KnownSecrets(secrets)
        self._default_memory = Memory(DatabaseBackend(store.db), self._embedder, self._secrets, self)
        self._host_memories: dict[int, Memory] = {}
        self._tasks: dict[tuple[str, Memory], asyncio.Task[None]] = {}
        self._awaited_run_ids: deque[str] = deque(maxlen=1000)
        self._recheck_keys: set[tuple[str, Memory]] = set()

    def get_memory(self, host_store: BaseStore | None) -> Memory:
        if host_store is None:
            return self._default_memory
        if len(self._host_memories) > MAX_STORES:
            self._host_memories.clear()
        if (memory := self._host_memories.get(id(host_store))) is None:
            memory = self._host_memories[id(host_store)] = Memory(
                HostStoreBackend(host_store), self._embedder, self._secrets, self
            )
        return memory

    def log_failure(self, text: str) -> None:
        log.warning("%s", self._secrets.scrub_text(text))

    async def build_enqueue_statements(self, row: Row, ledger: Ledger, host_store: BaseStore | None) -> list[Statement]:
        """Return the statements that enqueue extraction in the transaction that ends the run `row`.

        Facts come only from user messages. A cancelled run enqueues nothing.
        """
        if row.user_id is None or row.kind == "call" or not ledger.ending or ledger.ending.ending == "cancelled":
            return []
        text = "\n".join(message.text for message in ledger.user_messages)
        if len(text) > facts.MAX_MESSAGE_CHARS:  # the middle of a long message is most likely pasted
            text = f"{text[: facts.MAX_MESSAGE_CHARS // 2]} … {text[-facts.MAX_MESSAGE_CHARS // 2 :]}"
        user_text = self._secrets.scrub_text(text) if self.settings.facts and facts.may_contain_facts(text) else ""
        experience_text = (
            self._secrets.scrub_text(experience.describe_experience(ledger)) if self.settings.experience else ""
        )
        if not user_text and not experience_text:
            return []
        try:
            async with asyncio.timeout(RECALL_WAIT_SECONDS):
                location = await self.get_memory(host_store).backend.get_location()
        except Exception as error:
            self.log_failure(f"Memory extraction skipped for run {row.id}; the store failed: {describe_error(error)}")
            return []
        return [
            build_insert(
                ExtractionJob(
                    row.id,
                    row.user_id,
                    row.agent,
                    row.thread_id,
                    location,
                    ledger.user_messages[-1].at,
                    user_text,
                    experience_text,
                )
            )
        ]

    def start(self, user: str, memory: Memory) -> None:
        """Start a background task that processes the queue of `user`, unless one is running."""
        if (task := self._tasks.get(key := (user, memory))) and not task.done() and not task.get_loop().is_closed():
            self._recheck_keys.add(key)
            return
        self._tasks[key] = task = asyncio.get_running_loop().create_task(
            self._process_queue(*key), context=contextvars.Context()
        )
        concurrency.background_tasks.add(task)
        task.add_done_callback(concurrency.background_tasks.discard)
        task.add_done_callback(lambda done: self._tasks.pop(key) if self._tasks.get(key) is done else None)

    async def process_backlog(self, user: str, memory: Memory, *, before: Row | None = None) -> None:
        """Wait for one attempt to process the queue of `user`.

        The run `before` waits only for jobs that are from other threads and have not been awaited already.
        """
        queued = await self.queue.list_queued(user, await memory.backend.get_location())
        other_jobs = (job for job in queued if before is None or job.thread_id != before.thread_id)
        run_ids = [job.run_id for job in other_jobs if before is None or job.run_id not in self._awaited_run_ids]
        if run_ids and (self._models.clients or not queued[0].said):
            self._awaited_run_ids += run_ids
            self.start(user, memory)
            deadline = time.monotonic() + (RECALL_WAIT_SECONDS if before else WAIT_SECONDS)
            while (user, memory) in self._tasks and time.monotonic() < deadline:
                await asyncio.sleep(0.005)  # the task may be on another loop

    async def finish(self) -> None:
        """Wait up to `WAIT_SECONDS` for this event loop's extraction tasks, then cancel them."""
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._tasks.copy().values() if task.get_loop() is loop]:
            try:
                await asyncio.wait(tasks, timeout=WAIT_SECONDS)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)

    def stop(self) -> None:
        """Cancel all extraction tasks. This is thread-safe, and unfinished jobs stay queued."""
        for task in self._tasks.copy().values():
            with suppress(RuntimeError):  # the loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)

    async def _process_queue(self, user: str, memory: Memory) -> None:
        self._db.acquire_reference()
        self._models.acquire_pools()
        try:
            location = await memory.backend.get_location()
            await memory.backfill_embeddings(user)
            while True:
                self._recheck_keys.discard((user, memory))
                if job := await self.queue.claim(user, location):
                    await (asyncio.sleep(0.2) if job.owner else self._process_job(memory, job))
                elif (user, memory) not in self._recheck_keys:
                    break
        except Exception as error:
            self.log_failure(f"Memory extraction failed and will be tried again: {describe_error(error)}")
        finally:
            self._tasks.pop((user, memory), None)  # immediately, so that a new job starts a new task
            self.queue.release_claim(user)
            self._db.release_reference()
            await self._models.release_pools()

    async def _call_model(self, text: str, schema: dict[str, Any]) -> str:
        request = ModelRequest([HumanMessage(text)], is_auxiliary=True, schema=schema)
        await self._limiter.acquire(time.time())
        try:
            _, reply = await self._models.call_model(self._models.clients[0], request, lambda event: None)
        finally:
            self._limiter.release()
        if was_truncated(reply):
            raise ValueError("the reply was truncated at max_tokens")
        return self._secrets.scrub_text(str(reply.text))

    async def _extract_facts(self, memory: Memory, job: ExtractionJob) -> tuple[list[MemoryEntry], list[MemoryEntry]]:
        """Return the new and the superseded facts of `job`. Raise `ModelError` if the job should be retried."""
        self._models.require_model()
        can_judge = not self._models.clients[0].uses_actions
        try:
            return await facts.extract_facts(
                memory, job.user_id, job.said, job.at, self._call_model, can_judge=can_judge
            )
        except ModelError as error:
            if error.passing:
                raise
            reason, max_attempts = str(error), MAX_REJECTIONS
        except ValueError as error:
            reason, max_attempts = (
                f"The model's reply does not match the requested JSON schema ({error}).",
                MAX_INVALID_REPLIES,
            )
        self.queue.record_failure(job)
        if job.attempts + 1 < max_attempts:
            raise ModelError(reason)
        self.log_failure(f"Fact extraction for run {job.run_id} failed after {max_attempts} attempts. {reason}")
        return [], []

    async def _process_job(self, memory: Memory, job: ExtractionJob) -> None:
        new, superseded = await self._extract_facts(memory, job) if job.said else ([], [])
        if job.experience:
            goal = experience.extract_goal(job.experience)
            new.append(MemoryEntry(job.experience, job.at, job.run_id, None, job.agent, job.run_id, goal))
        if new and await self.queue.is_queued(job):
            await memory.store_entries(job.user_id, new, superseded)
        if not await self.queue.remove(job) and new:
            await memory.backend.delete(job.user_id, [entry.id for entry in new])
