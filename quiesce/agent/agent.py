"""`Agent`: combines a model, its tools and the storage for their runs."""

import asyncio
import contextvars
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakSet

from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer
from pydantic import BaseModel, SecretStr

from quiesce import events as ev
from quiesce.agent import transcript
from quiesce.agent.factory import create_resources, load_agent_arguments
from quiesce.agent.manager import RunManager
from quiesce.agent.run import Run
from quiesce.errors import InputError, ThreadBusy
from quiesce.graph.compiled import EmbeddedGraph, create_embedded_graph
from quiesce.models.fallback import Model
from quiesce.policies import review
from quiesce.redaction.filters import Filter
from quiesce.runtime import identity
from quiesce.runtime.calls.executor import get_single_call_result, run_single_call
from quiesce.runtime.control import CANCELLED
from quiesce.runtime.lifecycle import settlement
from quiesce.runtime.workers.team import Worker
from quiesce.settings import ContextSettings, Limits, MemorySettings, OnFailure, PathLike
from quiesce.tools.builtin.files import restore_files
from quiesce.utils import process_pool
from quiesce.utils.concurrency import acquire_bridge, run_in_thread, run_shielded
from quiesce.utils.text import validate_id

_entered_agents: WeakSet[Agent] = WeakSet()  # open agents share the process pool


