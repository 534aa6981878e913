"""A short, seeded pass of `benchmarks.cancel_safety`."""

import os
import shutil

import pytest
from support.redis_server import run_redis
from support.workloads import WORKLOADS, EchoServer, Servers, cancel_at_random


@pytest.fixture(scope="module")
def servers(postgres):
    if not shutil.which("redis-server"):
        (pytest.fail if os.environ.get("CI_NEEDS_ALL") else pytest.skip)("Redis is not installed")
    with run_redis() as redis_port, EchoServer() as echo:
        yield Servers(postgres.create(), redis_port, echo.url)


@pytest.mark.parametrize("name", WORKLOADS)
async def test_random_cancels_leave_resources_intact(name, servers):
    violations, durations = await cancel_at_random(name, servers, cancel_count=20, seed=0)
    assert violations == {} and len(durations) == 20
