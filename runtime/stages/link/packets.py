"""What nodes send to each other. A packet is the msgpack array of its kind's code and then its fields, in order.

The codes and the order of the fields are the wire format, which other releases read. `wire.py` encodes and decodes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restante.runtime.messages.frames import Key, NodeStream
from restante.runtime.messages.packing import Buffer
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store.node import PeerBacklog


class SentFrame(NamedTuple):
    data: Buffer
    previous: int  # the number of the last message that was queued for the receiver before this frame
    after: Mapping[Stream, int]  # for other streams, a number that the receiver must admit first


class Unconfirmed(NamedTuple):
    """A message of another stream that some frames must follow, and that is still on its way itself."""

    stream: Stream
    number: int
    writer: int


class Frames(NamedTuple):
    """Consecutive frames of one queue."""

    receiver: str
    confirmed: int  # the sender has nothing left of this queue up to this number
    attempt: int  # how often the sender has started the queue again; a report of a gap quotes it
    frames: Sequence[SentFrame]
    previous_writer: int  # the writer of the message that was sent before these frames
    accepted: Mapping[Stream, int]  # if the frames hold a delete, the last number of each child class's stream
    unconfirmed: Sequence[Unconfirmed] = ()


class Confirmation(NamedTuple):
    """The answer to `Frames`: what is on the receiver's disk, and whether something before it is missing."""

    receiver: str
    stream: NodeStream
    message: int  # the last one stored, as `message_name` gives it, or 0 if none was
    gap_in: int | None  # the attempt in which frames went missing, if any did


class Alive(NamedTuple):
    """A node's heartbeat."""

    backlog: PeerBacklog  # what the sender still has for the node that it sends this to


class Finished(NamedTuple):
    """Names the streams that have nothing on its way to a receiver, so that a restore shows without a new message."""

    receiver: str
    epoch: int
    streams: Mapping[Stream, int]  # the last number of each
    last_number: int  # the last that the sender's node had given out, in any stream


class NumbersUsed(NamedTuple):
    """Tells a node that was restored from a backup the highest number that it had given out and has forgotten."""

    epoch: int
    number: int


class Requests(NamedTuple):
    """Asks a source for missing parents. The replies come as frames."""

    queue: tuple[str, str, str]  # the receiver, the source and the class
    pages: Sequence[tuple[int, Sequence[Key]]]  # each with its id


class RequestsTaken(NamedTuple):
    """The answer to `Requests`, once they are on the disk of the source's node."""

    queue: tuple[str, str, str]
    page_ids: Sequence[int]


Packet = Frames | Confirmation | Alive | Finished | NumbersUsed | Requests | RequestsTaken
KINDS: Mapping[int, type[Packet]] = dict(
    enumerate([Frames, Confirmation, Alive, Finished, NumbersUsed, Requests, RequestsTaken])
)


def message_name(writer: int, number: int) -> int:
    """Names a message by one integer. The number alone could be that of a message from before a restore."""
    return writer << 64 | number


def writer_and_number(name: int) -> tuple[int, int]:
    return divmod(name, 2**64)
