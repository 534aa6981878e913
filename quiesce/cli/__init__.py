"""The `quiesce` command line interface. It only parses arguments and renders output."""

import io
import os
import sys


def main() -> None:
    from quiesce.cli.commands import app

    for name in ("stdin", "stdout", "stderr"):  # a closed stream or an encoding error must not fail a run
        stream = getattr(sys, name) or open(os.devnull, "r+")  # noqa: SIM115
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
        setattr(sys, name, stream)
    sys.argv[1:] = [argument.encode(errors="replace").decode() for argument in sys.argv[1:]]
    sys.path.insert(0, os.getcwd())  # for `--agent module:attribute`
    app(prog_name="quiesce")
