"""`CommandContext`: the options, agent and error handling that all commands share."""

import asyncio
import shlex
import sys
from collections.abc import Callable, Coroutine
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quiesce.checkpoints.store import Store
from quiesce.cli import render
from quiesce.errors import ConfigError, QuiesceError
from quiesce.settings import Config, find_config_file, find_home, get_database_url, import_object, read_config
from quiesce.settings.files import load_env_file

if TYPE_CHECKING:
    from quiesce.agent.agent import Agent

COMPLETED, FAILED, BAD_INPUT, WAITING, NOT_CLEAN, CANCELLED = 0, 1, 2, 3, 4, 130
MAX_REPORTED_RUNS = 5


class CommandContext:
    def __init__(self, agent_spec: str | None, config_path: Path | None, as_json: bool) -> None:
        self._agent_spec, self._config_path, self.as_json = agent_spec, config_path, as_json

    def run_command(self, handler: Callable[..., Coroutine[Any, Any, int]], *arguments: Any) -> int:
        """Run `handler` and return its exit code. A `QuiesceError` is printed and returns `BAD_INPUT`."""
        try:
            if self._agent_spec and self._config_path:
                raise ConfigError("Pass --agent or --config, not both.")
            load_env_file()
            if self._agent_spec:
                _ = self.agent  # import before `asyncio.run`, because the module may run its own event loop
            return asyncio.run(handler(self, *arguments))
        except QuiesceError as error:
            render.print_status(f"Error: {error}", "red")
            if self.as_json:
                render.print_json({"error": str(error)})
            return BAD_INPUT

    @cached_property
    def agent(self) -> Agent:
        from quiesce.agent.agent import Agent

        if self._agent_spec is None:
            return Agent.from_config(self._config_path or find_config_file(), fallback_model="local")
        if not isinstance(imported := import_object(self._agent_spec), Agent):
            raise ConfigError(f"{self._agent_spec} is a {type(imported).__name__}. --agent must refer to an Agent.")
        return imported

    @cached_property
    def config(self) -> Config:
        return read_config(self._config_path or find_config_file())

    @cached_property
    def store(self) -> Store:
        """The store, for read-only use. Without `--agent` it is opened without the slow LangGraph import."""
        if self._agent_spec or "agent" in vars(self):
            return self.agent.manager.resources.store
        return Store(find_home(None, self.config.agent.home), get_database_url())

    @property
    def is_interactive(self) -> bool:
        return not self.as_json and sys.stdin.isatty() and sys.stderr.isatty()

    def format_command(self, *arguments: str) -> str:
        """Return a shell-quoted `quiesce` command line that keeps the current `--agent` or `--config`."""
        options = (
            ["--agent", self._agent_spec]
            if self._agent_spec
            else ["--config", str(self._config_path)]
            if self._config_path
            else []
        )
        return shlex.join(["quiesce", *arguments, *options])

    async def report_recoverable_runs(self) -> list[str]:
        """Print recovery hints for orphaned runs and runs with pending hooks, and return their ids."""
        rows = await self.store.queries.list_recoverable()
        for row in rows[:MAX_REPORTED_RUNS]:
            resume_command, cancel_command = (
                self.format_command("resume", row.id),
                self.format_command("cancel", row.id),
            )
            if row.ended:
                render.print_status(
                    f"Run {row.id} has a leaked resource or a pending hook. `{resume_command}` tries again.", "yellow"
                )
            elif row.kind == "chat":
                render.print_status(
                    f"Run {row.id} is orphaned: its process died. `{resume_command}` or `{cancel_command}`.", "yellow"
                )
            else:
                render.print_status(
                    f"Run {row.id} is orphaned: its process died. `{cancel_command}` cleans up.", "yellow"
                )
        if len(rows) > MAX_REPORTED_RUNS:
            render.print_status(
                f"{len(rows) - MAX_REPORTED_RUNS} more are recoverable. `{self.format_command('runs')}` lists them.",
                "yellow",
            )
        return [row.id for row in rows]
