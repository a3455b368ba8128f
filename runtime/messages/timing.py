"""When a draft's messages are to be sent, and how that is stored with a draft that waits outside the node's store."""

import math
import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Final, Literal

from restante.runtime.messages.packing import seal, unseal
from restante.topology.errors import DamagedRecord, InvalidMessage, brief

CANCEL: Final = "cancel"
Timing = float | Literal["cancel"] | None
"""A due time in seconds since 1970, or None for at once. With CANCEL, the draft only names objects by their keys."""

LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # any zone can still show it
# These stand where a frame has its format, so a release that does not know them refuses the draft.
_SCHEDULES, _CANCELS = b"\x81", b"\x82"
_DUE = struct.Struct("<d")
_FRAME_START = 1 + 4 + _DUE.size


def due_time(at: datetime | None, after: timedelta | None, clock: Callable[[], float]) -> float | None:
    """What a call's `at=` or `after=` asks for. A time that has come makes it a message like any other."""
    if at is None and after is None:
        return None
    now = clock()
    if at is not None and after is not None:
        raise InvalidMessage(f"at= is {brief(at)} and after= is {brief(after)}; give only one of them.")
    if at is None:
        if not isinstance(after, timedelta):
            raise InvalidMessage(f"after= is {brief(after)}; give a timedelta, such as timedelta(minutes=30).")
        due = now + after.total_seconds()
    elif not isinstance(at, datetime):
        raise InvalidMessage(f"at= is {brief(at)}; give a datetime with a time zone, or a timedelta as after=.")
    elif at.utcoffset() is None:
        raise InvalidMessage(f"at= is {at}, which has no time zone; give it one, as datetime.now(UTC) has.")
    else:
        due = at.timestamp()
    return None if due <= now else checked_due(due)


def checked_due(due: float) -> float:
    """All times before 1970 count as its start, since the store orders due times by their bytes."""
    if math.isnan(due) or due >= LATEST:
        raise InvalidMessage(
            f"The due time, {due:,.0f} s after 1970, is not before the year 9999; give an earlier one."
        )
    return due if due > 0 else 0.0


def with_timing(timing: Timing, frame: bytes) -> bytes:
    if timing is None:
        return frame
    return _CANCELS + frame if isinstance(timing, str) else _SCHEDULES + seal(_DUE.pack(timing)) + frame


def split_timing(data: bytes) -> tuple[Timing, bytes]:
    """The inverse of `with_timing`."""
    if is_cancel(data):
        return CANCEL, data[1:]
    if data[:1] != _SCHEDULES:
        return None, data
    if len(data) < _FRAME_START:
        raise DamagedRecord("A scheduled message is cut short.")
    return checked_due(*_DUE.unpack(unseal(data[1:_FRAME_START], "a scheduled message"))), data[_FRAME_START:]


def has_timing(data: bytes) -> bool:
    return data[:1] in (_SCHEDULES, _CANCELS)


def is_cancel(data: bytes) -> bool:
    return data[:1] == _CANCELS
