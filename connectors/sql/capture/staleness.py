"""Tells when a table has to be reconciled, because it may have changed with no trigger firing."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from restante.connectors.sql.capture.base import Capture, LogPosition, label_of
from restante.connectors.sql.capture.progress import Cursor, Progress
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.reader import Locked, SqlReader
from restante.connectors.sql.schema import Version, find_name, tag
from restante.runtime.messages.keys import digest
from restante.runtime.ports.source import PublishedRows
from restante.topology.errors import UsageError

_SWEEP_SECONDS, _SWEEP_FACTOR = 120.0, 100


class _Sweep(NamedTuple):
    """When `check_writes` last asked for a table to be reconciled."""

    writes: object  # what `Capture.unlogged_writes` gave then
    at: float


class StalenessChecks:
    def __init__(self, target: SqlReader | None, recall: PublishedRows) -> None:
        self._target = target
        self._recall = recall
        self.writes: dict[str, _Sweep] = {}  # by class

    def _is_empty(self, rows: TableRows) -> bool:
        """Whether nothing of the table is known to have arrived."""
        if not self._target:
            return not next(self._recall.sent(rows.codec.name))
        tables = self._target.recent_tables()
        return not (name := find_name(rows.mapping.table, tables)) or self._target.is_empty(tables[name].own_rows)

    def first_progress(self, rows: TableRows, version: Version | None = None) -> Progress:
        progress, mirror = Progress(_stamp(rows), version), rows.mapping.mirror
        progress.target_oid = mirror.target_oid if mirror else 0
        if not rows.mapping.is_copied:
            progress.done = True
        elif self._is_empty(rows):
            progress.is_owned, progress.is_joining = True, rows.record.is_kept and not mirror
        else:
            progress.done, progress.asked = bool(mirror), 1
        return progress

    def check_version(self, capture: Capture, rows: TableRows, progress: Progress, version: Version) -> bool:
        """Returns whether the table has changed, so that a reconciliation that is under way has to begin anew."""
        has_changed = False
        if isinstance(progress.stamp, list) and progress.stamp == _released_stamp(capture, rows):
            progress.ask()
            progress.is_survey = not rows.mapping.is_keyless or progress.done
        elif progress.stamp != _stamp(rows) or not (progress.version and version.keeps_values_of(progress.version)):
            progress.done, progress.after, progress.count, has_changed = True, None, None, True
            progress.ask()
        if (mirror := rows.mapping.mirror) and mirror.target_oid != progress.target_oid:  # it may hold anybody's rows
            progress.is_owned, progress.target_oid = False, mirror.target_oid
        progress.stamp, progress.version = _stamp(rows), version
        return has_changed

    def check_target(self, rows: TableRows, progress: Progress) -> None:
        """Runs at a start, since somebody may have emptied the target or deleted its extra rows meanwhile."""
        if progress.extra or (progress.is_reconciled and rows.mapping.mirror and self._is_emptied(rows)):
            progress.ask()

    def _is_emptied(self, rows: TableRows) -> bool:
        reader = rows.table.reader
        if not self._is_empty(rows):
            return False
        with suppress(Locked, UsageError), reader.reading(is_patient=False):
            return not reader.is_empty(rows.table.bound.rows)
        return True

    @staticmethod
    def check_count(capture: Capture, rows: TableRows, progress: Progress, position: LogPosition) -> None:
        with suppress(UsageError), capture.reader.reading():  # the table has just gone, which the next full check shows
            count = capture.unlogged_count(rows.table.bound, position)
            if progress.count not in (None, count):
                progress.ask()
            progress.count = count

    def check_writes(
        self, capture: Capture, copied: dict[str, Progress], seconds_for_all: float, *, is_hurried: bool
    ) -> None:
        """Sweeps all tables now and then, if the database has been written to and a write could pass the triggers.

        Such writes are rare, so the pause is long. A drain skips it only once, or beside a busy application the drain
        would never end.
        """
        now, writes = time.monotonic(), capture.unlogged_writes()
        rest = max(_SWEEP_SECONDS, _SWEEP_FACTOR * seconds_for_all)
        for name, progress in copied.items():
            will_be_read = progress.asked > progress.reconciled or not (progress.done or progress.after is not None)
            seen, since = self.writes.setdefault(name, _Sweep(writes if will_be_read else None, now))
            if writes != seen and (now > since + rest or (is_hurried and seen is None)) and not progress.is_survey:
                self.writes[name] = _Sweep(writes, now)
                progress.ask()

    def check_accepts(self, cursor: Cursor) -> None:
        """An operator has accepted that a sync's target was restored, or that a damaged frame is lost."""
        if self._target and (accepts := self._recall.accepts()) != cursor.accepts:
            cursor.accepts = accepts
            for progress in cursor.copied.values():
                progress.ask()


def _released_stamp(capture: Capture, rows: TableRows) -> list[Any]:
    """What release 0.1 has stored for a table whose triggers have never been missing since."""
    return [capture.tokens().get(label_of(rows.table.bound)), digest(rows.codec.field_names)]


def _stamp(rows: TableRows) -> str:
    mirror = rows.mapping.mirror
    return tag(rows.codec.field_names, rows.table.bound.columns, rows.table.bound.key, mirror and mirror.stamp)
