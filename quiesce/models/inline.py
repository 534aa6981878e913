"""Parsing of the `<think>` reasoning and tool calls that some servers leave inline in the reply text."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

_THINK_OPEN, _THINK_CLOSE, _CALL_TAG = "<think>", "</think>", "<tool_call>"
# Matches a closing tag whose opening tag was in the prompt, but not a tag that the text only mentions.
_UNMATCHED_CLOSE = re.compile(r"""(?<![`'"])(?:(?<! )</think>|</think>(?=\s*\n))(?![`'"])""")
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.S)
_CALL_PREFIX = re.compile(r"\s*(?:</?tool_call>\s*)*")


def _find_partial_tag(text: str, tag: str) -> int:
    """Return the index at which `text` ends with a prefix of `tag`, or `len(text)` if it does not."""
    index = text.rfind("<", max(0, len(text) - len(tag) + 1))
    return index if index >= 0 and tag.startswith(text[index:]) else len(text)


class ParsedText(NamedTuple):
    """The parser's remaining output at the end of a reply."""

    reasoning: str
    text: str
    calls: list[dict[str, Any]]
    rewritten: str | None = None  # the complete text, if part of the streamed text must be retracted


class InlineParser:
    """Splits streamed text into reasoning and answer, and buffers text that may be a tool call."""

    def __init__(self, tools: Collection[str]) -> None:
        self._tools = tools
        self._state = "start"  # then "reasoning" and "after_reasoning", then "text", then "call"
        self._has_open_tag = False
        self._buffer = ""
        self._call_parts: list[str] = []
        self._emitted_parts: list[str] = []

    def feed(self, delta: str) -> tuple[str, str]:
        """Consume `delta` and return the reasoning and the answer text that can be emitted."""
        text, self._buffer, reasoning = self._buffer + delta, "", ""
        if self._state == "start":
            if _THINK_OPEN.startswith(text.lstrip()) and text.lstrip() != _THINK_OPEN:
                self._buffer = text
                return "", ""
            self._has_open_tag = has_open_tag = text.lstrip().startswith(_THINK_OPEN)
            self._state, text = ("reasoning", text.lstrip()[len(_THINK_OPEN) :]) if has_open_tag else ("text", text)
        if self._state == "reasoning":
            reasoning, closed, text = text.partition(_THINK_CLOSE)
            if not closed:
                split_index = _find_partial_tag(reasoning, _THINK_CLOSE)
                self._buffer = reasoning[split_index:]
                return reasoning[:split_index], ""
            self._state = "after_reasoning"
        if self._state == "after_reasoning" and (text := text.lstrip()):
            self._state = "text"
        self._emitted_parts += [text] if (text := self._buffer_call_text(text) if self._tools else text) else []
        return reasoning, text

    def _buffer_call_text(self, text: str) -> str:
        split_index = 0
        if self._state == "text":
            split_index = (
                0 if not self._emitted_parts and text.lstrip().startswith(("{", "[")) else text.find(_CALL_TAG)
            )
            if split_index < 0:
                split_index = _find_partial_tag(text, _CALL_TAG) if self._emitted_parts or text.strip() else 0
                self._buffer, text = text[split_index:], text[:split_index]
                return text
            self._state = "call"
        self._call_parts += [text[split_index:]] if text else []
        return text[:split_index]

    def finish(self, *, has_calls: bool) -> ParsedText:
        if self._state == "reasoning":
            return ParsedText(self._buffer, "", [])
        emitted = "".join(self._emitted_parts)
        full_text = emitted + "".join(self._call_parts) + self._buffer
        reasoning, text = (None if self._has_open_tag else _split_at_unmatched_close(full_text)) or ("", full_text)
        calls: list[dict[str, Any]] = []
        if self._tools and not has_calls and (start := _find_calls_start(text)) is not None:
            calls, remainder = _parse_calls(text[start:], self._tools)
            text = text[:start] + remainder
        return (
            ParsedText(reasoning, text[len(emitted) :], calls)
            if text.startswith(emitted)
            else ParsedText(reasoning, "", calls, text)
        )


def _find_calls_start(text: str) -> int | None:
    """Return the index of the first tool call in `text`, or None. Code spans and blocks are ignored."""
    masked = _CODE.sub(lambda match: "\0" * len(match[0]), text)
    if masked.lstrip().startswith(("{", "[")):
        return 0
    if _CALL_TAG in masked:
        return masked.index(_CALL_TAG)
    untagged_call = re.search(r"^\{", masked, re.M) if masked.rstrip().endswith("</tool_call>") else None
    return untagged_call.start() if untagged_call else None


def _parse_calls(text: str, tools: Collection[str]) -> tuple[list[dict[str, Any]], str]:
    """Return the leading calls in `text` and the remaining text. Only names in `tools` count as calls."""
    calls: list[dict[str, Any]] = []
    index = 0
    while True:
        prefix = _CALL_PREFIX.match(text, index)
        assert prefix
        try:
            value, index = json.JSONDecoder(strict=False).raw_decode(text, prefix.end())
        except ValueError, RecursionError:
            name_match = re.match(r'\[?\s*\{\s*"name"\s*:\s*"([^"]*)"', text[prefix.end() :])
            if name_match and name_match[1] in tools:  # truncated or malformed: reported to the model, not executed
                return [*calls, {"name": name_match[1], "args": text[prefix.end() :]}], ""
            return calls, text[prefix.end() :] if calls else text
        candidates = value if isinstance(value, list) else [value]
        if not candidates or not all(
            isinstance(candidate, dict) and str(candidate.get("name")) in tools for candidate in candidates
        ):
            return calls, text[prefix.end() :] if calls else text
        for candidate in candidates:
            key = next((key for key in ("arguments", "args", "parameters") if key in candidate), None)
            if key is None and len(candidate) > 1:  # JSON data with a "name" key, not a call
                return [], text
            calls.append({"name": candidate["name"], "args": json.dumps(candidate[key] if key else {})})


def _split_at_unmatched_close(text: str) -> tuple[str, str] | None:
    """Split `text` into reasoning and answer if the server's chat template supplied the opening `<think>`."""
    if _THINK_CLOSE in text and (match := _UNMATCHED_CLOSE.search(text)) and _THINK_OPEN not in text[: match.start()]:
        return text[: match.start()].strip(), text[match.end() :].lstrip()
    return None
