"""Converts requests and decisions to and from the Agent Chat UI format, and parses text input from Studio."""

from typing import Any

from quiesce import events as ev
from quiesce.errors import DecisionError

_APPROVE_WORDS = ("yes", "y", "true", "ok", "approve", "approved", "accept", "是", "好", "同意", "批准", "确认")
_DENY_WORDS = ("no", "n", "false", "deny", "reject", "否", "不", "拒绝")
_FORMAT_HINT = (
    'Resume with yes, no, or {"decisions": [{"type": "approve"}]}; the types are approve, edit, reject, respond.'
)


def build_interrupt_value(requests: list[ev.Request], error_message: str) -> dict[str, Any]:
    allowed_decisions = {
        "approval": ["approve", "edit", "reject"],
        "question": ["respond", "reject"],
        "retry": ["approve", "reject"],
    }
    return {
        "action_requests": [
            {
                "id": request.id,
                "name": request.tool,
                "args": request.args,
                "description": f"{error_message} {request.why}".strip(),
            }
            | ({"kind": request.kind} if request.kind == "retry" else {})
            | ({"scope": request.scope} if request.scope else {})
            for request in requests
        ],
        "review_configs": [
            {"action_name": request.tool, "allowed_decisions": allowed_decisions.get(request.kind, [])}
            for request in requests
        ],
    }


def is_cancel(response: Any) -> bool:
    return isinstance(response, dict) and response.get("cancel") is True


def parse_decisions(response: Any, requests: list[ev.Request]) -> list[ev.Decision]:
    """Parse the decisions in the resume value `response`. Raise `DecisionError` if it is invalid or ambiguous."""
    if isinstance(response, str | int | float):
        return _parse_text_decisions(str(response), requests)
    items = response.get("decisions", [response]) if isinstance(response, dict) else response
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise DecisionError(_FORMAT_HINT)
    if len(items) > len(requests):
        raise DecisionError(f"There are {len(items)} decisions for {len(requests)} requests.")
    requests_by_id = {request.id: request for request in requests}
    for item in items:
        if "id" in item and str(item["id"]) not in requests_by_id:
            raise DecisionError(f"Request {item['id']} does not wait for a decision.")
    return [
        _parse_decision(item, requests_by_id[item["id"]] if "id" in item else requests[index])
        for index, item in enumerate(items)
    ]


def _parse_text_decisions(text: str, requests: list[ev.Request]) -> list[ev.Decision]:
    approvals = [request for request in requests if request.kind in ("approval", "retry")]
    word = text.strip().strip("\"'.!。！").lower()
    if not approvals:
        return [ev.Decision(requests[0].id, "reply", message=text)]
    if word not in (*_APPROVE_WORDS, *_DENY_WORDS):
        raise DecisionError(_FORMAT_HINT)
    return [ev.Decision(request.id, "approve" if word in _APPROVE_WORDS else "deny") for request in approvals]


def _parse_decision(item: dict[str, Any], request: ev.Request) -> ev.Decision:
    match item:
        case {"type": "approve"}:
            return ev.Decision(request.id, "approve", always=item.get("always") is True)
        case {"type": "edit", "edited_action": {"args": dict() as args} as action}:
            if action.get("name", request.tool) != request.tool:
                raise DecisionError(f"edited_action.name must be {request.tool!r}: an edit can't change the tool.")
            return ev.Decision(request.id, "edit", args)
        case {"type": "reject"}:
            return ev.Decision(request.id, "deny", message=str(item.get("message") or "") or None)
        case {"type": "respond", "message": str() as message}:
            return ev.Decision(request.id, "reply", message=message)
    raise DecisionError(_FORMAT_HINT)
