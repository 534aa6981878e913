"""Control tools, with which the model manages its own run. A user tool with the same name overrides one."""

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel

from quiesce import events as ev
from quiesce.context import result_paging, view
from quiesce.context.tool_search import ToolIndex
from quiesce.errors import ToolError
from quiesce.models.action_prompt import PLAN_TOOL
from quiesce.policies import progress
from quiesce.policies.cycles import NO_LOOP
from quiesce.redaction import filters
from quiesce.runtime.calls import taint
from quiesce.runtime.calls.approval import PlannedCall
from quiesce.runtime.calls.messages import HASH_KEY
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Resources, Session
from quiesce.tools import arguments
from quiesce.tools.definition import Tool
from quiesce.tools.signature import get_json_schema
from quiesce.utils.text import suggest_name, truncate

FINAL_ANSWER = "final_answer"
FOUND_TOOL_COUNT = 10
_NO_TOOL_NAMES = ("", "none", "null", "answer", FINAL_ANSWER)

type ControlResult = tuple[str, Any]  # the text for the model, and the artifact for `Progress`


class Step(BaseModel):
    step: str
    tool: str = ""
    done: bool = False


def update_plan(session: Session, state: MessageState, steps: list[Step]) -> ControlResult:
    """Set or revise the plan of a task of several steps, beside your next call. Name each step's tool."""
    tools, disabled_tools = session.tools, progress.get_progress(session, state).disabled_tools
    plan = [
        ev.Step(
            step.step,
            "" if step.tool.lower() in _NO_TOOL_NAMES or step.tool in _CONTROL_TOOLS.keys() - tools else step.tool,
            step.done,
        )
        for step in steps
    ]
    for step in plan:
        if step.tool and not step.done and (step.tool not in tools or step.tool in disabled_tools):
            raise ToolError(
                f"No tool {step.tool!r} is there for the step {step.step!r}. {suggest_name(step.tool, tools)} "
                "Plan another way, or tell the user what can't be done, before you start."
            )
    return "Noted. A step is ticked off when its tool succeeds.", [asdict(step) for step in plan]


def give_up(session: Session, state: MessageState, reason: str) -> ControlResult:
    """Stop, and roll back, when the task can't be done. Tell the user why."""
    reason = " ".join(filters.apply_filters(session.config.filters, reason).split())
    session.control.stop("failed", f"The model gave up: {truncate(reason, 2000)}", explain=True)
    return "The run ends here.", None


def read_result(session: Session, state: MessageState, id: str = "", query: str = "", offset: int = 0) -> ControlResult:
    """Read more of a shortened or folded result by its id, or search results for a text."""
    return result_paging.read_result_page(session, state, id, query, offset), None


def find_tools(session: Session, state: MessageState, query: str) -> ControlResult:
    """More tools exist than are listed. Search them by what they do, in the language of their descriptions."""
    names, tools = (
        _get_tool_index(session.resources).find_tools(query, FOUND_TOOL_COUNT),
        session.resources.tools.by_name,
    )
    listing = "\n".join(f"{name}: {truncate(tools[name].description, 200)}" for name in names)
    return f"You can now call:\n{listing}" if names else "No tool matches. Try other words.", names


_HANDLERS: list[Callable[..., ControlResult]] = [update_plan, give_up, read_result, find_tools]
_CONTROL_TOOLS: dict[str, Tool[..., ControlResult]] = {
    handler.__name__: Tool(functools.partial(handler, None, None)) for handler in _HANDLERS
}


def _get_tool_index(resources: Resources) -> ToolIndex:
    if ToolIndex not in resources.tools.memos:
        resources.tools.memos[ToolIndex] = ToolIndex(
            [tool.spec["function"] for tool in resources.tools.by_name.values()]
        )
    index: ToolIndex = resources.tools.memos[ToolIndex]
    return index


def is_control_tool(session: Session, name: str) -> bool:
    is_builtin = name in _CONTROL_TOOLS or (name == FINAL_ANSWER and session.config.output is not None)
    return is_builtin and name not in session.tools


def run_control_tool(session: Session, state: MessageState, call: PlannedCall) -> ev.ToolReturn:
    try:
        if call.error or call.name == FINAL_ANSWER:
            raise ToolError(call.error or f"Call {FINAL_ANSWER} alone, once all other calls have their results.")
        control_tool = _CONTROL_TOOLS[call.name]
        values = control_tool.validate(arguments.normalize_arguments(call.args, control_tool.schema))
        handler = next(candidate for candidate in _HANDLERS if candidate.__name__ == call.name)
        text, artifact = handler(session, state, **values)
        tags = taint.DATA if handler in (read_result, find_tools) else ""
        if handler is read_result:
            tags += result_paging.get_result_taint(session, state, values["id"])
        return ev.ToolReturn(call.id, call.name, "ok", text, artifact=artifact, marks=tags)
    except ToolError as error:
        return ev.ToolReturn(call.id, call.name, "error", message=str(error))


class _InitialToolSelection:
    """The tools offered at the start of a run: all, or above `max_tools` those matching the goal and recent turns."""

    def __init__(self, session: Session) -> None:
        resources = session.resources
        self.names = list(resources.tools.by_name)
        self.is_partial = len(self.names) > resources.config.context.max_tools
        if self.is_partial:
            recent = view.build_view(session, session.conversation.snapshot).recent
            recent_tool_names = [message.name for message in recent if message.type == "tool"][-FOUND_TOOL_COUNT:]
            recent_user_text = " ".join([str(message.text) for message in recent if message.type == "human"][-3:])
            always_included = [
                name for name, tool in resources.tools.by_name.items() if tool.asks_user or tool.run_on_session
            ]
            matches = (
                _get_tool_index(resources).find_tools(session.ledger.goal.text, FOUND_TOOL_COUNT),
                _get_tool_index(resources).find_tools(recent_user_text, FOUND_TOOL_COUNT // 2),
            )
            self.names = [*matches[0], *matches[1], *filter(None, recent_tool_names), *always_included]


def list_tool_specs(
    session: Session, state: MessageState, context_view: view.ContextView, *, brief: bool
) -> list[dict[str, Any]]:
    """Return the tool schemas to send. With `brief`, for small models, a control tool is included only when needed."""
    resources, run_progress, selection = (
        session.resources,
        progress.get_progress(session, state),
        session.memoize(_InitialToolSelection),
    )
    names = dict.fromkeys([*selection.names, *run_progress.used_tools] if selection.is_partial else selection.names)
    has_truncated_results = context_view.summary is not None or (
        brief and any(HASH_KEY in message.response_metadata for message in context_view.recent)
    )
    has_tools = bool(resources.tools.by_name)
    enabled_controls = {
        PLAN_TOOL: has_tools,
        "give_up": has_tools and (not brief or run_progress.verdict > NO_LOOP),
        "read_result": has_truncated_results or bool(session.ledger.workers) or (has_tools and not brief),
        "find_tools": selection.is_partial,
    }
    tools = [resources.tools.by_name[name] for name in names if name in resources.tools.by_name]
    tools += [
        _CONTROL_TOOLS[name]
        for name, is_enabled in enabled_controls.items()
        if is_enabled and name not in resources.tools.by_name
    ]
    specs = [tool.spec for tool in tools if tool.name not in run_progress.disabled_tools]
    if resources.config.output:
        final_answer_spec = {
            "name": FINAL_ANSWER,
            "description": "Give the final answer.",
            "parameters": get_output_schema(resources.config.output),
        }
        specs.append({"type": "function", "function": final_answer_spec})
    return specs


get_output_schema = functools.lru_cache(maxsize=64)(get_json_schema)
