"""Opens an LMDB file: checks it for damage, upgrades it to this release's format, and opens its tables."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import lmdb

from restante.runtime.store import disk, maps, swapping
from restante.runtime.store.damage import DamagedStore, require_whole
from restante.runtime.store.file_locks import WriteLock
from restante.runtime.store.folder import RESTORING
from restante.topology.errors import CommitInDoubt, StoreError

FORMAT = 2
HEADER, VERSION, PROGRESS = b"format", b"version", b"migration"  # a table of every file, and its keys
MAX_TABLES = 64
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
    is_tight: bool  # see maps.py
    dbs: dict[str, Any] = field(default_factory=dict)
    users: list[int] = field(default_factory=list)  # the thread of each transaction

    def fit(self, all_handles: Sequence["Handle"], *, write: bool) -> None:
        """Gives a tight map room for a transaction, at the cost of the first handles that are idle."""
        roomy = [each for each in all_handles if each.is_tight and maps.has_room_to_write(each.env)]
        idle = [each for each in roomy if not each.users and not (write and each is self)]
        for each in idle[: max(0, len(roomy) - maps.MOST_ROOMY)]:
            each._remap(write=False)
        if not self.users and maps.spare(self.env) < maps.room(write=write):
            self._remap(write=write)

    def _remap(self, *, write: bool) -> None:
        try:
            maps.fit(self.env, write=write)
        except lmdb.Error:
            self.inode, self.is_tight = -1, False  # it is closed now, so its owner has to open the file anew
            raise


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
        if self.path.with_name(RESTORING).exists():
            raise StoreError(
                f"A restore into {self.path.parents[1]} is under way, or was interrupted. Wait for it, or run "
                "`restante restore` again."
            )
        if self.is_replaced():  # what was written to the old one would vanish
            raise StoreError(f"{self.path} was removed or replaced while in use; restart this program.")

    def _open(self, closing: ExitStack, *, write: bool) -> Handle:
        with swapping.steady(self.path):
            self._require_same_file()
            env, is_tight = self._mapped(write=write)
            require_whole(closing.enter_context(env), self.path)
            self.origin = swapping.origin(self.path)
            return Handle(env, self.path.stat().st_ino, write, is_tight)

    def _mapped(self, *, write: bool) -> tuple[Any, bool]:
        """The environment, and whether its map is tight."""
        with_map = partial(
            lmdb.open,
            str(self.path),
            subdir=False,
            readonly=not write,
            mode=0o600,
            max_dbs=MAX_TABLES,
            max_readers=2048,
            sync=self.sync is not Sync.NEVER,
            metasync=self.sync is Sync.BEFORE_VISIBLE,
            readahead=False,
        )
        if maps.limit() is None:
            with suppress(lmdb.MemoryError):
                return with_map(map_size=maps.huge(self.max_bytes)), False
        size = self.path.stat().st_size if self.path.exists() else 0
        return with_map(map_size=size + maps.room(write=write)), True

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
