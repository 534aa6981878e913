"""Configurable HTTP and SMTP servers on loopback, and a PDF generator."""

import email
import email.policy
import inspect
import json
import socket
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web
from aiosmtpd.controller import Controller

from support.server import LoopbackServer


class Site(LoopbackServer):
    """`site[path]` is a page, JSON data, (bytes, content type), or a function of the request."""

    def __init__(self):
        super().__init__()
        self.pages, self.requests = {}, []

    def __setitem__(self, path, page):
        self.pages[path] = page

    def _get_routes(self):
        return [web.route("*", "/{path:.*}", self._handle_request)]

    @property
    def request_lines(self):
        return [f"{request.method} {request.raw}" for request in self.requests]

    async def _handle_request(self, request):
        body = await request.read()
        record = SimpleNamespace(method=request.method, raw=request.raw_path, query=request.query, body=body)
        record.headers, record.json = request.headers, json.loads(body) if "json" in request.content_type else None
        self.requests.append(record)
        page = self.pages.get(f"{request.method} {request.path}", self.pages.get(request.path, self.pages.get("*")))
        page = page(request) if callable(page) else page
        page = await page if inspect.isawaitable(page) else page
        if page is None:
            raise web.HTTPNotFound
        if isinstance(page, web.StreamResponse):
            return page
        if isinstance(page, tuple):
            return web.Response(body=page[0], headers={"Content-Type": page[1]})
        return web.Response(text=page, content_type="text/html") if isinstance(page, str) else web.json_response(page)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class _Inbox:
    def __init__(self):
        self.mails, self.recipients, self.raw = [], [], []
        self.before_rcpt = self.before_reply = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.before_rcpt:
            await self.before_rcpt()
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.raw.append(envelope.content)
        self.recipients.append(envelope.rcpt_tos)
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        if self.before_reply:
            await self.before_reply()
        return "250 OK"


@contextmanager
def run_mail_server(**options):
    inbox = _Inbox()
    inbox.port = find_free_port()
    controller = Controller(inbox, hostname="127.0.0.1", port=inbox.port, **options)
    controller.start()
    try:
        yield inbox
    finally:
        controller.stop()


def build_pdf(*pages):
    """Build a PDF with one line of text per page, in a standard font that covers Chinese and Latin."""
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(f'{4 + 2 * n} 0 R' for n in range(len(pages)))}] >>",
        "<< /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H /DescendantFonts [<<"
        " /Type /Font /Subtype /CIDFontType0 /BaseFont /STSong-Light /CIDSystemInfo << /Registry (Adobe)"
        " /Ordering (GB1) /Supplement 4 >> >>] >>",
    ]
    for text in pages:
        stream = f"BT /F1 8 Tf 20 700 Td <{text.encode('utf-16-be').hex()}> Tj ET"
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F1 3 0 R >> >>"
        objects += [f"<< {page} /Contents {len(objects) + 2} 0 R >>"]
        objects += [f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream"]
    data, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(objects) + 1
    trailer = f"trailer\n<< /Size {count} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF"
    return f"{data}xref\n0 {count}\n{table}{trailer}".encode()
