"""Routing: queues each frame for every receiver whose route carries its class, and runs the routes' filters."""

from collections.abc import Iterable, Mapping

from restante.runtime.faults import calling
from restante.runtime.messages.frames import FILTERED, PUT, UNDECIDED, FrameView
from restante.runtime.messages.reading import read_messages
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.sending import MESSAGES_A_STEP
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import BUS, FRAMES, QUEUES, REFERENCES, ROUTED, Queued, Unrouted, last_for
from restante.runtime.store.records import Entry
from restante.topology.app import Route
from restante.topology.errors import DamagedRecord


class Routing(LaneStage):
    def lanes(self) -> Mapping[Stream, Rank]:
        layout = self.context.layout
        with self.context.node.read() as txn:
            lanes = BUS.totals(txn)
        # A lane whose route was removed stays where it is, and shows in `status`.
        own = [lane for lane in lanes if lane in layout.routes and layout.routing.worker_for(lane) == self.worker]
        return {(source, name): layout.rank(name) for source, name in own}

    def work(self, lane: Stream) -> Iterable[Worker]:
        context, routes, (_, name) = self.context, self.context.layout.routes[lane], lane
        filtering = [route for route in routes if route.where]
        passage = context.recorder and context.recorder.passage("route", name)
        with context.node.read(buffers=True) as txn:
            entries = BUS.first(txn, lane, MESSAGES_A_STEP, entries=16 if filtering else 1024)
            if passage:
                passage.add_stored(txn, lane, entries)
        # Filters are users' code, so they run outside any transaction.
        verdicts = [self._filter(lane, entry, filtering) if filtering else {} for entry in entries]
        references = dict.fromkeys([entry.number for entry in entries], 0)
        with context.node.write(is_repeatable=True) as txn:
            for route in routes:
                queue = (route.receiver.name, *lane)
                queued, previous = [], ROUTED.get(txn, queue, 0)
                for entry, ops in zip(entries, verdicts):
                    if (unrouted := Unrouted(*entry.value)).only in ("", route.receiver.name):
                        after = self._after(txn, route, name, unrouted.after)
                        queued.append(entry._replace(value=Queued(unrouted.size, after, previous, ops.get(route))))
                        previous = entry.number
                        references[entry.number] += 1
                QUEUES.append(txn, queue, queued)
                ROUTED.put(txn, queue, previous)
            REFERENCES.put_all(txn, (((*lane, number), count) for number, count in references.items() if count > 1))
            for number in (number for number, count in references.items() if not count):
                FRAMES.delete(txn, (*lane, number))  # a resend for a receiver that has gone
            ROUTED.put(txn, lane, entries[-1].number)
            BUS.remove(txn, lane, entries)
        if passage:
            passage.end()
        return {context.layout.taker(route.receiver.name) for route in routes}

    def _after(self, txn: Txn, route: Route, name: str, after: Mapping[Stream, int]) -> dict[Stream, int]:
        """Narrows what a frame must follow to the messages that this receiver gets, or it would wait for ever.

        The frame's own class is left out, because frames of one class reach the receiver in order anyway.
        """
        receiver, sources_of = route.receiver.name, self.context.layout.sources_of
        routed = ((source, other) for source, other in after if other != name and source in sources_of(receiver, other))
        return {stream: last for stream in routed if (last := last_for(txn, receiver, stream, after[stream]))}

    def _filter(self, lane: Stream, entry: Entry, routes: list[Route]) -> dict[Route, bytes]:
        """Runs the routes' filters on one frame. Returns the ops for each route whose filter changed any.

        A message for which a filter raises, dies or hangs goes on as undecided. The receiver runs the filter again,
        with all its means of retrying, isolating and showing a failure.
        """
        try:
            with self.context.node.read() as txn:
                frame = FrameView(FRAMES.get(txn, (*lane, entry.number))).verified()
        except DamagedRecord:
            return {}  # receiving reports it
        puts = [at for at, op in enumerate(frame.ops) if op == PUT]
        _, name = lane
        # If the last worker died in a filter of this frame, no filter is run on it here again.
        killed = self.heartbeat.interrupted and self.heartbeat.interrupted.batch == entry.number
        verdicts = {}
        for route in routes:
            if not route.where or frame.label.only not in ("", route.receiver.name):
                continue
            # Read anew for each route, since a filter may change what it is given.
            messages = [] if killed else read_messages(self.context.codecs[name], frame, puts, as_objects=True)
            ops = bytearray(bytes(frame.ops).replace(bytes([PUT]), bytes([UNDECIDED])))
            for at, message in zip(puts, messages):
                self.heartbeat.enter(entry.number, at, at + 1, route.receiver.policy.timeout)
                try:
                    if not isinstance(message, Exception):
                        ops[at] = PUT if calling.call(route.where, message) else FILTERED
                except BaseException as error:
                    calling.failure(error)
            self.heartbeat.beat()
            if ops != frame.ops:
                verdicts[route] = bytes(ops)
        return verdicts
