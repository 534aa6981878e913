"""Maps bearer tokens to user ids."""

import hashlib
import inspect
import os
from collections.abc import Awaitable, Callable

from quiesce.errors import ConfigError, InputError
from quiesce.runtime.session import Resources
from quiesce.settings import LOCAL_USER
from quiesce.settings.skills import Environment
from quiesce.utils.text import validate_id

type Authenticate = Callable[[str], Awaitable[str | None] | str | None]


def _hash_token(token: str) -> bytes:
    """Return the SHA-256 of `token`. Looking up a digest leaks no timing information about the token."""
    return hashlib.sha256(token.encode()).digest()


class TokenRegistry:
    def __init__(self, resources: Resources, tokens_by_user: dict[str, str], authenticate: Authenticate | None) -> None:
        self._resources, self._authenticate = resources, authenticate
        self._users_by_digest: dict[bytes, str] = {}
        self.generated_token: str | None = None
        self.min_length = float("inf")
        for user_id, token in Environment("service.tokens").expand_variables(tokens_by_user).items():
            self._add_token(user_id, token.strip())
        if (token := os.environ.get("QUIESCE_TOKEN", "").strip()) and _hash_token(token) not in self._users_by_digest:
            self._add_token(LOCAL_USER, token)

    def _add_token(self, user_id: str, token: str) -> None:
        try:
            validate_id(user_id, "user's name")
        except InputError as error:
            raise ConfigError(f"service.tokens: {error}") from None
        if not token or not token.isascii() or not token.isprintable() or " " in token:
            raise ConfigError(f"The token of {user_id!r} must be non-empty printable ASCII without spaces.")
        if self._users_by_digest.setdefault(_hash_token(token), user_id) != user_id:
            raise ConfigError(
                f"{user_id!r} and {self._users_by_digest[_hash_token(token)]!r} have the same token. "
                "Each token in service.tokens must be unique."
            )
        self.min_length = min(self.min_length, len(token))
        self._resources.config.secrets.append(token)

    @property
    def is_configured(self) -> bool:
        return bool(self._users_by_digest) or self._authenticate is not None

    def ensure_token(self) -> None:
        """If no token is configured, derive one from the master key.

        The derived token is identical across restarts and machines, and is never stored.
        """
        if not self.is_configured:
            self.generated_token = self._resources.store.home.derive_key("console token").hex()[:48]
            self._add_token(LOCAL_USER, self.generated_token)

    async def get_user(self, header: str) -> str | None:
        """Return the user id for the Authorization `header`, or None if its token is missing or unknown."""
        scheme, _, token = header.strip().partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            return None
        if (user_id := self._users_by_digest.get(_hash_token(token))) is not None or self._authenticate is None:
            return user_id
        result = self._authenticate(token)
        result = await result if inspect.isawaitable(result) else result
        if not isinstance(result, str | None):  # e.g. False, which must not be coerced to a user id
            raise ConfigError(f"authenticate must return a user id (str) or None, not {type(result).__name__}.")
        return validate_id(result, "user_id") if result else None
