"""The example of dropped files, as its reader runs it and under random kills."""

import importlib
import subprocess
import sys

import pytest

from restante.runtime.operations.status import StatusReader
from restante.runtime.scheduling.layout import Layout
from tests.cluster.test_examples import example, under_kills  # noqa: F401
from tests.servers import wait_until
from tests.support import Run, kill, worker_pids


@pytest.fixture
def warehouse(example, new_db, monkeypatch):  # noqa: F811
    example("suppliers")
    monkeypatch.setenv("WAREHOUSE_URL", (db := new_db("postgres")).url)
    return db


def test_the_example_runs_and_runs_again(warehouse):
    for lines in ("3,000", "6,000"):
        done = subprocess.run([sys.executable, "demo.py"], capture_output=True, text=True, timeout=150)
        assert done.returncode == 0 and f"all {lines} lines" in done.stdout, done.stderr


def test_each_row_is_read_once_under_kills(warehouse):
    (demo := importlib.import_module("demo")).set_up()
    demo.SHIPMENTS = 500  # so that a file takes several commits
    app = importlib.import_module("app").app
    status, (reader,) = StatusReader(app), Layout(app).formation("supplier").workers

    def taken():
        return status.read().total("queued", "waiting", "applied")

    with Run("run", "app.py"):  # random kills seldom meet the worker that reads, so it gets some of its own
        for day in range(2):
            before = taken()
            demo.send(day)
            for more in (1, 5000):
                wait_until(lambda goal=before + more: taken() >= goal, 60)
                kill(worker_pids(app)[str(reader)])
    with under_kills(12):
        for day in range(2, 4):
            demo.send(day)
    assert "all 40,000 lines" in demo.check(4)
    assert status.read().total("applied", "superseded", "failed") == 40_000 + 4 * (demo.SHIPMENTS + demo.PRODUCTS)
