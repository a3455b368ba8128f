"""Tarjan's strongly connected components, without recursion and a step at a time: chains can be very deep."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from restante.runtime.messages.object_ids import ObjectId

Edges = Callable[[ObjectId], Iterable[ObjectId]]


class _Visit(NamedTuple):
    object_id: ObjectId
    others: Iterator[ObjectId]  # its edges that are yet to be followed
    height: int  # of the stack below it


def components(starts: Iterable[ObjectId], edges: Edges) -> Iterator[list[ObjectId]]:
    """Yields each component of two or more, and an empty list for every other step."""
    order: dict[ObjectId, int] = {}
    low: dict[ObjectId, int] = {}  # only while the object is on the stack
    stack: list[ObjectId] = []
    path: list[_Visit] = []

    def enter(object_id: ObjectId) -> None:
        order[object_id] = low[object_id] = len(order)
        path.append(_Visit(object_id, iter(edges(object_id)), len(stack)))
        stack.append(object_id)

    for start in starts:
        yield []
        if start not in order:
            enter(start)
        while path:
            visit = path[-1]
            object_id = visit.object_id
            members: list[ObjectId] = []
            if (other := next(visit.others, None)) is None:
                path.pop()
                if low[object_id] < order[object_id]:
                    caller = path[-1].object_id
                    low[caller] = min(low[caller], low[object_id])
                else:
                    members, stack[visit.height :] = stack[visit.height :], []
                    for member in members:
                        del low[member]
            elif other not in order:
                enter(other)
            elif other in low:
                low[object_id] = min(low[object_id], order[other])
            yield members if len(members) > 1 else []
