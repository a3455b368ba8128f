"""Finds objects that wait for each other, through any kind of wait.

A wait that runs against the order of acceptance gives way. Rows of tables are applied together. Any other cycle is
failed by name.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from restante.runtime.ledger import deletes, strangers, timers, waiters
from restante.runtime.ledger.components import Edges, components
from restante.runtime.ledger.failures import fail
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import (
    CHAIN,
    GROUPED,
    MID,
    NOTE,
    OP,
    ORPHANED,
    STATE,
    WAITING,
    Head,
    ObjectId,
    title,
)
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.readiness import place, priority_of, suspect
from restante.runtime.messages.frames import PUT

TOGETHER_OP = -1  # in the name of a ready queue whose pages are whole cycles
_SHOWN = 12
_SECOND_LOOK = 1.0  # seconds
_MOST_POSTPONED = 30  # steady traffic must not put a verdict off for ever


def awaited_by(ledger: Ledger, head: Head) -> list[ObjectId]:
    """All that a waiting head lacks, and can name: its parents, and what its last call asked for."""
    note = head[NOTE]
    if note and "stranger" in note:
        return [note["stranger"]]
    if note and "needs" in note and ("due" in note or head[STATE] == ORPHANED):
        return [*unmet(ledger, head), note["needs"], *filter(ledger.heads.get, note.get("also", ()))]
    return unmet(ledger, head)


def _waiting(ledger: Ledger, object_id: ObjectId) -> Head | None:
    """One that has waited too long counts too: its parent may come at last, and wait for it in turn."""
    head = ledger.heads.get(object_id)
    return head if head and head[STATE] in (WAITING, ORPHANED) and object_id not in ledger.running else None


class Search:
    """Looks for cycles through the suspects in a queue of timers, a slice at a time, while other work goes on.

    It follows the waits forwards and backwards in turn, and ends when either way does, so a long chain is not walked
    again for each link that joins it. What it finds is only a hint, since the ledger changes meanwhile. A cycle that
    such a change closes has a suspect of its own.
    """

    def __init__(self, ledger: Ledger, queue: timers.Queue) -> None:
        self._ledger = ledger
        self._queue = queue
        self._pages = ledger.timers.length(queue)
        self._is_forwards_whole = True  # a delete counts its referrers, and cannot name them
        self._ways = components(self._suspects(), self._forwards), components(self._suspects(), self._backwards)
        self._found: dict[ObjectId, None] = {}

    def _suspects(self) -> Iterator[ObjectId]:
        for at in range(self._pages):
            yield from self._ledger.timers.peek(self._queue, at)[4]

    def _forwards(self, object_id: ObjectId) -> Iterable[ObjectId]:
        if not (head := _waiting(self._ledger, object_id)):
            return ()
        self._is_forwards_whole &= head[OP] == PUT or not deletes.must_wait(self._ledger, object_id, head)
        return awaited_by(self._ledger, head)

    def _backwards(self, object_id: ObjectId) -> Iterator[ObjectId]:
        """The lists hold hints, so this may find a cycle that is none."""
        if head := _waiting(self._ledger, object_id):
            yield from list(deletes.held_up_by(self._ledger, head))
            yield from waiters.of(self._ledger, object_id)

    def advance(self, steps: int) -> bool:
        """Returns whether the search has ended, and its cycles are resolved."""
        forwards, backwards = self._ways
        for _ in range(steps):
            one, other = next(forwards, None), next(backwards, None)
            self._found.update(dict.fromkeys((*(one or ()), *(other or ()))))
            if other is None or (one is None and self._is_forwards_whole):
                for _ in range(self._pages):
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
        awaited = (
            [*awaited_by(ledger, head), *referrers.get(object_id, ())] if (head := _waiting(ledger, object_id)) else []
        )
        return [other for other in awaited if other != object_id and _waiting(ledger, other)]

    for members in list(filter(None, components(suspects, edges))):
        heads: dict[ObjectId, Head] = {object_id: _waiting(ledger, object_id) for object_id in members}  # type: ignore[misc]
        held = [object_id for object_id in members if any(child in heads for child in referrers.get(object_id, ()))]
        are_rows = not held and all(
            (plan := ledger.plan.classes.get(object_id[0])) and plan.is_table for object_id in members
        )
        postponed = max((head[NOTE] or {}).get("postponed", 0) for head in heads.values())
        unsure = strangers.undecidable(ledger, heads)
        if not are_rows and postponed < _MOST_POSTPONED and _may_come_apart(ledger, heads, held, unsure):
            ledger.annotate(members[0], heads[members[0]][MID], postponed=postponed + 1)
            suspect(ledger, members[0][0], members[:1], _SECOND_LOOK)
        elif unsure:
            _refuse_to_guess(ledger, heads, unsure)
        elif _give_way(ledger, heads, referrers) or all(head[STATE] == ORPHANED for head in heads.values()):
            continue
        elif are_rows:
            _group(ledger, heads)
        elif not _recheck(ledger, heads):
            way_out = "Discard or edit one of them" if held else "Send one of them without its reference first"
            text = f"These objects wait for each other: {describe(members, edges)}. {way_out}."
            for object_id, head in heads.items():
                fail(ledger, object_id, head, ORPHANED, error=text, kind="Cycle")
    place(ledger)


def _may_come_apart(ledger: Ledger, heads: dict[ObjectId, Head], held: list[ObjectId], unsure: list[ObjectId]) -> bool:
    """A member may be about to find its parent in the target, or to be found absent from it, or a re-creation to
    supersede a delete that is held."""
    classes = ledger.plan.classes
    if any(
        object_id[0] in classes and classes[object_id[0]].findable and ledger.present.get(object_id) is None
        for object_id in unsure
    ):
        return True
    seekers = {
        object_id[0] for object_id, head in heads.items() if any(classes[up[0]].findable for up in unmet(ledger, head))
    }
    deleted = {object_id[0] for object_id in held if object_id[0] in classes and classes[object_id[0]].latest_wins}
    return any(timers.has_first_look_pending(ledger, name) for name in seekers) or any(
        name in ledger.coming for name in deleted
    )


def _refuse_to_guess(ledger: Ledger, heads: dict[ObjectId, Head], unsure: list[ObjectId]) -> None:
    text = (
        f"{title(unsure[0])} and {title(unsure[1])} are to be deleted, and nothing says which may refer to the other, "
        "since their parents are not on record. If the source deletes children first, give the delete handler "
        "children_first=True, and retry. Or discard the parent's delete, and publish it again after the child's."
    )
    for object_id, head in heads.items():
        if head[STATE] != ORPHANED:
            fail(ledger, object_id, head, ORPHANED, error=text, kind="UnknownOrder")


def _recheck(ledger: Ledger, heads: dict[ObjectId, Head]) -> bool:
    """Tries again the members that a row was in the way of, since it may have changed just after the worker looked."""
    notes = {object_id: head[NOTE] or {} for object_id, head in heads.items()}
    blocked = [
        object_id for object_id, note in notes.items() if note.get("kind") == "Blocked" and "is_rechecked" not in note
    ]
    for object_id in blocked:
        ledger.annotate(object_id, heads[object_id][MID], is_rechecked=True)
    ledger.unplaced += blocked
    return bool(blocked)


def _give_way(ledger: Ledger, heads: dict[ObjectId, Head], referrers: dict[ObjectId, list[ObjectId]]) -> bool:
    """Lets one delete cease to wait for members that it follows only out of caution. Returns whether there was one.

    A wait for an object of unknown parents is a guess, and goes first, beginning with the one for the latest message.
    Next is a delete with a re-creation behind it, since the others are most likely waiting for that.
    """

    def certainty(object_id: ObjectId) -> tuple[int, bool, int]:
        head = heads[object_id]
        stranger = heads.get((head[NOTE] or {}).get("stranger", ()))
        return -stranger[MID] if stranger else 0, not head[CHAIN], head[MID]

    for object_id in sorted(heads, key=certainty):
        head = heads[object_id]
        note, inside = head[NOTE] or {}, [child for child in referrers.get(object_id, ()) if child in heads]
        if note.get("stranger") in heads:
            ledger.annotate(object_id, head[MID], despite=(*note.get("despite", ()), note["stranger"]))
        elif not [child for child in inside if deletes.release_late(ledger, child, heads[child], object_id)]:
            continue
        ledger.unplaced.append(object_id)
        for member in heads:  # the rest may still be a cycle
            suspect(ledger, member[0], [member])
        return True
    return False


def _group(ledger: Ledger, heads: dict[ObjectId, Head]) -> None:
    outside = (
        (other, object_id)
        for object_id, head in heads.items()
        for other in awaited_by(ledger, head)
        if other not in heads
    )
    if lacking := next(outside, None):
        # The member may be parked on another member. This wakes it, and so the search, when the outsider comes.
        waiters.add(ledger, {lacking[0]: [lacking[1]]})
        return
    for object_id, head in heads.items():
        ledger.move(object_id, head, GROUPED, head[NOTE])
    lane = (next(iter(heads))[0], TOGETHER_OP, max(priority_of(ledger, object_id) for object_id in heads), 0)
    ledger.ready.push(lane, tuple((object_id, head[MID]) for object_id, head in heads.items()))


def describe(members: list[ObjectId], edges: Edges) -> str:
    """A shortest way from the first member back to itself."""
    start, inside = members[0], set(members)
    came_from: dict[ObjectId, ObjectId] = {}
    frontier = deque([start])
    while start not in came_from:
        object_id = frontier.popleft()
        for other in edges(object_id):
            if other in inside and other not in came_from:
                came_from[other] = object_id
                frontier.append(other)
    path = [start, came_from[start]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    names = [title(object_id) for object_id in reversed(path)]
    if len(names) > _SHOWN:
        names[_SHOWN - 2 : -1] = [f"({len(names) - _SHOWN + 1} more)"]
    return " -> ".join(names)
