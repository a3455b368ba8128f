"""A catch-up ends beside busy writers, and exits 0 only with all that came before it."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from restante import Cluster, Delivery, Publisher
from restante.runtime.processes.loading import from_factory
from restante.runtime.store.folder import Folder
from restante.syncing.pair import Pair, topology_of
from restante.testing import Harness
from restante.topology.databases import parse_database
from tests.cluster.test_exit_0_means_equal import problems
from tests.cluster.test_follow import follow, wait_until_equal
from tests.servers import wait_until
from tests.support import Customer, Invoice, restante, shop, status_of


def test_a_blob_that_is_written_in_place_arrives(new_db, start):
    source = new_db(
        "sqlite", "CREATE TABLE t (id INTEGER PRIMARY KEY, data BLOB); INSERT INTO t VALUES (1, zeroblob(2))"
    )
    run = follow(start, source, target := new_db("sqlite"))
    wait_until_equal(source, target)
    run.stop()
    with source.connection.blobopen("t", "data", 1) as blob:
        blob.write(b"ok")
    restante("sync", source.url, target.url, "--data", "sync")
    assert target("SELECT data FROM t") == [(b"ok",)]


@pytest.mark.parametrize(
    "change",
    [
        "REPLACE INTO t (rowid, id) VALUES (1, 'b')",
        "CREATE TEMP TRIGGER hush AFTER UPDATE ON t BEGIN SELECT RAISE(IGNORE); END; UPDATE t SET id = 'b'",
    ],
)
def test_so_does_any_other_write_that_passes_sqlites_triggers(new_db, start, change):
    source = new_db("sqlite", "CREATE TABLE t (id text PRIMARY KEY); INSERT INTO t VALUES ('a')")
    run = follow(start, source, target := new_db("sqlite"))
    wait_until_equal(source, target)
    run.stop()
    source.script(change)
    restante("sync", source.url, target.url, "--data", "sync")
    assert target.column("SELECT id FROM t") == ["b"]


@pytest.mark.parametrize("is_running", [False, True])
def test_a_target_that_is_restored_while_nothing_flows_halts_and_is_reconciled_once_accepted(
    new_db, start, kind, is_running
):
    source = new_db("postgres", "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    run = follow(start, source, target := new_db(kind))
    wait_until_equal(source, target)
    catching_up = ["sync", source.url, target.url, "--data", "sync"]
    run.stop()
    restante(*catching_up)
    if is_running:
        follow(start, source, target)
    target.script("BEGIN; DELETE FROM t WHERE id = 2; UPDATE restante_receipts SET serial = serial - 1; COMMIT")
    if not is_running:
        assert "fewer commits" in restante(*catching_up, code=1)
    wait_until(lambda: "fewer commits" in problems())
    restante("resume", "sync", "--accept")
    if not is_running:
        restante(*catching_up)
    wait_until_equal(source, target)


def test_a_catch_up_ends_beside_a_writer_that_always_gives_a_reason_to_level(new_db, start):
    source = new_db(
        "sqlite", "CREATE TABLE t (n int); INSERT INTO t VALUES (0); CREATE TABLE u (id INTEGER PRIMARY KEY)"
    )
    follow(start, source, target := new_db("sqlite")).stop()
    source("UPDATE t SET n = 1000000")
    with ThreadPoolExecutor(1) as pool:
        catching_up = pool.submit(restante, "sync", source.url, target.url, "--data", "sync")
        writes = "UPDATE t SET n = n + 1; INSERT INTO u DEFAULT VALUES"
        wait_until(lambda: source.script(writes) or catching_up.done(), every=0)
    assert catching_up.result() and max(target.column("SELECT n FROM t")) >= 1_000_000


def test_a_catch_up_names_the_table_that_a_migration_keeps_locked(new_db, start):
    source = new_db("postgres", "CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 1 CHECK (n > 0))")
    follow(start, source, target := new_db("postgres")).stop()
    source.script("BEGIN; ALTER TABLE t ADD COLUMN m int")
    assert "keeps 't' of" in restante("sync", source.url, target.url, "--data", "sync", code=1)


def test_a_catch_up_that_a_migration_overtakes_says_so(new_db, start):
    source = new_db("postgres", "CREATE TABLE t (id int PRIMARY KEY)")
    follow(start, source, target := new_db("postgres")).stop()
    source("INSERT INTO t VALUES (1)")
    source.script("BEGIN; ALTER TABLE t ADD COLUMN n int DEFAULT 3")
    catching_up = ["sync", source.url, target.url, "--data", "sync", "--create"]
    with ThreadPoolExecutor(1) as pool:
        overtaken = pool.submit(restante, *catching_up, code=3)
        wait_until(Folder(Path("sync")).is_running)
        source.script("COMMIT")
    assert "run the same command again" in overtaken.result()
    restante(*catching_up)
    assert target("SELECT * FROM t") == [(1, 3)]


def trickle():
    """Its receiver keeps up, and yet is never idle."""
    app, pulls = shop(), itertools.count()
    app.sources["erp"].feed(name="pull", every=0.01)(lambda _: [([Customer(at := next(pulls))] * (at % 2), at)])
    receiver = app.receiver("slow", delivery=Delivery.AT_LEAST_ONCE, workers=1)

    @receiver.handler(Customer)
    @receiver.handler(Invoice)
    async def handle(message, ctx):
        await anyio.sleep(0.1)

    app.route(app.sources["erp"], receiver)
    return app


@pytest.mark.parametrize("orphans", [0, 1])
def test_a_drain_ends_beside_a_feed_that_always_has_a_little_more(orphans):
    with Cluster(app := from_factory(trickle)) as cluster, Publisher(app, "erp") as out:
        out.publish_many([Invoice(1, 1), *[Invoice(2, 0)] * orphans])
        wait_until(lambda: status_of(app).total("applied") > 10)
        assert cluster.drain(timeout=30).unsettled == orphans


def test_a_catch_up_leaves_later_changes_to_the_next_run(new_db, tmp_path):
    source, target = new_db("sqlite", "CREATE TABLE t (id INTEGER PRIMARY KEY)"), new_db("sqlite")
    pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=tmp_path / "sync")
    with pair.surveying(follows=True) as survey:
        spec = replace(pair.plan(survey, creates=True).spec, catches_up=True)
    with Harness(topology_of(spec, pair.folder)) as exchange:
        for key in (1, 2):
            source("INSERT INTO t VALUES (?)", key)
            exchange.advance(10)
            assert target.count("t") == key - 1
            exchange.drain()
            assert target.count("t") == key
