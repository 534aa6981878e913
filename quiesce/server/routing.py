"""Dependencies and response builders that the routes share."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic_core import to_json

from quiesce.checkpoints.listing import Page
from quiesce.checkpoints.runs import Row
from quiesce.errors import InputError
from quiesce.server import schemas
from quiesce.server.service.user_scope import UserScope
from quiesce.utils.text import suggest_name


async def _get_user_scope(request: Request) -> UserScope:
    """Return the authenticated user's scope. Raise `InputError` for an unknown query parameter."""
    known_names = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params.keys() - known_names:  # otherwise a misspelled filter would be ignored
        raise InputError(f"There is no query parameter {name[:40]!r}. {suggest_name(name[:40], known_names)}")
    log_fields = request.scope["state"]["log_fields"]  # set and later logged by `AccessMiddleware`
    return UserScope(request.app.service, log_fields["user_id"])


CurrentUser = Annotated[UserScope, Depends(_get_user_scope)]
Limit = Annotated[int, Query(ge=1, le=200)]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The `next_cursor` of the page before.")]


def create_router(tag: str) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": schemas.Error, "description": "Refused. 429 comes with Retry-After."},
        "503": {"model": schemas.Error, "description": "The server is stopping, or can't reach its storage."},
    }
    return APIRouter(tags=[tag], responses=errors)


def create_json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def summarize_row(row: Row) -> dict[str, Any]:
    return {"id": row.id, "status": row.status, "title": row.goal, "created": row.created, "updated": row.updated}


def create_page_response(name: str, page: Page, items: list[dict[str, Any]]) -> Response:
    return create_json_response(
        {name: items, "next_cursor": None if page.next_cursor is None else str(page.next_cursor)}
    )
