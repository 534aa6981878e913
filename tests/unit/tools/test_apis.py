"""API tools defined in the config, tested against a server on loopback."""

import asyncio
import json
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pytest
import yaml
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support.checks import find_on_disk, wait_until
from yarl import URL

from quiesce import Agent, ConfigError, ToolError
from quiesce.settings.files import Yaml12Loader
from quiesce.testing import ScriptedModel, call, unmarked
from quiesce.tools.builtin import api_tools
from quiesce.tools.builtin.api.operation import Operation, Parameter

TOKEN, MODEL_FAILURE = "plainly-not-shaped-like-a-key", RuntimeError("outage")
CONFIG = """
tools: {enabled: []}
apis:
  crm:
    base_url: ${CRM_URL}/v1
    headers: {Authorization: "Bearer ${CRM_TOKEN}"}
    timeout: 1
    operations:
      customer: {path: "/customers/{id}", parameters: {tags: "array?", full: {type: boolean, default: false}}}
      book: {method: post, path: /rooms, parameters: {room: integer}, undo: unbook, idempotent: IDEMPOTENT}
      unbook: {method: DELETE, path: "/rooms/{id}", hidden: true}
      login:
        method: POST
        path: /token
        form: true
        body: {grant_type: client_credentials, client_secret: "${CRM_TOKEN}"}
        confirm: false
        release: {operation: logout, args: {token: "{result.access_token}"}}
      logout: {method: POST, path: /revoke, form: true, parameters: {token: secret}, hidden: true}
      watch:
        method: POST
        path: /hooks
        headers: {Authorization: "Bearer {token}"}
        confirm: false
        release: {operation: unwatch, args: {id: "{result.hook.id}"}}
      unwatch: {method: DELETE, path: "/hooks/{id}", headers: {Authorization: "Bearer {token}"}, hidden: true}
"""


@pytest.fixture
def create_crm_agent(site, monkeypatch):
    monkeypatch.setenv("CRM_URL", site.url)
    monkeypatch.setenv("CRM_TOKEN", TOKEN)
    site["*"] = {"id": 7}

    def create_agent(*replies, idempotent=False):
        Path("quiesce.yaml").write_text(CONFIG.replace("IDEMPOTENT", str(idempotent)))
        return Agent.from_config("quiesce.yaml", model=ScriptedModel(replies))

    return create_agent


async def test_get_encodes_arguments_and_hides_credential_from_model(create_crm_agent, site, home):
    site["*"] = lambda request: {"you sent": request.headers["Authorization"].split()[1]}
    agent = create_crm_agent(call("crm_customer", id="张 三/1?x#y", tags=["a&b", "c"], host="other"), "Done.")
    assert (await agent.run("Go")).status == "completed"
    assert site.request_lines == ["GET /v1/customers/%E5%BC%A0%20%E4%B8%89%2F1%3Fx%23y?tags=a%26b&tags=c&full=false"]
    assert (
        site.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
        and "Idempotency-Key" not in site.requests[0].headers
    )
    tools = agent.manager.resources.tools.by_name
    assert sorted(tools) == ["crm_book", "crm_customer", "crm_login", "crm_watch"]
    model_input = str([agent.manager.resources.models.clients[0].model.prompts, [tool.spec for tool in tools.values()]])
    assert find_on_disk(home, "crm_customer")
    assert TOKEN not in model_input and site.url not in model_input and not find_on_disk(home, TOKEN)


@given(st.lists(st.sampled_from([*"./\\?#%@:;& \n", "..", "%2e", "%2F", "a", "é"])).map("".join))
def test_argument_cannot_escape_its_url_component(text):
    parameters = {"id": Parameter("id", "path", {}, True), "q": Parameter("q", "query", {}, True)}
    try:
        url = Operation("GET", "/a/{id}/b", "", parameters).build_url(
            URL("http://a.test/v1"), {"id": text, "q": text}, {}
        )
    except ToolError:
        assert "." in text or "%2e" in text or "\n" in text or not text.strip()
        return
    assert (url.host, url.fragment, dict(url.query)) == ("a.test", "", {"q": text})
    assert [unquote(segment) for segment in url.raw_path.split("/")] == ["", "v1", "a", text, "b"]
    assert ".." not in unquote(unquote(url.raw_path)).replace("\\", "/").split("/")


