"""Provider-specific response formats, alone and combined, at arbitrary chunk boundaries."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from email.utils import formatdate
from itertools import pairwise

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given, settings
from hypothesis import strategies as st
from support.server import build_delta, encode_sse, find_pairing_error

from quiesce import Agent, ModelSettings, tool
from quiesce.models.http_errors import ContextOverflowError, create_http_error
from quiesce.models.inline import InlineParser

DONE_EVENT = b"data: [DONE]\n\n"
DEFAULT_RESPONSE = encode_sse(build_delta("stop", content="It could not be done.")) + DONE_EVENT
BEIJING_ARGS, OSLO_ARGS = '{"city": "北京"}', '{"city": "Oslo"}'
SIGNATURE = {"google": {"thought_signature": "opaque"}}


def build_call_fragment(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


def build_call_deltas(*parts):
    return [build_delta(tool_calls=[fragment]) for fragment in parts]


def build_character_deltas(text):
    return [build_delta(content=character) for character in text]


def format_inline_call(arguments, key="arguments"):
    return f'{{"name": "weather", "{key}": {arguments}}}'


# Each entry encodes the same two tool calls.
CALL_ENCODINGS = {
    "no index": [
        build_delta(
            tool_calls=[
                build_call_fragment(BEIJING_ARGS, "weather", id="a"),
                build_call_fragment(OSLO_ARGS, "weather", id="b"),
            ]
        )
    ],
    "index always 0": build_call_deltas(
        build_call_fragment(BEIJING_ARGS, "weather", id="a", index=0),
        build_call_fragment(OSLO_ARGS, "weather", id="b", index=0),
    ),
    "blank continuations": build_call_deltas(
        *(
            build_call_fragment("", "weather", id="a", index=0),
            build_call_fragment(BEIJING_ARGS[:5], id="", index=0),
            build_call_fragment(None, id="", index=0),
        ),
        *(
            build_call_fragment(BEIJING_ARGS[5:], "", id="", index=0),
            build_call_fragment(OSLO_ARGS, "weather", id="b", index=1),
        ),
    ),
    "interleaved": build_call_deltas(
        build_call_fragment(BEIJING_ARGS[:3], "weather", id="a", index=0),
        build_call_fragment(OSLO_ARGS, "weather", id="b", index=1),
        build_call_fragment(BEIJING_ARGS[3:], index=0),
    ),
    "no ids": build_call_deltas(
        build_call_fragment(BEIJING_ARGS, "weather", id=""), build_call_fragment(OSLO_ARGS, "weather", id="")
    ),
    "odd ids": build_call_deltas(
        build_call_fragment(BEIJING_ARGS, "weather", id="functions.weather:0", index=0),
        build_call_fragment(OSLO_ARGS, "weather", id="w:1", index=1),
    ),
    "objects": build_call_deltas(
        build_call_fragment(json.loads(BEIJING_ARGS), "weather", id="a"),
        build_call_fragment(json.loads(OSLO_ARGS), "weather", id="b"),
    ),
    "encoded twice, fenced": build_call_deltas(
        build_call_fragment(json.dumps(BEIJING_ARGS), "weather", id="a"),
        build_call_fragment(f"```json\n{OSLO_ARGS}\n```", "weather", id="b"),
    ),
    "signed": build_call_deltas(
        build_call_fragment(BEIJING_ARGS, "weather", id="a", extra_content=SIGNATURE),
        build_call_fragment(OSLO_ARGS, "weather", id="b"),
    ),
    "in the text": build_character_deltas(
        f"<tool_call>{format_inline_call(BEIJING_ARGS)}</tool_call>\n"
        f"<tool_call>\n{format_inline_call(OSLO_ARGS, 'args')}\n</tool_call>"
    ),
    "bare in the text": build_character_deltas(
        f"{format_inline_call(BEIJING_ARGS)}\n{format_inline_call(OSLO_ARGS)}</tool_call>"
    ),
    "a list in the text": build_character_deltas(
        f"<tool_call>[{format_inline_call(BEIJING_ARGS)}, {format_inline_call(OSLO_ARGS)}]</tool_call>"
    ),
}
REASONING_ENCODINGS = {
    "none": [],
    "reasoning_content": [build_delta(reasoning_content="想"), build_delta(reasoning_content="一想", content="")],
    "reasoning": [build_delta(reasoning="想一想", reasoning_details=[{"type": "reasoning.text", "text": "想一想"}])],
    "tags": build_character_deltas("\n<think>想一想</think>\n\n"),
}
USAGE = {"prompt_tokens": 70, "completion_tokens": 7}
STREAM_ENDINGS = [
    encode_sse(build_delta("tool_calls"), {"choices": [], "usage": USAGE}) + DONE_EVENT,
    encode_sse({"choices": [{"delta": {}, "finish_reason": "stop", "usage": USAGE}]}),
    b": keep-alive\n\n"
    + encode_sse({**build_delta("SOMETHING_NEW"), "usage": USAGE}).replace(b"\n", b"\r\n")
    + b"data:[DONE]",
]


@asynccontextmanager
async def serve_endpoint(*replies, find_error=lambda body: None, split_offsets=(), **options):
    """Serve `replies`, split at `split_offsets`, and yield an agent, its tool call arguments and the request bodies.

    Requests are validated as real providers validate them. `find_error` can return an additional error message.
    """
    bodies, called_cities, replies = [], [], list(replies)

    async def handle_chat(request):
        body = await request.json()
        roles = [message["role"] for message in body["messages"]]
        tool_calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
        error_message = (
            find_pairing_error(body["messages"])
            or (("user", "user") in pairwise(roles) and "roles must alternate")
            or (
                not all(
                    call["id"] and isinstance(json.loads(call["function"]["arguments"]), dict) for call in tool_calls
                )
            )
            or find_error(body)
        )
        if error_message:
            return web.json_response([{"error": {"code": 400, "message": error_message}}], status=400)
        bodies.append(body)
        data, response = replies.pop(0) if replies else DEFAULT_RESPONSE, web.StreamResponse()
        await response.prepare(request)
        boundaries = sorted({offset % (len(data) + 1) for offset in split_offsets} | {0, len(data)})
        for start, end in pairwise(boundaries):
            await response.write(data[start:end])
            await asyncio.sleep(0.001)
        return response

    app = web.Application()
    app.router.add_post("/chat/completions", handle_chat)
    weather = tool(lambda city="here": called_cities.append(city), name="weather")
    async with TestServer(app) as http_server:
        model = ModelSettings(name="m", base_url=str(http_server.make_url("")), **options)
        async with Agent(model, tools=[weather], review=False) as agent:
            yield agent, called_cities, bodies


async def assert_stream_parsed(call_style, reasoning_style, ending, split_offsets):
    first_response = (
        b": PROCESSING\n\n"
        + encode_sse({"choices": []}, *REASONING_ENCODINGS[reasoning_style], *CALL_ENCODINGS[call_style])
        + ending
    )
    async with serve_endpoint(first_response, split_offsets=split_offsets) as (agent, called_cities, bodies):
        run = await agent.start("Go")
        events = [event async for event in run]
    assert (called_cities, run.status, len(bodies)) == (["北京", "Oslo"], "completed", 2), run.reason
    assert "".join(e.text for e in events if e.type == "reasoning") == ("" if reasoning_style == "none" else "想一想")
    assert "".join(e.text for e in events if e.type == "text") == run.answer
    assert next(e.input_tokens for e in events if e.type == "model_call") == 70
    replayed = bodies[1]["messages"][2]
    assert reasoning_style in ("none", "tags") or replayed[reasoning_style] == "想一想"
    assert ("reasoning_details" in replayed) == (reasoning_style == "reasoning")
    assert (replayed["tool_calls"][0].get("extra_content") == SIGNATURE) == (call_style == "signed")
    assert (replayed["tool_calls"][0]["id"] == "functions.weather:0") == (call_style == "odd ids")


@pytest.mark.parametrize("call_style", CALL_ENCODINGS)
async def test_each_tool_call_encoding_is_parsed(call_style):
    await assert_stream_parsed(call_style, "none", STREAM_ENDINGS[0], ())


@settings(max_examples=50)
@given(
    *map(st.sampled_from, (list(CALL_ENCODINGS), list(REASONING_ENCODINGS), STREAM_ENDINGS)),
    st.lists(st.integers(0, 20_000), max_size=12),
)
def test_provider_variants_parse_at_any_chunk_boundary(call_style, reasoning_style, ending, split_offsets):
    asyncio.run(assert_stream_parsed(call_style, reasoning_style, ending, split_offsets))


@given(
    st.lists(
        st.sampled_from(
            ["<think>", "</think>", "<", "a", " ", "\n", "`", "{", "<tool_call>", format_inline_call(OSLO_ARGS)]
        )
    ),
    st.integers(0, 200),
)
def test_inline_parser_is_independent_of_chunk_boundaries(fragments, offset):
    def parse_chunks(*chunks):
        parser = InlineParser({"weather"})
        outputs = [*map(parser.feed, chunks), final_output := parser.finish(has_calls=False)]
        answer = "".join(output[1] for output in outputs) if final_output.rewritten is None else final_output.rewritten
        return "".join(output[0] for output in outputs), answer.strip(), final_output.calls

    text = "".join(fragments)
    assert parse_chunks(text[:offset], text[offset:]) == parse_chunks(text) == parse_chunks(*text)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Let me think.</think>\nYes.", "Yes."),
        (f"Maybe <tool_call>{format_inline_call(OSLO_ARGS)}</tool_call>, but no.\n</think>\nI won't.", "I won't."),
        ("<think>Never closed", "It could not be done."),
        *(
            (text, text)
            for text in (
                "Models put <think>thoughts</think> in tags.",
                "Close it with `</think>`.",
                f"Like this:\n```\n<tool_call>{format_inline_call(OSLO_ARGS)}</tool_call>\n```",
                '{"name": "other", "arguments": {}}',
                '{"name": "weather", "kind": "a word"}',
                "[1] is a footnote.",
            )
        ),
    ],
)
async def test_text_resembling_tool_call_is_not_executed(text, answer):
    async with serve_endpoint(encode_sse(*build_character_deltas(text), build_delta("stop"))) as (
        agent,
        called_cities,
        _,
    ):
        assert ((await agent.run("Go")).answer, called_cities) == (answer, [])


@pytest.mark.parametrize(
    "events",
    [
        [*build_call_deltas(build_call_fragment(OSLO_ARGS[:-3], "weather", id="a")), build_delta("length")],
        [*build_call_deltas(build_call_fragment(OSLO_ARGS[:-3], "weather", id="a")), build_delta("tool_calls")],
        [
            *build_call_deltas(build_call_fragment("{}", "weather", id="a")),
            {**build_delta("tool_calls"), "usage": {"completion_tokens": 9}},
        ],
        [*build_call_deltas(build_call_fragment("[1]", "weather", id="a")), build_delta("tool_calls")],
        [*build_character_deltas("<tool_call>" + format_inline_call(OSLO_ARGS)[:-3]), build_delta("length")],
        build_call_deltas(build_call_fragment(OSLO_ARGS, "weather", id="a")),
        [
            *build_call_deltas(build_call_fragment(OSLO_ARGS, "weather", id="a")),
            {"error": {"code": 502, "message": "upstream"}},
        ],
        [build_delta("MALFORMED_FUNCTION_CALL")],
        [],
    ],
)
async def test_truncated_or_malformed_call_is_not_executed(events):
    async with serve_endpoint(encode_sse(*events), max_tokens=9) as (agent, called_cities, _):
        assert ((await agent.run("Go")).status, called_cities) == ("completed", [])


@pytest.mark.parametrize(
    ("data", "cities"),
    [
        (
            encode_sse(
                *build_call_deltas(
                    build_call_fragment("", "weather", id=""), build_call_fragment(OSLO_ARGS, "other", id="")
                ),
                build_delta("stop"),
            ),
            ["here"],
        ),
        (encode_sse(*build_call_deltas(build_call_fragment("", "weather", id="a"))) + DONE_EVENT, []),
        (
            encode_sse(
                *build_character_deltas(f"Let me look.\n{format_inline_call(OSLO_ARGS)}\n</tool_call>"),
                build_delta("stop"),
            ),
            ["Oslo"],
        ),
        (
            encode_sse(*build_character_deltas(f"Hmm.</think>\n{format_inline_call(OSLO_ARGS)}"), build_delta("stop")),
            ["Oslo"],
        ),
    ],
    ids=["blank, then another", "no arguments and no finish", "unopened after words", "after a lone close"],
)
async def test_only_complete_calls_are_executed(data, cities):
    async with serve_endpoint(data) as (agent, called_cities, _):
        assert ((await agent.run("Go")).status, called_cities) == ("completed", cities)


async def test_non_streaming_response_with_empty_arguments_is_parsed():
    message = {"content": None, "tool_calls": [build_call_fragment("", "weather", id="a")]}
    async with serve_endpoint(b"\n\n" + json.dumps({"choices": [{"message": message}]}, indent=1).encode()) as (
        agent,
        called_cities,
        _,
    ):
        assert ((await agent.run("Go")).status, called_cities) == ("completed", ["here"])


async def test_rejected_parameters_are_dropped_from_later_requests():
    rejections = []

    def find_error(body):
        assistants = [message for message in body["messages"] if message["role"] == "assistant"]
        rejections.append(
            ("max_tokens" in body and "Use 'max_completion_tokens' instead.")
            or ("temperature" in body and "Unsupported value: 'temperature'")
            or ("stream_options" in body and "Extra inputs are not permitted: stream_options")
            or (not all(m.get("reasoning_content") for m in assistants) and "reasoning_content must be passed back")
        )
        return rejections[-1]

    async with serve_endpoint(find_error=find_error, temperature=0.2, max_tokens=50) as (agent, _, bodies):
        assert [(await agent.run("Go", "t")).status for _ in range(3)] == ["completed"] * 3
    assert bodies[-1]["max_completion_tokens"] == 50 and sum(map(bool, rejections)) == 4


async def test_json_mode_omits_rejected_response_format():
    action = encode_sse(build_delta("stop", content=f'{{"tool": "weather", "args": {OSLO_ARGS}}}'))

    def find_error(body):
        return "response_format" in body and "This response_format type is unavailable now"

    async with serve_endpoint(action, find_error=find_error, tool_calling="json") as (agent, called_cities, _):
        assert ((await agent.run("Go")).status, called_cities) == ("completed", ["Oslo"])


async def test_keep_alive_comments_do_not_reset_timeout():
    async with serve_endpoint(
        b": wait\n\n" * 900, split_offsets=range(0, 7200, 8), request_timeout=0.2, max_retries=0
    ) as (
        agent,
        _,
        _,
    ):
        assert "no progress" in (await agent.run("Go")).reason


async def test_silent_prompt_truncation_is_reported():
    async with serve_endpoint(encode_sse({**build_delta("stop", content="Hi"), "usage": {"prompt_tokens": 2048}})) as (
        agent,
        _,
        _,
    ):
        run = await agent.run("word " * 10_000)
    assert any(event.type == "notice" and "context_window" in event.text for event in run.events)


def build_http_error(status, error, retry_after=None):
    return create_http_error(
        status, json.dumps({"error": error}).encode(), where="it", model="m", retry_after=retry_after
    )


def test_http_429_distinguishes_rate_limit_from_exhausted_quota():
    assert (
        not build_http_error(429, {"code": "insufficient_quota"}).passing
        and not build_http_error(429, {"code": "1113"}).passing
    )
    assert build_http_error(429, {"code": "insufficient_quota", "message": "see #token-limit"}).passing
    assert build_http_error(429, {"details": [{"retryDelay": "26s"}]}).retry_after == 26
    assert 20 < build_http_error(429, {}, formatdate(time.time() + 30, usegmt=True)).retry_after <= 30


@pytest.mark.parametrize(
    ("status", "error", "window"),
    [
        (400, {"code": "context_length_exceeded", "message": "Too long"}, None),
        (400, {"message": "This model's maximum context length is 8192 tokens. Reduce max_tokens"}, 8192),
        (400, {"message": "Range of input length should be [1, 30720]"}, 30720),
        (500, {"type": "exceed_context_size_error", "n_prompt_tokens": 6021, "n_ctx": 4096}, 4096),
        (400, {"message": "The input token count is 90000, but the model supports up to 32768"}, 32768),
        (400, {"code": "400", "message": "Input exceeds the maximum allowed input length of 131072 tokens"}, 131072),
    ],
)
def test_context_overflow_is_detected(status, error, window):
    assert (
        isinstance(parsed_error := build_http_error(status, error), ContextOverflowError)
        and parsed_error.window == window
    )
