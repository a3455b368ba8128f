"""A receiver's two stores: the local pool, with its frames and its ledger, and the report store.

Workers leave their reports in a file of its own, so that they never wait for the lock of the deferral actor. Frames and
commands take their ids from one counter of the pool, so the ids give the order in which they came.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restante.runtime.ledger.batches import Batch, read_batch
from restante.runtime.ledger.commands import Command
from restante.runtime.ledger.records import POSITION_MASK
from restante.runtime.ledger.summary import Summary
from restante.runtime.messages.frames import FrameView, NodeStream
from restante.runtime.messages.structs import reader
from restante.runtime.scheduling.streams import Cursor, Stream
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Blobs, Entry, Lanes, Records, table_names

META = Records("meta", is_plain=True)
FRAMES = Blobs("frames")  # by frame id
KEPT = Records("kept")  # by frame id, if it has shed its settled messages: the first positions of the others
ARRIVALS = Lanes("arrivals")  # by source and class: Arrived, numbered by frame id
ADMITTED = Lanes("admitted")  # the same, for frames that the ledger has taken in and not yet settled
CURSORS = Records("cursors")  # by NodeStream: Cursor
WRITERS = Records("writers")  # by NodeStream and writer: LastWritten
ANNOUNCED = Records("announced")  # by NodeStream: the last number that another node has accepted
DUPLICATES = Records("duplicates")  # by class
COMMANDS = Lanes("commands")
BATCHES = Records("batches", is_plain=True)  # by BatchKey
MEMOS = Records("memos")  # by object: what a handler remembered. Workers read it, so it is not in the journal.
FOLLOW_UPS = Lanes("follow_ups")  # stored drafts, until formation has moved them to the outbox
REQUESTS = Lanes("requests")  # by source and class: the keys of missing parents, until their source has them
TRACED = Records("traced")  # by message: the trace of one that is unsettled, and its present wait
JOURNAL = Records("journal")
_LEDGER_TABLES = "heads later present left_out failed waiters wanted referrers doomed late strangers frames pages"
_LEDGER_TABLES += " versions last_versions requests"
LEDGER = {name: Records(f"ledger.{name}", is_plain=True) for name in _LEDGER_TABLES.split()}

REPORTS = Records("reports", is_plain=True)  # by batch id
CRASH_REPORTS = Records("wills", is_plain=True)  # by batch id: the report that stands if the worker dies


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


class LastWritten(NamedTuple):
    """The last message of one writer that the pool has stored."""

    number: int = 0
    frame_id: int = 0


class BatchKey(NamedTuple):
    batch_id: int
    worker_index: int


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
    *table_names(BATCHES, MEMOS, FOLLOW_UPS, REQUESTS, TRACED, JOURNAL, *LEDGER.values()),
]
REPORT_TABLES = table_names(REPORTS, CRASH_REPORTS)


def new_pool_id() -> int:
    return secrets.randbits(63)


_read_summary = reader(Summary)


def read_summary(txn: Txn) -> Summary:
    return _read_summary(META.get(txn, "summary", {}))


def read_cursor(txn: Txn, stream: NodeStream) -> Cursor:
    return Cursor(*CURSORS.get(txn, stream, ()))


def cursors(txn: Txn) -> dict[NodeStream, Cursor]:
    return {NodeStream(*stream): Cursor(*cursor) for stream, cursor in CURSORS.items(txn)}


def announced(txn: Txn) -> dict[NodeStream, int]:
    return {NodeStream(*stream): number for stream, number in ANNOUNCED.items(txn)}


def epochs_of(txn: Txn, source: str) -> tuple[int, ...]:
    """In the order in which they were first seen. Each but the last is a store that its node has lost."""
    return tuple(META.get(txn, ("epochs", source), ()))


def note_epoch(txn: Txn, source: str, epoch: int) -> None:
    if epoch not in (known := epochs_of(txn, source)):
        META.put(txn, ("epochs", source), (*known, epoch))


def read_frame(txn: Txn, frame_id: int) -> PooledFrame:
    """For a frame that the ledger has admitted."""
    view, kept = FrameView(FRAMES.get(txn, frame_id)), KEPT.get(txn, frame_id)
    return PooledFrame(view, {first: at for at, first in enumerate(kept)} if kept else range(view.count))


def open_batches(txn: Txn) -> list[BatchKey]:
    return [BatchKey(*key) for key in BATCHES.keys(txn)]


def open_batch(txn: Txn, key: BatchKey) -> Batch:
    return read_batch(BATCHES.get(txn, key))


def newest_id(txn: Txn) -> int:
    return int(META.get(txn, "place", 0))


def next_id(txn: Txn) -> int:
    """For a frame or a command."""
    META.put(txn, "place", following := newest_id(txn) + 1)
    return following


def post_command(txn: Txn, command: Command) -> int:
    COMMANDS.append(txn, "", [Entry(command_id := next_id(txn), 1, command)])
    return command_id
