"""The routes for a user's threads."""

from fastapi import Response

from quiesce.server import schemas
from quiesce.server.routing import CurrentUser, Cursor, Limit, create_page_response, create_router, summarize_row

routes = create_router("threads")


@routes.get("/threads", response_model=schemas.Threads)
async def list_threads(user_scope: CurrentUser, limit: Limit = 20, cursor: Cursor = None) -> Response:
    """Your conversations, the latest first, each with the status of its last run."""
    page = await user_scope.list_threads(limit, int(cursor) if cursor else None)
    return create_page_response("threads", page, [summarize_row(row) | {"id": row.thread_id} for row in page.rows])


@routes.delete("/threads/{id:path}", status_code=204)
async def delete_thread(user_scope: CurrentUser, id: str) -> None:
    """End its runs and erase it. A leak that can't be cleaned up gives 409."""
    await user_scope.require_thread(id)
    await user_scope.service.agent.delete_thread(id)
