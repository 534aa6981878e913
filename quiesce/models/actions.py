"""Tool calling for models without reliable native support: each reply is one JSON action."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from pydantic_core import from_json

from quiesce.models import action_prompt
from quiesce.models.action_prompt import PLAN_TOOL, dump_json
from quiesce.models.base import StreamingModel
from quiesce.models.replies import REWRITTEN_KEY, Chunk

_ANSWER = re.compile(r'\s*(?:```(?:json)?\s*)?(\{\s*"(?:answer|plan)"\s*:.*)', re.S)


def _parse_partial_answer(reply: str) -> str:
    if match := _ANSWER.match(reply):
        with suppress(ValueError):
            return str(from_json(match[1], allow_partial="trailing-strings").get("answer", ""))
    return ""


def _parse_action(reply: str) -> tuple[str, list[dict[str, Any]]]:
    """Return the answer and the tool calls in `reply`. A reply that is not a JSON action is the answer."""
    text = re.sub(r"^(?:.*?</think>(?=\s*[{`]))?\s*(?:```(?:json)?)?\s*", "", reply.strip(), count=1, flags=re.S)
    try:
        action, _ = json.JSONDecoder(strict=False).raw_decode(text)
    except ValueError, RecursionError:
        if not _parse_partial_answer(text) and (name_match := re.match(r'\{\s*"(?:plan"|tool"\s*:\s*"([^"]*)")', text)):
            return "", [{"name": name_match[1] or PLAN_TOOL, "args": text}]  # reported to the model as malformed
        return _parse_partial_answer(text) or reply, []
    if isinstance(action, dict) and isinstance(action.get("tool"), str):
        call = {"name": action["tool"], "args": dump_json(action.get("args", action.get("arguments", {})))}
        plan = action["plan"] if isinstance(action.get("plan"), dict) else {}
        steps = [{"step": step, "tool": tool} for step, tool in plan.items()]
        if len(steps) < 2:
            return "", [call]
        first_tool = next((tool for tool in plan.values() if tool != "none"), call["name"])
        # Drop a call that is not the first step of its plan. The next prompt requests the first step.
        return "", [
            {"name": PLAN_TOOL, "args": dump_json({"steps": steps})},
            *([call] if call["name"] == first_tool else []),
        ]
    if isinstance(action, dict) and "answer" in action:
        return action["answer"] if isinstance(action["answer"], str) else dump_json(action["answer"]), []
    return reply, []


class JsonActions(StreamingModel):
    inner: BaseChatModel

    @property
    def _llm_type(self) -> str:
        return "quiesce-json-actions"

    async def stream_chunks(self, messages: list[BaseMessage], **options: Any) -> AsyncGenerator[Chunk]:
        prompt, schema = action_prompt.build_action_prompt(messages, options["tools"], options["plan"])
        reply, streamed_text, parsed_length, usage = "", "", 0, None
        metadata: dict[str, Any] = {}
        stream: Any = (
            self.inner.stream_chunks(prompt, schema=schema)
            if isinstance(self.inner, StreamingModel)
            else self.inner.astream(prompt, {"tags": ["nostream"]})
        )
        async with aclosing(stream):
            async for chunk in stream:
                reply += chunk.text
                usage, metadata = chunk.usage_metadata or usage, {**metadata, **chunk.response_metadata}
                delta = ""
                if len(reply) > parsed_length * 1.01:  # parsing at every token would be quadratic
                    parsed_length, delta = len(reply), _parse_partial_answer(reply)[len(streamed_text) :]
                streamed_text += delta
                reasoning = chunk.additional_kwargs.get("reasoning_content")
                yield Chunk(delta, additional_kwargs={"reasoning_content": reasoning} if reasoning else {})
        answer, calls = _parse_action(metadata.pop(REWRITTEN_KEY, reply))
        yield Chunk(
            answer[len(streamed_text) :],
            tool_call_chunks=[{**call, "id": None, "index": index} for index, call in enumerate(calls)],
            usage_metadata=usage,
            response_metadata=metadata,
            chunk_position="last",
        )
