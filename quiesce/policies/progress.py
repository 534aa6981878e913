"""Run progress, derived only from the messages, so that it is identical after a pause or a crash."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from quiesce import events as ev
from quiesce.context.prompt import FEEDBACK_KEY
from quiesce.models.action_prompt import PLAN_TOOL
from quiesce.policies.cycles import DISABLE_TOOLS, END, HINT, NO_LOOP, CycleDetector
from quiesce.runtime.calls.messages import DENIED_KEY, HASH_KEY, SKIPPED_KEY
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session

INITIAL_STEP_BUDGET = 10

type CallKey = tuple[str, str]


def get_call_key(name: str, args: dict[str, Any]) -> CallKey:
    return name, json.dumps(args, sort_keys=True)


class Progress:
    def __init__(self, session: Session) -> None:
        self._tools = session.tools
        ids = [message.id for message in session.conversation.snapshot["messages"]]
        self.start_index = ids.index(session.ledger.goal.id) if session.ledger.goal.id in ids else len(ids) - 1
        self._next_index = self.start_index
        self.progress_count = 0  # number of rounds that made progress
        self.max_plan_length = 0
        self.has_problems = False
        self.last_round_succeeded = True
        self.used_tools: dict[str, None] = {}  # tools called, planned or found, in order
        self.poll_counts: Counter[CallKey] = Counter()
        self.plan: list[ev.Step] = []
        self.failures: dict[str, None] = {}  # ordered set of the tools whose last call failed
        self._reset_loop_state()

    def _reset_loop_state(self) -> None:
        """Reset denials, disabled tools and cycle state, because a new user message can justify repeating any call."""
        self.is_plan_current = False
        self.denied: set[CallKey] = set()
        self.disabled_tools: set[str] = set()
        self.verdict = NO_LOOP  # for the last round
        self.repeating_tools: list[str] = []  # the tools that `verdict` applies to
        self.feedback: list[str] = []
        self._cycle_detector = CycleDetector()
        self._round_tool_names: list[list[str]] = []
        # (call, result) -> the number of distinct effects at its last occurrence
        self._effect_count_by_fingerprint: dict[tuple[CallKey, str], int] = {}
        self._effect_count = 0

    @property
    def budget(self) -> int:
        return INITIAL_STEP_BUDGET + self.max_plan_length + self.progress_count

    @property
    def denied_tools(self) -> list[str]:
        return sorted({name for name, _ in self.denied})

    @property
    def open_steps(self) -> list[ev.Step]:
        return [step for step in self.plan if step.tool and not step.done]

    def process_messages(self, messages: Sequence[BaseMessage]) -> Progress:
        while self._next_index < len(messages):
            message, call_count = messages[self._next_index], 0
            if isinstance(message, AIMessage) and (call_count := len(message.tool_calls)):
                results = messages[self._next_index + 1 : self._next_index + 1 + call_count]
                if len(results) < call_count:
                    break
                self._process_round(
                    [
                        (call, result)
                        for call, result in zip(message.tool_calls, results, strict=True)
                        if isinstance(result, ToolMessage)
                    ]
                )
            elif message.type == "human":
                self._reset_loop_state()
            elif FEEDBACK_KEY in message.response_metadata:
                self.feedback.append(message.response_metadata[FEEDBACK_KEY])
            elif self._next_index == len(messages) - 1:  # an answer that the review may still reject
                break
            self._next_index += 1 + call_count
        return self

    def _process_round(self, pairs: list[tuple[Any, ToolMessage]]) -> None:
        self.last_round_succeeded = True
        calls = [
            self._classify_call(call, result) for call, result in pairs if SKIPPED_KEY not in result.response_metadata
        ]
        # Restating the plan together with another call is not a repetition.
        calls = [entry for entry in calls if entry[0][0][0] != PLAN_TOOL] or calls
        kinds, names = {kind for _, kind in calls}, [fingerprint[0][0] for fingerprint, _ in calls]
        self.progress_count += bool(kinds & {"progress", "poll", "reread", "reapplied effect"})
        self._round_tool_names.append(names)
        self.verdict, period = self._cycle_detector.add_round(
            frozenset(fingerprint for fingerprint, _ in calls) if "poll" not in kinds else object()
        )
        if names and self.disabled_tools.issuperset(names):
            self.verdict, period = END, max(1, period)
        elif self.verdict == HINT and kinds == {"reread"}:
            self.verdict = NO_LOOP
        elif self.verdict == NO_LOOP and "repeated effect" in kinds:  # even if another result in the round changed
            self.verdict, period = HINT, 1
        self.repeating_tools = list(
            dict.fromkeys(
                name
                for round_names in self._round_tool_names[len(self._round_tool_names) - period :]
                for name in round_names
            )
        )
        self.has_problems |= self.verdict > NO_LOOP
        self.disabled_tools |= set(self.repeating_tools) if self.verdict >= DISABLE_TOOLS else set()

    def _classify_call(self, call: Any, result: ToolMessage) -> tuple[tuple[CallKey, str], str]:
        """Return the fingerprint of `call` and `result`, and its classification relative to earlier calls."""
        name, key, succeeded = call["name"], get_call_key(call["name"], call["args"]), result.status == "success"
        tool, denied = self._tools.get(name), DENIED_KEY in result.response_metadata or key in self.denied
        self.denied |= {key} if denied else set()
        self._record_result(name, result, denied=denied)
        fingerprint = key, "denied" if denied else result.response_metadata.get(HASH_KEY) or str(result.text)
        previous_effect_count, is_effect = (
            self._effect_count_by_fingerprint.get(fingerprint),
            succeeded and tool is not None and not tool.read_only,
        )
        self._effect_count += is_effect and previous_effect_count is None
        self._effect_count_by_fingerprint[fingerprint] = self._effect_count
        if previous_effect_count is None:
            return fingerprint, "progress" if succeeded and (tool is not None or name != PLAN_TOOL) else "new"
        if succeeded and tool and tool.poll:
            self.poll_counts[key] += 1
            return fingerprint, "poll"
        if previous_effect_count < self._effect_count and succeeded:
            return fingerprint, "reapplied effect" if is_effect else "reread"
        return fingerprint, "repeated effect" if is_effect else "repeat"

    def _record_result(self, name: str, result: ToolMessage, *, denied: bool) -> None:
        self.used_tools[name] = None
        if result.status != "success":
            self.last_round_succeeded, self.has_problems = False, self.has_problems or not denied
            if name in self._tools:
                self.failures[name] = None
        elif name in self._tools:
            self.failures.pop(name, None)
            if open_indexes := [index for index, step in enumerate(self.plan) if step.tool == name and not step.done]:
                self.plan = [
                    replace(step, done=True) if index == open_indexes[0] else step
                    for index, step in enumerate(self.plan)
                ]
        elif name == PLAN_TOOL:
            self.plan = [ev.Step(**step) for step in result.artifact]
            self.is_plan_current = True
            self.max_plan_length = max(self.max_plan_length, len(self.plan))
            self.used_tools.update(dict.fromkeys(step.tool for step in self.plan))
        elif name == "find_tools":
            self.used_tools.update(dict.fromkeys(result.artifact))


def get_progress(session: Session, state: MessageState) -> Progress:
    return session.memoize(Progress).process_messages(state["messages"])
