"""Settings. In descending precedence: arguments, environment variables, config file, defaults."""

import os
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, model_validator

from quiesce.errors import ConfigError, describe_error
from quiesce.settings.base import Amount, Count, Section
from quiesce.settings.files import read_yaml
from quiesce.settings.service import ServiceSettings
from quiesce.settings.skills import ApiSettings, McpSettings, StringList, ToolsSection

CONFIG_FILE = "quiesce.yaml"
LOCAL_USER = "local"  # the user id for the CLI and for QUIESCE_TOKEN
SECONDS_PER_DAY = 86_400.0

PathLike = str | os.PathLike[str]
OnFailure = Literal["rollback", "keep"]


class Limits(Section):
    """Hard limits, shared by a run and its workers.

    Attributes:
        steps: The maximum number of tool-call rounds.
        tokens: The maximum number of input and output tokens.
        seconds: The maximum duration, excluding time spent waiting for a user decision.
        cost: The maximum cost, in the currency of the model's prices.
        workers: The maximum number of concurrent workers.
        depth: The maximum delegation depth.
        wait_seconds: The timeout for a user decision, after which the run is cancelled.
        secret_seconds: The time to live of a secret.
        hook_seconds: The timeout of each hook attempt.
        settle_seconds: How long hooks wait for a stopped call to return, and the minimum time for which an abandoned
            request counts as in flight.
        retry_seconds: How long a run with effects retries an unavailable model before it waits for a decision.
    """

    steps: Count = 100
    tokens: Count | None = None
    seconds: Amount | None = None
    cost: Amount | None = None
    workers: Count = 3
    depth: Count = 1
    wait_seconds: Amount = 7 * SECONDS_PER_DAY
    secret_seconds: Amount = 14 * SECONDS_PER_DAY
    hook_seconds: Amount = 10
    settle_seconds: Amount = 5
    retry_seconds: Annotated[float, Field(ge=0)] = 120


class ContextSettings(Section):
    """Limits on the size of the prompt.

    Attributes:
        keep_rounds: The number of recent rounds kept verbatim, if they fit the context window.
        fold_tokens: The token count of older history above which it is summarized.
        result_chars: The length above which a tool result is truncated to its start and end.
        max_tools: The tool count above which only tools relevant to the goal are offered.
    """

    keep_rounds: Count = 6
    fold_tokens: Count = 6000
    result_chars: Annotated[int, Field(ge=500)] = 8000
    max_tools: Count = 30


class MemorySettings(Section):
    """Settings of the per-user long-term memory.

    Attributes:
        facts: Whether to extract and recall facts about the user.
        experience: Whether to store and recall summaries of earlier runs.
        embeddings: An embedding model name or settings, or a LangChain `Embeddings`. None uses keyword search only.
    """

    facts: bool = True
    experience: bool = False
    embeddings: Any = None


