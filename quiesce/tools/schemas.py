"""Tools that are defined by a JSON schema instead of a function signature."""

import functools
import re
from collections.abc import Callable
from typing import Any, Unpack

from quiesce.errors import ToolError
from quiesce.tools.arguments import get_defaults
from quiesce.tools.call import Call
from quiesce.tools.definition import Options, Tool


def validate_against_schema(
    args: dict[str, Any], schema: dict[str, Any], *, fill_defaults: bool = True
) -> dict[str, Any]:
    """Validate `args` against `schema`. `fill_defaults` adds the defaults, for tools that define them only there."""
    import jsonschema  # imported lazily: it takes 50 ms, and most agents do not need it
    from referencing import Registry

    validator_class = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = validator_class(schema, registry=Registry())  # empty, so that remote `$ref`s are not fetched
    if error := jsonschema.exceptions.best_match(validator.iter_errors(args)):
        raise ToolError(f"Invalid arguments. {error.json_path.removeprefix('$.')}: {error.message}.")
    return {**get_defaults(schema), **args} if fill_defaults else args


class SchemaTool(Tool[..., Any]):
    def __init__(self, function: Callable[..., Any], schema: dict[str, Any], **options: Unpack[Options]) -> None:
        self.schema = schema
        super().__init__(function, **options)

    def _build_description_and_schema(self) -> tuple[str, dict[str, Any]]:
        return "", self.schema

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        return validate_against_schema(args, self.schema)

    def bind(self, call: Call) -> Callable[[], Any]:
        return functools.partial(self.function, **call.args)


class RemoteTool(SchemaTool):
    """A tool whose function takes only the `Call`. Set `fill_defaults` to False if the server applies the defaults."""

    fill_defaults = True

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        from referencing.exceptions import Unresolvable

        try:
            return validate_against_schema(args, self.schema, fill_defaults=self.fill_defaults)
        except re.error, AttributeError, TypeError, Unresolvable:  # unsupported dialect; the server validates
            return args

    def bind(self, call: Call) -> Callable[[], Any]:
        return functools.partial(self.function, call)
