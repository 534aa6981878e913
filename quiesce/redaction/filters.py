"""User-defined filters on model output."""

import re
from collections.abc import Callable

from quiesce.errors import ConfigError

type Filter = Callable[[str], str]


def create_filter(definition: str | re.Pattern[str] | Filter) -> Filter:
    if callable(definition):
        return definition
    try:
        pattern = re.compile(definition)
    except (re.error, TypeError) as error:
        raise ConfigError(f"The filter {definition!r} is not a valid regular expression: {error}.") from None
    return lambda line: pattern.sub(lambda match: match[0] and "[hidden]", line)


def apply_filters(filters: list[Filter], text: str) -> str:
    """Apply `filters` to each line of `text`, so that line-buffered streaming gives the same output."""
    for apply_filter in filters:
        text = "\n".join(line and apply_filter(line) for line in text.split("\n"))
    return text
