"""Plans, reviews, limits, loops and retries. The model is scripted."""

import asyncio
import itertools
import socket
import urllib.error

import httpx
import pytest
from pydantic import BaseModel
from support import world
from support.checks import find_on_disk, wait_until
from support.server import build_script, tool_call

from quiesce import Agent, ConfigError, InputError, Limits, ModelSettings, ToolError, tool
from quiesce.models.action_prompt import split_clauses
from quiesce.testing import ScriptedModel, call
from quiesce.utils.failures import classify_error


def raise_tool_error(n=0):
    raise ToolError(f"There is no {n}.")


FAILING_TOOL = tool(raise_tool_error, name="broken")
READ_TOOL = tool(lambda n=0: f"Found {n}.", name="look", read_only=True)
SAVE_TOOL = tool(lambda n=0: "Saved.", name="save")
CONFIRM_TOOL = tool(lambda n=0: "Done.", name="risky", confirm=True)
TOOLS = [READ_TOOL, SAVE_TOOL, FAILING_TOOL, CONFIRM_TOOL]


def build_plan_call(*tools):
    return call("update_plan", steps=[{"step": f"Use {name}", "tool": name} for name in tools])


def create_endless_model(create_reply):
    numbers = itertools.count()
    return ScriptedModel(lambda prompt: create_reply(next(numbers)))


def get_notices(run, kind):
    return [event.text for event in run.events if event.type == "notice" and event.kind == kind]


async def test_plan_events_track_completion_and_revision():
    model = ScriptedModel(
        [[build_plan_call("look", "risky"), call(READ_TOOL)], [build_plan_call("save"), call(SAVE_TOOL)], "Done."]
    )
    run = await Agent(model, tools=TOOLS).run("Go")
    plans = [[(step.tool, step.done) for step in event.steps] for event in run.events if event.type == "plan"]
    assert plans == [
        [("look", False), ("risky", False)],
        [("look", True), ("risky", False)],
        [("save", False)],
        [("save", True)],
    ]
    assert [event.purpose for event in run.events if event.type == "model_call"] == ["step"] * 3 + ["review"]


async def test_plan_with_unknown_tool_blocks_execution():
    model = ScriptedModel([[call(CONFIRM_TOOL), build_plan_call("risky", "fax")], "I can't send a fax."])
    run = await Agent(model, tools=TOOLS).run("Go")
    assert run.status == "completed" and not any(event.type in ("tool_call", "request") for event in run.events)
    assert "No tool 'fax'" in model.prompts[-1][-1].text


async def test_give_up_fails_with_reason_and_rolls_back(agent, server, thread):
    run = await agent.run(
        build_script(tool_call("book", room="1"), tool_call("give_up", reason="No caterer is free.")), thread
    )
    assert run.status == "failed" and "No caterer" in run.reason and not server.active_resources[thread]
    assert 'book(room="1", delay=0): Booked 1. (rolled back)' in run.answer


@pytest.mark.parametrize(
    ("first_reply", "feedback"),
    [
        ([build_plan_call("look", "save"), call(READ_TOOL)], "are open: Use save"),
        (call(FAILING_TOOL), "failure of broken"),
    ],
)
async def test_rule_based_review_rejects_answer(first_reply, feedback):
    model = ScriptedModel([first_reply, "All done!", call(SAVE_TOOL), "Saved, at least, but no more."])
    run = await Agent(model, tools=TOOLS, review=False).run("Go")
    assert run.answer == "Saved, at least, but no more." and feedback in model.prompts[2][-1].text


async def test_model_review_is_limited_to_two_revisions():
    review_prompts = []

    def reject_answer(prompt):
        review_prompts.append(prompt[0].text)
        return '```json\n{"ok": false, "missing": "Five years were wanted."}\n```'

    model = ScriptedModel([call(READ_TOOL, n=2024), "One year.", "Still one.", "Just one."], asides=reject_answer)
    run = await Agent(model, tools=TOOLS, review=True).run("Get five years")
    assert (run.status, run.answer, len(get_notices(run, "review"))) == ("completed", "Just one.", 2)
    assert "Five years" in run.reason and all(
        text in review_prompts[0] for text in ("Get five years", "Found 2024.", "One year.")
    )


@pytest.mark.parametrize(
    "review_reply", [RuntimeError("down"), "", "banana", '{"ok": false}', call(SAVE_TOOL), "{" * 5000], ids=range(6)
)
async def test_failed_review_keeps_answer(review_reply):
    run = await Agent(ScriptedModel(["Hi."], asides=[review_reply]), tools=TOOLS, review=True).run("Go")
    assert (run.status, run.answer, run.reason) == ("completed", "Hi.", None)