class ModelSettings(Section):
    """A model's name and connection settings. Sampling parameters are sent only when set.

    Attributes:
        name: The model name at the endpoint, or "local" or "local:SOURCE" for the embedded model.
        base_url: The URL of an OpenAI-compatible endpoint. Defaults to OpenAI.
        api_key: The endpoint's API key.
        temperature: The sampling temperature.
        max_tokens: The maximum number of tokens per reply.
        request_timeout: The timeout in seconds without streaming progress.
        max_retries: The maximum number of retries after transient errors.
        tool_calling: "native", "json" for one JSON action per step, or "auto", which switches to "json" if the endpoint
            rejects tools.
        api: "chat" for Chat Completions, or "responses" for OpenAI's Responses API.
        context_window: The context window in tokens. By default it is detected from an overflow error.
        input_price: The price per million input tokens.
        output_price: The price per million output tokens.
        extra_body: Additional fields for each request body.
        fallback: The model to use when this one fails: a name at the same endpoint, or separate settings.
    """

    name: str | None = None
    base_url: str | None = None
    api_key: SecretStr | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    max_tokens: Count | None = None
    request_timeout: Amount = 60
    max_retries: Annotated[int, Field(ge=0)] = 3
    tool_calling: Literal["auto", "native", "json"] = "auto"
    api: Literal["chat", "responses"] = "chat"
    context_window: Count | None = None
    input_price: Annotated[float, Field(ge=0)] | None = None
    output_price: Annotated[float, Field(ge=0)] | None = None
    extra_body: dict[str, Any] = {}
    fallback: str | ModelSettings | None = None

    def compute_cost(self, input_tokens: int, output_tokens: int = 0) -> float:
        """Compute the cost of a model call.

        Args:
            input_tokens: The number of prompt tokens.
            output_tokens: The number of generated tokens.

        Returns:
            The cost, in the currency of the prices. An unset price counts as 0.
        """
        return (input_tokens * (self.input_price or 0) + output_tokens * (self.output_price or 0)) / 1e6

    def merge_environment(self, *, override: bool) -> ModelSettings:
        """Merge `QUIESCE_MODEL`, `OPENAI_BASE_URL` and `OPENAI_API_KEY` into a copy of these settings.

        Args:
            override: Whether the environment variables take precedence over fields that are set.

        Returns:
            The merged settings.
        """
        names = {"name": "QUIESCE_MODEL", "base_url": "OPENAI_BASE_URL", "api_key": "OPENAI_API_KEY"}
        from_environment = {key: value for key, name in names.items() if (value := os.environ.get(name, "").strip())}
        explicit = self.model_dump(exclude_unset=True, exclude_none=True)
        return ModelSettings.model_validate(
            {**explicit, **from_environment} if override else {**from_environment, **explicit}
        )


class _AgentSection(Section):
    name: str | None = None
    instructions: str | None = None
    home: Path | None = None
    workspace: Path | None = None
    max_iterations: Count | None = None
    max_retries: Annotated[int, Field(ge=0)] | None = None
    retention_days: Amount | None = None
    context_limit_tokens: Count | None = None
    review: bool | None = None
    on_failure: OnFailure = "rollback"
    filters: list[str] = []


class _WorkerSection(Section):
    description: str | None = None
    instructions: str | None = None
    tools: StringList | None = None
    model: str | ModelSettings | None = None


class Config(Section):
    """The contents of `quiesce.yaml`."""

    model: ModelSettings = ModelSettings()
    agent: _AgentSection = _AgentSection()
    limits: Limits = Limits()
    context: ContextSettings = ContextSettings()
    tools: ToolsSection = ToolsSection()
    memory: bool | MemorySettings = True
    workers: bool | dict[str, _WorkerSection] = False
    service: ServiceSettings = ServiceSettings()
    apis: dict[str, ApiSettings] = {}
    mcpServers: dict[str, McpSettings] = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_model_name(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("model"), str):
            return {**data, "model": {"name": data["model"]}}
        return data


def read_config(path: PathLike | None) -> Config:
    """Read the config file at `path`, or return the defaults for None. Relative paths resolve against its directory."""
    if path is None:
        return Config()
    file = Path(path)
    config = read_yaml(file, Config)
    directories = {
        key: file.absolute().parent / os.path.expanduser(directory)
        for key in ("home", "workspace")
        if (directory := getattr(config.agent, key))
    }
    return config.model_copy(update={"agent": config.agent.model_copy(update=directories)})


def find_config_file() -> Path | None:
    return Path(CONFIG_FILE) if os.path.exists(CONFIG_FILE) else None


def find_home(path: PathLike | None, configured: Path | None = None) -> Path:
    return Path(os.path.expanduser(path or os.environ.get("QUIESCE_HOME") or configured or ".quiesce")).resolve()


def get_database_url(url: str | None = None) -> str | None:
    return (os.environ.get("QUIESCE_DATABASE_URL", "") if url is None else url).strip() or None


def import_object(spec: str) -> Any:
    """Import and return the object that `spec` names as `module:attribute`."""
    module, _, attribute = spec.rpartition(":")
    if not module or not attribute:
        raise ConfigError(f"Expected module:attribute, such as app:agent, but got {spec!r}.")
    try:
        return getattr(import_module(module.removesuffix(".py").removeprefix("./").replace("/", ".")), attribute)
    except Exception as error:
        raise ConfigError(
            f"Can't load {spec}: {describe_error(error)}. Check the name and the working directory."
        ) from error
