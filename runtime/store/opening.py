"""Opens the three kinds of store. One that an earlier release wrote is upgraded on the way."""

from pathlib import Path

from restante.runtime.store import local_pool, node
from restante.runtime.store.folder import Folder, is_pool
from restante.runtime.store.handles import Sync
from restante.runtime.store.lmdb_file import LmdbFile
from restante.runtime.store.migrations import runner


def open_node(folder: Folder, max_bytes: int = 0, *, durable: bool = True) -> LmdbFile:
    # A commit here may be visible before it is on disk. That is safe because a message leaves the outbox only by a
    # later commit, which puts the earlier ones on disk.
    return LmdbFile.open(
        folder.node, node.TABLES, max_bytes, Sync.AFTER_VISIBLE if durable else Sync.NEVER, runner.slices
    )


def open_pool(path: Path, max_bytes: int = 0, *, durable: bool = True) -> LmdbFile:
    return LmdbFile.open(path, local_pool.POOL_TABLES, max_bytes, _sync(durable), runner.slices)


def open_report_store(path: Path, *, durable: bool = True) -> LmdbFile:
    return LmdbFile.open(path, local_pool.REPORT_TABLES, 0, _sync(durable), runner.slices)


def open_all(folder: Folder) -> list[LmdbFile]:
    """Each store that the folder has. Like the others, this reads nothing yet."""
    return [
        open_node(folder) if path == folder.node else (open_pool if is_pool(path) else open_report_store)(path)
        for path in folder.stores()
    ]


def _sync(durable: bool) -> Sync:
    return Sync.BEFORE_VISIBLE if durable else Sync.NEVER
