"""Creates the tools that a config file enables."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quiesce.errors import ConfigError
from quiesce.retrieval.embeddings import create_embedder
from quiesce.settings import Config, import_object
from quiesce.tools import builtin
from quiesce.utils.text import suggest_name

_DEFAULT_TOOL_NAMES = ["calculator", "read_file", "write_file", "ask_user", "fetch_webpage"]


def _create_document_searcher(config: Config, resolve_path: Callable[[Path], Path]) -> Any:
    if (section := config.tools.search_documents) is None:
        raise ConfigError("search_documents requires `paths`. Add `search_documents: {paths: [...]}` under tools.")
    embeddings = section.embeddings and create_embedder(
        section.embeddings, config.model.merge_environment(override=True)
    )
    return builtin.document_searcher(list(map(resolve_path, section.paths)), embeddings=embeddings or None)


def _create_email_sender(config: Config) -> Any:
    if config.tools.send_email is None:
        raise ConfigError("send_email requires a server. Add `send_email: {host: ..., sender: ...}` under tools.")
    return builtin.email_sender(**dict(config.tools.send_email))


def load_configured_tools(config: Config, base_directory: Path) -> list[Any]:
    """Create the tools in `config`, resolving relative paths against `base_directory`.

    If `tools.enabled` is unset, the default tools and all tools that have a settings section are enabled.
    """

    def resolve_path(path: Path) -> Path:
        return base_directory / os.path.expanduser(path)

    sections = config.tools
    factories: dict[str, Callable[[], Any]] = {
        **{name: functools.partial(getattr, builtin, name) for name in _DEFAULT_TOOL_NAMES},
        "fetch_webpage": lambda: builtin.web_fetcher(**dict(sections.fetch_webpage)),
        "web_search": lambda: builtin.web_searcher(**dict(sections.web_search)),
        "search_documents": lambda: _create_document_searcher(config, resolve_path),
        "send_email": lambda: _create_email_sender(config),
    }
    enabled = (
        [*_DEFAULT_TOOL_NAMES, *sorted(sections.model_fields_set)] if sections.enabled is None else sections.enabled
    )
    for name in enabled:
        if ":" not in name and name not in factories:
            raise ConfigError(f"tools.enabled: there is no built-in tool {name!r}. {suggest_name(name, factories)}")
    tools = [import_object(name) if ":" in name else factories[name]() for name in dict.fromkeys(enabled)]
    for name, api in config.apis.items():
        tools += builtin.api_tools(name, **{**dict(api), "openapi": api.openapi and resolve_path(api.openapi)})
    servers = {
        name: {**dict(server), "cwd": resolve_path(server.cwd or Path())} for name, server in config.mcpServers.items()
    }
    return [*tools, *(builtin.mcp_servers(servers) if servers else ())]
