"""What stands between a model's call and the tool: cleaning, secrets, validation and a person's decision."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import AIMessage

from quiesce import events as ev
from quiesce.errors import DecisionError, ToolError, describe_error
from quiesce.models.replies import BROKEN_CALLS_KEY
from quiesce.redaction.vault import ANYWHERE, TYPED, get_host_origin
from quiesce.runtime.calls import taint
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session
from quiesce.tools import arguments
from quiesce.tools.definition import Tool
from quiesce.utils.text import suggest_name


@dataclass(frozen=True)
class PlannedCall:
    """A call that the model made. Its `id` is ours, since providers repeat theirs."""

    id: str
    name: str
    args: dict[str, Any]
    provider_id: str = ""
    error: str | None = None


@dataclass(frozen=True)
class ValidatedCall:
    """A call that is fit to run."""

    tool: Tool[..., Any]
    args: dict[str, Any]  # plain, with placeholders: what people and the ledger see
    values: dict[str, Any]  # typed, with secrets: what the tool gets
    origin: str | None


def parse_calls(message: AIMessage, run_id: str, step: int) -> list[PlannedCall]:
    broken = message.response_metadata.get(BROKEN_CALLS_KEY, {})
    calls = []
    for index, call in enumerate(message.tool_calls):
        identity = json.dumps([run_id, step, index, call["name"], call["args"]], sort_keys=True)
        our_id = hashlib.sha256(identity.encode()).hexdigest()[:20]
        calls.append(PlannedCall(our_id, call["name"], call["args"], call["id"] or "", broken.get(str(index))))
    return calls


def redact_arguments(session: Session, name: str, args: dict[str, Any]) -> dict[str, Any]:
    """Hide the secrets in arguments that a model or a person wrote out."""
    vault, literal = session.vault, []
    sealed: dict[str, Any] = vault.redact_data(args, ANYWHERE)

    def keep(text: str, secret: bool) -> str:
        if secret and text and "[[secret:" not in text:
            literal.append(text)
            return vault.store_secret(text, TYPED)
        return text

    if (tool := session.find_tool(name)) and tool.takes_secrets:
        cleaned = arguments.normalize_arguments(sealed, tool.schema, keep)
        return dict(vault.redact_data(cleaned, ANYWHERE)) if literal else sealed
    return sealed


def resolve_arguments(
    session: Session, tool: Tool[..., Any], args: dict[str, Any], origin: str | None
) -> dict[str, Any]:
    """Values for a tool. Placeholders open only for a secret parameter or for their own `origin`."""

    def reveal(text: str, secret: bool) -> str:
        return session.vault.reveal(text, lambda origins: secret or origin == ANYWHERE or origin in origins)

    defaults = arguments.get_defaults(tool.schema)
    given = arguments.normalize_arguments(args, tool.schema, reveal)
    # A default is left to the tool, since one such as `limit: int = None` would not pass validation.
    return tool.validate({k: v for k, v in given.items() if k not in defaults or defaults[k] != v})


def validate_call(
    session: Session, name: str, args: dict[str, Any], tool: Tool[..., Any] | None = None
) -> ValidatedCall:
    """Raises `ToolError`, with advice for whoever made the call."""
    tool = tool or session.tools.get(name)
    if tool is None:
        names = list(session.tools)
        advice = f"The tools are: {', '.join(names) or 'none'}." if len(names) <= 30 else suggest_name(name, names)
        raise ToolError(" ".join([f"There is no tool {name!r}.", advice, *session.resources.tools.missing.values()]))
    try:
        args = arguments.normalize_arguments(args, tool.schema)
        url = args.get("url")
        origin = tool.origin(args) if tool.origin else get_host_origin(url) if isinstance(url, str) else None
        return ValidatedCall(tool, args, resolve_arguments(session, tool, args, origin), origin)
    except ToolError:
        raise
    except Exception as error:  # from the tool's own validators
        raise ToolError(f"Invalid arguments. {describe_error(error)}") from None


def get_decided_args(session: Session, call: PlannedCall) -> dict[str, Any]:
    """The arguments as a person saw or edited them, if one was asked."""
    if decision := session.ledger.get_decision(call.id):
        return decision.args if decision.args is not None else session.ledger.requests[call.id].args
    return call.args


def find_uncertain_duplicate(session: Session, name: str, args: dict[str, Any]) -> ev.ToolCall | None:
    """The same call, if it may or may not have taken effect before. A failure since then does not settle that."""
    ledger = session.root.ledger
    for entry in reversed(ledger.entries.values()) if ledger.uncertain_calls else ():
        a_siblings = entry.returned is None and entry.call.id not in session.ledger.entries  # and still in flight
        if entry.call.tool == name and entry.outcome != "error" and entry.call.args == args and not a_siblings:
            return entry.call if entry.call.effects and entry.outcome == "unknown" else None
    return None


async def _confirms(session: Session, state: MessageState, call: PlannedCall, ready: ValidatedCall) -> str | None:
    """Why the tool itself wants a person's approval."""
    verdict: Any = ready.tool.confirm
    if callable(verdict):
        scope = session.tasks.create_scope(f"confirm-{call.id}", ready.tool)
        test = ready.tool.bind_confirm(
            session.create_call(call.id, ready.values), taint.get_taint_state(session, state).has_untrusted_text
        )
        verdict, error = await scope.run(test, is_async=False, seconds=ready.tool.timeout)
        if isinstance(error, ToolError):
            raise error
        if error is not None:
            verdict = f"The tool's confirm test failed: {describe_error(error)}"
    if not verdict:
        return None
    return session.vault.redact(verdict) if isinstance(verdict, str) else "This tool asks before it runs."


