"""The link: carries queues to the receivers on other nodes, and does the receiving for what those nodes send here.

This module runs the steps and the heartbeat, and hands each packet to its part: `Outbound` sends frames, `Inbound`
stores them, `Asking` carries requests for parents, and `Peers` tracks the other nodes. `protocol.py` has the rules.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from restante.runtime.faults.logs import log
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.base import LaneStage, StepResult
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.link import packets
from restante.runtime.stages.link.asking import Asking
from restante.runtime.stages.link.inbound import Inbound
from restante.runtime.stages.link.outbound import Outbound
from restante.runtime.stages.link.peers import Peers
from restante.runtime.stages.link.protocol import HEARTBEAT_SECONDS
from restante.runtime.stages.link.wire import Wire
from restante.runtime.stages.requests import Requests
from restante.runtime.store import node, registered_keys
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import META, PEERS, Peer, PeerBacklog, Queue
from restante.topology.errors import StoreError

_BEATS_PER_FINISHED = 10  # one heartbeat in so many is followed by the `Finished` packets


class Link(LaneStage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._bus = context.open_bus(context.app)
        self._wire = Wire(self._bus)
        self._outbound = Outbound(context, self._wire)
        self._inbound = Inbound(context, self._wire)
        self._asking = Asking(context, self._wire)
        self._to_wake: set[Worker] = set()
        self._started_at = self._stepped_at = context.clock()
        self._peers = Peers(self._started_at)
        self._next_beat_at, self._beats = 0.0, 0
        self._owed: list[str] = []  # the nodes for which the last heartbeat announced a backlog

    def step(self) -> StepResult:
        if (now := self.context.clock()) < self._stepped_at - HEARTBEAT_SECONDS:  # the clock was set back
            self._started_at = now
            self._peers.forget_times(now)
            self._outbound.resend_all()
        self._stepped_at = now
        if self._bus.problem:
            self._peers.note_disconnected(now)
        for sender, data in (arrived := self._bus.take()):
            self._take(sender, data)
        if arrived:
            self._bus.acknowledge()
        if not self._next_beat_at - HEARTBEAT_SECONDS <= now < self._next_beat_at:
            self._beat(now)
        sent = super().step()
        wake_at = min(sent.wake_at or self._next_beat_at, self._next_beat_at)
        to_wake, self._to_wake = self._to_wake | self._inbound.pop_workers_to_wake(), set()
        return StepResult(sent.again or bool(arrived), to_wake, wake_at)

    def lanes(self) -> Mapping[Queue | Requests, Rank]:
        if self._bus.problem:
            return {}
        rank = self.context.layout.rank
        lanes: dict[Queue | Requests, Rank] = {queue: rank(queue.name) for queue in self._outbound.ready_queues()}
        lanes.update({each: rank(each.queue.name) for each in self._asking.ready(is_busy=bool(lanes))})
        return lanes

    def work(self, lane: Queue | Requests) -> Iterable[Worker]:
        if isinstance(lane, Requests):
            self._asking.offer(lane.queue)
        else:
            self._outbound.send_frames(lane)
        return ()

    def watched(self) -> list[int]:
        return self._bus.watched()

    def finish(self) -> None:
        """Other nodes keep the last heartbeat until this one starts again, so its backlog must be up to date."""
        self._beat(self.context.clock())

    def close(self) -> None:
        self._bus.close()

    def show_problem(self, text: str) -> None:
        is_connecting = self.context.clock() < self._started_at + 2 * HEARTBEAT_SECONDS
        super().show_problem(text or ("" if is_connecting else self._bus.problem) or self._peers.problem)

    def _take(self, sender: str, data: bytes) -> None:
        """What cannot be taken is not confirmed, so its sender keeps it and tries again."""
        if sender not in self.context.layout.other_nodes:
            log.warning("A packet came from the node %r, which has no route to or from this one.", sender)
            return
        try:
            if packet := self._wire.receive(sender, data):
                self._dispatch(sender, packet)
        except StoreError as error:
            self._peers.note_refusal(sender, error, self.context.clock())
        except (ValueError, TypeError, LookupError):
            log.warning("A packet from the node %r cannot be read, and is dropped.", sender)

    def _dispatch(self, sender: str, packet: packets.Packet) -> None:
        match packet:
            case packets.Frames():
                self._peers.note_traffic(self.context.clock())
                if self._inbound.take_frames(sender, packet):
                    self._peers.end_refusal(sender)
            case packets.Confirmation():
                self._take_confirmation(sender, packet)
            case packets.Alive():
                if self._peers.note_heartbeat(sender, packet.backlog, self.context.clock()):
                    self._outbound.reset_backoff(sender)
                    self._asking.reset_backoff(sender)
            case packets.Finished():
                self._inbound.take_finished(sender, packet)
            case packets.NumbersUsed():
                self._outbound.skip_numbers(packet)
            case packets.Requests():
                self._peers.note_traffic(self.context.clock())
                self._to_wake |= self._asking.take_requests(sender, packet)
            case packets.RequestsTaken():
                self._peers.note_traffic(self.context.clock())
                self._asking.take_confirmation(sender, packet)

    def _take_confirmation(self, sender: str, confirmation: packets.Confirmation) -> None:
        if (queue := self._outbound.queue_of(sender, confirmation)) is None:
            return
        self._peers.note_traffic(self.context.clock())
        if entries := self._outbound.confirmed_entries(queue, confirmation):
            # Clear the problem before the queue empties: a drain that saw both at once would end with that problem.
            if self._peers.end_silence(sender):
                self.show_problem("")
            if self._outbound.drop(queue, entries) and sender in self._owed:
                self._next_beat_at = 0.0  # a drain on the other node may be waiting to hear that the backlog is gone
        self._outbound.resend_after_gap(queue, confirmation.gap_in)

    def _beat(self, now: float) -> None:
        """Sends the heartbeats, acts on what is overdue, and stores what `status` and a drain need to know."""
        layout, self._next_beat_at = self.context.layout, now + HEARTBEAT_SECONDS
        with self.context.node.read() as txn:
            backlogs, drain = self._backlogs(txn), META.get(txn, "drain", 0)
            is_draining = META.get(txn, "link drained", 0) != drain
            stored = {peer: Peer(*record) for peer, record in PEERS.items(txn)}
        for peer, backlog in backlogs.items():
            self._wire.send(peer, packets.Alive(backlog))
        if layout.remote and not self._beats % _BEATS_PER_FINISHED:
            self._outbound.send_finished(is_first=not self._beats)
        self._beats += 1
        self._owed = [peer for peer, backlog in backlogs.items() if backlog]

        self._outbound.resend_overdue(now, self._peers.reachable_since)
        if self._peers.check_starved(owed := self._owed + self._asking.asked_peers(), now):
            self._bus.reset()
        self._peers.update_problem(owed, self._outbound.ignoring_peers() + self._asking.asked_peers(at_least=4), now)

        changes = self._peers.changes(stored)
        is_drained = is_draining and self._peers.are_drained(layout.other_nodes, drain, now) and self._bus.is_empty()
        if changes or is_drained:
            with self.context.node.write() as txn:
                PEERS.put_all(txn, changes.items())
                if is_drained:
                    META.put(txn, "link drained", drain)

    def _backlogs(self, txn: Txn) -> Mapping[str, PeerBacklog]:
        """What this node has for each of the others."""
        layout = self.context.layout
        backlogs: dict[str, Counter[tuple[str, str]]] = {peer: Counter() for peer in layout.other_nodes}
        for each in node.backlogs(txn, layout.routes):
            if each.receiver in layout.remote and layout.is_carried((each.receiver, each.source, each.name)):
                backlogs[layout.remote[each.receiver]][each.receiver, each.name] += each.messages
        for lane, count in registered_keys.lanes(txn).items():
            if lane.is_requested and lane.only in layout.remote and layout.is_supplied((lane.only, *lane[:2])):
                backlogs[layout.remote[lane.only]][lane.only, lane.name] += count
        return backlogs
