"""The commands and a topology, with capture from the log."""

import subprocess

import pytest

from restante import Topology, TopologyError
from restante.runtime.store.folder import Folder
from restante.syncing.pair import stored_spec
from restante.syncing.retention import retained_bytes
from restante.testing import Harness
from restante.topology.databases import parse_database
from tests.cluster.test_follow import LIVE, follow, from_tables, tables_app, wait_until_equal
from tests.conformance.test_log_publication import identities, is_clean
from tests.servers import wait_until
from tests.support import Customer, Invoice, app_file, restante

ROWS = "INSERT INTO customers (id) VALUES (1), (2), (3);"


def test_a_pair_moves_between_the_kinds_and_loses_nothing(new_db, start):
    source, target = new_db("logical", LIVE + ROWS), new_db("sqlite")
    command = ("sync", source.url, target.url, "--create", "--follow", "--data", "sync")
    for key, (options, said) in enumerate(
        [((), "from the log"), (("--capture", "triggers"), "with triggers"), (("--capture", "log"), "from the log")], 1
    ):
        source.script(f"DELETE FROM customers WHERE id = {key}; INSERT INTO notes VALUES (NULL, 'stopped')")
        run = start(*command, *options)
        source(f"INSERT INTO customers (id) VALUES ({key + 10})")
        wait_until_equal(source, target)
        assert run.stop() == 0 and said in run.output
        has_slot = said == "from the log"
        assert has_slot == ("slot keeps the source's log" in run.output) == (not is_clean(source))
        assert has_slot == (not source.count("pg_trigger WHERE tgname ~ '^restante'"))


def test_a_stopped_pair_catches_up_heals_is_repaired_and_leaves_nothing(logical, new_db, start, tmp_path, monkeypatch):
    source, target = new_db("logical", LIVE + ROWS), new_db("postgres")
    run, pair = follow(start, source, target), (source.url, target.url, "--data", "sync")
    wait_until_equal(source, target)
    target("DELETE FROM customers WHERE id = 3")
    assert "running sync" in restante("verify", *pair, "--repair", "--yes")
    assert run.stop() == 0 and "hunter2" not in run.output and "Not created" not in run.output
    spec = stored_spec(Folder(tmp_path / "sync"))
    assert retained_bytes(parse_database(spec.source), spec.name, "source") is None
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    assert retained_bytes(parse_database(spec.source), spec.name, "source") > 0
    source("DELETE FROM customers WHERE id = 1")
    logical.drop_slots()
    assert "Not created" not in restante("sync", *pair, "--create")
    assert target.column("SELECT id FROM customers ORDER BY id") == [2, 3]
    target("INSERT INTO notes VALUES (2, 'ours')")
    assert "Repaired" in restante("verify", *pair, "--repair", "--yes") and not target.count("notes")
    assert "replication slot and its publication" in restante("uninstall", *pair)
    assert is_clean(source) and set(identities(source).values()) == {"d"}


def test_a_dump_brings_a_publication_that_can_be_removed_by_name(logical, new_db, start):
    source, target = new_db("logical", LIVE + "ALTER TABLE notes REPLICA IDENTITY FULL"), new_db("logical")
    follow(start, source, new_db("sqlite")).stop()
    dump = subprocess.check_output([logical.bin / "pg_dump", source.url])
    subprocess.run([logical.bin / "psql", "-q", target.url], input=dump, check=True, capture_output=True)
    name = target.column("SELECT pubname FROM pg_publication")[0].rpartition("_")[0]
    restante("uninstall", target.url, "--log", name)
    assert is_clean(target) and source.count("pg_replication_slots") == 1
    assert identities(target) == {"customers": "d", "invoices": "d", "lines": "d", "notes": "f"}


@pytest.mark.parametrize(("kind", "reason"), [("sqlite", "has no log"), ("postgres", "wal_level is replica")])
def test_the_log_is_refused_before_anything_is_changed(new_db, kind, reason):
    pair = new_db(kind, LIVE).url, (target := new_db("sqlite")).url
    assert reason in restante("sync", *pair, "--create", "--follow", "--capture", "log", code=2)
    assert not target.count("sqlite_master")


def test_a_topology_refuses_a_kind_that_there_is_not():
    with pytest.raises(TopologyError, match="capture= of source 'erp' is 'wal'"):
        Topology("shop").source("erp", database="sqlite:///shop.db", capture="wal")


def test_a_topology_keeps_its_kind_and_uninstalls_it(new_db):
    db = new_db("logical", LIVE + ROWS)
    name, _ = app_file(tables_app, db.url)
    assert "Capturing changes from the log" in restante("run", name, "--drain")
    db("INSERT INTO customers (id) VALUES (4)")
    restante("run", name, "--drain")
    assert restante("status", name, "--json")["receivers"]["warehouse"]["applied"] == 4
    restante("uninstall", name)
    assert is_clean(db)
    app = tables_app(db.url)
    for app.sources["erp"].capture in ("triggers", ""):
        Harness(app).close()
        assert db.count("pg_trigger WHERE tgname ~ '^restante'")


def test_a_harness_hears_the_log_and_the_outbox_and_leaves_no_slot(new_db):
    db = new_db("logical", LIVE + "INSERT INTO customers (id) VALUES (1)")
    app, seen = from_tables(db.url, ignore=["agent"])
    with Harness(app) as exchange:
        exchange.drain()
        db.script("SET synchronous_commit = off; UPDATE customers SET email = 'a'")
        exchange.advance(0.1)
        assert seen == [Customer(1), Customer(1, "a")] and not is_clean(db)
        with db.connection.transaction():
            exchange.publisher().publish(Invoice(7, 1), db=db.connection)
        exchange.drain()
    assert seen[2:] == [Invoice(7, 1)] and is_clean(db)


def test_status_shows_what_a_stopped_follower_makes_the_source_keep(new_db, start):
    source, target = new_db("logical", "CREATE TABLE t (id int PRIMARY KEY, note text)"), new_db("sqlite")
    run = start("sync", source.url, target.url, "--create", "--follow", "--data", "sync")
    wait_until(lambda: "Capture: log, which retains" in restante("status", "sync"))
    run.stop()
    source("INSERT INTO t SELECT i, repeat('x', 1000) FROM generate_series(1, 20000) AS i")
    assert "could not be asked" in restante("status", "sync")
    status = restante("status", "sync", "--json", env={"PGPASSWORD": "hunter2"})
    assert status["copies"]["source"]["retained_bytes"] > 20_000_000 and not status["problems"]
