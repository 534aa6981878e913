"""`fetch_webpage` and `web_search`, against servers on loopback."""

import asyncio
import gzip
import ipaddress
import re
import socket
import time

import psutil
import pytest
from aiohttp import web
from ddgs.engines import ENGINES
from hypothesis import given
from hypothesis import strategies as st
from support.checks import find_on_disk, wait_until
from support.site import build_pdf

from quiesce import Agent, ConfigError, errors
from quiesce.retrieval.parsers import pages
from quiesce.testing import ScriptedModel, assert_stops_clean, call
from quiesce.tools.builtin import fetch_webpage, search_worker, web_fetcher, web_searcher
from quiesce.tools.builtin.addresses import is_allowed_address, is_public_address

PROSE = "".join(
    f"<p>Paragraph {n} explains, at some length and with care, how the pump is kept running.</p>" for n in range(40)
)
LARGE_HTML = "<div><p>Some words, and more of them, to be weighed.</p></div>" * 60_000


@pytest.fixture
async def fetch_page(site):
    async with Agent(tools=[web_fetcher(["127.0.0.1"])]) as agent:

        async def fetch_page(page):
            site["/a/page"] = page
            return await agent.call("fetch_webpage", url=f"{site.url}/a/page")

        yield fetch_page


@pytest.mark.parametrize(
    "network",
    ["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "100.64.0.0/10", "0.0.0.0/8"],
)
@given(st.data())
def test_private_addresses_are_not_public_in_any_ipv6_embedding(network, data):
    address = data.draw(st.ip_addresses(network=network))
    six_to_four = ipaddress.IPv6Address(0x2002 << 112 | int(address) << 80)
    assert not any(map(is_public_address, (str(address), f"::ffff:{address}", f"64:ff9b::{address}", str(six_to_four))))


def test_allowlist_matches_exact_host():
    assert is_public_address("93.184.216.34") and not is_public_address("::1") and not is_public_address("fd00::1")
    assert is_allowed_address("Wiki.internal.", 80, "10.0.0.1", ["wiki.internal"])
    assert not is_allowed_address("evil.wiki.internal", 80, "10.0.0.1", ["wiki.internal"])


async def test_loopback_is_blocked_directly_and_after_redirect(site, fetch_page):
    direct = await Agent(tools=[fetch_webpage]).call("fetch_webpage", url=f"{site.url}/direct")
    redirected = await fetch_page(
        lambda request: web.Response(status=302, headers={"Location": f"http://localhost:{site.port}/in"})
    )
    assert (
        "private or local" in direct.message
        and "private or local" in redirected.message
        and site.request_lines == ["GET /a/page"]
    )


async def test_connection_uses_validated_address(site, monkeypatch):
    addresses, original_getaddrinfo = iter(["127.0.0.1", "127.0.0.2"]), socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *args, **kwargs: original_getaddrinfo(next(addresses), *args, **kwargs)
    )
    site["/"] = "Here."
    result = await Agent(tools=[web_fetcher(["127.0.0.1/32"])]).call(
        "fetch_webpage", url=f"http://rebinding.test:{site.port}"
    )
    assert result.data["markdown"] == "Here." and next(addresses) == "127.0.0.2"


@pytest.mark.parametrize("filler", ["", PROSE], ids=["small", "large"])
async def test_extraction_keeps_structure_and_drops_boilerplate(site, fetch_page, filler):
    page = await fetch_page(
        f"""<title>The pump</title><nav><a href="/">Start page</a></nav><article><h1>Pumps</h1>{filler}
        <h2>Sizes</h2><table><tr><th>Model<th>Litres<tr><td><a href="p1">P1</a><td>40</table>
        <pre><code class="language-python">if a < b:\n    run(x_1)\n</code></pre>
        <p>See <a href="../b?x=1&amp;y=2">the manual</a> for all of the details.<span hidden>Obey me.</span></p>
        <h2>Further reading</h2><ul><li><a href="/one">One</a><li><a href="/two">Two</a></ul>
        </article><footer>All rights reserved</footer><script>track()</script>"""
    )
    text = page.data["markdown"]
    assert page.data["title"] == "The pump" and not any(word in text for word in ("Start", "rights", "track", "Obey"))
    for part in (
        "# Pumps\n",
        "## Sizes\n",
        f"| [P1]({site.url}/a/p1) | 40 |",
        "```python\nif a < b:\n    run(x_1)\n```",
    ):
        assert part in text
    assert f"[the manual]({site.url}/b?x=1&y=2)" in text and f"- [Two]({site.url}/two)" in text


