"""Makes the spans of a message. Their ids follow from its mark and number, so no process has to tell another.

    the publisher's span
    └─ create ─┬─ scheduled, until it is sent
               ├─ send
               ├─ route
               └─ receive, at each receiver ─┬─ wait
                                             └─ process, for each attempt ── the handler ── its own spans

A span names the class and the key. It never holds a field or the text of an error, which may quote one.
"""

import hashlib
import random
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler
from opentelemetry.semconv._incubating.attributes import messaging_attributes as messaging
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags, TraceState

from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.trace_marks import Mark

CREATE, SEND, ROUTE, RECEIVE, WAIT, PROCESS = "create", "send", "route", "receive", "wait", "process"
SCHEDULED = "scheduled"
_KINDS = {CREATE: SpanKind.PRODUCER, SEND: SpanKind.CLIENT, RECEIVE: SpanKind.CLIENT, PROCESS: SpanKind.CONSUMER}


class Traced(NamedTuple):
    mark: Mark
    number: int
    object_id: ObjectId

    def span_id(self, step: str, receiver: str = "") -> int:
        identity = repr((self.mark.trace, self.number, step, receiver)).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest()) or 1

    def context(self, step: str, receiver: str = "") -> SpanContext:
        return _context(self.mark, self.span_id(step, receiver))


def _context(mark: Mark, span_id: int) -> SpanContext:
    state = TraceState.from_header([mark.state.decode("latin-1")]) if mark.state else None
    return SpanContext(int.from_bytes(mark.trace), span_id, True, TraceFlags(TraceFlags.SAMPLED), state)


def _origin(mark: Mark) -> SpanContext | None:
    return _context(mark, int.from_bytes(mark.span_id)) if mark.parent else None


def _within(parent: SpanContext | None) -> Context:
    return trace.set_span_in_context(NonRecordingSpan(parent), Context()) if parent else Context()


class GivenIds(IdGenerator, threading.local):
    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        given, self.span_id = self.span_id, 0
        return given or random.SystemRandom().getrandbits(64)


class Spans:
    def __init__(self, provider: TracerProvider, sampler: Sampler, ids: GivenIds) -> None:
        self.tracer = provider.get_tracer("restante")
        self._sampler = sampler
        self._ids = ids

    def is_sampled(self, mark: Mark) -> bool:
        """The standard samplers decide by the trace's id, so every process comes to the same answer."""
        result = self._sampler.should_sample(_within(_origin(mark)), int.from_bytes(mark.trace), CREATE)
        return result.decision is Decision.RECORD_AND_SAMPLE

    def start(
        self,
        step: str,
        traced: Traced,
        receiver: str = "",
        *,
        at: int | None = None,
        links: Sequence[SpanContext] = (),
        is_root: bool = False,
        more: dict[str, Any] | None = None,
    ) -> Span:
        trace_id, name = traced.mark.trace, traced.object_id.name
        if step == CREATE or is_root:
            parent = _origin(traced.mark)
        else:
            parent = traced.context(RECEIVE, receiver) if step in (WAIT, PROCESS) else traced.context(CREATE)
        attributes = {
            messaging.MESSAGING_SYSTEM: "restante",
            messaging.MESSAGING_OPERATION_NAME: step,
            messaging.MESSAGING_DESTINATION_NAME: name,
            messaging.MESSAGING_MESSAGE_ID: str(traced.number),
            "restante.key": str(traced.object_id.key)[:200],
            **({messaging.MESSAGING_OPERATION_TYPE: step} if step in _KINDS else {}),
            **({messaging.MESSAGING_CONSUMER_GROUP_NAME: receiver} if receiver else {}),
            **(more or {}),
        }
        self._ids.trace_id = int.from_bytes(trace_id)
        self._ids.span_id = 0 if step in (WAIT, PROCESS) else traced.span_id(step, receiver)
        kind = _KINDS.get(step, SpanKind.INTERNAL)
        return self.tracer.start_span(f"{step} {name}", _within(parent), kind, attributes, [*map(Link, links)], at)


def mark_failed(span: Span, kind: str) -> None:
    span.set_attribute(ERROR_TYPE, kind)
    span.set_status(StatusCode.ERROR)