async def test_write_requires_approval_sends_idempotency_key_and_is_undone(create_crm_agent, site):
    run = await create_crm_agent(call("crm_book", room="4"), MODEL_FAILURE).run("Go")
    assert run.pending[0].args == {"room": 4} and not site.requests
    await run.approve()
    await run.wait()
    assert site.request_lines == ["POST /v1/rooms", "DELETE /v1/rooms/7"] and site.requests[0].json == {"room": 4}
    assert len({request.headers["Idempotency-Key"] for request in site.requests}) == 2 and len(run.receipt.undone) == 1


async def test_token_and_webhook_are_released_by_another_agent(create_crm_agent, site, home):
    site["/v1/token"], site["/v1/hooks"] = {"access_token": "temporary-value"}, {"hook": {"id": "h1"}}
    site["/v1/hooks/h1"] = lambda request: web.Response(status=404)

    def create_watch_call(prompt):
        return call("crm_watch", token=json.loads(unmarked(prompt[-1]))["access_token"])

    run = await create_crm_agent(call("crm_login"), create_watch_call, call("crm_book", room=1)).run("Go")
    receipt = (await (await create_crm_agent().get(run.id)).cancel()).receipt
    assert site.request_lines == ["POST /v1/token", "POST /v1/hooks", "DELETE /v1/hooks/h1", "POST /v1/revoke"]
    assert parse_qs(site.requests[0].body.decode())["client_secret"] == [TOKEN]
    assert {request.headers["Authorization"] for request in site.requests[1:3]} == {"Bearer temporary-value"}
    assert site.requests[3].body == b"token=temporary-value" and len(receipt.released) == 2 and receipt.clean
    assert find_on_disk(home, "crm_login") and not find_on_disk(home, "temporary-value")


@pytest.mark.parametrize("idempotent", [False, True])
async def test_request_with_lost_response_is_resent_only_if_idempotent(create_crm_agent, site, idempotent):
    site["POST /v1/rooms"] = lambda request: asyncio.sleep(60) if len(site.requests) == 1 else {"id": 7}
    run = await create_crm_agent(call("crm_book", room=4), idempotent=idempotent).run("Go")
    await run.approve()
    await wait_until(lambda: site.requests)
    await run.cancel()
    if idempotent:
        assert site.request_lines[2:] == ["DELETE /v1/rooms/7"] and "is still owed" in run.receipt.leaked[0].note
        assert site.requests[0].headers["Idempotency-Key"] == site.requests[1].headers["Idempotency-Key"]
    else:
        assert site.request_lines == ["POST /v1/rooms"] and "reply was lost" in run.receipt.leaked[0].note


async def test_http_errors_redirects_and_header_injection_are_handled(create_crm_agent, site):
    agent = create_crm_agent()
    site["*"] = lambda request: web.json_response({"error": "满了"}, status=409)
    assert "409" in (await agent.call("crm_book", room=1)).message and len(site.requests) == 1
    site["*"] = lambda request: web.Response(status=307, headers={"Location": "/elsewhere"})
    assert "not followed" in (await agent.call("crm_customer", id="1")).message and len(site.requests) == 2
    site["*"] = lambda request: web.Response(status=503, headers={"Retry-After": "0"}) if len(site.requests) < 4 else {}
    assert (await agent.call("crm_customer", id="1")).data == {}
    assert "one line" in (await agent.call("crm_watch", token="a\r\nX-Admin: 1")).message and len(site.requests) == 4


