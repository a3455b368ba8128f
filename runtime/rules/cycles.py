"""Finds objects that wait for each other. Rows of tables are applied together; any other cycle is failed by name."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from restante.runtime.rules.failures import fail
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import GROUPED, MID, NOTE, ORPHANED, STATE, WAITING, Head, Obj, title
from restante.runtime.rules.readiness import priority_of, unmet

Edges = Callable[[Obj], list[Obj]]
TOGETHER_OP = -1  # in the name of a ready queue whose pages are whole cycles
_SHOWN = 12


def awaited_by(ledger: Ledger, head: Head) -> list[Obj]:
    """All that a waiting head lacks: its parents, and what its last call asked for."""
    note = head[NOTE]
    if note and "needs" in note and ("due" in note or head[STATE] == ORPHANED):
        return [*unmet(ledger, head), note["needs"], *filter(ledger.heads.get, note.get("also", ()))]
    return unmet(ledger, head)


def resolve(ledger: Ledger, suspects: Iterable[Obj]) -> None:
    def waiting(obj: Obj) -> Head | None:
        """One that has waited too long counts too: its parent may come at last, and wait for it in turn."""
        head = ledger.heads.get(obj)
        return head if head and head[STATE] in (WAITING, ORPHANED) and obj not in ledger.running else None

    def edges(obj: Obj) -> list[Obj]:
        return [other for other in awaited_by(ledger, head) if waiting(other)] if (head := waiting(obj)) else []

    for members in list(_components(suspects, edges)):
        heads: dict[Obj, Head] = {obj: waiting(obj) for obj in members}  # type: ignore[misc]
        if all(head[STATE] == ORPHANED for head in heads.values()):
            continue
        if all((plan := ledger.plan.classes.get(obj[0])) and plan.is_table for obj in members):
            _group(ledger, heads)
        else:
            path = describe(members, edges)
            for obj, head in heads.items():
                text = f"These objects wait for each other: {path}. Send one of them without its reference first."
                fail(ledger, obj, head, ORPHANED, error=text, kind="Cycle")


def _group(ledger: Ledger, heads: dict[Obj, Head]) -> None:
    outside = ((other, obj) for obj, head in heads.items() for other in awaited_by(ledger, head) if other not in heads)
    if lacking := next(outside, None):
        # The member may be parked on another member. This wakes it, and so the search, when the outsider comes.
        ledger.add_waiters({lacking[0]: [lacking[1]]})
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


def _components(starts: Iterable[Obj], edges: Edges) -> Iterator[list[Obj]]:
    """Tarjan's strongly connected components of two or more, without recursion: chains can be very deep."""
    order: dict[Obj, int] = {}
    low: dict[Obj, int] = {}  # only while the object is on the stack
    stack: list[Obj] = []
    path: list[tuple[Obj, Iterator[Obj], int]] = []

    def enter(obj: Obj) -> None:
        order[obj] = low[obj] = len(order)
        path.append((obj, iter(edges(obj)), len(stack)))
        stack.append(obj)

    for start in starts:
        if start not in order:
            enter(start)
        while path:
            obj, others, height = path[-1]
            if (other := next(others, None)) is None:
                path.pop()
                if low[obj] < order[obj]:
                    low[path[-1][0]] = min(low[path[-1][0]], low[obj])
                    continue
                members, stack[height:] = stack[height:], []
                for member in members:
                    del low[member]
                if len(members) > 1:
                    yield members
            elif other not in order:
                enter(other)
            elif other in low:
                low[obj] = min(low[obj], order[other])
