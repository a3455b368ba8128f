"""Turns the rows of a source's table into the states of its objects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import ior
from typing import NamedTuple

from restante.connectors.sql.capture.row_record import RowRecord
from restante.connectors.sql.comparison import Fingerprinter
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.faults.halving import isolating
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import Key
from restante.runtime.messages.keys import digest, keys_of
from restante.runtime.messages.packing import pack
from restante.runtime.ports.source import Pulled, States
from restante.runtime.ports.target import Row
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage


class Current(NamedTuple):
    """The present state of some keys: the rows that have them, and those that no row has."""

    rows: list[Row]
    gone: list[Row]  # keys


class TableRows:
    def __init__(self, table: TableReader, codec: Codec) -> None:
        self.table = table
        self.codec = codec
        self.mapping = table.bound.mapping
        self.fingerprinter = Fingerprinter(table)
        self.record = RowRecord(self.fingerprinter)

    def current(self, keys: Sequence[Row]) -> Current:
        table, keys = self.table, _distinct(keys)
        if self.mapping.is_keyless:
            wanted = {digest(key): key for key in keys}
            rows = [row for row in table.fetch(keys) if wanted.pop(digest(table.key_of(row)), None)]
            return Current(rows, list(wanted.values()))
        rows = table.fetch([key for key in keys if None not in key])
        found = set(self.keys(table.keys_of(rows)))
        return Current(rows, [values for values, key in zip(keys, self.keys(keys)) if key not in found])

    def current_in_portions(self, keys: Sequence[Row]) -> Iterator[Current]:
        """Each has about a page of rows. A table with no key is scanned for each, so it gets only one."""
        keys, start = _distinct(keys), 0
        while start < len(keys):
            size = len(keys) if self.mapping.is_keyless else self.table.page_size
            current = self.current(keys[start : start + size])
            self.table.fit_pages_to(current.rows)
            start += size
            yield current

    def keys(self, rows: Sequence[Row]) -> list[Key]:
        """The keys of messages, from the values of their key columns."""
        if self.mapping.is_keyless:
            return list(map(digest, rows))
        try:
            return self.codec.keys_from_target(rows) if rows else []
        except InvalidMessage:
            return [_rough_key(rows[0])] if len(rows) == 1 else [key for row in rows for key in self.keys([row])]

    def puts(self, rows: Sequence[Row], *, are_new: bool = False) -> Pulled:
        """`are_new` says that the target has no copy of these rows of a table with no key."""
        return self._pulled(self._states(rows, are_new), self.record.adding(rows))

    def deletes(self, keys: Sequence[Row]) -> Pulled:
        forgotten = self.record.removing(keys)
        if self.mapping.is_keyless:
            return self._pulled(self._states(self.unlinked(keys, 0), False), forgotten)
        gone: States = {}
        for values, key in zip(keys, self.keys(keys)):
            # A row whose key is not valid has failed, and was never sent.
            with suppress(InvalidMessage, TypeError, ValueError):
                gone[key] = Deletion(self.codec.name, self.codec.typed_keys(self.codec.keys_from_target([values]))[0])
            gone.setdefault(key, None)
            if None in values and self.table.reader.has_nulls(self.table.bound.table, self.table.bound.key):
                gone[key] = InvalidMessage(f"A row of {self.mapping.table} has NULL in its key; give it a value.")
        return self._pulled(gone, forgotten)

    def cancellations(self, keys: Sequence[Key]) -> Pulled:
        """For a table with no key: messages that supersede those with these digests, and do nothing."""
        nothing = [None] * (len(self.mapping.stored) + len(self.mapping.derived))
        return self._pulled(dict(zip(keys, self.codec.build((*nothing, key, 0, True) for key in keys))), Pulled())

    def _pulled(self, states: States, record: Pulled) -> Pulled:
        return record._replace(states=[(self.codec.name, states)] * bool(states))

    def _states(self, rows: Sequence[Row], are_new: bool) -> States:
        return self._built(self.as_fields(rows, are_new) if self.mapping.is_keyless else rows) if rows else {}

    def unlinked(self, keys: Sequence[Row], copies: int) -> list[Row]:
        """For a table with no key: rows with these values, which name no parent."""
        rest = (*[None] * len(self.mapping.derived), copies)
        return [(*key, *rest) for key in keys]

    def as_fields(self, rows: Sequence[Row], are_new: bool) -> list[Row]:
        """For a table with no key: its rows with all the fields of their class."""
        width = len(self.mapping.stored)
        return [(*row[:-1], digest(row[:width]), row[-1], are_new) for row in rows]

    def _built(self, rows: Sequence[Row]) -> States:
        """A row that does not fit its class fails alone."""
        codec = self.codec

        def build(some: Sequence[Row]) -> States:
            fields = zip(codec.fields.items(), zip(*some))
            columns = {name: field.from_key(list(column)) for (name, field), column in fields}
            keys = keys_of(f"The key of {codec.name}", [columns[name] for name in codec.declared.key])
            return dict(zip(keys, codec.build(zip(*columns.values()))))

        def blame(row: Row, error: Exception) -> States:
            return {_rough_key(self.table.key_of(row)): error}

        return reduce(ior, isolating(rows, build, Exception, blame))


def joined(parts: Sequence[Pulled]) -> Pulled:
    return Pulled([pair for part in parts for pair in part.states], sent=[pair for part in parts for pair in part.sent])


def _distinct(keys: Sequence[Row]) -> list[Row]:
    """Values that are equal may be spelled differently, as 7.5 and 7.50 are."""
    return list({repr(tuple(key)): key for key in keys}.values())


def _rough_key(values: Row) -> Key:
    try:
        (key,) = keys_of("", [[value] for value in values])
        pack(key)
    except (InvalidMessage, ValueError):
        return ascii(list(values))[:200]
    return key
