"""Nothing that Restante installs or sets makes an application's statement fail, or wait for long."""

import os
import re
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from restante import Publisher, RestanteError, Topology
from restante.connectors.opening import open_reader
from restante.testing import Harness
from restante.topology.databases import parse_database
from tests import servers
from tests.cluster.test_follow import follow, numbers, wait_until_equal
from tests.servers import wait_until
from tests.support import Customer, Db, app_file, into_list, restante, shop

TABLES = """CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE log (at int, old text);
    CREATE TABLE coded (code int NOT NULL, other int); CREATE UNIQUE INDEX by_code ON coded (code);"""
MIGRATIONS = [
    ("ALTER TABLE a RENAME id TO a_id", "a"),
    ("ALTER TABLE log RENAME old TO older; ALTER TABLE log DROP older", "log"),
    ("DROP INDEX by_code; ALTER TABLE coded DROP code", "coded"),
    ("ALTER TABLE a RENAME TO b", "b"),
]
OF_POSTGRES = [
    ("ALTER TABLE b ALTER a_id TYPE bigint", "b"),
    ("REVOKE ALL ON ALL TABLES IN SCHEMA public FROM shop; GRANT ALL ON b TO shop", "b"),
    ("GRANT ALL ON ALL TABLES IN SCHEMA public TO shop; ALTER SCHEMA public RENAME TO shop", "shop.b"),
    ("ALTER SCHEMA shop RENAME TO public; DROP TABLE {log}", "b"),
]


def log_of(db):
    catalogue = "SELECT name FROM sqlite_master" if db.is_sqlite else "SELECT tablename AS name FROM pg_tables"
    return db.column(f"SELECT min(name) FROM ({catalogue}) AS each WHERE name LIKE 'restante_changes%'")[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "logical"])
def test_migrations_pass_and_writes_go_on_while_the_sync_is_stopped(new_db, start, kind):
    source = new_db(kind, TABLES)
    follow(start, source, new_db(kind)).stop()
    source.script("INSERT INTO a VALUES (0)" + "; PRAGMA legacy_alter_table = ON" * source.is_sqlite)
    for number, (migration, table) in enumerate(MIGRATIONS + OF_POSTGRES * (kind != "sqlite"), 1):
        if kind == "logical" and "{log}" in migration:
            continue
        source.script(migration.format(log=log_of(source)))
        column = source.connection.execute(f"SELECT * FROM {table}").description[0][0]
        source.script(f"INSERT INTO {table} ({column}) VALUES ({number}); UPDATE {table} SET {column} = {column} + 100")
        source.script(f"DELETE FROM {table}" + f"; TRUNCATE {table}" * (kind != "sqlite"))


@pytest.mark.slow
def test_changes_that_could_not_be_logged_are_found(new_db, start):
    source, target = new_db("postgres", TABLES + "INSERT INTO a VALUES (1)"), new_db("postgres")
    for away, back in [
        ("REVOKE INSERT ON {} FROM shop", "GRANT INSERT ON {} TO shop"),
        ("ALTER SCHEMA public RENAME TO shop", "ALTER SCHEMA shop RENAME TO public"),
        ("ALTER TABLE a RENAME id TO other", "ALTER TABLE a RENAME other TO id"),
    ]:
        run = follow(start, source, target)
        wait_until_equal(source, target)
        run.stop()
        (last,), log = source.column("SELECT id FROM a"), log_of(source)
        source.script(f"{away.format(log)}; DELETE FROM a; INSERT INTO a VALUES ({last + 1}); {back.format(log)}")
    restante("sync", source.url, target.url, "--data", "sync")
    assert target("SELECT * FROM a") == [(4,)]


def with_outbox(url):
    app = shop()
    del app.sources["erp"]
    app.source("erp", database=url)
    return app, into_list(app, classes=[Customer])


