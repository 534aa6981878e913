"""Run the default evaluation suite on Quiesce and its peers, with one model and endpoint, at temperature 0.

Requires: pip install -r benchmarks/peers.txt
"""

import argparse
import asyncio
import tempfile
import time

from quiesce import ModelSettings, ToolError
from quiesce.evaluation import suites
from quiesce.evaluation.task import TaskEnvironment

INSTRUCTIONS = (
    "You get work done with tools. Do every part of the request, one call at a time, and use each result in the next "
    "call. Never claim what no tool did. When all is done, or if no tool is needed, answer briefly."
)
MAX_TOKENS, MAX_MODEL_CALLS = 300, 12


def wrap_tool_errors(function):
    """Wrap `function` so that its errors are returned to the model, as the peers' documentation recommends."""

    def call_tool(**args):
        try:
            return function(**args)
        except (ToolError, TypeError) as error:
            return f"Error: {error}"

    return call_tool


async def run_quiesce(environment, url, **settings):
    from quiesce.evaluation.attempt import run_attempt

    model = ModelSettings(name="m", base_url=url, temperature=0, max_tokens=MAX_TOKENS, request_timeout=600, **settings)
    with tempfile.TemporaryDirectory() as home:
        run = await run_attempt(environment, model, home)
    return run.answer if run.status == "completed" else None


async def run_quiesce_json(environment, url):
    return await run_quiesce(environment, url, tool_calling="json")


async def run_create_agent(environment, url):
    from langchain import agents
    from langchain.agents.middleware import ModelCallLimitMiddleware
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI

    tools = [
        StructuredTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.schema,
            func=wrap_tool_errors(environment.create_function(tool)),
        )
        for tool in environment.task.tools
    ]
    model = ChatOpenAI(model="m", base_url=url, api_key="none", temperature=0, max_tokens=MAX_TOKENS)
    limit = ModelCallLimitMiddleware(run_limit=MAX_MODEL_CALLS)
    graph = agents.create_agent(model, tools, system_prompt=INSTRUCTIONS, middleware=[limit])
    return (await graph.ainvoke({"messages": environment.task.goal}))["messages"][-1].text


async def run_pydantic_ai(environment, url):
    from pydantic_ai import Agent, Tool, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    tools = [
        Tool.from_schema(wrap_tool_errors(environment.create_function(tool)), tool.name, tool.description, tool.schema)
        for tool in environment.task.tools
    ]
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="none"))
    settings = {"temperature": 0, "max_tokens": MAX_TOKENS}
    agent = Agent(model, tools=tools, instructions=INSTRUCTIONS, retries=3, model_settings=settings)
    return (await agent.run(environment.task.goal, usage_limits=UsageLimits(request_limit=MAX_MODEL_CALLS))).output


RUNNERS = {
    runner.__name__.removeprefix("run_"): runner
    for runner in (run_quiesce_json, run_quiesce, run_create_agent, run_pydantic_ai)
}


async def main(url, split, runner_names):
    tasks = [task for task in suites.load_suite() if task.held_out == (split == "held-out")]
    for name in runner_names or RUNNERS:
        failure_count, start_time = 0, time.monotonic()
        for task in sorted(tasks, key=lambda task: task.tools[0].name):  # so that the server's prompt cache hits
            environment = TaskEnvironment(task)
            try:
                failure = environment.find_failure(await RUNNERS[name](environment, url))
            except Exception as error:
                failure = f"{type(error).__name__}: {str(error)[:80]}"
            failure_count += failure is not None
            print(f"  {name} {task.id}: {failure or 'ok'}", flush=True)
        print(f"{name}: failed {failure_count} of {len(tasks)}, in {time.monotonic() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--only", nargs="+", choices=list(RUNNERS))
    options = parser.parse_args()
    asyncio.run(main(options.url, options.half, options.only))
