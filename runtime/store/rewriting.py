"""Replaces a store's file by one that has only its live records, while other processes keep using it.

No byte of a deleted record is in the new file, and the free pages go back to the file system. Writers wait meanwhile,
and readers do not. A process that is idle keeps the old file, which has no name any more, until its next transaction.
"""

from typing import NamedTuple

from restante.runtime.store import copying, disk, swapping
from restante.runtime.store.lmdb_file import LmdbFile


class Rewritten(NamedTuple):
    """The file's size in bytes."""

    before: int
    after: int


def rewrite(file: LmdbFile) -> Rewritten:
    """Call it outside any transaction. If the disk has no room for the live records, it raises StoreFull.

    Whether it fails or is killed, the store keeps every commit.
    """
    with file.frozen(), disk.naming_errors(file.path):
        before = file.path.stat().st_size
        swapping.clear(file.path)
        try:
            with file.read(buffers=True) as txn:
                origin = swapping.origin(file.path)
                copying.copy(txn, swapping.successor(file.path), file.write_lock.renew)
            with file.read():  # refuses to go on if somebody has removed or replaced the file meanwhile
                swapping.swap_in(file.path, origin)
        finally:
            swapping.clear(file.path)
        with file.read():  # lets go of the old file
            return Rewritten(before, file.path.stat().st_size)


def empty(file: LmdbFile) -> None:
    """Leaves the store as a new one is."""
    with file.write() as txn:
        for table in txn.dbs.values():
            txn.raw.drop(table, delete=False)
    rewrite(file)
