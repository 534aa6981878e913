"""Text validation, formatting, truncation and token estimation."""

import difflib
import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from quiesce.errors import InputError

MAX_ID_LENGTH = 256
MAX_DEPTH = 50  # of arguments and results


def validate_depth[T](parsed: T) -> T:
    """Return `parsed`, or raise `ValueError` if it is nested deeper than `MAX_DEPTH`.

    The JSON parser accepts nesting that exceeds Python's recursion limit.
    """
    level: list[Any] = [parsed]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for group in groups for item in group if isinstance(item, dict | list)]):
            return parsed
    raise ValueError(f"nested more than {MAX_DEPTH} deep")


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, UTF-16 or UTF-32. Other encodings can't be detected reliably, and raise."""
    return data.decode(json.detect_encoding(data))


def normalize_newlines(text: str) -> str:
    """Remove the byte order mark from `text`, and convert its line endings to LF."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which can be neither stored nor sent."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def validate_id(value: Any, name: str) -> str:
    text = str(value)
    if (
        value is None
        or not text.strip()
        or len(text) > MAX_ID_LENGTH
        or text != replace_surrogates(text)
        or "\0" in text
    ):
        raise InputError(f"The {name} must have 1 to {MAX_ID_LENGTH} characters, not {text[:40]!r}.")
    return text


def truncate(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit:,} more characters]"


def to_one_line(text: str, limit: int) -> str:
    line = " ".join(text[: 8 * limit].split())
    return line if len(line) <= limit and len(text) <= 8 * limit else f"{line[:limit]}…"


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_call(tool: str, args: Mapping[str, Any], limit: int = 80) -> str:
    """Format a call on one line, such as `book_room(room="4")`, truncating each value to `limit` characters."""
    arguments = (f"{name}={truncate(json.dumps(value, ensure_ascii=False), limit)}" for name, value in args.items())
    return f"{tool}({', '.join(arguments)})"


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: its closest match in `known_names`, or else a list of them."""
    names = list(known_names)
    if matches := difflib.get_close_matches(name, names, n=1, cutoff=0.5):
        return f"Did you mean {matches[0]!r}?"
    return f"Known: {', '.join(names[:50]) or 'none'}."


def estimate_tokens(text: str) -> int:
    """Estimate the token count without a tokenizer: 3.5 ASCII characters per token, 1.2 tokens per CJK character."""
    if text.isascii():
        return 1 + len(text) * 2 // 7
    wide_char_count = (len(text.encode(errors="replace")) - len(text)) / 2
    return 1 + int((len(text) - wide_char_count) / 3.5 + wide_char_count * 1.2)


def truncate_to_tokens(text: str, limit: int) -> str:
    """Truncate `text` to about `limit` tokens."""
    return truncate(text, len(text) * max(0, limit) // estimate_tokens(text))


def parse_retry_after(retry_after: Any) -> float | None:
    """Return the seconds in a `Retry-After` header value, a number or a date, or None if it is invalid."""
    with suppress(TypeError, ValueError):
        return max(0.0, float(retry_after))
    with suppress(TypeError, ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
