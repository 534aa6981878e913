"""The model HTTP client, tested against a loopback server."""

import asyncio
import json
import os
import socket
import ssl

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer
from langchain_core.language_models import GenericFakeChatModel
from langchain_openai import ChatOpenAI
from support.checks import wait_until
from support.server import build_delta, build_script, encode_sse, tool_call

from quiesce import Agent, ConfigError, ModelSettings
from quiesce.tools.builtin import calculator

TASK = build_script(tool_call("calculator", expression="6*7"), "It is 42.")


def enqueue_response(server, *events, status=200, headers=None):
    server.queued_responses.append(
        (status, encode_sse(*events) if status == 200 else json.dumps(events[0]).encode(), headers or {})
    )


def get_tool_results(run):
    return [event.result.text for event in run.events if event.type == "tool_result"]


async def test_langchain_model_calls_tools(server):
    model = ChatOpenAI(model="m", base_url=f"{server.url}/v1", api_key="none")
    run = await Agent(model, tools=[calculator]).run(TASK)
    assert (run.answer, get_tool_results(run)) == ("It is 42.", ["42"])


async def test_model_without_tool_calling_uses_json_actions():
    replies = ['```json\n{"tool": "calculator", "args": {"expression": "6*7"}}\n```', '{"answer": "It is \\"42\\"."}']
    run = await Agent(GenericFakeChatModel(messages=iter(replies)), tools=[calculator]).start("Go")
    assert "".join([event.text async for event in run if event.type == "text"]) == run.answer == 'It is "42".'
    assert get_tool_results(run) == ["42"]


async def test_endpoint_without_tool_calling_uses_json_actions(server):
    enqueue_response(server, {"error": {"message": "this model does not support tools"}}, status=400)
    enqueue_response(server, build_delta("stop", content='{"tool": "calculator", "args": {"expression": "6*7"}}'))
    run = await Agent(tools=[calculator]).run("Go")
    assert (get_tool_results(run), run.answer) == (["42"], "Hello.") and "tools" not in server.requests[-1]


async def test_truncated_answer_is_reported_in_reason(server):
    enqueue_response(server, build_delta("length", content="It begins"))
    run = await Agent().run("Go")
    assert run.answer == "It begins" and "cut off" in run.reason


@pytest.mark.parametrize(
    ("first_chunk", "expected_text"), [("Hel", "Hello."), ("Hello. And ", "Hello. And |Hello."), ("Hi ", "Hi |Hello.")]
)
async def test_retry_does_not_duplicate_streamed_text(server, first_chunk, expected_text):
    enqueue_response(server, {"error": "busy"}, status=429, headers={"Retry-After": "0"})
    enqueue_response(server, build_delta(content=first_chunk))
    run = await Agent().start("Go")
    chunks = [e.text if e.type == "text" else "|" async for e in run if e.type == "text" or getattr(e, "void", False)]
    assert ("".join(chunks), run.answer) == (expected_text, "Hello.")


async def test_fallback_model_is_used_for_rest_of_run(server):
    enqueue_response(server, {"error": "down"}, status=503)
    run = await Agent(ModelSettings(max_retries=0, fallback="fallback"), tools=[calculator]).run(TASK)
    assert (run.answer, [request["model"] for request in server.requests]) == (
        "It is 42.",
        ["scripted", "fallback", "fallback"],
    )


def test_api_key_is_not_inherited_by_other_endpoint():
    model = ModelSettings(
        name="a", api_key="secret-key", fallback=ModelSettings(name="b", base_url="http://localhost:1")
    )
    assert not Agent(model).manager.resources.models.clients[1].settings.api_key


async def test_proxy_is_used_unless_host_is_in_no_proxy(server, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        unreachable_url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        monkeypatch.setenv("no_proxy", "nothing")
        monkeypatch.setenv("http_proxy", server.url)
        assert (await Agent(ModelSettings(base_url=f"{unreachable_url}/v1")).run("Hi")).answer == "Hello."
        monkeypatch.setenv("http_proxy", unreachable_url)
        assert "through the proxy" in (await Agent(ModelSettings(max_retries=0)).run("Hi")).reason
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert (await Agent().run("Hi")).answer == "Hello."


async def test_private_ca_is_trusted_only_with_ssl_cert_file(monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")

    async def handle_chat(request):
        return web.Response(body=encode_sse(build_delta("stop", content="Safe.")))

    app = web.Application()
    app.router.add_post("/chat/completions", handle_chat)
    tls_server = TestServer(app)
    await tls_server.start_server(ssl=context)
    model = ModelSettings(name="m", base_url=str(tls_server.make_url("")))
    assert "SSL_CERT_FILE" in (await Agent(model).run("Hi")).reason
    monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("ca.pem"))
    assert (await Agent(model).run("Hi")).answer == "Safe."
    await tls_server.close()


async def test_stalled_stream_times_out(server):
    run = await Agent(ModelSettings(request_timeout=0.2, max_retries=0)).run(build_script({"hang": "So"}))
    assert run.status == "failed" and "no progress for 0.2 s" in run.reason
    await wait_until(lambda: not server.open_streams, 2)


async def test_retry_backoff_can_be_cancelled(server):
    enqueue_response(server, {"error": "busy"}, status=503, headers={"Retry-After": "50"})
    run = await Agent().start("Go")
    async for event in run:
        if event.type == "retry":
            await asyncio.wait_for(run.cancel(), 2)
    assert run.status == "cancelled"


@pytest.mark.parametrize(
    ("status", "body", "expected_hint"),
    [
        (401, b'{"error": {"message": "Incorrect API key"}}', "OPENAI_API_KEY"),
        (404, b'{"error": {"message": "The model does not exist"}}', "QUIESCE_MODEL"),
        (200, b"<html>\nA login page</html>", "OPENAI_BASE_URL"),
    ],
)
async def test_http_error_reason_is_one_line_with_hint(server, status, body, expected_hint):
    server.queued_responses.append((status, body, {}))
    run = await Agent().run("Go")
    assert (
        (run.status, len(server.requests)) == ("failed", 1) and expected_hint in run.reason and "\n" not in run.reason
    )


async def test_unreachable_endpoint_reports_connection_error():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        run = await Agent(
            ModelSettings(name="m", base_url=f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1")
        ).run("Go")
    assert run.reason.startswith("Can't connect to http://127.0.0.1:")


@pytest.mark.parametrize(("model", "message"), [(None, "No model is set"), ("gpt", "OPENAI_API_KEY")])
async def test_missing_model_raises_before_creating_home(model, message, home):
    with pytest.raises(ConfigError, match=message):
        await Agent(model).run("Go")
    assert not home.exists()


@pytest.mark.parametrize("depth", [49, 51, 300, 5000, 200_000])
@pytest.mark.parametrize("as_text", [False, True])
async def test_deeply_nested_arguments_return_error_to_model(server, depth, as_text):
    def count_items(items: dict):
        return len(items)

    items = '{"a":' * depth + "0" + "}" * depth
    function = {"name": "count_items", "arguments": f'{{"items": {json.dumps(items) if as_text else items}}}'}
    enqueue_response(server, build_delta("tool_calls", tool_calls=[{"index": 0, "id": "a", "function": function}]))
    run = await Agent(tools=[count_items]).run("Hi")
    assert run.status == "completed" and get_tool_results(run)[0].startswith("1" if depth < 50 else "Error"), run.reason
