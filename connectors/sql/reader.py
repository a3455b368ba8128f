"""Reads a database: its schema, its rows, and the logs that Restante keeps in it."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Self

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.column_types import ColumnType, TypeSystem
from restante.connectors.sql.schema import Column, Counter, Table
from restante.runtime.ports.target import Row
from restante.topology.databases import Database, quote
from restante.topology.errors import Unavailable, UsageError

_RECENT_SECONDS = 0.5


class Locked(Unavailable):
    """Another transaction held a lock for longer than this one may wait."""


class Altered(Unavailable):
    """A migration has overtaken a read."""


class CastFailed(UsageError):
    """A value is not of the type that a statement casts it to."""


class RequiredRights(NamedTuple):
    """What a command is about to do in one database."""

    tables: Sequence[Table]
    privileges: Sequence[str]  # on each of them
    owned: Sequence[Table] = ()  # whose triggers it changes
    counters: Sequence[Counter] = ()
    own_table: str = ""  # the table of Restante's own that it writes there
    schemas: Collection[str] = ()  # in which it makes tables


class SqlReader(ABC):
    """Each database fills in the abstract methods. It connects on first use."""

    types: TypeSystem
    poll_seconds: float  # between two questions whether a log has new rows

    def __init__(self, database: Database) -> None:
        self.database = database
        self._recent: tuple[float, dict[str, Table]] = (-math.inf, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """The next use connects again."""

    @abstractmethod
    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Parameters are $1, $2 and so on. Raises Unavailable for an outage, and UsageError for a wrong URL."""

    def peek(self, sql: str) -> list[Any]:
        """A cheap `run`, for a query whose meaning no setting changes."""
        return self.run(sql)

    @abstractmethod
    def begin(self, *, writes: bool, is_patient: bool) -> None: ...

    @abstractmethod
    def is_in_transaction(self) -> bool: ...

    @abstractmethod
    def tables(self) -> dict[str, Table]:
        """The same object for as long as the schema stays the same."""

    def recent_tables(self) -> dict[str, Table]:
        """For a loop over all tables, since `tables` takes time in proportion to them. `looking_at` still checks."""
        if time.monotonic() > self._recent[0] + _RECENT_SECONDS:
            tables = self.tables()
            self._recent = time.monotonic(), tables
        return self._recent[1]

    def reserve_oids(self) -> None:
        """For a sync's target: makes sure that a table which is dropped and made again gets another oid."""

    @abstractmethod
    def looking_at(self, table: Table) -> AbstractContextManager[None]:
        """Goes around reads of a table, inside `reading`, and leaves no lock. Raises Altered if the table is no
        longer as `tables` gave it, and Locked."""

    def attempting(self) -> AbstractContextManager[None]:
        """An error inside leaves the transaction usable."""
        return nullcontext()

    @abstractmethod
    def stored_page(self, table: Table, terms: str, after: Any, size: int) -> tuple[list[Row], Any]:
        """Rows `t` in the order in which they are stored, and where to go on, which is None at the end."""

    def portable_type(self, table: Table, column: Column) -> ColumnType:
        """The neutral type that holds every value of the column, for a copy in another kind of database."""
        return self.types.neutral(column)

    def is_auto_numbered(self, table: Table) -> bool:
        """Whether a copy in another kind of database is to give a new row its primary key, as this table does."""
        return False

    @abstractmethod
    def uncopied(self) -> list[str]:
        """The data that a copy of all its tables does not bring along."""

    @abstractmethod
    def uncreated(self) -> list[str]:
        """What a database of another kind does not get, such as views."""

    @abstractmethod
    def lacking(self, needs: RequiredRights) -> list[str]:
        """The statements or commands that would give Restante the rights that it lacks."""

    @abstractmethod
    def counters(self) -> list[Counter]: ...

    @abstractmethod
    def advance(self, counter: Counter, upcoming: int) -> None:
        """Makes the counter give `upcoming` next."""

    def home(self) -> str:
        """The schema that the URL leads to now, in a database that has schemas."""
        return ""

    @abstractmethod
    def homes_of(self, name: str) -> list[str]:
        """The schemas that have a table of this name."""

    def check_other_outboxes(self, reader: str, position: str) -> None:
        """Raises if the same URL may have led a publisher to an outbox that nobody reads."""

    @abstractmethod
    def database_identity(self) -> object:
        """Something that is equal for two URLs which lead to the same database, whatever their schemas."""

    def identity(self) -> object:
        """Something that is equal for two URLs which lead to the same tables."""
        return self.database_identity()

    @abstractmethod
    def value(self, sql: str, column: Column, *, is_typed: bool) -> str:
        """How to select a column: for a field of a fixed type, or as the database has it."""

    @abstractmethod
    def folded(self, sql: str, column: Column) -> str:
        """SQL for the one spelling of all texts that the column's collation takes for equal."""

    @abstractmethod
    def parameter(self, number: int, column: Column, value: Any) -> tuple[str, Any]:
        """SQL for a value that was read from the column, and what to bind to it."""

    @abstractmethod
    def exactly(self, sql: str, column: Column) -> list[str]:
        """Terms that are all equal only for identical values."""

    @abstractmethod
    def matching(self, bound: BoundTable, keys: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
        """Conditions on `t`, with their parameters, that together select at least the rows with these keys."""

    @contextmanager
    def _transaction(self, *, writes: bool, is_patient: bool = True) -> Iterator[None]:
        try:
            self.begin(writes=writes, is_patient=is_patient)
            yield
            self.run("COMMIT")
        except BaseException as error:
            if isinstance(error, Exception) and self.is_in_transaction():
                with suppress(Unavailable, UsageError):
                    self.run("ROLLBACK")
            if self.is_in_transaction():
                self.close()
            raise

    def reading(self, *, is_patient: bool = True) -> AbstractContextManager[None]:
        """All that is read inside is of one instant. Keep it short, since in some databases writers wait."""
        return nullcontext() if self.is_in_transaction() else self._transaction(writes=False, is_patient=is_patient)

    def snapshot(self) -> AbstractContextManager[None]:
        """As `reading`, for any length of time."""
        return self.reading()

    def holds_up_writers(self) -> bool:
        """Whether they wait for as long as `reading` lasts."""
        return False

    def waits_for(self, other: "SqlReader") -> bool:
        """Whether it cannot have a transaction while the other has one."""
        return False

    def writing(self) -> AbstractContextManager[None]:
        return self._transaction(writes=True)

    def has_table(self, name: str) -> bool:
        """Whether the URL's schema has this table of Restante's own."""
        return self.home() in self.homes_of(name)

    def is_empty(self, rows: str) -> bool:
        return not self.run(f"SELECT 1 FROM {rows} LIMIT 1")

    def count(self, table: Table) -> int:
        return int(self.run(f"SELECT count(*) FROM {table.own_rows}")[0][0])

    @abstractmethod
    def estimate(self, table: Table) -> int:
        """About how many rows it has, without reading them."""

    def has_nulls(self, table: Table, columns: Sequence[str]) -> bool:
        tests = [f"{quote(name)} IS NULL" for name in columns if table.columns[name].nullable]
        return bool(tests) and not self.is_empty(f"{table.own_rows} WHERE {' OR '.join(tests)}")


def prefix_of(schema: str) -> str:
    return f"{quote(schema)}." if schema else ""
