"""Reconciles one table: copies it if it is new, or else compares it with what has arrived and sends the differences.

The feed reads the log between any two steps. A row that the log names is left to the feed, and a row that differs is
read once more just before it is sent. So nothing that is sent here is older than what the feed has sent.
"""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from restante.connectors.sql.capture.progress import Progress
from restante.connectors.sql.capture.row_record import is_storable
from restante.connectors.sql.capture.table_rows import Current, TableRows, joined
from restante.connectors.sql.comparison import (
    EXTRA,
    MISSING,
    SOURCE,
    TARGET,
    Comparison,
    Difference,
    Fingerprinter,
    fingerprinters,
)
from restante.connectors.sql.reader import Locked, SqlReader
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.messages.frames import Key
from restante.runtime.messages.keys import digest
from restante.runtime.ports.source import PublishedRows, Pulled
from restante.runtime.ports.target import Row
from restante.topology.errors import InvalidMessage
from restante.topology.tables import Extra

T = TypeVar("T")
Steps = Generator[Pulled | None, None, T]  # None says that there is nothing to do just now
Mark = Callable[[], bool]  # tests whether the log has been read up to where it ended at some moment
_KEYS_A_STEP = 1024
_LOCK_SECONDS = 5.0  # then the table gives way to the next, and begins anew later


@dataclass
class FeedContext:
    """What a reconciliation needs of its feed."""

    target: SqlReader | None  # of a sync
    recall: PublishedRows
    is_one_off: bool  # a copy with no capture, which waits for a locked table and fails on any error
    is_log_read: Callable[[], Mark]  # for its present end
    relinked: Callable[[str, Sequence[Row]], Pulled]  # the rows that refer to unique values of these rows
    is_cut: bool = False  # the differences go straight to the target, and no message moves meanwhile


