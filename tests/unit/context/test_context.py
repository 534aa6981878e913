"""Summarization, result truncation and tool search, with a scripted model."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import convert_to_openai_messages
from langgraph.checkpoint.memory import InMemorySaver
from support.checks import find_on_disk
from support.server import build_script, find_pairing_error, tool_call

from quiesce import Agent, ContextSettings, ModelSettings, tool
from quiesce.context.tool_search import ToolIndex
from quiesce.models.http_errors import ContextOverflowError
from quiesce.testing import ScriptedModel, call, unmarked
from quiesce.utils.text import estimate_tokens

GOAL = "Read  every record,\n逐条核对。"
SUMMARY = "The user had each record read: lorem ipsum, turn by turn. 好的。"


@tool(read_only=True)
def read(n: int, size: int = 70):
    facts = "Invoice INV-2291 for $1,250.50 is due 2031-04-05. " if n == 1 else ""
    return f"Record {n}. " + "Lorem ipsum dolor sit amet. " * size + facts + f"The word is plum{'x' * n}."


def get_prompt_text(prompt):
    return "\n".join(message.text for message in prompt)


@pytest.mark.parametrize("summary_reply", [SUMMARY, "", "ok", RuntimeError("down"), "spam " * 50_000], ids=range(5))
async def test_long_task_is_summarized_without_losing_facts(summary_reply):
    final_replies = [call("read_result", query="PLUMXX."), "Done."]
    model = ScriptedModel([*(call(read, n=n) for n in range(50)), *final_replies], asides=lambda prompt: summary_reply)
    run = await Agent(model, tools=[read]).run(GOAL)
    summary_count = sum(event.type == "notice" and event.kind == "fold" for event in run.events)
    assert run.status == "completed" and 3 <= summary_count <= 5
    prefix_change_count = 0
    for step, (previous_prompt, prompt) in enumerate(itertools.pairwise(model.prompts[:51]), 1):
        assert prompt[1].text == GOAL and not find_pairing_error(convert_to_openai_messages(prompt))
        assert all(read(n) in get_prompt_text(prompt) for n in range(max(0, step - 6), step))
        prefix_change_count += not get_prompt_text(prompt).startswith(get_prompt_text(previous_prompt))
    assert prefix_change_count <= summary_count and len(get_prompt_text(model.prompts[-1])) < 45_000
    assert all(fact in model.prompts[-1][0].text for fact in ("INV-2291", "$1,250.50", "2031-04-05"))
    assert (SUMMARY in model.prompts[-1][0].text) == (summary_reply == SUMMARY)
    assert "The word is plumxx." in model.prompts[-1][-1].text


@pytest.mark.parametrize("failure", [RuntimeError("down"), "I'm sorry, but I can't help with that."])
async def test_failed_summary_keeps_previous_summary_and_resends_messages(failure):
    summary_prompts = []
    summary_replies = [SUMMARY, failure, lambda prompt: summary_prompts.append(prompt[0].text) or SUMMARY]
    model = ScriptedModel([*(call(read, n=n) for n in range(45)), "Done."], asides=summary_replies)
    await Agent(model, tools=[read]).run(GOAL)
    assert (
        SUMMARY in summary_prompts[0] and "Record 15." in summary_prompts[0] and "Record 2." not in summary_prompts[0]
    )


@pytest.mark.parametrize("embedded", [False, True])
async def test_long_conversation_reuses_summary_across_turns(embedded):
    summary_calls = []
    model = ScriptedModel(lambda prompt: "好的。" * 200, asides=lambda prompt: summary_calls.append(1) or SUMMARY)
    agent, config = Agent(model), {"configurable": {"thread_id": "t"}}
    graph = agent.compile(InMemorySaver())
    for text in ("我的狗叫旺财。", *(f"Turn {n}" for n in range(30))):
        await (graph.ainvoke({"messages": text}, config) if embedded else agent.run(text, "t"))
    prompt = model.prompts[-1]
    assert (
        2 <= len(summary_calls) <= 3 and len(prompt) < 35 and prompt[1].type == "human" and prompt[-1].text == "Turn 29"
    )
    assert SUMMARY in prompt[0].text and "旺财" in prompt[0].text


async def test_large_result_is_truncated_and_can_be_paged_and_searched():
    full_text = "".join(f"Line {n}: {'needle' if n == 2500 else 'hay'}\n" for n in range(5000))
    large_tool, pages = tool(lambda: full_text, name="big"), []

    def request_next_page(prompt):
        pages.append(unmarked(prompt[-1]))
        id, offset = re.search(r'id="(\w+)"', pages[0])[1], re.findall(r"offset.(\d+)", pages[-1])
        return call("read_result", id=id, offset=offset[0]) if offset else call("read_result", query="NEEDLE")

    model = ScriptedModel(
        lambda prompt: (
            call(large_tool)
            if len(prompt) == 2
            else "Done."
            if " at " in unmarked(prompt[-1])[:12]
            else request_next_page(prompt)
        )
    )
    async with Agent(model, tools=[large_tool], context=ContextSettings(keep_rounds=50)) as agent:
        assert (await agent.run("Go")).status == "completed"
    assert max(map(len, pages)) <= 8000 and "Line 2500: needle" in model.prompts[-1][-1].text
    assert "".join(re.sub(r"\n\[.*", "", text, flags=re.S) for text in pages) == full_text


async def test_truncated_part_of_result_is_erased_when_run_ends():
    large_tool = tool(lambda: "x " * 9000 + "a marked phrase" + " x" * 9000, name="big")
    matching_files = []

    def search_disk(prompt):
        matching_files.extend(find_on_disk(agent.home, "a marked phrase"))
        return "Done."

    async with Agent(ScriptedModel([call(large_tool), search_disk]), tools=[large_tool]) as agent:
        await agent.run("Go")
    assert matching_files
    assert not find_on_disk(agent.home, "a marked phrase")


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(1, 280), min_size=1, max_size=3), max_size=12), st.sampled_from([None, 3000]))
def test_context_overflow_summarizes_and_retries(rounds, reported_window):
    replies = [
        [call(read, n=3 * round_index + n, size=size) for n, size in enumerate(sizes)]
        for round_index, sizes in enumerate(rounds)
    ]

    def enforce_window(prompt, reply):
        if len(get_prompt_text(prompt)) > 9000:
            error = ContextOverflowError("Too long.")
            error.window = reported_window
            raise error
        assert not find_pairing_error(convert_to_openai_messages(prompt))
        return reply()

    model = ScriptedModel(
        lambda prompt: enforce_window(prompt, lambda: replies.pop(0) if replies else "Done."),
        asides=lambda prompt: enforce_window(prompt, lambda: SUMMARY),
    )
    run = Agent(model, tools=[read]).run_sync(GOAL)
    assert (run.status, run.reason) == ("completed", None) and all(p[1].text == GOAL for p in model.prompts)


async def test_prompt_fits_configured_context_window(server):
    agent = Agent(ModelSettings(context_window=3000), tools=[read])
    await agent.run(build_script([tool_call("read", n=n, size=200) for n in range(4)], "Done."))
    assert (
        estimate_tokens(json.dumps(server.requests[1])) < 3000
        and "left out" in server.requests[1]["messages"][-1]["content"]
    )


async def test_goal_larger_than_context_window_fails_with_reason(server):
    server.queued_responses += [(400, b'{"error": {"code": "context_length_exceeded"}}', {})] * 9
    run = await Agent().run("word " * 5000)
    assert "larger window" in run.reason and len(server.requests) == 1


def test_token_estimate_is_in_range_for_chinese_and_english():
    assert 1000 <= estimate_tokens("汉" * 1000) <= 1500 and 250 <= estimate_tokens("word " * 200) <= 330


async def test_large_tool_set_offers_relevant_tools_and_search(server):
    tools = [tool(lambda: "ok", name=f"gadget_{n}", description=f"Operate gadget number {n}.") for n in range(200)]
    tools += [
        tool(lambda: "晴", name="forecast", description="查询城市的天气。"),
        tool(lambda: 1, name="convertCurrencies"),
    ]
    agent = Agent(tools=tools)
    await agent.run("明天天气怎么样？")
    offered = [[spec["function"]["name"] for spec in request["tools"]] for request in server.requests]
    assert offered[0][0] == "forecast" and "find_tools" in offered[0] and max(map(len, offered)) < 25
    model = ScriptedModel([call("find_tools", query="converting currency"), call("convertCurrencies"), "Done."])
    await Agent(model, tools=tools).run("Go")
    assert "convertCurrencies" in model.prompts[1][-1].text and unmarked(model.prompts[2][-1]) == "1"


@given(st.text())
def test_tool_search_accepts_any_query(query):
    assert set(ToolIndex([read.spec["function"]]).find_tools(query)) <= {"read"}


@pytest.mark.usefixtures("storage")
async def test_long_thread_loads_recent_history_and_keeps_taint_and_results():
    @tool(read_only=True, untrusted=True)
    def read(url: str = "") -> str:
        """Read a page."""
        return "The code is 4711-x."

    @tool
    def apply_effect() -> None:
        """Apply a side effect."""

    filler = ["Some words. " * 300] * 30
    final_replies = [call("read_result", query="4711"), call(read, url="https://given.example/a"), call(apply_effect)]
    model = ScriptedModel([call(read), "Read.", *filler, *final_replies])
    async with Agent(model, tools=[read, apply_effect], context=ContextSettings(fold_tokens=2000)) as agent:
        for text in ["See https://given.example/a", *["More"] * 30]:
            await agent.run(text, "t")
        run = await agent.start("Go on", "t")
        assert len(run.session.conversation.history) < 25
        await run.wait()
        assert [request.tool for request in run.pending] == ["apply_effect"] and "outside text" in run.pending[0].why
        assert "The code is 4711-x" in next(event.data for event in run.events if event.type == "tool_result")
