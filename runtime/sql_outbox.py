"""The outbox table in a source's own database, where a message commits or rolls back with the business data."""

import secrets
import sqlite3
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from restante.runtime.drafts import Draft
from restante.runtime.frames import Key
from restante.runtime.packing import pack, unpack
from restante.topology.databases import POSTGRES, SQLITE, Database, quote
from restante.topology.errors import UsageError, brief

OUTBOX, POSITIONS = "restante_outbox", "restante_positions"
CHANNEL = "restante"
FORMAT = 1
_TYPES = {
    SQLITE: ("INTEGER PRIMARY KEY", "BLOB"),
    POSTGRES: ("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "bytea"),
}


def positions_ddl(prefix: str = "") -> str:
    return f"CREATE TABLE IF NOT EXISTS {prefix}{POSITIONS} (name text PRIMARY KEY, value bigint NOT NULL)"


def ddl(database: Database) -> list[str]:
    serial, blob = _TYPES[database.dialect]
    columns = f"id {serial}, nonce bigint NOT NULL, reader text NOT NULL, body {blob} NOT NULL"
    return [f"CREATE TABLE IF NOT EXISTS {_prefix(database)}{OUTBOX} ({columns})", positions_ddl(_prefix(database))]


def _prefix(database: Database) -> str:
    return f"{quote(database.schema)}." if database.schema else ""


def reader_name(topology: str, source: str) -> str:
    return f"{topology}/{source}"


def encode(drafts: Sequence[Draft], registered: Sequence[tuple[str, Sequence[Key]]]) -> bytes:
    """Every message gets an id, so that a row that comes back with a restored database is known for a duplicate."""
    uid = time.time_ns().to_bytes(8) + secrets.token_bytes(8)  # ascending ids are cheap to remember
    parts = [
        draft._replace(ids=draft.ids or [uid + at.to_bytes(4) for at in draft.positions]).stored() for draft in drafts
    ]
    return pack((FORMAT, parts, registered))


def decode(body: bytes) -> tuple[list[Draft], list[tuple[str, Sequence[Key]]]]:
    version, parts, registered = unpack(body)
    if version != FORMAT:
        raise UsageError(f"A row of {OUTBOX} has format {version}, and this release reads {FORMAT}; upgrade Restante.")
    return [Draft.restored(*part) for part in parts], list(registered)


class OutboxWriter:
    def __init__(self, database: Database, reader: str) -> None:
        self._database = database
        self._reader = reader
        self._table = _prefix(database) + OUTBOX
        self._is_there = self._has_created = False

    def write(self, db: Any, body: bytes) -> None:
        """`db` is a DB-API connection, or a SQLAlchemy connection or session. It is not committed."""
        if hasattr(db, "get_bind"):
            db = db.connection()
        if (dialect := _dialect_of(db)) != self._database.dialect:
            raise UsageError(
                f"db= is {brief(type(db).__name__)}; give an open connection or session on {self._database}."
            )
        if not self._is_there:
            self._prepare(db)
        row = (secrets.randbits(63), self._reader, body)
        insert = f"INSERT INTO {self._table.replace('%', '%%')} (nonce, reader, body)"
        if dialect == SQLITE:
            _execute(db, f"{insert} VALUES (?, ?, ?)", row)
        else:
            _execute(db, f"WITH added AS ({insert} VALUES (%s, %s, %s)) SELECT pg_notify('{CHANNEL}', '')", row)

    def _prepare(self, db: Any) -> None:
        """Creates the table in the caller's transaction, unless a migration has. A rollback may take it away again."""
        elsewhere = UsageError(f"db= is connected to another database than {self._database}, where nobody reads it.")
        if self._database.dialect == SQLITE:
            files = _execute(db, "SELECT file FROM pragma_database_list WHERE name = 'main'")
            if not files or not self._database.is_at(files[0][0]):
                raise elsewhere
            found = _execute(db, "SELECT 1 FROM sqlite_master WHERE name = ?", (OUTBOX,))
        else:
            ((current,),) = _execute(db, "SELECT current_database()")
            if unquote(urlsplit(self._database.shown).path[1:]) not in ("", current):
                raise elsewhere
            found = _execute(db, "SELECT 1 WHERE to_regclass(%s) IS NOT NULL", (self._table,))
            if not found:
                _execute(db, f"SELECT pg_advisory_xact_lock(hashtext('{OUTBOX}'))")
        for statement in () if found else ddl(self._database):
            _execute(db, statement)
        self._has_created |= not found
        self._is_there = not self._has_created


def _dialect_of(db: Any) -> str | None:
    if hasattr(db, "exec_driver_sql"):
        return str(db.dialect.name)
    if isinstance(db, sqlite3.Connection):
        return SQLITE
    return POSTGRES if hasattr(db, "cursor") else None


def _execute(db: Any, sql: str, parameters: Sequence[Any] | None = None) -> list[Any]:
    if hasattr(db, "exec_driver_sql"):
        result = db.exec_driver_sql(sql, parameters)
        return list(result) if result.returns_rows else []
    cursor = db.cursor()
    try:
        cursor.execute(sql, *[parameters] * bool(parameters))
        rows = cursor.fetchall() if cursor.description else []
        return [tuple(row.values()) if isinstance(row, dict) else row for row in rows]
    finally:
        cursor.close()
