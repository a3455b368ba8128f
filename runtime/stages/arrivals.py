"""What a receiver's ledger has not admitted yet, in its local pool and before it, as one step sees it."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice

from restante.runtime.ledger.arrivals import Accepted, Arrival
from restante.runtime.messages.frames import FrameView, NodeStream
from restante.runtime.messages.reading import with_versions
from restante.runtime.scheduling.streams import Cursor, Stream
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.receiving import damaged_frame
from restante.runtime.store import local_pool, node, registered_keys
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ARRIVALS, FRAMES, REQUESTS, Arrived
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
        self._cursors: dict[NodeStream, Cursor] = {}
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
            arrived = Arrived(*entry.value)
            self.firsts[stream] = Arrival(entry.number, arrived.epoch, arrived.after, arrived.revision)

    def take(self, stream: Stream) -> FrameView | None:
        (source, name), entry = stream, self._entries[stream]
        try:
            frame = FrameView(FRAMES.get(self._txn, entry.number)).verified()
        except DamagedRecord:
            self.damage = str(damaged_frame(entry.messages, name, source, self._receiver))
            epoch = self.firsts.pop(stream).epoch
            if self._context.app.classes[name].scope != "source":  # other sources with its keys wait behind it too
                for (other, own), first in list(self.firsts.items()):
                    if own == name and first.epoch == epoch:
                        del self.firsts[other, own]
            return None
        self.taken.setdefault(stream, []).append(entry)
        self._advance(stream)
        return with_versions(self._context.codecs[name], frame) if self._context.app.classes[name].version else frame

    def lacks(self, stream: Stream, epoch: int, number: int, frame_id: int | None = None) -> bool:
        if (key := (stream, epoch, number)) not in self._upstream_holds:
            self._upstream_holds[key] = self._is_to_come(stream, epoch, number)
        return self._upstream_holds[key] or self.holds(stream, epoch, number, frame_id)

    def holds(self, stream: Stream, epoch: int, number: int, frame_id: int | None = None) -> bool:
        if stream not in self._entries:
            return False
        firsts = [self._entries[stream]] if frame_id is None else self._comparable(stream, epoch, number, frame_id)
        return any(each.epoch == epoch and each.first <= number for each in (Arrived(*own.value) for own in firsts))

    def _comparable(self, stream: Stream, epoch: int, number: int, frame_id: int) -> list[Entry]:
        """The stream's first frames whose numbers compare with the one that another frame waits for.

        A source that is restored from a backup gives numbers out again, which forks its streams. So a frame looks only
        at those on its own side of the restore.
        """
        first, cursor = self._entries[stream], self._cursor(stream, epoch)
        is_forgotten = number > cursor.last  # by the restored source, since no such message has come
        if not cursor.forked_at:
            is_after_a_restore = (
                frame_id < min(first.number, self._restored_at.get(epoch, 0)) if is_forgotten else False
            )
            return [] if is_after_a_restore else [first]
        if is_forgotten or (number <= cursor.forked_from and self._is_from_before(frame_id, epoch)):
            return [first] if first.number < cursor.forked_at else []
        return [first, *islice(ARRIVALS.entries(self._txn, stream, max(first.number, cursor.forked_at - 1)), 1)]

    def _is_from_before(self, frame_id: int, epoch: int) -> bool:
        """A stream that has not forked has only frames that the restored store knows too."""
        own = (stream for stream, entry in self._entries.items() if entry.number == frame_id)
        return any(frame_id < self._cursor(stream, epoch).forked_at for stream in own)

    @cached_property
    def _restored_at(self) -> dict[int, int]:
        """By epoch: the last frame id at which a stream was seen to have forked."""
        forks = sorted((cursor.forked_at, stream.epoch) for stream, cursor in local_pool.cursors(self._txn).items())
        return {epoch: frame_id for frame_id, epoch in forks}

    def _cursor(self, stream: Stream, epoch: int) -> Cursor:
        source, name = stream
        if (key := NodeStream(source, epoch, name)) not in self._cursors:
            self._cursors[key] = local_pool.read_cursor(self._txn, key)
        return self._cursors[key]

    def _is_to_come(self, stream: Stream, epoch: int, number: int) -> bool:
        """Whether a message up to this number has yet to reach the pool. One that a restore has taken never will."""
        context, (source, name) = self._context, stream
        cursor = self._cursor(stream, epoch)
        if source not in context.layout.sources_of(self._receiver, name):
            return False
        if source not in context.app.sources:
            return cursor.complete < number and epoch not in local_pool.epochs_of(self._txn, source)[:-1]
        if epoch != node.claim(context.node, context.app):
            return False
        with context.node.read() as txn:
            if node.is_on_its_way(txn, self._receiver, stream, number):
                return True
        with context.pool(self._receiver).read() as txn:  # it may have been stored since this step began
            fresh = local_pool.read_cursor(txn, NodeStream(source, epoch, name))
        return fresh != cursor and (cursor.last < number or fresh.forked_at != cursor.forked_at)

    def accepted(self, names: Collection[str]) -> Accepted:
        context, receiver = self._context, self._receiver
        lasts = {own: cursor.last for own, cursor in local_pool.cursors(self._txn).items() if own.name in names}
        for own, number in local_pool.announced(self._txn).items():
            if own.name in names and own.source in context.layout.sources_of(receiver, own.name):
                lasts[own] = max(number, lasts.get(own, 0))
        epoch = node.claim(context.node, context.app)
        with context.node.read() as txn:
            for name in names:
                for source in context.app.sources.keys() & context.layout.sources_of(receiver, name):
                    lasts[NodeStream(source, epoch, name)] = node.last_for(txn, receiver, (source, name))
        return lasts

    @cached_property
    def _upstream(self) -> set[str]:
        layout, receiver = self._context.layout, self._receiver
        with self._context.node.read() as txn:
            coming = [(each.receiver, each.name) for each in node.backlogs(txn, layout.routes)]
            peers = (node.Peer(*record).backlog for peer, record in node.PEERS.items(txn) if peer in layout.other_nodes)
            coming += [pair for backlog in peers for pair in backlog]
            registered = {
                lane.name
                for lane in registered_keys.lanes(txn)
                if layout.is_formed(lane)
                and lane.source in layout.sources_of(receiver, lane.name)
                and lane.only in ("", receiver)
            }
        requested = {
            name for source, name in REQUESTS.totals(self._txn) if layout.is_supplied((receiver, source, name))
        }
        return registered | requested | {name for to, name in coming if to == receiver}

    def __contains__(self, name: object) -> bool:
        return any(own == name for _, own in self.firsts) or name in self._upstream
