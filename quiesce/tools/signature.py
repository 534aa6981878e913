"""Converts a function's parameters to a JSON schema for the model, and validates arguments against it."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from quiesce.errors import ConfigError, ToolError, describe_error
from quiesce.tools.call import Call


class UntitledSchemaGenerator(GenerateJsonSchema):
    """Omits field titles, which duplicate the names and cost tokens in every model call."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def get_json_schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=UntitledSchemaGenerator)
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


def list_validation_errors(error: ValidationError) -> list[str]:
    return [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:10]]


def validate_model(model: type[BaseModel], args: dict[str, Any]) -> BaseModel:
    try:
        return model.model_validate(args)
    except ValidationError as error:
        raise ToolError(f"Invalid arguments. {'; '.join(list_validation_errors(error))}.") from None


def unwrap_callable(function: Any) -> Any:
    """Return the underlying function of a partial or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, allowing annotations that are imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(unwrap_callable(function))


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        unwrapped = unwrap_callable(function)
        doc = docstring_parser.parse(inspect.getdoc(unwrapped if unwrapped.__name__ != "__call__" else function) or "")
        self.description = (doc.description or "").strip()
        descriptions = {param.arg_name: param.description for param in doc.params}
        bound_keywords = function.keywords if isinstance(function, functools.partial) else {}
        self._parameters = [
            parameter
            for parameter in get_parameters(function).values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in bound_keywords
        ]
        try:
            hints = get_type_hints(unwrapped, localns={"Call": Call}, include_extras=True)
            self.returns = hints.get("return", Any)
            self._call_parameters = {
                parameter.name
                for parameter in self._parameters
                if Call in (hint := hints.get(parameter.name), *get_args(hint))
                or (parameter.name == "call" and hint is None)
            }
            # Fields use aliases, because parameter names such as `schema` and `_id` are not valid field names.
            fields: dict[str, Any] = {
                f"field_{parameter.name}": _create_field(
                    parameter, hints.get(parameter.name, Any), descriptions.get(parameter.name)
                )
                for parameter in self._parameters
                if parameter.name not in self._call_parameters
            }
            self._model = create_model(name, __config__=ConfigDict(allow_inf_nan=False), **fields)
            self.schema = get_json_schema(self._model)
        except (NameError, PydanticUserError) as error:
            cause = describe_error(error).partition(". ")[0]
            raise ConfigError(
                f"The parameters of the tool {name!r} have no JSON schema ({cause}). Use plain types, "
                "dataclasses or Pydantic models, defined at module level."
            ) from error

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix("field_"): value for name, value in validate_model(self._model, args)}

    def bind(self, function: Callable[..., Any], call: Call) -> Callable[[], Any]:
        values = {**call.args, **dict.fromkeys(self._call_parameters, call)}
        positional_args = [
            values.pop(parameter.name) for parameter in self._parameters if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return functools.partial(function, *positional_args, **values)


def _create_field(parameter: inspect.Parameter, hint: Any, description: str | None) -> tuple[Any, Any]:
    description_field = Field(description=description) if description else Field()
    default = ... if parameter.default is parameter.empty else parameter.default
    if isinstance(default, FieldInfo):
        return Annotated[hint, description_field, default], Field(alias=parameter.name)
    return Annotated[hint, description_field], Field(default, alias=parameter.name)
