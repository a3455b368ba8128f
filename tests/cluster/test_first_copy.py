"""The first copy of a sync, which fills empty tables without messages."""

import re
import shutil
import signal
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from restante.connectors.opening import connector, open_reader
from restante.connectors.sql.bulk.planning import PART_BYTES
from restante.syncing.pair import Pair
from restante.topology.databases import parse_database
from tests.cluster.test_exit_0_means_equal import dump
from tests.cluster.test_follow import numbers
from tests.cluster.test_sync import PAIRS, contents, foreign_keys, plainly
from tests.servers import wait_until
from tests.support import is_gone, kill, restante, url_of

ROWS = 12_000
SHOP = """
    CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE, agent int REFERENCES customers);
    CREATE TABLE invoices (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE, note text);
    CREATE TABLE notes (invoice int REFERENCES invoices ON DELETE SET NULL, note text);
    CREATE INDEX by_customer ON invoices (customer);
"""
SHOP_ROWS = f"""
    {numbers(6000)} INSERT INTO customers SELECT i, 'e' || i, 5999 - i FROM n;
    {numbers(ROWS)} INSERT INTO invoices SELECT i, i / 2, '{"n" * 150}' FROM n;
    INSERT INTO notes VALUES (1, 'a'), (1, 'a'), (NULL, NULL);
"""
# The invoices take more than one part, and the last of them waits in a target whose gate is shut.
GATED = f"""
    CREATE FUNCTION gate() RETURNS bool LANGUAGE sql AS 'SELECT pg_advisory_xact_lock_shared(7) IS NOT NULL';
    {SHOP} ALTER TABLE invoices SET (fillfactor = 10), ADD CHECK (id <> {ROWS - 1} OR gate());
"""
GATED_DDL = """
    CREATE FUNCTION gate_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        IF current_query() ~ '{}' AND to_regclass('restante_first_copy') IS NOT NULL THEN PERFORM gate(); END IF;
    END $$;
    CREATE EVENT TRIGGER gate ON ddl_command_start EXECUTE FUNCTION gate_ddl()"""
WAITING = "pg_locks WHERE locktype = 'advisory' AND objid = 7 AND NOT granted"


def command(source, target, *options):
    return "sync", source.url, target.url, "--create", "--data", "sync", "--workers", "2", *options


@pytest.fixture
def shop(new_db):
    source = new_db("postgres", GATED + SHOP_ROWS)
    assert source("SELECT pg_relation_size('invoices')")[0][0] > PART_BYTES
    return source, new_db("postgres")


@pytest.fixture
def held(start, postgres):
    """Starts a sync, and holds it at the last invoice, or else at a statement that matches a pattern."""

    @contextmanager
    def holding(source, target, *options, statement=""):
        with postgres.admin(target.url.rpartition("/")[2]) as admin:
            if statement:
                source("ALTER TABLE invoices DROP CONSTRAINT invoices_id_check")
                admin.execute(GATED_DDL.format(statement))
            admin.execute("SELECT pg_advisory_lock(7)")
            run = start(*command(source, target, *options), until=())
            wait_until(lambda: target.count(WAITING) or run.process.poll() is not None)
            assert run.process.poll() is None
            wait_until(lambda: statement or (target.count("invoices") and target.count("customers")))
            yield run
            admin.execute("SELECT pg_advisory_unlock(7)")
            admin.execute("DROP FUNCTION IF EXISTS gate_ddl CASCADE")

    return holding


def assert_same(source, target):
    assert contents(target) == contents(source)
    assert dump(target, "--schema-only") == dump(source, "--schema-only")
    assert not target.count("pg_tables WHERE tablename = 'restante_first_copy'")


def writers_of(target, table):
    return dict(target(f"SELECT id, xmin::text FROM {table}"))


def left_to_the_feed(source, target):
    """The tables that a follower's feed has copied or compared, or is about to."""
    pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=Path("sync"))
    return {name for name, each in pair.feed()[1].copied.items() if each.asked or each.rows_read or not each.done}


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_a_follower_goes_on_from_its_copy_without_reading_it_again(new_db, start, kinds):
    source, target = new_db(kinds[0], SHOP + SHOP_ROWS), new_db(kinds[1])
    start(*command(source, target, "--follow"))
    assert contents(target, plainly) == contents(source, plainly) and foreign_keys(target) == 3
    assert target.count(
        "sqlite_master WHERE name = 'by_customer'" if target.is_sqlite else "pg_indexes WHERE indexname = 'by_customer'"
    )
    source("INSERT INTO customers VALUES (-1, 'new', 0)")
    wait_until(lambda: restante("status", "sync", "--json")["receivers"]["target"]["applied"] == ROWS + 6004)
    assert not left_to_the_feed(source, target)


