"""The node's store: each source's outbox, and the embedded bus with a queue for each receiver.

A frame is written once. Entries that point to it move from OUTBOX to BUS to QUEUES, and it is deleted when the last
receiver has it on disk.
"""

import os
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from restante.runtime.messages import trace_marks
from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import DELETE, Frame, FrameView, Key
from restante.runtime.scheduling.precedence import Precedence
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store import latest
from restante.runtime.store.ids import IDS, OWN_IDS, REQUESTS, Ids
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.records import Blobs, Entry, Lanes, Records, table_names
from restante.topology.app import Route, Topology
from restante.topology.errors import DamagedRecord, UsageError

META = Records("meta")
MARKS = Records("marks")  # by source, class and `only` (None for any): the last message's and last delete's number
DUPLICATES = Records("duplicates")  # by source and class
FRAMES = Blobs("frames")  # by source, class and last number
OUTBOX = Lanes("outbox")  # by source and class: Parcel
BUS = Lanes("bus")  # the same
QUEUES = Lanes("queues")  # by receiver, source and class: Queued
ROUTED = Records("routed")  # by source and class, and by receiver, source and class: the last number
HOLDS = Records("holds")  # by frame: how many queues point to it, if more than one
REGISTERED = Lanes("registered")  # by registry.Lane: when due, keys, and the mark of a trace
RESENDS = Records("resends")  # by source and class, while keys are registered for a resend
TOUCHED = Lanes("touched")  # the keys that were published meanwhile
UNFORMED = Records("unformed")  # by source, class and key: why its former failed, or what could not be decoded
SETTLED = Records("settled")  # by source, class and state: how many of those were superseded or discarded
FEEDS = Records("feeds")  # by source and feed: FeedState
SENT = Records("sent")  # by table and row; see sent_rows
PEERS = Records("peers")  # by node: when it was last heard, and what it had for this one, by receiver and class
ACTIONS = Lanes("actions")  # what operators did
TABLES = table_names(
    *(META, MARKS, DUPLICATES, IDS, OWN_IDS, REQUESTS, FRAMES, OUTBOX, BUS, QUEUES, ROUTED, HOLDS),
    *(REGISTERED, RESENDS, TOUCHED, UNFORMED, SETTLED, latest.WATCHED, latest.LATEST, FEEDS, SENT, PEERS, ACTIONS),
)

Queue = tuple[str, str, str]  # receiver, source and class


class Parcel(NamedTuple):
    size: int
    after: Mapping[Stream, int]  # for other streams of this node, a number that the receiver must admit first
    only: str  # the one receiver that a resend is for


class Queued(NamedTuple):
    size: int
    after: Mapping[Stream, int]
    previous: int  # the last number queued for this receiver before
    ops: bytes | None  # if the route's filter changed them


class Backlog(NamedTuple):
    """Messages of one source and class that one table holds for one receiver."""

    receiver: str
    source: str
    name: str
    messages: int
    entries: Iterator[Entry]


class FeedState(NamedTuple):
    cursor: bytes | None = None
    drained: int = 0  # the last drain for which it has caught up
    failures: int = 0
    error: str = ""
    is_forked: bool = False  # its database was restored, and an operator must agree to read it anew
    is_away: bool = False  # the failure is an outage
    accepted: bytes | None = None  # the cursor to go on from, if it is forked and the operator agrees
    problems: Sequence[str] = ()  # that leave the rest of the feed going


def claim(node: LmdbFile, app: Topology | str) -> int:
    """Marks a new store as this topology's, refuses another's, and returns the store's epoch."""
    topology = app if isinstance(app, str) else app.name
    with node.read() as txn:
        identity = META.get(txn, "identity")
    if identity is None:
        with node.write() as txn:
            META.put(txn, "identity", identity := META.get(txn, "identity") or (topology, secrets.randbits(63)))
    if identity[0] != topology:
        raise UsageError(
            f"The data folder {node.path.parents[1]} belongs to the topology {identity[0]!r}, not {topology!r}; "
            "give each its own data_dir= or RESTANTE_DATA."
        )
    return int(identity[1])


def last_number(txn: Txn) -> int:
    return int(META.get(txn, "number", 0))


