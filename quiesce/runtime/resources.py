"""The live objects that all runs of one agent share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from quiesce.checkpoints.store import Store
from quiesce.memory.extractor import MemoryExtractor
from quiesce.models.fallback import ModelChain
from quiesce.models.limiter import ConcurrencyLimiter
from quiesce.runtime.cache import ResultCache
from quiesce.runtime.config import AgentConfig
from quiesce.runtime.identity import Identity
from quiesce.runtime.task_scope import RetainedState
from quiesce.runtime.tool_registry import ToolRegistry


@dataclass
class RunRegistry[S]:
    """An agent's runs in this process. `S` is `Session`, which imports this module."""

    drive_worker: Callable[[S], Awaitable[None]]  # executes the graph for a worker
    sessions: dict[str, S] = field(default_factory=dict)  # by run id, like the next two
    retained: dict[str, RetainedState] = field(default_factory=dict)
    settlements: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    observers: list[Callable[[S], None]] = field(default_factory=list)  # called with each session that opens


@dataclass
class AgentResources[S]:
    """Storage, models, caches and registries. A worker has a copy with its own `config`, `models` and `tools`."""

    config: AgentConfig
    identity: Identity
    store: Store
    models: ModelChain
    worker_models: list[ModelChain]
    limiter: ConcurrencyLimiter
    extractor: MemoryExtractor
    tools: ToolRegistry
    runs: RunRegistry[S]
    cache: ResultCache = field(default_factory=ResultCache)
    response_cache_seconds: float = 0  # TTL of cached answers that use no private data
