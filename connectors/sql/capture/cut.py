"""A cut: all that has changed in a sync's source since the last cut, read under one snapshot.

A target that had the last cut, and takes this one in a single transaction, shows only states that the source had.
"""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import NamedTuple

from restante.connectors.sql.capture.base import (
    ADDED,
    ARRIVED,
    KEYED,
    LABEL_LENGTH,
    Capture,
    Entry,
    by_class,
)
from restante.connectors.sql.capture.progress import Cursor, Progress
from restante.connectors.sql.capture.reconciliation import FeedContext, Reconciliation
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.staleness import StalenessChecks
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.comparison import fingerprinters
from restante.connectors.sql.reader import CastFailed
from restante.connectors.sql.schema import find_name
from restante.connectors.sql.spool import Spool
from restante.runtime.ports.source import Pulled
from restante.runtime.ports.target import Row

_WORTH_PIPING = 256  # rows
_MOST_SCANS = 4  # of a table with no key, one for each page of its changes; then comparing it is cheaper
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 100_000, 200  # keys, and the characters of one
_LEAVING = tuple(mark for mark in KEYED if mark not in ARRIVED)


class Refused(Exception):
    """The cut cannot be applied whole, so its rows have to go one by one."""


class NewRows(NamedTuple):
    """Rows that the log calls new, and that may pass undecoded."""

    key_query: str
    entries: list[Entry]


class _Logged(NamedTuple):
    """A table's part of one batch of the log."""

    entries: list[Entry]
    is_piped: bool  # its new rows are among the cut's `new_rows`


class _Collector(TableRows):
    """Puts into a cut what would otherwise become messages."""

    def __init__(self, rows: TableRows, cut: "Cut") -> None:
        vars(self).update(vars(rows))
        self._cut = cut

    def puts(self, rows: Sequence[Row], *, are_new: bool = False) -> Pulled:
        if new := rows and self._cut.unwritten(self, rows):
            self._cut.puts.add(self.as_fields(new, are_new) if self.mapping.is_keyless else new, self.codec.name)
        return self.record.adding(rows)

    def deletes(self, keys: Sequence[Row]) -> Pulled:
        cut, table, name = self._cut, self.table, self.codec.name
        if keys and self.mapping.is_keyless:
            cut.removals.add(self.as_fields(self.unlinked(keys, 0), False), name)
        elif whole := [key for key in keys if None not in key]:
            cut.deletes.add(whole, name)
        if not self.mapping.is_keyless and any(None in key for key in keys):
            if table.reader.has_nulls(table.bound.table, table.bound.key):
                raise Refused(f"a row of {self.mapping.table} has NULL in its key")
        if (forgotten := self.record.removing(keys)).sent:
            cut.forgotten.add(forgotten)
        return Pulled()


