"""Opens SQLite files: never creating one by accident, and always with foreign keys on."""

import sqlite3
from pathlib import Path
from typing import Literal, TypeVar

from restante.connectors.sql.schema import RECEIPTS
from restante.topology.databases import Database

BUSY_SECONDS = 2.0
VARIABLES = 999  # in one statement; every build allows that many
OUTAGES = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_NOMEM),
}
UNUSABLE = {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT}
RECEIPTS_DDL = (
    f"CREATE TABLE IF NOT EXISTS {RECEIPTS} (ledger TEXT NOT NULL, receiver TEXT NOT NULL, slot INT NOT NULL,"
    " serial INT NOT NULL, reports BLOB NOT NULL, PRIMARY KEY (ledger, receiver, slot)) WITHOUT ROWID"
)
# A rollback journal commits by being deleted, and only EXTRA syncs that. Under WAL it is the same as FULL.
DURABLE = ("synchronous = EXTRA",)
C = TypeVar("C", bound=sqlite3.Connection)


def uri_of(database: Database, mode: str) -> str:
    return f"{Path(database.location).as_uri()}?mode={mode}"


def connect(
    database: Database,
    mode: Literal["ro", "rw", "rwc"],
    factory: type[C],
    *settings: str,
    patience: float = BUSY_SECONDS,
) -> C:
    connection = sqlite3.connect(
        uri_of(database, mode),
        uri=True,
        timeout=patience,
        isolation_level=None,
        cached_statements=512,
        factory=factory,
    )
    try:
        for setting in ("foreign_keys = ON", *DURABLE, "cache_size = -24000", *settings):
            sqlite3.Cursor(connection).execute(f"PRAGMA {setting}")
    except BaseException as error:
        sqlite3.Connection.close(connection)
        if mode != "ro" or getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_READONLY_ROLLBACK:
            raise
        # A writer was killed in a transaction, and only a connection that may write can roll its journal back.
        connect(database, "rw", sqlite3.Connection).close()
        return connect(database, mode, factory, *settings, patience=patience)
    return connection


def code_of(error: BaseException) -> int:
    """The primary result code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
