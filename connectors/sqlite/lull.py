"""Writes to an application's SQLite file without failing any of its transactions.

One that has read, and writes only after another connection has begun to, fails at once whatever its busy timeout. So
this writes only while no other process is in such a transaction, which SQLite's documented file locks show.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress

from restante.connectors.sqlite.connection import code_of
from restante.runtime.store.file_locks import holder_of

_LOOK_SECONDS = 0.001
_CALM_LOOKS = 5
_RESERVED, _SHARED = (0x4000_0001, 1), (0x4000_0002, 510)  # offsets and lengths in the file
_WAL_WRITER, _WAL_READERS = (120, 1), (123, 5)  # in the -shm file


def _descriptor_of(path: str) -> int:
    """SQLite's own. Closing a second one would drop all of this process's locks on the file."""
    wanted = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), wanted):
                return descriptor
    raise FileNotFoundError(0, "It has just been replaced", path)


def write(connection: sqlite3.Connection, work: Callable[[], None], seconds: float) -> bool:
    """Does the work in a transaction, and returns True, if there is a lull within that time."""
    path = connection.execute("SELECT file FROM pragma_database_list WHERE name = 'main'").fetchall()[0][0]
    is_wal = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
    descriptor = _descriptor_of(f"{path}-shm" if is_wal else path)
    writer, readers = (_WAL_WRITER, _WAL_READERS) if is_wal else (_RESERVED, _SHARED)
    deadline, calm = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
        is_read = holder_of(descriptor, *readers)
        calm = 0 if is_read and not holder_of(descriptor, *writer) else calm + 1
        if calm < _CALM_LOOKS or is_read or not _has_begun(connection):
            continue
        try:
            work()
            if not holder_of(descriptor, *readers):  # WAL lets one begin meanwhile
                connection.execute("COMMIT")
                return True
        finally:
            connection.rollback()
    return False


def _has_begun(connection: sqlite3.Connection) -> bool:
    try:
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if code_of(error) != sqlite3.SQLITE_BUSY:
            raise
    return connection.in_transaction
