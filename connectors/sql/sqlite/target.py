"""SQLite as a receiver's database."""

import fcntl
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.guard import TransactionGone
from restante.connectors.sql.references import Reference, ReferringColumn
from restante.connectors.sql.schema import LOG, RECEIPTS, Column, Table, listed
from restante.connectors.sql.sqlite.column_types import TYPES, affinity
from restante.connectors.sql.sqlite.connection import OUTAGES, RECEIPTS_DDL, UNUSABLE, VARIABLES, code_of, connect
from restante.connectors.sql.sqlite.guard import GuardedConnection, GuardedCursor
from restante.connectors.sql.sqlite.reflection import reflect
from restante.connectors.sql.sqlite.values import folded, same_value, storable
from restante.connectors.sql.target import SqlTarget
from restante.connectors.sql.target_base import EngineSettings
from restante.connectors.sql.upserts import in_key_order, on_conflict, updated_columns
from restante.runtime.ports.target import Change, Fault, ReceiptKey, Row
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.folder import file_name
from restante.topology.databases import quote
from restante.topology.receivers import Receiver
from restante.topology.tables import TableMapping

_FAULTS = {
    sqlite3.SQLITE_CONSTRAINT_UNIQUE: Fault.UNIQUE,
    sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY: Fault.UNIQUE,
}
# Keys in a query, padded so that the statements stay cached. For a column with no index, SQLite scans the table once
# for each of up to about a hundred keys, and builds an index for more.
_QUERY_SIZES = (1, 8, 256, 1024, 4096)
_RESOLVING = re.compile(r"\b(OR\s+(IGNORE|REPLACE)|REPLACE\s+INTO)\b", re.IGNORECASE)


def _is_foreign_key_violation(error: BaseException) -> bool:
    """Only the text tells: a violation of RESTRICT has the same code as a RAISE in a user's trigger."""
    return str(error) == "FOREIGN KEY constraint failed"


