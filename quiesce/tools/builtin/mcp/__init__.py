"""Exposes the tools of MCP servers."""

import asyncio
import functools
import json
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from quiesce.errors import ToolError, describe_error, require_extra
from quiesce.events import ToolResult
from quiesce.settings.base import validate_settings
from quiesce.settings.skills import Environment, McpSettings
from quiesce.tools.builtin.mcp.connection import Connection
from quiesce.tools.call import Call
from quiesce.tools.definition import Tool, ToolSource
from quiesce.tools.schemas import RemoteTool
from quiesce.utils.text import suggest_name, truncate

RETRY_SECONDS = 30  # after a failed tool listing, runs skip the server for this long
MAX_PAGES = 100


def _format_content_part(part: Any) -> str:
    resource = getattr(part, "resource", part)
    if isinstance(text := getattr(resource, "text", None), str):
        return text
    if part.type == "resource_link":
        return f"{part.name}: {part.uri}"
    return f"[{resource.mime_type or part.type}, which is not shown]"


def _to_tool_result(reply: Any) -> ToolResult:
    text, data = "\n".join(map(_format_content_part, reply.content)), reply.structured_content
    if reply.is_error:
        return ToolResult("error", message=text or "The server reported an error.")
    if isinstance(data, dict) and list(data) == ["result"]:  # servers wrap non-object values in this key
        return ToolResult("ok", data["result"])
    with suppress(ValueError, RecursionError):
        if data and json.loads(text) == data:
            return ToolResult("ok", data)
    is_duplicate = isinstance(data, dict) and list(data.values()) == [text]
    return ToolResult("ok", {"text": text, "data": data} if text and data and not is_duplicate else text or data)


class McpToolSource(ToolSource):
    def __init__(self, name: str, settings: McpSettings) -> None:
        require_extra("mcp", "mcp", f"The MCP server {name!r}")
        environment = Environment(f"The MCP server {name!r}")
        flags = ["", *settings.args]
        self._settings = settings.model_copy(
            update={
                **environment.expand_variables(settings.model_dump(include={"command", "url"})),
                "args": [
                    environment.expand_variables(arg, flag * flag.startswith("-"))
                    for flag, arg in zip(flags, settings.args, strict=False)
                ],
                "env": environment.expand_variables(settings.env),
                "headers": environment.expand_variables(settings.headers, is_request_value=True),
            }
        )
        self.name, self.secrets = name, environment.secrets
        self._connections: list[Connection] = []  # the last is current; the others are closing
        self._lock = threading.Lock()
        self._cached_failure = (0.0, "")

    async def _connect(self) -> Connection:
        with self._lock:
            if not self._connections or not self._connections[-1].is_usable:
                closing = [connection for connection in self._connections if not connection.closed.done()]
                self._connections = [*closing, Connection(self._settings)]
            connection = self._connections[-1]
        if not (connection.opened.done() and connection.opened.result()) and not await asyncio.wrap_future(
            connection.opened
        ):
            raise ToolError(f"The MCP server {self.name!r} can't be reached. {connection.failure_reason}".strip())
        return connection

    async def _send_request[T](self, request: Callable[[Any], Awaitable[T]], *, can_retry: bool = True) -> T:
        connection = await self._connect()
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        try:
            return await connection.send_request(request)
        except SessionNotFoundError, ConnectionRefusedError:  # the request did not run
            connection.close()
            if can_retry:
                return await self._send_request(request, can_retry=False)
            raise ToolError(f"The MCP server {self.name!r} keeps dropping its session.") from None
        except (ConnectionClosedError, ConnectionAbortedError) as error:
            if self._settings.url and isinstance(error, ConnectionClosedError):  # other requests are not affected
                reason = f"MCP server {self.name!r} did not answer: {error.message}."
                if error.message.endswith("request failed: ConnectError"):
                    raise ToolError(f"The {reason}", passing=True) from None
                raise ConnectionAbortedError(f"the {reason}") from None
            connection.close()
            await asyncio.wait([asyncio.wrap_future(connection.closed)], timeout=1)
            raise ConnectionAbortedError(
                f"the MCP server {self.name!r} ended the connection. {connection.failure_reason}"
            ) from None
        except MCPError as error:
            raise ToolError(f"The MCP server {self.name!r} refused: {error.message}") from None

    async def _call_tool(self, name: str, call: Call) -> ToolResult:
        return _to_tool_result(await self._send_request(lambda client: client.call_tool(name, call.args)))

    async def _fetch_tool_definitions(self) -> list[Any]:
        definitions, cursor = [], None
        for _ in range(MAX_PAGES):
            page = await self._send_request(
                functools.partial(lambda page_cursor, client: client.list_tools(cursor=page_cursor), cursor)
            )
            definitions += page.tools
            if not (cursor := page.next_cursor):
                break
        return definitions

    async def list_tools(self) -> list[Tool[..., Any]]:
        settings = self._settings
        if time.monotonic() < self._cached_failure[0]:
            raise ToolError(self._cached_failure[1])
        try:
            async with asyncio.timeout(2 * settings.timeout):
                definitions = {definition.name: definition for definition in await self._fetch_tool_definitions()}
            for name in {*(settings.tools or ()), *(settings.read_only or ())} - definitions.keys():
                raise ToolError(f"The MCP server {self.name!r} has no tool {name!r}. {suggest_name(name, definitions)}")
        except Exception as error:
            reason = (
                str(error)
                if isinstance(error, ToolError)
                else f"The MCP server {self.name!r} gave no tools: {describe_error(error)}."
            )
            self._cached_failure = time.monotonic() + RETRY_SECONDS, reason
            raise ToolError(reason) from None
        return [
            self._create_tool(definitions[name]) for name in (definitions if settings.tools is None else settings.tools)
        ]

    def _create_tool(self, definition: Any) -> Tool[..., Any]:
        read_only_hint = bool(definition.annotations and definition.annotations.read_only_hint)
        read_only = read_only_hint if self._settings.read_only is None else definition.name in self._settings.read_only
        schema = {"type": "object", **definition.input_schema}
        if not schema.get("properties"):  # providers require this key; without it, any argument is allowed
            schema = {"additionalProperties": "properties" not in schema, **schema, "properties": {}}
        remote_tool = RemoteTool(
            functools.partial(self._call_tool, definition.name),
            schema,
            name=f"{self.name}_{definition.name}",
            description=truncate(definition.description or definition.title or "", 2000),
            read_only=read_only,
            confirm=None if read_only else True,
            untrusted=True,
            timeout=self._settings.timeout,
            origin=lambda args: f"mcp:{self.name}",
        )
        remote_tool.fill_defaults = False
        return remote_tool

    def close(self) -> None:
        with self._lock:
            connections, self._connections = self._connections, []
        for connection in connections:
            connection.close()
        for connection in connections:
            with suppress(TimeoutError):
                connection.closed.result(timeout=10)


def mcp_servers(servers: Mapping[str, Any]) -> list[ToolSource]:
    """Create tool sources for MCP servers, to pass in `Agent(tools=...)`. A server is connected on first use.

    Args:
        servers: The settings of each server by name, or a mapping that has them under the key `mcpServers`.

    Returns:
        One tool source for each server that is not `disabled`.

    Raises:
        ConfigError: If a setting is invalid or refers to an unset environment variable, or if the `mcp` extra is
            not installed.
    """
    entries = servers.get("mcpServers", servers)
    settings = {name: validate_settings(McpSettings, entry, f"mcpServers.{name}") for name, entry in entries.items()}
    return [McpToolSource(name, entry) for name, entry in settings.items() if not entry.disabled]