def next_numbers(txn: Txn, count: int, now: float) -> range:
    """All sources draw from one counter, so numbers give the order of acceptance on the whole node."""
    first = max(last_number(txn) + 1, int(now * 1e9))
    META.put(txn, "number", first + count - 1)
    return range(first, first + count)


def skip_numbers(txn: Txn, used: int) -> None:
    """After a restore: a receiver has seen numbers up to this one."""
    META.put(txn, "number", max(last_number(txn), used))


def last_for(txn: Txn, receiver: str, stream: Stream, number: int | None = None) -> int:
    """The last number that a receiver gets of a stream, up to `number` or else up to now. It gets nothing that was
    routed before it joined, or while its route was away."""
    number = MARKS.get(txn, (*stream, ""), (0, 0))[0] if number is None else number
    queued = ROUTED.get(txn, (receiver, *stream), 0)
    return int(queued if queued < number <= ROUTED.get(txn, stream, 0) else number)


def holds(txn: Txn, receiver: str, stream: Stream, number: int) -> bool:
    """Whether a message up to this number may be on its way to a receiver."""
    if (first := next(QUEUES.entries(txn, (receiver, *stream)), None)) and Queued(*first.value).previous < number:
        return True
    return ROUTED.get(txn, stream, 0) < number and any(
        next(table.entries(txn, stream), None) for table in (BUS, OUTBOX)
    )


def writer_of(txn: Txn, receiver: str, stream: Stream, number: int) -> int | None:
    """That of a message which is still on its way to a receiver."""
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
    going = {(each.source, each.name) for each in backlogs(txn, routes) if each.receiver == receiver}
    own = (stream for stream, carriers in routes.items() if any(route.receiver.name == receiver for route in carriers))
    return {stream: ROUTED.get(txn, (receiver, *stream), 0) for stream in own if stream not in going}


def backlogs(txn: Txn, routes: Mapping[tuple[str, str], Sequence[Route]]) -> Iterator[Backlog]:
    """All that is on its way to a receiver. `routes` are by source and class."""
    for table in (OUTBOX, BUS):
        for (source, name), count in table.totals(txn).items():
            for route in routes.get((source, name), ()):
                yield Backlog(route.receiver.name, source, name, count, table.entries(txn, (source, name)))
    for (receiver, source, name), count in QUEUES.totals(txn).items():
        yield Backlog(receiver, source, name, count, QUEUES.entries(txn, (receiver, source, name)))


def let_go(txn: Txn, frame_key: tuple[str, str, int]) -> None:
    """One queue is done with a frame."""
    if holds := HOLDS.get(txn, frame_key):
        HOLDS.put(txn, frame_key, holds - 1 if holds > 2 else None)
    else:
        FRAMES.delete(txn, frame_key)


class _Writer(NamedTuple):
    process: int
    tag: int
    last: int  # of the numbers that were given out under the tag


_writers: dict[int, _Writer] = {}  # by epoch; the store's write lock guards it


def _writer_of(epoch: int, numbers: range) -> int:
    """This process's tag. It draws another if the numbers have gone back, as they may with a restored store."""
    writer = _writers.get(epoch)
    goes_on = writer and writer.process == os.getpid() and writer.last < numbers[0]
    tag = writer.tag if writer and goes_on else 1 + secrets.randbelow(2**32 - 1)
    _writers[epoch] = _Writer(os.getpid(), tag, numbers[-1])
    return tag


