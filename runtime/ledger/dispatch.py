"""Decides what a free worker does next.

A mailbox gives turns to ready lanes, to due timers, and to classes whose frames another class waits for. A frame is
admitted only when its class has the turn. So a backlog stays in the local pool and costs nothing, and parents that are
queued there usually go in before their children have to be parked.
"""

import math
from typing import NamedTuple, TypeVar

from restante.runtime.ledger import batching, delivered, frame_order, timers, waking
from restante.runtime.ledger.admission import admit
from restante.runtime.ledger.arrivals import Arrivals, Fence
from restante.runtime.ledger.batches import Batch, LookupBatch
from restante.runtime.ledger.capacity import Capacity
from restante.runtime.ledger.cycles import Search
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import ONE_CYCLE, PAGE, ReadyLane, TimerKind, TimerQueue
from restante.runtime.ledger.readiness import classify
from restante.runtime.ledger.records import Head
from restante.runtime.ledger.transitions import READY, WAITING
from restante.runtime.messages.frames import DELETE, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.scheduling.mailbox import Mailbox, Rank
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.plan import ClassPlan

WORK_A_STEP = 8192  # messages admitted or woken before the step commits
_SEARCH_STEPS = 512  # of a search for cycles, in one turn
_EARLY_FRAME = 1024  # messages; when so many have to be parked, their class is ahead of its parents
_EARLY_SECONDS = 0.1
_LAST = -(2**30)  # the tie-break of a lane that goes after all others of its priority


class AwaitedFrames(NamedTuple):
    """A lane whose turn only admits a frame, because something more urgent than its class waits for that."""

    name: str


Lane = ReadyLane | TimerQueue | AwaitedFrames
AnyLane = TypeVar("AnyLane", bound=Lane)


