"""`Service`: the lifecycle of a served agent, including admission limits, recovery and handoff on shutdown."""

import asyncio
import contextvars
import logging
import signal
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

from quiesce.agent.agent import Agent
from quiesce.errors import ConfigError, StorageError, require_extra
from quiesce.runtime.session import Session
from quiesce.server.service import logs
from quiesce.server.service.maintenance import RECOVERY_INTERVAL_SECONDS, ServiceMaintenance, run_periodically
from quiesce.server.service.metrics import Metrics
from quiesce.server.service.notifier import POLL_SECONDS, RunNotifier
from quiesce.server.service.scheduler import Scheduler
from quiesce.settings.service import ServiceSettings

# These limits keep the event loop responsive during a burst of requests.
REQUESTS_PER_ITERATION = 8  # requests started per event loop iteration
MAX_CONCURRENT_ADMISSIONS = 4
DATABASE_TIMEOUT_SECONDS = 5  # extra time after `grace_seconds` for an unreachable database

log = logging.getLogger("quiesce")


class Service:
    request_semaphore: asyncio.Semaphore
    admission_semaphore: asyncio.Semaphore
    notifier: RunNotifier
    scheduler: Scheduler
    maintenance: ServiceMaintenance

    def __init__(self, agent: Agent, settings: ServiceSettings, *, work: bool = True) -> None:
        """If `work` is False, other processes on the same Postgres database execute the runs."""
        self.agent, self.settings, self._executes_runs = agent, settings, work
        self.resources, self.store = agent.manager.resources, agent.manager.resources.store
        self.metrics = Metrics(self.resources)
        self._startup_task: asyncio.Task[None] | None = None
        self._shutdown_task: asyncio.Task[None] | None = None
        self._periodic_tasks: list[asyncio.Task[None]] = []
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._exit_stack = AsyncExitStack()
        if not work and not self.store.is_shared:
            raise ConfigError("work=False (--no-work) requires Postgres. Set QUIESCE_DATABASE_URL.")
        if settings.otel:
            require_extra("otel", "opentelemetry.sdk", "service.otel")

    @property
    def is_stopping(self) -> bool:
        return self._shutdown_task is not None

    async def start(self) -> None:
        """Start the service, and return once orphaned runs are recovered. It is idempotent."""
        if self._startup_task is None or (self._startup_task.done() and self._startup_task.exception()):
            self._startup_task = asyncio.create_task(self._start(), context=contextvars.Context())
        if not self._startup_task.done():
            await asyncio.shield(self._startup_task)

    async def _start(self) -> None:
        resources, settings = self.resources, self.settings
        resources.models.require_model()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.agent)
            await self.store.register_machine(resources.identity.name)
            resources.limiter.limit, resources.response_cache_seconds = settings.model_calls, settings.cache_seconds
            self.notifier, self.scheduler = RunNotifier(resources), self._create_scheduler()
            self.request_semaphore, self.admission_semaphore = (
                asyncio.Semaphore(REQUESTS_PER_ITERATION),
                asyncio.Semaphore(MAX_CONCURRENT_ADMISSIONS),
            )
            self.maintenance = ServiceMaintenance(resources, self.scheduler, self.metrics)
            resources.runs.observers.append(self._observe_session)
            stack.callback(resources.runs.observers.remove, self._observe_session)
            schedules = [
                (RECOVERY_INTERVAL_SECONDS, self.maintenance.recover_runs),
                (POLL_SECONDS, self.notifier.poll_remote_runs),
            ]
            if settings.canary_seconds:
                await self.maintenance.run_canary()
                schedules.append((settings.canary_seconds, self.maintenance.run_canary))
            try:
                await self.maintenance.recover_runs(is_startup=True)
            except BaseException:  # hand off the recovered runs, because closing the agent would cancel them
                await self.scheduler.stop(settings.grace_seconds)
                raise
            await self.scheduler.start()
            self._periodic_tasks = [asyncio.create_task(run_periodically(*schedule)) for schedule in schedules]
            self._exit_stack = stack.pop_all()

    def _create_scheduler(self) -> Scheduler:
        if not self.store.is_shared:
            return Scheduler(self.agent.manager)
        from quiesce.server.service.jobs import PostgresScheduler

        return PostgresScheduler(
            self.agent.manager, self._executes_runs * (self.settings.runs or 2 * self.settings.model_calls)
        )

    def _observe_session(self, session: Session) -> None:
        self.notifier.observe(session)
        self.metrics.observe(session)
        logs.observe_session(session)
        if self.settings.otel:
            from quiesce.server.service.spans import SpanRecorder

            SpanRecorder(session)

    def spawn_background(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `coroutine` in a task that continues if the client disconnects."""
        self._background_tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._background_tasks.discard)
        return task

    def install_signal_handlers(self) -> None:
        """Chain handlers for SIGTERM and SIGINT that begin the shutdown.

        The ASGI server waits for open streams before it signals lifespan shutdown, so that event alone comes too late.
        """
        loop = asyncio.get_running_loop()
        for signal_number in (
            (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        ):
            if (
                callable(previous_handler := signal.getsignal(signal_number))
                and previous_handler is not signal.default_int_handler
            ):

                def handle_signal(signal_number: int, frame: Any, previous_handler: Any = previous_handler) -> None:
                    loop.call_soon_threadsafe(self._begin_shutdown)
                    previous_handler(signal_number, frame)

                signal.signal(signal_number, handle_signal)
                self._exit_stack.callback(_restore_signal_handler, signal_number, handle_signal, previous_handler)

    def _begin_shutdown(self) -> asyncio.Task[None]:
        self._shutdown_task = self._shutdown_task or asyncio.create_task(self._hand_off_runs())
        return self._shutdown_task

    async def _hand_off_runs(self) -> None:
        self.notifier.notify_all()
        for task in self._periodic_tasks:
            task.cancel()
        grace_seconds, db = self.settings.grace_seconds, self.store.db
        retry_deadline = asyncio.get_running_loop().call_later(
            grace_seconds + DATABASE_TIMEOUT_SECONDS, setattr, db, "retries_outages", False
        )
        try:
            for row in await self.scheduler.stop(grace_seconds):
                log.info("handed over", extra={"fields": {"run_id": row.id}})
        except StorageError as error:
            log.warning("Handoff failed, so the runs will be recovered as after a crash. %s", error)
        finally:
            retry_deadline.cancel()
        await asyncio.wait(self._periodic_tasks)

    async def stop(self) -> None:
        """Hand off the active runs and close the agent. The service can be restarted."""
        if self._periodic_tasks:
            await asyncio.shield(self._begin_shutdown())
            self.resources.extractor.stop()
            for task in self._background_tasks:
                task.cancel()
            await self._exit_stack.aclose()
            self._startup_task, self._shutdown_task, self._periodic_tasks = None, None, []


def _restore_signal_handler(signal_number: int, installed_handler: Any, previous_handler: Any) -> None:
    """Reinstall `previous_handler`, unless other code has replaced `installed_handler`."""
    if signal.getsignal(signal_number) is installed_handler:
        signal.signal(signal_number, previous_handler)
