"""Counts messages by receiver, class and state, from the stores alone, so the cluster may be running or not."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from restante.runtime.folder import Folder
from restante.runtime.planning import Layout
from restante.runtime.rules.commands import HALT_ADVICE
from restante.runtime.rules.ledger import Summary
from restante.runtime.rules.lifecycle import VISIBLE, WORDS
from restante.runtime.rules.pool import DEFERRAL, FORMATION, PROCESSING, RECEIVING, ROUTING, SENDING
from restante.runtime.slot import Slot
from restante.runtime.store import local_pool, node
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.node import FeedState
from restante.topology.app import Topology

Counts = dict[str, Counter[str]]  # by class, then state


def _counts() -> Counts:
    return defaultdict(Counter)


def _totals(classes: Counts, states: tuple[str, ...]) -> dict[str, int]:
    return {state: sum(counts[state] for counts in classes.values()) for state in states}


@dataclass
class SourceStatus:
    classes: Counts = field(default_factory=_counts)
    feeds: dict[str, FeedState] = field(default_factory=dict)
    STATES = ("registered", "retrying", "failed", "unrouted", "duplicate")


@dataclass
class ReceiverStatus:
    classes: Counts = field(default_factory=_counts)
    summary: Summary = field(default_factory=Summary)
    ages: dict[str, float] = field(default_factory=dict)  # by class: seconds since its oldest unsettled was accepted
    is_moving: bool = False  # it has work that needs no new message and no parent's timer


@dataclass
class Status:
    sources: dict[str, SourceStatus]
    receivers: dict[str, ReceiverStatus]
    is_upstream_moving: bool
    problems: list[str]
    is_running: bool = False
    depths: Counter[tuple[str, str]] = field(default_factory=Counter)  # messages that wait for a stage, by class

    def total(self, *states: str) -> int:
        """Over all receivers and sources."""
        ends: list[SourceStatus | ReceiverStatus] = [*self.sources.values(), *self.receivers.values()]
        return sum(counts[state] for end in ends for counts in end.classes.values() for state in states)

    @property
    def unsettled(self) -> int:
        return self.total("registered", "unrouted", "queued", "waiting", "retrying", "failed")

    def counts(self, receiver: str) -> dict[str, int]:
        """One receiver's messages by state."""
        return _totals(self.receivers[receiver].classes, VISIBLE)

    def as_json(self) -> dict[str, Any]:
        return {
            "receivers": {name: self.counts(name) for name in self.receivers},
            "classes": {
                name: {kind: {state: counts[state] for state in VISIBLE} for kind, counts in receiver.classes.items()}
                for name, receiver in self.receivers.items()
            },
            "sources": {name: _totals(source.classes, source.STATES) for name, source in self.sources.items()},
            "oldest_seconds": {name: max(end.ages.values(), default=None) for name, end in self.receivers.items()},
            "paused": {
                name: [kind or "*" for kind in end.summary.paused]
                for name, end in self.receivers.items()
                if end.summary.paused
            },
            "running": self.is_running,
            "problems": self.problems,
        }


