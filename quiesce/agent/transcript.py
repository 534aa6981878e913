"""Renders a thread as a Markdown or JSON transcript."""

import json
import re
import sys
from typing import Any

from quiesce.events import Cleanup
from quiesce.redaction.credentials import PLACEHOLDER
from quiesce.redaction.personal import mask_data

_ROLES = {"human": "user", "ai": "assistant"}


def get_message_text(message: dict[str, Any]) -> str:
    """Return the concatenated text parts of a serialized `message`."""
    content = message["data"].get("content", "")
    parts = [content] if isinstance(content, str) else content
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in parts)


def _simplify_message(message: dict[str, Any]) -> dict[str, Any]:
    data, text = message["data"], get_message_text(message)
    calls = [{"tool": call["name"], "args": call["args"]} for call in data.get("tool_calls", ())]
    return {"role": _ROLES.get(message["type"], message["type"]), "text": text, **({"calls": calls} if calls else {})}


def _format_code_block(text: str) -> str:
    """Wrap `text` in a code fence longer than any backtick sequence in it, so it cannot inject Markdown."""
    fence = "`" * max(3, *(len(backticks) + 1 for backticks in re.findall("`+", text)), 0)
    return f"{fence}text\n{text}\n{fence}"


def render_transcript(
    thread_id: str, conversation: list[dict[str, Any]], runs: list[dict[str, Any]], format: str
) -> str:
    """Render `conversation` and `runs` in `format`, with personal data masked and secret placeholders replaced."""
    messages = mask_data([_simplify_message(message) for message in conversation], sys.maxsize)
    runs = [{**mask_data(run, sys.maxsize), "id": run["id"], "thread_id": thread_id} for run in runs]
    if format == "json":
        text = json.dumps({"thread_id": thread_id, "messages": messages, "runs": runs}, ensure_ascii=False, indent=2)
        return PLACEHOLDER.sub("[secret]", text)
    blocks = ["# Thread", _format_code_block(thread_id)]
    for message in messages:
        calls = [f"{call['tool']}({json.dumps(call['args'], ensure_ascii=False)})" for call in message.get("calls", ())]
        blocks += [
            f"## {message['role'].title()}",
            _format_code_block("\n".join(filter(None, [message["text"], *calls]))),
        ]
    for run in runs:
        receipt = run["receipt"] and Cleanup._from_fields({"receipt": run["receipt"]}).receipt
        lines = map(str, filter(None, [run["status"], run["reason"], receipt]))
        blocks += [f"## Run {run['id']}", _format_code_block("\n".join(lines))]
    return PLACEHOLDER.sub("[secret]", "\n\n".join(blocks))
