"""PostgreSQL as a receiver's database."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from restante.connectors.guard import TransactionGone
from restante.connectors.postgres import guard, values
from restante.connectors.postgres.connection import connect, first_line, is_outage, run
from restante.connectors.postgres.guard import SAVEPOINT, GuardedConnection
from restante.connectors.postgres.reader import exactly, folded, whole_row
from restante.connectors.postgres.reflection import IN_SCHEMA, REFERENCES, reflect
from restante.connectors.schema import RECEIPTS, BoundTable, Column, Table, listed
from restante.connectors.sql_target import Reference, SqlTarget, in_key_order, on_conflict
from restante.runtime.site import Site
from restante.runtime.target import Change, Fault, ReceiptKey, Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.endpoints import Receiver
from restante.topology.errors import TopologyError
from restante.topology.tables import TableMapping

_FAULTS = {
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "55P03": Fault.LOCKED,
    "23503": Fault.REFERENCE,
    "23001": Fault.REFERENCE,
    "23505": Fault.UNIQUE,
    "57014": Fault.OTHER,  # cancelled; another attempt may do
}
_SAVEPOINTS = 60  # more than 64 subtransactions slow the whole server
_WORTH_COPYING = 64  # rows
_LOCKED_TABLES = """
SELECT FROM pg_locks JOIN pg_class ON oid = relation
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid <> pg_backend_pid()
AND relkind IN ('r', 'p') AND relpersistence <> 't'
AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') LIMIT 1"""
Statement = tuple[str, list[str]]


