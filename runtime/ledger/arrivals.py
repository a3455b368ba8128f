"""What the rules need to know of the messages that a ledger has not admitted yet."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from restante.runtime.messages.frames import FrameView, NodeStream
from restante.runtime.scheduling.streams import Stream

Accepted = Mapping[NodeStream, int]
"""For each stream, the last number that is known to have been accepted for this receiver."""


class Arrival(NamedTuple):
    """The first frame of a stream in the local pool."""

    frame_id: int
    epoch: int
    after: Mapping[Stream, int]  # for streams of other classes of its node, a number that must be admitted first
    revision: int


class Arrivals(Protocol):
    """The frames that the local pool holds and the ledger has not admitted."""

    firsts: dict[Stream, Arrival]

    def __contains__(self, name: object) -> bool:
        """Whether a class has messages here or on their way here."""

    def lacks(self, stream: Stream, epoch: int, number: int, frame_id: int | None = None) -> bool:
        """Whether a message up to this number has yet to be admitted. `frame_id` is that of the frame which asks."""

    def holds(self, stream: Stream, epoch: int, number: int, frame_id: int | None = None) -> bool:
        """The same, for what is in the pool already."""

    def accepted(self, names: Collection[str]) -> Accepted:
        """For these classes."""

    def take(self, stream: Stream) -> FrameView | None:
        """The stream's first frame, or None if it cannot be read."""


class Fence(NamedTuple):
    """Holds deletes until all that has been accepted of their children's classes is admitted.

    Any of that may delete or move a child. What is accepted after the fence was set does not hold them, or under steady
    traffic they would never run.
    """

    accepted: Accepted
    pages: int  # that the ready lane had when the fence was set; later ones need a new fence

    def lacking(self, arrivals: Arrivals) -> list[str]:
        """The classes that it still waits for."""
        accepted = self.accepted.items()
        return [each.name for each, last in accepted if arrivals.lacks((each.source, each.name), each.epoch, last)]
