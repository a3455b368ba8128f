"""Compares two databases row by row, in short transactions.

On a followed pair a row may differ only because its change is under way. So such a row is read again until it is equal,
or is seen to be changing at both ends, or has stood still while the sync had no message for it.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk.digests import Digests
from restante.connectors.sql.capture.base import Capture
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.comparison import (
    EXTRA,
    SOURCE,
    TARGET,
    Comparison,
    Difference,
    Fingerprinter,
    differing,
    fingerprinters,
    merged,
)
from restante.connectors.sql.dialect import dialect_of
from restante.connectors.sql.reader import Altered, SqlReader
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import Key
from restante.runtime.ports.source import PublishedRows
from restante.runtime.ports.target import Row
from restante.syncing.pair import Pair
from restante.topology.errors import UsageError
from restante.topology.tables import Extra, TableMapping

_EXAMPLES = 5
_MOST_SUSPECTS = 200_000  # with more, a table differs whatever is in flight
_PATIENCE_SECONDS = 60.0
_PAUSE_SECONDS = 0.25
_STILL_READS = 12  # until a row counts as different; a read counts thrice if the sync has no message for it


@dataclass
class Result:
    table: str
    rows: int  # at the source
    missing: int = 0
    different: int = 0
    extra: int = 0
    examples: dict[str, list[Row]] = field(default_factory=dict)

    @property
    def is_equal(self) -> bool:
        return not (self.missing or self.different or self.extra)

    def add(self, difference: Difference, width: int) -> None:
        setattr(self, difference.kind, getattr(self, difference.kind) + difference.copies)
        if len(examples := self.examples.setdefault(difference.kind, [])) < _EXAMPLES:
            examples.append(difference.values[:width])


class Follower:
    """A sync that is running on this machine."""

    def __init__(self, pair: Pair, capture: Capture, recall: PublishedRows) -> None:
        self._pair, self._capture, self.recall = pair, capture, recall

    def wait_for_reading(self, name: str, seconds: float) -> None:
        """Waits until the sync has read all that has happened to a table by now, or turns out to be unable to."""
        self._capture.find_log()
        last, deadline, asked = self._capture.last_id(), time.monotonic() + seconds, None
        while time.monotonic() < deadline and self._pair.folder.is_running():
            is_read = self._capture.is_read_up_to(self._pair.feed()[1], last)
            state, cursor = self._pair.feed()
            if state.failures or (state.cursor and (name not in cursor.copied or cursor.copied[name].is_held)):
                return
            if is_read and state.cursor:
                progress = cursor.copied[name]
                asked = progress.asked if asked is None else asked
                if progress.done and progress.reconciled >= asked:
                    return
            time.sleep(0.02)

    def wait_for_applying(self, name: str) -> None:
        """Waits for as long as the table's messages that are under way now keep becoming fewer."""
        left, deadline = self._moving(name), time.monotonic() + _PATIENCE_SECONDS
        while len(left) > _MOST_SUSPECTS // 100 and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            if len(still := left & self._moving(name)) < len(left):
                left, deadline = still, time.monotonic() + _PATIENCE_SECONDS

    def _moving(self, name: str) -> set[Key]:
        return {key for key, is_moving in self.recall.unsettled(name).items() if is_moving}


@dataclass
class _Suspect:
    difference: Difference
    at_source: list[Any] = field(default_factory=list)  # each state that a read has found
    at_target: list[Any] = field(default_factory=list)
    stillness: int = 0

    def has_cleared(self, source: Any, target: Any) -> bool:
        for states, state in ((self.at_source, source), (self.at_target, target)):
            if state not in states[-1:]:
                states.append(state)
                self.stillness = 0
        is_changing = len(self.at_source) > 1 and len(self.at_target) > 1
        return is_changing or source == target or (len(self.at_target) > 1 and target in self.at_source)


