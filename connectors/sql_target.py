"""What SQL targets do alike: check mappings against the schema, and find the rows that stand in a message's way."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from restante.connectors.schema import BoundTable, Column, Table, listed
from restante.runtime.calling import leaves
from restante.runtime.target import Fault, Obstacle, Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.endpoints import Receiver
from restante.topology.errors import Reject, TopologyError
from restante.topology.tables import TableMapping

_NOT_THE_CALLS = (Fault.OUTAGE, Fault.CONFLICT, Fault.LOCKED)  # these mean the same however they are wrapped
_REFERS = "still refers to it"


class Reference(NamedTuple):
    """Columns by which the rows `c` of one table refer to the rows `t` of another."""

    table: str  # as SQL names it
    columns: Sequence[str]
    parent_columns: Sequence[str]

    @property
    def match(self) -> str:
        pairs = zip(self.columns, self.parent_columns)
        return " AND ".join(f"t.{quote(up)} = c.{quote(down)}" for down, up in pairs)


def _for_each_key(select: Callable[[Sequence[Row], int], list[Row]], keys: Sequence[Row], most: int) -> list[Row]:
    """What `select(keys, limit)` finds, up to `most` rows for each key. Each row starts with its key's position.

    Keys share a query, since a column with no index is scanned once for each. They part if it reaches its limit.
    """
    limit = most + 8 * (len(keys) - 1)
    try:
        found = select(keys, limit)
        if len(found) < limit or len(keys) == 1:
            return found
    except UnfitValue:
        if len(keys) == 1:
            return []  # no row has a value that its column cannot hold
    half = len(keys) // 2
    later = _for_each_key(select, keys[half:], most)
    return [*_for_each_key(select, keys[:half], most), *((half + at, *rest) for at, *rest in later)]


def in_key_order(bound: BoundTable, rows: list[Row]) -> list[Row]:
    """The order only saves time, so keys of mixed types stay as they are."""
    try:
        return sorted(rows, key=itemgetter(*map(bound.columns.index, bound.key)))
    except TypeError:
        return rows


def on_conflict(bound: BoundTable) -> str:
    """The end of an upsert. A key is written too if its collation lets its spelling change."""
    columns = [bound.table.columns[name] for name in bound.columns]
    changing = [
        each for each in columns if (each.name not in bound.key or each.collation) and not each.is_always_identity
    ]
    update = ", ".join(f"{quote(each.name)} = excluded.{quote(each.name)}" for each in changing)
    return f"ON CONFLICT ({listed(bound.key)}) DO {f'UPDATE SET {update}' if update else 'NOTHING'}"


class SqlTarget:
    has_dear_savepoints = False

    def __init__(self, receiver: Receiver) -> None:
        assert receiver.database
        self.receiver = receiver
        self.database = receiver.database
        self._tables: dict[str, Table] | None = None
        self._bound: dict[str, BoundTable] = {}
        self._sessions: Any = None
        self._connect_error: BaseException | None = None
        self.db: Any = None

    def reflect(self) -> dict[str, Table]:
        raise NotImplementedError

    def own_fault(self, error: BaseException) -> Fault | None:
        """None for an error that this target's connection did not raise."""
        raise NotImplementedError

    def select_by(
        self, bound: BoundTable, columns: Sequence[str], rows: Sequence[Row], what: str, rest: str = ""
    ) -> list[Row]:
        """The position of each given row that matches a row `t` of the table on these columns, followed by `what`."""
        raise NotImplementedError

    def unmapped_references(self, mapping: TableMapping) -> list[Reference]:
        """The foreign keys to a table from those with no mapping, as they are now: a handler may have made one."""
        raise NotImplementedError

    def lock_for_delete(self, bound: BoundTable, keys: Sequence[Row]) -> None:
        """Waits for transactions that are adding a reference to these rows, and keeps later ones out."""

    def limit_waits(self, seconds: float) -> None:
        """These three are for a database that locks single rows."""

    def is_table_locked(self) -> bool:
        return True

    def locked(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> list[int]:
        return []

    def key_terms(self, bound: BoundTable, prefix: str) -> str:
        """How to select a row's key, so that it is what the source's message has."""
        raise NotImplementedError

    def passing_value(self, bound: BoundTable, column: Column) -> str | None:
        """SQL for a value of the column that no row has."""
        raise NotImplementedError

    def update(self, bound: BoundTable, key: Row, assignment: str) -> None:
        raise NotImplementedError

    def fault(self, error: BaseException) -> Fault:
        if isinstance(error, UnfitValue | TopologyError):
            return Fault.REFUSED
        if isinstance(error, BaseExceptionGroup):
            return next((fault for fault in map(self.fault, leaves(error)) if fault in _NOT_THE_CALLS), Fault.OTHER)
        seen: BaseException | None = error
        for _ in range(10):  # a handler or its library may have wrapped the driver's error
            if seen is None:
                break
            if fault := Fault.OUTAGE if seen is self._connect_error else self.own_fault(seen):
                return fault if seen is error or fault in _NOT_THE_CALLS else Fault.OTHER
            seen = seen.__cause__ or seen.__context__
        return Fault.OTHER

    def forget_schema(self) -> None:
        self._tables, self._bound = None, {}

    def bound(self, mapping: TableMapping) -> BoundTable:
        name = mapping.message_class.name
        if name not in self._bound:
            tables, self._tables = self._tables or self.reflect(), None  # read again after a failure: it may be mended
            self._bound[name] = BoundTable(mapping, tables, self.database).for_writing()
            self._tables = tables
        return self._bound[name]

    def find(self, mapping: TableMapping, keys: Sequence[Row]) -> list[int]:
        bound = self.bound(mapping)
        return [row[0] for row in self.select_by(bound, bound.key, keys, "1")]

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
                yield child, Reference(quote(child.table.name), own, theirs)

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
        return found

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

    def holders(self, mapping: TableMapping, row: Row) -> list[Obstacle]:
        bound = self.bound(mapping)
        values = dict(zip(bound.columns, row))

        def having(columns: Sequence[str]) -> list[Row]:
            found = self.select_by(bound, columns, [[values[name] for name in columns]], self.key_terms(bound, "t."))
            return [tuple(each[1:]) for each in found]

        own = [] if mapping.is_bag else having(bound.key)
        return [
            Obstacle(mapping, key, f"still has the same {', '.join(columns)}", columns)
            for columns in bound.table.unique_columns
            if set(columns) <= values.keys()
            for key in having(columns)
            if key not in own
        ]

    def vacate(self, holder: Obstacle) -> None:
        bound, tables = self.bound(holder.mapping), (self._tables or {}).values()
        referred = {
            name
            for table in tables
            for key in table.foreign_keys
            if key.parent == bound.table.name
            for name in key.parent_columns
        }
        referring = {name for key in bound.table.foreign_keys for name in key.columns}
        for name in (name for name in holder.columns if name not in referred and name not in bound.key):
            column = bound.table.columns[name]
            if value := "NULL" if column.nullable else name not in referring and self.passing_value(bound, column):
                self.update(bound, holder.key, f"{quote(name)} = {value}")
                return

    def is_referred_to_by_value(self, mapping: TableMapping) -> bool:
        parent = self.bound(mapping)
        return any(set(each.parent_columns) != set(parent.key) for _, each in self._references(parent))

    def session(self) -> Any:
        try:
            from restante.connectors.sessions import Sessions
        except ImportError:
            raise Reject("ctx.session needs SQLAlchemy; install it, and retry.") from None
        if self._sessions is None or self._sessions.connection is not self.db:
            self._sessions = Sessions(self.database, self.db)
        return self._sessions.open()
