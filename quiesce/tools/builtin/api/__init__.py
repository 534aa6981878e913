"""Exposes an HTTP API as typed tools. The host and credentials come from the config, never from the model."""

import functools
import os
from pathlib import Path
from typing import Any

from multidict import CIMultiDict
from pydantic_core import from_json
from w3lib.encoding import html_to_unicode

from quiesce.errors import ConfigError, ToolError, describe_error
from quiesce.settings.base import validate_settings
from quiesce.settings.skills import ApiSettings, Environment, HookSettings, OperationSettings
from quiesce.tools import arguments
from quiesce.tools.builtin import http_client
from quiesce.tools.builtin.api.hooks import HookBinding
from quiesce.tools.builtin.api.openapi import OpenApiDocument
from quiesce.tools.builtin.api.operation import Operation, apply_settings
from quiesce.tools.call import Call
from quiesce.tools.definition import Tool
from quiesce.tools.schemas import RemoteTool
from quiesce.utils.failures import classify_status
from quiesce.utils.http import get_proxy
from quiesce.utils.text import suggest_name, to_one_line

_RESERVED_HEADERS = {
    "host",
    "content-type",
    "content-length",
    "transfer-encoding",
    "accept",
    "authorization",
    "idempotency-key",
}


class _HttpStatusError(ToolError):
    """An error response. `failures.classify_error` reads its `status` and `headers`."""

    def __init__(self, status: int, headers: Any, response_text: str) -> None:
        failure = classify_status(status)
        advice = failure.advice if status >= 400 else f"HTTP {status}. Redirects are not followed; check base_url."
        super().__init__(
            f"{advice}{response_text and f' The service said: {response_text}'}", passing=failure.is_retryable
        )
        self.status, self.headers = status, headers


class _EndpointTool(RemoteTool):
    def __init__(self, api: _ApiToolFactory, name: str, settings: OperationSettings) -> None:
        expand_variables, api_settings = api.environment.expand_variables, api.settings
        overridden_headers = {name.lower() for name in settings.headers}
        inherited_headers = {
            name: value for name, value in api_settings.headers.items() if name.lower() not in overridden_headers
        }
        self._base_url, self._body = api.base_url, expand_variables(settings.body)
        self._headers, self._query = (
            expand_variables(inherited_headers | settings.headers, is_request_value=True),
            expand_variables(api_settings.query | settings.query, is_request_value=True),
        )
        fixed_names = {"header": {*self._headers, *_RESERVED_HEADERS}, "query": {*self._query}, "body": {*self._body}}
        base_operation = (
            api.document.get_operation(name, has_base_url=bool(api_settings.base_url))
            if api.document and not settings.path
            else Operation()
        )
        if not (base_operation.path or settings.path):
            raise ConfigError("it needs a path, or an openapi file that lists it.")
        settings = settings.model_copy(
            update={"path": expand_variables(settings.path), "headers": inherited_headers | settings.headers}
        )
        self.operation = apply_settings(
            base_operation, settings, {location: set(map(str.lower, names)) for location, names in fixed_names.items()}
        )
        read_only = self.operation.method in ("GET", "HEAD") if settings.read_only is None else settings.read_only
        super().__init__(
            self._execute_call,
            self.operation.schema,
            name=f"{api.name}_{name}",
            description=self.operation.description,
            read_only=read_only,
            confirm=(None if read_only else True) if settings.confirm is None else settings.confirm,
            untrusted=True,
            timeout=api_settings.timeout,
            origin=lambda args: f"api:{api.name}",
            **settings.model_dump(include={"idempotent", "commits", "public", "cache"}),
        )
        self.secrets = api.environment.secrets

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """Validate `args` and build the URL and headers, so that an unsendable request fails before approval."""
        values = super().validate(args)
        self.operation.build_url(self._base_url, values, {})
        self.operation.build_headers(values, {})
        return values

    async def _execute_call(self, call: Call) -> Any:
        return await self.send_request(call.args, call.key)

    async def send_request(self, args: dict[str, Any], idempotency_key: str) -> Any:
        operation = self.operation
        url = operation.build_url(self._base_url, args, self._query)
        default_headers = {"Accept": "application/json, */*;q=0.5", "Content-Type": operation.content_type}
        default_headers["Idempotency-Key"] = None if self.read_only else idempotency_key
        headers = CIMultiDict({name: value for name, value in default_headers.items() if value})
        headers.update(operation.build_headers(args, self._headers))
        request = {"headers": headers, "proxy": get_proxy(url), **operation.build_body(args, self._body)}
        async with (
            await http_client.create_client() as client,
            client.request(operation.method, url, allow_redirects=False, **request) as response,
        ):
            try:
                body = await http_client.read_body(response)
            except ToolError as error:
                if self.read_only or response.status >= 300:
                    raise
                return f"It succeeded, but its result can't be shown. {error}"
        text = html_to_unicode(response.headers.get("Content-Type", ""), body)[1]
        succeeded = response.status < 300 or (response.status == 303 and not self.read_only)
        if not succeeded:
            raise _HttpStatusError(response.status, response.headers, to_one_line(text, 1000))
        try:
            return from_json(text)
        except ValueError:
            return (text or None) if "\0" not in text else f"[{response.content_type}, which is not shown]"


