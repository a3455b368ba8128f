"""`sync --follow`, and tables as sources in code."""

import math
import os
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psycopg
import pytest

from restante import Cluster, RestanteError
from restante.cli import uninstall_run
from restante.connectors.sql.capture.ways import Way
from restante.runtime.operations.root_causes import root_causes
from restante.runtime.processes.loading import from_factory
from restante.syncing.pair import Pair, topology_of
from restante.testing import Harness
from restante.topology.databases import parse_database
from restante.topology.errors import TopologyError
from tests.cluster.test_sync import PAIRS, contents, plainly
from tests.servers import wait_until
from tests.support import Customer, Invoice, Run, followed_spec, into_list, restante, shop

FROM_THE_LOG = ("logical", "postgres")
LIVE = """
    CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE,
        agent int REFERENCES customers ON DELETE SET NULL ON UPDATE CASCADE);
    CREATE TABLE invoices (id int PRIMARY KEY, total int,
        customer_id int NOT NULL REFERENCES customers ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE lines (invoice_id int REFERENCES invoices ON DELETE CASCADE ON UPDATE CASCADE, position int, cents int,
        PRIMARY KEY (invoice_id, position));
    CREATE TABLE notes (customer_id int REFERENCES customers ON DELETE CASCADE ON UPDATE CASCADE, note text);
    CREATE INDEX by_customer ON invoices (customer_id);
"""
CHANGES = [
    "INSERT INTO customers VALUES ({a}, 'e{b}', NULL)",
    "INSERT INTO invoices VALUES ({a}, {c}, {b})",
    "INSERT INTO invoices VALUES ({b}, {c}, {a})",
    "INSERT INTO lines VALUES ({a}, {c}, {b})",
    "INSERT INTO notes VALUES ({a}, 'n{c}')",
    "UPDATE customers SET email = 'e{b}' WHERE id = {a}",
    "UPDATE customers SET agent = {b} WHERE id = {a}",
    "UPDATE customers SET id = {b} WHERE id = {a}",
    "UPDATE invoices SET customer_id = {b}, total = total + 1 WHERE id = {a}",
    "UPDATE invoices SET id = {b} WHERE id = {a}",
    "UPDATE lines SET cents = cents + 1 WHERE invoice_id = {a}",
    "DELETE FROM invoices WHERE id = {a} AND {c} = 0",
    "DELETE FROM customers WHERE id = {a} AND {c} = 0",
]


def numbers(count):
    return f"WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {count - 1})"


def random_change(luck, keys=40, changes=CHANGES):
    return luck.choice(changes).format(a=luck.randrange(keys), b=luck.randrange(keys), c=luck.randrange(3))


@contextmanager
def as_messages():
    """As while a row is set aside. In one thread, a cut beside messages must not give way while it writes."""
    with (
        mock.patch("restante.connectors.sql.capture.steering.way_beside", return_value=Way.MESSAGES),
        mock.patch("restante.connectors.sql.capture.consistent_copy._STEP_SECONDS", math.inf),
    ):
        yield


def stepped(source, target, seed, folder, changes=CHANGES):
    with as_messages():
        _stepped(source, target, seed, folder, changes)


def _stepped(source, target, seed, folder, changes):
    """The same exchange in one thread, so that the seed alone decides how changes and steps interleave."""
    luck, pair = random.Random(seed), Pair(parse_database(source.url), parse_database(target.url), data_dir=folder)
    keys, odds = luck.choice((4, 8, 20)), luck.choice((0.3, 0.6, 0.9))
    with Harness(
        topology_of(followed_spec(pair, luck.choice((1, 3)), creates=True), pair.folder), raises=False
    ) as exchange:
        driven = exchange._exchange
        for _ in range(600):
            if luck.random() < odds:
                with suppress(sqlite3.IntegrityError, psycopg.IntegrityError):
                    source.script(random_change(luck, keys, changes))
                source.connection.rollback()
            else:
                driven.now += luck.choice((0.01, 0.2))
                (driven.restart if luck.random() < 0.02 else driven.step)(luck.choice(list(driven.heartbeats)))
        left = exchange.drain().unsettled
        assert not left, (seed, [cause.sentence for cause in root_causes(exchange._context, ["target"]).largest])
    assert contents(target, plainly) == contents(source, plainly), seed


