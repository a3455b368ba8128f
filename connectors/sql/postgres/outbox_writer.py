"""Adds rows to the outbox in PostgreSQL. An application with another driver need not have psycopg."""

import datetime
import sys
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from restante.connectors.sql.outbox.awaited import AwaitedConnection
from restante.connectors.sql.outbox.connections import Connection, Drivers, ancestry
from restante.connectors.sql.outbox.tables import outbox_ddl
from restante.connectors.sql.outbox.writer import (
    CONNECT_SECONDS,
    DriverErrors,
    OutboxRow,
    OwnConnection,
    SqlOutboxWriter,
)
from restante.connectors.sql.postgres import async_connections
from restante.connectors.sql.postgres.publications import publications_of, published
from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.postgres.urls import PATH_ORIGIN, depends_on_environment
from restante.runtime.publishing.sql_outbox import OUTBOX
from restante.topology.databases import Database, quote
from restante.topology.errors import UsageError

_NAME = f"SELECT oid::regclass::text FROM pg_class WHERE relname = '{OUTBOX}'"


def ddl(schema: str) -> list[str]:
    prefix = f"{quote(schema)}." if schema else ""
    return outbox_ddl(prefix, serial_key="bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", bytes_type="bytea")


def _psycopg_cursor(db: Any) -> object:
    import psycopg

    return psycopg.Cursor(db, row_factory=psycopg.rows.tuple_row)


def _psycopg2_cursor(db: Any) -> object:
    return db.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor)


def _adapt(db: object) -> Connection | None:
    classes = ancestry(db)
    if "psycopg.Connection" in classes:
        return Connection(db, "format", _psycopg_cursor)
    if "psycopg2.connection" in classes:
        return Connection(db, "format", _psycopg2_cursor)
    if "pg8000.Connection" in classes and hasattr(db, "cursor"):  # pg8000.native has a Connection too, with no cursors
        return Connection(db, "format", lambda db: db.cursor())
    return None


class Location(NamedTuple):
    """Where a PostgreSQL URL leads."""

    schema: str
    database: str | None
    server_start: datetime.datetime | None  # tells servers apart, even one that was cloned from the other


_locations: dict[Database, Location] = {}  # for the process, since a program may make a Publisher for each request
_tables: dict[Location, int] = {}  # the oid of the outbox, by which it is found when its schema has been renamed


class PostgresOutboxWriter(SqlOutboxWriter):
    drivers = Drivers("psycopg, psycopg2, pg8000", {"postgresql"}, _adapt, async_connections.ADAPTERS)
    begin = (
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
    )

    def prefix(self) -> str:
        return f"{quote(self._location().schema)}."

    def has_table(self, db: Connection) -> bool:
        (placeholder,) = db.placeholders(1)
        return bool(db.rows(f"SELECT 1 WHERE to_regclass({placeholder}) IS NOT NULL", [self.prefix() + OUTBOX]))

    def connect(self, seconds: int) -> OwnConnection:
        import psycopg

        return psycopg.connect(
            self.database.location,
            autocommit=True,
            prepare_threshold=None,
            connect_timeout=seconds,
            tcp_user_timeout=1000 * seconds,
        )

    def driver_errors(self) -> DriverErrors:
        try:
            import psycopg
        except ImportError:
            raise UsageError(
                f"A call without db= needs psycopg to reach {self.database}; give db=, or install the extra `postgres`."
            ) from None
        return DriverErrors(psycopg.Error, psycopg.OperationalError)

    def adapt_async(self, db: object) -> AwaitedConnection | None:
        return async_connections.adapt_async(db)

    async def insert(self, db: AwaitedConnection, row: OutboxRow) -> bool:
        known = _locations.get(self.database) or await db.blocking(self._location)
        if await self._insert(db, row, known):
            return True
        fresh = await self._relocate(db, known)  # the server may have been restarted
        return fresh != known and await self._insert(db, row, fresh)

    async def _relocate(self, db: AwaitedConnection, known: Location) -> Location:
        _locations[self.database] = fresh = await db.blocking(lambda: _locate(self.database, known))
        return fresh

    def _location(self) -> Location:
        if self.database not in _locations:
            _locations[self.database] = _locate(self.database, None)
        return _locations[self.database]

    async def _insert(self, db: AwaitedConnection, row: OutboxRow, location: Location) -> bool:
        """The table is looked up first, since an insert that failed would take the caller's transaction with it."""
        table = f"{quote(location.schema)}.{OUTBOX}"
        if not (found := await db.rows(_lookup(table, location))):
            return False
        if oid := found[0][0]:
            _tables[location] = oid
        elif moved := await db.rows(f"{_NAME} AND oid = {_tables.get(location, 0)}"):
            ((table,),) = moved
        else:
            fresh = await self._relocate(db, location)  # it may have moved with its schema
            if fresh != location:
                return await self._insert(db, row, fresh)
            await db.run(f"SELECT pg_advisory_xact_lock(hashtext('{OUTBOX}'))")
            if (await db.rows(_lookup(table, location)))[0][0]:  # another publisher has made it meanwhile
                return await self._insert(db, row, location)
            for statement in (statements := ddl(self._location().schema)):
                await db.run(statement)
            for (publication,) in await db.rows(publications_of(OUTBOX)):
                await db.run(f"DROP TABLE {table}")
                raise published(self.database, publication, statements)
        await db.run(
            f"INSERT INTO {db.escaped(table)} (nonce, reader, body) VALUES ({', '.join(db.placeholders(3))})", row
        )
        return True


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
    if depends_on_environment(database, *origin):
        raise UsageError(
            f"This program's PGOPTIONS or PGUSER decides that {database} means the schema {schema!r}, and the cluster "
            f"may read another. Name the schema in the URL, as in ?schema={schema}."
        )
    return Location(database.schema or schema, name, start)


def _named(database: Database, problem: str, way_out: str) -> Location:
    """For a program that cannot connect by the URL, so that the URL itself has to name the schema."""
    if not database.schema:
        raise UsageError(
            f"db= has to ask {database} which schema the cluster reads, and cannot: {problem}. "
            f"{way_out}, or name the schema in the URL, as in ?schema=public."
        )
    return Location(database.schema, unquote(urlsplit(database.shown).path[1:]) or None, None)
