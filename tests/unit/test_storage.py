"""Limits, full disks, damage and restored backups."""

import gc
import shutil
import sqlite3
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import lmdb
import pytest

from restante import Cluster, Publisher, RestanteError, StoreFull, Topology
from restante.runtime.processes.loading import from_factory
from restante.runtime.store import local_pool, node
from restante.runtime.store.handles import Sync
from restante.runtime.store.lmdb_file import LmdbFile
from restante.runtime.store.migrations import runner
from restante.topology.errors import StoreError
from tests.servers import wait_until
from tests.support import (
    Customer,
    Invoice,
    Line,
    app_file,
    into_list,
    restante,
    shop,
    shop_schema,
    status_of,
    table_shop,
    wait_for_count,
)


@dataclass
class Page:
    path: str
    up: str | None = None


def test_long_keys_that_differ_only_at_the_end_stay_apart(harness, monkeypatch):
    monkeypatch.setattr("restante.runtime.store.journal.Journal.MAX_RECORDS", 1)
    monkeypatch.setattr("restante.runtime.store.journal.Journal.RESIDENT", 0)
    app = Topology("pages")
    app.message(key="path", parents={"up": "Page"})(Page)
    app.source("erp")
    seen = into_list(app, classes=[Page])
    exchange, (one, other) = harness(app), ("x" * 1999 + end for end in "ab")
    for page in (Page("child a", one), Page("child b", other), Page(other)):
        exchange.publish(page)
        exchange.advance(0)
    assert seen == [Page(other), Page("child b", other)]


def fill(out):
    for count in range(10**6):
        try:
            out.publish_many(Customer(count * 100 + n, f"{count} {n}".ljust(500)) for n in range(50))
        except StoreFull as full:
            return count * 50, str(full)


def test_a_full_store_refuses_before_accepting_and_still_drains(harness):
    seen = into_list(app := shop(max_bytes=2**20))
    exchange = harness(app)
    accepted, error = fill(exchange.publisher())
    assert accepted > 1000 and "max_bytes" in error
    exchange.drain()
    assert len(seen) == accepted
    assert fill(exchange.publisher())[0] > accepted / 2  # what is settled has been reclaimed


@pytest.mark.slow
def test_a_pool_full_of_waiting_children_still_takes_their_parent(harness):
    into_list(app := shop(max_bytes=2**20))
    exchange, sent = harness(app), 0
    while not any(heartbeat.problem.text for heartbeat in exchange._exchange.heartbeats.values()):
        sent += exchange.publisher().publish_many(Line(sent + n, 1) for n in range(1000))
        exchange.advance(0)
    assert any("max_bytes" in heartbeat.problem.text for heartbeat in exchange._exchange.heartbeats.values())
    exchange.publish(Invoice(1, None))
    exchange.advance(5)
    assert exchange.counts() == {"applied": sent + 1}


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "data").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_refuses_new_messages_and_the_exchange_resumes(new_db, small_disk):
    db = new_db("sqlite", shop_schema())
    app = from_factory(table_shop, db.url)
    with Publisher(app, "erp") as out:
        (small_disk / "run" / "other").write_bytes(bytes(12 * 2**20))
        accepted, error = fill(out)
        assert "disk" in error
        with Cluster(app) as cluster:
            subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/run/other"], capture_output=True)
            wait_until(lambda: status_of(app).problems or cluster.status().total("applied") == accepted)
            (small_disk / "run" / "other").unlink()
            assert cluster.drain().total("applied") == accepted
            assert out.publish(Customer(-1))
            cluster.drain()
    assert db.count("customers") == accepted + 1


def test_failing_writes_to_the_local_pool_lose_and_fail_nothing(harness, monkeypatch, caplog):
    seen = into_list(app := shop())
    exchange, write = harness(app), LmdbFile.write
    exchange.advance(0)

    def failing(file, **options):
        if ".pool." in file.path.name:
            raise StoreError("Input/output error")
        return write(file, **options)

    exchange.publisher().publish_many(map(Customer, range(100)))
    with monkeypatch.context() as patch:
        patch.setattr(LmdbFile, "write", failing)
        exchange.advance(10)
        assert not seen and exchange.counts() == {"queued": 100} and len(caplog.records) == 1
    exchange.advance(1)
    assert exchange.counts() == {"applied": 100}


KILLED_WRITER = """
import os, sqlite3
db = sqlite3.connect("target.db", isolation_level=None)
db.executescript({schema!r} + "PRAGMA cache_size = 1; BEGIN")
db.executemany("INSERT INTO customers VALUES (?, ?)", ((key, f"{{key:0999}}") for key in range(2000)))
os._exit(0)
"""


def test_a_target_whose_writer_was_killed_with_a_journal_open_is_used_again(harness):
    subprocess.run([sys.executable, "-c", KILLED_WRITER.format(schema=shop_schema())], check=True)
    assert Path("target.db-journal").stat().st_size
    exchange = harness(table_shop("sqlite:///target.db"))
    exchange.publish(Customer(1))
    assert not exchange.drain().unsettled
    with closing(sqlite3.connect("target.db")) as db:
        assert db.execute("SELECT * FROM customers").fetchall() == [(1, None)]


