"""HTTP client helpers with a response size limit."""

from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from quiesce.errors import ConfigError, ToolError
from quiesce.utils import http
from quiesce.utils.concurrency import run_in_thread

MAX_BYTES = 20_000_000
USER_AGENT_HEADER = {"User-Agent": "Mozilla/5.0 (compatible; Quiesce)"}


async def read_body(response: aiohttp.ClientResponse, limit: int = MAX_BYTES) -> bytes:
    """Read the body of `response`. Raise `ToolError` if its decompressed size exceeds `limit` bytes."""
    body = bytearray()
    if (response.content_length or 0) <= limit or response.method == "HEAD":
        async for data in response.content.iter_chunked(1 << 16):
            body += data
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise ToolError(f"The reply is over {limit:,} bytes.")


async def create_client(**connector_options: Any) -> aiohttp.ClientSession:
    """Create a session for a single call, so that no state is shared between users and no connection stays open.

    The session has no timeout; the tool's timeout applies.
    """
    ssl_context = await run_in_thread(http.get_ssl_context)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl_context, **connector_options),
        headers=USER_AGENT_HEADER,
        timeout=aiohttp.ClientTimeout(),
    )
    session._retry_connection = False  # otherwise aiohttp resends a PUT or DELETE whose response is lost
    return session


def parse_base_url(text: str, setting_name: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text.strip())).scheme in ("http", "https") and url.host and not url.query_string:
            return url
    raise ConfigError(f"{setting_name}: the address must start with http:// or https://, and have no query.")
