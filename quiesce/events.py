"""The events of a run. The same records are streamed, journaled and replayed."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal, Self

from quiesce.utils.text import format_call, to_text

Final = Literal["completed", "failed", "cancelled"]
Status = Literal["pending", "planning", "executing", "waiting", "stopping"] | Final
Outcome = Literal["ok", "error", "unknown"]
Hook = Literal["undo", "release"]
RequestKind = Literal["approval", "question", "limit", "retry"]
Verdict = Literal["approve", "edit", "deny", "reply"]

FINAL: tuple[Final, ...] = ("completed", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result of a tool call.

    Attributes:
        status: "ok" or "error".
        data: The tool's return value, if `status` is "ok".
        message: The error message, if `status` is "error".
    """

    status: Literal["ok", "error"]
    data: Any = None
    message: str = ""

    @property
    def text(self) -> str:
        """The result serialized as text for the model."""
        if self.status == "error":
            return f"Error: {self.message}"
        return "Done." if self.data is None else to_text(self.data)


@dataclass(frozen=True, slots=True)
class Usage:
    """The cumulative model usage of a run.

    Attributes:
        model_calls: The number of model calls.
        input_tokens: The number of prompt tokens.
        output_tokens: The number of generated tokens.
        cost: The cost, in the currency of the model's prices.
    """

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    @property
    def total_tokens(self) -> int:
        """The sum of `input_tokens` and `output_tokens`."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True)
class Item:
    """One entry of a receipt.

    Attributes:
        id: The id of the tool call.
        tool: The tool name.
        args: The call's arguments.
        note: Details, such as the reason why an effect remains.
    """

    id: str
    tool: str
    args: dict[str, Any]
    note: str = ""

    def __str__(self) -> str:
        return format_call(self.tool, self.args) + (f": {self.note}" if self.note else "")


@dataclass(frozen=True, slots=True)
class Receipt:
    """The report of a run's cleanup. Each list is ordered newest call first.

    Attributes:
        undone: Calls whose undo hook succeeded.
        released: Calls whose release hook succeeded.
        standing: Effects that remain, with the reason.
        unknown: Calls with effects that may or may not have been applied.
        leaked: Hooks that are still pending, and cleanup code that was interrupted.
        unstopped: Work that had to stop and is still running, or could not be removed.
        stopped: Calls, threads, tasks, jobs and processes that were stopped.
        running: Threads, tasks and jobs that were left to the host application.
    """

    undone: list[Item] = field(default_factory=list)
    released: list[Item] = field(default_factory=list)
    standing: list[Item] = field(default_factory=list)
    unknown: list[Item] = field(default_factory=list)
    leaked: list[Item] = field(default_factory=list)
    unstopped: list[Item] = field(default_factory=list)
    stopped: list[Item] = field(default_factory=list)
    running: list[Item] = field(default_factory=list)

    @property
    def problems(self) -> list[Item]:
        """The items that make `clean` false. An `unknown` call that is also in `undone` is excluded."""
        undone = {item.id for item in self.undone}
        return [*(item for item in self.unknown if item.id not in undone), *self.leaked, *self.unstopped]

    @property
    def clean(self) -> bool:
        """Whether there is no unresolved outcome, no pending hook and no work that failed to stop."""
        return not self.problems

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Deserialize a receipt.

        Args:
            data: The output of `to_dict`.

        Returns:
            The receipt.
        """
        return cls(**{name: [Item(**item) for item in items] for name, items in data.items() if name != "clean"})

    def format_lines(self) -> list[str]:
        """Format the items for display.

        Returns:
            One "label: item" line per item.
        """
        sections = {
            "rolled back": self.undone,
            "released": self.released,
            "stands": self.standing,
            "stopped": self.stopped,
            "still running": self.running,
            "outcome unknown": self.unknown,
            "LEAKED": self.leaked,
            "NOT STOPPED": self.unstopped,
        }
        return [f"{label}: {item}" for label, items in sections.items() for item in items]

    def to_dict(self) -> dict[str, Any]:
        """Serialize the receipt.

        Returns:
            The item lists by field name, and `clean`.
        """
        return {**asdict(self), "clean": self.clean}

    def __str__(self) -> str:
        return "\n  ".join(["Receipt: " + ("clean" if self.clean else "NOT CLEAN"), *self.format_lines()])


_EVENT_TYPES: dict[str, type[Event]] = {}


