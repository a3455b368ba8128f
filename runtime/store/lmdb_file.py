"""One LMDB file, shared by all who use it in a process, with Restante's errors in place of LMDB's."""

import enum
import errno
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import lmdb

from restante.topology.errors import CommitInDoubt, StoreError, StoreFull

FORMAT = 1
_MAP_BYTES = 2**38  # address space only. One size everywhere, because growing it upsets other processes.
_DISK_RESERVE = 64 * 2**20
_PAGE_KINDS = ("branch_pages", "leaf_pages", "overflow_pages")


class Sync(enum.Enum):
    """LMDB commits with two writes that wait for the disk: the pages, and then the header that points to them."""

    BEFORE_VISIBLE = enum.auto()  # what another process can read, it may act on
    AFTER_VISIBLE = enum.auto()  # the header is waited for outside the lock, and a writer may choose not to wait
    NEVER = enum.auto()  # for the testing kit


class Txn:
    __slots__ = ("dbs", "name", "raw")

    def __init__(self, raw: Any, dbs: dict[str, Any], name: str) -> None:
        self.raw = raw
        self.dbs = dbs
        self.name = name


class LmdbFile:
    _shared: ClassVar["weakref.WeakValueDictionary[Path, LmdbFile]"] = weakref.WeakValueDictionary()
    _opening: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, path: Path, tables: Sequence[str], max_bytes: int, sync: Sync) -> None:
        self.path = path
        self._tables = tables
        self._map_bytes = max(_MAP_BYTES, 4 * max_bytes)
        self._sync = sync
        self._env: Any = None
        self._dbs: dict[str, Any] = {}
        self._inode = 0

    @classmethod
    def open(cls, path: Path, tables: Sequence[str], max_bytes: int, sync: Sync) -> "LmdbFile":
        """LMDB allows one handle for each file and process. It closes when its last user lets go of it."""
        path = path.resolve()
        with cls._opening:
            shared = cls._shared.get(path)
            if shared is None or shared._is_replaced():
                shared = cls._shared[path] = cls(path, tables, max_bytes, sync)
            return shared

    @classmethod
    def after_fork(cls) -> None:
        """An inherited handle must not be used, and blocks a new one until it is closed."""
        cls._opening = threading.RLock()
        for shared in list(cls._shared.values()):
            shared.close()

    def _is_replaced(self) -> bool:
        try:
            return self._env is not None and os.stat(self.path).st_ino != self._inode
        except FileNotFoundError:
            return True

    def check_in_place(self) -> None:
        """What is written to a file that was deleted or replaced would vanish."""
        if self._is_replaced():
            raise StoreError(f"{self.path} was removed or replaced while in use; restart this program.")

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _connected(self) -> Any:
        with self._opening:
            if self._env is None:
                is_new = not self.path.exists()
                env = lmdb.open(
                    str(self.path),
                    subdir=False,
                    mode=0o600,
                    map_size=self._map_bytes,
                    max_dbs=64,
                    max_readers=2048,
                    sync=self._sync is not Sync.NEVER,
                    metasync=self._sync is Sync.BEFORE_VISIBLE,
                    readahead=False,
                )
                try:
                    env.reader_check()
                    self._dbs = self._open_tables(env)
                    self._sync_header(env)  # a predecessor may have died before it did
                except BaseException:
                    env.close()
                    raise
                if is_new and self._sync is not Sync.NEVER:
                    _sync_folders(self.path)
                self._env, self._inode = env, os.stat(self.path).st_ino
            return self._env

    def _open_tables(self, env: Any) -> dict[str, Any]:
        with env.begin(write=True) as raw:
            header = env.open_db(b"format", txn=raw)
            if (found := raw.get(b"version", db=header)) is None:
                raw.put(b"version", b"%d" % FORMAT, db=header)
            elif found != b"%d" % FORMAT:
                raise StoreError(
                    f"{self.path} has format {found.decode(errors='replace')}, and this release reads {FORMAT}; "
                    "upgrade Restante."
                )
            return {name: env.open_db(name.encode(), txn=raw) for name in self._tables}

    def _sync_header(self, env: Any) -> None:
        try:
            if self._sync is Sync.AFTER_VISIBLE:
                env.sync(True)
        except lmdb.Error as error:
            raise CommitInDoubt(
                f"{self.path} could not be synced: {error}. Its last commit may stand or not, so publish those "
                "messages again only with their ids. Check the disk."
            ) from None

    @contextmanager
    def _transaction(self, *, write: bool, buffers: bool = False, syncs: bool = False) -> Iterator[Txn]:
        try:
            with (env := self._env or self._connected()).begin(write=write, buffers=buffers) as raw:
                yield Txn(raw, self._dbs, self.path.name)
            if syncs:
                self._sync_header(env)
        except lmdb.Error as error:
            # A write that is cut short by a full disk is reported as EIO.
            full = isinstance(error, lmdb.MapFullError | lmdb.DiskError) or os.strerror(errno.EDQUOT) in str(error)
            if full or (self.path.parent.is_dir() and self._disk()[0] < 2**20):
                raise self._full() from None
            raise StoreError(f"{self.path} cannot be used: {error}. Check the disk, or restore a backup.") from None

    def read(self, *, buffers: bool = False) -> Any:
        """A snapshot. With `buffers`, values are views that last only as long as it does."""
        return self._transaction(write=False, buffers=buffers)

    def write(self, *, is_repeatable: bool = False) -> Any:
        """A transaction that is on disk when the block ends. No code of users' may run inside it.

        One that `is_repeatable` may be undone, whole, by a power cut before the file's next commit.
        """
        return self._transaction(write=True, syncs=not is_repeatable)

    def clear_dead_readers(self) -> None:
        """A reader that was killed keeps every later page from being used again."""
        self._connected().reader_check()

    def _disk(self) -> tuple[int, int]:
        disk = os.statvfs(self.path.parent)
        return disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize

    def _full(self) -> StoreFull:
        return StoreFull(f"The disk under {self.path.parent} is full. Nothing accepted is lost; make room to go on.")

    def require_room(self, txn: Txn, size: int, max_bytes: int, reserves: int) -> None:
        """Stops intake while there is still room to drain. Earlier stages ask for more reserves, and so stop first."""
        free, total = self._disk()
        needed = size + reserves * min(_DISK_RESERVE, total // 8)
        page = self._env.stat()["psize"]
        allocated = self._env.info()["last_pgno"] * page
        if free >= needed and allocated + size <= max_bytes:
            return
        stats = {name: txn.raw.stat(db) for name, db in self._dbs.items()}
        used = {name: page * sum(stat[kind] for kind in _PAGE_KINDS) for name, stat in stats.items()}
        # What is remembered of settled messages never drains, so it must not keep new ones out.
        if (backlog := used["frames"] + used.get("registered", 0)) and backlog + size > max_bytes:
            raise StoreFull(
                f"{self.path.name} holds {backlog:,} bytes and cannot take {size:,} more within "
                f"max_bytes={max_bytes:,}. Let the backlog drain, or raise max_bytes=."
            )
        if (backlog or reserves > 1) and free + max(0, allocated - sum(used.values())) < needed:
            raise self._full()


def _sync_folders(path: Path) -> None:
    """A new file is only as durable as the entries that lead to it."""
    for folder in path.parents[:2]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


os.register_at_fork(after_in_child=LmdbFile.after_fork)
