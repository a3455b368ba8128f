"""The link: carries queues to the receivers on other nodes, and is the first phase for what they send here."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from restante.runtime.faults.logs import log
from restante.runtime.messages.frames import DELETE, FULL_BYTES, FrameView
from restante.runtime.messages.packing import pack, seal, unpack, unseal
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages import receiving
from restante.runtime.stages.base import LaneStage, StepResult
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.departures import Departure, in_turn, sharing_keys
from restante.runtime.stages.link import protocol
from restante.runtime.stages.link.format_1 import from_format_1
from restante.runtime.stages.link.protocol import HEARTBEAT_SECONDS, SILENT_SECONDS, Assembler, Window
from restante.runtime.stages.receiving import Shipment
from restante.runtime.store import node
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import META, PEERS, QUEUES, Queue, Queued
from restante.runtime.store.records import Entry
from restante.topology.errors import DamagedRecord, StoreError

_ENVELOPE_BYTES = 64
_BEATS_A_SUMMARY = 10
_STARVED_SECONDS = 20.0  # of hearing that frames were sent and getting none; then the stream itself is suspect


class Link(LaneStage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._bus = context.open_bus(context.app)
        self._epoch = node.claim(context.node, context.app)
        self._serial = secrets.randbits(62)
        self._windows: dict[Queue, Window] = defaultdict(Window)
        self._groups: dict[Queue, list[Queue]] = {}  # by the queue whose turn it is
        self._assemblers: dict[str, Assembler] = defaultdict(Assembler)
        self._peers: dict[str, tuple[float, dict[Any, int]]] = {}  # as PEERS has them
        self._up_since: dict[str, float] = {}
        self._refused: dict[Any, tuple[float, str]] = {}
        self._told: set[Worker] = set()
        self._beat_at, self._beats = 0.0, 0
        self._connected_at = self._fed_at = self._began = self._stepped_at = context.clock()
        self._drain: tuple[int, float] = (0, 0.0)
        self._silent = ("", "")  # a node that messages wait for, and what is said of it
        self._owed: list[str] = []  # the nodes that the last heartbeats told of a backlog

    def step(self) -> StepResult:
        if (now := self.context.clock()) < self._stepped_at - HEARTBEAT_SECONDS:
            self._forget_times(now)
        self._stepped_at = now
        if self._bus.problem:
            self._connected_at = self._fed_at = now
        for sender, data in (packets := self._bus.take()):
            self._take(sender, data)
        if packets:
            self._bus.acknowledge()
        if not self._beat_at - HEARTBEAT_SECONDS <= now < self._beat_at:
            self._beat(now)
        turn, told, self._told = super().step(), self._told, set()
        return StepResult(turn.again or bool(packets), told, min(turn.wake_at or self._beat_at, self._beat_at))

    def _forget_times(self, now: float) -> None:
        """The clock was set back, and no patience is to run from the future."""
        self._connected_at = self._fed_at = self._began = now
        self._peers, self._refused, self._drain = {}, {}, (0, 0.0)
        for window in self._windows.values():
            window.rewind()

    def watched(self) -> list[int]:
        return self._bus.watched()

    def finish(self) -> None:
        """The last heartbeat stands until the next start, so it must not count what has been confirmed since."""
        self._beat(self.context.clock())

    def close(self) -> None:
        self._bus.close()

    def complain(self, text: str) -> None:
        is_starting = self.context.clock() < self._began + 2 * HEARTBEAT_SECONDS
        refusals = (reason for _, reason in self._refused.values())
        super().complain(text or ("" if is_starting else self._bus.problem) or next(refusals, "") or self._silent[1])

    def lanes(self) -> Mapping[Any, Rank]:
        if self._bus.problem:
            return {}
        layout = self.context.layout
        with self.context.node.read() as txn:
            carried = (queue for queue in QUEUES.totals(txn) if queue[0] in layout.remote and layout.is_carried(queue))
            turns = ((next(self._unsent(txn, group), None), group) for group in sharing_keys(layout, carried))
            self._groups = {first[0]: group for first, group in turns if first}
        return {queue: layout.rank(queue[2]) for queue in self._groups if self._windows[queue].has_room}

    def _unsent(self, txn: Txn, group: Sequence[Queue]) -> Iterator[Departure]:
        return in_turn(txn, self.context.layout, group, lambda queue: self._windows[queue].sent)

    def work(self, lane: Any) -> Iterable[Worker]:
        window, group = self._windows[lane], self._groups[lane]
        with self.context.node.read() as txn:
            floor = Queued(*next(QUEUES.entries(txn, lane)).value).previous
            run = takewhile(lambda departure: departure[0] == lane, self._unsent(txn, group))
            _, shipments = receiving.load(txn, run, FULL_BYTES)
            if not shipments:  # an operator has given them up meanwhile
                return ()
            accepted = self._accepted(txn, lane) if any(DELETE in bytes(each.frame.ops) for each in shipments) else {}
            unconfirmed = _unconfirmed(txn, lane, group, shipments)
        frames = [(each.frame.data, each.previous, each.after) for each in shipments]
        to = self.context.layout.remote[lane[0]]
        size = self._send(
            to, protocol.FRAMES, lane[0], floor, window.round, frames, window.writer, accepted, unconfirmed
        )
        window.add(shipments[-1].frame.numbers[-1], shipments[-1].frame.writers[-1], size, self.context.clock())
        return ()

    def _accepted(self, txn: Txn, queue: Queue) -> dict[Stream, int]:
        """How far the children's streams have come, since a delete lets their later deletes and moves go first."""
        (receiver, _, name), layout = queue, self.context.layout
        streams = (
            (source, child) for child in layout.lineage.children(name) for source in layout.sources_of(receiver, child)
        )
        return {
            stream: node.last_for(txn, receiver, stream) for stream in streams if stream[0] in self.context.app.sources
        }

    def _send(self, to: str, kind: int, *fields: Any) -> int:
        packet, self._serial = seal(pack((kind, *fields))), self._serial + 1
        for part in protocol.split(self._serial, packet, self._bus.largest - _ENVELOPE_BYTES):
            version = protocol.OLDEST_READERS.get(kind, protocol.FORMAT)
            self._bus.send(to, pack((version, *part)), is_kept=kind not in (protocol.HEARTBEAT, protocol.FINISHED))
        return len(packet)

    def _take(self, sender: str, data: bytes) -> None:
        """What cannot be taken is not confirmed, so its sender keeps it and tries again."""
        if sender not in self.context.layout.other_nodes:
            log.warning("A packet came from the node %r, which has no route to or from this one.", sender)
            return
        try:
            version, *part = unpack(data)
            if version not in range(1, protocol.FORMAT + 1):
                raise StoreError(f"It speaks format {version}, and this release {protocol.FORMAT}; upgrade Restante.")
            if packet := self._assemblers[sender].add(tuple(part)):
                content = unpack(unseal(packet, "a packet"))
                kind, *fields = from_format_1(content) if version == 1 else content
                takers: Mapping[int, Any] = {
                    protocol.FRAMES: self._take_frames,
                    protocol.CONFIRMED: self._take_confirmation,
                    protocol.HEARTBEAT: self._take_heartbeat,
                    protocol.FINISHED: self._take_finished,
                    protocol.USED: self._take_used,
                }
                takers[kind](sender, *fields)
        except StoreError as error:
            self._refused[sender] = self.context.clock(), f"What node {sender!r} sends is left with it. {error}"
        except (ValueError, TypeError, LookupError):
            log.warning("A packet from the node %r cannot be read, and is dropped.", sender)

    def _take_frames(
        self,
        sender: str,
        receiver: str,
        floor: int,
        round_: int,
        frames: Sequence[Any],
        writer: int,
        accepted: Mapping[Stream, int],
        unconfirmed: Sequence[tuple[Stream, int, int]] = (),
    ) -> None:
        context, self._fed_at = self.context, self.context.clock()
        shipments = [Shipment(FrameView(data).verified(), previous, after) for data, previous, after in frames]
        source, _, name = stream = shipments[0].frame.label[:3]
        is_one_stream = all(each.frame.label[:3] == stream for each in shipments)
        if not (is_one_stream and self._is_routed(sender, receiver, (source, name))):
            raise StoreError(f"This node has no route for {name} from {source!r} to {receiver!r}; deploy one.")
        with context.pool(receiver).read() as txn:
            stored = receiving.last_of(txn, stream, writer)
            lacking = receiving.first_lacking(txn, shipments[0].frame.label, unconfirmed)
        in_order = [each for each in shipments if each.frame.numbers[0] < lacking]
        if not in_order or protocol.must_ask_again(stored, shipments[0].previous, floor):
            self._send(sender, protocol.CONFIRMED, receiver, stream, 0, round_)
            return
        gap_in, shipments = round_ if len(in_order) < len(shipments) else None, in_order
        accepted = {other: number for other, number in accepted.items() if self._is_routed(sender, receiver, other)}
        if used := receiving.store(context, receiver, shipments, accepted):
            self._send(sender, protocol.USED, stream[1], used)
        self._told.add(context.layout.deferral(receiver))
        self._refused.pop(sender, None)
        last = shipments[-1].frame
        self._send(sender, protocol.CONFIRMED, receiver, stream, last.writers[-1] << 64 | last.numbers[-1], gap_in)

    def _is_routed(self, sender: str, receiver: str, stream: Stream) -> bool:
        routes, own = self.context.layout.routes.get(stream, ()), self.context.app.receivers.get(receiver)
        return any(route.source.node == sender and route.receiver is own for route in routes)

    def _take_confirmation(self, sender: str, receiver: str, stream: Any, message: int, gap_in: int | None) -> None:
        """`message` is a writer and a number. The number alone could be that of a message from before a restore."""
        source, epoch, name = stream
        if epoch != self._epoch or self.context.layout.remote.get(receiver) != sender:
            return
        window = self._windows[queue := (receiver, source, name)]
        self._fed_at = self.context.clock()
        with self.context.node.read(buffers=True) as txn:
            entries = _confirmed(txn, queue, *divmod(message, 2**64))
        if entries:
            if self._silent[0] == sender:  # first, since a drain gives up on any trouble once the queue is empty
                self._silent = ("", "")
                self.complain("")
            with self.context.node.write() as txn:
                receiving.acknowledge(txn, queue, entries)
                if sender in self._owed and queue not in QUEUES.totals(txn):
                    self._beat_at = 0.0
            window.confirm(entries[-1].number, self.context.clock())
        if gap_in == window.round and not window.is_ignored:  # or a frame that is refused would be sent without pause
            self._rewind(queue)

    def _rewind(self, queue: Queue) -> None:
        """What is missing may be a frame of another source with the same keys."""
        group = next(group for group in sharing_keys(self.context.layout, self._windows) if queue in group)
        for other in group:
            if other == queue or self._windows[other].is_awaiting:
                self._windows[other].rewind()

    def _take_finished(
        self, sender: str, receiver: str, epoch: int, streams: Mapping[Stream, int], number: int
    ) -> None:
        if known := {stream: last for stream, last in streams.items() if self._is_routed(sender, receiver, stream)}:
            receiving.notice_forks(self.context, receiver, epoch, known, number)
            receiving.align(self.context, receiver, epoch, known, number)
            self._told.add(self.context.layout.deferral(receiver))
            with self.context.pool(receiver).read() as txn:
                highest = receiving.highest_number(txn, epoch)
            if highest > number:  # a later word of that node then covers all that it has forgotten
                self._send(sender, protocol.USED, epoch, highest)

    def _take_used(self, sender: str, epoch: int, number: int) -> None:
        if epoch == self._epoch:
            with self.context.node.write() as txn:
                node.skip_numbers(txn, number)

    def _tell_finished(self) -> None:
        layout = self.context.layout
        if not self._beats:  # a restored counter then moves past the messages that are gone
            with self.context.node.write() as txn:
                node.next_numbers(txn, 1, self.context.clock())
        with self.context.node.read() as txn:
            number = node.last_number(txn)
            finished = {receiver: node.finished_streams(txn, receiver, layout.routes) for receiver in layout.remote}
        for receiver, streams in finished.items():
            own = {stream: last for stream, last in streams.items() if stream[0] in self.context.app.sources}
            self._send(layout.remote[receiver], protocol.FINISHED, receiver, self._epoch, own, number)

    def _take_heartbeat(self, sender: str, backlog: dict[Any, int]) -> None:
        now = self.context.clock()
        if not self._is_up(sender, now):
            self._up_since[sender], self._fed_at = now, now
            for queue, window in self._windows.items():
                if self.context.layout.remote[queue[0]] == sender:
                    window.forgive()
        self._peers[sender] = now, backlog

    def _is_up(self, peer: str, now: float) -> bool:
        return peer in self._peers and now - self._peers[peer][0] < SILENT_SECONDS

    def _beat(self, now: float) -> None:
        layout, self._beat_at = self.context.layout, now + HEARTBEAT_SECONDS
        with self.context.node.read() as txn:
            waiting, drain = list(node.backlogs(txn, layout.routes)), META.get(txn, "drain", 0)
            is_drain_open, stored = META.get(txn, "link drained", 0) != drain, dict(PEERS.items(txn))
        backlogs: dict[str, Counter[Any]] = {peer: Counter() for peer in layout.other_nodes}
        for each in waiting:
            if each.receiver in layout.remote and layout.is_carried((each.receiver, each.source, each.name)):
                backlogs[layout.remote[each.receiver]][each.receiver, each.name] += each.messages
        for peer, backlog in backlogs.items():
            self._send(peer, protocol.HEARTBEAT, dict(backlog))
        if layout.remote and not self._beats % _BEATS_A_SUMMARY:
            self._tell_finished()
        self._beats += 1
        self._owed = [peer for peer, backlog in backlogs.items() if backlog]
        self._watch(now, self._owed)
        # An idle link writes to disk only now and then.
        news = {
            peer: (heard, backlog)
            for peer, (heard, backlog) in self._peers.items()
            if peer not in stored or backlog != stored[peer][1] or abs(heard - stored[peer][0]) > SILENT_SECONDS
        }
        is_drained = is_drain_open and self._is_drained(drain, now)
        if news or is_drained:
            with self.context.node.write() as txn:
                PEERS.put_all(txn, news.items())
                if is_drained:
                    META.put(txn, "link drained", drain)

    def _watch(self, now: float, owed: list[str]) -> None:
        """`owed` are the nodes that this one has messages for."""
        for queue, window in self._windows.items():
            peer = self.context.layout.remote[queue[0]]
            if self._is_up(peer, now) and window.is_overdue(now, max(self._up_since[peer], self._connected_at)):
                self._rewind(queue)
        if not any(self._is_up(peer, now) and (peer in owed or own) for peer, (_, own) in self._peers.items()):
            self._fed_at = now
        elif now > self._fed_at + _STARVED_SECONDS:
            self._bus.reset()
            self._fed_at = now
        self._refused = {peer: each for peer, each in self._refused.items() if now < each[0] + 2 * _STARVED_SECONDS}
        away = [peer for peer in owed if not self._is_up(peer, now) and now > self._connected_at + SILENT_SECONDS]
        ignored = [self.context.layout.remote[queue[0]] for queue, window in self._windows.items() if window.is_ignored]
        self._silent = ("", "")
        if away:
            self._silent = away[0], f"Node {away[0]!r} is not heard on the bus, so its messages wait here."
        elif ignored:
            text = f"Node {ignored[0]!r} takes nothing, so its messages wait here. See `restante status` there."
            self._silent = ignored[0], text

    def _is_drained(self, drain: int, now: float) -> bool:
        """Whether nothing more is to come from the broker, or from any node that is up."""
        self._drain = self._drain if self._drain[0] == drain else (drain, now)
        since = max(self._drain[1], self._connected_at)
        for peer in self.context.layout.other_nodes:
            heard, backlog = self._peers.get(peer, (0.0, {}))
            if (backlog and self._is_up(peer, now)) or (heard <= since and now < since + 2.5 * HEARTBEAT_SECONDS):
                return False
        return self._bus.is_empty()


def _unconfirmed(
    txn: Txn, queue: Queue, group: Sequence[Queue], shipments: Sequence[Shipment]
) -> list[tuple[Stream, int, int]]:
    """The stream, number and writer of each message that these frames follow, and that is still on its way."""
    followed = {pair: None for each in shipments for pair in each.after.items()}
    for other in (other for other in group if other != queue):
        numbers = (QUEUES.before(txn, other, each.frame.numbers[0]) for each in shipments)
        followed |= {(other[1:], number): None for number in numbers if number}
    writers = ((stream, number, node.writer_of(txn, queue[0], stream, number)) for stream, number in followed)
    return [(stream, number, writer) for stream, number, writer in writers if writer is not None]


def _confirmed(txn: Txn, queue: Queue, writer: int, number: int) -> list[Entry]:
    """A queue's entries up to the last that this writer made no later than that number."""
    entries = list(takewhile(lambda entry: entry.number <= number, QUEUES.entries(txn, queue)))
    while entries:
        with suppress(DamagedRecord):
            if FrameView(node.FRAMES.get(txn, (*queue[1:], entries[-1].number))).writers[-1] == writer:
                break
        entries.pop()
    return entries
