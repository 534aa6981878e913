"""`GraphRunner`: executes an agent's runs through the graph, each in a task shielded from its caller."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from quiesce.cancellation.scope import current_scope
from quiesce.checkpoints.runs import Row
from quiesce.checkpoints.saver import CheckpointSaver
from quiesce.graph.builder import NodeEntry, build_graph
from quiesce.nodes.state import State
from quiesce.policies import budget
from quiesce.runtime.lifecycle import admission, finalization
from quiesce.runtime.session import Resources, Session
from quiesce.tools.langchain import get_host_runtime, get_host_settings
from quiesce.utils.concurrency import run_shielded

# The server's callback that schedules a claimed run.
type Dispatch = Callable[[Session], Awaitable[asyncio.Task[None] | None]]


@dataclass
class _SessionBinding:
    """The `Binding` of a run whose session is already open."""

    session: Session | None
    context: Any

    async def enter(self, node: str, state: State, config: RunnableConfig) -> NodeEntry:
        assert self.session
        return NodeEntry(self.session, state["messages"])


class GraphRunner:
    def __init__(self, resources: Resources) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._resources, self._saver = resources, CheckpointSaver(resources.store)

    @cached_property
    def _graph(self) -> Any:
        return build_graph().copy({"checkpointer": self._saver})

    def launch(
        self,
        session: Session,
        execute: Callable[[], Awaitable[Any]] | None = None,
        context: contextvars.Context | None = None,
    ) -> asyncio.Task[None]:
        """Start a task that executes a claimed run until it ends or pauses.

        Args:
            session: The run's session.
            execute: A coroutine function to call instead of resuming the graph from its last checkpoint.
            context: The context of the request that started or resumed the run. None for maintenance and recovery.
        """

        async def run_session() -> None:
            await self._run_and_finalize(session, execute() if execute else self._resume_run(session))

        context = contextvars.Context() if context is None else context
        # Stay a top-level run when started inside a host node or a tool.
        context.run(var_child_runnable_config.set, None)
        context.run(current_scope.set, None)
        task = session.tasks.loop.create_task(run_session(), context=context)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def claim_and_launch(
        self, run_id: str, predicate: Callable[[Row], bool], dispatch: Dispatch | None = None
    ) -> asyncio.Task[None] | None:
        """Claim an unowned run whose row satisfies `predicate`, and resume it directly or through `dispatch`."""

        async def claim_run() -> asyncio.Task[None] | None:
            if (session := await admission.claim_run(self._resources, run_id, predicate)).journal.is_closed:
                return None
            return await dispatch(session) if dispatch else self.launch(session)

        return await run_shielded(claim_run)

    async def drive_worker(self, session: Session) -> None:
        """Execute a worker.

        It inherits tracing callbacks, but is not a host subgraph and is not streamed to the host.
        """
        callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
        if isinstance(callbacks, BaseCallbackManager):
            callbacks = callbacks.copy()
            for handler in [
                candidate for candidate in callbacks.handlers if type(candidate).__module__.startswith("langgraph.")
            ]:
                callbacks.remove_handler(handler)
        config: RunnableConfig = {"callbacks": callbacks, "run_name": "worker", "configurable": get_host_settings()}
        context, control, root_state = get_host_runtime().context, session.control, session.root.conversation.snapshot
        var_child_runnable_config.set(None)
        if control.stopping is None and root_state["messages"]:
            control.is_pausing = bool(budget.check_limits(session.root, root_state, ask=True))
        execution = asyncio.sleep(0) if control.is_pausing else self._invoke_graph(session, config, context)
        await self._run_and_finalize(session, execution)

    async def _run_and_finalize(self, session: Session, execution: Awaitable[Any]) -> None:
        failure: BaseException | None = None
        try:
            await execution
        except BaseException as error:
            failure = error
            if not isinstance(error, Exception):
                raise
        finally:
            await finalization.finalize_session(session, failure)

    async def _resume_run(self, session: Session) -> None:
        if session.row.kind != "chat" or session.row.ended:  # only finalization can be resumed here
            session.control.stop("failed", "Its process died.")
        else:
            await self._invoke_graph(session, {})

    async def _invoke_graph(self, session: Session, config: RunnableConfig, context: Any = None) -> None:
        config = {
            **config,
            "configurable": {**config.get("configurable", {}), "thread_id": session.id},
            "recursion_limit": 10**9,
        }
        is_resuming = not session.is_new and await self._saver.aget_tuple(config) is not None
        input = None if is_resuming else {"messages": [HumanMessage(session.ledger.goal.text, id=session.id)]}
        binding = _SessionBinding(session, context)
        try:
            with self._saver.assume_empty(session.id) if session.is_new else nullcontext():
                await self._graph.ainvoke(input, config, context=binding, durability="sync")
        finally:
            binding.session = binding.context = None  # the binding outlives the run, in the contexts of timers
