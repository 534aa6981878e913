"""`EmbeddedInvocation`: one invocation of the graph by a host. It claims or admits the run, and finalizes it."""

import asyncio
import contextvars
import re
import uuid
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_stream_writer
from langgraph.types import Overwrite

from quiesce import events as ev
from quiesce.checkpoints import runs
from quiesce.checkpoints.runs import Row
from quiesce.errors import InputError, ThreadBusy
from quiesce.graph import history
from quiesce.graph.builder import NodeEntry
from quiesce.graph.host_checkpoints import HostCheckpoints
from quiesce.nodes.state import State
from quiesce.policies import review
from quiesce.runtime.calls import approval
from quiesce.runtime.control import ABANDONED
from quiesce.runtime.lifecycle import admission, finalization
from quiesce.runtime.session import Resources, Session
from quiesce.utils.concurrency import run_shielded
from quiesce.utils.langgraph_compat import is_nested
from quiesce.utils.text import validate_id

MAX_OPEN_RUNS = 10_000  # per thread
CLAIM_TIMEOUT_SECONDS = 0.3  # time for a run that the host just cancelled to report that it is stopping
STALL_TIMEOUT_SECONDS = 1.0  # time for the graph to reach `deregister`; it blocks while its stream is unread
_NO_CHECKPOINTER = "A call needs a person's decision, but the graph can't pause. Compile it with a checkpointer."
_TASK_ID = re.compile(r":[^|]*")  # in a checkpoint namespace, such as "team:ID|agent:ID"


def _get_namespace(row: Row) -> str:
    return row.lane.removeprefix(f"graph:{row.agent}:{row.thread_id}:")


