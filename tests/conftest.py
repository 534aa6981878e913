import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import postgres as pg
from support import world
from support.server import ScriptedServer
from support.service import ServiceProcess
from support.site import Site, run_mail_server

from quiesce.checkpoints.ledger import LedgerEntry
from quiesce.checkpoints.store import Store

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("QUIESCE_", "OPENAI_"))]:
    del os.environ[name]
os.environ.update(
    LANGGRAPH_CLI_NO_ANALYTICS="1",
    LANGGRAPH_NO_VERSION_CHECK="true",
    LANGSMITH_TRACING="false",
    no_proxy="127.0.0.1,localhost",
    PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).with_name("integration"))]),
)


@pytest.fixture(scope="session")
def shared_server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")
    monkeypatch.setenv("QUIESCE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def server(shared_server, monkeypatch):
    for name, value in shared_server.env.items():
        monkeypatch.setenv(name, value)
    for records in (
        shared_server.requests,
        shared_server.auxiliary_requests,
        shared_server.queued_responses,
        shared_server.duplicate_actions,
    ):
        records.clear()
    return shared_server


@pytest.fixture(scope="session")
def postgres():
    if not pg.find_bin_directory():
        (pytest.fail if os.environ.get("CI_NEEDS_ALL") else pytest.skip)("Postgres is not installed")
    with pg.Postgres(fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def migrated(postgres, tmp_path_factory):
    """Return the name of a migrated template database."""
    url, directory = postgres.create(), tmp_path_factory.mktemp("migrated")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUIESCE_SECRET_KEY", pg.KEY)
        db = Store(directory, url, directory).db
        db.submit(lambda connection: None).result()
        db.close()
    return url.rpartition("/")[2]


@pytest.fixture
def database(postgres, migrated, monkeypatch):
    monkeypatch.setenv("QUIESCE_DATABASE_URL", url := postgres.create(migrated))
    monkeypatch.setenv("QUIESCE_SECRET_KEY", pg.KEY)
    monkeypatch.setenv("QUIESCE_LEASE_SECONDS", "3")
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def storage(request):
    """Run the test on SQLite and on Postgres."""
    if request.param == "postgres":
        request.getfixturevalue("database")
    return request.param


def pytest_collection_modifyitems(items):
    """Deselect the Postgres variants of tests marked `sqlite`, which inspect the database file."""

    def is_sqlite_test_on_postgres(item):
        return item.get_closest_marker("sqlite") and getattr(item, "callspec", None) and "postgres" in item.callspec.id

    items[:] = [item for item in items if not is_sqlite_test_on_postgres(item)]


@pytest.fixture
def launch(server):
    """Yield a function that starts `quiesce serve` or `quiesce worker`. Teardown kills the processes."""
    processes = []
    yield lambda *arguments, **options: processes.append(ServiceProcess(*arguments, **options)) or processes[-1]
    for process in processes:
        process.kill()


@pytest.fixture
def instant_settling(monkeypatch):
    """Disable the settlement delay, for tests with no request in flight when the process is killed."""
    monkeypatch.setattr(LedgerEntry, "settles_at", 0.0)


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def smtp():
    with run_mail_server() as server:
        yield server


@pytest.fixture
def thread():
    return str(uuid.uuid4())


@pytest.fixture
async def agent(server):
    async with world.create_agent() as agent:
        yield agent


@pytest.fixture(scope="session")
def dev_server(shared_server, tmp_path_factory):
    """Run `langgraph dev` with blocking-call detection enabled. Yield its URL and its home directory."""
    directory = tmp_path_factory.mktemp("dev")
    (directory / "app.py").write_text("from support import world\n\ngraph = world.create_agent().compile()\n")
    project_config = json.loads((Path(__file__).parent.parent / "langgraph.json").read_text())
    graphs = {"shipped": project_config["graphs"]["agent"], "agent": "./app.py:graph"}
    (directory / "langgraph.json").write_text(json.dumps({**project_config, "graphs": graphs}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {name: value for name, value in {**os.environ, **shared_server.env}.items() if name != "QUIESCE_HOME"}
    command = [Path(sys.executable).with_name("langgraph"), "dev", "--no-browser", "--port", str(port)]
    with open(directory.with_suffix(".log"), "w") as log:
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 90
        while True:
            with suppress(OSError), urllib.request.urlopen(f"{url}/ok"):
                break
            assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
            time.sleep(0.2)
        yield url, directory / ".quiesce"
    finally:
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.Error):
                member.kill()
        process.wait()
