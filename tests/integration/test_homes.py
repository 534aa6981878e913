"""Homes stored by earlier versions load completely, and their runs resume. The fixture homes are immutable."""

import shutil
from pathlib import Path

import pytest
from homes.freeze import create_agent
from support.checks import run_cli

from quiesce.checkpoints.migrations import FORMAT

HOMES = sorted((Path(__file__).parents[1] / "homes").glob("format-*"))


def test_current_format_has_fixture_home():
    assert f"format-{FORMAT}" in [path.name for path in HOMES]


@pytest.mark.parametrize("fixture_home", HOMES, ids=lambda path: path.name)
async def test_fixture_home_loads_and_resumes_runs(fixture_home, storage, home, server):
    shutil.copytree(fixture_home, home)
    server.log.clear()
    server.duplicate_actions.clear()
    if storage == "postgres":
        assert run_cli("move", "--agent", "support.world:agent").returncode == 0
    async with create_agent() as agent:
        crashed, waiting, finished = [
            await agent.get(row.id) for row in await agent.manager.resources.store.queries.list_latest(9)
        ]
        assert (finished.answer, finished.receipt.standing[0].args["room"]) == ("订好了。", "一号")
        await agent.run("More tea?", "finished", "ann")
        assert "Booked 一号" in str(server.requests[-1]) and "I like tea" in str(server.requests[-1])

        await waiting.approve()
        assert (await waiting.wait()).answer == "Done." and waiting.receipt.clean
        assert server.list_actions("waiting") == ["book vip", "watch p", "unwatch p"]

        assert [run.id for run in await agent.recover()] == [crashed.id]
        assert (await crashed.wait()).answer == "Done." and server.list_actions("crashed") == ["watch p", "unwatch p"]
        sections = crashed.receipt.unknown, crashed.receipt.released
        assert [[item.tool for item in section] for section in sections] == [["book"], ["watch", "login"]]
