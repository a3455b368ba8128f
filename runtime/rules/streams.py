"""Recognises repeats, gaps and restores by comparing numbers, so that no memory of them has to expire."""

import enum
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from restante.runtime.rules.batches import Report

Stream = tuple[str, str]  # source and class


class Cursor(NamedTuple):
    """Where a receiver stands in one stream."""

    last: int = 0  # the number of the last message stored
    complete: int = 0  # no message up to this number is still to come
    forked_at: int = 0  # the first place in the pool that is known to come after the source's last restore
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


def receipt_mismatch(serial: int, reports: Mapping[int, Report], known: int, open_batches: Collection[int]) -> str:
    """Why a receipt in the target cannot be the sequel of the ledger, or nothing.

    Each commit raises the receipt's serial by one. The ledger knows all up to `known`, and later ones must be those of
    batches that it still holds open.
    """
    if serial < known:
        return (
            f"The target has {known - serial} fewer commits than were made to it: it was restored or replaced, "
            "so messages that count as applied are missing from it."
        )
    explained = sum(report.serial > known for batch, report in reports.items() if batch in open_batches)
    if serial - known > explained:
        return (
            f"The target has {serial - known - explained} commits that the data folder does not know: the folder was "
            "restored or copied, so messages that count as queued may have been applied already."
        )
    return ""
