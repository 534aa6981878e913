"""Converts exceptions to `{"error": "cause and remedy"}` responses, which never include a traceback."""

import logging
import math

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from quiesce.errors import (
    DecisionError,
    ForeignThread,
    InputError,
    Overloaded,
    StorageError,
    ThreadBusy,
    UnknownRun,
    WrongAgent,
)
from quiesce.server.service.service import Service
from quiesce.server.service.user_files import NotFoundError, TooLargeError
from quiesce.server.service.user_scope import DecisionTooEarlyError
from quiesce.utils.text import replace_surrogates, truncate

_STATUS_BY_ERROR_TYPE = {
    TooLargeError: 413,
    ForeignThread: 403,
    NotFoundError: 404,
    ThreadBusy: 409,
    DecisionError: 409,
    InputError: 422,
}
_MESSAGE_BY_STATUS = {
    400: "The body can't be read as JSON in UTF-8, or is nested too deep.",
    404: "There is no such route. See /docs for the list of routes.",
    405: "The HTTP method is not allowed for this route.",
}

log = logging.getLogger("quiesce.http")


class HttpError(Exception):
    """An error with the HTTP status, message and headers of its response."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.status, self.message, self.headers = status, message, headers


def _convert_validation_error(error: RequestValidationError) -> HttpError:
    """Convert a validation error to a 400 or 422. The value is omitted, because it may be large or secret."""
    detail = max(error.errors(), key=lambda candidate: candidate["type"] == "extra_forbidden")
    if detail["type"] == "json_invalid":
        return HttpError(400, f"The body is not valid JSON: {detail['ctx']['error']}, at character {detail['loc'][1]}.")
    location = ".".join(truncate(str(part), 40) for part in detail["loc"][1:]) or "The body"
    message = "there is no such field" if detail["type"] == "extra_forbidden" else detail["msg"]
    if detail["loc"] == ("body",):
        message = 'must be a JSON object, such as {"message": "Hello"}. See /docs for the schema'
    return HttpError(422, f"{location}: {message.removeprefix('Value error, ').rstrip('.')}.")


def _convert_error(error: Exception, service: Service) -> HttpError:
    """Map `error` to a status and a message that is safe to return, logging details that are withheld."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestValidationError):
        return _convert_validation_error(error)
    if isinstance(error, HTTPException):
        return HttpError(
            error.status_code, _MESSAGE_BY_STATUS.get(error.status_code, error.detail), dict(error.headers or {})
        )
    if isinstance(error, Overloaded):
        service.metrics.rejections.inc()
        return HttpError(429, str(error), {"Retry-After": str(math.ceil(error.retry_after))})
    for error_type, status in _STATUS_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            return HttpError(
                status, str(error), {"Retry-After": "1"} if isinstance(error, DecisionTooEarlyError) else None
            )
    if isinstance(error, WrongAgent):
        return HttpError(409, "The run is of an agent that this server no longer has. It can only be cancelled.")
    if isinstance(error, UnknownRun):  # deleted after `UserScope` looked it up
        return HttpError(404, "The requested run or thread has been deleted.")
    if isinstance(error, StorageError | OSError):  # the message may disclose paths and hostnames
        log.error("%s", error)
        return HttpError(503, "The server can't use its storage. Its log says why.", {"Retry-After": "5"})
    log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed. Its log says why.")


def create_error_response(error: Exception, service: Service) -> JSONResponse:
    http_error = _convert_error(error, service)
    return JSONResponse({"error": replace_surrogates(http_error.message)}, http_error.status, http_error.headers)
