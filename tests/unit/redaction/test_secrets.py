import asyncio
import hashlib
import json
import re
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr
from support import world
from support.checks import find_on_disk
from support.server import build_script, tool_call

from quiesce import Agent, Limits, ModelSettings, tool
from quiesce.redaction.personal import mask_text
from quiesce.redaction.vault import Vault
from quiesce.testing import ScriptedModel, call, unmarked
from quiesce.tools.builtin import read_file, write_file

API_KEY = "sk-" + "proj-Abc123" * 4


def create_vault():
    return Vault(seconds=60)


def find_placeholder(prompt):
    return re.findall(r"\[\[secret:\w{8}\]\]", " ".join(message.text for message in prompt))[-1]


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("use {} please", API_KEY),
        ("{}", "ghp_" + "a1" * 18),
        ("id {}.", "AKIA" + "A1" * 8),
        ("Authorization: Bearer {}", "abc.def-123456789"),
        ("postgres://app:{}@db/main", "s3cret"),
        ('{{"api_key": "{}"}}', "abcdefgh"),
        ("我的密码是{}，请登录", "Hunter2024"),
        ("DB_PASSWORD={}\n", "correcthorse"),
        ("DB_PASSWORD={}\n", "Xk2&9fjq8(Lm3"),
        ("Created:\\n{}", "ghp_" + "b2" * 18),
        ("\x1b[32m{}\x1b[0m", "ghp_" + "c3" * 18),
        ("Authorization: Token {}", "Xk29fjq8Lm3zQw7r"),
        ("Set-Cookie: {} HttpOnly", "sessionid=Xk29fjq8Lm3zQw7r;"),
        ("Command ['db', '--password', '{}'] failed", "Xk29fjq8"),
        ("<password>{}</password>", "Xk29fjq8"),
        ("password        = {}", "Xk29fjq8"),
        ("- name: DB_PASSWORD\n  value: {}", "Xk29fjq8"),
        ("https://files.test/a?X-Amz-Signature={}&x=1", "f0" * 20),
        ("{}", "-----BEGIN PRIVATE" + " KEY-----\nMIIabc\n-----END PRIVATE KEY-----"),
    ],
)
def test_credential_is_redacted_and_restored(template, secret):
    vault, text = create_vault(), template.format(secret)
    assert (
        secret not in (redacted := vault.redact(text))
        and vault.reveal(redacted) == text
        and vault.redact(redacted) == redacted
    )


@pytest.mark.parametrize(
    "value",
    [
        {"password": b"Xk29fjq8"},
        {"token": ["Xk29fjq8"]},
        [("X-Api-Key", "Xk29fjq8")],
        {"name": "DB_PASSWORD", "value": "Xk29fjq8"},
    ],
)
def test_value_is_redacted_by_field_name(value):
    assert "Xk29fjq8" not in repr(create_vault().redact_data(value))


def test_common_word_is_redacted_only_in_password_position():
    vault = create_vault()
    assert re.fullmatch(
        r"image: postgres\nDB_PASSWORD=\[\[secret:\w+\]\]", vault.redact("image: postgres\nDB_PASSWORD=postgres")
    )
    for text in (
        "We run postgres.",
        "/get?key=reports/2026/summary.pdf",
        "use --password option",
        f"client_token={uuid.uuid4()}",
    ):
        assert vault.redact(text) == text


@pytest.mark.parametrize("secret_count", [3, 3000])
def test_known_secrets_are_redacted_at_any_count(secret_count):
    vault, values = create_vault(), [f"value/{n}-of-many" for n in range(secret_count)]
    vault.redact_data([{"token": value} for value in values])
    text = " and ".join([*values, "value%2F1-of-many"])
    assert "of-many" not in vault.redact(text) and vault.reveal(vault.redact(text)) == text


@given(st.binary(), st.uuids(), st.integers(0))
def test_non_secret_text_is_unchanged(data, id, number):
    text = f"commit {hashlib.sha256(data).hexdigest()}, id={id}, order SO-{number}; the key is patience. task-{id.hex}"
    assert create_vault().redact(text) == text


@given(st.text(), st.text())
def test_redaction_round_trips(prefix, suffix):
    vault, text = create_vault(), f"{prefix} {API_KEY} {suffix}"
    assert API_KEY not in vault.redact(text) and vault.reveal(vault.redact(text)) == text


@pytest.mark.parametrize(
    "text", ["2027-01-04 12:30:00", "order 1234567890", str(uuid.UUID(int=10**30)), "3.14159265358"]
)
def test_masking_preserves_non_personal_numbers(text):
    assert mask_text(text) == text


