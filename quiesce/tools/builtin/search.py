"""`web_search`, backed by the ddgs library, a SearXNG instance or Tavily."""

from typing import Annotated, Any, Literal

import aiohttp
from pydantic import Field
from pydantic_core import from_json
from yarl import URL

from quiesce.errors import ToolError, require_extra
from quiesce.settings.base import validate_settings
from quiesce.settings.skills import Environment, SearchSettings
from quiesce.tools.builtin import http_client
from quiesce.tools.decorator import tool
from quiesce.tools.definition import Tool
from quiesce.utils.failures import classify_error, classify_status
from quiesce.utils.http import get_proxy
from quiesce.utils.process_pool import ProcessPool
from quiesce.utils.text import to_one_line

TAVILY_URL = "https://api.tavily.com"
TimeRange = Literal["day", "week", "month", "year"]

_search_pool = ProcessPool(
    "quiesce.tools.builtin.search_worker", max_workers=2, idle_seconds=60
)  # ddgs requests cannot be cancelled in-process


async def _request_results(provider_name: str, method: str, url: URL, **request_options: Any) -> dict[str, Any]:
    try:
        async with (
            await http_client.create_client() as client,
            client.request(method, url, proxy=get_proxy(url), allow_redirects=False, **request_options) as response,
        ):
            status, body = response.status, await http_client.read_body(response)
    except aiohttp.ClientError as error:
        raise ToolError(f"Can't reach {provider_name}: {error}", passing=classify_error(error).is_retryable) from None
    if status == 403 and provider_name == "SearXNG":
        raise ToolError("SearXNG refused the search. Its settings.yml must list json under search.formats.")
    if status in (432, 433):
        raise ToolError(f"The {provider_name} account has reached its limit. Tell the user.")
    if status != 200:
        raise ToolError(
            f"{provider_name} answered {(failure := classify_status(status)).advice}", passing=failure.is_retryable
        )
    try:
        match from_json(body):
            case {"results": list()} as reply:
                return dict(reply)
    except ValueError:
        pass
    raise ToolError(f"The reply holds no search results. Is {url.origin()} a {provider_name} server?")


async def _search_searxng(url: URL, region: str | None, query: str, time_range: TimeRange | None) -> list[Any]:
    words = [word.lstrip("!") for word in query.split()]  # a "!" prefix would let the query select an engine
    parameters = {"q": " ".join(words), "format": "json", "time_range": time_range, "language": region}
    reply = await _request_results(
        "SearXNG", "GET", url, params={name: value for name, value in parameters.items() if value}
    )
    if not reply["results"] and reply.get("unresponsive_engines"):
        raise ToolError(
            f"Nothing was found, and some engines failed: {to_one_line(str(reply['unresponsive_engines']), 300)}"
        )
    return list(reply["results"])


def _format_result(result: dict[str, Any]) -> dict[str, str]:
    date = result.get("publishedDate") or result.get("published_date")
    return {
        "title": to_one_line(str(result.get("title") or ""), 200),
        "url": str(result["url"]),
        "snippet": to_one_line(str(result.get("content") or ""), 400),
        **({"date": to_one_line(str(date), 40)} if date else {}),
    }


def web_searcher(**settings: Any) -> Tool[..., Any]:
    """Create a `web_search` tool.

    Args:
        **settings: The settings of `tools.web_search`: `provider`, `url`, `api_key`, `region` and `cache`.

    Returns:
        The tool.

    Raises:
        ConfigError: If a setting is invalid or refers to an unset environment variable, or if the `ddgs` provider
            is selected and the `search` extra is not installed.
    """
    validated, environment = validate_settings(SearchSettings, settings, "web_search"), Environment("web_search")
    if validated.provider == "ddgs":
        require_extra("search", "ddgs", "web_search without SearXNG or Tavily")
    api_key = environment.expand_variables(validated.api_key, "api_key") if validated.provider == "tavily" else ""
    url = (
        http_client.parse_base_url(
            environment.expand_variables(validated.url or TAVILY_URL).rstrip("/").removesuffix("/search"), "web_search"
        )
        / "search"
    )

    @tool(read_only=True, untrusted=True, public=True, confirm=False, cache=validated.cache)
    async def web_search(
        query: Annotated[str, Field(min_length=1, max_length=400)],
        time_range: TimeRange | None = None,
        max_results: Annotated[int, Field(ge=1, le=20)] = 5,
    ) -> list[dict[str, str]]:
        """Search the web. With a time_range, only pages of the last day, week, month or year."""
        if validated.provider == "searxng":
            results = await _search_searxng(url, validated.region, query, time_range)
        elif validated.provider == "tavily":
            body = {"query": query, "max_results": max_results, **({"time_range": time_range} if time_range else {})}
            results = (
                await _request_results("Tavily", "POST", url, json=body, headers={"Authorization": f"Bearer {api_key}"})
            )["results"]
        else:
            results = await _search_pool.call("search", query, time_range, max_results, validated.region, seconds=25)
        pages = {
            result["url"]: result
            for result in results
            if isinstance(result, dict) and str(result.get("url")).startswith("http")
        }
        return [_format_result(result) for result in pages.values()][:max_results]

    web_search.secrets = environment.secrets
    return web_search
