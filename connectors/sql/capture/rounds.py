"""Turns the log into messages, a batch at a time. Each row is read as it is at that moment."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restante.connectors.sql.capture.base import ARRIVED, KEYED, LABEL_LENGTH, Capture, Entry, by_class, label_of
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.table_rows import Current, TableRows, joined
from restante.connectors.sql.reader import Altered, CastFailed, Locked
from restante.runtime.ports.source import PublishedRows, Pulled
from restante.runtime.ports.target import Row
from restante.topology.errors import UsageError


class Round(NamedTuple):
    changes: Pulled | None
    has_more: bool


class Rounds:
    """`errors` is the feed's, and says why a table's last read failed. `note_sent` hears which rows were read."""

    def __init__(
        self,
        tables: SourceTables,
        recall: PublishedRows,
        errors: dict[str, str],
        note_sent: Callable[[str, Sequence[Row]], None],
    ) -> None:
        self._tables = tables
        self._recall = recall
        self._errors = errors
        self._note_sent = note_sent
        self.locked: set[str] = set()  # the labels of tables that are skipped, as locked, until the next full check
        self.uncounted: set[str] = set()  # the classes whose rows the next full check is to count

    def next(self, capture: Capture, cursor: Cursor) -> Round:
        """Raises Locked or Altered if a migration is in the way, and then leaves the cursor as it was."""
        tables, relinked = self._tables, list[Pulled]()
        with capture.reader.reading(is_patient=False):
            batch = capture.take(cursor, self.locked)
            entries = by_class(batch.entries, tables.labels)
            read = {
                name: self._current(capture, rows, entries[name], relinked)
                for name, rows in tables.readable.items()
                if name in entries
            }
        taken = [entry for entry in batch.entries if entry.label[:LABEL_LENGTH] not in self.locked]
        if not (taken or batch.has_gap):
            return Round(None, bool(batch.entries) or batch.has_more)
        entries = by_class(taken, tables.labels)
        for name, progress in cursor.copied.items():
            if batch.has_gap:
                progress.ask()
            if own := entries.get(name):
                gain = progress.note([entry.label[LABEL_LENGTH:] for entry in own], is_readable=bool(read.get(name)))
                if (mirror := tables.mappings[name].mirror) and mirror.may_merge:
                    progress.ask()  # a message replaces the copies of rows that only the target takes for its own
                progress.has_early_rows |= progress.is_joining and not progress.done
                if progress.count is not None:
                    progress.count += gain
                    self.uncounted.add(name)
        if taken:
            capture.advance(cursor, taken)
        current = {name: each for name, each in read.items() if each}
        return Round(self._changes(cursor, current, relinked), batch.has_more)

    def _current(
        self, capture: Capture, rows: TableRows, entries: Sequence[Entry], relinked: list[Pulled]
    ) -> Current | None:
        name = rows.codec.name
        try:
            current = rows.current(keys := capture.changed_keys(rows.table, entries, KEYED))
            if self._tables.referring_by_value(name):
                relinked.append(self.relinked(name, capture.changed_keys(rows.table, entries, ARRIVED)))
        except (Locked, Altered):
            if not capture.can_skip:
                raise
            self.locked.add(label_of(rows.table.bound))
        except CastFailed:  # they were logged when the key had another type
            pass
        except UsageError as error:
            self._errors[name] = f"The table {rows.mapping.table!r} cannot be read: {error}"
        else:
            self._note_sent(name, keys)
            return current
        return None

    def _changes(self, cursor: Cursor, read: dict[str, Current], relinked: list[Pulled]) -> Pulled:
        """Puts come first, parents before children. Then come deletes, children before parents."""
        readable, copied, puts, deletes = self._tables.readable, cursor.copied, [], []
        for name, current in read.items():
            own = readable[name]
            puts.append(
                own.puts(own.record.unsent(self._recall, current.rows) if copied[name].is_joining else current.rows)
            )
        for name, current in reversed(read.items()):
            children = (copied.get(child) for child in self._tables.lineage.children(name))
            # A handler must hear of the children's deletes first, and a reconciliation may be about to find some.
            if (
                current.gone
                and not readable[name].mapping.mirror
                and any(child and child.asked > child.reconciled and not child.is_survey for child in children)
            ):
                copied[name].ask()
                deletes.append(readable[name].record.expecting(current.gone))
            else:
                deletes.append(readable[name].deletes(current.gone))
        return joined([*puts, *relinked, *deletes])

    def relinked(self, name: str, keys: Sequence[Row]) -> Pulled:
        """The rows of other tables that these rows have become the parents of. Call it inside a transaction."""
        parts = []
        for child, join in self._tables.referring_by_value(name) if keys else ():
            own = child.table.referring(self._tables.readable[name].table, join, keys)
            parts.append(child.puts(child.current(own).rows))
            self._note_sent(child.codec.name, own)
        return joined(parts)