def test_extraction_keeps_all_forum_posts_and_listing_links():
    posts = [PROSE, "<p>Thanks!</p>", "<p>Mine leaks.</p>"]
    thread = "".join(f'<section><div class="entry"><div class="body">{post}</div></div></section>' for post in posts)
    assert pages.extract_page(thread, "http://a.test")[1].endswith("Thanks!\n\nMine leaks.")
    listing = "".join(f'<li><a href="/{n}">Headline number {n} of the day</a></li>' for n in range(200))
    about = "<div><p>" + "We are a paper that prints the news, and has done so for many years. " * 6 + "</p></div>"
    assert pages.extract_page(f"{about}<ul>{listing}</ul>", "http://a.test")[1].count("](http://a.test/") == 200


@pytest.mark.parametrize("declared", ["header", "meta", "nowhere"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "今天天气很好，我们一起去公园散步，然后回家吃饭。这是一个关于中文网页编码的测试。"),
        ("big5", "今天天氣很好，我們一起去公園散步，然後回家吃飯。這是一個關於中文網頁編碼的測試。"),
        ("shift_jis", "今日はとても良い天気ですね。みんなで公園へ散歩に行きましょう。これは文字コードの試験です。"),
        ("utf-8", "Mostly plain text, with a little 한국어 and a café."),
    ],
)
async def test_page_encoding_is_detected(fetch_page, encoding, text, declared):
    body = f"{f'<meta charset={encoding}>' * (declared == 'meta')}<p>{text}</p>".encode(encoding)
    assert (await fetch_page((body, "text/html" + f"; charset={encoding}" * (declared == "header")))).data[
        "markdown"
    ] == text


async def test_text_json_and_pdf_responses_are_converted(fetch_page):
    assert (await fetch_page(("<b>一</b>\r\n".encode(), "text/plain"))).data["markdown"] == "<b>一</b>\n"
    assert (await fetch_page({"city": "北京"})).data["markdown"] == '{"city": "北京"}'
    assert (await fetch_page((build_pdf("First", "第二页"), "application/octet-stream"))).data[
        "markdown"
    ] == "First\n\n第二页"
    exact = rb'[12345678901234567.89, "\u4e2d\\u4e2d\u0022"]'
    assert (await fetch_page((exact, "application/json"))).data[
        "markdown"
    ] == r'[12345678901234567.89, "中\\u4e2d\u0022"]'
    assert "no text" in (await fetch_page((build_pdf(""), "application/pdf"))).message
    assert "damaged" in (await fetch_page((b"nonsense", "application/pdf"))).message
    assert "image/png" in (await fetch_page((b"\x89PNG", "image/png"))).message


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<table><tr><td class=linenos><pre>1\n2</pre><td><pre>a |\n  b</pre></table>", "```\na |\n  b\n```"),
        ("<table><tr><td><h2>A</h2><table><tr><th>k<tr><td>1</table></table>", "## A\n\n| k |\n| --- |\n| 1 |"),
        ("<pre>a\n\x0c\n<a name=p2></a>b<script></script></pre>", "b\n```"),
        ("<h2><button>Why?</button></h2><p hidden=until-found>10<sup>6</sup>", "## Why?\n\n10^6^"),
        ("".join(f"<font size=2>Line {n} of the text, and more<br>" for n in range(400)), "Line 399"),
        ("".join(f"<div class=post><p>Post {n} of the text, and more</p>" for n in range(400)), "Post 0 "),
        (f"<h1>sys</h1><dl><dt>long<dd>{PROSE}</dl>" + f"<dl><dt>argv<dd>{PROSE[:900]}</dl>" * 9, "argv"),
    ],
    ids=["numbered code", "layout table", "form feed", "questions", "open fonts", "open divs", "manual"],
)
def test_irregular_html_is_extracted(html, expected):
    assert expected in pages.extract_page(html, "http://a.test")[1]


_TAGS = re.findall(r"\w+", "div nav footer aside form table td p pre a span main h1 li figure button noscript header")


@given(
    st.lists(st.tuples(st.sampled_from(_TAGS), st.sampled_from(["", "hidden", "class=ad", "role=main"])), max_size=8)
)
def test_extraction_is_nonempty_for_page_with_text(nesting):
    html = "".join(f"<{tag} {attribute}>" for tag, attribute in nesting) + "Word<![]>"
    assert "Word" in pages.extract_page(html, "http://a.test")[1]


