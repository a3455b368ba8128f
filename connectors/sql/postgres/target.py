"""Writes and finds the rows of a receiver's tables in PostgreSQL."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import psycopg

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.postgres import piping, values
from restante.connectors.sql.postgres.connection import first_line
from restante.connectors.sql.postgres.keys import has_key_among
from restante.connectors.sql.postgres.quoting import folded, literal
from restante.connectors.sql.postgres.reader import PostgresReader
from restante.connectors.sql.postgres.reflection import REACTIONS, REFERENCES
from restante.connectors.sql.postgres.transactions import PostgresTransactions
from restante.connectors.sql.postgres.writing import Move, Writes, always_identities, storable
from restante.connectors.sql.references import Reference, ReferringColumn
from restante.connectors.sql.schema import Column, listed
from restante.connectors.sql.table_reader import TableReader
from restante.connectors.sql.upserts import in_key_order
from restante.runtime.ports.target import Change, Fault, Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.errors import TopologyError
from restante.topology.receivers import Receiver
from restante.topology.tables import TableMapping

_WORTH_COPYING = 64  # rows
_CHUNKS_AHEAD = 64
_REFERENCES_OF = """
SELECT conname, condeferrable FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
WHERE contype = 'f' AND conparentid = 0 AND conrelid = $1::oid AND attname = $2::text"""


class _CopyBackoff(NamedTuple):
    left: int = 0  # batches until COPY is tried again
    length: int = 0  # of the whole pause, in batches


def _copy_format(source: BoundTable) -> str:
    return piping.copy_format(source.table.columns[name] for name in source.columns)


class PostgresTarget(PostgresTransactions):
    can_write_at_once = True

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._moves: dict[BoundTable, list[Move]] = defaultdict(list)  # in this call
        self._moved_keys: dict[BoundTable, set[str]] = defaultdict(set)  # of the rows whose keys those have changed
        self._copy_backoffs: dict[str, _CopyBackoff] = defaultdict(_CopyBackoff)  # by table
        self._is_copying = False
        self._after_deferring: list[str] = []  # statements, for the end of this call

    def savepoint(self) -> None:
        super().savepoint()
        self._moves.clear()
        self._moved_keys.clear()
        self._after_deferring.clear()

    def locked(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> list[int]:
        bound, mode = self.bound(mapping), "UPDATE" if to_delete else "NO KEY UPDATE"
        there = self.find(mapping, keys)
        free = {at for at, _ in self.select_by(bound, bound.key, keys, "1", f"FOR {mode} OF t SKIP LOCKED")}
        return [at for at in there if at not in free]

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
        self._refuse_twins(bound, map(bound.key_of, rows))

    def _refuse_twins(self, bound: BoundTable, keys: Iterable[Row]) -> None:
        """An heir may hold the rows that a trigger routes there, or a history, and nothing tells which."""
        found = self.select_by(bound, bound.key, list(keys), "1") if bound.includes_heirs else []
        if len(found) > len({at for at, _ in found}):
            raise UnfitValue(
                f"Its key has or would have several rows in {bound.table.name!r}, from which {bound.table.heirs[0]!r} "
                "inherits. Use PARTITION BY, or LIKE for a history, or write a handler."
            )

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

    def takes_undecoded(self, source: TableReader) -> bool:
        bound, reader = self.bound(source.bound.mapping), source.reader
        is_alike = all(bound.is_like_source(bound.table.columns[name]) for name in bound.columns)
        return is_alike and not bound.table.triggers and isinstance(reader, PostgresReader) and reader.gives_utf8

    @contextmanager
    def fetched(self, source: TableReader, key_query: str) -> Iterator[Iterable[bytearray]]:
        own, reader = source.bound, source.reader
        assert isinstance(reader, PostgresReader)
        query = key_query
        if not own.mapping.is_keyless:
            query = f"SELECT {listed(own.columns)} FROM {own.rows} AS t WHERE {has_key_among(own, key_query)}"
        with reader.looking_at(own.table):
            chunks = reader.copied_out(f"COPY ({query}) TO STDOUT {_copy_format(own)}")
            try:
                yield chain(list(islice(chunks, _CHUNKS_AHEAD)), chunks)
            finally:
                deque(chunks, maxlen=0)

    def start_copy(self, source: TableReader, chunks: Iterable[bytearray]) -> None:
        bound = self.bound(source.bound.mapping)
        statement = f"COPY {bound.table.sql} ({listed(bound.columns)}) FROM STDIN {_copy_format(source.bound)}"
        with self.db.noting_errors():
            piping.start_copy(self.db, statement, chunks)
        self._is_copying = True

    def finish_copy(self) -> int:
        self._is_copying = False
        with self.db.noting_errors():
            count = piping.finish_copy(self.db)
        self._run("SET CONSTRAINTS ALL IMMEDIATE")
        return count

    def rollback(self) -> None:
        if self._is_copying:
            with suppress(psycopg.Error):
                self.finish_copy()
        super().rollback()

    def _try_copy(self, bound: BoundTable, rows: Sequence[Row]) -> bool:
        """COPY is much the fastest, but only for new rows. Each time it meets an old one it pauses twice as long."""
        left, length = self._copy_backoffs[name := bound.table.name]
        if len(rows) < _WORTH_COPYING or left:
            self._copy_backoffs[name] = _CopyBackoff(max(0, left - 1), length)
            return False
        try:
            self._copy(bound, rows)
            self._run("SET CONSTRAINTS ALL IMMEDIATE")
        except psycopg.Error as error:
            if self.own_fault(error) in (Fault.OUTAGE, Fault.CONFLICT, Fault.LOCKED):
                raise
            self.undo()
            length = min(4096, 2 * length + 8)
            self._copy_backoffs[name] = _CopyBackoff(length, length)
            return False
        return True

    def _name_the_column(self, bound: BoundTable, rows: Sequence[Row]) -> None:
        """Only an error of COPY says in which column a value is wrong."""
        self.undo()
        try:
            self._copy(bound, rows)
        except psycopg.DataError as error:
            raise UnfitValue(f"{first_line(error)} ({(error.diag.context or '').splitlines()[-1]}).") from None

    def _remove_copies(self, bound: BoundTable, rows: list[Row]) -> None:
        """For a table with no key, whose rows end with the fields `copies` and `is_first`."""
        if known := [row for row in rows if not row[-1]]:
            self._write([bound], Writes().delete(bound, known), checks_now=False)

    def _replace_copies(self, bound: BoundTable, rows: list[Row]) -> None:
        self._remove_copies(bound, rows)
        if copies := [row for row in rows for _ in range(row[-2])]:
            self._copy(bound, copies)

    def delete(self, mapping: TableMapping, keys: list[Row]) -> None:
        if keys:
            self._refuse_twins(bound := self.bound(mapping), keys)
            self._write([bound], Writes().delete(bound, keys))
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

    def typed_term(self, sql: str, column: Column) -> str:
        return values.selected(sql, column, is_typed=True)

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

    def defer_references(self, bound: BoundTable, column: str) -> None:
        """They are as before at the commit, so nobody else finds them deferrable."""
        for name, is_deferrable in self._run(_REFERENCES_OF, [bound.table.oid, column]):
            altering = f"ALTER TABLE {bound.table.sql} ALTER CONSTRAINT {quote(name)}"
            if not is_deferrable:
                self._run(f"{altering} DEFERRABLE")
                self._after_deferring.append(f"{altering} NOT DEFERRABLE")
            self._run(f"SET CONSTRAINTS {quote(bound.table.schema)}.{quote(name)} DEFERRED")

    def set_aside(
        self, bound: BoundTable, key: Row, column: str, value: str, referring_columns: Sequence[ReferringColumn]
    ) -> None:
        """The referring rows get the value too, since a foreign key is checked after each statement."""
        writes = Writes()
        if referring_columns:
            ((_, *texts),) = self.select_by(bound, bound.key, [key], f"({value})::text, t.{quote(column)}::text")
            value, own = map(literal, texts)
            for referring in referring_columns:
                if referring.column in (child := referring.bound).key:
                    join = f"JOIN {child.rows} AS c ON {referring.reference.match}"
                    found = self.select_by(bound, bound.key, [key], self.key_terms(child, "c."), join)
                    self._moved_keys[child].update(repr(each) for _, *each in found)
                writes.take_along(bound, key, referring, value)
                self._moves[referring.bound].append(Move(referring.column, value, own))
        self._write([bound], writes.update(bound, key, f"{quote(column)} = {value}"), checks_now=False)

    def _by_table(self, changes: Sequence[Change]) -> dict[BoundTable, list[Row]]:
        rows: dict[BoundTable, list[Row]] = defaultdict(list)
        for change in changes:
            rows[self.bound(change.mapping)].append(change.row)
        return rows

    def upsert_together(self, changes: Sequence[Change]) -> None:
        self.write_at_once(changes, [])

    def write_at_once(self, changes: Sequence[Change], deletes: Sequence[Change]) -> None:
        later = self._by_table([each for each in changes if self._is_left_for_later(each)])
        changes = [each for each in changes if not self._is_left_for_later(each)]
        for bound, rows in later.items():
            if bound.mapping.is_keyless:  # their old copies may refer to a value that is about to go
                self._remove_copies(bound, rows)
        writes, by_table, going = Writes(), self._by_table(changes), self._by_table(deletes)
        for bound, moves in self._moves.items():
            writes.put_back(bound, moves, [*map(bound.key_of, by_table.get(bound, [])), *going.get(bound, [])])
        for bound, keys in going.items():
            writes.delete(bound, keys, self._moves.get(bound, ()))
        with ExitStack() as stack:
            for bound, rows in by_table.items():
                stack.enter_context(self._overriding(bound, renumbered := self._renumbered(bound, rows)))
                writes.upsert(bound, rows, renumbered, takes_over=True)
            # A key that is respelled cascades to rows that this statement has just written.
            for _ in range(bool(changes or deletes or self._moves) + any(bound.clashing_key for bound in by_table)):
                self._write([*by_table, *going], writes, checks_now=False)
        for bound, rows in later.items():
            if bound.mapping.is_keyless:
                self._replace_copies(bound, rows)
            else:
                self._write([bound], Writes().upsert(bound, rows, []), checks_now=False)
        for bound, rows in by_table.items():
            self._refuse_twins(bound, map(bound.key_of, rows))

    def _is_left_for_later(self, change: Change) -> bool:
        """An upsert cannot find a row that has no key, or one whose key has a passing value."""
        bound = self.bound(change.mapping)
        return bound.mapping.is_keyless or repr(list(bound.key_of(change.row))) in self._moved_keys.get(bound, ())

    def delete_together(self, changes: Sequence[Change]) -> None:
        writes, by_table = Writes(), self._by_table(changes)
        for bound, keys in by_table.items():
            self._refuse_twins(bound, keys)
            writes.delete(bound, keys)
        if changes:
            self._write(list(by_table), writes, checks_now=False)
        if self._after_deferring:
            self._run("; ".join(["SET CONSTRAINTS ALL IMMEDIATE", *self._after_deferring]))
        for bound, keys in by_table.items():
            self._check_gone(bound, keys)
