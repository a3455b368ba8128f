"""A reader of a sync's target sees only states that the source had."""

import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from unittest import mock

import psycopg
import pytest

from restante.cli import apps
from restante.connectors.opening import open_reader
from restante.connectors.sql.change_log import ChangeLog
from restante.connectors.sql.reader import Altered, Locked
from restante.syncing.pair import Pair, topology_of
from restante.testing import Harness
from restante.topology.databases import parse_database
from tests import servers
from tests.cluster.test_exit_0_means_equal import ACCOUNTS
from tests.cluster.test_follow import (
    BY_VALUE,
    CHANGES,
    CHANGES_BY_VALUE,
    LIVE,
    MORE_BY_VALUE,
    MORE_CHANGES_BY_VALUE,
    TWO_PARTITIONS,
    follow,
    from_tables,
    numbers,
    random_change,
    wait_until_equal,
)
from tests.cluster.test_sync import contents, plainly
from tests.servers import wait_until
from tests.support import followed_spec, kill, restante, status_of, worker_pids

KINDS = ["sqlite", "postgres", "logical"]
PAIRS = [
    ("sqlite", "sqlite"),
    ("sqlite", "postgres"),
    ("postgres", "postgres"),
    ("logical", "postgres"),
    ("logical", "sqlite"),
]
ENTANGLED = """
    CREATE TABLE teams (id int PRIMARY KEY, rank int UNIQUE, lead int {reference});
    CREATE TABLE people (id int PRIMARY KEY, team int REFERENCES teams, boss int REFERENCES people);
    CREATE TABLE badges (id int PRIMARY KEY, person int NOT NULL UNIQUE REFERENCES people);
    CREATE TABLE visits (person int REFERENCES people ON DELETE CASCADE, n int);
"""
CHANGES_ENTANGLED = [
    "INSERT INTO teams VALUES ({a}, {b}, NULL)",
    "INSERT INTO people VALUES ({a}, {b}, NULL)",
    "INSERT INTO people VALUES ({a}, NULL, NULL)",
    "INSERT INTO badges VALUES ({a}, {b})",
    *["INSERT INTO visits VALUES ({a}, {c})"] * 3,
    "UPDATE teams SET lead = {b} WHERE id = {a}",
    "UPDATE teams SET rank = {b} WHERE id = {a}",
    "UPDATE teams SET rank = -1 - rank; UPDATE teams SET rank = -rank",
    "UPDATE people SET boss = {b}, team = {c} WHERE id = {a}",
    "UPDATE people SET boss = NULL, team = NULL WHERE id = {a} OR boss = {b}",
    "DELETE FROM badges WHERE id = {a}",
    "DELETE FROM people WHERE id = {a}",
    "UPDATE people SET team = NULL WHERE team = {a}; DELETE FROM teams WHERE id = {a}",
]


def story(name, kind, seed):
    """A schema, and changes to it."""
    if name == "cascades":
        return LIVE, CHANGES + ["TRUNCATE invoices CASCADE; INSERT INTO notes VALUES (NULL, 't')"] * (kind != "sqlite")
    if name == "by value":
        replacing = ["REPLACE INTO countries VALUES ({a}, 'c{b}', 'n{c}')"] * (kind == "sqlite")
        action = ["ON UPDATE CASCADE ON DELETE CASCADE", "", "ON UPDATE SET NULL"][seed % 3]
        return (BY_VALUE + MORE_BY_VALUE).format(action), CHANGES_BY_VALUE + MORE_CHANGES_BY_VALUE + replacing
    if kind == "sqlite":
        return ENTANGLED.format(reference="REFERENCES people"), CHANGES_ENTANGLED
    return ENTANGLED.format(
        reference=""
    ) + "ALTER TABLE teams ADD FOREIGN KEY (lead) REFERENCES people", CHANGES_ENTANGLED


@contextmanager
def driven_sync(source, target, **options):
    pair = Pair(parse_database(source.url), parse_database(target.url), **options)
    with Harness(topology_of(followed_spec(pair, 2, creates=True), pair.folder), raises=False) as exchange:
        exchange.drain()
        yield exchange


def transact(source, statements):
    script = "; ".join(each.removeprefix("BEGIN;").removesuffix("COMMIT") for each in statements)
    with suppress(sqlite3.IntegrityError, psycopg.IntegrityError):
        source.script(f"BEGIN; {script}; COMMIT")
    source.connection.rollback()


