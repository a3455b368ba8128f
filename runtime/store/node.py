"""The node's store: each source's outbox, and the embedded bus with a queue for each receiver.

Invariants:

1. All sources draw their messages' numbers from one counter, so numbers give the order of acceptance on the node.
2. A frame's bytes are stored once, in FRAMES. What moves is a small entry that has the frame's last number: sending
   moves it from OUTBOX to BUS, and routing from BUS to the QUEUES of its receivers. Each move is one transaction.
3. An entry leaves a queue only when its receiver has the frame on disk. The frame is deleted with its last entry.
4. A queue's entries form a chain: each names the number before it, so that a receiver notices a gap.
"""

import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from restante.runtime.messages import trace_marks
from restante.runtime.messages.drafts import Accepted, Draft
from restante.runtime.messages.frames import PUT, Frame, FrameView, Key
from restante.runtime.scheduling.precedence import Precedence
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store import high_water, latest, schedule, writer_tags
from restante.runtime.store.ids import ANSWERS, IDS, OWN_IDS, REQUESTS, Ids
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.records import Blobs, Entry, Lanes, Records, table_names
from restante.runtime.store.schedule_records import records_of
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


class CopyState(NamedTuple):
    """What `status` says of tables that are copied or followed."""

    capture: str = ""  # its kind
    retained_bytes: int | None = None  # of the source's own log
    rows_done: int = 0  # of the first copy
    rows_in_all: int | None = None  # an estimate; None once the first copy is over
    as_of: float | None = None  # the target has all that the source had at this time
    is_current: bool = False  # and nothing has been seen to change since
    inconsistency: str | None = None  # for a sync: why the target may show a state that the source never had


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


