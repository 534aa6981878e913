"""The settings of `quiesce serve` and `quiesce worker`."""

from typing import Annotated

from pydantic import Field

from quiesce.settings.base import Amount, Count, Section
from quiesce.settings.skills import Seconds, StringList


class ServiceSettings(Section):
    """Authentication, capacity limits and timeouts of the service."""

    tokens: dict[str, str] = Field(default={}, repr=False)  # bearer tokens by user id
    hosts: StringList = []  # allowed host names, in addition to localhost and IP addresses
    origins: StringList = []  # allowed CORS origins
    model_calls: Count = 16  # maximum concurrent model calls per process
    queue: Annotated[int, Field(ge=0)] = 200  # maximum number of queued runs
    rate: Count = 60  # maximum messages, uploads and memory writes per minute per user
    upload_mb: Count = 1000  # maximum size of a user's directory after an upload
    # Maximum concurrent runs that a process claims from Postgres. Defaults to twice `model_calls`.
    runs: Count | None = None
    cache_seconds: Seconds = 0
    heartbeat_seconds: Amount = 10
    canary_seconds: Seconds = 300
    grace_seconds: Amount = 20
    otel: bool = False