def copy_of(exchange):
    return status_of(exchange._context.app).copies["source"]


def take_step(exchange, luck, workers=None):
    """The first worker is the one that writes the cuts."""
    driven = exchange._exchange
    driven.now += luck.choice((0.01, 0.6))
    worker = luck.choice([next(iter(driven.heartbeats)), luck.choice(list(driven.heartbeats)[:workers])])
    (driven.restart if luck.random() < 0.01 else driven.step)(worker)


@pytest.fixture
def small_pages(monkeypatch):
    """So that a few rows take the ways of a large cut, and a kill can fall between any two pages."""
    for name, value in {
        "sqlite.capture.ROWS_A_PAGE": 5,
        "postgres.capture.ROWS_A_PAGE": 5,
        "capture.cut._WORTH_PIPING": 2,
        "capture.consistent_copy._STEP_SECONDS": 0,
        "capture.consistent_copy._PAUSE_FACTOR": 0,
        "spool._BYTES_IN_MEMORY": 100,
    }.items():
        monkeypatch.setattr(f"restante.connectors.sql.{name}", value)


@pytest.mark.parametrize("name", ["cascades", "by value", "entangled"])
@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_each_state_of_the_target_is_a_later_one_of_the_source(new_db, small_pages, caplog, kinds, name):
    for seed in range(int(os.environ.get("SEEDS", 6 if kinds == PAIRS[0] else 1))):
        luck, (schema, changes) = random.Random(f"{kinds} {seed}"), story(name, kinds[0], seed)
        source, target, keys = new_db(kinds[0], schema), new_db(kinds[1]), luck.choice((4, 8, 20))
        with driven_sync(source, target) as exchange:
            history, seen = [contents(source, plainly)], 0
            for _ in range(30):
                for _ in range(luck.choice((1, 3, 30))):
                    transact(source, [random_change(luck, keys, changes) for _ in range(luck.choice((1, 1, 2)))])
                    history.append(contents(source, plainly))
                for _ in range(luck.choice((3, 60))):
                    take_step(exchange, luck, workers=1)
                    state = contents(target, plainly)
                    assert state in history, (seed, caplog.text)
                    seen += state != history[0]
                    del history[: history.index(state)]
            assert not exchange.drain().unsettled and copy_of(exchange).consistent and "row by row" not in caplog.text
        assert contents(target, plainly) == history[-1] and seen > 1, seed


@pytest.mark.parametrize("kinds", [PAIRS[0], PAIRS[3]], ids="-".join)
def test_rows_that_fail_and_are_mended_leave_an_equal_copy_that_says_when_it_is_consistent(new_db, small_pages, kinds):
    for seed in range(int(os.environ.get("SEEDS", 6 if kinds == PAIRS[0] else 1))):
        luck, source, said = random.Random(seed), new_db(kinds[0], LIVE), set()
        target = new_db(kinds[1], LIVE.replace("total int", "total int CHECK (total < 99)"))
        changes = [*CHANGES, "UPDATE invoices SET total = 99 WHERE id = {a}", *["UPDATE invoices SET total = 0"] * 2]
        with driven_sync(source, target) as exchange:
            history = [contents(source, plainly)]
            for _ in range(60):
                for _ in range(luck.choice((1, 8))):
                    transact(source, [random_change(luck, 5, changes)])
                    history.append(contents(source, plainly))
                for _ in range(luck.choice((5, 60))):
                    take_step(exchange, luck)
                said.add(is_consistent := copy_of(exchange).consistent)
                assert not is_consistent or contents(target, plainly) in history, seed
            source("UPDATE invoices SET total = 0")
            assert not exchange.drain().unsettled
            assert not exchange.drain().unsettled and copy_of(exchange).consistent
        assert contents(target, plainly) == contents(source, plainly), seed
        assert said == {True, False} or seed


def copy_status():
    return restante("status", "sync", "--json")["copies"].get("source", {})


_SUMS = """SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
    (SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history),
    (SELECT count(*) FROM pgbench_history)"""


@contextmanager
def banking(source, luck):
    """pgbench, and for SQLite its transaction in a program of its own."""
    if source.is_sqlite:
        command = [sys.executable, "-c", _SQLITE_BANK, source.path, str(luck.random())]
        source.script(_SQLITE_TABLES)
    else:
        pgbench = servers.program("pgbench")
        subprocess.run([pgbench, "-iq", "--foreign-keys", source.url], check=True, capture_output=True)
        command = [pgbench, "-n", "--client=4", "--time=3600", "--rate=400", source.url]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as writer:
        try:
            yield
            assert writer.poll() is None, "a write has failed"
        finally:
            writer.kill()


