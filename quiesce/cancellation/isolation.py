"""Runs a tool in a separate process, which can be killed at any point."""

import asyncio
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from quiesce.errors import ToolError, describe_error
from quiesce.utils.child_process import open_reply_stream, spawn_child

is_isolated = False  # whether this process runs one isolated tool


def run_isolated(function: Callable[[], Any]) -> Any:
    try:
        payload = cloudpickle.dumps(function)
    except Exception as error:
        raise ToolError(
            f"The tool can't be sent to a process of its own ({describe_error(error)}). "
            "Open its connections and locks inside the function."
        ) from None
    with spawn_child(f"{__name__}:main") as child:
        output = child.communicate(payload)[0]
    if child.returncode or not output:
        raise ConnectionAbortedError(f"its process ended with status {child.returncode} before it returned")
    value, failure = pickle.loads(output)
    if failure is not None:
        raise failure
    return value


def main() -> None:
    global is_isolated
    is_isolated = True
    results = open_reply_stream()
    try:
        value = pickle.load(sys.stdin.buffer)()
        data = cloudpickle.dumps((asyncio.run(value) if inspect.iscoroutine(value) else value, None))
    except Exception as error:
        try:
            pickle.loads(data := cloudpickle.dumps((None, error)))
        except Exception:
            data = cloudpickle.dumps((None, RuntimeError(describe_error(error))))
    with results:
        results.write(data)
    sys.stdout.flush()
    os._exit(0)  # without joining threads that the tool left running
