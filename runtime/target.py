"""What a receiver needs of a database. Connectors implement it."""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from restante.topology.tables import TableMapping

Row = Sequence[Any]
ReceiptKey = tuple[str, str, int]  # the ledger, the receiver and the slot


class Fault(enum.Enum):
    OUTAGE = enum.auto()  # nobody's message is to blame
    CONFLICT = enum.auto()  # with another transaction; running again is enough
    REFERENCE = enum.auto()  # a foreign key
    UNIQUE = enum.auto()
    REFUSED = enum.auto()  # the row does not fit, and never will
    OTHER = enum.auto()


class UnfitValue(Exception):
    """A column cannot hold a value exactly."""


class Obstacle(NamedTuple):
    """A row that has to change before a message can be applied."""

    mapping: TableMapping
    key: Row
    reason: str


class Change(NamedTuple):
    """One row of several that are applied together."""

    mapping: TableMapping
    row: Row  # for a delete, the key
    is_delete: bool


class Target(Protocol):
    db: Any  # for handlers

    def begin(self, waiting: Callable[[], AbstractContextManager[Any]]) -> None:
        """Connects if need be. Waits for its turn inside `waiting()`, so as not to be taken for hung."""

    def begin_reading(self) -> None: ...
    def commit(self) -> None: ...
    def rollback(self) -> None:
        """Never raises, and may be called outside a transaction."""

    def savepoint(self) -> None: ...
    def release(self) -> None: ...
    def undo(self) -> None:
        """Goes back to the savepoint, and releases it."""

    def is_intact(self) -> bool:
        """Whether the transaction that `begin` started is still open."""

    def fault(self, error: BaseException) -> Fault:
        """An error that did not come from this target is OTHER."""

    def lock_receipt(self, key: ReceiptKey) -> tuple[int, bytes]:
        """Reads a receipt, after any transaction that may still be writing it has ended."""

    def write_receipt(self, key: ReceiptKey, serial: int, reports: bytes) -> None: ...
    def upsert(self, mapping: TableMapping, rows: list[Row], *, keep_order: bool) -> None: ...
    def delete(self, mapping: TableMapping, keys: list[Row]) -> None: ...
    def apply_together(self, changes: Sequence[Change]) -> None: ...
    def find(self, mapping: TableMapping, keys: Sequence[Row]) -> list[int]:
        """The positions of the keys that have a row."""

    def referrers(self, mapping: TableMapping, keys: Sequence[Row]) -> list[tuple[int, Obstacle]]:
        """For each key that a row of a mapped table refers to, its position and one such row."""

    def holder(self, mapping: TableMapping, row: Row) -> Obstacle | None:
        """Another row that has one of this row's unique values."""

    def close(self) -> None: ...
