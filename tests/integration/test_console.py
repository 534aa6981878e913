"""The console, in real Chromium."""

import os
from pathlib import Path

import pytest
from playwright.async_api import expect
from support import browser, world
from support.checks import wait_until
from support.server import build_script, tool_call
from support.service import TOKENS, serve_agent

pytestmark = pytest.mark.skipif(
    not (browser.EXECUTABLE_PATH or os.environ.get("CI_NEEDS_ALL")), reason="Chromium is not installed"
)
expect.set_options(20_000)

WORDS = " ".join(f"word{number}" for number in range(60))


@pytest.fixture
async def client(server):
    async with serve_agent(world.create_agent()) as client:
        yield client


@pytest.fixture
async def page(server):
    async with browser.open_page() as page:
        yield page
        assert page.errors == []


async def open_console(page, url):
    await page.goto(f"{url}/#token={TOKENS['ann']}")


async def send_script(page, *steps):
    await page.locator("#message").fill(build_script(*steps))
    await page.keyboard.press("Enter")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def get_run_state(page):
    return page.locator(".state").last


async def test_markdown_is_rendered_and_html_is_escaped(page, client):
    unsafe_html = '<img src="http://a.example/x" onerror="document.title=1"><script>document.title=1</script>'
    text = (
        f"# Title\n\n**bold *both*** `a<b` snake_case_name 2 * 3 * 4\n\n1. one\n   - inner\n2. two\n\n"
        "| a | b |\n|---|--:|\n| 1 | 2 |\n\n```py\n# code\n```\n\n> quote\n\n"
        f"{unsafe_html} ![pic](http://a.example/p.png) [x](javascript:alert(1))"
    )
    await open_console(page, client.url)
    await send_script(page, tool_call("book", room=unsafe_html), text)
    await expect(get_run_state(page)).to_contain_text("Completed")
    await expect(page.locator(".prose")).to_contain_text(f"{unsafe_html} pic x")
    expected_elements = {
        "h2": "Title",
        "strong em": "both",
        "ol ul li": "inner",
        "td.right": "2",
        "pre": "# code",
        "blockquote": "quote",
    }
    for selector, expected_text in {**expected_elements, "a[href$=png]": "pic"}.items():
        await expect(page.locator(f".prose {selector}")).to_have_text(expected_text)
    await expect(page.locator(".prose")).to_contain_text("snake_case_name 2 * 3 * 4")
    assert await page.locator("#runs :is(img, script)").count() == 0 and await page.title() == "Quiesce"
    assert "token" not in page.url
    await page.get_by_text("Timeline").click()
    await expect(page.locator(".timeline tr")).to_have_count(4)
    await expect(get_run_state(page)).to_contain_text("220 tokens")


async def test_requests_can_be_approved_edited_denied_and_answered(page, client, server):
    await open_console(page, client.url)
    rooms = [tool_call("book", room=room) for room in ("vip1", "vip2", "vip\u202e3")]
    await send_script(page, rooms, tool_call("ask_user", question="Anything else?"), "One was not booked.")
    await expect(page.locator(".request").last).to_contain_text("vip\\u{202e}3")
    await get_button(page, "Allow").click()
    await expect(page.locator(".request")).to_have_count(2)
    await get_button(page, "Edit").click()
    await page.get_by_label("room", exact=True).fill("vip9")
    await get_button(page, "Allow as edited").click()
    await expect(page.locator(".request")).to_have_count(1)
    await get_button(page, "Deny").click()
    await page.keyboard.type("too expensive\n")
    await page.get_by_label("Your reply").fill("没有")
    await page.keyboard.press("Enter")
    await expect(get_run_state(page)).to_contain_text("Completed")
    (thread,) = (await client.request_json("GET", "/threads"))["threads"]
    assert server.list_actions(thread["id"]) == ["book vip1", "book vip9"]
    assert "too expensive" in str(server.requests[-1]) and server.requests[-1]["messages"][-1]["content"] == "没有"


