"""One LMDB file, shared by all who use it in a process, with Restante's errors in place of LMDB's.

Invariants:

1. A process has at most one handle for each file, as LMDB demands. It is closed only between transactions.
2. No handle is used across a fork. The parent closes its handles first, and both sides open new ones when they need
   them. If a transaction kept a handle open, the child refuses that file.
3. A writer takes the file's `WriteLock` before `_state`, so no thread waits for another process while it holds up a
   fork or a reader.
4. A write transaction is on disk when its block ends, unless it was declared repeatable.
5. A file is checked for damage, and upgraded to this release's format, before any transaction sees it.
"""

import ctypes
import enum
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import lmdb

from restante.runtime.store import disk
from restante.runtime.store.damage import DamagedStore, require_whole
from restante.runtime.store.file_locks import WriteLock
from restante.topology.errors import CommitInDoubt, StoreError, StoreFull

FORMAT = 2
HEADER, VERSION, PROGRESS = b"format", b"version", b"migration"  # a table of every file, and its keys
SCHEDULED = "scheduled"  # the table of scheduled messages
_FORK_SECONDS = 10.0  # for which a fork waits for the transactions of other threads
_COLLECTOR_SECONDS = 1.0  # the garbage collector may run under any lock, so it waits no longer than this for `_state`
_MAP_BYTES = 2**38  # address space only; it is large from the start, because growing it disturbs other processes
_PAGE_KINDS = ("branch_pages", "leaf_pages", "overflow_pages")
# Takes the environment, its path, its tables and its lock file's descriptor, and yields after each commit.
Upgrade = Callable[[Any, Path, Sequence[str], int], Iterator[None]]


class Sync(enum.Enum):
    """LMDB commits with two writes that wait for the disk: the pages, and then the header that points to them."""

    BEFORE_VISIBLE = enum.auto()  # other processes see a commit only when it is on disk, so they may act on it
    AFTER_VISIBLE = enum.auto()  # the header is waited for outside the lock, and a writer may choose not to wait
    NEVER = enum.auto()  # for the testing kit


class Txn:
    """An LMDB transaction with the file's open tables. The classes in `records.py` read and write through it."""

    __slots__ = ("dbs", "name", "raw")

    def __init__(self, raw: Any, dbs: dict[str, Any], name: str) -> None:
        self.raw = raw
        self.dbs = dbs
        self.name = name


