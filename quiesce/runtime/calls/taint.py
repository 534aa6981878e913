"""Taint tracking: the data that a thread has read determines which of its calls require approval.

The checks do not depend on the model. Taint tags are stored in the metadata of result messages, so they persist as
long as the text does, in Quiesce's store or in a host's.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from langchain_core.messages import BaseMessage

from quiesce import events as ev
from quiesce.checkpoints.ledger import Ledger
from quiesce.checkpoints.tree import is_within
from quiesce.runtime.conversation import MessageState
from quiesce.runtime.session import Session
from quiesce.tools.definition import Tool
from quiesce.utils.http import SCHEME, parse_url

TAINT_TAGS_KEY, ALLOWED_KEY = "quiesce_trust", "quiesce_allowed"  # in a result's `response_metadata`

DATA = "d"  # text from a tool, not from Quiesce or the user
UNTRUSTED = "o"  # untrusted: a third party may have written it
PRIVATE = "p"
LINKS = "l"  # its URLs count as supplied. Errors lack this tag, since they may echo the model's input.
UNAPPROVED_EFFECT = "w"  # the call had side effects and ran without approval
_HOST_RESULT_TAGS = DATA + UNTRUSTED + PRIVATE + LINKS  # the tags of a result that a host added to the thread


def compute_tags(tool: Tool[..., Any], *, public: bool, ok: bool) -> str:
    """Return the taint tags of a result. A public tool with side effects only echoes its input, so has no `LINKS`."""
    return DATA + UNTRUSTED * tool.untrusted + PRIVATE * (not public) + LINKS * (ok and (tool.read_only or not public))


def build_result_metadata(ledger: Ledger, returned: ev.ToolReturn) -> dict[str, Any]:
    """Return the taint metadata of a result. For `delegate`, include the workers' tags and allowed scopes."""
    call_ids, tags = [returned.id], set(returned.marks)
    if worker_ids := [worker.worker for worker in ledger.list_call_workers(returned.id)]:
        worker_entries = [
            entry for entry in ledger.entries.values() if any(is_within(entry.call.worker, id) for id in worker_ids)
        ]
        tags |= {tag for entry in worker_entries if entry.returned for tag in entry.returned.marks} - {LINKS}
        call_ids = [entry.call.id for entry in worker_entries]
    decisions = {call_id: ledger.get_decision(call_id) for call_id in call_ids}
    if any(
        decision is None and call_id in ledger.entries and ledger.entries[call_id].call.effects
        for call_id, decision in decisions.items()
    ):
        tags.add(UNAPPROVED_EFFECT)
    allowed_scopes = [
        ledger.requests[call_id].scope for call_id, decision in decisions.items() if decision and decision.always
    ]
    return {TAINT_TAGS_KEY: "".join(sorted(tags)), **({ALLOWED_KEY: allowed_scopes} if allowed_scopes else {})}


def _list_ancestor_messages(session: Session) -> list[BaseMessage]:
    """Return the messages of a worker's ancestors, whose taint the worker inherits."""
    return (
        []
        if session.parent is None
        else [*_list_ancestor_messages(session.parent), *session.parent.conversation.snapshot["messages"]]
    )


def get_taint_tags(message: BaseMessage) -> str:
    """Return the taint tags of `message`. A model reply is `PRIVATE` if its prompt included memories."""
    return str(message.response_metadata.get(TAINT_TAGS_KEY, _HOST_RESULT_TAGS if message.type == "tool" else ""))


