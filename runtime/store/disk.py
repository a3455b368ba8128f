"""What a store asks of its disk: room, durable folders, and the meaning of a failure."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from restante.runtime.store.damage import DamagedStore
from restante.topology.errors import StoreError, StoreFull

_RESERVE_BYTES = 64 * 2**20
_DAMAGE = (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError, lmdb.IncompatibleError, lmdb.BadTxnError)


def spare_bytes(path: Path, reserves: int = 0) -> int:
    """The free bytes beyond this many reserves, which may be negative. A reserve is smaller on a small disk."""
    disk = os.statvfs(path.parent)
    return disk.f_bavail * disk.f_frsize - reserves * min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8)


def store_error(path: Path, error: lmdb.Error | OSError) -> StoreError:
    """Restante's error for one that LMDB or the system has raised."""
    if isinstance(error, _DAMAGE):
        return DamagedStore(path, f"pages of it are missing or unreadable ({error})")
    code = error.errno if isinstance(error, OSError) else getattr(error, "code", 0)
    is_full = isinstance(error, lmdb.MapFullError | lmdb.DiskError) or code in (errno.EDQUOT, errno.ENOSPC)
    # LMDB reports a write that a full disk cut short as EIO, so the disk itself is asked too.
    if is_full or (path.parent.is_dir() and spare_bytes(path) < 2**20):
        return disk_full(path)
    return StoreError(f"{path} cannot be used: {error}. Check the disk, or restore a backup.")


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


def write_private(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    sync(path)
