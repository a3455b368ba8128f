"""Writes rows to a receiver's tables, and finds the rows that stand in a message's way, whatever the database."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any, Protocol

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.expressions import calls, named_in
from restante.connectors.sql.references import Reference, ReferringColumn
from restante.connectors.sql.schema import Column, Exclusion, find_name, listed
from restante.connectors.sql.table_reader import TableReader
from restante.connectors.sql.target_base import TargetBase
from restante.runtime.faults.halving import halves
from restante.runtime.ports.target import (
    AbsentParent,
    Change,
    Fault,
    KeyClash,
    Obstacle,
    Row,
    Target,
    UnfitValue,
    WrongParent,
)
from restante.topology.databases import Database, quote
from restante.topology.tables import Join, TableMapping

_REFERS = "still refers to it"


def _for_each_key(select: Callable[[Sequence[Row], int], list[Row]], keys: Sequence[Row], most: int) -> list[Row]:
    """What `select(keys, limit)` finds, up to `most` rows for each key. Each row starts with its key's position.

    Keys share a query, since a column with no index is scanned once for each. If that query reaches its
    limit, each half of the keys gets its own.
    """
    limit = most + 8 * (len(keys) - 1)
    try:
        found = select(keys, limit)
        if len(found) < limit or len(keys) == 1:
            return found
    except UnfitValue:
        if len(keys) == 1:
            return []  # no row has a value that its column cannot hold
    first, second = halves(keys)
    later = _for_each_key(select, second, most)
    return [*_for_each_key(select, first, most), *((len(first) + at, *rest) for at, *rest in later)]


class SyncTarget(Target, Protocol):
    """What a sync needs besides, to write a cut."""

    database: Database
    can_write_at_once: bool

    def bound(self, mapping: TableMapping) -> BoundTable: ...
    def count(self, mapping: TableMapping) -> int: ...
    def cascading(self, mapping: TableMapping, rows: Sequence[Row]) -> list[Obstacle]:
        """Those of the rows whose upsert would set off an ON UPDATE action in a mapped table."""

    def write_at_once(self, changes: Sequence[Change], deletes: Sequence[Change]) -> None:
        """In place of `upsert_together`. It also deletes, and foreign keys are checked and act only after all that."""

    def takes_undecoded(self, source: TableReader) -> bool:
        """Whether the methods below can write the rows of this table."""

    def fetched(self, source: TableReader, key_query: str) -> AbstractContextManager[Iterable[bytearray]]:
        """The source's rows that have the query's keys; with no key, those are the rows. It leaves the target alone."""

    def start_copy(self, source: TableReader, chunks: Iterable[bytearray]) -> None:
        """Begins to insert them. The target can then do nothing but `finish_copy` or `rollback`."""

    def finish_copy(self) -> int:
        """Returns how many they were."""


class SqlTarget(TargetBase):
    """With a database's subclass, this implements `SyncTarget`, which says what each public method promises."""

    can_write_at_once = False

    @abstractmethod
    def select_by(
        self, bound: BoundTable, columns: Sequence[str], rows: Sequence[Row], what: str, rest: str = ""
    ) -> list[Row]:
        """The position of each given row that matches a row `t` of the table on these columns, followed by `what`."""

    @abstractmethod
    def unmapped_references(self, mapping: TableMapping) -> list[Reference]:
        """The foreign keys to a table from those with no mapping, as they are now: a handler may have made one."""

    def lock_for_delete(self, bound: BoundTable, keys: Sequence[Row]) -> None:
        """Waits for transactions that are adding a reference to these rows, and keeps later ones out."""

    def defer_references(self, bound: BoundTable, column: str) -> None:
        """Has the foreign keys of a column checked only after `delete_together`, unless `set_aside` does that."""

    def limit_waits(self, seconds: float) -> None:
        """This, `is_table_locked` and `locked` are to be overridden for a database that locks single rows."""

    def is_table_locked(self) -> bool:
        return True

    def locked(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> list[int]:
        return []

    def typed_term(self, sql: str, column: Column) -> str:
        """How to select a column, so that a number comes as one, and a time as text in ISO 8601."""
        return sql

    @abstractmethod
    def key_terms(self, bound: BoundTable, prefix: str) -> str:
        """How to select a row's key, so that it is what the source's message has."""

    @abstractmethod
    def passing_value(self, bound: BoundTable, column: Column) -> str | None:
        """SQL for a value of the column that no row has."""

    @abstractmethod
    def set_aside(
        self, bound: BoundTable, key: Row, column: str, value: str, referring_columns: Sequence[ReferringColumn]
    ) -> None:
        """Sets a row's column to the SQL `value`, so that no foreign key's action reaches the rows that refer to it."""

    @abstractmethod
    def one_row(self, bound: BoundTable, row: Row) -> tuple[str, list[Any]]:
        """A query for this row as the table would have it, and its parameters."""

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def write_rows(self, bound: BoundTable, rows: list[Row], *, keep_order: bool) -> None:
        """Upserts the rows. It leaves alone a row of the target whose key only the target takes for the same."""

    def upsert(self, mapping: TableMapping, rows: list[Row], *, keep_order: bool) -> None:
        try:
            self.write_rows(bound := self.bound(mapping), rows, keep_order=keep_order)
        except Exception as error:
            if self.fault(error) is Fault.REFUSED:
                self.forget_schema()  # an operator may mend the table
            raise
        if self._clashes(bound, map(bound.key_of, rows)):
            raise KeyClash(f"{bound.table.name} ignores a difference between two keys.")
        for join in {field.join for field in mapping.derived.values() if field.join}:
            self._check_parents(bound, join, rows)

    def write_at_once(self, changes: Sequence[Change], deletes: Sequence[Change]) -> None:
        raise NotImplementedError

    def takes_undecoded(self, source: TableReader) -> bool:
        return False

    def fetched(self, source: TableReader, key_query: str) -> AbstractContextManager[Iterable[bytearray]]:
        raise NotImplementedError

    def start_copy(self, source: TableReader, chunks: Iterable[bytearray]) -> None:
        raise NotImplementedError

    def finish_copy(self) -> int:
        raise NotImplementedError

    def _clashes(self, bound: BoundTable, keys: Iterable[Row]) -> dict[int, Row]:
        """By position, the key of another row that the target takes for this one."""
        if not (parts := list(map(bound.key.index, bound.clashing_key))):
            return {}
        found = self.select_by(bound, bound.key, given := list(keys), self.key_terms(bound, "t."))
        return {at: tuple(key) for at, *key in found if any(str(key[part]) != str(given[at][part]) for part in parts)}

    def _check_parents(self, bound: BoundTable, join: Join, rows: list[Row]) -> None:
        """Raises WrongParent if a row refers to a unique value that another row than its parent still has."""
        mapping, own = bound.mapping, [find_name(name, bound.columns) for name in join.columns]
        parent = self.bound(next(each for each in self.receiver.tables.values() if each.table == join.parent))
        if None in own or set(join.parent_columns) == set(parent.mapping.key):
            return
        linking = [at for at, field in enumerate(mapping.derived.values(), len(bound.columns)) if field.join == join]
        at = [*linking[: len(parent.key)], *map(bound.columns.index, filter(None, own))]
        wanted = [values for values in set(map(itemgetter(*at), rows)) if None not in values]
        columns = [*parent.key, *(find_name(name, parent.table.columns) or name for name in join.parent_columns)]
        if len(self.select_by(parent, columns, wanted, "1")) < len(wanted):
            raise WrongParent(f"A row of {join.parent} does not yet have the value that this one refers to.")

    def find(self, mapping: TableMapping, keys: Sequence[Row]) -> list[int]:
        bound = self.bound(mapping)
        clashes = self._clashes(bound, keys)
        return [at for at, _ in self.select_by(bound, bound.key, keys, "1") if at not in clashes]

    def versions(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> dict[int, Any]:
        bound = self.bound(mapping)
        assert bound.version
        if to_delete:
            self.lock_for_delete(bound, keys)
        term = self.typed_term(f"t.{quote(bound.version)}", bound.table.columns[bound.version])
        return {at: cell for at, cell in self.select_by(bound, bound.key, keys, term) if cell is not None}

    def has_triggers(self, mapping: TableMapping) -> bool:
        return bool(self.bound(mapping).table.triggers)

    def count(self, mapping: TableMapping) -> int:
        return int(self.query(f"SELECT count(*) FROM {self.bound(mapping).rows}")[0][0])

    def _declared(self, child: BoundTable, parent: str) -> list[tuple[str, ...]]:
        """The columns in which a table holds keys of a class, by `parents=`."""
        declared = child.mapping.message_class
        links = [link for link in declared.links if self.receiver.resolve(link.parent).name == parent]
        plain = [link.fields for link in links if not declared.fields[link.fields[0]].is_collection]
        return [columns for columns in map(child.columns_of, plain) if columns]

    def _references(self, parent: BoundTable) -> Iterator[tuple[BoundTable, Reference]]:
        """Each mapped table that refers to this one, by a foreign key or by its class."""
        for child in map(self.bound, self.receiver.tables.values()):
            keys = [key for key in child.table.foreign_keys if key.parent == parent.table.name]
            pairs = [(key.columns, key.parent_columns) for key in keys]
            pairs += [(own, tuple(parent.key)) for own in self._declared(child, parent.mapping.message_class.name)]
            for own, theirs in {frozenset(zip(*pair)): pair for pair in pairs}.values():
                yield child, Reference(child.rows, own, theirs)

    def _obstacles(
        self, child: BoundTable, select: Callable[..., list[Row]], keys: Sequence[Row], most: int
    ) -> list[tuple[int, Obstacle]]:
        return [(at, Obstacle(child.mapping, key, _REFERS)) for at, *key in _for_each_key(select, keys, most)]

    def referrers(self, mapping: TableMapping, keys: Sequence[Row], most: int) -> list[tuple[int, Obstacle]]:
        parent, found = self.bound(mapping), []
        if references := list(self._references(parent)):
            self.lock_for_delete(parent, keys)
        for child, reference in references:
            join = f"JOIN {reference.table} AS c ON {reference.match}"
            if child is parent:
                join += f" AND ({listed(child.key, 'c.')}) <> ({listed(child.key, 't.')})"
            select = partial(self._select_some, parent, parent.key, self.key_terms(child, "c."), join)
            found += self._obstacles(child, select, keys, most)
        clashes = self._clashes(parent, keys) if found else {}
        return [(at, obstacle) for at, obstacle in found if at not in clashes]

    def children(
        self, mapping: TableMapping, parent: str, keys: Sequence[Row], most: int
    ) -> list[tuple[int, Obstacle]]:
        child, found = self.bound(mapping), []
        for columns in self._declared(child, parent):
            select = partial(self._select_some, child, columns, self.key_terms(child, "t."), "")
            found += self._obstacles(child, select, keys, most)
        return found

    def _select_some(
        self, bound: BoundTable, columns: Sequence[str], what: str, rest: str, rows: Sequence[Row], limit: int
    ) -> list[Row]:
        return self.select_by(bound, columns, rows, what, f"{rest} LIMIT {limit}")

    def unmapped_referrers(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> dict[int, str]:
        references, parent, found = self.unmapped_references(mapping), self.bound(mapping), {}
        if references and to_delete:
            self.lock_for_delete(parent, keys)
        for reference in references:
            is_referred = f"WHERE EXISTS (SELECT 1 FROM {reference.table} AS c WHERE {reference.match})"
            found.update({at: reference.table for at, _ in self.select_by(parent, parent.key, keys, "1", is_referred)})
        return found

    def absent_parents(self, mapping: TableMapping, row: Row) -> list[AbsentParent]:
        bound, found = self.bound(mapping), []
        mapped, values = (
            {self.bound(each).table.name for each in self.receiver.tables.values()},
            dict(zip(bound.columns, row)),
        )
        for key in bound.table.foreign_keys:
            parent, own = (self._tables or {}).get(key.parent), [values.get(name) for name in key.columns]
            if parent and key.parent not in mapped and None not in own:
                fresh, parameters = self.one_row(bound, row)
                match = Reference(bound.rows, key.columns, key.parent_columns).match
                if not self.query(f"SELECT 1 FROM ({fresh}) AS c JOIN {parent.sql} AS t ON {match}", parameters):
                    found.append(AbsentParent(key.parent, key.parent_columns, own))
        return found

    def holders(self, mapping: TableMapping, row: Row) -> list[Obstacle]:
        bound = self.bound(mapping)
        values = dict(zip(bound.columns, row))

        def having(columns: Sequence[str]) -> list[Row]:
            found = self.select_by(bound, columns, [[values[name] for name in columns]], self.key_terms(bound, "t."))
            return [tuple(key) for _, *key in found]

        collisions = [
            (key, columns)
            for columns in bound.table.unique_columns
            if set(columns) <= values.keys() and (mapping.is_keyless or set(columns) != set(bound.key))
            for key in having(columns)
        ]
        for exclusion in (index.exclusion for index in bound.table.indexes if index.exclusion):
            collisions += [(tuple(key), exclusion.columns) for key in self._colliding(bound, exclusion, row)]
        own = [] if mapping.is_keyless or not collisions else having(bound.key)
        return [
            Obstacle(mapping, key, f"still has the same {', '.join(columns)}", columns)
            for key, columns in dict.fromkeys(collisions)
            if key not in own
        ] + [
            Obstacle(mapping, key, "has a key that the target takes for the same")
            for key in self._clashes(bound, map(bound.key_of, [row])).values()
        ]

    def cascading(self, mapping: TableMapping, rows: Sequence[Row]) -> list[Obstacle]:
        bound, found = self.bound(mapping), []
        if mapping.is_keyless or all(set(each) == set(bound.key) for each in bound.table.unique_columns):
            return []
        for child in map(self.bound, self.receiver.tables.values()):
            for key in child.table.foreign_keys:
                columns = tuple(name for name in key.parent_columns if name not in bound.key)
                if (
                    key.parent == bound.table.name
                    and key.acts_on_update
                    and columns
                    and set(columns) <= set(bound.columns)
                ):
                    at = list(map(bound.columns.index, names := [*bound.key, *columns]))
                    same = {
                        each for each, _ in self.select_by(bound, names, [[row[i] for i in at] for row in rows], "1")
                    }
                    changing = [bound.key_of(row) for each, row in enumerate(rows) if each not in same]
                    refers = Reference(child.rows, key.columns, key.parent_columns).match
                    is_referred = f"WHERE EXISTS (SELECT 1 FROM {child.rows} AS c WHERE {refers})"
                    referred = self.select_by(bound, bound.key, changing, self.key_terms(bound, "t."), is_referred)
                    found += [
                        Obstacle(mapping, tuple(own), "is referred to", key.parent_columns) for _, *own in referred
                    ]
        return found

    def _colliding(self, bound: BoundTable, exclusion: Exclusion, row: Row) -> list[Row]:
        if not {*exclusion.columns, *named_in(exclusion.predicate, bound.table.columns)} <= set(bound.columns):
            return []
        fresh, parameters = self.one_row(bound, row)
        names = [f"restante_{at}" for at in range(len(exclusion.terms))]
        terms = ", ".join(f"{term} AS {name}" for term, name in zip(exclusion.terms, names))
        tests = [
            f"({term} {operator} {name}{f' OR {term} IS NULL AND {name} IS NULL' * exclusion.are_nulls_equal})"
            for term, operator, name in zip(exclusion.terms, exclusion.operators, names)
        ]
        predicate = exclusion.predicate or "true"
        return self.query(
            f"SELECT {self.key_terms(bound, 't.')} FROM (SELECT {terms} FROM ({fresh}) AS t "
            f"WHERE {predicate}) AS fresh, "
            f"{bound.rows} AS t WHERE ({predicate}) AND {' AND '.join(tests)}",
            parameters,
        )

    def vacate(self, holder: Obstacle) -> bool:
        bound = self.bound(holder.mapping)
        mapped = {self.bound(each).table.name for each in self.receiver.tables.values()}
        keys = ((name, key) for name, table in (self._tables or {}).items() for key in table.foreign_keys)
        referred = [(name, key.parent_columns) for name, key in keys if key.parent == bound.table.name]
        fixed = {*bound.key, *(column for name, columns in referred if name not in mapped for column in columns)}
        referring = {name for key in bound.table.foreign_keys for name in key.columns}
        exclusions = [index.exclusion for index in bound.table.indexes if index.exclusion]
        never_null = {
            name
            for each in exclusions
            if each.are_nulls_equal or any(calls(term, "coalesce") for term in each.terms)
            for name in each.columns
        }
        referring_columns = {
            name: [
                ReferringColumn(child, each.columns[each.parent_columns.index(name)], each)
                for child, each in self._references(bound)
                if name in each.parent_columns
            ]
            for name in holder.columns
            if name not in fixed
        }
        for name in sorted(referring_columns, key=lambda name: (name in referring, bool(referring_columns[name]))):
            column = bound.table.columns[name]
            passing = (name not in referring or bound.mapping.mirror) and self.passing_value(bound, column)
            if column.nullable and not referring_columns[name] and not (passing and name in never_null):
                self.set_aside(bound, holder.key, name, "NULL", [])
                return True
            if passing:
                if name in referring:
                    self.defer_references(bound, name)
                self.set_aside(bound, holder.key, name, passing, referring_columns[name])
                return True
        return False

    def is_referred_to_by_value(self, mapping: TableMapping) -> bool:
        parent = self.bound(mapping)
        return any(set(each.parent_columns) != set(parent.key) for _, each in self._references(parent))
