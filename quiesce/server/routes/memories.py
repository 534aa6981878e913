"""The routes for a user's memories."""

from typing import Annotated

from fastapi import Query, Response

from quiesce.errors import InputError
from quiesce.memory.manager import MAX_QUERY_CHARS
from quiesce.server import schemas
from quiesce.server.routing import CurrentUser, create_json_response, create_router
from quiesce.server.service.user_files import NotFoundError

routes = create_router("memories")


@routes.get("/memories", response_model=schemas.Memories)
async def list_memories(
    user_scope: CurrentUser,
    query: Annotated[str, Query(max_length=MAX_QUERY_CHARS)] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """What is remembered about you: the latest, or what fits the query best."""
    memory = user_scope.service.agent.memory
    entries = (
        memory.search(query, user_id=user_scope.user_id, k=limit)
        if query
        else memory.entries(user_id=user_scope.user_id, limit=limit)
    )
    return create_json_response({"memories": [entry.to_dict() for entry in await entries]})


@routes.post("/memories", response_model=schemas.Memory, status_code=201)
async def add_memory(user_scope: CurrentUser, body: schemas.Fact) -> Response:
    """Remember a fact."""
    await user_scope.consume_rate_limit()
    return create_json_response(
        (await user_scope.service.agent.memory.add(body.text, user_id=user_scope.user_id)).to_dict(), 201
    )


@routes.delete("/memories", status_code=204)
async def forget_all(user_scope: CurrentUser) -> None:
    """Erase all that is remembered about you."""
    await user_scope.service.agent.memory.forget(user_id=user_scope.user_id)


@routes.delete("/memories/{id}", status_code=204)
async def forget(user_scope: CurrentUser, id: str) -> None:
    """Erase one memory."""
    try:
        await user_scope.service.agent.memory.forget(user_id=user_scope.user_id, id=id)
    except InputError:
        raise NotFoundError("You have no such memory.") from None
