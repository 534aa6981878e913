"""Score `fetch_webpage` on saved pages served from loopback, using the data set's scoring script."""

import argparse
import asyncio
import gzip
import re
import runpy
import statistics
import tempfile
import time
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer

from quiesce import Agent
from quiesce.tools.builtin import web_fetcher

LINK_TARGET = re.compile(r"\]\((?:<[^>]*>|(?:[^()\s]|\([^()\s]*\))*)\)")


async def main(data_directory):
    scoring = runpy.run_path(str(data_directory / "score_pages.py"))

    async def serve_page(request):
        body = gzip.decompress((data_directory / request.match_info["file"]).read_bytes())
        has_original_encoding = "snippets" in request.path  # other sets are UTF-8, whatever charset they declare
        return web.Response(
            body=body, headers={"Content-Type": "text/html" + "; charset=utf-8" * (not has_original_encoding)}
        )

    app = web.Application()
    app.router.add_get("/{file:.*}", serve_page)
    with tempfile.TemporaryDirectory() as home:
        async with TestServer(app) as site, Agent(tools=[web_fetcher(["127.0.0.1"])], home=home) as agent:
            for name in ("pages", "pages_zh", "pages_snippets"):
                texts, durations_ms = {}, []
                for case in scoring["load"](data_directory / name / "cases.jsonl"):
                    start_time = time.perf_counter()
                    page = await agent.call("fetch_webpage", url=str(site.make_url(f"/{name}/{case['html']}")))
                    durations_ms.append(1000 * (time.perf_counter() - start_time))
                    texts[case["id"]] = LINK_TARGET.sub("]", page.data["markdown"]) if page.data else ""
                timing = f"median {statistics.median(durations_ms):.0f} ms, worst {max(durations_ms):.0f} ms"
                print(name, scoring["score"](data_directory / name, texts), timing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds score_pages.py and the three sets of pages")
    asyncio.run(main(parser.parse_args().folder))
