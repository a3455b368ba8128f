"""Decides what a free worker does next.

Frames are admitted only when their class has the turn, so a backlog stays in the local pool and costs nothing, and
parents that are queued there usually go in before their children have to be parked.
"""

import math
from operator import itemgetter
from typing import Any

from restante.runtime.ledger import batches, chaining, deletes, delivered, frame_order, strangers, timers
from restante.runtime.ledger.admission import admit
from restante.runtime.ledger.arrivals import Arrivals, Fence
from restante.runtime.ledger.batches import Batch, Report
from restante.runtime.ledger.cycles import TOGETHER_OP, Search
from restante.runtime.ledger.ledger import PAGE, Ledger
from restante.runtime.ledger.lifecycle import (
    GROUPED,
    MID,
    NOTE,
    OP,
    POSITION_BITS,
    READY,
    STATE,
    WAITING,
    Head,
    ObjectId,
)
from restante.runtime.ledger.readiness import CHECK, POLL, RETRY, WAKING, enqueue, place, wake_page
from restante.runtime.messages.frames import DELETE, FILTERED, PUT
from restante.runtime.scheduling.mailbox import Mailbox, Rank
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.plan import ClassPlan

_CYCLE_ROWS = 256  # in a batch of several cycles
WORK_A_STEP = 8192  # messages admitted or woken before the step commits
_FIRST_BATCH = 16
_SEARCH_STEPS = 512  # in one turn
_PACED_SECONDS = 0.02  # under a rate, a batch holds the calls of this long
_EARLY_FRAME = 1024  # messages; when so many have to be parked, their class is ahead of its parents
_EARLY_SECONDS = 0.1
_LAST = -(2**30)


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._mailbox: Mailbox[Any] = Mailbox()
        self._passing: Mailbox[Any] = Mailbox()  # for turns that only urgent lanes can have, which use up no fair one
        self._sizes: dict[tuple[str, int], int] = {}
        self._searches: dict[timers.Queue, Search] = {}
        self._fences: dict[Any, Fence] = {}  # by lane of deletes
        self._early: dict[str, Pause] = {}  # classes whose frames stay in the pool while their parents come
        self._work = 0
        self._stalled: tuple[int, int] = (0, 0)  # a batch in hand, and the priority up to which turns wait for its end

    def observe(self, report: Report) -> None:
        """Sizes later batches by how long this one took."""
        batch = self._ledger.batches[report.batch]
        skipped = sum(trouble.outcome == batches.RETURNED for trouble in report.troubles.values())
        is_timed = batch.kind == batches.APPLY and report.seconds and batch.name in self._ledger.plan.classes
        if is_timed and (ran := len(batch.message_ids) - skipped):
            size = self._size(batch.name, batch.op)
            budget = self._ledger.plan.classes[batch.name].batch_seconds
            fitting = int(ran * budget / report.seconds)
            # A small batch is mostly overhead, so it says nothing against a larger one unless it ran over time.
            if report.seconds > budget or fitting > size:
                self._sizes[batch.name, batch.op] = max(1, size // 4, min(fitting, 4 * size))

    def _size(self, name: str, op: int) -> int:
        whole = self._ledger.plan
        plan = whole.classes[name]
        size = self._sizes.get((name, op), 1024 if plan.is_table else _FIRST_BATCH)
        if plan.concurrent[op == DELETE]:
            size = max(1, whole.calls_at_once[-1] // 2)
        if whole.rate and not plan.in_bulk[op == DELETE]:
            size = min(size, max(1, int(whole.rate * _PACED_SECONDS)))
        return min(plan.largest_batch, size)

    def _free_workers(self, priority: int = 0) -> list[int]:
        ledger = self._ledger
        plan, summary = ledger.plan, ledger.summary
        if summary.halt or ledger.now < self._held_until():
            return []
        if self._stalled[0] in ledger.batches and priority <= self._stalled[1]:
            return []
        if summary.outage_since:
            return [] if ledger.batches else [0]  # one probe at a time
        # A lone worker gets a second helping, so that it never waits, and more of what is more urgent than those. Among
        # several, none must queue behind a slow call, and under a rate what had queued would leave in a burst.
        helpings, counted_from = (2, priority) if plan.workers == 1 and not plan.rate else (1, 0)
        loads = [0] * plan.workers
        for batch in ledger.batches.values():
            if batch.priority >= counted_from:
                loads[batch.worker_index % plan.workers] += len(batch.object_ids) if plan.calls_at_once[0] else 1
        free = [
            worker_index
            for worker_index, load in enumerate(loads)
            if load < helpings * (plan.calls_at_once[worker_index] or 1)
        ]
        return free[:1] if plan.rate else free

    def _stall(self, priority: int) -> None:
        """A turn found nothing to run, perhaps since all waits for what a lone worker has in hand. More turns would
        park their children too, and so on down the whole backlog."""
        plan = self._ledger.plan
        if plan.workers == 1 and not plan.calls_at_once[0]:
            in_hand = (batch.id for batch in self._ledger.batches.values() if batch.kind != batches.LOOKUP)
            self._stalled = (min(in_hand, default=0), priority)

    def _held_until(self) -> float:
        summary, now = self._ledger.summary, self._ledger.now
        return max(summary.outage_pause.ends(now), summary.rate_pause.ends(now) if self._ledger.plan.rate else 0)

    def _pace(self, calls: int) -> None:
        ledger = self._ledger
        if rate := ledger.plan.rate:
            # A timer that fires a little late does not lower the rate, and a longer pause is not made up for.
            last = ledger.summary.rate_pause
            start = (
                last.until
                if last.holds(ledger.now) or 0 <= ledger.now - last.until < _PACED_SECONDS / 4
                else ledger.now
            )
            ledger.summary.rate_pause = Pause.of(start + calls / rate - ledger.now, ledger.now)

    def run(self, arrivals: Arrivals) -> bool:
        """Gives out turns while a worker is free. Returns whether it stopped with more to do."""
        ledger, self._work = self._ledger, 0
        summary = ledger.summary
        summary.demand = {name: level for name, level in summary.demand.items() if name in arrivals}
        if summary.halt or summary.outage_since:  # by the time that deletes can run, more may have been accepted
            self._fences = {}
        self._fences = {lane: fence for lane, fence in self._fences.items() if ledger.is_active(lane[0])}
        self._early = {name: rest for name, rest in self._early.items() if self._is_early(name, rest, arrivals)}
        while WAKING in ledger.chores.ends and self._work < WORK_A_STEP // 2:
            wake_page(ledger)
            self._work += PAGE
        place(ledger)
        while self._has_folded() and (lanes := self._servable(self._lanes(arrivals))):
            mailbox, opened = self._mailbox if self._free_workers() else self._passing, len(ledger.batches)
            kind, lane = chosen = mailbox.choose(lanes)
            worker_indexes = self._free_workers(lanes[chosen][0])
            if kind == "timer":
                self._search(lane) if lane[2] == CHECK else self._fire(lane, worker_indexes[0])
            elif kind == "search":
                self._admit_one(lane, arrivals)
            elif lane[1] == TOGETHER_OP:
                self._dispatch_cycle(lane, worker_indexes[0])
            elif not self._dispatch(lane, worker_indexes, arrivals):
                self._stall(lane[2])
            if len(ledger.batches) == opened:
                mailbox.pass_on()
        more = self._work >= WORK_A_STEP or WAKING in ledger.chores.ends
        pending = any(queue[2] == RETRY or queue[1] == 0 or queue in summary.sweep for queue in timers.queues(ledger))
        awaited = [name for fence in self._fences.values() for name in fence.lacking(arrivals)]
        awaited += [
            name
            for arrival in arrivals.firsts.values()
            for name in frame_order.unadmitted(ledger.plan, arrivals, arrival)
        ]
        summary.lacking = tuple(sorted(set(awaited) - {name for _, name in arrivals.firsts}))
        summary.busy = bool(more or pending or self._early or ledger.batches or self._lanes(arrivals))
        return more

    def _has_folded(self) -> bool:
        """Folds the key logs that are overdue. Returns whether the step has room for other work after that."""
        while self._work < WORK_A_STEP and (name := next(delivered.overdue(self._ledger), None)):
            self._work += delivered.fold(self._ledger, name) + 16
        return self._work < WORK_A_STEP

    def next_timer(self) -> float | None:
        """When to run again if nothing else happens."""
        ledger = self._ledger
        if ledger.now < self._held_until():
            return self._held_until()
        queues = self._servable({queue: (ledger.plan.classes[queue[0]].priority, 0) for queue in timers.queues(ledger)})
        rests = (rest.until for rest in self._early.values())
        return min((*(timers.due_at(ledger, queue) for queue in queues), *rests), default=None)

    def _servable(self, lanes: dict[Any, Rank]) -> dict[Any, Rank]:
        levels = set(filter(self._free_workers, {priority for priority, _ in lanes.values()}))
        return {lane: rank for lane, rank in lanes.items() if rank[0] in levels}

    def _lanes(self, arrivals: Arrivals) -> dict[Any, Rank]:
        ledger = self._ledger
        classes = ledger.plan.classes
        lanes: dict[Any, Rank] = {}
        searched = dict(ledger.summary.demand)
        for lane in ledger.ready.ends:
            if lane in self._fences and (lacking := self._fences[lane].lacking(arrivals)):
                searched.update({name: max(searched.get(name, 0), lane[2]) for name in lacking})
            elif ledger.is_active(lane[0]):
                plan = classes[lane[0]]
                lanes["ready", lane] = (lane[2], plan.depth if lane[1] == DELETE else -plan.depth)
        for (_, name), arrival in arrivals.firsts.items():
            if ledger.is_active(name):
                for other in frame_order.unadmitted(ledger.plan, arrivals, arrival):
                    searched[other] = max(searched.get(other, 0), classes[name].priority)
        for _, name in frame_order.admissible(ledger.plan, arrivals):
            plan = classes[name]
            if ledger.is_active(name) and name not in self._early:
                lanes["ready", (name, PUT, plan.priority, 0)] = (plan.priority, -plan.depth)
            if searched.get(name, 0) > plan.priority * ledger.is_active(name):
                lanes["search", name] = (searched[name], _LAST)
        for queue in timers.queues(ledger):
            if timers.due_at(ledger, queue) <= ledger.now:
                lanes["timer", queue] = (classes[queue[0]].priority, _LAST)
        return lanes

    def _admit_one(self, name: str, arrivals: Arrivals) -> bool:
        if not (streams := [each for each in frame_order.admissible(self._ledger.plan, arrivals) if each[1] == name]):
            return False
        stream = min(streams, key=lambda stream: arrivals.firsts[stream].place)
        place_in_pool = arrivals.firsts[stream].place
        if frame := arrivals.take(stream):
            counts = self._ledger.counts(name)
            waiting = counts[WAITING]
            admit(self._ledger, place_in_pool, frame)
            self._work += frame.count + 16
            rest = Pause.of(_EARLY_SECONDS, self._ledger.now)
            if counts[WAITING] - waiting >= max(_EARLY_FRAME, 0.9 * frame.count) and self._is_early(
                name, rest, arrivals
            ):
                self._early[name] = rest
        return True

    def _is_early(self, name: str, rest: Pause, arrivals: Arrivals) -> bool:
        """Parking a child and waking it costs more than all else that is done for it, so a short wait is cheaper."""
        ledger = self._ledger
        parents = ledger.plan.classes[name].ancestors
        is_moving = any(up in arrivals or (up in ledger.summary.counts and ledger.counts(up)[READY]) for up in parents)
        return is_moving and rest.holds(ledger.now)

    def _search(self, queue: timers.Queue) -> None:
        search = self._searches.pop(queue, None) or Search(self._ledger, queue)
        if not search.advance(_SEARCH_STEPS):
            self._searches[queue] = search
        self._work += 4 * _SEARCH_STEPS if queue in self._searches else PAGE

    def _fire(self, queue: timers.Queue, worker_index: int) -> None:
        ledger = self._ledger
        before = ledger.timers.length(queue)
        object_ids, extra = timers.fire(ledger, queue)
        self._work += PAGE * max(1, before - ledger.timers.length(queue)) // 2
        if object_ids:
            priority = ledger.plan.classes[queue[0]].priority
            op = DELETE if queue[2] == POLL else PUT
            self._pace(len(object_ids))
            ledger.open_batch(
                Batch(
                    ledger.new_id(),
                    worker_index,
                    batches.LOOKUP,
                    queue[0],
                    op,
                    priority,
                    object_ids,
                    (),
                    {},
                    extra=extra,
                )
            )

    def _dispatch(self, lane: Any, worker_indexes: list[int], arrivals: Arrivals) -> bool:
        """Returns whether anything in the lane could run."""
        ledger = self._ledger
        name, op, _, cap = lane
        plan = ledger.plan.classes[name]
        size = 1 if ledger.summary.outage_since else min(self._size(name, op), cap or plan.largest_batch)
        fed_by_frames = lane == (name, PUT, plan.priority, 0)
        taken: dict[ObjectId, Head] = {}
        pages = math.inf
        if op == DELETE and plan.holding_children:
            fence = self._fences.pop(lane, None) or Fence(
                arrivals.accepted(plan.holding_children), ledger.ready.length(lane)
            )
            if fence.lacking(arrivals):
                self._fences[lane] = fence
                return True
            pages = fence.pages
        while len(taken) < size * len(worker_indexes) and pages:
            if lane in ledger.ready.ends:
                before = ledger.ready.length(lane)
                self._take(lane, size * len(worker_indexes), taken)
                pages -= before - ledger.ready.length(lane)
            elif name in self._early or not (
                fed_by_frames and self._work < WORK_A_STEP and self._admit_one(name, arrivals)
            ):
                break
        if 0 < pages < math.inf and lane in ledger.ready.ends:
            self._fences[lane] = fence._replace(pages=int(pages))
        object_ids, heads = list(taken), list(taken.values())
        share = -(-len(object_ids) // len(worker_indexes))
        if op == DELETE and not self._may_chain_deletes(plan, arrivals):
            size = 0
        for worker_index, start in zip(worker_indexes, range(0, len(object_ids), share or 1)):
            self._open(
                batches.APPLY, lane, worker_index, object_ids[start : start + share], heads[start : start + share], size
            )
        place(ledger)
        return bool(object_ids)

    def _may_chain_deletes(self, plan: ClassPlan, arrivals: Arrivals) -> bool:
        """A rider may be newer than the lane's fence, so all that has been accepted by now has to be in."""
        if not plan.children_first or plan.in_bulk[True] or plan.concurrent[True]:
            return False
        return not Fence(arrivals.accepted(plan.holding_children), 0).lacking(arrivals)

    def _take(self, lane: Any, wanted: int, taken: dict[ObjectId, Head]) -> None:
        """Moves valid heads from the lane's first page. They count as running, so admission leaves them alone."""
        ledger = self._ledger
        page, room, running = ledger.ready.pop(lane), wanted - len(taken), ledger.running
        if len(page) > room:
            enqueue(ledger, lane, page[room:], front=True)
            page = page[:room]
        ops = (DELETE, FILTERED) if lane[1] == DELETE else (lane[1],)
        valid = {
            object_id: head
            for object_id, head in zip(page, map(ledger.heads.get, page))
            if head and head[STATE] == READY and head[OP] in ops and object_id not in running
        }
        if lane[1] == DELETE:
            held = [object_id for object_id, head in valid.items() if self._is_held(object_id, head)]
            ledger.unplaced += held
            for object_id in held:
                del valid[object_id]
        taken.update(valid)
        running.update(valid)
        self._work += (len(page) - len(valid)) // 4

    def _is_held(self, object_id: ObjectId, head: Head) -> bool:
        """For a delete or a marker. Messages may have come that it must follow, or knowledge that it has no row."""
        ledger = self._ledger
        if head[OP] == FILTERED and not delivered.may_have_row(ledger, object_id, head):
            return True
        return ledger.plan.classes[object_id[0]].has_children and bool(
            deletes.must_wait(ledger, object_id, head) or strangers.awaited_at_its_turn(ledger, object_id, head)
        )

    def _dispatch_cycle(self, lane: Any, worker_index: int) -> None:
        """Cycles whose members have had no trouble share a batch. If that has any, each is then tried by itself."""
        ledger, taken, cycles = self._ledger, dict[ObjectId, Head](), 0
        while ledger.ready.length(lane) and len(taken) < _CYCLE_ROWS:
            members = ledger.ready.peek(lane)
            heads = {
                object_id: head
                for object_id, message_id in members
                if (head := ledger.heads.get(object_id)) and head[MID] == message_id
            }
            object_ids = [
                object_id for object_id, head in heads.items() if head[STATE] == GROUPED and object_id not in taken
            ]
            goes_alone = any(head[NOTE] or head[OP] != PUT for head in heads.values())
            if goes_alone and taken:
                break
            ledger.ready.pop(lane)
            if len(object_ids) < len(members):  # a newer version took a member's place
                ledger.unplaced += object_ids
                continue
            taken, cycles = taken | heads, cycles + 1
            if goes_alone:
                break
        if taken:
            name, op, *rest = lane
            self._open(
                batches.TOGETHER,
                (name, batches.CYCLES if cycles > 1 else op, *rest),
                worker_index,
                list(taken),
                list(taken.values()),
                0,
            )
        place(ledger)

    def _open(
        self, kind: int, lane: Any, worker_index: int, object_ids: list[ObjectId], heads: list[Head], size: int
    ) -> None:
        """Riders fill the batch up to `size`."""
        ledger = self._ledger
        name, op, priority, _ = lane
        message_ids = list(map(itemgetter(MID), heads))
        notes = {head[MID]: note for head in heads if (note := head[NOTE])}
        redelivered = [message_id for message_id, note in notes.items() if note.get("redelivered")]
        own = len(message_ids)
        if own < size:
            for object_id, message_id, again in (
                chaining.of_puts(ledger, name, object_ids, heads)
                if op == PUT
                else chaining.of_deletes(ledger, object_ids, heads)
            ):
                object_ids.append(object_id)
                message_ids.append(message_id)
                redelivered += [message_id] * again
                if len(message_ids) == size:
                    break
        frames = {
            turn: ledger.frames.get(turn)[0] for turn in {message_id >> POSITION_BITS for message_id in message_ids}
        }  # type: ignore[index]
        extra = [head[OP] for head in heads] if kind == batches.TOGETHER else None
        if kind == batches.APPLY and op == DELETE:
            extra = [at for at, head in enumerate(heads) if delivered.is_in_doubt(ledger, object_ids[at], head)]
        edits = {message_id: note["edited"] for message_id, note in notes.items() if "edited" in note}
        ordered = len(message_ids) > own
        self._pace(1 if ledger.plan.classes[name].in_bulk[op == DELETE] else len(message_ids))
        ledger.open_batch(
            Batch(
                ledger.new_id(),
                worker_index,
                kind,
                name,
                op,
                priority,
                object_ids,
                message_ids,
                frames,
                ordered,
                redelivered,
                extra,
                edits,
            )
        )
