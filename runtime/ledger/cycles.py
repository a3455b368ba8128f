"""Finds objects that wait for each other, through any kind of wait.

A wait that runs against the order of acceptance gives way. Rows of tables are applied together. Any other cycle is
failed, with its path in the error.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from restante.runtime.ledger import asking, deletes, possible_children, queueing, timers, waiters
from restante.runtime.ledger.components import Edges, components
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.queues import ONE_CYCLE, MessagePage, ReadyLane, TimerQueue
from restante.runtime.ledger.readiness import classify
from restante.runtime.ledger.records import Head, Kind, MessageRef
from restante.runtime.ledger.transitions import GROUPED, ORPHANED, PARKED
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace

_SHOWN = 12  # objects of a path
_SECOND_LOOK = 1.0  # seconds
_MOST_POSTPONED = 30  # steady traffic must not put a verdict off for ever

Cycle = Mapping[ObjectId, Head]
Referrers = Mapping[ObjectId, Sequence[ObjectId]]  # by the object whose delete waits for them


def awaited_by(ledger: Ledger, head: Head) -> list[ObjectId]:
    """All that a waiting head lacks, and can name: its parents, and what its last call asked for."""
    note = head.note
    if note.possible_child:
        return [note.possible_child]
    if note.needs and (note.due is not None or head.state is ORPHANED):
        return [*unmet(ledger, head), note.needs, *filter(ledger.heads.get, note.also_needs)]
    return unmet(ledger, head)


def _waiting(ledger: Ledger, object_id: ObjectId) -> Head | None:
    """One that has waited too long counts too: its parent may come at last, and wait for it in turn."""
    head = ledger.heads.get(object_id)
    return head if head and head.state in PARKED and object_id not in ledger.running else None


class Search:
    """Looks for cycles through the suspects in a queue of timers, a slice at a time, while other work goes on.

    It follows the waits forwards and backwards by turns, and ends when either way does, so a long chain is not walked
    again for each link that joins it. What it finds is only a hint, since the ledger changes meanwhile. A cycle that
    such a change closes has a suspect of its own.
    """

    def __init__(self, ledger: Ledger, queue: TimerQueue) -> None:
        self._ledger = ledger
        self._queue = queue
        self._timers = ledger.timers.length(queue)
        self._is_forwards_whole = True  # a delete counts its referrers, and cannot name them
        self._forwards = components(self._suspects(), self._awaited_by)
        self._backwards = components(self._suspects(), self._waiting_for)
        self._found: dict[ObjectId, None] = {}

    def _suspects(self) -> Iterator[ObjectId]:
        for at in range(self._timers):
            yield from self._ledger.timers.peek(self._queue, at).object_ids

    def _awaited_by(self, object_id: ObjectId) -> Iterable[ObjectId]:
        if not (head := _waiting(self._ledger, object_id)):
            return ()
        self._is_forwards_whole &= head.op == PUT or not deletes.must_wait(self._ledger, object_id, head)
        return awaited_by(self._ledger, head)

    def _waiting_for(self, object_id: ObjectId) -> Iterator[ObjectId]:
        """The lists hold hints, so this may find a cycle that is none."""
        if head := _waiting(self._ledger, object_id):
            yield from list(deletes.held_up_by(self._ledger, head))
            yield from waiters.of(self._ledger, object_id)

    def advance(self, steps: int) -> bool:
        """Returns whether the search has ended, and its cycles are resolved."""
        for _ in range(steps):
            ahead, behind = next(self._forwards, None), next(self._backwards, None)
            self._found.update(dict.fromkeys((*(ahead or ()), *(behind or ()))))
            if behind is None or (ahead is None and self._is_forwards_whole):
                for _ in range(self._timers):
                    timers.pop(self._ledger, self._queue)
                resolve(self._ledger, self._found)
                return True
        return False


def resolve(ledger: Ledger, suspects: Iterable[ObjectId]) -> None:
    referrers: dict[ObjectId, list[ObjectId]] = defaultdict(list)
    for object_id in suspects:
        for parent in deletes.held_up_by(ledger, head) if (head := _waiting(ledger, object_id)) else ():
            referrers[parent].append(object_id)

    def edges(object_id: ObjectId) -> list[ObjectId]:
        if not (head := _waiting(ledger, object_id)):
            return []
        awaited = [*awaited_by(ledger, head), *referrers.get(object_id, ())]
        return [other for other in awaited if other != object_id and _waiting(ledger, other)]

    for members in list(filter(None, components(suspects, edges))):
        _resolve_one(ledger, dict(zip(members, ledger.heads.require_all(members))), referrers, edges)
    classify(ledger)


def _resolve_one(ledger: Ledger, cycle: Cycle, referrers: Referrers, edges: Edges) -> None:
    held = [object_id for object_id in cycle if any(child in cycle for child in referrers.get(object_id, ()))]
    are_rows = not held and all((plan := ledger.plan.classes.get(each.name)) and plan.is_table for each in cycle)
    postponed = max(head.note.postponed for head in cycle.values())
    unsure = possible_children.undecidable(ledger, cycle)
    if not are_rows and postponed < _MOST_POSTPONED and _may_come_apart(ledger, cycle, held, unsure):
        first, head = next(iter(cycle.items()))
        ledger.set_note(first, head.message_id, replace(head.note, postponed=postponed + 1))
        queueing.check_for_cycles(ledger, first.name, [first], _SECOND_LOOK)
    elif unsure:
        _refuse_to_guess(ledger, cycle, unsure)
    elif _give_way(ledger, cycle, referrers) or all(head.state is ORPHANED for head in cycle.values()):
        return
    elif are_rows:
        _group(ledger, cycle)
    elif not _recheck(ledger, cycle):
        way_out = (
            "Discard or edit one of them"
            if held
            else "Edit one to drop its reference, or discard it and send it without"
        )
        text = f"These objects wait for each other: {_path(cycle, edges)}. {way_out}."
        for child, head in cycle.items():
            if (parent := asking.never_had(ledger, head)) in cycle and parent:
                text = (
                    f"{child.title} refers to {parent.title}, which was deleted before this receiver had it, and the "
                    f"delete waits for that message. Discard the message of {child.title}; the rest then goes on."
                )
        if any((plan := ledger.plan.classes.get(each.name)) and plan.scale for each in cycle):
            text += " Do that only if no event of theirs is still to come, since one may part them."
        for object_id, head in cycle.items():
            ledger.fail(object_id, head, ORPHANED, replace(head.note, error=text, kind=Kind.CYCLE))


def _may_come_apart(ledger: Ledger, cycle: Cycle, held: list[ObjectId], unsure: list[ObjectId]) -> bool:
    """Whether news that is on its way may end the cycle.

    The target may turn out to lack a possible child, or to have a parent. Or a re-creation may supersede a held delete.
    """
    classes = ledger.plan.classes
    if any(
        each.name in classes and classes[each.name].findable and ledger.present.get(each) is None for each in unsure
    ):
        return True
    looking = {
        each.name for each, head in cycle.items() if any(classes[up.name].findable for up in unmet(ledger, head))
    }
    if any(timers.has_first_lookup_pending(ledger, name) for name in looking):
        return True
    return any(each.name in classes and classes[each.name].latest_wins and each.name in ledger.coming for each in held)


def _refuse_to_guess(ledger: Ledger, cycle: Cycle, unsure: list[ObjectId]) -> None:
    one, other, *_ = unsure
    text = (
        f"{one.title} and {other.title} are to be deleted, and nothing says which may refer to the other, "
        "since their parents are not on record. If the source deletes children first, give the delete handler "
        "children_first=True, and retry. Or discard the parent's delete, and publish it again after the child's."
    )
    for object_id, head in cycle.items():
        if head.state is not ORPHANED:
            ledger.fail(object_id, head, ORPHANED, replace(head.note, error=text, kind=Kind.UNKNOWN_ORDER))


def _recheck(ledger: Ledger, cycle: Cycle) -> bool:
    """Tries again the members that a row was in the way of, since it may have changed just after the worker looked."""
    blocked = {
        each: head for each, head in cycle.items() if head.note.kind == Kind.BLOCKED and not head.note.is_rechecked
    }
    for object_id, head in blocked.items():
        ledger.set_note(object_id, head.message_id, replace(head.note, is_rechecked=True))
    ledger.to_classify += blocked
    return bool(blocked)


def _give_way(ledger: Ledger, cycle: Cycle, referrers: Referrers) -> bool:
    """Lets one delete cease to wait for members that it follows only out of caution. Returns whether there was one.

    A wait for a possible child is a guess, and goes first, beginning with the one for the latest message. Next is a
    delete with a re-creation behind it, since the others are most likely waiting for that.
    """

    def certainty(object_id: ObjectId) -> tuple[int, bool, int]:
        head = cycle[object_id]
        child = cycle.get(head.note.possible_child) if head.note.possible_child else None
        return -child.message_id if child else 0, not head.queue, head.message_id

    for object_id in sorted(cycle, key=certainty):
        head = cycle[object_id]
        note, inside = head.note, [child for child in dict.fromkeys(referrers.get(object_id, ())) if child in cycle]
        if note.possible_child and note.possible_child in cycle:
            ledger.set_note(object_id, head.message_id, replace(note, ruled_out=(*note.ruled_out, note.possible_child)))
        elif not [child for child in inside if deletes.release_late(ledger, child, cycle[child], object_id)]:
            continue
        ledger.to_classify.append(object_id)
        for member in cycle:  # the rest may still be a cycle
            queueing.check_for_cycles(ledger, member.name, [member])
        return True
    return False


def _group(ledger: Ledger, cycle: Cycle) -> None:
    """Makes a cycle of rows ready as a whole, once it waits for nothing outside itself."""
    for object_id, head in cycle.items():
        for outsider in (other for other in awaited_by(ledger, head) if other not in cycle):
            # The member may be parked on another member. This wakes it, and so the search, when the outsider comes.
            waiters.add(ledger, {outsider: [object_id]})
            return
    for object_id, head in cycle.items():
        ledger.move(object_id, head, GROUPED, head.note)
    priority = max(queueing.priority_of(ledger, object_id) for object_id in cycle)
    members = MessagePage(MessageRef(object_id, head.message_id) for object_id, head in cycle.items())
    ledger.ready_cycles.push(ReadyLane(next(iter(cycle)).name, ONE_CYCLE, priority), members)


def _path(cycle: Cycle, edges: Edges) -> str:
    """A shortest way from the first member back to itself."""
    start = next(iter(cycle))
    came_from: dict[ObjectId, ObjectId] = {}
    frontier = deque([start])
    while start not in came_from:
        object_id = frontier.popleft()
        for other in edges(object_id):
            if other in cycle and other not in came_from:
                came_from[other] = object_id
                frontier.append(other)
    path = [start, object_id := came_from[start]]
    while object_id != start:
        path.append(object_id := came_from[object_id])
    names = [object_id.title for object_id in reversed(path)]
    if len(names) > _SHOWN:
        names[_SHOWN - 2 : -1] = [f"({len(names) - _SHOWN + 1} more)"]
    return " -> ".join(names)
