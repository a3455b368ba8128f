"""Finds and ends the processes that users' code has started, so that none outlives its worker.

A process may leave its parent, its group, its session and its environment, but it keeps its resource limits. So each
worker marks itself with a limit of its own on resident memory: Linux does not enforce that one, and the mark is far
above any memory. Other systems cannot read another process's limits, so there such processes end only with the
cluster's process group.
"""

import hashlib
import os
import resource
import signal
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from restante.actors.activity import activity_of
from restante.runtime.faults.logs import log

_POLL_SECONDS = 0.002


def adopt(lock: Path) -> None:
    """A new worker calls this with its lock. It ends what earlier holders started, and then marks this process."""
    if sys.platform != "linux":
        return
    end([lock])
    try:
        resource.setrlimit(resource.RLIMIT_RSS, (_mark(lock), resource.RLIM_INFINITY))
    except ValueError:
        log.warning("Processes that handlers start may outlive their worker; run with `ulimit -m unlimited`.")


def kill(locks: Iterable[Path]) -> bool:
    """Kills those workers and all that they have started. Returns whether any was still running."""
    pids = _marked({_mark(lock) for lock in locks if lock.exists()})
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(pids)


def end(locks: Collection[Path]) -> None:
    """Like `kill`, but returns only when the processes are gone."""
    while kill(locks):
        time.sleep(_POLL_SECONDS)


def _mark(lock: Path) -> int:
    """A hash of the lock file's inode. An open file keeps its inode, so no other worker has the same mark."""
    status = lock.stat()
    return 2**62 + int.from_bytes(hashlib.blake2b(b"%d %d" % (status.st_dev, status.st_ino), digest_size=7).digest())


def _marked(marks: Collection[int]) -> list[int]:
    found = []
    if sys.platform == "linux":
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with suppress(ProcessLookupError, PermissionError):  # gone, or another user's
                if resource.prlimit(pid, resource.RLIMIT_RSS)[0] in marks and activity_of(pid).is_alive:
                    found.append(pid)
    return found
