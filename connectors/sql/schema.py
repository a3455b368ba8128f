"""A database's tables as plain data, whatever the database.

A sync stores these records in its spec, and digests of their repr in its cursor. So their names, fields and order are a
stored format. A database leaves at its default each field for which it has no such thing.
"""

import hashlib
import re
from collections.abc import Iterable

from msgspec import Struct

from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS
from restante.topology.databases import quote

OWN_PREFIX = "restante_"  # of what Restante keeps in users' databases
RECEIPTS = f"{OWN_PREFIX}receipts"
FIRST_COPY = f"{OWN_PREFIX}first_copy"
LOG = f"{OWN_PREFIX}changes_[0-9a-f]{{10}}"  # a pattern; a log's name also begins those of its triggers
OWN_TABLE = re.compile(f"{RECEIPTS}|{FIRST_COPY}|{OUTBOX}|{POSITIONS}|{LOG}")


class Column(Struct, frozen=True):
    name: str
    type: str  # as declared
    nullable: bool = True
    default: str | None = None  # or what generates it
    generated: bool = False
    collation: str = ""  # if it makes different texts equal
    # Only the database's own folder reads these three, and the last three. Shared code asks its TypeSystem.
    base: str = ""  # the name of the built-in type beneath any domains
    cast: str = ""  # that type as SQL names it, with no length or precision
    modifier: int = -1  # its length or precision
    is_always_identity: bool = False  # it can be inserted, and never updated
    element: str = ""  # for an array, the `base` of its elements
    element_modifier: int = -1
    decimal_mark: str = "."  # that it expects in a number


class ForeignKey(Struct, frozen=True):
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]
    on_delete: str = "NO ACTION"
    on_update: str = "NO ACTION"

    @property
    def acts_on_update(self) -> bool:
        return self.on_update not in ("NO ACTION", "RESTRICT")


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
    is_constraint: bool = False  # it is part of the table's definition, and cannot be dropped alone
    exclusion: Exclusion | None = None
    uses: tuple[str, ...] = ()  # every column that its statement names, where such a column cannot be dropped


class Constraint(Struct, frozen=True):
    """Any reason for which a table refuses rows, in a form that can be compared with another table's."""

    kind: str
    columns: tuple[str, ...]
    terms: str = ""  # what else tells it from another
    dropping: str = ""  # SQL; empty if it goes only with its table
    is_reference: bool = False

    @property
    def subject(self) -> str:
        """A digest of its kind and columns, which is the same in any kind of database."""
        return tag(self.kind, sorted(map(str.casefold, self.columns)))

    @property
    def meaning(self) -> str:
        return tag(self.subject, self.terms)


class Version(Struct, frozen=True, array_like=True):
    """The version of a table's definition. It tells when its values may have changed without a row being written."""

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
    ddl: tuple[str, ...] = ()  # the statements that made it and then its indexes, if the database keeps them
    triggers: tuple[str, ...] = ()  # the user's own that fire
    constraints: tuple[Constraint, ...] = ()
    oid: int = 0  # the database's own id for it, which stays through a rename
    schema: str = ""
    bare_name: str = ""
    stores: dict[str, int] = {}  # where tables can have partitions or heirs: the oid of each part, by its SQL name
    default_stores: tuple[str, ...] = ()  # partitions for the rows that fit no other
    is_partitioned: bool = False
    heirs: tuple[str, ...] = ()  # tables that inherit from it, whose rows a plain SELECT would mix in
    has_foreign_parts: bool = False
    enums: dict[str, tuple[str, ...]] = {}  # the labels of each enum that its columns use
    composites: dict[str, list[tuple[str, str]]] = {}  # likewise, each attribute's name and type
    version: Version = Version()

    @property
    def sql(self) -> str:
        return f"{quote(self.schema)}.{quote(self.bare_name)}" if self.schema else quote(self.name)

    @property
    def oids(self) -> frozenset[int]:
        """Its own, and those of its partitions."""
        return frozenset([self.oid, *self.stores.values()])

    @property
    def own_rows(self) -> str:
        """SQL for the table without its heirs."""
        return f"ONLY {self.sql}" if self.stores and not self.is_partitioned else self.sql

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
    """A short digest. It names triggers and is stored in cursors, so it may never change."""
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
