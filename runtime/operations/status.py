"""Counts messages by receiver, class and state, from the stores alone, so the cluster may be running or not."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from restante.runtime.ledger import transitions
from restante.runtime.ledger.commands import HALT_ADVICE
from restante.runtime.ledger.summary import Summary
from restante.runtime.ledger.transitions import VISIBLE, State
from restante.runtime.operations.calendars import CalendarStatus, calendar_statuses
from restante.runtime.operations.copies import CopyStatus, copy_status
from restante.runtime.operations.schedule_status import ScheduleStatus, schedule_statuses
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import (
    DEFERRAL,
    FORMATION,
    PROCESSING,
    RECEIVING,
    ROUTING,
    SENDING,
    SUPERVISOR,
    Worker,
)
from restante.runtime.stages.link.protocol import SILENT_SECONDS
from restante.runtime.store import local_pool, node, opening, registered_keys
from restante.runtime.store.damage import DamagedStore, naming_damage
from restante.runtime.store.folder import Folder
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.local_pool import Arrived
from restante.runtime.store.node import FeedState
from restante.topology.app import Topology
from restante.topology.calendars import CALENDAR_FEED
from restante.topology.sources import TABLES_FEED

Counts = dict[str, Counter[str]]  # by class, then state
UNSETTLED = ("queued", "waiting", "retrying", "failed")
FOLLOW_UPS = "(follow-ups)"  # stands for their classes, which are not known until they are in the outbox
WATCHDOG = Worker("watchdog", "", 0)  # names its heartbeat
_RESTART = "See the log, or restart the cluster; nothing accepted is lost."
_OVERDUE_SECONDS = 60.0
_STAGE_OF = {"queued": PROCESSING, "waiting": DEFERRAL}
_PRUNE = "Put the route back, or discard them with `restante prune APP`."
_MOVED = (
    "has moved to another node. Put it back here until they are applied, "
    "or discard them with `restante prune APP` and resend them."
)


def _counts() -> Counts:
    return defaultdict(Counter)


def _totals(classes: Counts, states: tuple[str, ...]) -> dict[str, int]:
    return {state: sum(counts[state] for counts in classes.values()) for state in states}


@dataclass
class SourceStatus:
    classes: Counts = field(default_factory=_counts)
    feeds: dict[str, FeedState] = field(default_factory=dict)
    STATES = ("registered", "retrying", "failed", "unrouted", "duplicate", "superseded", "discarded")


@dataclass
class ReceiverStatus:
    classes: Counts = field(default_factory=_counts)
    summary: Summary = field(default_factory=Summary)
    ages: dict[str, float] = field(default_factory=dict)  # by class: seconds since its oldest unsettled was accepted
    left_behind: dict[str, int] = field(default_factory=dict)  # by class: unsettled here, though it runs elsewhere
    is_moving: bool = False  # it has work that needs no new message and no parent's timer


@dataclass
class PeerStatus:
    heard_at: float | None = None
    outgoing: int = 0  # messages that it has yet to confirm
    incoming: int = 0  # that it last said it had for this node
    lag_seconds: float = 0.0  # the age of the oldest outgoing one


@dataclass
class Status:
    sources: dict[str, SourceStatus]
    receivers: dict[str, ReceiverStatus]
    is_upstream_moving: bool
    problems: list[str]
    is_running: bool = False
    depths: Counter[tuple[str, str]] = field(default_factory=Counter)  # messages that wait for a stage, by class
    peers: dict[str, PeerStatus] = field(default_factory=dict)  # other nodes
    damage: list[DamagedStore] = field(default_factory=list)  # each is among the problems too
    copies: dict[str, CopyStatus] = field(default_factory=dict)  # by source, for those with tables
    schedules: list[ScheduleStatus] = field(default_factory=list)
    calendars: list[CalendarStatus] = field(default_factory=list, compare=False)  # they change with the clock alone

    def note_damage(self, error: DamagedStore) -> None:
        if all(known.path != error.path for known in self.damage):
            self.damage.append(error)
            self.problems.append(str(error))

    def total(self, *states: str) -> int:
        """Over all receivers and sources."""
        ends: list[SourceStatus | ReceiverStatus] = [*self.sources.values(), *self.receivers.values()]
        return sum(counts[state] for end in ends for counts in end.classes.values() for state in states)

    @property
    def unsettled(self) -> int:
        return self.total("registered", "unrouted", *UNSETTLED)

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
            "sources": {
                name: _totals(each.classes, (*each.STATES, "scheduled")) for name, each in self.sources.items()
            },
            "oldest_seconds": {name: max(end.ages.values(), default=None) for name, end in self.receivers.items()},
            "paused": {
                name: [kind or "*" for kind in end.summary.paused]
                for name, end in self.receivers.items()
                if end.summary.paused
            },
            "nodes": {name: vars(peer) for name, peer in self.peers.items()},
            "copies": {name: copy.as_json() for name, copy in self.copies.items()},
            "scheduled": [each.as_json() for each in self.schedules],
            "calendars": [each.as_json() for each in self.calendars],
            "running": self.is_running,
            "problems": self.problems,
        }


def receiver_problems(name: str, summary: Summary) -> Iterator[str]:
    if summary.halt:
        yield f"Receiver {name!r} is halted. {summary.halt} {HALT_ADVICE}"
    if summary.outage:
        yield f"Receiver {name!r} is waiting for its target: {summary.outage}"


def _note_unrouted(status: Status, source: str, name: str, count: int, kind: str = "") -> None:
    status.sources[source].classes[name]["unrouted"] += count
    status.problems.append(f"{count:,} {kind}{name} of {source!r} are kept, with no route. {_PRUNE}")


@contextmanager
def _noting_damage(status: Status, file: LmdbFile) -> Iterator[None]:
    try:
        with naming_damage(file.path):
            yield
    except DamagedStore as error:
        status.note_damage(error)


class StatusReader:
    def __init__(self, app: Topology, clock: Callable[[], float] = time.time) -> None:
        self._app = app
        self._clock = clock
        self._layout = Layout(app)
        self._folder = Folder(app.data_dir)
        self._files: dict[Any, LmdbFile] = {}

    def read(self) -> Status:
        """Reading downstream misses no message but a follow-up as it leaves its pool. One may be seen twice."""
        status = self._read()
        if status.damage:
            raise status.damage[0]
        return status

    def _read(self) -> Status:
        status = Status(
            defaultdict(SourceStatus, {name: SourceStatus() for name in self._app.sources}),
            defaultdict(ReceiverStatus, {name: ReceiverStatus() for name in self._app.receivers}),
            False,
            [],
            peers={name: PeerStatus() for name in self._layout.other_nodes},
        )
        if self._folder.node.exists():
            store = self._files["node"] = self._files.get("node") or opening.open_node(self._folder)
            with _noting_damage(status, store), store.read() as txn:
                self._read_node(txn, status)
                self._read_queues(txn, status)
                self._read_schedules(txn, status)
        pools = {path: opening.open_pool(path) for path in self._folder.pools()}  # a prune may have removed some
        self._files = {key: file for key, file in self._files.items() if key == "node"} | pools
        for pool in pools.values():
            with _noting_damage(status, pool), pool.read() as txn:
                if name := local_pool.META.get(txn, "receiver"):
                    self._read_pool(txn, name, status)
        for name, kind, held in self.stranded(status):
            why = f"has no route for them. {_PRUNE}" if kind not in status.receivers[name].left_behind else _MOVED
            status.problems.append(f"{held:,} {kind} are kept for {name!r}, which {why}")
        status.sources, status.receivers = dict(status.sources), dict(status.receivers)
        return status

    def _read_queues(self, txn: Txn, status: Status) -> None:
        for (receiver, source, name), count in node.QUEUES.totals(txn).items():
            if receiver in self._layout.remote and not self._layout.is_carried((receiver, source, name)):
                _note_unrouted(status, source, name, count)
                continue
            status.receivers[receiver].classes[name]["queued"] += count
            status.is_upstream_moving |= receiver in self._app.receivers or receiver in self._layout.remote
            if receiver in self._layout.remote:
                status.peers[self._layout.remote[receiver]].outgoing += count
            status.depths[RECEIVING, name] += count

    def _read_schedules(self, txn: Txn, status: Status) -> None:
        now = self._clock()
        status.schedules = schedule_statuses(txn, self._layout)
        for each in status.schedules:
            if each.is_routed:
                status.sources[each.source].classes[each.name]["scheduled"] += each.scheduled
                status.is_upstream_moving |= each.overdue(now) is not None
            elif each.scheduled:
                _note_unrouted(status, each.source, each.name, each.scheduled, "scheduled ")
        status.calendars = calendar_statuses(txn, self._app, now)
        status.problems += [each.problem for each in status.calendars if each.problem]

    def stranded(self, status: Status) -> Iterator[tuple[str, str, int]]:
        """Each receiver and class that has unsettled messages and no route here any more, and how many."""
        for name, receiver in status.receivers.items():
            for kind, counts in receiver.classes.items():
                if kind in receiver.left_behind:
                    yield name, kind, receiver.left_behind[kind]
                elif not self._layout.sources_of(name, kind) and (held := sum(counts[state] for state in UNSETTLED)):
                    yield name, kind, held

    def inspect(self) -> Status:
        """`read`, and what costs more to find out: ages, and whether the processes are up and well.

        A damaged file is one of the problems, and the others are still counted.
        """
        status = self._read()
        status.is_running = self._folder.is_running()
        report_stores = [
            opening.open_report_store(path)
            for path in map(self._folder.report_store, self._app.receivers)
            if path.exists()
        ]
        status.problems += filter(
            None, (file.write_lock.blockage() for file in [*self._files.values(), *report_stores])
        )
        if status.is_running:
            status.problems += self._worker_problems()
        now = self._clock()
        for receiver, name, accepted_at in self._oldest(status):
            ages = status.receivers.setdefault(receiver, ReceiverStatus()).ages
            ages[name] = max(ages.get(name, 0.0), now - accepted_at)
            if peer := status.peers.get(self._layout.remote.get(receiver, "")):
                peer.lag_seconds = max(peer.lag_seconds, ages[name])
        for each in status.schedules if not status.is_running else ():  # otherwise the watchdog looks at them
            if (each.overdue(now) or 0) > _OVERDUE_SECONDS:
                status.problems.append(
                    f"Scheduled {each.name} of {each.source!r} are overdue, since the cluster is not running."
                )
        for name, peer in status.peers.items():
            if status.is_running and peer.incoming and now - (peer.heard_at or 0) > 3 * SILENT_SECONDS:
                status.problems.append(
                    f"Node {name!r} has fallen silent, with {peer.incoming:,} messages for this one."
                )
        status.copies = dict(self._copies(status, now))
        return status

    def _copies(self, status: Status, now: float) -> Iterator[tuple[str, CopyStatus]]:
        for name, source in self._app.sources.items():
            if source.tables and (feed := status.sources[name].feeds.get(TABLES_FEED)) and feed.copy:
                own, ends = status.sources[name].classes, list(status.receivers.values())
                counts = [
                    each[kind]
                    for each in (own, *(end.classes for end in ends))
                    for kind in source.tables
                    if kind in each
                ]
                # The age of a message that is set aside says nothing of the others.
                ages = [
                    end.ages[kind]
                    for end in ends
                    for kind in source.tables.keys() & end.ages.keys()
                    if end.classes[kind]["queued"] == sum(end.classes[kind][state] for state in UNSETTLED)
                ]
                drifted = bool(source.problems)
                yield name, copy_status(feed, counts, ages, now, is_running=status.is_running, has_drifted=drifted)

    def _worker_problems(self) -> Iterator[str]:
        for worker in self._layout.workers:
            if text := Heartbeat(self._folder.heartbeat(worker)).problem.text:
                yield f"{worker}: {text}"
        watchdog = Heartbeat(self._folder.heartbeat(WATCHDOG))
        if stalls := watchdog.problem.text.splitlines():
            yield from stalls[:-1]
            yield f"{stalls[-1]} {_RESTART}"
        supervisor = Heartbeat(self._folder.heartbeat(SUPERVISOR))
        if watchdog.is_overdue and supervisor.pid and not supervisor.is_overdue:  # else both are an earlier run's
            yield f"The launcher, process {watchdog.pid}, has not looked for stalls for a minute. Is it suspended?"

    def _oldest(self, status: Status) -> Iterator[tuple[str, str, float]]:
        """When the first was accepted, in each table where a receiver's messages of a class can be.

        The age of a scheduled message counts from its due time.
        """
        for own in status.schedules:
            if own.next_due is not None and own.overdue(self._clock()) is not None:
                for route in self._layout.routes[own.source, own.name]:
                    yield route.receiver.name, own.name, own.next_due
        for key, file in self._files.items():
            with _noting_damage(status, file), file.read() as txn:
                if key == "node":
                    for each in node.backlogs(txn, self._layout.routes):
                        (first,) = islice(each.entries, 1)
                        yield each.receiver, each.name, first.number / 1e9
                elif receiver := local_pool.META.get(txn, "receiver"):
                    for table in (local_pool.ARRIVALS, local_pool.ADMITTED):
                        for source, name in table.totals(txn):
                            yield receiver, name, Arrived(*table.head(txn, (source, name)).value).accepted_at

    def _read_node(self, txn: Txn, status: Status) -> None:
        formless = Counter[tuple[str, str]]()
        for lane, count in registered_keys.lanes(txn).items():
            if self._layout.is_formed(lane):
                status.sources[lane.source].classes[lane.name]["retrying" if lane.failures else "registered"] += count
                status.depths[FORMATION, lane.name] += count
                status.is_upstream_moving = True
            else:
                formless[lane.source, lane.name] += count
        for (source, name), count in formless.items():
            status.sources[source].classes[name]["unrouted"] += count
            way_out = "Put it back, or discard them with `restante prune APP`."
            status.problems.append(f"{count:,} keys of {name} at {source!r} are kept, with no former. {way_out}")
        for (source, name), count in Counter(address[:2] for address in node.UNFORMED.keys(txn)).items():
            status.sources[source].classes[name]["failed"] += count
        for (source, name), count in node.DUPLICATES.items(txn):
            status.sources[source].classes[name]["duplicate"] += count
        for (source, name, state), count in node.SETTLED.items(txn):
            if state != "applied":
                status.sources[source].classes[name][state] += count
            for route in self._layout.routes.get((source, name), ()) if state == "applied" else ():
                status.receivers[route.receiver.name].classes[name][state] += count
        for (source, feed), record in node.FEEDS.items(txn):
            status.sources[source].feeds[feed] = state = FeedState(*record)
            is_declared = source in self._app.sources and feed in self._app.sources[source].feed_names
            if is_declared and not feed.startswith(CALENDAR_FEED):
                status.problems += [f"Feed {feed!r} of {source!r} is failing: {state.error}"] * bool(state.failures)
                status.problems += state.problems
        status.problems += [text for source in self._app.sources.values() for text in source.problems]
        for name, record in node.PEERS.items(txn):
            if peer := status.peers.get(name):
                heard = node.Peer(*record)
                peer.heard_at, peer.incoming = heard.heard_at, sum(heard.backlog.values())
        for stage, table in ((SENDING, node.OUTBOX), (ROUTING, node.BUS)):
            for (source, name), count in table.totals(txn).items():
                status.depths[stage, name] += count
                for route in (routes := self._layout.routes.get((source, name), ())):
                    status.receivers[route.receiver.name].classes[name]["queued"] += count
                    status.is_upstream_moving = True
                if not routes:
                    _note_unrouted(status, source, name, count)

    def _read_pool(self, txn: Txn, name: str, status: Status) -> None:
        receiver = status.receivers[name]
        receiver.summary = summary = local_pool.read_summary(txn)
        for kind, counts in summary.counts.items():
            for state, count in zip(State, counts):
                word = state.word
                if count < 0:
                    raise ValueError(f"{count} {kind} are {word}")
                receiver.classes[kind][word] += count
                if word in _STAGE_OF:
                    status.depths[_STAGE_OF[word], kind] += count
        for (source, kind), count in local_pool.ARRIVALS.totals(txn).items():
            revision = Arrived(*local_pool.ARRIVALS.head(txn, (source, kind)).value).revision
            is_too_new = kind in self._app.classes and revision > self._app.classes[kind].revision
            receiver.classes[kind]["waiting" if is_too_new else "queued"] += count
            status.depths[PROCESSING, kind] += count
            if is_too_new:
                status.problems.append(
                    f"{count:,} {kind} wait at {name!r} for code that knows revision {revision}; deploy it there."
                )
        if follow_ups := sum(local_pool.FOLLOW_UPS.totals(txn).values()):
            status.sources[name].classes[FOLLOW_UPS]["registered"] += follow_ups
            if name in self._app.sources and self._app.sources[name].has_follow_ups:
                status.is_upstream_moving = True
            else:
                status.problems.append(f"{follow_ups:,} follow-ups of {name!r} are kept until a route leads from it.")
        for kind, count in local_pool.DUPLICATES.items(txn):
            receiver.classes[kind]["duplicate"] += count
        if name not in self._app.receivers and name in self._app.whole.receivers:
            held = Counter({kind: summary.count(kind, *transitions.UNSETTLED) for kind in summary.counts})
            for (_, kind), count in local_pool.ARRIVALS.totals(txn).items():
                held[kind] += count
            receiver.left_behind = dict(+held)
        if name in self._app.receivers:
            unseen = local_pool.newest_id(txn) != summary.seen_id
            receiver.is_moving = summary.busy or unseen
        status.problems += receiver_problems(name, summary)
