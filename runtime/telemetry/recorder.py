"""What the stages tell OpenTelemetry."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import starmap

from opentelemetry import trace
from opentelemetry.semconv._incubating.attributes.messaging_attributes import MESSAGING_BATCH_MESSAGE_COUNT

from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.trace_marks import Mark
from restante.runtime.scheduling import pool
from restante.runtime.scheduling.pool import Worker
from restante.runtime.store import node, schedule
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Entry
from restante.runtime.telemetry import TRACES, exporter_names
from restante.runtime.telemetry.providers import Providers
from restante.runtime.telemetry.spans import (
    CREATE,
    PROCESS,
    RECEIVE,
    ROUTE,
    SCHEDULED,
    SEND,
    GivenIds,
    Spans,
    Traced,
    mark_failed,
)
from restante.topology.app import Topology
from restante.topology.errors import DamagedRecord, MissingParent

_STAGES = {SEND: pool.SENDING, ROUTE: pool.ROUTING, RECEIVE: pool.RECEIVING}
_DELAY_BOUNDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600, 86400)


class Recorder:
    def __init__(self, app: Topology, worker: Worker) -> None:
        providers = Providers(app, worker, ids := GivenIds())
        self.flush = providers.flush
        self.is_tracing = bool(exporter_names(TRACES))
        self.spans = Spans(providers.spans, providers.sampler, ids)
        self.passed = providers.meter.create_counter("restante.stage.passed", "{message}", "Through each stage")
        self._delays = providers.meter.create_histogram(
            "restante.delay", "s", "From accepted to applied", explicit_bucket_boundaries_advisory=_DELAY_BOUNDS
        )
        self.meter = providers.meter

    def passage(self, step: str, name: str, receiver: str = "") -> "Passage":
        return Passage(self, step, name, receiver)

    def sampled(self, frame: FrameView) -> dict[int, Traced]:
        """By position."""
        marks = {at: Mark(*mark) for at, mark in frame.traces.items()} if self.is_tracing else {}
        name = frame.label.name
        return {
            at: Traced(mark, frame.numbers[at], ObjectId.of(name, frame.index.keys[at]))
            for at, mark in marks.items()
            if self.spans.is_sampled(mark)
        }

    @contextmanager
    def attempt(
        self, calls: Sequence[tuple[Mark, int, ObjectId]], receiver: str, doing: str, count: int
    ) -> Iterator[None]:
        """One call for `count` messages. The handler's own spans go into the trace of the first that is traced."""
        traced = [one for one in starmap(Traced, calls) if self.is_tracing and self.spans.is_sampled(one.mark)]
        more = {MESSAGING_BATCH_MESSAGE_COUNT: count} if count > 1 else {}
        spans = [self.spans.start(PROCESS, one, receiver, links=[one.context(CREATE)], more=more) for one in traced]
        inner = [self.spans.tracer.start_span(doing, trace.set_span_in_context(span)) for span in spans]
        try:
            with trace.use_span(next(iter(inner), trace.INVALID_SPAN), False, False, False):
                yield
        except BaseException as error:
            for span in (*inner, *spans):
                if isinstance(error, MissingParent):
                    span.set_attribute("restante.outcome", "waiting")
                else:
                    mark_failed(span, type(error).__name__)
            raise
        finally:
            for span in (*inner, *spans):
                span.end()

    def failed(self, step: str, object_id: ObjectId, endpoint: str, kind: str, number: int = 0) -> None:
        """A trace of its own, for a message that was not traced."""
        if self.is_tracing:
            traced = Traced(Mark(os.urandom(16), b"", 0), number, object_id)
            mark_failed(span := self.spans.start(step, traced, "" if step == CREATE else endpoint, is_root=True), kind)
            span.end()

    def applied(self, receiver: str, name: str, count: int, numbers: Iterable[int]) -> None:
        """`numbers` are those of a sample."""
        self.passed.add(count, {"restante.stage": pool.PROCESSING, "restante.class": name})
        now = time.time()
        for number in numbers:
            self._delays.record(max(0.0, now - number / 1e9), {"restante.receiver": receiver, "restante.class": name})

    def cut_applied(self, receiver: str, counts: Mapping[str, int], read_at: float) -> None:
        """A sync's rows that were written in one transaction, and never were messages. They share one span."""
        for name, count in counts.items():
            self.applied(receiver, name, count, [int(read_at * 1e9)])
        if self.is_tracing:
            attributes = {MESSAGING_BATCH_MESSAGE_COUNT: sum(counts.values())}
            self.spans.tracer.start_span(f"cut {receiver}", attributes=attributes, start_time=int(read_at * 1e9)).end()


class Passage:
    """The frames of one step. Their spans are made once the step has committed."""

    def __init__(self, recorder: Recorder, step: str, name: str, receiver: str) -> None:
        self._recorder = recorder
        self._step = step
        self._name = name
        self._receiver = receiver
        self._began = time.time_ns()
        self._count = 0
        self._traced: list[Traced] = []
        self._dues: dict[int, float] = {}  # by number, for those that were scheduled

    def add(self, frame: FrameView) -> None:
        self._count += frame.count
        self._traced += self._recorder.sampled(frame).values()

    def add_stored(self, txn: Txn, lane: tuple[str, str], entries: Iterable[Entry]) -> None:
        for entry in entries:
            try:
                self.add(FrameView(node.FRAMES.get(txn, (*lane, entry.number))))
            except DamagedRecord:
                continue  # receiving reports it
        if self._step == SEND and schedule.OBJECTS.count(txn) + schedule.CANCELS.count(txn):
            for mark, number, object_id in self._traced:
                # A frame does not say that it was scheduled. Only such a message begins before its object's due time
                # and gets its number after.
                outcome = schedule.last_outcome(txn, lane, object_id.key)
                if outcome and outcome.state == "fired" and mark.began < int(outcome.due * 1e9) <= number:
                    self._dues[number] = outcome.due

    def end(self) -> None:
        spans, ended = self._recorder.spans, time.time_ns()
        self._recorder.passed.add(self._count, {"restante.stage": _STAGES[self._step], "restante.class": self._name})
        for traced in self._traced:
            if (due := self._dues.get(traced.number)) is not None:
                spans.start(CREATE, traced, at=traced.mark.began).end(traced.mark.began)
                more = {"restante.due": datetime.fromtimestamp(due, UTC).isoformat()}
                spans.start(SCHEDULED, traced, at=traced.mark.began, more=more).end(traced.number)
            elif self._step == SEND:  # a message's number is the instant at which it was accepted
                spans.start(CREATE, traced, at=min(traced.mark.began, traced.number)).end(traced.number)
            spans.start(self._step, traced, self._receiver, at=self._began).end(ended)
