"""Redaction of replies for model callback handlers, such as a host graph's `messages` stream."""

from collections.abc import Callable
from typing import Any, Protocol

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult

from quiesce.models.replies import replace_text


class Redactor(Protocol):
    def feed(self, text: str, *, last: bool = False) -> str:
        """Consume `text` and return the redacted output. A suffix may stay buffered unless `last` is true."""


class RedactingCallback(BaseCallbackHandler):
    """A handler that runs first and redacts, in place, the message that all other handlers receive."""

    run_inline = raise_error = True

    def __init__(self, create_redactor: Callable[[], Redactor]) -> None:
        self._text_redactor, self._reasoning_redactor = create_redactor(), create_redactor()
        self._has_streamed = False
        self._original: AIMessage | None = None

    def prepend_to(self, callbacks: BaseCallbackManager) -> BaseCallbackManager:
        manager = callbacks.copy()
        manager.handlers = [self, *callbacks.handlers]
        return manager

    def get_original(self, chunk: AIMessage) -> AIMessage:
        """Return the unredacted copy of the latest chunk, or `chunk` if there is none."""
        original, self._original = self._original, None
        return original or chunk

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if isinstance(message := getattr(chunk, "message", None), AIMessage):
            self._has_streamed = True
            self._redact_message(message, last=getattr(message, "chunk_position", None) == "last")

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        if not self._has_streamed and isinstance(
            message := getattr(response.generations[0][0], "message", None), AIMessage
        ):
            self._redact_message(message, last=True)

    def _redact_message(self, message: AIMessage, *, last: bool) -> None:
        self._original = message.model_copy()
        reasoning = message.additional_kwargs.get("reasoning_content") or ""
        if (redacted := self._reasoning_redactor.feed(reasoning, last=last)) or reasoning:
            message.additional_kwargs = {**message.additional_kwargs, "reasoning_content": redacted}
        text = self._text_redactor.feed(str(message.text), last=last)
        if isinstance(message.content, str):
            message.content = text
        elif text != message.text:
            message.content = replace_text(message.content, text)
