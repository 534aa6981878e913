"""Classifies a tool's exception: whether the call may have taken effect, and whether it is retryable."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from quiesce.errors import ToolError
from quiesce.utils.text import parse_retry_after

UNKNOWN_OUTCOME = "Its outcome is unknown: it may have taken effect. Check before repeating it."

# Matched by class name, because each client library defines its own exception classes.
_CONNECT_ERROR_NAMES = (
    *("ConnectionRefused", "ConnectError", "ConnectTimeout", "ConnectionTimeout", "PoolTimeout"),
    *("ClientConnector", "NewConnection", "gaierror"),
)
_LOST_REPLY_ERROR_NAMES = (
    *("Timeout", "Connection", "Disconnected", "BrokenPipe", "IncompleteRead", "ProtocolError", "Cancelled"),
    *("ReadError", "WriteError", "ClientOSError", "ClientPayloadError", "ChunkedEncoding", "EOFError"),
)
_REJECTION_ERROR_NAMES = {  # of a database or a mail server, or raised by a LangChain tool's author
    *("IntegrityError", "IntegrityConstraintViolationError", "DataError", "ProgrammingError", "SyntaxOrAccessError"),
    *("TransactionRollback", "TransactionRollbackError", "SMTPRecipientsRefused", "SMTPSenderRefused"),
    *("SMTPAuthenticationError", "ToolException"),
}
_REJECTION_PACKAGES = (
    *("sqlite3", "psycopg", "psycopg2", "asyncpg", "sqlalchemy", "pymysql", "MySQLdb", "django"),
    *("smtplib", "aiosmtplib", "langchain_core"),
)
_TRANSIENT_ADVICE = "This may pass, so trying again later can help."
_ADVICE_BY_STATUS = {
    401: "The service refused the credentials. Trying again won't help; tell the user.",
    403: "The service does not allow this. Trying again won't help; tell the user.",
    404: "There is no such thing. Trying again won't help; check the id or the address.",
    429: "The service is limiting requests. Trying again later can help.",
}


@dataclass(frozen=True)
class Failure:
    is_reply_lost: bool = False  # a request got no reply, so it may have taken effect or still may
    is_retryable: bool = False
    retry_after: float | None = None  # seconds, from the Retry-After header
    advice: str = "Trying the same call again is unlikely to help."
    is_uncertain: bool = False  # nothing shows that the call had no effect
    cause: str = ""


def _matches_class_name(error: BaseException, names: tuple[str, ...]) -> bool:
    return any(name in cls.__name__ for cls in type(error).__mro__ for name in names)


def _is_rejection(error: BaseException) -> bool:
    classes = type(error).__mro__
    return any(
        cls.__name__ in _REJECTION_ERROR_NAMES and cls.__module__.partition(".")[0] in _REJECTION_PACKAGES
        for cls in classes
    )


def _is_read_request(error: Any) -> bool:
    with suppress(RuntimeError):  # httpx raises it for a response that has no request
        request = getattr(error, "request_info", None) or getattr(getattr(error, "response", None), "request", None)
        return getattr(request, "method", None) in ("GET", "HEAD")
    return False


def _iter_attempts(error: BaseException, max_depth: int = 30) -> Iterator[list[BaseException]]:
    """Yield the exception chain of each failed attempt that led to `error`, outermost exception first."""
    chain = [error]
    while len(chain) < max_depth and (cause := _get_wrapped_error(chain[-1])):
        chain.append(cause)
    yield chain
    related_errors = [*getattr(chain[-1], "exceptions", ()), *filter(None, [chain[-1].__context__])]
    for related_error in related_errors[:20] if max_depth > len(chain) else ():
        yield from _iter_attempts(related_error, min(max_depth - len(chain), 8 if len(related_errors) == 1 else 3))


def _get_wrapped_error(error: BaseException) -> BaseException | None:
    """Return the exception that `error` wraps. `__context__` is excluded: it may be an earlier attempt's failure."""
    inner_errors = [
        value for value in (*error.args, getattr(error, "reason", None)) if isinstance(value, BaseException)
    ]
    return error.__cause__ or (inner_errors[0] if inner_errors else None)


def get_http_status(error: Any) -> int | None:
    """Return the error status that an HTTP client's exception carries, if any."""
    for source in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            if isinstance(value := getattr(source, name, None), int) and 400 <= value < 600:
                return value
    return None


def classify_status(status: int, retry_after: Any = None) -> Failure:
    is_transient = status in (408, 425, 429) or (status >= 500 and status != 501)
    advice = _ADVICE_BY_STATUS.get(status) or (
        _TRANSIENT_ADVICE if is_transient else "The request was refused. Change it before trying again."
    )
    is_uncertain = status >= 500 and status not in (501, 503)
    return Failure(
        status in (502, 504), is_transient, parse_retry_after(retry_after), f"HTTP {status}. {advice}", is_uncertain
    )


def _classify_chain(chain: list[BaseException]) -> Failure | None:
    for error in chain:
        if status := get_http_status(error):
            headers = getattr(getattr(error, "response", error), "headers", None)
            failure = classify_status(status, headers.get("Retry-After") if hasattr(headers, "get") else None)  # type: ignore[union-attr]
            # A rejected read does not rule out an earlier write by the same call.
            return replace(failure, is_uncertain=True) if _is_read_request(error) else failure
    is_connect_error = any(_matches_class_name(error, _CONNECT_ERROR_NAMES) for error in chain)
    if is_connect_error or any(_matches_class_name(error, _LOST_REPLY_ERROR_NAMES) for error in chain):
        return Failure(not is_connect_error, True, None, _TRANSIENT_ADVICE, not is_connect_error)
    return Failure() if any(map(_is_rejection, chain)) else None


def classify_error(error: BaseException) -> Failure:
    """Classify `error`. The latest attempt determines the advice, and a lost reply in any sets `is_reply_lost`."""
    classifications = list(map(_classify_chain, _iter_attempts(error)))
    failures = list(filter(None, classifications))
    latest, is_reply_lost = failures[0] if failures else Failure(), any(failure.is_reply_lost for failure in failures)
    is_uncertain = any(failure.is_uncertain for failure in failures)
    if _matches_class_name(error, ("GraphInterrupt",)):
        return Failure(
            advice="A tool can't call interrupt(). It asks through confirm=True, or the model uses ask_user."
        )
    if isinstance(error, ToolError):  # the tool's author wrote the message, so add no advice
        return Failure(is_reply_lost, error.passing, latest.retry_after, "", is_uncertain)
    return Failure(
        is_reply_lost,
        latest.is_retryable,
        latest.retry_after,
        latest.advice,
        is_uncertain or classifications[0] is None,
    )