def test_tables_whose_keys_are_on_are_filled_parents_first(shop, start):
    source, target = shop
    target.script(GATED)
    keys = target("SELECT oid FROM pg_constraint WHERE conrelid >= 16384")
    start(*command(source, target, "--follow"))
    assert contents(target) == contents(source) and not left_to_the_feed(source, target)
    assert set(keys) <= set(target("SELECT oid FROM pg_constraint"))


def test_all_parts_are_of_one_instant_and_a_migration_waits_for_none(shop, held):
    source, target = shop
    source("INSERT INTO invoices VALUES (-1, 0, '')")
    target.script(GATED)  # so that the notes are read after the gate
    before = contents(source)
    with held(source, target) as run:
        source.script("SET lock_timeout = '5s'; BEGIN; LOCK customers, invoices, notes; DELETE FROM notes; COMMIT")
    assert run.process.wait() == 0 and contents(target) == before and not Path("sync").exists()


def test_a_table_that_is_rewritten_under_the_snapshot_is_read_again(shop, held):
    source, target = shop
    target.script(GATED)
    with held(source, target) as run:
        source.script("TRUNCATE notes; INSERT INTO notes VALUES (2, 'b'); DELETE FROM invoices WHERE id = 0")
    assert run.process.wait() == 0
    assert_same(source, target)


@pytest.mark.parametrize("statement", ["", "^CREATE INDEX", "NOT VALID$", "VALIDATE", "^DROP TABLE"])
def test_a_kill_in_any_phase_loses_no_key_and_no_part_even_with_the_folder(shop, held, statement):
    source, target = shop
    with held(source, target, statement=statement) as run:
        run.kill()
        wait_until(lambda: not target.count(WAITING))  # the server has noticed too
    shutil.rmtree("sync")
    finished = writers_of(target, "invoices")
    assert "not finished" in restante("verify", source.url, target.url, code=3)
    copied = re.search("Copied ([0-9,]+)", restante(*command(source, target)))[1]
    assert_same(source, target)
    assert finished.items() <= writers_of(target, "invoices").items() and int(copied.replace(",", "")) < ROWS


def test_finished_parts_are_checked_against_the_source_as_it_is_then(shop, held):
    source, target = shop
    with held(source, target) as run:
        assert not target.count("pg_index WHERE indrelid = 'invoices'::regclass") and not foreign_keys(target)
        run.kill()
    source.script("DELETE FROM invoices WHERE id = 2; UPDATE customers SET email = 'new' WHERE id = 1")
    restante(*command(source, target))
    assert_same(source, target)


def test_a_copy_of_another_kind_goes_on_too(new_db, postgres, start):
    source, target = new_db("sqlite", SHOP + SHOP_ROWS), new_db("postgres", GATED)
    with postgres.admin(target.url.rpartition("/")[2]) as admin:
        admin.execute("SELECT pg_advisory_lock(7)")
        run = start(*command(source, target, "--follow"), until=())
        wait_until(lambda: target.count(WAITING))
        run.kill()
    source("UPDATE customers SET email = 'new' WHERE id = 1")
    start(*command(source, target, "--follow"))
    wait_until(lambda: target.count("customers WHERE email = 'new'"))
    assert contents(target, plainly) == contents(source, plainly) and left_to_the_feed(source, target) == {"customers"}


def test_a_follower_gets_what_changes_during_its_copy(shop, held):
    source, target = shop
    with held(source, target, "--follow") as run:
        source.script("DELETE FROM customers WHERE id IN (0, 5999); INSERT INTO notes VALUES (7, 'new')")
        source("ALTER TABLE customers ALTER email TYPE text USING upper(email)")  # which fires no trigger
    wait_until(lambda: contents(target) == contents(source), every=0.3)
    assert run.output.count("Following") == 1 and foreign_keys(target) == 3