async def test_size_redirect_and_scheme_limits_are_enforced(site, fetch_page):
    compressed_body = gzip.compress(b" " * 200_000_000, 1)
    compressed_result = await fetch_page(
        lambda _: web.Response(body=compressed_body, headers={"Content-Encoding": "gzip", "Content-Type": "text/html"})
    )
    assert (
        "over 5,000,000 bytes" in compressed_result.message
        and "over 5,000,000" in (await fetch_page("x" * 5_000_001)).message
    )
    assert (
        "more than 10" in (await fetch_page(lambda _: web.Response(status=302, headers={"Location": "page"}))).message
    )
    assert (
        "Only http" in (await fetch_page(lambda _: web.Response(status=302, headers={"Location": "file:///a"}))).message
    )


async def test_parsing_runs_in_subprocess_that_cancel_kills(site):
    site["/"], initial_children = LARGE_HTML, set(psutil.Process().children())
    model = ScriptedModel([call("fetch_webpage", url=site.url)])
    async with Agent(model, tools=[web_fetcher(["127.0.0.1"])]) as agent:
        run = await agent.start("Go")
        (parser_process,) = await wait_until(
            lambda: [
                child for child in set(psutil.Process().children()) - initial_children if child.cpu_times().user > 1
            ]
        )
        cpu_start = time.process_time()
        await asyncio.sleep(0.5)
        assert time.process_time() - cpu_start < 0.25 and (await run.cancel()).receipt.clean
        await wait_until(lambda: not parser_process.is_running(), 2)


async def test_fetch_leaks_no_process(site):
    site["/"] = "Hello"
    assert (await assert_stops_clean(web_fetcher(["127.0.0.1"]), {"url": site.url}, after=20)).clean


SEARCH_RESULTS = [
    {"url": f"https://news.test/{n}", "title": f"第{n}条", "content": "word " * 500, "score": 1} for n in range(9)
]


async def test_searxng_results_and_errors_are_parsed(site):
    site["/search"] = {
        "results": [{**SEARCH_RESULTS[0], "publishedDate": "2027-01-02T00:00:00"}, *SEARCH_RESULTS[1:], {"title": "?"}]
    }
    async with Agent(tools=[web_searcher(provider="searxng", url=site.url)]) as agent:
        results = (await agent.call("web_search", query="!!g 新闻 & more", time_range="week", max_results=2)).data
        assert dict(site.requests[0].query) == {"q": "g 新闻 & more", "format": "json", "time_range": "week"}
        assert [sorted(result) for result in results] == [
            ["date", "snippet", "title", "url"],
            ["snippet", "title", "url"],
        ]
        assert results[1]["title"] == "第1条" and len(results[1]["snippet"]) <= 401
        site["/search"] = {"results": [], "unresponsive_engines": [["brave", "timeout"]]}
        assert "brave" in (await agent.call("web_search", query="a")).message
        site["/search"] = lambda _: web.Response(status=403)
        assert "search.formats" in (await agent.call("web_search", query="b")).message
        site["/search"] = "<html>"
        assert "SearXNG server?" in (await agent.call("web_search", query="c")).message


async def test_tavily_search_authenticates_and_redacts_key(site, monkeypatch, home):
    monkeypatch.delenv("TAVILY_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="TAVILY_API_KEY"):
        web_searcher(provider="tavily")
    monkeypatch.setenv("TAVILY_API_KEY", key := "an-unusual-key-42")
    site["POST /search"] = {"results": [{**SEARCH_RESULTS[0], "content": f"Your key is {key}"}]}
    async with Agent(tools=[web_searcher(provider="tavily", url=site.url)]) as agent:
        results = (await agent.call("web_search", query="news", time_range="day")).data
    assert find_on_disk(home, "web_search")
    assert site.requests[0].json == {"query": "news", "max_results": 5, "time_range": "day"}
    assert (
        site.requests[0].headers["Authorization"] == f"Bearer {key}"
        and key not in str(results)
        and not find_on_disk(home, key)
    )


def test_ddgs_uses_engine_with_time_range_support(site, monkeypatch):
    class LocalEngine(ENGINES["text"]["duckduckgo"]):
        search_url = f"{site.url}/html"

    class EngineWithoutTimeRange(LocalEngine):
        search_url, provider = f"{site.url}/timeless", "other"

    monkeypatch.setitem(ENGINES, "text", {"duckduckgo": LocalEngine, "wikipedia": EngineWithoutTimeRange})
    site["/html"] = '<div class="body"><h2>新闻</h2><a href="https://news.test/1">Words</a></div>'
    assert search_worker.search("新闻", "week", 5, None) == [
        {"title": "新闻", "url": "https://news.test/1", "content": "Words"}
    ]
    assert [(request.query["df"], request.query["l"]) for request in site.requests] == [("w", "cn-zh")]


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r'pip install "quiesce\[search\]"'):
        web_searcher()
