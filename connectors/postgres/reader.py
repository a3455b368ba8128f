"""Reads a PostgreSQL database."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from restante.connectors.postgres import values
from restante.connectors.postgres.connection import Locked, connect, first_line, is_outage, is_wrong_url, run
from restante.connectors.postgres.reflection import FINGERPRINT, IN_SCHEMA, reflect
from restante.connectors.schema import OWN_PREFIX, BoundTable, Column, Table, find_name, listed
from restante.connectors.sql_reader import SqlReader, page_size
from restante.runtime.sql_outbox import CHANNEL, OUTBOX, PATH_ORIGIN, POSITIONS, is_placed_by_environment
from restante.runtime.target import Row
from restante.topology.databases import Database, quote
from restante.topology.errors import Unavailable, UsageError

_OTHER_OUTBOXES = f"""
SELECT nspname, has_schema_privilege(n.oid, 'USAGE') AND bool_and(has_table_privilege(c.oid, 'SELECT'))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname IN ('{OUTBOX}', '{POSITIONS}') AND nspname <> $1 AND relpersistence <> 't'
GROUP BY n.oid, nspname HAVING count(*) = 2"""


class PostgresReader(SqlReader):
    poll_seconds = 1.0  # beside NOTIFY, which is not stored
    begin_reading = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    begin_writing = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE"

    def __init__(self, database: Database, *, writable: bool = False) -> None:
        super().__init__(database)
        self._connection: psycopg.Connection[Any] | None = None
        self._schema = database.schema
        # With row security off, a policy that would hide rows is an error instead.
        self._settings = {"row_security": "off", "jit": "off"} | (
            {} if writable else {"default_transaction_read_only": "on"}
        )
        self._tables: tuple[object, dict[str, Table]] = (None, {})
        self._is_listening = self._has_news = False

    @contextmanager
    def _connected(self) -> Iterator[psycopg.Connection[Any]]:
        try:
            if self._connection is None:
                self._connection = connect(self.database, psycopg.Connection, **self._settings)
                self._connection.add_notify_handler(self._hear)
            yield self._connection
        except psycopg.Error as error:
            if is_outage(error) if self._connection else not is_wrong_url(error):
                self.close()
                kind = Locked if isinstance(error, psycopg.errors.LockNotAvailable) else Unavailable
                raise kind(f"{self.database}: {first_line(error)}") from None
            raise UsageError(f"{self.database} cannot be used: {first_line(error)}.") from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._is_listening = None, False

    def is_in_transaction(self) -> bool:
        return bool(self._connection and self._connection.pgconn.transaction_status != TransactionStatus.IDLE)

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._connected() as connection:
            return run(connection, sql, parameters)

    def stream(self, sql: str) -> Iterator[list[Any]]:
        self.run(f"DECLARE {OWN_PREFIX}rows NO SCROLL CURSOR FOR {sql}")
        size = 64
        while rows := self.run(f"FETCH {size} FROM {OWN_PREFIX}rows"):
            size = page_size(rows, size)
            yield rows
        self.run(f"CLOSE {OWN_PREFIX}rows")

    @property
    def schema(self) -> str:
        self._schema = self._schema or self.run("SELECT current_schema()")[0][0] or "public"
        return self._schema

    def tables(self) -> dict[str, Table]:
        if (fingerprint := self.run(FINGERPRINT, [self.schema])) != self._tables[0]:
            tables = reflect(self.run, self.schema)
            self._tables = fingerprint, tables
        return self._tables[1]

    def left_out(self) -> list[str]:
        query = f"""
            SELECT 'view ' || relname FROM pg_class WHERE relnamespace = {IN_SCHEMA} AND relkind IN ('v', 'm')
            UNION ALL SELECT 'trigger ' || tgname FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
            WHERE relnamespace = {IN_SCHEMA} AND NOT tgisinternal AND NOT starts_with(tgname, '{OWN_PREFIX}')"""
        return [name for (name,) in self.run(query, [self.schema])]

    def outbox_schema(self) -> str:
        return self.schema

    def check_other_outboxes(self, reader: str, position: str) -> None:
        """One that has a position for the reader belongs to another deployment of the topology."""
        for schema, is_readable in self.run(_OTHER_OUTBOXES, [self.schema]):
            if is_readable:
                unread = f"""
                    SELECT FROM {quote(schema)}.{OUTBOX} WHERE reader = $1
                    AND NOT EXISTS (SELECT FROM {quote(schema)}.{POSITIONS} WHERE name = $2) LIMIT 1"""
                is_suspect = bool(self.run(unread, [reader, position]))
            else:
                is_suspect = is_placed_by_environment(self.database, *self.run(PATH_ORIGIN)[0])
            if is_suspect:
                raise UsageError(
                    f"The cluster reads the schema {self.schema!r} of {self.database}, and a publisher "
                    f"{'has' if is_readable else 'may have'} written to {OUTBOX} in {schema!r}. Name one schema in the "
                    "URL with ?schema=, and move this source's rows there in the order of their ids."
                )

    def has_table(self, name: str) -> bool:
        return bool(
            self.run(f"SELECT FROM pg_class WHERE relnamespace = {IN_SCHEMA} AND relname = $2", [self.schema, name])
        )

    def identity(self) -> object:
        return self.schema, *self.run("SELECT current_database(), pg_postmaster_start_time()")

    def value(self, sql: str, column: Column, *, is_typed: bool) -> str:
        return values.selected(sql, column, is_typed=is_typed)

    def folded(self, sql: str, column: Column) -> str:
        return folded(sql)

    def parameter(self, number: int, column: Column) -> str:
        return f"${number}::text::{column.cast}"

    def bound_value(self, value: Any) -> Any:
        return None if value is None else values.as_text(value)

    def exactly(self, sql: str, column: Column) -> list[str]:
        return [exactly(sql)]

    def matching(self, bound: BoundTable, keys: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
        if not keys:
            return
        columns = [bound.table.columns[name] for name in bound.key]
        rows, terms = values.given(columns)
        given = values.parameters([list(map(self.bound_value, part)) for part in zip(*keys)])
        if bound.mapping.is_bag:
            yield f"{whole_row(listed(bound.key, 't.'))} IN (SELECT {whole_row(', '.join(terms))} FROM {rows})", given
        else:  # the limit tells the planner how few they are, so that it takes the index
            yield f"({listed(bound.key, 't.')}) IN (SELECT {', '.join(terms)} FROM {rows} LIMIT {len(keys)})", given

    def listen(self) -> None:
        if not self._is_listening:
            self.run(f"LISTEN {CHANNEL}")
            self._is_listening = True

    def _hear(self, notice: object) -> None:
        self._has_news = True

    def watched(self) -> list[int]:
        return [self._connection.fileno()] if self._connection and self._is_listening else []

    def has_news(self) -> bool:
        if self._connection and self._is_listening:
            try:
                self._connection.pgconn.consume_input()
                while self._connection.pgconn.notifies():
                    self._has_news = True
            except psycopg.Error:
                self.close()
                self._has_news = True
        news, self._has_news = self._has_news, False
        return news

    def _sequences(self, table: Table) -> Iterator[tuple[str, str]]:
        """Each column that takes its values from a sequence, and that sequence."""
        names = [name for name, column in table.columns.items() if column.base in values.INTEGERS]
        owned = "SELECT name, pg_get_serial_sequence($1, name) FROM unnest($2::text[]) AS name"
        for name, sequence in self.run(owned, [quote(table.name), names]):
            if sequence := sequence or sequence_of(table.columns[name].default):
                yield name, sequence

    def _last_value(self, sequence: str) -> int | None:
        may_read = "has_sequence_privilege($1::regclass, 'SELECT, USAGE')"
        return self.run(f"SELECT CASE WHEN {may_read} THEN pg_sequence_last_value($1::regclass) END", [sequence])[0][0]  # type: ignore[no-any-return]

    def sequences(self) -> dict[tuple[str, str], int]:
        return {
            (table.name, name): last
            for table in self.tables().values()
            for name, sequence in self._sequences(table)
            if (last := self._last_value(sequence)) is not None
        }

    def advance_sequences(self, tables: Sequence[str], lasts: dict[tuple[str, str], int]) -> None:
        own, given = self.tables(), {(table.casefold(), name.casefold()): last for (table, name), last in lasts.items()}
        for table in (own[found] for name in tables if (found := find_name(name, own))):
            for name, sequence in self._sequences(table):
                highest = f"greatest((SELECT max({quote(name)}) FROM {quote(table.name)}), $2::bigint)"
                self.run(
                    f"SELECT setval(seqrelid, least(last, seqmax)) FROM pg_sequence, {highest} AS last "
                    "WHERE seqrelid = $1::regclass AND seqincrement > 0 "
                    "AND last > coalesce(pg_sequence_last_value(seqrelid), seqstart - 1)",
                    [sequence, given.get((table.name.casefold(), name.casefold()))],
                )


def sequence_of(default: str | None) -> str | None:
    found = re.search(r"nextval\('((?:[^']|'')*)'::regclass\)", default or "")
    return found and found[1].replace("''", "'")


def folded(sql: str) -> str:
    return f'lower(({sql})::text COLLATE "default")'


def exactly(sql: str) -> str:
    return f'({sql})::text COLLATE "C"'


def whole_row(terms: str) -> str:
    """Equal only for identical rows, whatever their types, and NULL is NULL."""
    return exactly(f"ROW({terms})")