async def _hook(kind: str, source: _EndpointTool, target: _EndpointTool, binding: HookBinding, call: Call) -> None:
    result = call.result
    if call.outcome == "error":
        return
    if call.outcome == "unknown" and binding.needs_result(call):
        if not source.idempotent:
            raise ToolError(f"its reply was lost, and {target.name} needs that. Check the service by hand.")
        result = await source.send_request(call.args, call.key)  # the same idempotency key returns the same response
    args = arguments.normalize_arguments(binding.build_arguments(call, result), target.schema)
    try:
        await target.send_request(target.validate(args), f"{call.key}-{kind}")
    except _HttpStatusError as error:
        if error.status not in (404, 410):  # the resource is already deleted
            raise


class _ApiToolFactory:
    def __init__(self, name: str, settings: ApiSettings) -> None:
        self.name, self.settings, self.environment = name, settings, Environment(f"apis.{name}")
        self.document = OpenApiDocument(Path(os.path.expanduser(settings.openapi))) if settings.openapi else None
        base = settings.base_url or (self.document and self.document.base_url) or ""
        self.base_url = http_client.parse_base_url(self.environment.expand_variables(base), f"apis.{name}.base_url")
        self.environment.secrets += filter(None, [self.base_url.password])
        if not settings.operations:
            hint = f" The file has: {', '.join(self.document.operation_names[:50])}." if self.document else ""
            raise ConfigError(
                f"apis.{name} lists no operations. Set `operations` to the names that the model may use.{hint}"
            )

    def create_endpoint(self, name: str) -> _EndpointTool:
        if name not in self.settings.operations and self.document is None:
            raise ConfigError(f"there is no operation {name!r}. {suggest_name(name, self.settings.operations)}")
        return _EndpointTool(self, name, self.settings.operations.get(name, OperationSettings()))

    def create_tool(self, name: str) -> _EndpointTool:
        settings, setting_name = self.settings.operations[name], f"apis.{self.name}.operations.{name}"
        try:
            endpoint_tool = self.create_endpoint(name)
            for kind, hook in (("undo", settings.undo), ("release", settings.release)):
                if hook is not None:
                    hook, setting_name = (
                        HookSettings(operation=hook) if isinstance(hook, str) else hook,
                        f"{setting_name}.{kind}",
                    )
                    target = self.create_endpoint(hook.operation)
                    binding = HookBinding(endpoint_tool.operation, target.operation, hook.args)
                    getattr(endpoint_tool, kind)(functools.partial(_hook, kind, endpoint_tool, target, binding))
        except ConfigError as error:
            raise ConfigError(f"{setting_name}: {error}") from None
        return endpoint_tool


def api_tools(name: str, /, **settings: Any) -> list[Tool[..., Any]]:
    """Create one tool for each operation of an HTTP API, except those marked `hidden`.

    Args:
        name: The API's name, which prefixes the tool names.
        **settings: The settings of an entry under `apis`: `base_url`, `openapi`, `headers`, `query`, `timeout`
            and `operations`.

    Returns:
        The tools, named `<name>_<operation>`.

    Raises:
        ConfigError: If a setting or the OpenAPI file is invalid.
    """
    validated = validate_settings(ApiSettings, settings, f"apis.{name}")
    try:
        api = _ApiToolFactory(name, validated)
        return [
            api.create_tool(operation)
            for operation, operation_settings in validated.operations.items()
            if not operation_settings.hidden
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"{validated.openapi} is not valid OpenAPI ({describe_error(error)}).") from None
