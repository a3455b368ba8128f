"""Receiving, the receiver's first phase: store in the local pool, drop duplicates, acknowledge the bus."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from restante.runtime.ledger import commands
from restante.runtime.messages.frames import FrameView, Label, NodeStream
from restante.runtime.messages.packing import Buffer
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Cursor, Fit, Stream, fit, repeated
from restante.runtime.stages import requests
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.departures import Departure, in_acceptance_order, sharing_keys
from restante.runtime.stages.requests import Requests
from restante.runtime.stages.sending import MESSAGES_A_STEP
from restante.runtime.store import local_pool, node
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import (
    ANNOUNCED,
    ARRIVALS,
    CURSORS,
    DUPLICATES,
    FRAMES,
    WRITERS,
    Arrived,
    LastWritten,
)
from restante.runtime.store.node import QUEUES, Queue, Queued
from restante.runtime.store.records import Entry, leading
from restante.topology.errors import DamagedRecord, StoreFull

_BYTES_A_STEP = 8 * 2**20
_MOST_WRITERS = 2**16  # a repeat that is older than half of these halts the receiver, and is not taken for new
_ALARMS = {
    Fit.GAP: "Messages of {name} from {source!r} that it had stored are gone: its local pool was restored or removed.",
    Fit.FORK: "Source {source!r} has forgotten messages of {name} that it sent: its data was restored from a backup, "
    "or pruned before they were confirmed.",
}


class RoutedFrame(NamedTuple):
    """A frame as one receiver gets it."""

    frame: FrameView
    previous: int
    after: Mapping[Stream, int]


def routed_frame(data: Buffer, queued: Queued) -> RoutedFrame:
    frame = FrameView(data).verified()
    if queued.ops is not None:
        frame = FrameView(frame.decode().with_ops(queued.ops).encode())
    return RoutedFrame(frame, queued.previous, queued.after)


def load(txn: Txn, offered: Iterable[Departure], room: int) -> tuple[list[Departure], list[RoutedFrame]]:
    """The first entries that fit into `room` bytes, and at least one, with their frames."""
    taken: list[Departure] = []
    routed_frames = []
    for queue, entry in offered:
        (receiver, source, name), queued = queue, Queued(*entry.value)
        if (room := room - queued.size) < 0 and taken:
            break
        try:
            routed_frames.append(routed_frame(node.FRAMES.get(txn, (source, name, entry.number)), queued))
        except DamagedRecord:
            if taken:
                break
            raise damaged_frame(entry.messages, name, source, receiver) from None
        taken.append(Departure(queue, entry))
    return taken, routed_frames


def store(
    context: NodeContext,
    receiver: str,
    routed_frames: Sequence[RoutedFrame],
    accepted: Mapping[Stream, int] | None = None,
) -> int:
    """Puts frames of one class and node into the local pool. They are on disk when this returns.

    `accepted` is how far other streams had come at their node. If that node has forgotten numbers that it gave out,
    this returns the highest, and otherwise 0.
    """
    label = routed_frames[0].frame.label
    pool = context.pool(receiver)
    # A pool that is full of waiting children must still have room for their parents.
    limit = context.app.max_bytes * (2 if context.layout.lineage.children(label.name) else 1)
    passage = context.recorder and context.recorder.passage("receive", label.name, receiver)
    with pool.write() as txn:
        size = sum(len(routed.frame.data) for routed in routed_frames)
        try:
            pool.require_room(txn, size, limit, reserves=1)
        except StoreFull:
            if label.name not in local_pool.read_summary(txn).lacking:  # or what fills the pool is waiting for this
                raise
            pool.require_room(txn, size, sys.maxsize, reserves=1)
        before = {own: local_pool.read_cursor(txn, own) for own in {each.frame.label.stream for each in routed_frames}}
        for source, epoch, _ in sorted(before):
            local_pool.note_epoch(txn, source, epoch)
        for routed in routed_frames:
            if (
                new := _store_one(txn, routed, context.clock(), is_local=label.source in context.app.sources)
            ) and passage:
                passage.add(new)
        for (source, name), number in (accepted or {}).items():
            ANNOUNCED.put(txn, key := NodeStream(source, label.epoch, name), max(number, ANNOUNCED.get(txn, key, 0)))
        forked = [old for own, old in before.items() if local_pool.read_cursor(txn, own).forked_at != old.forked_at]
    if passage:
        passage.end()
    return max((cursor.complete for cursor in forked), default=0)


def last_of(txn: Txn, stream: NodeStream, writer: int) -> int:
    return LastWritten(*WRITERS.get(txn, (*stream, writer), ())).number


def highest_number(txn: Txn, epoch: int) -> int:
    """The highest that a pool has heard of from one node. A message may be waiting for it."""
    completes = (cursor.complete for stream, cursor in local_pool.cursors(txn).items() if stream.epoch == epoch)
    announced = (number for stream, number in local_pool.announced(txn).items() if stream.epoch == epoch)
    return max((*completes, *announced), default=0)


def first_lacking(txn: Txn, label: Label, unconfirmed: Iterable[tuple[Stream, int, int]]) -> int:
    """The lowest number of a message that is not here, and that later frames could not wait for in the pool.

    That is one of their own class, or one whose number is here already, from before their node was restored.
    `unconfirmed` has the stream, number and writer of the messages that the frames follow.
    """
    first = 2**64
    for (source, name), number, writer in unconfirmed:
        stream = NodeStream(source, label.epoch, name)
        if last_of(txn, stream, writer) < number:
            if name == label.name or number <= local_pool.read_cursor(txn, stream).complete:
                first = min(first, number)
    return first


def _store_one(txn: Txn, routed: RoutedFrame, now: float, *, is_local: bool) -> FrameView | None:
    """Returns the part that was new."""
    frame, previous = routed.frame, routed.previous
    source, epoch, name = stream = frame.label.stream
    lasts = {writer: last_of(txn, stream, writer) for writer in _last_numbers(frame)}
    if known := repeated(frame.numbers, frame.writers, lasts):
        DUPLICATES.put(txn, name, DUPLICATES.get(txn, name, 0) + known)
        if known == frame.count:
            return None
        previous = frame.numbers[known - 1]
        frame = FrameView(frame.decode().select(range(known, frame.count)).encode())
    cursor, last = local_pool.read_cursor(txn, stream), frame.numbers[-1]
    if (verdict := fit(cursor.last, previous)) is not Fit.NEXT:
        _halt(txn, verdict, source, name)
    frame_id = local_pool.next_id(txn)
    if verdict is Fit.FORK:
        cursor = cursor._replace(forked_at=_started_at(txn) if is_local else frame_id, forked_from=cursor.complete)
    FRAMES.put(txn, frame_id, frame.data)
    arrived = Arrived(epoch, routed.after, frame.label.revision, frame.numbers[0], last, now)
    ARRIVALS.append(txn, (source, name), [Entry(frame_id, frame.count, arrived)])
    CURSORS.put(txn, stream, cursor._replace(last=last, complete=max(last, cursor.complete)))
    _note_writers(txn, frame, frame_id)
    return frame


def _started_at(txn: Txn) -> int:
    """This node's store can only have been restored while it was stopped, so every later frame id is after that."""
    return int(local_pool.META.get(txn, "started at", 1))


