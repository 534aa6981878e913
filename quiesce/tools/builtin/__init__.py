"""Built-in tools."""

from quiesce.tools.builtin.api import api_tools
from quiesce.tools.builtin.arithmetic import calculator
from quiesce.tools.builtin.ask import ask_user
from quiesce.tools.builtin.documents import document_searcher
from quiesce.tools.builtin.files import read_file, write_file
from quiesce.tools.builtin.mail import email_sender
from quiesce.tools.builtin.mcp import mcp_servers
from quiesce.tools.builtin.search import web_searcher
from quiesce.tools.builtin.web import fetch_webpage, web_fetcher

__all__ = [
    "api_tools",
    "ask_user",
    "calculator",
    "document_searcher",
    "email_sender",
    "fetch_webpage",
    "mcp_servers",
    "read_file",
    "web_fetcher",
    "web_searcher",
    "write_file",
]
