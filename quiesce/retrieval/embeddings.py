"""Text embedding with a LangChain `Embeddings`, an OpenAI-compatible endpoint or a local model."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp
from langchain_core.embeddings import Embeddings
from pydantic_core import from_json
from yarl import URL

from quiesce.errors import ConfigError, ToolError, require_extra
from quiesce.settings import ModelSettings
from quiesce.settings.base import validate_settings
from quiesce.settings.skills import EmbeddingSettings, Environment
from quiesce.utils import http
from quiesce.utils.backoff import Backoff
from quiesce.utils.concurrency import run_in_thread
from quiesce.utils.process_pool import ProcessPool
from quiesce.utils.text import parse_retry_after, to_one_line

DEFAULT_LOCAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RETRY_BACKOFF = Backoff(first_seconds=1, max_seconds=30)
BATCH_SIZE = 64
REQUEST_TIMEOUT, LOCAL_TIMEOUT = 60, 1800  # the local timeout includes the model download
type Vectors = Sequence[Sequence[float]]

_encoder_pool = ProcessPool("quiesce.retrieval.embedding_worker", max_workers=1, idle_seconds=900)


class Embedder:
    """Base class of embedding providers. `identity` differs between models whose vectors are incompatible."""

    identity: str
    secrets: Sequence[str] = ()

    async def embed(self, texts: list[str], *, query: bool = False) -> Vectors:
        raise NotImplementedError


class _LangChainEmbedder(Embedder):
    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings = embeddings
        attributes = [
            getattr(embeddings, name, None) for name in ("model", "model_name", "model_id", "dimensions", "size")
        ]
        self.identity = repr(
            [type(embeddings).__qualname__, *(value for value in attributes if isinstance(value, str | int))]
        )

    async def embed(self, texts: list[str], *, query: bool = False) -> Vectors:
        async with asyncio.timeout(5 * REQUEST_TIMEOUT):
            if query:
                return [await self._embeddings.aembed_query(texts[0])]
            return await self._embeddings.aembed_documents(texts)


class _LocalEmbedder(Embedder):
    def __init__(self, name: str) -> None:
        require_extra("embeddings", "sentence_transformers", "The local embedding model")
        self.identity = name

    async def embed(self, texts: list[str], *, query: bool = False) -> Vectors:
        vectors: Vectors = await _encoder_pool.call("encode", self.identity, texts, query, seconds=LOCAL_TIMEOUT)
        return vectors


class _EndpointEmbedder(Embedder):
    def __init__(self, settings: EmbeddingSettings, model: ModelSettings) -> None:
        environment = Environment("embeddings")
        base = environment.expand_variables(settings.base_url or model.base_url or "https://api.openai.com/v1")
        # The chat model's key is never sent to another endpoint.
        inherited_key = model.api_key.get_secret_value() if model.api_key and not settings.base_url else ""
        key = (environment.expand_variables(settings.api_key) if settings.api_key else inherited_key).strip()
        self._name, self._url = settings.name, URL(f"{base.rstrip('/')}/embeddings")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._batch_size = BATCH_SIZE
        self.identity, self.secrets = f"{self._name} {self._url.host}", [key] if len(key) >= 12 else []

    async def embed(self, texts: list[str], *, query: bool = False) -> Vectors:
        if len(texts) > (size := self._batch_size):
            return [
                vector
                for offset in range(0, len(texts), size)
                for vector in await self.embed(texts[offset : offset + size])
            ]
        for attempt in range(1 if query else 4):
            status, retry_after, body = await self._post_texts(texts)
            if status != 429 and status < 500:
                break
            await asyncio.sleep(0 if query or attempt == 3 else RETRY_BACKOFF.get_delay(attempt, retry_after))
        if status in (400, 413, 422) and len(texts) > 8:  # some providers limit a batch to ten texts
            self._batch_size = 8
            return await self.embed(texts)
        if status != 200:
            raise ToolError(
                f"{self._url.host} answered HTTP {status}: {to_one_line(body.decode(errors='replace'), 200)}"
            )
        return [item["embedding"] for item in sorted(from_json(body)["data"], key=lambda item: item.get("index", 0))]

    async def _post_texts(self, texts: list[str]) -> tuple[int, float | None, bytes]:
        request: dict[str, Any] = {"model": self._name, "input": texts, "encoding_format": "float"}
        ssl_context, proxy = await run_in_thread(http.get_ssl_context), http.get_proxy(self._url)
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT), headers=self._headers) as client,
            client.post(self._url, json=request, ssl=ssl_context, proxy=proxy) as response,
        ):
            return response.status, parse_retry_after(response.headers.get("Retry-After")), await response.read()


def create_embedder(spec: Any, model: ModelSettings | None = None) -> Embedder:
    """Create an embedder. A name as `spec` is "local", "local:NAME", or a model at the chat `model`'s endpoint."""
    if isinstance(spec, Embeddings | Embedder):
        return spec if isinstance(spec, Embedder) else _LangChainEmbedder(spec)
    if not isinstance(spec, str | dict | EmbeddingSettings):
        raise ConfigError(f"`embeddings` must be a name or a LangChain Embeddings, not a {type(spec).__name__}.")
    settings = validate_settings(EmbeddingSettings, {"name": spec} if isinstance(spec, str) else spec, "embeddings")
    kind, _, name = settings.name.partition(":")
    if kind == "local":
        return _LocalEmbedder(name or DEFAULT_LOCAL_MODEL)
    return _EndpointEmbedder(settings, model or ModelSettings().merge_environment(override=True))
