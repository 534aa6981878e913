"""`send_email`: sends Markdown over SMTP, to either all recipients or none."""

import asyncio
import hashlib
import json
import mimetypes
import re
from collections.abc import Iterator
from email import policy
from email.header import Header
from email.message import EmailMessage
from email.utils import formataddr, formatdate
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from quiesce.errors import ConfigError, ToolError, describe_error
from quiesce.events import ToolResult
from quiesce.settings.base import validate_settings
from quiesce.settings.skills import Environment, MailSettings
from quiesce.tools.builtin.workspace import resolve_call_path
from quiesce.tools.call import Call
from quiesce.tools.decorator import tool
from quiesce.tools.definition import Tool
from quiesce.utils import http
from quiesce.utils.concurrency import run_in_thread

MAX_ATTACHMENT_BYTES = 18_000_000  # 25 MB after base64 encoding
MAX_RECIPIENTS = 50
_POLICY = policy.SMTP.clone(cte_type="7bit", refold_source="none")
_MAILBOX = r"""[A-Za-z0-9#$&'*+/^_~-][A-Za-z0-9#$&'*+/=^_~.-]{0,63}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,9}"""
_ADDRESS = re.compile(rf'(?P<bare>{_MAILBOX})|"?(?P<name>[^"<>@]{{0,100}}?)"? ?<(?P<inner>{_MAILBOX})>')


def _parse_address(text: str) -> tuple[str, str]:
    """Parse the address `text` into its display name and its ASCII mailbox. Raise `ValueError` if it is invalid."""
    if not (match := _ADDRESS.fullmatch(text := text.strip())) or not text.isprintable():
        raise ValueError(f"{text[:100]!r} is not one address, such as ann@example.com or Ann <ann@example.com>")
    user, _, domain = (match["bare"] or match["inner"]).rpartition("@")
    return (match["name"] or "").replace("=?", "= ?"), f"{user}@{domain.encode('idna').decode()}"


def _validate_address(text: str) -> str:
    _parse_address(text)
    return text


Address = Annotated[str, AfterValidator(_validate_address)]


def _read_attachments(call: Call) -> Iterator[tuple[Path, bytes]]:
    remaining_bytes = MAX_ATTACHMENT_BYTES
    for path in call.args["attachments"]:
        if not (file := resolve_call_path(call, path)).is_file():
            raise ToolError(f"There is no file {path} to attach.")
        if (remaining_bytes := remaining_bytes - file.stat().st_size) < 0:
            raise ToolError(f"The attachments are over {MAX_ATTACHMENT_BYTES:,} bytes.")
        yield file, file.read_bytes()


def _get_approved_digests_path(call: Call) -> Path:
    return call.workdir / f".mail-{call.key}"


def _prepare_confirmation(sender: str, call: Call) -> str:
    """Record the attachments' digests, so that only approved content is sent, and return the approval reason."""
    digests = {str(file): hashlib.sha256(data).hexdigest() for file, data in _read_attachments(call)}
    _get_approved_digests_path(call).write_text(json.dumps(digests))
    return f"This sends the mail from {sender}. It can't be taken back."


def _compose_message(call: Call, sender: str) -> bytes:
    from markdown_it import MarkdownIt

    args, message = call.args, EmailMessage(_POLICY)
    subject = " ".join(args["subject"].split())
    is_ascii_subject = subject.isascii() and subject.isprintable() and "=?" not in subject
    # Normal header assignment decodes RFC 2047 encoded words, which could inject a line break into the subject.
    message.set_raw(
        "Subject", Header(subject, "us-ascii" if is_ascii_subject else "utf-8", header_name="Subject").encode()
    )
    for name, addresses in (("From", [sender]), ("To", args["to"]), ("Cc", args["cc"])):
        if addresses:
            message.set_raw(name, ",\n ".join(formataddr(_parse_address(address)) for address in addresses))
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = f"<{call.key}@{_parse_address(sender)[1].partition('@')[2]}>"
    message.set_content(args["body"])
    # Raw HTML and images are disabled, because the recipient's mail client would fetch their URLs automatically.
    html = MarkdownIt("js-default", {"breaks": True}).disable("image").render(args["body"])
    message.add_alternative(f"<!doctype html>\n<html><body>\n{html}</body></html>", subtype="html")
    approved_digests = (
        json.loads(digests_path.read_text()) if (digests_path := _get_approved_digests_path(call)).exists() else {}
    )
    for file, data in _read_attachments(call):
        if approved_digests.get(str(file), digest := hashlib.sha256(data).hexdigest()) != digest:
            raise ToolError(f"{file.name} has changed since the mail was shown for approval.")
        mime_type, compression = mimetypes.guess_type(name := " ".join(file.name.replace("=?", "= ?").split()))
        is_binary = not mime_type or compression or mime_type.startswith(("message/", "multipart/"))
        main_type, _, subtype = ("application/octet-stream" if is_binary else str(mime_type)).partition("/")
        is_utf8 = main_type == "text" and data.decode(errors="ignore").encode() == data
        message.add_attachment(data, main_type, subtype, filename=name, params={"charset": "utf-8"} if is_utf8 else {})
    return message.as_bytes()


