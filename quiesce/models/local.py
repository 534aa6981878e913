"""The embedded local model. It runs in a child process, so it does not hold the GIL and is killed on cancellation."""

import asyncio
import atexit
import importlib.util
import json
import os
import subprocess
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future, wait
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import PrivateAttr

from quiesce.errors import ConfigError, ModelError
from quiesce.models import openai_format
from quiesce.models.base import StreamingModel
from quiesce.models.http_errors import detect_overflow
from quiesce.models.replies import Chunk
from quiesce.utils.child_process import kill_child, spawn_child
from quiesce.utils.concurrency import run_in_thread, run_shielded, start_thread

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_WINDOW = 8192
HEARTBEAT_SECONDS = 5


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("mistralrs", "huggingface_hub"))


class LocalModel(StreamingModel):
    source: str = DEFAULT_MODEL  # a Hugging Face repository or a directory
    temperature: float = 0.0
    max_tokens: int = 1024
    _child: subprocess.Popen[bytes] | None = PrivateAttr(default=None)
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    @property
    def _llm_type(self) -> str:
        return "quiesce-local"

    def require_extra(self) -> None:
        if not is_installed():
            raise ConfigError(
                "The local model is not installed. Install the extra, quiesce[local], or name a model with "
                "QUIESCE_MODEL and OPENAI_BASE_URL."
            )

    def _send_request(self, request: dict[str, Any]) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self._kill_process()
            environment = {"RUST_LOG": "error", "HF_HUB_DISABLE_TELEMETRY": "1", **os.environ}
            self._child = spawn_child("quiesce.models.local_worker:main", self.source, os.getpid(), env=environment)
            atexit.register(self._kill_process)
        assert self._child.stdin
        self._child.stdin.write(json.dumps(request).encode() + b"\n")
        self._child.stdin.flush()
        return self._child

    def _kill_process(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            atexit.unregister(self._kill_process)
            kill_child(child)

    def _kill_after_send(self, send_future: Future[Any]) -> None:
        wait([send_future])
        self._kill_process()

    async def close(self) -> None:
        if self._child is not None and not self._lock.locked():
            await run_in_thread(self._kill_process)

    async def stream_chunks(self, messages: list[BaseMessage], **options: Any) -> AsyncGenerator[Chunk]:
        self.require_extra()
        request = {
            "messages": openai_format.encode_messages(messages, self.source),
            "schema": options.get("schema"),
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
        }
        while not self._lock.acquire(blocking=False):  # requests are serialized
            await asyncio.sleep(0.1)
            yield Chunk()
        decoder, is_finished = openai_format.StreamDecoder(), False
        send_future = start_thread(self._send_request, request)
        try:
            child = await asyncio.wrap_future(send_future)
            assert child.stdout
            while not is_finished:
                read_future = asyncio.wrap_future(start_thread(child.stdout.readline))
                while not (await asyncio.wait([read_future], timeout=HEARTBEAT_SECONDS))[0]:
                    yield Chunk()  # heartbeat during download, loading or prompt processing
                if not (line := read_future.result()):
                    raise ModelError("The local model's process died. It needs about 10 GB of memory at first.")
                event = json.loads(line)
                if "error" in event:
                    raise detect_overflow(event["error"], event["error"]) or ModelError(event["error"])
                decoder.feed(event)
                if not (is_finished := decoder.finish_reason is not None):
                    yield decoder.take_chunk() or Chunk()
        finally:
            try:
                if not is_finished:
                    await run_shielded(lambda: run_in_thread(self._kill_after_send, send_future))
            finally:
                self._lock.release()
        yield decoder.build_final_chunk(self.source, self.max_tokens)
