"""`search_documents`: passage retrieval over directories of documents."""

import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from quiesce.errors import ConfigError
from quiesce.events import ToolResult
from quiesce.retrieval.embeddings import create_embedder
from quiesce.settings import PathLike
from quiesce.tools.call import Call
from quiesce.tools.definition import Tool
from quiesce.utils.text import replace_surrogates, suggest_name

if TYPE_CHECKING:
    from quiesce.retrieval.documents.library import DocumentIndex


class DocumentSearch(Tool[..., Any]):
    def __init__(self, roots: list[Path], embeddings: Any) -> None:
        self._roots, self._embedder = roots, None if embeddings is None else create_embedder(embeddings)
        # No overall timeout: a call may build the index first, and each indexing step has its own timeout.
        super().__init__(
            self._search, name="search_documents", read_only=True, untrusted=True, confirm=False, timeout=math.inf
        )
        self.secrets = self._embedder.secrets if self._embedder else ()

    @functools.cached_property
    def index(self) -> DocumentIndex:
        from quiesce.retrieval.documents.library import DocumentIndex  # importing NumPy takes 100 ms

        return DocumentIndex(self._roots, self._embedder)

    async def _search(
        self,
        query: Annotated[str, Field(min_length=1, max_length=1000)],
        call: Call,
        k: Annotated[int, Field(ge=1, le=50)] = 5,
    ) -> ToolResult:
        """Search the user's documents, and get the passages that fit best."""
        index = self.index

        def format_path(path: Path) -> str:
            is_in_workspace = path.is_relative_to(call.workspace)
            return (
                replace_surrogates(str(path.relative_to(call.workspace))) if is_in_workspace else index.get_label(path)
            )

        def send_notice(kind: str, text: str) -> None:
            (call.warn if kind == "warning" else call.progress)(text)

        hits = await index.search(query, k, call.home.path, call.secrets, send_notice)
        passages = [{"path": format_path(hit.path), "section": hit.section, "text": hit.text} for hit in hits]
        return ToolResult("ok", passages, " ".join(index.skipped[:20]))


def document_searcher(paths: PathLike | Iterable[PathLike], *, embeddings: Any = None) -> Tool[..., Any]:
    """Create a `search_documents` tool.

    Args:
        paths: The directories and files to index.
        embeddings: The embedding model for semantic search. If None, only keyword search is used.

    Returns:
        The tool.

    Raises:
        ConfigError: If one of `paths` does not exist.
    """
    path_list = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    roots = [Path(os.path.expanduser(path)).resolve() for path in path_list]
    for root in (root for root in roots if not root.exists()):
        hint = suggest_name(root.name, sorted(os.listdir(root.parent))) if root.parent.is_dir() else "Check the path."
        raise ConfigError(f"search_documents: the path {root} in `paths` does not exist. {hint}")
    return DocumentSearch(roots, embeddings)
