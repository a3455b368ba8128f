"""What a store asks of its disk: room, durable folders, and the meaning of a failure."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import lmdb

from restante.runtime.store import maps
from restante.runtime.store.damage import DamagedStore
from restante.topology.errors import RestanteError, StoreError, StoreFull

_RESERVE_BYTES = 64 * 2**20
_DAMAGE = (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError, lmdb.IncompatibleError, lmdb.BadTxnError)
WAYS_OUT: dict[int | None, str] = {
    errno.EROFS: "Mount the volume writable; even a reader has to take locks there.",
    errno.EACCES: "Run as the user who owns the data folder, or publish over HTTP with Publisher(url=).",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


def spare_bytes(path: Path, reserves: int = 0) -> int:
    """The free bytes beyond this many reserves, which may be negative. A reserve is smaller on a small disk."""
    disk = os.statvfs(path.parent)
    return disk.f_bavail * disk.f_frsize - reserves * min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8)


def store_error(path: Path, error: lmdb.Error | OSError) -> RestanteError:
    """Restante's error for one that LMDB or the system has raised."""
    if isinstance(error, _DAMAGE):
        return DamagedStore(path, f"pages of it are missing or unreadable ({error})")
    code = error.errno if isinstance(error, OSError) else getattr(error, "code", 0)
    if isinstance(error, lmdb.MapFullError) and maps.limit() is not None:
        return maps.shortage(path, f"cannot grow by more than {maps.room(write=True):,} bytes in one transaction")
    if code == errno.ENOMEM:
        return maps.shortage(path, "cannot be mapped into memory")
    if code == errno.EAGAIN:  # a worker would wait for a StoreError to pass, and it has to end to get another id
        return RestanteError(
            f"{path} is in use by a process in another container that has the same process id, {os.getpid()}, and LMDB "
            "cannot tell the two apart. Nothing is lost. Share one PID namespace (shareProcessNamespace: true, or "
            "--pid=container:NAME), or publish over HTTP with Publisher(url=)."
        )
    if code not in WAYS_OUT:
        is_full = isinstance(error, lmdb.MapFullError | lmdb.DiskError) or code in (errno.EDQUOT, errno.ENOSPC)
        # LMDB reports a write that a full disk cut short as EIO, so the disk itself is asked too.
        if is_full or (path.parent.is_dir() and spare_bytes(path) < 2**20):
            return disk_full(path)
    way_out = WAYS_OUT.get(code, "Check the disk, and that the folder is on a local one.")
    return StoreError(f"{path} cannot be used: {error}. {way_out}")


def disk_full(path: Path) -> StoreFull:
    return StoreFull(f"The disk under {path.parent} is full. Nothing accepted is lost; make room to go on.")


def no_room_to_copy(to: Path, name: str, size: int) -> StoreFull:
    return StoreFull(
        f"A copy of {name} needs {size:,} bytes, and the disk under {to.parent} has {spare_bytes(to):,} free. "
        "Nothing was changed; make room, and try again."
    )


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (lmdb.Error, OSError) as error:
        raise store_error(path, error) from None


def sync(path: Path) -> None:
    """Waits until a file, or the entries of a folder, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folders(path: Path) -> None:
    """Makes a new file durable, which it is only when the directory entries that lead to it are."""
    for folder in path.parents[:2]:
        sync(folder)


def copy_private(source: BinaryIO, to: Path) -> None:
    """Writes a file that only this user can read. Its content is on disk when this returns."""
    with open(os.open(to, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        shutil.copyfileobj(source, file, 2**20)
    sync(to)


def write_private(path: Path, data: bytes) -> None:
    copy_private(BytesIO(data), path)