class Outbox:
    """Accepts one source's messages."""

    def __init__(self, node: LmdbFile, app: Topology, source: str) -> None:
        self.node = node
        self.source = source
        self._epoch = claim(node, app)
        self._precedence = Precedence(app, source)
        self._ids = Ids(source, app.retention)
        self._max_bytes = app.max_bytes
        self._traces_per_second = app.traces_per_second

    def require_room(self, txn: Txn, size: int) -> None:
        self.node.check_in_place()
        self.node.require_room(txn, size, self._max_bytes, reserves=2)

    def append(self, txn: Txn, drafts: Iterable[Draft], now: float) -> list[int]:
        """Returns the positions of the messages that were duplicates."""
        duplicates: list[int] = []
        for frame, positions, ids in drafts:
            if ids is not None:
                new = self._remember(txn, frame, ids, now)
                duplicates += sorted(set(positions).difference(positions[at] for at in new))
                frame = frame if len(new) == len(frame) else frame.select(new)
            if len(frame):
                self._store(txn, frame, now)
        return duplicates

    def append_late(self, txn: Txn, draft: Draft, number: int, now: float) -> tuple[int, list[Key]]:
        """For messages that came at `number` and were undecodable. Leaves out those whose object has moved on.

        Returns how many those are, and the keys of the ones that have moved on by a resend to one receiver.
        """
        frame, stream = draft.frame, (self.source, draft.frame.label.name)
        new = range(len(frame)) if draft.ids is None else self._remember(txn, frame, draft.ids, now)
        versions = {at: latest.version_of(txn, stream, frame.keys[at]) for at in new}
        if current := [at for at in new if versions[at].number <= number]:
            self._store(txn, frame.select(current), now, number)
        resent = [frame.keys[at] for at in new if versions[at].number > number and versions[at].is_resent]
        return len(new) - len(current), resent

    def remember_request(self, txn: Txn, key: str, digest: bytes, now: float) -> bool:
        """Returns whether it is new."""
        return self._ids.remember_request(txn, key, digest, now)

    def _remember(self, txn: Txn, frame: Frame, ids: Sequence[Any], now: float) -> list[int]:
        new = self._ids.remember(txn, ids, now)
        if len(new) < len(ids):
            lane = (self.source, frame.label.name)
            DUPLICATES.put(txn, lane, DUPLICATES.get(txn, lane, 0) + len(ids) - len(new))
        return new

    def _store(self, txn: Txn, frame: Frame, now: float, came_at: int | None = None) -> None:
        lane = source, name = self.source, frame.label.name
        frame.label = frame.label._replace(source=source, epoch=self._epoch)
        frame.numbers = numbers = next_numbers(txn, len(frame), now)
        frame.writers = array("I", [_writer_of(self._epoch, numbers)]) * len(frame)
        frame.traces = self._within_budget(txn, frame, now)
        data, last, only = frame.encode(), frame.numbers[-1], frame.label.only
        self.require_room(txn, len(data))
        FRAMES.put(txn, (source, name, last), data)
        OUTBOX.append(txn, lane, [Entry(last, len(frame), Parcel(len(data), self._after(txn, frame), only))])
        sharing = [lane, *self._precedence[name].siblings]
        for resent in (each for each in sharing if not only and RESENDS.get(txn, each)):
            TOUCHED.append(txn, resent, [Entry(last, len(frame), list(frame.keys))])
        if latest.WATCHED.count(txn):
            latest.note(txn, sharing, frame, came_at or last)

    def _after(self, txn: Txn, frame: Frame) -> dict[Stream, int]:
        """A delete follows the earlier messages of its children, and any other message the earlier deletes of its
        parents. Each names what other sources sent earlier of its keys, so that no frames are joined across that.

        A resend also follows that of its parents, which tells the receiver not to count on having them.
        """
        source, name, only, last = self.source, frame.label.name, frame.label.only, frame.numbers[-1]
        is_delete, related = frame.ops[0] == DELETE, self._precedence[name]

        def marks(stream: Stream, only: str | None = "") -> tuple[int, int]:
            return MARKS.get(txn, (*stream, only), (0, 0))  # type: ignore[no-any-return]

        if is_delete:
            after = {child: marks(child)[0] for child in related.children}
        else:
            after = {up: max(marks(up)[1], marks(up, only)[0] if only else 0) for up in related.parents}
        if related.siblings:
            after |= {sibling: max(marks(sibling)[0], marks(sibling, None)[0]) for sibling in related.siblings}
            MARKS.put(txn, (source, name, None), (last, 0))
        MARKS.put(txn, (source, name, only), (last, last if is_delete else marks((source, name), only)[1]))
        return {stream: number for stream, number in after.items() if number}

    def _within_budget(self, txn: Txn, frame: Frame, now: float) -> dict[int, Any]:
        rate = self._traces_per_second
        left, then = META.get(txn, "traces", (rate, now))
        left = min(rate, left + abs(now - then) * rate)
        if marks := trace_marks.chosen(frame.traces, len(frame), int(left), now):
            META.put(txn, "traces", (left - len(marks), now))
        return marks