@pytest.mark.parametrize("revision", [[RuntimeError("down")], ["", "", ""]])
async def test_failed_revision_keeps_earlier_answer(revision):
    run = await Agent(ScriptedModel([call(FAILING_TOOL), "Fine.", *revision]), tools=TOOLS).run("Go")
    assert (run.status, run.answer) == ("completed", "Fine.") and "could not be revised" in run.reason


class Weather(BaseModel):
    city: str
    degrees: int


@pytest.mark.parametrize(
    "replies",
    [
        [call("final_answer", city="北京", degrees="3")],
        ['Here:\n```json\n{"city": "北京", "degrees": 3}\n```'],
        ["It is cold.", call("final_answer", city="北京"), call("final_answer", city="北京", degrees=3)],
        [[call(READ_TOOL), call("final_answer", city="x", degrees=0)], call("final_answer", city="北京", degrees=3)],
    ],
)
async def test_structured_output_is_validated(replies):
    agent = Agent(ScriptedModel(replies), tools=TOOLS, output=Weather)
    run = await agent.run("Go")
    assert run.output == (await agent.get(run.id)).output == Weather(city="北京", degrees=3)


async def test_persistently_invalid_output_fails_run():
    run = await Agent(create_endless_model(lambda n: '{"city": 1}'), output=Weather).run("Go")
    assert (run.status, run.output, run.usage.model_calls) == ("failed", None, 3) and "degrees" in run.reason


@pytest.mark.parametrize("from_other_agent", [False, True])
async def test_message_changes_goal_of_active_run(agent, server, thread, from_other_agent):
    run = await agent.start(build_script([tool_call("sleep_for", seconds=0.5), tool_call("book", room="4")]), thread)
    await wait_until(lambda: server.list_actions(thread))
    await (await world.create_agent().get(run.id) if from_other_agent else run).send(
        "Not room 4. My password is hunter2024"
    )
    assert not find_on_disk(agent.home, "hunter2024")
    assert (await run.wait()).status == "completed" and "book 4" not in server.list_actions(thread)
    assert server.requests[-1]["messages"][-1]["content"].startswith("Not room 4. My password is [[secret:")
    with pytest.raises(InputError, match="has ended"):
        await run.send("Too late")


async def test_message_persists_through_pause_and_cancel(agent, server, thread):
    run = await agent.run(build_script(tool_call("ask_user", question="Which room?")), thread)
    await run.send("With a projector")
    assert (await run.wait()).status == "waiting"
    await run.cancel()
    await agent.run("Well?", thread)
    assert "With a projector" in [message["content"] for message in server.requests[-1]["messages"]]


async def test_message_during_final_reply_is_answered():
    async def send_during_reply(prompt):
        await run.send("And in French")
        return "Hello."

    run = await Agent(ScriptedModel([send_during_reply, "Bonjour."])).start("Greet me")
    assert (await run.wait()).answer == "Bonjour."


@pytest.mark.parametrize(
    ("cycle", "max_model_calls"),
    [
        ([READ_TOOL], 4),
        ([FAILING_TOOL], 4),
        ([READ_TOOL, SAVE_TOOL], 6),
        ([READ_TOOL, SAVE_TOOL, FAILING_TOOL], 6),
        (["nope"], 4),
    ],
)
async def test_repeated_call_cycle_fails_run(cycle, max_model_calls):
    model = create_endless_model(lambda n: call(cycle[n % len(cycle)]))
    run = await Agent(model, tools=TOOLS).run("Go")
    assert run.status == "failed" and "kept repeating" in run.reason and len(model.prompts) <= max_model_calls
    assert "Change course" in model.prompts[-1][-1].text and (len(cycle) > 1 or "same" in model.prompts[-2][-1].text)
    assert ("switched off" in model.prompts[-1][-1].text) == (len(cycle) < 3)


