"""Reads operations from an OpenAPI 3 file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from quiesce.errors import ConfigError
from quiesce.settings.files import Yaml12Loader, load_yaml
from quiesce.tools.builtin.api.operation import TEMPLATE_VARIABLE, Operation, Parameter, format_value
from quiesce.utils.text import suggest_name, to_one_line

MAX_BYTES = 20_000_000
MAX_NODES, MAX_DEPTH = 2000, 8  # per operation; schemas beyond these limits are left untyped
_METHODS = ("get", "head", "post", "put", "patch", "delete")
_COPIED_KEYWORDS = (
    *("type", "format", "enum", "const", "minimum", "maximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems"),
)


class OpenApiDocument:
    def __init__(self, file: Path) -> None:
        self._file, self._root, self._remaining_nodes = file, load_yaml(file, MAX_BYTES, Yaml12Loader), MAX_NODES
        if not isinstance(self._root, dict) or not str(self._root.get("openapi")).startswith("3"):
            is_swagger = isinstance(self._root, dict) and "swagger" in self._root
            raise ConfigError(f"{file} is not an OpenAPI 3 file.{' Convert it from Swagger 2.' * is_swagger}")
        self._operations: dict[str, tuple[str, str, dict[str, Any]]] = {}
        for path, path_node in (self._root.get("paths") or {}).items():
            item = self._resolve_reference(path_node) if str(path).startswith("/") else {}
            for method in (method for method in _METHODS if method in item):
                self._operations[str(item[method].get("operationId") or f"{method.upper()} {path}")] = (
                    path,
                    method,
                    item,
                )

    @property
    def operation_names(self) -> list[str]:
        return list(self._operations)

    @property
    def base_url(self) -> str | None:
        for server in self._root.get("servers") or ():
            defaults = {
                name: str(variable.get("default")) for name, variable in (server.get("variables") or {}).items()
            }
            return TEMPLATE_VARIABLE.sub(lambda match, values=defaults: values.get(match[1], ""), server["url"])  # type: ignore[misc]
        return None

    def _resolve_reference(self, node: Any) -> dict[str, Any]:
        for _ in range(20):
            if not isinstance(node, dict) or not isinstance(reference := node.get("$ref"), str):
                return node if isinstance(node, dict) else {}
            if not reference.startswith("#/"):
                raise ConfigError(
                    f"{self._file} refers to another file, {reference}. External `$ref`s are unsupported."
                )
            target = self._root
            for name in (unquote(part).replace("~1", "/").replace("~0", "~") for part in reference.split("/")[1:]):
                try:
                    target = target[int(name) if isinstance(target, list) else name]
                except LookupError, TypeError, ValueError:
                    raise ConfigError(f"{self._file} refers to {reference}, which is undefined.") from None
            node = {**target, **{key: value for key, value in node.items() if key != "$ref"}}
        raise ConfigError(f"{self._file} has circular references.")

    def _convert_schema(self, node: Any, ancestors: tuple[int | str, ...] = ()) -> dict[str, Any]:
        """Convert the OpenAPI schema `node` to JSON Schema.

        Defaults go only into the description, because sending one could overwrite a field that a PATCH omits.
        """
        source, self._remaining_nodes = self._resolve_reference(node), self._remaining_nodes - 1
        name = node.get("$ref", id(node)) if isinstance(node, dict) else 0
        if name in ancestors or len(ancestors) > MAX_DEPTH or self._remaining_nodes < 0:
            return {}
        ancestors += (name,)
        schema = {key: _limit_nesting(source[key]) for key in _COPIED_KEYWORDS if key in source}
        if schema.get("type") == "string" and "enum" in schema:
            schema["enum"] = [value if value is None else format_value(value) for value in schema["enum"]]
        if source.get("readOnly"):
            schema["readOnly"] = True
        notes = [source.get("description"), "default" in source and f"Default: {_limit_nesting(source['default'])}."]
        if description := to_one_line(" ".join(map(str, filter(None, notes))), 300):
            schema["description"] = description
        if properties := source.get("properties"):
            schema["properties"] = {str(key): self._convert_schema(part, ancestors) for key, part in properties.items()}
            schema.setdefault("type", "object")
        if isinstance(required := source.get("required"), list):
            schema["required"] = list(map(str, required))
        if source.get("additionalProperties") not in (None, False):
            schema["additionalProperties"] = self._convert_schema(source["additionalProperties"], ancestors)
        if "items" in source or schema.get("type") == "array":
            schema["items"] = self._convert_schema(source.get("items"), ancestors)
        if options := source.get("oneOf") or source.get("anyOf"):
            schema["anyOf"] = [self._convert_schema(option, ancestors) for option in options]
        for part in (self._convert_schema(part, ancestors) for part in source.get("allOf") or ()):
            merged = {
                "properties": {**part.get("properties", {}), **schema.get("properties", {})},
                "required": list(dict.fromkeys([*part.get("required", ()), *schema.get("required", ())])),
            }
            schema = part | schema | {key: value for key, value in merged.items() if value}
        if source.get("nullable") and isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"], "null"]
            schema |= {"enum": [*schema["enum"], None]} if "enum" in schema else {}
        return dict(schema)

    def get_operation(self, name: str, *, has_base_url: bool) -> Operation:
        if name not in self._operations:
            raise ConfigError(f"{self._file} has no operation {name!r}. {suggest_name(name, self._operations)}")
        (path, method, item), self._remaining_nodes = self._operations[name], MAX_NODES
        definition = item[method]
        if not has_base_url and (definition.get("servers") or item.get("servers")):
            raise ConfigError("the operation overrides `servers`. List it under a service with that `base_url`.")
        descriptions = dict.fromkeys(str(definition[key]) for key in ("summary", "description") if definition.get(key))
        operation = Operation(method.upper(), path, to_one_line(". ".join(descriptions), 1000))
        parameters = map(
            self._resolve_reference, [*(item.get("parameters") or ()), *(definition.get("parameters") or ())]
        )
        for (wire_name, location), parameter in {
            (str(parameter["name"]), parameter["in"]): parameter for parameter in parameters
        }.items():
            if location not in ("path", "query", "header", "cookie"):
                raise ConfigError(f"the parameter {wire_name!r} is in {location!r}, not path, query, header or cookie.")
            if location != "cookie":
                schema = self._convert_schema(parameter.get("schema") or {"type": "string"})
                schema |= (
                    {"description": to_one_line(str(parameter["description"]), 300)}
                    if parameter.get("description")
                    else {}
                )
                required = location == "path" or bool(parameter.get("required"))
                style = str(parameter.get("style", "form"))
                exploded = parameter.get("explode", style == "form") or style == "deepObject"
                style = style if style == "deepObject" or not exploded else "exploded"
                operation.add_parameter(
                    Parameter(wire_name, location, schema, required, "json" if "content" in parameter else style)
                )
        if body := self._resolve_reference(definition.get("requestBody")):
            self._add_body(operation, body)
        return operation

    def _add_body(self, operation: Operation, body: dict[str, Any]) -> None:
        content = body.get("content") or {}
        supported_types = (
            media_type
            for pattern in (r"json|\*/\*", "x-www-form")
            for media_type in content
            if re.search(pattern, media_type)
        )
        if (media_type := next(supported_types, None)) is None:
            raise ConfigError(f"the request body is {', '.join(content)}. Only JSON and forms are supported.")
        operation.content_type = "application/json" if "*" in media_type else media_type
        schema = _remove_read_only(self._convert_schema((content[media_type] or {}).get("schema")))
        if "properties" in schema and not {"anyOf", "additionalProperties"} & schema.keys():
            for name, part in schema["properties"].items():
                operation.add_parameter(Parameter(name, "body", part, name in schema.get("required", ())))
        else:
            operation.add_parameter(Parameter("body", "whole body", schema, bool(body.get("required"))))


def _remove_read_only(schema: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` without its `readOnly` properties, recursively."""
    read_only_names = {name for name, part in schema.get("properties", {}).items() if part.get("readOnly")}
    transforms: dict[str, Callable[[Any], Any]] = {
        "properties": lambda parts: {
            name: _remove_read_only(part) for name, part in parts.items() if name not in read_only_names
        },
        "required": lambda names: [name for name in names if name not in read_only_names],
        "anyOf": lambda options: list(map(_remove_read_only, options)),
        "items": _remove_read_only,
        "additionalProperties": _remove_read_only,
    }
    return {key: transforms[key](value) if key in transforms else value for key, value in schema.items()}


def _limit_nesting(value: Any) -> Any:
    """Drop the nested containers in `value`, because YAML aliases can expand a small file into a huge value."""
    if isinstance(value, list):
        return [item for item in value[:1000] if not isinstance(item, list | dict)]
    return "{…}" if isinstance(value, dict) else value
