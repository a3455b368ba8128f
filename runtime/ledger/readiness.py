"""Decides whether a head may run or must wait. This is where a child is parked for its parent, and a delete is held.

Other rules only add objects to `ledger.to_classify` or `ledger.to_supersede`, and then call `classify`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

from restante.runtime.ledger import (
    asking,
    deletes,
    delivered,
    lateness,
    possible_children,
    queueing,
    versions,
    waiters,
    waking,
)
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import is_met, unmet
from restante.runtime.ledger.queues import ReadyLane, Timer, TimerKind
from restante.runtime.ledger.records import NO_NOTE, Head, Note
from restante.runtime.ledger.settling import settle
from restante.runtime.ledger.transitions import FAILED, FILTERED_OUT, ORPHANED, READY, RETRYING, SUPERSEDED, WAITING
from restante.runtime.messages.frames import FILTERED, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace

_SECOND_LOOK = 1.0  # seconds, by which most waits have ended by themselves


def classify(ledger: Ledger, *, front: bool = False) -> None:
    """Makes each head that was named ready, or parks it. With `front` the ready ones go ahead of their lanes."""
    while ledger.to_classify or ledger.to_supersede:
        while ledger.to_supersede:
            outdated, ledger.to_supersede = ledger.to_supersede, {}
            for object_id in outdated:
                _supersede(ledger, object_id)
        by_class: dict[str, list[ObjectId]] = defaultdict(list)
        for object_id in dict.fromkeys(ledger.to_classify):
            by_class[object_id.name].append(object_id)
        ledger.to_classify = []
        for name, object_ids in by_class.items():
            classify_heads(ledger, name, object_ids, list(map(ledger.heads.get, object_ids)), front=front)


def classify_heads(
    ledger: Ledger, name: str, object_ids: Sequence[ObjectId], heads: Collection[Head | None], *, front: bool = False
) -> None:
    """For distinct objects of one class, with their heads. `classify` has to follow.

    Every message passes through this loop, so an ordinary put costs no call.
    """
    running, classes, has_deletes = ledger.running, ledger.plan.classes, ledger.summary.counted
    present = ledger.present.read_ahead(parent for head in heads if head for parent in head.parents)
    if ledger.observer:
        ledger.observer.looked_at(object_ids)
    ready: list[ObjectId] = []  # ordinary puts
    ready_apart: list[ObjectId] = []  # each may need a lane of its own
    to_ready: dict[ObjectId, Head] = {}
    to_waiting: dict[ObjectId, Head] = {}
    parked: dict[ObjectId, list[ObjectId]] = defaultdict(list)  # by the first parent that each lacks
    newly_parked: list[ObjectId] = []
    held: dict[ObjectId, ObjectId | None] = {}  # deletes that wait, each with its possible child if that is why
    without_row: list[ObjectId] = []  # markers that have nothing to remove
    for object_id, head in zip(object_ids, heads):
        if head is None or object_id in running:
            continue
        state, note = READY, head.stored_note
        if note is not None:
            if head.state is FAILED:  # only an operator starts it again
                continue
            note = _end_wait(ledger, object_id, head)
        if head.op == PUT:
            for parent in head.parents:
                # Until something is deleted, a parent is met exactly if it is present.
                if (
                    not is_met(ledger, parent, head.message_id)
                    if has_deletes
                    else present(parent) is None and parent.name in classes
                ):
                    state = WAITING
                    parked[parent].append(object_id)
                    if head.state is not WAITING or head.stored_note:
                        newly_parked.append(object_id)
                    break
        elif head.op == FILTERED and not delivered.may_have_row(ledger, object_id, head):
            without_row.append(object_id)
            continue
        elif deletes.must_wait(ledger, object_id, head):
            state, held[object_id] = WAITING, None
        elif child := possible_children.awaited(ledger, object_id, head):
            state, held[object_id] = WAITING, child
            note = replace(note or NO_NOTE, possible_child=child)
            waiters.add(ledger, {child: [object_id]})
        if note is not None:
            ledger.move(object_id, head, state, note)
        elif state is not head.state:
            (to_ready if state is READY else to_waiting)[object_id] = head
        if state is READY:
            (ready_apart if note or head.op != PUT else ready).append(object_id)
        elif head.queue:
            ledger.to_supersede[object_id] = None

    ledger.move_all(name, to_ready, READY)
    ledger.move_all(name, to_waiting, WAITING)
    _enqueue_ready(ledger, name, ready, ready_apart, front=front)
    if parked:
        _park_children(ledger, name, parked, newly_parked)
    if held:
        _hold_deletes(ledger, name, held)
    if without_row:  # last, since it may change other heads
        settle(ledger, without_row, FILTERED_OUT)


def _end_wait(ledger: Ledger, object_id: ObjectId, head: Head) -> Note:
    """Takes a head off the waiter lists that its note names. Returns the note without them."""
    waiters.leave(ledger, object_id, [each for each in waiters.beside_parents(head.note) if each not in head.parents])
    return replace(head.note, due=None, possible_child=None, watching=(), postponed=0)


def _enqueue_ready(ledger: Ledger, name: str, ordinary: list[ObjectId], apart: list[ObjectId], *, front: bool) -> None:
    plan, urgency = ledger.plan.classes.get(name), ledger.plan.urgency
    if plan is None or plan.priority < urgency:
        apart = apart + ordinary  # any of them may have inherited a priority
    else:
        queueing.enqueue(ledger, ReadyLane(name, PUT, urgency), ordinary, front=front)
    lanes = defaultdict(list)
    for object_id, head in zip(apart, ledger.heads.require_all(apart)):
        lanes[queueing.lane_of(ledger, object_id, head)].append(object_id)
    for lane, members in lanes.items():
        queueing.enqueue(ledger, lane, members, front=front)


def _park_children(
    ledger: Ledger, name: str, parked: Mapping[ObjectId, Sequence[ObjectId]], newly_parked: list[ObjectId]
) -> None:
    waiters.add(ledger, parked)
    queueing.start_timer_after(ledger, name, 0, TimerKind.LOOKUP, newly_parked)
    lateness.ask_for_rows(ledger, name, newly_parked, _SECOND_LOOK)
    everyone = list(chain.from_iterable(parked.values()))
    if len(newly_parked) < len(everyone):  # the new ones are checked after their first lookup
        new = set(newly_parked)
        queueing.check_for_cycles(ledger, name, [object_id for object_id in everyone if object_id not in new])
    if ledger.plan.has_priorities:
        for object_id in everyone:
            lacking = unmet(ledger, ledger.heads.require(object_id))
            queueing.inherit_priority(ledger, lacking, queueing.priority_of(ledger, object_id))


def _hold_deletes(ledger: Ledger, name: str, held: Mapping[ObjectId, ObjectId | None]) -> None:
    """A possible child that the target lacks is no child. So the target is asked, unless the wait ends soon."""
    lateness.ask_for_rows(ledger, name, list(held), 0)  # at once, since later children wait for a delete
    queueing.check_for_cycles(ledger, name, held)
    asking = [each for each, child in held.items() if child and ledger.plan.classes[child.name].findable]
    queueing.start_timer(
        ledger, name, _SECOND_LOOK, Timer(ledger.now + _SECOND_LOOK, TimerKind.LOOKUP, round=1), asking
    )


def _supersede(ledger: Ledger, object_id: ObjectId) -> None:
    """Lets an object's later messages supersede its head: under latest_wins, or if they are its only way on."""
    plan, head = ledger.plan.classes.get(object_id.name), ledger.heads.get(object_id)
    if not (plan and head and head.queue) or object_id in ledger.running:
        return
    if plan.scale and lateness.is_outdated_delete(ledger, head):
        settle(ledger, [object_id], SUPERSEDED)
        return
    must_give_way = plan.scale and lateness.must_give_way(ledger, object_id, head)
    if not (plan.latest_wins or must_give_way or asking.is_stranded(ledger, object_id.name, head)):
        return
    choice = versions.choose(ledger, object_id, head)
    while (head := ledger.heads.get(object_id)) and choice.message_id not in (0, head.message_id):
        if head.queue and (head.op == PUT or head.note.follows_put):
            delivered.note_skipped_put(ledger, object_id, head.queue.first_id)
        settle(ledger, [object_id], SUPERSEDED)
    if head and choice.lacking and head.state in (WAITING, RETRYING, FAILED, ORPHANED):
        waking.watch(ledger, object_id, head, choice.lacking)
        may_come = (not ledger.heads.get(parent) and parent.name in ledger.coming for parent in choice.lacking)
        if choice.lacking != head.note.watching and any(may_come):
            queueing.start_timer_after(ledger, object_id.name, _SECOND_LOOK, TimerKind.SUPERSEDE, [object_id])


def relink(ledger: Ledger, object_id: ObjectId, head: Head, new_parents: Iterable[ObjectId], note: Note) -> None:
    """Gives a head other parents and another note."""
    parents = tuple(parent for parent in new_parents if parent != object_id)
    waiters.leave(ledger, object_id, head.parents)
    if (plan := ledger.plan.classes.get(object_id.name)) and plan.holds_parents:
        in_target = dict.fromkeys(note.former_parents + (ledger.present.get(object_id) or ()))
        note = replace(note, former_parents=tuple(parent for parent in in_target if parent not in parents))
        if head.queue:
            following = ledger.queued.require(next_id := head.queue.first_id).note
            deletes.set_former_parents(
                ledger, object_id, next_id, following.former_parents + parents, following.early_deletes
            )
    ledger.set_parents(object_id, parents, note)
    deletes.count_referrer(ledger, head.message_id, parents, note)
    waking.wake_freed(ledger, deletes.uncount_referrer(ledger, head.message_id, head))
