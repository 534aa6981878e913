"""A LangChain `create_agent` program, ported. The comments say what differs.

The model is a script, so no key is needed. With --real, it is QUIESCE_MODEL.
"""

import sys
from dataclasses import dataclass

from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command
from pydantic import BaseModel

import quiesce
from quiesce.testing import ScriptedModel, call


class Booking(BaseModel):
    city: str
    booked: bool


@dataclass
class Context:
    customer: str


@tool
def home_city(runtime: ToolRuntime[Context]) -> str:
    """Look up the user's city."""
    return {"ann": "Oslo"}[runtime.context.customer]


@tool
def book_table(city: str) -> str:
    """Book a table in a city."""
    return f"Booked in {city}."


script = [call("home_city"), call("book_table", city="Oslo"), call("final_answer", city="Oslo", booked=True)]
model = None if "--real" in sys.argv else ScriptedModel(script)

agent = quiesce.Agent(
    model,
    tools=[
        quiesce.tool(home_city, read_only=True),  # Optional. A tool is otherwise taken to have effects.
        quiesce.tool(book_table, confirm=True),  # Was HumanInTheLoopMiddleware(interrupt_on={"book_table": True}).
    ],
    instructions="You book tables.",  # Was `system_prompt`.
    output=Booking,  # Was `response_format`.
).compile(checkpointer=InMemorySaver())

config = {"configurable": {"thread_id": "1"}}


def stream(message):
    # `metadata["langgraph_node"]` was "model" or "tools". It is "intent" or "think", or "act".
    for token, _metadata in agent.stream(message, config, context=Context("ann"), stream_mode="messages"):
        if token.text:
            print(token.text, end="\n" if token.type == "tool" else "")


stream({"messages": [{"role": "user", "content": "Book a table in my city."}]})
while interrupts := agent.get_state(config).interrupts:
    requests = interrupts[0].value["action_requests"]
    for request in requests:
        print("Approving:", request["name"], request["args"])
    stream(Command(resume={"decisions": [{"type": "approve"} for _ in requests]}))

summary = agent.get_state(config).values["quiesce"]
if summary["status"] != "completed":  # A run that fails does not raise.
    sys.exit(summary["reason"])
print(repr(Booking(**summary["output"])))  # Was `values["structured_response"]`.
