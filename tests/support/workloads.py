"""Tools that use a resource of the host through a real library, in a loop, and checks that the resource is intact.

Each workload is an async generator function. It takes the servers, and yields the tool's step and the check. The
check returns whether the resource is intact, once no tool is using it.
"""

import asyncio
import importlib
import inspect
import io
import logging
import queue
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import asyncpg
import httpx
import psycopg
import redis
import redis.asyncio
import requests
import sqlalchemy
import tenacity
from aiohttp import web
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from quiesce import Agent, tool
from quiesce.testing import ScriptedModel, call
from support.server import LoopbackServer

POOL_SIZE, CONCURRENT_RUNS = 2, 4  # so that some runs wait for the resource
WORKLOADS = {}


class EchoServer(LoopbackServer):
    def _get_routes(self):
        return [web.get("/{text}", self._echo)]

    async def _echo(self, request):
        await asyncio.sleep(0.002)
        return web.Response(text=request.match_info["text"])


@dataclass
class Servers:
    postgres_url: str
    redis_port: int
    http_url: str

    def has_open_transaction(self):
        with psycopg.connect(self.postgres_url) as connection:
            query = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
            return bool(connection.execute(query).fetchall())


def register_workload(function):
    WORKLOADS[function.__name__.removeprefix("use_")] = asynccontextmanager(function)
    return function


@register_workload
async def use_psycopg(servers):
    def run_step():
        with lock, connection.transaction():
            connection.execute("SELECT pg_sleep(0.001)")

    lock = threading.Lock()
    with psycopg.connect(servers.postgres_url, autocommit=True) as connection:
        yield run_step, lambda: not lock.locked() and connection.info.transaction_status.name == "IDLE"


@register_workload
async def use_psycopg_pool(servers):
    def run_step():
        with pool.connection() as connection:
            connection.execute("SELECT pg_sleep(0.001)")
        connection = pool.getconn()
        cursor = connection.cursor()
        try:
            cursor.execute("SELECT 1")
        finally:
            connection.rollback()
            pool.putconn(connection)

    with ConnectionPool(servers.postgres_url, min_size=POOL_SIZE, open=True) as pool:
        yield run_step, lambda: pool.get_stats()["pool_available"] == POOL_SIZE


@register_workload
async def use_psycopg_async_pool(servers):
    async def run_step():
        async with pool.connection() as connection:
            await connection.execute("SELECT pg_sleep(%s)", [random.choice([0.001] * 9 + [0.3])])

    async with AsyncConnectionPool(servers.postgres_url, min_size=POOL_SIZE, open=False) as pool:
        yield run_step, lambda: pool.get_stats()["pool_available"] == POOL_SIZE


@register_workload
async def use_sqlalchemy(servers):
    def run_step():
        with Session(engine) as session, session.begin():
            session.execute(sqlalchemy.text("SELECT pg_sleep(0.001)"))

    url = servers.postgres_url.replace("postgresql:", "postgresql+psycopg:")
    engine, events = sqlalchemy.create_engine(url, pool_size=POOL_SIZE, max_overflow=0), Counter()
    sqlalchemy.event.listen(engine, "checkout", lambda *arguments: events.update(["checkout"]))
    sqlalchemy.event.listen(engine, "checkin", lambda *arguments: events.update(["checkin"]))
    yield run_step, lambda: not engine.pool.checkedout() and events["checkout"] == events["checkin"]
    engine.dispose()


@register_workload
async def use_sqlalchemy_async(servers):
    async def run_step():
        async with engine.begin() as connection:
            await connection.execute(sqlalchemy.text(f"SELECT pg_sleep({random.choice([0.001] * 9 + [0.3])})"))

    url = servers.postgres_url.replace("postgresql:", "postgresql+asyncpg:")
    engine = create_async_engine(url, pool_size=POOL_SIZE, max_overflow=0)
    yield run_step, lambda: not engine.pool.checkedout()
    await engine.dispose()


