"""OpenTelemetry spans that follow the GenAI conventions. They contain names, counts and times, but no content."""

from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from quiesce import events as ev
from quiesce.runtime.session import Session


def configure_otlp_export() -> None:
    """Export spans to the endpoint in the `OTEL_*` variables, unless a tracer provider is already set."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        (provider := TracerProvider()).add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)


def _to_nanoseconds(timestamp: float) -> int:
    return int(timestamp * 1e9)


class SpanRecorder:
    """Records a root span for one session of a run, with a child span for each model call and tool call."""

    def __init__(self, session: Session) -> None:
        self._session, self._tracer = session, trace.get_tracer("quiesce")
        self._root_span: Span | None = None
        session.journal.listeners.append(self._handle_event)

    def _start_span(
        self, operation: str, name: str, timestamp: float, kind: SpanKind, attributes: dict[str, Any]
    ) -> Span:
        row, parent = self._session.row, trace.set_span_in_context(self._root_span) if self._root_span else None
        common_attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": row.thread_id,
            "quiesce.run.id": row.id,
        }
        return self._tracer.start_span(
            f"{operation} {name}", parent, kind, common_attributes | attributes, start_time=_to_nanoseconds(timestamp)
        )

    def _handle_event(self, event: ev.Event | None) -> None:
        if event is None:
            self._end_root_span()
        elif isinstance(event, ev.ModelCall | ev.ToolReturn | ev.Deregister):
            start_time, agent = event.at - getattr(event, "seconds", 0), self._session.row.agent
            if self._root_span is None:
                attributes = {"gen_ai.agent.name": agent, "gen_ai.provider.name": "quiesce"}
                self._root_span = self._start_span("invoke_agent", agent, start_time, SpanKind.INTERNAL, attributes)
            if isinstance(event, ev.ModelCall):
                self._start_model_span(event, start_time).end(_to_nanoseconds(event.at))
            elif isinstance(event, ev.ToolReturn):
                self._start_tool_span(event, start_time).end(_to_nanoseconds(event.at))

    def _start_model_span(self, event: ev.ModelCall, start_time: float) -> Span:
        attributes = {
            "gen_ai.provider.name": "openai",  # the conventions also use this for OpenAI-compatible APIs
            "gen_ai.request.model": event.model,
            "gen_ai.usage.input_tokens": event.input_tokens,
            "gen_ai.usage.output_tokens": event.output_tokens,
        }
        return self._start_span("chat", event.model, start_time, SpanKind.CLIENT, attributes)

    def _start_tool_span(self, event: ev.ToolReturn, start_time: float) -> Span:
        attributes = {"gen_ai.tool.name": event.tool, "gen_ai.tool.call.id": event.id, "gen_ai.tool.type": "function"}
        span = self._start_span("execute_tool", event.tool, start_time, SpanKind.INTERNAL, attributes)
        if event.outcome != "ok":
            _set_error_status(span, f"tool_{event.outcome}")
        return span

    def _end_root_span(self) -> None:
        if self._root_span is not None:
            self._root_span.set_attribute("quiesce.run.status", status := self._session.ledger.state.status)
            if status == "failed":
                _set_error_status(self._root_span, "run_failed")
            self._root_span.end()


def _set_error_status(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
