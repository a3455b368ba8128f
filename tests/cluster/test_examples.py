"""Each example as its reader runs it, and again under random kills."""

import asyncio
import importlib
import random
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest

from restante.runtime.operations.status import StatusReader
from tests.servers import wait_until
from tests.support import ROOT, Db, Run, restante


@pytest.fixture
def example(tmp_path, monkeypatch):
    def copy(name):
        junk = shutil.ignore_patterns("*.db*", ".restante", "databases", "__pycache__")
        monkeypatch.chdir(folder := shutil.copytree(ROOT / "examples" / name, tmp_path / name, ignore=junk))
        monkeypatch.syspath_prepend(folder)

    monkeypatch.setenv("CRM_URL", "")
    monkeypatch.setenv("PROVIDER_SECRET", "of the test")
    yield copy
    for module in ("app", "demo", "server", "service"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("name", "script", "says"),
    [
        ("shop", "shop.py", "12,000 picks"),
        ("fastapi_shop", "demo.py", "90 orders is booked with its payment's last state"),
        ("django_shop", "demo.py", "orders has its one shipment"),
        ("crm", "demo.py", "200 payments were charged once and booked"),
        ("unpaid_orders", "demo.py", "Each of 300 orders was closed once"),
        ("branches", "demo.py", "41 branches have their region's catalogue, and 8,100 sales"),
    ],
)
def test_an_example_runs_and_runs_again(example, name, script, says):
    example(name)
    for _ in range(1 if name in ("branches", "unpaid_orders") else 2):
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=150)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert says in done.stdout and "HTTP Request" not in done.stderr


@contextmanager
def under_kills(kills):
    """Kills go on until the block has ended and there have been that many. Then the exchange drains."""
    luck, done = random.Random(6), threading.Event()

    def keep_killing():
        count = 0
        while count < kills or not done.is_set():
            threading.Event().wait(luck.uniform(0.05, 0.4))  # the instant is meant to be random
            run.restart() if (count := count + 1) == kills // 2 else run.kill_one(luck)

    with Run("run", "app.py") as run:
        (killer := threading.Thread(target=keep_killing)).start()
        try:
            yield
        finally:
            done.set()
            killer.join()
    restante("run", "app.py", "--drain")


def test_the_books_end_right_under_kills(example):
    example("fastapi_shop")
    (demo := importlib.import_module("demo")).set_up()
    with under_kills(12):
        asyncio.run(demo.trade(200))
    assert "Each of 180 orders" in demo.check(200)
    events, status = sum(len(demo.history(order)) for order in range(200)), StatusReader(demo.app).read()
    assert status.total("applied", "superseded") == 180 + events and status.total("superseded")
    assert status.sources["provider"].classes["Payment"]["duplicate"] == events
    assert not status.total("failed", "waiting", "queued")


class KilledService(httpx.AsyncHTTPTransport):
    """Leads to `uvicorn service:api`, kills that now and then, and repeats each request that got no answer."""

    def __init__(self):
        super().__init__(uds="service.sock")
        self.kills, self._luck = 0, random.Random(3)
        self._start()

    def _start(self):
        command = [sys.executable, "-m", "uvicorn", "service:api", "--uds", "service.sock", "--log-level", "error"]
        self.process = subprocess.Popen(command)

    async def handle_async_request(self, request):
        while True:
            try:
                await (response := await super().handle_async_request(request)).aread()
                break
            except httpx.TransportError:
                assert self.process.poll() is None
                await asyncio.sleep(0.05)
        if self._luck.random() < 0.015:  # while the other requests are at any point
            self.kills += 1
            self.process.kill(), self.process.wait(), self._start()
        return response


def test_the_books_end_right_when_the_service_is_killed_too(example, monkeypatch, stack):
    example("fastapi_shop")
    (demo := importlib.import_module("demo")).set_up()
    service = KilledService()
    stack.callback(lambda: (service.process.kill(), service.process.wait()))
    monkeypatch.setattr(httpx, "ASGITransport", lambda api: service)
    with under_kills(6):
        asyncio.run(demo.trade(60))
    assert "Each of 54 orders" in demo.check(60) and service.kills > 2
    payments = StatusReader(demo.app).read().receivers["books"].classes["Payment"]
    assert payments["applied"] + payments["superseded"] == sum(len(demo.history(order)) for order in range(60))


def test_the_django_warehouse_ends_right_under_kills(example):
    example("django_shop")

    def demo(code):  # Django can be set up only once in a process
        return subprocess.check_output([sys.executable, "-c", f"import demo; {code}"], text=True, timeout=150)

    demo("demo.set_up()")
    with under_kills(12):
        demo("demo.trade(400)")
    assert "its one shipment" in demo("print(demo.check())")


def test_the_crm_ends_right_under_kills(example):
    example("crm")
    crm = (demo := importlib.import_module("demo")).set_up()
    with under_kills(12):
        demo.sell(400)
    crm.stop()
    assert "400 payments" in demo.check(crm, 400) and crm.throttled and crm.outages
    assert Db("sqlite:///books.db").count("receipts") == 400


def test_unpaid_orders_are_cancelled_once_under_kills(example):
    example("unpaid_orders")
    (demo := importlib.import_module("demo")).set_up()
    reader, pays = StatusReader(demo.app), {}

    def have_ended():
        return sum(each.ended.fired + each.ended.cancelled for each in reader.read().schedules) >= len(pays)

    with under_kills(12):
        for _ in range(6):  # so that orders, payments and deadlines all meet kills
            pays.update(demo.sell(60))
            wait_until(lambda: reader.read().total("applied") >= len(pays) + sum(pays.values()))
        wait_until(have_ended)
    assert "Each of 360 orders" in demo.check(pays)
    (deadlines,), db = reader.read().schedules, Db("sqlite:///billing.db")
    came = db.count("events WHERE event IN ('cancelled', 'deadline ignored')")
    assert (deadlines.scheduled, deadlines.ended.fired, deadlines.ended.cancelled) == (0, came, 360 - came)
    assert 120 <= came < 360


def test_the_branches_end_right_under_kills(example):
    example("branches")
    (demo := importlib.import_module("demo")).set_up()
    with under_kills(8):
        demo.trade(0)
    demo.open_branch()
    with under_kills(8):
        demo.restante("resend", "--to", "west-40")
        demo.trade(1)
    assert "41 branches" in demo.check(8100)
