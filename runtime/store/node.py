"""The node's store: each source's outbox, and the embedded bus with a queue for each receiver.

Invariants:

1. All sources draw their messages' numbers from one counter, so numbers give the order of acceptance on the node.
2. A frame's bytes are stored once, in FRAMES. What moves is a small entry that has the frame's last number: sending
   moves it from OUTBOX to BUS, and routing from BUS to the QUEUES of its receivers. Each move is one transaction.
3. An entry leaves a queue only when its receiver has the frame on disk. The frame is deleted with its last entry.
4. A queue's entries form a chain: each names the number before it, so that a receiver notices a gap.
"""

import secrets
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from restante.runtime.messages.frames import FrameView
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store import high_water, latest, schedule
from restante.runtime.store.ids import ANSWERS, IDS, OWN_IDS, REQUESTS
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.records import Blobs, Entry, Lanes, Records, table_names
from restante.topology.app import Route, Topology
from restante.topology.errors import DamagedRecord, UsageError

META = Records("meta")  # single values, such as the store's Identity and the counter of numbers
DUPLICATES = Records("duplicates")  # by source and class: how many messages were dropped for a known id
FRAMES = Blobs("frames")  # by source, class and last number
OUTBOX = Lanes("outbox")  # by source and class: Unrouted
BUS = Lanes("bus")  # by source and class: Unrouted
QUEUES = Lanes("queues")  # by Queue: Queued
ROUTED = Records("routed")  # by source and class, and also by Queue: the last number that was routed
REFERENCES = Records("holds")  # by frame: how many queues point to it, if more than one does
REGISTERED = Lanes("registered")  # by pool.KeyLane: registered_keys.Registered
RESENDS = Records("resends")  # by source and class: True while keys are registered for a resend
TOUCHED = Lanes("touched")  # by source and class: the keys that were published during a resend
UNFORMED = Records("unformed")  # by source, class and key: why its former failed, or what could not be decoded
SETTLED = Records("settled")  # by source, class and state: failures superseded or discarded, and rows applied in cuts
FEEDS = Records("feeds")  # by source and feed: FeedState
SENT = Records("sent")  # by table and row; see sent_rows
PEERS = Records("peers")  # by node: Peer
ACTIONS = Lanes("actions")  # what operators did
TABLES = (
    table_names(
        *(
            META,
            high_water.HIGH_WATER,
            DUPLICATES,
            IDS,
            OWN_IDS,
            REQUESTS,
            FRAMES,
            OUTBOX,
            BUS,
            QUEUES,
            ROUTED,
            REFERENCES,
        ),
        *(REGISTERED, RESENDS, TOUCHED, UNFORMED, SETTLED, latest.WATCHED, latest.LATEST, FEEDS, SENT, PEERS, ACTIONS),
        ANSWERS,
    )
    + schedule.TABLES
)

RESTORED = "restored"  # in META, here and in each pool: messages up to this number may have been applied before
PeerBacklog = Mapping[tuple[str, str], int]  # how many messages, by receiver and class


class Identity(NamedTuple):
    topology: str
    epoch: int  # drawn when the store is made, which tells it from an earlier store of the same node


class Queue(NamedTuple):
    """Names the queue of one stream for one receiver."""

    receiver: str
    source: str
    name: str

    @property
    def stream(self) -> Stream:
        return self.source, self.name


class Unrouted(NamedTuple):
    """The value of a frame's entry until routing has queued it."""

    size: int  # the frame's bytes
    after: Mapping[Stream, int]  # for other streams of this node, a number that the receiver must admit first
    only: str  # the one receiver that a resend is for


class Queued(NamedTuple):
    """The value of a frame's entry in one receiver's queue."""

    size: int
    after: Mapping[Stream, int]  # only the streams that this receiver gets
    previous: int  # the last number that was queued for this receiver before the frame
    ops: bytes | None  # what to use in place of the frame's own ops, if the route's filter changed them


class Peer(NamedTuple):
    """The last heartbeat of another node."""

    heard_at: float
    backlog: PeerBacklog  # what it had for this node


class Backlog(NamedTuple):
    """Messages of one source and class that one table holds for one receiver."""

    receiver: str
    source: str
    name: str
    messages: int
    entries: Iterator[Entry]


class TableCopy(NamedTuple):
    rows_done: int
    rows_in_all: int | None  # an estimate; None once all are read


class CopyState(NamedTuple):
    """What `status` says of tables that are copied or followed."""

    capture: str = ""  # its kind
    retained_bytes: int | None = None  # of the source's own log
    rows_done: int = 0  # of the first copy
    rows_in_all: int | None = None  # an estimate; None once the first copy is over
    as_of: float | None = None  # the target has all that the source had at this time
    is_current: bool = False  # and nothing has been seen to change since
    inconsistency: str | None = None  # for a sync: why the target may show a state that the source never had
    tables: Mapping[str, Sequence[Any]] = {}  # by class, during the first copy: a TableCopy


