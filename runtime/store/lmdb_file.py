"""One LMDB file, shared by all who use it in a process, with Restante's errors in place of LMDB's.

Invariants:

1. A process has at most one handle for each file, as LMDB demands. It is closed only between transactions, so that of
   a file that was rewritten stays open beside its successor's until its last reader has left.
2. No handle is used across a fork. The parent closes its handles first, and both sides open new ones when they need
   them. If a transaction kept a handle open, the child refuses that file.
3. A writer takes the file's `WriteLock` before `_state`, so no thread waits for another process while it holds up a
   fork or a reader.
4. A write transaction is on disk when its block ends, unless it was declared repeatable.
5. A file is checked for damage, and upgraded to this release's format, before any transaction sees it.
6. A transaction begins on the file that has the path now. A writer looks when it has the write lock, under which files
   are swapped.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import lmdb

from restante.runtime.store import disk, maps
from restante.runtime.store.file_locks import WriteLock
from restante.runtime.store.handles import Handle, Opener, Sync, Upgrade
from restante.topology.errors import StoreError, StoreFull

SCHEDULED = "scheduled"  # the table of scheduled messages
_FORK_SECONDS = 10.0  # for which a fork waits for the transactions of other threads
_COLLECTOR_SECONDS = 1.0  # the garbage collector may run under any lock, so it waits no longer than this for `_state`
_FIT_SECONDS = 30.0  # for which a map that must grow waits for the reads of other threads
_PAGE_KINDS = ("branch_pages", "leaf_pages", "overflow_pages")


class Txn:
    """An LMDB transaction with the file's open tables. The classes in `records.py` read and write through it."""

    __slots__ = ("dbs", "env", "name", "raw")

    def __init__(self, env: Any, raw: Any, dbs: dict[str, Any], name: str) -> None:
        self.env = env
        self.raw = raw
        self.dbs = dbs
        self.name = name


class Sizes(NamedTuple):
    """In bytes."""

    live: int  # the pages that hold records
    allocated: int  # those and the free ones


def table_bytes(txn: Txn, table: Any) -> int:
    stat = txn.raw.stat(table)
    return int(stat["psize"] * sum(stat[kind] for kind in _PAGE_KINDS))


