"""The implementation of `quiesce serve` and `quiesce worker`."""

import asyncio
import logging
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import uvicorn

from quiesce.cli import render
from quiesce.cli.context import COMPLETED, CommandContext
from quiesce.errors import ConfigError
from quiesce.server import App
from quiesce.server.service import gc_tuning
from quiesce.server.service.logs import JsonLinesFormatter
from quiesce.server.service.maintenance import run_periodically

MIN_TOKEN_LENGTH = 16  # applies when listening on a non-loopback address

log = logging.getLogger("quiesce")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Disable uvicorn's signal handling. `_serve_app` handles signals from recovery through handoff."""
        yield


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delayed ACK per response
        return listener
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"Can't listen on {host}:{port}: {cause}. Choose another --port or --host.") from None


def _prepare_process(app: App) -> JsonLinesFormatter:
    """Configure logging, the thread switch interval, the open file limit and tracing for a server process."""
    (handler := logging.StreamHandler()).setFormatter(
        formatter := JsonLinesFormatter(app.service.resources.config.secrets)
    )
    logging.basicConfig(handlers=[handler])  # no effect if the agent's module has configured logging
    log.setLevel(log.level or logging.INFO)
    sys.setswitchinterval(0.0002)  # otherwise the database thread waits 5 ms for the GIL after each statement
    with suppress(ValueError, OSError):  # each stream and each model call uses a file descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if app.service.settings.otel:
        from quiesce.server.service.spans import configure_otlp_export

        configure_otlp_export()
    return formatter


def _print_urls(ctx: CommandContext, app: App, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    host = "127.0.0.1" if ip_address(host).is_unspecified else f"[{host}]" if ":" in host else host
    url, token = f"http://{host}:{port}", app.tokens.generated_token
    console_url = f"{url}/#token={token}" if token else f"{url}/"
    if ctx.as_json:
        render.print_json({"url": url, "console": console_url, "token": token})
    elif app.has_api:
        render.print_output(f"Console: {console_url}\nAPI:     {url}/docs")
    else:
        render.print_output(f"Health: {url}/health")


async def _serve_app(ctx: CommandContext, app: App, listener: socket.socket | None) -> int:
    if listener and not ip_address(listener.getsockname()[0]).is_loopback and app.tokens.min_length < MIN_TOKEN_LENGTH:
        raise ConfigError(
            f"A non-loopback --host requires tokens of at least {MIN_TOKEN_LENGTH} characters. "
            "Generate one with `openssl rand -hex 24`."
        )
    options = {"log_config": None, "access_log": False, "server_header": False, "timeout_graceful_shutdown": 3}
    server = _Server(uvicorn.Config(app, http="h11", ws="none", lifespan="off", backlog=4096, **options))  # type: ignore[arg-type]
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda signal_number, frame: setattr(server, "should_exit", True))
    formatter = _prepare_process(app)
    async with app.lifespan():
        formatter.set_secrets(app.service.resources.config.secrets)
        collect_garbage = gc_tuning.GcTuner(
            app.service.resources.runs.sessions, server.server_state.connections
        ).collect_garbage
        gc_task = asyncio.create_task(run_periodically(gc_tuning.COLLECT_SECONDS, collect_garbage))
        log.info("ready", extra={"fields": {"agent": ctx.agent.name, "storage": ctx.store.location}})
        if listener:
            _print_urls(ctx, app, listener)
            await server.serve([listener])
        while not server.should_exit:
            await asyncio.sleep(0.05)
        gc_task.cancel()
    return COMPLETED


async def run_server(ctx: CommandContext, host: str, port: int, work: bool) -> int:
    settings = ctx.config.service
    with _create_listener(host, port) as listener:
        return await _serve_app(
            ctx, App(ctx.agent, settings.model_copy(update={"hosts": [*settings.hosts, host]}), work=work), listener
        )


async def run_worker(ctx: CommandContext, host: str, port: int | None) -> int:
    if not ctx.agent.manager.resources.store.is_shared:
        raise ConfigError("`quiesce worker` requires Postgres. Set QUIESCE_DATABASE_URL, or use `quiesce serve`.")
    app = App(ctx.agent, ctx.config.service, api=False)
    if port is None:
        return await _serve_app(ctx, app, None)
    with _create_listener(host, port) as listener:
        return await _serve_app(ctx, app, listener)
