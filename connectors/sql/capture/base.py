"""What every kind of capture offers. Its log gives only the keys of changed rows; the feed reads the rows themselves.

A capture never fails a write, whatever has become of its table or of the log. Where it cannot say which row has
changed, it says that the table has. Where it cannot even do that, the table's version shows it afterwards.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.change_log import ChangeLog
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import OWN_PREFIX, Table, Version, tag
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import Row
from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS
from restante.topology.tables import CaptureKind

ROWS_A_ROUND = 1024
ROWS_A_PAGE = 8192  # of `take_all`
LABEL_LENGTH = 10
# A log entry has its table's label, followed by one of these marks, or by none for an update.
ANY_ROW = "!"  # the table has to be compared
REPAIR = "?"  # an operator asks for that
ADDED, REMOVED = "+", "-"  # a key has come, or gone; a database need not log REMOVED
BY_ROWID = ADDED + "#"  # a row has come, and is known by the database's row id instead of its key
KEYED = ("", ADDED, REMOVED, BY_ROWID)  # the marks of entries that name a row
ARRIVED = (ADDED, BY_ROWID)  # those that name a new one


def log_name(owner: str) -> str:
    return f"{OWN_PREFIX}changes_{tag(owner)}"


def label_of(bound: BoundTable) -> str:
    """Names a table's triggers, and its rows in the log."""
    return tag(bound.table.name, bound.key)


class StreamMark(Struct, frozen=True, array_like=True):
    """A spot in a server's own log."""

    lsn: int = 0  # all that was committed before it has been read; 0 stands for wherever the stream begins
    commit: int = 0  # where the last transaction that was read has its commit
    time: int = 0  # of that commit, which tells it from another in the same spot of a restored server
    changes: int | None = None  # how many of its changes have been read, unless all


class LogPosition(Struct):
    """How far a log has been read."""

    serial: int | None = None  # of the last round, in a log whose rows are deleted
    taken: list[Any] = []  # that round's rows
    last: tuple[int, int | None] | None = None  # the id and nonce of the last row read, in a log whose rows stay
    stream: str = ""  # in a server's own log: names the stream, and changes when that is made anew
    mark: StreamMark = StreamMark()
    owed: list[str] = []  # labels of locked tables, whose entries before the mark have yet to be read


class Entry(NamedTuple):
    id: int
    nonce: int
    label: str
    keys: Sequence[Any] = ()  # if one entry stands for many rows; only its own capture can read them

    @property
    def rows(self) -> int:
        return len(self.keys) or 1


def by_class(entries: Sequence[Entry], classes: Mapping[str, str]) -> dict[str, list[Entry]]:
    """`classes` has the class of each label. Entries of other tables are left out."""
    found = defaultdict(list)
    for entry in entries:
        found[classes.get(entry.label[:LABEL_LENGTH])].append(entry)
    return {name: own for name, own in found.items() if name}


class LogBatch(NamedTuple):
    entries: list[Entry]
    has_gap: bool = False  # rows before these are gone unread
    has_more: bool = False  # `take` has stopped short of the log's end
    may_repeat: bool = False  # `take_all` may give a change that it has given before, although that was passed


class TriggerStep(NamedTuple):
    """Statements towards installing or removing triggers, which lock at most one table or partition."""

    table: str
    statements: list[str]
    is_needed: bool = True  # the table's changes may go unseen until it is taken