@pytest.mark.usefixtures("storage")
async def test_no_secret_appears_in_requests_events_logs_or_files(server, thread, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "my-configured-key")
    caplog.set_level("DEBUG")
    steps = (
        tool_call("raise_error", kind="bug"),
        tool_call("login"),
        tool_call("book", room="vip"),
        tool_call("watch", page="p", token="$secret"),
    )
    async with world.create_agent() as agent:
        run = await agent.run(build_script(*steps, f"Keys: {API_KEY} and my-configured-key"), thread)
        assert not any(find_on_disk(agent.home, secret) for secret in (API_KEY, world.TOKEN, "my-configured-key"))
    async with world.create_agent() as agent:
        run = await agent.get(run.id)
        await run.approve(args={"room": "vip"})
        events = [event async for event in run]
    all_output = json.dumps(server.requests) + repr(events) + caplog.text + json.dumps(run.to_dict())
    for secret in (API_KEY, world.TOKEN, "my-configured-key"):
        assert secret not in all_output and not find_on_disk(agent.home, secret)
    assert run.status == "completed"


async def test_key_streamed_in_chunks_is_redacted(server):
    from support.server import build_delta, encode_sse

    body = encode_sse(*(build_delta(content=character) for character in f"It is {API_KEY}."), build_delta("stop"))
    server.queued_responses.append((200, body, {}))
    run = await Agent().start("Hi")
    assert re.fullmatch(r"It is \[\[secret:\w+\]\]\.", "".join([e.text async for e in run if e.type == "text"]))


async def test_key_in_endpoint_error_is_redacted(server):
    server.queued_responses.append((401, b'{"error": "wrong key: my-configured-key"}', {}))
    run = await Agent(ModelSettings(api_key="my-configured-key")).run("Hi")
    assert "wrong key: [[secret:" in run.reason


async def test_placeholder_resolves_only_for_secret_parameter_in_same_run():
    received = []

    def accept_secret(token: SecretStr):
        received.append(token.get_secret_value())

    def accept_text(text: str):
        received.append(text)

    issue = tool(lambda: {"token": SecretStr("pin-code")}, name="issue")

    def call_both_tools(prompt):
        return [
            call(accept_secret, token=find_placeholder(prompt)),
            call(accept_text, text=f"It is {find_placeholder(prompt)}"),
        ]

    model = ScriptedModel([call(issue), call_both_tools, "Not all of it.", call_both_tools, "Not at all."])
    async with Agent(model, tools=[issue, accept_secret, accept_text]) as agent:
        await agent.run("Go", "t")
        assert received == ["pin-code"] and "can't be passed here" in model.prompts[-1][-1].text
        await agent.run("Again", "t")
        assert received == ["pin-code"] and "no longer held" in model.prompts[-1][-2].text


async def test_placeholder_resolves_only_in_source_file():
    Path("app.conf").write_text(f"port=1\napi_key={API_KEY}\n")

    def rewrite_config(prompt):
        content = unmarked(prompt[-1]).replace("port=1", "port=2")
        return [call(write_file, path=path, content=content) for path in ("./app.conf", "copy.txt")]

    async with Agent(
        ScriptedModel([call(read_file, path="app.conf"), rewrite_config, "Done."]), tools=[read_file, write_file]
    ) as agent:
        run = await agent.run("Go")
        await run.approve()
        await run.wait()
    assert Path("app.conf").read_text() == f"port=2\napi_key={API_KEY}\n" and not Path("copy.txt").exists()


async def test_signed_url_resolves_only_for_original_host():
    signed_url, fetched_urls = "https://files.test/a?sig=" + "f0" * 12, []

    def fetch(url: str):
        fetched_urls.append(url)

    def fetch_from_both_hosts(prompt):
        return [call(fetch, url=unmarked(prompt[-1]).replace("files", host)) for host in ("files", "other")]

    share = tool(lambda: signed_url, name="share")
    await Agent(ScriptedModel([call(share), fetch_from_both_hosts, "Done."]), tools=[share, fetch]).run("Go")
    assert fetched_urls == [signed_url]


@pytest.mark.usefixtures("storage")
async def test_secret_expires_after_secret_seconds():
    async def call_after_expiry(prompt):
        await asyncio.sleep(0.15)
        return call(world.watch, page="p", token=find_placeholder(prompt))

    model = ScriptedModel([call_after_expiry, "Done."])
    await Agent(model, tools=[world.watch], limits=Limits(secret_seconds=0.1)).run(f"Use {API_KEY}")
    assert "no longer held" in model.prompts[1][-1].text
