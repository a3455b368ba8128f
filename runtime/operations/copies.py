"""How far a source's tables have been copied, how far behind they are, and whether a sync's target is consistent."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from restante.runtime.store.node import CopyState, FeedState, TableCopy

_FRESH_SECONDS = 15.0  # an idle feed says more often than this that it is current
_SET_ASIDE = ("failed", "retrying", "waiting")


@dataclass
class CopyStatus:
    capture: str | None  # None for a one-off copy
    rows_done: int | None  # these two only during the first copy
    rows_in_all: int | None
    lag_seconds: float | None
    consistent: bool | None  # None unless it is a following sync
    inconsistency: str | None
    retained_bytes: int | None
    discarded: int  # rows of a following sync. Nothing tells whether they have been made equal since
    tables: dict[str, TableCopy]  # by class, only during the first copy; one that has not begun may be absent

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tables"}


def copy_status(
    feed: FeedState,
    counts: Iterable[Counter[str]],
    queued_ages: Iterable[float],
    now: float,
    *,
    is_running: bool,
    has_drifted: bool,
) -> CopyStatus:
    """`counts` are the tables' messages by state. `has_drifted` says that a sync's target lacks a migration."""
    state, total = CopyState(*feed.copy), sum(counts, Counter[str]())
    is_copying = state.rows_in_all is not None
    lag = None
    if state.as_of is not None and not is_copying:
        age = max(0.0, now - state.as_of)
        is_current = state.is_current and is_running and not feed.failures and age < _FRESH_SECONDS
        lag = max([0.0 if is_current else age, *queued_ages])
    reason = state.inconsistency
    if reason is not None:
        if is_copying:
            reason = "the first copy is not done"
        elif aside := [f"{total[word]:,} {word}" for word in _SET_ASIDE if total[word]]:
            reason = f"rows are set aside ({', '.join(aside)})"
        elif has_drifted:
            reason = "the target has yet to get a migration"
        elif total["queued"]:
            reason = reason or "rows are being sent one by one"
    return CopyStatus(
        capture=state.capture or None,
        rows_done=max(0, state.rows_done - total["queued"]) if is_copying else None,
        rows_in_all=state.rows_in_all,
        lag_seconds=lag,
        consistent=None if reason is None else not reason,
        inconsistency=reason or None,
        retained_bytes=state.retained_bytes,
        discarded=total["discarded"] * (reason is not None),
        tables={name: TableCopy(*each) for name, each in state.tables.items()},
    )
