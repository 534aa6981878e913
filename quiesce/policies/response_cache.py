"""Caches answers to public questions, so that a repeated question needs no model call."""

from datetime import date

from langchain_core.messages import AIMessage

from quiesce import events as ev
from quiesce.redaction.credentials import PLACEHOLDER
from quiesce.runtime.cache import CacheKey
from quiesce.runtime.calls import taint
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session


def _build_cache_key(session: Session) -> CacheKey | None:
    """Return the cache key, or None if caching is off or the question involves history, memories or secrets."""
    resources, ledger = session.resources, session.ledger
    is_standalone = (
        session.row.kind == "chat"
        and session.parent is None
        and not session.conversation.history
        and len(ledger.user_messages) == 1
    )
    if (
        not resources.response_cache_seconds
        or not is_standalone
        or session.model.recalled_memories
        or PLACEHOLDER.search(ledger.goal.text)
    ):
        return None
    return CacheKey.create(
        ["answer", str(date.today()), ledger.goal.text.strip()], (), resources.response_cache_seconds
    )


def get_cached_response(session: Session, state: MessageState) -> AIMessage | None:
    if state["step"] or not (key := _build_cache_key(session)) or not (hit := session.resources.cache.get(key)):
        return None
    session.journal.record(ev.Notice("cache", "This question was answered a short while ago."))
    return AIMessage(
        hit.value.data, id=f"{session.id}-known", response_metadata={taint.TAINT_TAGS_KEY: hit.value.message}
    )


def cache_response(session: Session, state: MessageState) -> None:
    """Cache the answer of a finished run if every call succeeded and read only public data."""
    ledger = session.ledger
    if not (key := _build_cache_key(session)) or not ledger.usage.model_calls or not ledger.cleanup:
        return
    tags = "".join(result.marks for result in ledger.returns.values())
    all_succeeded = ledger.state == ev.StatusChange("completed") and all(
        result.outcome == "ok" for result in ledger.returns.values()
    )
    has_effects = ledger.requests or any(entry.call.effects or entry.call.hooks for entry in ledger.entries.values())
    # After a crash, earlier prompts may have included memories that this process has not recalled.
    is_private = taint.PRIVATE in tags + "".join(map(taint.get_taint_tags, state["messages"])) or len(session.vault)
    if all_succeeded and not has_effects and not is_private:
        untrusted_tag = taint.UNTRUSTED if taint.UNTRUSTED in tags else ""
        session.resources.cache.put(key, ev.ToolResult("ok", ledger.cleanup.answer, untrusted_tag), public=True)
