"""What the first copy needs of each kind of database."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import FIRST_COPY, Table
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import Row


class Span(NamedTuple):
    """A range of the positions at which a database keeps a table's rows, without its end."""

    start: int
    end: int


class Extent(NamedTuple):
    """Where a table's rows are. The two figures are estimates."""

    span: Span
    rows: int
    size: int  # in bytes


class Definition(NamedTuple):
    """An index or a foreign key of the target. Tables go by their SQL names."""

    table: str
    name: str
    making: str = ""  # empty if it could not be made again exactly as it is
    dropping: str = ""
    parent: str = ""  # of a foreign key
    validating: str = ""  # for a foreign key, whose `making` checks no row
    is_orphan: str = ""  # for a foreign key: a condition on the row `t`


class BulkReader(ABC):
    def __init__(self, reader: SqlReader) -> None:
        self.reader = reader

    def can_share_snapshots(self) -> bool:
        """Whether several connections can read as of one instant."""
        return False

    @abstractmethod
    def snapshot(self, name: str, *, is_followed: bool) -> AbstractContextManager[str]:
        """Joins the snapshot of that name, or takes a new one. Gives its name, if it can be shared.

        The log of a followed source mends whatever was read, so there it is no error to do without a snapshot.
        """

    @abstractmethod
    def extent(self, table: Table) -> Extent:
        """Raises UsageError if the table cannot be read by position."""

    @abstractmethod
    def pages(self, table: TableReader, span: Span) -> Iterator[list[Row]]:
        """The stored fields of the rows, of a bounded size. No table is locked between two pages."""

    def digest_kind(self, bound: BoundTable) -> object:
        """If the server can compute digests: something that is equal for tables whose digests can be compared."""
        return None

    def digests(self, bound: BoundTable) -> Iterator[tuple[int, int]]:
        """For each piece of the table, the number of its rows and the sum of their hashes."""
        raise NotImplementedError


class BulkWriter(ABC):
    """The methods that write run inside `db.writing`. A row that does not fit raises UsageError or UnfitValue."""

    share_lock = ""  # ends a SELECT whose rows nobody may change until the commit

    def __init__(self, db: SqlReader) -> None:
        self.db = db

    def can_take_from(self, source: BulkReader) -> bool:
        return True

    def journal_schemas(self, tables: Sequence[Table]) -> list[str]:
        """The schemas with a journal that may be about these tables."""
        return self.db.homes_of(FIRST_COPY)

    def lock_journals(self) -> None:
        """Until the commit, no other sync makes, drops or claims anything in a journal."""

    def loading(self, bound: BoundTable) -> AbstractContextManager[None]:
        """The transaction of one part."""
        return self.db.writing()

    def building(self) -> AbstractContextManager[None]:
        """A transaction whose statements may take long."""
        return self.db.writing()

    @abstractmethod
    def load(self, bound: BoundTable, pages: Iterable[list[Row]]) -> int:
        """Inserts the rows, with every check of their values, and returns their number."""

    def pipe(self, source: BulkReader, origin: BoundTable, bound: BoundTable, span: Span) -> int | None:
        """If the rows can travel undecoded: inserts them, and returns their number."""
        return None

    @abstractmethod
    def definitions(self, tables: Sequence[Table]) -> list[Definition]:
        """The indexes of these tables, and the foreign keys that refer to or from them, as far as any may matter to
        what can be postponed."""

    @abstractmethod
    def has(self, definition: Definition) -> bool:
        """Whether its table has something of that name."""

    @abstractmethod
    def has_relation(self, table: str) -> bool: ...

    def written_with(self, rows: str) -> str:
        """A condition that a row `t` was written by the transaction of any of these rows, if the database can tell."""
        return ""
