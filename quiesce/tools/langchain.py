"""Adapts LangChain tools to `Tool`, and passes the host graph's runtime to tools and hooks."""

import contextvars
from collections.abc import Callable
from typing import Any, Unpack

from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.runtime import Runtime

from quiesce.errors import ConfigError, ToolError
from quiesce.tools.call import Call
from quiesce.tools.definition import Options, Tool
from quiesce.tools.schemas import validate_against_schema
from quiesce.tools.signature import get_json_schema, get_parameters, validate_model
from quiesce.utils.langgraph_compat import RUNTIME_KEY


class LangChainTool(Tool[..., Any]):
    def __init__(self, inner: BaseTool, **options: Unpack[Options]) -> None:
        self._inner = inner
        function = getattr(inner, "func", None) or getattr(inner, "coroutine", None) or inner._run
        type_names = {
            name: _get_type_name(parameter.annotation) for name, parameter in get_parameters(function).items()
        }
        self._function, self._runtime_parameters = (
            function,
            [name for name, type_name in type_names.items() if type_name == "ToolRuntime"],
        )
        # `ainvoke` would run a sync tool in the host's executor, where the runtime cannot track it.
        is_async = getattr(inner, "coroutine", type(inner)._arun is not BaseTool._arun)
        options.setdefault("name", inner.name)
        super().__init__(self._invoke_async if is_async else self._invoke_sync, **options)
        self.wrapped_object = inner

    def _build_description_and_schema(self) -> tuple[str, dict[str, Any]]:
        inner = self._inner
        call_schema: Any = inner.tool_call_schema
        if isinstance(call_schema, dict):
            return inner.description, {"type": "object", "properties": {}, **call_schema}
        if inner.args_schema is None and hasattr(inner, "func"):  # a legacy tool with a single string input
            return inner.description, {"type": "object", "properties": inner.args, "required": list(inner.args)}
        fields = getattr(inner.get_input_schema(), "model_fields", {})
        for name, field in fields.items():
            is_injected = (
                name not in call_schema.model_fields and field.is_required() and name not in self._runtime_parameters
            )
            if is_injected and "InjectedToolCallId" not in repr(field.metadata):
                raise ConfigError(
                    f"The LangChain tool {inner.name!r} requires {name!r} injected from a graph's state or store. "
                    "Declare a `runtime: ToolRuntime` parameter instead."
                )
        return inner.description, get_json_schema(call_schema)

    @property
    def source_functions(self) -> list[Any]:
        return [*super().source_functions, self._function]

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        model: Any = self._inner.args_schema
        if hasattr(model, "model_fields") and set(model.model_fields) <= set(self.schema["properties"]):
            validate_model(model, args)
            return args
        return validate_against_schema(args, self.schema, fill_defaults=isinstance(model, dict))

    def bind(self, call: Call) -> Callable[[], Any]:
        args = {**call.args, **{name: _create_tool_runtime(call) for name in self._runtime_parameters}}
        request = {"type": "tool_call", "name": self._inner.name, "args": args, "id": call.key}
        return lambda: self.function(request, _build_tool_config(call.thread_id))

    def _invoke_sync(self, request: Any, config: RunnableConfig) -> Any:
        return _extract_result(self._inner.invoke(request, config))

    async def _invoke_async(self, request: Any, config: RunnableConfig) -> Any:
        return _extract_result(await self._inner.ainvoke(request, config))


def _get_type_name(annotation: Any) -> str:
    """Return the class name of `annotation`, which may be a string or have type arguments."""
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return name.partition("[")[0].rpartition(".")[2]


def _create_tool_runtime(call: Call) -> Any:
    from langgraph.prebuilt import ToolRuntime

    host, state = get_host_runtime(), {"messages": call.get_messages()}
    config: RunnableConfig = {"configurable": get_host_settings(thread_id=call.thread_id)}
    return ToolRuntime(state, host.context, config, _bind_to_current_context(host.stream_writer), call.key, host.store)


def _bind_to_current_context(write: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap `write` to run in the current context. LangGraph's writer needs the node's config, which tools lack."""
    context = contextvars.copy_context()
    return lambda chunk: context.copy().run(write, chunk)


def set_tool_runtime(runtime: Runtime[Any]) -> None:
    """Make `get_runtime()` return `runtime` for the rest of the current node."""
    config = var_child_runnable_config.get() or {}
    var_child_runnable_config.set({**config, "configurable": {**config.get("configurable", {}), RUNTIME_KEY: runtime}})


def get_host_runtime() -> Runtime[Any]:
    runtime: Runtime[Any] | None = (var_child_runnable_config.get() or {}).get("configurable", {}).get(RUNTIME_KEY)
    return runtime or Runtime()


def get_host_settings(**overrides: Any) -> dict[str, Any]:
    """Return the host's `configurable` values without LangGraph's internal entries, updated with `overrides`."""
    configurable = (var_child_runnable_config.get() or {}).get("configurable", {})
    return {
        name: value for name, value in configurable.items() if not name.startswith(("__", "checkpoint_"))
    } | overrides


def create_hook_context(runtime: Runtime[Any]) -> contextvars.Context:
    """Return a context without request-scoped variables, in which `get_runtime()` returns `runtime`."""
    context = contextvars.Context()
    context.run(var_child_runnable_config.set, {"configurable": {RUNTIME_KEY: runtime}})
    return context


def capture_hook_context() -> contextvars.Context:
    """Return a copy of the current context for a call's hooks, without the graph's callbacks and checkpointer."""
    context, host = contextvars.copy_context(), get_host_runtime()
    settings = {**get_host_settings(), RUNTIME_KEY: Runtime(context=host.context, store=host.store)}
    context.run(var_child_runnable_config.set, {"configurable": settings})
    return context


def _build_tool_config(thread_id: str) -> RunnableConfig:
    """Build a tool's config without the host's callbacks, which would receive unredacted results."""
    settings, host = get_host_settings(thread_id=thread_id), get_host_runtime()
    runtime = Runtime(
        context=host.context, store=host.store, stream_writer=_bind_to_current_context(host.stream_writer)
    )
    var_child_runnable_config.set(None)
    return {"configurable": {**settings, RUNTIME_KEY: runtime}}


def _extract_result(output: Any) -> Any:
    if not isinstance(output, ToolMessage):
        return output
    if output.status == "error":
        raise ToolError(output.text)
    if isinstance(output.content, str) or all(isinstance(part, str) for part in output.content):
        return output.content  # LangChain treats a returned list of strings as content parts
    return "\n".join(part["text"] for part in output.content_blocks if part["type"] == "text") or output.content
