"""A chat model for OpenAI-compatible endpoints, implemented directly on aiohttp."""

import asyncio
import ssl
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
from langchain_core.messages import BaseMessage
from pydantic import PrivateAttr
from yarl import URL

from quiesce.errors import ConfigError, ModelError
from quiesce.models import openai_format, stream_reader
from quiesce.models.base import StreamingModel
from quiesce.models.http_errors import create_http_error, find_rejected_field, get_error_status
from quiesce.models.replies import Chunk
from quiesce.settings import ModelSettings
from quiesce.utils import http
from quiesce.utils.concurrency import run_in_thread

DEFAULT_BASE_URL = "https://api.openai.com/v1"


@dataclass
class _SessionPool:
    reference_count: int = 0
    client: aiohttp.ClientSession | None = None


class _EndpointClient:
    """The HTTP client and detected capabilities of one endpoint.

    It is separate from `ChatEndpoint` because Pydantic's private attributes are slow to read.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._ssl_context: ssl.SSLContext | None = None
        # Request fields that the endpoint rejects, and "reasoning" if it requires `reasoning_content`.
        self._compatibility_flags: set[str] = set()
        self._pools: dict[asyncio.AbstractEventLoop, _SessionPool] = {}
        try:
            base = URL((self.settings.base_url or DEFAULT_BASE_URL).strip())
        except ValueError:
            base = URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise ConfigError("`base_url` (OPENAI_BASE_URL) must be a URL, such as http://localhost:8000/v1.")
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base.with_path(f"{path}/chat/completions").with_query(base.query)
        self._headers = {"Content-Type": "application/json"}
        if key := self.settings.api_key and self.settings.api_key.get_secret_value().strip():
            if not key.isascii() or not key.isprintable():
                raise ConfigError("The API key (OPENAI_API_KEY) contains an invalid character: use printable ASCII.")
            self._headers["Authorization"] = f"Bearer {key}"
        elif not self.settings.base_url:
            raise ConfigError(
                f"The model {self.settings.name!r} has no endpoint. Set OPENAI_API_KEY for OpenAI, or "
                "OPENAI_BASE_URL for another provider."
            )
        self._proxy = http.get_proxy(base)

    def acquire_pool(self) -> None:
        self._pools.setdefault(asyncio.get_running_loop(), _SessionPool()).reference_count += 1

    async def release_pool(self) -> None:
        pool = self._pools[loop := asyncio.get_running_loop()]
        pool.reference_count -= 1
        if not pool.reference_count:
            del self._pools[loop]
            if pool.client is not None:
                await pool.client.close()

    def _get_session(self) -> aiohttp.ClientSession:
        pool = self._pools[asyncio.get_running_loop()]
        pool.client = pool.client or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        )
        return pool.client

    def _build_body(self, messages: list[BaseMessage], options: dict[str, Any]) -> dict[str, Any]:
        settings, flags, options = self.settings, self._compatibility_flags, dict(options)
        options.pop("aside", None)
        schema = options.pop("schema", None)
        body = {
            "model": settings.name,
            "messages": openai_format.encode_messages(
                messages, str(settings.name), requires_reasoning="reasoning" in flags
            ),
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": settings.temperature,
            "max_completion_tokens" if "max_tokens" in flags else "max_tokens": settings.max_tokens,
            "response_format": schema and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
            **settings.extra_body,
            **options,
        }
        return {name: value for name, value in body.items() if value is not None and name not in flags}

    async def _send_body(self, body: dict[str, Any]) -> aiohttp.ClientResponse:
        request_options: dict[str, Any] = {
            "proxy": self._proxy,
            "ssl": self._ssl_context or True,
            "allow_redirects": False,
        }
        return await self._get_session().post(
            self._url, data=orjson.dumps(body), headers=self._headers, **request_options
        )

    async def _post_messages(
        self, messages: list[BaseMessage], options: dict[str, Any], origin: str
    ) -> aiohttp.ClientResponse:
        """Send the request. A field that the endpoint rejects is dropped or renamed in all later requests."""
        if self._url.scheme == "https" and self._ssl_context is None:
            self._ssl_context = await run_in_thread(http.get_ssl_context)
        while True:
            body, requires_reasoning = self._build_body(messages, options), "reasoning" in self._compatibility_flags
            try:
                response = await self._send_body(body)
            except aiohttp.ServerDisconnectedError:  # the server closed an idle connection as it was reused
                response = await self._send_body(body)
            if response.status == 200:
                return response
            async with response:
                error_body = await _read_body_prefix(response)
            if name := find_rejected_field(response.status, error_body, body):
                self._compatibility_flags.add(name)
            elif response.status == 400 and b"reasoning_content" in error_body and not requires_reasoning:
                self._compatibility_flags.add("reasoning")
            else:
                retry_after = response.headers.get("Retry-After")
                raise create_http_error(
                    response.status, error_body, where=origin, model=str(self.settings.name), retry_after=retry_after
                )

    async def stream_chunks(self, messages: list[BaseMessage], **options: Any) -> AsyncGenerator[Chunk]:
        origin = str(self._url.origin())
        decoder = openai_format.StreamDecoder({tool["function"]["name"] for tool in options.get("tools", ())})
        self.acquire_pool()
        try:
            async with (
                await self._post_messages(messages, options, origin) as response,
                aclosing(self._read_chunks(response, decoder, origin)) as chunks,
            ):
                async for chunk in chunks:
                    yield chunk
        except aiohttp.ClientSSLError as error:
            hint = "Set SSL_CERT_FILE to its authority's certificate, or check the address (OPENAI_BASE_URL)"
            raise ModelError(
                f"Can't connect securely to {origin}: {error.__cause__}. {hint}.", outage="rejected"
            ) from None
        except aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError:
            hint = "Check HTTPS_PROXY, HTTP_PROXY and ALL_PROXY, or list the host in NO_PROXY"
            raise ModelError(f"Can't reach {origin} through the proxy. {hint}.", passing=True) from None
        except aiohttp.ClientConnectorError as error:
            raise ModelError(
                f"Can't connect to {origin}: {error.os_error.strerror or error}. Start the model's server, or "
                "check the address (OPENAI_BASE_URL).",
                passing=True,
                retry_after=0.2,
            ) from None
        except aiohttp.ClientError as error:
            cause = type(error).__name__
            raise ModelError(f"The connection to {origin} broke ({cause}). Try again.", passing=True) from None
        finally:
            await self.release_pool()

    async def _read_chunks(
        self, response: aiohttp.ClientResponse, decoder: openai_format.StreamDecoder, origin: str
    ) -> Any:
        """Yield one chunk per socket read, regardless of the number of events in it."""
        name = str(self.settings.name)
        non_sse_lines: list[bytes] = []  # a server may ignore `stream`, and send one JSON document
        is_done = has_streamed = False

        def decode_event(data: bytes) -> None:
            try:
                event = orjson.loads(data)
                event = event[0] if type(event) is list else event
                if event.get("error"):
                    raise create_http_error(get_error_status(event), event, where=origin, model=name)
                decoder.feed(event)
            except ValueError, AttributeError, TypeError, LookupError:
                raise ModelError(
                    f"{origin} did not answer in the chat-completions format. Check the address "
                    "(OPENAI_BASE_URL), which usually ends in /v1.",
                    passing=has_streamed,
                    outage="transient",  # such as a proxy's maintenance page
                ) from None

        async with aclosing(stream_reader.read_line_batches(response)) as batches:
            async for lines in batches:
                for line in lines:
                    if not line.startswith(b"data:"):
                        non_sse_lines += [] if has_streamed or line.startswith(b":") else [line]
                    elif (data := line[5:].strip()) == b"[DONE]":
                        is_done = True
                    elif data:
                        has_streamed = True
                        decode_event(data)
                if is_done:
                    break
                if not decoder.finish_reason and (chunk := decoder.take_chunk()):
                    yield chunk
        if is_done and not response.content.at_eof():
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(0.05):  # drain the body so that the connection is reusable
                    await response.content.readany()
        if not has_streamed and not is_done and any(map(bytes.strip, non_sse_lines)):
            decode_event(b"\n".join(non_sse_lines))
        elif not decoder.finish_reason and not is_done:
            raise ModelError(f"The reply from {origin} ended early. Try again.", passing=True)
        yield decoder.build_final_chunk(name, self.settings.max_tokens)


class ChatEndpoint(StreamingModel):
    settings: ModelSettings
    _endpoint_client: _EndpointClient = PrivateAttr()

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._endpoint_client = _EndpointClient(self.settings)

    @property
    def _llm_type(self) -> str:
        return "quiesce-endpoint"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model": self.settings.name}

    def acquire_pool(self) -> None:
        self._endpoint_client.acquire_pool()

    async def release_pool(self) -> None:
        await self._endpoint_client.release_pool()

    def stream_chunks(self, messages: list[BaseMessage], **options: Any) -> AsyncGenerator[Chunk]:
        return self._endpoint_client.stream_chunks(messages, **options)


async def _read_body_prefix(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(20_000)
    except asyncio.IncompleteReadError as error:
        return error.partial
