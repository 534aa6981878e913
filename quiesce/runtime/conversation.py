"""`Conversation`: the thread's message history, and the user messages that arrive during a run.

The run's own messages are in the graph state, which nodes pass to the functions that need them.
"""

import contextvars
from contextlib import suppress
from typing import TypedDict

from langchain_core.messages import AnyMessage, BaseMessage, messages_from_dict

from quiesce import events as ev
from quiesce.checkpoints.store import Store, StoredRun
from quiesce.redaction.vault import Vault
from quiesce.runtime.control import RunControl
from quiesce.runtime.journal import RunJournal


class MessageState(TypedDict):
    """The part of the graph's state that the layers below the nodes read."""

    messages: list[AnyMessage]
    step: int


class Conversation:
    def __init__(self, store: Store, stored: StoredRun, journal: RunJournal, control: RunControl, vault: Vault) -> None:
        self.history = messages_from_dict(stored.history)  # the last messages of the thread's earlier runs
        self.carried_state = stored.carried_state  # derived from all of those runs; see `lifecycle.history`
        self.full_history = self.history  # until `load_history`
        # Set only by the node wrapper. Read by finalization outside the graph and by the run's workers.
        self.snapshot: MessageState = {"messages": [], "step": 0}
        self._is_truncated, self._thread_id = bool(stored.carried_state), stored.row.thread_id
        self._store, self._journal, self._control, self._vault = store, journal, control, vault

    async def load_history(self) -> list[BaseMessage]:
        """Return all messages of the thread's earlier runs, including the summarized ones."""
        if self._is_truncated:
            self.full_history = messages_from_dict(await self._store.read_conversation(self._thread_id))
            self._is_truncated = False
        return self.full_history

    def list_messages(self) -> list[BaseMessage]:
        """Return the thread's messages as of the current node, for a tool."""
        return [*self.history, *self.snapshot["messages"]]

    def list_unread(self, state: MessageState) -> list[ev.UserMessage]:
        """Return the user messages received after the goal that are not yet in `state`."""
        user_messages = self._journal.ledger.user_messages[1:]
        known_ids = {message.id for message in state["messages"]} if user_messages else set()
        return [message for message in user_messages if message.id not in known_ids]

    def append_user_message(self, message_id: str, text: str) -> None:
        """Record a message for the model's next step, unless it is a duplicate or the run is stopping."""
        if self._control.stopping is None and all(
            message.id != message_id for message in self._journal.ledger.user_messages
        ):
            self._journal.record(ev.UserMessage(self._vault.redact(text), message_id))

    def deliver_message(self, message_id: str, text: str) -> None:
        """Schedule `append_user_message` on the run's event loop. Thread-safe."""
        with suppress(RuntimeError):  # the loop has closed
            loop = self._control.loop
            loop.call_soon_threadsafe(self.append_user_message, message_id, text, context=contextvars.Context())
