"""An API operation: its parameters, and the construction of a request from arguments."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from yarl import URL

from quiesce.errors import ConfigError, ToolError
from quiesce.settings.skills import OperationSettings
from quiesce.utils.text import suggest_name, to_text

Location = Literal["path", "query", "header", "template", "body", "whole body"]
TEMPLATE_VARIABLE = re.compile(r"""(?<!\$)\{([^{}"\s]+)\}""")
_PARAMETER_TYPES = ("string", "integer", "number", "boolean", "array", "object", "secret")


@dataclass
class Parameter:
    name: str  # as sent in the request
    location: Location
    schema: dict[str, Any]
    required: bool
    style: str = "exploded"  # query serialization of a list or object: "exploded", "json" or an OpenAPI style


@dataclass
class Operation:
    method: str = "GET"
    path: str = ""
    description: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)  # by the name that the model uses
    content_type: str | None = None  # None if the request has no body

    def add_parameter(self, parameter: Parameter) -> None:
        name = re.sub(r"[^\w.-]", "_", parameter.name, flags=re.ASCII) if parameter.name.isascii() else parameter.name
        self.parameters[f"{parameter.location}_{name}" if name in self.parameters else name] = parameter

    @property
    def schema(self) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {name: parameter.schema for name, parameter in self.parameters.items()},
            "required": [name for name, parameter in self.parameters.items() if parameter.required],
        }

    def select_arguments(self, args: dict[str, Any], *locations: Location) -> list[tuple[Parameter, Any]]:
        return [
            (parameter, args[name])
            for name, parameter in self.parameters.items()
            if parameter.location in locations and name in args
        ]

    def build_url(self, base_url: URL, args: dict[str, Any], fixed_query: dict[str, str]) -> URL:
        values = {
            parameter.name: _encode_path_segment(parameter.name, value)
            for parameter, value in self.select_arguments(args, "path")
        }
        template, _, query = self.path.partition("?")
        parts = TEMPLATE_VARIABLE.split(template)
        path = "".join(
            values[part] if index % 2 else quote(part, safe="/%:@!$&'()*+,;=") for index, part in enumerate(parts)
        )
        if {".", ".."} & set(path.split("/")):
            raise ToolError("Those arguments would change the path.")
        pairs = [
            pair
            for parameter, value in self.select_arguments(args, "query")
            for pair in _encode_query_pairs(parameter.name, value, parameter.style)
        ]
        url = URL(f"{str(base_url).rstrip('/')}/{path.lstrip('/')}", encoded=True)
        fixed_pairs = [*URL(f"?{query}").query.items(), *fixed_query.items()]  # object keys must not override these
        return url.with_query([*(pair for pair in pairs if pair[0] not in dict(fixed_pairs)), *fixed_pairs])

    def build_headers(self, args: dict[str, Any], fixed_headers: dict[str, str]) -> dict[str, str]:
        variables = {
            parameter.name: _format_header_value(parameter.name, value)
            for parameter, value in self.select_arguments(args, "template")
        }
        argument_headers = {
            parameter.name: _format_header_value(parameter.name, value)
            for parameter, value in self.select_arguments(args, "header")
            if value is not None
        }
        return argument_headers | {
            name: TEMPLATE_VARIABLE.sub(lambda match: variables.get(match[1], match[0]), value)
            for name, value in fixed_headers.items()
        }

    def build_body(self, args: dict[str, Any], fixed_fields: dict[str, Any]) -> dict[str, Any]:
        """Return the aiohttp keyword arguments for the request body, built from `args` and `fixed_fields`."""
        fields = {parameter.name: value for parameter, value in self.select_arguments(args, "body")}
        body = next((value for _, value in self.select_arguments(args, "whole body")), fields)
        if fixed_fields and not isinstance(body, dict):
            raise ToolError("Invalid arguments. body: it must be an object.")
        body = body | fixed_fields if fixed_fields else body
        if self.content_type is None:
            return {}
        if "json" in self.content_type:
            return {"data": json.dumps(body, ensure_ascii=False, default=str).encode()}
        pairs = [pair for name, value in body.items() for pair in _encode_query_pairs(name, value, "deepObject")]
        return {"data": URL().with_query(pairs).raw_query_string.encode()}


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(format_value, value))
    return to_text(value)


