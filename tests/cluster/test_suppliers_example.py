"""The example of dropped files, as its reader runs it and under random kills."""

import importlib
import subprocess
import sys

import pytest

from tests.cluster.test_examples import example, under_kills  # noqa: F401
from tests.servers import wait_until
from tests.support import restante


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
    with under_kills(12):
        for day in range(4):
            demo.send(day)
        wait_until(lambda: warehouse.count("lines") >= 30_000, 150)
    assert "all 40,000 lines" in demo.check(4)
    counts = restante("status", "app.py", "--json")["receivers"]["warehouse"]["classes"]["Line"]
    assert (counts["applied"], counts.get("superseded", 0)) == (40_000, 0)
