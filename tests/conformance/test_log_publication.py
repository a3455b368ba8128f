"""Capture from PostgreSQL's log never harms the source, heals itself, and is chosen only where it is safe."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

from restante.connectors.opening import capture_logs, open_reader
from restante.connectors.sql.capture.base import ADDED
from restante.connectors.sql.postgres.obstacles import STRICTNESS, Server
from restante.connectors.sql.postgres.published_tables import PublishedTables
from restante.connectors.sql.reader import Locked
from restante.topology.databases import parse_database
from restante.topology.errors import UsageError
from tests import servers
from tests.conftest import serving
from tests.logs import admin_of, tapping
from tests.servers import wait_until
from tests.support import Db

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1);"
IDENTITIES = """
    CREATE TABLE plain (id int PRIMARY KEY); CREATE TABLE whole (id int); ALTER TABLE whole REPLICA IDENTITY FULL;
    CREATE TABLE none (id int PRIMARY KEY); ALTER TABLE none REPLICA IDENTITY NOTHING;
    CREATE TABLE indexed (id int NOT NULL); CREATE UNIQUE INDEX "o'dd" ON indexed (id);
    ALTER TABLE indexed REPLICA IDENTITY USING INDEX "o'dd";
"""
OWN = {"plain": "d", "whole": "f", "none": "n", "indexed": "i"}


def identities(db):
    return dict(db("SELECT relname, relreplident FROM pg_class WHERE relkind = 'r' AND oid >= 16384"))


def is_clean(db):
    return not (
        db.count("pg_replication_slots WHERE database = current_database()")
        or db.count("pg_publication WHERE pubname ~ '^restante'")
    )


def refreshed(tap):
    def attempt():
        with suppress(Locked):
            return not tap.tables.refresh()

    wait_until(attempt)
    return tap.tables.versions


@pytest.fixture
def tapped(new_db, stack):
    return lambda db, **options: tapping(stack, db, new_db(), **options)


def test_no_migration_makes_a_write_fail(new_db, tapped):
    db = new_db(
        "logical",
        TABLE + "CREATE TABLE bag (n int) PARTITION BY LIST (n); CREATE TABLE one PARTITION OF bag FOR VALUES IN (1)",
    )
    assert tapped(db).start().capture.kind == "log"
    db.script("""ALTER TABLE t DROP CONSTRAINT t_pkey, ADD twice int GENERATED ALWAYS AS (n * 2) STORED;
        CREATE TABLE two PARTITION OF bag FOR VALUES IN (2); CREATE TABLE heir () INHERITS (t);
        INSERT INTO heir VALUES (2, 2); INSERT INTO bag VALUES (1), (2)""")
    assert len(db("UPDATE t SET n = 3 RETURNING 1")) == len(db("DELETE FROM bag RETURNING 1")) == 2


def test_the_last_reader_to_leave_gives_back_each_identity(new_db, tapped):
    db = new_db("logical", IDENTITIES)
    first, second = tapped(db).start(), tapped(db, name="second").start()
    assert len(capture_logs(first.reader)) == 2
    first.capture.uninstall()
    assert set(identities(db).values()) == {"f"}
    db.script("""ALTER TABLE indexed RENAME TO renamed; ALTER INDEX "o'dd" RENAME TO even""")
    second.capture.uninstall()
    db("ALTER TABLE renamed RENAME TO indexed")
    assert identities(db) == OWN and is_clean(db) and not capture_logs(first.reader)


def test_an_identity_stays_where_another_publication_has_come_to_need_it(new_db, tapped):
    tap = tapped(db := new_db("logical", TABLE + "CREATE TABLE bag AS SELECT 1 AS n")).start()
    db("CREATE PUBLICATION theirs FOR TABLE t, bag")
    tap.capture.uninstall()
    assert identities(db) == {"t": "d", "bag": "f"} and db("DELETE FROM bag RETURNING n") == [(1,)]


def test_a_target_gets_the_tables_own_identities(new_db, tapped, stack):
    tapped(db := new_db("logical", IDENTITIES)).start()
    tapping(stack, db, target := new_db("postgres"))
    assert identities(target) == OWN


def test_one_name_serves_two_databases(new_db, tapped):
    taps = {number: tapped(new_db("logical", TABLE)).start() for number in (2, 3)}
    for number, tap in taps.items():
        with tap.reader.writing():
            tap.reader.run(f"INSERT INTO t VALUES ({number})")
    taps[2].capture.uninstall()
    assert taps[3].take_all() == {("t", ADDED, 3): 1}


@pytest.mark.parametrize(
    "damage",
    [
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots",
        "DROP PUBLICATION {}",
        "ALTER PUBLICATION {} SET (publish = 'delete')",
        "ALTER PUBLICATION {0} DROP TABLE t; ALTER PUBLICATION {0} ADD TABLE t",
        "ALTER PUBLICATION {} SET TABLE t WHERE (id < 0)",
        "ALTER TABLE t REPLICA IDENTITY DEFAULT",
    ],
)
def test_what_is_damaged_is_made_anew_and_changes_the_version(new_db, tapped, damage):
    tap = tapped(db := new_db("logical", TABLE)).start()
    before = refreshed(tap)
    db.script(damage.format(*db.column("SELECT pubname FROM pg_publication")))
    assert refreshed(tap) != before
    tap.take_all()
    db("UPDATE t SET id = 2")
    assert tap.take_all() == {("t", "", 1): 1, ("t", ADDED, 2): 1}


def test_a_new_slot_waits_for_open_transactions_and_says_so(new_db, tapped, caplog):
    tap = tapped(db := new_db("logical", TABLE))
    with closing(db.connect()) as application, ThreadPoolExecutor(1) as pool:
        application.execute("BEGIN; CREATE TABLE other ()")
        starting = pool.submit(tap.start)
        wait_until(lambda: "waits for the transactions that are open" in caplog.text)
        db("INSERT INTO t VALUES (2)")
        application.execute("COMMIT")
        assert starting.result().capture.kind == "log"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("CREATE UNLOGGED TABLE u (id int)", "public.u is unlogged"),
        ("CREATE PUBLICATION theirs FOR TABLE t (id)", "'theirs' has only some columns of public.t"),
        ("CREATE TABLE g (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY)", "generated column 'id'"),
        ("REVOKE CREATE ON DATABASE {} FROM shop", "GRANT CREATE ON DATABASE"),
        (
            "SELECT pg_create_physical_replication_slot('s' || i) FROM generate_series(1, 20) i",
            "no free replication slot",
        ),
    ],
)
def test_an_obstacle_leads_to_triggers_or_to_a_refusal(new_db, tapped, change, reason):
    (db := new_db("logical", TABLE))(change.format(db.url.rpartition("/")[2]))
    with pytest.raises(UsageError, match=f"{reason}.*--capture triggers"):
        tapped(db, kind="log").start()
    capture = tapped(db).start().capture
    assert capture.kind == "triggers" and reason in capture.description() and is_clean(db)
    assert "f" not in identities(db).values()


def test_so_does_a_pooler_a_role_without_the_right_and_a_lower_wal_level(logical, new_db, tapped, stack):
    def description(url):
        with closing(Db(url)) as db:
            return tapped(db).start().capture.description()

    assert "wal_level is replica" in description(new_db("postgres", TABLE).url)
    pooler = stack.enter_context(contextmanager(serving)(servers.Pgbouncer, logical, 1))
    assert "connection pooler" in description(pooler.url(new_db("logical", TABLE).url))
    with logical.admin() as admin:
        admin.execute("CREATE USER clerk PASSWORD 'hunter2' IN ROLE shop")
    assert "ALTER ROLE clerk REPLICATION" in description(new_db("logical", TABLE).url.replace("shop:", "clerk:"))


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ({"is_standby": True}, "is a standby"),
        ({"has_free_sender": False}, "no free WAL sender"),
        ({"may_emit": False}, "GRANT EXECUTE"),
        ({"synchronous_standbys": "ANY 1 (*)"}, "for a standby"),
        ({"synchronous_standbys": 'first, "Restante"'}, "for a standby"),
        ({"version": 180001}, STRICTNESS),
    ],
)
def test_so_does_a_server_that_answers_otherwise(new_db, tapped, monkeypatch, difference, reason):
    of = Server.of
    monkeypatch.setattr(Server, "of", lambda reader: of(reader)._replace(**difference))
    assert reason in tapped(new_db("logical", TABLE)).start().capture.description()


def test_on_postgresql_18_a_virtual_column_makes_a_published_tables_updates_fail(stack):
    """That is why the log is not the default there."""
    db = stack.enter_context(closing(Db(stack.enter_context(contextmanager(serving)(servers.Pglite)).url)))
    db.script(f"""{TABLE} ALTER TABLE t REPLICA IDENTITY FULL;
        CREATE PUBLICATION p FOR TABLE t WITH (publish_generated_columns = stored);
        ALTER TABLE t ADD stored int GENERATED ALWAYS AS (n) STORED; UPDATE t SET n = 2;
        ALTER TABLE t ADD virtual int GENERATED ALWAYS AS (n) VIRTUAL""")
    db.script("""DO $$ BEGIN UPDATE t SET n = 3; EXCEPTION WHEN invalid_column_reference THEN NULL; END $$""")
    assert db.column("SELECT n FROM t") == [2]
    with open_reader(parse_database(db.url)) as reader, reader.reading():
        (oid,) = reader.tables()["t"].stores.values()
        assert "has a virtual generated column" in PublishedTables(reader, [oid]).obstacle(oid)


@pytest.mark.parametrize("kind", ["", "log"])
def test_an_obstacle_that_comes_later_is_taken_out_of_the_writers_way(new_db, tapped, kind):
    tap = tapped(db := new_db("logical", TABLE + "CREATE TABLE other (id int)"), kind=kind).start()
    before = refreshed(tap)
    db("CREATE PUBLICATION theirs FOR TABLE t (id)")
    with pytest.raises(psycopg.errors.InvalidColumnReference):
        db("UPDATE t SET n = 2")
    after = refreshed(tap)
    db("UPDATE t SET n = 2")
    if kind:
        assert "--capture triggers" in tap.tables.held["t"] and after == {"other": before["other"]}
    else:
        assert is_clean(db) and after["t"] != before["t"] and tap.take_all() == {("t", "", 1): 1}


def test_the_log_that_is_kept_is_bounded_where_the_role_may(logical, new_db, tapped):
    def bound():
        return db.column("SHOW max_slot_wal_keep_size")

    tap = tapped(db := new_db("logical", TABLE))
    assert "ALTER SYSTEM SET max_slot_wal_keep_size" in tap.start().capture.warnings()[0]
    with logical.admin() as admin:
        admin.execute("ALTER ROLE shop SUPERUSER")
        try:
            db("SELECT pg_create_physical_replication_slot('theirs')")
            assert "have an administrator run" in tap.restart().capture.warnings()[0]
            db("SELECT pg_drop_replication_slot('theirs')")
            assert "Set the server's" in tap.restart().capture.warnings()[0]
            wait_until(lambda: bound() == ["10243MB"])
            second = tapped(db, name="second").start()
            assert not second.capture.warnings()
            tap.capture.uninstall()
            assert db.count("pg_file_settings WHERE name = 'max_slot_wal_keep_size'")
            second.capture.uninstall()
            wait_until(lambda: bound() == ["-1"])
        finally:
            admin.execute("ALTER ROLE shop NOSUPERUSER")


def test_a_slot_that_has_outgrown_its_bound_is_made_anew(logical, new_db, tapped, monkeypatch):
    def is_lost():
        admin.execute("UPDATE t SET n = n + 1; SELECT pg_switch_wal()")
        admin.execute("CHECKPOINT")
        return db.count("pg_replication_slots WHERE wal_status = 'lost'")

    tap = tapped(db := new_db("logical", TABLE)).start()
    tap.take_all()
    monkeypatch.setattr("restante.connectors.sql.postgres.log_capture._GIGABYTE", 2**20)
    db("CREATE TABLE other AS SELECT generate_series(1, 50000)")
    before = refreshed(tap)
    assert "that have yet to be read" in tap.capture.problems()[0]
    with admin_of(logical, db) as admin:
        try:
            admin.execute("ALTER SYSTEM SET max_slot_wal_keep_size = 0")
            admin.execute("SELECT pg_reload_conf()")
            wait_until(is_lost)
        finally:
            admin.execute("ALTER SYSTEM RESET max_slot_wal_keep_size")
            admin.execute("SELECT pg_reload_conf()")
    assert refreshed(tap) != before
    db("DELETE FROM t")
    assert tap.take_all() == {("t", "", 1): 1} and not tap.capture.problems()