def _encode_query_pairs(name: str, value: Any, style: str) -> Iterator[tuple[str, str]]:
    if style == "json" and not isinstance(value, str):
        yield name, to_text(value)
    elif not isinstance(value, dict | list):
        yield from [] if value is None else [(name, format_value(value))]
    elif style not in ("exploded", "deepObject"):
        items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
        yield name, {"pipeDelimited": "|", "spaceDelimited": " "}.get(style, ",").join(map(format_value, items))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _encode_query_pairs(f"{name}[{key}]" if style == "deepObject" else key, item, style)
    else:
        for index, item in enumerate(value):
            yield from _encode_query_pairs(f"{name}[{index}]" if isinstance(item, dict) else name, item, "deepObject")


def _encode_path_segment(name: str, value: Any) -> str:
    """Percent-encode `value` for a path. Dot segments are rejected, because some servers decode before routing."""
    text = format_value(value)
    segments = re.split(r"[/\\;]|%2f|%5c", re.sub("%2e", ".", text, flags=re.I), flags=re.I)
    if value is None or not text.strip() or not text.isprintable() or {".", ".."} & set(segments):
        raise ToolError(
            f"Invalid arguments. {name}: it is part of a path, so it can't be empty or hold . or .. as a step."
        )
    return quote(text, safe="")


def _format_header_value(name: str, value: Any) -> str:
    if not (text := format_value(value)).isprintable():
        raise ToolError(f"Invalid arguments. {name}: it goes into a header, so it must be one line.")
    return text


def _parse_parameter(name: str, definition: str | dict[str, Any], default_location: Location) -> Parameter:
    schema: dict[str, Any] = {"type": definition} if isinstance(definition, str) else {"type": "string", **definition}
    declared_type, location, required = str(schema["type"]), schema.pop("in", default_location), "default" not in schema
    if isinstance(schema.get("required"), bool):
        required = schema.pop("required")
    if (base_type := declared_type.removesuffix("?")) not in _PARAMETER_TYPES:
        raise ConfigError(
            f"the parameter {name!r} has the unknown type {base_type!r}. {suggest_name(base_type, _PARAMETER_TYPES)}"
        )
    if location not in (default_location, "query", "header", "body") or (
        default_location in ("path", "template") and location != default_location
    ):
        raise ConfigError(
            f"the parameter {name!r} has the invalid location {location!r}. "
            f"Use query, header or body, or {{{name}}} in the path."
        )
    schema |= {"type": "string", "format": "password"} if base_type == "secret" else {"type": base_type}
    schema |= {"items": {}} if base_type == "array" and "items" not in schema else {}
    is_required = (required and base_type == declared_type) or (
        location in ("path", "template") and "default" not in schema
    )
    return Parameter(
        name,
        location,
        json.loads(json.dumps(schema, default=str)),
        is_required,
        "json" if base_type == "object" else "exploded",
    )


def apply_settings(operation: Operation, settings: OperationSettings, fixed_names: dict[str, set[str]]) -> Operation:
    """Apply `settings` to `operation`, and remove the parameters that `fixed_names` lists by location."""
    operation.method, operation.path = settings.method or operation.method, settings.path or operation.path
    operation.description = settings.description or operation.description or f"{operation.method} {operation.path}"
    if "://" in operation.path or TEMPLATE_VARIABLE.search(operation.path.partition("?")[2]):
        raise ConfigError("`path` must have no host and no {name} after a ?. Use `base_url` and `parameters`.")
    variable_locations: dict[str, Location] = {
        name: "template" for value in settings.headers.values() for name in TEMPLATE_VARIABLE.findall(value)
    }
    variable_locations |= dict.fromkeys(TEMPLATE_VARIABLE.findall(operation.path), "path")
    default_location: Location = "query" if operation.method in ("GET", "HEAD", "DELETE") else "body"
    declared = {(parameter.name, parameter.location) for parameter in operation.parameters.values()}
    implied = {name: "string" for name, location in variable_locations.items() if (name, location) not in declared}
    for name, definition in (implied | settings.parameters).items():
        operation.parameters.pop(name, None)
        operation.add_parameter(_parse_parameter(name, definition, variable_locations.get(name, default_location)))
    operation.parameters = {
        name: parameter
        for name, parameter in operation.parameters.items()
        if parameter.name.lower() not in fixed_names.get(parameter.location, ())
    }
    if settings.form:
        operation.content_type = "application/x-www-form-urlencoded"
    elif settings.body or any(parameter.location == "body" for parameter in operation.parameters.values()):
        operation.content_type = operation.content_type or "application/json"
    return operation
