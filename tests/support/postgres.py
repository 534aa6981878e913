"""A real Postgres on loopback, in a temporary directory."""

import glob
import os
import secrets
import shutil
import socket
import subprocess
import tempfile

import psycopg

KEY = "a-key-for-tests-0123456789"
PASSWORD = "pg-" + "8f3kq0zr51vd"


def find_bin_directory():
    """Return the directory of the Postgres executables, or None."""
    initdb_path = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb_path and os.path.dirname(os.path.realpath(initdb_path))


class Postgres:
    def __init__(self, **settings):
        self.folder = tempfile.mkdtemp(prefix="quiesce-postgres-")
        self._user = "nobody" if os.geteuid() == 0 else None  # Postgres does not run as root
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}

    def _run_program(self, program, *arguments):
        command = [os.path.join(find_bin_directory(), program), "-D", f"{self.folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, stdout=-3)

    def __enter__(self):
        with open(f"{self.folder}/password", "w") as file:
            file.write(PASSWORD)
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run_program(
            "initdb", "-U", "quiesce", "--pwfile=password", "-A", "password", "-E", "UTF8", "--no-locale", "-N"
        )
        with open(f"{self.folder}/data/postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        self._run_program("pg_ctl", "-w", "-l", f"{self.folder}/log", "start")

    def stop(self, mode="fast"):
        self._run_program("pg_ctl", "-w", "-m", mode, "stop")

    def url(self, name="postgres", port=None):
        return f"postgresql://quiesce:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def execute_sql(self, statement, url=None):
        with psycopg.connect(url or self.url(), autocommit=True, options="-c search_path=quiesce,public") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create(self, template="template1"):
        """Create a database from `template` and return its URL."""
        self.execute_sql(f"CREATE DATABASE {(name := 'db' + secrets.token_hex(6))} TEMPLATE {template}")
        return self.url(name)

    def drop_database(self, url):
        self.execute_sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
