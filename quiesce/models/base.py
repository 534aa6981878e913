"""The base class of Quiesce's chat models, which derives the LangChain methods from one async stream."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool

from quiesce.models.replies import Chunk
from quiesce.utils.concurrency import acquire_bridge, iterate_sync


class StreamingModel(BaseChatModel):
    def bind_tools(
        self, tools: Sequence[dict[str, Any] | type | Callable[..., Any] | Any], **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        options = {name: value for name, value in kwargs.items() if value is not None}
        if options.get("tool_choice") in ("any", True):  # LangChain's values for "required"
            options["tool_choice"] = "required"
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    def acquire_pool(self) -> None:
        """Keep the connection pool of the running event loop open until `release_pool` is called."""

    async def release_pool(self) -> None:
        pass

    async def close(self) -> None:
        """Free the resources that persist between runs. The model remains usable."""

    def stream_chunks(self, messages: list[BaseMessage], **options: Any) -> AsyncGenerator[Chunk]:
        """Stream the reply to `messages` like `astream`, without the callback overhead."""
        raise NotImplementedError

    async def _astream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        async with aclosing(self.stream_chunks(messages, **({"stop": stop} if stop else {}), **kwargs)) as chunks:
            async for chunk in chunks:
                yield ChatGenerationChunk(message=AIMessageChunk(**vars(chunk)))

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        return iterate_sync(self._astream(messages, stop, **kwargs))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, stop, **kwargs))

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        with acquire_bridge() as bridge:
            return bridge.run(self._agenerate(messages, stop, **kwargs))