async def _send_message(server: MailSettings, call: Call) -> ToolResult:
    import aiosmtplib

    security = server.security or ("tls" if server.port == 465 else "starttls")
    is_local = server.security is None and server.host in ("localhost", "127.0.0.1", "::1") and not server.password
    recipients = list(dict.fromkeys(_parse_address(address)[1] for address in (*call.args["to"], *call.args["cc"])))
    smtp = None
    try:
        try:
            message, ssl_context = (
                await run_in_thread(_compose_message, call, server.sender),
                await run_in_thread(http.get_ssl_context),
            )
            smtp = aiosmtplib.SMTP(
                hostname=server.host,
                port=server.port or {"tls": 465, "starttls": 587, "none": 25}[security],
                username=server.username or (server.password and _parse_address(server.sender)[1]),
                password=server.password,
                use_tls=security == "tls",
                start_tls=security == "starttls" and not is_local,
                tls_context=ssl_context,
            )
            await smtp.connect()
            await smtp.mail(_parse_address(server.sender)[1])
            for recipient in recipients:
                await smtp.rcpt(recipient)
        except (Exception, asyncio.CancelledError) as error:  # report that a cancelled message was not sent
            reason = "It was stopped." if isinstance(error, asyncio.CancelledError) else describe_error(error)
            return ToolResult("error", message=f"The mail was not sent. {reason}")
        # Reading `cancelled` also gives the server a one-second grace period if the call is cancelled later.
        if call.cancelled:
            return ToolResult("error", message="The mail was not sent. It was stopped.")
        try:
            await smtp.data(message)
        except aiosmtplib.SMTPDataError as error:
            return ToolResult("error", message=f"The mail was not sent. The server said: {error.code} {error.message}")
        except aiosmtplib.SMTPException as error:
            raise ConnectionAbortedError(f"the server did not confirm the mail ({error})") from None
        return ToolResult("ok", f"Sent to {', '.join(recipients)}.")
    finally:
        if smtp is not None:
            if smtp.protocol is not None and smtp.is_connected and not call.cancelled:
                smtp.protocol.write(b"QUIT\r\n")
            smtp.close()


def email_sender(**settings: Any) -> Tool[..., Any]:
    """Create a `send_email` tool. Each call requires approval and cannot be undone.

    Args:
        **settings: The settings of `tools.send_email`: `host` and `sender`, and optionally `port`, `security`,
            `username`, `password` and `me`.

    Returns:
        The tool.

    Raises:
        ConfigError: If a setting is invalid or refers to an unset environment variable.
    """
    environment = Environment("send_email")
    validated = validate_settings(MailSettings, settings, "send_email")
    server = validated.model_copy(update=environment.expand_variables(validated.model_dump()))
    try:
        for address in filter(None, [server.sender, server.me]):
            _parse_address(address)
    except ValueError as error:
        raise ConfigError(f"send_email: {error}.") from None
    if server.username and not server.password:
        raise ConfigError("send_email: `password` is required when `username` is set.")
    address_note = f" The user's own address is {server.me}." if server.me else ""

    @tool(
        confirm=lambda call: _prepare_confirmation(server.sender, call),
        commits=True,
        public=True,
        timeout=120,
        description=f"Send an email. The body is Markdown, and attachments are paths in the workspace.{address_note}",
    )
    async def send_email(
        to: Annotated[list[Address], Field(min_length=1, max_length=MAX_RECIPIENTS)],
        subject: Annotated[str, Field(max_length=500)],
        body: str,
        call: Call,
        cc: Annotated[list[Address], Field(max_length=MAX_RECIPIENTS)] = [],  # noqa: B006 - Pydantic copies it
        attachments: list[str] = [],  # noqa: B006
    ) -> ToolResult:
        return await _send_message(server, call)

    send_email.secrets = environment.secrets
    return send_email
