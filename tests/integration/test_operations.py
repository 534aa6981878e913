"""Logs, metrics and traces."""

import asyncio
import signal
from pathlib import Path

from aiohttp import web
from langchain_core.callbacks import BaseCallbackHandler
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from support import world
from support.checks import wait_until
from support.server import LoopbackServer, build_script, tool_call
from support.service import TOKENS, Client, serve_agent

from quiesce import Agent
from quiesce.testing import ScriptedModel

TASK = build_script(
    tool_call("login"), tool_call("raise_error", kind="bug"), tool_call("book", room="a private room"), "Done."
)


class Collector(LoopbackServer):
    """A mock OTLP collector and LangSmith endpoint."""

    def __init__(self):
        super().__init__()
        self.requests = []

    def _get_routes(self):
        async def record_request(request):
            self.requests.append((request.path, await request.read()))
            return web.json_response({})

        return [web.route("*", "/{path:.*}", record_request)]

    @property
    def env(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "LANGSMITH_ENDPOINT": self.url, "LANGSMITH_API_KEY": "none"}


async def run_task_and_stop(process):
    async with Client((await process.wait_until_ready()).url) as client:
        run = await client.wait_until_settled(await client.start(TASK))
    process.signal(signal.SIGTERM)
    assert await process.wait_for_exit() == 0
    return run


async def test_json_logs_have_run_id_without_content_or_telemetry(launch):
    with Collector() as collector:
        run = await run_task_and_stop(process := launch(**collector.env))
    run_records = [record for record in process.read_log_records() if record.get("run_id") == run["id"]]
    assert {"request", "status", "model_call", "tool_result", "hook"} <= {record["message"] for record in run_records}
    assert [record["left"] for record in run_records if record["message"].endswith("is not clean.")] == [
        ["raise_error"]
    ]
    assert {record["user_id"] for record in run_records} == {"local"} and collector.requests == []
    assert not any(text in process.log.read_text() for text in (world.TOKEN, TOKENS["ann"], "private room"))


async def test_spans_follow_genai_conventions(launch):
    Path("quiesce.yaml").write_text("service: {otel: true}")
    with Collector() as collector:
        run = await run_task_and_stop(launch(**collector.env))
    exports = [ExportTraceServiceRequest.FromString(body) for path, body in collector.requests if path == "/v1/traces"]
    scopes = [scope for export in exports for resource in export.resource_spans for scope in resource.scope_spans]
    spans = {span.name: span for scope in scopes if scope.scope.name == "quiesce" for span in scope.spans}
    root = spans.pop("invoke_agent world")
    assert spans.keys() == {"chat scripted", "execute_tool login", "execute_tool raise_error", "execute_tool book"}
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    attributes = {
        attribute.key: attribute.value.string_value or attribute.value.int_value
        for attribute in spans["chat scripted"].attributes
    }
    assert (attributes["gen_ai.operation.name"], attributes["gen_ai.conversation.id"]) == ("chat", run["thread_id"])
    assert attributes["gen_ai.usage.input_tokens"] > 0 and spans["execute_tool raise_error"].status.code == 2
    assert "private room" not in repr(exports)


async def test_service_supports_langsmith_tracing(launch):
    with Collector() as collector:
        await run_task_and_stop(
            launch(**collector.env, LANGSMITH_TRACING="true", LANGSMITH_DISABLE_RUN_COMPRESSION="true")
        )
    payload = b"".join(body for _, body in collector.requests)
    assert all(name in payload for name in (b'"intent"', b'"cleanup"', b'"llm"')) and b"acquire" not in payload
    assert world.TOKEN.encode() not in payload


async def test_service_invokes_model_callbacks():
    class Listener(BaseCallbackHandler):
        def on_llm_new_token(self, token, **kwargs):
            tokens.append(token)

    tokens, model = [], ScriptedModel("One two")
    model.callbacks = [Listener()]
    async with serve_agent(Agent(model)) as client:
        await client.request_json("POST", "/chat", {"message": "Hi"})
    assert "".join(tokens) == "One two"


async def test_metrics_report_statuses_tokens_and_stop_latency(server):
    async with serve_agent(world.create_agent(), rate=3) as client:
        await client.request_json("POST", "/chat", {"message": "Hi"})
        await client.wait_until_settled(await client.start(build_script(tool_call("book", room="vip"))))
        id = await client.start(build_script({"hang": "…"}))
        await asyncio.gather(client.post("/runs", json={"message": "Hi"}), wait_until(lambda: server.open_streams))
        await client.request_json("POST", f"/runs/{id}/cancel")
        families = text_string_to_metric_families((await client.get("/metrics")).text)
    values = {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        "runs_total completed": 1,
        "runs_total cancelled": 1,
        "runs_total failed": 0,
        "tokens_total input": 200,
        "stop_seconds_bucket 2.0": 1,
        "runs_waiting": 1,
        "queue": 0,
        "leaks_total": 0,
        "refusals_total": 1,
        "model_calls_active": 0,
    }
    assert {name: values[f"quiesce_{name}"] for name in expected} == expected
