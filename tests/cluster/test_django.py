"""The Django example's project, with real processes: on PostgreSQL, and under Django's test runner."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.test_examples import under_kills
from tests.depot.setup import drop_connections, settings_of
from tests.support import ROOT, restante

TESTS = """
from django.test import TestCase, TransactionTestCase

import demo
from restante import Cluster, RestanteError
from restante.testing import Harness


class Views(TestCase):
    def test_publishing(self):
        demo.trade(5)


class Exchange(TransactionTestCase):
    databases = "__all__"

    def test_once(self):
        with Harness(demo.app) as harness:
            demo.trade(20)
            harness.drain()
        self.assertNotIn("of 0 orders", demo.check())

    test_twice = test_once

    def test_a_cluster_is_refused(self):
        with self.assertRaisesRegex(RestanteError, "use restante.testing.Harness"), Cluster(demo.app):
            pass
"""
LATE_IMPORT = """
from django.test import TransactionTestCase

from restante import Cluster, RestanteError


class Exchange(TransactionTestCase):
    databases = "__all__"

    def test_a_cluster_is_refused(self):
        from app import app

        with self.assertRaisesRegex(RestanteError, "use restante.testing.Harness"), Cluster(app):
            pass
"""


@pytest.fixture(autouse=True)
def _project(tmp_path):
    junk = shutil.ignore_patterns("*.db*", ".restante", "__pycache__")
    shutil.copytree(ROOT / "examples/django_shop", tmp_path, ignore=junk, dirs_exist_ok=True)


def append(file, code):
    Path(file).write_text(f"{Path(file).read_text()}\n{code}\n")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_on_postgres_nothing_is_repeated_through_kills_and_dropped_connections(new_db):
    shop, warehouse = new_db("postgres"), new_db("postgres")
    databases = {"default": settings_of(shop), "warehouse": settings_of(warehouse)}
    append("settings.py", f"DATABASES = {databases}")
    append("settings.py", "LOGGING = {'version': 1}")
    python("-c", "import demo; demo.set_up()")
    append(
        "app.py",
        """
import logging

def backend():
    return django.db.connections["default"].cursor().execute("SELECT pg_backend_pid()").fetchone()

at_import = backend()

@warehouse.lifespan
def has_its_own_connection():
    if backend() == at_import:
        open("shared", "w").close()
    if not logging.getLogger("restante").disabled:
        open("logs", "w").close()
    yield
""",
    )
    restante("check", "app.py")
    with under_kills(6):
        python("-c", "import demo; demo.trade(60)")
        drop_connections(warehouse)
        python("-c", "import demo; demo.trade(60)")
    assert "its one shipment" in python("-c", "import demo; print(demo.check())")
    assert warehouse.count("warehouse_shipment") > 50 and Path("logs").exists() and not Path("shared").exists()


@pytest.mark.parametrize("tests", [TESTS, LATE_IMPORT], ids=["imported first", "imported in a test"])
def test_djangos_test_runner_never_reaches_the_real_databases(tests):
    append("settings.py", "for alias, each in DATABASES.items(): each['TEST'] = {'NAME': f'test_{alias}.db'}")
    Path("test_it.py").write_text(tests)
    python("-m", "django", "test", "--settings=settings", "test_it")
    assert not Path("shop.db").exists() and not Path("warehouse.db").exists()