@pytest.mark.parametrize(
    ("kinds", "seeds"), [(PAIRS[0], 40), *((kinds, 4) for kinds in PAIRS[1:]), (FROM_THE_LOG, 2)], ids=str
)
def test_any_interleaving_of_changes_and_steps_ends_equal(new_db, tmp_path, kinds, seeds):
    for seed in range(seeds):
        stepped(new_db(kinds[0], LIVE), new_db(kinds[1]), seed, tmp_path / "unused")


BY_VALUE = """
    CREATE TABLE countries (id int PRIMARY KEY, code text NOT NULL UNIQUE, name text);
    CREATE UNIQUE INDEX by_name ON countries (lower(name));
    CREATE TABLE regions (id int PRIMARY KEY, code text REFERENCES countries (code) {0});
    CREATE TABLE cities (id int PRIMARY KEY, country int REFERENCES countries {0});
    CREATE TABLE visits (city int, note text);
"""


def swap(table, column):
    other = f"(SELECT {column} FROM {table} WHERE id = {{b}})"
    return f"""BEGIN; CREATE TEMP TABLE kept AS SELECT id, {column} AS own FROM {table} WHERE id IN ({{a}}, {{b}});
        UPDATE {table} SET {column} = 'passing' || id WHERE id IN ({{a}}, {{b}}) AND {other} IS NOT NULL;
        UPDATE {table} SET {column} = coalesce((SELECT own FROM kept WHERE id = {{a}} + {{b}} - {table}.id), 'c{{c}}')
        WHERE id IN ({{a}}, {{b}}); DROP TABLE kept; COMMIT"""


CHANGES_BY_VALUE = [
    *["INSERT INTO countries VALUES ({a}, 'c{b}', 'N{a}')", "INSERT INTO regions VALUES ({a}, 'c{b}')"] * 2,
    "INSERT INTO cities VALUES ({a}, {b})",
    "INSERT INTO visits VALUES ({a}, 'n{c}')",
    "UPDATE visits SET note = 'n{c}' WHERE city = {a}",
    "DELETE FROM visits WHERE city = {a}",
    "UPDATE countries SET id = {b} WHERE id = {a}",
    "UPDATE countries SET code = 'c{b}' WHERE id = {a}",
    "UPDATE countries SET name = 'n{b}' WHERE id = {a}",
    "UPDATE regions SET code = 'c{b}' WHERE id = {a}",
    "DELETE FROM countries WHERE id = {a} AND {c} = 0",
    "DELETE FROM regions WHERE id = {a}",
    swap("countries", "name"),
    swap("countries", "code"),
]
MORE_BY_VALUE = """
    CREATE TABLE rates (code text NOT NULL REFERENCES countries (code) {0}, year int, PRIMARY KEY (code, year));
    CREATE TABLE flags (code text REFERENCES countries (code) {0}, n int);
"""
MORE_CHANGES_BY_VALUE = [
    "INSERT INTO rates VALUES ('c{a}', {c})",
    "INSERT INTO flags VALUES ('c{a}', {c})",
    "DELETE FROM rates WHERE code = 'c{a}'; UPDATE countries SET code = 'c{b}' WHERE code = 'c{a}'",
    "UPDATE countries SET id = {b} WHERE id = {a}; INSERT INTO countries VALUES ({a}, 'c{c}', NULL)",
]


def stepped_by_value(new_db, kind, seed, folder):
    action = ["ON UPDATE CASCADE ON DELETE CASCADE", ""][seed % 2]
    unseen = "REPLACE INTO countries VALUES ({a}, 'c{b}', 'n{c}')"
    if kind == "postgres":
        unseen = "ALTER TABLE regions DISABLE TRIGGER USER; DELETE FROM regions WHERE id = {a}; "
        unseen += "INSERT INTO regions VALUES ({b}, NULL); ALTER TABLE regions ENABLE TRIGGER USER"
    stepped(new_db(kind, BY_VALUE.format(action)), new_db(kind), seed, folder, [*CHANGES_BY_VALUE, unseen])