class LmdbFile:
    """A file is opened read-only until the first write, since py-lmdb takes the write lock to open a writable table."""

    _shared: ClassVar["weakref.WeakValueDictionary[Path, LmdbFile]"] = weakref.WeakValueDictionary()
    _handles: ClassVar[dict["weakref.ref[LmdbFile]", Any]] = {}  # the open ones, by owner, which may be gone
    _state: ClassVar[threading.Condition] = threading.Condition()  # guards opening, closing and `_users`, of all files
    _forks: ClassVar[int] = 0  # how many forks wait for transactions to end

    def __init__(self, path: Path, tables: Sequence[str], max_bytes: int, sync: Sync, upgrade: Upgrade) -> None:
        self.path = path
        self.write_lock = WriteLock(path)
        self._tables = tables
        self._map_bytes = max(_MAP_BYTES, 4 * max_bytes)
        self._sync = sync
        self._upgrade = upgrade
        self._env: Any = None
        self._dbs: dict[str, Any] = {}
        self._is_writable = False
        self._is_inherited = False
        self._users: list[int] = []  # the thread of each transaction
        self._inode = 0

    @classmethod
    def open(cls, path: Path, tables: Sequence[str], max_bytes: int, sync: Sync, upgrade: Upgrade) -> "LmdbFile":
        """Returns this process's one object for the file. Its handle closes when nothing refers to the object."""
        path = path.resolve()
        with cls._state:
            shared = cls._shared.get(path)
            if shared is None or shared._is_replaced():
                shared = cls._shared[path] = cls(path, tables, max_bytes, sync, upgrade)
            return shared

    @classmethod
    def _close_abandoned(cls, _: object = None) -> None:
        """Closes the handles whose owner is gone. It runs when an owner is collected, and before each opening.

        Otherwise a handle could outlive its owner for a moment, and LMDB would refuse to open the file again then.
        """
        if not cls._state.acquire(timeout=_COLLECTOR_SECONDS):
            return
        try:
            for owner in list(cls._handles):
                if owner() is None and (env := cls._handles.pop(owner, None)) is not None:
                    env.close()
        finally:
            cls._state.release()

    @classmethod
    def _threads(cls) -> set[int]:
        return {thread for shared in cls._shared.values() for thread in shared._users}

    @classmethod
    def before_fork(cls) -> None:
        """Waits for the transactions of other threads, and closes the handles.

        A child cannot use an inherited handle, or open another beside it. Nor can it close one, which may hang or free
        the parent's locks.
        """
        cls._state.acquire()
        cls._forks += 1
        cls._state.wait_for(lambda: cls._threads() <= {threading.get_ident()}, _FORK_SECONDS)
        cls._close_abandoned()
        for shared in list(cls._shared.values()):
            if not shared._users:
                shared._disconnect()

    @classmethod
    def after_fork_in_parent(cls) -> None:
        cls._forks -= 1
        cls._state.notify_all()
        cls._state.release()

    @classmethod
    def after_fork_in_child(cls) -> None:
        for env in cls._handles.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(env))  # so that not even the exit closes it
        cls._state, cls._forks, cls._handles = threading.Condition(), 0, {}
        for shared in list(cls._shared.values()):
            shared.write_lock.reset()
            if shared._env is not None:
                shared._env, shared._is_writable, shared._is_inherited, shared._users = None, False, True, []

    def _is_replaced(self) -> bool:
        try:
            return bool(self._inode) and os.stat(self.path).st_ino != self._inode
        except FileNotFoundError:
            return True

    def require_same_file(self) -> None:
        """Refuses a file that was deleted or replaced since it was opened, as what is written to it would vanish."""
        if self._is_replaced():
            raise StoreError(f"{self.path} was removed or replaced while in use; restart this program.")

    def close(self) -> None:
        with self._state:
            self._disconnect()
            self._inode = 0

    def _disconnect(self) -> None:
        env, self._env, self._is_writable = self._env, None, False
        if env is not None:
            self._handles.pop(weakref.ref(self), None)
            env.close()

    def _adopt(self, env: Any) -> None:
        self._handles[weakref.ref(self, self._close_abandoned)] = self._env = env
        self._inode = os.stat(self.path).st_ino

    def _enter(self, *, write: bool) -> Any:
        """Returns the handle, which stays open until `_leave`. A writer holds the write lock already."""
        thread = threading.get_ident()
        with self._state:
            while self._forks and thread not in self._threads():
                self._state.wait()
            if write and not self._is_writable:
                if thread in self._users:
                    raise RuntimeError(f"The first write to {self.path.name} must not be inside a read of it.")
                self._state.wait_for(lambda: not self._users)
                self._connect_to_write()
            if self._env is not None or self._connect_to_read():
                self._users.append(thread)
                return self._env
        # The file has yet to be made or upgraded, which another process may be doing.
        while self.write_lock.is_held_elsewhere:
            if blockage := self.write_lock.blockage():
                raise StoreError(blockage)
        self.write_lock.acquire()
        try:
            return self._enter(write=True)
        finally:
            self.write_lock.release()

    def _leave(self, thread: int) -> None:
        with self._state:
            if not self._is_inherited:
                self._users.remove(thread)
            self._state.notify_all()

    def _open_env(self, *, readonly: bool) -> Any:
        if self._is_inherited:
            raise StoreError(f"This process was forked inside a transaction on {self.path}; spawn it instead.")
        self.require_same_file()
        self._close_abandoned()
        return lmdb.open(
            str(self.path),
            subdir=False,
            readonly=readonly,
            mode=0o600,
            map_size=self._map_bytes,
            max_dbs=64,
            max_readers=2048,
            sync=self._sync is not Sync.NEVER,
            metasync=self._sync is Sync.BEFORE_VISIBLE,
            readahead=False,
        )

    def _connect_to_read(self) -> bool:
        """Returns False if the file must be written first."""
        if not self.path.exists() or not self.path.stat().st_size:
            return False
        with ExitStack() as closing:
            env = closing.enter_context(self._open_env(readonly=True))
            if self._is_outdated(env):
                return False
            try:
                self._dbs = {name: env.open_db(name.encode(), create=False) for name in self._tables}
            except lmdb.NotFoundError:
                return False
            closing.pop_all()
        self._adopt(env)
        return True

    def _connect_to_write(self) -> None:
        self._disconnect()
        is_new = not self.path.exists()
        with ExitStack() as closing:
            if self._is_outdated(env := closing.enter_context(self._open_env(readonly=False))):
                self._migrate(env)
                env = closing.enter_context(self._open_env(readonly=False))
            env.reader_check()
            with env.begin(write=True) as raw:
                raw.put(VERSION, b"%d" % FORMAT, db=env.open_db(HEADER, txn=raw), overwrite=False)
                self._dbs = {name: env.open_db(name.encode(), txn=raw) for name in self._tables}
            self._sync_header(env)  # the last writer may have died between its commit and its sync
            if is_new and self._sync is not Sync.NEVER:
                disk.sync_folders(self.path)
            closing.pop_all()
        self._adopt(env)
        self._is_writable = True

    def _is_outdated(self, env: Any) -> bool:
        """Whether the file needs an upgrade. Refuses one that is cut short, or whose format is unknown."""
        require_whole(env, self.path)
        with env.begin() as raw:
            if raw.get(HEADER) is None:
                return False
            header = env.open_db(HEADER, txn=raw, create=False)
            found, is_midway = raw.get(VERSION, b"", db=header), raw.get(PROGRESS, db=header) is not None
        if not found.isdigit():
            raise DamagedStore(self.path, "it does not say which format it has")
        if found not in (b"1", b"%d" % FORMAT):
            raise StoreError(
                f"{self.path} has format {found.decode()}, and this release reads {FORMAT}; upgrade Restante."
            )
        return is_midway or found == b"1"

    def _migrate(self, env: Any) -> None:
        """Upgrades the file and closes `env`, whose locks end anyway when any descriptor of the lock file closes."""
        with open(f"{self.path}-lock", "rb") as lock_file, env:
            for _ in self._upgrade(env, self.path, self._tables, lock_file.fileno()):
                self.write_lock.renew()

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
        env, thread = None, threading.get_ident()
        try:
            with ExitStack() as locked:
                try:
                    if write:
                        self.write_lock.acquire()
                        locked.callback(self.write_lock.release)
                    env = self._enter(write=write)
                except OSError as error:
                    raise disk.store_error(self.path, error) from None
                with env.begin(write=write, buffers=buffers) as raw:
                    txn = Txn(raw, self._dbs, self.path.name)
                    try:
                        yield txn
                    finally:
                        txn.raw = None  # a traceback that keeps `txn` would keep its slot in the table of readers
            if syncs:
                self._sync_header(env)
        except lmdb.Error as error:
            raise disk.store_error(self.path, error) from None
        finally:
            if env is not None:
                self._leave(thread)

    def read(self, *, buffers: bool = False) -> AbstractContextManager[Txn]:
        """A snapshot. With `buffers`, values are views that last only as long as it does."""
        return self._transaction(write=False, buffers=buffers)

    def write(self, *, is_repeatable: bool = False) -> AbstractContextManager[Txn]:
        """A transaction that is on disk when the block ends. No user's code may run inside it.

        One that `is_repeatable` may be undone, whole, by a power cut before the file's next commit.
        """
        return self._transaction(write=True, syncs=not is_repeatable)

    def clear_dead_readers(self) -> None:
        """Frees the snapshots of readers that were killed, which keep LMDB from reusing pages."""
        with self.read():
            self._env.reader_check()

    def require_room(
        self, txn: Txn, size: int, max_bytes: int, reserves: int, *, counts_scheduled: bool = True
    ) -> None:
        """Raises StoreFull unless `size` more bytes fit, both within `max_bytes` and on the disk.

        Earlier stages keep more reserves of disk free, so they stop first and leave the later ones room to drain.
        """
        spare = disk.spare_bytes(self.path, reserves)
        page = self._env.stat()["psize"]
        allocated = self._env.info()["last_pgno"] * page
        if spare >= size and allocated + size <= max_bytes:
            return
        stats = {name: txn.raw.stat(db) for name, db in self._dbs.items()}
        used = {name: page * sum(stat[kind] for kind in _PAGE_KINDS) for name, stat in stats.items()}
        # Only the backlog counts against max_bytes. The records of settled messages never drain, and would fill it.
        scheduled = used.get(SCHEDULED, 0) * counts_scheduled
        if (backlog := used["frames"] + used.get("registered", 0) + scheduled) and backlog + size > max_bytes:
            way_out = f"cancel scheduled messages, which take {scheduled:,}, " * bool(scheduled)
            raise StoreFull(
                f"{self.path.name} holds {backlog:,} bytes and cannot take {size:,} more within "
                f"max_bytes={max_bytes:,}. Let the backlog drain, {way_out}or raise max_bytes=."
            )
        reusable = max(0, allocated - sum(used.values()))  # free pages inside the file
        if (backlog or reserves > 1) and spare + reusable < size:
            raise disk.disk_full(self.path)


os.register_at_fork(
    before=LmdbFile.before_fork,
    after_in_parent=LmdbFile.after_fork_in_parent,
    after_in_child=LmdbFile.after_fork_in_child,
)
