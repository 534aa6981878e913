"""Take screenshots of the console with a scripted model. The README uses `stopped.png`."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from support import browser
from support.service import TOKENS, serve_agent

from quiesce import Agent, Call, tool
from quiesce.testing import ScriptedModel, call


@tool(confirm=True)
def book_room(room: str, day: str, seats: int) -> str:
    """Book a room."""
    time.sleep(0.14)
    return "Booked."


@tool
def watch_page(url: str) -> str:
    """Subscribe to a page."""
    time.sleep(0.06)
    return "Watching."


@tool(read_only=True)
def ask_for_quote(caterer: str) -> str:
    """Ask a caterer."""
    time.sleep(0.2 if caterer == "Green Table" else 60)
    return "420"


@book_room.undo
@watch_page.release
def simulate_cleanup(call: Call) -> None:
    time.sleep(0.4)


PLAN = {"Book a room for 12": "book_room", "Watch the agenda": "watch_page", "Get two catering quotes": "delegate"}
MARKDOWN_TABLE = (
    "Two rooms are **free**:\n\n| Room | Seats | Price |\n|---|--:|--:|\n| Atrium | 12 | 180 |\n| Loft | 20 | 260 |"
)
REPLIES = {
    "Which": [
        f"{MARKDOWN_TABLE}\n\n- The Atrium has a screen\n- The Loft needs a `badge`\n\n```sh\nrooms list --free\n```"
    ],
    "把": ["好的。"],
    "Set": [
        [call("update_plan", steps=[{"step": step, "tool": name} for step, name in PLAN.items()])],
        call(book_room, room="Atrium", day="Friday", seats=12),
        call(watch_page, url="https://wiki.example/agenda"),
        call("delegate", tasks=["Price lunch at Green Table", "Price lunch at Lotus Kitchen"]),
    ],
    "Price lunch at G": [call(ask_for_quote, caterer="Green Table"), "Green Table asks 420 for twelve."],
    "Price lunch at L": [call(ask_for_quote, caterer="Lotus Kitchen")],
}


def get_scripted_reply(prompt):
    steps = next(steps for prefix, steps in REPLIES.items() if prompt[1].text.startswith(prefix))
    return steps[sum(message.type == "ai" for message in prompt)]


async def main(output_directory, home):
    agent = Agent(
        ScriptedModel(get_scripted_reply),
        tools=[book_room, watch_page, ask_for_quote],
        workers=True,
        home=home,
        workspace=home,
    )
    phone_options = {
        "viewport": {"width": 375, "height": 760},
        "locale": "zh-CN",
        "color_scheme": "dark",
        "has_touch": True,
    }
    async with serve_agent(agent) as client:
        for text in ("把上周的会议纪要发给我", "Which rooms are free on Friday?"):
            await client.request_json("POST", "/chat", {"message": text})
        for suffix, options in (("", {"viewport": {"width": 1100, "height": 780}}), ("-phone", phone_options)):
            async with browser.open_page(**options) as page:

                async def take_screenshot(name, selector, page=page, suffix=suffix):
                    await page.locator(selector).first.wait_for()
                    await asyncio.sleep(0.1)
                    await page.screenshot(path=output_directory / f"{name}{suffix}.png")

                await page.goto(f"{client.url}/#token={TOKENS['ann']}")
                await take_screenshot("welcome", "#welcome")
                await page.fill("#message", "Set up Friday's workshop: a room for 12, the agenda, and lunch.")
                await page.keyboard.press("Enter")
                await take_screenshot("approval", ".request")
                await page.click(".request .primary")
                await page.locator(".worker .chip.completed").wait_for()
                await page.click("#stop")
                await take_screenshot("stopping", ".lines li")
                await take_screenshot("stopped", ".state .cancelled")
                await page.click(".timeline summary")
                await page.locator(".timeline tr").last.scroll_into_view_if_needed()
                await take_screenshot("timeline", ".timeline tr")
                await page.evaluate("[...document.querySelectorAll('#threads a')].at(-2).click()")
                await take_screenshot("markdown", ".prose table")
                await page.goto(f"{client.url}/docs")
                await take_screenshot("docs", "h2")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        asyncio.run(main(Path(sys.argv[1]), home))
