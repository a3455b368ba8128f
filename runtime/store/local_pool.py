"""A receiver's stores: the local pool, with its frames and ledger, and the desk where workers leave reports.

The desk is a file of its own so that a worker never waits for the lock of the deferral actor.
"""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from restante.runtime.rules.batches import Batch
from restante.runtime.rules.ledger import Summary
from restante.runtime.store.lmdb_file import LmdbFile, Sync, Txn
from restante.runtime.store.records import Blobs, Entry, Lanes, Records, table_names

META = Records("meta")
FRAMES = Blobs("frames")  # by place
ARRIVALS = Lanes("arrivals")  # by source and class: Arrived, numbered by place
ADMITTED = Lanes("admitted")  # the same, for frames that the ledger has taken in and not yet settled
CURSORS = Records("cursors")  # by source, epoch and class: the last number stored
DUPLICATES = Records("duplicates")  # by class
COMMANDS = Lanes("commands")
BATCHES = Records("batches")  # by id and slot
MEMOS = Records("memos")  # by object: what a handler remembered. Workers read it, so it is not in the journal.
FOLLOW_UPS = Lanes("follow_ups")  # stored drafts, until formation has moved them to the outbox
TRACED = Records("traced")  # by message: the trace of one that is unsettled, and its present wait
JOURNAL = Records("journal")
LEDGER = {
    name: Records(f"ledger.{name}")
    for name in "heads later present left_out failed waiters wanted referrers doomed frames admitted pages".split()  # noqa: SIM905
}

REPORTS = Records("reports")  # by batch
WILLS = Records("wills")  # by batch: the report that stands if the worker dies


class Arrived(NamedTuple):
    epoch: int
    after: Mapping[str, int]
    revision: int
    first: int  # of its messages' numbers
    last: int


def open_pool(path: Path, max_bytes: int = 0, *, durable: bool = True) -> LmdbFile:
    tables = table_names(META, FRAMES, ARRIVALS, ADMITTED, CURSORS, DUPLICATES, COMMANDS, BATCHES)
    tables += table_names(MEMOS, FOLLOW_UPS, TRACED, JOURNAL, *LEDGER.values())
    return LmdbFile.open(path, tables, max_bytes, Sync.BEFORE_VISIBLE if durable else Sync.NEVER)


def open_desk(path: Path, *, durable: bool = True) -> LmdbFile:
    return LmdbFile.open(path, table_names(REPORTS, WILLS), 0, Sync.BEFORE_VISIBLE if durable else Sync.NEVER)


def new_pool_id() -> int:
    return secrets.randbits(63)


def read_summary(txn: Txn) -> Summary:
    summary = Summary(**META.get(txn, "summary", {}))
    summary.counts = {name: list(counts) for name, counts in summary.counts.items()}
    return summary


def read_batch(txn: Txn, key: tuple[int, int]) -> Batch:
    return Batch(*BATCHES.get(txn, key))


def next_place(txn: Txn) -> int:
    META.put(txn, "place", place := META.get(txn, "place", 0) + 1)
    return int(place)


def post_command(txn: Txn, command: Sequence[Any]) -> int:
    COMMANDS.append(txn, "", [Entry(number := next_place(txn), 1, command)])
    return number