def test_progress_is_shown_and_a_signal_stops_all_processes(shop, held):
    source, target = shop
    with held(source, target, "--http", "0") as run:
        wait_until(lambda: target.count("notes"))
        rows = sum(map(target.count, ("customers", "invoices", "notes")))
        wait_until(lambda: re.search(f"First copy: {rows:,} of about [12].,... rows", restante("status", "sync")))
        assert restante("status", "sync", "--json")["running"] and "already running" in restante(
            *command(source, target), code=1
        )
        with urllib.request.urlopen(url_of(run)) as reply:
            assert reply.status == 200
        run.wait_for("Copying: ")
        forks = run.descendants()
        assert run.stop(signal.SIGINT) == 1 and "incomplete" in run.output and all(map(is_gone, forks))


@pytest.mark.parametrize("victim", ["process", "connections"])
def test_the_copy_goes_on_by_itself_after_losing_one(shop, held, victim):
    source, target = shop
    with held(source, target) as run:
        if victim == "process":
            kill(run.descendants()[0].pid)
        else:
            source("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE datname = current_database() AND application_name = 'restante'""")
    assert run.process.wait() == 0 and "will go on" in run.output
    assert_same(source, target)


def test_a_second_sync_takes_over_and_no_row_comes_twice(shop, held):
    source, target = shop
    with held(source, target) as first:
        first.process.send_signal(signal.SIGSTOP)
    restante("sync", source.url, target.url, "--data", "other")
    first.process.send_signal(signal.SIGCONT)
    assert first.process.wait() == 1 and "Another sync" in first.output
    assert_same(source, target)


def test_rows_that_others_write_while_the_keys_are_off_are_never_removed(shop, held):
    source, target = shop
    with held(source, target) as run:
        target.script("INSERT INTO invoices VALUES (-1, -1, 'an orphan'), (-2, 0, 'theirs')")
    assert run.process.wait() == 1 and "invoices_customer_fkey" in run.output
    assert "invoices_customer_fkey" in restante(*command(source, target), code=1)
    target("UPDATE invoices SET customer = 0 WHERE id = -1")
    assert "has 2 rows that the source lacks" in restante(*command(source, target), code=3)
    assert target.count("invoices") == ROWS + 2 and foreign_keys(target) == 3


def test_an_orphan_or_a_refused_row_costs_only_itself_and_its_dependants(new_db, kind):
    bad = """PRAGMA foreign_keys = OFF; INSERT INTO invoices VALUES (-1, -1, ''), (-2, 0, CAST(x'ff' AS TEXT));
        INSERT INTO notes VALUES (-1, 'of the orphan')"""
    source, target = new_db("sqlite", SHOP + SHOP_ROWS.replace("5999 - i", "NULL") + bad), new_db(kind)
    assert "1 waiting, 2 failed" in restante(*command(source, target), code=3)
    assert "customers -1 does not exist at its source" in restante("why", "sync")
    source.script("DELETE FROM notes WHERE invoice < 0; DELETE FROM invoices WHERE id < 0")
    assert contents(target, plainly) == contents(source, plainly) and foreign_keys(target) == 3


def test_orphans_are_taken_out_again_without_the_actions_of_their_keys(new_db):
    chain = f"{numbers(40)} INSERT INTO customers SELECT -1 - i, NULL, -2 - i FROM n"
    bad = f"""PRAGMA foreign_keys = OFF; {chain}; INSERT INTO invoices VALUES (-1, -1, '');
        INSERT INTO notes VALUES (-1, 'of the orphan')"""
    source, target = new_db("sqlite", SHOP + SHOP_ROWS.replace("5999 - i", "NULL") + bad), new_db("postgres")
    assert "41 waiting, 1 failed" in restante(*command(source, target), code=3)
    source.script("DELETE FROM notes WHERE invoice < 0; DELETE FROM invoices WHERE id < 0")
    source("DELETE FROM customers WHERE id < 0")
    assert contents(target, plainly) == contents(source, plainly) and foreign_keys(target) == 3


def test_a_row_that_a_postponed_index_refuses_fails_alone(new_db):
    source = new_db(
        "sqlite",
        f"""CREATE TABLE t (id INTEGER PRIMARY KEY, note TEXT); CREATE INDEX by_note ON t (note);
        {numbers(6000)} INSERT INTO t SELECT i, hex(randomblob(iif(i = 7, 9000, 1))) FROM n""",
    )
    assert "t 7 failed" in restante(*command(source, target := new_db("postgres")), code=3)
    assert target.count("t") == 5999 and target.count("pg_indexes WHERE tablename = 't'") == 2