class LmdbFile:
    """A file is opened read-only until the first write, since py-lmdb takes the write lock to open a writable table."""

    _shared: ClassVar["weakref.WeakValueDictionary[Path, LmdbFile]"] = weakref.WeakValueDictionary()
    _handles: ClassVar[dict[Handle, "weakref.ref[LmdbFile]"]] = {}  # the open ones, each with its owner, if it lives
    _state: ClassVar[threading.Condition] = threading.Condition()  # guards opening, closing and users, of all files
    _forks: ClassVar[int] = 0  # how many forks wait for transactions to end

    def __init__(self, opener: Opener) -> None:
        self.path = opener.path
        self.write_lock = WriteLock(opener.path)
        self._opener = opener
        self._handle: Handle | None = None
        self._is_inherited = False

    @classmethod
    def open(cls, path: Path, tables: Sequence[str], max_bytes: int, sync: Sync, upgrade: Upgrade) -> "LmdbFile":
        """Returns this process's one object for the file. Its handle closes when nothing refers to the object."""
        path = path.resolve()
        with cls._state:
            shared = cls._shared.get(path)
            if shared is None or (not shared._is_current() and shared._opener.is_replaced()):
                shared = cls._shared[path] = cls(Opener(path, tables, max_bytes, sync, upgrade))
            return shared

    @classmethod
    def _close_abandoned(cls, _: object = None) -> None:
        """Closes the handles whose owner is gone. It runs when an owner is collected, and before each opening.

        Otherwise a handle could outlive its owner for a moment, and LMDB would refuse to open the file again then.
        """
        if not cls._state.acquire(timeout=_COLLECTOR_SECONDS):
            return
        try:
            for handle, owner in cls._handles.copy().items():
                if owner() is None:
                    cls._close(handle)
        finally:
            cls._state.release()

    @classmethod
    def _close(cls, handle: Handle) -> None:
        if cls._handles.pop(handle, None):
            handle.env.close()

    @classmethod
    def _threads(cls) -> set[int]:
        return {thread for handle in list(cls._handles) for thread in handle.users}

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
            if shared._handle and not shared._handle.users:
                shared._disconnect()

    @classmethod
    def after_fork_in_parent(cls) -> None:
        cls._forks -= 1
        cls._state.notify_all()
        cls._state.release()

    @classmethod
    def after_fork_in_child(cls) -> None:
        for handle in cls._handles:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle.env))  # so that not even the exit closes it
        cls._state, cls._forks, cls._handles = threading.Condition(), 0, {}
        for shared in list(cls._shared.values()):
            shared.write_lock.reset()
            if shared._handle:
                shared._handle, shared._is_inherited = None, True

    def close(self) -> None:
        with self._state:
            self._disconnect()
            self._opener.origin = None

    def _is_current(self) -> bool:
        """Whether the handle is that of the file which has the path now. No other file gets an open one's inode."""
        try:
            return self._handle is not None and os.stat(self.path).st_ino == self._handle.inode
        except FileNotFoundError:
            return False

    def _disconnect(self) -> None:
        handle, self._handle = self._handle, None
        if handle and not handle.users:
            self._close(handle)

    def _connect(self, *, write: bool) -> None:
        if self._is_inherited:
            raise StoreError(f"This process was forked inside a transaction on {self.path}; spawn it instead.")
        self._disconnect()
        self._close_abandoned()
        self.write_lock.claim_pid()
        if handle := self._opener.to_write(self.write_lock) if write else self._opener.to_read():
            self._handle, self._handles[handle] = handle, weakref.ref(self, self._close_abandoned)

    def _enter(self, *, write: bool) -> Handle:
        """Returns the handle, which stays open until `_leave`. A writer holds the write lock already."""
        thread = threading.get_ident()
        with self._state:
            while self._forks and thread not in self._threads():
                self._state.wait()
            if not self._is_current():
                self._connect(write=write)
            elif write and (reading := self._handle) and not reading.is_writable:
                if thread in reading.users:
                    raise RuntimeError(f"A write to {self.path.name} must not be inside a read of it.")
                self._state.wait_for(lambda: not (self._handle and self._handle.users))
                self._connect(write=True)
            if handle := self._handle:
                if handle.is_tight and not self._fit(handle, write=write):
                    return self._enter(write=write)
                handle.users.append(thread)
                return handle
        # The file has yet to be made or upgraded, which another process may be doing.
        while self.write_lock.is_held_elsewhere:
            if blockage := self.write_lock.blockage():
                raise StoreError(blockage)
        with self.write_lock:
            return self._enter(write=True)

    def _fit(self, handle: Handle, *, write: bool) -> bool:
        """Fits a tight map to the coming transaction. Returns False if it had to wait, and all may have changed."""
        least = maps.room(write=True) // 2 if write else 0
        if handle.users and maps.spare(handle.env) < least:
            is_nested = threading.get_ident() in handle.users
            if is_nested or not self._state.wait_for(lambda: not handle.users, _FIT_SECONDS):
                raise maps.shortage(self.path, "has outgrown its map during a long read")
            return False
        if write:
            self._handles[handle] = self._handles.pop(handle)  # so that those which were written last come last
        handle.fit(list(self._handles), write=write)
        return True

    def _leave(self, handle: Handle, thread: int) -> None:
        with self._state:
            if handle in self._handles:  # an inherited one is not
                handle.users.remove(thread)
                if handle is not self._handle and not handle.users:
                    self._close(handle)
            self._state.notify_all()

    def _begin(self, *, write: bool, buffers: bool) -> tuple[Handle, Any]:
        while True:
            with suppress(lmdb.MapResizedError):  # another process has just made the file longer than the map
                handle = self._enter(write=write)
                try:
                    return handle, handle.env.begin(write=write, buffers=buffers)
                except BaseException as error:
                    handle.is_tight |= isinstance(error, lmdb.MapResizedError)
                    self._leave(handle, threading.get_ident())
                    raise

    @contextmanager
    def _transaction(self, *, write: bool, buffers: bool = False, syncs: bool = False) -> Iterator[Txn]:
        handle, thread = None, threading.get_ident()
        try:
            with ExitStack() as locked:
                try:
                    if write:
                        locked.enter_context(self.write_lock)
                    handle, raw = self._begin(write=write, buffers=buffers)
                except OSError as error:
                    raise disk.store_error(self.path, error) from None
                with raw:
                    txn = Txn(handle.env, raw, handle.dbs, self.path.name)
                    try:
                        yield txn
                    finally:
                        txn.raw = None  # a traceback that keeps `txn` would keep its slot in the table of readers
            if syncs:
                self._opener.sync_header(handle.env)
        except lmdb.Error as error:
            raise disk.store_error(self.path, error) from None
        finally:
            if handle is not None:
                self._leave(handle, thread)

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
        with self.read() as txn:
            txn.env.reader_check()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Keeps all writers out. A snapshot that begins inside the block has every commit that was ever made."""
        with ExitStack() as locked:
            with disk.naming_errors(self.path):
                locked.enter_context(self.write_lock)
            if self._handle and threading.get_ident() in self._handle.users:
                raise RuntimeError(f"{self.path.name} must not be frozen inside a transaction on it.")
            with self.write(is_repeatable=True):  # shows readers a commit whose writer did not live to announce it
                pass
            yield

    def sizes(self) -> Sizes:
        """It reads no records, and takes no lock."""
        with self.read() as txn:
            return Sizes(sum(table_bytes(txn, table) for table in txn.dbs.values()), maps.allocated(txn.env))

    def require_room(
        self, txn: Txn, size: int, max_bytes: int, reserves: int, *, counts_scheduled: bool = True
    ) -> None:
        """Raises StoreFull unless `size` more bytes fit, both within `max_bytes` and on the disk.

        Earlier stages keep more reserves of disk free, so they stop first and leave the later ones room to drain.
        """
        spare = disk.spare_bytes(self.path, reserves)
        allocated = maps.allocated(txn.env)
        if spare >= size and allocated + size <= max_bytes:
            return
        used = {name: table_bytes(txn, table) for name, table in txn.dbs.items()}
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
