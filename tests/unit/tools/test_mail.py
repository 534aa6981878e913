"""`send_email`, against aiosmtpd."""

import asyncio
import ssl
import threading
from pathlib import Path

import pytest
import trustme
from aiosmtpd.smtp import AuthResult
from support.checks import find_on_disk, wait_until
from support.site import run_mail_server

from quiesce import Agent, DecisionError
from quiesce.testing import ScriptedModel, call
from quiesce.tools.builtin import email_sender, write_file

MAIL = {"to": ["ann@example.com"], "subject": "Hello", "body": "Text"}


def create_email_tool(smtp, **settings):
    return email_sender(**{"host": "127.0.0.1", "port": smtp.port, "sender": "助手 <bot@example.com>", **settings})


async def send_email(smtp, settings=None, **args):
    return await Agent(tools=[create_email_tool(smtp, **settings or {})]).call("send_email", **{**MAIL, **args})


async def test_email_encodes_chinese_markdown_and_attachments(smtp):
    Path("周报 é.md").write_text("内容")
    body = "# 标题\n\n**要点** <script>x()</script> ![p](http://a.test/p.png)\n.\n\n|a|\n|-|\n|1|"
    subject = "上周行业新闻：" * 10
    result = await send_email(
        smtp,
        to="张三 <zhang@例子.cn>",
        cc=['"Lee, Bo" <bo@example.com>'],
        subject=subject,
        body=body,
        attachments=["周报 é.md"],
    )
    assert result.status == "ok" and smtp.recipients == [["zhang@xn--fsqu00a.cn", "bo@example.com"]]
    (mail,), (attachment,) = smtp.mails, smtp.mails[0].iter_attachments()
    assert smtp.raw[0].isascii() and mail["Subject"] == subject and mail["From"] == "助手 <bot@example.com>"
    assert [mail[name].addresses[0].display_name for name in ("To", "Cc")] == ["张三", "Lee, Bo"]
    assert mail.get_body(["plain"]).get_content().splitlines() == body.splitlines()
    html = mail.get_body(["html"]).get_content()
    assert "<h1>标题</h1>" in html and "<td>1</td>" in html and "<script" not in html and "<img" not in html
    assert (attachment.get_filename(), attachment.get_content()) == ("周报 é.md", "内容")


@pytest.mark.parametrize(
    "subject", ["Hi\r\nBcc: eve@example.com", "你好\nBcc: e@x.com", "=?utf-8?q?a=0ABcc:_e@x.com?=", "a\u2028b\x0b", ""]
)
async def test_subject_cannot_inject_headers(smtp, subject):
    await send_email(smtp, subject=subject)
    assert smtp.mails[0]["Subject"] == " ".join(subject.split()) and "Bcc" not in smtp.mails[0]


@pytest.mark.parametrize(
    "address", ["a@x.com\r\nRCPT TO:<e@x.com>", "A\nBcc: e <a@x.com>", "a@x.com, e@x.com", "me", "a@x.com <e@x.com>"]
)
async def test_invalid_address_is_rejected_before_approval(smtp, address):
    model = ScriptedModel([call("send_email", **{**MAIL, "to": [address]}), "It failed."])
    run = await Agent(model, tools=[create_email_tool(smtp)]).run("Go")
    assert run.status == "completed" and "not one address" in model.prompts[1][-1].text and not smtp.mails


async def test_rejected_recipient_or_invalid_attachment_sends_nothing(smtp, tmp_path):
    (tmp_path / "private.txt").write_text("x")
    assert "No such user" in (await send_email(smtp, cc=["nobody@example.com"])).message
    assert "outside the workspace" in (await send_email(smtp, attachments=["../private.txt"])).message
    assert "no file" in (await send_email(smtp, attachments=["missing.md"])).message and not smtp.mails


@pytest.mark.filterwarnings("ignore:Requiring AUTH", "ignore:Session.login_data")
@pytest.mark.parametrize("security", ["starttls", "tls"])
async def test_tls_verifies_certificate_and_authenticates(security, tmp_path, monkeypatch, home):
    authority, context, password = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), "plain words here"
    authority.issue_cert("127.0.0.1").configure_cert(context)
    monkeypatch.setenv("MAIL_PASSWORD", password)
    options = (
        {"tls_context": context} if security == "starttls" else {"ssl_context": context, "auth_require_tls": False}
    )
    settings = {"security": security, "username": "bot", "password": "${MAIL_PASSWORD}"}

    def check_password(server, session, envelope, mechanism, data):
        return AuthResult(success=data.password == password.encode(), handled=False)

    with run_mail_server(authenticator=check_password, auth_required=True, **options) as smtp:
        assert "certificate" in (await send_email(smtp, settings)).message.lower()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert "535" in (await send_email(smtp, {**settings, "password": "wrong-one"})).message and not smtp.mails
        assert (await send_email(smtp, settings)).status == "ok" and len(smtp.mails) == 1
    assert find_on_disk(home, "send_email") and not find_on_disk(home, password)


async def test_starttls_does_not_fall_back_to_plaintext(smtp):
    assert "STARTTLS" in (await send_email(smtp, {"security": "starttls"})).message and not smtp.mails


def create_draft_agent(smtp, *replies):
    model = ScriptedModel([call(write_file, path="a.md", content="x"), call("send_email", **MAIL), *replies])
    return Agent(model, tools=[write_file, create_email_tool(smtp)])


async def test_email_always_requires_approval_and_commits_earlier_effects(smtp):
    run = await create_draft_agent(smtp, RuntimeError("outage")).run("Go")
    assert run.pending[0].args == {**MAIL, "cc": [], "attachments": []} and "bot@example.com" in run.pending[0].why
    with pytest.raises(DecisionError, match="every time"):
        await run.approve(always=True)
    await run.approve()
    assert (await run.wait()).status == "failed" and len(smtp.mails) == 1 and Path("a.md").exists()


@pytest.mark.parametrize("smtp_stage", ["before_rcpt", "before_reply"])
async def test_cancel_rolls_back_only_if_email_was_not_sent(smtp, smtp_stage):
    reached = threading.Event()

    async def delay_response():
        reached.set()
        await asyncio.sleep(0.4)

    setattr(smtp, smtp_stage, delay_response)
    run = await create_draft_agent(smtp).run("Go")
    await run.approve()
    await wait_until(reached.is_set)
    await run.cancel()
    await asyncio.sleep(0.5)
    assert Path("a.md").exists() == bool(smtp.mails) == (smtp_stage == "before_reply") and not run.receipt.unknown


async def test_attachment_must_exist_and_match_approved_content(smtp):
    Path("a.md").write_text("One")
    mails = [call("send_email", **MAIL, attachments=[name]) for name in ("missing.md", "a.md")]
    model = ScriptedModel([*mails, "It failed."])
    run = await Agent(model, tools=[create_email_tool(smtp)]).run("Go")
    assert run.pending[0].args["attachments"] == ["a.md"]
    Path("a.md").write_text("Two")
    await run.approve()
    await run.wait()
    assert "has changed" in model.prompts[-1][-1].text and not smtp.mails
