"""Runs the HTTP service in-process or as a subprocess, and provides a client for it."""

import asyncio
import json
import os
import socket
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import uvicorn

from quiesce.server import create_app
from support.checks import COMMAND, wait_until

TOKENS = {"ann": "token-of-ann-0123456789", "bo": "token-of-bo-0123456789"}


class Client(httpx.AsyncClient):
    def __init__(self, url, token=TOKENS["ann"]):
        headers, limits = {"Authorization": f"Bearer {token}"}, httpx.Limits(max_connections=None)
        super().__init__(base_url=url, headers=headers, timeout=60, limits=limits, verify=False, trust_env=False)
        self.url = url

    async def request_json(self, method, path, body=None, **options):
        reply = await self.request(method, path, json=body, **options)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    async def start(self, message, thread_id=None):
        return (await self.request_json("POST", "/runs", {"message": message, "thread_id": thread_id}))["id"]

    async def run(self, id):
        return await self.request_json("GET", f"/runs/{id}")

    async def events(self, id, after=None, stop=lambda event: False, **params):
        """Return the run's events, with the SSE id under `sse`. Disconnect once `stop(event)` is true."""
        events, fields = [], {}
        headers = {"Last-Event-ID": after} if after else {}
        async with self.stream("GET", f"/runs/{id}/events", headers=headers, params=params) as reply:
            assert reply.is_success, await reply.aread()
            async for line in reply.aiter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if name == "data":
                    events.append({**json.loads(value), "sse": fields["id"]})
                    if stop(events[-1]):
                        break
        return events

    async def wait_until_settled(self, id):
        await self.events(id, until="waiting")
        return await self.run(id)

    async def approve(self, id):
        decisions = [{"id": request["id"], "type": "approve"} for request in (await self.run(id))["pending"]]
        return await self.request_json("POST", f"/runs/{id}/decisions", {"decisions": decisions})


def get_reply_text(events):
    """Return the model text that a client displays for `events`, without voided retries."""
    completed_replies, reply = [], ""
    for event in events:
        if event["type"] == "text":
            reply += event["text"]
        elif event["type"] == "retry" and event["void"]:
            reply = ""
        elif event["type"] == "model_call":
            completed_replies, reply = [*completed_replies, reply], ""
    return "".join(completed_replies) + reply


@asynccontextmanager
async def serve_app(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        task = asyncio.create_task(server.serve([listener]))
        try:
            await wait_until(lambda: server.started or task.done())
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


@asynccontextmanager
async def serve_agent(agent, **settings):
    """Serve `agent` and yield a client authenticated as the user "ann"."""
    app = create_app(agent, **{"tokens": TOKENS, "canary_seconds": 0, **settings})
    async with serve_app(app) as url, Client(url) as client:
        client.app = app
        yield client


class ServiceProcess:
    """A CLI subprocess. `machine` selects a separate home directory."""

    def __init__(self, command="serve", *options, agent="support.world:agent", port=0, machine=None, **env):
        self.log = Path(tempfile.mkstemp(".log", "quiesce-", Path(os.environ["QUIESCE_HOME"]).parent)[1])
        env = {**os.environ, "QUIESCE_TOKEN": TOKENS["ann"], **env}
        env["QUIESCE_HOME"] += f"-{machine}" if machine else ""
        arguments = [*COMMAND, command, "--json", "--port", str(port), *options, *(["--agent", agent] if agent else [])]
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(arguments, env=env, stdin=-3, stdout=-1, stderr=log, text=True)
        self.pid, self.signal = self.process.pid, self.process.send_signal

    def wait_until_ready_sync(self):
        self.startup_info = json.loads(self.process.stdout.readline() or "{}")
        assert "url" in self.startup_info, (self.startup_info, self.log.read_text())
        self.url = self.startup_info["url"]
        self.port = int(self.url.rpartition(":")[2])
        return self

    async def wait_until_ready(self):
        return await asyncio.to_thread(self.wait_until_ready_sync)

    async def wait_for_exit(self, seconds=30):
        await wait_until(lambda: self.process.poll() is not None, seconds)
        return self.process.returncode

    def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def read_log_records(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]
