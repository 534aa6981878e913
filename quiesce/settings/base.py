"""The base class and validation of settings sections."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from quiesce.errors import ConfigError
from quiesce.utils.text import suggest_name

Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest_name(str(key), cls.model_fields)}")
        return {key: value for key, value in data.items() if value is not None}


def validate_settings[S: Section](schema: type[S], data: Any, source: object) -> S:
    """Validate `data` against `schema`. Raise a one-line `ConfigError` prefixed with `source` if it is invalid."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        primary_error = max(error.errors(), key=lambda detail: detail["type"] == "value_error")
        key_path = ".".join(
            str(part)
            for part in primary_error["loc"]
            if not str(part).startswith(("function-", "dict[")) and part not in ("str", "bool")
        )
        problem = "expected `key: value` lines" if primary_error["type"] == "model_type" else primary_error["msg"]
        raise ConfigError(f"{source}: {key_path and key_path + ': '}{problem.removeprefix('Value error, ')}") from None
