"""Finds and terminates a run's processes, even after their parent process has died.

A process is found by a tag in its environment, which grandchildren and daemons inherit, or by its line in the run's
log, which covers forks and cleared environments. Every function here blocks.
"""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

type TagPrefixes = str | tuple[str, ...]

TAG_VARIABLE = "QUIESCE_CALL"
SIGTERM_GRACE_SECONDS = 0.3
MAX_KILL_ATTEMPTS = 5


@dataclass(frozen=True)
class ReapedProcess:
    """A process that `reap_tagged_processes` is about to terminate."""

    tag: str
    description: str
    had_connection: bool  # so a request that it sent may still arrive


def get_call_id(tag: str) -> str:
    """Return the call's id in a tag: "RUN/CALL" or "RUN/HOOK-CALL", perhaps followed by "/cleanup"."""
    return tag.split("/")[1].rpartition("-")[2]


def log_process(log_path: Path, tag: str, pid: int | None) -> None:
    """Append `pid` to the log. With None, only create the log before a spawn, so that a crash cannot hide a process."""
    with open(log_path, "a", opener=functools.partial(os.open, mode=0o600)) as file, suppress(psutil.Error):
        if pid is not None:
            file.write(f"{tag} {pid} {_get_start_time(psutil.Process(pid))}\n")


def run_after_logging(log_path: Path, tag: str, tags: str, run: Callable[[], None]) -> None:
    """In a `multiprocessing` child: wait until the parent has logged this process, then call `run`.

    The fork server does not propagate the tag, and may start the child after its call has been stopped.
    """
    parent = multiprocessing.parent_process()
    assert parent
    while not any(line.startswith(f"{tag} {os.getpid()} ") for line in _read_log_lines(log_path)):
        if not log_path.exists() or not parent.is_alive():
            return
        parent.join(0.002)
    os.environ[TAG_VARIABLE] = tags
    os.register_at_fork(after_in_child=lambda: log_process(log_path, tag, os.getpid()))
    run()


def _read_log_lines(log_path: Path) -> list[str]:
    try:
        return log_path.read_text().splitlines()
    except FileNotFoundError:  # the processes have been reaped
        return []


def _get_start_time(process: psutil.Process) -> float:
    """Return the start time in seconds since boot, which clock changes do not affect. It detects pid reuse."""
    return process.create_time() - psutil.boot_time()


def _find_processes(log_path: Path, tag: TagPrefixes, excluded: TagPrefixes) -> dict[psutil.Process, str]:
    """Return the matching processes, each with its tag."""

    def matches_tag(text: str) -> bool:
        return text.startswith(tag) and not text.startswith(excluded)

    process_tags: dict[psutil.Process, str] = {}
    for line in _read_log_lines(log_path):
        with suppress(psutil.Error, ValueError):
            logged_tag, pid, start_time = line.split()
            process = psutil.Process(int(pid))
            if matches_tag(logged_tag) and abs(_get_start_time(process) - float(start_time)) < 1.5:
                process_tags[process] = logged_tag
    for process_id in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(process_id)
            for inherited_tag in filter(matches_tag, process.environ().get(TAG_VARIABLE, "").split()):
                process_tags[process] = inherited_tag
    for process, inherited_tag in list(process_tags.items()):
        with suppress(psutil.Error):
            process_tags |= dict.fromkeys(process.children(recursive=True), inherited_tag)
    # Parents first: a shell that outlived its child would start its next command.
    ordered = sorted(
        (process for process in process_tags if process.pid != os.getpid()),
        key=lambda process: (process.create_time(), process.pid),
    )
    return {process: process_tags[process] for process in ordered}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def has_live_process(log_path: Path, tag: TagPrefixes) -> bool:
    return any(map(_is_alive, _find_processes(log_path, tag, ())))


def _wait_for_exit(processes: list[psutil.Process], timeout_seconds: float) -> list[psutil.Process]:
    deadline = time.monotonic() + timeout_seconds
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.004)
    return processes


def _describe_process(process: psutil.Process, tag: str) -> ReapedProcess:
    name, connections = "", []
    with suppress(psutil.Error):
        name = process.name()
        connections = [connection for connection in process.net_connections() if connection.raddr]
    return ReapedProcess(tag, f"the process {process.pid} ({name})", bool(connections))


def reap_tagged_processes(
    log_path: Path, tag: TagPrefixes, excluded: TagPrefixes = (), on_reap: Callable[[ReapedProcess], None] | None = None
) -> list[int]:
    """Terminate the processes whose tag starts with `tag` but not `excluded`, and return the surviving pids.

    `on_reap` is called once for each process, before it is signalled.
    """
    if not log_path.exists():
        return []
    found_processes: set[psutil.Process] = set()
    survivors: list[psutil.Process] = []
    for attempt in range(MAX_KILL_ATTEMPTS):  # a process may spawn another during termination
        process_tags = _find_processes(log_path, tag, excluded)
        for process in process_tags:
            if on_reap and process not in found_processes and _is_alive(process):
                on_reap(_describe_process(process, process_tags[process]))
        found_processes.update(process_tags)
        if not (survivors := list(filter(_is_alive, {*process_tags, *survivors} if attempt else process_tags))):
            break
        for process in survivors:
            with suppress(psutil.Error):
                process.kill() if attempt else process.terminate()
        survivors = _wait_for_exit(survivors, 0.1 if attempt else SIGTERM_GRACE_SECONDS)
    _reap_zombies([process for process in found_processes if process not in survivors])
    return [process.pid for process in survivors]


def _reap_zombies(exited: list[psutil.Process]) -> None:
    """Reap the zombie children among `exited`, unless another waiter does so first."""
    for process in exited:
        with suppress(psutil.Error, ChildProcessError):
            if process.ppid() == os.getpid():
                deadline = time.monotonic() + 0.05 / len(exited)
                while process.is_running() and time.monotonic() < deadline:
                    time.sleep(0.002)
                if process.is_running():
                    os.waitpid(process.pid, os.WNOHANG)