def test_so_does_any_where_rows_refer_to_unique_values_and_some_changes_fire_no_trigger(new_db, tmp_path, kind):
    for seed in range(int(os.environ.get("SEEDS", 20 if kind == "sqlite" else 4))):
        stepped_by_value(new_db, kind, seed, tmp_path / "unused")


# These leave messages in each other's way.
TANGLED_SEEDS = {"sqlite": [20, 23, 30, 65, 111, 131, 154, 210, 280, 580, 604], "postgres": [20, 88, 94, 130]}


def test_and_where_cascades_give_children_other_keys(new_db, tmp_path, kind):
    seeds = range(int(os.environ["SEEDS"])) if "SEEDS" in os.environ else TANGLED_SEEDS[kind]
    for seed in seeds:
        action = ["ON UPDATE CASCADE ON DELETE CASCADE", "", "ON UPDATE SET NULL"][seed % 3]
        source = new_db(kind, (BY_VALUE + MORE_BY_VALUE).format(action))
        stepped(source, new_db(kind), seed, tmp_path / "unused", CHANGES_BY_VALUE + MORE_CHANGES_BY_VALUE)


def keep_changing(db, luck, stop, made):
    with closing(db.connect()) as connection:
        while not stop.wait(0.002):
            with suppress(sqlite3.IntegrityError, psycopg.IntegrityError, psycopg.OperationalError):
                connection.execute("BEGIN IMMEDIATE" if db.is_sqlite else "BEGIN")
                for _ in range(luck.choice((1, 1, 3))):
                    connection.execute(random_change(luck))
                connection.execute("COMMIT")
                made.append(1)
            connection.rollback()


def wait_until_equal(source, target):
    with suppress(TimeoutError):
        wait_until(lambda: contents(target, plainly) == contents(source, plainly), 30, every=0.2)
    assert contents(target, plainly) == contents(source, plainly), restante("status", "sync")


def follow(start, source, target):
    return start("sync", source.url, target.url, "--create", "--follow", "--data", "sync")


def converges(new_db, start, kinds, seed):
    source, target, luck = new_db(kinds[0], LIVE), new_db(kinds[1]), random.Random(seed)
    source(f"{numbers(10_000)} INSERT INTO customers SELECT i, 'e' || i, NULL FROM n")
    source(f"{numbers(10_000)} INSERT INTO invoices SELECT i, 0, 9999 - i FROM n")
    stop, made = threading.Event(), []
    writers = [
        threading.Thread(target=keep_changing, args=(source, random.Random(luck.random()), stop, made))
        for _ in range(3)
    ]
    for writer in writers:
        writer.start()
    try:
        run = follow(start, source, target)
        for turn in range(8):
            goal = len(made) + luck.randrange(20, 300)
            wait_until(lambda goal=goal: len(made) > goal)
            run.restart() if turn % 4 == 0 else run.kill_one(luck)
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    wait_until_equal(source, target)
    restante("verify", source.url, target.url, "--data", "sync")
    assert not any(
        restante("status", "sync", "--json")["receivers"]["target"][state] for state in ("waiting", "failed")
    )


@pytest.mark.parametrize("kinds", [*PAIRS, FROM_THE_LOG], ids="-".join)
def test_random_changes_and_kills_always_end_equal(new_db, start, kinds):
    converges(new_db, start, kinds, seed=4)


TWO_PARTITIONS = """CREATE TABLE whole (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE a PARTITION OF whole FOR VALUES FROM (0) TO (10);
    CREATE TABLE z PARTITION OF whole FOR VALUES FROM (10) TO (20)"""


def test_triggers_come_and_go_a_partition_at_a_time(new_db, start):
    """Each partition is held in turn, so there is no moment at which both could be locked."""
    source, target = new_db("postgres", TWO_PARTITIONS), new_db("sqlite")
    for command, options, wanted in (("sync", ["--create", "--follow"], 2), ("uninstall", [], 0)):
        with closing(source.connect()) as first, closing(source.connect()) as second:
            second.execute(f"BEGIN; INSERT INTO z VALUES ({10 + wanted})")
            run = start(command, source.url, target.url, *options, "--data", "sync", until=["Waiting for the open"])
            assert source.count("pg_trigger WHERE tgrelid = 'a'::regclass") == wanted
            first.execute(f"BEGIN; INSERT INTO a VALUES ({wanted})")
            second.execute("COMMIT")
            wait_until(lambda wanted=wanted: source.count("pg_trigger") == 2 * wanted)
            first.execute("COMMIT")
        if command == "sync":
            wait_until(lambda: target.column("SELECT id FROM whole ORDER BY id") == [2, 12])
            run.stop()
    assert run.process.wait(30) == 0 and not source.count("pg_proc WHERE proname ~ '^restante'")