class EmbeddedInvocation:
    def __init__(
        self,
        resources: Resources,
        config: RunnableConfig,
        context: Any,
        checkpoints: HostCheckpoints | None,
        *,
        is_streamed: bool,
    ) -> None:
        """`checkpoints` is None without a checkpointer. `is_streamed` is True if the caller streams the run."""
        self.session: Session | None = None
        self.context = context
        self._resources, self._checkpoints, self._is_durable = resources, checkpoints, checkpoints is not None
        self._is_streamed = is_streamed
        self._resumed_state: dict[str, Any] | None = None  # the state of the waiting run that this invocation resumes
        options = config.get("configurable", {})
        self._thread_id = options.get("thread_id")
        context_user_id = context.get("user_id") if isinstance(context, dict) else getattr(context, "user_id", None)
        self._user_id = options.get("langgraph_auth_user_id") or options.get("user_id") or context_user_id or None
        # Nested runs that start from the same host checkpoint are siblings, and do not conflict.
        self._anchor = options.get("checkpoint_map", {}).get("") if is_nested(config) else None
        self._lock = asyncio.Lock()
        self._is_finalized = False
        self._write_event: Callable[[ev.Event], None] | None = None

    @property
    def is_pausing(self) -> bool:
        return self.session is not None and self.session.control.is_pausing

    async def admit_input(self, graph_input: dict[str, Any]) -> Any:
        """Admit the input before the graph stores it, so that a rejected message never enters the thread."""
        raw_messages = graph_input.get("messages")
        try:
            messages = convert_to_messages(
                raw_messages if isinstance(raw_messages, list) else [raw_messages] if raw_messages else []
            )
        except ValueError, NotImplementedError, TypeError:
            raise InputError("Each item of `messages` must be a str or a dict with role and content.") from None
        new_messages = [message for message in messages if not isinstance(message, RemoveMessage)]
        if not new_messages:
            return graph_input  # `intent` uses the thread's existing messages
        admission.validate_goal(new_messages[-1])
        new_messages[-1].id = new_messages[-1].id or str(uuid.uuid4())
        if new_messages[-1].type == "human" and (row := await self._find_waiting_run()):
            session = await self._open_session(lambda: self._resume_run(row, new_messages))
            if session.id == row.id:
                return None  # the graph resumes from its checkpoint, and finds the requests decided
        session = await self._open_session(lambda: self._admit_run(new_messages[-1], ""))
        return {**graph_input, "messages": [history.redact_message(session.vault, message) for message in messages]}

    async def enter(self, node: str, state: State, config: RunnableConfig) -> NodeEntry:
        session = self.session
        if session is None:
            if not state["messages"]:
                raise InputError('The input has no message. Send {"messages": [{"role": "user", "content": "…"}]}.')
            if self._checkpoints is not None:
                await self._checkpoints.wait_for_parents()
            namespace = config["configurable"]["checkpoint_ns"].rpartition("|")[0]
            session = await self._open_session(lambda: self._resolve_session(node, state, namespace))
        if self._write_event is None:
            writer, context = get_stream_writer(), contextvars.copy_context()
            self._write_event = lambda event: context.copy().run(writer, event.to_dict())
        if node == "intent" and (resumed_state := self._resumed_state):
            resumed_values = {name: resumed_state[name] for name in ("step", "asking", "nudges")}
            return NodeEntry(
                session,
                resumed_state["messages"],
                lambda new_messages: Overwrite([*resumed_state["messages"], *new_messages]),
                resumed_values,
            )
        if node == "intent":
            return await history.repair_messages(session, state)
        if node == "approve" and not self._is_durable:
            session.control.stop("failed", _NO_CHECKPOINTER)
        if node in ("prepare", "approve", "act"):
            return history.defer_host_messages(session, state)
        return NodeEntry(session, state["messages"])

    async def _open_session(self, get_session: Callable[[], Awaitable[Session]]) -> Session:
        async def open_locked() -> Session:
            async with self._lock:
                if self._is_finalized:
                    raise InputError(ABANDONED)
                if self.session is None:
                    self.session = session = await get_session()
                    session.control.can_pause, session.control.completes_on_close = self._is_durable, self._is_streamed
                    session.host.context = self.context
                    session.journal.listeners.append(self._forward_event)
                    session.control.halted.add_done_callback(lambda _: self._schedule_stall_timeout(session))
                return self.session

        return await run_shielded(open_locked)

    def _forward_event(self, event: ev.Event | None) -> None:
        if event is not None and self._write_event is not None:
            self._write_event(event)

    def _schedule_stall_timeout(self, session: Session) -> None:
        def start_finalization() -> None:
            self._finalization_task = asyncio.ensure_future(finalization.finalize_session(session))

        if not session.journal.is_released:
            timer = session.tasks.loop.call_later(STALL_TIMEOUT_SECONDS, start_finalization)
            session.journal.listeners.append(lambda event: timer.cancel() if event is None else None)

    async def _resolve_session(self, node: str, state: State, namespace: str) -> Session:
        if node != "intent" and "run_id" in state:
            claimed_session = await self._claim_run(state["run_id"])
            # Re-entering a completed run, as a Studio fork does, starts a new run.
            if not (claimed_session.row.status == "completed" and node not in ("deregister", "cleanup")):
                return claimed_session
        if node == "intent" and (session := await self._resume_nested_run(state, namespace)):
            return session
        user_messages = [message for message in state["messages"] if message.type == "human"]
        return await self._admit_run((user_messages or state["messages"])[-1], namespace)

    async def _claim_run(self, run_id: str) -> Session:
        """Return the run's session once it is claimed or has ended.

        Wait for a run that is stopping, and raise `ThreadBusy` for one that is still executing.
        """
        deadline = asyncio.get_running_loop().time() + CLAIM_TIMEOUT_SECONDS
        while True:
            session = await admission.claim_run(self._resources, run_id, lambda row: not row.ended)
            if not session.journal.is_closed or session.row.ended:
                return session
            if not session.control.stopping and not session.row.cancel and session.tasks.loop.time() > deadline:
                raise ThreadBusy(
                    f"Thread {session.row.thread_id!r} is busy: run {run_id} is still executing. "
                    "Wait for it or cancel it, then send the message again."
                )
            await asyncio.sleep(0.02)

    def _build_lane(self, namespace: str, agent: str = "") -> str:
        suffix = f"{self._thread_id}:{namespace}" if self._is_durable else uuid.uuid4().hex
        return f"graph:{agent or self._resources.identity.name}:{suffix}"

    async def _list_conflicting_runs(self, namespace: str) -> list[Row]:
        if not self._is_durable or self._thread_id is None:
            return []
        thread_id, names = validate_id(self._thread_id, "thread_id"), self._resources.identity.names
        rows = await self._resources.store.queries.list_embedded(thread_id, names, ended=False, limit=MAX_OPEN_RUNS)
        return [row for row in rows if _get_namespace(row) == namespace or row.anchor != self._anchor]

    async def _find_waiting_run(self) -> Row | None:
        """Return the waiting run of the thread's last checkpoint, for a top-level graph."""
        for row in await self._list_conflicting_runs(""):
            if row.status == "waiting" and self._checkpoints and await self._checkpoints.is_last_run(row.id):
                return row
        return None

    async def _resume_run(self, row: Row, messages: list[BaseMessage], namespace: str = "") -> Session:
        """Deliver `messages` to the waiting run `row`. If that run has just ended, admit a new run instead."""
        self._resources.models.require_model()
        session = await self._claim_run(row.id)
        if session.journal.is_closed or session.control.stopping:
            await finalization.finalize_session(session)
            return await self._admit_run(messages[-1], namespace)
        user_messages = list(takewhile(lambda message: message.type == "human", reversed(messages)))[::-1]
        pending = session.ledger.pending_requests
        if len(pending) == 1 and pending[0].kind == "question":
            approval.record_decisions(
                session, [ev.Decision(pending[0].id, "reply", message=str(user_messages.pop().text))]
            )
        for message in user_messages:
            approval.receive_message(session, message.id or str(uuid.uuid4()), str(message.text))
        return session

    async def _resume_nested_run(self, state: State, namespace: str) -> Session | None:
        """Move a run that waits in the host's node to `namespace`, and return its session.

        A new message makes the host re-enter the node under a new namespace.
        """
        waiting = [
            row
            for row in await self._list_conflicting_runs(namespace)
            if row.status == "waiting" and _TASK_ID.sub("", _get_namespace(row)) == _TASK_ID.sub("", namespace)
        ]
        if not namespace or len(waiting) != 1 or self._checkpoints is None:
            return None
        previous_state = await self._checkpoints.get_state(_get_namespace(row := waiting[0]))
        known_ids = {message.id for message in previous_state.get("messages", ())}
        new_messages: list[BaseMessage] = [
            message for message in state["messages"] if message.type == "human" and message.id not in known_ids
        ]
        if previous_state.get("run_id") != row.id or not previous_state.get("asking") or not new_messages:
            return None
        session = await self._resume_run(row, new_messages, namespace)
        if session.id == row.id:
            self._resumed_state = previous_state
            session.journal.write(runs.move_run(row.id, self._build_lane(namespace, row.agent), self._anchor))
        return session

    async def _admit_run(self, goal: BaseMessage, namespace: str) -> Session:
        """Admit a new run for `goal`. First cancel and finalize conflicting runs, which LangGraph would discard."""
        self._resources.models.require_model()
        lane, replaced = self._build_lane(namespace), []
        for conflicting_row in await self._list_conflicting_runs(namespace):
            session = await self._claim_run(conflicting_row.id)
            session.control.stop("cancelled", "A new message took its place.")
            await finalization.finalize_session(session)
            replaced.append(session)
        new_session = await admission.admit_run(
            self._resources,
            "graph",
            goal,
            thread_id=self._thread_id,
            user_id=self._user_id,
            lane=lane,
            anchor=self._anchor,
        )
        for session in replaced:
            history.record_earlier_run(new_session, session.id, session.ledger)
        return new_session

    async def finalize(self, error: BaseException | None) -> None:
        """Finalize the run. If `error` is None, an unfinished run is at an interrupt or breakpoint, and is paused."""

        async def finalize_run() -> None:
            async with self._lock:
                self._is_finalized = True
            if (session := self.session) is not None:
                session.control.is_pausing = self._is_durable and (session.control.is_pausing or error is None)
                if error is not None and not isinstance(error, Exception) and not session.control.is_pausing:
                    review.end_abandoned_run(session)
                await finalization.finalize_session(session, error)
                cleanup = session.ledger.cleanup
                if error is not None and cleanup and (cleanup.receipt.undone or not cleanup.receipt.clean):
                    error.add_note(f"Quiesce ended run {session.id}. {cleanup.receipt}")

        await run_shielded(finalize_run)
