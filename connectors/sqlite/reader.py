"""Reads a SQLite database."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import methodcaller
from typing import Any

from restante.connectors.schema import BoundTable, Column, Table, listed
from restante.connectors.sql_reader import SqlReader, page_size
from restante.connectors.sqlite.connection import OUTAGES, VARIABLES, code_of, connect
from restante.connectors.sqlite.reflection import reflect
from restante.connectors.sqlite.values import as_stored, folded
from restante.runtime.target import Row
from restante.topology.databases import Database, quote
from restante.topology.errors import Unavailable, UsageError


class SqliteReader(SqlReader):
    poll_seconds = 0.1
    begin_reading = "BEGIN"
    begin_writing = "BEGIN IMMEDIATE"

    def __init__(self, database: Database, *, writable: bool = False) -> None:
        super().__init__(database)
        self._writable = writable
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._schema: tuple[int, dict[str, Table]] = (-1, {})

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.is_in_transaction() and (inode := os.stat(self.database.location).st_ino) != self._inode:
                self.close()  # the file was replaced
                self._connection = connect(self.database, "rw" if self._writable else "ro", sqlite3.Connection)
                # Text that is not UTF-8 then fails its own row when it is packed, and not the whole page here.
                self._connection.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
                self._inode = inode
            assert self._connection
            yield self._connection
        except OSError as error:
            raise UsageError(
                f"{self.database.location}: {error.strerror}. Check the URL, or create the database first."
            ) from None
        except sqlite3.Error as error:
            if code_of(error) in OUTAGES:
                raise Unavailable(f"{self.database}: {error}") from None
            raise UsageError(f"{self.database} cannot be used: {error}.") from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._inode, self._schema = None, 0, (-1, {})

    def is_in_transaction(self) -> bool:
        return bool(self._connection and self._connection.in_transaction)

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        named = {str(number): value for number, value in enumerate(parameters, 1)}  # $1 is the parameter named "1"
        with self._connected() as connection:
            return connection.execute(sql, named).fetchall()

    def stream(self, sql: str) -> Iterator[list[Any]]:
        with self._connected() as connection:
            cursor, size = connection.execute(sql), 64
            while rows := cursor.fetchmany(size):
                size = page_size(rows, size)
                yield rows

    def tables(self) -> dict[str, Table]:
        if (version := self.run("PRAGMA schema_version")[0][0]) != self._schema[0]:
            with self._connected() as connection:
                self._schema = version, reflect(connection)
        return self._schema[1]

    def left_out(self) -> list[str]:
        kinds = self.run(
            "SELECT type, name FROM sqlite_master WHERE (type IN ('view', 'trigger') OR sql LIKE 'CREATE VIRTUAL%') "
            "AND substr(name, 1, 9) <> 'restante_'"
        )
        return [f"{'virtual table' if kind == 'table' else kind} {name}" for kind, name in kinds]

    def has_table(self, name: str) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = $1", [name]))

    def identity(self) -> object:
        status = os.stat(self.database.location)
        return status.st_dev, status.st_ino

    def value(self, sql: str, column: Column, *, is_typed: bool) -> str:
        return sql

    def folded(self, sql: str, column: Column) -> str:
        return folded(sql, column)

    def parameter(self, number: int, column: Column) -> str:
        return f"${number}"

    def bound_value(self, value: Any) -> Any:
        return value

    def exactly(self, sql: str, column: Column) -> list[str]:
        return [f"quote({sql})"]

    def matching(self, bound: BoundTable, keys: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
        width, columns = len(bound.key), [bound.table.columns[name] for name in bound.key]
        size = max(1, VARIABLES // width)
        for start in range(0, len(keys), size):
            group = keys[start : start + size]
            rows = ", ".join(
                f"({', '.join(f'${row * width + at + 1}' for at in range(width))})" for row in range(len(group))
            )
            values = list(chain.from_iterable(map(as_stored, key, columns) for key in group))
            if bound.mapping.is_bag:
                same = " AND ".join(f"s.{quote(name)} IS given.column{at + 1}" for at, name in enumerate(bound.key))
                table = quote(bound.table.name)
                yield (
                    f"t._rowid_ IN (SELECT s._rowid_ FROM {table} AS s, (VALUES {rows}) AS given WHERE {same})",
                    values,
                )
            else:
                yield f"({listed(bound.key, 't.')}) IN (SELECT * FROM (VALUES {rows}))", values

    def sequences(self) -> dict[tuple[str, str], int]:
        used = self.run("SELECT name, seq FROM sqlite_sequence") if self.has_table("sqlite_sequence") else []
        tables = self.tables()
        return {(name, tables[name].primary_key[0]): last for name, last in used if name in tables}

    def advance_sequences(self, tables: Sequence[str], lasts: dict[tuple[str, str], int]) -> None:
        for (name, _), last in lasts.items():
            if name in tables and name in self.tables() and "AUTOINCREMENT" in self.tables()[name].ddl[0].upper():
                with self.writing():
                    if not self.run(
                        "UPDATE sqlite_sequence SET seq = max(seq, $2) WHERE name = $1 RETURNING 1", [name, last]
                    ):
                        self.run("INSERT INTO sqlite_sequence VALUES ($1, $2)", [name, last])