class Cut:
    """Its spools hold pages by class. Nothing of the cursor changes until the cut has been applied."""

    def __init__(
        self, capture: Capture, tables: SourceTables, cursor: Cursor, feed: FeedContext, *, follows_on: bool
    ) -> None:
        """`follows_on` says that the target has the last cut, and nothing that the log is yet to give."""
        self._capture = capture
        self._tables = tables
        self._cursor = cursor
        self._feed = feed
        self._follows_on = follows_on
        self._entries = Spool[_Logged]()
        self._twins = feed.target.tables() if feed.target and not follows_on else None
        self._read_of, self._read = "", set[str]()  # a class, and keys of it whose rows are in the cut
        self._pages: dict[str, int] = {}
        self._leaving: set[str] = set()  # the classes with entries for other rows than new ones
        self.progress: dict[str, Progress] = {}  # of the tables that the cut touches
        self.compared: list[str] = []
        self.recounted: dict[str, list[Row]] = {}  # each with the rows that the log names
        self.changes = 0
        self.removals = Spool[Sequence[Row]]()  # from tables with no key
        self.new_rows = Spool[NewRows]()
        self.puts = Spool[Sequence[Row]]()
        self.deletes = Spool[Sequence[Row]]()
        self.forgotten = Spool[Pulled]()  # changes to the record of sent rows, for after the commit

    def __bool__(self) -> bool:
        return any((self.removals, self.new_rows, self.puts, self.deletes))

    def close(self) -> None:
        for spool in (self._entries, self.removals, self.new_rows, self.puts, self.deletes, self.forgotten):
            spool.clear()

    @property
    def tables(self) -> dict[str, TableRows]:
        """Parents first."""
        return {name: rows for name, rows in self._tables.readable.items() if name in self.progress}

    @property
    def to_reconcile(self) -> list[str]:
        return [name for name in self.tables if not self.progress[name].is_reconciled]

    def _progress_of(self, name: str) -> Progress:
        if name not in self.progress:
            self.progress[name] = deepcopy(self._cursor.copied[name])
        return self.progress[name]

    def read_log(self) -> Iterator[Pulled]:
        """The first part. It finds out which tables have to be reconciled."""
        cursor, readable, gains = self._cursor, self._tables.readable, dict[str, int]()
        labels = {label: name for label, name in self._tables.labels.items() if name in cursor.copied}
        for batch in self._capture.take_all(cursor):
            self._follows_on &= not batch.may_repeat
            for name in cursor.copied if batch.has_gap else ():
                self._progress_of(name).ask()
            logged = by_class(batch.entries, labels)
            has_many = _new_rows(batch.entries) >= _WORTH_PIPING
            for name, entries in logged.items():
                marks = [entry.label[LABEL_LENGTH:] for entry in entries]
                gains[name] = gains.get(name, 0) + self._progress_of(name).note(marks, is_readable=name in readable)
                is_piped = has_many and name in readable and not readable[name].mapping.is_keyless
                self._entries.add(_Logged(entries, is_piped and self._pipe(readable[name], entries)), name)
                self._pages[name] = self._pages.get(name, 0) + 1
                self.changes += sum(entry.rows for entry in entries)
                if set(marks).difference(ARRIVED):
                    self._leaving.add(name)
            yield Pulled()
        for name, rows in readable.items():
            if not cursor.copied[name].is_reconciled:
                self._progress_of(name)
            if name in gains:
                progress = self.progress[name]
                StalenessChecks.check_count(self._capture, rows, progress, cursor)
                progress.count = None if progress.count is None else progress.count + gains[name]
                if rows.mapping.is_keyless and self._pages[name] > _MOST_SCANS and not self._only_grows(rows):
                    progress.ask()

    def ask(self, names: Collection[str]) -> None:
        """Has this cut reconcile the tables. If it is not applied, that is forgotten."""
        for name in self._tables.readable.keys() & names:
            self._progress_of(name).ask()

    def recount(self, names: Collection[str]) -> None:
        """After `read_log`: as `ask`, for tables with no key whose count is wrong."""
        for name in self._tables.readable.keys() & names:
            if self._progress_of(name).is_reconciled:
                table = self._tables.readable[name].table
                pages = (self._capture.changed_keys(table, entries, KEYED) for entries, _ in self._entries.pages(name))
                self.recounted[name] = [key for page in pages for key in page]
        self.ask(names)

    def is_given_up(self, own: TableRows, row: Row) -> bool:
        """Whether a row that the target refuses has been refused before this cut, and an operator has discarded it."""
        if (logged := self.recounted.get(own.codec.name)) is None or not (target := self._feed.target):
            return False
        names = fingerprinters(own.table, target, target.recent_tables())[0].names
        return names([own.table.key_of(row)])[0] not in names(logged)

    def _pipe(self, rows: TableRows, entries: list[Entry]) -> bool:
        """Returns whether the new rows among these have been left to pass undecoded."""
        name, mirror = rows.codec.name, rows.mapping.mirror
        # It takes a transaction at each end at once, and a pooler may have one connection for both.
        is_apart = mirror and mirror.target.location != rows.table.reader.database.location
        is_fit = is_apart and mirror and mirror.is_alike and _is_plain(rows) and self.progress[name].is_reconciled
        if query := is_fit and _new_rows(entries) and self._capture.key_query(rows.table, entries, [ADDED]):
            self.new_rows.add(NewRows(query, entries), name)
        return bool(query)

    def _only_grows(self, rows: TableRows) -> bool:
        """Whether the log has all there is to know of a table with no key, so that neither end has to scan it."""
        name = rows.codec.name
        return self._follows_on and name not in self._leaving and self.progress[name].is_reconciled and _is_plain(rows)

    def replaced_tables(self) -> list[TableRows]:
        """Those with no key in which rows may be replaced: by this cut, or by whatever came since the last one."""
        tables = self.tables if self._follows_on else self._tables.readable
        keyless = {name: rows for name, rows in tables.items() if rows.mapping.is_keyless}
        return [rows for name, rows in keyless.items() if name in self.compared or not self._only_grows(rows)]

    def read_rows(self) -> Iterator[Pulled]:
        """The second part. What it yields are additions to the record of sent rows, which may be stored at once."""
        for name, own in self.tables.items():
            rows, progress = _Collector(own, self), self.progress[name]
            if progress.is_reconciled:
                for page in self._entries.pages(name):
                    yield from self._read_page(rows, *page)
                continue
            if not progress.done:  # a new table, which the comparison finds missing
                progress.done = True
                progress.ask()
            self.compared.append(name)
            reconciliation = Reconciliation(rows, progress, self._feed)
            try:
                yield from (step or Pulled() for step in reconciliation.puts())
                yield from self._read_beside(reconciliation)
                yield from (step or Pulled() for step in reconciliation.deletes())
            finally:
                reconciliation.close()

    def _read_beside(self, reconciliation: Reconciliation) -> Iterator[Pulled]:
        """The comparison may not know that a row is the source's, to delete or to record."""
        rows, is_keyless = reconciliation.rows, reconciliation.rows.mapping.is_keyless
        puts_too = rows.record.is_kept and not is_keyless
        for entries, _ in () if reconciliation.may_delete and not puts_too else self._entries.pages(rows.codec.name):
            try:
                keys = self._capture.changed_keys(rows.table, entries, KEYED if puts_too else _LEAVING)
            except CastFailed:  # they were logged when the key had another type
                continue
            for current in rows.current_in_portions(keys):
                reconciliation.note_logged(current.gone)
                rows.deletes(current.gone)
                yield rows.puts(current.rows if puts_too else [])

    def _read_page(self, rows: _Collector, entries: list[Entry], is_piped: bool) -> Iterator[Pulled]:
        if only_grows := rows.mapping.is_keyless and self._only_grows(rows):
            is_piped = _new_rows(entries) >= _WORTH_PIPING and self._pipe(rows, entries)
        return self._decode(rows, entries, set(KEYED) - {ADDED} if is_piped else set(KEYED), is_appended=only_grows)

    def unwritten(self, own: TableRows, rows: Sequence[Row]) -> Sequence[Row]:
        """Leaves out rows that a killed worker has written already, if writing them again would fire a trigger."""
        target, mirror = self._feed.target, own.mapping.mirror
        if self._follows_on or not (target and mirror) or mirror.skips_triggers:
            return rows
        self._twins = self._twins or target.tables()
        if not ((twin := find_name(own.mapping.table, self._twins)) and self._twins[twin].triggers):
            return rows
        ours, theirs = fingerprinters(own.table, target, self._twins)
        with target.reading(is_patient=False):
            found = theirs.table.fetch(own.table.keys_of(rows))
        written = {(name, state) for name, state, _ in (theirs.fingerprints(found) if found else ())}
        return [row for row, (name, state, _) in zip(rows, ours.fingerprints(rows)) if (name, state) not in written]

    def decode(self, name: str, new: NewRows) -> Iterator[Pulled]:
        """For rows that could not pass undecoded after all."""
        rows = _Collector(self._tables.readable[name], self)
        return self._decode(rows, new.entries, {ADDED}, is_appended=rows.mapping.is_keyless)

    def _decode(
        self, rows: _Collector, entries: list[Entry], marks: set[str], *, is_appended: bool
    ) -> Iterator[Pulled]:
        if not marks.intersection(entry.label[LABEL_LENGTH:] for entry in entries):
            return
        keys = self._capture.changed_keys(rows.table, entries, marks)
        if is_appended:
            yield rows.puts(rows.unlinked(keys, 1), are_new=True)
            return
        for current in rows.current_in_portions(self._unread(rows.codec.name, keys)):
            rows.deletes(current.gone)
            yield rows.puts(current.rows)

    def _unread(self, name: str, keys: Sequence[Row]) -> list[Row]:
        """A row that changes often is on many pages of the log. Reading it again would only cost time."""
        if name != self._read_of or len(self._read) > _MOST_REMEMBERED:
            self._read_of, self._read = name, set()
        unread = {text: key for key in keys if (text := repr(key)) not in self._read}
        self._read.update(text for text in unread if len(text) < _LONGEST_REMEMBERED)
        return list(unread.values())


def _new_rows(entries: Sequence[Entry]) -> int:
    return sum(entry.rows for entry in entries if entry.label.endswith(ADDED))


def _is_plain(rows: TableRows) -> bool:
    """Whether a row's own values are all that is needed to write it."""
    return not (rows.record.is_kept or any(field.join for field in rows.mapping.derived.values()))
