"""Adds rows to the outbox in SQLite."""

import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from restante.connectors.sql.outbox.awaited import AwaitedConnection
from restante.connectors.sql.outbox.connections import Connection, Drivers
from restante.connectors.sql.outbox.tables import outbox_ddl
from restante.connectors.sql.outbox.writer import DriverErrors, OutboxRow, SqlOutboxWriter
from restante.runtime.ports.outbox import Taken
from restante.runtime.publishing.sql_outbox import OUTBOX


def ddl(prefix: str = "") -> list[str]:
    return outbox_ddl(prefix, serial_key="INTEGER PRIMARY KEY", bytes_type="BLOB")


def last_read(table: str, taken: Taken) -> str:
    """A query for the id of a round's last row, if that very row is still there."""
    match = "false"
    if taken:
        id_, nonce = taken[-1]
        match = f"id = {int(id_)} AND nonce = {int(nonce)}"
    return f"SELECT id FROM {table} WHERE {match}"


def _plain_cursor(db: sqlite3.Connection) -> sqlite3.Cursor:
    cursor = db.cursor()
    cursor.row_factory = None
    return cursor


def _adapt(db: object) -> Connection | None:
    return Connection(db, "qmark", _plain_cursor) if isinstance(db, sqlite3.Connection) else None


def _result_code(error: Exception) -> int | None:
    """SQLAlchemy keeps the driver's error in `orig`."""
    return getattr(getattr(error, "orig", None) or error, "sqlite_errorcode", None)


def _is_same_file(one: str, other: str) -> bool:
    """A database that is in memory, as Django's is in a test, has the empty name."""
    return one == other or (os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other))


class SqliteOutboxWriter(SqlOutboxWriter):
    drivers = Drivers("sqlite3", {"sqlite"}, _adapt)
    begin = ("PRAGMA synchronous = EXTRA", "BEGIN IMMEDIATE")

    def prefix(self) -> str:
        return "main."

    async def insert(self, db: AwaitedConnection, row: OutboxRow) -> bool:
        # Nothing is read before the insert: a transaction that has read cannot wait for the lock to write.
        _, _, file = (await db.rows("PRAGMA database_list"))[0]
        if not _is_same_file(file, self.database.location):
            return False
        insert = f"INSERT INTO {self.prefix()}{OUTBOX} (nonce, reader, body) VALUES (?, ?, ?)"
        try:
            await db.run(insert, row)
        except Exception as error:
            if _result_code(error) != sqlite3.SQLITE_ERROR:
                raise
            for statement in ddl(self.prefix()):
                await db.run(statement)
            await db.run(insert, row)
        return True

    def has_table(self, db: Connection) -> bool:
        return bool(db.rows(f"SELECT 1 FROM sqlite_master WHERE name = '{OUTBOX}'"))

    def untaken(self, taken: Callable[[], Taken]) -> str:
        return f"id > coalesce(({last_read(self.prefix() + OUTBOX, taken())}), 0)"

    def connect(self, seconds: int) -> sqlite3.Connection:
        uri = f"{Path(self.database.location).as_uri()}?mode=rw"
        return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=seconds)

    def driver_errors(self) -> DriverErrors:
        return DriverErrors(sqlite3.Error, sqlite3.OperationalError)

    def is_commit_refused(self, error: Exception) -> bool:
        return _result_code(error) == sqlite3.SQLITE_BUSY  # a reader was in the way
