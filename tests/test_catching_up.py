"""A catch-up ends beside busy writers, and exits 0 only with all that came before it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from restante.syncing.pair import Pair, topology_of
from restante.testing import Harness
from restante.topology.databases import parse_database
from tests.servers import wait_until
from tests.support import restante
from tests.test_exit_0_means_equal import problems
from tests.test_follow import follow, wait_until_equal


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
def test_a_target_that_is_restored_while_nothing_flows_halts_and_is_levelled_once_accepted(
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
