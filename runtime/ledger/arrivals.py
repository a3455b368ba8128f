"""What the rules need to know of the messages that a ledger has not admitted yet."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from restante.runtime.messages.frames import FrameView
from restante.runtime.scheduling.streams import Stream


class Arrival(NamedTuple):
    place: int  # in the local pool
    epoch: int
    after: Mapping[Stream, int]  # for streams of other classes of its node, a number that must be admitted first
    revision: int


class Arrivals(Protocol):
    """The frames that the local pool holds and the ledger has not admitted."""

    firsts: dict[Stream, Arrival]

    def __contains__(self, name: object) -> bool:
        """Whether a class has messages here or on their way here."""

    def lacks(self, stream: Stream, epoch: int, number: int, place: int | None = None) -> bool:
        """Whether a message up to this number has yet to be admitted, as seen from a frame's place in the pool."""

    def holds(self, stream: Stream, epoch: int, number: int, place: int | None = None) -> bool:
        """The same for what is in the pool already."""

    def accepted(self, names: Collection[str]) -> Mapping[tuple[str, int, str], int]:
        """By source, epoch and class: the last number that is known to have been accepted for this receiver."""

    def take(self, stream: Stream) -> FrameView | None:
        """The stream's first frame, or None if it cannot be read."""


class Fence(NamedTuple):
    """Deletes that have their turn first let in all that has been accepted of their children's classes, since any of
    that may delete or move a child. What is accepted meanwhile does not hold them again, or they might never run."""

    accepted: Mapping[tuple[str, int, str], int]
    pages: int  # of the ready queue, that were there when it was set

    def lacking(self, arrivals: Arrivals) -> list[str]:
        return [
            name for (source, epoch, name), last in self.accepted.items() if arrivals.lacks((source, name), epoch, last)
        ]
