"""Builders for Quiesce and its peers, each with its defaults and its own SQLite persistence. Only step limits differ.

A builder takes an exit stack, the endpoint URL and a data directory. It returns two functions that take a message:
`stream_reply` yields text deltas, and `get_answer` returns the final answer.
"""

import sqlite3
import uuid

from benchmarks.endpoint import lookup

MAX_STEPS = 1000


async def build_quiesce(stack, url, directory):
    from quiesce import Agent, Limits, ModelSettings

    agent = Agent(ModelSettings(name="m", base_url=url), tools=[lookup], home=directory, limits=Limits(steps=MAX_STEPS))
    await stack.enter_async_context(agent)

    async def stream_reply(text, thread_id=None):
        async for event in await agent.start(text, thread_id):
            if event.type == "text":
                yield event.text

    async def get_answer(text):
        return (await agent.run(text)).answer

    return stream_reply, get_answer


async def _open_checkpointer(stack, directory):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    return await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(f"{directory}/db"))


def _wrap_graph(graph):
    def build_arguments(text):
        return {"messages": [("user", text)]}, {"configurable": {"thread_id": uuid.uuid4().hex}}

    async def stream_reply(text):
        async for message, _ in graph.astream(*build_arguments(text), stream_mode="messages"):
            if message.type != "tool" and message.content:
                yield message.text

    async def get_answer(text):
        return (await graph.ainvoke(*build_arguments(text)))["messages"][-1].text

    return stream_reply, get_answer


async def build_quiesce_embedded(stack, url, directory):
    from quiesce import Agent, ModelSettings

    agent = await stack.enter_async_context(
        Agent(ModelSettings(name="m", base_url=url), tools=[lookup], home=directory)
    )
    return _wrap_graph(agent.compile(await _open_checkpointer(stack, directory)))


async def build_create_agent(stack, url, directory):
    from langchain import agents
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url)
    return _wrap_graph(agents.create_agent(model, [lookup], checkpointer=await _open_checkpointer(stack, directory)))


async def build_deepagents(stack, url, directory):
    from deepagents import create_deep_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url)
    return _wrap_graph(create_deep_agent(model, [lookup], checkpointer=await _open_checkpointer(stack, directory)))


def _create_pydantic_agent(url, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=url)), name="a", **options)


def _get_text_delta(event):
    part = getattr(event, "delta", None) or (event.event_kind == "part_start" and event.part)
    return getattr(part, "content_delta", None) or getattr(part, "content", None)


async def build_pydantic_ai(stack, url, directory):
    from pydantic_ai import UsageLimits

    agent, limits = _create_pydantic_agent(url, tools=[lookup]), UsageLimits(request_limit=MAX_STEPS)
    stack.callback((db := sqlite3.connect(f"{directory}/db")).close)
    db.execute("CREATE TABLE runs (messages)")

    def save_result(result):
        with db:
            db.execute("INSERT INTO runs VALUES (?)", (result.new_messages_json(),))
        return result.output

    async def stream_reply(text):
        async with agent.run_stream_events(text, usage_limits=limits) as events:
            async for event in events:
                if event.event_kind == "agent_run_result":
                    save_result(event.result)
                elif text_delta := _get_text_delta(event):
                    yield text_delta

    async def get_answer(text):
        return save_result(await agent.run(text, usage_limits=limits))

    return stream_reply, get_answer


async def build_pydantic_ai_dbos(stack, url, directory):
    import asyncio

    from dbos import DBOS
    from pydantic_ai import UsageLimits
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{directory}/db", "log_level": "ERROR"})
    queues, limits = {}, UsageLimits(request_limit=MAX_STEPS)

    async def enqueue_deltas(context, events):
        async for event in events:
            if text_delta := _get_text_delta(event):
                queues[context.deps].put_nowait(text_delta)

    agent = _create_pydantic_agent(url, tools=[DBOS.step()(lookup)], capabilities=[DBOSDurability()])
    streaming_agent = _create_pydantic_agent(
        url, tools=[DBOS.step()(lookup)], capabilities=[DBOSDurability(name="b", event_stream_handler=enqueue_deltas)]
    )

    @DBOS.workflow()
    async def get_answer(text, queue_id=None):
        return (await (streaming_agent if queue_id else agent).run(text, deps=queue_id, usage_limits=limits)).output

    async def stream_reply(text):
        queues[queue_id := uuid.uuid4().hex] = queue = asyncio.Queue()
        (run_task := asyncio.create_task(get_answer(text, queue_id))).add_done_callback(
            lambda _: queue.put_nowait(None)
        )
        while text_delta := await queue.get():
            yield text_delta
        del queues[queue_id]
        run_task.result()

    DBOS.launch()
    stack.push_async_callback(asyncio.to_thread, DBOS.destroy)
    return stream_reply, get_answer


async def build_openai_agents(stack, url, directory):
    import agents
    from openai import AsyncOpenAI

    model = agents.OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url))
    agent = agents.Agent("a", model=model, tools=[agents.function_tool(lookup)])

    async def stream_reply(text):
        session = agents.SQLiteSession(uuid.uuid4().hex, f"{directory}/db")
        async for event in agents.Runner.run_streamed(
            agent, text, max_turns=MAX_STEPS, session=session
        ).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta
        session.close()

    async def get_answer(text):
        session = agents.SQLiteSession(uuid.uuid4().hex, f"{directory}/db")
        result = await agents.Runner.run(agent, text, max_turns=MAX_STEPS, session=session)
        session.close()
        return result.final_output

    return stream_reply, get_answer


async def build_agno(stack, url, directory):
    from agno.agent import Agent
    from agno.db.sqlite import SqliteDb
    from agno.models.openai.like import OpenAILike

    model, db = OpenAILike(id="m", base_url=url, api_key="none"), SqliteDb(db_file=f"{directory}/db")
    agent = Agent(model=model, tools=[lookup], db=db, telemetry=False)
    stack.callback(db.db_engine.dispose)

    async def stream_reply(text):
        async for event in agent.arun(text, stream=True, session_id=uuid.uuid4().hex):
            if event.event == "RunContent" and event.content:
                yield event.content

    async def get_answer(text):
        return (await agent.arun(text, session_id=uuid.uuid4().hex)).content

    return stream_reply, get_answer


DISPLAY_NAMES = {
    build_quiesce: "Quiesce",
    build_quiesce_embedded: "Quiesce, embedded",
    build_create_agent: "create_agent",
    build_deepagents: "deepagents",
    build_pydantic_ai: "Pydantic AI",
    build_pydantic_ai_dbos: "Pydantic AI with DBOS",
    build_openai_agents: "OpenAI Agents SDK",
    build_agno: "agno",
}
