"""The protocol between two nodes, over a broker that may lose, repeat and reorder anything.

The source's node keeps a frame until the receiver's node confirms that it is on disk. It sends a window of frames
ahead, and starts again from the oldest when the other side reports a gap, or is up and confirms nothing for a while.
"""

from collections import deque
from collections.abc import Iterator

FORMAT = 2
FRAMES, CONFIRMED, HEARTBEAT, FINISHED, USED = range(5)
"""FINISHED names the streams that have nothing on its way. USED tells a restored node the numbers that it forgot."""
OLDEST_READERS = {CONFIRMED: 1, HEARTBEAT: 1}
"""A packet carries the oldest format that can read it, so that a node which is not upgraded yet can go on sending."""
HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 5.0  # then a node counts as away
_WINDOW_BYTES = 4 * 2**20  # an urgent frame waits behind no more than this for each queue
_WINDOW_PACKETS = 16
_PATIENCE = (2.0, 4.0, 8.0, 16.0, 30.0)  # by resends in a row, so that a slow line is not flooded
_PARTIAL_PACKETS = 4

Part = tuple[int, int, int, bytes]  # the packet's serial, this part's position, how many there are, and its bytes


class Window:
    """What has been sent of one queue, and not confirmed."""

    def __init__(self) -> None:
        self.sent = 0  # the number of the last message
        self.writer = 0  # of that message
        self.round = 0  # tells a gap in what was sent since the last rewind from the gaps that caused it
        self._packets: deque[tuple[int, int]] = deque()  # the last number and the size of each
        self._since = 0.0
        self._resends = 0

    @property
    def has_room(self) -> bool:
        return len(self._packets) < _WINDOW_PACKETS and sum(size for _, size in self._packets) < _WINDOW_BYTES

    @property
    def is_awaiting(self) -> bool:
        return bool(self._packets)

    def add(self, last: int, writer: int, size: int, now: float) -> None:
        self._since = self._since if self._packets else now
        self._packets.append((last, size))
        self.sent, self.writer = last, writer

    def confirm(self, cursor: int, now: float) -> None:
        while self._packets and self._packets[0][0] <= cursor:
            self._packets.popleft()
            self._since, self._resends = now, 0

    def rewind(self) -> None:
        self._packets.clear()
        self.sent, self.round, self._resends = 0, self.round + 1, self._resends + 1

    def is_overdue(self, now: float, up_since: float) -> bool:
        """Time counts only while the other node is up."""
        patience = _PATIENCE[min(self._resends, len(_PATIENCE) - 1)]
        return self.is_awaiting and now > max(self._since, up_since) + patience

    @property
    def is_ignored(self) -> bool:
        """Whether it has been sent again and again, with no answer."""
        return self.is_awaiting and self._resends > 2

    def forgive(self) -> None:
        """The other node is back, so the last resends say nothing about the line."""
        self._resends = 0


def must_ask_again(stored: int, previous: int, floor: int) -> bool:
    """`previous` is the number before the frame, `stored` the receiver's last from that message's writer, and `floor`
    the last one confirmed.

    A gap that the sender can still fill is the broker's doing. One below its floor is the receiver's own loss, which
    storing the frame reports.
    """
    return previous > max(stored, floor)


def split(serial: int, packet: bytes, largest: int) -> Iterator[Part]:
    starts = range(0, len(packet), largest)
    return ((serial, at, len(starts), packet[start : start + largest]) for at, start in enumerate(starts))


class Assembler:
    """Joins the parts of one node's packets. One that never becomes whole is forgotten, and its sender repeats it."""

    def __init__(self) -> None:
        self._partial: dict[int, dict[int, bytes]] = {}

    def add(self, part: Part) -> bytes | None:
        serial, at, count, data = part
        parts = self._partial.setdefault(serial, {})
        parts[at] = data
        if len(parts) == count:
            del self._partial[serial]
            return b"".join(parts[at] for at in range(count))
        if len(self._partial) > _PARTIAL_PACKETS:
            del self._partial[next(iter(self._partial))]
        return None
