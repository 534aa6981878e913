"""The agents and the HTTP client of the service benchmarks."""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import orjson
from support.service import TOKENS, ServiceProcess

from benchmarks.endpoint import lookup, serve_endpoint
from quiesce import Agent, tool


def __getattr__(name):
    """Create `agent`, whose tool is read-only, or `effects`, whose calls are synced to disk first and can be undone."""
    if name not in ("agent", "effects"):
        raise AttributeError(name)
    lookup_tool = tool(lookup, read_only=name == "agent")
    if name == "effects":
        lookup_tool.undo(lambda call: None)
    if delay := float(os.environ.get("SYNC_MS", 0)) / 1000:
        os.fsync = lambda descriptor, sync=os.fsync: sync(descriptor) or time.sleep(delay)
    return Agent(tools=[lookup_tool], name="served")


@contextmanager
def open_test_environment(**settings):
    """Yield a function that starts `quiesce serve` or `quiesce worker` with `settings` in a temporary directory."""
    processes, repository_root = [], Path(__file__).parent.parent
    with serve_endpoint() as url, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(QUIESCE_HOME=f"{directory}/home", QUIESCE_MODEL="m", OPENAI_BASE_URL=url)
        os.environ["PYTHONPATH"] += f":{repository_root}"
        Path("quiesce.yaml").write_bytes(orjson.dumps({"service": {"rate": 10**6, "queue": 10**5, **settings}}))

        def start_process(*arguments, **options):
            processes.append(ServiceProcess(*arguments, **{"agent": "benchmarks.served:agent", **options}))
            return processes[-1]

        try:
            yield start_process
        finally:
            os.chdir(repository_root)
            for process in processes:
                process.kill()


def create_client(url, **connector_options):
    headers, timeout = {"Authorization": f"Bearer {TOKENS['ann']}"}, aiohttp.ClientTimeout(total=600)
    connector = aiohttp.TCPConnector(**{"limit": 0, "keepalive_timeout": 2} | connector_options)
    return aiohttp.ClientSession(url, headers=headers, timeout=timeout, raise_for_status=True, connector=connector)


async def submit_run(http, message):
    async with http.post("/runs", json={"message": message}) as response:
        return (await response.json())["id"]


async def iter_events(http, run_id):
    async with http.get(f"/runs/{run_id}/events") as response:
        async for line in response.content:
            if line.startswith(b"data: "):
                yield orjson.loads(line[6:])


def format_percentiles(values, scale=1000):
    values = sorted(values)
    return "median {:.0f}, 99th {:.0f}, worst {:.0f}".format(
        *(scale * values[int(quantile * (len(values) - 1))] for quantile in (0.5, 0.99, 1))
    )
