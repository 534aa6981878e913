"""Structured logging of run events. Records contain no messages, tool arguments or tool results."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from quiesce import events as ev
from quiesce.cancellation.scope import current_scope
from quiesce.checkpoints.ledger import mask_payload
from quiesce.redaction.known_secrets import KnownSecrets
from quiesce.runtime.session import Session

log = logging.getLogger("quiesce.runs")

_FIELDS_BY_EVENT_TYPE: dict[type, tuple[str, ...]] = {
    ev.StatusChange: ("status", "reason"),
    ev.ModelCall: ("purpose", "input_tokens", "output_tokens", "seconds"),
    ev.ToolReturn: ("tool", "outcome", "seconds"),
    ev.Request: ("id", "tool", "kind"),
    ev.Decision: ("id", "verdict"),
    ev.HookRun: ("tool", "hook", "result"),
    ev.WorkerChange: ("status",),
}


def observe_session(session: Session) -> None:
    """Add a listener that logs the events of `session`."""
    run_fields = {"run_id": session.id, "thread_id": session.row.thread_id, "user_id": session.row.user_id}

    def log_event(event: ev.Event | None) -> None:
        if isinstance(event, ev.Cleanup):
            problem_tools = [item.tool for item in event.receipt.problems]
            fields = {**run_fields, "clean": not problem_tools, "left": problem_tools}
            level, message = (
                (logging.WARNING, f"Run {session.id} is not clean.") if problem_tools else (logging.INFO, event.type)
            )
            log.log(level, message, extra={"fields": fields, **run_fields})
        elif event and (field_names := _FIELDS_BY_EVENT_TYPE.get(type(event))) and log.isEnabledFor(logging.INFO):
            values = {
                name: mask_payload(value)
                for name in (*field_names, "worker")
                if (value := getattr(event, name)) not in ("", None)
            }
            log.info(event.type, extra={"fields": run_fields | values, **run_fields})

    session.journal.listeners.append(log_event)


class JsonLinesFormatter(logging.Formatter):
    """Formats each record as one JSON line, adding the current run's id and redacting known secrets."""

    def __init__(self, secrets: list[str]) -> None:
        super().__init__()
        self.set_secrets(secrets)

    def set_secrets(self, secrets: list[str]) -> None:
        self._secrets = KnownSecrets(secrets)

    def format(self, record: logging.LogRecord) -> str:
        fields: Any = getattr(record, "fields", None) if record.name.startswith("quiesce") else None
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage() if fields else self._secrets.scrub_text(record.getMessage()),
            **({"run_id": scope.run_id} if (scope := current_scope.get()) else {}),
            **(fields or {}),
        }
        if record.exc_info:
            line["traceback"] = self._secrets.scrub_text(self.formatException(record.exc_info))
        return json.dumps(line)