class SqliteTarget(SqlTarget):
    types = TYPES
    engine = EngineSettings("sqlite://", {})
    has_dear_savepoints = True  # each page that changes is first copied to a temporary file

    def __init__(self, receiver: Receiver, context: NodeContext) -> None:
        super().__init__(receiver)
        self._inode = 0
        self._schema_version = 0
        self._muted: list[str] = []  # the statements that make the triggers again
        # A long log saves writes, but its checkpoint would hold up an urgent message.
        has_urgent = context.layout.plan(receiver).has_priorities
        self._settings = [f"wal_autocheckpoint = {2048 if has_urgent else 32768}"]
        # SQLite's busy timeout is not fair, so the cluster's own writers queue on a lock of the kernel's.
        self._write_lock = open(context.folder.run / f"{file_name(self.database.location)}.turn", "ab")  # noqa: SIM115

    def _connected(self) -> GuardedConnection:
        try:
            inode = os.stat(self.database.location).st_ino
            if self.db is None or inode != self._inode:  # a file that was replaced would take writes and lose them
                self._disconnect()
                self.db, self._inode = self._open(), inode
                self.db.keep_as_is()
        except (OSError, sqlite3.Error) as error:
            self._disconnect()
            self._connect_error = error
            raise
        db: GuardedConnection = self.db
        db.is_spent = False
        return db

    def _open(self) -> GuardedConnection:
        return connect(self.database, "rw", GuardedConnection, *self._settings)

    def _disconnect(self) -> None:
        if self.db is not None:
            sqlite3.Connection.close(self.db)
        self.db = None
        self.forget_schema()

    def close(self) -> None:
        self._disconnect()
        self._write_lock.close()

    def begin(self, waiting: Callable[[], AbstractContextManager[Any]]) -> None:
        with waiting():
            fcntl.flock(self._write_lock, fcntl.LOCK_EX)
        self._connected().control("BEGIN IMMEDIATE")
        self._muted = []
        if any(each.mirror and each.mirror.skips_triggers for each in self.receiver.tables.values()):
            self._mute_triggers()

    def begin_reading(self) -> None:
        self._connected().control("BEGIN")

    def commit(self) -> None:
        for sql in self._muted:
            self._execute(sql)
        self.db.control("COMMIT")
        fcntl.flock(self._write_lock, fcntl.LOCK_UN)

    def rollback(self) -> None:
        try:
            if self.db is not None:
                self.db.wipe_traces()
            if self.is_intact():
                self.db.control("ROLLBACK")
        except sqlite3.Error:
            self._disconnect()
        fcntl.flock(self._write_lock, fcntl.LOCK_UN)

    def savepoint(self) -> None:
        self.db.run("SAVEPOINT restante_call")

    def release(self) -> None:
        db = self.db
        if not db.in_transaction:
            raise TransactionGone
        if db.traces:
            db.wipe_traces()
        if db.has_temporary_objects:
            db.drop_temporary_objects()
        db.run("RELEASE restante_call")

    def undo(self) -> None:
        self.db.wipe_traces()
        self.db.run("ROLLBACK TO restante_call")
        if self.db.is_spent:  # by this call, whose violations have gone with its writes
            self.db.control("PRAGMA defer_foreign_keys = OFF")
            self.db.is_spent = False
        self.release()

    def is_intact(self) -> bool:
        return self.db is not None and self.db.in_transaction

    def is_full(self) -> bool:
        return bool(self.db.is_spent)

    def own_fault(self, error: BaseException) -> Fault | None:
        if self.db is None or error is not self.db.last_error:
            return None
        if code_of(error) in OUTAGES | UNUSABLE:
            return Fault.OUTAGE
        if _is_foreign_key_violation(error):
            return Fault.REFERENCE
        return _FAULTS.get(getattr(error, "sqlite_errorcode", 0), Fault.REFUSED)

    def _execute(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        return GuardedCursor(self.db).execute(sql, parameters)

    def lock_receipt(self, key: ReceiptKey) -> tuple[int, bytes]:
        self._execute(RECEIPTS_DDL)
        query = f"SELECT serial, reports FROM {RECEIPTS} WHERE (ledger, receiver, slot) = (?, ?, ?)"
        return self._execute(query, key).fetchone() or (0, b"")

    def read_receipts(self, ledger: str, receiver: str) -> dict[int, tuple[int, bytes]]:
        if not self.query("SELECT 1 FROM sqlite_master WHERE name = ?", [RECEIPTS]):
            return {}
        query = f"SELECT slot, serial, reports FROM {RECEIPTS} WHERE (ledger, receiver) = (?, ?)"
        return {slot: (serial, reports) for slot, serial, reports in self._execute(query, (ledger, receiver))}

    def write_receipt(self, key: ReceiptKey, serial: int, reports: bytes) -> None:
        self._execute(f"INSERT OR REPLACE INTO {RECEIPTS} VALUES (?, ?, ?, ?, ?)", (*key, serial, reports))

    def reflect(self) -> dict[str, Table]:
        return reflect(self.db)

    def unmapped_references(self, mapping: TableMapping) -> list[Reference]:
        if (version := self._execute("PRAGMA schema_version").fetchone()[0]) != self._schema_version:
            self.forget_schema()
            self._schema_version = version
        parent = self.bound(mapping).table.name
        mapped = {self.bound(each).table.name for each in self.receiver.tables.values()}
        return [
            Reference(quote(name), key.columns, key.parent_columns)
            for name, table in (self._tables or {}).items()
            for key in table.foreign_keys
            if key.parent == parent and name not in mapped
        ]

    def _storable(self, bound: BoundTable, columns: Sequence[str], rows: Sequence[Row]) -> list[Row]:
        return storable(bound.table.name, [bound.table.columns[name] for name in columns], list(rows))

    def _in_groups(self, rows: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
        """VALUES lists with their parameters. Many rows to a statement cost much less than a statement for each."""
        if not rows:
            return
        one = f"({', '.join('?' * len(rows[0]))})"
        start, size = 0, 64
        while start < len(rows):
            while size > 1 and (size > len(rows) - start or size * len(rows[0]) > VARIABLES):
                size //= 4  # few sizes, so that the statements stay cached
            yield ", ".join([one] * size), list(chain.from_iterable(rows[start : start + size]))
            start += size

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return list(self._execute(sql, parameters))

    def one_row(self, bound: BoundTable, row: Row) -> tuple[str, list[Any]]:
        (stored,) = self._storable(bound, bound.columns, [row])
        return "SELECT " + ", ".join(f"? AS {quote(name)}" for name in bound.columns), list(stored)

    def _mute_triggers(self) -> None:
        """Drops the user's triggers. They are made again before the commit, so nobody else finds them gone."""
        mapped = {each.table.casefold() for each in self.receiver.tables.values()}
        listing = "SELECT name, tbl_name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid"
        for name, table, sql in self.query(listing):
            if table.casefold() in mapped and not re.match(LOG, name):
                self._execute(f"DROP TRIGGER {quote(name)}")
                self._muted.append(sql)

    def write_rows(self, bound: BoundTable, rows: list[Row], *, keep_order: bool, takes_over: bool = False) -> None:
        if bound.mapping.is_keyless:
            self._replace_copies(bound, rows)
            return
        rows = self._storable(bound, bound.columns, rows)
        if not keep_order:
            rows = in_key_order(bound, rows)
        # Never REPLACE, which deletes first and so cascades. A table's own ON CONFLICT clause may ask for just that.
        verb = "INSERT OR ABORT" if "CONFLICT" in bound.table.ddl[0].upper() else "INSERT"
        head = f"{verb} INTO {quote(bound.table.name)} ({listed(bound.columns)}) VALUES "
        same = [
            f"{quote(name)} = excluded.{quote(name)} COLLATE BINARY" for name in bound.clashing_key if not takes_over
        ]
        tail = f" {on_conflict(bound, updated_columns(bound), same)}"
        if verb == "INSERT" and not bound.clashing_key and self._resolves_conflicts(bound):
            self._update_or_insert(bound, rows, f"{head}({', '.join('?' * len(bound.columns))}){tail}")
            return
        for values, parameters in self._in_groups(rows):
            self._execute(head + values + tail, parameters)

    def _resolves_conflicts(self, bound: BoundTable) -> bool:
        """Whether a trigger has a clause such as OR IGNORE, which an upsert's update would override with ABORT."""
        listing = "SELECT sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE"
        triggers = self.query(listing, [bound.table.name]) if bound.table.triggers else []
        return any(_RESOLVING.search(sql) for (sql,) in triggers)

    def _update_or_insert(self, bound: BoundTable, rows: list[Row], insert: str) -> None:
        place = {name: f"{quote(name)} = ?{at}" for at, name in enumerate(bound.columns, 1)}
        assignments = ", ".join(map(place.__getitem__, updated_columns(bound)))
        is_row = " AND ".join(map(place.__getitem__, bound.key))
        for row in rows:
            is_there = self.query(f"SELECT ?{len(row)} FROM {bound.rows} WHERE {is_row}", row)
            update = f"UPDATE {bound.rows} SET {assignments} WHERE {is_row}"
            self._execute(update if is_there and assignments else insert, row)

    def _replace_copies(self, bound: BoundTable, rows: list[Row]) -> None:
        table, stored = quote(bound.table.name), self._storable(bound, bound.columns, rows)
        same = " AND ".join(
            same_value(f"t.{quote(name)}", f"given.column{at + 1}", bound.table.columns[name].type)
            for at, name in enumerate(bound.columns)
        )
        for values, parameters in self._in_groups([own for own, row in zip(stored, rows) if not row[-1]]):
            matching = f"SELECT t._rowid_ FROM {table} AS t, (VALUES {values}) AS given WHERE {same}"
            self._execute(f"DELETE FROM {table} WHERE _rowid_ IN ({matching})", parameters)
        for values, parameters in self._in_groups([own for own, row in zip(stored, rows) for _ in range(row[-2])]):
            self._execute(f"INSERT OR ABORT INTO {table} ({listed(bound.columns)}) VALUES {values}", parameters)

    def delete(self, mapping: TableMapping, keys: list[Row]) -> None:
        bound = self.bound(mapping)
        numbered = [(name, f"{quote(name)} = ?{at}") for at, name in enumerate(bound.key, 1)]
        exact = [f"{test} COLLATE BINARY" for name, test in numbered if name in bound.exact_key]
        condition = " AND ".join([*(test for _, test in numbered), *exact])
        statement = f"DELETE FROM {quote(bound.table.name)} WHERE {condition}"
        GuardedCursor(self.db).executemany(statement, self._storable(bound, bound.key, keys))

    def select_by(
        self, bound: BoundTable, columns: Sequence[str], rows: Sequence[Row], what: str, rest: str = ""
    ) -> list[Row]:
        numbered = [(at, *row) for at, row in enumerate(self._storable(bound, columns, rows))]
        match = " AND ".join(f"t.{quote(name)} = given.column{at + 2}" for at, name in enumerate(columns))
        joins = f"CROSS JOIN {quote(bound.table.name)} AS t ON {match} {rest}"
        found: list[Row] = []
        width = len(columns) + 1
        most = min(_QUERY_SIZES[-1], self.db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width)
        for start in range(0, len(numbered), most):
            group = numbered[start : start + most]
            size = min(most, next(size for size in _QUERY_SIZES if size >= len(group)))
            values = ", ".join([f"({', '.join('?' * width)})"] * size)
            parameters = [*chain.from_iterable(group), *[None] * (width * (size - len(group)))]
            found += self._execute(f"SELECT given.column1, {what} FROM (VALUES {values}) AS given {joins}", parameters)
        return found

    def key_terms(self, bound: BoundTable, prefix: str) -> str:
        terms = [(prefix + quote(name), bound.table.columns[name]) for name in bound.key]
        return ", ".join(folded(sql, column) if bound.is_folded(column.name) else sql for sql, column in terms)

    def passing_value(self, bound: BoundTable, column: Column) -> str | None:
        if affinity(column.type) in ("TEXT", "BLOB"):
            return "lower(hex(randomblob(8)))"
        return f"(SELECT max({quote(column.name)}) + 1000003 FROM {quote(bound.table.name)})"

    def set_aside(
        self, bound: BoundTable, key: Row, column: str, value: str, referring_columns: Sequence[ReferringColumn]
    ) -> None:
        self._execute("PRAGMA defer_foreign_keys = ON")
        is_row = " AND ".join(f"t.{quote(name)} IS ?" for name in bound.key)
        ((passing, own),) = self.query(f"SELECT {value}, t.{quote(column)} FROM {bound.rows} AS t WHERE {is_row}", key)
        for child, name, reference in referring_columns:
            refers = f"EXISTS (SELECT 1 FROM {bound.rows} AS t WHERE {is_row} AND {reference.match})"
            self._execute(f"UPDATE OR ABORT {child.rows} AS c SET {quote(name)} = ? WHERE {refers}", [passing, *key])
        self._execute(f"UPDATE OR ABORT {bound.rows} AS t SET {quote(column)} = ? WHERE {is_row}", [passing, *key])
        for child, name, _ in referring_columns:
            self._execute(f"UPDATE OR ABORT {child.rows} SET {quote(name)} = ? WHERE {quote(name)} = ?", [own, passing])

    def upsert_together(self, changes: Sequence[Change]) -> None:
        # Checked at the commit instead. SQLite switches this off again when the transaction ends.
        self._execute("PRAGMA defer_foreign_keys = ON")
        for change in changes:
            self.write_rows(self.bound(change.mapping), [change.row], keep_order=True, takes_over=True)

    def delete_together(self, changes: Sequence[Change]) -> None:
        for change in changes:
            self.delete(change.mapping, [change.row])
