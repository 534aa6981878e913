"""The routes for the files in a user's workspace."""

from typing import Any

from fastapi import Request, Response
from starlette.responses import FileResponse

from quiesce.server import schemas
from quiesce.server.routing import CurrentUser, create_json_response, create_router
from quiesce.utils.concurrency import run_in_thread

routes = create_router("files")


_BINARY_CONTENT: dict[str, Any] = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


@routes.get("/files", response_model=schemas.Files)
async def list_files(user_scope: CurrentUser, folder: str = "") -> Response:
    """A folder of your workspace, by name."""
    return create_json_response({"files": await run_in_thread(user_scope.files.list_directory, folder)})


@routes.get("/files/{path:path}", response_class=Response, responses={200: _BINARY_CONTENT})
async def download_file(user_scope: CurrentUser, path: str) -> Response:
    """A file of your workspace. A browser saves it, and never shows it."""
    file = await run_in_thread(user_scope.files.get_file, path)
    return FileResponse(file, media_type="application/octet-stream", filename=file.name)


@routes.put("/files/{path:path}", status_code=204, openapi_extra={"requestBody": _BINARY_CONTENT})
async def upload_file(request: Request, user_scope: CurrentUser, path: str) -> None:
    """Put the body, of up to 20 MB, into your workspace."""
    await user_scope.consume_rate_limit()
    await run_in_thread(user_scope.files.write, path, await request.body())


@routes.delete("/files/{path:path}", status_code=204)
async def delete_file(user_scope: CurrentUser, path: str) -> None:
    """Delete a file of your workspace."""
    await run_in_thread(user_scope.files.delete, path)
