"""The client for one model: retries, an idle timeout, and detection of the model's capabilities."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from pydantic import SecretStr

from quiesce import events as ev
from quiesce.errors import ModelError, Outage, describe_error
from quiesce.models.actions import JsonActions
from quiesce.models.base import StreamingModel
from quiesce.models.callback_redaction import RedactingCallback, Redactor
from quiesce.models.endpoint import DEFAULT_BASE_URL, ChatEndpoint
from quiesce.models.http_errors import ContextOverflowError, ToolsUnsupportedError, create_http_error, detect_overflow
from quiesce.models.local import DEFAULT_MODEL, DEFAULT_WINDOW, LocalModel
from quiesce.models.replies import Chunk, assemble_message
from quiesce.settings import ModelSettings
from quiesce.utils.backoff import Backoff
from quiesce.utils.failures import classify_error, get_http_status

RETRY_BACKOFF = Backoff(first_seconds=0.5, max_seconds=60, jitter=0.25)
type EventListener = Callable[[ev.Event], None]


@dataclass
class ModelRequest:
    messages: list[BaseMessage]
    tools: list[dict[str, Any]] = field(default_factory=list)
    plan: list[ev.Step] = field(default_factory=list)  # the current plan, while no step has failed
    is_auxiliary: bool = False  # such as a summary: not streamed to the user, and retried at most once
    schema: dict[str, Any] | None = None  # constrains an auxiliary reply, if the model supports schemas
    create_redactor: Callable[[], Redactor] | None = None  # redacts the reply for callback handlers


def build_model(settings: ModelSettings) -> BaseChatModel:
    """Create the chat model that `settings.name` specifies."""
    assert settings.name
    sampling: dict[str, Any] = settings.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
    kind, _, source = settings.name.partition(":")
    if kind == "local":
        return LocalModel(source=source or DEFAULT_MODEL, **sampling)
    if kind == "openai" and source:  # LangChain's provider prefix
        settings = settings.model_copy(update={"name": source})
    assert settings.name
    if settings.api == "chat":
        return ChatEndpoint(settings=settings)
    from langchain_openai import ChatOpenAI

    key, url = settings.api_key or SecretStr("none"), settings.base_url or DEFAULT_BASE_URL
    sampling["extra_body"] = settings.extra_body or None
    return ChatOpenAI(model=settings.name, base_url=url, api_key=key, use_responses_api=True, max_retries=0, **sampling)


class ModelClient:
    def __init__(self, model: BaseChatModel | None, settings: ModelSettings) -> None:
        self.model, self.settings = build_model(settings) if model is None else model, settings
        is_local = isinstance(self.model, LocalModel)
        supports_tools = type(self.model).bind_tools is not BaseChatModel.bind_tools
        self.uses_actions = settings.tool_calling == "json" or is_local or not supports_tools
        default_window = DEFAULT_WINDOW if getattr(self.model, "source", None) == DEFAULT_MODEL else None
        self.window = settings.context_window or default_window or (self.model.profile or {}).get("max_input_tokens")
        self.name = str(settings.name if model is None else getattr(model, "model_name", None) or type(model).__name__)
        self._actions = JsonActions(inner=self.model)

    async def call_model(self, request: ModelRequest, on_event: EventListener) -> AIMessage:
        """Send `request`, with retries. `on_event` receives the streamed text and reasoning, and each retry."""
        failure_count = 0
        while True:
            start_time = time.monotonic()
            uses_native_tools = request.tools and not self.uses_actions
            try:
                return await self._call_once(request, on_event)
            except ContextOverflowError as error:
                self.window = error.window or self.window
                raise
            except ModelError as error:
                if (
                    isinstance(error, ToolsUnsupportedError)
                    and uses_native_tools
                    and self.settings.tool_calling == "auto"
                ):
                    self.uses_actions = True
                    continue
                # An immediate failure of an auxiliary call usually means that the server closed a pooled connection.
                should_abort = request.is_auxiliary and (
                    failure_count or error.retry_after or time.monotonic() > start_time + 1
                )
                if not error.passing or should_abort or failure_count == self.settings.max_retries:
                    raise
                if (delay := error.retry_after or 0) > RETRY_BACKOFF.max_seconds:
                    message = f"{error} It asks for a wait of {delay:.0f} s."
                    raise ModelError(message, retry_after=delay, outage="transient") from None
                on_event(ev.Retry(str(error)))
                await asyncio.sleep(RETRY_BACKOFF.get_delay(failure_count, error.retry_after))
                failure_count += 1

    def _open_stream(
        self, request: ModelRequest, config: RunnableConfig, *, has_callbacks: bool
    ) -> AsyncIterator[AIMessage | Chunk]:
        model: BaseChatModel = self.model
        options: dict[str, Any] = {}
        if request.tools and self.uses_actions:
            model, options = self._actions, {"tools": request.tools, "plan": request.plan}
        elif not isinstance(model, StreamingModel):
            bound = model.bind_tools(request.tools) if request.tools else model
            return bound.astream(request.messages, config)
        elif request.tools:
            options = {"tools": request.tools}
        elif request.is_auxiliary:
            options = {"aside": True, "schema": request.schema if self.uses_actions else None}
        assert isinstance(model, StreamingModel)
        if model.callbacks or has_callbacks:
            return model.astream(request.messages, config, **options)
        return model.stream_chunks(request.messages, **options)

    async def _call_once(self, request: ModelRequest, on_event: EventListener) -> AIMessage:
        timeout, now = self.settings.request_timeout, asyncio.get_running_loop().time
        chunks: list[AIMessage | Chunk] = []
        config: RunnableConfig = {"tags": ["nostream"]} if request.is_auxiliary else {}
        redactor, callbacks, margin = None, _get_parent_callbacks(), timeout / 100
        if request.create_redactor and callbacks:
            config["callbacks"] = (redactor := RedactingCallback(request.create_redactor)).prepend_to(callbacks)
        try:
            stream: Any = self._open_stream(request, config, has_callbacks=callbacks is not None)
            async with aclosing(stream), asyncio.timeout(timeout) as deadline:
                async for chunk in stream:
                    if (deadline.when() or 0) < now() + timeout:  # rescheduling for every token is too slow
                        deadline.reschedule(now() + timeout + margin)
                    chunks.append(chunk := redactor.get_original(chunk) if redactor else chunk)
                    if reasoning := _get_reasoning(chunk):
                        on_event(ev.Reasoning(reasoning))
                    if chunk.content and (text := str(chunk.text)):
                        on_event(ev.Text(text))
        except ModelError:
            raise
        except TimeoutError:
            hint = "Check its server, or raise the model's request_timeout"
            raise ModelError(f"The model made no progress for {timeout:g} s. {hint}.", passing=True) from None
        except Exception as error:  # from a third-party model
            if status := get_http_status(error):
                body, name = getattr(error, "body", None) or str(error), getattr(self.model, "model_name", "")
                raise create_http_error(status, body, where="The model", model=name) from None
            cause = f"The model failed: {describe_error(error).rstrip('.')}."
            # The model's own client has already retried.
            outage: Outage | None = "transient" if classify_error(error).is_retryable else None
            raise detect_overflow(cause, cause) or ModelError(cause, outage=outage) from None
        return assemble_message(chunks)


def _get_parent_callbacks() -> BaseCallbackManager | None:
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return callbacks if isinstance(callbacks, BaseCallbackManager) and callbacks.handlers else None


def _get_reasoning(chunk: AIMessage | Chunk) -> str:
    if isinstance(chunk, Chunk) or isinstance(chunk.content, str):
        return str(chunk.additional_kwargs.get("reasoning_content") or "")
    return "".join(block.get("reasoning", "") for block in chunk.content_blocks if block["type"] == "reasoning")
