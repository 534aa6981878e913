"""The prompt and the schema for JSON actions.

A small model ignores the rest of a request after the first tool result, and hallucinates steps in a free-form plan. The
plan therefore only maps each verbatim clause of the request to a tool, and the next clause is appended to each result.
"""

import json
import re
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from quiesce.events import Step

PLAN_TOOL = "update_plan"
FEEDBACK_PREFIX = "[A check of your answer, not from the user]"
MAX_CLAUSES, MAX_GOAL_CHARS = 8, 600

_RULES = """Reply with one JSON object and nothing else.
Start each request with a "plan" that names the tool for each of its parts, or "none" if a part needs no tool.
To use a tool: {"tool": "<name>", "args": {...}}
To talk: {"answer": "<text>"}
"""
# The example tools are fictional, so the examples show the format without a bias toward any real tool.
_EXAMPLES = """
Examples, with other tools:
User: Hi there!
{"plan": {"Hi there!": "none"}, "answer": "Hello! How can I help?"}
User: When does the next ferry leave Oslo?
{"plan": {"When does the next ferry leave Oslo?": "timetable"}, "tool": "timetable", "args": {"port": "Oslo"}}
Result of timetable: 14:05
{"answer": "The next ferry leaves Oslo at 14:05."}
User: Who wrote Hamlet?
{"plan": {"Who wrote Hamlet?": "none"}, "answer": "Shakespeare wrote Hamlet."}
User: Identify this tune, add it to my playlist and raise the volume to 7. It is lovely.
{"plan": {"Identify this tune": "identify", "add it to my playlist": "add_song", "raise the volume to 7": "volume", "It is lovely": "none"}, "tool": "identify", "args": {}}
Result of identify: Blue Train
{"tool": "add_song", "args": {"title": "Blue Train"}}
Result of add_song: Done.
{"tool": "volume", "args": {"level": 7}}
Result of volume: Error: The speaker is offline.
{"answer": "I added Blue Train to your playlist, but could not raise the volume: the speaker is offline."}

Your tools:
"""
_QUOTED = r""""[^"]*"|“[^”]*”|「[^」]*」|`[^`]*`|\([^()]*\)"""
_SEPARATOR = r"[.!?;,]\s+(?:and\s+)?(?:then\s+)?|\s+(?:and then|and|then)\s+|[。！？；，\n]+\s*(?:然后|并且|并|再)?|然后|(?<!合)并且?"
_QUOTED_OR_SEPARATOR = re.compile(f"{_QUOTED}|(?P<separator>{_SEPARATOR})", re.I)
_CONDITION = re.compile(
    r"\b(?:if|unless|otherwise|else|when|only|not|never)\b|n['’]t\b|如果|要是|若|否则|除非|不|别", re.I
)


def split_clauses(goal: str) -> list[str]:
    """Split a short `goal` into clauses. A single word or number is merged into the preceding clause."""
    starts, ends = [0], []
    separators = (
        [match for match in _QUOTED_OR_SEPARATOR.finditer(goal) if match["separator"]]
        if len(goal) <= MAX_GOAL_CHARS
        else []
    )
    for separator, clause_end in zip(
        separators, [*(match.start() for match in separators[1:]), len(goal)], strict=False
    ):
        clause = goal[separator.end() : clause_end]
        if len(re.findall(r"[A-Za-z]+|[\u3400-\u9fff]", clause)) > 1:
            ends.append(separator.start())
            starts.append(separator.end())
    clauses = [goal[start:end].strip(" .。") for start, end in zip(starts, [*ends, len(goal)], strict=True)]
    clauses = list(dict.fromkeys(filter(None, clauses)))
    return clauses if 0 < len(clauses) <= MAX_CLAUSES and len(goal) <= MAX_GOAL_CHARS else ["the request"]


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_signature(function: dict[str, Any]) -> str:
    schema = function["parameters"]
    parameters = [
        f"{name}: {property_schema['type'] if list(property_schema) == ['type'] else dump_json(property_schema)}"
        for name, property_schema in schema.get("properties", {}).items()
    ]
    definitions = f" $defs: {dump_json(schema['$defs'])}" if "$defs" in schema else ""
    return f"- {function['name']}({', '.join(parameters)}): {function.get('description', '')}{definitions}"


