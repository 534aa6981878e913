"""Multiple processes on one Postgres. A machine is simulated by a process with a separate home directory."""

import asyncio
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psycopg
import pytest
import yaml
from procrastinate.schema import SchemaManager
from support import postgres as pg
from support import victim, world
from support.checks import find_on_disk, is_alive, run_cli, wait_until
from support.proxy import TcpProxy
from support.server import build_script, tool_call
from support.service import TOKENS, Client, get_reply_text, serve_agent

from quiesce import Agent, ConfigError, StorageError, tool
from quiesce.server import create_app
from quiesce.testing import ScriptedModel, call
from quiesce.tools.builtin import write_file

ROOT = Path(__file__).parents[2]
WORDS = " ".join(f"word{number}" for number in range(50))


@pytest.fixture
async def api_client(database, server):
    """Yield a client of an API server that executes no runs."""
    Path("quiesce.yaml").write_text("service: {canary_seconds: 0}")
    async with serve_agent(world.create_agent(), work=False) as client:
        yield client


async def wait_for_receipt(client, id, is_done=lambda receipt: receipt["clean"]):
    for _ in range(200):
        if is_done((run := await client.run(id))["receipt"]):
            return run
        await asyncio.sleep(0.1)
    raise AssertionError(run["receipt"])


async def test_any_server_can_start_stream_approve_and_cancel_run(api_client, launch, server, thread):
    worker = launch("worker", machine="a")
    async with serve_agent(world.create_agent(), work=False) as other:
        assert (await other.request_json("POST", f"/runs/{await api_client.start('Hi')}/cancel"))[
            "status"
        ] == "cancelled"
        body = {
            "message": build_script(
                [{"stream_with_delay": WORDS}, tool_call("book", room="vip")], tool_call("sleep_for", seconds=60)
            )
        }
        replies = await asyncio.gather(
            *(client.post("/runs", json=body | {"thread_id": thread}) for client in (api_client, other) * 4)
        )
        assert sorted(reply.status_code for reply in replies) == [202] + [409] * 7
        (id,) = (reply.json()["id"] for reply in replies if reply.is_success)
        await worker.wait_until_ready()
        events = await api_client.events(id, stop=lambda event: event["type"] == "text")
        assert get_reply_text(events) != WORDS
        assert get_reply_text([*events, *await other.events(id, events[-1]["sse"], until="waiting")]) == WORDS
        await other.approve(id)
        await wait_until(lambda: "note sleeping" in server.list_actions(thread))
        assert (await api_client.request_json("POST", f"/runs/{id}/cancel"))["receipt"]["clean"]
    assert server.list_actions(thread) == ["book vip", "note sleeping", "unbook vip"]
    assert "hook" in [record["message"] for record in worker.read_log_records()]


async def test_killed_worker_run_resumes_and_orphan_is_reaped_on_restart(api_client, launch, server, thread):
    first = await launch("worker", machine="a").wait_until_ready()
    steps = (
        tool_call("login"),
        tool_call("spawn"),
        tool_call("book", room="4", delay=30),
        tool_call("watch", page="p", token="$secret"),
    )
    id = await api_client.start(build_script(*steps, "Done."), thread)
    await wait_until(lambda: "book 4" in server.list_actions(thread))
    assert list(Path(".quiesce-shared/work").iterdir())
    first.kill()
    launch("worker", machine="b")
    run, pid = await api_client.wait_until_settled(id), int(server.list_actions(thread)[1].split()[-1])
    assert server.list_actions(thread)[2:] == ["book 4", "watch p", "unwatch p", "unlogin"] and run["answer"] == "Done."
    assert is_alive(pid) and [item["tool"] for item in run["receipt"]["unstopped"]] == ["machine"]
    launch("worker", machine="a")
    receipt = (await wait_for_receipt(api_client, id, lambda receipt: not receipt["unstopped"]))["receipt"]
    assert [item["tool"] for item in receipt["unknown"]] == ["book"] and not receipt["leaked"]
    assert not is_alive(pid) and not list(Path(".quiesce-shared/work").iterdir())


async def test_cancel_from_another_machine_cleans_up_both_machines(database, server, thread, home):
    def create_agent_on(name):
        return Agent(tools=[world.spawn, world.book, write_file], home=home / name, name="two")

    Path("a.txt").write_text("Before")
    async with create_agent_on("a") as first_agent, create_agent_on("b") as second_agent:
        run = await first_agent.run(
            build_script(
                tool_call("spawn"),
                tool_call("write_file", path="a.txt", content="After"),
                tool_call("book", room="vip"),
            ),
            thread,
        )
        await run.approve()
        await run.wait()
        assert Path("a.txt").read_text() == "After" and (await (await second_agent.get(run.id)).cancel()).receipt.clean
    assert Path("a.txt").read_text() == "Before" and not is_alive(int(server.list_actions(thread)[0].split()[-1]))


