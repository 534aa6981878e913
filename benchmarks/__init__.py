"""Benchmarks. Run one from the repository root with `python -m benchmarks.NAME`. They use `tests/support`."""

import os
import sys
from pathlib import Path

_TESTS_DIRECTORY = str(Path(__file__).parent.parent / "tests")
sys.path.insert(0, _TESTS_DIRECTORY)
os.environ.update(
    PYTHONPATH=_TESTS_DIRECTORY,
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    AGNO_TELEMETRY="false",
    HF_HUB_DISABLE_TELEMETRY="1",
)
