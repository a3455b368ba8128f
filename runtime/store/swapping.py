"""Puts a new file in a store's place while other processes use it, and tells such a successor from a copy.

FILE-new          the successor, while it is written
FILE-origin-new   what FILE-origin will say; it is on disk before the successor takes FILE's place
FILE-origin       which file FILE is, and which file it stands for

Invariants:

1. A swap takes effect with one rename, that of the successor. The rest is done by whoever comes next, if need be.
2. A file is never opened with the LMDB lock file of another, which counts that other's commits. So files are opened
   under a shared lock on their folder, and swapped under an exclusive one.
3. Only the holder of the file's `WriteLock` has a successor in the making.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from restante.runtime.store import disk
from restante.runtime.store.file_locks import BLOCKING_SECONDS, POLL_SECONDS
from restante.topology.errors import StoreError

_GET_GENERATION = 0x80087601  # Linux's FS_IOC_GETVERSION
_ORIGIN = struct.Struct(">Q9pQ9p")  # the file's own FileId, and the one that it stands for


class FileId(NamedTuple):
    """A new file often gets the inode of one that was just deleted, but with another generation."""

    inode: int
    generation: bytes


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}-{suffix}")


def successor(path: Path) -> Path:
    return beside(path, "new")


def _own_id(path: Path) -> FileId:
    generation = b""
    with path.open("rb") as file:
        with suppress(OSError):
            generation = fcntl.ioctl(file, _GET_GENERATION, bytes(8))
        return FileId(os.fstat(file.fileno()).st_ino, generation)


def _stands_for(path: Path, note: str) -> FileId | None:
    """What the note says, unless it is about another file, as it is in a copy of the folder."""
    try:
        fields = _ORIGIN.unpack(beside(path, note).read_bytes())
        return FileId(*fields[2:]) if fields[:2] == _own_id(path) else None
    except (FileNotFoundError, struct.error):
        return None


def origin(path: Path) -> FileId:
    """Tells a store from every copy of it. It stays the same when the file is rewritten."""
    with steady(path):
        return _stands_for(path, "origin") or _own_id(path)


@contextmanager
def folder_lock(folder: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + BLOCKING_SECONDS
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise StoreError(
                    f"Another process has been opening or replacing a file in {folder} for "
                    f"{BLOCKING_SECONDS:.0f} s. If it is suspended, resume it or end it; nothing accepted is lost."
                )
            time.sleep(POLL_SECONDS)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a child has inherited the descriptor
        os.close(descriptor)


@contextmanager
def steady(path: Path) -> Iterator[None]:
    """Inside the block the file and its LMDB lock file belong together, and stay in place."""
    while True:
        with folder_lock(path.parent, fcntl.LOCK_SH):
            if not _stands_for(path, "origin-new"):
                yield
                return
        with folder_lock(path.parent):
            _finish(path)


def _finish(path: Path) -> None:
    if _stands_for(path, "origin-new"):
        disk.sync(path.parent)  # or a power cut could bring the old file back, without the commits that follow
        beside(path, "lock").unlink(missing_ok=True)
        beside(path, "origin-new").replace(beside(path, "origin"))


def swap_in(path: Path, stands_for: FileId) -> None:
    """Puts the successor, which is on disk, in the file's place. The caller holds the write lock."""
    disk.write_private(beside(path, "origin-new"), _ORIGIN.pack(*_own_id(successor(path)), *stands_for))
    disk.sync(path.parent)
    with folder_lock(path.parent):
        successor(path).replace(path)
        _finish(path)


def clear(path: Path) -> None:
    """Removes what an unfinished swap has left. The caller holds the write lock."""
    with steady(path):
        beside(path, "origin-new").unlink(missing_ok=True)
        successor(path).unlink(missing_ok=True)