async def test_suspended_worker_starts_no_calls_and_undoes_late_effect(api_client, launch, server, thread):
    worker = await launch("worker", machine="a").wait_until_ready()
    id = await api_client.start(
        build_script(tool_call("book", room="late"), tool_call("invite", who="Li"), "Done."), thread
    )
    await api_client.events(id, stop=lambda event: event["type"] == "tool_call")
    await asyncio.sleep(0.2)
    worker.signal(signal.SIGSTOP)
    run = await api_client.request_json("POST", f"/runs/{id}/cancel")
    events = await api_client.events(id)
    worker.signal(signal.SIGCONT)
    assert (run["status"], [item["tool"] for item in run["receipt"]["unknown"]]) == ("cancelled", ["book"])
    assert (await api_client.wait_until_settled(await api_client.start("Hi")))["answer"] == "Hello."
    await wait_until(lambda: server.list_actions(thread) in ([], ["book late", "unbook late"]))
    assert await api_client.events(id) == events and "taken for dead" in worker.log.read_text()


async def test_partitioned_worker_loses_run_ownership(api_client, postgres, database, server, thread, home):
    async with TcpProxy(postgres.port) as proxy:
        url = postgres.url(database.rpartition("/")[2], proxy.port)
        async with serve_agent(world.create_agent(database_url=url, home=home / "a")) as isolated_client:
            steps = tool_call("book", room="4", delay=0.5), tool_call("invite", who="Li"), "Done."
            id = await api_client.start(build_script(*steps), thread)
            await wait_until(lambda: server.list_actions(thread))
            proxy.disconnect()
            await wait_until(lambda: isolated_client.app.service.store.db.connection.is_down)
            assert [(await isolated_client.get(path)).status_code for path in ("/health", "/runs")] == [503, 503]
            async with serve_agent(world.create_agent(home=home / "b")):
                assert (await api_client.wait_until_settled(id))["answer"] == "Done."
            proxy.is_disconnected = False
            assert (await api_client.wait_until_settled(await api_client.start("Hi")))["answer"] == "Hello."
    assert server.list_actions(thread) == ["book 4", "invite Li"]


@pytest.mark.parametrize("is_delivered", [True, False], ids=["response lost", "request lost"])
async def test_commit_on_broken_connection_is_applied_once(postgres, database, server, is_delivered):
    async with TcpProxy(postgres.port) as proxy:
        url = postgres.url(database.rpartition("/")[2], proxy.port)
        async with world.create_agent(database_url=url) as agent:
            proxy.break_on = (b"COMMIT", is_delivered)
            run = await agent.start(build_script(tool_call("book", room="4"), tool_call("book", room="vip")))
            async for _ in run:
                proxy.break_on = (b"COMMIT", is_delivered)
            assert (await agent.get(run.id)).events == run.events and len(
                await agent.manager.resources.store.queries.list_latest(9)
            ) == 1
            assert (await run.cancel()).receipt.clean and server.list_actions(run.thread_id) == ["book 4", "unbook 4"]


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_runs_survive_postgres_restart(api_client, postgres, server, thread, home, mode):
    async with serve_agent(world.create_agent(home=home / "a"), runs=1):
        steps = tool_call("book", room="4", delay=0.5), {"stream_with_delay": WORDS}
        ids = await api_client.start(build_script(*steps), thread), await api_client.start("Hi")
        events_task = asyncio.create_task(api_client.events(ids[0]))
        await wait_until(lambda: server.list_actions(thread))
        await asyncio.to_thread(postgres.stop, mode)
        await asyncio.sleep(3.5 if mode == "fast" else 0)  # longer than a lease
        await asyncio.to_thread(postgres.start)
        assert (
            get_reply_text(await events_task) == WORDS
            and (await api_client.wait_until_settled(ids[1]))["answer"] == "Hello."
        )
        assert (await api_client.run(ids[0]))["receipt"]["unknown"] == [] and server.list_actions(thread) == ["book 4"]


async def test_runs_survive_rolling_restart(api_client, server, home):
    steps = [tool_call("login"), *(tool_call("book", room=str(room), delay=0.2) for room in range(8)), "Done."]
    ids = [await api_client.start(build_script(*steps), f"rolling{home.parent.name}{number}") for number in range(5)]
    for machine in "abc":
        async with serve_agent(world.create_agent(home=home / machine)):
            await asyncio.sleep(0.4)
    async with serve_agent(world.create_agent()):
        runs = [await api_client.wait_until_settled(id) for id in ids]
    expected = ["login", *(f"book {room}" for room in range(8)), "unlogin"]
    assert [(run["answer"], run["receipt"]["unknown"]) for run in runs] == [("Done.", [])] * 5
    assert [server.list_actions(run["thread_id"]) for run in runs] == [expected] * 5


