"""The HTTP API and its web console. This layer parses requests and renders responses; `service` has the logic."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from quiesce.agent.agent import Agent
from quiesce.errors import ConfigError
from quiesce.server.errors import create_error_response
from quiesce.server.middleware import AccessMiddleware
from quiesce.server.routes import files, memories, operations, runs, threads
from quiesce.server.service.service import Service
from quiesce.server.tokens import Authenticate, TokenRegistry
from quiesce.settings.base import validate_settings
from quiesce.settings.service import ServiceSettings

__all__ = ["App", "create_app"]

_CONSOLE_DIRECTORY = Path(__file__).with_name("console")


class App(FastAPI):
    """The FastAPI application that serves one agent. Create it with `create_app`."""

    def __init__(
        self,
        agent: Agent,
        settings: ServiceSettings,
        authenticate: Authenticate | None = None,
        *,
        work: bool = True,
        api: bool = True,
    ) -> None:
        """Build the routes and middleware.

        Args:
            agent: The agent to serve.
            settings: The `service` settings.
            authenticate: Maps a bearer token to a user id, or to None to reject it.
            work: Whether this process executes runs. False requires Postgres.
            api: If False, only `/health` and `/metrics` are served.
        """
        super().__init__(
            title="Quiesce",
            version=version("quiesce"),
            docs_url=None,  # FastAPI's documentation pages load assets from a CDN
            redoc_url=None,
            lifespan=self.lifespan,
            redirect_slashes=False,
            generate_unique_id_function=lambda route: route.name,
            exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), self._handle_error),
        )
        self.service, self.has_api = Service(agent, settings, work=work), api
        self.tokens = TokenRegistry(agent.manager.resources, settings.tokens, authenticate)
        self.add_middleware(AccessMiddleware, self.service, self.tokens, self._start_service)
        if settings.origins:
            exposed_headers = ["Location", "Retry-After", "Idempotent-Replayed"]
            self.add_middleware(CORSMiddleware, settings.origins, ["*"], ["*"], expose_headers=exposed_headers)
        user_routers = (runs.routes, threads.routes, files.routes, memories.routes) if api else ()
        for router in (operations.health, *user_routers, operations.metrics):
            self.include_router(router)
        if api:
            self.add_route("/", _create_page_endpoint("index.html"), include_in_schema=False)
            self.add_route("/docs", _create_page_endpoint("docs.html"), include_in_schema=False)
            self.mount("/console", StaticFiles(directory=_CONSOLE_DIRECTORY))

    async def _start_service(self) -> None:
        await self.service.start()
        self.tokens.ensure_token()

    @asynccontextmanager
    async def lifespan(self, app: Any = None) -> AsyncIterator[None]:
        """Recover runs on startup, and hand them off on shutdown. A host that mounts this app must enter it.

        Args:
            app: Unused. The ASGI server passes the application.
        """
        try:
            await self._start_service()
            self.service.install_signal_handlers()
            yield
        finally:
            await self.service.stop()

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        return create_error_response(error, self.service)

    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI document, with the bearer token security scheme added."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document


def _create_page_endpoint(filename: str) -> Callable[[Request], Awaitable[Response]]:
    async def serve_page(request: Request) -> Response:
        return FileResponse(_CONSOLE_DIRECTORY / filename)

    return serve_page


def create_app(agent: Agent, *, authenticate: Authenticate | None = None, work: bool = True, **settings: Any) -> App:
    """Create an ASGI app for an agent, to serve directly or to mount in another app.

    Args:
        agent: The agent to serve. The app opens it on startup and closes it on shutdown.
        authenticate: A sync or async function that maps a bearer token to a user id, or to None to reject it.
        work: Whether this process executes runs. False leaves them to other processes and requires Postgres.
        **settings: Keys of the `service` config section, such as `tokens={"ann": "…"}`.

    Returns:
        A FastAPI application.

    Raises:
        ConfigError: If a setting is invalid, or none of `tokens`, `authenticate` and `QUIESCE_TOKEN` is set.
    """
    app = App(agent, validate_settings(ServiceSettings, settings, "create_app"), authenticate, work=work)
    if not app.tokens.is_configured:
        raise ConfigError("The service needs a token: pass `tokens` or `authenticate`, or set QUIESCE_TOKEN.")
    return app