def _halt(txn: Txn, verdict: Fit, source: str, name: str) -> None:
    local_pool.post_command(txn, commands.Halt(_ALARMS[verdict].format(name=name, source=source), trusts_receipts=True))


def _last_numbers(frame: FrameView) -> dict[int, int]:
    """By writer. Most frames have one."""
    is_one = bytes(frame.writers) == bytes(frame.writers[:1]) * frame.count
    return {frame.writers[-1]: frame.numbers[-1]} if is_one else dict(zip(frame.writers, frame.numbers))


def _note_writers(txn: Txn, frame: FrameView, frame_id: int) -> None:
    for writer, number in _last_numbers(frame).items():
        WRITERS.put(txn, (*frame.label.stream, writer), LastWritten(number, frame_id))
    if WRITERS.count(txn) > _MOST_WRITERS:
        ages = {key: LastWritten(*record).frame_id for key, record in WRITERS.items(txn)}
        WRITERS.put_all(txn, dict.fromkeys(sorted(ages, key=ages.__getitem__)[: _MOST_WRITERS // 2]).items())


def skip_to(txn: Txn, stream: NodeStream, last: int) -> None:
    """Moves a cursor past messages that will never be stored."""
    cursor = local_pool.read_cursor(txn, stream)
    CURSORS.put(txn, stream, cursor._replace(last=last, complete=max(last, cursor.complete)))


def notice_forks(context: NodeContext, receiver: str, epoch: int, finished: Mapping[Stream, int], number: int) -> int:
    """A pool that is ahead of a finished stream shows a restored source, unless that message may be newer than the
    node's word, which it gave at `number`. Returns the highest number that the node has forgotten, or 0."""
    pool, used = context.pool(receiver), 0
    with pool.read() as txn:
        cursors = {
            (source, name): local_pool.read_cursor(txn, NodeStream(source, epoch, name)) for source, name in finished
        }
    for (source, name), cursor in cursors.items():
        if (last := finished[source, name]) < cursor.last <= number:
            with pool.write() as txn:
                _halt(txn, Fit.FORK, source, name)
                frame_id = _started_at(txn) if source in context.app.sources else local_pool.next_id(txn)
                CURSORS.put(txn, (source, epoch, name), Cursor(last, cursor.complete, frame_id, cursor.complete))
            used = max(used, cursor.complete)
    return used


def align(context: NodeContext, receiver: str, epoch: int, finished: Mapping[Stream, int], number: int) -> None:
    """Takes a node's word that, when its counter stood at `number`, these streams had ended with these messages.

    A pool that was restored is thus noticed without a new message, and nothing waits for what will never come.
    """
    pool, streams = (
        context.pool(receiver),
        {NodeStream(source, epoch, name): last for (source, name), last in finished.items()},
    )
    with pool.read() as txn:
        if all(local_pool.read_cursor(txn, stream).complete >= number for stream in streams):
            return
    with pool.write() as txn:
        for stream, last in streams.items():
            local_pool.note_epoch(txn, stream.source, epoch)
            if local_pool.read_cursor(txn, stream).complete < last:
                _halt(txn, Fit.GAP, stream.source, stream.name)
                skip_to(txn, stream, last)
            cursor = local_pool.read_cursor(txn, stream)
            CURSORS.put(txn, stream, cursor._replace(complete=max(number, cursor.complete)))
        local_pool.next_id(txn)  # so that a drain waits until the ledger has seen this


class Receiving(LaneStage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._stored: list[Departure] = []
        self._groups: dict[Queue, list[Queue]] = {}  # by the queue whose turn it is
        self._is_aligned = False
        asking = context.layout.asking(context.app.sources)
        self._requests = requests.Watch(
            context, [each for each in asking if context.layout.receiving.worker_for(each) == worker]
        )

    def _align(self) -> None:
        context, layout = self.context, self.context.layout
        own = [name for name in context.app.receivers if layout.receiving.worker_for(name) == self.worker]
        routes = {(source, name): own for (source, name), own in layout.routes.items() if source in context.app.sources}
        for receiver in own:
            with context.node.read() as txn:
                finished, number = node.finished_streams(txn, receiver, routes), node.last_number(txn)
            if used := notice_forks(
                context, receiver, epoch := node.claim(context.node, context.app), finished, sys.maxsize
            ):
                with context.node.write() as txn:
                    node.skip_numbers(txn, used)
            align(context, receiver, epoch, finished, number)
            context.folder.ring(layout.deferral(receiver))
        self._is_aligned = True

    def lanes(self) -> Mapping[Queue | Requests, Rank]:
        if not self._is_aligned:
            self._align()
        self.finish()  # one step after storing, so that the deferral actor does not wait for it
        layout, receivers = self.context.layout, self.context.app.receivers
        with self.context.node.read() as txn:
            queues = (queue for queue in node.queues(txn) if queue.receiver in receivers)
            own = (queue for queue in queues if layout.receiving.worker_for(queue.receiver) == self.worker)
            firsts = (
                (next(in_acceptance_order(txn, layout, group), None), group) for group in sharing_keys(layout, own)
            )
            self._groups = {first.queue: group for first, group in firsts if first}
        lanes: dict[Queue | Requests, Rank] = {queue: layout.rank(queue.name) for queue in self._groups}
        for each in self._requests.waiting(is_busy=bool(lanes)):
            if each.queue.source in self.context.app.sources or not layout.is_supplied(each.queue):
                lanes[each] = layout.rank(each.queue.name)
        return lanes

    def work(self, lane: Queue | Requests) -> Iterable[Worker]:
        if isinstance(lane, Requests):
            return requests.hand_over(self.context, lane.queue)
        receiver, room = lane.receiver, min(_BYTES_A_STEP, self.context.app.max_bytes // 4)
        with self.context.node.read() as txn:
            offered = in_acceptance_order(txn, self.context.layout, self._groups[lane])
            taken, routed_frames = load(txn, leading(offered, lambda each: each.entry.messages, MESSAGES_A_STEP), room)
        try:
            used = store(self.context, receiver, routed_frames)
        except StoreFull:  # there may be room for one
            used = store(self.context, receiver, routed_frames[:1])
            del taken[1:]
        if used:
            with self.context.node.write() as txn:
                node.skip_numbers(txn, used)
        self._stored = taken
        return [self.context.layout.deferral(receiver)]

    def finish(self) -> None:
        if self._stored:
            with self.context.node.write(is_repeatable=True) as txn:
                for queue, own in groupby(self._stored, lambda departure: departure.queue):
                    acknowledge(txn, queue, [departure.entry for departure in own])
            self._stored = []
            self.context.folder.ring(
                self.context.layout.deferral(queue.receiver)
            )  # a frame may wait until these have left


def acknowledge(txn: Txn, queue: Queue, entries: Sequence[Entry]) -> None:
    QUEUES.remove(txn, queue, entries)
    for entry in entries:
        node.release_frame(txn, (*queue.stream, entry.number))


def damaged_frame(count: int, name: str, source: str, receiver: str) -> DamagedRecord:
    return DamagedRecord(
        f"A frame of {count:,} {name} from {source!r} to {receiver!r} is damaged, and later ones wait behind it. "
        "Restore the data folder, or give the frame up with `restante resume --accept` and publish its messages again."
    )
