"""Publishes tables: first the rows that are there, and then each change.

A table whose changes may have gone unseen is reconciled (compared, and the differences sent) while the others flow.

One worker does all that, and always reads a row as it is at that moment. So whichever read of a row comes last is the
newest, and an old page of the first copy cannot overtake a change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from restante.connectors.sql.capture.base import (
    ADDED,
    ANY_ROW,
    ARRIVED,
    KEYED,
    LABEL_LENGTH,
    REMOVED,
    REPAIR,
    Capture,
    Entry,
    label_of,
)
from restante.connectors.sql.capture.lookups import RowLookups
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.reconciler import Reconciler
from restante.connectors.sql.capture.reconciliation import FeedContext, Steps
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.staleness import StalenessChecks
from restante.connectors.sql.capture.table_rows import Current, TableRows, joined
from restante.connectors.sql.full_checks import FullChecks
from restante.connectors.sql.reader import Altered, CastFailed, Locked, SqlReader
from restante.runtime.messages.codec import Codecs
from restante.runtime.ports.source import Forked, PublishedRows, Pulled
from restante.runtime.ports.target import Row
from restante.topology.errors import TopologyError, UsageError
from restante.topology.tables import TableMapping

Pairs = Iterator[tuple[Pulled, Any]]


class TableFeed:
    def __init__(
        self,
        reader: SqlReader,
        capture: Capture | None,
        target: SqlReader | None,
        mappings: Mapping[str, TableMapping],
        codecs: Codecs,
        recall: PublishedRows,
    ) -> None:
        self._reader = reader
        self._capture = capture
        self._tables = SourceTables(reader, capture, mappings, codecs)
        self.lookups = RowLookups(reader, self._tables)
        self._full_checks = FullChecks()
        self._cursor = Cursor()
        self._is_stored = False  # all that was yielded has been stored, so the cursor in memory is still true
        self._has_started = False  # the capture has been started from the stored cursor
        self._is_overtaken = False  # a migration has cut short the last full check or round
        self._work: Steps[None] | None = None
        self._staleness = StalenessChecks(target, recall)
        self._errors: dict[str, str] = {}  # by class, why its last read failed
        feed = FeedContext(target, recall, not capture, self._log_mark, self._relinked)
        self._reconciler = Reconciler(feed, self._errors, self._full_checks)
        self._locked: set[str] = set()  # the labels of tables that are skipped, as locked, until the next full check
        self._uncounted: set[str] = set()  # the classes whose rows the next full check is to count
        self._owed: dict[str, int] | None = None  # during a drain: each class's `asked` when that began

    def problems(self) -> list[str]:
        extra = [
            f"The target's table {self._tables.mappings[name].table!r} has {progress.extra:,} "
            f"row{'s' * (progress.extra > 1)} that the source lacks. Run the sync with --delete, or with --keep-extra."
            for name, progress in self._cursor.copied.items()
            if progress.extra and name in self._tables.mappings
        ]
        unlike = [
            f"The table {mapping.table!r} differs in {progress.unlike:,} of its rows, whose changes release 0.1 has "
            "missed. Run `restante verify --repair`."
            for name, mapping in self._tables.mappings.items()
            if (progress := self._cursor.copied.get(name)) and progress.unlike
        ]
        own = self._capture.problems() if self._capture else []
        return [*(self._errors | self._tables.held).values(), *extra, *unlike, *own]

    def has_caught_up(self) -> bool:
        if not self._capture:
            return True
        is_blind = self._is_overtaken or bool(self._locked)
        if self._full_checks.is_hurried and self._owed is None and not is_blind:
            self._owed = {name: progress.asked for name, progress in self._cursor.copied.items()}
        is_busy = is_blind or self._owed is None or any(map(self._is_owed, [*self._reconciler.running, *self._due()]))
        if is_done := self._full_checks.has_caught_up(is_busy=is_busy):
            self._owed = None
        return is_done

    def _is_owed(self, name: str) -> bool:
        """Whether a drain waits for the table. It ignores later requests, or beside busy writers it might never end."""
        progress = self._cursor.copied[name]
        return self._owed is not None and (not progress.done or progress.reconciled < self._owed.get(name, 0))

    def pull(self, stored: Any) -> Pairs:
        is_new, self._is_stored = not self._is_stored, False
        if is_new:
            self._cursor, self._work, self._owed = Cursor.of(stored), None, None
            self._has_started, self._staleness.writes = False, {}
            self._full_checks.ask()
            self._reconciler.give_up_all()
        try:
            for pulled in self._follow(self._capture) if self._capture else self._copy():
                yield pulled, self._cursor.plain()
        except Forked as error:
            error.cursor = self._after_restore().plain()
            raise
        self._is_stored = True

    def _after_restore(self) -> Cursor:
        """The cursor to go on from once an operator has accepted a restore.

        If the data folder was restored, its record of sent rows is behind the receivers, so the table is copied again.
        """
        for name, progress in self._cursor.copied.items():
            progress.ask()
            progress.count = None
            if (rows := self._tables.readable.get(name)) and not rows.mapping.mirror:
                progress.done, progress.after = False, None
        return Cursor(copied=self._cursor.copied)

    def _copy(self) -> Iterator[Pulled]:
        """Copies the tables as of one instant. If the snapshot is lost, they are reconciled under a new one."""
        copied = self._cursor.copied
        while not all(name in copied and copied[name].is_reconciled for name in self._tables.mappings):
            with suppress(Altered), self._reader.snapshot():
                self._tables.refresh()
                for text in self._tables.held.values():
                    raise TopologyError(f"{text} Run it again.")
                for name, rows in self._tables.readable.items():
                    if name not in copied:
                        copied[name] = self._staleness.first_progress(rows)
                    elif rows.mapping.is_copied:
                        copied[name].done = True
                        copied[name].ask()
                yield Pulled()
                yield from (pulled or Pulled() for pulled in self._reconcile(self._due()))

    def _follow(self, capture: Capture) -> Iterator[Pulled]:
        while True:
            if has_checked := self._full_checks.is_due():
                self._is_overtaken = not self._check_tables(capture)
                has_moved = self._has_started and capture.skip_idle(self._cursor)
                yield Pulled()
                if has_moved:
                    capture.confirm(self._cursor)
            if not self._has_started:
                return
            is_busy = False
            if has_checked or self._has_news(capture):
                changes, is_busy = self._round(capture)
                if changes is not None:
                    yield changes
                    capture.confirm(self._cursor)
            if not self._work and (due := self._due()):
                self._work = self._reconcile(due)
            if (step := self._next_step()) is not None:
                is_busy = True
                yield step
            if not is_busy:
                return

    def _next_step(self) -> Pulled | None:
        """Takes one step of the reconciliation that is under way. None if there is none, or it has to wait."""
        try:
            return next(self._work) if self._work else None
        except StopIteration:
            self._work = None
            return None

    def _has_news(self, capture: Capture) -> bool:
        try:
            return capture.has_news(self._cursor)
        except UsageError:  # the log has moved
            self._full_checks.ask()
            return False

    def _check_tables(self, capture: Capture) -> bool:
        """The full check, which notices changes that fire no trigger. Returns False if a migration was in the way."""
        tables, copied, is_new = self._tables, self._cursor.copied, not self._has_started
        with self._full_checks.taking():
            self._locked.clear()
            try:
                has_changed = tables.refresh()
            except (Locked, Altered):  # by a migration that is still going on
                return False
            if is_new:
                capture.start(self._cursor)
                self._uncounted = set(tables.mappings)
            if has_changed or is_new:
                for name in copied.keys() - tables.readable.keys():  # its rows in the log are passed over
                    copied[name].ask()
                    self._reconciler.give_up(name)
                for name, rows in tables.readable.items():
                    self._check(capture, name, rows, is_new=is_new)
            for name, progress in copied.items():
                progress.is_held = name not in tables.readable or name in self._errors
            self._staleness.check_accepts(self._cursor)
            for name in self._uncounted & tables.readable.keys():
                self._staleness.check_count(capture, tables.readable[name], copied[name], self._cursor)
                self._uncounted.remove(name)
            readable = {name: copied[name] for name in tables.readable}
            self._staleness.check_writes(
                capture, readable, self._reconciler.seconds_for_all, is_hurried=self._full_checks.is_hurried
            )
        self._has_started = True
        return True

    def _check(self, capture: Capture, name: str, rows: TableRows, *, is_new: bool) -> None:
        version, copied = self._tables.versions[name], self._cursor.copied
        if name not in copied:
            copied[name] = self._staleness.first_progress(rows, version)
        elif self._staleness.check_version(capture, rows, copied[name], version):
            self._reconciler.end_pause(name)
            self._uncounted.add(name)
            self._reconciler.give_up(name)
        elif is_new:
            self._staleness.check_target(rows, copied[name])
        if rows.record.is_kept:
            copied[name].editions[rows.record.edition] = rows.table.bound.key

    def _round(self, capture: Capture) -> tuple[Pulled | None, bool]:
        """Reads one batch of the log. Returns its changes, and whether more entries may be waiting."""
        tables, cursor, relinked = self._tables, self._cursor, list[Pulled]()
        try:
            with self._reader.reading(is_patient=False):
                entries, has_gap, has_more, _ = capture.take(cursor, self._locked)
                by_class = defaultdict(list)
                for entry in entries:
                    by_class[tables.labels.get(entry.label[:LABEL_LENGTH])].append(entry)
                read = {
                    name: self._current(capture, rows, by_class[name], relinked)
                    for name, rows in tables.readable.items()
                    if name in by_class
                }
        except (Locked, Altered):
            self._is_overtaken = True
            self._full_checks.ask()
            return None, False
        if not (taken := [entry for entry in entries if entry.label[:LABEL_LENGTH] not in self._locked]):
            return None, bool(entries)
        for name, progress in cursor.copied.items():
            own = [
                entry.label[LABEL_LENGTH:]
                for entry in by_class.get(name, ())
                if entry.label[:LABEL_LENGTH] not in self._locked
            ]
            if has_gap or (own and not read.get(name)) or any(mark.endswith((ANY_ROW, REPAIR)) for mark in own):
                progress.ask()
            progress.is_repair |= REPAIR in own
            if own and progress.count is not None:
                progress.count += sum(mark.startswith(ADDED) - mark.startswith(REMOVED) for mark in own)
                self._uncounted.add(name)
        capture.advance(cursor, taken)
        changes = self._changes({name: current for name, current in read.items() if current}, relinked)
        return changes, has_more

    def _current(
        self, capture: Capture, rows: TableRows, entries: Sequence[Entry], relinked: list[Pulled]
    ) -> Current | None:
        name = rows.codec.name
        try:
            current = rows.current(keys := capture.changed_keys(rows.table, entries, KEYED))
            if self._tables.referring_by_value(name):
                relinked.append(self._relinked(name, capture.changed_keys(rows.table, entries, ARRIVED)))
        except (Locked, Altered):
            if not capture.can_skip:
                raise
            self._locked.add(label_of(rows.table.bound))
        except CastFailed:  # they were logged when the key had another type
            pass
        except UsageError as error:
            self._errors[name] = f"The table {rows.mapping.table!r} cannot be read: {error}"
        else:
            self._reconciler.note_sent(name, keys)
            return current
        return None

    def _changes(self, read: dict[str, Current], relinked: list[Pulled]) -> Pulled:
        """Puts come first, parents before children. Then come deletes, children before parents."""
        readable, copied, deletes = self._tables.readable, self._cursor.copied, []
        for name, current in reversed(read.items()):
            children = (copied.get(child) for child in self._tables.lineage.children(name))
            # A handler must hear of the children's deletes first, and a reconciliation may be about to find some.
            if (
                current.gone
                and not readable[name].mapping.mirror
                and any(child and child.asked > child.reconciled and not child.is_survey for child in children)
            ):
                copied[name].ask()
            else:
                deletes.append(readable[name].deletes(current.gone))
        return joined([*(readable[name].puts(current.rows) for name, current in read.items()), *relinked, *deletes])

    def _log_mark(self) -> Callable[[], bool]:
        """Gives a test of whether the log has been read up to where it ends at this moment."""
        capture = self._capture
        last = capture.last_id() if capture else 0
        return lambda: not capture or capture.is_read_up_to(self._cursor, last)

    def _relinked(self, name: str, keys: Sequence[Row]) -> Pulled:
        """The rows of other tables that these rows have become the parents of. Call it inside a transaction."""
        parts = []
        for child, join in self._tables.referring_by_value(name) if keys else ():
            own = child.table.referring(self._tables.readable[name].table, join, keys)
            parts.append(child.puts(child.current(own).rows))
            self._reconciler.note_sent(child.codec.name, own)
        return joined(parts)

    def _due(self) -> list[str]:
        copied = self._cursor.copied
        due = [name for name in self._tables.readable if not copied[name].is_reconciled]
        hurried = {name for name in due if (not self._capture or self._is_owed(name)) and name not in self._errors}
        ready = [name for name in due if not self._reconciler.is_paused(name) or name in hurried]
        # A paused table goes along with its ancestor, or its deletes would come after the ancestor's.
        return [name for name in due if name in ready or self._tables.lineage.ancestors(name).intersection(ready)]

    def _reconcile(self, names: Sequence[str]) -> Steps[None]:
        return self._reconciler.steps([self._tables.readable[name] for name in names], self._cursor.copied)
