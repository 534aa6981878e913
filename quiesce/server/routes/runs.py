"""The routes that start, stream, decide and cancel runs."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

from fastapi import Header, Query, Request, Response
from starlette.responses import StreamingResponse

from quiesce import events as ev
from quiesce.agent.run import Run
from quiesce.checkpoints.ledger import encode_event
from quiesce.errors import InputError, StorageError
from quiesce.server import schemas
from quiesce.server.errors import HttpError
from quiesce.server.routing import (
    CurrentUser,
    Cursor,
    Limit,
    create_json_response,
    create_page_response,
    create_router,
    summarize_row,
)
from quiesce.server.service.cursor import CURSOR_PATTERN, StreamCursor
from quiesce.server.service.event_stream import EventStream
from quiesce.server.service.user_scope import UserScope

routes = create_router("runs")

IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="The same key and body give the same run, and start no other."),
]
_ACCEPTED_RESPONSE: dict[int | str, dict[str, Any]] = {
    202: {"model": schemas.Run, "description": "It has not ended yet."}
}
_EVENT_STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}, "description": "Server-sent events."},
    204: {"description": "The run has ended, and you have seen all of it."},
}


def _create_run_response(request: Request, run: Run, status: int | None = None, *, is_replay: bool = False) -> Response:
    """Serialize `run`. `status` defaults to 200 if the run has ended, and to 202 otherwise."""
    request.scope["state"]["log_fields"]["run_id"] = run.id
    headers = {"Location": f"{request.scope.get('root_path', '')}/runs/{run.id}"} if request.method == "POST" else {}
    headers |= {"Idempotent-Replayed": "true"} if is_replay else {}
    return create_json_response(
        summarize_row(run.row) | run.to_dict(), status or (200 if run.status in ev.FINAL else 202), headers
    )


@routes.post("/chat", response_model=schemas.Run, responses=_ACCEPTED_RESPONSE)
async def chat(
    request: Request, user_scope: CurrentUser, body: schemas.Submission, idempotency_key: IdempotencyKey = None
) -> Response:
    """Send a message, and get the answer. A task that waits, or takes over 5 s, gives 202 and the run to follow."""
    run, is_replay = await user_scope.submit(body.message, body.thread_id, idempotency_key, attended=body.attended)
    return _create_run_response(request, await user_scope.wait_for_answer(run.id), is_replay=is_replay)


@routes.post("/runs", response_model=schemas.Run, status_code=202)
async def start_run(
    request: Request, user_scope: CurrentUser, body: schemas.Submission, idempotency_key: IdempotencyKey = None
) -> Response:
    """Start a run. It is stored before the reply, and no dropped connection stops it."""
    run, is_replay = await user_scope.submit(body.message, body.thread_id, idempotency_key, attended=body.attended)
    return _create_run_response(request, run, 202, is_replay=is_replay)


@routes.get("/runs", response_model=schemas.Runs)
async def list_runs(
    user_scope: CurrentUser,
    thread_id: str | None = None,
    status: ev.Status | None = None,
    limit: Limit = 20,
    cursor: Cursor = None,
) -> Response:
    """Your runs, newest first."""
    page = await user_scope.list_runs(limit, int(cursor) if cursor else None, thread_id=thread_id, status=status)
    return create_page_response("runs", page, [summarize_row(row) | {"thread_id": row.thread_id} for row in page.rows])


@routes.get("/runs/{id}", response_model=schemas.Run)
async def get_run(request: Request, user_scope: CurrentUser, id: str) -> Response:
    """A run as it is now."""
    return _create_run_response(request, await user_scope.get_run(id), 200)


async def _encode_events(user_scope: UserScope, stream: EventStream, until_waiting: bool) -> AsyncIterator[bytes]:
    """Yield `stream` as server-sent events, with a heartbeat comment for each empty batch."""
    service = user_scope.service
    with suppress(StorageError):  # the client reconnects
        async with aclosing(
            stream.iter_batches(service.settings.heartbeat_seconds, lambda: service.is_stopping)
        ) as batches:
            async for batch in batches:
                frames = (
                    b"id: %s\nevent: %s\ndata: %s\n\n" % (event_id.encode(), event.type.encode(), encode_event(event))
                    for event_id, event in batch
                )
                yield b"".join(frames) or b": heartbeat\n\n"
                if until_waiting and stream.status == "waiting":
                    return


@routes.get("/runs/{id}/events", response_class=Response, responses=_EVENT_STREAM_RESPONSES)
async def follow_run(
    request: Request,
    user_scope: CurrentUser,
    id: str,
    last_event_id: Annotated[str | None, Header(pattern=CURSOR_PATTERN, description="Go on after this event.")] = None,
    after: Annotated[str | None, Query(pattern=CURSOR_PATTERN, description="The same as Last-Event-ID.")] = None,
    until: Annotated[Literal["end", "waiting"], Query(description="`waiting` also closes at a pause.")] = "end",
) -> Response:
    """The run's events from its start, until it ends. A client that comes back misses none and gets none twice."""
    request.scope["state"]["log_fields"]["run_id"] = (await user_scope.get_row(id)).id
    cursor = StreamCursor.parse(last_event_id or after or "0")
    if cursor.event_count:
        run = await user_scope.get_run(id)
        if cursor.event_count > len(run.events):
            raise InputError("That is not the id of an event of this run.")
        if cursor.event_count == len(run.events) and run.status in ev.FINAL:
            return Response(status_code=204)
    events = _encode_events(user_scope, user_scope.create_event_stream(id, cursor), until == "waiting")
    return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


@routes.post("/runs/{id}/decisions", response_model=schemas.Run)
async def decide(request: Request, user_scope: CurrentUser, id: str, body: schemas.Decisions) -> Response:
    """Decide requests that the run waits for: all of these, or none. A late or second decision gives 409."""
    decisions = [ev.Decision(item.id, item.type, item.args, item.message, item.always) for item in body.decisions]
    return _create_run_response(request, await user_scope.decide(id, decisions), 200)


@routes.post("/runs/{id}/messages", response_model=schemas.Run)
async def add_message(request: Request, user_scope: CurrentUser, id: str, body: schemas.Addition) -> Response:
    """Add to or change the goal, which declines a pending approval. If the run has ended, it gives 409."""
    run = await user_scope.get_run(id)
    await user_scope.consume_rate_limit()
    try:
        await user_scope.send(run, body.message)
    except InputError as error:
        raise HttpError(409 if body.message.strip() else 422, str(error)) from None
    return _create_run_response(request, run, 200)


@routes.post("/runs/{id}/cancel", response_model=schemas.Run, responses=_ACCEPTED_RESPONSE)
async def cancel_run(
    request: Request, user_scope: CurrentUser, id: str, body: schemas.Cancel | None = None
) -> Response:
    """Stop the run and roll it back. The reply comes at its end, with the receipt."""
    return _create_run_response(request, await user_scope.cancel(id, body is None or body.rollback))