def _convert_history(messages: list[BaseMessage]) -> list[BaseMessage]:
    turns: list[BaseMessage] = []
    calls: dict[str | None, Any] = {}
    plan: dict[str, Any] = {}
    for message in messages:
        if isinstance(message, AIMessage):
            calls = {call["id"]: call for call in message.tool_calls}
            turns += [] if calls else [AIMessage(dump_json({"answer": message.text}))]
        elif isinstance(message, ToolMessage):
            call = calls.pop(message.tool_call_id)
            if call["name"] == PLAN_TOOL and (calls or message.artifact):
                plan = {"plan": {step["step"]: step["tool"] or "none" for step in message.artifact or ()}}
                continue
            turns.append(AIMessage(dump_json({**plan, "tool": call["name"], "args": call["args"]})))
            turns.append(HumanMessage(f"Result of {call['name']}: {message.text}"))
            plan = {}
        elif not isinstance(message, SystemMessage):
            turns.append(message)
    return turns


def create_object_schema(**properties: Any) -> dict[str, Any]:
    """Return the JSON schema of an object that requires all `properties` and allows no others."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _build_action_schema(
    functions: list[dict[str, Any]], clauses: list[str], *, may_answer: bool = True
) -> dict[str, Any]:
    choice = {"enum": [*(function["name"] for function in functions), "none"]}
    tool_plan, answer_plan = (
        {"plan": create_object_schema(**dict.fromkeys(clauses, step_schema))} if clauses else {}
        for step_schema in (choice, {"const": "none"})
    )
    options = [create_object_schema(**answer_plan, answer={"type": "string"})] if may_answer else []
    for function in functions:
        # `$ref` pointers are relative to the root schema, in which the tool's schema is now nested.
        text = json.dumps(function["parameters"])
        args = json.loads(text.replace('"$ref": "#', f'"$ref": "#/anyOf/{len(options)}/properties/args'))
        options.append(
            create_object_schema(
                **tool_plan, tool={"const": function["name"]}, args={"additionalProperties": False, **args}
            )
        )
    return {"anyOf": options}


def build_action_prompt(
    messages: list[BaseMessage], tools: list[dict[str, Any]], plan: list[Step]
) -> tuple[list[BaseMessage], dict[str, Any]]:
    functions = [tool["function"] for tool in tools if tool["function"]["name"] != PLAN_TOOL]
    system = "".join(f"{message.text}\n\n" for message in messages if isinstance(message, SystemMessage))
    turns = [
        SystemMessage(system + _RULES + _EXAMPLES + "\n".join(map(_format_signature, functions))),
        *_convert_history(messages),
    ]
    goal = next(str(message.text) for message in reversed(messages) if isinstance(message, HumanMessage))
    if not isinstance(messages[-1], ToolMessage):
        return turns, _build_action_schema(functions, [] if goal.startswith(FEEDBACK_PREFIX) else split_clauses(goal))
    may_answer = True
    if pending_steps := [step for step in plan if step.tool and not step.done]:
        instruction = f"Next, use {pending_steps[0].tool}: {pending_steps[0].step}"
        # If an answer is allowed, a small model claims to have done the step. A conditional goal must allow one.
        if not _CONDITION.search(goal) and (
            allowed_functions := [f for f in functions if f["name"] in (pending_steps[0].tool, "ask_user")]
        ):
            functions, may_answer = allowed_functions, False
    elif plan:
        instruction = "All is done. Tell the user what you did and found."
    else:
        instruction = "Tell the user the result, unless the request needs another tool."
    return [*turns[:-1], HumanMessage(f"{turns[-1].text}\n\n{instruction}")], _build_action_schema(
        functions, [], may_answer=may_answer
    )