ORNATE = f"""
    CREATE TYPE mood AS ENUM ('good'); CREATE SCHEMA "100% ""odd"" one";
    CREATE TABLE "100% ""odd"" one"."a%s" (id int PRIMARY KEY, other int, mood mood[], code text COLLATE "C",
        CONSTRAINT "u%I" UNIQUE NULLS NOT DISTINCT (code) INCLUDE (other), UNIQUE (other) DEFERRABLE);
    CREATE TABLE b (id int PRIMARY KEY, a int, CONSTRAINT "k%" FOREIGN KEY (a) REFERENCES "100% ""odd"" one"."a%s"
        ON DELETE SET NULL (a) DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE marked (id int PRIMARY KEY, a int NOT NULL UNIQUE, b int UNIQUE, c int UNIQUE, d int);
    CREATE INDEX noted ON marked (d); CREATE INDEX packed ON marked (abs(d) DESC) WITH (fillfactor = 50) WHERE d > 0;
    COMMENT ON INDEX noted IS 'i'; COMMENT ON CONSTRAINT marked_c_key ON marked IS 'c';
    ALTER TABLE marked REPLICA IDENTITY USING INDEX marked_a_key, CLUSTER ON marked_b_key;
    CREATE VIEW grouped AS SELECT id, d FROM marked GROUP BY id;
    CREATE TABLE up (id int PRIMARY KEY);
    CREATE TABLE parted (id int PRIMARY KEY, up int REFERENCES up) PARTITION BY HASH (id);
    CREATE TABLE even PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE odd PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    {numbers(6000)} INSERT INTO "100% ""odd"" one"."a%s" SELECT i, i, '{{good}}', i || E'\\t\\\\' FROM n;
    {numbers(6000)} INSERT INTO b SELECT i, i FROM n; {numbers(6000)} INSERT INTO marked SELECT i, i, i, i, i FROM n;
    {numbers(6000)} INSERT INTO up SELECT i FROM n; {numbers(6000)} INSERT INTO parted SELECT i, i FROM n;
    ALTER TABLE "100% ""odd"" one"."a%s" ADD FOREIGN KEY (other) REFERENCES b;
"""


def test_only_what_can_be_made_again_exactly_is_postponed(new_db, start):
    source, target = new_db("postgres", ORNATE), new_db("postgres")
    schema, rows = dump(source, "--schema-only"), sorted(dump(source))
    run = start(*command(source, target, "--follow"))
    assert not left_to_the_feed(source, target) and run.stop() == 0
    assert dump(target, "--schema-only") == schema and sorted(dump(target)) == rows
    later = target.column("""SELECT relname FROM pg_class WHERE relkind = 'i' AND relname !~ '^(pg|restante)_'
        AND oid > (SELECT max(oid) FROM pg_class WHERE relname IN ('noted', 'marked_c_key'))""")
    assert {"a%s_pkey", "u%I", "b_pkey"} <= set(later)


def test_a_table_with_rows_and_its_children_are_left_to_the_feed(new_db, start):
    other = "CREATE TABLE other (id int PRIMARY KEY);"
    rows = "INSERT INTO customers VALUES (1, 'a', NULL), (2, 'b', NULL); INSERT INTO invoices VALUES (1, 2, '');"
    source = new_db("postgres", f"{SHOP} {other} {rows} INSERT INTO other VALUES (1)")
    start(*command(source, target := new_db("postgres", f"{SHOP} INSERT INTO customers VALUES (1, 'a')"), "--follow"))
    wait_until(lambda: contents(target) == contents(source), every=0.1)
    wait_until(lambda: left_to_the_feed(source, target) == {"customers", "invoices"})


def test_a_piece_is_bounded_however_large_its_rows_turn_out(new_db):
    source = new_db(
        "postgres",
        f"""CREATE TABLE t (id int, body text);
        {numbers(3000)} INSERT INTO t SELECT i, repeat('x', CASE WHEN i < 2000 THEN 1 ELSE 100000 END) FROM n""",
    )
    with open_reader(parse_database(source.url)) as reader, reader.snapshot():
        bulk, table = connector(reader.database).bulk_reader(reader), reader.tables()["t"]
        bound = SimpleNamespace(table=table, columns=["id", "body"])
        pieces = [(len(each), each.count(b"\n")) for each in bulk.undecoded(bound, bulk.extent(table).span, "")]
    assert sum(rows for _, rows in pieces) == 3000 and max(pieces)[0] < 20 * 2**20
