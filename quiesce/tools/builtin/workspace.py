"""Path validation for the file tools, and detection of files that are not plain documents."""

import os
import re
from pathlib import Path

from quiesce.checkpoints.home import Home
from quiesce.errors import ToolError
from quiesce.tools.call import Call

_DOCUMENT_SUFFIXES = {".txt", ".md", ".markdown", ".rst", ".csv", ".tsv", ".log"}
# Files that have a document suffix but are loaded by programs or other agents.
_AUTOLOADED_FILE_NAME = re.compile(
    r"(?:.*[-_.])?(?:requirements|constraints)(?:[-_.].*)?\.txt|cmake(?:lists|cache)\.txt|conanfile\.txt"
    r"|(?:entry_points|runtime|robots|llms)\.txt|(?:agents?|claude|gemini|skill|copilot-instructions)(?:\..*)?\.md"
)
_FORMULA = re.compile(r"""(?:^|[,;\t])[ "]*(?:[=@]|[+-](?![\d., ()%-]*"?(?:$|[,;\t\r])))""", re.M)


def resolve_call_path(call: Call, path: str) -> Path:
    return resolve_path(call.workspace, path, call.home)


def resolve_path(workspace: Path, path: str, agent_home: Home) -> Path:
    """Resolve `path` against `workspace`, following symlinks.

    Raises `ToolError` if the result is outside `workspace` or is part of the agent's state.
    """
    if not path.strip() or "\0" in path:
        raise ToolError("Give the path of a file in the workspace.")
    root = Path(os.path.realpath(workspace))
    real_path = Path(os.path.realpath(root / os.path.expanduser(path)))
    if not real_path.is_relative_to(root):
        raise ToolError(f"{path} is outside the workspace. Use a path inside it.")
    for home in (agent_home.path, agent_home.volume):
        if (real_path.is_relative_to(home) and not root.is_relative_to(home)) or (
            root == home and _is_agent_state_path(real_path, home)
        ):
            raise ToolError(f"{path} is part of the agent's own state, which the file tools don't touch.")
    return real_path


def _is_agent_state_path(real_path: Path, home: Path) -> bool:
    return str(real_path.relative_to(home)).startswith(("quiesce.db", "secret.key", "owners/", "work/", "kept/"))


def describe_risk(relative_path: Path, content: str) -> str | None:
    """Return why creating `relative_path` with `content` needs approval, or None if it does not."""
    parts = relative_path.as_posix().lower().split("/")
    is_hidden = any(part.startswith(".") for part in parts) or "requirements" in parts[:-1]
    if (
        is_hidden
        or relative_path.suffix.lower() not in _DOCUMENT_SUFFIXES
        or _AUTOLOADED_FILE_NAME.fullmatch(parts[-1])
    ):
        return f"{relative_path} is not a plain document, and a program may load it."
    if relative_path.suffix.lower() in (".csv", ".tsv") and _FORMULA.search(content):
        return f"{relative_path} holds a cell that a spreadsheet would run as a formula."
    return None