def test_triggers_are_installed_under_transactions_that_always_overlap(new_db, start):
    source, target, stop = new_db("postgres", TWO_PARTITIONS), new_db("sqlite"), threading.Event()
    turns = threading.Lock()

    def write():
        with closing(source.connect()) as application:
            while not stop.is_set():
                with turns:  # so that one has always just begun
                    application.execute("BEGIN; DELETE FROM a; SELECT pg_sleep(0.15)")
                application.execute("SELECT pg_sleep(0.45); COMMIT")

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write) for _ in range(4)]
        try:
            wait_until(lambda: source.count("pg_locks WHERE relation = 'a'::regclass") > 2)
            follow(start, source, target)
        finally:
            stop.set()
    assert not any(writer.exception() for writer in writers) and source.count("pg_trigger") == 4


def test_a_table_that_is_never_free_is_refused_by_name(new_db, start, monkeypatch):
    source, target = new_db("postgres", TWO_PARTITIONS), new_db("sqlite")
    follow(start, source, target).stop()
    monkeypatch.setattr("restante.connectors.sql.postgres.locking._PATIENCE_SECONDS", 0)
    with closing(source.connect()) as application:
        application.execute("BEGIN; SELECT FROM z")
        with pytest.raises(RestanteError, match=r"triggers on 'z' could not be changed .* run this command again"):
            uninstall_run.of_pair(Pair(parse_database(source.url), parse_database(target.url), data_dir=Path("sync")))
    restante("uninstall", source.url, target.url, "--data", "sync")
    assert not source.count("pg_trigger")


@pytest.mark.parametrize("held", ["a", "z"])
@pytest.mark.parametrize("command", ["sync", "uninstall"])
def test_triggers_come_and_go_around_an_open_transaction(new_db, start, command, held):
    source = new_db("postgres", "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE z (id int PRIMARY KEY)")
    target, options = new_db("sqlite"), ["--create", "--follow"] * (command == "sync")
    if command == "uninstall":
        follow(start, source, target).stop()
    with closing(source.connect()) as application:
        application.execute(f"BEGIN; INSERT INTO {held} VALUES (1)")
        run = start(command, source.url, target.url, *options, "--data", "sync", until=["Waiting for the open"])
        source("SET lock_timeout = '5s'")
        for table in "az":
            source(f"INSERT INTO {table} VALUES (2)")
            application.execute(f"INSERT INTO {table} VALUES (3)")
        application.execute("COMMIT")
    if command == "sync":
        run.wait_for("Following")
        wait_until_equal(source, target)
    else:
        assert run.process.wait(30) == 0 and not source.count("pg_trigger")


def test_key_changes_and_evictions_are_captured(new_db, start, kind):
    rows = "INSERT INTO customers VALUES (1, 'a', NULL), (2, 'b', NULL), (3, 'c', 2);"
    rows += "INSERT INTO invoices VALUES (1, 0, 2)"
    source, target = new_db(kind, LIVE + rows), new_db(kind)
    follow(start, source, target)
    wait_until_equal(source, target)
    source("UPDATE customers SET id = 20 WHERE id = 2")
    source("REPLACE INTO customers VALUES (4, 'a', NULL)" if source.is_sqlite else "DELETE FROM customers WHERE id = 1")
    wait_until_equal(source, target)
    assert target("SELECT customer_id FROM invoices") == [(20,)] and target.count("customers WHERE id IN (1, 2)") == 0
    source("DELETE FROM customers" if source.is_sqlite else "TRUNCATE customers CASCADE")
    wait_until_equal(source, target)


