"""A table mapping, checked against the table that the database has."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from restante.connectors.sql.column_types import TypeSystem
from restante.connectors.sql.schema import Column, Table, find_name
from restante.topology.databases import Database
from restante.topology.errors import TopologyError, choices
from restante.topology.tables import TableMapping


class Owner(Protocol):
    """The reader or the target that a table belongs to."""

    database: Database
    types: TypeSystem


class BoundTable:
    """A mapping, checked against its table and spelled as the database spells it."""

    def __init__(self, mapping: TableMapping, tables: Mapping[str, Table], owner: Owner) -> None:
        if (name := find_name(mapping.table, tables)) is None:
            hint = choices(mapping.table, tables)
            raise TopologyError(f"{owner.database} has no table {mapping.table!r}; create it. {hint}")
        self.mapping = mapping
        self.types = owner.types
        self.table = table = tables[name]
        self.rows = table.own_rows
        self.columns = [self._column(column) for column in mapping.columns]
        self.key = [self._column(column) for column in mapping.key]
        self.version = mapping.version_column and self._column(mapping.version_column)
        if not mapping.is_keyless and set(self.key) not in map(set, table.unique_keys):
            raise TopologyError(
                f"The table {name!r} needs a primary key or unique index on ({', '.join(self.key)}), "
                f"the key of {mapping.message_class.name}; add one."
            )

    def for_writing(self) -> "BoundTable":
        if not self.mapping.mirror:
            self.rows = self.table.sql  # a receiver's rows may have been moved to an heir
        if self.version and self.includes_heirs:
            raise TopologyError(
                f"{self.table.heirs[0]!r} inherits from {self.table.name!r}, so a key may have "
                "several rows, each with a version. Use PARTITION BY, or LIKE for a history, or write a handler."
            )
        if generated := [column for column in self.columns if self.table.columns[column].generated]:
            raise TopologyError(f"The column {self.table.name}.{generated[0]} is generated, so it cannot be written.")
        return self

    def for_reading(self) -> "BoundTable":
        if self.table.has_foreign_parts:
            raise TopologyError(
                f"{self.table.name!r} has a foreign table as a partition, whose changes cannot be seen; leave it out."
            )
        derived = [field.column for field in self.mapping.derived.values() if not field.join]
        known = {*self.columns, *derived, *(find_name(column, self.table.columns) for column in self.mapping.ignored)}
        if unread := [column for column in self.table.columns if column not in known]:
            raise TopologyError(
                f"The column {self.table.name}.{unread[0]} at the source has no field in "
                f"{self.mapping.message_class.name}. Add the field, or list the column in ignore=."
            )
        return self

    def _column(self, column: str) -> str:
        if (found := find_name(column, self.table.columns)) is None:
            raise TopologyError(
                f"The table {self.table.name!r} has no column {column!r} for {self.mapping.message_class.name}; "
                f"add it, or name another with columns=. {choices(column, self.table.columns)}"
            )
        return found

    def is_folded(self, column: str) -> bool:
        """Whether keys hold this key column as its collation compares it."""
        derived = (self.mapping.derived.get(attribute) for attribute in self.mapping.message_class.key)
        return any(field and field.folded and name == column for field, name in zip(derived, self.key))

    @property
    def exact_key(self) -> list[str]:
        """Key columns that take for equal what are two objects. A delete of 'abc' must then spare 'Abc', and one of
        '1 day' spare '24 hours'."""
        columns = [self.table.columns[name] for name in self.key]
        return [
            each.name
            for each in columns
            if (each.collation and not self.is_folded(each.name))
            or (self.is_like_source(each) and not self.types.has_one_key_a_value(each))
        ]

    @property
    def clashing_key(self) -> list[str]:
        """For a sync, the key columns in which the target takes two rows of the source for one."""
        names = self.exact_key if self.mapping.mirror and not self.mapping.is_keyless else []
        return [name for name in names if self.table.columns[name].collation]

    def key_of(self, row: Sequence[object]) -> list[object]:
        return [row[self.columns.index(name)] for name in self.key]

    def is_like_source(self, column: Column) -> bool:
        mirror = self.mapping.mirror
        return bool(mirror and mirror.is_alike and mirror.source_types.get(column.name) == column.type)

    @property
    def includes_heirs(self) -> bool:
        """Whether a row may be in a table that inherits from this one, where the unique index does not see it."""
        return bool(self.table.heirs) and self.rows == self.table.sql

    @property
    def has_arbiter(self) -> bool:
        """Whether ON CONFLICT can name the key."""
        own = (index for index in self.table.indexes if index.unique and set(index.columns) == set(self.key))
        return not any(index.deferrable or (index.exclusion and "&&" in index.exclusion.operators) for index in own)

    def columns_of(self, attributes: Sequence[str]) -> tuple[str, ...]:
        """The columns of these fields, or none at all if one of them is derived."""
        if any(attribute in self.mapping.derived for attribute in attributes):
            return ()
        return tuple(self._column(self.mapping.column(attribute)) for attribute in attributes)
