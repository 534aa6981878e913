"""`ToolRegistry`: an agent's tools, with those that its MCP servers add when a run first needs them."""

import asyncio
import threading
from dataclasses import dataclass, field
from typing import Any

from quiesce.cancellation import stdlib_patches
from quiesce.errors import ToolError
from quiesce.tools.decorator import index_by_name
from quiesce.tools.definition import Tool, ToolSource


@dataclass
class ToolRegistry:
    by_name: dict[str, Tool[..., Any]]  # replaced, and never mutated, when a source loads
    sources: list[ToolSource]
    worker_tools: dict[str, Tool[..., Any]]  # tools available only to named workers
    source_errors: dict[str, str] = field(default_factory=dict)  # load error messages by source name
    memos: dict[type, Any] = field(default_factory=dict)  # values derived from `by_name`
    _loaded_sources: set[ToolSource] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _is_patched: bool = False

    def install_patches(self) -> None:
        """Install the cancellation patches. Called at the first run, since hooks can be added after construction."""
        if not self._is_patched:
            self._is_patched = True
            stdlib_patches.install()
            tools = (self.worker_tools | self.by_name).values()
            stdlib_patches.patch_imported_names(function for tool in tools for function in tool.source_functions)

    async def load_sources(self) -> None:
        """Load the tools of each source that is not loaded yet. Record failures in `source_errors`."""
        await asyncio.gather(
            *(self._load_source(source) for source in self.sources if source not in self._loaded_sources)
        )

    async def _load_source(self, source: ToolSource) -> None:
        try:
            tools = await source.list_tools()
        except ToolError as error:
            self.source_errors[source.name] = str(error)
            return
        with self._lock:
            if source not in self._loaded_sources:
                self.by_name = index_by_name(tools, existing=self.by_name)
                self._loaded_sources.add(source)
                self.source_errors.pop(source.name, None)
                self.memos.clear()
