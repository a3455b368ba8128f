"""What a store asks of its disk: room, durable folders, and the meaning of a failure."""

import errno
import os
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
    is_full = isinstance(error, lmdb.MapFullError | lmdb.DiskError) or code == errno.EDQUOT
    # LMDB reports a write that a full disk cut short as EIO, so the disk itself is asked too.
    if is_full or (path.parent.is_dir() and spare_bytes(path) < 2**20):
        return disk_full(path)
    return StoreError(f"{path} cannot be used: {error}. Check the disk, or restore a backup.")


def disk_full(path: Path) -> StoreFull:
    return StoreFull(f"The disk under {path.parent} is full. Nothing accepted is lost; make room to go on.")


def sync_folders(path: Path) -> None:
    """Makes a new file durable, which it is only when the directory entries that lead to it are."""
    for folder in path.parents[:2]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
