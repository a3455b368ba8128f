"""PostgreSQL as a receiver's database."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.guard import TransactionGone
from restante.connectors.sql.postgres import guard, values
from restante.connectors.sql.postgres.column_types import TYPES
from restante.connectors.sql.postgres.connection import connect, first_line, is_outage, no_timeouts, run, settle_in
from restante.connectors.sql.postgres.guard import SAVEPOINT, GuardedConnection
from restante.connectors.sql.postgres.quoting import folded, literal
from restante.connectors.sql.postgres.reflection import REACTIONS, REFERENCES, Scope, reflect
from restante.connectors.sql.postgres.writing import Move, Writes, always_identities, storable
from restante.connectors.sql.schema import RECEIPTS, Column, Table, listed
from restante.connectors.sql.target import EngineSettings, Reference, ReferringColumn, SqlTarget, in_key_order
from restante.runtime.ports.target import Change, Fault, ReceiptKey, Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.endpoints import Receiver
from restante.topology.errors import TopologyError, Unavailable
from restante.topology.tables import TableMapping

_FAULTS = {
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "55P03": Fault.LOCKED,
    "23503": Fault.REFERENCE,
    "23001": Fault.REFERENCE,
    "23505": Fault.UNIQUE,
    "23P01": Fault.UNIQUE,  # an exclusion constraint
    "57014": Fault.OTHER,  # cancelled; another attempt may do
}
_SAVEPOINTS = 60  # more than 64 subtransactions slow the whole server
_WORTH_COPYING = 64  # rows
_LOCKED_TABLES = """
SELECT FROM pg_locks JOIN pg_class ON oid = relation
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid <> pg_backend_pid()
AND relkind IN ('r', 'p') AND relpersistence <> 't'
AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') LIMIT 1"""


