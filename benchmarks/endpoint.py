"""The scripted chat endpoint of the timed benchmarks. It runs in a separate process and uses little CPU.

The last user message, such as `build_task(5, pause=0.01)`, defines the responses. A step is 60 tokens and a call to
`lookup`, which returns 2 KB. The answer is 200 tokens by default. The text comes from the Python language reference.
"""

import asyncio
import multiprocessing
import re
import resource
import time
from contextlib import contextmanager
from pydoc_data.topics import topics
from urllib.request import urlopen

import orjson

TEXT = " ".join(" ".join(topics.values()).split())
WORDS = [f"{word} " for word in re.findall("[A-Za-z]+", TEXT[200_000:])]
END_MARKER = "End."
_CHUNK_FIELDS = {"object": "chat.completion.chunk", "created": 1, "model": "m"}


def lookup(n: int) -> str:
    """Look up a record."""
    offset = n * 2000 % (len(TEXT) - 2000)
    return f"Record {n}. {TEXT[offset : offset + 2000]}"


def build_task(steps, *, pause=0.0, latency=0.0, answer_tokens=200):
    """Return the message that requests `steps` tool calls and an answer of `answer_tokens` tokens.

    `pause` is the delay between tokens and `latency` the delay before the first token, both in seconds.
    """
    return f"Task {steps} {pause} {latency} {answer_tokens}"


def _encode_event(reply_id, choices, **extra_fields):
    return b"data: %s\n\n" % orjson.dumps({"id": reply_id, **_CHUNK_FIELDS, "choices": choices, **extra_fields})


def _encode_delta(reply_id, finish_reason=None, **delta):
    return _encode_event(reply_id, [{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def _get_message_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else content[0]["text"]


class _ChatProtocol(asyncio.Protocol):
    request_bytes = reply_count = 0
    first_request_time = 0.0

    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        if (header_end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        length_match = re.search(rb"(?i)content-length: (\d+)", self.buffer[:header_end])
        if len(self.buffer) < header_end + 4 + (content_length := int(length_match[1]) if length_match else 0):
            return
        keeps_first_request_time = b"/sent" in self.buffer[:20]
        body, self.buffer = bytes(self.buffer[header_end + 4 :]), bytearray()
        if not content_length:
            self.send_json({name: getattr(_ChatProtocol, name) for name in ("request_bytes", "first_request_time")})
            _ChatProtocol.first_request_time *= keeps_first_request_time
            return
        _ChatProtocol.request_bytes += content_length
        _ChatProtocol.reply_count += 1
        _ChatProtocol.first_request_time = _ChatProtocol.first_request_time or time.time()
        self.send_completion(orjson.loads(body), content_length)

    def send_json(self, value):
        body = orjson.dumps(value)
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )

    def send_completion(self, request, content_length):
        messages, reply_id = request["messages"], f"reply-{_ChatProtocol.reply_count}"
        task_text = _get_message_text(next(message for message in reversed(messages) if message["role"] == "user"))
        steps, pause, latency, answer_tokens = (
            map(float, task_text.split()[1:5]) if task_text.startswith("Task ") else (0, 0, 0, 200)
        )
        record_match = messages[-1]["role"] == "tool" and re.search(r"Record (\d+)\.", _get_message_text(messages[-1]))
        completed_steps = int(record_match[1]) + 1 if record_match else 0
        words = WORDS[
            (offset := (completed_steps * 60 + _ChatProtocol.reply_count * 211) % (len(WORDS) - 1000)) : offset
            + (60 if completed_steps < steps else int(answer_tokens) - 1)
        ]
        function = {"name": "lookup", "arguments": f'{{"n": {completed_steps}}}'}
        calls = {"tool_calls": [{"index": 0, "id": f"call_{reply_id}", "type": "function", "function": function}]}
        words, calls, finish_reason = (
            (words, calls, "tool_calls") if completed_steps < steps else ([*words, END_MARKER], {}, "stop")
        )
        usage = {
            "prompt_tokens": content_length // 4,
            "completion_tokens": len(words),
            "total_tokens": content_length // 4 + len(words),
        }
        call_later = asyncio.get_running_loop().call_later
        if not request.get("stream"):
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": "".join(words), **calls},
                "finish_reason": finish_reason,
            }
            call_later(
                latency,
                self.send_json,
                {"id": reply_id, **_CHUNK_FIELDS, "object": "chat.completion", "choices": [choice], "usage": usage},
            )
            return
        events = [
            _encode_delta(reply_id, role="assistant", content=words[0]),
            *(_encode_delta(reply_id, content=word) for word in words[1:]),
        ]
        events[-1] += (
            (_encode_delta(reply_id, **calls) if calls else b"")
            + _encode_delta(reply_id, finish_reason)
            + _encode_event(reply_id, [], usage=usage)
            + b"data: [DONE]\n\n"
        )
        chunks = [b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (events if pause else [b"".join(events)])]
        chunks[0] = (
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks[0]
        )
        chunks[-1] += b"0\r\n\r\n"
        call_later(latency, self.write_chunks, chunks[::-1], pause)

    def write_chunks(self, chunks, pause):
        """Write `chunks` from last to first, `pause` seconds apart."""
        if not self.transport.is_closing():
            self.transport.write(chunks.pop())
            if chunks:
                asyncio.get_running_loop().call_later(pause, self.write_chunks, chunks, pause)


def raise_descriptor_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _run_server(pipe):
    async def main():
        server = await asyncio.get_running_loop().create_server(_ChatProtocol, "127.0.0.1", 0, backlog=4096)
        pipe.send(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
        await server.serve_forever()

    asyncio.run(main())


@contextmanager
def serve_endpoint():
    """Start the endpoint in a subprocess and yield its base URL."""
    raise_descriptor_limit()
    parent_pipe, child_pipe = multiprocessing.Pipe()
    (process := multiprocessing.Process(target=_run_server, args=(child_pipe,), daemon=True)).start()
    try:
        yield parent_pipe.recv()
    finally:
        process.kill()


def fetch_counters(url):
    """Return `request_bytes` and `first_request_time`. The time is reset unless the path of `url` contains `/sent`."""
    with urlopen(url) as response:
        return orjson.loads(response.read())
