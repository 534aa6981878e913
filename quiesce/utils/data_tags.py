"""Wraps untrusted text in data tags, so that a model does not read it as a user or system message."""

import re
from collections.abc import Container

# Data tags, and the turn delimiters of chat templates, which model servers parse in any text.
_BOUNDARY = re.compile(
    r"<(?=[|｜][^\s<>]{1,40}>|\s{0,9}/?\s{0,9}(?:data-|tool_(?:response|call)s?>|(?:start|end)_of_turn>|<?SYS>>))"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_RESULTS|TOOL_CALLS)\])"
)
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_TAG = re.compile(r"<data-(?P<opening_name>\w{6})>[ \n]?|[ \n]?</data-(?P<closing_name>\w{6})>")


def escape_tags(text: str) -> str:
    return _BOUNDARY.sub(r"\g<0>\\", text) if "<" in text or "[" in text else text


def wrap_in_tags(text: str, name: str) -> str:
    """Escape `text` and wrap it in the tag `name`, which its author can't predict. A number is returned unwrapped."""
    return text if _NUMBER.fullmatch(text) else f"<data-{name}>\n{escape_tags(text)}\n</data-{name}>"


def strip_tags(text: str, names: Container[str]) -> str | None:
    """Remove the tags in `names` that a model copied into `text`. Return None if they are unbalanced."""
    matches = [tag for tag in _TAG.finditer(text) if (tag["opening_name"] or tag["closing_name"]) in names]
    if [tag["opening_name"] for tag in matches[::2]] != [tag["closing_name"] or "" for tag in matches[1::2]]:
        return None
    return _TAG.sub(lambda tag: "" if (tag["opening_name"] or tag["closing_name"]) in names else tag[0], text)