async def test_ambiguous_id_parameter_sends_no_delete(site):
    site["*"] = {"id": "hook"}
    operations = {
        "add": {"method": "POST", "path": "/projects/{id}/hooks", "release": "remove"},
        "remove": {"method": "DELETE", "path": "/hooks/{id}"},
    }
    await Agent(tools=api_tools("a", base_url=site.url, operations=operations)).call("a_add", id="project")
    assert site.request_lines == ["POST /projects/project/hooks"]


@pytest.mark.parametrize("method", ["PUT", "DELETE", "POST"])
async def test_write_with_lost_response_is_not_retried(site, method):
    site["*"] = lambda request: request.transport.close()
    tools = api_tools("a", base_url=site.url, operations={"x": {"method": method, "path": "/x"}})
    assert "unknown" in (await Agent(tools=tools).call("a_x")).message and len(site.requests) == 1


async def test_fixed_parameters_are_sent_and_only_credentials_are_redacted(site, monkeypatch):
    monkeypatch.setenv("K", "Zm9vYmFy/QmF6+cXV4MTIz==")
    monkeypatch.setenv("ACCOUNT", "acme")
    site["*"] = lambda request: {"next": request.raw_path, "access_token": None}
    body = {"token_type_hint": "access_token", "who": {"account": "${ACCOUNT}"}}
    query = {"appid": "${K}", "projectKey": "PLATFORM", "id": "0123456789abcdef0123456789abcdef"}
    operations = {"x": {"method": "POST", "path": "/${ACCOUNT}/x", "body": body, "form": True}}
    result = await Agent(tools=api_tools("a", base_url=site.url, query=query, operations=operations)).call("a_x")
    assert re.sub(r"\[\[.*?]]", "*", result.data["next"]) == "/acme/x?appid=*&projectKey=PLATFORM&id=*"
    assert "access_token" in result.data and parse_qs(site.requests[0].body.decode())["who[account]"] == ["acme"]


async def test_hook_reads_omitted_id_from_result(site):
    site["*"] = {"id": 7}
    operations = {
        "add": {"method": "POST", "path": "/a", "parameters": {"id": "string?"}, "release": "remove"},
        "remove": {"method": "DELETE", "path": "/a/{id}"},
    }
    await Agent(tools=api_tools("a", base_url=site.url, operations=operations)).call("a_add")
    assert site.request_lines == ["POST /a", "DELETE /a/7"]


async def test_parameter_styles_and_free_form_body_are_serialized(site):
    Path("a.yaml").write_text("""
openapi: 3.1.0
paths:
  /x:
    post:
      operationId: x
      parameters:
        - {name: no, in: query, style: pipeDelimited, schema: {type: array}}
        - {name: page, in: query, schema: {type: object}}
        - {name: filter, in: query, style: deepObject, schema: {type: object}}
      requestBody: {content: {application/json: {schema: {additionalProperties: true}}}}
""")
    site["*"] = {}
    settings = {"query": {"tenant": "a"}, "operations": {"x": {"body": {"dry_run": True}}}}
    args = {"no": [1, 2], "page": {"size": 5, "tenant": "b"}, "filter": {"a": "b"}, "body": {"n": 1, "dry_run": False}}
    await Agent(tools=api_tools("a", base_url=site.url, openapi="a.yaml", **settings)).call("a_x", **args)
    assert list(site.requests[0].query.items()) == [("no", "1|2"), ("size", "5"), ("filter[a]", "b"), ("tenant", "a")]
    assert site.requests[0].json == {"n": 1, "dry_run": True}


