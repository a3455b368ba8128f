"""Keeps a message from overtaking a scheduled one of its object that was due when it was published.

Firing lags behind the clock, by as long as the cluster is stopped. So whoever stores the later message fires the
earlier one first.
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from restante.runtime.messages.frames import Frame, Key
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store import schedule, schedule_restores
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.schedule_records import due_of
from restante.topology.errors import StoreError


class NotItsTurn(StoreError):
    """As for a store that fails, `status` shows why, and the step is tried again."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(
            f"A {stream[1]} of {stream[0]!r} waits for a scheduled message of its object, which is due. "
            "That is sent as soon as it is sure that no cancel is on its way."
        )


def in_turn(txn: Txn, path: Path, stream: Stream, frame: Frame, now: float, cancels_known: float) -> Iterator[Frame]:
    """The frame, with the scheduled messages that go first. The caller stores all that it gets.

    If the frame has numbers, they are the nanoseconds at which its messages were published. A cancel that committed
    after `cancels_known` may have yet to reach the store.
    """
    due = schedule.overdue(txn, stream, frame.keys, now)
    if not due or schedule_restores.is_copy(txn, path):
        yield frame
        return
    overdue = {key: deque(schedule_restores.beyond_doubt(txn, slots)) for key, slots in due.items()}
    start, ahead, passed = 0, list[bytes](), set[Key]()
    for at, key in enumerate(frame.keys):
        slots = overdue.get(key)
        while slots and (not frame.numbers or int(due_of(slots[0]) * 1e9) <= frame.numbers[at]):
            if due_of(slots[0]) > cancels_known:
                raise NotItsTurn(stream)
            if key in passed:  # an earlier message of the object was published before the due time
                yield from schedule.take(txn, stream, ahead)
                yield frame.select(range(start, at))
                start, ahead, passed = at, [], set()
            ahead.append(slots.popleft())
        passed.add(key)
    yield from schedule.take(txn, stream, ahead)
    yield frame.select(range(start, len(frame)))
