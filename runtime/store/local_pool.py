"""A receiver's stores: the local pool, with its frames and ledger, and the desk where workers leave reports.

The desk is a file of its own so that a worker never waits for the lock of the deferral actor.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from restante.runtime.ledger.batches import Batch
from restante.runtime.ledger.ledger import Summary
from restante.runtime.ledger.lifecycle import POSITION_MASK
from restante.runtime.messages.frames import FrameView
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.streams import Cursor, Stream
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Blobs, Entry, Lanes, Records, table_names

META = Records("meta")
FRAMES = Blobs("frames")  # by place
KEPT = Records("kept")  # by place, if a frame has shed its settled messages: the first positions of the others
ARRIVALS = Lanes("arrivals")  # by source and class: Arrived, numbered by place
ADMITTED = Lanes("admitted")  # the same, for frames that the ledger has taken in and not yet settled
CURSORS = Records("cursors")  # by source, epoch and class: Cursor
WRITERS = Records("writers")  # by source, epoch, class and writer: the last number stored, and its place
ANNOUNCED = Records("announced")  # by source, epoch and class: the last number that another node has accepted
DUPLICATES = Records("duplicates")  # by class
COMMANDS = Lanes("commands")
BATCHES = Records("batches")  # by id and worker index
MEMOS = Records("memos")  # by object: what a handler remembered. Workers read it, so it is not in the journal.
FOLLOW_UPS = Lanes("follow_ups")  # stored drafts, until formation has moved them to the outbox
TRACED = Records("traced")  # by message: the trace of one that is unsettled, and its present wait
JOURNAL = Records("journal")
_LEDGER_TABLES = "heads later present left_out failed waiters wanted referrers doomed late strangers frames pages"
LEDGER = {name: Records(f"ledger.{name}") for name in _LEDGER_TABLES.split()}

REPORTS = Records("reports")  # by batch
CRASH_REPORTS = Records("wills")  # by batch: the report that stands if the worker dies


class Arrived(NamedTuple):
    epoch: int
    after: Mapping[Stream, int]
    revision: int
    first: int  # of its messages' numbers
    last: int
    stored_at: float = math.inf

    @property
    def accepted_at(self) -> float:
        """Numbers stay ahead of the time after a clock that ran ahead."""
        return min(self.first / 1e9, self.stored_at)


class PooledFrame(NamedTuple):
    view: FrameView
    positions: Sequence[int] | Mapping[int, int]  # where each message is now, by where it was when it was admitted

    def position(self, message_id: int) -> int:
        return self.positions[message_id & POSITION_MASK]

    def first_positions(self) -> list[int]:
        return list(self.positions)


AUDIT_WANTED = "audit wanted"  # in META, until the first worker has read the receipts for a drain


POOL_TABLES = [
    *table_names(META, FRAMES, KEPT, ARRIVALS, ADMITTED, CURSORS, WRITERS, ANNOUNCED, DUPLICATES, COMMANDS),
    *table_names(BATCHES, MEMOS, FOLLOW_UPS, TRACED, JOURNAL, *LEDGER.values()),
]
REPORT_TABLES = table_names(REPORTS, CRASH_REPORTS)


def new_pool_id() -> int:
    return secrets.randbits(63)


def read_summary(txn: Txn) -> Summary:
    summary = Summary(**META.get(txn, "summary", {}))
    summary.counts = {name: list(counts) for name, counts in summary.counts.items()}
    summary.outage_pause, summary.rate_pause = Pause(*summary.outage_pause), Pause(*summary.rate_pause)
    return summary


def read_cursor(txn: Txn, stream: tuple[str, int, str]) -> Cursor:
    return Cursor(*CURSORS.get(txn, stream, ()))


def epochs_of(txn: Txn, source: str) -> tuple[int, ...]:
    """In the order in which they were first seen. Each but the last is a store that its node has lost."""
    return tuple(META.get(txn, ("epochs", source), ()))


def note_epoch(txn: Txn, source: str, epoch: int) -> None:
    if epoch not in (known := epochs_of(txn, source)):
        META.put(txn, ("epochs", source), (*known, epoch))


def read_frame(txn: Txn, place: int) -> PooledFrame:
    """For a frame that the ledger has admitted."""
    view, kept = FrameView(FRAMES.get(txn, place)), KEPT.get(txn, place)
    return PooledFrame(view, {first: at for at, first in enumerate(kept)} if kept else range(view.count))


def read_batch(txn: Txn, key: tuple[int, int]) -> Batch:
    return Batch(*BATCHES.get(txn, key))


def next_place(txn: Txn) -> int:
    META.put(txn, "place", place := META.get(txn, "place", 0) + 1)
    return int(place)


def post_command(txn: Txn, command: Sequence[Any]) -> int:
    COMMANDS.append(txn, "", [Entry(number := next_place(txn), 1, command)])
    return number