@pytest.mark.slow
def test_neither_triggers_nor_the_outbox_notify_or_open_a_subtransaction_that_writes(new_db, start):
    """NOTIFY makes the whole server's commits take turns, and more than 64 such subtransactions slow it."""
    source = new_db("postgres", TABLES)
    follow(start, source, new_db("sqlite")).stop()
    with Publisher(with_outbox(source.url)[0], "erp") as out, closing(source.connect()) as listener:
        listener.execute("LISTEN restante; LISTEN last")
        source.script(f"{numbers(200)} INSERT INTO a SELECT i FROM n")
        out.publish(Customer(1), db=source.connection)
        source("NOTIFY last")
        assert next(listener.notifies(timeout=30)).channel == "last"
    assert source(f"SELECT count(*), count(DISTINCT xmin::text) FROM {log_of(source)}") == [(200, 1)]


@pytest.mark.slow
def test_the_triggers_leave_lastval_and_random_alone(new_db, start):
    follow(start, source := new_db("postgres", "CREATE TABLE t (id serial PRIMARY KEY)"), new_db("sqlite"))
    source.script("SELECT setval('t_id_seq', 41); INSERT INTO t DEFAULT VALUES")
    assert source("SELECT lastval()") == [(42,)]
    draw = "SELECT setseed(0.5); INSERT INTO {} DEFAULT VALUES; CREATE TABLE {} AS SELECT random()"
    source.script(f"CREATE TEMP TABLE bare (); {draw.format('bare', 'one')}; {draw.format('t', 'other')}")
    assert source("TABLE one") == source("TABLE other")


@pytest.mark.slow
def test_no_table_is_made_that_would_stop_a_subscriber(stack, start, new_db):
    server = stack.enter_context(servers.Postgres("wal_level=logical"))
    source, target = stack.enter_context(closing(Db(server.database()))), new_db("sqlite")
    source.script(TABLES + "INSERT INTO a VALUES (1)")
    with server.admin("db1") as admin:
        admin.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        admin.execute("SELECT pg_create_logical_replication_slot('subscriber', 'pgoutput')")
    output = restante("sync", source.url, target.url, "--create", "--follow", "--data", "sync", code=2)
    with Publisher(with_outbox(source.url)[0], "erp") as out:
        with pytest.raises(RestanteError, match="'everything'") as refusal:
            out.publish(Customer(1), db=source.connection)
        assert not source.count("pg_tables WHERE tablename ~ '^restante_(changes|outbox)'")
        source.script("".join(text.partition("role: ")[2] for text in (output, str(refusal.value))))
        out.publish(Customer(1), db=source.connection)
    follow(start, source, target)
    wait_until(lambda: target.count("a"))


def test_the_outbox_moves_with_its_schema(new_db, harness):
    db = new_db("postgres")
    app, seen = with_outbox(db.url)
    exchange = harness(app)
    with Publisher(app, "erp") as out:
        for key in (1, 2):
            out.publish(Customer(key), db=db.connection)
        exchange.drain()
        db("ALTER SCHEMA public RENAME TO shop")  # which is the role's name, and so on its path
        with db.connection.transaction():
            out.publish(Customer(3), db=db.connection)
    exchange.drain()
    assert seen == [Customer(1), Customer(2), Customer(3)]


@pytest.mark.slow
def test_no_setting_stays_on_a_poolers_connection(new_db, start, pooler):
    direct = new_db("postgres", TABLES + "INSERT INTO a VALUES (1)"), new_db("postgres")
    source, target = (Db(url) for url in map(pooler(1).url, (db.url for db in direct)))
    state = """SELECT name, setting FROM pg_settings WHERE name !~ '^(application_name|plpgsql)'
        UNION ALL SELECT 'listens', * FROM pg_listening_channels() UNION ALL SELECT 'has', name
            FROM pg_prepared_statements"""
    with closing(source), closing(target):
        before = set(source(state)), set(target(state))
        restante("sync", source.url, target.url, "--create")
        restante("verify", source.url, target.url)
        run = follow(start, source, target)
        for key in range(2, 12):
            source(f"INSERT INTO a VALUES ({key})")
            wait_until(lambda key=key: target.count("a") == key)
        assert (set(source(state)) ^ before[0], set(target(state)) ^ before[1]) == (set(), set()) and run.stop() == 0
        restante("uninstall", source.url, target.url, "--data", "sync")
        assert (set(source(state)), set(target(state))) == before


