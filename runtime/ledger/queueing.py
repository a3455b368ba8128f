"""Puts heads into ready lanes and timer queues, each at the priority that it has or has inherited."""

from collections.abc import Iterable, Sequence

from restante.runtime.ledger import deletes
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.queues import PAGE, ObjectPage, ReadyLane, Timer, TimerKind, TimerQueue
from restante.runtime.ledger.records import Head
from restante.runtime.ledger.transitions import READY, WAITING
from restante.runtime.messages.frames import DELETE, FILTERED
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace


def priority_of(ledger: Ledger, object_id: ObjectId) -> int:
    plan = ledger.plan.classes.get(object_id.name)
    return max(plan.priority if plan else 1, ledger.inherited_priorities.get(object_id) or 0)


def lane_of(ledger: Ledger, object_id: ObjectId, head: Head) -> ReadyLane:
    op = DELETE if head.op == FILTERED else head.op
    return ReadyLane(object_id.name, op, priority_of(ledger, object_id), head.note.cap)


def enqueue(ledger: Ledger, lane: ReadyLane, object_ids: Sequence[ObjectId], *, front: bool = False) -> None:
    starts = range(0, len(object_ids), PAGE)
    for start in reversed(starts) if front else starts:
        ledger.ready.push(lane, ObjectPage(object_ids[start : start + PAGE]), front=front)


def inherit_priority(ledger: Ledger, parents: Iterable[ObjectId], priority: int) -> None:
    """Makes parents, and those that they wait for, as urgent as a child that needs them."""
    todo, summary = list(parents), ledger.summary
    while todo:
        if priority_of(ledger, object_id := todo.pop()) >= priority:
            continue
        ledger.inherited_priorities.put(object_id, priority)
        summary.awaited[object_id.name] = True  # so that its arrival clears the entry
        head = ledger.heads.get(object_id)
        if head is None:
            summary.demand[object_id.name] = max(priority, summary.demand.get(object_id.name, 0))
        elif head.state is WAITING:
            todo += unmet(ledger, head)
        elif head.state is READY and object_id not in ledger.running:
            enqueue(ledger, lane_of(ledger, object_id, head), [object_id])


def start_timer(ledger: Ledger, name: str, pause: float, timer: Timer, object_ids: Sequence[ObjectId]) -> None:
    """Starts a copy of the timer for each page of these heads. `pause` picks its queue."""
    if timer.kind is TimerKind.LOOKUP and pause == 0:
        pause = 0  # as a first lookup spells it, where a `Defer` has 0.0
    for start in range(0, len(object_ids), PAGE):
        page = tuple(object_ids[start : start + PAGE])
        message_ids = tuple([head.message_id for head in ledger.heads.require_all(page)])
        ledger.timers.push(
            TimerQueue(name, pause, timer.kind), replace(timer, object_ids=page, message_ids=message_ids)
        )


def start_timer_after(ledger: Ledger, name: str, pause: float, kind: TimerKind, object_ids: Sequence[ObjectId]) -> None:
    start_timer(ledger, name, pause, Timer(ledger.now + pause, kind), object_ids)


def check_for_cycles(ledger: Ledger, name: str, object_ids: Iterable[ObjectId], pause: float = 0) -> None:
    """Has these waiting heads searched for a cycle. One that nobody waits for is in none."""
    summary, plan = ledger.summary, ledger.plan.classes.get(name)
    if plan and (plan.cyclic or summary.has_needs or summary.counted):
        awaited = [
            object_id
            for object_id in object_ids
            if (head := ledger.heads.get(object_id))
            and (ledger.waiters.get(object_id) or any(deletes.held_up_by(ledger, head)))
        ]
        start_timer_after(ledger, name, pause, TimerKind.CYCLE_CHECK, awaited)
