"""Usage accounting for model calls, and auxiliary calls outside the main loop, whose failure does not fail the run."""

from typing import Any, Literal

from langchain_core.messages import AIMessage, HumanMessage

from quiesce import events as ev
from quiesce.context.view import estimate_message_tokens
from quiesce.errors import ModelError
from quiesce.models.client import ModelClient, ModelRequest
from quiesce.redaction.vault import ANY_ORIGIN
from quiesce.runtime.session import Session


def record_model_call(
    session: Session,
    client: ModelClient,
    reply: AIMessage,
    estimated_tokens: int,
    seconds: float,
    purpose: Any = "step",
) -> None:
    """Record a `ModelCall` event. If `reply` has no usage data, estimates count against the limits instead."""
    usage: Any = reply.usage_metadata or {}
    input_tokens, output_tokens = (
        usage.get("input_tokens") or estimated_tokens,
        usage.get("output_tokens") or estimate_message_tokens(reply),
    )
    cost = client.settings.compute_cost(input_tokens, output_tokens)
    session.journal.record(ev.ModelCall(input_tokens, output_tokens, seconds, cost, purpose, client.name))


async def call_auxiliary_model(
    session: Session, purpose: Literal["summary", "review"], text: str, schema: dict[str, Any] | None = None
) -> str:
    """Send `text` to the model and return the reply text.

    Returns an empty string if the call would exceed a limit, fails, is stopped, or produces tool calls.
    """
    prompt, limits, usage = HumanMessage(text), session.config.limits, session.root.ledger.usage
    estimated_tokens = estimate_message_tokens(prompt)
    tokens, cost = (
        usage.total_tokens + estimated_tokens,
        usage.cost + session.model.client.settings.compute_cost(estimated_tokens),
    )
    if tokens > (limits.tokens or float("inf")) or cost > (limits.cost or float("inf")):
        return ""
    request = ModelRequest([prompt], is_auxiliary=True, schema=schema)
    try:
        response = await session.model.call(lambda: session.model.client.call_model(request, lambda event: None))
    except ModelError as error:
        session.journal.record(ev.Notice("warning", session.vault.redact(f"The {purpose} was left out. {error}")))
        return ""
    if response is None:
        return ""
    reply, seconds = response
    record_model_call(session, session.model.client, reply, estimated_tokens, seconds, purpose)
    return "" if reply.tool_calls else session.vault.redact(reply.text.strip(), ANY_ORIGIN)
