"""An application writes and migrates at random, and processes are killed, while a sync follows it."""

import os
import random
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from restante.cli import apps
from restante.runtime.operations.status import StatusReader
from tests.cluster.test_follow import swap
from tests.servers import wait_until
from tests.support import Db, restante

CASCADE = "ON UPDATE CASCADE ON DELETE CASCADE"
SCHEMA = f"""
    CREATE TABLE customers (id int PRIMARY KEY, login text, code text NOT NULL UNIQUE);
    CREATE UNIQUE INDEX by_login ON customers (lower(login));
    CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers {CASCADE}, total int);
    CREATE TABLE cards (id int PRIMARY KEY, code text REFERENCES customers (code) {CASCADE});
    CREATE TABLE prices (id int PRIMARY KEY, cents int);
    CREATE TABLE notes (at int, note text);
"""
OF_POSTGRES = """
    CREATE TYPE mood AS ENUM ('first'); ALTER TABLE orders ADD mood mood DEFAULT 'first';
    CREATE SCHEMA stock; CREATE TABLE stock.moves (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE stock.moves_0 PARTITION OF stock.moves FOR VALUES FROM (0) TO (10);
"""
WRITES = [
    "INSERT INTO customers (id, login, code) VALUES ({a}, 'L{b}', 'c{a}')",
    "INSERT INTO orders (id, customer, total) VALUES ({a}, {b}, {c})",
    "INSERT INTO cards (id, code) VALUES ({a}, 'c{b}')",
    "INSERT INTO {prices} ({price_key}, cents) VALUES ({a}, {b})",
    "INSERT INTO notes (at, note) VALUES ({a}, 'n{c}')",
    "UPDATE customers SET id = {b} WHERE id = {a}",
    "UPDATE customers SET code = 'c{b}' WHERE id = {a}",
    "UPDATE orders SET id = {b}, total = total + 1 WHERE id = {a}",
    "UPDATE {prices} SET cents = {c} WHERE {price_key} = {a}",
    "UPDATE notes SET note = 'changed' WHERE at = {a}",
    "DELETE FROM customers WHERE id = {a} AND {c} = 0",
    "DELETE FROM {prices} WHERE {price_key} = {a}",
    "DELETE FROM notes WHERE at = {a}",
    swap("customers", "login"),
]


class Application:
    """Its statements take turns, so any that fails for more than a constraint has failed because of Restante."""

    def __init__(self, db, luck):
        self.db, self.luck, self.turn = db, luck, threading.Lock()
        self.names = {"prices": "prices", "price_key": "id", "stock": "stock", "label": "first"}
        self.columns, self.tables, self.partitions, self.count = [], [], [0], 0
        self.writes = [*WRITES, "REPLACE INTO customers (id, login, code) VALUES ({a}, 'l{b}', 'r{a}')"]
        if not db.is_sqlite:
            self.writes[-1:] = [
                "INSERT INTO {stock}.moves VALUES ({a}, {c})",
                "UPDATE orders SET mood = '{label}' WHERE id = {a}",
            ]

    def write(self, connection, luck):
        with self.turn, suppress(sqlite3.IntegrityError, psycopg.IntegrityError):
            extra = [f"UPDATE {table} SET {name} = {{b}} WHERE {{c}} = 0" for table, name in self.columns[-1:]]
            extra += [f"INSERT INTO {table} VALUES ({{a}}, {{b}})" for table in self.tables]
            sql = luck.choice(self.writes + extra).format(
                a=luck.randrange(30), b=luck.randrange(30), c=luck.randrange(3), **self.names
            )
            self._run(connection, sql.removeprefix("BEGIN;").removesuffix("COMMIT"))
        self.count += 1

    def _run(self, connection, sql):
        try:
            if self.db.is_sqlite:
                connection.executescript(f"PRAGMA busy_timeout = 5000; BEGIN IMMEDIATE; {sql}; COMMIT")
            else:
                connection.execute(f"BEGIN; SET LOCAL lock_timeout = '5s'; {sql}; COMMIT")
        finally:
            connection.rollback()

    def migrate(self):
        common = [
            self.add_column,
            self.drop_column,
            self.renew_column,
            self.rename_key,
            self.rename_table,
            self.rebuild,
        ]
        common += [self.add_table, self.drop_table, self.loosen]
        own = [self.rewrite, self.disable_triggers, self.relabel, self.repartition, self.rename_schema, self.truncate]
        with self.turn:
            sql = self.luck.choice(common + own * (not self.db.is_sqlite))(f"n{self.luck.randrange(10**6)}")
            print(sql)
            self._run(self.db.connection, sql or "SELECT 1")
            if self.luck.random() < 0.1:
                self.db("VACUUM" if self.db.is_sqlite else "VACUUM FULL notes")

    def add_column(self, name):
        self.columns.append((table := self.luck.choice(["customers", "orders", "notes"]), name))
        return f"ALTER TABLE {table} ADD {name} int DEFAULT 7"

    def drop_column(self, _):
        return self.columns and "ALTER TABLE {} DROP {}".format(*self.columns.pop())

    def renew_column(self, _):
        return "ALTER TABLE notes DROP note; ALTER TABLE notes ADD note text DEFAULT 'renewed'"

    def _renamed(self, what, name, sql):
        sql, self.names[what] = sql.format(new=name, **self.names), name
        return sql

    def rename_key(self, name):
        return self._renamed("price_key", name, "ALTER TABLE {prices} RENAME {price_key} TO {new}")

    def rename_table(self, name):
        return self._renamed("prices", name, "ALTER TABLE {prices} RENAME TO {new}")

    def rename_schema(self, name):
        return self._renamed("stock", name, "ALTER SCHEMA {stock} RENAME TO {new}")

    def rebuild(self, name):
        return """CREATE TABLE {new} ({price_key} int PRIMARY KEY, cents int);
            INSERT INTO {new} SELECT {price_key}, cents + 1 FROM {prices} WHERE {price_key} % 3 > 0;
            DROP TABLE {prices}; ALTER TABLE {new} RENAME TO {prices}""".format(new=name, **self.names)

    def add_table(self, name):
        self.tables.append(name)
        return f"CREATE TABLE {name} (id int PRIMARY KEY, customer int REFERENCES customers {CASCADE})"

    def drop_table(self, _):
        return self.tables and f"DROP TABLE {self.tables.pop()}"

    def loosen(self, _):
        return "DROP INDEX IF EXISTS by_login"

    def rewrite(self, _):
        return (
            f"ALTER TABLE orders ALTER total TYPE {self.luck.choice(['bigint', 'numeric', 'int'])} USING total % "
            "1000 * 3"
        )

    def disable_triggers(self, _):
        return (
            "ALTER TABLE cards DISABLE TRIGGER USER; DELETE FROM cards WHERE id % 2 = 0; "
            "ALTER TABLE cards ENABLE TRIGGER USER"
        )

    def relabel(self, name):
        return self._renamed(
            "label",
            name,
            "ALTER TYPE mood " + self.luck.choice(["ADD VALUE '{new}'", "RENAME VALUE '{label}' TO '{new}'"]),
        )

    def repartition(self, _):
        moves, number = f"{self.names['stock']}.moves", self.luck.randrange(3)
        if number in self.partitions:
            self.partitions.remove(number)
            return f"DROP TABLE {moves}_{number}"
        self.partitions.append(number)
        return f"CREATE TABLE {moves}_{number} PARTITION OF {moves} FOR VALUES FROM ({number}0) TO ({number + 1}0)"

    def truncate(self, _):
        return f"TRUNCATE {self.luck.choice(['notes', 'orders', 'customers CASCADE'])}"


