"""`Run`: a handle for deciding a run's requests, sending it messages and cancelling it."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from quiesce import events as ev
from quiesce.agent.manager import RunManager
from quiesce.agent.run_view import RunView
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.runs import Row
from quiesce.errors import DecisionError
from quiesce.utils.concurrency import acquire_bridge


class Run(RunView):
    """A handle for a stored run, which may be executing in any process.

    `Agent.start`, `Agent.run` and `Agent.get` return it. Iterate over it with `async for` to stream its events.
    """

    def __init__(self, manager: RunManager[Run], row: Row, ledger: Ledger) -> None:
        super().__init__(manager.resources, row, ledger)
        self._manager = manager

    async def approve(self, id: str | None = None, args: dict[str, Any] | None = None, *, always: bool = False) -> None:
        """Approve a pending request, and continue the run in the background.

        Args:
            id: The request's id. Defaults to the pending approvals that this handle has reported, or to all its
                reported requests if none is an approval.
            args: Argument values that override those of the requested call.
            always: Whether to also allow the request's `scope`, a tool or a host, for the rest of the thread.

        Raises:
            DecisionError: If the request is unknown or no longer pending, if `args` is invalid, or if `args` is passed
                without `id` while several requests are pending.
            WrongAgent: If the run belongs to another agent.
        """
        if not isinstance(args, dict | None):
            raise DecisionError(f"args must be a dict of the arguments to change, not {type(args).__name__}.")
        requests = self._select_requests(id, "approval")
        if args is not None and len(requests) > 1:
            raise DecisionError("Several requests are pending. Pass the id of the request to edit.")
        verdict: ev.Verdict = "approve" if args is None else "edit"
        await self._submit_decisions([ev.Decision(request.id, verdict, args, always=always) for request in requests])

    async def deny(self, id: str | None = None, reason: str | None = None) -> None:
        """Deny a pending request, and continue the run in the background.

        Args:
            id: The request's id. Defaults to all pending requests that this handle has reported.
            reason: An explanation that is passed to the model with the denial.

        Raises:
            DecisionError: If the request is unknown or no longer pending.
            WrongAgent: If the run belongs to another agent.
        """
        await self._submit_decisions(
            [ev.Decision(request.id, "deny", message=reason) for request in self._select_requests(id)]
        )

    async def reply(self, text: str, id: str | None = None) -> None:
        """Answer a pending question, and continue the run in the background.

        If the request is an approval, the call is not executed and the model receives `text`.

        Args:
            text: The reply.
            id: The request's id. Defaults to the first pending question that this handle has reported, or to the first
                reported request if none is a question.

        Raises:
            DecisionError: If `text` is empty, or the request is unknown or no longer pending.
            WrongAgent: If the run belongs to another agent.
        """
        if not (text := str(text)).strip():
            raise DecisionError("The reply is empty. Pass a non-empty `text`, or call `deny`.")
        await self._submit_decisions([ev.Decision(self._select_requests(id, "question")[0].id, "reply", message=text)])

    async def send(self, text: str) -> None:
        """Add a user message that the model receives at its next step, and return once it is stored.

        If the run is waiting for approvals, they are declined and the run continues.

        Args:
            text: The message, which extends or changes the goal.

        Raises:
            InputError: If `text` is empty or too long, or the run has ended.
            WrongAgent: If the run belongs to another agent.
        """
        await self._manager.send(self, text)

    async def cancel(self, rollback: bool = True) -> Run:
        """Cancel the run, and wait until it has ended.

        Any agent can cancel a run that no running agent serves. The run's hooks then remain pending until its own agent
        runs them.

        Args:
            rollback: Whether to undo the run's effects. If False, its resources are only released.

        Returns:
            This handle, with its `receipt` set.

        Raises:
            WrongAgent: If another running agent serves the run.
        """
        await self._manager.cancel(self, rollback=rollback)
        return self

    async def resume(self) -> bool:
        """Recover a run whose process died, retry its failed model call, or run its pending hooks.

        Returns:
            True if the run was resumed in the background. False if there is nothing to resume, or the run is already
                executing.

        Raises:
            WrongAgent: If the run belongs to another agent.
        """
        return await self._manager.resume(self)

    def approve_sync(self, id: str | None = None, args: dict[str, Any] | None = None, *, always: bool = False) -> Run:
        """Call `approve` and then `wait` from synchronous code.

        Args:
            id: The request's id, with the same default as in `approve`.
            args: Argument values that override those of the requested call.
            always: Whether to also allow the request's `scope` for the rest of the thread.

        Returns:
            This handle, once the run has ended or is waiting again.

        Raises:
            DecisionError: If the request is unknown or no longer pending, or `args` is invalid.
            WrongAgent: If the run belongs to another agent.
        """
        return self._run_blocking(self.approve(id, args, always=always))

    def deny_sync(self, id: str | None = None, reason: str | None = None) -> Run:
        """Call `deny` and then `wait` from synchronous code.

        Args:
            id: The request's id, with the same default as in `deny`.
            reason: An explanation that is passed to the model with the denial.

        Returns:
            This handle, once the run has ended or is waiting again.

        Raises:
            DecisionError: If the request is unknown or no longer pending.
            WrongAgent: If the run belongs to another agent.
        """
        return self._run_blocking(self.deny(id, reason))

    def reply_sync(self, text: str, id: str | None = None) -> Run:
        """Call `reply` and then `wait` from synchronous code.

        Args:
            text: The reply.
            id: The request's id, with the same default as in `reply`.

        Returns:
            This handle, once the run has ended or is waiting again.

        Raises:
            DecisionError: If `text` is empty, or the request is unknown or no longer pending.
            WrongAgent: If the run belongs to another agent.
        """
        return self._run_blocking(self.reply(text, id))

    def cancel_sync(self, rollback: bool = True) -> Run:
        """Call `cancel` from synchronous code.

        Args:
            rollback: Whether to undo the run's effects. If False, its resources are only released.

        Returns:
            This handle, with its `receipt` set.

        Raises:
            WrongAgent: If another running agent serves the run.
        """
        return self._run_blocking(self.cancel(rollback))

    def _run_blocking(self, action: Awaitable[Any]) -> Run:
        with acquire_bridge() as bridge:
            return bridge.run(self.wait_or_cancel(action))

    async def wait_or_cancel(self, action: Awaitable[Any] | None = None) -> Run:
        """Wait like `wait`, but cancel the run if this call is cancelled.

        Args:
            action: An awaitable to await first, such as `run.approve()`. Cancelling it also cancels the run.

        Returns:
            This handle, once the run has ended or is waiting.

        Raises:
            QuiesceError: If the process that was executing the run died.
        """
        try:
            if action is not None:
                await action
            return await self.wait()
        except asyncio.CancelledError:
            await self._manager.abandon(self)
            raise

    def _select_requests(self, id: str | None, kind: str | None = None) -> list[ev.Request]:
        """Return the request with `id`, or else the reported requests of `kind` (all of them if none matches)."""
        if id is not None:
            if matches := [request for request in self.ledger.requests.values() if request.id == id]:
                return matches
            raise DecisionError(f"Run {self.id} has no request {id!r}. `quiesce show {self.id}` lists them.")
        candidates = self.ledger.pending_requests if self._reported_requests is None else self._reported_requests
        if not candidates:
            raise DecisionError(f"Run {self.id} has no pending request known to this handle. Read `pending` first.")
        return [request for request in candidates if request.kind == kind] or candidates

    async def _submit_decisions(self, decisions: list[ev.Decision]) -> None:
        await self._manager.decide(self, decisions)
        decided_ids = {decision.id for decision in decisions}
        self._reported_requests = [
            request for request in self._reported_requests or () if request.id not in decided_ids
        ]
