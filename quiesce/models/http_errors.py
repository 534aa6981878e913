"""Conversion of an endpoint's error responses to classified one-line errors with a cause and a fix."""

import re
from typing import Any

import orjson

from quiesce.errors import ModelError
from quiesce.utils.text import parse_retry_after, truncate

_TOOLS_UNSUPPORTED = re.compile(
    r"(?:not|n't) support\w* (?:\w+ )?(?:tool|function)|(?:tools?|function)[\w\"'` ]{0,30} (?:not supported|requires? )"
    r"|unsupported param\w*:? '?tools|unrecognized request argument\w* supplied: tools|that support tool use",
    re.I,
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|range of input length|input token count"
    r"|maximum allowed input length|prompt is too long|exceeds? (?:the )?(?:\w+ ){0,3}(?:context|token limit)"
    r"|model maximum length|maximum sequence length|sequence length .{0,40} greater than",
    re.I,
)
_WINDOW_SIZE = re.compile(
    r"(?:n_ctx\W+|context length is |supports up to |input length (?:of |is |should be \[1, ?))(\d{3,})", re.I
)
_INSUFFICIENT_CREDIT = re.compile(
    r"insufficient_quota|insufficient balance|credit balance is too low|arrearage|code\W+1113\b", re.I
)
_INVALID_API_KEY = re.compile(r"api[ _]key[ _](?:expired|not valid|invalid)|(?:invalid|incorrect)[ _]api[ _]key", re.I)
_RETRY_DELAY = re.compile(r"retryDelay\W+([\d.]+)s")


class ToolsUnsupportedError(ModelError):
    """The endpoint does not support the `tools` field."""


class ContextOverflowError(ModelError):
    """The prompt exceeds the context window. `window` is its size in tokens, if the endpoint reports it."""

    window: int | None = None


def _parse_body(body: Any) -> Any:
    try:
        return orjson.loads(body) if isinstance(body, bytes) else body
    except orjson.JSONDecodeError:
        return str(body, errors="replace")


def _extract_message(body: Any) -> str:
    if isinstance(body, list) and body:
        return _extract_message(body[0])
    if isinstance(body, dict):
        for key in ("error", "message", "detail"):
            if body.get(key):
                return _extract_message(body[key])
    return str(body)


def detect_overflow(cause: str, body_text: str) -> ContextOverflowError | None:
    if not _OVERFLOW.search(body_text):
        return None
    error = ContextOverflowError(f"{cause} Shorten the message, or use a model with a larger window.")
    error.window = int(match[1]) if (match := _WINDOW_SIZE.search(body_text)) else None
    return error


def create_http_error(status: int, body: Any, *, where: str, model: str, retry_after: str | None = None) -> ModelError:
    body = _parse_body(body)
    body_text, message = str(body), truncate(" ".join(_extract_message(body).split()), 300).rstrip(".")
    cause = f"{where} answered {status}: {message}." if message else f"{where} answered {status}."
    if status != 429 and (error := detect_overflow(cause, body_text)):
        return error
    if _TOOLS_UNSUPPORTED.search(message):
        return ToolsUnsupportedError(f"{cause} Set the model's tool_calling to json.")
    if status in (401, 403) or (status == 400 and _INVALID_API_KEY.search(body_text)):
        return ModelError(f"{cause} Check the API key (OPENAI_API_KEY).", outage="rejected")
    # DashScope's limit is temporary.
    if status == 402 or (_INSUFFICIENT_CREDIT.search(body_text) and "token-limit" not in body_text):
        return ModelError(f"{cause} Add credit to the account.", outage="rejected")
    if status in (408, 409, 429) or status >= 500:
        retry_seconds = parse_retry_after(retry_after or ((delay := _RETRY_DELAY.search(body_text)) and delay[1]))
        return ModelError(f"{cause} Try again later.", passing=True, retry_after=retry_seconds)
    if status in (404, 405) or 300 <= status < 400 or re.search(r"model.{0,80}(not.{1,5}(found|exist))", message, re.I):
        return ModelError(
            f"{cause} Check the model's name, {model!r} (QUIESCE_MODEL), and the address (OPENAI_BASE_URL), "
            "which usually ends in /v1.",
            outage="rejected",
        )
    return ModelError(f"{cause} Check the model's settings.")


def find_rejected_field(status: int, body: bytes, request_body: dict[str, Any]) -> str | None:
    """Return the optional field of `request_body` that the error response `body` rejects, or None."""
    message = body.decode(errors="replace")
    if status not in (400, 422) or _OVERFLOW.search(message):
        return None
    patterns = {
        "max_tokens": r"max_completion_tokens|unsupported.{0,40}max_tokens",
        "temperature": "temperature",
        "response_format": "response_format|json_schema|grammar",
        "stream_options": "stream_options",
    }
    return next(
        (name for name, pattern in patterns.items() if name in request_body and re.search(pattern, message, re.I)), None
    )


def get_error_status(event: dict[str, Any]) -> int:
    """Return the status code of an error `event` inside an HTTP 200 response. The default is 500."""
    error = event["error"]
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if code.isdecimal() and 400 <= int(code) < 600 else 500
