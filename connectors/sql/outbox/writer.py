"""Adds rows to the SQL outbox: in the caller's transaction, or for a call without `db=` in one of its own.

A row lands in the very table that the cluster reads, or the call is refused. So the table is always named in full, and
every write checks which database its connection is on.
"""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, Protocol, TypeVar

from restante.connectors.sql.outbox.awaited import AwaitedConnection, Immediate, async_connection_of, finish
from restante.connectors.sql.outbox.connections import Connection, Drivers, connection_of
from restante.runtime.ports.outbox import OutboxTransaction, RowId, Taken, Unreachable
from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS, ROWS_A_ROUND
from restante.topology.databases import Database
from restante.topology.errors import CommitInDoubt, UsageError

T = TypeVar("T")
CONNECT_SECONDS = 5
_IDS_A_STATEMENT = 400


class OutboxRow(NamedTuple):
    nonce: int
    reader: str
    body: bytes


class OwnConnection(Protocol):
    def close(self) -> None: ...


class DriverErrors(NamedTuple):
    """The exception classes that DB-API asks of every driver."""

    error: type[Exception]
    operational: type[Exception]


class SqlOutboxWriter(ABC):
    """Implements the port `OutboxWriter`. Each database fills in the abstract methods."""

    drivers: Drivers
    begin: Sequence[str]  # the statements that begin a transaction whose commit waits for the disk

    def __init__(self, database: Database, reader: str) -> None:
        self.database = database
        self.reader = reader
        self.is_used = False
        self._has_table = False
        self._kept = threading.local()

    @abstractmethod
    def prefix(self) -> str:
        """What qualifies the names of the outbox's tables, with its dot."""

    @abstractmethod
    async def insert(self, db: AwaitedConnection, row: OutboxRow) -> bool:
        """Returns False, and writes nothing, if `db` is connected to another database.

        It creates the tables if they are missing. A rollback may take them away again, so it never counts on them.
        """

    @abstractmethod
    def has_table(self, db: Connection) -> bool:
        """Whether the outbox has been created."""

    @abstractmethod
    def connect(self, seconds: int) -> OwnConnection:
        """A new connection in autocommit mode."""

    @abstractmethod
    def driver_errors(self) -> DriverErrors:
        """Those of the driver that `connect` uses. Raises UsageError if it is not installed."""

    def adapt_async(self, db: object) -> AwaitedConnection | None:
        """None for anything but a connection of one of the database's async drivers."""
        return None

    def untaken(self, taken: Callable[[], Taken]) -> str:
        """SQL that leaves out the rows of earlier rounds, for a database in which those are not deleted at once."""
        return "true"

    def is_commit_refused(self, error: Exception) -> bool:
        """Whether a COMMIT that raised this has surely written nothing."""
        return False

    def insert_new_names(self, db: Connection, names: Sequence[str], nonce: int) -> list[str]:
        """Adds to the table of positions those names that it lacks, and returns them."""
        table = db.escaped(self.prefix() + POSITIONS)
        values = ", ".join(f"({placeholder}, {nonce})" for placeholder in db.placeholders(len(names)))
        insert = f"INSERT INTO {table} VALUES {values} ON CONFLICT DO NOTHING RETURNING name"
        return [name for (name,) in db.rows(insert, names)]

    def write(self, db: object, nonce: int, body: bytes) -> None:
        finish(self._write(Immediate(self._adapted(db)), nonce, body))

    async def write_async(self, db: object, nonce: int, body: bytes) -> None:
        await self._write(await async_connection_of(db, self.database, self.drivers, self.adapt_async), nonce, body)

    async def _write(self, db: AwaitedConnection, nonce: int, body: bytes) -> None:
        self.is_used = True
        if not await self.insert(db, OutboxRow(nonce, self.reader, body)):
            raise UsageError(
                f"db= is connected to another database than {self.database}, where nobody would read the message; "
                "give a connection to that one, on the same server."
            )

    @contextmanager
    def transaction(self) -> Iterator[OutboxTransaction]:
        """Each has a new connection, so that threads, forks and restarts of the server need no care."""
        with self._naming_errors(), closing(self.connect(CONNECT_SECONDS)) as own:
            db = self._adapted(own)
            for statement in self.begin:
                db.run(statement)
            yield _Transaction(self, own, db)
            try:
                db.run("COMMIT")
            except self.driver_errors().error as error:
                if self.is_commit_refused(error):
                    raise
                raise CommitInDoubt(
                    f"{self.database} failed during a commit: {error}. It may stand or not, so publish those messages "
                    "again only with their ids."
                ) from None

    def newest_rows(self, last: int, taken: Callable[[], Taken]) -> list[RowId]:
        def select(db: Connection) -> list[RowId]:
            table, (reader, id_) = db.escaped(self.prefix() + OUTBOX), db.placeholders(2)
            if not (self._has_table or self.has_table(db)):
                return []
            self._has_table = self.is_used = True
            waiting = f"reader = {reader} AND id <= {id_} AND {self.untaken(taken)}"
            query = f"SELECT id, nonce FROM {table} WHERE {waiting} ORDER BY id DESC LIMIT {ROWS_A_ROUND + 1}"
            return list(map(RowId._make, db.rows(query, [self.reader, last])))

        with self._naming_errors():
            return self._read(select)

    def _read(self, query: Callable[[Connection], T]) -> T:
        """Every call without `db=` reads, so each thread keeps its connection to a server. A file is cheap to open."""
        if self.database.is_file:
            with closing(self.connect(CONNECT_SECONDS)) as own:
                return query(self._adapted(own))
        kept: _Kept | None = getattr(self._kept, "connection", None)
        if kept and kept.process == os.getpid():
            try:
                return query(self._adapted(kept.own))
            except self.driver_errors().operational:  # the server may have been restarted
                pass
        self._kept.connection = kept = _Kept(self.connect(CONNECT_SECONDS))
        return query(self._adapted(kept.own))

    def _adapted(self, db: object) -> Connection:
        return connection_of(db, self.database, self.drivers)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        errors = self.driver_errors()
        try:
            yield
        except errors.error as error:
            raise Unreachable(" ".join(str(error).split())) from None


class _Transaction(NamedTuple):
    writer: SqlOutboxWriter
    own: OwnConnection
    db: Connection

    def write(self, nonce: int, body: bytes) -> None:
        self.writer.write(self.own, nonce, body)

    def note_ids(self, names: Sequence[str], nonce: int) -> set[str]:
        pages = (names[start : start + _IDS_A_STATEMENT] for start in range(0, len(names), _IDS_A_STATEMENT))
        return {name for page in pages for name in self.writer.insert_new_names(self.db, page, nonce)}


class _Kept:
    """A connection that is closed when its thread ends, or its writer goes."""

    def __init__(self, own: OwnConnection) -> None:
        self.own = own
        self.process = os.getpid()
        weakref.finalize(self, _close, own, self.process)


def _close(own: OwnConnection, process: int) -> None:
    if process == os.getpid():  # a fork shares the socket with its parent
        own.close()
