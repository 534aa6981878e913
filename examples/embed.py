"""The agent as one node of your own graph, with an approval. The model is a script, so no key is needed."""

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from quiesce import Agent, tool
from quiesce.testing import ScriptedModel, call


@tool(confirm=lambda amount: amount > 100)
def refund(order: str, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount:g} on {order}."


agent = Agent(ScriptedModel([call(refund, order="A-17", amount=250), "It is refunded."]), tools=[refund])
host = StateGraph(MessagesState).add_node("agent", agent.compile()).add_edge(START, "agent").compile(InMemorySaver())

if __name__ == "__main__":
    config = {"configurable": {"thread_id": "ticket-1"}}
    paused = host.invoke({"messages": [("user", "Refund order A-17")]}, config)
    print(paused["__interrupt__"][0].value["action_requests"][0]["args"])
    done = host.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    print(done["messages"][-1].text)
