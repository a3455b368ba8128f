"""Rates and backlogs of the last minutes. They are sampled while nobody looks, so a chart is full when it is opened."""

import time
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from restante.runtime.operations.status import UNSETTLED, Status

PERIOD, SPAN = 2.0, 600.0  # seconds


class Figures(NamedTuple):
    applied: int
    backlog: int


class Sample(NamedTuple):
    at: float  # by the monotonic clock
    figures: dict[str | None, Figures]  # by receiver, and under None for the node


class Point(NamedTuple):
    seconds_ago: float
    rate: float
    backlog: int


class History:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=int(SPAN / PERIOD) + 1)

    def add(self, status: Status) -> None:
        # The rows of a first copy count as applied only when it is over.
        copied = sum(copy.rows_done or 0 for copy in status.copies.values())
        figures: dict[str | None, Figures] = {None: Figures(max(status.total("applied"), copied), status.unsettled)}
        for name in status.receivers:
            counts = status.counts(name)
            applied = figures[None].applied if len(status.receivers) == 1 else counts["applied"]
            figures[name] = Figures(applied, sum(counts[state] for state in UNSETTLED))
        self._samples.append(Sample(time.monotonic(), figures))

    def points(self, receiver: str | None = None, most: int = 0) -> list[Point]:
        """Oldest first."""
        now, samples = time.monotonic(), list(self._samples)[-most - 1 if most else 0 :]
        own = [(each.at, each.figures[receiver]) for each in samples if receiver in each.figures]
        return [
            Point(round(now - at, 1), round(max(0, new.applied - old.applied) / (at - before), 1), new.backlog)
            for (before, old), (at, new) in pairwise(own)
            if now - at <= SPAN
        ]

    def rate(self, receiver: str | None = None) -> float | None:
        """None unless it is current."""
        return next((each.rate for each in self.points(receiver, 1) if each.seconds_ago < 5 * PERIOD), None)