@pytest.mark.parametrize(
    "steps",
    [
        [*((READ_TOOL, n) for n in range(14)), (READ_TOOL, 0), (READ_TOOL, 1), (READ_TOOL, 2)],
        [(READ_TOOL, 0), (READ_TOOL, 1), (SAVE_TOOL, 0), (READ_TOOL, 0), (READ_TOOL, 1), (SAVE_TOOL, 1)],
        [
            (SAVE_TOOL, "a"),
            (FAILING_TOOL, 0),
            (SAVE_TOOL, "b"),
            (FAILING_TOOL, 0),
            (SAVE_TOOL, "a"),
            (FAILING_TOOL, 0),
            (SAVE_TOOL, "c"),
        ],
    ],
    ids=["rereading", "checking", "reverting"],
)
async def test_revisiting_earlier_calls_is_not_a_loop(steps):
    model = ScriptedModel([*(call(step_tool, n=n) for step_tool, n in steps), "Not perfect."])
    run = await Agent(model, tools=TOOLS).run("Go")
    assert run.status == "completed" and sum(event.type == "tool_call" for event in run.events) == len(steps)


async def test_repeated_effect_with_changing_result_emits_loop_notice():
    model = ScriptedModel([*([call(SAVE_TOOL), call(READ_TOOL, n=n)] for n in range(2)), "Done."])
    assert get_notices(await Agent(model, tools=TOOLS).run("Go"), "loop")


@pytest.mark.parametrize("answers", [["Paid!", "Paid!"], ["Paid! Don't hesitate to ask."], ["已付款，不客气。"]])
async def test_failed_effect_is_reported_regardless_of_answer(answers):
    run = await Agent(ScriptedModel([call(FAILING_TOOL), *answers]), tools=TOOLS).run("Go")
    assert run.reason == "The last call of broken did not succeed."


async def test_prompt_exceeding_token_limit_is_not_sent():
    large_tool = tool(lambda n: f"{n} " * 3000, name="big", read_only=True)
    model = ScriptedModel([[call(large_tool, n=n) for n in range(20)], "Done."])
    run = await Agent(model, tools=[large_tool], limits=Limits(tokens=3000)).run("Go")
    assert "3,000 tokens" in run.reason and run.usage.total_tokens < 3000


async def test_give_up_is_ignored_while_message_is_unread():
    async def give_up(prompt):
        await run.send("Use the other card")
        return call("give_up", reason="No card")

    run = await Agent(ScriptedModel([give_up, "Will do."]), tools=TOOLS).start("Pay")
    assert (await run.wait()).answer == "Will do."


async def test_disabled_tool_is_not_offered(agent, server):
    run = await agent.run(
        build_script(*[tool_call("calculator", expression="1")] * 3, tool_call("book", room="1"), "Done.")
    )
    assert run.status == "completed" and "calculator" not in str(server.requests[-1]["tools"])


async def test_denied_call_is_not_requested_again():
    run = await Agent(model := create_endless_model(lambda n: call(CONFIRM_TOOL)), tools=TOOLS).run("Go")
    await run.deny(reason="No")
    assert (await run.wait()).status == "failed" and len(model.prompts) == 4
    assert sum(event.type == "request" for event in run.events) == 1


async def test_changing_results_and_reads_after_effects_are_not_a_loop():
    counter = itertools.count()
    counter_tool = tool(lambda: "x" * 9000 + str(next(counter)) + "x" * 9000, name="tick")
    replies = [
        *[call(counter_tool)] * 5,
        *(reply for n in range(10) for reply in (call(SAVE_TOOL, n=n), call(READ_TOOL))),
        "Done.",
    ]
    run = await Agent(ScriptedModel(replies), tools=[counter_tool, *TOOLS]).run("Go")
    assert (run.status, get_notices(run, "loop")) == ("completed", [])


async def test_polling_tool_repeats_with_backoff(monkeypatch):
    delays, wait = [], asyncio.wait

    async def record_timeout(futures, timeout=None, **options):
        delays.extend([timeout] if timeout else [])
        return await wait(futures, timeout=timeout and 0, **options)

    monkeypatch.setattr(asyncio, "wait", record_timeout)
    status_tool = tool(lambda: "pending", name="status", read_only=True, poll=True)
    run = await Agent(ScriptedModel([*[call(status_tool)] * 15, "Done."]), tools=[status_tool]).run("Go")
    assert run.status == "completed" and delays[:3] == [0.25, 0.5, 1] and max(delays) == 10


async def test_step_budget_grows_with_progress_up_to_hard_limit():
    failing_run = await Agent(create_endless_model(lambda n: call(FAILING_TOOL, n=n)), tools=TOOLS).run("Go")
    assert "budget of 10 steps" in failing_run.reason and failing_run.usage.model_calls == 11
    progressing_run = await Agent(
        create_endless_model(lambda n: call(READ_TOOL, n=n)), tools=TOOLS, limits=Limits(steps=25)
    ).run("Go")
    assert (progressing_run.status, progressing_run.reason) == ("failed", "It reached its limit of 25 steps.")
    assert (
        "not finished" in progressing_run.answer
        and "look(n=24): Found 24." in progressing_run.answer
        and "25)" not in progressing_run.answer
    )


