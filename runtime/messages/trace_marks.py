"""Chooses the messages that are traced, and notes in their frame where each trace began.

A publisher exports nothing and never imports OpenTelemetry. The cluster makes all spans, the first from these marks.
"""

import os
import re
import sys
import time
from typing import NamedTuple


class Mark(NamedTuple):
    """The trace context that travels with a message."""

    trace: bytes  # empty if the publisher's own trace is not sampled
    parent: bytes  # the publisher's span, if it had one
    began: int  # nanoseconds


def current_origin() -> Mark | None:
    """The span that is current in the publishing program, if that uses OpenTelemetry."""
    api = sys.modules.get("opentelemetry.trace")
    if api is None or not (span := api.get_current_span().get_span_context()).is_valid:
        return None
    return Mark(span.trace_id.to_bytes(16) * span.trace_flags.sampled, span.span_id.to_bytes(8), time.time_ns())


def origin_of(traceparent: object) -> Mark | None:
    """From a W3C header. One that is malformed is ignored, as the standard asks."""
    text = traceparent.decode("latin-1") if isinstance(traceparent, bytes) else str(traceparent)
    if not (
        parts := re.match(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})", text)
    ):
        return None
    return Mark(bytes.fromhex(parts[1]) * (int(parts[3], 16) & 1), bytes.fromhex(parts[2]), time.time_ns())


def chosen(origins: dict[int, Mark], count: int, most: int, now: float) -> dict[int, Mark]:
    """At most `most` of `count` messages: first those that continue a trace, and then others, which start one."""
    # A mark that was read back from a frame is a plain tuple.
    marks = dict([(at, mark) for at, mark in origins.items() if Mark(*mark).trace][:most])
    fresh = [at for at in range(min(count, most)) if at not in origins][: most - len(marks)]
    return marks | {at: Mark(os.urandom(16), b"", int(now * 1e9)) for at in fresh}
