"""The health and metrics routes."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from quiesce.server import schemas
from quiesce.server.routing import create_json_response, create_router
from quiesce.server.service.service import Service

health, metrics = APIRouter(tags=["operations"]), create_router("operations")


@health.get(
    "/health", response_model=schemas.Health, responses={503: {"model": schemas.Health}}, openapi_extra={"security": []}
)
async def get_health(request: Request) -> Response:
    """Whether it takes runs, how the last canary went, and how many runs no agent serves. It needs no token."""
    service: Service = request.app.service
    canary = service.maintenance.canary
    failure_conditions = {
        "stopping": service.is_stopping,
        "no database": service.store.db.connection.is_down,
        "canary failed": canary and not canary["ok"],
    }
    status = next((name for name, is_failing in failure_conditions.items() if is_failing), "ok")
    unserved_count = len(service.resources.identity.unserved_runs)
    return create_json_response(
        {"status": status, "canary": canary, "unserved_runs": unserved_count}, 200 if status == "ok" else 503
    )


@metrics.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """For Prometheus."""
    return Response(await request.app.service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
