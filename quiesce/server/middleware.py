"""ASGI middleware that validates each request's host, origin, token and body size before routing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quiesce.server.errors import HttpError, create_error_response
from quiesce.server.service.service import Service
from quiesce.server.tokens import TokenRegistry
from quiesce.tools.builtin.files import MAX_BYTES

MAX_JSON_BYTES = 8_000_000  # fits the longest message with every character escaped
MAX_JSON_VALUES = 100_000  # parsing more values would block the event loop
_PRIORITY_PATH_SUFFIXES = ("/health", "/cancel")
_PUBLIC_PATHS = ("/", "", "/health", "/docs", "/openapi.json")
_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]

log = logging.getLogger("quiesce.http")


def _parse_hostname(host: str) -> str:
    try:
        return (urlsplit(f"//{host.partition('://')[2] or host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_ip_address(name: str) -> bool:
    try:
        return bool(ip_address(name))
    except ValueError:
        return False


class AccessMiddleware:
    def __init__(
        self, app: ASGIApp, service: Service, tokens: TokenRegistry, start_service: Callable[[], Awaitable[None]]
    ) -> None:
        self._app, self._service, self._tokens, self._start_service = app, service, tokens, start_service
        self._hosts = {"localhost", *map(_parse_hostname, service.settings.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status = time.monotonic(), 0
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message.get("headers", ()), *_SECURITY_HEADERS]
            await send(message)

        try:
            await self._app(scope, await self._admit_request(scope, path, receive), send_with_headers)
        except Exception as error:
            response = create_error_response(error, self._service)
            if not status:
                await response(scope, receive, send_with_headers)
        if path != "/health" and log.isEnabledFor(logging.INFO):
            # The route template, since the path may contain a filename.
            route = getattr(scope.get("route"), "path", None)
            fields = {
                "method": scope["method"],
                "route": route,
                "status": status,
                **scope.get("state", {}).get("log_fields", {}),
            }
            log.info("request", extra={"fields": fields | {"seconds": round(time.monotonic() - start_time, 4)}})
        return None

    async def _admit_request(self, scope: Scope, path: str, receive: Receive) -> Receive:
        """Validate and authenticate the request, and return a `receive` callable that replays its buffered body."""
        headers = Headers(scope=scope)
        self._check_host_and_origin(headers)
        await self._start_service()
        if not path.endswith(_PRIORITY_PATH_SUFFIXES):
            async with self._service.request_semaphore:
                await asyncio.sleep(0)
        if path in _PUBLIC_PATHS or path.startswith("/console/"):
            return receive
        if (user_id := await self._tokens.get_user(headers.get("authorization", ""))) is None:
            cause = "That token is not known." if "authorization" in headers else "The bearer token is missing."
            raise HttpError(401, f"{cause} Set `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})
        scope["state"] = {**scope.get("state", {}), "log_fields": {"user_id": user_id}}
        if self._service.store.db.connection.is_down and path != "/metrics":
            raise HttpError(503, "The database is unreachable. See the Retry-After header.", {"Retry-After": "2"})
        if self._service.is_stopping and scope["method"] != "GET":
            raise HttpError(503, "This server is stopping. See the Retry-After header.", {"Retry-After": "1"})
        if scope["method"] not in ("POST", "PUT"):
            return receive
        is_file = path.startswith("/files/")
        body = await _read_body(headers, receive, MAX_BYTES if is_file else MAX_JSON_BYTES)
        if not is_file:  # ignore Content-Type, because `curl -d` sends a form type
            _check_json_value_count(body)
            other_headers = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
            scope["headers"] = [*other_headers, (b"content-type", b"application/json")]
        buffered_messages: list[Message] = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        return replay_body

    def _check_host_and_origin(self, headers: Headers) -> None:
        """Reject an unknown Host or Origin. An IP address is allowed as Host, as DNS rebinding needs a hostname."""
        host = headers.get("host", "")
        if (name := _parse_hostname(host)) not in self._hosts and not _is_ip_address(name):
            raise HttpError(400, "The Host header is not allowed. Add the hostname to service.hosts.")
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host and origin not in self._service.settings.origins:
            raise HttpError(403, "The Origin header is not allowed. Add the origin to service.origins.")


async def _read_body(headers: Headers, receive: Receive, max_bytes: int) -> bytes:
    """Read the request body. Raise a 413 `HttpError` if it exceeds `max_bytes`."""
    chunks, size, content_length = [], 0, headers.get("content-length", "")
    is_within_limit = not (content_length.isdigit() and (len(content_length) > 12 or int(content_length) > max_bytes))
    while is_within_limit:
        if (message := await receive())["type"] != "http.request":
            raise HttpError(400, "The client disconnected before the request body was complete.")
        chunks.append(message.get("body", b""))
        if (size := size + len(chunks[-1])) > max_bytes:
            break
        if not message.get("more_body"):
            return b"".join(chunks)
    raise HttpError(413, f"The request body exceeds {max_bytes:,} bytes.")


def _check_json_value_count(body: bytes) -> None:
    """Raise a 413 `HttpError` if `body` has more than `MAX_JSON_VALUES` structural characters outside strings.

    String literals are stripped only if a fast count over the entire body exceeds the limit.
    """
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, (b"{", b"[", b","))) > MAX_JSON_VALUES:
        parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_JSON_VALUES)
        if sum(map(b"".join(parts[::2]).count, (b"{", b"[", b","))) > MAX_JSON_VALUES:
            raise HttpError(413, f"The JSON body contains more than {MAX_JSON_VALUES:,} values.")
