"""Exceptions shown to users. Each message is one line that states the cause and the fix."""

from importlib.util import find_spec
from typing import Literal

Outage = Literal["transient", "rejected"]  # "rejected" persists until the API key, account or URL is fixed


class QuiesceError(Exception):
    """Base class of all exceptions that Quiesce defines."""


class ConfigError(QuiesceError, ValueError):
    """A setting, a config file or a tool definition is invalid."""


class InputError(QuiesceError, ValueError):
    """A message or an id is invalid."""


class ForeignThread(InputError):
    """The thread belongs to another user."""


class UnknownRun(QuiesceError, LookupError):
    """The database has no run with the requested id."""


class ThreadBusy(QuiesceError):
    """The thread already has an active run."""


class WrongAgent(QuiesceError):
    """The run belongs to another agent."""


class DecisionError(QuiesceError):
    """A decision is late, is a duplicate or does not match its request."""


class StorageError(QuiesceError):
    """The home directory or the database cannot be opened or written."""


class RunLost(StorageError):
    """This process no longer owns the run: it handed the run over, or was presumed dead."""


class Overloaded(QuiesceError):
    """A queue is full or a rate limit is exceeded. `retry_after` is the suggested delay in seconds."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ModelError(QuiesceError):
    """A model call failed."""

    def __init__(
        self, message: str, *, passing: bool = False, retry_after: float | None = None, outage: Outage | None = None
    ) -> None:
        """Initialize the error.

        Args:
            message: The cause and the fix.
            passing: Whether the failure is transient, which allows an immediate retry.
            retry_after: The delay before a retry, in seconds.
            outage: The kind of outage, if the endpoint rather than the request caused the failure.
        """
        super().__init__(message)
        self.outage: Outage | None = outage or ("transient" if passing else None)
        self.passing = passing
        self.retry_after = retry_after


class ToolError(QuiesceError):
    """Raised by a tool to return its message to the model, unchanged, as an error result.

    Args:
        message: The error text that the model receives.
        passing: Whether the failure is transient, so that a retry may succeed.
    """

    def __init__(self, message: str = "", *, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


class Declined(QuiesceError):
    """Raised by an undo or release hook that must not act.

    The effect remains, the receipt reports it with this message, and the hook is not retried.
    """


def require_extra(extra: str, module: str, feature: str) -> None:
    """Raise `ConfigError` if `module`, which `feature` needs and the package extra `extra` installs, is missing."""
    if find_spec(module.partition(".")[0]) is None or find_spec(module) is None:
        raise ConfigError(f'{feature} requires the `{extra}` extra. Install it with: pip install "quiesce[{extra}]"')


def describe_error(error: BaseException) -> str:
    """Format `error` as one line, prefixed with its type unless it is a `QuiesceError`."""
    try:
        text = " ".join(str(error).split())
    except Exception:  # its `__str__` failed
        return type(error).__name__
    if isinstance(error, QuiesceError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
