"""The request and response schemas of the OpenAPI document."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from quiesce import events as ev
from quiesce.memory.manager import MAX_TEXT_CHARS
from quiesce.runtime.lifecycle.admission import MAX_MESSAGE_CHARS
from quiesce.utils.text import MAX_ID_LENGTH

MessageText = Annotated[str, Field(min_length=1, max_length=MAX_MESSAGE_CHARS)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Addition(_Body):
    message: MessageText


class Submission(Addition):
    thread_id: Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)] | None = Field(
        None, description="The conversation. By default a new one."
    )
    attended: bool = Field(False, description="At a limit, wait and offer more instead of failing.")


class Decision(_Body):
    id: str = Field(description="Of a request in `pending`.")
    type: ev.Verdict
    args: dict[str, Any] | None = Field(None, description="For `edit`: they replace the arguments that they name.")
    message: MessageText | None = Field(None, description="The reply, or the reason for a denial.")
    always: bool = Field(False, description="Also allow the request's `scope` for the rest of the thread.")

    @model_validator(mode="after")
    def _validate_fields_for_type(self) -> Self:
        if (self.type == "edit") != (self.args is not None):
            raise ValueError("args must be set if and only if type is edit")
        if self.type == "reply" and not (self.message or "").strip():
            raise ValueError("message must be non-empty if type is reply")
        if self.always and self.type not in ("approve", "edit"):
            raise ValueError("always requires type approve or edit")
        return self


class Decisions(_Body):
    decisions: Annotated[list[Decision], Field(min_length=1, max_length=1000)]


class Cancel(_Body):
    rollback: bool = Field(True, description="False releases what the run holds, and lets its effects stand.")


class Fact(_Body):
    text: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS)]


class Error(BaseModel):
    error: str


class Receipt(BaseModel):
    clean: bool
    undone: list[ev.Item]
    released: list[ev.Item]
    standing: list[ev.Item]
    unknown: list[ev.Item]
    leaked: list[ev.Item]
    unstopped: list[ev.Item]
    stopped: list[ev.Item]
    running: list[ev.Item]


class Pending(BaseModel):
    id: str
    kind: ev.RequestKind
    tool: str
    args: dict[str, Any]
    why: str
    scope: str


class Usage(BaseModel):
    model_calls: int
    input_tokens: int
    output_tokens: int
    total_tokens: int
    cost: float


class Listed(BaseModel):
    id: str
    status: ev.Status
    title: str = Field(description="The start of the first message, with personal details masked.")
    created: float
    updated: float


class ListedRun(Listed):
    thread_id: str


class Run(ListedRun):
    reason: str | None
    answer: str | None
    output: Any = Field(None, description="The answer as an object, if the agent has an `output`.")
    plan: list[ev.Step]
    pending: list[Pending]
    workers: list[dict[str, Any]]
    receipt: Receipt | None
    usage: Usage


class _Page(BaseModel):
    next_cursor: str | None = Field(description="Give it as `cursor` for the older ones.")


class Runs(_Page):
    runs: list[ListedRun]


class Threads(_Page):
    threads: list[Listed]


class File(BaseModel):
    name: str
    folder: bool
    bytes: int | None
    modified: float


class Files(BaseModel):
    files: list[File]


class Memory(BaseModel):
    id: str
    kind: str
    text: str
    at: float
    superseded_by: str | None


class Memories(BaseModel):
    memories: list[Memory]


class Canary(BaseModel):
    ok: bool
    at: float
    stop_seconds: float


class Health(BaseModel):
    status: Literal["ok", "canary failed", "no database", "stopping"]
    canary: Canary | None
    unserved_runs: int = Field(description="Unfinished runs of agents that no process serves. They can be cancelled.")