class Reconciliation:
    """`puts` runs first and `deletes` later, so that other tables' steps can come in between."""

    def __init__(self, rows: TableRows, progress: Progress, feed: FeedContext) -> None:
        self.rows = rows
        self._progress = progress
        self._feed = feed
        self._name = rows.codec.name
        self._is_keyless = rows.mapping.is_keyless
        self._asked, self._is_repair, self._is_survey = progress.asked, progress.is_repair, progress.is_survey
        self._uses_target = bool(feed.target)
        self._comparison = Comparison(is_keyless=self._is_keyless)
        self._source, self._target = rows.fingerprinter, rows.fingerprinter
        self._logged: dict[str, Row] = {}
        self._touched: set[str] = set()  # the rows that the log has named since this began, or that were under way
        self._unsettled: list[Row] = []
        self._spared: set[str] = set()
        self._is_compared = False
        self._has_begun = False

    def close(self) -> None:
        self._comparison.close()

    def note_logged(self, keys: Sequence[Row]) -> None:
        if self._has_begun:
            self._logged.update(zip(map(repr, keys), keys))

    @property
    def may_delete(self) -> bool:
        """Whether any row that the source lacks may be deleted."""
        mirror = self.rows.mapping.mirror
        is_allowed = not mirror or self._is_repair or self._progress.is_owned or mirror.extra is Extra.DELETE
        return is_allowed and not (self._is_survey or self._keeps_extra)

    @property
    def _keeps_extra(self) -> bool:
        return bool((mirror := self.rows.mapping.mirror) and mirror.extra is Extra.KEEP)

    def _untouched(self, differences: Sequence[Difference]) -> list[Difference]:
        logged, self._logged = list(self._logged.values()), {}
        self._touched.update(self._source.names(logged))
        return [each for each in differences if each.name not in self._touched]

    def _read(self, table: TableReader, action: Callable[[], T]) -> Steps[T]:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                with table.reader.reading(is_patient=self._feed.is_one_off):
                    return action()
            except Locked:
                if time.monotonic() > deadline:
                    raise
            yield None

    def _scan(
        self, table: TableReader, use: Callable[[list[Row], Any], Pulled | None], after: Any = None
    ) -> Steps[None]:
        while True:
            rows, after = yield from self._read(table, partial(table.page, after))
            yield use(rows, after) or Pulled()
            if after is None:
                return

    def puts(self) -> Steps[None]:
        progress, table = self._progress, self.rows.table
        if not progress.done and not self._is_keyless:
            yield from self._scan(table, self._copy, progress.after)
            if progress.reconciled == self._asked:
                return
        self._has_begun = True
        if self._is_survey and not self._uses_target:
            yield from self._scan(table, lambda rows, _: self.rows.record.adding(rows))
            return
        if self._uses_target and not self._is_survey:
            yield from self._settle_keyless() if self._is_keyless else self._resend_unsettled()
        elif self._uses_target and not self._is_keyless:
            self.note_logged(self._unsettled_keys())
        elif self._uses_target:
            while any(self._feed.recall.unsettled(self._name).values()):
                yield None
        yield from self._compare()
        for page in () if self._is_survey else self._comparison.differences():
            yield from self._spare([each.values for each in page if each.kind == MISSING])
            yield from self._send(self._untouched([each for each in page if each.kind != EXTRA]))

    def _copy(self, rows: list[Row], after: Any) -> Pulled:
        self._progress.done = after is None
        if after is None or is_storable(after):
            self._progress.after = after
        self._progress.rows_read += len(rows)
        is_overlapped = self._progress.is_joining and self._progress.has_early_rows
        return self.rows.puts(self.rows.record.unsent(self._feed.recall, rows) if is_overlapped else rows)

    def _unsettled_keys(self) -> list[Row]:
        keys: list[Row] = []
        for key in self._feed.recall.unsettled(self._name):
            try:
                (values,) = self.rows.codec.key_rows([key])
            except (InvalidMessage, TypeError, ValueError):  # it stands for a row whose key is not valid
                continue
            if len(values) == len(self.rows.table.bound.key):
                keys.append(values)
        return keys

    def _resend_unsettled(self) -> Steps[None]:
        """Rows with a message under way get a newer one, since the target does not show yet what that will do."""
        keys = self._unsettled_keys()
        for start in range(0, len(keys), _KEYS_A_STEP):
            current = yield from self._current(keys[start : start + _KEYS_A_STEP])
            self._unsettled += current.gone
            yield self.rows.puts(current.rows)
        self.note_logged(keys)

    def _settle_keyless(self) -> Steps[None]:
        """A digest does not say which row to read again. So this waits until no earlier message can apply."""
        left: dict[Key, bool] = {} if self._feed.is_cut else self._feed.recall.unsettled(self._name)
        cancelled: set[Key] = set()
        while left:
            logged = set(map(digest, self._logged.values()))
            if not any(left.values()):
                if not (stuck := [key for key in left if key not in cancelled and key not in logged]):
                    return
                cancelled.update(stuck)
                yield self.rows.cancellations(stuck)
            else:
                yield None
            now = self._feed.recall.unsettled(self._name)
            left = {key: now[key] for key in left if key in now and key not in logged}

    def _compare(self) -> Steps[None]:
        comparison, target = self._comparison, self._feed.target
        if target:
            source, self._target = fingerprinters(self.rows.table, target, target.recent_tables())
            yield from self._load(TARGET, self._target)
            self._source = source if comparison.counts[TARGET] else self._source  # else rows stay as they are spelled
        else:
            for fingerprints in self.rows.record.fingerprints(self._feed.recall):
                comparison.add(TARGET, fingerprints)
                yield Pulled()
        yield from self._load(SOURCE, self._source)
        self._is_compared = True

    def _load(self, side: int, fingerprinter: Fingerprinter) -> Steps[None]:
        # A row that the target has already is not sent, and is the source's all the same.
        records = side == SOURCE and self._uses_target and self._progress.recorded != self.rows.record.edition

        def use(rows: list[Row], _: object) -> Pulled:
            self._comparison.add(side, fingerprinter.fingerprints(rows) if rows else [])
            return self.rows.record.adding(rows if records else [])

        return self._scan(fingerprinter.table, use)

    def _current(self, keys: Sequence[Row]) -> Steps[Current]:
        return self._read(self.rows.table, lambda: self.rows.current(keys))

    def _spare(self, missing: list[Row]) -> Steps[None]:
        """The target may hold such a key in a spelling that is not known here, and then that row is not extra."""
        if missing and self._source.respells_keys and not (self._is_keyless or self._target.table.bound.clashing_key):
            twin = self._target.table
            found = yield from self._read(twin, lambda: twin.fetch(missing))
            self._spared.update(self._target.names(twin.keys_of(found)))

    def _send(self, differences: list[Difference]) -> Steps[None]:
        if self._is_keyless:
            parts: dict[bool, list[Row]] = {True: [], False: []}
            for each in differences:
                parts[self._uses_target and each.kind == MISSING].append((*each.values[:-1], each.copies))
            yield joined([self.rows.puts(rows, are_new=are_new) for are_new, rows in parts.items()])
            return
        keys = [each.values for each in differences]
        for part in self.rows.table.portions(keys):
            yield (yield from self._read(self.rows.table, partial(self._puts, part)))
        if not keys:
            yield Pulled()

    def _puts(self, keys: Sequence[Row]) -> Pulled:
        relinked = [self._feed.relinked(self._name, keys)] if self._comparison.counts[TARGET] else []
        return joined([self.rows.puts(self.rows.current(keys).rows), *relinked])

    def deletes(self) -> Steps[None]:
        progress, record = self._progress, self.rows.record
        for start in range(0, len(self._unsettled), _KEYS_A_STEP):
            yield self.rows.deletes((yield from self._current(self._unsettled[start : start + _KEYS_A_STEP])).gone)
        if self._is_compared:
            yield from self._handle_extra()
        if record.is_kept and progress.editions.keys() - {record.edition}:
            yield from record.clearing(self._feed.recall)
            progress.editions = {record.edition: progress.editions[record.edition]}
        progress.done, progress.reconciled, progress.recorded = True, self._asked, record.edition * record.is_kept
        if progress.asked == self._asked:
            progress.is_repair = progress.is_survey = False

    def _handle_extra(self) -> Steps[None]:
        extra, unlike, kept = 0, 0, list[Difference]()
        if not self.may_delete:
            is_read = self._feed.is_log_read()  # or a row whose delete is still in the log would count
            while not is_read():
                yield None
        for page in self._comparison.differences() if self._comparison.counts[TARGET] or self._is_survey else ():
            page = self._untouched(page)
            found = [each for each in page if each.kind == EXTRA and each.name not in self._spared]
            unlike += self._is_survey and sum(each.kind != EXTRA for each in page)
            if self.may_delete:
                yield from self._delete(found)
                continue
            extra += sum(each.copies for each in found)
            kept += found * (self.rows.record.is_kept and not self._is_survey)
            yield Pulled()
        if kept:
            yield from self._delete_own(kept)
        progress = self._progress
        progress.is_owned, progress.extra, progress.unlike = not extra, extra * (not self._keeps_extra), unlike

    def _delete_own(self, extra: list[Difference]) -> Steps[None]:
        """With --keep-extra: deletes those of the extra rows that this sync once sent."""
        twin, rows = self._target.table, [each.values for each in extra]
        if not self._is_keyless:  # their key may have been another then
            keys, rows = rows, []
            for part in twin.portions(keys):
                rows += yield from self._read(twin, partial(twin.fetch, part))
        by_name = {each.name: each for each in extra}
        for positions in self.rows.record.find(self._feed.recall, self._progress.editions, self._target, rows):
            names = self._target.names(twin.keys_of([rows[at] for at in positions]))
            yield from self._delete(self._untouched([by_name[name] for name in names if name in by_name]))

    def _delete(self, extra: list[Difference]) -> Steps[None]:
        if self._is_keyless:
            yield self.rows.deletes([self.rows.table.key_of(each.values) for each in extra])
            return
        current = yield from self._current(keys := [each.values for each in extra])
        # A key that has a row after all is recorded in another spelling, which goes.
        record = self.rows.record
        yield joined([record.removing(keys), record.adding(current.rows), self.rows.deletes(current.gone)])
