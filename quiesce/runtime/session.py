"""`Session`: the in-process state of a run, composed of five single-purpose components."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langgraph.store.base import BaseStore

from quiesce import events as ev
from quiesce.cancellation.scope import CancelScope
from quiesce.checkpoints.store import StoredRun
from quiesce.redaction.vault import Vault
from quiesce.runtime.control import RunControl
from quiesce.runtime.conversation import Conversation
from quiesce.runtime.drain import ActivityTracker
from quiesce.runtime.journal import RunJournal
from quiesce.runtime.model_state import ModelState
from quiesce.runtime.resources import AgentResources
from quiesce.runtime.task_scope import TaskScope
from quiesce.tools.call import Call
from quiesce.tools.definition import Tool

type Resources = AgentResources[Session]


@dataclass
class HostRuntime:
    """The runtime context and store that the host graph passed to this run."""

    context: Any = None
    store: BaseStore | None = None


class Session:
    def __init__(
        self,
        resources: Resources,
        stored: StoredRun,
        vault: Vault,
        journal: RunJournal,
        tasks: TaskScope,
        parent: Session | None = None,
    ) -> None:
        """Initialize without side effects; `lifecycle.ownership` opens and closes it. A worker has a `parent`."""
        self.id, self.row, self.parent = stored.row.id, stored.row, parent
        self.config, self.resources, self.is_new = resources.config, resources, stored.is_new
        self.ledger, self.vault = stored.ledger, vault
        self.tools = resources.tools.by_name  # a snapshot, so that a source cannot add tools during a step
        self.host: HostRuntime = HostRuntime() if parent is None else HostRuntime(parent.host.context)
        activity = ActivityTracker() if parent is None else parent.control.activity
        self.journal, self.tasks = journal, tasks
        self.control: RunControl = RunControl(self.config, journal, tasks, vault, activity)
        control = self.control
        self.conversation = Conversation(resources.store, stored, journal, control, vault)
        self.model = ModelState(resources.models, resources.limiter, stored.row.created, journal, control, tasks)
        self.memos: dict[Any, Any] = {}

    @property
    def root(self) -> Session:
        return self if self.parent is None else self.parent.root

    def memoize[T](self, factory: Callable[[Session], T]) -> T:
        """Return `factory(self)`, computed once per session. Higher layers store their per-run state this way."""
        if factory not in self.memos:
            self.memos[factory] = factory(self)
        value: T = self.memos[factory]
        return value

    def find_tool(self, name: str) -> Tool[..., Any] | None:
        """Return the agent's or a worker's tool called `name`. Return None if the run belongs to another agent."""
        if self.row.agent not in self.resources.identity.names:
            return None
        return self.tools.get(name) or self.resources.tools.worker_tools.get(name)

    async def load_tools(self) -> None:
        """Load the tools of the agent's sources, once per session. An unavailable source records a warning."""
        registry = self.resources.tools
        if registry.sources and Session.load_tools not in self.memos:
            self.memos[Session.load_tools] = True
            await self.tasks.race(registry.load_sources())
            self.tools = registry.by_name
            self.journal.record(
                *(ev.Notice("warning", self.vault.redact(reason)) for reason in registry.source_errors.copy().values())
            )

    def get_next_request_id(self) -> str:
        return f"{self.root.id}-{len(self.root.ledger.requests) + 1}"

    def create_call(self, key: str, args: dict[str, Any], scope: CancelScope | None = None) -> Call:
        """Return the `Call` for a tool or a hook. A worker's calls belong to the root run."""
        root, home = self.root, self.resources.store.home
        call = Call(key, args, root.id, self.row.thread_id, self.row.user_id, Path(self.row.workspace))
        call.attach(home, self.config.secrets, root.journal.notify, scope)
        return call