@pytest.mark.parametrize("options", [[], ["--keep-extra"]], ids=["in parts", "by messages"])
def test_a_row_that_is_deleted_while_the_first_copy_is_down_stays_absent(new_db, start, kind, options):
    source, target = (
        new_db(each, "CREATE TABLE customers (id int PRIMARY KEY, note text)") for each in (kind, "sqlite")
    )
    source(f"{numbers(200_000)} INSERT INTO customers SELECT i, '{'n' * 250 * (not options)}' FROM n")
    run = start("sync", source.url, target.url, "--follow", "--data", "sync", *options, until=())
    wait_until(lambda: target.count("customers"), every=0.002)
    run.kill()
    assert target.count("customers") < 200_000
    source("DELETE FROM customers WHERE id IN (0, 199999)")
    restante("sync", source.url, target.url, "--data", "sync")
    assert target("SELECT min(id), max(id), count(*) FROM customers") == [(1, 199_998, 199_998)]


def test_a_late_commit_is_not_skipped(new_db, start):
    source, target = new_db("postgres", LIVE), new_db("sqlite")
    run = follow(start, source, target)
    with closing(source.connect()) as late:
        late.execute("BEGIN; INSERT INTO customers VALUES (1)")
        source("INSERT INTO customers VALUES (2)")
        source.script("BEGIN; INSERT INTO customers VALUES (3); ROLLBACK")
        wait_until(lambda: target.count("customers") == 1)
        run.restart()
        late.execute("COMMIT")
    wait_until(lambda: target.column("SELECT id FROM customers ORDER BY id") == [1, 2])


@pytest.mark.parametrize("new", [10, 60])
def test_a_restored_source_database_is_noticed(new_db, new):
    source, target = new_db("sqlite", LIVE), new_db("sqlite")

    def write_and_sync(keys, code=0):
        for key in keys:
            source("INSERT INTO customers (id) VALUES (?)", key)
        return restante("sync", source.url, target.url, "--data", "sync", code=code)

    with Run("sync", source.url, target.url, "--create", "--follow", "--data", "sync") as run:
        run.stop()
    write_and_sync(range(100))
    source.connection.backup(backup := sqlite3.connect(":memory:"))
    write_and_sync(range(100, 150))
    backup.backup(source.connection)
    assert "restored from a backup" in write_and_sync(range(1000, 1000 + new), code=1)
    restante("resume", "sync", "--accept")
    write_and_sync([])
    assert contents(target) == contents(source)


def test_a_new_column_is_reported_and_arrives_after_the_migration(new_db, start, kind):
    source, target = new_db(kind, LIVE + "INSERT INTO customers (id) VALUES (1), (2)"), new_db(kind, LIVE)
    run = start("sync", source.url, target.url, "--follow", "--data", "sync")
    wait_until_equal(source, target)
    source.script(
        "ALTER TABLE customers ADD COLUMN phone text DEFAULT 'none'; UPDATE customers SET phone = '1' WHERE id = 1"
    )
    run.wait_for("lacks the source's column 'phone'")
    source("INSERT INTO invoices VALUES (1, 0, 1)")
    wait_until(lambda: target.count("invoices"))
    (problem,) = restante("status", "sync", "--json")["problems"]
    assert problem in restante("status", "sync", "--check", code=3)
    target.script(problem.partition("Run at the target:")[2])
    wait_until(lambda: target.column("SELECT phone FROM customers ORDER BY id") == ["1", "none"])


def test_a_write_by_another_role_straight_to_a_partition_is_captured(new_db, start, postgres):
    source = new_db(
        "postgres",
        """
        CREATE TABLE events (day date, id float8, PRIMARY KEY (day, id)) PARTITION BY RANGE (day);
        CREATE TABLE events_all PARTITION OF events DEFAULT""",
    )
    target = new_db("postgres")
    follow(start, source, target)
    with postgres.admin(source.url.rpartition("/")[2]) as other:
        other.execute("CREATE ROLE clerk; GRANT INSERT ON events_all TO clerk; SET ROLE clerk")
        other.execute("SET DateStyle = 'SQL, DMY'; SET extra_float_digits = -5")
        other.execute("INSERT INTO events_all VALUES ('2027-02-01', 0.123456789012345)")
    wait_until(lambda: target.count("events"))
    assert contents(target) == contents(source)


