"""Tarjan's strongly connected components, without recursion and a step at a time: chains can be very deep."""

from collections.abc import Callable, Iterable, Iterator

from restante.runtime.ledger.lifecycle import ObjectId

Edges = Callable[[ObjectId], Iterable[ObjectId]]


def components(starts: Iterable[ObjectId], edges: Edges) -> Iterator[list[ObjectId]]:
    """Yields each component of two or more, and an empty list for every other step."""
    order: dict[ObjectId, int] = {}
    low: dict[ObjectId, int] = {}  # only while the object is on the stack
    stack: list[ObjectId] = []
    path: list[tuple[ObjectId, Iterator[ObjectId], int]] = []

    def enter(object_id: ObjectId) -> None:
        order[object_id] = low[object_id] = len(order)
        path.append((object_id, iter(edges(object_id)), len(stack)))
        stack.append(object_id)

    for start in starts:
        yield []
        if start not in order:
            enter(start)
        while path:
            object_id, others, height = path[-1]
            members: list[ObjectId] = []
            if (other := next(others, None)) is None:
                path.pop()
                if low[object_id] < order[object_id]:
                    low[path[-1][0]] = min(low[path[-1][0]], low[object_id])
                else:
                    members, stack[height:] = stack[height:], []
                    for member in members:
                        del low[member]
            elif other not in order:
                enter(other)
            elif other in low:
                low[object_id] = min(low[object_id], order[other])
            yield members if len(members) > 1 else []
