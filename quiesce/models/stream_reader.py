"""Batched reads of a streamed reply. An event loop wake-up per token costs more than processing the token."""

import asyncio
from collections.abc import AsyncGenerator
from contextvars import Context

import aiohttp

from quiesce.errors import ModelError
from quiesce.utils.throttle import wait_for_throttle

MAX_REPLY_BYTES = 64_000_000
BATCH_SECONDS = 0.04  # the interval for which the tokens of a fast reply are batched
MAX_READS_PER_SECOND = 1000  # across all replies; above this rate the batch interval grows
MAX_BATCH_SECONDS = 0.5
# The maximum delay as a fraction of the reply's elapsed time, so first tokens and short bursts are not delayed.
MAX_DELAY_RATIO = 0.25

_open_responses: set[aiohttp.ClientResponse] = set()


async def _pause_reading(response: aiohttp.ClientResponse, seconds: float) -> None:
    if response.connection and (transport := response.connection.transport) and transport.is_reading():
        transport.pause_reading()
        try:
            await asyncio.sleep(seconds)
            await wait_for_throttle(len(_open_responses))
        finally:
            if not transport.is_closing():
                Context().run(transport.resume_reading)  # or the pooled connection would keep the run in memory


async def read_line_batches(response: aiohttp.ClientResponse) -> AsyncGenerator[list[bytes]]:
    """Yield the complete lines of each read from `response`."""
    now, content, partial_line = asyncio.get_running_loop().time, response.content, list[bytes]()
    start_time = idle_since = 0.0
    _open_responses.add(response)
    try:
        while data := await content.readany():
            if content.total_bytes > MAX_REPLY_BYTES:
                raise ModelError(f"The model's reply is over {MAX_REPLY_BYTES:,} bytes. Set its max_tokens.")
            complete_lines, newline, tail = data.rpartition(b"\n")
            if newline:
                yield b"".join([*partial_line, complete_lines]).splitlines()
                partial_line = []
            partial_line.append(tail)
            interval, start_time = (
                min(MAX_BATCH_SECONDS, max(BATCH_SECONDS, len(_open_responses) / MAX_READS_PER_SECOND)),
                start_time or now(),
            )
            is_fast = now() - idle_since < interval / 2 and len(data) < 32_000  # and the socket buffers will not fill
            if (
                is_fast
                and (
                    pause := min(interval, (MAX_DELAY_RATIO if interval == BATCH_SECONDS else 1) * (now() - start_time))
                )
                > 0.005
            ):
                await _pause_reading(response, pause)
            idle_since = now()
    finally:
        _open_responses.discard(response)
    yield [b"".join(partial_line)]
