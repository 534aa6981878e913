"""The call context that is passed to tools and hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from quiesce.cancellation.scope import CancelScope, detach
from quiesce.errors import ConfigError, ToolError
from quiesce.utils.concurrency import start_thread

if TYPE_CHECKING:
    from quiesce.checkpoints.home import Home


@dataclass
class Call:
    """The context of one tool call.

    A tool receives it by declaring a parameter of this type, which is omitted from the model's schema.

    Attributes:
        key: An identifier that is the same on every attempt. Pass it to external services as a reference or
            idempotency key.
        args: The validated arguments.
        run_id: The id of the run.
        thread_id: The id of the conversation thread.
        user_id: The id of the run's user, or None.
        workspace: The root directory of the file tools.
        outcome: In a hook, the call's outcome: `"ok"`, `"error"` or `"unknown"`.
        result: In a hook, the call's result if `outcome` is `"ok"`.
        note: Text that a hook may set for its line on the receipt.
        public: Whether the result contains no private data. A tool may set it to override its `public` option.
        get_messages: A function that returns the thread's messages.
        secrets: The agent's configured secrets.
    """

    key: str
    args: dict[str, Any] = field(repr=False)
    run_id: str
    thread_id: str
    user_id: str | None
    workspace: Path
    outcome: Literal["ok", "error", "unknown"] | None = None
    result: Any = field(default=None, repr=False)
    note: str = ""
    public: bool = False
    get_messages: Callable[[], list[Any]] = field(default=list, repr=False)
    secrets: list[str] = field(default_factory=list, repr=False)
    _notify: Callable[[Literal["progress", "warning"], str], None] | None = field(default=None, repr=False)
    _work_directory: Path = field(default=Path(), repr=False)
    _home: "Home | None" = field(default=None, repr=False)  # noqa: UP037 - for `inspect.signature(Call)`
    _scope: CancelScope | None = field(default=None, repr=False)

    def attach(
        self,
        home: "Home",  # noqa: UP037
        secrets: list[str],
        notify: Callable[[Literal["progress", "warning"], str], None],
        scope: CancelScope | None,
    ) -> None:
        """Attach the call to its run. The runtime calls this before it invokes a tool or a hook.

        Args:
            home: The agent's state directories.
            secrets: The agent's configured secrets.
            notify: The callback that receives the kind and text of each notice.
            scope: The cancel scope of the call, or None.
        """
        self._home, self._work_directory, self.secrets = home, home.get_work_directory(self.run_id), secrets
        self._notify, self._scope = notify, scope

    @property
    def home(self) -> "Home":  # noqa: UP037
        """The agent's state directories and the run's cipher.

        Raises:
            ToolError: If the tool runs with `isolate=True`.
        """
        if self._home is None:
            raise ToolError("call.home is not available to a tool that runs in a process of its own.")
        return self._home

    @property
    def workdir(self) -> Path:
        """A private directory that all calls of the run share. It is deleted with the run."""
        path = self._work_directory / "workdir"
        if not path.is_dir():  # on a thread, because `langgraph dev` rejects `mkdir` on its event loop
            start_thread(path.mkdir, 0o700, True, True).result()
        return path

    @property
    def cancelled(self) -> bool:
        """Whether cancellation has been requested. A tool that reads this gets a one-second grace period to stop."""
        if self._scope is None:
            return False
        self._scope.is_cooperative = True
        return self._scope.is_stop_requested

    def detach(self) -> AbstractContextManager[None]:
        """Exclude background work from the run's cleanup.

        Returns:
            A context manager. Threads, tasks and processes started inside it belong to the host application.
        """
        return detach()

    def progress(self, text: str) -> None:
        """Emit a `progress` notice to the run's subscribers. Thread-safe.

        Args:
            text: The progress message.
        """
        if self._notify is not None:
            self._notify("progress", text)

    def warn(self, text: str) -> None:
        """Emit a `warning` notice to the run's subscribers. Thread-safe.

        Args:
            text: The warning message.
        """
        if self._notify is not None:
            self._notify("warning", text)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Raise `ConfigError`. Only another library's tool decorator requests a schema for `Call`."""
        raise ConfigError("A tool with a `Call` parameter must be made with quiesce.tool, not with LangChain's @tool.")

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle for an isolated tool, without runtime references or secrets."""
        return {**vars(self), "_home": None, "_scope": None, "_notify": None, "secrets": [], "get_messages": list}
