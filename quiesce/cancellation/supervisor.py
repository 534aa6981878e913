"""A supervisor process for a server. When the parent or the server exits, it kills all the server's processes.

This includes an exit by SIGKILL.
"""

import os
import secrets
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from quiesce.cancellation import processes

GRACE_SECONDS = 0.6  # for the server to exit after its stdin has closed


def supervise_server(parent_pid: int, *command: str) -> None:
    """Run `command`, which inherits stdin and stdout. This process must be a process group leader."""
    tag, received_signals = f"server/{secrets.token_hex(8)}", list[int]()
    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(signal_number, lambda signal_number, frame: received_signals.append(signal_number))
    try:
        server = subprocess.Popen(command, env={**os.environ, processes.TAG_VARIABLE: tag})
    except OSError as error:
        sys.exit(f"Can't run {command[0]}: {error.strerror}.")
    os.close(1)
    (stdin := select.poll()).register(0, select.POLLHUP)
    while server.poll() is None and os.getppid() == parent_pid and not received_signals and not stdin.poll(100):
        pass
    with suppress(subprocess.TimeoutExpired):
        server.wait(GRACE_SECONDS)
    processes.reap_tagged_processes(Path(os.devnull), tag)
    os.killpg(0, signal.SIGKILL)  # this process, and any that cleared the tag from their environment