def test_a_long_read_holds_up_no_migration_and_is_not_misled_by_one(new_db):
    source = new_db("postgres", TABLES + "INSERT INTO a VALUES (1)")
    with open_reader(parse_database(source.url)) as reader, reader.snapshot():
        table = reader.tables()["a"]
        with reader.looking_at(table):
            assert reader.count(table) == 1
        source.script("SET lock_timeout = '5s'; ALTER TABLE a ALTER id TYPE bigint")
        with pytest.raises(Exception, match="is being altered"), reader.looking_at(table):
            pass  # where this snapshot would find no row


@pytest.mark.slow
def test_a_sqlite_file_without_wal_is_copied_while_it_is_written(new_db, tmp_path):
    path, stop, target = tmp_path / "live.db", threading.Event(), new_db("sqlite")
    application = sqlite3.connect(path, isolation_level=None, timeout=2, check_same_thread=False)
    application.executescript(
        f"""PRAGMA synchronous = OFF; CREATE TABLE a (id INTEGER PRIMARY KEY, pad); CREATE TABLE b (a REFERENCES a);
        {numbers(400_000)} INSERT INTO a SELECT i, hex(randomblob(30)) FROM n"""
    )

    def write():
        while not stop.wait(0.001):
            application.executescript(
                "BEGIN; INSERT INTO a VALUES (NULL, ''); INSERT INTO b SELECT max(id) FROM a; COMMIT"
            )

    with closing(application), ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            restante("sync", f"sqlite:///{path}", target.url, "--create")
        finally:
            stop.set()
        writer.result()
    assert target.count("a") - 400_000 == target.count("b") > 0  # of one instant


@pytest.mark.slow
def test_a_follower_never_writes_to_sqlite_so_a_transaction_may_read_and_then_write(new_db, start):
    source, target = new_db("sqlite", TABLES), new_db("sqlite")
    run = follow(start, source, target)
    run.stop()
    source("INSERT INTO a VALUES (1)")
    source.script("BEGIN; SELECT * FROM a")
    source("SELECT * FROM a")
    restante("sync", source.url, target.url, "--data", "sync")
    assert target.count("a") == 1
    source("INSERT INTO a VALUES (2)")
    source("COMMIT")


@pytest.mark.slow
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_new_triggers_wait_for_a_transaction_that_has_read_and_will_write(new_db, start, journal):
    source, target = new_db("sqlite", f"PRAGMA journal_mode = {journal}; {TABLES}"), new_db("sqlite")
    follow(start, source, target)
    source.script("CREATE TABLE new (id INTEGER PRIMARY KEY); BEGIN; SELECT * FROM a")
    wait_until(lambda: "always has a transaction open" in str(restante("status", "sync", "--json")["problems"]))
    source("INSERT INTO new VALUES (1)")
    source("COMMIT")
    wait_until_equal(source, target)


def test_nor_does_the_outbox_while_it_is_read_and_its_rows_go_later(new_db, harness):
    app, seen = with_outbox((db := new_db("sqlite", TABLES)).url)
    out = (exchange := harness(app)).publisher()
    for key in range(3):
        out.publish(Customer(key), db=db.connection)
        db.script("BEGIN; SELECT * FROM a")
        exchange.drain()
        db("INSERT INTO a VALUES (?)", key)
        db("COMMIT")
    out.publish(Customer(3))
    assert db.count("restante_outbox") == 3  # that one had nothing to wait for, and went to the folder
    exchange.drain()
    assert seen == list(map(Customer, range(4))) and not db.count("restante_outbox")


