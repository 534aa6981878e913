"""Evaluation tasks, the simulated environment of their tools, and the success criteria."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quiesce.errors import ToolError
from quiesce.utils.text import to_text

Args = dict[str, Any]
type ArgumentMatcher = Callable[[Args], bool]


@dataclass(frozen=True)
class FakeTool:
    name: str
    description: str
    schema: dict[str, Any]
    read_only: bool
    respond: Callable[[Args], Any]


@dataclass(frozen=True)
class Task:
    id: str
    goal: str
    tools: list[FakeTool]
    calls: list[tuple[str, ArgumentMatcher]]
    answer: list[Any] = field(default_factory=list)
    held_out: bool = False
    instructions: str | None = None


def mentions(actual: Any, expected: Any) -> bool:
    """Return whether `actual` equals `expected` or contains it as a whole word. `a|b` matches either value."""
    text = re.sub(r"(?<=\d)\.0+\b", "", to_text(actual)).replace("_", " ").replace("’", "'").casefold()
    return any(
        re.search(rf"(?<![a-z0-9])(?<!\d\.){re.escape(option.replace('_', ' '))}(?![a-z0-9]|\.\d)", text)
        for option in re.sub(r"(?<=\d)\.0+\b", "", to_text(expected)).casefold().split("|")
    )


def has_arguments(expected: Args) -> ArgumentMatcher:
    return lambda args: all(name in args and mentions(args[name], value) for name, value in expected.items())


def _count_matches(expected: list[ArgumentMatcher], actual: list[Args]) -> int:
    """Return the size of a maximum bipartite matching between the `expected` matchers and the `actual` calls."""
    matcher_by_call: dict[int, int] = {}

    def assign_call(matcher_index: int, visited: set[int]) -> bool:
        for call_index, args in enumerate(actual):
            if call_index not in visited and expected[matcher_index](args):
                visited.add(call_index)
                if call_index not in matcher_by_call or assign_call(matcher_by_call[call_index], visited):
                    matcher_by_call[call_index] = matcher_index
                    return True
        return False

    return sum(assign_call(matcher_index, set()) for matcher_index in range(len(expected)))


class TaskEnvironment:
    """The state of one task attempt. It records only calls that reach a tool, so it can score any framework."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.completed_calls: list[tuple[str, Args]] = []
        self.rejected_calls: list[tuple[str, Args]] = []

    def create_function(self, tool: FakeTool) -> Callable[..., Any]:
        def call_tool(**args: Any) -> Any:
            try:
                result = tool.respond(args)
            except ToolError:
                self.rejected_calls.append((tool.name, args))
                raise
            self.completed_calls.append((tool.name, args))
            return result

        return call_tool

    def _get_calls(self, name: str) -> tuple[list[ArgumentMatcher], list[Args]]:
        return (
            [matcher for tool_name, matcher in self.task.calls if tool_name == name],
            [args for tool_name, args in self.completed_calls if tool_name == name],
        )

    @property
    def matched_tool_count(self) -> int:
        called_names = [name for name, _ in (*self.completed_calls, *self.rejected_calls)]
        return sum(min(len(self._get_calls(tool.name)[0]), called_names.count(tool.name)) for tool in self.task.tools)

    @property
    def matched_call_count(self) -> int:
        return sum(_count_matches(*self._get_calls(tool.name)) for tool in self.task.tools)

    def find_failure(self, answer: str | None) -> str | None:
        """Return the failure reason, or None if the effects are exactly as expected and `answer` has the expected
        facts.
        """
        for tool in self.task.tools:
            expected, actual = self._get_calls(tool.name)
            if not tool.read_only and (match_count := _count_matches(expected, actual)) < max(
                len(expected), len(actual)
            ):
                return f"{tool.name}: {len(expected)} expected, {len(actual)} made, {match_count} right"
        if answer is None:
            return "no answer"
        return next((f"the answer lacks {fact}" for fact in self.task.answer if not mentions(answer, fact)), None)
