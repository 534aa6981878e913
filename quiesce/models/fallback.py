"""An agent's primary model and its fallback."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from pydantic import SecretStr

from quiesce import events as ev
from quiesce.errors import ConfigError, ModelError
from quiesce.models.base import StreamingModel
from quiesce.models.client import EventListener, ModelClient, ModelRequest
from quiesce.models.http_errors import ContextOverflowError
from quiesce.models.local import LocalModel
from quiesce.settings import ModelSettings

Model = str | ModelSettings | BaseChatModel
_DUMMY_KEYS = ("not-needed", "lm-studio", "anything", "placeholder")  # used with local servers; not secrets


def _to_settings(model: Model | None) -> ModelSettings:
    if not isinstance(model, Model | None):
        raise ConfigError(
            f"`model` must be a name or a plain LangChain chat model, not a {type(model).__name__}. Pass options to "
            "the model's constructor, and a second model as Agent(fallback=...)."
        )
    return model if isinstance(model, ModelSettings) else ModelSettings(name=model if isinstance(model, str) else None)


class ModelChain:
    def __init__(self, model: Model | None, fallback: Model | None = None) -> None:
        self.settings = _to_settings(model).merge_environment(override=False)
        candidates = [(model, self.settings)]
        if (fallback := self.settings.fallback if fallback is None else fallback) is not None:
            related = self.resolve_related_model(fallback)
            candidates.append((fallback, related if isinstance(related, ModelSettings) else ModelSettings()))
        self._keys = [settings.api_key for _, settings in candidates]
        self.clients: list[ModelClient] = []
        self._config_error: str | None = None
        try:
            for candidate, settings in candidates:
                if not isinstance(candidate, BaseChatModel) and not settings.name:
                    raise ConfigError('No model is set. Pass one to Agent, set QUIESCE_MODEL, or use Agent("local").')
                self.clients.append(ModelClient(candidate if isinstance(candidate, BaseChatModel) else None, settings))
        except ConfigError as error:  # cancelling a run, or calling a tool, needs no model
            self._config_error = str(error)
        self._streaming_models = [client.model for client in self.clients if isinstance(client.model, StreamingModel)]

    def resolve_related_model(self, model: Model) -> ModelSettings | BaseChatModel:
        """Resolve a secondary `model`. It inherits the primary's endpoint and API key unless it sets `base_url`."""
        related = _to_settings(model)
        if isinstance(model, BaseChatModel):
            return model
        shared = {"base_url": self.settings.base_url, "api_key": related.api_key or self.settings.api_key}
        return related.model_copy(
            update=shared if related.base_url is None else {"api_key": related.api_key or SecretStr("")}
        )

    def require_model(self) -> None:
        if self._config_error:
            raise ConfigError(self._config_error)
        for model in self._streaming_models:
            if isinstance(model, LocalModel):
                model.require_extra()

    def list_secrets(self) -> list[str]:
        values = [*self._keys, *(value for client in self.clients for value in vars(client.model).values())]
        keys = {value.get_secret_value().strip() for value in values if isinstance(value, SecretStr)}
        return [key for key in keys if len(key) >= 8 and key not in _DUMMY_KEYS]

    def acquire_pools(self) -> None:
        """Keep the connection pools of the running event loop open until `release_pools` is called."""
        for model in self._streaming_models:
            model.acquire_pool()

    async def release_pools(self) -> None:
        for model in self._streaming_models:
            await model.release_pool()

    async def close(self) -> None:
        for model in self._streaming_models:
            await model.close()

    async def call_model(
        self, client: ModelClient, request: ModelRequest, on_event: EventListener
    ) -> tuple[ModelClient, AIMessage]:
        """Send `request` to `client`, or to the fallback if that fails.

        Return the client that replied and the reply.
        """
        try:
            return client, await client.call_model(request, on_event)
        except ModelError as error:
            if client is self.clients[-1] or isinstance(error, ContextOverflowError):
                raise
            on_event(ev.Retry(f"Switching to the fallback model. {error}"))
            try:
                return self.clients[-1], await self.clients[-1].call_model(request, on_event)
            except ModelError as fallback_error:
                fallback_error.args = (f"{error} The fallback failed too: {fallback_error}",)
                if not isinstance(fallback_error, ContextOverflowError) and fallback_error.outage != "transient":
                    fallback_error.outage = error.outage or fallback_error.outage
                raise
