"""Paging and search over tool results that were truncated or summarized."""

import itertools
import re

from quiesce.checkpoints import tree
from quiesce.checkpoints.ledger import Ledger
from quiesce.errors import ToolError
from quiesce.runtime.calls import taint
from quiesce.runtime.calls.messages import get_short_id
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session
from quiesce.utils.text import format_call

MATCH_CONTEXT_CHARS = 200  # characters on each side of a match


def _collect_result_texts(session: Session, state: MessageState) -> dict[str, str]:
    """Return message texts by short id, newest first. The untruncated result is available only until its run ends."""
    returns = session.ledger.returns
    return {
        get_short_id(message.id): returns[message.id].result.text if message.id in returns else str(message.text)
        for message in reversed([*session.conversation.full_history, *state["messages"]])
        if message.name != "read_result" and message.type != "system"
    }


def _format_worker_transcript(session: Session, worker_id: str) -> str:
    ledger = Ledger(tree.iter_worker_events(session.ledger.events, worker_id))
    calls = (
        f"{format_call(entry.call.tool, entry.call.args, 1000)} → "
        f"{entry.returned.result.text if entry.returned else '?'}"
        for entry in ledger.entries.values()
    )
    return "\n\n".join([f"Task: {ledger.goal.text}", *calls, f"{ledger.state.status}: {ledger.to_summary()['answer']}"])


def get_result_taint(session: Session, state: MessageState, result_id: str) -> str:
    """Return the taint marks of the result `result_id`, which a page of that result inherits."""
    results = (
        message for message in (*session.conversation.full_history, *state["messages"]) if message.type == "tool"
    )
    return next(
        (taint.get_taint_tags(message) for message in results if get_short_id(message.id) == result_id.strip(" []")), ""
    )


def _search_results(sources: dict[str, str], words: list[str], offset: int, limit: int) -> list[str]:
    pattern = re.compile("|".join(map(re.escape, words)), re.I)

    def find_passages(name: str, text: str) -> list[str]:
        passages: list[str] = []
        position = offset
        while len(passages) < limit and (match := pattern.search(text, position)):
            start, position = max(0, match.start() - MATCH_CONTEXT_CHARS), match.end() + MATCH_CONTEXT_CHARS
            passages.append(f"[{name} at {start}] {text[start:position]}")
        return passages

    return list(
        itertools.islice((passage for name, text in sources.items() for passage in find_passages(name, text)), limit)
    )


def read_result_page(session: Session, state: MessageState, result_id: str, query: str, offset: int) -> str:
    """Return one page of the result `result_id` from `offset`, or the passages that match `query`."""
    sources, page_chars = _collect_result_texts(session, state), session.config.context.result_chars - 200
    result_id, query, offset = result_id.strip(" []"), query.strip()[:100], max(0, offset)
    sources |= {result_id: _format_worker_transcript(session, result_id)} if result_id in session.ledger.workers else {}
    if not result_id and not query:
        raise ToolError("Give a result's id, or a query.")
    if result_id and result_id not in sources:
        raise ToolError(f"There is no result {result_id!r}. Leave out the id to search all of them.")
    if not query:
        text, end = sources[result_id], offset + page_chars
        continuation = f"\n[{len(text) - end:,} more characters, from offset {end}.]" if end < len(text) else ""
        return (text[offset:end] or f"The result has only {len(text):,} characters.") + continuation
    sources, limit = (
        {result_id: sources[result_id]} if result_id else sources,
        max(1, page_chars // (2 * MATCH_CONTEXT_CHARS + 130)),
    )
    passages = _search_results(sources, [query], offset, limit) or _search_results(
        sources, query.split(), offset, limit
    )
    continuation = "\n[There may be more. Give an id and an offset to go on.]" if len(passages) == limit else ""
    return "\n".join(passages) + continuation if passages else f"Nothing matches {query!r}."
