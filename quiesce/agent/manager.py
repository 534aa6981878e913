"""`RunManager`: starts, decides and cancels runs for `Agent`, the server and the CLI."""

import asyncio
import contextvars
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage

from quiesce import events as ev
from quiesce.agent.maintenance import Maintenance
from quiesce.agent.run_view import POLL_SECONDS, RunView
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import QUEUED, Kind, Row
from quiesce.errors import DecisionError, InputError, RunLost
from quiesce.graph.runner import Dispatch, GraphRunner
from quiesce.runtime.calls import approval
from quiesce.runtime.control import ABANDONED, CANCELLED
from quiesce.runtime.lifecycle import admission, finalization
from quiesce.runtime.session import Resources, Session
from quiesce.utils import failpoints
from quiesce.utils.concurrency import run_shielded


class RunManager[R: RunView]:
    """Applies changes to runs. Each change first claims the run, so only one of several processes succeeds."""

    def __init__(self, resources: Resources, handle_type: Callable[[RunManager[R], Row, Ledger], R]) -> None:
        """`handle_type` is `Run`. It is injected to avoid a circular import."""
        self.resources, self.runner = resources, GraphRunner(resources)
        self.maintenance = Maintenance(resources, self.runner)
        self._handle_type = handle_type

    def create_handle(self, row: Row, ledger: Ledger) -> R:
        return self._handle_type(self, row, ledger)

    async def submit(
        self,
        text: str,
        kind: Kind = "chat",
        *,
        entry_point: Callable[[Session], Awaitable[None]] | None = None,
        dispatch: Dispatch | None = None,
        **options: Any,
    ) -> R:
        """Store a new run and start it.

        Args:
            text: The user's message.
            kind: The run's kind; see `Row`.
            entry_point: A coroutine function to run instead of the graph.
            dispatch: A server scheduler's callback. If set, the run continues even if this call is cancelled.
            **options: Keyword arguments of `admission.admit_run`, such as `thread_id`.

        Raises:
            InputError: If `text` or an id is invalid.
            ThreadBusy: If the thread has a run that has not ended.
        """
        await self.maintenance.run_if_due()
        launched_runs: list[R] = []

        async def admit_and_start() -> R:
            session = await admission.admit_run(self.resources, kind, HumanMessage(text), **options)
            if dispatch is not None:
                run = self.create_handle(session.row, Ledger(session.ledger.events))
                await dispatch(session)
                return run
            launched_runs.append(run := self.create_handle(session.row, session.ledger))
            run.attach_session(session)
            run.task = self.runner.launch(
                session, entry_point and (lambda: entry_point(session)), contextvars.copy_context()
            )
            return run

        try:
            return await run_shielded(admit_and_start)
        except asyncio.CancelledError:  # the caller never receives the handle
            for run in launched_runs:
                await self.abandon(run)
            raise

    async def get(self, run_id: str) -> R:
        """Return a handle for the run whose id is or starts with `run_id`. Raises `UnknownRun`."""
        await self.maintenance.run_if_due()
        row, events = await self.resources.store.read_run(run_id)
        if row.agent not in self.resources.identity.names:
            await self.maintenance.refresh_identity()
        return self.create_handle(row, Ledger(events))

    async def decide(
        self, run: RunView, decisions: list[ev.Decision], *, timeout: float = math.inf, dispatch: Dispatch | None = None
    ) -> None:
        """Record `decisions` atomically and continue the run. An edit's `args` are merged into the requested ones.

        Raises:
            DecisionError: If a decision is late, duplicated or invalid for its request.
            TimeoutError: If the run has not paused within `timeout` seconds.
            WrongAgent: If the run belongs to another agent.
        """
        run.row.require_agent(self.resources.identity.names)
        if run.row.kind != "chat":
            raise DecisionError(f"Run {run.id} is embedded in a host's graph. Resume that graph with the decision.")
        self.resources.models.require_model()
        decision_ids = {decision.id for decision in decisions}
        requested_args = {request.id: request.args for request in run.ledger.requests.values()}
        decisions = [
            decision if decision.args is None else replace(decision, args=requested_args[decision.id] | decision.args)
            for decision in decisions
        ]
        if any(decision.args is not None for decision in decisions):
            await self.resources.tools.load_sources()  # an edit is validated against the tool's schema

        def require_pending() -> None:
            for request_id in sorted(decision_ids - {request.id for request in run.ledger.pending_requests}):
                reason = (
                    "was already decided" if request_id in run.ledger.decisions else "came too late: the run has ended"
                )
                raise DecisionError(f"Request {request_id} {reason}. `quiesce show {run.id}` lists its events.")

        def record_decisions(session: Session) -> None:
            if session.control.stopping:
                raise DecisionError(f"The decision is too late for run {run.id}. {session.control.stopping.reason}")
            require_pending()
            approval.record_decisions(session, decisions)

        start_time = time.monotonic()
        while not await self._update_run(run, lambda row: not row.ended, record_decisions, dispatch=dispatch):
            require_pending()  # the run has not paused yet, or another process has claimed it
            if (elapsed_seconds := time.monotonic() - start_time) > timeout:
                raise TimeoutError
            await asyncio.sleep(min(0.5, POLL_SECONDS + elapsed_seconds / 4))

    async def send(self, run: RunView, text: str, *, dispatch: Dispatch | None = None) -> None:
        """Store `text` as an additional user message. Raise `InputError` if it is empty or the run has ended."""
        admission.validate_goal(HumanMessage(text))
        run.row.require_agent(self.resources.identity.names)
        message_id = secrets.token_hex(8)

        def receive_message(session: Session) -> None:
            if run.row.kind == "chat" and not session.control.stopping:
                approval.receive_message(session, message_id, text)
            else:  # an embedded run continues only when the host graph is invoked
                session.conversation.append_user_message(message_id, text)

        def is_claimable(row: Row) -> bool:
            return not row.ended and row.owner != QUEUED

        while all(message.id != message_id for message in run.ledger.user_messages):
            if run.ledger.ending:
                raise InputError(f"Run {run.id} has ended. Send the message to its thread, as a new run.")
            local_session = self.resources.runs.sessions.get(run.id)
            is_local = local_session and local_session.tasks.loop is asyncio.get_running_loop()
            if local_session and is_local and not (local_session.control.stopping or local_session.journal.is_released):
                local_session.conversation.append_user_message(message_id, text)
                with suppress(RunLost):
                    await local_session.journal.flush()
                    if local_session is run.session:
                        return
                await run.refresh()
            elif not await self._update_run(
                run, is_claimable, receive_message, only_if_waiting=True, dispatch=dispatch
            ):
                await self.resources.store.post_message(run.id, message_id, text)
                await asyncio.sleep(3 * POLL_SECONDS)
                await run.refresh()

    async def cancel(self, run: RunView, *, rollback: bool = True) -> None:
        """Cancel `run` in any process and wait until it ends. Raise `WrongAgent` if another agent serves it."""
        identity, store = self.resources.identity, self.resources.store
        if run.row.agent not in identity.names:
            await self.maintenance.refresh_identity()
        run.row.require_agent((*identity.names, *identity.unserved_names))

        def stop_session(session: Session) -> None:
            session.control.stop("cancelled", CANCELLED, rollback=rollback)

        if local_session := self.resources.runs.sessions.get(run.id):
            stop_session(local_session)
        # In these cases another process has the run or may claim it, so the request must be stored.
        if local_session is None or local_session.journal.is_released or store.is_shared:
            await store.request_cancel(run.id, run.row.agent, rollback)
        while True:
            session = run.session
            await run.wait_until_idle(owned_only=True)
            if run.status in ev.FINAL:
                return
            if session is not None and session.control.failure is not None and session.journal.is_dropped:
                raise session.control.failure
            await self._update_run(run, lambda row: not row.ended, stop_session, agent=run.row.agent)

    async def abandon(self, run: RunView) -> None:
        """Cancel a run whose caller was cancelled, shielded from further cancellation of the caller."""
        if session := self.resources.runs.sessions.get(run.id):
            session.control.stop("cancelled", ABANDONED)
        await run_shielded(lambda: self.cancel(run))

    async def resume(self, run: RunView) -> bool:
        """Recover an orphaned run, retry its model call or run its pending hooks. Return False if none applies."""
        run.row.require_agent(self.resources.identity.names)
        if run.row.kind == "chat" and (
            retry_requests := [request for request in run.ledger.pending_requests if request.kind == "retry"]
        ):
            with suppress(DecisionError):  # another caller decided it first
                await self.decide(run, [ev.Decision(request.id, "approve") for request in retry_requests])
                return True

        def is_resumable(row: Row) -> bool:
            if row.ended or row.cancel:
                return bool(row.owing or row.cancel)
            if row.kind == "chat" and row.status != "waiting":
                self.resources.models.require_model()
            return row.status != "waiting"

        return await self._update_run(run, is_resumable, lambda session: None, is_recovery=True)

    async def _update_run(
        self,
        run: RunView,
        predicate: Callable[[Row], bool],
        change: Callable[[Session], None],
        *,
        only_if_waiting: bool = False,
        is_recovery: bool = False,
        agent: str = "",
        dispatch: Dispatch | None = None,
    ) -> bool:
        """Claim the run, apply `change`, and continue it unless it is still waiting. Return whether it was claimed.

        Args:
            run: The handle, which is attached to the new session.
            predicate: Returns whether to claim the run, given its current row.
            change: Called with the claimed session.
            only_if_waiting: Whether to continue the run only if its status was "waiting".
            is_recovery: Whether the run continues without the caller's context variables.
            agent: The name of another agent, if its run is claimed only to be ended.
            dispatch: A server scheduler's callback.
        """

        async def claim_and_change() -> bool:
            session = await admission.claim_run(self.resources, run.id, predicate, agent=agent)
            if session.journal.is_closed:
                await run.refresh()
                return False
            run.attach_session(session)
            should_continue, may_continue = False, not only_if_waiting or session.row.status == "waiting"
            try:
                change(session)
                should_continue = may_continue and session.ledger.state.status != "waiting"
                await session.journal.flush()
                failpoints.hit("decided")
            finally:
                if should_continue and not session.control.stopping and dispatch is not None:
                    await dispatch(session)
                elif session.control.stopping or should_continue:
                    run.task = self.runner.launch(session, context=None if is_recovery else contextvars.copy_context())
                else:
                    await finalization.suspend_run(session)
            return True

        return await run_shielded(claim_and_change)