class Capture(ABC):
    """One reader's triggers and log in a database, or its stream of the server's log. Others have their own."""

    kind: str = CaptureKind.TRIGGERS
    log_class = ChangeLog
    can_skip = False  # it can leave a locked table's entries in the log, and read them later

    def __init__(self, reader: SqlReader, name: str) -> None:
        self.reader = reader
        self.name = name
        self.schema = ""
        self.log = self.log_class(reader, "", name, name)

    @staticmethod
    @abstractmethod
    def names(reader: SqlReader) -> list[str]:
        """The name of every log that the database has, or has triggers for."""

    def check(self, tables: Sequence[Table]) -> None:
        """Raises UsageError if the kind that was asked for cannot be installed. It changes nothing."""

    def follow(self, bounds: Sequence[BoundTable]) -> dict[str, str]:
        """Says which tables are wanted. Returns why some cannot be captured, by their names."""
        return {}

    def state(self) -> object:
        """Something that changes when the capture needs mending although `reader.tables()` stays the same."""
        return None

    def description(self) -> str:
        """Once it has been told what to follow: which kind it is, and why."""
        return "Capturing changes with triggers."

    def warnings(self) -> list[str]:
        """After `install`: what the server's administrator should know."""
        return []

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
        """Finds the log, or makes it."""

    @abstractmethod
    def versions(self, bounds: Sequence[BoundTable]) -> dict[str, Version]:
        """A version for each table. It changes with anything that may have changed rows and logged nothing."""

    @abstractmethod
    def start(self, position: LogPosition) -> None:
        """Called before the first batch of a run is read."""

    @abstractmethod
    def has_news(self, position: LogPosition) -> bool: ...

    @abstractmethod
    def take(self, position: LogPosition, skipping: Collection[str]) -> LogBatch:
        """Reads the next batch, inside `reading`. If it `can_skip`, entries with those labels stay for later."""

    @abstractmethod
    def take_all(self, position: LogPosition) -> Iterator[LogBatch]:
        """Inside `reading`: each change after the position that the transaction sees, once, and none that it does not.

        It yields at least every second, if only an empty batch. Unless `pass_all` follows, the next read of either kind
        begins at the position again.
        """

    @abstractmethod
    def pass_all(self, position: LogPosition) -> Iterator[None]:
        """Advances the position past all that `take_all` has given. At each yield it is stored and confirmed."""

    def key_query(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> str:
        """If the database can: a query with no parameters for what `changed_keys` gives, in the key's own types."""
        return ""

    @abstractmethod
    def changed_keys(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> list[Row]:
        """The keys in those of the table's entries that have these marks. Call it in the transaction of `take`."""

    @abstractmethod
    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None: ...

    def confirm(self, position: LogPosition) -> None:
        """Called when the position has been stored, so that the log may forget what was read."""

    def skip_idle(self, position: LogPosition) -> bool:
        """Advances the position over a stretch that has nothing for this reader. Returns whether it has moved."""
        return False

    def poll_exactly(self) -> None:
        """From now on `has_news` knows of each commit at once, although that costs a query."""

    def watched(self) -> list[int]:
        """Descriptors that become readable when `has_news` is worth asking. Stop watching them until it is asked."""
        return []

    def retained_bytes(self) -> int | None:
        """How much of the server's own log is kept for this reader."""
        return None

    def problems(self) -> list[str]:
        return []

    def close(self) -> None:
        """Lets go of all but the reader's connection, as before a pause. The next read begins at the position."""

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
        self.log = self.log_class(self.reader, self.schema, self.name, self.name)
        return self.schema in homes

    def install(self, bounds: Sequence[BoundTable]) -> None:
        self.provide_log()
        with self.reader.reading():
            steps = self.steps(bounds)
        self.apply(steps)

    def _has_positions(self) -> bool:
        return self.schema in self.reader.homes_of(POSITIONS)

    def tokens(self) -> dict[str, int]:
        """A random number for each label. Release 0.1 drew a new one whenever a table's triggers had been missing."""
        query = f"SELECT name, value FROM {self.log.positions} WHERE substr(name, 1, $1) = $2"
        rows = self.reader.run(query, [len(self.name) + 1, f"{self.name}/"]) if self._has_positions() else []
        return {name.partition("/")[2]: value for name, value in rows}

    def voiding(self, label: str) -> str:
        """SQL for a table that has been without its triggers, which deletes its token. The label % means all."""
        return f"DELETE FROM {self.log.positions} WHERE name LIKE '{self.name}/{label}'"

    def uninstall(self) -> list[str]:
        """Returns what it has removed."""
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
        return ["the capture triggers and their log"] * bool(has_log or steps)
