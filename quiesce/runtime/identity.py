"""Determines which stored runs belong to an agent.

A named agent owns the runs stored under its name. The name of an unnamed agent is a hash of its tool names and
instructions, so a deployment can change it. Such an agent also serves the names of its earlier versions, which it
identifies by their profiles. Stored runs are never renamed, so a false match does not remove a run from its agent.
"""

import hashlib
import os
import re
import time
import weakref
from collections.abc import Iterable, Set
from dataclasses import dataclass
from types import FrameType

from quiesce.checkpoints import agents
from quiesce.checkpoints.agents import AgentRecord
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.runs import Row

ROLLOUT_SECONDS = 900  # dissimilar agents that run concurrently for longer are distinct
MAX_EDITED_WORDS = 2  # one removal and one insertion
CONFIG_SOURCE_PREFIX = "config:"
_GENERATED_NAME = re.compile(r"agent-[0-9a-f]{8}")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")

open_agents: weakref.WeakKeyDictionary[object, Identity] = weakref.WeakKeyDictionary()  # by `Agent`, until it closes


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def _generate_name(tools: Iterable[str], instructions: str | None) -> str:
    return "agent-" + _hash_text(repr((sorted(tools), instructions)))


def _compute_jaccard_index(first: Set[str], second: Set[str]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0


@dataclass(frozen=True)
class Profile:
    """The attributes by which two unnamed agents are compared."""

    site: str  # the config file, or the file and function that construct the agent
    tools: frozenset[str]
    words: frozenset[str]  # hashes of the words of its instructions

    def has_similar_instructions(self, other: Profile) -> bool:
        return (
            len(self.words ^ other.words) <= MAX_EDITED_WORDS or _compute_jaccard_index(self.words, other.words) >= 0.6
        )

    def is_version_of(self, other: Profile, *, is_running: bool) -> bool:
        """Return whether `other` is a version of the same agent. `is_running` is True if it has a live process."""
        if self.site.startswith(CONFIG_SOURCE_PREFIX) != other.site.startswith(CONFIG_SOURCE_PREFIX):
            return False
        has_same_source, is_similar = self.site == other.site, self.has_similar_instructions(other)
        shared_count, min_count = len(self.tools & other.tools), min(len(self.tools), len(other.tools))
        if self.tools == other.tools or 0 < shared_count == min_count:  # tools were only added, or only removed
            return (has_same_source and is_similar) if is_running else (has_same_source or is_similar)
        return has_same_source and is_similar and (2 * shared_count > min_count or not other.tools)


class Identity:
    def __init__(
        self, name: str | None, tools: list[str], instructions: str | None, source: str, location: str
    ) -> None:
        """Initialize the identity.

        Args:
            name: The explicit agent name, or None to generate one.
            tools: The names of the agent's tools and tool sources.
            instructions: The agent's instructions.
            source: The config file, or the file and function that construct the agent.
            location: The location of the agent's database.
        """
        self.name, self.location = name or _generate_name(tools, instructions), location
        self.names: tuple[str, ...] = (self.name,)  # its own first, then those of its earlier versions
        self.unserved_runs: list[Row] = []  # unfinished runs of agents that no live process serves
        self.unserved_names: tuple[str, ...] = ()  # the agents of those runs, since this process started
        words = frozenset(map(_hash_text, _WORD.findall((instructions or "").lower())))
        self._profile = None if name else Profile(source, frozenset(tools), words)
        self._tools, self._instructions = tools, instructions
        self._unprofiled_scores: dict[str, tuple[float, ...] | None] = {}

    def refresh(self, db: Connection) -> None:
        """Register this agent, and update `names` and `unserved_runs`. Runs on the database thread."""
        records = agents.list_agents(db)
        live_agents = (reference() for reference in open_agents.keyrefs())
        local_identities = [open_agents.get(agent) for agent in live_agents if agent is not None]
        peer_identities = [
            peer for peer in local_identities if peer and peer.location == self.location and peer.name != self.name
        ]
        own_record = records.get(self.name) or AgentRecord(self.name, {}, time.time(), True)
        distinct = {*own_record.details.get("distinct", ()), *self._list_distinct_agents(own_record, records.values())}
        excluded = {self.name, *distinct, *(identity.name for identity in peer_identities)}
        earlier_names = [
            record.name
            for record in records.values()
            if record.name not in excluded and self.name not in record.details.get("distinct", ())
            if not (record.is_running and record.created > own_record.created)  # a later version serves its own runs
            if (score := self._compute_score(db, record, records)) is not None
            if all((identity._compute_score(db, record, records) or ()) < score for identity in peer_identities)
        ]
        self.names = (self.name, *earlier_names)
        profile = self._profile and vars(self._profile)
        agents.register_agent(db, self.name, {"profile": profile, "serves": self.names, "distinct": sorted(distinct)})
        running = (record for record in records.values() if record.is_running and record.name != self.name)
        served = {name for record in running for name in record.details.get("serves", ())}
        served.update(name for identity in (self, *peer_identities) for name in identity.names)
        self.unserved_runs = [row for row in agents.list_unfinished_runs(db, served) if not _has_live_owner(db, row)]
        self.unserved_names = tuple({*self.unserved_names, *(row.agent for row in self.unserved_runs)} - served)

    def _list_distinct_agents(self, own_record: AgentRecord, records: Iterable[AgentRecord]) -> list[str]:
        """Return the names of dissimilar agents that have run concurrently for more than `ROLLOUT_SECONDS`."""
        cutoff = time.time() - ROLLOUT_SECONDS
        return [
            record.name
            for record in records
            if self._profile and record.is_running and max(own_record.created, record.created) < cutoff
            if (profile := _load_profile(record)) and not self._profile.is_version_of(profile, is_running=True)
        ]

    def _compute_score(
        self, db: Connection, record: AgentRecord, records: dict[str, AgentRecord]
    ) -> tuple[float, ...] | None:
        """Return the similarity of this agent to `record`, or None if it is not a version of that agent."""
        if self._profile is None:
            return None
        if not record.details:
            if record.name not in self._unprofiled_scores:
                self._unprofiled_scores[record.name] = self._compute_unprofiled_score(db, record.name, records)
            return self._unprofiled_scores[record.name]
        profile = _load_profile(record)
        if profile is None or not self._profile.is_version_of(profile, is_running=record.is_running):
            return None
        own_profile = self._profile
        return (
            own_profile.site == profile.site,
            _compute_jaccard_index(own_profile.words, profile.words),
            _compute_jaccard_index(own_profile.tools, profile.tools),
        )

    def _compute_unprofiled_score(
        self, db: Connection, name: str, records: dict[str, AgentRecord]
    ) -> tuple[float, ...] | None:
        """Score an agent stored in format 4, which has no profile, by its name hash and the tools its runs used."""
        is_unchanged = self.name in records and not records[self.name].created
        if not _GENERATED_NAME.fullmatch(name) or (is_unchanged and agents.has_older_run(db, self.name, name)):
            return None
        subsets = ([tool for tool in self._tools if tool != added] for added in self._tools)
        if any(_generate_name(tools, self._instructions) == name for tools in subsets):
            return 1, not is_unchanged
        used_tools = agents.list_used_tools(db, name)
        prefixes = tuple(f"{source}_" for source in self._tools)  # an MCP server's tools start with its name
        has_tools = all(tool in self._tools or tool.startswith(prefixes) for tool in used_tools)
        is_only_candidate = not is_unchanged and sum(not record.created for record in records.values()) == 1
        return (0, not is_unchanged) if has_tools and (used_tools or is_only_candidate) else None


def _load_profile(record: AgentRecord) -> Profile | None:
    stored = record.details.get("profile")
    return Profile(stored["site"], frozenset(stored["tools"]), frozenset(stored["words"])) if stored else None


def _has_live_owner(db: Connection, row: Row) -> bool:
    return row.owner is not None and db.is_alive(row.owner)


def get_definition_source(frame: FrameType) -> str:
    """Return the `site` of an agent that `frame` constructs."""
    code = frame.f_code
    if code.co_qualname == "Agent.from_config":
        return f"{CONFIG_SOURCE_PREFIX}{frame.f_locals['path'] and os.path.abspath(frame.f_locals['path'])}"
    return f"{code.co_filename}:{code.co_qualname}"
