"""A program that writes to an application's SQLite file without failing any of its transactions.

A transaction that has read, and starts to write after another connection has, fails at once whatever its busy timeout.
So this waits until no transaction is open, and keeps new ones waiting, by means of SQLite's documented file locks.
Those locks belong to a whole process, so this runs as a process of its own, with one connection and only the standard
library.
"""

import fcntl
import json
import os
import socket
import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

WRITTEN, NEVER_IDLE, ALTERED = 0, 3, 4  # exit codes
_RETRY_SECONDS = 0.001
_FILE_LOCKS, _WAL_READERS, _FIRST_READER = (512, 0x4000_0000), (5, 123), (1, 123)  # lengths and offsets


@contextmanager
def _first_reader_taken(descriptor: int) -> Iterator[None]:
    """Has a child process hold the WAL's first reader lock, so that a transaction begun meanwhile takes another.

    One that has the first lock starts the WAL anew when it writes, and SQLite then lets go of all the readers' locks.
    """
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            ours.close()
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, *_FIRST_READER)
            theirs.send(b"!")
            theirs.recv(1)
        finally:
            os._exit(0)
    theirs.close()
    try:
        if not ours.recv(1):
            raise BlockingIOError
        yield
    finally:
        ours.close()
        os.waitpid(child, 0)


def _is_wal(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA journal_mode").fetchone() == ("wal",))


def _write(path: str, statements: Sequence[str], version: int | None, seconds: float) -> int:
    connection = sqlite3.connect(f"{Path(path).as_uri()}?mode=rw", uri=True, timeout=0, isolation_level=None)
    deadline, descriptors = time.monotonic() + seconds, dict[str, int]()  # closing one would drop SQLite's locks too
    while time.monotonic() < deadline:
        held = None
        try:
            connection.execute("PRAGMA synchronous = EXTRA")
            connection.execute("PRAGMA schema_version").fetchall()  # finds out the journal's mode
            is_wal = _is_wal(connection)
            name, locks = (f"{path}-shm", _WAL_READERS) if is_wal else (path, _FILE_LOCKS)
            descriptors[name] = descriptors.get(name) or os.open(name, os.O_RDWR)
            with _first_reader_taken(descriptors[name]) if is_wal else nullcontext():
                connection.execute("BEGIN")
                (found,) = connection.execute("PRAGMA schema_version").fetchone()
            if version not in (found, None):
                return ALTERED
            if _is_wal(connection) != is_wal:
                continue
            fcntl.lockf(descriptors[name], fcntl.LOCK_EX | fcntl.LOCK_NB, *locks)
            held = descriptors[name], fcntl.LOCK_UN, *locks
            for statement in (*statements, "COMMIT"):
                connection.execute(statement)
            return WRITTEN
        except BlockingIOError:
            pass
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
        finally:
            connection.rollback()
            if held:
                fcntl.lockf(*held)
        time.sleep(_RETRY_SECONDS)
    return NEVER_IDLE


if __name__ == "__main__":
    try:
        sys.exit(_write(*json.load(sys.stdin)))
    except (OSError, sqlite3.Error) as error:
        sys.exit(str(error))
