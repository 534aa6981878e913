"""The `@tool` decorator, and indexing of tools by name."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

from quiesce.errors import ConfigError
from quiesce.tools.definition import Options, Tool, sanitize_name


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
@overload
def tool(function: Any, /, **options: Unpack[Options]) -> Tool[..., Any]: ...
def tool(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Create a tool from a function or a LangChain tool. Use it as `@tool`, `@tool(...)` or `tool(function, ...)`.

    The schema is derived from the signature and the docstring. A tool is assumed to have effects unless it is
    declared `read_only`.

    Args:
        function: A sync or async callable, or a LangChain tool. Omit it to get a decorator.
        **options: The tool's options, such as `read_only`, `confirm` and `timeout`. See `Tool`.

    Returns:
        The `Tool`, or a decorator that creates it if `function` is omitted.

    Raises:
        ConfigError: If `function` is not callable, its parameters have no JSON schema, or an option is invalid.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if hasattr(function, "tool_call_schema"):
        from quiesce.tools.langchain import LangChainTool

        return LangChainTool(function, **options)
    if not callable(function):
        raise ConfigError(f"A tool is a function or a LangChain tool, not {function!r}.")
    return Tool(function, **options)


def index_by_name(tools: Iterable[Any], existing: dict[str, Tool[..., Any]] | None = None) -> dict[str, Tool[..., Any]]:
    """Convert `tools` to `Tool` objects and return them by name, merged with the index `existing`."""
    by_name = dict(existing or {})
    unique_tools = {
        id(candidate): candidate if isinstance(candidate, Tool) else tool(candidate) for candidate in list(tools)
    }
    name_counts = Counter(candidate.original_name for candidate in unique_tools.values())
    for candidate in sorted(unique_tools.values(), key=lambda candidate: candidate.name != candidate.original_name):
        if name_counts[candidate.original_name] > 1:
            raise ConfigError(f"Two tools are named {candidate.original_name!r}. Rename one with @tool(name=...).")
        if candidate.name in by_name:  # sanitized names can collide, such as `a.b` and `a_b`
            candidate = copy.copy(candidate)
            candidate.name = sanitize_name(f"{candidate.original_name}…")
        by_name[candidate.name] = candidate
    return by_name