@register_workload
async def use_asyncpg(servers):
    async def run_step():
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute(f"SELECT pg_sleep({random.choice([0.001] * 9 + [0.3])})")

    async with asyncpg.create_pool(servers.postgres_url, min_size=POOL_SIZE, max_size=POOL_SIZE) as pool:
        yield run_step, lambda: pool.get_idle_size() == pool.get_size()


@register_workload
async def use_redis(servers):
    def run_step():
        with client.lock("lock", sleep=0.001), client.pipeline() as pipeline:
            pipeline.incr("first").incr("second").execute()

    def check_resource():
        is_paired = client.get("first") == client.get("second") and not client.exists("lock")
        return is_paired and pool.pool.qsize() == POOL_SIZE and client.echo("reply") == b"reply"

    pool = redis.BlockingConnectionPool(POOL_SIZE, host="127.0.0.1", port=servers.redis_port)
    with redis.Redis(connection_pool=pool) as client:
        yield run_step, check_resource


@register_workload
async def use_redis_async(servers):
    async def run_step():
        text = str(random.random())
        assert await client.echo(text) == text.encode()
        await client.blpop("empty", random.choice([0.001] * 9 + [0.3]))

    async def check_resource():
        return not pool._in_use_connections and await client.echo("reply") == b"reply"

    pool = redis.asyncio.BlockingConnectionPool(POOL_SIZE, host="127.0.0.1", port=servers.redis_port)
    async with redis.asyncio.Redis.from_pool(pool) as client:
        yield run_step, check_resource


@register_workload
async def use_requests(servers):
    def run_step():
        text = str(random.random())
        with session.get(f"{servers.http_url}/{text}", stream=True) as response:
            assert response.text == text

    def check_resource():
        pools = adapter.poolmanager.pools
        return all(pools[key].pool.qsize() == POOL_SIZE for key in pools.keys())  # noqa: SIM118 - the container has no iterator

    with requests.Session() as session:
        session.mount("http://", adapter := requests.adapters.HTTPAdapter(pool_maxsize=POOL_SIZE, pool_block=True))
        yield run_step, check_resource


def has_idle_pool(client):
    pool = client._transport._pool
    return not pool._requests and all(connection.is_idle() or connection.is_closed() for connection in pool.connections)


@register_workload
async def use_httpx(servers):
    def run_step():
        text = str(random.random())
        assert client.get(f"{servers.http_url}/{text}").text == text

    with httpx.Client(limits=httpx.Limits(max_connections=POOL_SIZE)) as client:
        yield run_step, lambda: has_idle_pool(client)


@register_workload
async def use_httpx_async(servers):
    async def fetch(text):
        assert (await client.get(f"{servers.http_url}/{text}")).text == text

    async def run_step():
        await asyncio.gather(fetch("first"), fetch("second"))

    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=POOL_SIZE)) as client:
        yield run_step, lambda: has_idle_pool(client)


