"""The data folder's record of the rows that a table has sent.

Only that can say what a handler has been given, or which of a target's rows came from here. An entry's name begins with
its edition, which changes with the table's key, so that an old key is never read as a new one.
"""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from restante.connectors.sql.comparison import Fingerprint, Fingerprinter
from restante.connectors.sql.schema import tag
from restante.runtime.ports.source import PublishedRows, Pulled
from restante.runtime.ports.target import Row
from restante.topology.tables import Extra

_EDITION_LENGTH = 6


class RowRecord:
    def __init__(self, fingerprinter: Fingerprinter) -> None:
        bound = fingerprinter.table.bound
        mapping, self._fingerprinter = bound.mapping, fingerprinter
        self._name = mapping.message_class.name
        self.is_kept = mapping.is_followed and (not mapping.mirror or mapping.mirror.extra is Extra.KEEP)
        key = (
            [(name, bound.table.columns[name].type) for name in bound.key]
            if mapping.mirror
            else mapping.message_class.key
        )
        self.edition = tag(key, mapping.is_keyless)[:_EDITION_LENGTH]

    def _change(self, entries: dict[str, Any]) -> Pulled:
        return Pulled(sent=[(self._name, entries)] * bool(entries))

    def adding(self, rows: Sequence[Row]) -> Pulled:
        fingerprints = self._fingerprinter.fingerprints(rows) if self.is_kept and rows else ()
        return self._change(
            {self.edition + name: (state, key) for name, state, key in fingerprints if is_storable(key)}
        )

    def expecting(self, keys: Sequence[Row]) -> Pulled:
        """Makes the next comparison find these rows gone, even if a restore has made the record forget them."""
        named = zip(self._fingerprinter.names(keys), keys)
        return self._change(
            {self.edition + name: (b"", key) for name, key in named if is_storable(key) and None not in key}
        )

    def unsent(self, recall: PublishedRows, rows: list[Row]) -> list[Row]:
        """The rows that are not recorded in just this state."""
        fingerprints = self._fingerprinter.fingerprints(rows) if rows else []
        recorded = recall.look_up(self._name, [self.edition + name for name, _, _ in fingerprints])
        return [
            row for row, (_, state, _), entry in zip(rows, fingerprints, recorded) if not entry or entry[0] != state
        ]

    def removing(self, keys: Sequence[Row]) -> Pulled:
        return self._change(
            {self.edition + name: None for name in (self._fingerprinter.names(keys) if self.is_kept else ())}
        )

    def fingerprints(self, recall: PublishedRows) -> Iterator[list[Fingerprint]]:
        for page in recall.sent(self._name):
            yield [(name[_EDITION_LENGTH:], state, key) for name, (state, key) in page if name.startswith(self.edition)]

    def clearing(self, recall: PublishedRows) -> Iterator[Pulled]:
        """Removes the entries of earlier editions."""
        for page in recall.sent(self._name):
            yield self._change({name: None for name, _ in page if not name.startswith(self.edition)})

    def find(
        self, recall: PublishedRows, editions: Mapping[str, Sequence[str]], twin: Fingerprinter, rows: Sequence[Row]
    ) -> Iterator[list[int]]:
        """For each page of the record, the positions of these rows of the target that it has. `editions` gives the key
        columns of each. A row of a table with no key is known by those of them that are left."""
        columns, is_keyless = (
            self._fingerprinter.table.bound.columns,
            self._fingerprinter.table.bound.mapping.is_keyless,
        )
        wanted: dict[str, tuple[list[tuple[int, int]], dict[object, list[int]]]] = {}
        for edition, key in editions.items():
            parts = [(at, columns.index(name)) for at, name in enumerate(key) if name in columns]
            if parts and (is_keyless or len(parts) == len(key)):
                positions: dict[object, list[int]] = {}
                for position, row in enumerate(rows):
                    positions.setdefault(tuple(_loosely(twin.spell(own, row[own])) for _, own in parts), []).append(
                        position
                    )
                wanted[edition] = parts, positions
        for page in recall.sent(self._name):
            found: list[int] = []
            for name, (_, values) in page:
                if name[:_EDITION_LENGTH] in wanted:
                    parts, positions = wanted[name[:_EDITION_LENGTH]]
                    found += positions.pop(tuple(_loosely(twin.spell(own, values[at])) for at, own in parts), ())
            yield found


def _loosely(value: Any) -> object:
    """The same before and after a change of type."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return value.rstrip(" ") if isinstance(value, str) else repr(value)


def is_storable(values: Row) -> bool:
    try:
        "".join(value for value in values if type(value) is str).encode()
    except UnicodeError:
        return False
    return True