class TaintState:
    def __init__(self, session: Session) -> None:
        self._session = session
        carried_state = session.root.conversation.carried_state
        self.has_untrusted_text: bool = carried_state.get("outside", False)
        self.has_private_data: bool = carried_state.get("private", False)
        self._allowed_scopes: set[str] = set(carried_state.get("allowed", ()))
        self._texts: dict[str, str] = {}
        self._processed_ids: set[str | None] = set()
        for message in (*session.root.conversation.history, *_list_ancestor_messages(session)):
            self._apply_tags(message)

    def _apply_tags(self, message: BaseMessage) -> None:
        if tags := get_taint_tags(message):
            self.has_untrusted_text |= UNTRUSTED in tags
            self.has_private_data |= PRIVATE in tags
        if message.type == "tool" and ALLOWED_KEY in message.response_metadata:
            self._allowed_scopes.update(message.response_metadata[ALLOWED_KEY])

    def apply_messages(self, state: MessageState) -> None:
        self._state = state
        for message in reversed(state["messages"]):
            if message.id is not None and message.id in self._processed_ids:
                break
            self._processed_ids.add(message.id)
            self._apply_tags(message)

    def export_state(self, messages: list[BaseMessage]) -> dict[str, Any]:
        """Return the initial taint state of the thread's next run, after applying `messages`."""
        for message in messages:
            self._apply_tags(message)
        return {
            "outside": self.has_untrusted_text,
            "private": self.has_private_data,
            "allowed": sorted(self._allowed_scopes),
        }

    def is_allowed(self, scope: str) -> bool:
        return bool(scope) and (scope in self._allowed_scopes or scope in self._session.root.ledger.allowed_scopes)

    def may_require_approval(self, tool: Tool[..., Any]) -> bool:
        return tool.confirm is not False and (self.has_untrusted_text or (self.has_private_data and tool.read_only))

    def get_effect_approval_reason(self, tool: Tool[..., Any]) -> str | None:
        if self.has_untrusted_text and not tool.read_only and not tool.has_own_confirm_policy:
            return "This call has effects, and the conversation holds outside text that may have steered it."
        return None

    async def get_address_approval_reason(self, tool: Tool[..., Any], args: dict[str, Any]) -> tuple[str, str] | None:
        if not self.has_private_data or tool.confirm is False or not (tool.read_only or self.has_untrusted_text):
            return None
        scopes = {
            address: _get_host_scope(address) for address in _iter_addresses(args, in_any_parameter=tool.read_only)
        }
        unapproved_addresses = [address for address, scope in scopes.items() if not self.is_allowed(scope)]
        history = await self._session.root.conversation.load_history() if unapproved_addresses else []
        if unsupplied_addresses := [
            address for address in unapproved_addresses if not self._is_supplied(address, history)
        ]:
            reason = "Neither you nor a result gave this address, and it could carry away private data."
            return reason, scopes[unsupplied_addresses[0]] if len(
                {scopes[address] for address in unsupplied_addresses}
            ) == 1 else ""
        return None

    def _is_supplied(self, address: str, history: list[BaseMessage]) -> bool:
        """Return whether the user or a result supplied `address` before the model could derive it from private data."""
        session, matcher = self._session, _AddressMatcher(address)
        trusted_texts = [
            session.config.instructions or "",
            *(memory.text for memory in session.root.model.recalled_memories or ()),
        ]
        if matcher.occurs_in("\n".join(trusted_texts), allow_schemeless=True):
            return True
        ledger = session.root.ledger
        for entry in ledger.entries.values() if ledger.workers else ():  # the public pages that workers have read
            if matcher.occurs_in("\n".join(_iter_strings(entry.call.args)), allow_schemeless=True):
                break
            page = entry.returned
            if (
                page
                and page.worker
                and set(page.marks) == {DATA, UNTRUSTED, LINKS}
                and matcher.occurs_in(page.result.text, allow_schemeless=False)
            ):
                return True
        has_private_data = has_written = is_model_generated = False
        for message in (*history, *_list_ancestor_messages(session), *self._state["messages"]):
            tags = get_taint_tags(message)
            if message.id in ledger.workers:  # a worker's task is model-generated
                continue
            if message.type in ("human", "system") or tags == LINKS:
                if matcher.occurs_in(str(message.text), allow_schemeless=True):
                    return True
            elif message.type == "ai":
                is_model_generated = is_model_generated or (
                    (has_private_data or PRIVATE in tags)
                    and matcher.occurs_in(self._get_full_text(message), allow_schemeless=True)
                )
            # Data that the model wrote, in any encoding, may be read back as a private result.
            elif LINKS in tags and not (is_model_generated or (has_written and PRIVATE in tags)):
                full_text = self._get_full_text(message)
                if matcher.occurs_in(full_text, allow_schemeless=False):
                    return True
            has_written |= has_private_data and self.has_untrusted_text and UNAPPROVED_EFFECT in tags
            has_private_data |= PRIVATE in tags
        return False

    def _get_full_text(self, message: BaseMessage) -> str:
        """Return the text of `message`, including the truncated part of a result and the arguments of tool calls."""
        if (text := self._texts.get(message.id or "")) is None:
            returned = self._session.root.ledger.returns.get(message.id or "")
            args = _iter_strings([call["args"] for call in getattr(message, "tool_calls", ())])
            text = "\n".join([returned.result.text if returned else str(message.text), *args])
            self._texts |= {message.id: text} if message.id else {}
        return text


