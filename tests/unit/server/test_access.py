"""HTTP authentication, authorization and request validation."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI
from support import world
from support.checks import find_on_disk, run_cli
from support.server import build_script, tool_call
from support.service import TOKENS, Client, serve_agent, serve_app

from quiesce import Agent, ConfigError
from quiesce.server import create_app
from quiesce.server.service.user_files import UserFiles
from quiesce.tools.builtin import document_searcher, read_file, write_file


@pytest.fixture
async def ann_client(server):
    async with serve_agent(Agent(tools=[*world.TOOLS, read_file, write_file]), hosts="agent.example") as client:
        yield client


@pytest.fixture
async def bo_client(ann_client):
    async with Client(ann_client.url, TOKENS["bo"]) as client:
        yield client


async def test_every_route_except_health_requires_token(ann_client):
    paths = (await ann_client.request_json("GET", "/openapi.json"))["paths"]
    routes = [(method, path.format(id="x", path="x")) for path in paths.keys() - {"/health"} for method in paths[path]]
    for header in ("", "Bearer", "Bearer wrong", f"Basic {TOKENS['ann']}", "Bearer é".encode()):
        replies = [await ann_client.request(*route, headers={"Authorization": header}) for route in routes]
        assert {(reply.status_code, reply.headers["www-authenticate"]) for reply in replies} == {(401, "Bearer")}


async def test_users_access_only_their_own_resources(storage, ann_client, bo_client):
    id = await ann_client.start(
        build_script(tool_call("write_file", path="a.txt", content="Ann's"), tool_call("book", room="vip")), "t"
    )
    decisions = {
        "decisions": [{"id": (await ann_client.wait_until_settled(id))["pending"][0]["id"], "type": "approve"}]
    }
    memory = await ann_client.request_json("POST", "/memories", {"text": "I like tea"})
    for method, path, body in [
        ("GET", f"/runs/{id}", None),
        ("GET", f"/runs/{id}/events", None),
        ("POST", f"/runs/{id}/decisions", decisions),
        ("POST", f"/runs/{id}/messages", {"message": "Hi"}),
        ("POST", f"/runs/{id}/cancel", None),
        ("DELETE", "/threads/t", None),
        ("GET", "/files/a.txt", None),
        ("DELETE", "/files/a.txt", None),
        ("DELETE", f"/memories/{memory['id']}", None),
    ]:
        assert (await bo_client.request(method, path, json=body)).status_code == 404, path
    forbidden_reply = await bo_client.post("/runs", json={"message": "Hi", "thread_id": "t"})
    assert forbidden_reply.status_code == 403 and id not in forbidden_reply.text
    await bo_client.request_json("DELETE", "/memories")
    for name, params in (("runs", {"thread_id": "t"}), ("threads", {}), ("files", {}), ("memories", {"query": "tea"})):
        assert [
            len((await client.request_json("GET", f"/{name}", params=params))[name])
            for client in (ann_client, bo_client)
        ] == [1, 0]
    traversal_events = await bo_client.events(
        await bo_client.start(build_script(tool_call("read_file", path="../ann/a.txt"), "Done."))
    )
    assert "outside the workspace" in next(
        event["message"] for event in traversal_events if event["type"] == "tool_result"
    )
    assert (await ann_client.get("/files/a.txt")).text == "Ann's" and (await ann_client.run(id))["status"] == "waiting"
    assert (await ann_client.get(f"/runs/{id[:8]}")).status_code == 404


async def test_files_are_confined_to_user_directory_and_served_as_attachments(ann_client, bo_client):
    await ann_client.put("/files/文档/a.html", content=b"<script>1</script>")
    reply = await ann_client.get("/files/文档/a.html")
    assert reply.headers["content-disposition"].startswith("attachment") and reply.content == b"<script>1</script>"
    assert [
        file["name"] for file in (await ann_client.request_json("GET", "/files", params={"folder": "文档"}))["files"]
    ] == ["a.html"]
    await bo_client.put("/files/own", content=b"")
    os.symlink("../ann", "workspaces/bo/link")
    for path in ("..%2Fann%2F文档%2Fa.html", "link/文档/a.html", "a%00b", "x" * 300, "own/under"):
        assert {(await bo_client.request(method, f"/files/{path}")).status_code for method in ("GET", "PUT")} <= {
            404,
            422,
        }
    names = ["ann", "Ann", "../ann", ".", "..", "安", "ann.", "a" * 256]
    directories = {UserFiles(Path("w"), name, None, 1).path for name in names}
    assert len({str(path).lower() for path in directories}) == len(names)
    assert {path.parent for path in directories} == {Path("w/workspaces")} and not any(
        path.name[0] == "." for path in directories
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Agent.Example", "Origin": "https://Agent.Example"}, 200),
        ({"Host": "other.example"}, 400),
        ({"Host": "localhost.other.example"}, 400),
        ({"Host": "["}, 400),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_host_and_origin_headers_are_validated(ann_client, headers, status):
    assert [(await ann_client.get(path, headers=headers)).status_code for path in ("/", "/runs")] == [status] * 2


async def test_allowed_origin_passes_cors(server):
    async with serve_agent(world.create_agent(), origins="https://app.example") as client:
        origin = {"Origin": "https://app.example"}
        preflight = await client.options("/runs", headers={**origin, "Access-Control-Request-Method": "POST"})
        reply = await client.get("/runs", headers=origin)
    assert [response.headers["access-control-allow-origin"] for response in (preflight, reply)] == [
        origin["Origin"]
    ] * 2


INVALID_BODIES = {
    b"": (422, "JSON object"),
    b"{": (400, "not valid JSON"),
    b"\xff\xfe\xfd": (400, "UTF-8"),
    b"[]": (422, "JSON object"),
    b'{"mesage": "Hi"}': (422, "mesage: there is no such field"),
    b'{"message": 1}': (422, "message: Input should be a valid string"),
    b'{"message": " "}': (422, "empty"),
    b'{"message": "\\ud800"}': (422, "message"),
    b'{"message": "Hi", "thread_id": "\\u0000"}': (422, "thread_id"),
    b'{"message": "%s"}' % (b"x" * 1_000_001): (422, "at most 1000000"),
    b'{"message": %s}' % (b"[" * 5000 + b"]" * 5000): (422, "message: Input should be a valid string"),
    b"[" * 100_000: (400, "JSON"),
    b"[%s0]" % (b"{}," * 2_000_000): (413, "100,000 values"),
    b"x" * 8_000_001: (413, "8,000,000 bytes"),
}


async def test_invalid_request_returns_status_and_cause(ann_client):
    async def generate_chunks():
        for _ in range(9):
            yield b" " * 1_000_000

    for body, (status, cause) in [*INVALID_BODIES.items(), (generate_chunks(), (413, "bytes"))]:
        reply = await ann_client.post("/chat", content=body)
        assert reply.status_code == status and cause in reply.json()["error"] and len(reply.text) < 300, reply.text
    assert (await ann_client.request_json("GET", "/runs"))["runs"] == []
    assert "Did you mean 'thread_id'" in (await ann_client.get("/runs?thread=t")).json()["error"]


async def test_body_is_accepted_in_common_encodings(storage, ann_client, server):
    text = '你好\0 {"a": [1, 2]},' * 30_000
    body = json.dumps({"message": text}, ensure_ascii=False)
    for data in (body.encode(), body.encode("utf-8-sig"), body.encode("utf-16")):
        reply = await ann_client.post(
            "/chat", content=data, headers={"Content-Type": "application/x-www-form-urlencoded"}
        )
        assert reply.json()["answer"] == "Hello." and server.requests[-1]["messages"][-1]["content"] == text


async def test_internal_error_response_has_no_traceback(ann_client, monkeypatch):
    monkeypatch.setattr("quiesce.checkpoints.listing.select_run_page", None)
    reply = await ann_client.get("/runs")
    assert (reply.status_code, reply.json()) == (500, {"error": "The server failed. Its log says why."})


async def test_app_can_be_mounted_with_custom_authentication(server):
    async def authenticate(token):
        return {"good": "zhang", "non-string": False}.get(token)

    for with_lifespan in (True, False):
        service = create_app(world.create_agent(), authenticate=authenticate, canary_seconds=0)
        host = FastAPI(lifespan=service.lifespan if with_lifespan else None)
        host.mount("/agent", service)
        async with serve_app(host) as url, Client(f"{url}/agent", "good") as client:
            reply = await client.post("/chat", json={"message": "Hi"})
            assert reply.headers["location"] == f"/agent/runs/{reply.json()['id']}"
            for token, path, status in (
                ("bad", "/runs", 401),
                ("non-string", "/runs", 500),
                ("", "/console/app.js", 200),
            ):
                assert (
                    await client.get(path, headers={"Authorization": f"Bearer {token}".strip()})
                ).status_code == status
        await service.service.stop()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "needs a token"),
        ({"tokens": {"a": "same", "b": "same"}}, "same token"),
        ({"tokens": {"a": ""}}, "must be non-empty printable ASCII"),
        ({"tokens": {"a": "${UNSET_TOKEN}"}}, "UNSET_TOKEN"),
        ({"tokens": TOKENS, "model_call": 1}, "Did you mean 'model_calls'"),
    ],
)
def test_invalid_settings_raise_config_error(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        create_app(Agent(), **settings)


async def test_generated_token_is_stable_and_not_stored(launch, home):
    first_process = await launch(QUIESCE_TOKEN="").wait_until_ready()
    token = first_process.startup_info["token"]
    assert first_process.startup_info["console"] == f"http://127.0.0.1:{first_process.port}/#token={token}"
    async with Client(first_process.url, token) as client:
        await client.wait_until_settled(await client.start(f"Say {token}"))
    assert not find_on_disk(home.parent, token)
    first_process.kill()
    assert (await launch(QUIESCE_TOKEN="").wait_until_ready()).startup_info["token"] == token


def test_serve_and_worker_commands_report_startup_errors(server):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        result = run_cli("serve", "--port", str(bound_socket.getsockname()[1]))
    assert result.returncode == 2 and "already in use" in result.stderr
    assert "QUIESCE_DATABASE_URL" in run_cli("worker").stderr


async def test_schemathesis_reports_no_failures(server):
    async with serve_agent(world.create_agent(), rate=100_000) as client:
        await client.wait_until_settled(await client.start("Hi"))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json"]
        options = [
            "-H",
            f"Authorization: Bearer {TOKENS['ann']}",
            "--seed",
            "1",
            "-n",
            "8",
            "--phases",
            "fuzzing,stateful",
        ]
        # Some schema-valid bodies are invalid for the run, such as an edit decision without `args`.
        options += ["--exclude-checks", "positive_data_acceptance", "--generation-database", "none"]
        result = await asyncio.to_thread(subprocess.run, [*command, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


async def test_user_files_have_quota_and_are_not_indexed(server):
    Path("handbook.md").write_text("Tea is free.")
    async with serve_agent(Agent(tools=[document_searcher(".")]), upload_mb=1) as ann_client:
        sizes = [("a.md", 600_000), ("a.md", 600_000), ("b.md", 600_000)]
        assert [
            (await ann_client.put(f"/files/{name}", content=b"Tea " * (size // 4))).status_code for name, size in sizes
        ] == [204, 204, 413]
        assert [
            hit["path"] for hit in (await ann_client.app.service.agent.call("search_documents", query="tea")).data
        ] == ["handbook.md"]
