"""The link's sending half: sends the queues of receivers on other nodes, and drops what those nodes confirm."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from restante.runtime.messages.frames import DELETE, FULL_BYTES, FrameView
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages import receiving
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.departures import Departure, in_acceptance_order, sharing_keys
from restante.runtime.stages.link import packets
from restante.runtime.stages.link.protocol import Window
from restante.runtime.stages.link.wire import Wire
from restante.runtime.stages.receiving import RoutedFrame
from restante.runtime.store import node
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import QUEUES, Queue, Queued
from restante.runtime.store.records import Entry
from restante.topology.errors import DamagedRecord


class Outbound:
    def __init__(self, context: NodeContext, wire: Wire) -> None:
        self._context = context
        self._wire = wire
        self._epoch = node.claim(context.node, context.app)
        self._windows: dict[Queue, Window] = defaultdict(Window)
        self._groups: dict[Queue, list[Queue]] = {}  # queues that keep one order, by the one with the next frame

    def _peer_of(self, queue: Queue) -> str:
        return self._context.layout.remote[queue.receiver]

    def ready_queues(self) -> list[Queue]:
        """The queues that have a frame to send next, and room in their window."""
        layout = self._context.layout
        with self._context.node.read() as txn:
            carried = (each for each in node.queues(txn) if each.receiver in layout.remote and layout.is_carried(each))
            firsts = ((next(self._unsent(txn, group), None), group) for group in sharing_keys(layout, carried))
            self._groups = {first.queue: group for first, group in firsts if first}
        return [queue for queue in self._groups if self._windows[queue].has_room]

    def _unsent(self, txn: Txn, group: Sequence[Queue]) -> Iterator[Departure]:
        return in_acceptance_order(txn, self._context.layout, group, lambda queue: self._windows[queue].sent)

    def send_frames(self, queue: Queue) -> None:
        """Sends one packet of a queue that `ready_queues` has just named."""
        window, group = self._windows[queue], self._groups[queue]
        with self._context.node.read() as txn:
            confirmed = Queued(*next(QUEUES.entries(txn, queue)).value).previous
            run = takewhile(lambda departure: departure.queue == queue, self._unsent(txn, group))
            _, routed_frames = receiving.load(txn, run, FULL_BYTES)
            if not routed_frames:  # an operator has given the frames up meanwhile
                return
            has_delete = any(DELETE in bytes(each.frame.ops) for each in routed_frames)
            accepted = self._accepted_children(txn, queue) if has_delete else {}
            unconfirmed = _unconfirmed(txn, queue, group, routed_frames)
        frames = [packets.SentFrame(each.frame.data, each.previous, each.after) for each in routed_frames]
        packet = packets.Frames(queue.receiver, confirmed, window.attempt, frames, window.writer, accepted, unconfirmed)
        size, last = self._wire.send(self._peer_of(queue), packet), routed_frames[-1].frame
        window.add(last.numbers[-1], last.writers[-1], size, self._context.clock())

    def _accepted_children(self, txn: Txn, queue: Queue) -> dict[Stream, int]:
        """The last number of each stream of a child class.

        A parent's delete lets its children's later deletes and moves go first, so the receiver must know of those.
        """
        layout, own_sources = self._context.layout, self._context.app.sources
        return {
            (source, child): node.last_for(txn, queue.receiver, (source, child))
            for child in layout.lineage.children(queue.name)
            for source in layout.sources_of(queue.receiver, child)
            if source in own_sources
        }

    def queue_of(self, sender: str, confirmation: packets.Confirmation) -> Queue | None:
        """None if the confirmation is for an earlier store, or comes from a node that does not have the receiver."""
        receiver, stream = confirmation.receiver, confirmation.stream
        if stream.epoch != self._epoch or self._context.layout.remote.get(receiver) != sender:
            return None
        return Queue(receiver, stream.source, stream.name)

    def confirmed_entries(self, queue: Queue, confirmation: packets.Confirmation) -> list[Entry]:
        """The queue's entries up to the last that the confirmed message's writer made, no later than that message."""
        writer, number = packets.writer_and_number(confirmation.message)
        with self._context.node.read(buffers=True) as txn:
            entries = list(takewhile(lambda entry: entry.number <= number, QUEUES.entries(txn, queue)))
            while entries:
                with suppress(DamagedRecord):
                    if FrameView(node.FRAMES.get(txn, (*queue.stream, entries[-1].number))).writers[-1] == writer:
                        break
                entries.pop()
        return entries

    def drop(self, queue: Queue, entries: Sequence[Entry]) -> bool:
        """Removes confirmed entries. Returns whether that has emptied the queue."""
        with self._context.node.write() as txn:
            receiving.acknowledge(txn, queue, entries)
            is_empty = queue not in QUEUES.totals(txn)
        self._windows[queue].confirm(entries[-1].number, self._context.clock())
        return is_empty

    def resend_after_gap(self, queue: Queue, attempt: int | None) -> None:
        window = self._windows[queue]
        # A queue that keeps being refused is left to its backoff, or it would be sent again with no pause.
        if attempt == window.attempt and not window.is_ignored:
            self._rewind(queue)

    def resend_overdue(self, now: float, reachable_since: Callable[[str, float], float | None]) -> None:
        for queue, window in self._windows.items():
            since = reachable_since(self._peer_of(queue), now)
            if since is not None and window.is_overdue(now, since):
                self._rewind(queue)

    def resend_all(self) -> None:
        for window in self._windows.values():
            window.rewind()

    def _rewind(self, queue: Queue) -> None:
        """Rewinds the queue's whole group, since the missing frame may be one of another source with the same keys."""
        group = next(group for group in sharing_keys(self._context.layout, self._windows) if queue in group)
        for other in group:
            if other == queue or self._windows[other].is_awaiting:
                self._windows[other].rewind()

    def reset_backoff(self, peer: str) -> None:
        for queue, window in self._windows.items():
            if self._peer_of(queue) == peer:
                window.reset_backoff()

    def ignoring_peers(self) -> list[str]:
        """The nodes that confirm nothing of a queue, however often it is sent."""
        return [self._peer_of(queue) for queue, window in self._windows.items() if window.is_ignored]

    def send_finished(self, *, is_first: bool) -> None:
        """Tells each receiver's node which streams have nothing on its way to it."""
        context, layout = self._context, self._context.layout
        if is_first:  # drawing a number moves a restored counter up to the clock, past the messages that it forgot
            with context.node.write() as txn:
                node.next_numbers(txn, 1, context.clock())
        with context.node.read() as txn:
            number = node.last_number(txn)
            finished = {receiver: node.finished_streams(txn, receiver, layout.routes) for receiver in layout.remote}
        for receiver, streams in finished.items():
            own = {(source, name): last for (source, name), last in streams.items() if source in context.app.sources}
            self._wire.send(layout.remote[receiver], packets.Finished(receiver, self._epoch, own, number))

    def skip_numbers(self, used: packets.NumbersUsed) -> None:
        if used.epoch == self._epoch:
            with self._context.node.write() as txn:
                node.skip_numbers(txn, used.number)


def _unconfirmed(
    txn: Txn, queue: Queue, group: Sequence[Queue], routed_frames: Sequence[RoutedFrame]
) -> list[packets.Unconfirmed]:
    """The messages of other streams that these frames follow, and that are still on their way."""
    followed = {pair: None for each in routed_frames for pair in each.after.items()}  # a set that keeps its order
    for other in (other for other in group if other != queue):
        numbers = (QUEUES.before(txn, other, each.frame.numbers[0]) for each in routed_frames)
        followed |= {(other.stream, number): None for number in numbers if number}
    return [
        packets.Unconfirmed(stream, number, writer)
        for stream, number in followed
        if (writer := node.writer_of(txn, queue.receiver, stream, number)) is not None
    ]
