"""The link's receiving half: stores what other nodes send in the receivers' local pools, and then confirms it."""

from restante.runtime.messages.frames import FrameView
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages import receiving
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.link import packets
from restante.runtime.stages.link.protocol import must_ask_again
from restante.runtime.stages.link.wire import Wire
from restante.runtime.stages.receiving import RoutedFrame
from restante.topology.errors import StoreError


class Inbound:
    def __init__(self, context: NodeContext, wire: Wire) -> None:
        self._context = context
        self._wire = wire
        self._to_wake: set[Worker] = set()

    def pop_workers_to_wake(self) -> set[Worker]:
        """The workers that have been given new work since the last call."""
        workers, self._to_wake = self._to_wake, set()
        return workers

    def take_frames(self, sender: str, packet: packets.Frames) -> bool:
        """Stores the frames that follow no gap, and answers. Returns whether there were any.

        Raises StoreError, and answers nothing, if they are damaged, have no route here, or cannot be stored.
        """
        context, receiver = self._context, packet.receiver
        routed_frames = [
            RoutedFrame(FrameView(each.data).verified(), each.previous, each.after) for each in packet.frames
        ]
        first = routed_frames[0]
        source, epoch, name = stream = first.frame.label.stream
        is_one_stream = all(each.frame.label.stream == stream for each in routed_frames)
        if not (is_one_stream and self._is_routed(sender, receiver, (source, name))):
            raise StoreError(f"This node has no route for {name} from {source!r} to {receiver!r}; deploy one.")
        with context.pool(receiver).read() as txn:
            stored = receiving.last_of(txn, stream, packet.previous_writer)
            lacking = receiving.first_lacking(txn, first.frame.label, packet.unconfirmed)
        in_order = [each for each in routed_frames if each.frame.numbers[0] < lacking]
        if not in_order or must_ask_again(stored, first.previous, packet.confirmed):
            self._wire.send(sender, packets.Confirmation(receiver, stream, message=0, gap_in=packet.attempt))
            return False
        accepted = {other: last for other, last in packet.accepted.items() if self._is_routed(sender, receiver, other)}
        if used := receiving.store(context, receiver, in_order, accepted):
            self._wire.send(sender, packets.NumbersUsed(epoch, used))
        self._to_wake.add(context.layout.deferral(receiver))
        last_frame = in_order[-1].frame
        message = packets.message_name(last_frame.writers[-1], last_frame.numbers[-1])
        gap_in = packet.attempt if len(in_order) < len(routed_frames) else None
        self._wire.send(sender, packets.Confirmation(receiver, stream, message, gap_in))
        return True

    def take_finished(self, sender: str, packet: packets.Finished) -> None:
        """Compares the sender's finished streams with the local pool, which shows if either side was restored."""
        context, receiver, epoch = self._context, packet.receiver, packet.epoch
        routed = {stream: last for stream, last in packet.streams.items() if self._is_routed(sender, receiver, stream)}
        if not routed:
            return
        receiving.notice_forks(context, receiver, epoch, routed, packet.last_number)
        receiving.align(context, receiver, epoch, routed, packet.last_number)
        self._to_wake.add(context.layout.deferral(receiver))
        with context.pool(receiver).read() as txn:
            highest = receiving.highest_number(txn, epoch)
        if highest > packet.last_number:  # once the sender has skipped these, its next `Finished` covers them too
            self._wire.send(sender, packets.NumbersUsed(epoch, highest))

    def _is_routed(self, sender: str, receiver: str, stream: Stream) -> bool:
        """Whether a route leads from that stream, on the sender's node, to a receiver on this one."""
        routes, own = self._context.layout.routes.get(stream, ()), self._context.app.receivers.get(receiver)
        return any(route.source.node == sender and route.receiver is own for route in routes)