_SQLITE_TABLES = f"""
    CREATE TABLE pgbench_branches (bid INTEGER PRIMARY KEY, bbalance int);
    CREATE TABLE pgbench_tellers (tid INTEGER PRIMARY KEY, bid int REFERENCES pgbench_branches, tbalance int);
    CREATE TABLE pgbench_accounts (aid INTEGER PRIMARY KEY, bid int REFERENCES pgbench_branches, abalance int);
    CREATE TABLE pgbench_history (tid int REFERENCES pgbench_tellers, aid int REFERENCES pgbench_accounts, delta int);
    INSERT INTO pgbench_branches VALUES (1, 0); {numbers(10)} INSERT INTO pgbench_tellers SELECT i, 1, 0 FROM n;
    {numbers(100_000)} INSERT INTO pgbench_accounts SELECT i, 1, 0 FROM n"""
_SQLITE_BANK = """
import random, sqlite3, sys, time
db, luck = sqlite3.connect(sys.argv[1], timeout=20), random.Random(sys.argv[2])
while True:
    tid, aid, delta = luck.randrange(10), luck.randrange(100_000), luck.randrange(-5000, 5000)
    db.executescript(f'''BEGIN IMMEDIATE; UPDATE pgbench_accounts SET abalance = abalance + {delta} WHERE aid = {aid};
        UPDATE pgbench_tellers SET tbalance = tbalance + {delta} WHERE tid = {tid};
        UPDATE pgbench_branches SET bbalance = bbalance + {delta};
        INSERT INTO pgbench_history VALUES ({tid}, {aid}, {delta}); COMMIT''')
    time.sleep(0.002)
"""


@pytest.mark.parametrize("kind", KINDS)
def test_the_four_sums_of_pgbench_agree_at_every_look_through_kills(new_db, start, kind):
    source, target, luck = new_db(kind), new_db("sqlite" if kind == "sqlite" else "postgres"), random.Random(kind)

    def look():
        *sums, count = target(_SUMS)[0]
        assert len(set(sums)) == 1, sums
        return count

    with banking(source, luck):
        run = follow(start, source, target)
        wait_until(lambda: copy_status().get("consistent"))
        assert copy_status()["capture"] == ("log" if kind == "logical" else "triggers")
        for turn in range(int(os.environ.get("KILLS", 6))):
            goal = look() + luck.randrange(100, 500)
            wait_until(lambda goal=goal: look() > goal)
            if turn % 3 == 0:
                run.restart()
            elif turn % 3 == 1:
                run.kill_one(luck)
            else:
                kill(next(iter(worker_pids(apps.load_whole("sync")).values())))  # the one that writes the cuts
    wait_until(lambda: look() == source.count("pgbench_history"))
    assert target(_SUMS) == source(_SUMS) and "row by row" not in run.output
    restante("verify", source.url, target.url, "--data", "sync")


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_row_is_set_aside_with_its_dependants_until_it_is_cleared(new_db, start, kind):
    source = new_db(kind, LIVE + "INSERT INTO customers (id) VALUES (1)")
    target = new_db("sqlite", LIVE.replace("total int", "total int CHECK (total < 99)"))
    follow(start, source, target)
    wait_until(lambda: copy_status().get("consistent"))
    transact(
        source, ["INSERT INTO invoices VALUES (1, 99, 1), (2, 0, 1)", "INSERT INTO lines VALUES (1, 1, 0), (2, 1, 0)"]
    )
    wait_until(lambda: "not consistent: rows are set aside (1 failed, 1 waiting)" in restante("status", "sync"))
    source("INSERT INTO lines VALUES (2, 2, 0)")
    wait_until(lambda: target("SELECT invoice_id, position FROM lines") == [(2, 1), (2, 2)])
    assert copy_status()["consistent"] is False and "invoices 1" in restante("why", "sync", "lines", "1,1")
    source("UPDATE invoices SET total = 98 WHERE id = 1")
    wait_until(lambda: "The copy is consistent. Lag: 0.0 s." in restante("status", "sync"))
    assert contents(target, plainly) == contents(source, plainly)