@pytest.mark.parametrize("were_applied", [True, False])
def test_a_new_folder_asks_about_rows_that_have_stayed_because_the_file_was_never_idle(new_db, tmp_path, were_applied):
    db = new_db("sqlite", TABLES)

    def drain(key):
        app, seen = with_outbox(db.url)
        with Harness(app) as exchange, closing(db.connect()) as reader:
            exchange.publisher().publish(Customer(key), db=db.connection)
            reader.executescript("BEGIN; SELECT * FROM a" * (key == 0))
            exchange.drain()
        return [each.id for each in seen]

    assert drain(0) == [0]
    with pytest.raises(RestanteError, match="Another data folder") as refusal:
        drain(1)
    statement, file = re.search(r"run there: (.*); .* remove (.*)\.$", str(refusal.value)).groups()
    db(statement) if were_applied else os.remove(file)
    assert drain(2) == [0, 1, 2][were_applied:]
    assert not db.count("restante_outbox") and not list(tmp_path.glob("*-restante-*"))


def test_a_call_that_a_reader_keeps_from_committing_is_refused_and_not_in_doubt(new_db, monkeypatch):
    monkeypatch.setattr("restante.connectors.sql.outbox.writer.CONNECT_SECONDS", 0)
    db = new_db("sqlite", f"PRAGMA journal_mode = DELETE; {TABLES} BEGIN; SELECT * FROM a")
    with Publisher(with_outbox(db.url)[0], "erp") as out, pytest.raises(RestanteError, match="Give db="):
        out.publish(Customer(1))


def test_a_write_to_a_wal_that_is_all_checkpointed_keeps_new_transactions_waiting(new_db):
    db = new_db("sqlite", TABLES + "PRAGMA wal_checkpoint")
    wal, filling = db.path.with_name(f"{db.path.name}-wal"), f"{numbers(400_000)} INSERT INTO log SELECT i, i FROM n"
    before = wal.stat().st_size
    with open_reader(parse_database(db.url), writable=True) as reader, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(reader.write_when_idle, [filling], 10)
        wait_until(lambda: wal.stat().st_size > before, every=0.001)  # more than its cache holds
        db.script("BEGIN; SELECT * FROM a; INSERT INTO a VALUES (1); COMMIT")
        assert writing.result() and db.count("log") == 400_000


@pytest.mark.slow
def test_sqlites_log_is_bounded_and_a_follower_that_it_has_left_behind_catches_up(new_db, start):
    source, target = new_db("sqlite", TABLES + "INSERT INTO a VALUES (-1), (-2)"), new_db("sqlite")
    run = follow(start, source, target)
    wait_until_equal(source, target)
    run.stop()
    source.script(
        f"DELETE FROM a WHERE id = -1; {numbers(150_000)} INSERT INTO a SELECT i FROM n; DELETE FROM a WHERE id > 5"
    )
    assert source.count(log_of(source)) < 260_000
    follow(start, source, target)  # a catch-up would compare the table in any case
    wait_until(lambda: target.column("SELECT id FROM a ORDER BY id") == [-2, 0, 1, 2, 3, 4, 5])


@contextmanager
def changed_and_locked(source, table):
    """A migration gets the table's lock as a new row commits, so nobody can read that row."""
    with closing(source.connect()) as migration, ThreadPoolExecutor(1) as pool:
        source.script(f"BEGIN; INSERT INTO {table} (id) VALUES (1)")
        locking = pool.submit(migration.execute, f"BEGIN; LOCK {table}")
        wait_until(lambda: source.count(f"pg_locks WHERE NOT granted AND relation = '{table}'::regclass"))
        source("COMMIT")
        locking.result()
        yield
        migration.execute("COMMIT")


PEOPLE = """CREATE TABLE customers (id int PRIMARY KEY, email text DEFAULT '');
    CREATE TABLE users (LIKE customers INCLUDING ALL)"""


def two_tables(source, target):
    app = Topology("shop", data_dir=Path("data").absolute())
    app.route(erp := app.source("erp", database=source), crm := app.receiver("crm", database=target))
    for table in ("customers", "users"):
        cls = app.message(key="id")(make_dataclass(table.title(), [("id", int), ("email", str)]))
        erp.table(cls, table), crm.table(cls, table)
    return app


