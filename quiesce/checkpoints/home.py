"""The state directories, accessible only to their owner. Methods that access the disk block."""

import base64
import copy
import hmac
import os
import re
import secrets
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet
from filelock import FileLock, Timeout

from quiesce.errors import InputError


class WrongKeyError(InputError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"The secrets of run {run_id} were sealed with another key. Restore QUIESCE_SECRET_KEY.")


def open_private(path: str, flags: int) -> int:
    """Open `path`, creating it with mode 0600. For use as the `opener` of `open`."""
    return os.open(path, flags, 0o600)


def _load_or_create_id(path: Path) -> str:
    """Return the id in `path`. The first caller creates it with a hard link, which is atomic on NFS too."""
    if not path.exists():
        temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
        with open(temporary_path, "w", opener=open_private) as file:
            file.write(secrets.token_hex(4))
        with suppress(FileExistsError):
            os.link(temporary_path, path)
        temporary_path.unlink()
    return path.read_text()


def _create_directory(directory: Path, *subdirectories: str) -> None:
    is_new = not directory.exists()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in subdirectories:
        (directory / name).mkdir(mode=0o700, exist_ok=True)
    if is_new:
        with open(directory / ".gitignore", "w", opener=open_private) as file:
            file.write("*\n")


class Home:
    def __init__(self, path: Path, volume: Path | None = None) -> None:
        """`volume` is the shared directory for run files, for machines that share a database. It defaults to `path`."""
        self.path, self.volume = path, volume or path
        self.database = path / "quiesce.db"
        self.machine = ""  # this machine's name in the cluster
        self._key = b""

    def create_directories(self) -> FileLock:
        """Create the directories. Return the lock to hold while initializing their contents."""
        _create_directory(self.path, "owners", "work", "kept")
        return self._create_lock("setup")

    def join_volume(self) -> str:
        """Create the directories of a cluster machine, set `machine`, and return the volume's id."""
        _create_directory(self.path)
        _create_directory(self.volume, "work", "kept")
        self.machine = re.sub(r"[^\w-]", "-", socket.gethostname()) + "-" + _load_or_create_id(self.path / "machine")
        return _load_or_create_id(self.volume / "id")

    def load_key(self) -> None:
        """Load the master key from QUIESCE_SECRET_KEY or the key file, or generate it."""
        path = self.path / "secret.key"
        if environment_key := os.environ.get("QUIESCE_SECRET_KEY"):
            self._key = environment_key.encode()
        elif path.exists() and path.stat().st_size:
            self._key = path.read_bytes()
        else:
            self._key = secrets.token_bytes(32)
            with open(path, "wb", buffering=0, opener=open_private) as file:
                file.write(self._key)
                os.fsync(file.fileno())

    def copy_with_file_key(self) -> Home:
        """Return a copy that uses the key file, if it exists, even when QUIESCE_SECRET_KEY is set."""
        home_copy, path = copy.copy(self), self.path / "secret.key"
        home_copy._key = path.read_bytes() if path.exists() else self._key
        return home_copy

    def derive_key(self, purpose: str) -> bytes:
        """Derive a 32-byte key for `purpose` from the master key."""
        return hmac.digest(self._key, purpose.encode(errors="replace"), "sha256")

    def get_cipher(self, run_id: str) -> Fernet:
        """Return the cipher whose key is derived from `run_id`."""
        return Fernet(base64.urlsafe_b64encode(self.derive_key(run_id)))

    def get_work_directory(self, run_id: str) -> Path:
        """Return the directory for the run's `workdir` and backups. It is deleted with the run."""
        return self.volume / "work" / run_id

    def get_retained_directory(self, run_id: str) -> Path:
        """Return the directory for files that a rollback removed. It is deleted with the thread."""
        return self.volume / "kept" / run_id

    def get_process_log(self, run_id: str) -> Path:
        """Return the path of the file that lists the processes which the run started on this machine."""
        return self.volume / "work" / f"{run_id}{self.machine and '.'}{self.machine}.pids"

    def list_process_logs(self) -> list[tuple[str, str]]:
        """Return the run id and the machine name of each process log."""
        names = (name.split(".") for name in os.listdir(self.volume / "work") if name.endswith(".pids"))
        return [(parts[0], parts[1]) for parts in names if len(parts) == 3]

    def get_ending_marker(self, run_id: str) -> Path:
        """Return the path of an empty file that marks a run as ending while the database is not writable."""
        return self.volume / "work" / f"{run_id}.ending"

    # An owner is one open connection to the home. It holds a file lock, which the OS releases when its process exits.

    def _create_lock(self, name: str) -> FileLock:
        return FileLock(self.path / "owners" / name, mode=0o600, thread_local=False)

    def acquire_owner_lock(self, owner: str) -> FileLock:
        """Acquire the lock of `owner`, and delete stale owner locks. The caller must hold the setup lock."""
        for path in (self.path / "owners").iterdir():
            if path.name != "setup" and not self.is_alive(path.name):
                path.unlink(missing_ok=True)
        lock = self._create_lock(owner)
        lock.acquire()
        return lock

    def list_owners(self) -> list[str]:
        """Return the ids of the live owners."""
        return [name for name in os.listdir(self.path / "owners") if name != "setup" and self.is_alive(name)]

    def is_alive(self, owner: str) -> bool:
        if not (self.path / "owners" / owner).exists():
            return False
        try:
            with self._create_lock(owner).acquire(
                timeout=0.02, poll_interval=0.005
            ):  # another process may be probing it
                return False
        except Timeout:
            return True


def remove_tree(path: Path) -> None:
    """Delete the directory `path`, including read-only subdirectories, without following symlinks."""
    if not path.exists():
        return
    for parent, subdirectories, _ in os.walk(path):
        for directory in (os.path.join(parent, name) for name in subdirectories):
            if not os.path.islink(directory):
                os.chmod(directory, 0o700)
    shutil.rmtree(path)
