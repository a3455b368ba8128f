"""How a sync makes and alters the tables of its target. `table` is always the source's, and `twin` the target's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Column, Table
from restante.topology.databases import Database


class NewColumn(NamedTuple):
    table: Table
    name: str
    twin: Table


class Additions(NamedTuple):
    """What `--create` is to make in the target, as the source has it."""

    tables: Sequence[Table] = ()
    columns: Sequence[NewColumn] = ()
    partitions: Sequence[int] = ()  # oids
    chosen: Sequence[Table] = ()  # each way in which the target will still differ from these is to be reported
    has_the_rest: bool = False  # also what belongs to no table, such as views and functions
    has_triggers: bool = False


class Statement(NamedTuple):
    sql: str
    title: str = ""  # what to report if it fails; a failure of one without a title undoes the whole script
    otherwise: str = ""  # to run instead if it fails


class Script(NamedTuple):
    statements: list[Statement]
    left_out: list[str]


class Alteration(NamedTuple):
    sql: str
    is_additive: bool = False  # it loses no value, so `--create` may run it


class Mismatch(NamedTuple):
    """A way in which the target cannot take the source's rows, and what mends it."""

    table: str
    text: str
    statement: str = ""  # for the target
    is_additive: bool = False  # so --create may mend it
    additions: Additions | None = None  # an operator makes these after the statement; --create makes only these
    stops: bool = False  # the table cannot be copied meanwhile
    erases: bool = False  # the statement takes rows away, which the sync brings again
    goes_first: bool = False  # other statements may fail until it has run

    @property
    def is_made(self) -> bool:
        """Whether --create makes a table, column or partition for it."""
        return self.is_additive and self.additions is not None


class SchemaEditor(ABC):
    """Only `run` changes the database. From a source of another kind, types come through `portable_type`."""

    can_alter_columns: bool  # so that a column can lose NOT NULL, or a foreign key, and keep its values

    def __init__(self, database: Database) -> None:
        self.database = database

    def is_alike(self, source: SqlReader) -> bool:
        """Whether the source is of this kind of database, so that its definitions can be used as they are."""
        return source.database.dialect == self.database.dialect

    @abstractmethod
    def script(self, source: SqlReader, additions: Additions) -> Script:
        """The statements that make the additions, and what they leave out."""

    @abstractmethod
    def run(self, statements: Sequence[Statement]) -> list[str]:
        """Runs them in one transaction. Returns, for each with a title that failed, why."""

    @abstractmethod
    def retyping(self, source: SqlReader, table: Table, name: str, twin: Table, column: Column) -> Alteration | None:
        """For a column whose type has changed at the source. None if the twin's `column` still holds its values."""

    @abstractmethod
    def allowing_nulls(self, twin: Table, name: str) -> Alteration:
        """For a column that is NOT NULL."""

    @abstractmethod
    def dropping(self, twin: Table) -> str:
        """SQL that drops the table, and no row of any other."""

    def before_altering(self, twin: Table, name: str) -> list[str] | None:
        """What has to run before the column is altered or dropped. None if only a new table will do."""
        return []

    def making_plain(self, twin: Table, name: str) -> str:
        """SQL that turns a generated column into a plain one, if the database can."""
        return ""

    def native_drift(self, before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
        """The source's migrations since `before` that concern features of this database alone."""
        return iter(())

    def name_clash(self, table: Table, twins: Iterable[Table]) -> Mismatch | None:
        """For a table with no twin: anything else of the target's that has its name."""
        return None
