"""What SQL targets do alike: check mappings against the schema, and find the rows that stand in a message's way."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from restante.connectors.schema import BoundTable, Column, Table, listed
from restante.runtime.target import Fault, Obstacle, Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.endpoints import Receiver
from restante.topology.errors import Reject, TopologyError
from restante.topology.tables import TableMapping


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
        seen: BaseException | None = error
        for _ in range(10):  # a handler or its library may have wrapped the driver's error
            if seen is None:
                break
            if fault := Fault.OUTAGE if seen is self._connect_error else self.own_fault(seen):
                return fault if seen is error or fault in (Fault.OUTAGE, Fault.CONFLICT) else Fault.OTHER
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

    def _references(self, parent: BoundTable) -> Iterator[tuple[BoundTable, Sequence[str], Sequence[str]]]:
        """Each mapped table that refers to this one, by a foreign key or by its class, with the columns of both."""
        for mapping in self.receiver.tables.values():
            child, declared = self.bound(mapping), mapping.message_class
            pairs = [
                (key.columns, key.parent_columns) for key in child.table.foreign_keys if key.parent == parent.table.name
            ]
            for link in declared.links:
                is_to_parent = self.receiver.resolve(link.parent) is parent.mapping.message_class
                if is_to_parent and not declared.fields[link.fields[0]].is_collection:
                    if columns := child.columns_of(link.fields):
                        pairs.append((columns, tuple(parent.key)))
            for own, theirs in dict.fromkeys(pairs):
                yield child, own, theirs

    def referrers(self, mapping: TableMapping, keys: Sequence[Row], most: int) -> list[tuple[int, Obstacle]]:
        parent, found = self.bound(mapping), []
        for child, own, theirs in self._references(parent):
            match = " AND ".join(f"t.{quote(up)} = c.{quote(down)}" for down, up in zip(own, theirs))
            if child is parent:
                match += f" AND ({listed(child.key, 'c.')}) <> ({listed(child.key, 't.')})"
            children = f"FROM {quote(child.table.name)} AS c WHERE {match}"
            referred = self.select_by(parent, parent.key, keys, "1", f"WHERE EXISTS (SELECT 1 {children})")
            join = f"JOIN {quote(child.table.name)} AS c ON {match} LIMIT {most}"
            for at, _ in referred:
                for _, *key in self.select_by(parent, parent.key, [keys[at]], self.key_terms(child, "c."), join):
                    found.append((at, Obstacle(child.mapping, key, "still refers to it")))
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
        return any(set(theirs) != set(parent.key) for _, _, theirs in self._references(parent))

    def session(self) -> Any:
        try:
            from restante.connectors.sessions import Sessions
        except ImportError:
            raise Reject("ctx.session needs SQLAlchemy; install it, and retry.") from None
        if self._sessions is None or self._sessions.connection is not self.db:
            self._sessions = Sessions(self.database, self.db)
        return self._sessions.open()
