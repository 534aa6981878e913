"""A real Redis on loopback, which stores nothing on disk."""

import socket
import subprocess
from contextlib import contextmanager


@contextmanager
def run_redis():
    """Yield the server's port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout), "Redis did not start."
            yield port
        finally:
            process.kill()
