"""`read_file` and `write_file`. Writes are undone on rollback, and the undone content can be restored."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from quiesce.checkpoints.home import Home, open_private
from quiesce.errors import Declined, ToolError
from quiesce.tools.builtin.workspace import describe_risk, resolve_call_path
from quiesce.tools.call import Call
from quiesce.tools.decorator import tool
from quiesce.utils.text import decode_text, normalize_newlines, suggest_name

MAX_BYTES = 20_000_000


def _get_file_origin(args: dict[str, Any]) -> str:
    return f"file:{os.path.normpath(str(args.get('path')))}"


def _read_bytes(file: Path, path: str) -> bytes:
    if not file.is_file():
        raise ToolError(f"{path} is not a regular file.")
    if file.stat().st_size > MAX_BYTES:
        raise ToolError(f"{path} is over {MAX_BYTES:,} bytes, the most that the file tools handle.")
    return file.read_bytes()


@tool(read_only=True, untrusted=True, confirm=False, origin=_get_file_origin)
def read_file(path: str, call: Call, encoding: str = "") -> str:
    """Read a text file."""
    file = resolve_call_path(call, path)
    if file.is_dir():
        raise ToolError(f"{path} is a folder. It holds: {', '.join(sorted(os.listdir(file))[:200]) or 'nothing'}.")
    if not file.exists():
        sibling_names = sorted(os.listdir(file.parent))[:50] if file.parent.is_dir() else []
        raise ToolError(f"There is no file {path}. {suggest_name(file.name, sibling_names) if sibling_names else ''}")
    data = _read_bytes(file, path)
    try:
        text = data.decode(encoding) if encoding else decode_text(data)
    except UnicodeError, LookupError:
        raise ToolError(
            f"{path} is not {encoding or 'Unicode'} text. If it is text, give its encoding, such as gb18030 or cp1252."
        ) from None
    if "\0" in text:
        raise ToolError(f"{path} is not a text file.")
    return normalize_newlines(text)


def _get_confirmation_reason(path: str, content: str, call: Call, distrust: bool) -> str | None:
    """Return why the write needs approval, or None. Creating a plain document needs none, even if `distrust` is set."""
    try:
        file = resolve_call_path(call, path)
    except ToolError:
        return None  # the call itself raises the error
    if file.exists():
        return f"This overwrites {path}." if file.is_file() else None
    return describe_risk(file.relative_to(os.path.realpath(call.workspace)), content)


def _encode_like_original(original: bytes, content: str) -> bytes:
    """Encode `content` with the byte order mark and line endings of `original`, which `read_file` normalizes."""
    encoding = json.detect_encoding(original)
    text = original.decode(encoding, errors="replace")
    if "\r" not in content and 0 < text.count("\n") == text.count("\r\n"):
        content = content.replace("\n", "\r\n")
    return content.encode(encoding if original.startswith((b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf")) else "utf-8")


def _write_private_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, data, "new", open_private)


def write_atomically(file: Path, data: bytes, key: str, opener: Any = None) -> None:
    """Write `data` to `file` atomically, even on power loss. `key` makes the temporary file name unique."""
    temporary_path = _get_temporary_path(file, key)
    try:
        with open(temporary_path, "wb", opener=opener) as stream:
            if file.exists():
                shutil.copymode(file, temporary_path)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary_path, file)
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_temporary_path(file: Path, key: str) -> Path:
    return file.with_name(f".quiesce-{key}.tmp")


def _encrypt_backup(home: Home, run_id: str, metadata: dict[str, Any], data: bytes) -> bytes:
    """Serialize `metadata` and `data`, encrypted with the run's cipher because file content may contain secrets."""
    return home.get_cipher(run_id).encrypt(json.dumps(metadata).encode() + b"\n" + data)


def _decrypt_backup(home: Home, run_id: str, path: Path) -> tuple[dict[str, Any], bytes]:
    metadata, _, data = home.get_cipher(run_id).decrypt(path.read_bytes()).partition(b"\n")
    return json.loads(metadata), data


@tool(confirm=_get_confirmation_reason, idempotent=True, public=True, origin=_get_file_origin)
def write_file(path: str, content: str, call: Call) -> str:
    """Write text to a file."""
    try:
        return _write_with_backup(path, content, call)
    except OSError as error:  # the write is atomic, so the file is unchanged
        raise ToolError(f"{path} can't be written: {error.strerror}.") from None


def _write_with_backup(path: str, content: str, call: Call) -> str:
    file, home = resolve_call_path(call, path), call.home
    backup = home.get_work_directory(call.run_id) / f"{call.key}.backup"
    previous_data = _read_bytes(file, path) if file.exists() else None
    data = _encode_like_original(previous_data or b"", content)
    digest = hashlib.sha256(data).hexdigest()
    if previous_data is not None and not os.access(file, os.W_OK):
        raise ToolError(f"{path} is read-only.")
    if not backup.exists():
        created_directories = [str(directory) for directory in file.parents if not directory.exists()]
        metadata = {
            "file": str(file),
            "digest": digest,
            "existed": previous_data is not None,
            "folders": created_directories,
        }
        _write_private_file(backup, _encrypt_backup(home, call.run_id, metadata, previous_data or b""))
    else:  # a retry after a crash
        metadata, backup_data = _decrypt_backup(home, call.run_id, backup)
        if previous_data not in (data, backup_data if metadata["existed"] else None):
            raise ToolError(f"Someone changed {path} while this call was interrupted. Read it before writing.")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, data, call.key)
    return f"Wrote {len(content):,} characters to {path}."


@write_file.undo
def _unwrite(call: Call) -> None:
    home = call.home
    backup = home.get_work_directory(call.run_id) / f"{call.key}.backup"
    if not backup.exists():
        return
    metadata, previous_data = _decrypt_backup(home, call.run_id, backup)
    file = Path(metadata["file"])
    if Path(os.path.realpath(file)) != file:
        raise Declined("its path has become a link since, so it is left alone")
    _get_temporary_path(file, call.key).unlink(missing_ok=True)
    current_data = file.read_bytes() if file.is_file() else None
    if current_data != (previous_data if metadata["existed"] else None):
        if current_data is None or hashlib.sha256(current_data).hexdigest() != metadata["digest"]:
            raise Declined("someone has changed the file since, so it is left alone")
        saved_copy = home.get_retained_directory(call.run_id) / hashlib.sha256(bytes(file)).hexdigest()
        if not saved_copy.exists():  # writes are undone newest first, and only the newest content is saved
            _write_private_file(saved_copy, _encrypt_backup(home, call.run_id, {"file": str(file)}, current_data))
        write_atomically(file, previous_data, call.key) if metadata["existed"] else file.unlink()
        call.note = f"`quiesce restore {call.run_id}` brings it back"
    for directory in metadata["folders"]:
        with suppress(OSError):
            os.rmdir(directory)


def restore_files(home: Home, run_id: str) -> list[Path]:
    """Restore the files that the rollback of `run_id` reverted, and return their paths.

    If a path now has different content, the file is restored next to it with `.restored` in its name.
    """
    restored = []
    for saved_copy in sorted(home.get_retained_directory(run_id).glob("[!.]*")):
        metadata, data = _decrypt_backup(home, run_id, saved_copy)
        file = original_path = Path(metadata["file"])
        conflict_count = 0
        while os.path.lexists(file) and not (file.is_file() and file.read_bytes() == data):
            conflict_count += 1
            file = original_path.with_name(
                f"{original_path.stem}.restored{conflict_count if conflict_count > 1 else ''}{original_path.suffix}"
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data, run_id, open_private if conflict_count else None)
        restored.append(file)
    return restored
