"""What a receiver needs of a database. Connectors implement it."""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, NamedTuple, Protocol

from restante.topology.tables import TableMapping

Row = Sequence[Any]
Callback = Callable[[], object]
ReceiptKey = tuple[str, str, int]  # the ledger, the receiver and the worker's index


class Fault(enum.Enum):
    OUTAGE = enum.auto()  # nobody's message is to blame
    CONFLICT = enum.auto()  # with another transaction; running again is enough
    LOCKED = enum.auto()  # another transaction held a lock for longer than this one would wait
    REFERENCE = enum.auto()  # a foreign key
    UNIQUE = enum.auto()
    REFUSED = enum.auto()  # the row does not fit, and never will
    OTHER = enum.auto()


class UnfitValue(Exception):
    """A column cannot hold a value exactly."""


class WrongParent(Exception):
    """A row refers to a value that another row than its parent still has, and would be taken for that one's."""


class KeyClash(Exception):
    """The target has a row under a key that it takes for this one's, and the source does not."""


class AbsentParent(NamedTuple):
    table: str
    columns: Sequence[str]
    values: Row


class Obstacle(NamedTuple):
    """A row that has to change before a message can be applied."""

    mapping: TableMapping
    key: Row
    reason: str
    columns: Sequence[str] = ()  # of the unique value that it holds


class Change(NamedTuple):
    """One row of several that are applied together."""

    mapping: TableMapping
    row: Row  # for a delete, the key


class Target(Protocol):
    db: Any  # for handlers
    has_dear_savepoints: bool  # a savepoint costs so much that it is worth avoiding

    def begin(self, waiting: Callable[[], AbstractContextManager[Any]]) -> None:
        """Connects if need be. Waits for other writers inside `waiting()`, so as not to be taken for hung."""

    def begin_reading(self) -> None: ...
    def commit(self) -> None: ...
    def rollback(self) -> None:
        """Never raises, and may be called outside a transaction."""

    def savepoint(self) -> None: ...
    def release(self) -> None:
        """Keeps a call's writes. What it has set on the connection reaches no later statement."""

    def undo(self) -> None:
        """Goes back to the savepoint, and releases it."""

    def is_intact(self) -> bool:
        """Whether the transaction that `begin` started is still open."""

    def is_full(self) -> bool:
        """Whether the transaction should take no more calls."""

    def limit_waits(self, seconds: float) -> None:
        """How long the later calls of this transaction, and its commit, wait for a lock."""

    def is_table_locked(self) -> bool:
        """Whether the last LOCKED was for a whole table, as far as that can be told."""

    def locked(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> list[int]:
        """The positions of the keys whose rows another transaction has locked. It does not wait."""

    def fault(self, error: BaseException) -> Fault:
        """An error that did not come from this target is OTHER."""

    def lock_receipt(self, key: ReceiptKey) -> tuple[int, bytes]:
        """Reads a receipt, after any transaction that may still be writing it has ended."""

    def read_receipts(self, ledger: str, receiver: str) -> dict[int, tuple[int, bytes]]:
        """Every worker's receipt by its index, as last committed, without waiting for any."""

    def write_receipt(self, key: ReceiptKey, serial: int, reports: bytes) -> None: ...
    def upsert(self, mapping: TableMapping, rows: list[Row], *, keep_order: bool) -> None: ...
    def delete(self, mapping: TableMapping, keys: list[Row]) -> None: ...
    def upsert_together(self, changes: Sequence[Change]) -> None:
        """Foreign keys are checked when all are written."""

    def delete_together(self, changes: Sequence[Change]) -> None:
        """Deletes rows that refer to each other. `upsert_together` must come first, even with no rows."""

    def find(self, mapping: TableMapping, keys: Sequence[Row]) -> list[int]:
        """The positions of the keys that have a row."""

    def versions(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> dict[int, Any]:
        """By the position of each key, what its row has in the version column: a number or text, and never NULL.

        If another transaction writes a newer version after this, no `upsert` or `delete` of this one undoes that.
        """

    def has_triggers(self, mapping: TableMapping) -> bool: ...
    def referrers(self, mapping: TableMapping, keys: Sequence[Row], most: int) -> list[tuple[int, Obstacle]]:
        """Rows of mapped tables that refer to these, each after the position of the key.

        No other transaction can add one through a foreign key until this one ends.
        """

    def children(
        self, mapping: TableMapping, parent: str, keys: Sequence[Row], most: int
    ) -> list[tuple[int, Obstacle]]:
        """As `referrers`, for objects of a class with no table: this table's rows that name them in `parents=`."""

    def unmapped_referrers(self, mapping: TableMapping, keys: Sequence[Row], *, to_delete: bool) -> dict[int, str]:
        """By the position of each key, a table with no mapping in which a foreign key refers to that row."""

    def absent_parents(self, mapping: TableMapping, row: Row) -> list[AbsentParent]:
        """The rows that this one refers to in tables with no mapping, and that are not there."""

    def holders(self, mapping: TableMapping, row: Row) -> list[Obstacle]:
        """Other rows that have one of this row's unique values."""

    def vacate(self, holder: Obstacle) -> bool:
        """Gives a row that is about to change or go a passing value instead of its unique one, if that is safe.

        Rows that refer to the value still have it after the `upsert_together` that follows. Returns whether it was.
        """

    def is_referred_to_by_value(self, mapping: TableMapping) -> bool:
        """Whether a foreign key names other columns of the table than its key."""

    def session(self) -> Any:
        """A SQLAlchemy session on the open transaction."""

    def wrapped(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """A plain handler or `exists`, with what has to surround each of its calls here."""

    def async_db(self) -> AbstractAsyncContextManager[Any]:
        """`db` for one call of an `async def` function, if the database has an async driver."""

    def async_session(self, db: Any) -> Any:
        """An async SQLAlchemy session on what `async_db` gave."""

    def take_callbacks(self) -> Sequence[Callback]:
        """After a commit: what its calls have asked to have run then."""

    def close(self) -> None: ...
