"""The last message of each stream, from which the outbox works out what a new frame must follow.

Streams travel independently, so a frame carries the order that matters with it, as its `after`.
"""

from typing import NamedTuple

from restante.runtime.messages.frames import DELETE, Frame
from restante.runtime.scheduling.precedence import Related
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Records

HIGH_WATER = Records("marks")  # by source, class and audience: HighWater
# An audience is the one receiver of a resend, or one of these:
_EVERY_RECEIVER = ""  # messages that are no resend
_ANY_AUDIENCE = None  # all messages; kept only for a class whose keys several sources share


class HighWater(NamedTuple):
    last: int = 0  # the number of the last message
    last_delete: int = 0


def read(txn: Txn, stream: Stream, audience: str | None = _EVERY_RECEIVER) -> HighWater:
    return HighWater(*HIGH_WATER.get(txn, (*stream, audience), ()))


def advance(txn: Txn, frame: Frame, related: Related) -> dict[Stream, int]:
    """Records a new frame, and returns the number in each other stream that the frame must follow.

    - A delete follows the earlier messages of its children.
    - Any other message follows the earlier deletes of its parents.
    - A resend also follows the resend of its parents, since the receiver may have lost them.
    - Every frame names the last message that other sources sent of its class. Frames are joined only if their `after`
      is equal, so none is joined across such a message.
    """
    source, name, only, last = frame.label.source, frame.label.name, frame.label.only, frame.numbers[-1]
    if is_delete := frame.ops[0] == DELETE:
        after = {child: read(txn, child).last for child in related.children}
    else:
        after = {
            parent: max(read(txn, parent).last_delete, read(txn, parent, only).last if only else 0)
            for parent in related.parents
        }
    if related.siblings:
        after |= {each: max(read(txn, each).last, read(txn, each, _ANY_AUDIENCE).last) for each in related.siblings}
        HIGH_WATER.put(txn, (source, name, _ANY_AUDIENCE), HighWater(last))
    last_delete = last if is_delete else read(txn, (source, name), only).last_delete
    HIGH_WATER.put(txn, (source, name, only), HighWater(last, last_delete))
    return {stream: number for stream, number in after.items() if number}
