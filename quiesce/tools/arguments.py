"""Normalizes a model's arguments against a JSON schema: coerces types, fills defaults and drops unknown keys."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from quiesce.redaction.vault import map_strings
from quiesce.utils.text import validate_depth

Schema = dict[str, Any]
type StringHandler = Callable[[str, bool], str]  # takes a string, and whether its parameter is typed as a secret

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_LITERALS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "none": None, "": None}


def normalize_arguments(
    args: dict[str, Any], schema: Schema, on_text: StringHandler = lambda text, secret: text
) -> dict[str, Any]:
    """Normalize `args` against `schema`. Values that cannot be coerced are left unchanged for validation to report."""
    normalized: dict[str, Any] = _normalize_value(args, schema, schema, on_text)
    return {**normalized, **{name: value for name, value in get_defaults(schema).items() if name not in normalized}}


def get_defaults(schema: Schema) -> dict[str, Any]:
    return {
        name: property_schema["default"]
        for name, property_schema in schema.get("properties", {}).items()
        if isinstance(property_schema, dict)
        and "default" in property_schema
        and not any(
            alternative.get("format") == "password" for alternative in _resolve_alternatives(property_schema, schema)
        )
    }


def _resolve_alternatives(schema: Any, root: Schema, depth: int = 8) -> list[Schema]:
    """Return the alternatives that `schema` allows, resolving references against `root`."""
    if not isinstance(schema, dict) or depth == 0:
        return [{}]
    if str(schema.get("$ref", "")).startswith("#"):
        target: Any = root
        for name in schema["$ref"].split("/")[1:]:
            target = target.get(name, {})
        return _resolve_alternatives(target, root, depth - 1)
    if parts := schema.get("anyOf") or schema.get("oneOf"):
        return [alternative for part in parts for alternative in _resolve_alternatives(part, root, depth - 1)]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": name} for name in schema["type"]]
    return [schema]


def _matches_type(value: Any, alternative: Schema) -> bool:
    json_type = _JSON_TYPES.get(type(value), "null")
    return alternative.get("type", json_type) == json_type or (
        json_type == "integer" and alternative["type"] == "number"
    )


def _list_coercions(value: Any) -> list[Any]:
    """Return the lossless coercions of `value`, most likely first."""
    coercions: list[Any] = []
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            parsed = validate_depth(json.loads(value, parse_constant=int))  # `int` rejects NaN and Infinity
            coercions += [parsed, *_list_coercions(parsed)[:1]] if isinstance(parsed, float) else [parsed]
        if value.strip().lower() in _LITERALS:
            coercions.append(_LITERALS[value.strip().lower()])
    elif isinstance(value, float) and value.is_integer():
        coercions += [int(value), str(value)]
    elif value is not None:
        coercions.append(json.dumps(value, ensure_ascii=False))
    return coercions if value is None or isinstance(value, list) or value == "" else [*coercions, [value]]


def _normalize_value(value: Any, schema: Any, root: Schema, on_text: StringHandler) -> Any:
    alternatives = _resolve_alternatives(schema, root)
    matching = [alternative for alternative in alternatives if _matches_type(value, alternative)]
    if not matching:
        for coerced in _list_coercions(value):
            if matching := [alternative for alternative in alternatives if _matches_type(coerced, alternative)]:
                value = coerced
                break
    if isinstance(value, str):
        return on_text(value, any(alternative.get("format") == "password" for alternative in matching))
    if len(matching) == 1 and isinstance(value, list) and "prefixItems" not in matching[0]:
        return [_normalize_value(item, matching[0].get("items"), root, on_text) for item in value]
    if len(matching) == 1 and isinstance(value, dict):
        return _normalize_object(value, matching[0], root, on_text)
    return map_strings(value, lambda text: on_text(text, False))


def _normalize_object(value: dict[str, Any], schema: Schema, root: Schema, on_text: StringHandler) -> dict[str, Any]:
    properties = schema.get("properties", {})
    additional_schema = schema.get("additionalProperties", "properties" not in schema or "patternProperties" in schema)
    normalized = {}
    for name, item in value.items():
        if name not in properties:
            if additional_schema is not False:
                normalized[name] = _normalize_value(item, additional_schema, root, on_text)
        elif (
            item is not None
            or name in schema.get("required", ())
            or any(_matches_type(None, alternative) for alternative in _resolve_alternatives(properties[name], root))
        ):  # otherwise null is treated as omitted
            normalized[name] = _normalize_value(item, properties[name], root, on_text)
    return normalized
