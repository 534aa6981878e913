"""`fetch_webpage`: downloads a page and converts it to Markdown."""

import asyncio
import socket
from collections.abc import Collection
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from quiesce.errors import ToolError
from quiesce.retrieval.parsers.pool import PAGE_SECONDS, parser_pool
from quiesce.tools.builtin import http_client
from quiesce.tools.builtin.addresses import is_allowed_address, is_public_address
from quiesce.tools.call import Call
from quiesce.tools.decorator import tool
from quiesce.tools.definition import Tool
from quiesce.utils.failures import classify_error, classify_status
from quiesce.utils.http import parse_url

MAX_PAGE_BYTES = 5_000_000  # a PDF may be larger
MAX_REDIRECTS = 10
_HEADERS = {"Accept": "text/html,text/*;q=0.9,application/json;q=0.9,*/*;q=0.5"}


class _PinnedResolver(AbstractResolver):
    """Resolves only to addresses that `validate_url` accepted, which prevents DNS rebinding."""

    def __init__(self, allow_hosts: Collection[str]) -> None:
        self._allow_hosts = allow_hosts
        self._validated_addresses: list[ResolveResult] = []
        self.is_public = True  # whether all URLs validated so far are public

    async def validate_url(self, url: URL) -> None:
        host, port = url.raw_host, url.port
        if url.scheme not in ("http", "https") or not host or not port:
            raise ToolError("Only http and https addresses can be fetched.")
        try:
            address_infos = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError, UnicodeError:
            raise ToolError(f"There is no host named {host}.") from None
        if not all(is_allowed_address(host, port, str(address[0]), self._allow_hosts) for *_, address in address_infos):
            raise ToolError(f"{host} is a private or local address. It is refused unless listed in allow_hosts.")
        self.is_public &= url.user is None and all(is_public_address(str(address[0])) for *_, address in address_infos)
        self._validated_addresses = [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=family, proto=proto, flags=0)
            for family, _, proto, _, address in address_infos
        ]

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        return self._validated_addresses

    async def close(self) -> None:
        pass


async def _download_page(url: URL, resolver: _PinnedResolver) -> tuple[str, str, bytes]:
    async with await http_client.create_client(resolver=resolver, use_dns_cache=False) as client:
        for _ in range(MAX_REDIRECTS + 1):
            await resolver.validate_url(url)
            parser_pool.warm_up()
            async with client.get(url, headers=_HEADERS, allow_redirects=False) as response:
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status >= 400:
                    failure = classify_status(response.status)
                    raise ToolError(f"{url.host} answered {failure.advice}", passing=failure.is_retryable)
                content_type = response.headers.get("Content-Type", "")
                limit = (
                    MAX_PAGE_BYTES
                    if content_type.startswith("text/") or "json" in content_type
                    else http_client.MAX_BYTES
                )
                return str(url), content_type, await http_client.read_body(response, limit)
    raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times.")


def web_fetcher(allow_hosts: Collection[str] = (), *, cache: float = 0) -> Tool[..., Any]:
    """Create a `fetch_webpage` tool. It rejects private and local addresses that are not in `allow_hosts`.

    Args:
        allow_hosts: The private hosts to allow, each as a name, `name:port` or a network in CIDR notation.
        cache: Seconds for which to cache a page. 0 disables caching.

    Returns:
        The tool.

    Raises:
        ConfigError: If `cache` is not a non-negative number.
    """
    hosts = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)

    @tool(read_only=True, untrusted=True, public=True, cache=cache)
    async def fetch_webpage(url: str, call: Call) -> dict[str, str]:
        """Read a web page."""
        resolver = _PinnedResolver(hosts)
        try:
            fetched = await _download_page(parse_url(url), resolver)
        except (aiohttp.ClientError, ValueError) as error:
            raise ToolError(f"Can't fetch the page: {error}", passing=classify_error(error).is_retryable) from None
        finally:
            call.public = resolver.is_public
        try:
            page: dict[str, str] = await parser_pool.call("parse_page", *fetched, seconds=PAGE_SECONDS)
        except ToolError as error:
            raise ToolError(f"Can't read the page. {error}") from None
        return page

    return fetch_webpage


fetch_webpage = web_fetcher()
