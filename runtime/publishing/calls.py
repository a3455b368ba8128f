"""What a publisher's calls ask for, once they are checked and encoded, and how several become one commit."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from types import TracebackType
from typing import NamedTuple, Self

from restante.runtime.messages.drafts import Accepted, Draft
from restante.runtime.messages.frames import Key, join
from restante.runtime.messages.trace_marks import Mark
from restante.topology.errors import CommitInDoubt, InvalidMessage, StoreError


class Registration(NamedTuple):
    """The keys of changed objects of one class."""

    name: str
    keys: Sequence[Key]
    origin: Mark | None


class Call(NamedTuple):
    """It is committed whole or not at all."""

    drafts: Sequence[Draft] = ()
    registrations: Sequence[Registration] = ()

    @property
    def messages(self) -> int:
        return sum(len(draft.frame) for draft in self.drafts)


def merged(calls: Sequence[Call]) -> Call:
    """One call with the messages of all, in their order. Its positions count through all of them.

    Neighbouring frames are joined without regard to size, so several calls must together fit one frame.
    """
    if len(calls) == 1:
        return calls[0]
    placed = [
        Draft(draft.frame, [start + at for at in draft.positions], draft.ids, draft.timing)
        for start, call in zip(_starts(calls), calls)
        for draft in call.drafts
    ]
    runs = groupby(placed, lambda draft: (draft.frame.shape, draft.frame.ops[0], draft.ids is None, draft.timing))
    return Call([_joined(list(run)) for _, run in runs], [each for call in calls for each in call.registrations])


def share_of_each(calls: Sequence[Call], accepted: Accepted) -> list[Accepted]:
    """Splits what became of the merged call."""
    starts, shares = _starts(calls), [Accepted([], {}) for _ in calls]
    for position in accepted.duplicates:
        call = bisect_right(starts, position) - 1
        shares[call].duplicates.append(position - starts[call])
    for position, count in accepted.cancelled.items():
        call = bisect_right(starts, position) - 1
        shares[call].cancelled[position - starts[call]] = count
    return shares


def _starts(calls: Sequence[Call]) -> list[int]:
    return list(accumulate((call.messages for call in calls), initial=0))


def _joined(drafts: list[Draft]) -> Draft:
    positions = [at for draft in drafts for at in draft.positions]
    ids = [id_ for draft in drafts for id_ in draft.ids or ()]
    return Draft(join([draft.frame for draft in drafts]), positions, ids or None, drafts[0].timing)


class Progress:
    """Counts the messages of a stream, chunk by chunk. An error that leaves its block is told how far they got."""

    def __init__(self) -> None:
        self.given = self.new = 0

    def add(self, count: int, duplicates: int) -> None:
        self.given += count
        self.new += count - duplicates

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        where = ""
        if isinstance(error, InvalidMessage):
            error.position += self.given
            where = f"Message {error.position + 1:,}: "
        if isinstance(error, InvalidMessage | StoreError):
            has_begun = self.given or isinstance(error, CommitInDoubt)
            published = f"The first {self.given:,} messages were" if has_begun else "Nothing was"
            error.args = (f"{where}{error} {published} published.",)
        elif isinstance(error, Exception) and self.given:
            error.add_note(f"The first {self.given:,} messages were published.")
