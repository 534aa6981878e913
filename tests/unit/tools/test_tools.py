"""Tool definition, argument normalization and execution order."""

import asyncio
import datetime
import enum
import re
import threading
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langchain_core.tools import tool as langchain_tool
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel

from quiesce import Agent, Call, ConfigError, ToolError, ToolResult, tool
from quiesce.testing import ScriptedModel, call
from quiesce.tools.arguments import normalize_arguments


class Seat(BaseModel):
    row: int
    window: bool = False


class Meal(enum.Enum):
    FISH = "fish"


@tool
def book_flight(
    to: str, day: datetime.date, seats: list[Seat], call: Call, bags: int = 1, meal: Meal | None = None
) -> str:
    """Book a flight.

    Args:
        to: The airport.
    """
    return repr((to, day, seats, bags, meal))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["row", "window", "x"]), inner),
    max_leaves=6,
)


def test_schema_is_derived_from_signature_and_docstring():
    assert book_flight.description == "Book a flight."
    assert book_flight.schema["required"] == ["to", "day", "seats"] and "call" not in book_flight.schema["properties"]
    assert book_flight.schema["properties"]["to"] == {"type": "string", "description": "The airport."}


async def test_arguments_are_normalized():
    result = await Agent(tools=[book_flight]).call(
        "book_flight", to=7, day="2030-01-02", seats='[{"row": "3"}]', bags=None, extra=1
    )
    assert result == ToolResult("ok", repr(("7", datetime.date(2030, 1, 2), [Seat(row=3)], 1, None)))


@given(st.dictionaries(st.sampled_from(["to", "day", "seats", "bags", "meal", "extra"]), JSON_VALUES))
def test_normalization_is_total_and_idempotent(args):
    normalized = normalize_arguments(args, book_flight.schema)
    assert (
        "extra" not in normalized
        and "bags" in normalized
        and normalize_arguments(normalized, book_flight.schema) == normalized
    )


async def test_validation_errors_are_returned_to_model():
    received_sizes = []

    def pick_size(size: Literal["s", "m"], count: int):
        received_sizes.append(size)

    model = ScriptedModel(
        [[call(pick_size, size="xl", count=1.5), call("pik_size"), call(pick_size, size="s", count="2")], "Done."]
    )
    assert (await Agent(model, tools=[pick_size]).run("Go")).status == "completed"
    invalid, unknown, _ = (message.text for message in model.prompts[-1][-3:])
    assert (
        "size" in invalid and "count" in invalid and "The tools are: pick_size" in unknown and received_sizes == ["s"]
    )


async def test_sync_async_method_and_langchain_callables_are_tools():
    @langchain_tool
    def double(n: int) -> int:
        """Double."""
        return 2 * n

    @langchain_tool
    async def triple(n: int) -> int:
        """Triple."""
        return 3 * n

    async def negate(n: int):
        return {"n": -n}

    def raise_error(n: int):
        raise ToolError("Not today.")

    class Counter:
        total = 10

        @tool
        def add(self, n: int):
            return self.total + n

    async with Agent(tools=[double, triple, negate, raise_error, Counter().add]) as agent:
        results = [await agent.call(name, n="2") for name in ("double", "triple", "negate", "add", "raise_error")]
        assert (await agent.call("double", n="two")).status == "error"
    assert [result.text for result in results] == ["4", "6", '{"n": -2}', "12", "Error: Not today."]


async def test_reads_run_concurrently_and_writes_sequentially():
    log, barrier = [], threading.Barrier(3, timeout=5)

    @tool(read_only=True)
    def read_value(n: int):
        barrier.wait()
        log.append("read_value")

    async def write_value(n: int):
        await asyncio.sleep(0.03 / n)
        log.append(n)

    read_calls = [call(read_value, n=n) for n in range(3)]
    model = ScriptedModel(
        [[call(write_value, n=1), call(write_value, n=2), *read_calls, call(write_value, n=3)], "Done."]
    )
    await Agent(model, tools=[read_value, write_value]).run("Go")
    assert log == [1, 2, "read_value", "read_value", "read_value", 3]


