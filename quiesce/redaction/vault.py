"""A run's secrets, which are replaced with placeholders on input and stored only encrypted."""

import dataclasses
import enum
import math
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import from_json, to_json, to_jsonable_python

from quiesce.errors import ToolError
from quiesce.redaction import credentials
from quiesce.redaction.credentials import PLACEHOLDER
from quiesce.redaction.known_secrets import KnownSecrets, replace_spans
from quiesce.utils.text import MAX_DEPTH, replace_surrogates

ANY_ORIGIN = "*"  # origin of model-generated values, which may be sent to any destination
SECRET_TYPE_ORIGIN = "SecretStr"  # origin marker for a value that was received as a `SecretStr`
MAX_ITEMS = 5_000_000
_MAX_JSON_BITS, _MAX_TEXT_BITS = 14_000, 332_193
_URL = re.compile(r"https?://[^\s\"'<>`]+")
_WORD_CHARACTERS = "".join(map(chr, range(33, 127)))


def get_host_origin(url: str) -> str | None:
    try:
        parts = urlsplit(PLACEHOLDER.sub("~", url.strip()))
    except ValueError:
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".lower() if parts.netloc else None


class Vault:
    def __init__(
        self,
        configured: Iterable[str] = (),
        *,
        stored: Iterable[bytes] = (),
        seconds: float = math.inf,
        save: Callable[[str, bytes, float], None] | None = None,
    ) -> None:
        """Create a vault whose secrets expire after `seconds`.

        `save` is called with each secret's placeholder, its serialized entry (an item of `stored`) and its expiry time.
        """
        self.save, self._ttl_seconds = save, seconds
        self._configured_secrets = list(configured)
        self._placeholders: dict[str, str] = {}
        self._entries: dict[str, tuple[str, list[str], float]] = {}
        self._known_secrets = KnownSecrets(self._configured_secrets)
        for data in stored:
            placeholder, value, origins, expires_at = from_json(data)
            self._placeholders[value] = placeholder
            self._entries[placeholder] = (value, origins, expires_at)
            self._register_known_secret(value, origins)

    def __len__(self) -> int:
        return len(self._entries)

    def store_secret(self, value: str, origin: str | None = None) -> str:
        """Store the secret `value`, add `origin` to its origins, and return its placeholder."""
        if not value or PLACEHOLDER.fullmatch(value):
            return value
        placeholder = self._placeholders.get(value)
        if placeholder is None:
            placeholder = self._placeholders[value] = self._generate_placeholder()
            self._entries[placeholder] = (value, [], time.time() + self._ttl_seconds)
        elif origin in (None, ANY_ORIGIN) or origin in self._entries[placeholder][1]:
            return placeholder
        origins = self._entries[placeholder][1]
        origins += [origin] if origin else []
        self._register_known_secret(value, origins)
        if self.save is not None:
            self.save(*self._serialize_entry(placeholder))
        return placeholder

    def _generate_placeholder(self) -> str:
        placeholder = f"[[secret:{secrets.token_hex(4)}]]"
        # Collisions are likely among tens of thousands of secrets.
        return self._generate_placeholder() if placeholder in self._entries else placeholder

    def _serialize_entry(self, placeholder: str) -> tuple[str, bytes, float]:
        value, origins, expires_at = self._entries[placeholder]
        return placeholder, to_json([placeholder, replace_surrogates(value), origins, expires_at]), expires_at

    def dump_entries(self) -> list[tuple[str, bytes, float]]:
        """Return the arguments of `save` for every stored secret."""
        return [self._serialize_entry(placeholder) for placeholder in self._entries]

    def redact(self, text: str, origin: str | None = None) -> str:
        """Replace the secrets in `text` with placeholders. They may later be sent back to their source, `origin`."""
        text = replace_surrogates(text)
        spans = credentials.find_credentials(text, context=origin != ANY_ORIGIN)
        for start, end in spans:
            self._register_known_secret(text[start:end], [])
        if not (spans := [*spans, *self._known_secrets.find_spans(text)]):
            return text
        new_placeholders: set[str] = set()

        def replace_secret(value: str) -> str:
            new_placeholders.update({placeholder := self.store_secret(value, origin)} - {value})
            return placeholder

        text = replace_spans(text, spans, replace_secret)
        for url in _URL.findall(text):  # a secret in a signed URL may be sent back to that URL's host
            for placeholder in new_placeholders.intersection(PLACEHOLDER.findall(url)):
                self.store_secret(self._entries[placeholder][0], get_host_origin(url))
        return text

    def _register_known_secret(self, value: str, origins: list[str]) -> None:
        if SECRET_TYPE_ORIGIN in origins or not credentials.is_plain_word(value):
            self._known_secrets.add(value)

    def redact_data(self, value: Any, origin: str | None = None) -> Any:
        """Convert `value` to JSON-compatible data in which secrets are replaced with placeholders."""
        if isinstance(value, str):
            return self.redact(value, origin)

        # Secret fields are collected first, because another string in `value` may contain one.
        def store_field_secret(secret: str, is_typed: bool) -> str:
            placeholder = self.store_secret(secret, origin)
            return self.store_secret(secret, SECRET_TYPE_ORIGIN) if is_typed else placeholder

        _check_size(value)
        json_data = _to_json_data(value, store_field_secret, origin != ANY_ORIGIN, MAX_DEPTH)
        return map_strings(json_data, lambda text: self.redact(text, origin))

    def reveal(self, text: str, is_allowed: Callable[[list[str]], bool] = lambda origins: True) -> str:
        """Replace the placeholders in `text` with their secrets.

        Raises `ToolError`, with a message for the model, if a secret has expired or `is_allowed` rejects its origins.
        """

        def resolve_placeholder(match: re.Match[str]) -> str:
            entry = self._entries.get(match[0])
            if entry is None or entry[2] < time.time():
                raise ToolError(
                    f"{match[0]} stands for a secret that is no longer held. Get it again from where it "
                    "came from, or ask the user for it."
                )
            if ANY_ORIGIN not in entry[1] and not is_allowed(entry[1]):
                raise ToolError(
                    f"{match[0]} stands for a secret, which can't be passed here. A secret only goes to a "
                    "parameter that is made for one, or back to the file or host that it came from. Leave it out."
                )
            return entry[0]

        return PLACEHOLDER.sub(resolve_placeholder, text)

    def restore(self, value: Any) -> Any:
        """Reverse `redact_data`, to pass `value` to a hook."""

        def restore_string(text: str) -> Any:
            plaintext = self.reveal(text)
            return (
                SecretStr(plaintext)
                if text in self._entries and SECRET_TYPE_ORIGIN in self._entries[text][1]
                else plaintext
            )

        return map_strings(value, restore_string)

    def find_partial_secret(self, text: str) -> int:
        """Return the offset of a possibly incomplete secret at the end of streamed `text`, or `len(text)` if none."""
        if (pem_start := text.rfind("-----BEGIN")) >= 0 and not re.search("-----END[A-Z ]*-----", text[pem_start:]):
            return pem_start if len(text) - pem_start < 20_000 else len(text)
        boundary = len(text)
        for value in self._configured_secrets:  # a configured secret may contain spaces or non-ASCII characters
            offset = text.find(value[0], max(0, len(text) - len(value) + 1))
            while offset >= 0 and not value.startswith(text[offset:]):
                offset = text.find(value[0], offset + 1)
            boundary = boundary if offset < 0 else min(boundary, offset)
        start = len(text[:boundary].rstrip(_WORD_CHARACTERS))
        word = text[start:]
        if not word or len(word) > 4000:
            return boundary
        boundary = start if boundary < len(text) or credentials.may_start_token(word) else boundary
        return (
            min(
                [boundary, *(offset for offset, end in self._known_secrets.find_spans(text) if offset < boundary < end)]
            )
            if boundary < len(text)
            else boundary
        )


