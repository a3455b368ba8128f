"""Derives from a topology what the stages run by: pools, ranks and each receiver's plan."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import pairwise

from restante.runtime.messages.frames import MAX_MESSAGES
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.plan import CallPlan, ClassPlan, Plan, WaitBudget
from restante.runtime.scheduling.pool import (
    DEFERRAL,
    FORMATION,
    LINK,
    PROCESSING,
    RECEIVING,
    ROUTING,
    SENDING,
    SHARDS,
    KeyLane,
    Pool,
    Worker,
)
from restante.topology.app import Route, Topology
from restante.topology.lineage import Lineage
from restante.topology.policies import Delivery
from restante.topology.receivers import Receiver
from restante.topology.sources import OUTBOX_FEED, TABLES_FEED

KEY_LOG_BYTES = 32 * 2**20  # folding so much holds a receiver up for some seconds, once, when a filter is added
_HANDOVERS = [
    *pairwise([FORMATION, SENDING, ROUTING, RECEIVING, DEFERRAL, PROCESSING, DEFERRAL]),
    *pairwise([ROUTING, LINK, DEFERRAL, FORMATION]),
    *pairwise([DEFERRAL, RECEIVING, FORMATION]),  # requests for parents
    *pairwise([DEFERRAL, LINK, FORMATION]),
]


class Layout:
    def __init__(self, app: Topology) -> None:
        self.app = app
        self.lineage = Lineage(app)
        self._plans: dict[str, Plan] = {}
        self.sending = Pool(SENDING, "", app.sending)
        self.routing = Pool(ROUTING, "", app.routing)
        self.receiving = Pool(RECEIVING, "", app.receiving)
        ends = [end for route in app.routes for end in (route.source, route.receiver)]
        self.other_nodes = sorted({end.node for end in ends} - {app.node}) if app.node else []
        self.remote = {
            route.receiver.name: route.receiver.node for route in app.routes if route.receiver.node in self.other_nodes
        }
        self.link = Pool(LINK, "", int(bool(self.other_nodes)))

    def taker(self, receiver: str) -> Worker:
        """The worker that empties a receiver's queue."""
        return (self.link if receiver in self.remote else self.receiving).worker_for(receiver)

    @cached_property
    def _sources(self) -> dict[tuple[str, str], list[str]]:
        sources: dict[tuple[str, str], list[str]] = {}
        for (source, name), routes in self.routes.items():
            for route in routes:
                sources.setdefault((route.receiver.name, name), []).append(source)
        return sources

    def sources_of(self, receiver: str, name: str) -> list[str]:
        """Those from which a route brings a class to a receiver."""
        return self._sources.get((receiver, name), [])

    def nodes_of(self, name: str) -> list[str]:
        """The other nodes that a class goes to."""
        receivers = (route.receiver.name for route in self.app.routes if name in route.classes)
        return sorted({self.remote[receiver] for receiver in receivers if receiver in self.remote})

    def is_carried(self, queue: tuple[str, str, str]) -> bool:
        """Whether a queue has a way on. Another node takes only what a route brings."""
        receiver, source, name = queue
        sources = self.sources_of(receiver, name)
        return source in sources if receiver in self.remote else bool(sources)

    def is_supplied(self, queue: tuple[str, str, str]) -> bool:
        """Whether a receiver can ask a source for objects of a class."""
        receiver, source, name = queue
        if source not in self.sources_of(receiver, name):
            return False
        declared = self.app.whole.sources[source]
        return name in declared.formers or (name in declared.tables and not declared.tables[name].is_keyless)

    def asking(self, sources: Collection[str]) -> list[str]:
        """This node's receivers that can ask any of these sources for something."""
        queues = ((receiver, source, name) for (receiver, name), own in self._sources.items() for source in own)
        found = (queue[0] for queue in queues if queue[1] in sources and self.is_supplied(queue))
        return [receiver for receiver in dict.fromkeys(found) if receiver in self.app.receivers]

    def formation(self, source: str) -> Pool:
        declared = self.app.sources[source]
        has_work = declared.formers or declared.feed_names or declared.has_follow_ups
        return Pool(FORMATION, source, declared.workers if has_work else 0)

    def is_formed(self, lane: KeyLane) -> bool:
        """Whether registered keys have a way on."""
        return lane.source in self.app.sources and lane.name in self.app.sources[lane.source].formed

    def former(self, lane: KeyLane) -> Worker:
        """An old read must never overtake a newer change. So a table's rows are read by the worker that follows it,
        and those of a resend by the worker that empties the SQL outbox."""
        declared, shard = self.app.sources[lane.source], lane.shard % SHARDS
        if lane.name in declared.tables:
            shard = declared.feed_names.index(TABLES_FEED)
        elif lane.only and OUTBOX_FEED in declared.feed_names:
            shard = declared.feed_names.index(OUTBOX_FEED)
        return self.formation(lane.source).worker_for(shard)

    def processing(self, receiver: str) -> Pool:
        return Pool(PROCESSING, receiver, self.app.receivers[receiver].workers)

    @staticmethod
    def deferral(receiver: str) -> Worker:
        return Worker(DEFERRAL, receiver, 0)

    @cached_property
    def workers(self) -> list[Worker]:
        """In the order in which a message meets them."""
        pools = [*map(self.formation, self.app.sources), self.sending, self.routing, self.link, self.receiving]
        workers = [worker for pool in pools for worker in pool.workers]
        for receiver in self.app.receivers:
            workers += [self.deferral(receiver), *self.processing(receiver).workers]
        return workers

    def followers(self, worker: Worker) -> list[Worker]:
        """The workers that this one may leave work for."""
        stages = {after for before, after in _HANDOVERS if before == worker.stage}
        return [
            other
            for other in self.workers
            if other.stage in stages and (other.owner == worker.owner or "" in (other.owner, worker.owner))
        ]

    @cached_property
    def routes(self) -> dict[tuple[str, str], list[Route]]:
        """By source and class."""
        routes: dict[tuple[str, str], list[Route]] = {}
        for route in self.app.routes:
            for name in route.classes:
                routes.setdefault((route.source.name, name), []).append(route)
        return routes

    def _priorities(self, receiver: Receiver | None) -> dict[str, int]:
        """Each class's highest priority on the routes to a receiver, or to any."""
        levels: dict[str, int] = {}
        for route in self.app.routes:
            if receiver in (None, route.receiver):
                for name in route.classes:
                    levels[name] = max(levels.get(name, 0), route.priority.get(name, self.app.classes[name].priority))
        return levels

    @cached_property
    def _upstream(self) -> dict[str, Rank]:
        levels = self.lineage.inherited(self._priorities(None))
        return {name: (level, -self.lineage.depth(name)) for name, level in levels.items()}

    def rank(self, name: str) -> Rank:
        """Before the receiver, where single objects are not looked at, a class is as urgent as its descendants."""
        return self._upstream.get(name, (0, 0))

    def plan(self, receiver: Receiver) -> Plan:
        if receiver.name not in self._plans:
            levels = self._priorities(receiver)
            classes = {name: self._class_plan(receiver, name, levels) for name in levels}
            shares = [receiver.calls_at_once(worker) for worker in range(receiver.workers)]
            self._plans[receiver.name] = Plan(receiver.workers, classes, shares, receiver.rate)
        return self._plans[receiver.name]

    def _skips_freely(self, receiver: Receiver, name: str, routed: Collection[str]) -> bool:
        return all(other in receiver.tables for other in {name, *self.lineage.ancestors(name)} if other in routed)

    def _holds_parents(self, receiver: Receiver, name: str, routed: Collection[str]) -> bool:
        """Among tables alone, the target's rows tell who still refers to a parent, and the ledger need not."""
        parents = [up for up in self.lineage.parents[name] if up in routed]
        are_deleted = any(up in receiver.tables or (up, "delete") in receiver.handlers for up in parents)
        return are_deleted and not self._skips_freely(receiver, name, routed)

    def _class_plan(self, receiver: Receiver, name: str, levels: dict[str, int]) -> ClassPlan:
        declared, lineage = self.app.classes[name], self.lineage
        is_table, handler = name in receiver.tables, receiver.handlers.get((name, "put"))
        policies = [receiver.policy_for(name, on) for on in ("put", "delete")]
        children = [child for child in lineage.children(name) if child in levels]
        holds_parents = self._holds_parents(receiver, name, levels)
        by_handler = [up for up in lineage.parents[name] if up in levels and (up, "delete") in receiver.handlers]
        skips_freely = self._skips_freely(receiver, name, levels)
        has_lists = any(declared.fields[link.fields[0]].is_collection for link in declared.links)
        is_in_columns = is_table and not (declared.find_parents or has_lists)  # where a worker can look its parents up
        deleted_parents = () if is_in_columns or declared.once else tuple(sorted(by_handler))
        # Only a second message of an object needs its parents, and a foreign key guards those that are rows.
        needs_parents = holds_parents and (
            is_table or (name, "delete") in receiver.handlers or bool(by_handler and not declared.once)
        )
        keeps_keys = self.app.retention is None
        is_asked_about = bool(receiver.handlers) and keeps_keys  # by `why` and by MissingParent
        routes = [route for route in self.app.routes if route.receiver is receiver and name in route.classes]
        is_filtered = any(route.where for route in routes)
        has_rivals = is_table and any(route.where != routes[0].where for route in routes)
        latest_wins = is_table or declared.latest_wins
        # Such a call commits on its own, or a crash would undo calls that were acknowledged before it.
        commits_alone = receiver.database and any(policy.delivery is Delivery.AT_MOST_ONCE for policy in policies)
        handlers = [receiver.handlers.get((name, on)) for on in ("put", "delete")]
        # A transaction that is run again as a whole would take an object back to its first version there.
        may_rewind = receiver.database and policies[0].delivery is Delivery.AT_LEAST_ONCE
        largest, seconds = _batch_limits(receiver.workers, is_table, levels[name] < max(levels.values()))
        put, delete = (
            CallPlan(
                in_bulk=is_table or bool(each and each.batch),
                is_concurrent=bool(each and each.is_concurrent),
                wait_budget=WaitBudget(policy.defer.attempts, policy.defer.pauses, policy.defer.ask),
            )
            for each, policy in zip(handlers, policies)
        )
        suppliers = [each.source for each in routes if self.is_supplied((receiver.name, each.source.name, name))]
        return ClassPlan(
            priority=levels[name],
            revision=declared.revision,
            depth=lineage.depth(name),
            is_table=is_table,
            table=receiver.tables[name].table if is_table else "",
            is_transactional=bool(receiver.database) and policies[0].delivery is Delivery.EFFECTIVELY_ONCE,
            latest_wins=latest_wins,
            per_source=declared.scope == "source",
            cyclic=lineage.is_cyclic(name),
            ancestors=tuple(sorted(levels.keys() & lineage.ancestors(name) - {name})),
            has_children=bool(children),
            remembered=bool(children) or needs_parents or (is_table and is_filtered) or is_asked_about,
            key_log_bytes=min(KEY_LOG_BYTES, self.app.max_bytes // 16) if is_table and keeps_keys else 0,
            findable=is_table or name in receiver.finders,
            holds_parents=holds_parents,
            recorded_parents=() if skips_freely else tuple(sorted(lineage.parents[name] & levels.keys())),
            deleted_parents=deleted_parents,
            has_found_parents=any(up in receiver.finders for up in deleted_parents),
            children_first=bool(handlers[1] and handlers[1].children_first),
            holding_children=tuple(child for child in children if self._holds_parents(receiver, child, levels)),
            guards_children=is_table and any(child not in receiver.tables for child in children),
            is_filtered=is_filtered,
            rivals=tuple(route.source.name for route in routes) if has_rivals else (),
            skips_freely=skips_freely,
            chains_versions=bool(handler and not (handler.batch or handler.is_concurrent or latest_wins or may_rewind)),
            largest_batch=1 if commits_alone and handler and not handler.batch else largest,
            batch_seconds=seconds,
            put=put,
            delete=delete,
            scale=declared.scale,
            suppliers=tuple(source.name for source in suppliers),
            has_former=any(name in source.formers for source in suppliers),
            is_once=declared.once,
            has_states=_are_read_from_tables(name, routes),
        )


def _are_read_from_tables(name: str, routes: Iterable[Route]) -> bool:
    return all(name in route.source.tables for route in routes)


def _batch_limits(workers: int, is_table: bool, is_outranked: bool) -> tuple[int, float]:
    """The most messages in a batch, and the seconds that it should take."""
    if is_outranked:  # an urgent message waits for it; among several workers one is free that much more often
        return MAX_MESSAGES // 2, 0.015 * min(workers, 4)
    if is_table:  # the fewer commits, the less often a page of an index is written again
        return MAX_MESSAGES * (2 if workers == 1 else 1), 0.25
    return MAX_MESSAGES, 0.03