class StatusReader:
    def __init__(self, app: Topology) -> None:
        self._app = app
        self._layout = Layout(app)
        self._folder = Folder(app.data_dir)
        self._files: dict[Any, LmdbFile] = {}

    def read(self) -> Status:
        """Messages only move downstream, so reading in that order misses none. One may be seen twice as it moves."""
        status = Status(
            defaultdict(SourceStatus, {name: SourceStatus() for name in self._app.sources}),
            defaultdict(ReceiverStatus, {name: ReceiverStatus() for name in self._app.receivers}),
            False,
            [],
        )
        queues: dict[Any, int] = {}
        if self._folder.node.exists():
            store = self._files["node"] = self._files.get("node") or node.open_node(self._folder)
            with store.read() as txn:
                queues = node.QUEUES.totals(txn)
                self._read_node(txn, status)
        for (receiver, _, name), count in queues.items():
            status.receivers[receiver].classes[name]["queued"] += count
            status.is_upstream_moving |= receiver in self._app.receivers
            status.depths[RECEIVING, name] += count
        for path in self._folder.pools():
            pool = self._files[path] = self._files.get(path) or local_pool.open_pool(path)
            with pool.read() as txn:
                if name := local_pool.META.get(txn, "receiver"):
                    self._read_pool(txn, name, status)
        status.sources, status.receivers = dict(status.sources), dict(status.receivers)
        return status

    def inspect(self) -> Status:
        """`read`, and what costs more to find out: ages, and whether the processes are up and well."""
        status = self.read()
        status.is_running = self._folder.is_running()
        for worker in self._layout.workers if status.is_running else ():
            if text := Slot(self._folder.slot(worker)).trouble[1]:
                status.problems.append(f"{worker}: {text}")
        now = time.time()
        for receiver, name, number in self._oldest():
            ages = status.receivers[receiver].ages
            ages[name] = max(ages.get(name, 0.0), now - number / 1e9)
        return status

    def _oldest(self) -> Iterator[tuple[str, str, int]]:
        """The first number in each place where a receiver's messages of a class can be."""
        for key, file in self._files.items():
            with file.read() as txn:
                if key == "node":
                    for table in (node.OUTBOX, node.BUS):
                        for lane in table.totals(txn):
                            number = next(table.entries(txn, lane)).number
                            yield from (
                                (route.receiver.name, lane[1], number) for route in self._layout.routes.get(lane, ())
                            )
                    for queue in node.QUEUES.totals(txn):
                        yield queue[0], queue[2], next(node.QUEUES.entries(txn, queue)).number
                elif receiver := local_pool.META.get(txn, "receiver"):
                    for table in (local_pool.ARRIVALS, local_pool.ADMITTED):
                        for lane in table.totals(txn):
                            yield receiver, lane[1], next(table.entries(txn, lane)).value[2]

    def _read_node(self, txn: Txn, status: Status) -> None:
        for (source, name, _, failures), count in node.REGISTERED.totals(txn).items():
            status.sources[source].classes[name]["retrying" if failures else "registered"] += count
            status.depths[FORMATION, name] += count
            status.is_upstream_moving |= source in self._app.sources and name in self._app.sources[source].formed
        for (source, name, _), _ in node.UNFORMED.items(txn):
            status.sources[source].classes[name]["failed"] += 1
        for (source, name), count in node.DUPLICATES.items(txn):
            status.sources[source].classes[name]["duplicate"] += count
        for (source, feed), state in node.FEEDS.items(txn):
            status.sources[source].feeds[feed] = FeedState(*state)
            if state[2] and source in self._app.sources and feed in self._app.sources[source].feed_names:
                status.problems.append(f"Feed {feed!r} of {source!r} is failing: {FeedState(*state).error}")
        for stage, table in ((SENDING, node.OUTBOX), (ROUTING, node.BUS)):
            for (source, name), count in table.totals(txn).items():
                status.depths[stage, name] += count
                for route in (routes := self._layout.routes.get((source, name), ())):
                    status.receivers[route.receiver.name].classes[name]["queued"] += count
                    status.is_upstream_moving = True
                if not routes:
                    status.sources[source].classes[name]["unrouted"] += count
                    status.problems.append(
                        f"{count:,} {name} of {source!r} have no route; they are kept until one is added."
                    )

    def _read_pool(self, txn: Txn, name: str, status: Status) -> None:
        receiver = status.receivers[name]
        receiver.summary = summary = local_pool.read_summary(txn)
        for kind, counts in summary.counts.items():
            for word, count in zip(WORDS, counts):
                receiver.classes[kind][word] += count
                status.depths[PROCESSING if word == "queued" else DEFERRAL, kind] += count * (
                    word in ("queued", "waiting")
                )
        for (_, kind), count in local_pool.ARRIVALS.totals(txn).items():
            receiver.classes[kind]["queued"] += count
            status.depths[PROCESSING, kind] += count
        for kind, count in local_pool.DUPLICATES.items(txn):
            receiver.classes[kind]["duplicate"] += count
        routed = {kind for route in self._app.routes if route.receiver.name == name for kind in route.classes}
        if name in self._app.receivers:
            unseen = local_pool.META.get(txn, "place", 0) != summary.seen_place
            receiver.is_moving = summary.busy or unseen
        for kind, counts_ in receiver.classes.items():
            if kind not in routed and (held := sum(counts_[state] for state in ("queued", "waiting", "retrying"))):
                status.problems.append(f"{held:,} {kind} are kept for {name!r}, which has no route for them any more.")
        if summary.halt:
            status.problems.append(f"Receiver {name!r} is halted. {summary.halt} {HALT_ADVICE}")
        if summary.outage:
            status.problems.append(f"Receiver {name!r} is waiting for its target: {summary.outage}")
