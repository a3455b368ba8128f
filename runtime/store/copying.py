"""Copies a snapshot of a store into a fresh file, record by record.

LMDB's own copy moves whole pages. Their gaps, their tails and the keys of branch pages hold bytes of deleted records.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lmdb

from restante.runtime.store import disk
from restante.runtime.store.damage import DamagedStore
from restante.runtime.store.handles import MAX_TABLES
from restante.runtime.store.lmdb_file import Txn, table_bytes

_SLICE_BYTES = 8 * 2**20  # to a transaction, whose pages are in memory until it commits
_RECORD_BYTES = 500  # what Python needs to hold one
_PAGES_TO_A_SYNC = 4096  # one sync at the end could take so long that the caller would seem stuck
_SLACK_BYTES = 2**20  # for the header, the list of tables, and the pages that each commit leaves free


def copy(txn: Txn, to: Path, on_progress: Callable[[], None] = lambda: None) -> None:
    """Writes every table, known to this release or not, to a new private file, which is on disk when this returns.

    `txn` should have `buffers`. If this fails, the caller removes the file.
    """
    names = [bytes(name) for name in txn.raw.cursor().iternext(values=False)]
    tables = {name: txn.env.open_db(name, txn=txn.raw, create=False) for name in names}
    size = sum(table_bytes(txn, table) for table in tables.values()) + _SLACK_BYTES
    with disk.naming_errors(to):
        if disk.spare_bytes(to) < size:
            raise disk.no_room_to_copy(to, txn.name, size)
        with lmdb.open(
            str(to), size + size // 4, subdir=False, mode=0o600, max_dbs=MAX_TABLES, lock=False, sync=False
        ) as env:
            synced = 0
            for name, table in tables.items():
                fresh, copied = env.open_db(name), 0
                for records in _slices(txn, table):
                    with env.begin(write=True) as raw:
                        copied += raw.cursor(fresh).putmulti(records, append=True)[1]
                    if env.info()["last_pgno"] > synced + _PAGES_TO_A_SYNC:
                        env.sync(True)
                        synced = env.info()["last_pgno"]
                    on_progress()
                if copied != txn.raw.stat(table)["entries"]:
                    raise DamagedStore(
                        Path(txn.env.path()), f"its table {name.decode()!r} has records out of order or missing"
                    )
            env.sync(True)


def _slices(txn: Txn, table: Any) -> Iterator[list[Any]]:
    records, size = [], 0
    for record in txn.raw.cursor(table):
        records.append(record)
        size += len(record[1]) + _RECORD_BYTES
        if size >= _SLICE_BYTES:
            yield records
            records, size = [], 0
    if records:
        yield records