async def test_run_with_workers_is_approved_and_cancelled_by_keyboard(page, client):
    async def activate_by_keyboard(name, key="Tab"):
        for _ in range(30):
            await page.keyboard.press(key)
            if await page.evaluate("document.activeElement.textContent") == name:
                return await page.keyboard.press("Enter")
        raise AssertionError(f"{name} is not focusable within 30 key presses")

    await page.goto(client.url)
    await expect(page.get_by_label("Token")).to_be_focused()
    await page.keyboard.type("wrong\n")
    await expect(page.get_by_text("That token is not known.")).to_be_visible()
    await page.keyboard.type(f"{TOKENS['ann']}\n")
    plan = tool_call(
        "update_plan", steps=[{"step": "Book it", "tool": "book"}, {"step": "Look around", "tool": "delegate"}]
    )
    steps = (
        [plan, tool_call("login"), tool_call("book", room="vip")],
        tool_call("delegate", tasks=[build_script(tool_call("sleep_for", seconds=30))] * 2),
    )
    await page.keyboard.insert_text(build_script(*steps))
    await page.keyboard.press("Enter")
    await expect(page.locator(".request")).to_be_focused()
    await activate_by_keyboard("Allow")
    await expect(page.locator(".worker .call.busy")).to_have_count(2)
    await expect(page.locator(".plan li.done")).to_have_text("Book it")
    await activate_by_keyboard("Stop")
    await expect(get_run_state(page)).to_contain_text("Cancelled")
    await expect(page.locator(".steps .done")).to_have_text(["Stopping", "Rolling back", "Releasing"])
    await expect(page.locator(".lines strong")).to_have_text(["Rolled back", "Released", "Stopped", "Stopped"])
    await expect(page.locator(".busy")).to_have_count(0)
    await expect(page.locator("#message")).to_be_focused()
    await activate_by_keyboard("New chat")
    await expect(page.locator("#welcome")).to_be_visible()


async def test_stream_resumes_after_reload_and_server_kill(page, launch, server):
    Path("quiesce.yaml").write_text("service: {canary_seconds: 0}")
    await open_console(page, (first := await launch().wait_until_ready()).url)
    await send_script(page, {"stream_with_delay": WORDS, "pause": 0.07})
    await expect(page.locator(".prose")).to_contain_text("word3")
    await page.reload()
    await expect(page.locator(".prose")).to_contain_text("word0 word1 word2 word3 word4")
    first.kill()
    await expect(page.get_by_text("The connection is lost")).to_be_visible()
    await wait_until(lambda: not server.open_streams)
    await launch(port=first.port).wait_until_ready()
    await expect(get_run_state(page)).to_contain_text("Completed")
    await expect(page.locator(".prose")).to_have_text(WORDS)
    await expect(page.get_by_text("The connection is lost")).to_be_hidden()


async def test_mobile_layout_with_chinese_locale_and_dark_theme(client):
    await client.request_json("POST", "/chat", {"message": "早先的对话"})
    mobile_options = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
    async with browser.open_page(**mobile_options, locale="zh-CN", color_scheme="dark") as page:
        await open_console(page, client.url)
        await send_script(page, ["`" + "x" * 200 + "`", tool_call("book", room="vip" + "长" * 100)], "订好了。")
        await expect(page.locator(".request")).to_contain_text("此工具运行前需要确认")
        widths = await page.evaluate("[document.body, document.getElementById('scroller')].map(e => e.scrollWidth)")
        background = "getComputedStyle(document.documentElement).backgroundColor"
        assert max(widths) <= 360 and await page.evaluate(background) == "rgb(22, 25, 27)"
        await get_button(page, "允许").tap()
        await expect(get_run_state(page)).to_contain_text("已完成")
        await get_button(page, "对话列表").tap()
        await get_button(page, "浅色").tap()
        await page.get_by_role("link", name="早先的对话").tap()
        await expect(page.locator("#runs")).to_contain_text("Hello.")
        await get_button(page, "对话列表").tap()
        await get_button(page, "English").tap()
        await page.reload()
        await expect(get_run_state(page)).to_contain_text("Completed")
        assert await page.evaluate(background) == "rgb(255, 255, 255)" and page.errors == []
        assert len((await client.request_json("GET", "/threads"))["threads"]) == 2
        page.on("dialog", lambda dialog: dialog.accept())
        await get_button(page, "Delete").tap()
        await expect(page.locator("#welcome")).to_be_visible()
    assert len((await client.request_json("GET", "/threads"))["threads"]) == 1


async def test_api_reference_lists_every_route(page, client):
    await page.goto(f"{client.url}/docs")
    paths = (await client.request_json("GET", "/openapi.json"))["paths"]
    await expect(page.locator("h2 code")).to_have_count(sum(map(len, paths.values())))
