"""Cancels a real run of one tool, and verifies externally that no resource leaked."""

import asyncio
import inspect
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from langsmith import tracing_context
from pydantic import SecretStr

from quiesce import events as ev
from quiesce.agent.agent import Agent
from quiesce.checkpoints.home import remove_tree
from quiesce.models.scripted import ScriptedModel, call
from quiesce.tools.call import Call
from quiesce.tools.decorator import tool
from quiesce.utils.concurrency import run_in_thread

STOP_SECONDS = 2.0
_LISTENER_SCRIPT = (
    "import socket, time; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); time.sleep(60)"
)


@dataclass(frozen=True)
class CancellationReport:
    """The result of cancelling a run and checking it for leaks.

    Attributes:
        problems: A description of each failed check.
        stop_seconds: The time from the cancel request to the end of the run.
        receipt: The run's receipt.
    """

    problems: list[str]
    stop_seconds: float
    receipt: ev.Receipt

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.problems


async def _capture_state(observe: Callable[[], Any]) -> str:
    """Return the repr of `observe()`, because the value itself may be an object that the tool later mutates."""
    state = await run_in_thread(observe) if not inspect.iscoroutinefunction(observe) else observe()
    return repr(await state if inspect.isawaitable(state) else state)


def _find_files_containing(home: Path, secret: str) -> list[str]:
    """Return the names of the files under `home` that contain `secret`."""
    return [file.name for file in home.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


async def cancel_and_inspect(
    target_tool: Any,
    args: dict[str, Any],
    observe: Callable[[], Any],
    *,
    after: float,
    secret: str = "",
    workspace: Any = None,
) -> CancellationReport:
    """Call a tool in a temporary agent, cancel the run, and check for leaks.

    Args:
        target_tool: The tool to call.
        args: The tool's arguments.
        observe: Returns external state, which must be equal before the run and after its cancellation.
        after: Seconds into the call at which to cancel, unless the call returns first.
        secret: A value that no file in the agent's home may contain afterwards.
        workspace: The root directory of the file tools. Defaults to a temporary directory.
    """
    directory = Path(await run_in_thread(tempfile.mkdtemp, "", "quiesce-check-"))
    home, initial_state, problems = directory / "home", await _capture_state(observe), []
    model = ScriptedModel([call(target_tool, **args), lambda prompt: asyncio.sleep(3600)])
    try:
        async with Agent(
            model, tools=[target_tool], home=home, workspace=workspace or directory, database_url=""
        ) as agent:
            run = await agent.start("Run the tool.")
            try:
                async with asyncio.timeout(None) as deadline:
                    async for event in run:
                        if isinstance(event, ev.Request):
                            await run.approve(event.id)
                        elif isinstance(event, ev.ToolCall):
                            deadline.reschedule(asyncio.get_running_loop().time() + after)
                        elif isinstance(event, ev.ToolReturn):
                            problems += [f"The call failed: {event.message}"] if event.outcome != "ok" else []
                            break
            except TimeoutError:
                pass
            start_time = time.monotonic()
            await run.cancel()
            stop_seconds = time.monotonic() - start_time
            final_state = await _capture_state(observe)
        assert run.receipt
        if run.status != "cancelled":
            problems.append(f"The run ended as {run.status}: {run.reason}")
        if final_state != initial_state:
            problems.append(f"The observed state changed. Before the run: {initial_state}. After it: {final_state}.")
        if stop_seconds > STOP_SECONDS:
            problems.append(f"Stopping took {stop_seconds:.1f} s.")
        problems += [f"Leaked: {item}" for item in run.receipt.leaked]
        problems += [f"Not stopped: {item}" for item in run.receipt.unstopped]
        if secret and (files := await run_in_thread(_find_files_containing, home, secret)):
            problems.append(f"A secret is on disk, in {', '.join(files)}.")
        return CancellationReport(problems, stop_seconds, run.receipt)
    finally:
        await run_in_thread(remove_tree, directory)


async def canary() -> CancellationReport:
    """Cancel a run that acquired a process, a port, a directory and a key, and verify that all are released.

    It needs no model.

    Returns:
        A report with `ok`, the list of `problems`, `stop_seconds` and the run's `receipt`.
    """
    key, active_keys = secrets.token_hex(16), set()
    acquired: list[tuple[subprocess.Popen[bytes], int, Path]] = []

    @tool
    def acquire(call: Call) -> SecretStr:
        child = subprocess.Popen([sys.executable, "-Suc", _LISTENER_SCRIPT], stdout=subprocess.PIPE)
        assert child.stdout
        with child.stdout:
            acquired.append((child, int(child.stdout.readline()), call.workdir))
        (call.workdir / "key").write_text(key)
        active_keys.add(key)
        return SecretStr(key)

    @acquire.release
    def revoke(call: Call) -> None:
        active_keys.discard(call.result.get_secret_value())

    def list_leaks() -> list[str]:
        leaks = ["a key"] if active_keys else []
        for child, port, directory in acquired:
            with socket.socket() as probe:
                leaks += [f"port {port}"] if probe.connect_ex(("127.0.0.1", port)) == 0 else []
            leaks += [f"process {child.pid}"] if psutil.pid_exists(child.pid) else []
            leaks += ["a directory"] if os.path.exists(directory) else []
        return leaks

    try:
        with tracing_context(enabled=False):
            return await cancel_and_inspect(acquire, {}, list_leaks, after=20, secret=key)
    finally:
        for child, _, _ in acquired:
            child.kill()
            await run_in_thread(child.wait)
