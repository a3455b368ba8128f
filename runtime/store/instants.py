"""One instant across all the stores of a data folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from restante.runtime.store import disk, opening
from restante.runtime.store.folder import Folder
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.topology.errors import StoreError

_PATIENCE_SECONDS = 0.25  # for one lock, while others are held


class Snapshot(NamedTuple):
    txn: Txn  # with `buffers`
    reading: ExitStack  # closing it ends the snapshot early, which lets the store reuse its pages again


@contextmanager
def locked(files: Sequence[LmdbFile]) -> Iterator[None]:
    """Holds all the write locks.

    A writer may hold one and wait for another, in any order. So this never waits long with some in hand: it lets go of
    all, and begins again with the one that it could not get.
    """
    order = list(files)
    while True:
        with ExitStack() as held:
            for file in order:
                with disk.naming_errors(file.path):
                    if not file.write_lock.acquire_within(_PATIENCE_SECONDS):
                        break
                held.callback(file.write_lock.release)
            else:
                yield
                return
        if blockage := file.write_lock.blockage():
            raise StoreError(blockage)
        order.insert(0, order.pop(order.index(file)))


@contextmanager
def snapshots(folder: Folder) -> Iterator[list[Snapshot]]:
    """The stores as a kill of every process would have left them. Writers wait only while the snapshots begin."""
    with ExitStack() as stack:
        while True:
            files = opening.open_all(folder)
            for file in files:  # the first write opens a file anew, for which the other files' writers need not wait
                with locked([file]), file.frozen():
                    pass
            with locked(files):
                if opening.open_all(folder) == files:  # or a store has come or gone meanwhile
                    found = [_snapshot(file, stack.enter_context(ExitStack())) for file in files]
                    break
        yield found


def _snapshot(file: LmdbFile, reading: ExitStack) -> Snapshot:
    with file.frozen():
        return Snapshot(reading.enter_context(file.read(buffers=True)), reading)
