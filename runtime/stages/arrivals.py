"""What a receiver's ledger has not admitted yet, in its local pool and before it, as one step sees it."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice

from restante.runtime.ledger.arrivals import Arrival
from restante.runtime.messages.frames import FrameView
from restante.runtime.scheduling.streams import Cursor, Stream
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.receiving import damaged_frame
from restante.runtime.store import local_pool, node, registry
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ANNOUNCED, ARRIVALS, CURSORS, FRAMES, Arrived
from restante.runtime.store.records import Entry
from restante.topology.errors import DamagedRecord


class PoolArrivals:
    def __init__(self, context: NodeContext, receiver: str, txn: Txn) -> None:
        self._context = context
        self._receiver = receiver
        self._txn = txn
        self._streams: dict[Stream, Iterator[Entry]] = {
            lane: ARRIVALS.entries(txn, lane) for lane in ARRIVALS.totals(txn)
        }
        self._entries: dict[Stream, Entry] = {}  # the first of each, damaged or not
        self._cursors: dict[tuple[str, int, str], Cursor] = {}
        self._upstream_holds: dict[tuple[Stream, int, int], bool] = {}
        self.firsts: dict[Stream, Arrival] = {}
        self.taken: dict[Stream, list[Entry]] = {}
        self.damage = ""
        for stream in self._streams:
            self._advance(stream)

    def _advance(self, stream: Stream) -> None:
        self.firsts.pop(stream, None)
        self._entries.pop(stream, None)
        if entry := next(self._streams[stream], None):
            self._entries[stream] = entry
            self.firsts[stream] = Arrival(entry.number, *entry.value[:3])

    def take(self, stream: Stream) -> FrameView | None:
        entry = self._entries[stream]
        try:
            frame = FrameView(FRAMES.get(self._txn, entry.number)).verified()
        except DamagedRecord:
            self.damage = str(damaged_frame(entry.messages, stream[1], stream[0], self._receiver))
            epoch, is_apart = self.firsts.pop(stream).epoch, self._context.app.classes[stream[1]].scope == "source"
            sharing = [other for other, first in self.firsts.items() if (other[1], first.epoch) == (stream[1], epoch)]
            for other in () if is_apart else sharing:  # these wait behind it too
                del self.firsts[other]
            return None
        self.taken.setdefault(stream, []).append(entry)
        self._advance(stream)
        return frame

    def lacks(self, stream: Stream, epoch: int, number: int, place: int | None = None) -> bool:
        if (key := (stream, epoch, number)) not in self._upstream_holds:
            self._upstream_holds[key] = self._is_to_come(stream, epoch, number)
        return self._upstream_holds[key] or self.holds(stream, epoch, number, place)

    def holds(self, stream: Stream, epoch: int, number: int, place: int | None = None) -> bool:
        """Numbers from before and after a restore do not compare, so a frame looks only at those of its own side."""
        if (entry := self._entries.get(stream)) is None:
            return False
        cursor, entries = self._cursor((stream[0], epoch, stream[1])), [entry]
        if place is not None and cursor.forked_at:
            if number > cursor.last or (number <= cursor.forked_from and self._is_from_before(place, epoch)):
                entries = [entry] if entry.number < cursor.forked_at else []
            else:
                entries += islice(ARRIVALS.entries(self._txn, stream, max(entry.number, cursor.forked_at - 1)), 1)
        elif place is not None and number > cursor.last and place < min(entry.number, self._restored_at.get(epoch, 0)):
            return False  # that message was forgotten, and this frame came later
        return any(each.epoch == epoch and each.first <= number for each in (Arrived(*own.value) for own in entries))

    def _is_from_before(self, place: int, epoch: int) -> bool:
        """A stream that has not forked has only frames that the restored store knows too."""
        own = (stream for stream, entry in self._entries.items() if entry.number == place)
        return any(place < self._cursor((source, epoch, name)).forked_at for source, name in own)

    @cached_property
    def _restored_at(self) -> dict[int, int]:
        """By epoch: the last place at which a stream was seen to have forked."""
        forks = sorted((Cursor(*cursor).forked_at, stream[1]) for stream, cursor in CURSORS.items(self._txn))
        return {epoch: place for place, epoch in forks}

    def _cursor(self, stream: tuple[str, int, str]) -> Cursor:
        if stream not in self._cursors:
            self._cursors[stream] = local_pool.read_cursor(self._txn, stream)
        return self._cursors[stream]

    def _is_to_come(self, stream: Stream, epoch: int, number: int) -> bool:
        """Whether a message up to this number has yet to reach the pool. One that a restore has taken never will."""
        context, (source, name) = self._context, stream
        cursor = self._cursor((source, epoch, name))
        if source not in context.layout.sources_of(self._receiver, name):
            return False
        if source not in context.app.sources:
            return cursor.complete < number and epoch not in local_pool.epochs_of(self._txn, source)[:-1]
        if epoch != node.claim(context.node, context.app):
            return False
        with context.node.read() as txn:
            if node.holds(txn, self._receiver, stream, number):
                return True
        with context.pool(self._receiver).read() as txn:  # it may have been stored since this step began
            fresh = local_pool.read_cursor(txn, (source, epoch, name))
        return fresh != cursor and (cursor.last < number or fresh.forked_at != cursor.forked_at)

    def accepted(self, names: Collection[str]) -> dict[tuple[str, int, str], int]:
        context, receiver = self._context, self._receiver
        lasts = {key: Cursor(*cursor).last for key, cursor in CURSORS.items(self._txn) if key[2] in names}
        for key, number in ANNOUNCED.items(self._txn):
            if key[2] in names and key[0] in context.layout.sources_of(receiver, key[2]):
                lasts[key] = max(number, lasts.get(key, 0))
        epoch = node.claim(context.node, context.app)
        with context.node.read() as txn:
            for name in names:
                for source in context.app.sources.keys() & context.layout.sources_of(receiver, name):
                    lasts[source, epoch, name] = node.last_for(txn, receiver, (source, name))
        return lasts

    @cached_property
    def _upstream(self) -> set[str]:
        layout, receiver = self._context.layout, self._receiver
        with self._context.node.read() as txn:
            coming = [(each.receiver, each.name) for each in node.backlogs(txn, layout.routes)]
            peers = (backlog for peer, (_, backlog) in node.PEERS.items(txn) if peer in layout.other_nodes)
            coming += [pair for backlog in peers for pair in backlog]
            registered = {
                lane.name
                for lane in registry.lanes(txn)
                if layout.is_formed(lane) and lane.source in layout.sources_of(receiver, lane.name)
            }
        return registered | {name for to, name in coming if to == receiver}

    def __contains__(self, name: object) -> bool:
        return any(stream[1] == name for stream in self.firsts) or name in self._upstream
