"""Reads a PostgreSQL database."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

import psycopg
from psycopg.pq import TransactionStatus

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.postgres import counters, inventory, piping, raw_text, rights, values
from restante.connectors.sql.postgres.column_types import TYPES
from restante.connectors.sql.postgres.connection import (
    connect,
    first_line,
    is_dropped_meanwhile,
    is_outage,
    is_wrong_url,
    no_timeouts,
    run,
    settle_in,
)
from restante.connectors.sql.postgres.keys import has_key_among
from restante.connectors.sql.postgres.quoting import exactly, folded, literal, whole_row
from restante.connectors.sql.postgres.reflection import column_versions, reflect
from restante.connectors.sql.postgres.scope import Scope, fingerprint
from restante.connectors.sql.postgres.urls import PATH_ORIGIN, depends_on_environment
from restante.connectors.sql.reader import Altered, CastFailed, Locked, RequiredRights, SqlReader
from restante.connectors.sql.schema import Column, Counter, Table, listed
from restante.runtime.ports.target import Row
from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS
from restante.topology.databases import Database, quote
from restante.topology.errors import Unavailable, UsageError

_OLDEST_SERVER = 14
_POOLER_SECONDS = 5.0
_GONE = ("42P01", "3F000")  # a table, and a schema
_OTHER_OUTBOXES = f"""
SELECT nspname, has_schema_privilege(n.oid, 'USAGE') AND bool_and(has_table_privilege(c.oid, 'SELECT'))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname IN ('{OUTBOX}', '{POSITIONS}') AND nspname <> $1 AND relpersistence <> 't'
GROUP BY n.oid, nspname HAVING count(*) = 2"""
_LOCKED_TABLES = """
SELECT DISTINCT relname FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_database d ON d.oid = database
WHERE datname = current_database() AND mode = 'AccessExclusiveLock' AND relkind IN ('r', 'p') ORDER BY 1"""


class Refused(UsageError):
    def __init__(self, database: Database, error: psycopg.Error) -> None:
        super().__init__(f"{database} cannot be used: {first_line(error)}.")
        self.reason, self.code = first_line(error), error.sqlstate


class _ScanPosition(NamedTuple):
    """How far a table has been read in the order of its blocks. All partitions are read side by side."""

    files: str = ""
    block: int = 0
    offset: int = 0
    partition: int = 0
    span: int = 1  # the blocks that the next page is sought in


class PostgresReader(SqlReader):
    types = TYPES
    poll_seconds = 0.02  # NOTIFY would be quicker, but it makes all commits of the server wait for each other

    def __init__(self, database: Database, *, writable: bool = False) -> None:
        super().__init__(database)
        self._writable = writable
        self._connection: psycopg.Connection[Any] | None = None
        self._settings, self._codec = "", "utf-8"
        self.is_pooled = False  # known once it has connected
        self._tables: tuple[object, dict[str, Table]] = (None, {})

    def _connect(self) -> psycopg.Connection[Any]:
        try:
            self._connection = connection = connect(self.database, psycopg.Connection)
        except psycopg.Error as error:
            raise Refused(self.database, error) if is_wrong_url(error) else self._away(error) from None
        if (version := connection.info.server_version // 10000) < _OLDEST_SERVER:
            self.close()
            raise UsageError(f"{self.database} runs PostgreSQL {version}; upgrade it to {_OLDEST_SERVER} or later.")
        encoding, self._codec = raw_text.adopt(connection)
        # With row security off, a policy that would hide rows is an error instead.
        local = {"client_encoding": encoding, "row_security": "off", "jit": "off", **no_timeouts(connection)}
        self._settings, session = settle_in(connection, self.database, local, {})
        self.is_pooled = not session
        return connection

    def _away(self, error: psycopg.Error) -> Unavailable:
        self.close()
        return Unavailable(f"{self.database}: {first_line(error)}")

    def _send(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self.connected() as connection:
            return run(connection, sql.encode(self._codec, "surrogateescape"), parameters)

    def is_direct(self) -> bool:
        """Whether no pooler stands before the server."""
        with self.connected():
            return not self.is_pooled

    def waits_for(self, other: SqlReader) -> bool:
        if other.database.location != self.database.location or self.is_direct():
            return False
        with ThreadPoolExecutor(1) as threads, other.reading():
            return not wait([threads.submit(self.peek, "SELECT")], _POOLER_SECONDS).done

    def encoding(self) -> str:
        with self.connected() as connection:
            return connection.info.parameter_status("server_encoding") or ""

    @contextmanager
    def connected(self) -> Iterator[psycopg.Connection[Any]]:
        """Gives the driver's connection, and turns its errors into those of `run`."""
        try:
            yield self._connection or self._connect()
        except psycopg.Error as error:
            raise self._meaning(error) from None

    def _meaning(self, error: psycopg.Error) -> Exception:
        if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
            return Locked(f"{self.database}: {first_line(error)}")
        if is_outage(error) or not self._connection or self._connection.closed:
            return self._away(error)
        if is_dropped_meanwhile(error):
            return Altered(f"{self.database}: {first_line(error)}")
        refused = Refused(self.database, error)
        return CastFailed(str(refused)) if isinstance(error, psycopg.DataError) else refused

    @property
    def gives_utf8(self) -> bool:
        """Inside a transaction: whether its text can go undecoded to a connection that takes UTF-8."""
        return bool(self._connection and self._connection.info.parameter_status("client_encoding") == "UTF8")

    def copied_out(self, statement: str) -> Iterator[bytearray]:
        """Inside a transaction: what a COPY TO STDOUT gives. It has to be read to its end."""
        assert self._connection
        try:
            yield from piping.copied_out(self._connection, statement)
        except psycopg.Error as error:
            raise self._meaning(error) from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def is_in_transaction(self) -> bool:
        return bool(self._connection and self._connection.pgconn.transaction_status != TransactionStatus.IDLE)

    def begin(self, *, writes: bool, is_patient: bool) -> None:
        if not self._connection:
            self._send("")
        mode = "READ COMMITTED READ WRITE" if writes and self._writable else "REPEATABLE READ READ ONLY"
        self._send(
            f"BEGIN ISOLATION LEVEL {mode}; {self._settings}{'' if is_patient else 'SET LOCAL lock_timeout = 20'}"
        )

    @contextmanager
    def _transaction(self, *, writes: bool, is_patient: bool = True) -> Iterator[None]:
        try:
            with super()._transaction(writes=writes, is_patient=is_patient):
                yield
        except Locked:
            if is_patient and not writes and (locked := self._send(_LOCKED_TABLES)):  # the server's error names none
                raise Locked(
                    f"Another transaction, perhaps a migration, keeps {', '.join(repr(name) for (name,) in locked)} of "
                    f"{self.database} locked; try again when it has ended."
                ) from None
            raise

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self.reading():  # for its settings
            return self._send(sql, parameters)

    def peek(self, sql: str) -> list[Any]:
        return self._send(sql)

    def home(self) -> str:
        return self.database.schema or self.run("SELECT current_schema()")[0][0] or "public"

    def homes_of(self, name: str) -> list[str]:
        query = "SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relname = $1"
        return [schema for (schema,) in self.run(f"{query} AND relpersistence <> 't' ORDER BY n.oid", [name])]

    def scope(self) -> Scope:
        return Scope("public", is_all=True) if self.database.all_schemas else Scope(self.home())

    def tables(self) -> dict[str, Table]:
        with self.reading():
            scope = self.scope()
            if (now := (scope, self.run(fingerprint(scope)))) != self._tables[0]:
                self._tables = now, reflect(self.run, scope)
        return self._tables[1]

    @contextmanager
    def attempting(self) -> Iterator[None]:
        self._send("SAVEPOINT attempt")
        try:
            yield
        except (Unavailable, UsageError):
            if self._connection:
                self._send("ROLLBACK TO attempt; RELEASE attempt")
            raise

    @contextmanager
    def looking_at(self, table: Table, settings: str = "") -> Iterator[None]:
        # A snapshot finds no rows in a table that was rewritten after it. The catalogue is read under the snapshot,
        # and the functions answer for the present.
        stores = f"'{{{', '.join(map(str, sorted(table.stores.values())))}}}'::oid[]"
        is_same = f"""
            SELECT to_regclass({literal(table.sql)}) = {table.oid}::oid
            AND coalesce({column_versions(str(table.oid))}, '') = '{table.version.columns}'
            AND NOT EXISTS (SELECT FROM pg_class WHERE oid = ANY ({stores})
                AND relfilenode IS DISTINCT FROM pg_relation_filenode(oid))"""
        if table.is_partitioned:  # a query reads the partitions that it has now, whatever its snapshot
            leaves = f"SELECT relid::oid FROM pg_partition_tree({table.oid}) WHERE isleaf ORDER BY 1"
            is_same += f" AND ARRAY({leaves}) = {stores}"
        altered = Altered(f"The table {table.name!r} of {self.database} is being altered.")
        try:
            if self._send(f"SAVEPOINT look; SELECT FROM {table.own_rows} LIMIT 0; {is_same}") != [(True,)]:
                raise altered
            if settings:
                self._send(settings)
            yield
        except Refused as error:
            raise altered if error.code in (*_GONE, "42703") else error from None
        finally:
            if self._connection:  # which frees the table, so that a migration waits for one page and not for the copy
                self._send("ROLLBACK TO look; RELEASE look")

    def stored_page(self, table: Table, terms: str, after: Any, size: int) -> tuple[list[Row], Any]:
        ((files, blocks),) = self.run(
            "SELECT string_agg(pg_relation_filenode(oid)::text, ' '), "
            "coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int "
            "FROM unnest($1::oid[]) AS oid",
            [list(table.stores.values())],
        )
        at: _ScanPosition = after or _ScanPosition(files)
        if at.files != files:
            raise Altered(f"The table {table.name!r} of {self.database} was rewritten while it was read.")
        start, end = f"'({at.block},{at.offset})'::tid", at.block + at.span
        rows = self.run(
            f"SELECT {terms}, t.ctid, t.tableoid FROM {table.own_rows} AS t WHERE t.ctid >= {start} "
            f"AND t.ctid < '({end},0)' AND (t.ctid, t.tableoid) > ({start}, {at.partition}::oid) "
            f"ORDER BY t.ctid, t.tableoid LIMIT {size}"
        )
        following = _ScanPosition(files, end, span=min(2 * at.span, 4096)) if end < blocks else None
        if len(rows) == size:
            block, offset = map(int, rows[-1][-2].strip("()").split(","))
            following = _ScanPosition(files, block, offset, rows[-1][-1], block - at.block + 1)
        return [row[:-2] for row in rows], following

    def uncopied(self) -> list[str]:
        return inventory.uncopied(self.run, self.scope())

    def uncreated(self) -> list[str]:
        return inventory.beside_tables(self.run, self.scope())

    def lacking(self, needs: RequiredRights) -> list[str]:
        return rights.lacking(self.run, needs, self.home())

    def counters(self) -> list[Counter]:
        with self.reading():
            return counters.read(self.run, self.scope())

    def advance(self, counter: Counter, upcoming: int) -> None:
        with self.writing():
            counters.advance(self.run, counter, upcoming)

    def check_other_outboxes(self, reader: str, position: str) -> None:
        """One that has a position for the reader belongs to another deployment of the topology."""
        for schema, is_readable in self.run(_OTHER_OUTBOXES, [home := self.home()]):
            if is_readable:
                unread = f"""
                    SELECT FROM {quote(schema)}.{OUTBOX} WHERE reader = $1
                    AND NOT EXISTS (SELECT FROM {quote(schema)}.{POSITIONS} WHERE name = $2) LIMIT 1"""
                is_suspect = bool(self.run(unread, [reader, position]))
            else:
                is_suspect = depends_on_environment(self.database, *self.run(PATH_ORIGIN)[0])
            if is_suspect:
                raise UsageError(
                    f"The cluster reads the schema {home!r} of {self.database}, and a publisher "
                    f"{'has' if is_readable else 'may have'} written to {OUTBOX} in {schema!r}. Name one schema in the "
                    "URL with ?schema=, and move this source's rows there in the order of their ids."
                )

    def database_identity(self) -> object:
        return self.run("SELECT current_database(), pg_postmaster_start_time()")

    def identity(self) -> object:
        return self.scope(), self.database_identity()

    def value(self, sql: str, column: Column, *, is_typed: bool) -> str:
        return values.selected(sql, column, is_typed=is_typed)

    def folded(self, sql: str, column: Column) -> str:
        return folded(sql)

    def parameter(self, number: int, column: Column, value: Any) -> tuple[str, Any]:
        return f"${number}::text::{column.cast}", values.as_text(value)

    def exactly(self, sql: str, column: Column) -> list[str]:
        return [exactly(sql)]

    def matching(self, bound: BoundTable, keys: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
        columns = [bound.table.columns[name] for name in bound.key]
        rows, terms = values.given(columns)
        given = values.parameters(
            [[None if one is None else values.as_text(one) for one in part] for part in zip(*keys)]
        )
        if bound.mapping.is_keyless:
            yield f"{whole_row(listed(bound.key, 't.'))} IN (SELECT {whole_row(', '.join(terms))} FROM {rows})", given
        else:  # the limit tells the planner how few they are, so that it takes the index
            yield has_key_among(bound, f"SELECT {', '.join(terms)} FROM {rows} LIMIT {len(keys)}"), given

    def estimate(self, table: Table) -> int:
        """The planner's, which also knows something of a table that has never been analysed."""
        with self.reading(is_patient=False):
            ((plan,),) = self.run(f"EXPLAIN (FORMAT json) SELECT FROM {table.own_rows}")
        return int(plan[0]["Plan"]["Plan Rows"])
