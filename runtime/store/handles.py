"""Opens an LMDB file: checks it for damage, upgrades it to this release's format, and opens its tables."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lmdb

from restante.runtime.store import disk, swapping
from restante.runtime.store.damage import DamagedStore, require_whole
from restante.runtime.store.file_locks import WriteLock
from restante.topology.errors import CommitInDoubt, StoreError

FORMAT = 2
HEADER, VERSION, PROGRESS = b"format", b"version", b"migration"  # a table of every file, and its keys
MAX_TABLES = 64
_MAP_BYTES = 2**38  # address space only; it is large from the start, because growing it disturbs other processes
# Takes the environment, its path, its tables and its lock file's descriptor, and yields after each commit.
Upgrade = Callable[[Any, Path, Sequence[str], int], Iterator[None]]


class Sync(enum.Enum):
    """LMDB commits with two writes that wait for the disk: the pages, and then the header that points to them."""

    BEFORE_VISIBLE = enum.auto()  # other processes see a commit only when it is on disk, so they may act on it
    AFTER_VISIBLE = enum.auto()  # the header is waited for outside the lock, and a writer may choose not to wait
    NEVER = enum.auto()  # for the testing kit


@dataclass(eq=False)
class Handle:
    env: Any
    inode: int
    is_writable: bool
    dbs: dict[str, Any] = field(default_factory=dict)
    users: list[int] = field(default_factory=list)  # the thread of each transaction


@dataclass
class Opener:
    """Opens one store again and again, and refuses any other file that has taken its place."""

    path: Path
    tables: Sequence[str]
    max_bytes: int
    sync: Sync
    upgrade: Upgrade
    origin: swapping.FileId | None = None  # of the file, once it has been opened

    def is_replaced(self) -> bool:
        try:
            return self.origin is not None and swapping.origin(self.path) != self.origin
        except FileNotFoundError:
            return True

    def _require_same_file(self) -> None:
        if self.is_replaced():  # what was written to the old one would vanish
            raise StoreError(f"{self.path} was removed or replaced while in use; restart this program.")

    def _open(self, closing: ExitStack, *, write: bool) -> Handle:
        with swapping.steady(self.path):
            self._require_same_file()
            env = lmdb.open(
                str(self.path),
                subdir=False,
                readonly=not write,
                mode=0o600,
                map_size=max(_MAP_BYTES, 4 * self.max_bytes),
                max_dbs=MAX_TABLES,
                max_readers=2048,
                sync=self.sync is not Sync.NEVER,
                metasync=self.sync is Sync.BEFORE_VISIBLE,
                readahead=False,
            )
            require_whole(closing.enter_context(env), self.path)
            self.origin = swapping.origin(self.path)
            return Handle(env, self.path.stat().st_ino, write)

    def to_read(self) -> Handle | None:
        """Returns None if the file must be written first."""
        self._require_same_file()
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        with ExitStack() as closing:
            handle = self._open(closing, write=False)
            if self._is_outdated(handle.env):
                return None
            try:
                handle.dbs = {name: handle.env.open_db(name.encode(), create=False) for name in self.tables}
            except lmdb.NotFoundError:
                return None
            closing.pop_all()
        return handle

    def to_write(self, held: WriteLock) -> Handle:
        self._require_same_file()
        swapping.clear(self.path)
        is_new = not self.path.exists()
        with ExitStack() as closing:
            if self._is_outdated((handle := self._open(closing, write=True)).env):
                self._migrate(handle.env, held)
                handle = self._open(closing, write=True)
            (env := handle.env).reader_check()
            with env.begin(write=True) as raw:
                raw.put(VERSION, b"%d" % FORMAT, db=env.open_db(HEADER, txn=raw), overwrite=False)
                handle.dbs = {name: env.open_db(name.encode(), txn=raw) for name in self.tables}
            self.sync_header(env)  # the last writer may have died between its commit and its sync
            if is_new and self.sync is not Sync.NEVER:
                disk.sync_folders(self.path)
            closing.pop_all()
        return handle

    def _is_outdated(self, env: Any) -> bool:
        """Whether the file needs an upgrade. Refuses one whose format is unknown."""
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

    def _migrate(self, env: Any, held: WriteLock) -> None:
        """Upgrades the file and closes `env`, whose locks end anyway when any descriptor of the lock file closes."""
        with open(f"{self.path}-lock", "rb") as lock_file, env:
            for _ in self.upgrade(env, self.path, self.tables, lock_file.fileno()):
                held.renew()

    def sync_header(self, env: Any) -> None:
        try:
            if self.sync is Sync.AFTER_VISIBLE:
                env.sync(True)
        except lmdb.Error as error:
            raise CommitInDoubt(
                f"{self.path} could not be synced: {error}. Its last commit may stand or not, so publish those "
                "messages again only with their ids. Check the disk."
            ) from None
