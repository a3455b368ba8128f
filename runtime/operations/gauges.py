"""The metrics that are read from the stores, so that they are right across restarts.

One worker of a node gives them to OpenTelemetry, and the launcher serves the same ones to Prometheus.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from restante.runtime.ledger.transitions import VISIBLE
from restante.runtime.operations.standstills import AWAY, HALTED, PAUSED, standstills
from restante.runtime.operations.status import UNSETTLED, Status, StatusReader
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

Readings = Iterator[tuple[float, dict[str, str]]]
_MESSAGES = "{message}"
_AT_SOURCES = ("registered", "retrying", "failed", "unrouted")


class Metric(NamedTuple):
    name: str
    unit: str
    description: str
    readings: Callable[[Status], Readings]
    is_counter: bool = False


def metrics_of(app: Topology) -> list[Metric]:
    layout, folder = Layout(app), Folder(app.data_dir)
    settled = partial(_by_state, [state for state in VISIBLE if state not in UNSETTLED])
    return [
        Metric("settled", _MESSAGES, "Ended, by state", settled, is_counter=True),
        Metric("unsettled", _MESSAGES, "Open, by state", partial(_by_state, UNSETTLED)),
        Metric("source.unsettled", _MESSAGES, "Open at a source, by state", _at_sources),
        Metric("stage.depth", _MESSAGES, "Waiting for each stage", partial(_depths, layout)),
        Metric("oldest.age", "s", "Of the oldest unsettled message", _ages),
        Metric("problems", "{problem}", "That status lists", lambda status: iter([(len(status.problems), {})])),
        Metric("receiver.stopped", "{receiver}", "Wholly or in part, by reason", _stopped),
        Metric("node.unconfirmed", _MESSAGES, "That another node has yet to take", _unconfirmed),
        Metric("copy.lag", "s", "Behind the tables", partial(_of_copies, "lag_seconds")),
        Metric("copy.retained", "By", "Of the log", partial(_of_copies, "retained_bytes")),
        Metric("copy.consistent", "{copy}", "A state that the source had", partial(_of_copies, "consistent")),
        Metric("scheduled", _MESSAGES, "Not sent yet", _scheduled),
        Metric("scheduled.ended", _MESSAGES, "By outcome", _ended, is_counter=True),
        Metric("calendar.overdue", "s", "Of the next occurrence", _overdue),
        Metric("restarts", "{restart}", "In this run", partial(_restarts, layout, folder), is_counter=True),
    ]


def observe(meter: "Meter", app: Topology) -> None:
    from opentelemetry.metrics import Observation  # only a cluster that exports metrics pays for the import

    reader = StatusReader(app)
    read = lru_cache(1)(lambda second: reader.inspect())  # once for all the instruments of a collection

    def observations(metric: Metric, options: Any) -> list[Observation]:
        return [
            Observation(value, {f"restante.{name}": text for name, text in labels.items()})
            for value, labels in metric.readings(read(round(time.monotonic(), 1)))
        ]

    for metric in metrics_of(app):
        create: Any = meter.create_observable_counter if metric.is_counter else meter.create_observable_gauge
        create(f"restante.{metric.name}", [partial(observations, metric)], metric.unit, metric.description)


def _by_state(states: Iterable[str], status: Status) -> Readings:
    for name, receiver in status.receivers.items():
        for kind, counts in receiver.classes.items():
            yield from ((counts[state], {"receiver": name, "class": kind, "state": state}) for state in states)


def _at_sources(status: Status) -> Readings:
    for name, source in status.sources.items():
        for kind, counts in source.classes.items():
            yield from ((counts[state], {"source": name, "class": kind, "state": state}) for state in _AT_SOURCES)


def _depths(layout: Layout, status: Status) -> Readings:
    for stage in dict.fromkeys(worker.stage for worker in layout.workers):
        yield from ((status.depths[stage, name], {"stage": stage, "class": name}) for name in layout.app.classes)


def _ages(status: Status) -> Readings:
    for name, receiver in status.receivers.items():
        yield from ((receiver.ages.get(kind, 0.0), {"receiver": name, "class": kind}) for kind in receiver.classes)


def _stopped(status: Status) -> Readings:
    for name, receiver in status.receivers.items():
        reasons = {each.finding.state for each in standstills(name, receiver)}
        yield from ((int(each in reasons), {"receiver": name, "reason": each}) for each in (HALTED, PAUSED, AWAY))


def _unconfirmed(status: Status) -> Readings:
    return ((peer.outgoing, {"node": name}) for name, peer in status.peers.items())


def _of_copies(field: str, status: Status) -> Readings:
    for name, copy in status.copies.items():
        if (value := getattr(copy, field)) is not None:
            yield +value, {"source": name}  # which makes a number of a bool


def _scheduled(status: Status) -> Readings:
    return ((each.scheduled, {"source": each.source, "class": each.name}) for each in status.schedules)


def _ended(status: Status) -> Readings:
    for each in status.schedules:
        for outcome, count in each.ended._asdict().items():
            yield count, {"source": each.source, "class": each.name, "outcome": outcome}


def _overdue(status: Status) -> Readings:
    for each in status.calendars:
        yield max(0.0, time.time() - each.due), {"source": each.source, "calendar": each.name}


def _restarts(layout: Layout, folder: Folder, status: Status) -> Readings:
    return ((max(0, Heartbeat(folder.heartbeat(each)).starts - 1), {"worker": str(each)}) for each in layout.workers)
