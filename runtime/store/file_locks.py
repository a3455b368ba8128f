"""Who holds a store: the lock that its writers take, and the one that LMDB takes for each process that has it open.

LMDB's own write lock is a mutex that names no holder and cannot be interrupted. So writers first take a POSIX lock on
an empty file beside the store, and never wait for the mutex. This lock only makes a wait explainable: the
mutex is still taken, and is what keeps the data safe.
"""

import errno
import fcntl
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar, NamedTuple

BLOCKING_SECONDS = 5.0  # no healthy transaction takes this long
_SUSPENDED_SECONDS = 1.0  # a holder that is suspended is reported after this; a profiler suspends one for less
POLL_SECONDS = 0.01
_PIDS_START = 2**62  # the write lock is on the bytes before this, and each process has one of those after it
_GAP_SECONDS = 0.0002  # a busy store's lock is free only for moments

if sys.platform == "linux":
    _FLOCK, _FLOCK_FIELDS = struct.Struct("hhqqi4x"), ("type", "whence", "start", "length", "pid")
else:
    _FLOCK, _FLOCK_FIELDS = struct.Struct("qqihh"), ("start", "length", "pid", "type", "whence")


class Holder(NamedTuple):
    pid: int  # 0 if it is in another container
    length: int  # of the locked range

    def __str__(self) -> str:
        return f"process {self.pid}" if self.pid else "a process in another container"


def holder_of(descriptor: int) -> Holder | None:
    """One other process that has a lock on the file's first byte."""
    question = {"type": fcntl.F_WRLCK, "whence": os.SEEK_SET, "start": 0, "length": 1, "pid": 0}
    packed = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(*map(question.get, _FLOCK_FIELDS)))
    answer = dict(zip(_FLOCK_FIELDS, _FLOCK.unpack(packed)))
    return None if answer["type"] == fcntl.F_UNLCK else Holder(answer["pid"], answer["length"])


def is_suspended(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process. False where the system does not say."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def _now_ms() -> int:
    return time.monotonic_ns() // 10**6 + 1


class WriteLock:
    """The lock that a store's writers take, across threads and processes.

    The length of the locked range is the monotonic clock's reading in milliseconds. So another process that asks who
    holds the lock also learns since when, and the holder writes nothing to say so.
    """

    waiting: ClassVar[Callable[[], AbstractContextManager[object]]] = nullcontext  # surrounds each wait for a process

    def __init__(self, store: Path) -> None:
        self._store = store
        self._descriptor = -1
        self.reset()

    def reset(self) -> None:
        """A forked child holds nothing that its parent held."""
        self._threads = threading.RLock()
        self._depth = 0

    def _opened(self) -> int:
        if self._descriptor < 0:
            self._descriptor = os.open(f"{self._store}-writer", os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        return self._descriptor

    def claim_pid(self) -> None:
        """Raises BlockingIOError if a process of another PID namespace uses the store under the same id.

        LMDB tells readers apart by their ids, and refuses the second too. But its claim ends whenever a handle
        is closed for a moment, so a newcomer could push out a process that has been running for long.
        """
        fcntl.lockf(self._opened(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _PIDS_START + os.getpid())

    def acquire(self) -> None:
        self._threads.acquire()
        self._depth += 1
        try:
            if not self._try(fcntl.LOCK_NB):
                with WriteLock.waiting():
                    while not self._try(0):
                        time.sleep(POLL_SECONDS)
                self.renew()
        except BaseException:
            self.release()
            raise

    def acquire_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        if not self._threads.acquire(timeout=seconds):
            return False
        self._depth += 1
        is_held = False
        try:
            while not (is_held := self._try(fcntl.LOCK_NB)) and time.monotonic() < deadline:
                time.sleep(_GAP_SECONDS)
        finally:
            if not is_held:
                self.release()
        return is_held

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()

    def _try(self, flags: int) -> bool:
        try:
            fcntl.lockf(self._opened(), fcntl.LOCK_EX | flags, _now_ms())
        except OSError as error:
            # The kernel knows nothing of threads, and so may see a deadlock where there is none.
            if self._descriptor < 0 or error.errno not in (errno.EAGAIN, errno.EACCES, errno.EDEADLK):
                raise
            return False
        return True

    def renew(self) -> None:
        """Restarts the time for which the lock seems held, to show that its holder is making progress."""
        self._try(fcntl.LOCK_NB)

    def release(self) -> None:
        self._depth -= 1
        try:
            if not self._depth and self._descriptor >= 0:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _PIDS_START)
        finally:
            self._threads.release()

    def blockage(self) -> str:
        """Waits for the present holder to let go or renew. If it is stuck instead, returns a text that names it."""
        first = holder = holder_of(self._opened())
        while holder and holder == first:
            seconds = (_now_ms() - holder.length) / 1000
            if seconds > BLOCKING_SECONDS or (seconds > _SUSPENDED_SECONDS and is_suspended(holder.pid)):
                return (
                    f"Nothing can be written to {self._store.name}: {holder} has held its write lock for "
                    f"{seconds:,.0f} s. If that process is suspended, resume it or end it; nothing accepted is lost."
                )
            time.sleep(POLL_SECONDS)
            holder = holder_of(self._descriptor)
        return ""

    @property
    def is_held_elsewhere(self) -> bool:
        return holder_of(self._opened()) is not None
