"""What follows from which class refers to which: depth, cycles and inherited priority."""

from collections.abc import Iterable, Mapping

from restante.topology.app import Topology


class Lineage:
    """The graph of message classes, by name. `declared` has only the parents that fields refer to."""

    def __init__(self, app: Topology) -> None:
        self.declared = {
            name: {app.message_class(link.parent).name for link in each.links} for name, each in app.classes.items()
        }
        # A `parents=` function may name any class, so every class counts as a possible parent.
        self.parents = {
            name: set(app.classes) if each.find_parents else self.declared[name] for name, each in app.classes.items()
        }
        self._ancestors = {name: _reachable(self.parents, name) for name in app.classes}
        self._declared_ancestors = {name: _reachable(self.declared, name) for name in app.classes}

    def children(self, name: str) -> list[str]:
        return [child for child, parents in self.parents.items() if name in parents]

    def ancestors(self, name: str) -> set[str]:
        return self._ancestors[name]

    def is_cyclic(self, name: str) -> bool:
        return name in self._ancestors[name]

    def depth(self, name: str) -> int:
        """Greater for a class than for each of its declared parents, unless the two are on one cycle."""
        return len(self._declared_ancestors[name] | {name})

    def inherited(self, priorities: Mapping[str, int]) -> dict[str, int]:
        """Each class's priority, raised to the highest among its descendants."""
        return {
            name: max([own, *(level for other, level in priorities.items() if name in self._ancestors[other])])
            for name, own in priorities.items()
        }


def _reachable(edges: Mapping[str, Iterable[str]], start: str) -> set[str]:
    seen: set[str] = set()
    todo = list(edges[start])
    while todo:
        if (name := todo.pop()) not in seen:
            seen.add(name)
            todo.extend(edges[name])
    return seen