SPEC = """
openapi: 3.0.3
servers: [{url: "http://127.0.0.1:{port}/api", variables: {port: {default: PORT}}}]
paths:
  /pets/{pet-id}:
    parameters: [{$ref: "#/components/parameters/Id"}]
    patch:
      operationId: pets.update
      summary: 修改宠物
      parameters:
        - {name: name, in: query, explode: false, schema: {type: array, items: {type: string}}}
        - {name: X-Key, in: header, required: true, schema: {type: string}}
      requestBody: {content: {application/merge-patch+json: {schema: {$ref: "#/components/schemas/Pet"}}}}
    delete: {}
  /pets:
    put:
      operationId: replace
      requestBody: {required: true, content: {application/json: {schema: {type: array, items: {type: integer}}}}}
components:
  parameters:
    Id: {name: pet-id, in: path, schema: {type: integer}}
  schemas:
    Named: {required: [id, name], properties: {id: {type: integer, readOnly: true}, name: {type: string}}}
    Pet:
      allOf:
        - $ref: "#/components/schemas/Named"
        - properties:
            country: {type: string, enum: [SE, NO], default: SE}
            born: {type: string, nullable: true, example: 2020-01-01}
            mother: {$ref: "#/components/schemas/Pet"}
"""


@pytest.mark.parametrize(("file", "encoding"), [("宠物.yaml", "utf-8-sig"), ("pets.json", "utf-16")])
async def test_operations_are_selected_from_openapi_file(site, file, encoding):
    spec = SPEC.replace("PORT", str(site.port))
    text = json.dumps(yaml.load(spec, Yaml12Loader), indent="\t") if file.endswith("json") else spec
    Path(file).write_text(text, encoding=encoding, newline="\r\n")
    site["*"] = lambda request: web.Response(status=204)
    update, replace = api_tools("p", openapi=file, headers={"x-key": "k"}, operations=["pets.update", "replace"])
    assert list(update.schema["properties"]) == ["pet-id", "name", "country", "born", "mother", "body_name"]
    assert update.schema["required"] == ["pet-id", "body_name"] and update.description == "修改宠物"
    agent, args = Agent(tools=[update, replace]), {"pet-id": "3", "name": ["a", "b"], "body_name": "旺财", "born": None}
    assert (await agent.call("p_pets_update", **args)).status == "ok"
    assert "pet-id" in (await agent.call("p_pets_update", **{**args, "pet-id": "x"})).message
    await agent.call("p_pets_update", **args, country="NO")
    await agent.call("p_replace", body=[1, 2])
    assert (
        site.request_lines == ["PATCH /api/pets/3?name=a,b"] * 2 + ["PUT /api/pets"]
        and site.requests[0].headers["X-Key"] == "k"
    )
    assert [request.json for request in site.requests] == [
        {"name": "旺财", "born": None},
        {"name": "旺财", "born": None, "country": "NO"},
        [1, 2],
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"operations": {"a": {}}}, "operations.a: it needs a path"),
        ({"operations": {"a": {"path": "/", "undo": "b"}}}, "a.undo: there is no operation 'b'"),
        ({"operations": {"a": {"path": "/", "parameters": {"n": "int"}}}}, "Did you mean 'integer'"),
        ({"operations": {"a": {"pth": "/"}}}, "Did you mean 'path'"),
        ({"operations": {"a": {"path": "/{x}", "undo": {"operation": "a", "args": {"x": "{res.id}"}}}}}, "res.id"),
        ({"operations": {"a": {"path": "/"}}, "base_url": "crm.test"}, "must start with http"),
        ({"operations": {"a": {"path": "/"}}, "headers": {"A": "${NOT_SET}"}}, "variable NOT_SET"),
        ({"openapi": "pets.yaml"}, "The file has: pets.update, DELETE /pets/{pet-id}, replace"),
        ({"openapi": "pets.yaml", "operations": "replce"}, "Did you mean 'replace'"),
        ({"openapi": "old.yaml"}, "Swagger 2"),
        *(
            (
                {"operations": {"a": {"path": "/{x}", "undo": {"operation": "a", "args": {"x": invalid_template}}}}},
                "in quotes",
            )
            for invalid_template in ({"result.id": None}, "${result.id}", "{{result.id}}")
        ),
    ],
)
def test_invalid_config_raises_descriptive_error(settings, message):
    Path("pets.yaml").write_text(SPEC)
    Path("old.yaml").write_text("swagger: '2.0'")
    with pytest.raises(ConfigError) as error:
        api_tools("p", **{"base_url": "http://127.0.0.1", **settings})
    assert message in str(error.value)
