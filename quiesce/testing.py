"""Test utilities: a scripted model, and an assertion that a cancelled tool leaks nothing."""

import re
import threading
from collections.abc import Callable
from typing import Any

import psutil
from langchain_core.messages import BaseMessage

from quiesce.agent.canary import canary, cancel_and_inspect
from quiesce.events import Receipt
from quiesce.models.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "assert_stops_clean", "call", "canary", "unmarked"]


def unmarked(message: BaseMessage) -> str:
    """Strip the data delimiter tags from a tool result in a prompt.

    Args:
        message: A tool message from the prompt.

    Returns:
        The message text without the tags.
    """
    return re.sub(r"(?s)\A<(data-\w*)>\n(.*)\n</\1>", r"\2", str(message.text))


async def assert_stops_clean(
    tool: Any,
    args: dict[str, Any] | None = None,
    *,
    observe: Callable[[], Any] = lambda: None,
    after: float = 1.0,
    workspace: Any = None,
) -> Receipt:
    """Execute a tool, cancel the run, and assert that no effect, process or thread remains.

    Args:
        tool: The tool under test.
        args: The tool's arguments, as a model would pass them.
        observe: Returns external state, such as a list of webhooks. The values before and after must be equal.
        after: The delay in seconds from the start of the call to the cancellation, unless the call returns first.
        workspace: The directory of the file tools. Defaults to a temporary directory.

    Returns:
        The receipt of the cancelled run.

    Raises:
        AssertionError: Cleanup was incomplete. The message lists each problem.
    """
    processes, threads = set(psutil.Process().children(recursive=True)), set(threading.enumerate())
    report = await cancel_and_inspect(tool, args or {}, observe, after=after, workspace=workspace)
    problems = [
        *report.problems,
        *(
            f"Process {process.pid} is still running."
            for process in set(psutil.Process().children(recursive=True)) - processes
        ),
        *(
            f"The thread {thread.name} is still running."
            for thread in set(threading.enumerate()) - threads
            if not thread.name.startswith(("quiesce-", "asyncio_", "waitpid-"))  # runtime and event loop threads
        ),
    ]
    if problems:
        raise AssertionError("\n".join(problems))
    return report.receipt