async def _why_ask(
    session: Session, state: MessageState, call: PlannedCall, ready: ValidatedCall
) -> tuple[str, str] | None:
    """The reason, and the scope that a person could allow so as not to be asked again."""
    tool, thread = ready.tool, taint.get_taint_state(session, state)
    if tool.asks_user:
        return str(ready.args["question"]), ""
    if not tool.idempotent and find_uncertain_duplicate(session, call.name, ready.args):
        if not session.root.control.can_pause:
            raise ToolError("Not run: the same call may have taken effect already, and nobody can approve a repeat.")
        return "The same call was made before, and may have taken effect. This could repeat it.", ""
    scope = "" if tool.commits else f"tool {tool.name}"
    why = (
        None if thread.is_allowed(scope) else await _confirms(session, state, call, ready) or thread.check_effect(tool)
    )
    address = await thread.check_addresses(tool, ready.args)
    if why and address:
        return f"{why} {address[0]}", ""
    return (why, scope) if why else address


async def needs_decision(session: Session, state: MessageState, call: PlannedCall, *, ask: bool = False) -> bool:
    """Whether the call must wait for a decision. With `ask`, record the request."""
    ledger = session.ledger
    if call.id in ledger.requests:
        return ledger.get_decision(call.id) is None
    if call.error or call.id in session.tasks.cleared_calls or call.id in ledger.returns or call.id in ledger.entries:
        return False
    tool = session.tools.get(call.name)
    if tool and not (
        tool.confirm
        or tool.asks_user
        or session.root.ledger.uncertain_calls
        or taint.get_taint_state(session, state).may_require_approval(tool)
    ):
        return False
    try:
        ready = validate_call(session, call.name, call.args)
    except ToolError:
        return False  # it will be refused, so nobody is asked
    try:
        why = await _why_ask(session, state, call, ready)
    except ToolError as error:  # its confirm test has found that it can't work, or it could repeat an effect
        session.journal.record(ev.ToolReturn(call.id, call.name, "error", message=session.vault.redact(str(error))))
        return False
    if why is None:
        session.tasks.cleared_calls.add(call.id)
    elif ask and session.control.stopping is None:
        kind: Any = "question" if ready.tool.asks_user else "approval"
        session.journal.record(ev.Request(session.get_next_request_id(), call.id, call.name, ready.args, kind, *why))
    return why is not None


def record_decisions(session: Session, decisions: list[ev.Decision]) -> None:
    """Record all of these decisions, or raise `DecisionError` and record none."""
    pending = {request.id: request for request in session.ledger.pending}
    checked = [_checked(session, pending.pop(each.id, None), each) for each in decisions]
    scopes = {each.scope for each in session.ledger.pending if any(d.always and d.id == each.id for d in checked)}
    covered = [pending.pop(id) for id, each in list(pending.items()) if each.scope in scopes]
    checked += [ev.Decision(each.id, "approve", worker=each.worker) for each in covered]
    session.journal.record(*checked, *([] if pending else [ev.StatusChange("executing")]))


def receive_message(session: Session, message_id: str, text: str) -> None:
    """Add a user's message to a run that waits. It declines the pending approvals, and retries the model."""
    session.conversation.append_user_message(message_id, text)
    reason = "They sent a new message instead of deciding."
    decisions = [
        ev.Decision(request.id, "deny", message=reason)
        if request.kind == "approval"
        else ev.Decision(request.id, "approve")
        for request in session.ledger.pending
        if request.kind in ("approval", "retry")
    ]
    if decisions:
        record_decisions(session, decisions)


def _checked(session: Session, request: ev.Request | None, decision: ev.Decision) -> ev.Decision:
    if request is None:
        raise DecisionError(f"Request {decision.id} does not wait for a decision.")
    if request.kind == "question" and decision.verdict in ("approve", "edit"):
        raise DecisionError(f"Request {request.id} is a question. Reply to it, or deny it.")
    if request.kind == "limit" and decision.verdict not in ("approve", "deny"):
        raise DecisionError(f"Request {request.id} offers to raise a limit. Approve or deny it.")
    if request.kind == "retry" and decision.verdict not in ("approve", "deny"):
        raise DecisionError(f"Request {request.id} offers to call the model again. Approve or deny it.")
    if decision.always and not request.scope:
        raise DecisionError(f"Request {request.id} is of a kind that is asked every time. Approve just this one.")
    args = None
    if decision.args is not None:
        if (tool := session.find_tool(request.tool)) is None:
            raise DecisionError(f"{request.tool} can't be reached, so the edit can't be checked. Try again later.")
        schema = tool.schema
        if schema.get("additionalProperties", False) is False:
            for name in decision.args.keys() - schema["properties"].keys():
                raise DecisionError(
                    f"{request.tool} has no argument {name!r}. {suggest_name(name, schema['properties'])}"
                )
        try:
            args = validate_call(
                session, request.tool, redact_arguments(session, request.tool, decision.args), tool
            ).args
        except ToolError as error:
            raise DecisionError(f"The edit does not fit {request.tool}. {session.vault.redact(str(error))}") from None
    return replace(
        decision, worker=request.worker, args=args, message=decision.message and session.vault.redact(decision.message)
    )