@pytest.mark.parametrize("kind", KINDS)
def test_a_paused_or_stopped_copy_stands_still_and_shows_its_lag(new_db, start, kind):
    source, target = new_db(kind, LIVE), new_db("sqlite")
    run = follow(start, source, target)
    wait_until(lambda: copy_status().get("consistent"))
    restante("pause", "sync")
    transact(source, ["INSERT INTO customers (id) VALUES (1)", "INSERT INTO invoices VALUES (1, 0, 1)"])
    wait_until(lambda: copy_status()["lag_seconds"] > 1)
    restante("status", "sync", "--check", "--max-age", 1, code=3)
    run.stop()
    assert "paused" in restante("sync", source.url, target.url, "--data", "sync", code=3)
    assert copy_status()["consistent"] and not target.count("customers")
    restante("resume", "sync")
    assert "Copied 2 rows" in restante("sync", source.url, target.url, "--data", "sync")
    wait_until(lambda: copy_status()["lag_seconds"] > 1)


def test_a_lock_at_the_target_holds_the_whole_cut_and_is_named(new_db, start):
    source, target = new_db("sqlite", LIVE + "INSERT INTO customers (id) VALUES (1)"), new_db("postgres")
    follow(start, source, target)
    wait_until(lambda: copy_status().get("consistent"))
    with closing(target.connect()) as other:
        other.execute("BEGIN; SELECT FROM customers FOR UPDATE")
        transact(source, ["UPDATE customers SET email = 'new'", "INSERT INTO customers (id) VALUES (2)"])
        wait_until(lambda: "waits for a lock" in restante("status", "sync"))
        assert target.count("customers") == 1
    wait_until_equal(source, target)
    wait_until(lambda: not restante("status", "sync", "--json")["problems"])


def test_a_restored_target_halts_the_copy_until_that_is_accepted(new_db, start):
    source, target = new_db("sqlite", LIVE), new_db("sqlite")
    run = follow(start, source, target)
    wait_until(lambda: copy_status().get("consistent"))
    for key in (1, 2):
        target.connection.backup(backup := sqlite3.connect(":memory:"))
        source("INSERT INTO customers (id) VALUES (?)", key)
        wait_until_equal(source, target)
    run.stop()
    backup.backup(target.connection)
    assert "1 fewer commits" in restante("sync", source.url, target.url, "--data", "sync", code=1)
    restante("resume", "sync", "--accept")
    restante("sync", source.url, target.url, "--data", "sync")
    assert contents(target) == contents(source)


def test_a_long_cut_of_a_file_without_wal_is_read_from_a_private_copy(new_db, monkeypatch):
    source, target = new_db("sqlite", LIVE + "PRAGMA journal_mode = DELETE; PRAGMA busy_timeout = 0"), new_db("sqlite")
    monkeypatch.setattr("restante.connectors.sql.capture.consistent_copy._HOLDING_SECONDS", 0)
    monkeypatch.setattr("restante.connectors.sql.capture.consistent_copy._STEP_SECONDS", 0)
    with driven_sync(source, target) as exchange:
        for key in range(200):  # a write would fail at once if a read lasted over a step
            transact(source, [f"INSERT INTO customers (id) VALUES ({key})", f"INSERT INTO notes VALUES ({key}, '')"])
            exchange._exchange.now += 1
            exchange._exchange.step(next(iter(exchange._exchange.heartbeats)))
            assert target.count("customers") == target.count("notes")
        assert target.count("notes") > 0 and copy_of(exchange).consistent


def test_a_cut_that_a_kill_makes_come_again_fires_no_trigger_twice(new_db, kind):
    source, target = new_db(kind, ACCOUNTS + "INSERT INTO account VALUES (1, 0)"), new_db("sqlite", ACCOUNTS)
    target.script("""CREATE TABLE seen (id int);
        CREATE TRIGGER a AFTER INSERT ON entry BEGIN INSERT INTO seen VALUES (NEW.id); END;
        CREATE TRIGGER b AFTER UPDATE ON entry BEGIN INSERT INTO seen VALUES (NEW.id); END""")
    with driven_sync(source, target, triggers="fire") as exchange:
        source("INSERT INTO entry VALUES (1, 1, 5)")
        with mock.patch("restante.runtime.stages.formation.feeds.SETTLED") as counts, pytest.raises(SystemExit):
            counts.put.side_effect = SystemExit  # after the target's commit, and before the data folder's
            exchange.drain()
        assert target.count("seen") == 1
        exchange._exchange.restart(next(iter(exchange._exchange.heartbeats)))
        source("INSERT INTO entry VALUES (2, 1, 5)")
        exchange.drain()
    assert target.column("SELECT id FROM seen") == [1, 2]


