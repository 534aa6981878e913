"""Builds the arguments of an API operation that is the undo or release hook of another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import SecretStr

from quiesce.errors import ConfigError, ToolError
from quiesce.tools.builtin.api.operation import TEMPLATE_VARIABLE, Operation, format_value
from quiesce.tools.call import Call
from quiesce.utils.text import suggest_name

_VARIABLE_SOURCE = re.compile(r"key|result(?:\..+)?|args\.(?P<name>[^.]+).*")


class HookBinding:
    def __init__(self, source: Operation, target: Operation, configured_args: dict[str, Any]) -> None:
        for name in configured_args.keys() - target.parameters.keys():
            raise ConfigError(f"the hook operation has no parameter {name!r}. {suggest_name(name, target.parameters)}")
        for name, value in configured_args.items():
            literal_text = (
                TEMPLATE_VARIABLE.sub("", value) if isinstance(value, str) else json.dumps(value, default=str)
            )
            if re.search(
                r"[{}]" if isinstance(value, str) else r"\b(?:result|args)\.|^\{.(?:key|result).: null", literal_text
            ):
                raise ConfigError(f'write {name} in quotes, with single braces and no $, as in "{{result.id}}".')
        for variable in (
            variable
            for value in configured_args.values()
            if isinstance(value, str)
            for variable in TEMPLATE_VARIABLE.findall(value)
        ):
            if not (match := _VARIABLE_SOURCE.fullmatch(variable)) or (
                match["name"] and match["name"] not in source.parameters
            ):
                names = ["key", "result.FIELD", *(f"args.{name}" for name in source.parameters)]
                raise ConfigError(f"{{{variable}}} stands for nothing. Known: {', '.join(names)}.")
        self._source, self._target, self._configured_args = source, target, configured_args

    def _get_templates(self, call: Call) -> dict[str, Any]:
        required_names = (name for name, parameter in self._target.parameters.items() if parameter.required)
        return {
            name: f"{{{'args' if name in call.args else 'result'}.{name}}}" for name in required_names
        } | self._configured_args

    def _find_ambiguous_names(self, call: Call) -> Iterator[str]:
        """Yield path parameters that may identify different resources, as in /projects/{id}/hooks and /hooks/{id}."""
        for name in self._get_templates(call).keys() & call.args.keys() - self._configured_args.keys():
            prefix, variable, _ = self._target.path.partition(f"{{{name}}}")
            if variable and not self._source.path.startswith(prefix + variable):
                yield name

    def needs_result(self, call: Call) -> bool:
        in_path = any(self._source.parameters[name].location == "path" for name in self._find_ambiguous_names(call))
        return in_path or any("{result" in str(value) for value in self._get_templates(call).values())

    def build_arguments(self, call: Call, result: Any) -> dict[str, Any]:
        for name in self._find_ambiguous_names(call):
            if (
                isinstance(result, dict)
                and name in result
                and format_value(result[name]) != format_value(call.args[name])
            ):
                raise ToolError(f"Both the call and its result have a {name!r}. Say which, under the hook's args.")
        variables = {"key": call.key, "args": call.args, "result": result}
        return {name: _render_template(template, variables) for name, template in self._get_templates(call).items()}


def _render_template(template: Any, variables: dict[str, Any]) -> Any:
    if not isinstance(template, str):
        return template
    if full_match := TEMPLATE_VARIABLE.fullmatch(template):
        return _get_by_path(full_match[1], variables)
    return TEMPLATE_VARIABLE.sub(lambda variable: format_value(_get_by_path(variable[1], variables)), template)


def _get_by_path(path: str, value: Any) -> Any:
    try:
        for segment in path.split("."):
            value = value[int(segment) if isinstance(value, list) else segment]
    except LookupError, TypeError, ValueError:
        raise ToolError(f"There is no {path}. Say where it is, under the hook's args.") from None
    return value.get_secret_value() if isinstance(value, SecretStr) else value
