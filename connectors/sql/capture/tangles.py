"""Decides when a cut of a few tables should try to free messages that are stuck.

Rows that refer to unique values change parents without changing, and a cascade at the target moves them without a
message. So messages for a state that the source really has can stand in each other's way. A cut needs no order among
them. It is refused if one of the rows is truly bad, so each try pauses longer than the last.
"""

import time

from restante.connectors.sql.capture.source_tables import SourceTables
from restante.runtime.ports.source import Backlog, PublishedRows

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0
_PAUSE_FACTOR = 4  # a pause is at least so many times as long as the try before it
_HURRIED_TRIES = 3  # for which a drain waits, unless one is refused


class Tangles:
    def __init__(self, tables: SourceTables, recall: PublishedRows) -> None:
        self._tables = tables
        self._recall = recall
        self._pause, self._due_at = _FIRST_PAUSE_SECONDS, 0.0
        self._hurried_tries = _HURRIED_TRIES
        self._is_owed = False

    def holds_drain(self) -> bool:
        """Whether a try has been due since this was last asked."""
        is_owed, self._is_owed = self._is_owed, False
        return is_owed

    def due(self, backlog: Backlog, is_hurried: bool, *, has_news: bool) -> set[str]:
        """The classes to cut once the messages rest: each that is stuck and referred to by value, and its descendants.

        A drain that has read the whole log also waits to see whether moving messages get stuck.
        """
        if not is_hurried:
            self._hurried_tries = _HURRIED_TRIES
        is_urgent = is_hurried and not has_news and bool(self._hurried_tries)
        if backlog.has_pause or backlog.is_stopped or not (is_urgent or time.monotonic() > self._due_at):
            return set()
        tables, may_be_stuck = self._tables, backlog.waiting or backlog.needs_time or (is_urgent and backlog.queued)
        parents = filter(tables.referring_by_value, tables.readable) if may_be_stuck else ()
        stuck = {
            name
            for name in parents
            if any(is_urgent or not is_moving for is_moving in self._recall.unsettled(name).values())
        }
        if not stuck:
            self._pause, self._due_at = _FIRST_PAUSE_SECONDS, time.monotonic() + _FIRST_PAUSE_SECONDS
        self._is_owed |= is_urgent and bool(stuck)
        return {name for name in tables.readable if name in stuck or stuck & tables.lineage.ancestors(name)}

    def note_try(self, seconds: float, *, is_applied: bool) -> None:
        self._due_at = time.monotonic() + max(self._pause, _PAUSE_FACTOR * seconds)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._hurried_tries = max(self._hurried_tries - 1, 0) * is_applied
