"""A database's tables as plain data, whatever the database."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS
from restante.topology.databases import quote
from restante.topology.errors import TopologyError, choices
from restante.topology.tables import TableMapping

OWN_PREFIX = "restante_"  # of what Restante keeps in users' databases
RECEIPTS = f"{OWN_PREFIX}receipts"
LOG = f"{OWN_PREFIX}changes_[0-9a-f]{{10}}"  # a pattern; a log's name also begins those of its triggers
OWN_TABLE = re.compile(f"{RECEIPTS}|{OUTBOX}|{POSITIONS}|{LOG}")
# PostgreSQL's types whose equal values are identical, and those whose equal values at least make the same key.
ONE_SPELLING = ("int2", "int4", "int8", "text", "varchar", "uuid", "bytea", "bool", "date", "timestamp", "timestamptz")
ONE_KEY_A_VALUE = (*ONE_SPELLING, "numeric", "float4", "float8", "citext")


class Column(Struct, frozen=True):
    name: str
    type: str  # as declared
    nullable: bool = True
    default: str | None = None  # or what generates it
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


class Exclusion(Struct, frozen=True):
    """When two rows collide under an index, if that is not simply when some columns are equal."""

    terms: tuple[str, ...]  # SQL that names columns without their table
    operators: tuple[str, ...]
    columns: tuple[str, ...]  # that the terms use
    predicate: str = ""
    are_nulls_equal: bool = False


class Index(Struct, frozen=True):
    name: str
    columns: tuple[str, ...]  # empty if it is on an expression
    unique: bool
    partial: bool = False
    deferrable: bool = False
    is_constraint: bool = False  # SQLite: then its columns cannot be dropped
    exclusion: Exclusion | None = None
    uses: tuple[str, ...] = ()  # SQLite: every column that its statement names


class Constraint(Struct, frozen=True):
    """Any reason for which a table refuses rows, in a form that can be compared with another table's."""

    kind: str
    columns: tuple[str, ...]
    terms: str = ""  # what else tells it from another
    dropping: str = ""  # SQL; empty if it goes only with its table
    is_reference: bool = False

    @property
    def subject(self) -> str:
        """The same in any kind of database."""
        return tag(self.kind, sorted(map(str.casefold, self.columns)))

    @property
    def meaning(self) -> str:
        return tag(self.subject, self.terms)


class Version(Struct, frozen=True, array_like=True):
    """Of a table's definition. Tells when its values may have changed without a row being written."""

    shape: str = ""
    columns: str = ""  # changes with any ALTER of a column
    files: str = ""  # changes with any rewrite, such as VACUUM FULL

    def keeps_values_of(self, earlier: "Version") -> bool:
        return self.shape == earlier.shape and (self.columns == earlier.columns or self.files == earlier.files)


class Table(Struct, frozen=True):
    name: str
    columns: dict[str, Column]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[ForeignKey, ...]
    indexes: tuple[Index, ...]
    checks: tuple[str, ...] = ()
    ddl: tuple[str, ...] = ()  # SQLite: the statements that made it
    triggers: tuple[str, ...] = ()  # the user's own that fire
    constraints: tuple[Constraint, ...] = ()
    oid: int = 0  # stays through a rename. In SQLite it is the rowid in sqlite_master, which VACUUM may lower
    # The rest is PostgreSQL's.
    schema: str = ""
    bare_name: str = ""
    stores: dict[str, int] = {}  # the table or its partitions, as SQL names them, with their oids
    default_stores: tuple[str, ...] = ()  # partitions for the rows that fit no other
    is_partitioned: bool = False
    heirs: tuple[str, ...] = ()  # tables of their own, whose rows a plain SELECT would mix in
    has_foreign_parts: bool = False
    enums: dict[str, tuple[str, ...]] = {}  # the labels of each enum that its columns use
    composites: dict[str, list[tuple[str, str]]] = {}  # likewise, each attribute's name and type
    version: Version = Version()

    @property
    def sql(self) -> str:
        return f"{quote(self.schema)}.{quote(self.bare_name)}" if self.schema else quote(self.name)

    @property
    def oids(self) -> frozenset[int]:
        """With those of its partitions."""
        return frozenset([self.oid, *self.stores.values()])

    @property
    def own_rows(self) -> str:
        """SQL for the table without its heirs."""
        return f"ONLY {self.sql}" if self.schema and not self.is_partitioned else self.sql

    @property
    def unique_columns(self) -> list[tuple[str, ...]]:
        """All sets of columns in which two rows can collide, be it only under a partial index."""
        indexed = (index.columns for index in self.indexes if index.unique)
        return [columns for columns in dict.fromkeys([self.primary_key, *indexed]) if columns]

    @property
    def unique_keys(self) -> list[tuple[str, ...]]:
        whole = [index.columns for index in self.indexes if index.unique and index.columns and not index.partial]
        return [key for key in dict.fromkeys([self.primary_key, *whole]) if key]


