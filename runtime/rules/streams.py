"""Recognises repeats, gaps and restores by comparing numbers, so that no memory of them has to expire."""

import enum
from collections.abc import Collection, Mapping

from restante.runtime.rules.batches import Report


class Fit(enum.Enum):
    NEXT = enum.auto()
    REPEAT = enum.auto()  # in whole or in part
    GAP = enum.auto()  # the receiver lacks what was sent before
    FORK = enum.auto()  # the source has forgotten what it sent before


def fit(cursor: int, previous: int, first: int) -> Fit:
    """`cursor` is the last number that the receiver has, `previous` the last one sent before the frame."""
    if first <= cursor:
        return Fit.REPEAT
    return Fit.NEXT if previous == cursor else Fit.GAP if previous > cursor else Fit.FORK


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