def is_free(lock):
    """Try `lock` from a new thread, so that a reentrant lock leaked by another thread counts as held."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


@register_workload
async def use_logging(servers):
    class Handler(logging.StreamHandler):
        def emit(self, record):
            self.stream.write("<")
            super().emit(record)
            self.stream.write(">")

    def check_resource():
        text = stream.getvalue()
        stream.truncate(stream.seek(0))
        return text.count("<") == text.count(">") and is_free(handler.lock) and is_free(logging._lock)

    logger = logging.Logger("workload")
    logger.addHandler(handler := Handler(stream := io.StringIO()))
    yield lambda: logging.getLogger("workload") and logger.warning("Step %s", 1), check_resource


@register_workload
async def use_tenacity(servers):
    def fail():
        with semaphore:
            raise OSError

    def run_step():  # decorated for each call, since concurrent calls would race on tenacity's shared statistics
        tenacity.retry(wait=tenacity.wait_fixed(0.001))(fail)()

    semaphore = threading.Semaphore(POOL_SIZE)
    yield run_step, lambda: semaphore._value == POOL_SIZE


@register_workload
async def use_threading(servers):
    @contextmanager
    def hold_lock(lock):
        lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def run_step():
        lock = random.choice(locks)
        with lock:
            sum(range(200))
        with hold_lock(lock):
            sum(range(200))
        lock.acquire()
        try:
            sum(range(200))
        finally:
            lock.release()
        lock.acquire()
        sum(range(200))
        lock.release()

    kinds = threading.Lock, threading.RLock, threading.Semaphore, threading.BoundedSemaphore, threading.Condition
    locks = [kind() for kind in kinds]
    yield run_step, lambda: all(map(is_free, locks))


@register_workload
async def use_queue(servers):
    def run_step():
        token = tokens.get()
        try:
            jobs.put(token)
            jobs.get()
            sum(range(200))
            jobs.task_done()
        finally:
            tokens.put(token)

    tokens, jobs = queue.Queue(), queue.Queue()
    for token in range(POOL_SIZE):
        tokens.put(token)
    yield (
        run_step,
        lambda: tokens.qsize() == POOL_SIZE and jobs.unfinished_tasks == jobs.qsize() and is_free(jobs.mutex),
    )


@register_workload
async def use_first_import(servers):
    def unload_modules():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(("markdown_it", "mdurl"))}

    def check_resource():
        is_fully_imported = "markdown_it" in sys.modules or not any(
            name.startswith("markdown_it") for name in sys.modules
        )
        html = importlib.import_module("markdown_it").MarkdownIt().render("*a*")
        unload_modules()
        return is_fully_imported and html == "<p><em>a</em></p>\n"

    loaded = unload_modules()
    yield lambda: importlib.import_module("markdown_it"), check_resource
    sys.modules.update(loaded)


async def poll_until(condition, seconds):
    """Return whether `condition`, which may be async, holds within `seconds`."""
    deadline = time.monotonic() + seconds
    while not (await result if inspect.isawaitable(result := condition()) else result):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.005)
    return True


async def cancel_at_random(name, servers, cancel_count, seed):
    """Cancel runs of a workload at random moments. Return the violations by kind, and the cancel durations."""
    generator, violations, durations = random.Random(seed), Counter(), []
    started_calls, step_counts = set(), Counter()
    random.seed(seed)

    def run_loop(call_number: int):
        started_calls.add(call_number)
        while True:
            run_step()
            step_counts[call_number] += 1

    async def run_loop_async(call_number: int):
        started_calls.add(call_number)
        while True:
            await run_step()
            step_counts[call_number] += 1

    async def cancel_run(agent, call_number):
        run = await agent.start(str(call_number))
        await poll_until(lambda: call_number in started_calls, 20)
        await asyncio.sleep(generator.random() * 0.02)
        start_time = time.monotonic()
        await run.cancel()
        durations.append(time.monotonic() - start_time)
        step_count = step_counts[call_number]
        violations["unclean receipts"] += not await poll_until(lambda: run.receipt.clean, 10)
        violations["tools that raised"] += run.status != "cancelled"
        return lambda: step_counts[call_number] != step_count

    model = ScriptedModel(lambda prompt: call("loop", call_number=int(prompt[-1].text)))
    while len(durations) < cancel_count:  # a corrupted resource is replaced
        async with WORKLOADS[name](servers) as (run_step, check_resource):
            loop_tool = tool(
                run_loop_async if inspect.iscoroutinefunction(run_step) else run_loop,
                name="loop",
                read_only=True,
                retries=0,
            )
            async with Agent(model, tools=[loop_tool], name="workloads", database_url="") as agent:
                while len(durations) < cancel_count:
                    numbers = range(len(durations), len(durations) + CONCURRENT_RUNS)
                    progress_checks = await asyncio.gather(*(cancel_run(agent, number) for number in numbers))
                    is_healthy = await poll_until(check_resource, 3)
                    if is_healthy and name.startswith(("psycopg", "sqlalchemy", "asyncpg")):
                        is_healthy = await poll_until(lambda: not servers.has_open_transaction(), 3)
                    violations["tools that kept running"] += sum(has_progressed() for has_progressed in progress_checks)
                    if not is_healthy:
                        violations["corrupted resources"] += 1
                        break
    return +violations, durations
