"""Web search without an API key, run in a worker process."""

from ddgs import DDGS
from ddgs.exceptions import DDGSException

from quiesce.errors import ToolError
from quiesce.utils.text import to_one_line

_TIME_RANGE_ENGINES = "brave,duckduckgo,google,startpage,yahoo"  # the library's other engines ignore a time range


def search(query: str, time_range: str | None, limit: int, region: str | None) -> list[dict[str, str]]:
    region = region or ("cn-zh" if any("\u3400" <= character <= "\u9fff" for character in query) else "us-en")
    time_options = {"timelimit": time_range[0], "backend": _TIME_RANGE_ENGINES} if time_range else {}
    try:
        results = DDGS().text(query, region=region, max_results=limit, **time_options)
    except DDGSException as error:  # ddgs does not distinguish empty results from a rejected request
        raise ToolError(
            f"The search gave nothing ({to_one_line(str(error), 200)}). The engines may be limiting requests."
        ) from None
    return [{"title": result["title"], "url": result["href"], "content": result["body"]} for result in results]