@dataclass(frozen=True)
class Event:
    """Base class of all events.

    Attributes:
        type: The event type's name in serialized form, such as "tool_call".
        at: The Unix time of the event.
        worker: The id of the worker that emitted the event, or "" for the root run.
    """

    type: ClassVar[str]
    at: float = field(default_factory=time.time, kw_only=True, repr=False, compare=False)
    worker: str = field(default="", kw_only=True, repr=False)

    def __init_subclass__(cls, type: str) -> None:
        cls.type = type
        _EVENT_TYPES[type] = cls

    def to_dict(self) -> dict[str, Any]:
        """Serialize the event.

        Returns:
            The fields by name, including `type`. An empty `worker` is omitted.
        """
        fields = {"type": self.type, **vars(self)}
        if not self.worker:
            del fields["worker"]
        return fields

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Event:
        """Deserialize an event.

        Args:
            data: The output of `to_dict`.

        Returns:
            An instance of the subclass that `data["type"]` names.

        Raises:
            KeyError: The type is missing or unknown.
        """
        fields = dict(data)
        return _EVENT_TYPES[fields.pop("type")]._from_fields(fields)


@dataclass(frozen=True)
class UserMessage(Event, type="message"):
    """A message from the user.

    Attributes:
        text: The message text.
        id: The id of the message in the graph state.
        attended: Whether the run is interactive, so that the user can be asked to raise an exceeded limit.
    """

    text: str
    id: str = field(default="", repr=False)
    attended: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class StatusChange(Event, type="status"):
    """A transition of the run's status.

    Attributes:
        status: The new status.
        reason: The cause of the transition, if any.
    """

    status: Status
    reason: str | None = None


@dataclass(frozen=True)
class Text(Event, type="text"):
    """Model output: one event per chunk while streaming, and the complete text in a replay."""

    text: str


@dataclass(frozen=True)
class Reasoning(Event, type="reasoning"):
    """Reasoning text from the model."""

    text: str


@dataclass(frozen=True)
class Retry(Event, type="retry"):
    """A model call or tool call is retried.

    Attributes:
        reason: The error that caused the retry.
        void: Whether to discard the text streamed since the last `model_call` event.
    """

    reason: str
    void: bool = False


@dataclass(frozen=True)
class Step:
    """One step of a plan.

    Attributes:
        step: The description of the step.
        tool: The name of the tool that the step uses, or "".
        done: Whether the step is complete.
    """

    step: str
    tool: str = ""
    done: bool = False


@dataclass(frozen=True)
class Plan(Event, type="plan"):
    """The current plan, emitted when it is created or revised and when a step completes."""

    steps: list[Step]

    def to_dict(self) -> dict[str, Any]:
        """Serialize the event.

        Returns:
            The fields by name, with `steps` as a list of dicts.
        """
        return {**super().to_dict(), "steps": [asdict(step) for step in self.steps]}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "steps": [Step(**step) for step in fields["steps"]]})


@dataclass(frozen=True)
class Notice(Event, type="notice"):
    """A diagnostic message from the runtime.

    Attributes:
        kind: The category. "review" and "lost" invalidate the preceding reply.
        text: The message.
    """

    kind: Literal["loop", "review", "fold", "progress", "warning", "cache", "lost"]
    text: str


@dataclass(frozen=True)
class ModelCall(Event, type="model_call"):
    """A completed model call.

    Attributes:
        input_tokens: The number of prompt tokens.
        output_tokens: The number of generated tokens.
        seconds: The duration of the call.
        cost: The cost, in the currency of the model's prices.
        purpose: Whether the call was a step of the run, a summary or a review.
        model: The model name.
    """

    input_tokens: int
    output_tokens: int
    seconds: float
    cost: float = 0.0
    purpose: Literal["step", "summary", "review"] = "step"
    model: str = field(default="", repr=False)


@dataclass(frozen=True)
class Request(Event, type="request"):
    """A request for a user decision: an approval, a question, a limit to raise, or a model call to retry.

    Attributes:
        id: The request id.
        call: The id of the related tool call.
        tool: The tool name.
        args: The call's arguments.
        kind: The type of request.
        why: The reason why a decision is required.
        scope: What an approval with `always` allows for the rest of the thread: "tool NAME" or "host NAME".
    """

    id: str
    call: str
    tool: str
    args: dict[str, Any]
    kind: RequestKind
    why: str
    scope: str = ""


@dataclass(frozen=True)
class Decision(Event, type="decision"):
    """The user's response to a `Request`.

    Attributes:
        id: The request id.
        verdict: "approve", "edit", "deny" or "reply".
        args: The replacement arguments, for "edit".
        message: The reply text, or the reason for a denial.
        always: Whether the approval covers the request's `scope` for the rest of the thread.
    """

    id: str
    verdict: Verdict
    args: dict[str, Any] | None = None
    message: str | None = None
    always: bool = False


