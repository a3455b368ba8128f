"""Reads a SQLite database."""

import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import methodcaller
from typing import Any, Literal, TypeVar

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.column_types import ColumnType, Kind
from restante.connectors.sql.expressions import has_keyword
from restante.connectors.sql.reader import Altered, RequiredRights, SqlReader
from restante.connectors.sql.schema import LOG, RECEIPTS, Column, Counter, Table, listed
from restante.connectors.sql.sqlite import idle_write
from restante.connectors.sql.sqlite.column_types import TYPES, candidates
from restante.connectors.sql.sqlite.connection import OUTAGES, RECEIPTS_DDL, VARIABLES, code_of, connect
from restante.connectors.sql.sqlite.reflection import reflect
from restante.connectors.sql.sqlite.snapshot import private_copy
from restante.connectors.sql.sqlite.values import as_stored, folded
from restante.runtime.ports.target import Row
from restante.topology.databases import Database, quote
from restante.topology.errors import Unavailable, UsageError

T = TypeVar("T")
_PATIENCE_SECONDS = 10.0
_RETRY_SECONDS = 0.001  # SQLite's own pauses grow, so that a busy writer would win every time


class SqliteReader(SqlReader):
    types = TYPES
    poll_seconds = 0.1

    def __init__(self, database: Database, *, writable: bool = False) -> None:
        super().__init__(database)
        self._writable = writable
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._schema: tuple[int, dict[str, Table]] = (-1, {})

    def _use(self, connection: sqlite3.Connection) -> None:
        # Text that is not UTF-8 then fails its own row when it is packed, and not the whole page here.
        connection.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
        self._connection = connection

    def _connected(self, action: Callable[[sqlite3.Connection], T]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                if not self.is_in_transaction() and (inode := os.stat(self.database.location).st_ino) != self._inode:
                    self.close()  # the file was replaced
                    mode: Literal["rw", "ro"] = "rw" if self._writable else "ro"
                    self._use(connect(self.database, mode, sqlite3.Connection, patience=0))
                    self._inode = inode
                assert self._connection
                return action(self._connection)
            except OSError as error:
                raise UsageError(
                    f"{self.database.location}: {error.strerror}. Check the URL, or create the database first."
                ) from None
            except sqlite3.Error as error:
                if code_of(error) not in OUTAGES:
                    raise UsageError(f"{self.database} cannot be used: {error}.") from None
                if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise Unavailable(f"{self.database}: {error}") from None
                time.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._inode, self._schema = None, 0, (-1, {})

    def is_in_transaction(self) -> bool:
        return bool(self._connection and self._connection.in_transaction)

    def begin(self, *, writes: bool, is_patient: bool) -> None:
        self.run("BEGIN IMMEDIATE" if writes else "BEGIN")

    def write_when_idle(self, statements: Sequence[str], seconds: float, version: int | None = None) -> bool:
        """Returns False if the file was never idle in time. Raises Altered unless the schema has this `version`."""
        order = json.dumps([os.path.realpath(self.database.location), statements, version, seconds])
        done = subprocess.run([sys.executable, "-IS", idle_write.__file__], input=order, capture_output=True, text=True)
        if done.returncode == idle_write.ALTERED:
            raise Altered(f"{self.database} is being altered.")
        if done.returncode not in (idle_write.WRITTEN, idle_write.NEVER_IDLE):
            raise UsageError(f"{self.database} cannot be written: {done.stderr.strip() or 'its writer was killed'}.")
        return done.returncode == idle_write.WRITTEN

    def holds_up_writers(self) -> bool:
        return self.run("PRAGMA journal_mode") != [("wal",)]

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self._on_private_copy() if self.holds_up_writers() else nullcontext(), self.reading():
            yield

    @contextmanager
    def _on_private_copy(self) -> Iterator[None]:
        copy = self._connected(lambda connection: private_copy(connection, self.database))
        own, inode, (version, tables) = self._connection, self._inode, self._schema
        is_unaltered = self.schema_version() == version
        self._use(copy)
        self._schema = (self.schema_version(), tables) if is_unaltered else (-1, {})  # the copy counts on its own
        try:
            yield
        finally:
            self.close()
            self._connection, self._inode, self._schema = own, inode, (version, tables)

    def estimate(self, table: Table) -> int:
        """Few tables lack a rowid, and few have lost most of their rows."""
        if self.run("SELECT 1 FROM pragma_table_list($1) WHERE wr", [table.name]):
            return self.count(table)
        ((span,),) = self.run(f"SELECT (SELECT max(_rowid_) FROM {table.sql}) - (SELECT min(_rowid_) FROM {table.sql})")
        ((most,),) = self.run("SELECT page_count * page_size / 16 FROM pragma_page_count, pragma_page_size")
        return int(min((span or 0) + 1, most))

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        named = {str(number): value for number, value in enumerate(parameters, 1)}  # $1 is the parameter named "1"
        return self._connected(lambda connection: connection.execute(sql, named).fetchall())

    def schema_version(self) -> int:
        return int(self.run("PRAGMA schema_version")[0][0])

    def tables(self) -> dict[str, Table]:
        with self.reading():
            if (version := self.schema_version()) != self._schema[0]:
                self._schema = version, self._connected(reflect)
        return self._schema[1]

    def reserve_oids(self) -> None:
        """SQLite gives out the rowid of its newest table again, so the receipts are made the newest."""
        if self.run("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid DESC LIMIT 1") == [(RECEIPTS,)]:
            return
        with self.writing():
            self.run(RECEIPTS_DDL)
            receipts = self.run(f"SELECT * FROM {RECEIPTS}")
            self.run(f"DROP TABLE {RECEIPTS}")
            self.run(RECEIPTS_DDL)
            for receipt in receipts:
                self.run(f"INSERT INTO {RECEIPTS} VALUES ($1, $2, $3, $4, $5)", receipt)

    @contextmanager
    def looking_at(self, table: Table) -> Iterator[None]:
        if self.tables().get(table.name) != table:
            raise Altered(f"The table {table.name!r} of {self.database} is being altered.")
        yield

    def stored_page(self, table: Table, terms: str, after: Any, size: int) -> tuple[list[Row], Any]:
        select, version = f"SELECT {terms}, t._rowid_ FROM {table.sql} AS t", self.schema_version()
        if after:
            then, last = after
            if then != version and self.run(f"{select} WHERE t._rowid_ = {last[-1]}") != [last]:
                raise Altered(f"The rows of {table.name!r} in {self.database} were numbered anew while they were read.")
            select += f" WHERE t._rowid_ > {last[-1]}"
        rows = self.run(f"{select} ORDER BY t._rowid_ LIMIT {size}")
        return [row[:-1] for row in rows], (version, rows[-1]) if len(rows) == size else None

    def portable_type(self, table: Table, column: Column) -> ColumnType:
        """SQLite enforces no type or length, so the declared one is taken only if every value fits it exactly."""
        for kind, condition in candidates(column):
            if self.is_empty(f"{table.sql} WHERE {quote(column.name)} IS NOT NULL AND NOT coalesce({condition}, 0)"):
                return ColumnType(kind)
        return ColumnType(Kind.CASELESS_TEXT if column.collation == "NOCASE" else Kind.TEXT)

    def is_auto_numbered(self, table: Table) -> bool:
        """A key of one column whose type is spelled INTEGER is the rowid."""
        return [table.columns[name].type.upper() for name in table.primary_key] == ["INTEGER"]

    def uncopied(self) -> list[str]:
        virtual = self.run("SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'virtual'")
        return [f"the virtual table {name}" for (name,) in virtual]

    def uncreated(self) -> list[str]:
        kinds = self.run("SELECT type, name FROM sqlite_master WHERE type IN ('view', 'trigger')")
        return [f"{kind} {name}" for kind, name in kinds if not re.match(LOG, name)]

    def lacking(self, needs: RequiredRights) -> list[str]:
        paths = [self.database.location, os.path.dirname(self.database.location)] if needs.own_table else []
        return [f"chmod +w {shlex.quote(path)}" for path in paths if not os.access(path, os.W_OK)]

    def counters(self) -> list[Counter]:
        lasts = dict(self.run("SELECT name, seq FROM sqlite_sequence") if self.has_table("sqlite_sequence") else [])
        return [
            Counter("", ((name, table.primary_key[0]),), lasts.get(name, 0) + 1)
            for name, table in self.tables().items()
            if has_keyword(table.ddl[0], "AUTOINCREMENT")
        ]

    def advance(self, counter: Counter, upcoming: int) -> None:
        row = [counter.columns[0][0], upcoming - 1]
        with self.writing():
            if not self.run("UPDATE sqlite_sequence SET seq = max(seq, $2) WHERE name = $1 RETURNING 1", row):
                self.run("INSERT INTO sqlite_sequence VALUES ($1, $2)", row)

    def homes_of(self, name: str) -> list[str]:
        return [""] * len(self.run("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = $1", [name]))

    def database_identity(self) -> object:
        status = os.stat(self.database.location)
        return status.st_dev, status.st_ino

    def value(self, sql: str, column: Column, *, is_typed: bool) -> str:
        return sql

    def folded(self, sql: str, column: Column) -> str:
        return folded(sql, column)

    def parameter(self, number: int, column: Column, value: Any) -> tuple[str, Any]:
        if isinstance(value, str) and re.search("[\udc80-\udcff]", value):  # bytes that are not UTF-8
            return f"CAST(${number} AS TEXT)", value.encode(errors="surrogateescape")
        return f"${number}", value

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
            if bound.mapping.is_keyless:
                same = " AND ".join(f"s.{quote(name)} IS given.column{at + 1}" for at, name in enumerate(bound.key))
                table = quote(bound.table.name)
                yield (
                    f"t._rowid_ IN (SELECT s._rowid_ FROM {table} AS s, (VALUES {rows}) AS given WHERE {same})",
                    values,
                )
            else:
                yield f"({listed(bound.key, 't.')}) IN (SELECT * FROM (VALUES {rows}))", values