def everything(db):
    """Every row by column name, read without any of the product's code."""
    if db.is_sqlite:
        tables = db.column("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'restante_%'")
    else:
        tables = db.column(
            "SELECT oid::regclass::text FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p') "
            "AND NOT relispartition AND relname !~ '^restante_'"
        )
    cursors = {table: db.connection.execute(f"SELECT * FROM {table}") for table in tables}
    return {
        table: Counter(frozenset(zip((column[0] for column in cursor.description), row)) for row in cursor)
        for table, cursor in cursors.items()
    }


def do_as_told(target):
    """What an operator would do with `status`. Returns whether all is well."""
    status = StatusReader(apps.load_whole("sync")).read()
    for problem in status.problems:
        if statement := problem.partition("Run at the target:")[2]:
            if target.is_sqlite:  # its DROP COLUMN goes by the schema that the connection last read
                target.count("sqlite_master")
            with suppress(sqlite3.OperationalError, psycopg.ProgrammingError, psycopg.OperationalError):  # done already
                target.script(statement)
    return not (status.problems or status.unsettled)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "logical", "pgbouncer"])
def test_no_statement_fails_and_the_copy_ends_equal(request, new_db, start, stack, kind, seed):
    luck, stop = random.Random(f"{kind} {seed}"), threading.Event()
    source = new_db("postgres" if kind == "pgbouncer" else kind, SCHEMA + OF_POSTGRES * (kind != "sqlite"))
    target = new_db("sqlite" if kind == "sqlite" else "postgres")
    urls = source.url, target.url
    if kind == "pgbouncer":  # the application and Restante share its connections
        urls = tuple(map(request.getfixturevalue("pooler")(3).url, urls))
        source = stack.enter_context(closing(Db(urls[0])))
    application = Application(source, luck)

    def keep_writing(own):
        with closing(source.connect()) as connection:
            while not stop.wait(0.01):
                application.write(connection, own)

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(keep_writing, random.Random(luck.random())) for _ in range(2)]
        try:
            run = start("sync", *urls, "--create", "--follow", "--data", "sync")
            for _ in range(16):
                goal = application.count + luck.randrange(300)
                wait_until(lambda goal=goal: application.count > goal or any(writer.done() for writer in writers))
                fate = luck.choice(["kill", "kill one", "", ""])
                assert run.process.poll() is None, run.output
                if fate == "kill":
                    run.kill()
                for _ in range(luck.choice((1, 1, 3))):
                    application.migrate()
                run.start() if fate == "kill" else run.kill_one(luck) if fate else do_as_told(target)
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    with suppress(TimeoutError):
        wait_until(lambda: do_as_told(target) and everything(target) == everything(source), 60, every=0.3)
    assert do_as_told(target), restante("status", "sync") + restante("why", "sync")
    assert everything(target) == everything(source) and "Traceback" not in run.output
    restante("verify", *urls, "--data", "sync")