class Agent:
    """An agent that runs a model with tools, and stops and cleans up each run when it ends.

    Use it as an async context manager to keep its connections open between runs.

    Attributes:
        name: The name under which the agent's runs are stored.
        home: The directory that contains the agent's state.
        memory: The interface for reading and editing users' long-term memories.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        tools: Iterable[Any] = (),
        instructions: str | None = None,
        home: PathLike | None = None,
        limits: Limits | None = None,
        name: str | None = None,
        workspace: PathLike | None = None,
        secrets: Iterable[str | SecretStr] = (),
        retention_days: float | None = None,
        output: type[BaseModel] | None = None,
        review: bool | None = None,
        fallback: Model | None = None,
        context: ContextSettings | None = None,
        filters: Iterable[str | re.Pattern[str] | Filter] = (),
        memory: bool | MemorySettings = True,
        workers: bool | Mapping[str, Worker] = False,
        database_url: str | None = None,
        on_failure: OnFailure = "rollback",
    ) -> None:
        """Configure the agent. No connection is opened until the first run.

        Args:
            model: A model name at an OpenAI-compatible endpoint, "local", `ModelSettings` or a LangChain chat model.
            tools: `Tool` objects, plain functions, LangChain tools and MCP servers.
            instructions: Text that is appended to the system prompt.
            home: The directory for all state. Defaults to `QUIESCE_HOME`, or `.quiesce` if that is unset.
            limits: Hard limits for each run.
            name: The name under which runs are stored. By default it is derived from the tool names and `instructions`,
                and the agent also serves the runs of its earlier versions.
            workspace: The root directory of the file tools. Defaults to the current directory.
            secrets: Values to redact wherever they appear, in addition to the model's API key.
            retention_days: The number of days after its last run at which a thread is deleted.
            output: A Pydantic model class that the answer is validated against. `run.output` is an instance of it.
            review: Whether a model reviews each answer. By default it does only after a plan or a problem.
            fallback: The model to call when `model` fails.
            context: Limits on the context that is sent to the model.
            filters: Patterns to redact from the model's output, or functions that rewrite each line of it.
            memory: Enables or configures memory across threads, for runs that have a `user_id`.
            workers: True to enable the `delegate` tool, or a mapping that also defines specialized workers by name.
            database_url: The URL of a Postgres database that several machines share. Defaults to
                `QUIESCE_DATABASE_URL`; "" selects SQLite.
            on_failure: "rollback" undoes the effects of a failed run. "keep" only releases its resources.

        Raises:
            ConfigError: If an argument or a tool definition is invalid.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        definition_location = identity.get_definition_source(sys._getframe(1))
        self._resources = resources = create_resources(
            arguments, definition_location, lambda worker: runner.drive_worker(worker)
        )
        self.manager: RunManager[Run] = RunManager(resources, Run)  # also used by the server and the CLI
        runner = self.manager.runner
        self.name, self.home = resources.identity.name, resources.store.home.path
        self.memory = resources.extractor.get_memory(None)
        self._store = resources.store
        self._maintenance_tasks: list[asyncio.Task[None]] = []
        identity.open_agents[self] = resources.identity

    @classmethod
    def from_config(cls, path: PathLike | None, *, fallback_model: str | None = None, **arguments: Any) -> Self:
        """Create an agent from a YAML config file.

        Args:
            path: The config file, or None to use the default settings.
            fallback_model: The model name to use if neither the file nor the environment sets one.
            **arguments: Keyword arguments of `Agent`. Values other than None override the file.

        Returns:
            The configured agent.

        Raises:
            ConfigError: If the file cannot be read or contains an invalid setting.
        """
        return cls(**load_agent_arguments(path, fallback_model, arguments))

    async def __aenter__(self) -> Self:
        """Keep the database and model connections open, and start periodic maintenance."""
        identity.open_agents[self] = self._resources.identity
        await self.manager.maintenance.run_if_due()
        _entered_agents.add(self)
        self._store.db.acquire_reference()
        self._resources.models.acquire_pools()
        self._maintenance_tasks.append(
            asyncio.create_task(self.manager.maintenance.run_forever(), context=contextvars.Context())
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Cancel the active runs and close the connections. Runs that wait for a decision remain waiting."""
        maintenance_task = self._maintenance_tasks.pop()
        maintenance_task.cancel()
        loop, is_outermost = asyncio.get_running_loop(), not self._maintenance_tasks

        async def drain_runs() -> None:
            await asyncio.wait([maintenance_task])
            if is_outermost:
                await asyncio.gather(*map(review.complete_if_answered, self._resources.runs.sessions.copy().values()))
            while is_outermost and (
                tasks := [task for task in self.manager.runner.tasks.copy() if task.get_loop() is loop]
            ):
                self.stop("Its agent was closed.")
                await asyncio.wait(tasks)
            if is_outermost:
                await settlement.close_settlements(self._resources)

        try:
            await run_shielded(drain_runs)
            if is_outermost:
                await self._resources.extractor.finish()
        finally:
            self._store.db.release_reference()
            await self._resources.models.release_pools()
            for model_chain in (self._resources.models, *self._resources.worker_models):
                await model_chain.close()
            await run_in_thread(self._store.db.close)
            if is_outermost:
                _entered_agents.discard(self)
                identity.open_agents.pop(self, None)
                close_functions = [
                    *([] if _entered_agents else [process_pool.close_idle_workers]),
                    *(source.close for source in self._resources.tools.sources),
                ]
                await asyncio.gather(*map(run_in_thread, close_functions))

    async def start(
        self, text: str, thread_id: str | None = None, user_id: str | None = None, *, attended: bool = False
    ) -> Run:
        """Start a run in the background, and return once it is stored.

        Args:
            text: The user's message.
            thread_id: The thread to continue. Defaults to a new thread.
            user_id: The user who owns the thread and whose memories are used.
            attended: If True, a run that reaches a limit waits for approval to extend it instead of failing.

        Returns:
            A handle for the new run.

        Raises:
            ConfigError: If no model is configured.
            InputError: If `text`, `thread_id` or `user_id` is invalid, or the thread belongs to another user.
            ThreadBusy: If the thread has a run that has not ended.
        """
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}.")
        self._resources.models.require_model()
        return await self.manager.submit(text, thread_id=thread_id, user_id=user_id, attended=attended)

    async def run(self, text: str, thread_id: str | None = None, user_id: str | None = None) -> Run:
        """Start a run, and wait until it ends or needs a decision. Cancelling this call cancels the run.

        Args:
            text: The user's message.
            thread_id: The thread to continue. Defaults to a new thread.
            user_id: The user who owns the thread and whose memories are used.

        Returns:
            The run, with a final status or the status "waiting".

        Raises:
            ConfigError: If no model is configured.
            InputError: If `text`, `thread_id` or `user_id` is invalid, or the thread belongs to another user.
            ThreadBusy: If the thread has a run that has not ended.
        """
        return await (await self.start(text, thread_id, user_id)).wait_or_cancel()

    def run_sync(self, text: str, thread_id: str | None = None, user_id: str | None = None) -> Run:
        """Call `run` from synchronous code, and block until it returns.

        Args:
            text: The user's message.
            thread_id: The thread to continue. Defaults to a new thread.
            user_id: The user who owns the thread and whose memories are used.

        Returns:
            The run, with a final status or the status "waiting".

        Raises:
            ConfigError: If no model is configured.
            InputError: If `text`, `thread_id` or `user_id` is invalid, or the thread belongs to another user.
            ThreadBusy: If the thread has a run that has not ended.
        """
        with acquire_bridge() as bridge:
            return bridge.run(self.run(text, thread_id, user_id))

    async def call(self, name: str, /, **args: Any) -> ev.ToolResult:
        """Call one tool in a separate run, without a model. The call is implicitly approved.

        Args:
            name: The tool's name.
            **args: The tool's arguments.

        Returns:
            The tool's result. A failed call returns an error result instead of raising.
        """
        run = await self.manager.submit(
            f"Call {name}", "call", entry_point=lambda session: run_single_call(session, name, args)
        )
        return get_single_call_result((await run.wait_or_cancel()).ledger)

    async def get(self, run_id: str) -> Run:
        """Return a handle for any run in the agent's database.

        Args:
            run_id: The run's id, or a prefix of it.

        Returns:
            A handle with the run's stored state.

        Raises:
            UnknownRun: If no run matches `run_id`.
        """
        return await self.manager.get(run_id)

    async def recover(self) -> list[Run]:
        """Resume this agent's runs whose process died, and retry the pending hooks of its ended runs.

        Returns:
            The resumed runs, which continue in the background.
        """
        agent_names = await self.manager.maintenance.refresh_identity()
        runs = [
            await self.get(row.id) for row in await self._store.queries.list_recoverable() if row.agent in agent_names
        ]
        return [run for run in runs if await run.resume()]

    def stop(self, reason: str = CANCELLED) -> None:
        """Request cancellation of this agent's active runs in this process, without waiting for them to end.

        It is safe to call from any thread and from a signal handler.

        Args:
            reason: The text to record as each run's `reason`.
        """
        for session in self._resources.runs.sessions.copy().values():
            session.control.stop("cancelled", reason)
        self._resources.extractor.stop()

    async def restore(self, run_id: str) -> list[Path]:
        """Restore the files that a run's rollback removed.

        Args:
            run_id: The run's id, or a prefix of it.

        Returns:
            The paths of the restored files.

        Raises:
            UnknownRun: If no run matches `run_id`.
        """
        return await run_in_thread(restore_files, self._store.home, (await self.get(run_id)).id)

    async def archive_thread(self, thread_id: str, format: Literal["markdown", "json"] = "markdown") -> str:
        """Export a thread's conversation and receipts, with secrets redacted and personal data masked.

        Args:
            thread_id: The thread to export.
            format: The output format, "markdown" or "json".

        Returns:
            The transcript in `format`.

        Raises:
            InputError: If `thread_id` or `format` is invalid.
            UnknownRun: If the thread does not exist.
        """
        if format not in ("markdown", "json"):
            raise InputError(f"format must be 'markdown' or 'json', not {format!r}.")
        rows = await self._store.get_thread_runs(validate_id(thread_id, "thread_id"))
        runs = [(await self.get(row.id)).to_dict() for row in rows]
        return transcript.render_transcript(
            rows[0].thread_id, await self._store.read_conversation(rows[0].thread_id), runs, format
        )

    async def delete_thread(self, thread_id: str, *, force: bool = False) -> list[Run]:
        """Cancel a thread's unfinished runs, retry its pending hooks, and delete it.

        Args:
            thread_id: The thread to delete.
            force: Whether to delete the thread even if a hook still fails. The hook is then never retried.

        Returns:
            The runs that had to be ended or cleaned up first, with their receipts.

        Raises:
            InputError: If `thread_id` is invalid.
            ThreadBusy: If a new run has started in the thread, or a hook still fails and `force` is False.
            WrongAgent: If an unfinished run belongs to another running agent.
        """
        thread_id, ended_runs = validate_id(thread_id, "thread_id"), []
        rows = await self._store.queries.list_in_thread(thread_id)
        for row in (row for row in rows if row.owing or not row.ended):
            run = await self.get(row.id)
            if not row.ended:
                await run.cancel()
            elif row.agent in self._resources.identity.names:
                await run.resume()
            ended_runs.append(await run.wait())
        self._resources.cache.invalidate()
        if not await self._store.erase_thread(thread_id, force=force):
            raise ThreadBusy(
                f"Thread {thread_id!r} has a new run, or a leak whose cleanup requires the thread's data. "
                "Retry, or pass force=True (--force) to skip the cleanup."
            )
        return ended_runs

    async def _run_maintenance(self) -> None:
        """Run maintenance if due. A compiled graph references this method, which keeps the agent in `open_agents`."""
        await self.manager.maintenance.run_if_due()

    def compile(self, checkpointer: Checkpointer = None, *, store: BaseStore | None = None) -> EmbeddedGraph:
        """Compile the agent to a LangGraph graph, for `langgraph dev` or for use in a host graph.

        Args:
            checkpointer: The LangGraph checkpointer for the graph's state.
            store: The LangGraph store to attach to the graph.

        Returns:
            The compiled graph.
        """
        return create_embedded_graph(self._resources, self._run_maintenance, checkpointer, store)
