"""Chooses the messages that are traced, and notes in their frame where each trace began.

A publisher exports nothing and never imports OpenTelemetry. The cluster makes all spans, the first from these marks.
"""

import os
import re
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

_SPAN_BYTES, MAX_STATE = 8, 512


class Mark(NamedTuple):
    """The trace context that travels with a message."""

    trace: bytes  # empty if the publisher's own trace is not sampled
    parent: bytes  # if the publisher had a span: its id, and then its tracestate, so that a mark keeps three parts
    began: int  # nanoseconds

    @property
    def span_id(self) -> bytes:
        return self.parent[:_SPAN_BYTES]

    @property
    def state(self) -> bytes:
        return self.parent[_SPAN_BYTES:]


def _state(header: str) -> bytes:
    """The first entries of a tracestate that fit the length which the standard asks everyone to pass on."""
    text = header if len(header) <= MAX_STATE else header[: MAX_STATE + 1].rpartition(",")[0]
    return text.encode() if text.isascii() else b""


def _text(header: object) -> str:
    return header.decode("latin-1") if isinstance(header, bytes) else header if isinstance(header, str) else ""


def current_origin() -> Mark | None:
    """The span that is current in the publishing program, if that uses OpenTelemetry."""
    api = sys.modules.get("opentelemetry.trace")
    if api is None or not (span := api.get_current_span().get_span_context()).is_valid:
        return None
    parent = span.span_id.to_bytes(_SPAN_BYTES) + _state(span.trace_state.to_header())
    return Mark(span.trace_id.to_bytes(16) * span.trace_flags.sampled, parent, time.time_ns())


def origin_of(headers: Mapping[str, object] | None) -> Mark | None:
    """From the W3C headers. A traceparent that is malformed is ignored, as the standard asks."""
    if not headers or not (text := _text(headers.get("traceparent"))):
        return None
    if not (
        parts := re.match(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})", text)
    ):
        return None
    parent = bytes.fromhex(parts[2]) + _state(_text(headers.get("tracestate")))
    return Mark(bytes.fromhex(parts[1]) * (int(parts[3], 16) & 1), parent, time.time_ns())


def chosen(origins: dict[int, Mark], count: int, most: int, now: float) -> dict[int, Mark]:
    """At most `most` of `count` messages: first those that continue a trace, and then others, which start one."""
    # A mark that was read back from a frame is a plain tuple.
    marks = dict([(at, mark) for at, mark in origins.items() if Mark(*mark).trace][:most])
    fresh = [at for at in range(min(count, most)) if at not in origins][: most - len(marks)]
    return marks | {at: Mark(os.urandom(16), b"", int(now * 1e9)) for at in fresh}
