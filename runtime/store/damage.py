"""Names a store that cannot be read as a whole, and the way out."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from restante.runtime.faults.text import error_line
from restante.topology.errors import DamagedRecord, StoreError

WAY_OUT = (
    "Stop the cluster and restore the data folder from a backup. Without one, move that file away, which gives up the "
    "messages in it, and go on with `restante resume APP --accept` and `restante resend`."
)
_CONTRADICTIONS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)
_READ_ALL = """
import lmdb, os, sys
with lmdb.open(sys.argv[1], subdir=False, readonly=True) as env, open(os.devnull, "wb") as nowhere:
    env.copyfd(nowhere.fileno(), compact=True)
"""


class DamagedStore(StoreError):
    """Pages of a file are missing or unreadable, or its records contradict each other."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} is damaged: {what}. {WAY_OUT}")
        self.path = path


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """For code that only reads, and trusts each record to agree with the others."""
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
    """LMDB trusts its pages, and a wrong one can lead it out of the file. Python's own handlers would run too late."""
    ctypes.CDLL(None).signal(signal.SIGBUS, _BUS_ERROR_HANDLER)


def require_whole(env: Any, path: Path) -> None:
    """To touch a page beyond the end of the file would kill this process with SIGBUS.

    A healthy file may end early too, if its last pages are free. So another process reads those that are in use.
    """
    needed = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
    if (size := path.stat().st_size) < needed:
        if subprocess.run([sys.executable, "-P", "-c", _READ_ALL, path], capture_output=True).returncode:
            raise DamagedStore(path, f"it was cut short, to {size:,} of {needed:,} bytes")
