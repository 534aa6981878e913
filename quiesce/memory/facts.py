"""Extraction of persistent facts from user messages, and detection of the stored facts that they contradict."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quiesce.memory.changes import matches_replacement_pattern
from quiesce.memory.entry import MemoryEntry
from quiesce.memory.manager import Memory
from quiesce.models.action_prompt import create_object_schema
from quiesce.redaction.known_secrets import SCRUBBED_MARKER
from quiesce.retrieval.tokenizer import tokenize

type ModelCaller = Callable[[str, dict[str, Any]], Awaitable[str]]  # takes a prompt and the reply's JSON schema

MAX_MESSAGE_CHARS, MAX_FACTS, MAX_FACT_CHARS, MAX_RELATED_FACTS = 4000, 8, 300, 8
_PERSONAL = re.compile(
    r"\b(?:i|i['’]?m|my|mine|we|our|(?:call|to|answer|address) me|remember|always|never"
    r"|prefer\w*|from now on|in future)\b"
    r"|我|俺|咱|本人|记住|記住|以后|今后|总是|喜欢|[^\x00-\x7f\u2000-\u33ff\u4e00-\u9fff\uff00-\uffef]",
    re.I,
)
_PERSISTENT_INSTRUCTION = re.compile(
    r"\b(?:always|never|from now on|in future|call me|remember)\b|以后|今后|总是|叫我|记住|回答我", re.I
)
_REQUEST = re.compile(r"[?？]|帮我|^请|\b(?:please|(?:can|could) you|I (?:need|want) (?:the|this|that|you))\b", re.I)
_SECRET = re.compile(r"\b(?:pass(?:word|phrase|code)|(?-i:PIN)|CV[VC])\b|密码|口令|(?:\d[ -]?){15}", re.I)
_NEGATIVE_CONTROL = "My neighbour has a red umbrella."
_EXTRACTION_PROMPT = """List the lasting facts and preferences that the user states about themselves or their life.
Leave out requests, questions, passing states, quoted or pasted text, and passwords. Most messages have none.
Write each fact as one short sentence that stands alone, in the user's own words and language. Give it a few "topics": \
general words for finding it later. "always" is true only for how the assistant should reply or address them.

Message: What time is it in Cairo? I need to call a shop.
{{"facts": []}}

Message: Find me a train to Bern. I use a wheelchair, and I can't stand early mornings.
{{"facts": [{{"text": "I use a wheelchair.", "topics": "health mobility travel access", "always": false}}, \
{{"text": "I can't stand early mornings.", "topics": "schedule time preference", "always": false}}]}}

Message: I have stopped playing golf.
{{"facts": [{{"text": "I have stopped playing golf.", "topics": "sport hobby", "always": false}}]}}

Message: 我养了一只鹦鹉。以后请用敬语回答。
{{"facts": [{{"text": "我养了一只鹦鹉。", "topics": "宠物 动物 pet", "always": false}}, \
{{"text": "以后请用敬语回答。", "topics": "语气 style", "always": true}}]}}

Message: {message}
Reply with only the JSON."""
_FACT_PROPERTIES = {
    "text": {"type": "string"},
    "topics": {"type": "string", "maxLength": 80},
    "always": {"type": "boolean"},
}
_COMPARISON_PROMPT = """A user has said something new. Which of their earlier statements does it make untrue?
A statement about another person or thing, or one that can be true at the same time, is not made untrue.

Earlier:
{old}

New: {new}