class Dispatcher:
    def __init__(self, ledger: Ledger, capacity: Capacity) -> None:
        self._ledger = ledger
        self._capacity = capacity
        self._mailbox: Mailbox[Lane] = Mailbox()
        self._overtaking: Mailbox[Lane] = Mailbox()  # for turns that only urgent lanes can have; they use no fair turn
        self._searches: dict[TimerQueue, Search] = {}
        self._fences: dict[ReadyLane, Fence] = {}
        self._early: dict[str, Pause] = {}  # classes whose frames stay in the pool while their parents come
        self._work = 0  # in this step, counted in messages

    def run(self, arrivals: Arrivals) -> bool:
        """Gives out turns while a worker is free. Returns whether it stopped with more to do."""
        ledger, self._work = self._ledger, 0
        self._forget_outdated(arrivals)
        while waking.has_pages(ledger) and self._work < WORK_A_STEP // 2:
            waking.wake_page(ledger)
            self._work += PAGE
        classify(ledger)
        while self._fold_key_logs() and (lanes := self._servable(self._lanes(arrivals))):
            mailbox, open_before = (
                self._mailbox if self._capacity.free_workers() else self._overtaking,
                len(ledger.batches),
            )
            priority, _ = lanes[lane := mailbox.choose(lanes)]
            workers = self._capacity.free_workers(priority)
            if any(other > priority for other, _ in lanes.values()):  # a fair turn, which leaves the rest to the urgent
                del workers[1:]
            self._take_turn(lane, workers, arrivals)
            if len(ledger.batches) == open_before:
                mailbox.pass_on()
        has_more = self._work >= WORK_A_STEP or waking.has_pages(ledger)
        self._summarise(arrivals, has_more)
        return has_more

    def next_timer(self) -> float | None:
        """When to run again if nothing else happens."""
        ledger = self._ledger
        if ledger.now < (until := self._capacity.held_until()):
            return until
        queues = self._servable(
            {queue: (ledger.plan.classes[queue.name].priority, 0) for queue in timers.queues(ledger)}
        )
        rests = (rest.until for rest in self._early.values())
        return min((*(timers.due_at(ledger, queue) for queue in queues), *rests), default=None)

    def _forget_outdated(self, arrivals: Arrivals) -> None:
        ledger, summary = self._ledger, self._ledger.summary
        summary.demand = {name: level for name, level in summary.demand.items() if name in arrivals}
        if summary.halt or summary.outage_since:  # by the time that deletes can run, more may have been accepted
            self._fences = {}
        self._fences = {lane: fence for lane, fence in self._fences.items() if ledger.is_active(lane.name)}
        self._early = {name: rest for name, rest in self._early.items() if self._is_early(name, rest, arrivals)}

    def _summarise(self, arrivals: Arrivals, has_more: bool) -> None:
        """Tells receiving what the ledger waits for, and a drain whether more will happen by itself."""
        ledger, summary = self._ledger, self._ledger.summary
        awaited = {name for fence in self._fences.values() for name in fence.lacking(arrivals)}
        for arrival in arrivals.firsts.values():
            awaited.update(frame_order.unadmitted(ledger.plan, arrivals, arrival))
        summary.lacking = tuple(sorted(awaited - {name for _, name in arrivals.firsts}))
        has_timers = any(
            queue.kind is TimerKind.RETRY or queue.pause == 0 or queue in summary.sweep
            for queue in timers.queues(ledger)
        )
        summary.busy = bool(has_more or has_timers or self._early or ledger.batches or self._lanes(arrivals))

    def _fold_key_logs(self) -> bool:
        """Folds those that are overdue. Returns whether the step has room for other work after that."""
        while self._work < WORK_A_STEP and (name := next(delivered.overdue(self._ledger), None)):
            self._work += delivered.fold(self._ledger, name) + 16
        return self._work < WORK_A_STEP

    def _lanes(self, arrivals: Arrivals) -> dict[Lane, Rank]:
        """All that have work. Among equals, puts go parents first and deletes children first."""
        ledger, classes = self._ledger, self._ledger.plan.classes
        lanes: dict[Lane, Rank] = {}
        demand = dict(ledger.summary.demand)  # by class: the highest priority that waits for its frames
        for lane in ledger.ready.ends:
            if lane in self._fences and (lacking := self._fences[lane].lacking(arrivals)):
                demand.update({name: max(demand.get(name, 0), lane.priority) for name in lacking})
            elif ledger.is_active(lane.name):
                depth = classes[lane.name].depth
                lanes[lane] = (lane.priority, depth if lane.op == DELETE else -depth)
        for (_, name), arrival in arrivals.firsts.items():
            if ledger.is_active(name):
                for other in frame_order.unadmitted(ledger.plan, arrivals, arrival):
                    demand[other] = max(demand.get(other, 0), classes[name].priority)
        for _, name in frame_order.admissible(ledger.plan, arrivals):
            plan, is_active = classes[name], ledger.is_active(name)
            if is_active and name not in self._early:
                lanes[ReadyLane(name, PUT, plan.priority)] = (plan.priority, -plan.depth)
            if demand.get(name, 0) > (plan.priority if is_active else 0):
                lanes[AwaitedFrames(name)] = (demand[name], _LAST)
        for queue in timers.queues(ledger):
            if timers.due_at(ledger, queue) <= ledger.now:
                lanes[queue] = (classes[queue.name].priority, _LAST)
        return lanes

    def _servable(self, lanes: dict[AnyLane, Rank]) -> dict[AnyLane, Rank]:
        levels = set(filter(self._capacity.free_workers, {priority for priority, _ in lanes.values()}))
        return {lane: (priority, order) for lane, (priority, order) in lanes.items() if priority in levels}

    def _take_turn(self, lane: Lane, workers: list[int], arrivals: Arrivals) -> None:
        first_free = min(workers)
        if isinstance(lane, AwaitedFrames):
            self._admit_frame(lane.name, arrivals)
        elif isinstance(lane, TimerQueue):
            if lane.kind is TimerKind.CYCLE_CHECK:
                self._search(lane)
            else:
                self._fire(lane, first_free)
        elif lane.op == ONE_CYCLE:
            if batch := batching.cycle_batch(self._ledger, lane, first_free):
                self._hand_out(batch)
            classify(self._ledger)
        elif not self._dispatch(lane, workers, arrivals):
            self._capacity.stall(lane.priority)

    def _hand_out(self, batch: Batch) -> None:
        is_one_call = (
            not isinstance(batch, LookupBatch) and self._ledger.plan.classes[batch.name].calls(batch.op).in_bulk
        )
        self._capacity.pace(1 if is_one_call else len(batch.object_ids))
        self._ledger.open_batch(batch)

    def _admit_frame(self, name: str, arrivals: Arrivals) -> bool:
        """Admits the class's oldest frame that may go in. Returns whether there was one."""
        ledger = self._ledger
        streams = [(source, own) for source, own in frame_order.admissible(ledger.plan, arrivals) if own == name]
        if not streams:
            return False
        stream = min(streams, key=lambda stream: arrivals.firsts[stream].frame_id)
        frame_id = arrivals.firsts[stream].frame_id
        if frame := arrivals.take(stream):
            waiting = ledger.summary.count(name, WAITING)
            admit(ledger, frame_id, frame)
            self._work += frame.count + 16
            parked, rest = ledger.summary.count(name, WAITING) - waiting, Pause.of(_EARLY_SECONDS, ledger.now)
            if parked >= max(_EARLY_FRAME, 0.9 * frame.count) and self._is_early(name, rest, arrivals):
                self._early[name] = rest
        return True

    def _is_early(self, name: str, rest: Pause, arrivals: Arrivals) -> bool:
        """Parking a child and waking it costs more than all else that is done for it, so a short wait is cheaper."""
        ledger = self._ledger
        ancestors = ledger.plan.classes[name].ancestors
        return any(up in arrivals or ledger.summary.count(up, READY) for up in ancestors) and rest.holds(ledger.now)

    def _search(self, queue: TimerQueue) -> None:
        search = self._searches.pop(queue, None) or Search(self._ledger, queue)
        if not search.advance(_SEARCH_STEPS):
            self._searches[queue] = search
        self._work += 4 * _SEARCH_STEPS if queue in self._searches else PAGE

    def _fire(self, queue: TimerQueue, worker_index: int) -> None:
        ledger = self._ledger
        before = ledger.timers.length(queue)
        question = timers.fire(ledger, queue)
        self._work += PAGE * max(1, before - ledger.timers.length(queue)) // 2
        if question:
            self._hand_out(batching.lookup_batch(ledger, question, worker_index))

    def _dispatch(self, lane: ReadyLane, workers: list[int], arrivals: Arrivals) -> bool:
        """Shares a lane's first heads among the workers. Returns False if nothing in it could run."""
        ledger, plan = self._ledger, self._ledger.plan.classes[lane.name]
        size = min(self._capacity.batch_size(lane.name, lane.op), lane.cap or plan.largest_batch)
        if ledger.summary.outage_since:
            size = 1
        fence = None
        if lane.op == DELETE and plan.holding_children:
            fence = self._fences.pop(lane, None) or Fence(
                arrivals.accepted(plan.holding_children), ledger.ready.length(lane)
            )
            if fence.lacking(arrivals):
                self._fences[lane] = fence
                return True
        taken = self._take(lane, size * len(workers), fence, arrivals)
        object_ids, heads = list(taken), list(taken.values())
        share = math.ceil(len(taken) / len(workers))
        if lane.op == DELETE and not _may_chain_deletes(plan, arrivals):
            size = 0
        for worker_index, start in zip(workers, range(0, len(taken), share or 1)):
            own = slice(start, start + share)
            self._hand_out(batching.apply_batch(ledger, lane, worker_index, object_ids[own], heads[own], size))
        classify(ledger)
        return bool(taken)

    def _take(self, lane: ReadyLane, wanted: int, fence: Fence | None, arrivals: Arrivals) -> dict[ObjectId, Head]:
        """A class's ordinary lane admits frames when it runs out. One with a fence stops at that."""
        ledger = self._ledger
        admits = lane == ReadyLane(lane.name, PUT, ledger.plan.classes[lane.name].priority)
        taken: dict[ObjectId, Head] = {}
        pages = 0
        while len(taken) < wanted and (fence is None or pages < fence.pages):
            if before := ledger.ready.length(lane):
                self._work += batching.take_page(ledger, lane, wanted - len(taken), taken) // 4
                pages += before - ledger.ready.length(lane)
            elif lane.name in self._early or not (
                admits and self._work < WORK_A_STEP and self._admit_frame(lane.name, arrivals)
            ):
                break
        if fence and pages < fence.pages and ledger.ready.length(lane):
            self._fences[lane] = Fence(fence.accepted, fence.pages - pages)
        return taken


def _may_chain_deletes(plan: ClassPlan, arrivals: Arrivals) -> bool:
    """A chained delete may be newer than its lane's fence, so all that has been accepted by now has to be in."""
    if not plan.children_first or plan.delete.in_bulk or plan.delete.is_concurrent:
        return False
    return not Fence(arrivals.accepted(plan.holding_children), 0).lacking(arrivals)