class Outbox:
    """Accepts one source's messages: drops duplicates, numbers the rest, and stores them as frames."""

    def __init__(self, node: LmdbFile, app: Topology, source: str) -> None:
        self.node = node
        self.source = source
        self._epoch = claim(node, app)
        self._precedence = Precedence(app, source)
        self._ids = Ids(source, app.retention)
        self._max_bytes = app.max_bytes
        self._traces_per_second = app.traces_per_second
        self._once = {name for name, declared in app.classes.items() if declared.once}
        self._counts_scheduled = True

    def require_room(self, txn: Txn, size: int) -> None:
        self.node.require_same_file()
        self.node.require_room(txn, size, self._max_bytes, reserves=2, counts_scheduled=self._counts_scheduled)

    @contextmanager
    def overdrawing(self) -> Iterator[None]:
        """Leaves scheduled messages out of max_bytes, for what has to be stored before they may fire and make room."""
        self._counts_scheduled = False
        try:
            yield
        finally:
            self._counts_scheduled = True

    def append(self, txn: Txn, drafts: Iterable[Draft], now: float) -> Accepted:
        accepted = Accepted([], {})
        for draft in drafts:
            frame, positions, timing = draft.frame, draft.positions, draft.timing
            if isinstance(timing, str):
                accepted.cancelled.update(self._cancel(txn, draft, now))
                continue
            if len(new := self._new(txn, draft, range(len(frame)), now)) < len(frame):
                accepted.duplicates.extend(sorted(set(positions).difference(positions[at] for at in new)))
                frame = frame.select(new)
            if new and timing is None:
                self._store(txn, frame, now)
            elif new and timing is not None:
                self._schedule(txn, frame, timing, next_numbers(txn, 1, now)[0])
        return accepted

    def fire(self, txn: Txn, names: Iterable[str], until: float, now: float) -> set[str]:
        """Moves the first scheduled messages that are due by `until` into the outbox, and returns their classes.

        They have had their room since they were accepted, so a full store does not hold them back.
        """
        self.node.require_same_file()
        frames = schedule.take_due(txn, [(self.source, name) for name in names], until)
        for frame in frames:
            frame.label = frame.label._replace(was_scheduled=True)
            self._store(txn, frame, now, needs_room=False)
        return {frame.label.name for frame in frames}

    def append_late(self, txn: Txn, draft: Draft, number: int, now: float) -> tuple[int, list[Key]]:
        """Appends messages that could not be decoded when they came, at `number`, and that are retried now.

        One whose object has had a newer message since is left out. Returns how many were, and the keys for which the
        newer message was a resend, which reached one receiver only. Where their versions differ, the receivers decide.
        """
        frame, stream = draft.frame, (self.source, draft.frame.label.name)
        if isinstance(draft.timing, str):
            self._cancel(txn, draft, now, number)
            return 0, []
        if draft.timing is not None:
            wanted = [at for at, key in enumerate(frame.keys) if latest.last_cancel(txn, stream, key) <= number]
            if new := self._new(txn, draft, wanted, now):
                self._schedule(txn, frame.select(new), draft.timing, number)
            return len(frame) - len(wanted), []
        new = self._new(txn, draft, range(len(frame)), now)
        versions = frame.versions.versions if frame.versions else [None] * len(frame)
        lasts = {at: latest.of(txn, stream, frame.keys[at]) for at in new}
        overtaken = {at: last for at, last in lasts.items() if last.supersedes(number, versions[at])}
        if current := [at for at in new if at not in overtaken]:
            self._store(txn, frame.select(current), now, number)
        resent = [frame.keys[at] for at, last in overtaken.items() if last.is_resent]
        return len(new) - len(current), resent

    def remember_request(self, txn: Txn, key: str, digest: bytes, now: float) -> bool:
        """Returns whether the HTTP request with this Idempotency-Key is new."""
        return self._ids.remember_request(txn, key, digest, now)

    def is_repeat(self, txn: Txn, id_: Any, drafts: Iterable[Draft], now: float) -> bool:
        """Whether a delivery with this id was accepted before. If so, its messages are counted as duplicates."""
        if id_ is None or not self._ids.is_known(txn, id_, now):
            return False
        for draft in drafts:
            self._count_duplicates(txn, draft.frame, len(draft.frame))
        return True

    def remember(self, txn: Txn, id_: Any, now: float) -> None:
        """Stores the id of a whole delivery."""
        self._ids.remember(txn, [id_], now)

    def _count_duplicates(self, txn: Txn, frame: Frame, count: int) -> None:
        lane = (self.source, frame.label.name)
        DUPLICATES.put(txn, lane, DUPLICATES.get(txn, lane, 0) + count)

    def _new(self, txn: Txn, draft: Draft, among: Sequence[int], now: float) -> Sequence[int]:
        """Remembers the ids of some of a draft's messages, and returns the positions of the new ones."""
        frame, new = draft.frame, among
        if (ids := draft.ids) is not None:
            new = [new[at] for at in self._ids.remember(txn, [ids[at] for at in new], now)]
        if draft.timing is not None and self._is_once(frame):  # a cancel sets the key free, but not the id
            new = [new[at] for at in self._ids.remember(txn, [(frame.label.name, frame.keys[at]) for at in new], now)]
        if len(new) < len(among):
            self._count_duplicates(txn, frame, len(among) - len(new))
        return new

    def _is_once(self, frame: Frame) -> bool:
        return frame.label.name in self._once and frame.ops[0] == PUT

    def _schedule(self, txn: Txn, frame: Frame, due: float, number: int) -> None:
        records = list(records_of(frame, is_once=self._is_once(frame)))
        self.require_room(txn, sum(map(len, records)))
        schedule.add(txn, (self.source, frame.label.name), frame.keys, records, due, number)

    def _cancel(self, txn: Txn, draft: Draft, now: float, came_at: int | None = None) -> dict[int, int]:
        """Returns how many each of the draft's cancels has removed. One that comes again removes none."""
        self.node.require_same_file()
        stream, cancelled = (self.source, draft.frame.label.name), dict.fromkeys(draft.positions, 0)
        for at in self._ids.remember(txn, draft.ids or [None] * len(draft.frame), now):
            key = draft.frame.keys[at]
            cancelled[draft.positions[at]] = schedule.cancel(txn, stream, key, now, before=came_at)
            if latest.WATCHED.count(txn):
                latest.note_cancel(txn, stream, key, came_at or next_numbers(txn, 1, now)[0])
        return cancelled

    def _store(self, txn: Txn, frame: Frame, now: float, came_at: int | None = None, needs_room: bool = True) -> None:
        lane = source, name = self.source, frame.label.name
        frame.label = frame.label._replace(source=source, epoch=self._epoch)
        frame.numbers = numbers = next_numbers(txn, len(frame), now)
        frame.writers = array("I", [writer_tags.tag_for(self._epoch, numbers)]) * len(frame)
        frame.traces = self._choose_traces(txn, frame, now)
        data, last, only = frame.encode(), frame.numbers[-1], frame.label.only
        if needs_room:
            self.require_room(txn, len(data))
        FRAMES.put(txn, (source, name, last), data)
        after = high_water.advance(txn, frame, related := self._precedence[name])
        OUTBOX.append(txn, lane, [Entry(last, len(frame), Unrouted(len(data), after, only))])
        sharing = [lane, *related.siblings]  # the streams that have the frame's keys
        for resent in (each for each in sharing if not only and RESENDS.get(txn, each)):
            TOUCHED.append(txn, resent, [Entry(last, len(frame), list(frame.keys))])
        if latest.WATCHED.count(txn) and not frame.label.is_refusal:
            latest.note(txn, sharing, frame, came_at or last)

    def _choose_traces(self, txn: Txn, frame: Frame, now: float) -> dict[int, trace_marks.Mark]:
        """Chooses the messages to trace. The budget is a token bucket, stored so that all processes share it."""
        rate = self._traces_per_second
        left, refilled_at = META.get(txn, "traces", (rate, now))
        left = min(rate, left + abs(now - refilled_at) * rate)
        if marks := trace_marks.chosen(frame.traces, len(frame), int(left), now):
            META.put(txn, "traces", (left - len(marks), now))
        return marks
