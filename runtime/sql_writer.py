"""Adds a row to the SQL outbox, in the caller's transaction.

The row lands in the very table that the cluster reads, or the call is refused. So the table is always named in full,
and every call checks which database it is on.
"""

import datetime
import sqlite3
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from restante.runtime.sql_connections import Connection, error_code
from restante.runtime.sql_outbox import CHANNEL, OUTBOX, PATH_ORIGIN, ddl, is_placed_by_environment
from restante.topology.databases import SQLITE, Database, quote
from restante.topology.errors import UsageError

CONNECT_SECONDS = 5
_UNDEFINED = ("42P01", "3F000")  # a table, and a schema


class Location(NamedTuple):
    """Where a PostgreSQL URL leads."""

    schema: str
    database: str | None
    server_start: datetime.datetime | None  # tells servers apart, even one that was cloned from the other


_locations: dict[Database, Location] = {}  # for the process, since a program may make a Publisher for each request


class OutboxWriter:
    def __init__(self, database: Database, reader: str) -> None:
        self.database = database
        self.reader = reader
        self.has_written = False
        self._committed_at: Location | None = None  # where the table is known to stand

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
        """One statement, which inserts nothing on another database."""
        table = f"{quote(location.schema)}.{OUTBOX}"
        if self._committed_at != location and not self._prepare(db, table, location):
            return False
        nonce, reader, body, *where = db.marks(5)
        added = (
            f"INSERT INTO {db.escaped(table)} (nonce, reader, body) "
            f"SELECT {nonce}::bigint, {reader}::text, {body}::bytea WHERE {_is_at(*where)} RETURNING 1"
        )
        try:
            notified = f"WITH added AS ({added}) SELECT pg_notify('{CHANNEL}', '') FROM added"
            return bool(db.rows(notified, (*row, location.database, location.server_start)))
        except Exception as error:
            if error_code(error) not in _UNDEFINED:
                raise
            self._committed_at = None
            raise UsageError(
                f"db= is connected to another database than {self.database}, or {table} has been dropped there; "
                "roll back, and give a connection to that database."
            ) from None

    def _prepare(self, db: Connection, table: str, location: Location) -> bool:
        """Returns whether this is the right database, and then the table exists."""
        named, *where = db.marks(3)
        # A table that is younger than this transaction may be its own work, and go with a rollback.
        state = f"SELECT (SELECT age(xmin) > 0 FROM pg_class WHERE oid = to_regclass({named})) WHERE {_is_at(*where)}"
        if not (rows := db.rows(state, (table, location.database, location.server_start))):
            return False
        (is_committed,) = rows[0]
        if is_committed:
            self._committed_at = location
        elif is_committed is None:
            db.run(f"SELECT pg_advisory_xact_lock(hashtext('{OUTBOX}'))")
            self._create(db)
        return True

    def _create(self, db: Connection) -> None:
        for statement in ddl(self.database, self.prefix()):
            db.run(statement)


def _is_at(name: str, start: str) -> str:
    """Takes the marks of two parameters. One that is NULL is not checked."""
    return (
        f"coalesce(current_database() = {name}::text, true) "
        f"AND coalesce(pg_postmaster_start_time() = {start}::timestamptz, true)"
    )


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
