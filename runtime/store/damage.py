"""Turns the signs of a damaged store into an error that names the file and says how to recover."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from restante.runtime.faults.text import error_line
from restante.topology.errors import DamagedRecord, StoreError

WAY_OUT = (
    "Stop the cluster and restore the data folder from a backup. Without one, move that file away, which gives up the "
    "messages in it, and go on with `restante resume APP --accept` and `restante resend`."
)
_CONTRADICTIONS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)
_READ_ALL = """
import lmdb, os, sys
try:
    with lmdb.open(sys.argv[1], subdir=False, readonly=True) as env, open(os.devnull, "wb") as nowhere:
        env.copyfd(nowhere.fileno(), compact=True)
except (lmdb.LockError, lmdb.MemoryError, lmdb.ReadersFullError) as error:
    print(error)
"""


class DamagedStore(StoreError):
    """Pages of a file are missing or unreadable, or its records contradict each other."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} is damaged: {what}. {WAY_OUT}")
        self.path = path


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Reports errors inside the block as damage. For code that only reads, and trusts the records to agree."""
    try:
        yield
    except DamagedRecord as error:
        raise DamagedStore(path, "a record or a frame is missing, or does not match its checksum") from error
    except _CONTRADICTIONS as error:
        raise DamagedStore(path, f"its records contradict each other ({error_line(error)})") from error


def _end_on_bus_error(_: int) -> None:
    text = f"A read left its file (SIGBUS), so most likely a file in the data folder's store/ is damaged. {WAY_OUT}"
    os.write(2, f"{text}\n".encode())
    os._exit(1)


_BUS_ERROR_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_end_on_bus_error)


def name_bus_errors() -> None:
    """Makes SIGBUS end this process with an explanation.

    LMDB trusts its pages, so a damaged one can make it read beyond the file. The handler is installed through C,
    because Python runs its own handlers only after the faulting call has returned, which it never does.
    """
    ctypes.CDLL(None).signal(signal.SIGBUS, _BUS_ERROR_HANDLER)


def require_whole(env: lmdb.Environment, path: Path) -> None:
    """Refuses a file that was cut short, since reading a page beyond its end would kill this process with SIGBUS.

    A healthy file may end early too, if its last pages are free. So another process reads those that are in use.
    """
    needed = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
    if (size := path.stat().st_size) < needed:
        reading = subprocess.run([sys.executable, "-P", "-c", _READ_ALL, path], capture_output=True, text=True)
        if reading.returncode:
            raise DamagedStore(path, f"it was cut short, to {size:,} of {needed:,} bytes")
        if reading.stdout:  # what kept it from reading says nothing about the file
            raise StoreError(f"{path} could not be checked: {reading.stdout.strip()}. Try again.")
