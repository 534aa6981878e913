"""A run's ledger: its events, reduced to the state of each call, each request and the run's ending."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic_core import from_json, to_json

from quiesce import events as ev
from quiesce.redaction.personal import mask_data
from quiesce.utils.text import to_text

AUDIT_PAYLOAD_CHARS = 400
AUDIT_TEXT_CHARS = 4000
REMOTE_MACHINE_TOOL = (
    "machine"  # the `tool` of a receipt item for another machine that may still have processes of the run
)
_WORKER_SUMMARY_FIELDS = ("name", "goal", "status", "reason", "answer")


@dataclass
class LedgerEntry:
    """One tool call. `returned` is None while the call is in flight, and after a crash during the call."""

    call: ev.ToolCall
    returned: ev.ToolReturn | None = None
    hooks: dict[ev.Hook, ev.HookRun] = field(default_factory=dict)

    @property
    def outcome(self) -> ev.Outcome:
        return self.returned.outcome if self.returned else "unknown"

    @property
    def settles_at(self) -> float:
        """The Unix time until which the call's request may still take effect."""
        return self.returned.settles_at if self.returned else self.call.at + self.call.timeout

    @property
    def is_provisional(self) -> bool:
        """Whether a hook ran before `settles_at`, and so has to run again."""
        return any(run.is_provisional for run in self.hooks.values())

    @property
    def has_failed_hook(self) -> bool:
        return any(run.result == "failed" for run in self.hooks.values())


class Ledger:
    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.events: list[ev.Event] = []
        self.user_messages: list[ev.UserMessage] = []  # the goal and the follow-up messages
        self.plan: list[ev.Step] = []
        self.entries: dict[str, LedgerEntry] = {}
        self.returns: dict[str, ev.ToolReturn] = {}  # also of calls that were refused and never started
        self.uncertain_calls: set[str] = set()  # calls with effects that are in flight, or whose outcome is unknown
        self.requests: dict[str, ev.Request] = {}  # by call id
        self.decisions: dict[str, ev.Decision] = {}  # by request id
        self.workers: dict[str, ev.WorkerChange] = {}  # the latest state of each worker, at any depth
        self.interruptions: list[ev.Interruption] = []
        self.earlier_runs: list[ev.EarlierRun] = []
        self.worker_step_count = 0
        self._last_activity_at = 0.0
        self.allowed_scopes: set[str] = set()  # the scopes that a user has approved
        self.state = ev.StatusChange("pending")
        self.usage = ev.Usage()
        self.last_step: ev.ModelCall | None = None
        self.active_seconds = 0.0  # seconds spent in the model and in tools
        self.ending: ev.Deregister | None = None
        self.cleanup: ev.Cleanup | None = None
        for event in events:
            self.add(event)

    def add(self, event: ev.Event) -> None:
        self.events.append(event)
        match event:
            case ev.UserMessage():
                self.user_messages.append(event)
            case ev.Plan() if not event.worker:
                self.plan = event.steps
            case ev.WorkerChange():
                self.workers[event.worker] = event
            case ev.ModelCall():
                self._add_elapsed_time(event)
                if event.purpose == "step":
                    self.worker_step_count += bool(event.worker)
                    self.last_step = self.last_step if event.worker else event
                self.usage = ev.Usage(
                    self.usage.model_calls + 1,
                    self.usage.input_tokens + event.input_tokens,
                    self.usage.output_tokens + event.output_tokens,
                    self.usage.cost + event.cost,
                )
            case ev.ToolCall():
                self.entries[event.id] = LedgerEntry(event)
                self.uncertain_calls.update([event.id] if event.effects else ())
            case ev.ToolReturn():
                self._add_elapsed_time(event)
                self.returns[event.id] = event
                if event.outcome != "unknown":
                    self.uncertain_calls.discard(event.id)
                if event.id in self.entries:
                    self.entries[event.id].returned = event
            case ev.StatusChange():
                self.state = event
            case ev.Request():
                self.requests[event.call] = event
            case ev.Decision():
                self.decisions[event.id] = event
                if event.always:
                    self.allowed_scopes.update(
                        request.scope for request in self.requests.values() if request.id == event.id
                    )
            case ev.HookRun():
                self.entries[event.id].hooks[event.hook] = event
            case ev.Interruption():
                self.interruptions.append(event)
            case ev.EarlierRun():
                self.earlier_runs.append(event)
            case ev.Deregister():
                self.ending = event
            case ev.Cleanup():
                self.cleanup = event

    def _add_elapsed_time(self, event: ev.ModelCall | ev.ToolReturn) -> None:
        """Add the duration of `event` to `active_seconds`. Overlapping intervals count once."""
        self.active_seconds += max(0.0, min(event.seconds, event.at - self._last_activity_at))
        self._last_activity_at = event.at if event.seconds else self._last_activity_at

    def list_call_workers(self, call_id: str) -> list[ev.WorkerChange]:
        return [worker for worker in self.workers.values() if worker.call == call_id]

    @property
    def pending_requests(self) -> list[ev.Request]:
        if self.ending is not None:
            return []
        undecided = (request for request in self.requests.values() if request.id not in self.decisions)
        return [
            request
            for request in undecided
            if not request.worker or self.workers[request.worker].status not in ev.FINAL
        ]

    def get_decision(self, call_id: str) -> ev.Decision | None:
        request = self.requests.get(call_id)
        return self.decisions.get(request.id) if request else None

    @property
    def is_finalization_pending(self) -> bool:
        """Whether the run's finalization has to be retried."""
        has_remote_processes = self.cleanup is not None and any(
            item.tool == REMOTE_MACHINE_TOOL for item in self.cleanup.receipt.unstopped
        )
        return has_remote_processes or self.has_failed_hooks or bool(self.cleanup and self.cleanup.owner)

    @property
    def has_failed_hooks(self) -> bool:
        return any(entry.has_failed_hook for entry in self.entries.values())

    @property
    def goal(self) -> ev.UserMessage:
        return self.user_messages[0]

    def to_summary(self) -> dict[str, Any]:
        return {
            "status": self.state.status,
            "reason": self.state.reason,
            "answer": self.cleanup and self.cleanup.answer,
            "plan": [asdict(step) for step in self.plan],
            "pending": [request.to_dict() for request in self.pending_requests],
            "workers": [
                {"id": id, **{key: getattr(worker, key) for key in _WORKER_SUMMARY_FIELDS}}
                for id, worker in self.workers.items()
            ],
            "receipt": self.cleanup and self.cleanup.receipt.to_dict(),
            **({"earlier_runs": [run.to_dict() for run in self.earlier_runs]} if self.earlier_runs else {}),
            "usage": {**asdict(self.usage), "total_tokens": self.usage.total_tokens},
        }

    def build_audit_trail(self) -> list[ev.Event]:
        """Return the masked events to archive. Only a call whose hook has to be retried keeps its payloads."""
        retry_call_ids = {call_id for call_id, entry in self.entries.items() if entry.has_failed_hook}
        return [
            event
            if isinstance(event, ev.ToolCall | ev.ToolReturn) and event.id in retry_call_ids
            else _mask_event(event)
            for event in self.events
        ]


