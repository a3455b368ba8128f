"""Recognises repeats, gaps and restores by comparing numbers, so that no memory of them has to expire."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Stream = tuple[str, str]  # source and class


class Cursor(NamedTuple):
    """Where a receiver stands in one stream."""

    last: int = 0  # the number of the last message stored
    complete: int = 0  # no message up to this number is still to come
    forked_at: int = 0  # the first frame id in the pool that is known to come after the source's last restore
    forked_from: int = 0  # what `complete` was until then; no frame from before the restore waits for more


class Fit(enum.Enum):
    NEXT = enum.auto()
    GAP = enum.auto()  # the receiver lacks what was sent before
    FORK = enum.auto()  # the source has forgotten what it sent before


def fit(cursor: int, previous: int) -> Fit:
    """`cursor` is the last number that the receiver has, `previous` the last one sent before a new message."""
    return Fit.NEXT if previous == cursor else Fit.GAP if previous > cursor else Fit.FORK


def repeated(numbers: Sequence[int], writers: Sequence[int], lasts: Mapping[int, int]) -> int:
    """How many messages at the start of a frame the receiver has had. `lasts` has each writer's last stored number.

    A low number alone proves nothing: a restored source may give it to a new message, but under another writer.
    """
    if numbers[0] > max(lasts.values()):
        return 0
    return next((at + 1 for at in reversed(range(len(numbers))) if numbers[at] <= lasts[writers[at]]), 0)