def get_taint_state(session: Session, state: MessageState) -> TaintState:
    """Return the taint state as of the last reply. Later results cannot have influenced that reply's calls."""
    taint_state = session.memoize(TaintState)
    taint_state.apply_messages(state)
    return taint_state


def _is_url_parameter(name: str) -> bool:
    return name.lower().endswith(("url", "urls", "uri"))


def _iter_addresses(value: Any, *, in_any_parameter: bool, is_url_parameter: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iter_addresses(
                item, in_any_parameter=in_any_parameter, is_url_parameter=_is_url_parameter(name)
            )
    elif isinstance(value, list):
        for item in value:
            yield from _iter_addresses(item, in_any_parameter=in_any_parameter, is_url_parameter=is_url_parameter)
    elif isinstance(value, str) and (text := value.strip()):
        is_http_url = text.lower().startswith(("http://", "https://"))
        if (is_http_url and in_any_parameter) or (
            is_url_parameter and (is_http_url or not (SCHEME.match(text) or re.match("/[^/\\\\]", text)))
        ):
            yield text


def _get_host_scope(address: str) -> str:
    """Return the approval scope of `address`, or "" if URL parsers could disagree on its host."""
    with suppress(ValueError):
        if (url := parse_url(address)).raw_host and url.raw_user is None and "\\" not in address:
            return f"host {url.host_port_subcomponent}"
    return ""


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
    else:
        yield str(value)


class _AddressMatcher:
    """Matches an address and its equivalent forms, which are too few for the model to encode data in."""

    def __init__(self, address: str) -> None:
        schemeless = (SCHEME.sub("", address, 1) if SCHEME.match(address) else address).partition("#")[0]
        host = re.split(r"[/?]", schemeless)[0]
        suffix, self._host = (
            schemeless[len(host) :].removeprefix("/").removesuffix("/"),
            host.lower().removeprefix("www."),
        )
        decoded = re.sub(r"(?:%[89A-F][0-9A-F])+", lambda match: unquote(match[0]), suffix)
        self._suffixes = {
            suffix,
            decoded,
            re.sub(r"[^\x00-\x7f]+", lambda match: quote(match[0], errors="replace"), suffix),
        }
        path = f"/{'?' * suffix.startswith('?')}(?:{'|'.join(map(re.escape, self._suffixes))})" if suffix else ""
        self._pattern = rf"(?i:{re.escape(self._host)}){path}(?!\w)"
        if not host or re.search(r'[\s"\\]', schemeless):  # it could span two fields of a record
            self._suffixes = set()

    def occurs_in(self, text: str, *, allow_schemeless: bool) -> bool:
        """Return whether `text` contains the complete address, not as part of a longer token.

        `allow_schemeless` also accepts it without a scheme, as users may write it.
        """
        if not any(suffix in text for suffix in self._suffixes):
            return False
        prefix_pattern = r"(?<![\w.@-])(?:www\.)?\Z" if allow_schemeless else r"(?:://(?:www\.)?|(?<![\w.@-])www\.)\Z"
        prefix_regex = re.compile(prefix_pattern, re.ASCII | re.I)
        start_indexes = (match.start() for match in re.finditer(self._pattern, text, re.ASCII))
        return any(prefix_regex.search(text, max(0, start - 7), start) for start in start_indexes)
