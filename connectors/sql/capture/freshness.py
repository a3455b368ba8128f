"""Keeps what `status` says of a table feed. Each change of that costs a commit, so an idle feed changes it rarely."""

import time
from collections.abc import Mapping

from restante.connectors.sql.capture.base import Capture
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.table_rows import TableRows
from restante.runtime.store.node import CopyState, TableCopy
from restante.topology.errors import Unavailable, UsageError

_SECONDS = 5.0  # between two readings of what changes by itself


class Freshness:
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture
        self._as_of: float | None = None
        self._is_current = False
        self._retained: int | None = None
        self._estimates: dict[str, int] = {}  # of the rows of each table whose first copy this worker has seen
        self._measure_at = 0.0

    def reached(self, instant: float) -> None:
        """All that the source had then has been read."""
        self._as_of, self._is_current = instant, True

    def fell_behind(self) -> None:
        self._is_current = False

    def measure(self, tables: Mapping[str, TableRows], cursor: Cursor) -> None:
        """Call it outside the reader's transactions, or inside the one of a one-off copy."""
        try:
            for name, rows in tables.items():
                if name not in self._estimates and not cursor.copied[name].done:
                    self._estimates[name] = rows.table.reader.estimate(rows.table.bound.table)
            if self._capture and time.monotonic() > self._measure_at:
                self._retained, self._measure_at = self._capture.retained_bytes(), time.monotonic() + _SECONDS
        except (Unavailable, UsageError):  # the feed meets the same, and says so
            return

    def state(
        self, stored: CopyState, cursor: Cursor, inconsistency: str | None, *, is_stored_anyway: bool
    ) -> CopyState:
        as_of, copied = self._as_of or stored.as_of, cursor.copied
        if not is_stored_anyway and stored.is_current and self._is_current and as_of and stored.as_of:
            as_of = stored.as_of if 0 <= as_of - stored.as_of < _SECONDS else as_of
        done = sum(progress.rows_read for progress in copied.values())
        tables = {
            name: TableCopy(each.rows_read, None if each.done else max(each.rows_read, self._estimates.get(name, 0)))
            for name, each in copied.items()
        }
        unread = [each.rows_in_all - each.rows_done for each in tables.values() if each.rows_in_all is not None]
        return CopyState(
            self._capture.kind if self._capture else "",
            self._retained,
            done * bool(unread),
            done + sum(unread) if unread else None,
            as_of,
            self._is_current,
            inconsistency,
            tables if unread else {},
        )
