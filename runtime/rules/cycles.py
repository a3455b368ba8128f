"""Finds objects that wait for each other, through any kind of wait.

A wait that runs against the order of acceptance gives way. Rows of tables are applied together. Any other cycle is
failed by name.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from restante.runtime.frames import PUT
from restante.runtime.rules import deletes, strangers, timers, waiters
from restante.runtime.rules.components import Edges, components
from restante.runtime.rules.failures import fail
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import CHAIN, GROUPED, MID, NOTE, OP, ORPHANED, STATE, WAITING, Head, Obj, title
from restante.runtime.rules.parents import unmet
from restante.runtime.rules.readiness import place, priority_of, suspect

TOGETHER_OP = -1  # in the name of a ready queue whose pages are whole cycles
_SHOWN = 12
_SECOND_LOOK = 1.0  # seconds
_MOST_POSTPONED = 30  # steady traffic must not put a verdict off for ever


def awaited_by(ledger: Ledger, head: Head) -> list[Obj]:
    """All that a waiting head lacks, and can name: its parents, and what its last call asked for."""
    note = head[NOTE]
    if note and "stranger" in note:
        return [note["stranger"]]
    if note and "needs" in note and ("due" in note or head[STATE] == ORPHANED):
        return [*unmet(ledger, head), note["needs"], *filter(ledger.heads.get, note.get("also", ()))]
    return unmet(ledger, head)


def _waiting(ledger: Ledger, obj: Obj) -> Head | None:
    """One that has waited too long counts too: its parent may come at last, and wait for it in turn."""
    head = ledger.heads.get(obj)
    return head if head and head[STATE] in (WAITING, ORPHANED) and obj not in ledger.running else None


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
        self._found: dict[Obj, None] = {}

    def _suspects(self) -> Iterator[Obj]:
        for at in range(self._pages):
            yield from self._ledger.timers.peek(self._queue, at)[4]

    def _forwards(self, obj: Obj) -> Iterable[Obj]:
        if not (head := _waiting(self._ledger, obj)):
            return ()
        self._is_forwards_whole &= head[OP] == PUT or not deletes.must_wait(self._ledger, obj, head)
        return awaited_by(self._ledger, head)

    def _backwards(self, obj: Obj) -> Iterator[Obj]:
        """The lists hold hints, so this may find a cycle that is none."""
        if head := _waiting(self._ledger, obj):
            yield from list(deletes.held_up_by(self._ledger, head))
            yield from waiters.of(self._ledger, obj)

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


def resolve(ledger: Ledger, suspects: Iterable[Obj]) -> None:
    referrers: dict[Obj, list[Obj]] = defaultdict(list)
    for obj in suspects:
        for parent in deletes.held_up_by(ledger, head) if (head := _waiting(ledger, obj)) else ():
            referrers[parent].append(obj)

    def edges(obj: Obj) -> list[Obj]:
        awaited = [*awaited_by(ledger, head), *referrers.get(obj, ())] if (head := _waiting(ledger, obj)) else []
        return [other for other in awaited if other != obj and _waiting(ledger, other)]

    for members in list(filter(None, components(suspects, edges))):
        heads: dict[Obj, Head] = {obj: _waiting(ledger, obj) for obj in members}  # type: ignore[misc]
        held = [obj for obj in members if any(child in heads for child in referrers.get(obj, ()))]
        are_rows = not held and all((plan := ledger.plan.classes.get(obj[0])) and plan.is_table for obj in members)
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
            for obj, head in heads.items():
                fail(ledger, obj, head, ORPHANED, error=text, kind="Cycle")
    place(ledger)


def _may_come_apart(ledger: Ledger, heads: dict[Obj, Head], held: list[Obj], unsure: list[Obj]) -> bool:
    """A member may be about to find its parent in the target, or to be found absent from it, or a re-creation to
    supersede a delete that is held."""
    classes = ledger.plan.classes
    if any(obj[0] in classes and classes[obj[0]].findable and ledger.present.get(obj) is None for obj in unsure):
        return True
    seekers = {obj[0] for obj, head in heads.items() if any(classes[up[0]].findable for up in unmet(ledger, head))}
    deleted = {obj[0] for obj in held if obj[0] in classes and classes[obj[0]].latest_wins}
    return any(timers.has_first_look_pending(ledger, name) for name in seekers) or any(
        name in ledger.coming for name in deleted
    )


def _refuse_to_guess(ledger: Ledger, heads: dict[Obj, Head], unsure: list[Obj]) -> None:
    text = (
        f"{title(unsure[0])} and {title(unsure[1])} are to be deleted, and nothing says which may refer to the other, "
        "since their parents are not on record. If the source deletes children first, give the delete handler "
        "children_first=True, and retry. Or discard the parent's delete, and publish it again after the child's."
    )
    for obj, head in heads.items():
        if head[STATE] != ORPHANED:
            fail(ledger, obj, head, ORPHANED, error=text, kind="UnknownOrder")


def _recheck(ledger: Ledger, heads: dict[Obj, Head]) -> bool:
    """Tries again the members that a row was in the way of, since it may have changed just after the worker looked."""
    notes = {obj: head[NOTE] or {} for obj, head in heads.items()}
    blocked = [obj for obj, note in notes.items() if note.get("kind") == "Blocked" and "is_rechecked" not in note]
    for obj in blocked:
        ledger.annotate(obj, heads[obj][MID], is_rechecked=True)
    ledger.unplaced += blocked
    return bool(blocked)


def _give_way(ledger: Ledger, heads: dict[Obj, Head], referrers: dict[Obj, list[Obj]]) -> bool:
    """Lets one delete cease to wait for members that it follows only out of caution. Returns whether there was one.

    A wait for an object of unknown parents is a guess, and goes first, beginning with the one for the latest message.
    Next is a delete with a re-creation behind it, since the others are most likely waiting for that.
    """

    def certainty(obj: Obj) -> tuple[int, bool, int]:
        head = heads[obj]
        stranger = heads.get((head[NOTE] or {}).get("stranger", ()))
        return -stranger[MID] if stranger else 0, not head[CHAIN], head[MID]

    for obj in sorted(heads, key=certainty):
        head = heads[obj]
        note, inside = head[NOTE] or {}, [child for child in referrers.get(obj, ()) if child in heads]
        if note.get("stranger") in heads:
            ledger.annotate(obj, head[MID], despite=(*note.get("despite", ()), note["stranger"]))
        elif not [child for child in inside if deletes.release_late(ledger, child, heads[child], obj)]:
            continue
        ledger.unplaced.append(obj)
        for member in heads:  # the rest may still be a cycle
            suspect(ledger, member[0], [member])
        return True
    return False


def _group(ledger: Ledger, heads: dict[Obj, Head]) -> None:
    outside = ((other, obj) for obj, head in heads.items() for other in awaited_by(ledger, head) if other not in heads)
    if lacking := next(outside, None):
        # The member may be parked on another member. This wakes it, and so the search, when the outsider comes.
        waiters.add(ledger, {lacking[0]: [lacking[1]]})
        return
    for obj, head in heads.items():
        ledger.move(obj, head, GROUPED, head[NOTE])
    lane = (next(iter(heads))[0], TOGETHER_OP, max(priority_of(ledger, obj) for obj in heads), 0)
    ledger.ready.push(lane, tuple((obj, head[MID]) for obj, head in heads.items()))


def describe(members: list[Obj], edges: Edges) -> str:
    """A shortest way from the first member back to itself."""
    start, inside = members[0], set(members)
    came_from: dict[Obj, Obj] = {}
    frontier = deque([start])
    while start not in came_from:
        obj = frontier.popleft()
        for other in edges(obj):
            if other in inside and other not in came_from:
                came_from[other] = obj
                frontier.append(other)
    path = [start, came_from[start]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    names = [title(obj) for obj in reversed(path)]
    if len(names) > _SHOWN:
        names[_SHOWN - 2 : -1] = [f"({len(names) - _SHOWN + 1} more)"]
    return " -> ".join(names)