class FeedState(NamedTuple):
    cursor: bytes | None = None
    drained: int = 0  # the last drain for which the feed has caught up
    failures: int = 0  # in a row
    error: str = ""
    is_forked: bool = False  # the source has lost the past that was read, and an operator must agree to go on
    is_away: bool = False  # the failure is an outage
    accepted: bytes | None = None  # the cursor to go on from, if the feed is forked and the operator agrees
    problems: Sequence[str] = ()  # shown in `status`, while the rest of the feed goes on
    copy: Sequence[Any] = ()  # a CopyState


def claim(node: LmdbFile, app: Topology | str) -> int:
    """Marks a new store as this topology's, refuses another's, and returns the store's epoch."""
    topology = app if isinstance(app, str) else app.name
    with node.read() as txn:
        stored = META.get(txn, "identity")
    if stored is None:
        with node.write() as txn:  # another process may have claimed it since the read
            META.put(txn, "identity", stored := META.get(txn, "identity") or Identity(topology, secrets.randbits(63)))
    if (identity := Identity(*stored)).topology != topology:
        raise UsageError(
            f"The data folder {node.path.parents[1]} belongs to the topology {identity.topology!r}, not {topology!r}; "
            "give each its own data_dir= or RESTANTE_DATA."
        )
    return identity.epoch


def last_number(txn: Txn) -> int:
    return int(META.get(txn, "number", 0))


def next_numbers(txn: Txn, count: int, now: float) -> range:
    """Draws numbers. They start at the present nanosecond, or after the last number if that is greater."""
    first = max(last_number(txn) + 1, int(now * 1e9))
    META.put(txn, "number", first + count - 1)
    return range(first, first + count)


def skip_numbers(txn: Txn, used: int) -> None:
    """Moves a restored counter past the numbers that a receiver has already seen."""
    META.put(txn, "number", max(last_number(txn), used))


def queues(txn: Txn) -> list[Queue]:
    """The queues that are not empty."""
    return [Queue(*key) for key in QUEUES.totals(txn)]


def last_for(txn: Txn, receiver: str, stream: Stream, number: int | None = None) -> int:
    """The last number that a receiver gets of a stream, up to `number` or else up to now.

    A receiver gets nothing that was routed before it joined, or while its route was out of the topology.
    """
    number = high_water.read(txn, stream).last if number is None else number
    queued = ROUTED.get(txn, (receiver, *stream), 0)
    return int(queued if queued < number <= ROUTED.get(txn, stream, 0) else number)


def is_on_its_way(txn: Txn, receiver: str, stream: Stream, number: int) -> bool:
    """Whether a message up to this number may be on its way to a receiver."""
    if (first := next(QUEUES.entries(txn, (receiver, *stream)), None)) and Queued(*first.value).previous < number:
        return True
    return ROUTED.get(txn, stream, 0) < number and any(
        next(table.entries(txn, stream), None) for table in (BUS, OUTBOX)
    )


def writer_of(txn: Txn, receiver: str, stream: Stream, number: int) -> int | None:
    """The writer of a message that is still on its way to a receiver, or None if it is not."""
    for table, lane in ((QUEUES, (receiver, *stream)), (BUS, stream), (OUTBOX, stream)):
        if entry := next(table.entries(txn, lane, number - 1), None):
            with suppress(DamagedRecord):
                frame = FrameView(FRAMES.get(txn, (*stream, entry.number)))
                at = bisect_left(frame.numbers, number)
                if frame.numbers[at] == number and frame.label.only in ("", receiver):
                    return frame.writers[at]
            break
    return None


def finished_streams(txn: Txn, receiver: str, routes: Mapping[Stream, Sequence[Route]]) -> dict[Stream, int]:
    """The streams of which a receiver has acknowledged all that there is, each with its last number."""
    unfinished = {(each.source, each.name) for each in backlogs(txn, routes) if each.receiver == receiver}
    own = (stream for stream, carriers in routes.items() if any(route.receiver.name == receiver for route in carriers))
    return {stream: ROUTED.get(txn, (receiver, *stream), 0) for stream in own if stream not in unfinished}


def backlogs(txn: Txn, routes: Mapping[Stream, Sequence[Route]]) -> Iterator[Backlog]:
    """All that is on its way to a receiver."""
    for table in (OUTBOX, BUS):
        for (source, name), count in table.totals(txn).items():
            for route in routes.get((source, name), ()):
                yield Backlog(route.receiver.name, source, name, count, table.entries(txn, (source, name)))
    for (receiver, source, name), count in QUEUES.totals(txn).items():
        yield Backlog(receiver, source, name, count, QUEUES.entries(txn, (receiver, source, name)))


def release_frame(txn: Txn, frame_key: tuple[str, str, int]) -> None:
    """Notes that one queue is done with a frame, and deletes the frame if that was the last."""
    if references := REFERENCES.get(txn, frame_key):
        REFERENCES.put(txn, frame_key, references - 1 if references > 2 else None)
    else:
        FRAMES.delete(txn, frame_key)
