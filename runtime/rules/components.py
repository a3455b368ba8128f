"""Tarjan's strongly connected components, without recursion and a step at a time: chains can be very deep."""

from collections.abc import Callable, Iterable, Iterator

from restante.runtime.rules.lifecycle import Obj

Edges = Callable[[Obj], Iterable[Obj]]


def components(starts: Iterable[Obj], edges: Edges) -> Iterator[list[Obj]]:
    """Yields each component of two or more, and an empty list for every other step."""
    order: dict[Obj, int] = {}
    low: dict[Obj, int] = {}  # only while the object is on the stack
    stack: list[Obj] = []
    path: list[tuple[Obj, Iterator[Obj], int]] = []

    def enter(obj: Obj) -> None:
        order[obj] = low[obj] = len(order)
        path.append((obj, iter(edges(obj)), len(stack)))
        stack.append(obj)

    for start in starts:
        yield []
        if start not in order:
            enter(start)
        while path:
            obj, others, height = path[-1]
            members: list[Obj] = []
            if (other := next(others, None)) is None:
                path.pop()
                if low[obj] < order[obj]:
                    low[path[-1][0]] = min(low[path[-1][0]], low[obj])
                else:
                    members, stack[height:] = stack[height:], []
                    for member in members:
                        del low[member]
            elif other not in order:
                enter(other)
            elif other in low:
                low[obj] = min(low[obj], order[other])
            yield members if len(members) > 1 else []
