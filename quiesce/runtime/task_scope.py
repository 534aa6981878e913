"""`TaskScope`: the asyncio tasks of a run, and the cancel scopes and in-memory results of its calls."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quiesce.cancellation.scope import CancelScope, current_scope
from quiesce.checkpoints.ledger import Ledger
from quiesce.tools.definition import Tool


@dataclass
class RetainedState:
    """In-memory state kept for a run that is waiting, or that has ended and may be finalized again."""

    scopes: dict[str, CancelScope] = field(default_factory=dict)  # by name
    results: dict[str, Any] = field(default_factory=dict)  # raw tool results by call id, for the hooks
    hook_contexts: dict[str, contextvars.Context] = field(default_factory=dict)  # by call id
    late_calls: set[str] = field(default_factory=set)  # ids of calls recorded before they had stopped
    earlier_ledgers: list[Ledger] = field(default_factory=list)  # still read by existing `Run` handles
    unstopped: list[str] = field(default_factory=list)  # the names of the scopes that keep the receipt open


class TaskScope:
    def __init__(
        self, run_id: str, process_log: Path, retained: RetainedState, parent: TaskScope | None = None
    ) -> None:
        """`run_id` is the root run's id. A worker's scope has a `parent`, which also registers its cancel scopes."""
        self.loop = asyncio.get_running_loop()
        self.halted: asyncio.Future[None] = self.loop.create_future()  # resolved once the final status is set
        self.pending: set[asyncio.Task[Any]] = set()
        self.scopes, self.results, self.hook_contexts = retained.scopes, retained.results, retained.hook_contexts
        self.late_calls, self.earlier_ledgers = retained.late_calls, retained.earlier_ledgers
        self.approval_exempt_calls: set[str] = set()  # ids of calls found to need no approval since the last effect
        self.delegation_count = 0  # of the `delegate` calls in flight
        self._run_id, self._process_log, self._parent = run_id, process_log, parent

    def create_child(self) -> TaskScope:
        """Return the scope of a worker."""
        shared = RetainedState({}, self.results, self.hook_contexts, self.late_calls)
        return TaskScope(self._run_id, self._process_log, shared, self)

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that is shielded from the host's cancellation and awaited by finalization."""
        context = contextvars.copy_context()
        context.run(current_scope.set, None)
        task = self.loop.create_task(coroutine, context=context)
        self.pending.add(task)
        task.add_done_callback(self._remove_task)
        return task

    def _remove_task(self, task: asyncio.Task[Any]) -> None:
        self.pending.discard(task)
        with suppress(asyncio.CancelledError):
            if task.cancelled():
                task.result()  # releases the `CancelledError` traceback, whose frames reference the task

    async def wait_unless_halted(self, future: asyncio.Future[Any]) -> None:
        """Wait for `future`, or until the run is stopped. Cancelling the caller cancels neither."""
        await asyncio.wait([future, self.halted], return_when=asyncio.FIRST_COMPLETED)

    async def race[T](
        self,
        coroutine: Coroutine[Any, Any, T],
        on_cancel: Callable[[asyncio.Task[T]], Coroutine[Any, Any, bool]] | None = None,
    ) -> T | None:
        """Return the result of `coroutine`, or None if the run is stopped first.

        If the caller is cancelled, `on_cancel` may wait for the task, and return True to keep its result.
        """
        task = self.spawn(coroutine)
        try:
            await self.wait_unless_halted(task)
        except asyncio.CancelledError:
            if on_cancel is None or not await on_cancel(task):
                raise
        finally:
            was_unfinished = task.cancel()
        return None if was_unfinished or (self.halted.done() and task.exception()) else task.result()

    def create_scope(self, name: str, tool: Tool[..., Any], *, awaits_replies: bool = False) -> CancelScope:
        """Return a new cancel scope for one execution of `tool` or of a hook, registered under `name`."""
        if self._parent is not None:
            scope = self._parent.create_scope(name, tool, awaits_replies=awaits_replies)
        else:
            tag = f"{self._run_id}/{name}"
            scope = CancelScope(tag, self._process_log, tool.own_code, awaits_replies=awaits_replies)
        if name in self.scopes:  # an earlier attempt, whose children may still be running
            self.scopes[f"try{len(self.scopes)}-{name}"] = self.scopes[name]
        self.scopes[name] = scope
        return scope

    def get_retained_state(self, unstopped: list[str]) -> RetainedState:
        """Return the state for the run's next session in this process. `unstopped` are names of scopes."""
        retained_names = {*unstopped, *self.late_calls}
        scopes = {name: scope for name, scope in self.scopes.items() if scope.is_busy or name in retained_names}
        return RetainedState(scopes, self.results, self.hook_contexts, self.late_calls, self.earlier_ledgers, unstopped)
