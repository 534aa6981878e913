"""Loading of task suites: Quiesce's YAML format, and Berkeley Function Calling Leaderboard cases in JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from quiesce.errors import ConfigError, ToolError, describe_error
from quiesce.evaluation.task import Args, ArgumentMatcher, FakeTool, Task, has_arguments
from quiesce.settings.base import Section
from quiesce.settings.files import read_text, read_yaml
from quiesce.tools.builtin import calculator
from quiesce.utils.text import suggest_name

DEFAULT_SUITE = Path(__file__).with_name("tasks.yaml")
_CALCULATOR = FakeTool("calculator", calculator.description, calculator.schema, True, lambda args: calculator(**args))


class _Result(Section):
    when: Args = {}
    result: Any = "Done."
    error: str | None = None


class _Tool(Section):
    description: str
    parameters: dict[str, str | dict[str, Any]] = {}
    read_only: bool = False
    results: list[_Result] = [_Result()]

    def get_result(self, args: Args) -> Any:
        matching = next(
            (result for result in self.results if has_arguments(result.when)(args)), _Result(error="Nothing was found.")
        )
        if matching.error:
            raise ToolError(matching.error)
        return matching.result

    def create_fake(self, name: str) -> FakeTool:
        properties = {
            key: {"type": parameter} if isinstance(parameter, str) else parameter
            for key, parameter in self.parameters.items()
        }
        required = [key for key, parameter in properties.items() if "default" not in parameter]
        schema = {"type": "object", "properties": properties, "required": required}
        return FakeTool(name, self.description, schema, self.read_only, self.get_result)


class _Task(Section):
    id: str
    goal: str
    tools: str | list[str] | None = None
    calls: list[dict[str, Args]] = []
    answer: list[Any] = []
    held_out: bool = False


class _Suite(Section):
    tools: dict[str, _Tool] = {}
    sets: dict[str, list[str]] = {}
    tasks: list[_Task]


def _load_yaml_suite(path: Path) -> list[Task]:
    suite = read_yaml(path, _Suite)
    known_tools = {"calculator": _CALCULATOR, **{name: tool.create_fake(name) for name, tool in suite.tools.items()}}

    def build_task(spec: _Task) -> Task:
        def get_by_name(name: str, choices: dict[str, Any]) -> Any:
            if name not in choices:
                raise ConfigError(
                    f"{path}: unknown tool or set {name!r} in task {spec.id!r}. {suggest_name(name, choices)}"
                )
            return choices[name]

        names = get_by_name(spec.tools, suite.sets) if isinstance(spec.tools, str) else spec.tools
        tools = {name: get_by_name(name, known_tools) for name in (suite.tools if names is None else names)}
        calls = [
            (get_by_name(name, tools).name, has_arguments(args)) for call in spec.calls for name, args in call.items()
        ]
        return Task(spec.id, spec.goal, list(tools.values()), calls, spec.answer, spec.held_out)

    return [build_task(spec) for spec in suite.tasks]


def to_json_schema(node: Any) -> Any:
    """Convert the leaderboard's Python type names in `node` to JSON Schema types."""
    if not isinstance(node, dict):
        return node
    converted = {key: to_json_schema(value) for key, value in node.items()}
    if isinstance(kind := converted.get("type"), str):
        converted["type"] = {"dict": "object", "float": "number", "tuple": "array"}.get(kind, kind)
    return {key: value for key, value in converted.items() if (key, value) != ("type", "any")}


def _is_matching_value(actual: Any, expected: Any) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        return _create_matcher(expected, {})(actual)
    if isinstance(expected, list) and isinstance(actual, list):
        return len(actual) == len(expected) and all(map(_is_matching_value, actual, expected, strict=True))
    if isinstance(expected, str) and isinstance(actual, str):
        return re.sub(r"[\W_]", "", actual).casefold() == re.sub(r"[\W_]", "", expected).casefold()
    return bool(actual == expected)


def _create_matcher(options: dict[str, list[Any]], schema: dict[str, Any]) -> ArgumentMatcher:
    """Return a matcher that requires each argument to have one of its values in `options`.

    If "" is among those values, the argument may be omitted or equal its default in `schema`.
    """

    def matches_argument(args: Args, name: str) -> bool:
        default = schema.get("properties", {}).get(name, {}).get("default")
        omitted = "" in options[name] and args.get(name, default) == default
        return omitted or (name in args and any(_is_matching_value(args[name], option) for option in options[name]))

    return lambda args: all(matches_argument(args, name) for name in options)


def _parse_case(case: dict[str, Any]) -> Task:
    schemas = {tool["name"]: to_json_schema(tool["parameters"]) for tool in case["tools"]}
    tools = [
        FakeTool(tool["name"], tool["description"], schemas[tool["name"]], False, lambda args: "Done.")
        for tool in case["tools"]
    ]
    calls = [
        (name, _create_matcher(options, schemas[name])) for call in case["answers"] for name, options in call.items()
    ]
    goal, instructions = (
        "\n".join(message["content"] for message in case["messages"] if message["role"] == role)
        for role in ("user", "system")
    )
    return Task(case["id"], goal, tools, calls, instructions=instructions or None)


def _load_jsonl_suite(path: Path) -> list[Task]:
    tasks = []
    for line_number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        try:
            tasks += [_parse_case(json.loads(line))] if line.strip() else []
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ConfigError(
                f"{path}, line {line_number}: {describe_error(error)}. Required keys: id, messages, tools and answers."
            ) from None
    return tasks


def load_suite(path: Path = DEFAULT_SUITE) -> list[Task]:
    if tasks := _load_jsonl_suite(path) if path.suffix.lower() == ".jsonl" else _load_yaml_suite(path):
        return tasks
    raise ConfigError(f"{path} has no tasks.")
