"""Discovery of document files in directories. All functions do blocking I/O."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quiesce.checkpoints.volumes import PRIVATE_MARKER
from quiesce.errors import ToolError
from quiesce.retrieval.parsers.pool import FILE_EXTENSIONS

type FileSignature = tuple[int, int, int]  # size, mtime and ctime; ctime detects a copy that preserves mtime

_UNSUPPORTED_EXTENSIONS = (".doc", ".rtf", ".odt", ".wps", ".pages")  # reported as skipped
_IGNORED_PREFIXES = (".", "~$", "node_modules", "__pycache__", "__MACOSX")


def get_file_signature(path: str) -> FileSignature | None:
    with suppress(OSError):
        stat = os.stat(path)
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None


def _walk_directory(root: str, home: str, skip_reasons: dict[str, str]) -> Iterator[str]:
    stack = [root]
    while stack:
        try:
            entries = list(os.scandir(directory := stack.pop()))
        except OSError as error:
            skip_reasons[directory] = f"{error.strerror}."
            continue
        for entry in () if any(sibling.name == PRIVATE_MARKER for sibling in entries) else entries:
            if entry.name.startswith(_IGNORED_PREFIXES) or entry.path == home:
                continue
            if entry.is_symlink():  # a target inside `root` is found under its real path
                if not Path(os.path.realpath(entry.path)).is_relative_to(root):
                    skip_reasons[entry.path] = "It is a link that leads out of the folder. List its target under paths."
            elif entry.is_dir():
                stack.append(entry.path)
            elif entry.name.lower().endswith(FILE_EXTENSIONS) and entry.is_file():
                yield entry.path
            elif entry.name.lower().endswith(_UNSUPPORTED_EXTENSIONS):
                skip_reasons[entry.path] = "Save it as .docx or PDF."


def scan_directories(roots: list[Path], home: Path) -> tuple[dict[str, FileSignature], dict[str, str]]:
    """Return the signatures of the documents under `roots`, and the reason for each skipped path."""
    skip_reasons: dict[str, str] = {}
    for root in roots:
        # Raise rather than drop the directory's index, because its disk may only be unmounted.
        if not root.exists() and not root.name.lower().endswith(FILE_EXTENSIONS):
            raise ToolError(f"The folder of documents {root.name} is not there.")
    paths = (
        path
        for root in roots
        for path in (_walk_directory(str(root), str(home), skip_reasons) if root.is_dir() else [str(root)])
    )
    return {path: signature for path in paths if (signature := get_file_signature(path))}, skip_reasons
