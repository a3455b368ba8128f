"""Decides, with no I/O, whether a RabbitMQ stream still has all that follows the last message read.

A stream has no id, tells nobody its ends, and starts a reader at the nearest offset that it has. So reading starts one
message early, at the anchor. If that comes back the same, nothing after it is gone, since a stream drops oldest first.
"""

from typing import NamedTuple
from zlib import crc32

from restante.connectors.brokers.consumer import Loss


class Anchor(NamedTuple):
    """The last message that was read."""

    offset: int
    checksum: int

    @classmethod
    def of(cls, offset: int, body: bytes) -> "Anchor":
        return cls(offset, crc32(body))


BEFORE_ALL = Anchor(-1, 0)  # of a stream that was seen empty


class StreamReading:
    """One subscription."""

    def __init__(self, queue: str, anchor: Anchor | None) -> None:
        self._queue = queue
        self._anchor = anchor
        self._last: int | None = None
        self.is_in_doubt = False  # an offset was skipped, and only a new subscription can tell why

    @property
    def start(self) -> int | str:
        return self._anchor.offset if self.awaits_anchor and self._anchor else "first"

    @property
    def awaits_anchor(self) -> bool:
        return self._last is None and self._anchor not in (None, BEFORE_ALL)

    def made_anew(self) -> Loss:
        return Loss(f"The stream {self._queue!r} was made anew, so what had not been read of the old one is gone.")

    def is_new(self, offset: int, body: bytes) -> bool:
        """Whether to hand a delivery over. Raises Loss."""
        last, anchor, self._last = self._last, self._anchor, offset
        if last is not None:
            # Other clients keep their own positions in the stream, which take up offsets.
            self.is_in_doubt |= offset != last + 1 and not (anchor and last == anchor.offset)
            return not self.is_in_doubt
        if anchor is None or offset == anchor.offset + 1:
            return True
        if offset > anchor.offset:
            dropped = f"Offsets {anchor.offset + 1:,} to {offset - 1:,} of the stream {self._queue!r}"
            raise Loss(f"{dropped} were dropped, never read.")
        if Anchor.of(offset, body) != anchor:
            raise self.made_anew()
        return False
