"""Selection of the memories to include in a run's prompt."""

import re

from langgraph.store.base import BaseStore

from quiesce.checkpoints.runs import Row
from quiesce.memory.entry import MemoryEntry
from quiesce.memory.extractor import MemoryExtractor

MAX_FACTS, MAX_EXPERIENCES = 5, 3
_PROFILE_QUERY = re.compile(r"\b(?:about|know|remember) me\b|\bwho am I\b|(?:记得|了解|认识|关于)我|我是谁", re.I)


async def recall_memories(
    extractor: MemoryExtractor, row: Row, goal: str, previous_message: str, host_store: BaseStore | None
) -> list[MemoryEntry]:
    """Return the facts and experiences relevant to `goal`.

    `previous_message` is also searched, because a goal such as "order the first one" refers to it.
    """
    memory, user, entries = extractor.get_memory(host_store), row.user_id, list[MemoryEntry]()
    if user is None or not (extractor.settings.facts or extractor.settings.experience):
        return []
    await extractor.process_backlog(user, memory, before=row)
    if extractor.settings.facts:
        persistent_facts = await memory.backend.list_entries(user, MAX_FACTS // 2, standing=True, superseded_by=None)
        entries = [*persistent_facts, *await memory.find_entries(user, "", goal, MAX_FACTS)]
        if _PROFILE_QUERY.search(goal):
            entries += await memory.backend.list_entries(user, MAX_FACTS, scope="", superseded_by=None)
        elif previous_message and len(entries) < MAX_FACTS:
            entries += await memory.find_entries(user, "", previous_message, MAX_FACTS)
        entries = list({entry.id: entry for entry in entries}.values())[:MAX_FACTS]
    return entries + (
        await memory.find_entries(user, row.agent, goal, MAX_EXPERIENCES) if extractor.settings.experience else []
    )