def _mask_event(event: ev.Event) -> ev.Event:
    match event:
        case ev.Text() | ev.Reasoning() | ev.UserMessage() | ev.Notice():
            return replace(event, text=mask_data(event.text, AUDIT_TEXT_CHARS))
        case ev.Plan():
            return replace(event, steps=[replace(step, step=mask_payload(step.step)) for step in event.steps])
        case ev.Retry() | ev.Deregister() | ev.StatusChange() if event.reason:
            return replace(event, reason=mask_data(event.reason, AUDIT_TEXT_CHARS))
        case ev.WorkerChange():
            return replace(
                event, **mask_data({key: getattr(event, key) for key in ("goal", "reason", "answer")}, AUDIT_TEXT_CHARS)
            )
        case ev.ToolCall():
            return replace(event, args=mask_payload(event.args))
        case ev.Request():
            return replace(event, args=mask_payload(event.args), why=mask_payload(event.why))
        case ev.Decision():
            return replace(event, args=mask_payload(event.args), message=mask_payload(event.message))
        case ev.ToolReturn():
            data = event.data
            if isinstance(data, list | dict) and len(text := to_text(data)) > AUDIT_PAYLOAD_CHARS:
                data = text
            return replace(event, data=mask_payload(data), message=mask_payload(event.message), artifact=None)
        case ev.HookRun() if not event.is_provisional:
            return replace(event, note=mask_payload(event.note))
        case ev.Interruption():
            return replace(event, stopped=mask_payload(event.stopped))
    return event


def mask_payload(value: Any) -> Any:
    return mask_data(value, AUDIT_PAYLOAD_CHARS)


def encode_event(event: ev.Event) -> bytes:
    return to_json(event.to_dict())


def decode_event(data: bytes) -> ev.Event:
    try:
        return ev.Event.from_dict(from_json(data))
    except ValueError:  # format 4 could store an integer that is too long for the parser
        return ev.Event.from_dict(json.loads(data, parse_int=lambda text: int(text) if len(text) < 4000 else text))


def pack_items(items: list[Any]) -> bytes:
    return zlib.compress(to_json(items), 3)


def unpack_items(data: bytes | None) -> list[Any]:
    return [] if data is None else list(from_json(zlib.decompress(data)))