@pytest.mark.parametrize(("limits", "reason"), [({"tokens": 350}, "350 tokens"), ({"cost": 0.4}, "0.4 in cost")])
async def test_token_and_cost_limits_fail_run(server, limits, reason):
    model = ModelSettings(input_price=1000, output_price=2000)
    steps = (tool_call("calculator", expression=f"{n} * 11") for n in range(1, 9))
    run = await world.create_agent(model=model, limits=Limits(**limits)).run(build_script(*steps))
    assert run.status == "failed" and reason in run.reason and ": 22" in run.answer
    assert (run.usage.total_tokens, round(run.usage.cost, 2)) == (330, 0.36)


def test_cost_limit_requires_prices(server):
    with pytest.raises(ConfigError, match="input_price"):
        Agent(limits=Limits(cost=1))


async def test_attended_run_requests_limit_extension():
    agent = Agent(create_endless_model(lambda n: call(READ_TOOL, n=n)), tools=TOOLS, limits=Limits(steps=2))
    run = await (await agent.start("Go", attended=True)).wait()
    assert (run.pending[0].kind, run.pending[0].why) == ("limit", "It reached its limit of 2 steps.")
    await run.approve()
    await run.wait()
    await run.deny()
    assert (await run.wait()).reason == "It reached its limit of 4 steps." and "Found 3." in run.answer


def build_status_error(code, **headers):
    request = httpx.Request("GET", "http://service.test")
    return httpx.HTTPStatusError("Bad", request=request, response=httpx.Response(code, headers=headers))


@pytest.mark.parametrize(
    ("error", "options", "expected_attempts", "expected_hint"),
    [
        (build_status_error(503, **{"Retry-After": "0"}), {"read_only": True}, 3, "trying again later can help"),
        (build_status_error(429, **{"Retry-After": "0"}), {"idempotent": True, "retries": 4}, 5, "HTTP 429"),
        (build_status_error(429, **{"Retry-After": "3600"}), {"read_only": True}, 1, "HTTP 429"),
        (build_status_error(404), {"read_only": True}, 1, "won't help"),
        (urllib.error.HTTPError("u", 401, "No", {}, None), {"read_only": True}, 1, "credentials"),
        (ValueError("no"), {"read_only": True}, 1, "unlikely to help"),
        (build_status_error(503), {}, 1, "can help"),
        (build_status_error(504), {}, 1, "unknown"),
    ],
    ids=range(8),
)
async def test_only_safe_transient_failures_are_retried(error, options, expected_attempts, expected_hint):
    calls = []

    def fetch():
        calls.append(1)
        raise error

    assert (
        expected_hint in (await Agent(tools=[tool(fetch, **options)]).call("fetch")).message
        and len(calls) == expected_attempts
    )


def test_read_timeout_is_lost_reply_despite_connect_error_context():
    with socket.socket() as unused_socket, socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        unused_socket.bind(("127.0.0.1", 0))
        try:
            httpx.post(f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        except httpx.ConnectError as connect_error:
            assert not classify_error(connect_error).is_reply_lost
            with pytest.raises(httpx.ReadTimeout) as timeout_info:
                httpx.post(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}", timeout=0.05)
    assert classify_error(timeout_info.value).is_reply_lost


@pytest.mark.parametrize(
    ("goal", "expected_clauses"),
    [
        ('Add 3.5 and 4, then say "one, and two".', ["Add 3.5 and 4", 'say "one, and two"']),
        ("合并两个文件，然后发给我。", ["合并两个文件", "发给我"]),
        ("Hello", ["Hello"]),
    ],
)
def test_goal_is_split_into_clauses(goal, expected_clauses):
    assert split_clauses(goal) == expected_clauses


async def test_plan_persists_across_pause(agent):
    plan_call = tool_call(
        "update_plan", steps=[{"step": "Book", "tool": "book"}, {"step": "Add", "tool": "calculator"}]
    )
    run = await agent.run(
        build_script(plan_call, tool_call("book", room="vip"), tool_call("ask_user", question="Go on?"))
    )
    await run.approve()
    assert [(step.step, step.done) for step in (await run.wait()).plan] == [("Book", True), ("Add", False)]
