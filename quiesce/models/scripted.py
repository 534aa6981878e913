"""A model that follows a script, for tests and the self-check."""

import inspect
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from quiesce.errors import ModelError
from quiesce.models.base import StreamingModel
from quiesce.models.replies import Chunk, create_call_id


@dataclass(frozen=True)
class ScriptedCall:
    tool: str
    args: dict[str, Any]


def call(tool: Any, /, **args: Any) -> ScriptedCall:
    """Build a scripted reply that calls a tool.

    Args:
        tool: The tool, its function or its name.
        **args: The call's arguments.

    Returns:
        A reply for the script of a `ScriptedModel`.
    """
    return ScriptedCall(tool if isinstance(tool, str) else getattr(tool, "name", None) or tool.__name__, args)


Script = Iterable[Any] | Callable[[list[BaseMessage]], Any]


def _normalize_script(script: Script) -> Any:
    return script if callable(script) else [script] if isinstance(script, str) else list(script)


class ScriptedModel(StreamingModel):
    """A fake chat model that returns scripted replies and reports no token usage.

    A reply is a string, a `call`, a list of those, an exception to raise, or a sync or async function that maps the
    prompt's messages to a reply. A request after the last reply raises `ModelError`.

    Args:
        script: The replies in order, or one function that produces every reply.
        asides: The replies to auxiliary requests, such as summaries and reviews. They default to an empty reply.

    Attributes:
        prompts: The messages of every request received, except auxiliary requests.
    """

    script: Any
    prompts: list[list[BaseMessage]]
    asides: Any

    def __init__(self, script: Script, *, asides: Script = ()) -> None:
        fields: dict[str, Any] = {
            "script": _normalize_script(script),
            "asides": _normalize_script(asides),
            "prompts": [],
        }
        super().__init__(**fields)

    def _get_next_reply(self, messages: list[BaseMessage], is_auxiliary: bool) -> Any:
        if is_auxiliary:
            return self.asides if callable(self.asides) else self.asides.pop(0) if self.asides else ""
        self.prompts.append(messages)
        if callable(self.script):
            return self.script
        if len(self.prompts) > len(self.script):
            raise ModelError(f"The script has {len(self.script)} replies, and the model was asked for another.")
        return self.script[len(self.prompts) - 1]

    @property
    def _llm_type(self) -> str:
        return "quiesce-scripted"

    async def stream_chunks(self, messages: list[BaseMessage], **options: Any) -> AsyncGenerator[Chunk]:
        reply = self._get_next_reply(messages, options.get("aside", False))
        reply = reply(messages) if callable(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        parts = reply if isinstance(reply, list) else [reply]
        for word in re.findall(r"\S+\s*|\s+", "".join(part for part in parts if isinstance(part, str))):
            yield Chunk(word)
        calls = [part for part in parts if isinstance(part, ScriptedCall)]
        yield Chunk(
            tool_call_chunks=[
                {"name": tool_call.tool, "args": json.dumps(tool_call.args), "id": create_call_id(), "index": index}
                for index, tool_call in enumerate(calls)
            ],
            chunk_position="last",
        )