def tag(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=5).hexdigest()


def listed(names: Iterable[str], prefix: str = "") -> str:
    return ", ".join(prefix + quote(name) for name in names)


def find_name(name: str, known: Iterable[str]) -> str | None:
    """The name as the database spells it: exactly, or else the only one that differs just in case."""
    alike = [other for other in known if other.casefold() == name.casefold()]
    return name if name in alike else alike[0] if len(alike) == 1 else None


class Counter(Struct, frozen=True):
    """A sequence, or SQLite's AUTOINCREMENT."""

    name: str
    columns: tuple[tuple[str, str], ...]  # the tables and columns that take their values from it
    upcoming: int | None  # the next value; None if the role may not read it
    step: int = 1
    is_cyclic: bool = False
    sql: str = ""


class BoundTable:
    """A mapping, checked against its table and spelled as the database spells it."""

    def __init__(self, mapping: TableMapping, tables: Mapping[str, Table], where: object) -> None:
        if (name := find_name(mapping.table, tables)) is None:
            raise TopologyError(f"{where} has no table {mapping.table!r}; create it. {choices(mapping.table, tables)}")
        self.mapping = mapping
        self.table = table = tables[name]
        self.rows = table.own_rows
        self.columns = [self._column(column) for column in mapping.columns]
        self.key = [self._column(column) for column in mapping.key]
        if not mapping.is_keyless and set(self.key) not in map(set, table.unique_keys):
            raise TopologyError(
                f"The table {name!r} needs a primary key or unique index on ({', '.join(self.key)}), "
                f"the key of {mapping.message_class.name}; add one."
            )

    def for_writing(self) -> "BoundTable":
        if not self.mapping.mirror:
            self.rows = self.table.sql  # a receiver's rows may have been moved to an heir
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
            or (self.is_like_source(each) and each.base not in ("", *ONE_KEY_A_VALUE))
        ]

    @property
    def clashing_key(self) -> list[str]:
        """Of a sync: key columns in which the target takes two rows of the source for one."""
        names = self.exact_key if self.mapping.mirror and not self.mapping.is_keyless else []
        return [name for name in names if self.table.columns[name].collation]

    def key_of(self, row: Sequence[object]) -> list[object]:
        return [row[self.columns.index(name)] for name in self.key]

    def is_like_source(self, column: Column) -> bool:
        mirror = self.mapping.mirror
        return bool(mirror and mirror.is_alike and mirror.source_types.get(column.name) == column.type)

    @property
    def has_arbiter(self) -> bool:
        """Whether ON CONFLICT can name the key."""
        own = (index for index in self.table.indexes if index.unique and set(index.columns) == set(self.key))
        return not any(index.deferrable or (index.exclusion and "&&" in index.exclusion.operators) for index in own)

    def columns_of(self, attributes: Sequence[str]) -> tuple[str, ...]:
        """Nothing if the fields are derived."""
        if any(attribute in self.mapping.derived for attribute in attributes):
            return ()
        return tuple(self._column(self.mapping.column(attribute)) for attribute in attributes)
