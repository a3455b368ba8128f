"""The metrics that are read from the stores, so that they are right across restarts. One worker of a node has them."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from restante.runtime.ledger.transitions import VISIBLE
from restante.runtime.operations.status import UNSETTLED, Status, StatusReader
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

Readings = Iterator[tuple[float, dict[str, str]]]


def observe(meter: "Meter", app: Topology) -> None:
    from opentelemetry.metrics import Observation  # only a cluster that exports metrics pays for the import

    reader, layout, folder = StatusReader(app), Layout(app), Folder(app.data_dir)
    read = lru_cache(1)(lambda second: reader.inspect())  # once for all the instruments of a collection

    def callbacks(readings: Callable[[Status], Readings]) -> list[Any]:
        return [
            lambda options: [
                Observation(value, {f"restante.{name}": text for name, text in labels.items()})
                for value, labels in readings(read(round(time.monotonic(), 1)))
            ]
        ]

    def by_state(states: Iterable[str]) -> Callable[[Status], Readings]:
        return lambda status: (
            (counts[state], {"receiver": name, "class": kind, "state": state})
            for name, receiver in status.receivers.items()
            for kind, counts in receiver.classes.items()
            for state in states
        )

    def depths(status: Status) -> Readings:
        stages = dict.fromkeys(worker.stage for worker in layout.workers)
        return (
            (status.depths[stage, name], {"stage": stage, "class": name}) for stage in stages for name in app.classes
        )

    def ages(status: Status) -> Readings:
        for name, receiver in status.receivers.items():
            yield from ((receiver.ages.get(kind, 0.0), {"receiver": name, "class": kind}) for kind in receiver.classes)

    def of_copies(field: str) -> Callable[[Status], Readings]:
        return lambda status: (
            (value, {"source": name})
            for name, copy in status.copies.items()
            if (value := getattr(copy, field)) is not None
        )

    def scheduled(status: Status) -> Readings:
        return ((each.scheduled, {"source": each.source, "class": each.name}) for each in status.schedules)

    def ended(status: Status) -> Readings:
        for each in status.schedules:
            for outcome, count in each.ended._asdict().items():
                yield count, {"source": each.source, "class": each.name, "outcome": outcome}

    def overdue(status: Status) -> Readings:
        for each in status.calendars:
            yield max(0.0, time.time() - each.due), {"source": each.source, "calendar": each.name}

    def restarts(status: Status) -> Readings:
        return (
            (max(0, Heartbeat(folder.heartbeat(each)).starts - 1), {"worker": str(each)}) for each in layout.workers
        )

    settled = by_state([state for state in VISIBLE if state not in UNSETTLED])
    meter.create_observable_counter("restante.settled", callbacks(settled), "{message}", "Ended, by state")
    meter.create_observable_gauge("restante.unsettled", callbacks(by_state(UNSETTLED)), "{message}", "Open, by state")
    meter.create_observable_gauge("restante.stage.depth", callbacks(depths), "{message}", "Waiting for each stage")
    meter.create_observable_gauge("restante.oldest.age", callbacks(ages), "s", "Of the oldest unsettled message")
    meter.create_observable_gauge("restante.copy.lag", callbacks(of_copies("lag_seconds")), "s", "Behind the tables")
    meter.create_observable_gauge("restante.copy.retained", callbacks(of_copies("retained_bytes")), "By", "Of the log")
    meter.create_observable_gauge("restante.scheduled", callbacks(scheduled), "{message}", "Not sent yet")
    meter.create_observable_counter("restante.scheduled.ended", callbacks(ended), "{message}", "By outcome")
    meter.create_observable_gauge("restante.calendar.overdue", callbacks(overdue), "s", "Of the next occurrence")
    meter.create_observable_counter("restante.restarts", callbacks(restarts), "{restart}", "In this run")
