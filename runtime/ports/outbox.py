"""What a publisher needs of its source's database: adding rows to the SQL outbox. Connectors implement it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from restante.topology.databases import BaseDialect, Database, load_dialect
from restante.topology.errors import StoreError

Taken = Sequence[Sequence[int]]
"""The id and the nonce of each row of a log that a cluster has stored, as its cursor keeps them."""


class RowId(NamedTuple):
    id: int
    nonce: int  # random, because a restored database gives the same ids to other rows


class Unreachable(StoreError):
    """The publisher's own connection failed. The text is the driver's."""


class OutboxTransaction(Protocol):
    def write(self, nonce: int, body: bytes) -> None: ...

    def note_ids(self, names: Sequence[str], nonce: int) -> set[str]:
        """Records that the row with this nonce holds these message ids. Returns those that no other row holds."""


class OutboxWriter(Protocol):
    database: Database
    reader: str  # names the source whose cluster is to take the rows
    is_used: bool  # it has written to the outbox, or has found the table

    def write(self, db: object, nonce: int, body: bytes) -> None:
        """Adds a row in the transaction of a user's `db=`. Raises UsageError for anything that is not a connection
        to this very database."""

    async def write_async(self, db: object, nonce: int, body: bytes) -> None:
        """The same for an async connection. It never blocks the event loop."""

    def transaction(self) -> AbstractContextManager[OutboxTransaction]:
        """On a connection of its own, and on disk when the block ends. Raises Unreachable or CommitInDoubt."""

    def newest_rows(self, last: int, taken: Callable[[], Taken]) -> list[RowId]:
        """More rows than a cluster takes at once, from the id `last` downwards. Raises Unreachable.

        Of the rows that the cluster has taken, only those that `taken` gives may be among them.
        """


class OutboxDialect(BaseDialect):
    """The part of a dialect that a publisher needs."""

    @abstractmethod
    def outbox_writer(self, database: Database, reader: str) -> OutboxWriter:
        """It does not connect, and needs no driver but that of the user's connection."""


def open_outbox(database: Database, reader: str) -> OutboxWriter:
    dialect = load_dialect(database.dialect)
    assert isinstance(dialect, OutboxDialect)
    return dialect.outbox_writer(database, reader)
