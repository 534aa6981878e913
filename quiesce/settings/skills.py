"""The settings of the built-in tools, company APIs and MCP servers."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from quiesce.errors import ConfigError
from quiesce.redaction import credentials
from quiesce.settings.base import Amount, Section

_coerce_to_list = BeforeValidator(lambda value: [value] if isinstance(value, str | os.PathLike) else value)
_coerce_bool_to_text = BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)
Text = Annotated[str, _coerce_bool_to_text]
StringList = Annotated[list[str], _coerce_to_list]
Seconds = Annotated[float, Field(ge=0)]

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_NAME_SUFFIX = re.compile(r"(?:key|token|secret|pass|pwd|pw|auth|credentials?|signature)$", re.I)
_RANDOM_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.~-]{20,}")


class Environment:
    """Expands `${NAME}` and `${NAME:-default}`, and collects credential values in `secrets`."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.secrets: list[str] = []

    def expand_variables(self, value: Any, name: str = "", *, is_request_value: bool = False) -> Any:
        """Expand variables in the string `value`, or recursively in a dict or list.

        `is_request_value` marks a value that is sent with each request, which makes it more likely to be a credential.
        """
        if isinstance(value, dict):
            return {
                key: self.expand_variables(item, str(key), is_request_value=is_request_value)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.expand_variables(item, name, is_request_value=is_request_value) for item in value]
        if not isinstance(value, str):
            return value

        def expand_variable(match: re.Match[str]) -> str:
            expanded = os.environ.get(match[1], "").strip() or match[2]
            if expanded is None:
                raise ConfigError(f"{self._source} requires the variable {match[1]} in the environment or in .env.")
            self._collect_secret(expanded, [name, match[1]], is_request_value and len(expanded) >= 16)
            return expanded

        if _VARIABLE.search(value):
            return _VARIABLE.sub(expand_variable, value)
        token = re.sub(r"^(?:Bearer|Basic|Token) ", "", value)
        if not re.search(r"\{\w+\}|^/", token):
            self._collect_secret(
                token, [name], is_request_value and _RANDOM_TOKEN.fullmatch(token) is not None and "/vnd." not in token
            )
        return value

    def _collect_secret(self, value: str, names: list[str], is_likely_secret: bool) -> None:
        """Add `value` to `secrets` if it looks like a credential.

        A name such as `projectKey` is insufficient evidence if `value` is a short alphabetic word.
        """
        has_secret_suffix = any(map(_SECRET_NAME_SUFFIX.search, names)) and (len(value) >= 12 or not value.isalpha())
        if len(value) >= 6 and (is_likely_secret or has_secret_suffix or any(map(credentials.is_secret_name, names))):
            self.secrets.append(value)


class FetchSettings(Section):
    allow_hosts: StringList = []
    cache: Seconds = 0


class SearchSettings(Section):
    provider: Literal["ddgs", "searxng", "tavily"] = "ddgs"
    url: str | None = None
    api_key: str = Field(default="${TAVILY_API_KEY}", repr=False)
    region: str | None = None
    cache: Seconds = 300

    @model_validator(mode="after")
    def _validate_url(self) -> Self:
        if self.provider == "searxng" and not self.url:
            raise ValueError("`url` of the instance is required when `provider` is searxng.")
        if self.provider == "ddgs" and self.url:
            raise ValueError("`url` requires `provider` to be searxng or tavily.")
        return self


class EmbeddingSettings(Section):
    name: str
    base_url: str | None = None
    api_key: str | None = Field(default=None, repr=False)


class DocumentSettings(Section):
    paths: Annotated[list[Path], _coerce_to_list, Field(min_length=1)]
    embeddings: str | EmbeddingSettings | None = None


def _validate_host(text: str) -> str:
    if re.fullmatch(r"\w+://.*|[^:$]+:\d+", text):
        raise ValueError("`host` must be a host name without a scheme or port. Set the port with `port`.")
    return text


class MailSettings(Section):
    host: Annotated[str, AfterValidator(_validate_host)]
    sender: str
    port: (
        Annotated[int, Field(gt=0, lt=65536), BeforeValidator(lambda port: Environment("port").expand_variables(port))]
        | None
    ) = None
    security: Literal["starttls", "tls", "none"] | None = None
    username: str | None = None
    password: str | None = Field(default=None, repr=False)
    me: str | None = None


class ToolsSection(Section):
    enabled: StringList | None = None
    fetch_webpage: FetchSettings = FetchSettings()
    web_search: SearchSettings = SearchSettings()
    search_documents: DocumentSettings | None = None
    send_email: MailSettings | None = None


class HookSettings(Section):
    operation: str
    args: dict[str, Any] = {}


class OperationSettings(Section):
    method: Annotated[
        Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"] | None, BeforeValidator(lambda text: str(text).upper())
    ] = None
    path: str | None = None
    description: str | None = None
    parameters: dict[str, str | dict[str, Any]] = {}
    headers: dict[str, Text] = Field(default={}, repr=False)
    query: dict[str, Text] = Field(default={}, repr=False)
    body: dict[str, Any] = Field(default={}, repr=False)
    form: bool = False
    undo: str | HookSettings | None = None
    release: str | HookSettings | None = None
    hidden: bool = False
    read_only: bool | None = None
    confirm: bool | None = None
    idempotent: bool = False
    commits: bool = False
    public: bool = False
    cache: Seconds = 0


def _index_operations(operations: Any) -> Any:
    """Convert a list of operation names or `name: settings` entries to a dict by name."""
    if isinstance(operations, list):
        entries = [item if isinstance(item, dict) else {item: None} for item in operations]
        operations = {name: settings for entry in entries for name, settings in entry.items()}
    return (
        {name: settings or {} for name, settings in operations.items()} if isinstance(operations, dict) else operations
    )


class ApiSettings(Section):
    base_url: str | None = None
    openapi: Path | None = None
    headers: dict[str, Text] = Field(default={}, repr=False)
    query: dict[str, Text] = Field(default={}, repr=False)
    timeout: Amount = 30
    operations: Annotated[dict[str, OperationSettings], BeforeValidator(_index_operations), _coerce_to_list] = {}


class McpSettings(Section):
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "streamable_http"] | None = None
    command: str | None = None
    args: list[Text] = Field(default=[], repr=False)
    env: dict[str, Text] = Field(default={}, repr=False)
    cwd: Path | None = None
    url: str | None = None
    headers: dict[str, Text] = Field(default={}, repr=False)
    disabled: bool = False
    timeout: Amount = 60
    tools: StringList | None = None
    read_only: StringList | None = None

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("exactly one of `command` and `url` must be set.")
        return self
