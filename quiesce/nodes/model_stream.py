"""Streams a model reply to the listeners, with secrets redacted and without duplicate text after a retry."""

from typing import Any

from langchain_core.messages import AIMessage

from quiesce import events as ev
from quiesce.redaction import filters
from quiesce.redaction.vault import ANY_ORIGIN
from quiesce.runtime.session import Session


def redact_text(session: Session, text: str) -> str:
    return filters.apply_filters(session.config.filters, session.vault.redact(text, ANY_ORIGIN))


class StreamRedactor:
    """Redacts streamed text, buffering any suffix that may be the start of a secret."""

    def __init__(self, session: Session) -> None:
        self._session, self._buffer = session, list[str]()

    def feed(self, text: str, *, last: bool = False) -> str:
        """Buffer `text` and return the redacted prefix that is safe to emit. `last` flushes the buffer."""
        is_line_buffered = bool(self._session.config.filters)
        self._buffer.append(text)
        if is_line_buffered and not last and "\n" not in text:
            return ""
        text = "".join(self._buffer)
        split_index = len(text) if last or not text else self._session.vault.find_partial_secret(text)
        split_index = text.rfind("\n", 0, split_index) + 1 if is_line_buffered and not last else split_index
        self._buffer = [text[split_index:]]
        return redact_text(self._session, text[:split_index]) if split_index else ""


class ReplyStream:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._redactors: dict[type, StreamRedactor] = {
            ev.Text: StreamRedactor(session),
            ev.Reasoning: StreamRedactor(session),
        }
        self._sent: dict[type, list[str]] = {ev.Text: [], ev.Reasoning: []}  # in this attempt
        self._unconfirmed_text = ""  # text that an earlier attempt emitted beyond `_sent`

    def handle_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Text | ev.Reasoning):
            if isinstance(event, ev.Text):
                self._session.model.is_streaming_text = True
                self._send_chunk(ev.Reasoning, "", last=True)
            self._send_chunk(type(event), event.text)
        elif isinstance(event, ev.Retry):
            self._session.model.is_streaming_text = False
            self._unconfirmed_text = "".join(self._sent[ev.Text]) + self._unconfirmed_text
            for kind in self._sent:
                self._redactors[kind], self._sent[kind] = StreamRedactor(self._session), []
            self._session.journal.draft.clear("reasoning")
            self._session.journal.record(ev.Retry(self._session.vault.redact(event.reason)))

    def _send_chunk(self, kind: Any, text: str, *, last: bool = False) -> None:
        if not (redacted := self._redactors[kind].feed(text, last=last)):
            return
        self._sent[kind].append(redacted)
        if kind is ev.Text and self._unconfirmed_text:
            overlap_length = min(len(redacted), len(self._unconfirmed_text))
            if redacted[:overlap_length] != self._unconfirmed_text[:overlap_length]:
                self._restart_reply("".join(self._sent[kind]))
                return
            redacted, self._unconfirmed_text = redacted[overlap_length:], self._unconfirmed_text[overlap_length:]
        if redacted:
            self._emit_chunk(kind(redacted))

    def _emit_chunk(self, event: ev.Text | ev.Reasoning) -> None:
        self._session.journal.draft.add(event.type, event.text)
        self._session.journal.emit(event)

    def _restart_reply(self, text: str) -> None:
        self._unconfirmed_text = ""
        self._session.journal.draft.clear("text")
        self._session.journal.record(ev.Retry("The reply starts over.", void=True))
        if text:
            self._emit_chunk(ev.Text(text))

    def finish(self, reply: AIMessage | None) -> str:
        """Record the reply's reasoning and text, and return the text. If `reply` is None, use the partial output."""
        self._session.model.is_streaming_text = False
        for kind in (ev.Reasoning, ev.Text) if reply else ():
            self._send_chunk(kind, "", last=True)
        reasoning, reply_text = "".join(self._sent[ev.Reasoning]), "".join(self._sent[ev.Text]) + self._unconfirmed_text
        if reply is not None:
            emitted_text, reply_text = reply_text, str(reply.text)
            reasoning = reasoning or reply.additional_kwargs.get("reasoning_content", "")
            if not reply_text.startswith(emitted_text):
                self._restart_reply(reply_text)
            elif reply_text != emitted_text:
                self._emit_chunk(ev.Text(reply_text[len(emitted_text) :]))
        events = [
            kind(self._session.vault.redact(text, ANY_ORIGIN))
            for kind, text in ((ev.Reasoning, reasoning), (ev.Text, reply_text))
            if text
        ]
        self._session.journal.draft.clear("text", "reasoning")
        self._session.journal.record(*events, emit=False)
        return reply_text