@dataclass(frozen=True)
class ToolCall(Event, type="tool_call"):
    """A tool call, journaled before the tool starts, with the data that cleanup needs.

    Attributes:
        id: The call id.
        tool: The tool name.
        args: The call's arguments.
        key: The idempotency key.
        effects: Whether the call has side effects.
        commits: Whether the call is a commit point, which excludes it and all earlier calls from rollback.
        hooks: The hooks that the tool defines.
        timeout: The call's timeout, in seconds.
        idempotent: Whether repeating the call with the same `key` is safe.
    """

    id: str
    tool: str
    args: dict[str, Any]
    key: str = field(default="", repr=False)
    effects: bool = field(default=False, repr=False)
    commits: bool = field(default=False, repr=False)
    hooks: list[Hook] = field(default_factory=list, repr=False)
    timeout: float = field(default=30.0, repr=False)
    idempotent: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class ToolReturn(Event, type="tool_result"):
    """The result of a tool call.

    Attributes:
        id: The call id.
        tool: The tool name.
        outcome: "ok", "error", or "unknown" if the effect may or may not have been applied.
        data: The tool's return value.
        message: The error message.
        seconds: The duration of the call.
        artifact: The output of a call that controls the run, such as the plan.
        marks: The taint marks that the result adds to the thread.
        settles_at: The Unix time until which the call's request may still take effect.
    """

    id: str
    tool: str
    outcome: Outcome
    data: Any = None
    message: str = ""
    seconds: float = 0.0
    artifact: Any = field(default=None, repr=False)
    marks: str = field(default="", repr=False)
    settles_at: float = field(default=0.0, repr=False)

    @property
    def result(self) -> ToolResult:
        """The event as a `ToolResult`. An "unknown" outcome becomes an error."""
        return ToolResult("ok" if self.outcome == "ok" else "error", self.data, self.message)


@dataclass(frozen=True)
class WorkerChange(Event, type="worker"):
    """A status change of the worker whose id is `worker`.

    Attributes:
        status: The new status.
        goal: The worker's goal.
        name: The name of the worker's specialist, if any.
        call: The id of the `delegate` call that started the worker.
        reason: The cause of the status, if any.
        answer: The worker's answer, if any.
    """

    status: Status
    goal: str
    name: str = ""
    call: str = field(default="", repr=False)
    reason: str | None = None
    answer: str | None = None


@dataclass(frozen=True)
class Deregister(Event, type="deregister"):
    """The run's final status is decided. No tool call starts after this event.

    Attributes:
        ending: The final status.
        reason: The cause of that status, if any.
        rollback: Whether undo hooks run.
        explain: Whether the run stopped early and answers with its partial results.
    """

    ending: Final
    reason: str | None = None
    rollback: bool = True
    explain: bool = False


@dataclass(frozen=True)
class HookRun(Event, type="hook"):
    """The execution of an undo or release hook.

    Attributes:
        id: The id of the tool call.
        tool: The tool name.
        hook: "undo" or "release".
        result: "done", "declined" (never retried) or "failed" (still pending).
        note: Details, such as the error message.
        is_provisional: Whether the hook ran while the call's request could still take effect.
    """

    id: str
    tool: str
    hook: Hook
    result: Literal["done", "declined", "failed"]
    note: str = ""
    is_provisional: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Interruption(Event, type="interruption"):
    """Work of a tool call was stopped.

    Attributes:
        id: The call id.
        stopped: The threads, tasks and processes that were stopped. "" denotes the call itself.
        cleanup: The file and line of a cleanup clause that stalled and was interrupted.
    """

    id: str
    stopped: list[str]
    cleanup: str = ""


@dataclass(frozen=True)
class _ReceiptEvent(Event, type=""):
    receipt: Receipt

    def to_dict(self) -> dict[str, Any]:
        """Serialize the event.

        Returns:
            The fields by name, with `receipt` as a dict.
        """
        return {**super().to_dict(), "receipt": self.receipt.to_dict()}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "receipt": Receipt.from_dict(fields["receipt"])})


@dataclass(frozen=True)
class EarlierRun(_ReceiptEvent, type="earlier_run"):
    """An earlier run of the thread that ended outside the host graph, so no output has included its receipt.

    Attributes:
        receipt: That run's receipt.
        id: That run's id.
        status: Its final status.
        reason: The cause of that status, if any.
    """

    id: str
    status: Final
    reason: str | None = None


@dataclass(frozen=True)
class Cleanup(_ReceiptEvent, type="cleanup"):
    """The run's receipt. A later `Cleanup` replaces it after a pending hook runs or a call returns.

    Attributes:
        receipt: The receipt.
        answer: The run's answer, if any.
        owner: The id of the process in which a call of the run has not returned.
    """

    answer: str | None = None
    owner: str = field(default="", repr=False)
