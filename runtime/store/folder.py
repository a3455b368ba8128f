"""The data folder: where each thing is, and who may see it.

store/node.lmdb             outboxes and the embedded bus
store/NAME-HASH.pool.lmdb   a receiver's local pool and ledger
store/NAME-HASH.desk.lmdb   a receiver's report store, where its workers leave their results
store/*.lmdb-*              locks, and what swapping.py keeps
store/restoring             a note that a restore has begun and not ended
store/replaced-*/           the stores that a restore has replaced
files/HASH                  the copy of a dropped file, while it is read
run/lock                    held while a cluster runs; nothing in run/ needs a backup
run/NAME-HASH.lock          held by the process that runs a worker
run/NAME-HASH.bell          a FIFO that wakes the worker
run/NAME-HASH.slot          the worker's heartbeat
"""

import fcntl
import os
import re
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from restante.runtime.scheduling.pool import Worker
from restante.runtime.store import disk
from restante.topology.errors import StoreError, UsageError
from restante.topology.names import fingerprint, slug

RESTORING = "restoring"
_STORE = r"(node|[^/]*-[0-9a-f]{12}\.(pool|desk))\.lmdb"
_COMPANION = rf"{_STORE}-(lock|new|origin|origin-new)"
_DROPPED_COPY = r"[0-9a-f]{32}"
_OWN_FILE = re.compile(
    rf"{_STORE}(-writer)?|{_COMPANION}|{RESTORING}|.*-[0-9a-f]{{12}}\.(slot|bell|turn|lock)|lock|thespian\.log(\.old)?"
)


def is_pool(path: Path) -> bool:
    return path.name.endswith(".pool.lmdb")


def is_backed_up(relative_path: str) -> bool:
    return bool(re.fullmatch(f"store/{_STORE}|files/{_DROPPED_COPY}", relative_path))


