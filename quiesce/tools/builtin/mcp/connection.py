"""A connection to an MCP server. It runs on a dedicated thread, independent of any run or caller's event loop."""

import asyncio
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any, TextIO

from quiesce.errors import describe_error
from quiesce.settings.skills import McpSettings
from quiesce.utils import http
from quiesce.utils.child_process import build_command
from quiesce.utils.concurrency import start_thread
from quiesce.utils.text import to_one_line

PROBE_TIMEOUT_SECONDS = 0.8

logging.getLogger("mcp").addHandler(logging.NullHandler())  # errors are reported to the run instead


def _describe_root_cause(error: BaseException) -> str:
    return _describe_root_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else describe_error(error)


class Connection:
    def __init__(self, settings: McpSettings) -> None:
        self._settings = settings
        self._client: Any = None
        self._scope: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stderr_tail: deque[bytes] = deque(maxlen=8)  # may contain secrets, so it is not persisted
        self._stderr_closed = threading.Event()
        self._stderr: TextIO | None = None
        self._failure = ""
        self._in_flight_count = 0
        self.is_usable = True
        self.opened: Future[bool] = Future()
        self.opened.set_running_or_notify_cancel()
        self.closed = start_thread(self._run_event_loop)

    @property
    def failure_reason(self) -> str:
        """The error that ended the connection and the end of the server's stderr, where available."""
        stderr_text = " ".join(b"".join(self._stderr_tail.copy()).decode(errors="replace").split())[-300:]
        return " ".join(
            filter(
                None,
                [self._failure and f"{self._failure.rstrip('.')}.", stderr_text and f"It last said: {stderr_text}"],
            )
        )

    def _run_event_loop(self) -> None:
        try:
            asyncio.run(self._maintain_connection())
        except Exception as error:
            self._failure = to_one_line(_describe_root_cause(error), 300)
        finally:
            self.is_usable = False
            if self._settings.command:
                self._stderr_closed.wait(0.5)
            if not self.opened.done():
                self.opened.set_result(False)

    async def _maintain_connection(self) -> None:
        import anyio
        from mcp import Client

        self._loop = asyncio.get_running_loop()
        with anyio.move_on_after(self._settings.timeout) as self._scope:
            async with AsyncExitStack() as stack:
                if not self.is_usable:
                    return
                client = Client(await self._create_transport(stack), validate_tool_results=False, cache=None)
                self._client = await stack.enter_async_context(client)
                self._scope.deadline = math.inf
                if self._stderr is not None:  # so that the pipe reaches EOF when the server exits
                    self._stderr.close()
                self.opened.set_result(True)
                await anyio.sleep_forever()
        if not self.opened.done() and self.is_usable:
            self._failure = f"It did not answer within {self._settings.timeout:g} s"

    async def _create_transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        settings = self._settings
        if settings.url:

            async def record_auth_failure(response: httpx2.Response) -> None:  # the SDK discards the status
                if response.status_code in (401, 403):
                    self._stderr_tail.append(f"HTTP {response.status_code}; check its headers. ".encode())

            client = httpx2.AsyncClient(
                headers=settings.headers,
                timeout=None,
                verify=http.get_ssl_context(),
                event_hooks={"response": [record_auth_failure]},
            )
            await stack.enter_async_context(client)
            return streamable_http_client(settings.url, http_client=client, keep_open_on_network_error=True)
        read_descriptor, write_descriptor = os.pipe()
        start_thread(self._read_stderr, read_descriptor)
        command = [
            *build_command("quiesce.cancellation.supervisor:supervise_server", os.getpid()),
            str(settings.command),
            *settings.args,
        ]
        server = StdioServerParameters(command=command[0], args=command[1:], env=settings.env, cwd=settings.cwd)
        self._stderr = stack.enter_context(open(write_descriptor, "w"))  # noqa: SIM115
        return stdio_client(server, self._stderr)

    def _read_stderr(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            while data := pipe.read(1024):
                self._stderr_tail.append(data)
        self._stderr_closed.set()
        if self.opened.done():
            self.close()

    async def send_request[T](self, request: Callable[[Any], Awaitable[T]]) -> T:
        """Run `request` with the MCP client, forwarding cancellation to the server.

        Raises `ConnectionAbortedError` if the connection ends before the response arrives.
        """

        async def run_request() -> T:
            self._in_flight_count += 1
            try:
                return await request(self._client)
            except asyncio.CancelledError:
                if self._in_flight_count == 1 and self._settings.command and self.is_usable:
                    self._probe_task = asyncio.ensure_future(self._close_if_unresponsive())
                raise
            finally:
                self._in_flight_count -= 1

        assert self._loop
        try:
            reply = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine := run_request(), self._loop))
        except RuntimeError:  # the connection's event loop has just closed
            coroutine.close()
            raise ConnectionRefusedError(self.failure_reason) from None
        try:
            while not reply.done() and not self.closed.done():
                await asyncio.wait([reply], timeout=0.2)
        finally:
            reply.cancel()
        if reply.cancelled():
            raise ConnectionAbortedError(self.failure_reason)
        return reply.result()

    async def _close_if_unresponsive(self) -> None:
        """Close an unresponsive server, which would otherwise continue the cancelled call and block other requests."""
        with suppress(Exception):
            try:
                await asyncio.wait_for(self._client.list_tools(), PROBE_TIMEOUT_SECONDS)
            except TimeoutError:
                if not self._in_flight_count:
                    self.close()

    def close(self) -> None:
        """Start closing the connection, without blocking. Thread-safe."""
        self.is_usable = False
        if self._loop is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: self._scope.cancel())