async def test_concurrent_startups_migrate_once(postgres, monkeypatch, home):
    monkeypatch.setenv("QUIESCE_SECRET_KEY", pg.KEY)
    url = postgres.create()
    agents = [Agent(tools=[world.calculator], database_url=url, home=home / str(number)) for number in range(5)]
    results = await asyncio.gather(*(agent.call("calculator", expression="6*7") for agent in agents))
    assert {result.data for result in results} == {42} and len(postgres.execute_sql("TABLE meta", url)) == 1
    assert postgres.execute_sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", url) == [(0,)]


async def test_format_3_queue_is_migrated_with_jobs(database, postgres, server, thread):
    def read_schema():
        functions = "SELECT proname FROM pg_proc WHERE pronamespace = 'quiesce'::regnamespace"
        return sorted(postgres.execute_sql(f"{functions} UNION SELECT indexname FROM pg_indexes", database))

    async with serve_agent(world.create_agent(), work=False) as api_client:
        id, expected_schema = (
            await api_client.start(build_script(tool_call("book", room="4"), "Done."), thread),
            read_schema(),
        )
    with psycopg.connect(database, options="-c search_path=quiesce") as db:
        job = db.execute("SELECT queue_name, task_name, args::text FROM procrastinate_jobs").fetchone()
        for kind, name, catalog, condition in [
            ("TABLE", "relname", "pg_class", "relkind = 'r'"),
            ("FUNCTION", "proname", "pg_proc", "true"),
            ("TYPE", "typname", "pg_type", "true"),
        ]:
            query = f"SELECT {name} FROM {catalog} WHERE {name} LIKE 'procrastinate%' AND {condition}"
            db.execute(
                f"DROP {kind} {', '.join(object_name for (object_name,) in db.execute(query).fetchall())} CASCADE"
            )
        for file in sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql")):
            if file.name < "03.11":
                db.execute(file.read_bytes())
                db.commit()
        db.execute("INSERT INTO procrastinate_jobs (queue_name, task_name, args) VALUES (%s, %s, %s)", job)
        db.execute("DROP TABLE agents; UPDATE meta SET format = 3")
    assert read_schema() != expected_schema
    async with serve_agent(world.create_agent()) as client:
        assert (await client.wait_until_settled(id))["answer"] == "Done." and server.list_actions(thread) == ["book 4"]
        assert (await client.wait_until_settled(await client.start("Hi")))["answer"] == "Hello."
    assert read_schema() == expected_schema


async def test_invalid_key_volume_or_url_fails_at_startup(api_client, database, postgres, monkeypatch, tmp_path):
    async def get_startup_error(**options):
        with pytest.raises((StorageError, ConfigError)) as caught:
            async with create_app(world.create_agent(**options), tokens=TOKENS, canary_seconds=0).lifespan():
                pass
        assert pg.PASSWORD not in str(caught.value)
        return str(caught.value)

    assert "Mount the same volume" in await get_startup_error(workspace=tmp_path / "own")
    assert "password authentication failed" in await get_startup_error(database_url=database.replace(":pg-", ":no-"))
    assert "does not exist" in await get_startup_error(database_url=postgres.url("none"))
    assert "must look like" in await get_startup_error(database_url=database.replace("postgresql", "mysql"))
    monkeypatch.setenv("QUIESCE_SECRET_KEY", "another-key-0123456789")
    assert "is not the key" in await get_startup_error()
    monkeypatch.delenv("QUIESCE_SECRET_KEY")
    result = await asyncio.to_thread(run_cli, "worker")
    assert result.returncode == 2 and "set QUIESCE_SECRET_KEY" in result.stderr