Reply with only {{"untrue": [numbers]}}, which may be empty."""


def may_contain_facts(message: str) -> bool:
    """Return False if `message` is English or Chinese without a self-reference, so it needs no model call."""
    return _PERSONAL.search(message) is not None


def _parse_list(reply: str, key: str) -> list[Any]:
    """Return the list under `key` in the JSON `reply`. Raise `ValueError` if a non-empty `reply` has no JSON."""
    if not reply.strip():
        return []
    start = re.search(r"[\[{]", reply)
    value = json.JSONDecoder().raw_decode(reply, start.start() if start else 0)[0]
    value = value.get(key) if isinstance(value, dict) else value
    return value if isinstance(value, list) else []


def _get_grounded_text(fact: dict[str, Any], message: str, *, can_judge: bool) -> str:
    """Return the text of `fact`, or "" if it contains a secret, is too long or is not grounded in `message`."""
    if not isinstance(text := fact.get("text"), str) or SCRUBBED_MARKER in text or _SECRET.search(text):
        return ""
    # A small model copies the request along with the fact.
    if not can_judge and not _PERSISTENT_INSTRUCTION.search(message):
        clauses = re.split(r"(?<=[，。])|(?<=[,.] )", text)
        text = "".join(clause for clause in clauses if _PERSONAL.search(clause) and not _REQUEST.search(clause))
    words = set(tokenize(text)) - {"user"}
    return (
        text.strip(" ,，")
        if len(words) > 2 * len(words - set(tokenize(message))) and len(text) <= MAX_FACT_CHARS
        else ""
    )


async def _find_contradicted(
    new_fact: str, candidates: list[MemoryEntry], call_model: ModelCaller | None
) -> list[MemoryEntry]:
    """Return the `candidates` that `new_fact` contradicts.

    Use pattern matching if `call_model` is None, or if the model also selects the negative control, as small models do.
    """
    if call_model and candidates:
        texts = [_NEGATIVE_CONTROL, *(entry.text[:MAX_FACT_CHARS] for entry in candidates)]
        old = "\n".join(f"{number}. {text}" for number, text in enumerate(texts, 1))
        schema = create_object_schema(untrue={"type": "array", "items": {"type": "integer"}})
        with suppress(ValueError):
            numbers = list(
                map(
                    str,
                    _parse_list(await call_model(_COMPARISON_PROMPT.format(old=old, new=new_fact), schema), "untrue"),
                )
            )
            if "1" not in numbers:
                return [entry for number, entry in enumerate(candidates, 2) if str(number) in numbers]
    return [entry for entry in candidates if matches_replacement_pattern(new_fact, entry.text)]


async def extract_facts(
    memory: Memory, user: str, message: str, timestamp: float, call_model: ModelCaller, *, can_judge: bool
) -> tuple[list[MemoryEntry], list[MemoryEntry]]:
    """Return the new facts in `message`, and the stored facts that they supersede."""
    schema = create_object_schema(
        facts={"type": "array", "items": create_object_schema(**_FACT_PROPERTIES), "maxItems": MAX_FACTS}
    )
    reply = await call_model(_EXTRACTION_PROMPT.format(message=" ".join(message.split())), schema)
    raw_facts = (item if isinstance(item, dict) else {"text": item} for item in _parse_list(reply, "facts"))
    facts = {text: fact for fact in raw_facts if (text := _get_grounded_text(fact, message, can_judge=can_judge))}
    new, superseded = list[MemoryEntry](), dict[str, MemoryEntry]()
    for text, fact in list(facts.items())[:MAX_FACTS]:
        is_persistent = fact.get("always") is True and (
            can_judge or _PERSISTENT_INSTRUCTION.search(message) is not None
        )
        entry = MemoryEntry(text, timestamp, about=str(fact.get("topics") or "")[:200], standing=is_persistent)
        latest = await memory.backend.list_entries(user, MAX_RELATED_FACTS, scope="", superseded_by=None)
        related = [*await memory.find_entries(user, "", entry.search_text, MAX_RELATED_FACTS), *latest]
        candidates = list(
            {candidate.id: candidate for candidate in related if candidate.id not in superseded}.values()
        )[: MAX_RELATED_FACTS + 4]
        if all(candidate.text.casefold().strip(" .。") != text.casefold().strip(" .。") for candidate in candidates):
            new.append(entry)
            contradicted = await _find_contradicted(
                text,
                [candidate for candidate in candidates if candidate.at <= timestamp],
                call_model if can_judge else None,
            )
            superseded |= {candidate.id: replace(candidate, superseded_by=entry.id) for candidate in contradicted}
    return new, list(superseded.values())
