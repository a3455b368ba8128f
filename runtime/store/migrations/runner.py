"""Brings a store of format 1 up to date, one slice to a transaction.

The first transaction writes the new version, so the old release refuses the file from then on. Each later one stores
where to go on together with its slice, so a kill at any instant costs only that slice. The caller holds the write lock.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from restante.runtime.messages.packing import pack, seal, unpack, unseal
from restante.runtime.store import file_locks, local_pool, node
from restante.runtime.store.handles import FORMAT, HEADER, PROGRESS, VERSION
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.migrations import format_1
from restante.topology.errors import StoreError

Step = Callable[[Txn, bytes | None], bytes | None]
LEAVING_SECONDS = 2.0  # for processes that only looked at the version, or that were just told to end


class Progress(NamedTuple):
    step: int
    position: bytes | None


def _steps(tables: Sequence[str]) -> Sequence[Step]:
    if node.OUTBOX.name in tables:
        return format_1.NODE
    return format_1.POOL if local_pool.JOURNAL.name in tables else format_1.REPORT_STORE


def slices(env: Any, path: Path, tables: Sequence[str], lock_file: int) -> Iterator[None]:
    """Yields after each commit. `lock_file` is a descriptor of LMDB's lock file."""
    with env.begin() as raw:
        has_begun = raw.get(PROGRESS, db=env.open_db(HEADER, txn=raw, create=False)) is not None
    if not has_begun:
        with _alone(env, path, lock_file) as raw:
            header = env.open_db(HEADER, txn=raw)
            raw.put(VERSION, b"%d" % FORMAT, db=header)
            raw.put(PROGRESS, seal(pack(Progress(0, None))), db=header)
        yield
    with env.begin(write=True) as raw:
        dropped = [name for name in format_1.DROPPED if name not in tables and raw.get(name.encode()) is not None]
        dbs = {name: env.open_db(name.encode(), txn=raw) for name in [*tables, *dropped]}
        header = env.open_db(HEADER, txn=raw)
    steps = _steps(tables)
    while True:
        with env.begin(write=True) as raw:
            step, position = Progress(*unpack(unseal(raw.get(PROGRESS, db=header), path.name)))
            if step == len(steps):
                for name in dropped:
                    raw.drop(dbs[name])
                raw.delete(PROGRESS, db=header)
                return
            position = steps[step](Txn(env, raw, dbs, path.name), position)
            raw.put(PROGRESS, seal(pack(Progress(step + (position is None), position))), db=header)
        yield


@contextmanager
def _alone(env: Any, path: Path, lock_file: int) -> Iterator[Any]:
    """A write transaction on a file that no other process has open.

    The old release reads the version only as it opens a file, in a write transaction. So a process either shows in
    the lock file now, or will see what this transaction writes.
    """
    deadline = time.monotonic() + LEAVING_SECONDS
    while True:
        if not (holder := file_locks.holder_of(lock_file)):  # a suspended one might never give up LMDB's write lock
            with env.begin(write=True) as raw:
                if not (holder := file_locks.holder_of(lock_file)):
                    yield raw
                    return
        if time.monotonic() > deadline:
            raise StoreError(
                f"{path} must be upgraded to format {FORMAT}, but {holder} has it open with an older "
                "release. Stop that cluster or publisher, and try again; this file was not changed."
            )
        time.sleep(file_locks.POLL_SECONDS)
