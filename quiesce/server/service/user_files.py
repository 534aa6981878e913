"""File operations on one user's subdirectory of the workspace."""

import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import Any

from quiesce.checkpoints.home import Home
from quiesce.checkpoints.volumes import PRIVATE_MARKER, USERS_DIRECTORY
from quiesce.errors import InputError, QuiesceError, ToolError
from quiesce.tools.builtin.files import write_atomically
from quiesce.tools.builtin.workspace import resolve_path
from quiesce.utils.concurrency import run_in_thread
from quiesce.utils.text import replace_surrogates

MAX_LISTED_ENTRIES = 10_000


def _get_directory_name(user_id: str) -> str:
    """Return a directory name that is unique to `user_id`, even on a case-insensitive file system."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", user_id):
        return user_id
    slug = re.sub("[^a-z0-9]+", "-", user_id.lower()).strip("-")[:40] or "user"
    return f"{slug}.{hashlib.sha256(user_id.encode()).hexdigest()[:16]}"


class NotFoundError(QuiesceError):
    """The resource does not exist, or belongs to another user."""


class TooLargeError(InputError):
    """An upload would exceed the user's storage quota."""


class UserFiles:
    """One user's files. All methods except `create_directory` do blocking I/O."""

    def __init__(self, workspace: Path, user_id: str, home: Home, quota_mb: int) -> None:
        self._quota_mb = quota_mb
        self.path, self._home = workspace / USERS_DIRECTORY / _get_directory_name(user_id), home

    async def create_directory(self) -> None:
        if not os.path.isdir(self.path):
            await run_in_thread(self._create_directory_sync)

    def _create_directory_sync(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        (self.path.parent / PRIVATE_MARKER).touch()
        self.path.mkdir(0o700, exist_ok=True)

    def _resolve_path(self, path: str) -> Path:
        if len(path) > 1000 or any(len(part.encode(errors="replace")) > 200 for part in path.split("/")):
            raise InputError("A path has at most 1,000 characters, and each name in it 200 bytes.")
        try:
            return resolve_path(self.path, f"./{path}", self._home)
        except ToolError as error:
            raise InputError(str(error)) from None

    def get_file(self, path: str) -> Path:
        if not (file := self._resolve_path(path)).is_file():
            raise NotFoundError("You have no such file.")
        return file

    def list_directory(self, path: str) -> list[dict[str, Any]]:
        if not (directory := self._resolve_path(path)).is_dir():
            if directory == self._resolve_path(""):
                return []
            raise NotFoundError("You have no such folder.")
        entries = []
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name)[:MAX_LISTED_ENTRIES]:
            stat_result, name = entry.stat(follow_symlinks=False), replace_surrogates(entry.name)
            size = None if entry.is_dir() else stat_result.st_size
            entries.append({"name": name, "folder": entry.is_dir(), "bytes": size, "modified": stat_result.st_mtime})
        return entries

    def write(self, path: str, data: bytes) -> None:
        self._create_directory_sync()
        file = self._resolve_path(path)
        if file.is_dir() or any(parent.is_file() for parent in file.parents):
            raise InputError("That path is a folder, or leads through a file.")
        used_bytes = sum(entry.lstat().st_size for entry in self.path.rglob("*") if entry != file)
        if used_bytes + len(data) > self._quota_mb * 1e6:
            raise TooLargeError(f"Your files would be over {self._quota_mb:,} MB. Delete some.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data, secrets.token_hex(8))

    def delete(self, path: str) -> None:
        self.get_file(path).unlink(missing_ok=True)
