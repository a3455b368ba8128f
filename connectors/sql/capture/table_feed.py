"""Publishes tables: first the rows that are there, then each change. A table whose changes may have gone unseen is
levelled, while the others flow.

One worker does all that, and always reads a row as it is at that moment. So whichever read of a row comes last is the
newest, and an old page of the first copy cannot overtake a change.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.reconciliation import FeedContext, Reconciliation, Steps
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.staleness import StalenessChecks
from restante.connectors.sql.capture.table_rows import Current, TableRows, joined
from restante.connectors.sql.capture.triggers import (
    ADDED,
    ANY_ROW,
    ARRIVED,
    KEYED,
    LABEL_LENGTH,
    REMOVED,
    REPAIR,
    ROWS_A_ROUND,
    Capture,
    Entry,
    label_of,
)
from restante.connectors.sql.full_checks import FullChecks
from restante.connectors.sql.reader import Altered, CastFailed, Locked, SqlReader
from restante.runtime.messages.codec import Codecs
from restante.runtime.ports.source import Forked, Pulled, Recall
from restante.runtime.ports.target import Row
from restante.topology.classes import DELETED
from restante.topology.errors import InvalidMessage, TopologyError, Unavailable, UsageError
from restante.topology.tables import TableMapping

_REST = 4  # times as long as levelling a table took, before it is levelled again
_RETRY_SECONDS = 1.0
Pairs = Iterator[tuple[Pulled, Any]]


class TableFeed:
    def __init__(
        self,
        reader: SqlReader,
        capture: Capture | None,
        target: SqlReader | None,
        mappings: Mapping[str, TableMapping],
        codecs: Codecs,
        recall: Recall,
    ) -> None:
        self._reader = reader
        self._capture = capture
        self._tables = SourceTables(reader, capture, mappings, codecs)
        self._feed = FeedContext(target, recall, not capture, self._log_mark, self._relinked)
        self._full_checks = FullChecks()
        self._cursor = Cursor()
        self._is_stored = False  # whether all that was yielded has been, so that what is in memory holds
        self._has_started = False  # from the stored cursor
        self._is_overtaken = False  # the last look or round was, by a migration
        self._work: Steps[None] | None = None
        self._reconciling: dict[str, Reconciliation] = {}
        self._rests: dict[str, float] = {}  # by class, until when
        self._staleness = StalenessChecks(target, recall)
        self._errors: dict[str, str] = {}  # of the last read
        self._locked: set[str] = set()  # labels of tables that a migration has, until the next look
        self._uncounted: set[str] = set()
        self._owed: dict[str, int] | None = None  # by class, the reasons for levelling that a drain has found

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
        return [*(self._errors | self._tables.held).values(), *extra, *unlike]

    def has_caught_up(self) -> bool:
        if not self._capture:
            return True
        is_blind = self._is_overtaken or bool(self._locked)
        if self._full_checks.is_hurried and self._owed is None and not is_blind:
            self._owed = {name: progress.asked for name, progress in self._cursor.copied.items()}
        is_busy = is_blind or self._owed is None or any(map(self._is_owed, [*self._reconciling, *self._due()]))
        if is_done := self._full_checks.has_caught_up(is_busy=is_busy):
            self._owed = None
        return is_done

    def _is_owed(self, name: str) -> bool:
        """Whether a drain waits for its levelling. Later reasons do not count, or beside writers it might never end."""
        progress = self._cursor.copied[name]
        return self._owed is not None and (not progress.done or progress.reconciled < self._owed.get(name, 0))

    def pull(self, stored: Any) -> Pairs:
        is_new, self._is_stored = not self._is_stored, False
        if is_new:
            self._cursor, self._work, self._owed = Cursor.of(stored), None, None
            self._has_started, self._staleness.writes = False, {}
            self._full_checks.ask()
            self._stop_reconciling()
        try:
            for pulled in self._follow(self._capture) if self._capture else self._copy():
                yield pulled, self._cursor.plain()
        except Forked as error:
            error.cursor = self._after_restore().plain()
            raise
        self._is_stored = True

    def _after_restore(self) -> Cursor:
        """If it was the data folder, its record of what has been sent is behind the receivers."""
        for name, progress in self._cursor.copied.items():
            progress.ask()
            progress.count = None
            if (rows := self._tables.readable.get(name)) and not rows.mapping.mirror:
                progress.done, progress.after = False, None
        return Cursor(copied=self._cursor.copied)

    def _copy(self) -> Iterator[Pulled]:
        """A copy is of one instant. If its snapshot is lost, what was read under that is levelled under the next."""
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
                yield Pulled()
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
            if self._work and (step := next(self._work, False)) is False:
                self._work = None
            elif self._work and step is not None:
                is_busy = True
                yield step  # type: ignore[misc]
            if not is_busy:
                return

    def _has_news(self, capture: Capture) -> bool:
        try:
            return capture.has_news(self._cursor)
        except UsageError:  # the log has moved
            self._full_checks.ask()
            return False

    def _check_tables(self, capture: Capture) -> bool:
        """Notices what fires no trigger. Returns whether it could."""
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
                    self._give_up(name)
                for name, rows in tables.readable.items():
                    self._check(capture, name, rows, is_new=is_new)
            for name, progress in copied.items():
                progress.is_held = name not in tables.readable or name in self._errors
            self._staleness.check_accepts(self._cursor)
            for name in self._uncounted & tables.readable.keys():
                self._staleness.check_count(capture, tables.readable[name], copied[name], self._cursor)
                self._uncounted.remove(name)
            readable = {name: copied[name] for name in tables.readable}
            self._staleness.check_writes(capture, readable, is_hurried=self._full_checks.is_hurried)
        self._has_started = True
        return True

    def _check(self, capture: Capture, name: str, rows: TableRows, *, is_new: bool) -> None:
        version, copied = self._tables.versions[name], self._cursor.copied
        if name not in copied:
            copied[name] = self._staleness.first_progress(rows, version)
        elif self._staleness.check_version(capture, rows, copied[name], version):
            self._rests.pop(name, None)
            self._uncounted.add(name)
            self._give_up(name)
        elif is_new:
            self._staleness.check_target(rows, copied[name])
        if rows.record.is_kept:
            copied[name].editions[rows.record.edition] = rows.table.bound.key

    def _give_up(self, name: str) -> None:
        if reconciliation := self._reconciling.pop(name, None):
            reconciliation.close()

    def _round(self, capture: Capture) -> tuple[Pulled | None, bool]:
        """Rows first, parents before children; then deletes, children before parents. And whether there are more."""
        tables, cursor, relinked = self._tables, self._cursor, list[Pulled]()
        try:
            with self._reader.reading(is_patient=False):
                entries, has_gap = capture.take(cursor, self._locked)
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
        return changes, len(entries) >= ROWS_A_ROUND

    def _current(
        self, capture: Capture, rows: TableRows, entries: Sequence[Entry], relinked: list[Pulled]
    ) -> Current | None:
        name = rows.codec.name
        try:
            current = rows.current(keys := capture.changed_keys(rows.table, entries, KEYED))
            if self._tables.relinked(name):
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
            self._note_sent(name, keys)
            return current
        return None

    def _note_sent(self, name: str, keys: Sequence[Row]) -> None:
        if name in self._reconciling:
            self._reconciling[name].note_logged(keys)

    def _changes(self, read: dict[str, Current], relinked: list[Pulled]) -> Pulled:
        readable, copied, deletes = self._tables.readable, self._cursor.copied, []
        for name, current in reversed(read.items()):
            children = (copied.get(child) for child in self._tables.lineage.children(name))
            # A handler must hear of the children's deletes first, and levelling may be about to find some.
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
        capture = self._capture
        last = capture.last_id() if capture else 0
        return lambda: not capture or capture.is_read_up_to(self._cursor, last)

    def _relinked(self, name: str, keys: Sequence[Row]) -> Pulled:
        """Inside a transaction."""
        parts = []
        for child, join in self._tables.relinked(name) if keys else ():
            own = child.table.referring(self._tables.readable[name].table, join, keys)
            parts.append(child.puts(child.current(own).rows))
            self._note_sent(child.codec.name, own)
        return joined(parts)

    def _due(self) -> list[str]:
        copied, now = self._cursor.copied, time.monotonic()
        due = [name for name in self._tables.readable if not copied[name].is_reconciled]
        hurried = {name for name in due if (not self._capture or self._is_owed(name)) and name not in self._errors}
        rested = [name for name in due if self._rests.get(name, 0) <= now or name in hurried]
        # Those that rest go along with an ancestor, or their deletes would come after its own.
        return [name for name in due if name in rested or self._tables.lineage.ancestors(name).intersection(rested)]

    def _reconcile(self, names: Sequence[str]) -> Steps[None]:
        readable, copied = self._tables.readable, self._cursor.copied
        self._reconciling = {name: Reconciliation(readable[name], copied[name], self._feed) for name in names}
        spent: dict[str, float] = defaultdict(float)
        for phase, order in ((Reconciliation.puts, names), (Reconciliation.deletes, names[::-1])):
            for name in order:
                began = time.monotonic()
                yield from self._while_unchanged(name, phase)
                spent[name] += time.monotonic() - began
        for name in self._reconciling:
            self._errors.pop(name, None)
            self._rests[name] = time.monotonic() + _REST * spent[name]
        self._staleness.spent |= spent
        self._stop_reconciling()
        yield Pulled()

    def _while_unchanged(self, name: str, phase: Callable[[Reconciliation], Steps[None]]) -> Steps[None]:
        if not (reconciliation := self._reconciling.get(name)):
            return
        try:
            for step in phase(reconciliation):
                yield step
                if name not in self._reconciling:
                    return
        except (Unavailable, UsageError) as error:
            if not self._capture:
                raise
            if not isinstance(error, Locked | Altered):
                self._errors[name] = f"The table {reconciliation.rows.mapping.table!r} cannot be compared: {error}"
            self._give_up(name)
            self._rests[name] = time.monotonic() + _RETRY_SECONDS
            self._full_checks.ask()

    def _stop_reconciling(self) -> None:
        for name in list(self._reconciling):
            self._give_up(name)

    def _readable(self, name: str) -> TableRows:
        """As it is now, for a call that may come from outside a pull."""
        if (
            not (rows := self._tables.readable.get(name))
            or self._reader.tables().get(rows.table.bound.table.name) != rows.table.bound.table
        ):
            readable, held = self._tables.bound()
            if name in held:
                raise TopologyError(held[name])
            return readable[name]
        return rows

    def keys(self, name: str) -> Iterator[Any]:
        """The snapshot of a table's class."""
        after, rows = None, self._readable(name)
        while not rows.mapping.is_keyless:
            with self._reader.reading():
                page, after = rows.table.page(after)
            yield from rows.codec.typed_keys(rows.codec.keys_from_target(rows.table.keys_of(page))) if page else ()
            if after is None:
                return

    def form(self, name: str, key: Any) -> Any:
        """The former of a table's class, for keys that an operator or a program registers."""
        if self._tables.mappings[name].is_keyless:
            raise InvalidMessage(
                f"{name} has no key to read a row by; use `restante verify --repair`, and discard this."
            )
        with self._reader.reading():
            rows = self._readable(name)
            current = rows.current(rows.codec.key_rows(keys := rows.codec.keys([key])))
        made = dict(rows.puts(current.rows).states).get(name, {}).get(keys[0], DELETED)
        if isinstance(made, Exception):
            raise made
        return made
