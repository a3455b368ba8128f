"""Routing: queues each frame for every receiver whose route carries its class, and runs the routes' filters."""

from collections.abc import Iterable, Mapping
from typing import Any

from restante.runtime.faults import calling
from restante.runtime.messages.frames import FILTERED, PUT, UNDECIDED, FrameView
from restante.runtime.messages.reading import read_messages
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.sending import MESSAGES_A_STEP
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import BUS, FRAMES, HOLDS, QUEUES, ROUTED, Parcel, Queued, last_for
from restante.runtime.store.records import Entry
from restante.topology.app import Route
from restante.topology.errors import DamagedRecord


class Routing(LaneStage):
    def lanes(self) -> Mapping[Any, Rank]:
        layout = self.context.layout
        with self.context.node.read() as txn:
            lanes = BUS.totals(txn)
        # A lane whose route was removed stays where it is, and shows in `status`.
        own = [lane for lane in lanes if lane in layout.routes and layout.routing.worker_for(lane) == self.worker]
        return {lane: layout.rank(lane[1]) for lane in own}

    def work(self, lane: Any) -> Iterable[Worker]:
        context, routes = self.context, self.context.layout.routes[lane]
        filtering = [route for route in routes if route.where]
        passage = context.recorder and context.recorder.passage("route", lane[1])
        with context.node.read(buffers=True) as txn:
            entries = BUS.first(txn, lane, MESSAGES_A_STEP, entries=16 if filtering else 1024)
            if passage:
                passage.add_stored(txn, lane, entries)
        verdicts = [self._filter(lane, entry, filtering) if filtering else {} for entry in entries]
        holds = dict.fromkeys([entry.number for entry in entries], 0)
        with context.node.write(is_repeatable=True) as txn:
            for route in routes:
                queue = (route.receiver.name, *lane)
                queued, previous = [], ROUTED.get(txn, queue, 0)
                for entry, ops in zip(entries, verdicts):
                    if (parcel := Parcel(*entry.value)).only in ("", route.receiver.name):
                        after = self._after(txn, route, lane[1], parcel.after)
                        queued.append(entry._replace(value=Queued(parcel.size, after, previous, ops.get(route))))
                        previous = entry.number
                        holds[entry.number] += 1
                QUEUES.append(txn, queue, queued)
                ROUTED.put(txn, queue, previous)
            HOLDS.put_all(txn, (((*lane, number), count) for number, count in holds.items() if count > 1))
            for number in (number for number, count in holds.items() if not count):
                FRAMES.delete(txn, (*lane, number))  # a resend for a receiver that has gone
            ROUTED.put(txn, lane, entries[-1].number)
            BUS.remove(txn, lane, entries)
        if passage:
            passage.end()
        return {context.layout.taker(route.receiver.name) for route in routes}

    def _after(self, txn: Txn, route: Route, name: str, after: Mapping[Stream, int]) -> dict[Stream, int]:
        """A receiver can wait only for what it will get. Frames of one class reach it in order."""
        receiver, sources_of = route.receiver.name, self.context.layout.sources_of
        routed = (stream for stream in after if stream[1] != name and stream[0] in sources_of(receiver, stream[1]))
        return {stream: last for stream in routed if (last := last_for(txn, receiver, stream, after[stream]))}

    def _filter(self, lane: tuple[str, str], entry: Entry, routes: list[Route]) -> dict[Route, bytes]:
        """Each route's ops, where they differ from the frame's.

        A message for which a filter raises, dies or hangs goes on as undecided. The receiver runs the filter again,
        with all its means of retrying, isolating and showing a failure.
        """
        try:
            with self.context.node.read() as txn:
                frame = FrameView(FRAMES.get(txn, (*lane, entry.number))).verified()
        except DamagedRecord:
            return {}  # receiving reports it
        puts = [at for at, op in enumerate(frame.ops) if op == PUT]
        killed = self.heartbeat.interrupted and self.heartbeat.interrupted.batch == entry.number
        verdicts = {}
        for route in (route for route in routes if frame.label.only in ("", route.receiver.name)):
            # Read anew for each route, since a filter may change what it is given.
            messages = [] if killed else read_messages(self.context.codecs[lane[1]], frame, puts, as_objects=True)
            ops = bytearray(bytes(frame.ops).replace(bytes([PUT]), bytes([UNDECIDED])))
            for at, message in zip(puts, messages):
                self.heartbeat.enter(entry.number, at, at + 1, route.receiver.policy.timeout)
                try:
                    if not isinstance(message, Exception):
                        ops[at] = PUT if calling.call(route.where, message) else FILTERED  # type: ignore[arg-type]
                except BaseException as error:
                    calling.failure(error)
            self.heartbeat.beat()
            if ops != frame.ops:
                verdicts[route] = bytes(ops)
        return verdicts