async def test_direct_call_returns_large_result_untruncated():
    assert len((await Agent(tools=[tool(lambda: "x" * 500_000, name="big")]).call("big")).data) == 500_000


async def test_tool_names_are_sanitized_and_stay_unique():
    names = ["math.add", "math_add", "查天气", "查汇率", "x" * 80]
    agent = Agent(tools=[tool(lambda name=name: name, name=name) for name in names])
    assert [(await agent.call(name)).data for name in names] == names
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in agent.manager.resources.tools.by_name)


async def test_langchain_tool_receives_defaults_and_host_config():
    def echo(config: RunnableConfig, **args):
        return f"{args} {config['configurable']['tenant']}"

    schema = {"type": "object", "properties": {"a": {"type": "integer", "default": 4}}}
    inner = StructuredTool(name="echo", description="Echo.", args_schema=schema, func=echo)
    graph = Agent(ScriptedModel([call("echo"), "Done."]), tools=[inner]).compile()
    output = await graph.ainvoke({"messages": "Go"}, {"configurable": {"tenant": "acme"}})
    assert output["messages"][2].text == "{'a': 4} acme"


@pytest.mark.parametrize(
    ("define_tool", "message"),
    [
        (lambda: tool(readonly=True)(print), "Did you mean 'read_only'"),
        (lambda: tool(lambda: 1), "name"),
        (lambda: tool(timeout=0)(book_flight.function), "positive"),
        (lambda: tool(retries=1)(book_flight.function), "idempotent"),
        (lambda: Agent(tools=[book_flight, book_flight.function]), "Two tools"),
        (lambda: Agent(tools=["calculator"]), "A tool is a function"),
    ],
)
def test_invalid_definition_raises_descriptive_error(define_tool, message):
    with pytest.raises(ConfigError, match=message):
        define_tool()


async def test_tools_and_workers_receive_host_context_and_store():
    observed = []

    @langchain_tool
    def read_value(n: int, runtime: ToolRuntime[dict]) -> str:
        """Read a value."""
        runtime.stream_writer({"type": "mine"})
        assert get_runtime().context is runtime.context
        observed.append((runtime.context, runtime.store, runtime.state["messages"][0].text))
        return "Seen."

    def read_context() -> None:
        """Read the runtime context."""
        observed.append(get_runtime().context)

    script = [
        call("read_value", n=1),
        call("read_context"),
        call("delegate", tasks=["Part"]),
        call("read_value", n=2),
        "Ok.",
        "Done.",
    ]
    graph = Agent(ScriptedModel(script), tools=[read_value, read_context], workers=True).compile(
        store=(store := InMemoryStore())
    )
    context = {"a": 1}
    chunks = [chunk async for chunk in graph.astream({"messages": "Go"}, context=context, stream_mode="custom")]
    assert (
        observed[:2] == [(context, store, "Go"), context]
        and observed[2][::2] == (context, "Part")
        and {"type": "mine"} in chunks
    )


def test_langchain_tool_with_call_parameter_is_rejected():
    def take_call(call: Call) -> None:
        """Take a `Call` parameter."""

    with pytest.raises(ConfigError, match=r"made with quiesce\.tool"):
        Agent(tools=[langchain_tool(take_call)])


async def test_langchain_tool_list_result_is_preserved():
    @langchain_tool
    def list_names() -> list[str]:
        """List the names."""
        return ["12", "34"]

    assert (await Agent(tools=[list_names]).call("list_names")).data == ["12", "34"]


async def test_annotations_may_reference_type_checking_imports():
    def is_large(amount: Decimal):  # noqa: F821
        return amount > 100

    def pay(amount: int):
        return amount

    def refund(amount: Decimal):  # noqa: F821
        return amount

    model = ScriptedModel([call(pay, amount=1), call(pay, amount=500)])
    async with Agent(model, tools=[tool(pay, confirm=is_large)]) as agent:
        assert [request.args for request in (await agent.run("Go")).pending] == [{"amount": 500}]
    with pytest.raises(ConfigError, match="'Decimal' is not defined"):
        Agent(tools=[refund])