def test_a_running_sync_is_repaired_and_uninstall_leaves_nothing(new_db, start, kind):
    source, target = new_db(kind, LIVE + "INSERT INTO customers (id) VALUES (1), (2)"), new_db(kind, LIVE)
    objects = (
        "SELECT name FROM sqlite_master"
        if source.is_sqlite
        else "SELECT relname FROM pg_class UNION SELECT proname FROM pg_proc UNION SELECT tgname FROM pg_trigger"
    )
    before = [set(db.column(objects)) for db in (source, target)]
    run, pair = follow(start, source, target), (source.url, target.url, "--data", "sync")
    wait_until_equal(source, target)
    target("UPDATE customers SET id = 3 WHERE id = 2")
    assert "running sync" in restante("verify", *pair, "--repair", "--yes")
    wait_until_equal(source, target)
    target("INSERT INTO notes VALUES (1, 'ours')")
    assert "Repaired" in restante("verify", *pair, "--repair", "--yes") and not target.count("notes")
    assert "stop it first" in restante("uninstall", *pair, code=1)
    assert b"hunter2" not in Path("sync/store/node.lmdb").read_bytes()
    assert run.stop() == 0 and "hunter2" not in run.output
    restante("uninstall", *pair)
    assert [set(db.column(objects)) for db in (source, target)] == before and not Path("sync").exists()


def from_tables(url, **options):
    app = shop()
    del app.sources["erp"]
    erp = app.source("erp", database=url)
    erp.table(Customer, "customers", **options)
    erp.table(Invoice, "invoices")
    return app, into_list(app, classes=[Customer, Invoice])


def tables_app(url):
    return from_tables(url, ignore=["agent"])[0]


def test_drains_that_overlap_all_return(new_db):
    db = new_db("sqlite", LIVE + "INSERT INTO customers (id) VALUES (1)")
    with Cluster(from_factory(tables_app, db.url)) as cluster, ThreadPoolExecutor(3) as pool:
        drains = [pool.submit(cluster.drain, timeout=30) for _ in range(3)]
        assert [each.result().total("applied") for each in drains] == [1] * 3


def test_a_table_in_code_feeds_handlers(harness, new_db, kind):
    db = new_db(kind, LIVE + "INSERT INTO customers VALUES (1, 'a', NULL); INSERT INTO invoices VALUES (1, 5, 1)")
    with pytest.raises(TopologyError, match=r"customers\.agent at the source has no field"):
        harness(from_tables(db.url)[0])
    app, seen = from_tables(db.url, ignore=["agent"])
    exchange = harness(app)
    exchange.drain()
    db("DELETE FROM customers")
    exchange.drain()
    assert seen == [Customer(1, "a"), Invoice(1, 1, 5), (Invoice, 1), (Customer, 1)]
    db("ALTER TABLE invoices ADD COLUMN vat int")
    with pytest.raises(RestanteError, match=r"invoices\.vat"):
        exchange.drain()


@pytest.mark.parametrize("key", ["PRIMARY KEY DEFERRABLE", ""], ids=["with a key", "with none"])
def test_a_padded_key_is_followed(new_db, start, kind, key):
    source, target = new_db("postgres", f"CREATE TABLE t (code char(5) {key}, n int)"), new_db(kind)
    follow(start, source, target)
    for change in ("INSERT INTO t VALUES ('AB', 1), ('C', 1)", "UPDATE t SET n = 2", "DELETE FROM t WHERE code = 'C'"):
        source(change)
        wait_until_equal(source, target)


def test_a_change_of_case_keeps_the_row_in_a_target_that_ignores_case(new_db, start, kind):
    source = new_db("sqlite", "CREATE TABLE t (name text PRIMARY KEY); INSERT INTO t VALUES ('abc')")
    prefix, name = ("", "text COLLATE NOCASE") if kind == "sqlite" else ("CREATE EXTENSION citext;", "citext")
    follow(start, source, target := new_db(kind, f"{prefix} CREATE TABLE t (name {name} PRIMARY KEY)"))
    wait_until_equal(source, target)
    source("UPDATE t SET name = 'Abc'")
    wait_until(lambda: restante("status", "sync", "--json")["receivers"]["target"]["applied"] == 3)
    assert target("SELECT * FROM t") == [("Abc",)]
