"""Prometheus metrics. Counters are per process; the queued, waiting and leaking gauges are read from the database."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from quiesce import events as ev
from quiesce.runtime.session import Resources, Session


class Metrics:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._registry = resources, (registry := CollectorRegistry())
        ProcessCollector(registry=registry)
        self._ended_runs = Counter("quiesce_runs", "Runs that have ended.", ["ending"], registry=registry)
        self._tokens = Counter("quiesce_tokens", "Tokens of the runs' model calls.", ["direction"], registry=registry)
        self._leaks = Counter("quiesce_leaks", "What endings left leaked or unstopped.", registry=registry)
        self._stop_seconds = Histogram(
            "quiesce_stop_seconds",
            "From a cancel or a failure to the receipt.",
            buckets=(0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30),
            registry=registry,
        )
        self.rejections = Counter("quiesce_refusals", "Requests that got 429.", registry=registry)
        self.canary = Gauge("quiesce_canary_ok", "1 unless the last canary failed.", registry=registry)
        self._queued_runs = Gauge("quiesce_queue", "Runs that have not begun.", registry=registry)
        self._waiting_runs = Gauge("quiesce_runs_waiting", "Runs that wait for a person.", registry=registry)
        self._leaking_runs = Gauge("quiesce_runs_leaking", "Ended runs whose cleanup is still owed.", registry=registry)
        Gauge("quiesce_runs_active", "Runs in this process.", registry=registry).set_function(
            resources.runs.sessions.__len__
        )
        active_calls = Gauge("quiesce_model_calls_active", "Model calls in flight.", registry=registry)
        active_calls.set_function(lambda: resources.limiter.active_count)
        for ending in ev.FINAL:
            self._ended_runs.labels(ending)
        self._input_tokens, self._output_tokens = self._tokens.labels("input"), self._tokens.labels("output")
        self.canary.set(1)

    def observe(self, session: Session) -> None:
        """Add a listener that updates the counters from the events of `session`, unless its run has ended."""

        def count_event(event: ev.Event | None) -> None:
            if isinstance(event, ev.ModelCall):
                self._input_tokens.inc(event.input_tokens)
                self._output_tokens.inc(event.output_tokens)
            elif isinstance(event, ev.Cleanup) and (ending := session.ledger.ending):
                self._ended_runs.labels(ending.ending).inc()
                self._leaks.inc(len(event.receipt.leaked) + len(event.receipt.unstopped))
                if ending.ending != "completed":
                    self._stop_seconds.observe(max(0.0, event.at - ending.at))

        if not session.row.ended:
            session.journal.listeners.append(count_event)

    async def render(self) -> bytes:
        """Refresh the database gauges, and return all metrics in the Prometheus text format."""
        store, agents = self._resources.store, self._resources.identity.names
        if not store.db.connection.is_down:
            self._queued_runs.set(await store.queries.count_open(agents, "pending"))
            self._waiting_runs.set(await store.queries.count_open(agents, "waiting"))
            self._leaking_runs.set(len(await store.queries.list_pending_finalization(agents)))
        return generate_latest(self._registry)
