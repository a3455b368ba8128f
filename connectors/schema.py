"""A database's tables as plain data, whatever the database."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from restante.runtime.sql_outbox import OUTBOX, POSITIONS
from restante.topology.databases import quote
from restante.topology.errors import TopologyError, choices
from restante.topology.tables import TableMapping

OWN_PREFIX = "restante_"  # of what Restante keeps in users' databases
RECEIPTS = f"{OWN_PREFIX}receipts"
OWN_TABLE = re.compile(f"{RECEIPTS}|{OUTBOX}|{POSITIONS}|{OWN_PREFIX}changes_[0-9a-f]{{10}}")


class Column(Struct, frozen=True):
    name: str
    type: str  # as declared
    nullable: bool = True
    default: str | None = None
    generated: bool = False
    collation: str = ""  # if it makes different texts equal
    base: str = ""  # PostgreSQL: the name of the built-in type beneath any domains
    cast: str = ""  # PostgreSQL: that type as SQL names it, with no length or precision
    modifier: int = -1  # PostgreSQL: its length or precision
    is_always_identity: bool = False  # PostgreSQL: it can be inserted, and never updated


class ForeignKey(Struct, frozen=True):
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]
    on_delete: str = "NO ACTION"
    on_update: str = "NO ACTION"


class Index(Struct, frozen=True):
    name: str
    columns: tuple[str, ...]  # empty if it is on an expression
    unique: bool
    partial: bool = False
    deferrable: bool = False


class Table(Struct, frozen=True):
    name: str
    columns: dict[str, Column]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[ForeignKey, ...]
    indexes: tuple[Index, ...]
    checks: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()  # PostgreSQL: the relations that hold its rows, as SQL names them
    ddl: tuple[str, ...] = ()  # SQLite: the statements that made it
    heirs_columns: tuple[str, ...] = ()  # PostgreSQL: those that only a table which inherits from this one has

    def check_readable(self) -> None:
        if self.heirs_columns:
            raise TopologyError(
                f"The column {self.heirs_columns[0]} would be dropped, since the rows of a table that inherits are "
                f"read as those of {self.name!r}. Move the column up, or leave {self.name!r} out."
            )

    @property
    def unique_columns(self) -> list[tuple[str, ...]]:
        """All sets of columns in which two rows can collide, be it only under a partial index."""
        indexed = (index.columns for index in self.indexes if index.unique)
        return [columns for columns in dict.fromkeys([self.primary_key, *indexed]) if columns]

    @property
    def unique_keys(self) -> list[tuple[str, ...]]:
        whole = [index.columns for index in self.indexes if index.unique and index.columns and not index.partial]
        return [key for key in dict.fromkeys([self.primary_key, *whole]) if key]


def listed(names: Iterable[str], prefix: str = "") -> str:
    return ", ".join(prefix + quote(name) for name in names)


def find_name(name: str, known: Iterable[str]) -> str | None:
    """The name as the database spells it: exactly, or else the only one that differs just in case."""
    alike = [other for other in known if other.casefold() == name.casefold()]
    return name if name in alike else alike[0] if len(alike) == 1 else None


class BoundTable:
    """A mapping, checked against its table and spelled as the database spells it."""

    def __init__(self, mapping: TableMapping, tables: Mapping[str, Table], where: object) -> None:
        if (name := find_name(mapping.table, tables)) is None:
            raise TopologyError(f"{where} has no table {mapping.table!r}; create it. {choices(mapping.table, tables)}")
        self.mapping = mapping
        self.table = table = tables[name]
        self.columns = [self._column(column) for column in mapping.columns]
        self.key = [self._column(column) for column in mapping.key]
        if not mapping.is_bag and set(self.key) not in map(set, table.unique_keys):
            raise TopologyError(
                f"The table {name!r} needs a primary key or unique index on ({', '.join(self.key)}), "
                f"the key of {mapping.message_class.name}; add one."
            )

    def for_writing(self) -> "BoundTable":
        deferrable = (set(index.columns) for index in self.table.indexes if index.deferrable)
        if not self.mapping.is_bag and set(self.key) in deferrable:
            raise TopologyError(
                f"The key of {self.table.name!r} is DEFERRABLE, which an upsert cannot use; change that."
            )
        if generated := [column for column in self.columns if self.table.columns[column].generated]:
            raise TopologyError(f"The column {self.table.name}.{generated[0]} is generated, so it cannot be written.")
        return self

    def for_reading(self) -> "BoundTable":
        self.table.check_readable()
        derived = [field.column for field in self.mapping.derived.values() if not field.join]
        known = {*self.columns, *derived, *(find_name(column, self.table.columns) for column in self.mapping.ignored)}
        if unread := [column for column in self.table.columns if column not in known]:
            raise TopologyError(
                f"The column {self.table.name}.{unread[0]} at the source has no field in "
                f"{self.mapping.message_class.name}. Add the field, or list the column in ignore=; for a sync, add it "
                "to the target."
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
        """Key columns that ignore case where the source does not. A delete of 'abc' must then spare 'Abc'."""
        return [name for name in self.key if self.table.columns[name].collation and not self.is_folded(name)]

    def columns_of(self, attributes: Sequence[str]) -> tuple[str, ...]:
        """Nothing if the fields are derived."""
        if any(attribute in self.mapping.derived for attribute in attributes):
            return ()
        return tuple(self._column(self.mapping.column(attribute)) for attribute in attributes)
