"""Which other streams of a node a source's messages have to keep their order with."""

from typing import NamedTuple

from restante.runtime.scheduling.streams import Stream
from restante.topology.app import Topology
from restante.topology.lineage import Lineage


class Related(NamedTuple):
    """The streams of the classes that one class refers to, of those that refer to it, and of the class itself."""

    parents: list[Stream]
    children: list[Stream]
    siblings: list[Stream]  # the same class from other sources, with one space of keys


class Precedence(dict[str, Related]):
    """The related streams of each class of one source. Another source counts only if both send to one receiver."""

    def __init__(self, app: Topology, source: str) -> None:
        self._app = app
        self._source = source
        self._lineage = Lineage(app)

    def __missing__(self, name: str) -> Related:
        app, own = self._app, (self._source, name)
        receivers = {route.receiver.name for route in app.routes_of(*own)}
        routes = [
            route for route in app.routes if route.receiver.name in receivers and route.source.name in app.sources
        ]
        nearby = {(route.source.name, other) for route in routes for other in route.classes}

        def streams(other: str, referred: str) -> list[Stream]:
            """The streams of the class `other`. Other sources count only if they share the keys of `referred`."""
            is_per_source = app.classes[referred].scope == "source"
            sources = [
                self._source,
                *(source for source, kind in sorted(nearby) if kind == other and not is_per_source),
            ]
            return [(source, other) for source in dict.fromkeys(sources) if (source, other) != own]

        self[name] = Related(
            [stream for parent in sorted(self._lineage.parents[name]) for stream in streams(parent, parent)],
            [stream for child in self._lineage.children(name) for stream in streams(child, name)],
            streams(name, name),
        )
        return self[name]