class PostgresTarget(SqlTarget):
    def __init__(self, receiver: Receiver, site: Site) -> None:
        super().__init__(receiver)
        self._schema = ""
        self._has_receipts = False
        self._savepoints = 0
        # These two go with the next statement of Restante's own, to save round trips.
        self._after_call = ""
        self._wait_limit = ""
        self._copy_rests: dict[str, tuple[int, int]] = {}  # by table: batches until COPY is tried, and the last rest

    def _run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return run(self.db, sql, parameters)

    def _connect(self, *, for_writing: bool) -> None:
        try:
            if self.db is None or self.db.closed:
                self._disconnect()
                self.db = connect(self.database, GuardedConnection, default_transaction_read_only="on")
                self._schema = self.database.schema or self._run("SELECT current_schema()")[0][0]
                self.db.keep_as_is()
            if for_writing and not self._has_receipts:
                self._create_receipts()
        except psycopg.Error as error:
            self._disconnect()
            self._connect_error = error
            raise
        self._savepoints, self._after_call, self._wait_limit = 0, "", ""
        self.db.is_spent, self.db.closing_statements = False, frozenset()

    def _create_receipts(self) -> None:
        found = f"SELECT FROM pg_class WHERE relnamespace = {IN_SCHEMA} AND relname = '{RECEIPTS}'"
        if not self._run(found, [self._schema]):
            self._run(
                f"BEGIN READ WRITE; SELECT pg_advisory_xact_lock(hashtext('{RECEIPTS}')); "
                f"CREATE TABLE IF NOT EXISTS {self._receipts} (ledger text, receiver text, slot int, "
                "serial bigint NOT NULL, reports bytea NOT NULL, PRIMARY KEY (ledger, receiver, slot)); COMMIT"
            )
        self._has_receipts = True

    @property
    def _receipts(self) -> str:
        return f"{quote(self._schema)}.{RECEIPTS}"

    def _disconnect(self) -> None:
        if self.db is not None:
            psycopg.Connection.close(self.db)
        self.db, self._has_receipts = None, False
        self.forget_schema()

    def close(self) -> None:
        self._disconnect()

    def begin(self, waiting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._connect(for_writing=True)
        self._run(guard.BEGIN)
        if self.receiver.handlers:
            self.db.look_at_functions()

    def begin_reading(self) -> None:
        self._connect(for_writing=False)
        self._run("BEGIN")

    def commit(self) -> None:
        self._end_call()
        self._run(guard.COMMIT)  # deferred checks may take long, and only this way hears signals meanwhile

    def rollback(self) -> None:
        try:
            if self.db is not None:
                self.db.wipe_traces()
            if self.is_intact():
                self._run("ROLLBACK")
        except psycopg.Error:
            psycopg.Connection.close(self.db)

    def limit_waits(self, seconds: float) -> None:
        self._wait_limit = f"SET LOCAL lock_timeout = {math.ceil(seconds * 1000)}; "

    def _end_call(self, following: str = "") -> None:
        if self._after_call or following:
            statements, self._after_call = self._after_call + self._wait_limit + following, ""
            self.db.control(statements)

    def savepoint(self) -> None:
        self._end_call(f"SAVEPOINT {SAVEPOINT}")
        # Any function or trigger may change a setting, so all are reset after every call, whatever its text.
        self._savepoints, self._after_call = self._savepoints + 1, f"RELEASE {SAVEPOINT}; {self.db.resetting}"

    def release(self) -> None:
        if not self.is_intact():
            raise TransactionGone
        if self.db.pgconn.transaction_status == TransactionStatus.INERROR:
            raise self.db.last_error  # the handler caught it, but PostgreSQL has dropped the call's writes
        self.db.wipe_traces()
        self.db.notice(self.db.function_traces)
        if self.db.has_cursors:  # after the release, or a failure until then would take the new guard with it
            self._after_call, self.db.has_cursors = self._after_call + guard.CLOSE_CURSORS, False
        if self.db.closing_statements:
            self._run("; ".join(sorted(self.db.closing_statements, reverse=True)))  # triggers, then their tables
            self.db.closing_statements = frozenset()

    def undo(self) -> None:
        self.db.wipe_traces()
        self._run(f"ROLLBACK TO {SAVEPOINT}")
        self.db.is_spent, self.db.closing_statements = False, frozenset()

    def is_intact(self) -> bool:
        open_states = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
        return self.db is not None and self.db.pgconn.transaction_status in open_states

    def is_full(self) -> bool:
        return self._savepoints >= _SAVEPOINTS or self.db.is_spent

    def is_table_locked(self) -> bool:
        # The error names no lock. But one that comes from a wait for a row has a context, which a table's lacks.
        return not self.db.last_error.diag.context and bool(self._run(_LOCKED_TABLES))

    def locked(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> list[int]:
        bound, mode = self.bound(mapping), "UPDATE" if to_delete else "NO KEY UPDATE"
        there = self.find(mapping, keys)
        free = {at for at, _ in self.select_by(bound, bound.key, keys, "1", f"FOR {mode} OF t SKIP LOCKED")}
        return [at for at in there if at not in free]

    def own_fault(self, error: BaseException) -> Fault | None:
        if self.db is None or not isinstance(error, psycopg.Error):
            return None
        if self.db.closed:
            return Fault.OUTAGE
        if error is not self.db.last_error:
            return None
        # Outside the transaction the session is read-only by design, which is no sign of a standby.
        is_away = is_outage(error) and (self.is_intact() or error.sqlstate != "25006")
        return _FAULTS.get(error.sqlstate or "", Fault.OUTAGE if is_away else Fault.REFUSED)

    def lock_receipt(self, key: ReceiptKey) -> tuple[int, bytes]:
        self._has_receipts = False  # should this fail, the table may have been dropped
        (receipt,) = self._run(
            f"INSERT INTO {self._receipts} AS own VALUES ($1, $2, $3, 0, '') ON CONFLICT (ledger, receiver, slot) "
            "DO UPDATE SET serial = own.serial RETURNING serial, reports",
            key,
        )
        self._has_receipts = True
        return receipt  # type: ignore[no-any-return]

    def read_receipts(self, ledger: str, receiver: str) -> dict[int, tuple[int, bytes]]:
        query = f"SELECT slot, serial, reports FROM {self._receipts} WHERE (ledger, receiver) = ($1, $2)"
        return {slot: (serial, reports) for slot, serial, reports in self._run(query, [ledger, receiver])}

    def write_receipt(self, key: ReceiptKey, serial: int, reports: bytes) -> None:
        self._end_call()
        update = f"UPDATE {self._receipts} SET serial = $4, reports = $5 WHERE (ledger, receiver, slot) = ($1, $2, $3)"
        self._run(update, [*key, serial, reports])

    def reflect(self) -> dict[str, Table]:
        return reflect(self._run, self._schema)

    def unmapped_references(self, mapping: TableMapping) -> list[Reference]:
        mapped = [quote(self.bound(each).table.name) for each in self.receiver.tables.values()]
        found = self._run(REFERENCES, [quote(self.bound(mapping).table.name), mapped])
        if hidden := [table for table, _, _, hides_rows in found if hides_rows]:
            raise TopologyError(
                f"Row security may hide rows of {hidden[0]} that a delete from {mapping.table} would change. "
                "Make that foreign key ON DELETE RESTRICT, or give Restante's role BYPASSRLS."
            )
        return [Reference(table, own, theirs) for table, own, theirs, _ in found]

    def lock_for_delete(self, bound: BoundTable, keys: Sequence[Row]) -> None:
        # The check of a foreign key takes a share of this lock. The next statement sees what the holder committed.
        self.select_by(bound, bound.key, keys, "1", "FOR UPDATE OF t")

    def _storable(self, bound: BoundTable, names: Sequence[str], rows: Sequence[Row]) -> list[Any]:
        columns, types = [bound.table.columns[name] for name in names], bound.mapping.source_types
        return values.storable(bound.table.name, columns, rows, [types.get(each.name) == each.type for each in columns])

    def _given(
        self, bound: BoundTable, names: Sequence[str], rows: Sequence[Row], first: int = 1
    ) -> tuple[str, list[str], list[str]]:
        """SQL for the rows, SQL for each value, and the parameters. The limit tells the planner how many they are."""
        source, terms = values.given([bound.table.columns[name] for name in names], first)
        source = f"(SELECT * FROM {source} LIMIT {len(rows)}) AS given"
        return source, terms, values.parameters(self._storable(bound, names, rows))

    def upsert(self, mapping: TableMapping, rows: list[Row], *, keep_order: bool) -> None:
        bound = self.bound(mapping)
        if not keep_order and not mapping.is_bag:
            rows = in_key_order(bound, rows)
        try:
            if mapping.is_bag:
                self._replace_copies(bound, rows)
            elif not self._try_copy(bound, rows):
                self._checked_now(*self._upserting(bound, rows))
        except psycopg.Error as error:
            if self.own_fault(error) is Fault.REFUSED:
                self.forget_schema()  # an operator may mend the table
                if len(rows) == 1 and isinstance(error, psycopg.DataError):
                    self._name_the_column(bound, rows)
            raise

    def _checked_now(self, sql: str, parameters: Sequence[Any]) -> None:
        """A deferred constraint would fail at the commit, which names no row."""
        self._run(sql, parameters)
        self._run("SET CONSTRAINTS ALL IMMEDIATE")

    def _copy(self, bound: BoundTable, rows: Sequence[Row]) -> None:
        stored = self._storable(bound, bound.columns, rows)
        statement = f"COPY {quote(bound.table.name)} ({listed(bound.columns)}) FROM STDIN"
        with psycopg.RawCursor(self.db).copy(statement) as copy:
            for row in zip(*stored):
                copy.write_row(row)

    def _try_copy(self, bound: BoundTable, rows: Sequence[Row]) -> bool:
        """COPY is much the fastest, but only for new rows. Each time it meets an old one it rests twice as long."""
        left, rest = self._copy_rests.get(name := bound.table.name, (0, 0))
        if len(rows) < _WORTH_COPYING or left:
            self._copy_rests[name] = max(0, left - 1), rest
            return False
        try:
            self._copy(bound, rows)
            self._run("SET CONSTRAINTS ALL IMMEDIATE")
        except psycopg.Error as error:
            if self.own_fault(error) in (Fault.OUTAGE, Fault.CONFLICT, Fault.LOCKED):
                raise
            self.undo()
            self._copy_rests[name] = (min(4096, 2 * rest + 8),) * 2
            return False
        return True

    def _name_the_column(self, bound: BoundTable, rows: Sequence[Row]) -> None:
        """Only an error of COPY says in which column a value is wrong."""
        self.undo()
        try:
            self._copy(bound, rows)
        except psycopg.DataError as error:
            raise UnfitValue(f"{first_line(error)} ({(error.diag.context or '').splitlines()[-1]}).") from None

    def _upserting(self, bound: BoundTable, rows: Sequence[Row], first: int = 1) -> Statement:
        source, terms, parameters = self._given(bound, bound.columns, rows, first)
        return (
            f"INSERT INTO {quote(bound.table.name)} ({listed(bound.columns)}) OVERRIDING SYSTEM VALUE "
            f"SELECT {', '.join(terms)} FROM {source} {on_conflict(bound)}"
        ), parameters

    def _deleting(self, bound: BoundTable, keys: Sequence[Row], first: int = 1) -> Statement:
        source, terms, parameters = self._given(bound, bound.key, keys, first)
        own, theirs = listed(bound.key, "t."), ", ".join(terms)
        if bound.mapping.is_bag:  # as the column has it, so that 1.5 finds 1.50
            theirs = ", ".join(f"{term}::{bound.table.columns[name].type}" for term, name in zip(terms, bound.key))
            own, theirs = whole_row(own), whole_row(theirs)
        else:
            own += "".join(f", {exactly(f't.{quote(name)}')}" for name in bound.exact_key)
            theirs += "".join(f", {exactly(terms[bound.key.index(name)])}" for name in bound.exact_key)
        return (
            f"DELETE FROM {quote(bound.table.name)} AS t WHERE ({own}) IN (SELECT {theirs} FROM {source})",
            parameters,
        )

    def _replace_copies(self, bound: BoundTable, rows: list[Row]) -> None:
        if known := [row for row in rows if not row[-1]]:
            self._run(*self._deleting(bound, known))
        if copies := [row for row in rows for _ in range(row[-2])]:
            self._copy(bound, copies)

    def delete(self, mapping: TableMapping, keys: list[Row]) -> None:
        if keys:
            self._checked_now(*self._deleting(self.bound(mapping), keys))

    def select_by(
        self, bound: BoundTable, columns: Sequence[str], rows: Sequence[Row], what: str, rest: str = ""
    ) -> list[Row]:
        if not rows:
            return []
        source, terms, parameters = self._given(bound, columns, rows)
        match = f"JOIN {quote(bound.table.name)} AS t ON ({listed(columns, 't.')}) = ({', '.join(terms)})"
        return self._run(f"SELECT given.at - 1, {what} FROM {source} {match} {rest}", parameters)

    def key_terms(self, bound: BoundTable, prefix: str) -> str:
        fields = bound.mapping.message_class.fields.values()
        is_typed = any(Any not in field.kinds for field in fields)
        terms = [(prefix + quote(name), bound.table.columns[name]) for name in bound.key]
        return ", ".join(
            folded(sql) if bound.is_folded(column.name) else values.selected(sql, column, is_typed=is_typed)
            for sql, column in terms
        )

    def passing_value(self, bound: BoundTable, column: Column) -> str | None:
        if column.base in (*values.TEXTS, "uuid", "bytea"):
            return f"md5(random()::text)::{column.type}"
        step = {"date": "1000", "timestamp": "interval '1000 days'", "timestamptz": "interval '1000 days'"}
        if column.base in (*values.INTEGERS, "numeric", "float4", "float8", *step):
            return f"(SELECT max({quote(column.name)}) + {step.get(column.base, 1009)} FROM {quote(bound.table.name)})"
        return None

    def update(self, bound: BoundTable, key: Row, assignment: str) -> None:
        source, terms, parameters = self._given(bound, bound.key, [key])
        where = f"({listed(bound.key)}) IN (SELECT {', '.join(terms)} FROM {source})"
        self._run(f"UPDATE {quote(bound.table.name)} SET {assignment} WHERE {where}", parameters)

    def upsert_together(self, changes: Sequence[Change]) -> None:
        self._in_one_statement(changes, self._upserting)

    def delete_together(self, changes: Sequence[Change]) -> None:
        self._in_one_statement(changes, self._deleting)

    def _in_one_statement(self, changes: Sequence[Change], write: Callable[..., Statement]) -> None:
        """Foreign keys are checked when a statement ends, even those that cannot be deferred."""
        rows: dict[str, list[Row]] = defaultdict(list)
        for mapping, row in changes:
            rows[mapping.message_class.name].append(row)
        parts, parameters = [], []  # type: ignore[var-annotated]
        for name, own in rows.items():
            sql, given = write(self.bound(self.receiver.tables[name]), own, len(parameters) + 1)
            parts.append(f"restante_{len(parts)} AS ({sql})")
            parameters += given
        if parts:
            self._run(f"WITH {', '.join(parts)} SELECT", parameters)
