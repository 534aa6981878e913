"""Encoding and decoding of the chat-completions format, including provider-specific deviations."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_openai_messages
from pydantic_core import to_json

from quiesce.models.inline import InlineParser
from quiesce.models.replies import REWRITTEN_KEY, Chunk

_REASONING_FIELDS = ("reasoning_content", "reasoning")


def encode_messages(
    messages: list[BaseMessage], model: str, *, requires_reasoning: bool = False
) -> list[dict[str, Any]]:
    """Encode `messages` for `model`. Reasoning and signatures are sent only to the model that produced them.

    `requires_reasoning` adds `reasoning_content` to every assistant message.
    """
    encoded = [_encode_message(message, model) for message in messages]
    # These providers require the field on every assistant message.
    if requires_reasoning or any("reasoning_content" in message for message in encoded):
        for message in encoded:
            if message["role"] == "assistant":
                message.setdefault("reasoning_content", " ")
    return encoded


def _encode_message(message: BaseMessage, model: str) -> dict[str, Any]:
    text = message.content if isinstance(message.content, str) else str(message.text)
    if message.type != "ai" and isinstance(message, ToolMessage):  # a failing isinstance is slow in Pydantic
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}
    if not isinstance(message, AIMessage):
        if isinstance(message.content, str) and message.type in ("human", "system"):
            return {"role": "user" if message.type == "human" else "system", "content": text}
        return convert_to_openai_messages(message)
    extra = message.additional_kwargs if message.response_metadata.get("model_name") == model else {}
    encoded: dict[str, Any] = {"role": "assistant", "content": text}
    if message.tool_calls:
        encoded["tool_calls"] = [
            {
                **extra.get("call_extras", {}).get(str(index), {}),
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": to_json(call["args"]).decode()},
            }
            for index, call in enumerate(message.tool_calls)
        ]
    if "reasoning_field" in extra:
        encoded[extra["reasoning_field"]] = extra.get("reasoning_content", "")
    if "reasoning_details" in extra:
        encoded["reasoning_details"] = extra["reasoning_details"]
    return encoded


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)


class StreamDecoder:
    """Aggregates stream events into chunks. Tool calls appear only in the last chunk, so none is partial."""

    def __init__(self, tools: Collection[str] = ()) -> None:
        self._inline_parser = InlineParser(tools)
        self.finish_reason: str | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._has_progress = False
        self._calls: list[_PartialCall] = []
        self._calls_by_index: dict[Any, _PartialCall] = {}
        self._usage: dict[str, Any] = {}
        self._extra: dict[str, Any] = {}

    def feed(self, event: dict[str, Any]) -> None:
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta")
        is_final = choice.get("finish_reason") or event.get("usage") or "usage" in choice
        if not is_final and delta and len(delta) == 1 and type(content := delta.get("content")) is str:  # fast path
            self._text += [content] if content else ()
            return
        self._usage = event.get("usage") or choice.get("usage") or self._usage
        self.finish_reason = choice.get("finish_reason") or ("stop" if "message" in choice else self.finish_reason)
        delta = delta or choice.get("message") or {}
        if content := delta.get("content") or delta.get("refusal"):
            if isinstance(content, str):
                self._text.append(content)
            else:
                self._text += [part.get("text", "") for part in content]
        for name in _REASONING_FIELDS:
            if delta.get(name):
                self._extra["reasoning_field"] = name
                self._reasoning.append(delta[name])
                break
        if delta.get("reasoning_details"):
            self._has_progress = True
            self._extra.setdefault("reasoning_details", []).extend(delta["reasoning_details"])
            if not any(delta.get(name) for name in _REASONING_FIELDS):
                self._reasoning += [
                    part.get("text") or part.get("summary") or "" for part in delta["reasoning_details"]
                ]
        for part in delta.get("tool_calls") or ():
            self._feed_call(part, is_complete="message" in choice)

    def _feed_call(self, part: dict[str, Any], *, is_complete: bool) -> None:
        function = part.get("function") or {}
        name, arguments, index = function.get("name"), function.get("arguments"), part.get("index")
        call = self._calls_by_index.get(index) if index is not None else self._calls[-1] if self._calls else None
        # Without ids, a second name starts a new call, unless it repeats the name of a call with incomplete arguments.
        is_new_call = (
            call
            and name
            and call.name
            and (name != call.name or (not part.get("id") and _has_complete_arguments(call)))
        )
        if is_complete or call is None or is_new_call or (part.get("id") and call.id and part["id"] != call.id):
            self._calls.append(call := _PartialCall())
        self._calls_by_index[index] = call
        call.id, call.name = call.id or part.get("id") or "", call.name or name or ""
        if arguments:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        call.extra.update({k: v for k, v in part.items() if v and k not in ("index", "id", "type", "function")})
        self._has_progress = self._has_progress or bool(name or arguments)

    def take_chunk(self) -> Chunk | None:
        """Return the data received since the previous call, or None if the events had no content."""
        if not (self._text or self._reasoning or self._has_progress):
            return None
        reasoning, text = self._drain_buffers()
        return Chunk(text, additional_kwargs={"reasoning_content": reasoning} if reasoning else {})

    def _drain_buffers(self) -> tuple[str, str]:
        reasoning, text = self._inline_parser.feed("".join(self._text))
        reasoning = "".join(self._reasoning) + reasoning
        self._text, self._reasoning, self._has_progress = [], [], False
        return reasoning, text

    def build_final_chunk(self, model: str, max_tokens: int | None) -> Chunk:
        input_tokens, output_tokens = self._usage.get("prompt_tokens") or 0, self._usage.get("completion_tokens") or 0
        if extras := {str(index): call.extra for index, call in enumerate(self._calls) if call.extra}:
            self._extra["call_extras"] = extras
        reasoning, text = self._drain_buffers()
        last_reasoning, last_text, inline_calls, rewritten = self._inline_parser.finish(has_calls=bool(self._calls))
        self._calls += [_PartialCall(name=call["name"], arguments=[call["args"]]) for call in inline_calls]
        if reasoning or last_reasoning:
            self._extra["reasoning_content"] = reasoning + last_reasoning
        reached_max_tokens = max_tokens is not None and output_tokens >= max_tokens  # some servers mislabel truncation
        has_incomplete_call = self.finish_reason is None and self._calls and not self._calls[-1].arguments
        metadata = {
            "finish_reason": "length" if reached_max_tokens or has_incomplete_call else self.finish_reason,
            "model_name": model,
        }
        return Chunk(
            text + last_text,
            additional_kwargs=self._extra,
            tool_call_chunks=[
                {"name": call.name, "args": "".join(call.arguments), "id": call.id or None, "index": index}
                for index, call in enumerate(self._calls)
            ],
            usage_metadata={
                "input_tokens": input_tokens,
                "output_tokens": output_tokens,
                "total_tokens": input_tokens + output_tokens,
            },
            response_metadata=metadata if rewritten is None else {**metadata, REWRITTEN_KEY: rewritten},
            chunk_position="last",
        )


def _has_complete_arguments(call: _PartialCall) -> bool:
    try:
        json.loads("".join(call.arguments))
    except ValueError, RecursionError:
        return False
    return True