async def test_move_migrates_all_home_data_to_postgres(server, thread, request, home, monkeypatch):
    def create_file_agent():
        return Agent(tools=[write_file, world.book], name="filer")

    crash_script = build_script(
        tool_call("login"),
        tool_call("spawn"),
        tool_call("book", room="4"),
        tool_call("watch", page="p", token="$secret"),
        "Done.",
    )
    assert (
        await victim.wait_for_exit(victim.start_process(crash_script, thread, point="call.recorded", occurrence=3))
        == -9
    )
    Path("a.txt").write_text("Before")
    async with world.create_agent() as agent, create_file_agent() as file_agent:
        completed_run = await agent.run("你好", "old", "ann")
        waiting = await agent.run(
            build_script(tool_call("delegate", tasks=[build_script(tool_call("book", room="vip"), "Booked.")]), "Done.")
        )
        await agent.memory.add("I like tea", user_id="ann")
        writing_run = await file_agent.run(
            build_script(tool_call("write_file", path="a.txt", content="After"), tool_call("book", room="vip"))
        )
        await writing_run.approve()
        await writing_run.wait()
        expected_events = [
            (await agent.get(row.id)).events for row in await agent.manager.resources.store.queries.list_latest(9)
        ]
        request.getfixturevalue("database")
        rejected_move = await asyncio.to_thread(run_cli, "move", "--agent", "support.world:agent")
        assert rejected_move.returncode == 2 and "Another process" in rejected_move.stderr
    assert (home / "quiesce.db").exists() and find_on_disk(home, "I like tea")
    assert json.loads(run_cli("move", "--agent", "support.world:agent", "--json").stdout)["runs"] == 4
    assert not (home / "quiesce.db").exists() and not find_on_disk(home.parent, world.TOKEN)
    async with world.create_agent() as agent, create_file_agent() as file_agent:
        assert [
            (await agent.get(row.id)).events for row in await agent.manager.resources.store.queries.list_latest(9)
        ] == expected_events
        (crashed,) = await agent.recover()
        assert (await crashed.wait()).answer == "Done." and crashed.receipt.clean
        assert server.list_actions(thread)[2:] == ["book 4", "watch p", "unwatch p", "unlogin"]
        assert not is_alive(int(server.list_actions(thread)[1].split()[-1]))
        await (run := await agent.get(waiting.id)).approve()
        assert (await run.wait()).answer == "Done." and run.workers[0].answer == "Booked."
        await agent.run("More tea", completed_run.thread_id, "ann")
        assert "你好" in str(server.requests[-1]) and "I like tea" in str(server.requests[-1])
        await (await file_agent.get(writing_run.id)).cancel()
        assert Path("a.txt").read_text() == "Before" and len(await file_agent.restore(writing_run.id)) == 1


async def test_compose_server_and_worker_complete_run(postgres, launch, server, monkeypatch, tmp_path):
    """Run the commands of compose.yaml without Docker, with local hosts and directories substituted."""
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    variables = {
        **os.environ,
        "POSTGRES_PASSWORD": pg.PASSWORD,
        "QUIESCE_SECRET_KEY": pg.KEY,
        "QUIESCE_TOKEN": TOKENS["ann"],
    }
    Path("quiesce.yaml").write_text((ROOT / "deploy/quiesce.yaml").read_text().replace("/workspace", str(tmp_path)))
    database_address, processes = postgres.create().rpartition("@")[2], []
    for name in ("server", "worker"):
        env = services[name]["environment"]
        env = {
            key: re.sub(r"\$\{(\w+).*\}", lambda match: variables.get(match[1], ""), value)
            for key, value in env.items()
        }
        env["QUIESCE_DATABASE_URL"] = env["QUIESCE_DATABASE_URL"].replace("postgres/quiesce", database_address)
        command = [
            {"0.0.0.0": "127.0.0.1", "8000": "0"}.get(argument, argument) for argument in services[name]["command"]
        ]
        processes.append(launch(*command, agent=None, machine=name, **env))
    async with (
        Client((await processes[0].wait_until_ready()).url) as client,
        Client((await processes[1].wait_until_ready()).url) as worker,
    ):
        run = await client.wait_until_settled(
            await client.start(build_script(tool_call("write_file", path="a.md", content="Hi"), "Done."))
        )
        assert run["answer"] == "Done." and (await client.get("/files/a.md")).text == "Hi"
        assert [(await worker.get(path)).status_code for path in ("/health", "/metrics", "/runs")] == [200, 200, 404]


async def test_advisory_lock_blocks_only_its_thread(database, server):
    async with world.create_agent() as agent:
        with psycopg.connect(database) as lock_holder:
            lock_holder.execute("SELECT pg_advisory_xact_lock(hashtextextended('held', 0))")
            blocked = asyncio.create_task(agent.run("Hi", "held"))
            await asyncio.sleep(0.1)
            assert (await agent.run("Hi")).answer == "Hello." and not blocked.done()
        assert (await blocked).answer == "Hello."


async def test_agent_on_same_machine_does_not_reap_hook_process(database):
    @tool
    def acquire_resource() -> None:
        """Acquire a resource."""

    acquire_resource.release(lambda call: subprocess.run(["sleep", "2"], check=True) and None)
    async with (
        Agent(ScriptedModel([call(acquire_resource), "Done."]), tools=[acquire_resource]) as agent,
        Agent(tools=[acquire_resource]) as other_agent,
    ):
        await other_agent.call("nothing")
        assert (await agent.run("Go")).receipt.clean
