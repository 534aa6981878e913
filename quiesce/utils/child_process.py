"""Starts and kills Quiesce's child processes, which communicate with their parent over stdin and stdout."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, BinaryIO

PARENT_POLL_SECONDS = 0.2


def build_command(target: str, *args: object) -> list[str]:
    """Return a command that calls `target`, "module:function", with literal `args` and this process's `sys.path`."""
    module, _, function = target.partition(":")
    call = f"from {module} import {function} as f; f(*{args!r}, *sys.argv[1:])"
    return [
        sys.executable,
        "-I",
        "-c",
        f"import sys; sys.path[:] = {[os.path.abspath(path) for path in sys.path]!r}; {call}",
    ]


def spawn_child(target: str, *args: object, **options: Any) -> subprocess.Popen[bytes]:
    """Start `build_command(target, *args)` with pipes, in a new process group. Pass `options` to `Popen`."""
    pipe = subprocess.PIPE
    return subprocess.Popen(build_command(target, *args), stdin=pipe, stdout=pipe, process_group=0, **options)


def kill_child(child: subprocess.Popen[bytes]) -> int:
    """Kill `child`, close its pipes, and return its exit status."""
    child.kill()
    with suppress(OSError), child:
        pass
    return child.wait()


def open_reply_stream() -> BinaryIO:
    """Return the pipe to the parent process, and redirect stdout to stderr. Call it in the child."""
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return reply_stream


def exit_with_parent(parent_pid: int) -> None:
    """Exit the calling process as soon as `parent_pid` is no longer its parent."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(0)

    threading.Thread(target=watch_parent, daemon=True).start()
