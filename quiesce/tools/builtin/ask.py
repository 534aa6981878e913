"""`ask_user`: pauses the run and returns the user's reply."""

from quiesce.tools.decorator import tool


@tool(read_only=True, asks_user=True)
def ask_user(question: str) -> str:
    """Ask the user for something that only they know."""
    raise RuntimeError("ask_user needs a person to reply, so it works only in a conversation")
