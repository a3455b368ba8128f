"""The rules of the protocol between two nodes, over a broker that may lose, repeat and reorder anything.

Invariants:

1. The source's node keeps a frame in its queue until the receiver's node confirms that the frame is on its disk. So
   nothing depends on what the broker keeps, and either link may be killed at any instant.
2. A queue's frames are stored in order. Each names the number before it, and one that follows a gap is not stored.
3. A confirmation covers the whole queue up to one message, so a lost confirmation is made good by the next.
4. A frame may arrive any number of times. The receiver recognises a repeat by its writer and its number.
5. What is sent and not confirmed is bounded, for each queue, by a window.

The sender starts a queue again from its oldest frame (go-back-N) when the other node reports a gap, or when that node
is up and confirms nothing for a while.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from restante.runtime.faults.backoff import backoff

HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 5.0  # a node that has not been heard for this long counts as away
_WINDOW_BYTES = 4 * 2**20  # an urgent frame waits behind no more than this for each queue
_WINDOW_PACKETS = 16
RESEND_PAUSES = (2.0, 4.0, 8.0, 16.0, 30.0)  # they grow so that a slow line is not flooded
_PARTIAL_PACKETS = 4


class _InFlight(NamedTuple):
    last: int  # the number of the packet's last message
    size: int


class Window:
    """What has been sent of one queue, and not confirmed."""

    def __init__(self) -> None:
        self.sent = 0  # the number of the last message that was sent
        self.writer = 0  # the writer of that message
        # One lost packet makes each later one report a gap. Only a report that quotes this attempt is news.
        self.attempt = 0
        self._packets: deque[_InFlight] = deque()
        self._waiting_since = 0.0
        self._resends = 0  # in a row, with nothing confirmed

    @property
    def has_room(self) -> bool:
        return len(self._packets) < _WINDOW_PACKETS and sum(packet.size for packet in self._packets) < _WINDOW_BYTES

    @property
    def is_awaiting(self) -> bool:
        return bool(self._packets)

    def add(self, last: int, writer: int, size: int, now: float) -> None:
        self._waiting_since = self._waiting_since if self._packets else now
        self._packets.append(_InFlight(last, size))
        self.sent, self.writer = last, writer

    def confirm(self, number: int, now: float) -> None:
        while self._packets and self._packets[0].last <= number:
            self._packets.popleft()
            self._waiting_since, self._resends = now, 0

    def rewind(self) -> None:
        """Forgets what was sent, so that the queue is sent again from its oldest frame."""
        self._packets.clear()
        self.sent, self.attempt, self._resends = 0, self.attempt + 1, self._resends + 1

    def is_overdue(self, now: float, reachable_since: float) -> bool:
        """Whether a confirmation should have come. Time counts only while the other node can be reached."""
        since = max(self._waiting_since, reachable_since)
        return self.is_awaiting and now > since + backoff(RESEND_PAUSES, self._resends)

    @property
    def is_ignored(self) -> bool:
        """Whether the queue has been sent again and again, with nothing confirmed."""
        return self.is_awaiting and self._resends > 2

    def reset_backoff(self) -> None:
        """For when the other node is back: resends that went unanswered while it was away say nothing of the line."""
        self._resends = 0


def must_ask_again(stored: int, previous: int, confirmed: int) -> bool:
    """Whether a frame follows a gap that its sender can still fill.

    `previous` is the number before the frame, `stored` is the last that the receiver has from that message's writer,
    and `confirmed` is the number up to which the sender has dropped its frames. A gap below `confirmed` cannot be
    filled: the receiver has lost what it once confirmed, and storing the frame reports that.
    """
    return previous > max(stored, confirmed)


class Part(NamedTuple):
    """A piece of a packet that is small enough for the broker."""

    serial: int  # the same for all parts of a packet
    position: int
    total: int  # how many parts the packet has
    data: bytes


def split(serial: int, packet: bytes, largest: int) -> Iterator[Part]:
    starts = range(0, len(packet), largest)
    return (Part(serial, at, len(starts), packet[start : start + largest]) for at, start in enumerate(starts))


class Assembler:
    """Joins the parts of one node's packets. One that never becomes whole is forgotten, and its sender repeats it."""

    def __init__(self) -> None:
        self._partial: dict[int, dict[int, bytes]] = {}  # by serial and position

    def add(self, part: Part) -> bytes | None:
        """Returns the packet if this part completes it."""
        parts = self._partial.setdefault(part.serial, {})
        parts[part.position] = part.data
        if len(parts) == part.total:
            del self._partial[part.serial]
            return b"".join(parts[at] for at in range(part.total))
        if len(self._partial) > _PARTIAL_PACKETS:
            del self._partial[next(iter(self._partial))]
        return None