def test_settled_frames_are_reclaimed(harness):
    into_list(app := shop(), "one")
    into_list(app, "two")
    exchange = harness(app)
    exchange.publisher().publish_many([*(Invoice(n, n) for n in range(5000)), *map(Customer, range(5000))])
    exchange.drain()
    for store, frames in [(exchange._context.node, node.FRAMES), (exchange._context.pool("one"), local_pool.FRAMES)]:
        with store.read() as txn:
            assert not list(frames.values(txn))


def damage(path, text):
    data = path.read_bytes()
    assert text in data
    with path.open("r+b") as file:
        file.write(data.replace(text, text.upper()))


def test_a_damaged_payload_is_reported_and_never_applied(new_db):
    db = new_db("sqlite", shop_schema())
    file, app = app_file(table_shop, db.url)
    with Publisher(app, "erp") as out:
        out.publish_many([Customer(1, "first"), Customer(2, "second"), Customer(3, "third")])
    damage(Path("data/store/node.lmdb"), b"second")
    assert "is damaged" in restante("run", file, "--drain", code=3)
    assert db.column("SELECT email FROM customers ORDER BY id") == ["first", "third"]


def pages():
    app = Topology("pages", data_dir=Path("data").absolute())
    app.message(key="path")(Page)
    app.source("erp")
    into_list(app, classes=[Page])
    return app


@pytest.mark.slow
def test_a_damaged_frame_holds_its_stream_until_it_is_given_up(start):
    file, app = app_file(pages)
    with Publisher(app, "erp") as out:
        out.publish(Page("broken"))
        damage(Path("data/store/node.lmdb"), b"broken")
        out.publish(Page("sound"))
    start("run", file).wait_for("is damaged")
    assert "Discarded 1 message" in restante("resume", file, "--accept")
    wait_for_count(app, 1)


@pytest.mark.slow
def test_a_store_of_a_newer_format_is_refused():
    file, _ = app_file(pages)
    restante("status", file)
    with lmdb.open("data/store/node.lmdb", subdir=False, max_dbs=64) as env, env.begin(write=True) as txn:
        txn.put(b"version", b"3", db=env.open_db(b"format", txn=txn))
    assert "has format 3" in restante("run", file, code=1)


def publish_and_run(file, app, keys, code=0):
    with Publisher(app, "erp") as out:
        out.publish_many(map(Customer, keys))
    return restante("run", file, "--drain", code=code)


@pytest.mark.slow
@pytest.mark.parametrize("new", [10, 60])
@pytest.mark.parametrize("restored", ["store/node.lmdb", "store"])
def test_a_restored_data_folder_is_noticed_and_no_new_message_is_taken_for_old(new_db, new, restored):
    db, place = new_db("sqlite", shop_schema()), Path("data", restored)
    file, app = app_file(table_shop, db.url)
    publish_and_run(file, app, range(100))
    subprocess.run(["cp", "-a", place, "backup"], check=True)
    publish_and_run(file, app, range(100, 150))
    shutil.rmtree(place) if place.is_dir() else place.unlink()
    Path("backup").rename(place)
    assert "restored" in publish_and_run(file, app, range(1000, 1000 + new), code=1)
    assert db.count("customers") == 150
    restante("resume", file, "--accept")
    restante("run", file, "--drain")
    assert db.count("customers") == 150 + new


@pytest.mark.slow
def test_a_restored_target_is_noticed(new_db):
    db = new_db("sqlite", shop_schema())
    file, app = app_file(table_shop, db.url)
    publish_and_run(file, app, range(100))
    db.connection.backup(backup := sqlite3.connect(":memory:"))
    publish_and_run(file, app, range(100, 150))
    backup.backup(db.connection)
    assert "restored or replaced" in publish_and_run(file, app, [150], code=1)
    assert "halted" in restante("status", file, "--check", code=3) and db.count("customers") == 100


@pytest.mark.parametrize("by_collector", [False, True])
def test_a_store_opens_while_another_thread_lets_go_of_it(by_collector):
    def opened():
        return LmdbFile.open(Path("store.lmdb"), ["table"], 2**20, Sync.NEVER, runner.slices)

    def read():
        with opened().read() as txn:
            return txn.raw.get(b"key", db=txn.dbs["table"])

    with (file := opened()).write() as txn:
        txn.raw.put(b"key", b"value", db=txn.dbs["table"])
    file.cycle = file if by_collector else None
    with ThreadPoolExecutor(1) as other:
        found = []
        # This runs when no one can find the old handle any more, and it is not closed yet.
        weakref.finalize(file, lambda: found.append(other.submit(read).result()))
        del file, txn
        gc.collect()
    assert found == [b"value"]
    lmdb.open("store.lmdb", subdir=False).close()  # which LMDB would refuse beside a handle that stayed open


def test_a_publisher_whose_folder_was_removed_says_so():
    with Publisher(pages(), "erp") as out:
        shutil.rmtree("data")
        with pytest.raises(RestanteError, match="removed or replaced"):
            out.publish(Page("lost"))
