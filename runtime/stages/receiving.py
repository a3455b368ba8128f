"""Receiving, the receiver's first phase: store in the local pool, drop duplicates, acknowledge the bus."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from restante.runtime.frames import FrameView
from restante.runtime.packing import Buffer
from restante.runtime.rules import commands
from restante.runtime.rules.mailbox import Rank
from restante.runtime.rules.pool import Worker
from restante.runtime.rules.streams import Fit, fit
from restante.runtime.site import Site
from restante.runtime.slot import Slot
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.sending import MESSAGES_A_STEP
from restante.runtime.store import local_pool, node
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ARRIVALS, CURSORS, DUPLICATES, FRAMES, Arrived
from restante.runtime.store.node import QUEUES, Queued
from restante.runtime.store.records import Entry
from restante.topology.errors import DamagedRecord, StoreFull

_BYTES_A_STEP = 8 * 2**20
_ALARMS = {
    Fit.GAP: "Messages of {name} from {source!r} that it had stored are gone: its local pool was restored or removed.",
    Fit.FORK: "Source {source!r} has forgotten messages of {name} that it sent: its data was restored from a backup.",
}


class Shipment(NamedTuple):
    """A frame as one receiver gets it."""

    frame: FrameView
    previous: int
    after: Mapping[str, int]


def shipment_of(data: Buffer, queued: Queued) -> Shipment:
    frame = FrameView(data).verified()
    if queued.ops is not None:
        frame = FrameView(frame.decode().with_ops(queued.ops).encode())
    return Shipment(frame, queued.previous, queued.after)


def load(txn: Txn, queue: Any, offered: Iterable[Entry], room: int) -> tuple[list[Entry], list[Shipment]]:
    """The first of a queue's entries that fit into `room` bytes, and at least one, with their frames."""
    receiver, source, name = queue
    entries: list[Entry] = []
    shipments = []
    for entry in offered:
        queued = Queued(*entry.value)
        if (room := room - queued.size) < 0 and entries:
            break
        try:
            shipments.append(shipment_of(node.FRAMES.get(txn, (source, name, entry.number)), queued))
        except DamagedRecord:
            if entries:
                break
            raise damaged_frame(entry.messages, name, source, receiver) from None
        entries.append(entry)
    return entries, shipments


def store(site: Site, receiver: str, shipments: Sequence[Shipment]) -> None:
    """Puts frames of one stream into the local pool. They are on disk when this returns."""
    pool = site.pool(receiver)
    # A pool that is full of waiting children must still have room for their parents.
    limit = site.app.max_bytes * (2 if site.layout.lineage.children(shipments[0].frame.label.name) else 1)
    passage = site.recorder and site.recorder.passage("receive", shipments[0].frame.label.name, receiver)
    with pool.write() as txn:
        pool.check_in_place()
        pool.require_room(txn, sum(len(shipment.frame.data) for shipment in shipments), limit, reserves=1)
        for shipment in shipments:
            if (new := _store_one(txn, shipment)) and passage:
                passage.add(new)
    if passage:
        passage.end()


def _store_one(txn: Txn, shipment: Shipment) -> FrameView | None:
    """Returns the part that was new."""
    frame = shipment.frame
    source, epoch, name = stream = frame.label[:3]
    cursor = CURSORS.get(txn, stream, 0)
    verdict = fit(cursor, shipment.previous, frame.numbers[0])
    if verdict is Fit.REPEAT:
        known = bisect_right(frame.numbers, cursor)
        DUPLICATES.put(txn, name, DUPLICATES.get(txn, name, 0) + known)
        if known == frame.count:
            return None
        frame = FrameView(frame.decode().select(range(known, frame.count)).encode())
    elif verdict is not Fit.NEXT:
        local_pool.post_command(txn, (commands.HALT, _ALARMS[verdict].format(name=name, source=source)))
    place = local_pool.next_place(txn)
    FRAMES.put(txn, place, frame.data)
    arrived = Arrived(epoch, shipment.after, frame.label.revision, frame.numbers[0], frame.numbers[-1])
    ARRIVALS.append(txn, (source, name), [Entry(place, frame.count, arrived)])
    CURSORS.put(txn, stream, frame.numbers[-1])
    return frame


class Receiving(LaneStage):
    def __init__(self, site: Site, worker: Worker, slot: Slot) -> None:
        super().__init__(site, worker, slot)
        self._stored: tuple[Any, list[Entry]] | None = None

    def lanes(self) -> Mapping[Any, Rank]:
        self.finish()  # one step after storing, so that the deferral actor does not wait for it
        layout, receivers = self.site.layout, self.site.app.receivers
        with self.site.node.read() as txn:
            queues = QUEUES.totals(txn)
        own = [
            queue for queue in queues if queue[0] in receivers and layout.receiving.worker_for(queue[0]) == self.worker
        ]
        return {queue: layout.rank(queue[2]) for queue in own}

    def work(self, lane: Any) -> Iterable[Worker]:
        receiver, room = lane[0], min(_BYTES_A_STEP, self.site.app.max_bytes // 4)
        with self.site.node.read() as txn:
            entries, shipments = load(txn, lane, QUEUES.first(txn, lane, MESSAGES_A_STEP), room)
        try:
            store(self.site, receiver, shipments)
        except StoreFull:  # there may be room for one
            store(self.site, receiver, shipments[:1])
            del entries[1:]
        self._stored = lane, entries
        return [self.site.layout.deferral(receiver)]

    def finish(self) -> None:
        if self._stored:
            lane, entries = self._stored
            with self.site.node.write(is_repeatable=True) as txn:
                acknowledge(txn, lane, entries)
            self._stored = None


def acknowledge(txn: Txn, queue: tuple[str, str, str], entries: Sequence[Entry]) -> None:
    QUEUES.remove(txn, queue, entries)
    for entry in entries:
        node.let_go(txn, (queue[1], queue[2], entry.number))


def damaged_frame(count: int, name: str, source: str, receiver: str) -> DamagedRecord:
    return DamagedRecord(
        f"A frame of {count:,} {name} from {source!r} to {receiver!r} is damaged, and later ones wait behind it. "
        "Restore the data folder, or give the frame up with `restante resume --accept` and publish its messages again."
    )
