"""The Postgres URL and the options for every connection."""

from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from quiesce.errors import ConfigError

SCHEMA = "quiesce"  # separate from any checkpoint and job tables of the host in the same database

# These options detect an unresponsive network within ten seconds.
_DEFAULT_PARAMETERS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}


class Address:
    def __init__(self, url: str) -> None:
        try:
            self._parameters: dict[str, Any] = {**_DEFAULT_PARAMETERS, **conninfo_to_dict(url)}
        except psycopg.Error:  # its message would quote the password
            raise ConfigError(
                "QUIESCE_DATABASE_URL must look like postgresql://user:password@host:5432/database, with any "
                "@, :, / or % in the password percent-encoded. Leave it unset for SQLite."
            ) from None
        self._parameters["options"] = f"{self._parameters.get('options', '')} -c search_path={SCHEMA}".strip()
        self.password = str(self._parameters.get("password", ""))
        host_and_port = ":".join(
            str(self._parameters[name]).rpartition("@")[2] for name in ("host", "port") if name in self._parameters
        )
        self.display_name = f"Postgres at {host_and_port or 'localhost'}/{self._parameters.get('dbname', '')}"

    def build_conninfo(self, name: str) -> str:
        return make_conninfo(**{**self._parameters, "application_name": f"quiesce {name}"})

    def connect(self, name: str) -> psycopg.Connection[Any]:
        return psycopg.connect(self.build_conninfo(name), autocommit=True, client_encoding="utf8")