class PostgresTarget(SqlTarget):
    types = TYPES
    engine = EngineSettings("postgresql+psycopg://", {"use_native_hstore": False})

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._schema = ""
        self._settings = self._resetting = ""  # statements: after BEGIN, and after a call
        self._has_receipts = False
        self._savepoints = 0
        # These two go with the next statement of Restante's own, to save round trips.
        self._after_call = ""
        self._wait_limit = ""
        self._moves: dict[BoundTable, list[Move]] = defaultdict(list)  # in this call
        self._copy_rests: dict[str, tuple[int, int]] = {}  # by table: batches until COPY is tried, and the last rest

    def _run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return run(self.db, sql, parameters)

    def _connect(self, *, for_writing: bool) -> None:
        try:
            if self.db is None or self.db.closed:
                self._disconnect()
                self.db = connect(self.database, GuardedConnection)
                self._settle_in()
            if for_writing and not self._has_receipts:
                self._create_receipts()
        except psycopg.Error as error:
            self._disconnect()
            self._connect_error = error
            raise
        self._savepoints, self._after_call, self._wait_limit = 0, "", ""
        self.db.is_spent, self.db.closing_statements = False, frozenset()

    def _settle_in(self) -> None:
        is_sync, has_handlers = any(each.mirror for each in self.receiver.tables.values()), bool(self.receiver.handlers)
        local = {"row_security": "off", **no_timeouts(self.db)} if is_sync else {}
        settings = settle_in(
            self.db, self.database, local, {"default_transaction_read_only": "on"} if has_handlers else {}
        )
        if not settings.session:
            self.db.prepare_threshold = None  # a prepared statement would stay with the pooler's connection
        # Any function or trigger may change a setting, so all are reset after every call, whatever its text.
        self._settings = settings.local
        self._resetting = guard.RESET + settings.session + settings.local if has_handlers or settings.session else ""
        self._schema = self.database.schema or self._run("SELECT current_schema()")[0][0] or "public"
        self.db.keep_as_is()

    def _finds_receipts(self) -> bool:
        query = "SELECT FROM pg_tables WHERE (schemaname, tablename) = ($1::text, $2::text)"
        return bool(self._run(query, [self._schema, RECEIPTS]))

    def _create_receipts(self) -> None:
        if not self._finds_receipts():
            self._run(
                f"BEGIN READ WRITE; {self._settings}SELECT pg_advisory_xact_lock(hashtext('{RECEIPTS}')); "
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
        self._run(guard.BEGIN + self._settings)
        if self.receiver.handlers:
            self.db.look_at_functions()

    def begin_reading(self) -> None:
        self._connect(for_writing=False)
        self._run(f"BEGIN READ ONLY; {self._settings}")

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
        self._moves.clear()
        self._savepoints, self._after_call = self._savepoints + 1, f"RELEASE {SAVEPOINT}; {self._resetting}"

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
        if self._run("SELECT pg_is_in_recovery()") == [(True,)]:
            raise Unavailable(f"{self.database} is a standby, whose receipts may lag.")
        if not self._finds_receipts():
            return {}
        query = f"SELECT slot, serial, reports FROM {self._receipts} WHERE (ledger, receiver) = ($1, $2)"
        return {slot: (serial, reports) for slot, serial, reports in self._run(query, [ledger, receiver])}

    def write_receipt(self, key: ReceiptKey, serial: int, reports: bytes) -> None:
        self._end_call()
        update = f"UPDATE {self._receipts} SET serial = $4, reports = $5 WHERE (ledger, receiver, slot) = ($1, $2, $3)"
        self._run(update, [*key, serial, reports])

    def reflect(self) -> dict[str, Table]:
        return reflect(self._run, Scope("public", is_all=True) if self.database.all_schemas else Scope(self._schema))

    def unmapped_references(self, mapping: TableMapping) -> list[Reference]:
        mapped = [self.bound(each).table.sql for each in self.receiver.tables.values()]
        found = self._run(REFERENCES, [self.bound(mapping).table.sql, mapped])
        if hidden := [table for table, _, _, hides_rows in found if hides_rows]:
            raise TopologyError(
                f"Row security may hide rows of {hidden[0]} that a delete from {mapping.table} would change. "
                "Make that foreign key ON DELETE RESTRICT, or give Restante's role BYPASSRLS."
            )
        return [Reference(table, own, theirs) for table, own, theirs, _ in found]

    def lock_for_delete(self, bound: BoundTable, keys: Sequence[Row]) -> None:
        # The check of a foreign key takes a share of this lock. The next statement sees what the holder committed.
        self.select_by(bound, bound.key, keys, "1", "FOR UPDATE OF t")

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._run(sql, parameters)

    def one_row(self, bound: BoundTable, row: Row) -> tuple[str, list[Any]]:
        source, terms = (given := Writes()).given(bound, bound.columns, [row])
        named = (
            f"{term}::{bound.table.columns[name].type} AS {quote(name)}" for term, name in zip(terms, bound.columns)
        )
        return f"SELECT {', '.join(named)} FROM {source}", given.parameters

    def write_rows(self, bound: BoundTable, rows: list[Row], *, keep_order: bool) -> None:
        if not keep_order and not bound.mapping.is_keyless:
            rows = in_key_order(bound, rows)
        try:
            if bound.mapping.is_keyless:
                self._replace_copies(bound, rows)
            elif not self._try_copy(bound, rows):
                renumbered = self._renumbered(bound, rows)
                with self._overriding(bound, renumbered):
                    self._write([bound], Writes().upsert(bound, rows, renumbered))
        except psycopg.DataError as error:
            if len(rows) == 1 and self.own_fault(error) is Fault.REFUSED:
                self._name_the_column(bound, rows)
            raise

    def _renumbered(self, bound: BoundTable, rows: Sequence[Row]) -> list[str]:
        """The columns that are GENERATED ALWAYS AS IDENTITY, if one of these rows is there with another value."""
        if not (names := always_identities(bound)):
            return []
        at = list(map(bound.columns.index, [*bound.key, *names]))
        given = [[row[each] for each in at] for row in rows]
        there = self.select_by(bound, bound.key, [row[: len(bound.key)] for row in given], "1")
        return names if len(self.select_by(bound, [*bound.key, *names], given, "1")) < len(there) else []

    @contextmanager
    def _overriding(self, bound: BoundTable, identities: Sequence[str]) -> Iterator[None]:
        def switch(mode: str) -> str:
            return f"ALTER TABLE {bound.table.sql} " + ", ".join(
                f"ALTER {quote(name)} SET GENERATED {mode}" for name in identities
            )

        if identities and not bound.mapping.mirror:
            raise UnfitValue(
                f"The column {bound.table.name}.{identities[0]} cannot change; run `{switch('BY DEFAULT')}`."
            )
        if identities:
            self._run(switch("BY DEFAULT"))
        yield
        if identities:
            self._run(f"SET CONSTRAINTS ALL IMMEDIATE; {switch('ALWAYS')}")

    @contextmanager
    def _muting(self, bounds: Sequence[BoundTable]) -> Iterator[None]:
        """The triggers are on again before the commit, so nobody else finds them off. session_replication_role would
        need a superuser, and switch the foreign keys off too."""
        is_muting = any(bound.mapping.mirror and bound.mapping.mirror.skips_triggers for bound in bounds)
        reached = {each.table.oid: each.table for bound in bounds if is_muting for each in self._reached(bound)}
        oids = [oid for table in reached.values() if table.triggers for oid in (table.oid, *table.stores.values())]
        query = f"SELECT oid::regclass::text, kind, name, mode FROM ({REACTIONS}) AS each (oid, kind, name, mode)"
        switches = [
            (f"ALTER TABLE ONLY {table}", f"{kind} {quote(name)}", "ALWAYS " * (mode == "A"))
            for table, kind, name, mode in (self._run(query, [oids]) if oids else ())
        ]
        if switches:  # autovacuum gives way only after a second
            off = "".join(f"{alter} DISABLE {what}; " for alter, what, _ in switches)
            self._run(f"SET LOCAL lock_timeout = '10s'; {off}{self._wait_limit}")
        yield
        if switches:
            on = "".join(f"{alter} ENABLE {mode}{what}; " for alter, what, mode in switches)
            self._run(f"SET CONSTRAINTS ALL IMMEDIATE; {on}")

    def _reached(self, bound: BoundTable) -> list[BoundTable]:
        """The table, and those that an update of it may cascade to."""
        found = [bound]
        for parent in found:
            found += [
                child
                for child, _ in self._references(parent)
                if child not in found and (parent is not bound or self.is_referred_to_by_value(bound.mapping))
            ]
        return found

    def _write(self, bounds: list[BoundTable], writes: Writes, *, checks_now: bool = True) -> None:
        """A deferred constraint would fail at the commit, which names no row."""
        with self._muting(bounds):
            self._run(writes.sql, writes.parameters)
            if checks_now:
                self._run("SET CONSTRAINTS ALL IMMEDIATE")

    def _copy(self, bound: BoundTable, rows: Sequence[Row]) -> None:
        stored = storable(bound, bound.columns, rows)
        statement = f"COPY {bound.table.sql} ({listed(bound.columns)}) FROM STDIN"
        with self._muting([bound]), psycopg.RawCursor(self.db).copy(statement) as copy:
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

    def _replace_copies(self, bound: BoundTable, rows: list[Row]) -> None:
        if known := [row for row in rows if not row[-1]]:
            self._write([bound], Writes().delete(bound, known), checks_now=False)
        if copies := [row for row in rows for _ in range(row[-2])]:
            self._copy(bound, copies)

    def delete(self, mapping: TableMapping, keys: list[Row]) -> None:
        if keys:
            self._write([bound := self.bound(mapping)], Writes().delete(bound, keys))
            self._check_gone(bound, keys)

    def _check_gone(self, bound: BoundTable, keys: Sequence[Row]) -> None:
        is_guarded = "SELECT row_security_active($1::oid)"
        if (
            not bound.mapping.mirror
            and self._run(is_guarded, [bound.table.oid])[0][0]
            and self.find(bound.mapping, keys)
        ):
            raise UnfitValue(
                f"Row security keeps this row of {bound.table.name} from being deleted; give Restante's role a policy "
                "FOR DELETE, or BYPASSRLS."
            )

    def select_by(
        self, bound: BoundTable, columns: Sequence[str], rows: Sequence[Row], what: str, rest: str = ""
    ) -> list[Row]:
        if not rows:
            return []
        source, terms = (given := Writes()).given(bound, columns, rows)
        match = f"JOIN {bound.rows} AS t ON ({listed(columns, 't.')}) = ({', '.join(terms)})"
        return self._run(f"SELECT given.at - 1, {what} FROM {source} {match} {rest}", given.parameters)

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
            return f"(SELECT max({quote(column.name)}) + {step.get(column.base, 1009)} FROM {bound.rows})"
        return f"'empty'::{column.type}" if column.base.endswith("range") else None

    def set_aside(
        self, bound: BoundTable, key: Row, column: str, value: str, referring_columns: Sequence[ReferringColumn]
    ) -> None:
        """The followers go along, since a foreign key is checked after each statement."""
        writes = Writes()
        if referring_columns:
            ((_, *texts),) = self.select_by(bound, bound.key, [key], f"({value})::text, t.{quote(column)}::text")
            value, own = map(literal, texts)
            for referring in referring_columns:
                writes.take_along(bound, key, referring, value)
                self._moves[referring.bound].append(Move(referring.column, value, own))
        self._write([bound], writes.update(bound, key, f"{quote(column)} = {value}"), checks_now=False)

    def _by_table(self, changes: Sequence[Change]) -> dict[BoundTable, list[Row]]:
        rows: dict[BoundTable, list[Row]] = defaultdict(list)
        for change in changes:
            rows[self.bound(change.mapping)].append(change.row)
        return rows

    def upsert_together(self, changes: Sequence[Change]) -> None:
        writes, by_table = Writes(), self._by_table(changes)
        for bound, moves in self._moves.items():
            writes.put_back(bound, moves, by_table.get(bound, []))
        with ExitStack() as stack:
            for bound, rows in by_table.items():
                stack.enter_context(self._overriding(bound, renumbered := self._renumbered(bound, rows)))
                writes.upsert(bound, rows, renumbered, takes_over=True)
            # A key that is respelled cascades to rows that this statement has just written.
            for _ in range(bool(changes) + any(bound.clashing_key for bound in by_table)):
                self._write(list(by_table), writes, checks_now=False)

    def delete_together(self, changes: Sequence[Change]) -> None:
        writes, by_table = Writes(), self._by_table(changes)
        for bound, keys in by_table.items():
            writes.delete(bound, keys)
        if changes:
            self._write(list(by_table), writes, checks_now=False)
        for bound, keys in by_table.items():
            self._check_gone(bound, keys)
