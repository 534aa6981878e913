"""The graph that `langgraph.json` serves: the agent that the CLI uses in the working directory."""

from quiesce.agent.agent import Agent
from quiesce.settings import find_config_file

graph = Agent.from_config(find_config_file(), fallback_model="local").compile()
