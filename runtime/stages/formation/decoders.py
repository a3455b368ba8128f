"""Runs decoders in a formation worker, and remembers during which deliveries the worker has died."""

from collections.abc import Sequence

from restante.runtime.messages.drafts import Drafter
from restante.runtime.processes.heartbeat import Call, Heartbeat
from restante.runtime.publishing.decoding import CRASHES, DecoderDied, Decoding, fingerprint, rejected
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import deliveries
from restante.runtime.store.deliveries import Decoded
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import META
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.unformed import DELIVERY, Address, Received
from restante.topology.errors import InvalidMessage

_IN_A_DECODER = -2  # stands for the batch in the worker's heartbeat; the call's `first` is the delivery's fingerprint


class Decoders:
    def __init__(self, context: NodeContext, heartbeat: Heartbeat, drafter: Drafter, outbox: Outbox) -> None:
        self._context = context
        self._heartbeat = heartbeat
        self._outbox = outbox
        self._decoding = Decoding(context.app, outbox.source, drafter)
        self._key = "decoder deaths", outbox.source

    def _deaths(self, txn: Txn) -> dict[int, Sequence[bool]]:
        """By fingerprint: for each death, whether it was a timeout."""
        return dict(META.get(txn, self._key, ()))

    def blame(self, call: Call) -> None:
        """Counts the last worker's death against the delivery that it was decoding, if any."""
        if call.batch == _IN_A_DECODER:
            with self._context.node.write() as txn:
                deaths = self._deaths(txn)
                deaths[call.first] = [*deaths.get(call.first, ()), call.timed_out]
                META.put(txn, self._key, list(deaths.items()))

    def decode(self, received: Sequence[Received]) -> list[Decoded]:
        if not received:
            return []
        with self._context.node.read() as txn:
            deaths = self._deaths(txn)
        return [self._decode(each, deaths) for each in received]

    def _decode(self, received: Received, deaths: dict[int, Sequence[bool]]) -> Decoded:
        own = deaths.get(name := fingerprint(received), ())
        if any(own) or len(own) >= CRASHES:
            return rejected(received, DecoderDied.of(timed_out=any(own)))
        if received.doubt:
            return rejected(received, InvalidMessage(received.doubt))
        if decoder := self._decoding.decoders.get(received.listener):
            self._heartbeat.enter(_IN_A_DECODER, name, 0, decoder.timeout)
        decoded = self._decoding.decode(received)
        self._heartbeat.beat()
        if received.came_at:
            return decoded._replace(drafts=[draft.published_at(received.came_at) for draft in decoded.drafts])
        return decoded

    def accept(self, txn: Txn, decoded: Sequence[Decoded]) -> None:
        if not decoded:
            return
        context, source = self._context, self._outbox.source
        deliveries.accept(txn, self._outbox, decoded, context.clock())
        if deaths := self._deaths(txn):
            settled = {fingerprint(each.received) for each in decoded}
            META.put(txn, self._key, [pair for pair in deaths.items() if pair[0] not in settled] or None)
        for received, _, error in decoded:
            if error is not None:
                context.on_error(error)
                if context.recorder:
                    object_id = Address(source, DELIVERY, received.listener).object_id
                    context.recorder.failed("create", object_id, source, type(error).__name__)