class Verifier:
    def __init__(self, source: SqlReader, target: SqlReader, follower: Follower | None, *, is_followed: bool) -> None:
        self._source, self._target, self._follower, self._is_followed = source, target, follower, is_followed
        self._read = 0
        self.progress: Callable[[int], None] = lambda read: None

    def compare(self, mapping: TableMapping, codec: Codec) -> Result:
        for _ in range(3):
            try:
                return self._compare(mapping, codec)
            except Altered:
                time.sleep(_PAUSE_SECONDS)
        return self._compare(mapping, codec)

    def _note_read(self, rows: int) -> None:
        self._read += rows
        self.progress(self._read)

    def _compare(self, mapping: TableMapping, codec: Codec) -> Result:
        if self._follower:
            self._follower.wait_for_reading(codec.name, _PATIENCE_SECONDS)
            self._follower.wait_for_applying(codec.name)
        tables = self._source.tables()
        table = TableReader(self._source, BoundTable(mapping, tables, self._source), tables)
        ends = fingerprinters(table, self._target, self._target.tables())
        readers = [dialect_of(end.database).bulk_reader(end) for end in (self._source, self._target)]
        digests, before = Digests(readers, ends), self._read
        with suppress(UsageError):  # reading the rows may work, or else says why not
            if digests.are_in_servers and (rows := digests.equal_rows(self._note_read)) is not None:
                return Result(mapping.table, rows)
        self._read = before
        keeps_extra = mapping.mirror and mapping.mirror.extra is Extra.KEEP
        with closing(Comparison(is_keyless=mapping.is_keyless)) as comparison:
            for side in (TARGET, SOURCE):
                for page in ends[side].table.pages():
                    comparison.add(side, ends[side].fingerprints(page))
                    self._note_read(len(page))
            result = Result(mapping.table, comparison.counts[SOURCE])
            found = (
                each for page in comparison.differences() for each in page if not (keeps_extra and each.kind == EXTRA)
            )
            suspects = list(islice(found, _MOST_SUSPECTS))
            if self._is_followed and len(suspects) < _MOST_SUSPECTS:
                suspects = self._lasting(TableRows(table, codec), ends, suspects)
            for each in chain(suspects, found):
                result.add(each, len(mapping.key))
        return result

    def _states(self, fingerprinter: Fingerprinter, suspects: dict[str, _Suspect]) -> dict[str, tuple[Any, Row]]:
        table, is_keyless = fingerprinter.table, fingerprinter.table.bound.mapping.is_keyless

        def fetched(keys: Sequence[Row]) -> list[Row]:
            with table.reader.reading():
                return table.fetch(keys)

        keys = [each.difference.values for each in suspects.values()]
        pages = table.pages() if is_keyless else filter(None, map(fetched, table.portions(keys)))
        return merged(
            [each for page in pages for each in fingerprinter.fingerprints(page) if each[0] in suspects],
            is_keyless=is_keyless,
        )

    def _lasting(
        self, rows: TableRows, ends: tuple[Fingerprinter, Fingerprinter], differences: list[Difference]
    ) -> list[Difference]:
        suspects, lasting = {each.name: _Suspect(each) for each in differences}, []
        deadline, name, width = time.monotonic() + _PATIENCE_SECONDS, rows.codec.name, len(rows.mapping.key)
        while suspects and time.monotonic() < deadline:
            source = self._states(ends[SOURCE], suspects)
            if self._follower:
                self._follower.wait_for_reading(name, deadline - time.monotonic())
            unsettled = self._follower.recall.unsettled(name) if self._follower else None
            target = self._states(ends[TARGET], suspects)
            for each in differing(source, target, is_keyless=rows.mapping.is_keyless):
                suspects[each.name].difference = each
            keys = rows.keys([each.difference.values[:width] for each in suspects.values()])
            for (own, suspect), key in zip(list(suspects.items()), keys):
                is_cleared = suspect.has_cleared(*(states.get(own, [None])[0] for states in (source, target)))
                is_moving = False if unsettled is None else unsettled.get(key)
                suspect.stillness += 3 if is_moving is None else not is_moving
                if is_cleared or suspect.stillness >= _STILL_READS:
                    lasting += [suspect.difference] * (not is_cleared)
                    del suspects[own]
            time.sleep(_PAUSE_SECONDS * bool(suspects))
        return lasting + [each.difference for each in suspects.values()]
