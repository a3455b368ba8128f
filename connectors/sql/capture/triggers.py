"""Capture triggers. They log only the keys of changed rows; the feed reads the rows as they are by then.

A trigger never fails, whatever has become of its table or of the log. Where it cannot say which row has changed, it
says that the table has. Where it cannot even do that, the table's version shows it afterwards.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.change_log import ChangeLog
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import OWN_PREFIX, Table, Version, tag
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import Row
from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS

ROWS_A_ROUND = 1024
LABEL_LENGTH = 10
# What may follow a table's label in the log.
ANY_ROW = "!"  # the table has to be compared
REPAIR = "?"  # an operator asks for that
ADDED, REMOVED = "+", "-"  # a key has come, or gone; PostgreSQL says only the first
BY_ROWID = ADDED + "#"  # SQLite: in place of its key
KEYED, ARRIVED = ("", ADDED, REMOVED, BY_ROWID), (ADDED, BY_ROWID)


def log_name(owner: str) -> str:
    return f"{OWN_PREFIX}changes_{tag(owner)}"


def label_of(bound: BoundTable) -> str:
    """Names a table's triggers, and its rows in the log."""
    return tag(bound.table.name, bound.key)


class LogPosition(Struct):
    """How far a log has been read."""

    serial: int | None = None  # of the last round, in a log whose rows are deleted
    taken: list[Any] = []  # that round's rows
    last: tuple[int, int | None] | None = None  # the id and nonce of the last row read, in a log whose rows stay


class Entry(NamedTuple):
    id: int
    nonce: int
    label: str


class LogBatch(NamedTuple):
    entries: list[Entry]
    has_gap: bool = False  # rows before these are gone unread


class TriggerStep(NamedTuple):
    """Locks at most one table or partition."""

    table: str
    statements: list[str]
    is_needed: bool = True  # the table's changes may go unseen until it is taken


class Capture(ABC):
    """One reader's triggers and log in a database. Other readers have their own."""

    can_skip = False  # a table's rows, and read them later

    def __init__(self, reader: SqlReader, name: str) -> None:
        self.reader = reader
        self.name = name
        self.schema = ""
        self.log = ChangeLog(reader, "", name, name)

    @staticmethod
    @abstractmethod
    def names(reader: SqlReader) -> list[str]:
        """Of every reader's log that the database has, or has triggers for."""

    @abstractmethod
    def steps(self, bounds: Sequence[BoundTable]) -> list[TriggerStep]:
        """What is left to do until exactly these tables have triggers. What is outdated goes last, so that no change
        falls between it and the new."""

    @abstractmethod
    def apply(self, steps: Sequence[TriggerStep]) -> None:
        """Waits for tables that are in use."""

    def try_to_apply(self, steps: Sequence[TriggerStep]) -> dict[str, str]:
        """Returns why a table's steps could not be taken."""
        self.apply(steps)
        return {}

    def write(self, statements: Sequence[str]) -> None:
        with self.reader.writing():
            for statement in statements:
                self.reader.run(statement)

    @abstractmethod
    def provide_log(self) -> None:
        """Finds it, or makes it."""

    @abstractmethod
    def versions(self, bounds: Sequence[BoundTable]) -> dict[str, Version]:
        """By table. They change with anything that may have changed rows and logged nothing."""

    @abstractmethod
    def start(self, position: LogPosition) -> None:
        """Before the first round of a run."""

    @abstractmethod
    def has_news(self, position: LogPosition) -> bool: ...

    @abstractmethod
    def take(self, position: LogPosition, skipping: Collection[str]) -> LogBatch:
        """Inside `reading`. Rows with those labels stay for a later round, if it `can_skip`."""

    @abstractmethod
    def changed_keys(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> list[Row]:
        """In the same transaction, for those of the table's entries that have these marks."""

    @abstractmethod
    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None: ...

    def confirm(self, position: LogPosition) -> None:
        """When the place has been stored."""

    @abstractmethod
    def is_read_up_to(self, position: LogPosition, id_: int) -> bool: ...

    def has_left(self, table: Table) -> bool:
        """Whether the table has none of these triggers, in a database where only that shows it to be another one."""
        return False

    def unlogged_count(self, bound: BoundTable, position: LogPosition) -> int | None:
        """If rows can leave the table with no trigger firing: how many it has, less those that are yet to be read."""
        return None

    def unlogged_writes(self) -> object:
        """If a write can pass the triggers and leave no trace: something that changes with every write."""
        return None

    @abstractmethod
    def note(self, label: str) -> None:
        """Adds a row with no key."""

    def last_id(self) -> int:
        return int(self.reader.run(f"SELECT coalesce(max(id), 0) FROM {self.log.table}")[0][0])

    def find_log(self) -> bool:
        """Returns whether there is one. A sync of all schemas finds it in one that has been renamed."""
        home, homes = self.reader.home(), self.reader.homes_of(self.name)
        self.schema = homes[0] if homes and home not in homes and self.reader.database.all_schemas else home
        self.log = ChangeLog(self.reader, self.schema, self.name, self.name)
        return self.schema in homes

    def install(self, bounds: Sequence[BoundTable]) -> None:
        self.provide_log()
        with self.reader.reading():
            steps = self.steps(bounds)
        self.apply(steps)

    def _has_positions(self) -> bool:
        return self.schema in self.reader.homes_of(POSITIONS)

    def tokens(self) -> dict[str, int]:
        """By label. Release 0.1 drew a new one whenever a table's triggers had been missing."""
        query = f"SELECT name, value FROM {self.log.positions} WHERE substr(name, 1, $1) = $2"
        rows = self.reader.run(query, [len(self.name) + 1, f"{self.name}/"]) if self._has_positions() else []
        return {name.partition("/")[2]: value for name, value in rows}

    def voiding(self, label: str) -> str:
        """SQL for a table that has been without its triggers, so that its token vouches for nothing. % is any."""
        return f"DELETE FROM {self.log.positions} WHERE name LIKE '{self.name}/{label}'"

    def uninstall(self) -> bool:
        """Returns whether there was anything to remove."""
        reader, has_log = self.reader, self.find_log()
        self.apply(steps := self.steps([]))
        drops = [f"DROP TABLE {self.log.table}"] * has_log
        if self._has_positions():
            positions, is_own = self.log.positions, f"substr(name, 1, {len(self.name)}) = '{self.name}'"
            others = {OUTBOX, *self.names(reader)} - {self.name}
            is_shared = any(self.schema in reader.homes_of(name) for name in others)
            is_shared = is_shared or not reader.is_empty(f"{positions} WHERE NOT {is_own}")
            drops.append(f"DELETE FROM {positions} WHERE {is_own}")  # a subscriber hears of that, and of no DROP
            if not is_shared:
                drops.append(f"DROP TABLE {positions}")
        if drops:
            self.write(drops)
        return bool(has_log or steps)
