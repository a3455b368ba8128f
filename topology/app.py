"""The topology: message classes, sources, receivers and the routes between them."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from restante.topology.adapters import message_adapter
from restante.topology.brokers import DEFAULT_NODE, NATS, checked_node, parse_broker
from restante.topology.classes import Link, MessageClass, Names, Parents, checked_name, field_names
from restante.topology.databases import Database, Framework, parse_database
from restante.topology.errors import TopologyError, UsageError, brief, choices
from restante.topology.functions import F, checked_function
from restante.topology.policies import Defer, Delivery, Policy, Retry, seconds, whole_number
from restante.topology.receivers import Receiver
from restante.topology.sources import Source
from restante.topology.tables import CaptureKind

C = TypeVar("C", bound=type)
MAX_WORKERS = 64


@dataclass(frozen=True, eq=False)
class Route:
    source: Source
    receiver: Receiver
    listed: tuple[str, ...] | None
    where: Callable[[Any], object] | None
    priority: Mapping[str, int]
    kept_back: Collection[str] = ()  # the classes that the receiver alone sends to itself

    @property
    def classes(self) -> Sequence[str]:
        if self.listed is not None:
            return self.listed
        handled = self.receiver.handled
        return [name for name in handled if name not in self.kept_back] if self.kept_back else handled


class Topology:
    """Declares an exchange. It holds no state: that lives in the data folder.

    The folder is `data_dir`, else $RESTANTE_DATA, else `.restante/NAME` beside the file that makes the topology.
    `sending`, `routing` and `receiving` size those pools. `retention` is the seconds for which message ids are
    remembered, by default for ever. `max_bytes` bounds the backlog in each store. `traces_per_second` is the
    budget for tracing. With `bus`, the URL of NATS JetStream, each `node=` runs on a machine of its own.
    """

    def __init__(
        self,
        name: str,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        sending: int = 1,
        routing: int = 1,
        receiving: int = 1,
        retention: float | None = None,
        max_bytes: int = 2**36,
        traces_per_second: int = 40,
        bus: str | None = None,
    ) -> None:
        self.name = checked_name("a topology", name)
        if "/" in name or name in (".", ".."):
            raise TopologyError(f"The topology's name {name!r} also names its data folder; leave out '/' and '..'.")
        self.sending = whole_number("sending=", sending, 1, MAX_WORKERS)
        self.routing = whole_number("routing=", routing, 1, MAX_WORKERS)
        self.receiving = whole_number("receiving=", receiving, 1, MAX_WORKERS)
        self.retention = None if retention is None else seconds("retention=", retention)
        self.max_bytes = whole_number("max_bytes=", max_bytes, 2**20)
        self.traces_per_second = whole_number("traces_per_second=", traces_per_second, 0)
        self.bus = None if bus is None else parse_broker("bus=", bus, NATS)
        self.node = ""  # in what `at` returns
        self.whole = self
        self.classes: dict[str, MessageClass] = {}
        self.sources: dict[str, Source] = {}
        self.receivers: dict[str, Receiver] = {}
        self.routes: list[Route] = []
        self._kept_back: dict[str, set[str]] = {}  # by receiver; its routes share the set
        self._by_type: dict[type, MessageClass] = {}
        self.home = sys._getframe(1).f_globals  # where the cluster's processes look for this topology
        self._beside = beside = Path(self.home.get("__file__") or "topology.py").absolute().parent
        self.data_dir = Path(data_dir or os.environ.get("RESTANTE_DATA") or beside / ".restante" / name).absolute()

    def message(
        self,
        *,
        key: Names,
        parents: Parents | None = None,
        priority: int = 5,
        version: str | None = None,
        latest_wins: bool = False,
        once: bool = False,
        scope: Literal["source", "shared"] | None = None,
        name: str | None = None,
        revision: int = 1,
    ) -> Callable[[C], C]:
        """Declares a dataclass, msgspec Struct, Pydantic model or attrs class as a message class.

        `parents` maps a field, or a tuple of fields, to the class whose key it holds; or it is a function from a
        message to `Ref`s. `priority` runs from 1 (lowest) to 10. `latest_wins` lets versions be skipped. With
        `once`, a key that was published before is a duplicate. `scope` says whether keys from several sources are
        kept apart ("source") or not ("shared"). `name` is what stored messages call the class. Raise `revision` when
        stored messages need an `upgrade` to fit it.

        `version` names a field that holds a number, a datetime or a date. A message that is older by it than the
        object's last is superseded, whichever source sent it. Its scope is "shared" unless another is given.
        """

        def declare(cls: C) -> C:
            message_adapter(cls)  # refuses a class of any other kind
            label = checked_name("a message class", name or cls.__name__)
            if label in self.classes or cls in self._by_type:
                raise TopologyError(f"The message class {label} is declared twice; remove one or give it name=.")
            if scope not in (None, "source", "shared"):
                raise TopologyError(f"scope= of {label} is {brief(scope)}; give 'source' or 'shared'.")
            if not isinstance(version, str | None):
                raise TopologyError(f"version= of {label} is {brief(version)}; give the name of one field.")
            if version and once:
                raise TopologyError(f"{label} has version=, but once=True lets no second version in; remove one.")
            links: tuple[Link, ...] = ()
            if isinstance(parents, Mapping):
                links = tuple(Link(field_names(f"A parent field of {label}", own), to) for own, to in parents.items())
            elif parents is not None:
                if isinstance(parents, type) or not callable(parents):
                    raise TopologyError(f"parents= of {label} is {brief(parents)}; write {{'field': ParentClass}}.")
                checked_function(f"parents= of {label}", parents, "message")
            self.classes[label] = self._by_type[cls] = MessageClass(
                cls,
                label,
                field_names(f"key= of {label}", key),
                links,
                parents if callable(parents) else None,
                whole_number(f"priority= of {label}", priority, 1, 10),
                latest_wins,
                once,
                scope or ("shared" if version else None),
                whole_number(f"revision= of {label}", revision, 1),
                {},
                version=version,
            )
            return cls

        return declare

    def upgrade(self, cls: type | str, revision: int) -> Callable[[F], F]:
        """Declares `upgrade(fields)`, from the dict of a stored message of that revision to the dict of the next."""
        declared = self.message_class(cls)
        role = f"The upgrade of {declared.name} from revision {revision}"
        if whole_number(f"The revision in upgrade({declared.name}, ...)", revision, 1) >= declared.revision:
            raise TopologyError(f"{role} leads nowhere; give the class revision={revision + 1}.")

        def attach(function: F) -> F:
            checked_function(role, function, "fields")
            if declared.upgrades.setdefault(revision, function) is not function:
                raise TopologyError(f"{role} is declared twice; keep one.")
            return function

        return attach

    def source(
        self,
        name: str,
        *,
        database: str | Framework | None = None,
        workers: int = 1,
        node: str = DEFAULT_NODE,
        capture: Literal["log", "triggers"] | None = None,
    ) -> Source:
        """Declares a source. `workers` sizes its formation pool, which runs its formers and feeds.

        With a `database`, programs can publish inside their own transactions there, and its tables can be followed.
        `capture` says how. By default that is from the database's log where it can be, and otherwise with triggers.
        """
        if checked_name("a source", name) in self.sources:
            raise TopologyError(f"The source {name!r} is declared twice; keep the first one's return value.")
        size = whole_number(f"workers= of source {name!r}", workers, 1, MAX_WORKERS)
        origin = None if database is None else parse_database(database)
        if capture is not None and capture not in tuple(CaptureKind):
            raise TopologyError(
                f"capture= of source {name!r} is {brief(capture)}. {choices(capture, map(str, CaptureKind))}"
            )
        if capture and not origin:
            raise TopologyError(f"The source {name!r} has capture= and no tables to capture; give it database= too.")
        home = checked_node(f"source {name!r}", node)
        self.sources[name] = Source(name, origin, size, home, self.message_class, capture=capture or "")
        self.sources[name].home = self._beside
        return self.sources[name]

    def receiver(
        self,
        name: str,
        *,
        database: str | Framework | None = None,
        workers: int | None = None,
        delivery: Delivery | None = None,
        retry: Retry | Sequence[Retry] | None = None,
        defer: Defer | None = None,
        timeout: float | None = None,
        concurrency: int | None = None,
        rate: float | None = None,
        node: str = DEFAULT_NODE,
    ) -> Receiver:
        """Declares a receiver. With a `database` the promise defaults to effectively once; without, it must be named.

        `workers` sizes its processing pool: by default 1 for SQLite and for concurrent calls, and otherwise 4.
        A call that takes more than `timeout` seconds (300) counts as a crash; an async one is cancelled and retried.
        `concurrency` (16) bounds the async calls in flight, and `rate` the calls a second, over all workers.
        """
        if checked_name("a receiver", name) in self.receivers:
            raise TopologyError(f"The receiver {name!r} is declared twice; keep the first one's return value.")
        owner = f"receiver {name!r}"
        target = None if database is None else parse_database(database)
        policy = Policy(Delivery.EFFECTIVELY_ONCE if target else None).overridden(
            owner, delivery, retry, defer, timeout
        )
        if rate is not None and (type(rate) not in (int, float) or not 0 < rate < float("inf")):
            raise TopologyError(f"rate= of {owner} is {brief(rate)}; give the calls a second, above 0.")
        self.receivers[name] = Receiver(
            name,
            target,
            None if workers is None else whole_number(f"workers= of {owner}", workers, 1, MAX_WORKERS),
            policy,
            None if concurrency is None else whole_number(f"concurrency= of {owner}", concurrency, 1, 10_000),
            rate,
            checked_node(owner, node),
            self.message_class,
        )
        return self.receivers[name]

    def route(
        self,
        source: Source | Receiver,
        receiver: Receiver,
        *,
        classes: Iterable[type | str] | None = None,
        where: Callable[[Any], object] | None = None,
        priority: Mapping[Any, int] | None = None,
    ) -> None:
        """Sends a source's messages to a receiver: those of `classes`, by default of every class that it handles.

        Only messages for which `where(message)` is true are applied. `priority` overrides classes' priorities here.
        A route from a receiver carries what its handlers give to `ctx.publish`. It may lead back to that
        receiver, and then the `classes` that it lists and that have no `scope` are left out of other routes' default.
        """
        is_to_itself = source is receiver
        if isinstance(source, Receiver) and source in self.receivers.values():
            source = self.sources.get(source.name) or self.source(source.name, node=source.node)
            source.has_follow_ups = True
        for end, known, kind in ((source, self.sources, "source"), (receiver, self.receivers, "receiver")):
            if end not in known.values():
                shown = brief(getattr(end, "name", end))
                raise TopologyError(f"route(source, receiver) got {shown} as its {kind}; pass what app.{kind}() gave.")
        role = f"the route from {source.name!r} to {receiver.name!r}"
        if where is not None:
            checked_function(f"where= of {role}", where, "message")
        if isinstance(classes, type | str):
            raise TopologyError(f"classes= of {role} is {brief(classes)}; give a list of classes.")
        if not isinstance(priority, Mapping | None):
            raise TopologyError(f"priority= of {role} is {brief(priority)}; write {{MessageClass: 9}}.")
        listed = None if classes is None else tuple(self.message_class(cls).name for cls in classes)
        levels = {
            self.message_class(cls).name: whole_number(f"priority= of {role}", level, 1, 10)
            for cls, level in (priority or {}).items()
        }
        assert isinstance(source, Source)
        kept_back = self._kept_back.setdefault(receiver.name, set())
        if is_to_itself:
            kept_back.update(name for name in listed or () if self.classes[name].scope is None)
        self.routes.append(Route(source, receiver, listed, where, levels, kept_back))

    def message_class(self, cls: type | str) -> MessageClass:
        """The declaration of a class, given as itself or by name."""
        found = self._by_type.get(cls) if isinstance(cls, type) else self.classes.get(str(cls))
        if found is None:
            name = getattr(cls, "__name__", cls)
            raise TopologyError(
                f"{brief(name)} is not a message class of {self.name!r}, which declares them with @app.message. "
                + choices(name, self.classes)
            )
        return found

    def source_named(self, name: str) -> Source:
        if name not in self.sources:
            raise UsageError(f"{brief(name)} is not a source of {self.name!r}. {choices(name, self.sources)}")
        return self.sources[name]

    def endpoints(self, name: str) -> list[Source | Receiver]:
        """The source and the receiver of that name; one system may be both."""
        if not (found := [end for end in (self.sources.get(name), self.receivers.get(name)) if end]):
            known = dict.fromkeys([*self.receivers, *self.sources])
            raise TopologyError(f"{brief(name)} is no receiver or source of {self.name!r}. {choices(name, known)}")
        return found

    def framework_databases(self) -> list[Database]:
        """Those of the sources and receivers that a framework's settings describe."""
        ends: list[Source | Receiver] = [*self.sources.values(), *self.receivers.values()]
        return [end.database for end in ends if end.database and end.database.framework]

    def endpoint_names(self, name: str | None = None) -> list[str]:
        """The names of all sources and receivers, or this one if it is among them."""
        return [self.endpoints(name)[0].name] if name else list(dict.fromkeys([*self.sources, *self.receivers]))

    def routes_of(self, source: str, name: str) -> list[Route]:
        """The routes that carry one class from one source."""
        return [route for route in self.routes if route.source.name == source and name in route.classes]

    @property
    def nodes(self) -> list[str]:
        ends: list[Source | Receiver] = [*self.sources.values(), *self.receivers.values()]
        return list(dict.fromkeys(end.node for end in ends))

    def at(self, node: str | None = None) -> "Topology":
        """The part that one node runs: its own sources and receivers, their routes, and a data folder of its own.

        With no bus all nodes run as one. Otherwise the name may be left out if $RESTANTE_NODE or the topology has one.
        """
        if self.node and node in (None, self.node):
            return self
        if not self.bus:
            if node is not None:
                raise TopologyError(f"{self.name!r} has no bus, so it runs whole; add bus= or leave the node out.")
            return self
        whole, nodes = self.whole, self.whole.nodes
        node = node or os.environ.get("RESTANTE_NODE") or (nodes[0] if len(nodes) == 1 else None)
        if node is None:
            raise TopologyError(f"{self.name!r} has several nodes; name one with --node. {choices('', nodes)}")
        if node not in nodes:
            raise TopologyError(f"{brief(node)} is no node of {self.name!r}. {choices(node, nodes)}")
        part = copy.copy(whole)
        part.node, part.data_dir = node, whole.data_dir / node
        part.sources = {name: source for name, source in whole.sources.items() if source.node == node}
        part.receivers = {name: receiver for name, receiver in whole.receivers.items() if receiver.node == node}
        part.routes = [route for route in whole.routes if node in (route.source.node, route.receiver.node)]
        return part
