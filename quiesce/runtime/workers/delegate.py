"""The `delegate` tool: starts workers, awaits them and returns their summaries."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

from quiesce import events as ev
from quiesce.checkpoints.tree import get_parent_id
from quiesce.errors import ConfigError
from quiesce.redaction.vault import ANY_ORIGIN
from quiesce.runtime.calls import taint
from quiesce.runtime.calls.approval import PlannedCall
from quiesce.runtime.session import Resources, Session
from quiesce.runtime.tool_registry import ToolRegistry
from quiesce.runtime.workers.journal import open_worker_session
from quiesce.runtime.workers.team import DELEGATE, WorkerSpec
from quiesce.tools.schemas import SchemaTool
from quiesce.utils.text import truncate

MAX_TASKS, MAX_SUMMARY_CHARS = 50, 2000
_DESCRIPTION = (
    "Give independent parts of a big job to workers, which run side by side. A worker sees nothing but its task, so "
    "put all that it needs there. You get a summary from each, and read_result(id) has its details."
)
_WORKER_PROMPT = "You are a worker, doing one part of a larger job. End with a short summary of what you found and did."


class _WorkerLocks:
    """The semaphore and locks shared by all workers of one root run."""

    def __init__(self, root: Session) -> None:
        self.slots = asyncio.Semaphore(root.resources.config.limits.workers)
        self.tool_locks: dict[str, asyncio.Lock] = {}  # by tool


class Delegate(SchemaTool):
    def __init__(self, worker_specs: dict[str, WorkerSpec]) -> None:
        task_schema = {"type": "string", "minLength": 1}
        properties = {"tasks": {"type": "array", "items": task_schema, "minItems": 1, "maxItems": MAX_TASKS}}
        worker_list = "".join(f"\n- {name}: {spec.description}" for name, spec in worker_specs.items())
        if worker_specs:
            properties["worker"] = {"type": "string", "enum": list(worker_specs)}
        super().__init__(
            print,
            {"type": "object", "properties": properties, "required": ["tasks"]},
            name=DELEGATE,
            description=_DESCRIPTION + (worker_list and f" `worker` picks a specialist:{worker_list}"),
            confirm=False,  # the workers' calls are approved individually
            origin=lambda args: ANY_ORIGIN,  # a task keeps its placeholders
        )
        self._worker_specs, self.run_on_session = worker_specs, self._delegate_tasks

    def _create_worker_resources(self, parent: Session, worker_id: str, name: str) -> Resources:
        resources, tools = parent.resources, {name: tool for name, tool in parent.tools.items() if name != DELEGATE}
        spec = self._worker_specs.get(name) or WorkerSpec("", None, None, None)
        if spec.tools is not None:
            available_tools = resources.tools.worker_tools | tools
            tools = {name: available_tools[name] for name in spec.tools if name in available_tools}
        if worker_id.count(".") < resources.config.limits.depth:
            tools[DELEGATE] = Delegate({})
        base_instructions = spec.instructions or resources.config.instructions or ""
        instructions = (
            base_instructions
            if base_instructions.startswith(_WORKER_PROMPT)
            else f"{_WORKER_PROMPT}\n\n{base_instructions}".strip()
        )
        models = spec.models or resources.models
        config = replace(resources.config, instructions=instructions, output=None)
        registry = ToolRegistry(tools, [], resources.tools.worker_tools, resources.tools.source_errors)
        return replace(resources, config=config, models=models, tools=registry)

    async def _run_worker(self, parent: Session, worker: ev.WorkerChange) -> None:
        async with parent.root.memoize(_WorkerLocks).slots:
            if parent.control.stopping:
                return
            child = open_worker_session(
                parent, self._create_worker_resources(parent, worker.worker, worker.name), worker.worker
            )
            parent.control.children.append(child.control)
            child.resources.models.acquire_pools()
            try:
                # Checked after the child is registered, so that a stop from another thread cannot miss it.
                if parent.control.stopping is None:
                    await parent.resources.runs.drive_worker(child)
            finally:
                parent.control.children.remove(child.control)
                await child.resources.models.release_pools()

    async def _run_workers(self, session: Session, workers: list[ev.WorkerChange]) -> None:
        """Run `workers` concurrently. A worker releases its own slot while it waits for its child workers."""
        slots, is_nested = session.root.memoize(_WorkerLocks).slots, session.parent is not None
        session.tasks.delegation_count += 1
        if is_nested and session.tasks.delegation_count == 1:
            slots.release()
        try:
            await asyncio.gather(*(self._run_worker(session, worker) for worker in workers))
        finally:
            session.tasks.delegation_count -= 1
            if is_nested and not session.tasks.delegation_count:
                await slots.acquire()

    async def _delegate_tasks(self, session: Session, call_id: str, args: dict[str, Any]) -> ev.ToolReturn | None:
        ledger, name = session.ledger, args.get("worker", "")
        try:
            ((name and self._worker_specs[name].models) or session.resources.models).require_model()
        except ConfigError as error:
            return ev.ToolReturn(call_id, DELEGATE, "error", message=str(error))
        if not ledger.list_call_workers(call_id):
            first_number = 1 + sum(get_parent_id(id) == session.id for id in ledger.workers)
            worker_ids = (f"{session.id}.{number}" for number in range(first_number, first_number + MAX_TASKS))
            session.journal.record(
                *(ev.WorkerChange("pending", goal, name, call_id, worker=next(worker_ids)) for goal in args["tasks"])
            )
        await self._run_workers(
            session, [worker for worker in ledger.list_call_workers(call_id) if worker.status not in ev.FINAL]
        )
        if session.control.stopping or any(
            worker.status not in ev.FINAL for worker in ledger.list_call_workers(call_id)
        ):
            return None
        workers = ledger.list_call_workers(call_id)
        max_chars = min(MAX_SUMMARY_CHARS, session.config.context.result_chars * 9 // 10 // len(workers) - 120)
        return ev.ToolReturn(
            call_id, DELEGATE, "ok", [_summarize_worker(worker, max_chars) for worker in workers], marks=taint.DATA
        )


def _summarize_worker(worker: ev.WorkerChange, max_chars: int) -> dict[str, str]:
    """Summarize `worker` in about `max_chars` characters, so that truncating the result cannot hide a failure."""
    reason = truncate(worker.reason or "", max(40, max_chars // 2))
    summary = truncate(worker.answer or "", max(0, max_chars - len(reason)))
    return {"id": worker.worker, "status": worker.status, "summary": summary} | ({"reason": reason} if reason else {})


def list_worker_requests(session: Session) -> list[str]:
    """Return the call ids of the pending requests that block the session's waiting workers."""
    if not any(worker.status == "waiting" for worker in session.ledger.workers.values()):
        return []
    id_prefix = f"{session.id}."
    return [
        request.call
        for request in session.root.ledger.pending_requests
        if request.worker.startswith(id_prefix) or request.kind == "limit"
    ]


def lock_shared_tool(session: Session, call: PlannedCall) -> AbstractAsyncContextManager[Any]:
    """Return a lock that stops sibling workers from writing between this call's `confirm` check and its execution."""
    tool = session.tools.get(call.name)
    if session.parent is None or not (tool and tool.origin and callable(tool.confirm)) or tool.read_only:
        return nullcontext()
    session.tasks.approval_exempt_calls.discard(call.id)
    return session.root.memoize(_WorkerLocks).tool_locks.setdefault(tool.name, asyncio.Lock())
