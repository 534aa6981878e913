"""The public modules export exactly the documented names."""

from importlib import import_module

import pytest

EXPORTS = {
    "quiesce": """Agent Call ConfigError ContextSettings DecisionError Declined InputError Limits MemorySettings
        ModelSettings QuiesceError Receipt Run StorageError ThreadBusy Tool ToolError ToolResult UnknownRun Worker
        WrongAgent tool""",
    "quiesce.server": "App create_app",
    "quiesce.testing": "ScriptedModel assert_stops_clean call canary unmarked",
    "quiesce.tools.builtin": """api_tools ask_user calculator document_searcher email_sender fetch_webpage mcp_servers
        read_file web_fetcher web_searcher write_file""",
}


@pytest.mark.parametrize("module_name", EXPORTS)
def test_module_exports_documented_names(module_name):
    module = import_module(module_name)
    assert sorted(module.__all__) == sorted(EXPORTS[module_name].split())
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Session'"):
        import_module("quiesce").Session  # noqa: B018