@cache
def file_name(name: str) -> str:
    """A name that is readable, yet distinct for any two names, even where the file system ignores case."""
    readable = slug(name, "-", keep="A-Za-z0-9_").strip("-")[:60]
    return f"{readable}-{fingerprint(name.encode(), 6)}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = path / "store"
        self.run = path / "run"
        self.files = path / "files"
        self.restoring = self.store / RESTORING
        self.node = self.store / "node.lmdb"
        self._bells: dict[Worker, str] = {}

    def pool(self, receiver: str) -> Path:
        return self.store / f"{file_name(receiver)}.pool.lmdb"

    def report_store(self, receiver: str) -> Path:
        return self.store / f"{file_name(receiver)}.desk.lmdb"

    def pools(self) -> list[Path]:
        return sorted(self.store.glob("*.pool.lmdb"))

    def stores(self) -> list[Path]:
        """The node's first. Includes those of receivers that are not in the topology any more."""
        return sorted(_named(self.store, _STORE), key=lambda path: (path != self.node, path))

    def companions(self) -> list[Path]:
        """The files that belong to a store's present file. Its write lock is not among them: it belongs to the path."""
        return _named(self.store, _COMPANION)

    def dropped_copies(self) -> list[Path]:
        return _named(self.files, _DROPPED_COPY)

    def contents(self) -> list[Path]:
        """All that a backup holds."""
        return [*self.stores(), *self.dropped_copies()]

    def heartbeat(self, worker: Worker) -> Path:
        return self.run / f"{file_name(str(worker))}.slot"

    def worker_lock(self, worker: Worker) -> Path:
        return self.run / f"{file_name(str(worker))}.lock"

    def worker_locks(self) -> list[Path]:
        """Includes the locks of workers that are not in the topology any more."""
        return [path for path in self.run.glob("*.lock") if _OWN_FILE.fullmatch(path.name)]

    def bell(self, worker: Worker) -> str:
        if worker not in self._bells:
            self._bells[worker] = str(self.run / f"{file_name(str(worker))}.bell")
        return self._bells[worker]

    def prepare(self) -> "Folder":
        """Creates the folder, or checks that nobody else can read or replace what is in it."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            for inner in (self.store, self.run):
                _refuse_anothers(inner)
            # A folder that also holds other things keeps its mode; the two inner ones are private in any case.
            if {entry.name for entry in self.path.iterdir()} <= {"store", "run"}:
                _make_private(self.path)
            elif (mode := self.path.stat().st_mode) & stat.S_IWOTH and not mode & stat.S_ISVTX:
                raise UsageError(f"Any user can write to the data folder {self.path}; choose a folder of its own.")
            for inner in (self.store, self.run):
                inner.mkdir(0o700, exist_ok=True)
                _make_private(inner)
        except OSError as error:
            way_out = "Set data_dir= or RESTANTE_DATA."
            if error.errno in disk.WAYS_OUT:
                way_out = f"{disk.WAYS_OUT[error.errno]} Or set another with data_dir= or RESTANTE_DATA."
            raise StoreError(f"The data folder {self.path} cannot be used: {error.strerror}. {way_out}") from None
        return self

    def remove(self) -> None:
        """Deletes Restante's own files, and the two inner folders if nothing else is in them."""
        for inner in (self.store, self.run):
            for path in _own_files(inner):
                path.unlink()
            if not any(inner.iterdir()):
                inner.rmdir()

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> int | None:
        """Takes the cluster's lock, or returns None. The lock lasts until every process has closed the descriptor."""
        descriptor = _open_lock(self.run / "lock")
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def is_running(self) -> bool:
        if not self.run.is_dir():
            return False
        descriptor = self.try_lock(fcntl.LOCK_SH)  # shared, so that two who ask do not take each other for a cluster
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    def wait_for_lock(self, worker: Worker) -> None:
        """Makes this process the only one that runs the worker, until the process ends.

        Unlike flock, a record lock is not shared with forked children. It would end if this process closed any
        descriptor of the file, so the file serves nothing else.
        """
        fcntl.lockf(_open_lock(self.worker_lock(worker)), fcntl.LOCK_EX)

    def is_held(self, worker: Worker) -> bool:
        """Whether another process runs the worker. A pid would not tell, since it outlasts its process as a zombie."""
        descriptor = _open_lock(self.worker_lock(worker))
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def open_bell(self, worker: Worker) -> int:
        """A descriptor that becomes readable when `ring` is called."""
        with suppress(FileExistsError):
            os.mkfifo(self.bell(worker), 0o600)
        return os.open(self.bell(worker), os.O_RDWR | os.O_NONBLOCK)

    def ring(self, worker: Worker) -> None:
        """Tells a worker to look in the store. One that is not running will look when it starts."""
        with suppress(OSError):
            descriptor = os.open(self.bell(worker), os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, b"!")
            finally:
                os.close(descriptor)


def _open_lock(path: Path) -> int:
    with disk.naming_errors(path):
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _named(inner: Path, pattern: str | re.Pattern[str]) -> list[Path]:
    return [path for path in inner.glob("*") if re.fullmatch(pattern, path.name)]


def _own_files(inner: Path) -> list[Path]:
    return _named(inner, _OWN_FILE)


def _refuse_anothers(inner: Path) -> None:
    """`store` and `run` are common names, and a folder of the user's must not be made private."""
    is_open = inner.is_dir() and inner.stat().st_mode & 0o077
    if is_open and {path.name for path in inner.iterdir()} - {"lost+found"} and not _own_files(inner):
        raise UsageError(f"{inner} holds files that are not Restante's; choose a data folder of its own.")


def _make_private(path: Path) -> None:
    status = path.stat()
    if status.st_uid != os.geteuid():
        raise UsageError(f"The data folder {path} belongs to user {status.st_uid}; run as that user.")
    if status.st_mode & 0o077:
        path.chmod(0o700)
