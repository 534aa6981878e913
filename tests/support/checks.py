"""Black-box checks on processes, files and the CLI."""

import asyncio
import base64
import subprocess
import sys
import time
import zlib
from contextlib import suppress

import psutil


async def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"`condition` was still false after {seconds} s"
        await asyncio.sleep(0.01)
    return value


def assert_settled(run):
    """Assert that the receipt's only problems are unknown outcomes of calls that required no undo."""
    assert run.receipt.leaked == run.receipt.unstopped == []
    assert run.status == "completed" or all(item.tool != "book" for item in run.receipt.problems)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _list_encodings(text):
    raw = text.encode()
    shifted = [
        encode(b"\0" * offset + raw)[4:-4]
        for offset in range(3)
        for encode in (base64.b64encode, base64.urlsafe_b64encode)
    ]
    return [raw, raw.hex().encode(), text.encode("utf-16-le"), *shifted]


def find_on_disk(directory, text):
    """Return the names of the files in `directory` that contain `text` as UTF-8, UTF-16, hex, base64 or zlib data."""
    file_names = []
    for file in (path for path in directory.rglob("*") if path.is_file()):
        # Read in a subprocess, because closing a database file would release this process's SQLite locks.
        parts = [data := subprocess.run(["cat", file], capture_output=True).stdout]
        offset = -1
        while (offset := data.find(b"\x78\x5e", offset + 1)) >= 0:
            with suppress(zlib.error):
                parts.append(zlib.decompressobj().decompress(data[offset : offset + 4096]))
        if any(encoded in part for encoded in _list_encodings(text) for part in parts):
            file_names.append(file.name)
    return file_names


COMMAND = [sys.executable, "-m", "quiesce"]


def run_cli(*arguments, input=""):
    return subprocess.run([*COMMAND, *arguments], input=input, capture_output=True, text=True, timeout=60)