def map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, dict):
        return {map_strings(key, transform): map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return value


def _check_size(value: Any) -> None:
    """Raise `ToolError` if `value` expands to over `MAX_ITEMS` items, as a small value with shared references can."""
    level, remaining = [value], MAX_ITEMS
    for _ in range(MAX_DEPTH):
        containers = [node for node in level if isinstance(node, dict | list | tuple)]
        if (remaining := remaining - sum(map(len, containers))) < 0:
            raise ToolError(f"The value has more than {MAX_ITEMS:,} items, or contains itself.")
        if not (level := [item for node in containers for item in (node.values() if isinstance(node, dict) else node)]):
            return


def _to_json_data(
    value: Any,
    store_secret: Callable[[str, bool], str],
    detect_by_name: bool,
    depth: int,
    has_secret_name: bool = False,
) -> Any:
    """Convert `value` to JSON-compatible data, replacing secret fields with the result of `store_secret`.

    `has_secret_name` is true if `value` belongs to a field whose name indicates a secret.
    """
    if isinstance(value, int) and value.bit_length() > _MAX_JSON_BITS:
        if value.bit_length() > _MAX_TEXT_BITS:
            raise ToolError("The value holds an integer of more than 100,000 digits.")
        return str(Decimal(value))  # `str` and JSON parsers reject integers of over 4,300 digits
    if isinstance(value, enum.Enum):
        return _to_json_data(value.value, store_secret, detect_by_name, depth, has_secret_name)
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="replace")
    if has_secret_name and isinstance(value, str) and credentials.may_be_secret(value):
        return store_secret(value, False)
    if value is None or isinstance(value, str | bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, SecretStr | SecretBytes | Secret):
        return store_secret(str(_to_json_data(value.get_secret_value(), store_secret, False, 1)), True)
    if depth == 0:
        raise ToolError(f"The value is nested more than {MAX_DEPTH} deep, or contains itself.")
    if isinstance(value, BaseModel):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        label = next((value[key] for key in ("name", "key", "Name", "Key") if key in value), None)
        names = {key: label if key in ("value", "Value") else key for key in value}
        return {
            str(key): _to_json_data(
                item, store_secret, detect_by_name, depth - 1, detect_by_name and credentials.is_secret_name(names[key])
            )
            for key, item in value.items()
        }
    if isinstance(value, tuple) and len(value) == 2 and detect_by_name:  # such as a header
        first = _to_json_data(value[0], store_secret, detect_by_name, depth - 1, has_secret_name)
        return [
            first,
            _to_json_data(
                value[1], store_secret, detect_by_name, depth - 1, has_secret_name or credentials.is_secret_name(first)
            ),
        ]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_to_json_data(item, store_secret, detect_by_name, depth - 1, has_secret_name) for item in value]
    if hasattr(value, "__next__"):  # an open file or a generator, which iteration would consume
        return repr(value)
    return _to_json_data(to_jsonable_python(value, fallback=str), store_secret, detect_by_name, depth - 1)