@pytest.mark.slow
def test_a_migration_that_holds_one_table_holds_up_no_other(new_db, start):
    source, target = new_db("postgres", PEOPLE), new_db("postgres", PEOPLE)
    source("INSERT INTO users (id) VALUES (0)")
    start("run", app_file(two_tables, source.url, target.url)[0])
    wait_until(lambda: target.count("users"))
    with changed_and_locked(source, "customers"):
        source("INSERT INTO users (id) VALUES (1)")
        wait_until(lambda: target.count("users") == 2)
        assert not target.count("customers")
    wait_until(lambda: target.count("customers"))


@pytest.mark.slow
def test_a_consistent_copy_waits_for_it_as_a_whole_and_says_so(new_db, start):
    source, target = new_db("postgres", TABLES), new_db("sqlite")
    follow(start, source, target)
    wait_until(lambda: "The copy is consistent" in restante("status", "sync"))
    with changed_and_locked(source, "a"):
        source("INSERT INTO log VALUES (1, 'later')")
        wait_until(lambda: "waits for a lock" in restante("status", "sync"))
        assert not target.count("log")
    wait_until_equal(source, target)


@pytest.mark.slow
def test_triggers_under_other_names_are_named_and_can_be_removed(new_db, start):
    source, target, clone = new_db("postgres", TABLES), new_db("postgres"), new_db("postgres")
    follow(start, source, target).stop()
    log, dump = log_of(source), subprocess.check_output([servers.program("pg_dump"), source.url])
    subprocess.run([servers.program("psql"), "-q", clone.url], input=dump, check=True, capture_output=True)
    clone("INSERT INTO a VALUES (1)")
    assert log in restante("uninstall", f"{source.url}?connect_timeout=9", target.url, code=2)
    for db in (source, clone):
        restante("uninstall", db.url, "--log", log)
        assert not db.count("pg_trigger") and not db.count("pg_class WHERE relname ~ '^restante'")
    assert "Nothing was installed" in restante("uninstall", clone.url, target.url)


@pytest.mark.slow
def test_a_role_is_told_the_rights_that_it_lacks_before_anything_is_changed(new_db, start, postgres):
    schema = "CREATE SCHEMA hr; CREATE TABLE hr.staff (id serial PRIMARY KEY); INSERT INTO hr.staff DEFAULT VALUES"
    source, target = new_db("postgres", schema), new_db("postgres")
    role = f"clerk{time.time_ns()}"
    with postgres.admin() as admin:
        admin.execute(f"CREATE USER {role} PASSWORD 'hunter2'")
    urls = [db.url.replace("shop:", f"{role}:") for db in (source, target)]
    for db, options in ((source, []), (target, []), (source, ["--follow"])):
        output = restante("sync", *urls, "--create", *options, code=2)
        assert not source.count("pg_trigger") and not target.count("pg_class WHERE oid >= 16384")
        with postgres.admin(db.url.rpartition("/")[2]) as admin:
            admin.execute(output.partition("run there:")[2])
    start("sync", *urls, "--create", "--follow")
    with postgres.admin(target.url.rpartition("/")[2]) as admin:
        wait_until(lambda: admin.execute("SELECT * FROM hr.staff").fetchall() == [(1,)])


@pytest.mark.slow
def test_so_is_a_role_that_cannot_see_what_refers_to_a_row_that_it_may_delete(new_db, postgres):
    source, target = (new_db("postgres", "CREATE TABLE t (id int PRIMARY KEY)") for _ in range(2))
    with postgres.admin(target.url.rpartition("/")[2]) as admin:
        admin.execute("CREATE TABLE theirs (t int REFERENCES t ON DELETE CASCADE)")
    restante("sync", source.url, target.url)
    assert "GRANT SELECT ON public.theirs" in restante("sync", source.url, target.url, "--delete", code=2)
