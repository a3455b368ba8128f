"""What SQL targets do alike: check mappings against the schema, and find the rows that stand in a message's way."""

from collections.abc import Iterator, Sequence

from restante.connectors.schema import BoundTable, Table, listed
from restante.runtime.target import Fault, Obstacle, Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.endpoints import Receiver
from restante.topology.errors import TopologyError
from restante.topology.tables import TableMapping


class SqlTarget:
    def __init__(self, receiver: Receiver) -> None:
        assert receiver.database
        self.receiver = receiver
        self.database = receiver.database
        self._tables: dict[str, Table] | None = None
        self._bound: dict[str, BoundTable] = {}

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

    def fault(self, error: BaseException) -> Fault:
        if isinstance(error, UnfitValue | TopologyError):
            return Fault.REFUSED
        seen: BaseException | None = error
        for _ in range(10):  # a handler or its library may have wrapped the driver's error
            if seen is None:
                break
            if fault := self.own_fault(seen):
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

    def referrers(self, mapping: TableMapping, keys: Sequence[Row]) -> list[tuple[int, Obstacle]]:
        parent, found = self.bound(mapping), []
        for child, own, theirs in self._references(parent):
            match = " AND ".join(f"t.{quote(up)} = c.{quote(down)}" for down, up in zip(own, theirs))
            if child is parent:
                match += f" AND ({listed(child.key, 'c.')}) <> ({listed(child.key, 't.')})"
            join = f"JOIN {quote(child.table.name)} AS c ON {match}"
            for at, *key in self.select_by(parent, parent.key, keys, listed(child.key, "c."), join):
                found.append((at, Obstacle(child.mapping, key, "still refers to it")))
        return found

    def holder(self, mapping: TableMapping, row: Row) -> Obstacle | None:
        bound = self.bound(mapping)
        values = dict(zip(bound.columns, row))
        own = [
            row[1:]
            for row in self.select_by(bound, bound.key, [[values[name] for name in bound.key]], listed(bound.key, "t."))
        ]
        for columns in [bound.table.primary_key, *(index.columns for index in bound.table.indexes if index.unique)]:
            if columns and set(columns) <= values.keys():
                for _, *key in self.select_by(
                    bound, columns, [[values[name] for name in columns]], listed(bound.key, "t.")
                ):
                    if tuple(key) not in map(tuple, own):
                        return Obstacle(mapping, key, f"still has the same {', '.join(columns)}")
        return None
