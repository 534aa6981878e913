"""Assembly of streamed chunks into one validated message."""

import json
import secrets
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks

from quiesce.utils.text import validate_depth

MALFORMED_CALLS_KEY = "broken_calls"  # in `response_metadata`: the error of each malformed call, by call index
REWRITTEN_KEY = "rewritten"  # in the last chunk's `response_metadata`: the text that replaces the streamed text
_TRUNCATED_CALL_MESSAGE = "The reply was cut off in the middle of this call, so it did not run. Send a shorter one."


@dataclass
class Chunk:
    """The `AIMessageChunk` fields that Quiesce's models use, without the validation overhead.

    An empty chunk is a heartbeat. Only the last chunk has fields other than text and reasoning.
    """

    content: str = ""
    additional_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_call_chunks: list[Any] = field(default_factory=list)
    usage_metadata: Any = None
    response_metadata: dict[str, Any] = field(default_factory=dict)
    chunk_position: Literal["last"] | None = None
    id = None

    @property
    def text(self) -> str:
        return self.content


def was_truncated(message: AIMessage | Chunk) -> bool:
    metadata = message.response_metadata
    return metadata.get("finish_reason") == "length" or metadata.get("stop_reason") == "max_tokens"


def replace_text(content: list[Any], text: str) -> list[Any]:
    """Return the blocks of `content` with all text blocks replaced by one that contains `text`."""
    non_text_blocks = [part for part in content if isinstance(part, dict) and part.get("type") != "text"]
    first_text_block = next((part for part in content if isinstance(part, dict) and part.get("type") == "text"), {})
    return [*non_text_blocks, {**first_text_block, "type": "text", "text": text}]


def _parse_integer(digits: str) -> int | str:
    """Parse `digits`, but keep a string if the value may exceed a checkpoint's 64-bit integers.

    Argument validation converts the string back to a number.
    """
    return int(digits) if len(digits) < 19 else digits


def parse_arguments(raw: str | None) -> dict[str, Any]:
    """Parse `raw` strictly. LangChain's parser would complete `{"path": "reports/ab` into an executable call."""
    text = (raw or "").strip()
    if text.startswith("```") and text[3:].endswith("```"):
        text = text[3:-3].removeprefix("json").strip()
    value: Any = text or "{}"
    for _ in range(2):  # some models encode twice
        if isinstance(value, str):
            value = json.loads(value, strict=False, parse_int=_parse_integer, parse_constant=str)
    if not isinstance(value, dict | None):
        raise ValueError("expected an object")
    return validate_depth(value or {})


def _merge_chunks(chunks: list[Any]) -> tuple[AIMessage | Chunk, list[Any]]:
    """Return the merged reply, and its tool calls with their arguments as JSON text."""
    if isinstance(last := chunks[-1], Chunk):
        reasoning = "".join([chunk.additional_kwargs.get("reasoning_content", "") for chunk in chunks])
        extra = {**last.additional_kwargs, **({"reasoning_content": reasoning} if reasoning else {})}
        return replace(
            last, content="".join([chunk.content for chunk in chunks]), additional_kwargs=extra
        ), last.tool_call_chunks
    message_chunks = [chunk for chunk in chunks if isinstance(chunk, AIMessageChunk)]
    merged: AIMessage = add_ai_message_chunks(*message_chunks) if len(message_chunks) > 1 else last
    return merged, getattr(merged, "tool_call_chunks", None) or [
        *({**call, "args": json.dumps(call["args"], default=str)} for call in merged.tool_calls),
        *merged.invalid_tool_calls,
    ]


def assemble_message(chunks: list[AIMessage | Chunk]) -> AIMessage:
    merged, raw_calls = _merge_chunks(chunks)
    calls: list[Any] = []
    call_errors = {}
    for index, call in enumerate(raw_calls):
        args = {}
        try:
            args = parse_arguments(call["args"])
        except (ValueError, RecursionError) as error:
            call_errors[str(index)] = f"The arguments are not a valid JSON object ({error}). Send the call again."
        if not args and index == len(raw_calls) - 1 and was_truncated(merged):
            call_errors[str(index)] = _TRUNCATED_CALL_MESSAGE
        has_unique_id = call["id"] and all(call["id"] != previous["id"] for previous in calls)
        calls.append(
            {"name": call["name"] or "unnamed", "args": args, "id": call["id"] if has_unique_id else create_call_id()}
        )
    extra = {key: value for key, value in merged.additional_kwargs.items() if key != "tool_calls"}
    return AIMessage(
        merged.response_metadata.pop(REWRITTEN_KEY, merged.content),
        id=merged.id,
        tool_calls=calls,
        usage_metadata=merged.usage_metadata,
        additional_kwargs=extra,
        response_metadata={**merged.response_metadata, **({MALFORMED_CALLS_KEY: call_errors} if call_errors else {})},
    )


def create_call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral accepts no other length
