"""Adds a row to the SQL outbox, in the caller's transaction.

The row lands in the very table that the cluster reads, or the call is refused. So the table is always named in full,
and every call checks which database it is on.
"""

import datetime
import sqlite3
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from restante.runtime.publishing.sql_connections import Connection, error_code
from restante.runtime.publishing.sql_outbox import (
    OUTBOX,
    PATH_ORIGIN,
    ddl,
    is_placed_by_environment,
    publications_of,
    published,
)
from restante.topology.databases import SQLITE, Database, literal, quote
from restante.topology.errors import UsageError

CONNECT_SECONDS = 5
_NAME = f"SELECT oid::regclass::text FROM pg_class WHERE relname = '{OUTBOX}'"


class Location(NamedTuple):
    """Where a PostgreSQL URL leads."""

    schema: str
    database: str | None
    server_start: datetime.datetime | None  # tells servers apart, even one that was cloned from the other


_locations: dict[Database, Location] = {}  # for the process, since a program may make a Publisher for each request
_tables: dict[Location, int] = {}  # the oid of the outbox, by which it is found when its schema has been renamed


class OutboxWriter:
    def __init__(self, database: Database, reader: str) -> None:
        self.database = database
        self.reader = reader
        self.has_written = False

    def write(self, db: Connection, nonce: int, body: bytes) -> None:
        """Creates the table too, unless a migration has. A rollback may take it away again."""
        row, self.has_written = (nonce, self.reader, body), True
        if not (self._write_sqlite(db, row) if db.dialect == SQLITE else self._write_postgres(db, row)):
            raise UsageError(
                f"db= is connected to another database than {self.database}, where nobody would read the message; "
                "give a connection to that one, on the same server."
            )

    def prefix(self) -> str:
        """What qualifies the outbox's tables."""
        return "main." if self.database.dialect == SQLITE else f"{quote(self._location().schema)}."

    def _write_sqlite(self, db: Connection, row: tuple[int, str, bytes]) -> bool:
        # Nothing is read before the insert: a transaction that has read cannot wait for its turn to write.
        _, _, file = db.rows("PRAGMA database_list")[0]
        if not self.database.is_at(file):
            return False
        insert = f"INSERT INTO {self.prefix()}{OUTBOX} (nonce, reader, body) VALUES (?, ?, ?)"
        try:
            db.run(insert, row)
        except Exception as error:
            if error_code(error) != sqlite3.SQLITE_ERROR:
                raise
            self._create(db)
            db.run(insert, row)
        return True

    def _write_postgres(self, db: Connection, row: tuple[int, str, bytes]) -> bool:
        if self._insert(db, row, known := self._location()):
            return True
        _locations[self.database] = fresh = _locate(self.database, known)  # the server may have been restarted
        return fresh != known and self._insert(db, row, fresh)

    def _location(self) -> Location:
        if self.database not in _locations:
            _locations[self.database] = _locate(self.database, None)
        return _locations[self.database]

    def _insert(self, db: Connection, row: tuple[int, str, bytes], location: Location) -> bool:
        """The table is looked up first, since an insert that failed would take the caller's transaction with it."""
        table = f"{quote(location.schema)}.{OUTBOX}"
        if not (found := db.rows(_lookup(table, location))):
            return False
        if oid := found[0][0]:
            _tables[location] = oid
        elif moved := db.rows(f"{_NAME} AND oid = {_tables.get(location, 0)}"):
            ((table,),) = moved
        else:
            _locations[self.database] = fresh = _locate(self.database, location)  # it may have moved with its schema
            if fresh != location:
                return self._insert(db, row, fresh)
            db.run(f"SELECT pg_advisory_xact_lock(hashtext('{OUTBOX}'))")
            if db.rows(_lookup(table, location))[0][0]:  # another publisher has made it meanwhile
                return self._insert(db, row, location)
            self._create(db)
            for (publication,) in db.rows(publications_of(OUTBOX)):
                db.run(f"DROP TABLE {table}")
                raise published(self.database, publication, ddl(self.database, self.prefix()))
        db.run(f"INSERT INTO {db.escaped(table)} (nonce, reader, body) VALUES ({', '.join(db.marks(3))})", row)
        return True

    def _create(self, db: Connection) -> None:
        for statement in ddl(self.database, self.prefix()):
            db.run(statement)


@lru_cache(64)
def _lookup(table: str, location: Location) -> str:
    """SQL that gives no row on another database. It runs for every message, and parameters would double its cost."""
    start = location.server_start and location.server_start.isoformat()
    wanted = {"current_database()": location.database, "pg_postmaster_start_time()": start}
    tests = [f"{what} = {literal(value)}" for what, value in wanted.items() if value]
    return f"SELECT to_regclass({literal(table)})::oid::bigint WHERE {' AND '.join(tests) or 'true'}"


def _locate(database: Database, known: Location | None) -> Location:
    """Connects as the cluster does. The caller's connection cannot tell: it may have another role or search_path."""
    try:
        import psycopg
    except ImportError:
        return known or _named(database, "psycopg is not installed", "Install Restante with the extra `postgres`")
    try:
        with psycopg.connect(database.location, autocommit=True, connect_timeout=CONNECT_SECONDS) as own:
            query = "SELECT coalesce(current_schema(), 'public'), current_database(), "
            ((schema, name, start),) = own.execute(f"{query}pg_postmaster_start_time()", binary=True)
            (origin,) = own.execute(PATH_ORIGIN)
    except psycopg.Error as error:
        return known or _named(database, " ".join(str(error).split()), "Make that URL work here")
    if is_placed_by_environment(database, *origin):
        raise UsageError(
            f"This program's PGOPTIONS or PGUSER decides that {database} means the schema {schema!r}, and the cluster "
            f"may read another. Name the schema in the URL, as in ?schema={schema}."
        )
    return Location(database.schema or schema, name, start)


def _named(database: Database, trouble: str, way_out: str) -> Location:
    """For a program that cannot connect by the URL, which then has to say all."""
    if not database.schema:
        raise UsageError(
            f"db= has to ask {database} which schema the cluster reads, and cannot: {trouble}. "
            f"{way_out}, or name the schema in the URL, as in ?schema=public."
        )
    return Location(database.schema, unquote(urlsplit(database.shown).path[1:]) or None, None)
