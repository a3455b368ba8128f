import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from restante.runtime.faults.logs import Throttle, log
from restante.testing import Harness
from tests import servers
from tests.collector import Collector
from tests.drop_folders import watching
from tests.support import Db, Run


def serving(kind, *arguments):
    try:
        server = kind(*arguments)
    except servers.NotInstalled as missing:
        lacking(str(missing))
    with server:
        yield server


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _private_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("RESTANTE_", "OTEL_", "NATS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(log, "filters", [Throttle()])  # or what earlier tests logged could silence this one


def pytest_configure():
    # Under nohup, or in the background, these are ignored, and the programs that tests signal would inherit that.
    for number, default in ((signal.SIGHUP, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler)):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, default)


@pytest.fixture(scope="session")
def postgres():
    yield from serving(servers.Postgres, "fsync=off", "timezone=Asia/Tokyo", "deadlock_timeout=50ms")


@pytest.fixture(scope="session")
def _logical_server():
    yield from serving(servers.LogicalPostgres, "fsync=off", "timezone=Asia/Tokyo", "deadlock_timeout=50ms")


@pytest.fixture
def logical(_logical_server):
    """A PostgreSQL whose changes are captured from its log. Each test finds it with no slots."""
    _logical_server.drop_slots()
    return _logical_server


@pytest.fixture
def pooler(postgres, stack):
    """Starts a pgbouncer with so many connections to each database."""
    return lambda connections: stack.enter_context(contextmanager(serving)(servers.Pgbouncer, postgres, connections))


@pytest.fixture
def nats():
    yield from serving(servers.Nats)


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        for name, value in collector.environment.items():
            monkeypatch.setenv(name, value)
        yield collector


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_db(request, tmp_path, stack):
    """Makes an empty database of a kind, "sqlite", "postgres" or "logical", and runs a script in it."""
    made = []

    def new(kind="sqlite", script=""):
        url = f"sqlite:///{tmp_path}/db{len(made)}.db" if kind == "sqlite" else request.getfixturevalue(kind).database()
        made.append(db := Db(url))
        stack.callback(db.close)
        db.script(script)
        return db

    return new


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def harness(stack):
    return lambda app, raises=False: stack.enter_context(Harness(app, raises=raises))


@pytest.fixture
def start(stack):
    """Starts `restante ...` in the background, and ends it with the test."""

    def started(*arguments, **options):
        run = stack.enter_context(Run(*arguments, **options))
        stack.callback(lambda: print(run.output[-5000:]))
        return run

    return started


@pytest.fixture
def watch(harness):
    """Makes the folder `drop`. Its result returns a harness that watches it, and the messages that it has applied."""
    Path("drop").mkdir()

    def start(**options):
        app, seen = watching(**options)
        return harness(app), seen

    return start