def test_a_row_that_is_written_during_the_first_copy_reaches_a_handler_once(harness, new_db, kind):
    db = new_db(kind, f"{LIVE} {numbers(3000)} INSERT INTO customers (id) SELECT 2 * i FROM n")
    app, seen = from_tables(db.url, ignore=["agent"])
    exchange, luck, keys = harness(app), random.Random(0), list(range(0, 6000, 2))
    for key in luck.sample(range(1, 6000, 2), 30):
        db("INSERT INTO customers (id) VALUES (?)", key)
        keys.append(key)
        exchange._exchange.step(next(iter(exchange._exchange.heartbeats)))
    exchange.drain()
    assert sorted(customer.id for customer in seen) == sorted(keys)
    db("UPDATE customers SET email = email WHERE id = 0")
    exchange.drain()
    assert len(seen) == len(keys) + 1


def test_rows_that_move_into_a_new_partition_wait_for_it(new_db, start):
    source, target = new_db("logical", TWO_PARTITIONS + "; INSERT INTO whole VALUES (1), (2)"), new_db("postgres")
    run = follow(start, source, target)
    wait_until(lambda: copy_status().get("consistent"))
    source("CREATE TABLE m PARTITION OF whole FOR VALUES FROM (20) TO (30); UPDATE whole SET id = 21 WHERE id = 1")
    wait_until(lambda: (keys := target.column("SELECT id FROM whole ORDER BY id")) != [1, 2] and keys)
    assert target.column("SELECT id FROM whole ORDER BY id") == [2, 21] and "row by row" not in run.output


def test_a_table_that_loses_a_key_which_the_target_still_refers_to_holds_up_no_other(new_db, start):
    source = new_db("postgres", ACCOUNTS + "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO account VALUES (1, 0)")
    source("INSERT INTO entry VALUES (1, 1, 0)")
    follow(start, source, target := new_db("postgres"))
    source("ALTER TABLE account DROP CONSTRAINT account_pkey CASCADE; UPDATE account SET balance = 1")
    wait_until(lambda: "1 failed" in restante("status", "sync"))
    source("INSERT INTO t VALUES (1)")
    wait_until(lambda: target.count("t"))


def test_a_log_that_is_locked_just_after_a_cut_is_not_taken_for_a_restored_one(new_db):
    source, target, confirm = new_db("postgres", LIVE), new_db("sqlite"), ChangeLog.confirm
    with driven_sync(source, target) as exchange, mock.patch.object(ChangeLog, "confirm", autospec=True) as patched:

        def locked_once(*arguments):
            patched.side_effect = confirm
            raise Locked("by a VACUUM FULL")

        patched.side_effect = locked_once
        for key in (1, 2):
            source("INSERT INTO customers (id) VALUES (?)", key)
            assert not exchange.drain().problems and target.count("customers") == key


def test_a_partition_that_leaves_under_a_snapshot_is_noticed(new_db):
    source = new_db("postgres", TWO_PARTITIONS)
    with open_reader(parse_database(source.url)) as reader, reader.snapshot():
        table = reader.tables()["whole"]
        with reader.looking_at(table):
            pass
        source("ALTER TABLE whole DETACH PARTITION a")
        with pytest.raises(Altered, match="'whole'"), reader.looking_at(table):
            pass


def test_a_sync_between_two_schemas_needs_two_of_a_poolers_connections(new_db, pooler, start):
    db = new_db("postgres", "CREATE SCHEMA a; CREATE TABLE a.t (id int PRIMARY KEY)")
    options = "--schema", "a", "--to-schema", "b", "--create", "--follow", "--data", "sync"
    assert "raise its pool size" in restante("sync", *[pooler(1).url(db.url)] * 2, *options, code=2)
    run = start("sync", *[pooler(2).url(db.url)] * 2, *options)
    wait_until(lambda: copy_status().get("consistent"))
    db("INSERT INTO a.t SELECT generate_series(1, 1000)")
    wait_until(lambda: db.count("b.t") == 1000)
    run.restart()
    db.script("TRUNCATE a.t; INSERT INTO a.t VALUES (2)")
    wait_until(lambda: db("SELECT id FROM b.t") == [(2,)])
