"""The link's part in fetching parents: offers this node's requests to other nodes, and takes theirs."""

from typing import NamedTuple

from restante.runtime.faults.backoff import backoff
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages import requests
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.link import packets
from restante.runtime.stages.link.protocol import RESEND_PAUSES
from restante.runtime.stages.link.wire import Wire
from restante.runtime.stages.requests import Requests
from restante.runtime.store.node import Queue
from restante.topology.errors import StoreError


class _Offer(NamedTuple):
    """Pages that have been sent, and not confirmed. A queue has one offer at a time."""

    pause: Pause
    times: int


class Asking:
    def __init__(self, context: NodeContext, wire: Wire) -> None:
        self._context = context
        self._wire = wire
        self._sources = context.app.whole.sources.keys() - context.app.sources.keys()
        self._watch = requests.Watch(context, context.layout.asking(self._sources))
        self._offers: dict[Queue, _Offer] = {}

    def _peer_of(self, queue: Queue) -> str:
        return self._context.app.whole.sources[queue.source].node

    def ready(self, *, is_busy: bool) -> list[Requests]:
        context, now = self._context, self._context.clock()
        own = [
            each
            for each in self._watch.waiting(is_busy=is_busy)
            if each.queue.source in self._sources and context.layout.is_supplied(each.queue)
        ]
        return [each for each in own if not ((offer := self._offers.get(each.queue)) and offer.pause.holds(now))]

    def offer(self, queue: Queue) -> None:
        times = self._offers[queue].times if queue in self._offers else 0
        self._wire.send(self._peer_of(queue), packets.Requests(queue, requests.first_pages(self._context, queue)))
        self._offers[queue] = _Offer(Pause.of(backoff(RESEND_PAUSES, times), self._context.clock()), times + 1)

    def asked_peers(self, at_least: int = 1) -> list[str]:
        """The nodes that have been offered the same requests so often."""
        return [self._peer_of(queue) for queue, offer in self._offers.items() if offer.times >= at_least]

    def reset_backoff(self, peer: str) -> None:
        self._offers = {queue: offer for queue, offer in self._offers.items() if self._peer_of(queue) != peer}

    def take_requests(self, sender: str, packet: packets.Requests) -> set[Worker]:
        """Raises StoreError, and answers nothing, unless a route would bring that class to the sender's receiver."""
        context, queue = self._context, Queue(*packet.queue)
        is_routed = context.layout.remote.get(queue.receiver) == sender and queue.source in context.app.sources
        if not (is_routed and context.layout.is_supplied(queue)):
            raise StoreError(
                f"It asks for {queue.name!r} from {queue.source!r} for {queue.receiver!r}, and this node has no route "
                "for that, or no former; deploy the same topology on both."
            )
        hash(packet.pages)  # keys have to be hashable
        workers = requests.register(context, queue, packet.pages)
        self._wire.send(sender, packets.RequestsTaken(queue, [page_id for page_id, _ in packet.pages]))
        return workers

    def take_confirmation(self, sender: str, packet: packets.RequestsTaken) -> None:
        if (queue := Queue(*packet.queue)) in self._offers and self._peer_of(queue) == sender:
            requests.drop(self._context, queue, packet.page_ids)
            del self._offers[queue]
