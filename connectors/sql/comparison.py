"""Compares the rows of one table at two places, in any order and in bounded memory."""

import hashlib
import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import BoundTable, Table
from restante.connectors.sql.spelling import Speller, speller
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import Row
from restante.topology.tables import Derived, TableMapping

MISSING, DIFFERENT, EXTRA = "missing", "different", "extra"
SOURCE, TARGET = 0, 1
_LONGEST_NAME = 100
_BUCKETS = 256
_BYTES_IN_MEMORY = 16 * 2**20

Print = tuple[str, Any, Row]
"""Of a row: a name that is equal for equal keys, a digest of its values, and its key. In a table with no key the name
stands for all values, and the others are the number of copies and the row."""


class Difference(NamedTuple):
    kind: str
    name: str
    values: Row  # the key or the row, as the source has it unless it is extra
    copies: int  # in a table with no key: at the source, unless it is extra


def _digests(rows: Any) -> list[bytes]:
    blake2b = hashlib.blake2b
    return [blake2b(text.encode(), digest_size=12).digest() for text in map(ascii, rows)]


def _spelled(spellers: Sequence[Speller | None], rows: Sequence[Row]) -> Iterator[Row]:
    return zip(*(map(spell, column) if spell else column for spell, column in zip(spellers, zip(*rows))))


class Printer:
    """Makes prints that are equal for what counts as equal at both ends."""

    def __init__(self, table: TableReader, twin: BoundTable | None = None, *, is_source: bool = True) -> None:
        self.table = table
        bound = table.bound
        self._spellers: list[Speller | None] = [None] * len(bound.columns)
        if twin:
            ends = (bound, twin) if is_source else (twin, bound)
            columns = zip(*([end.table.columns[name] for name in end.columns] for end in ends))
            self._spellers = [speller(*pair) for pair in columns]
        self._key_spellers = list(map(dict(zip(bound.columns, self._spellers)).get, bound.key))
        self.respells_keys = any(self._key_spellers)

    def spell(self, column: int, value: Any) -> Any:
        return spell(value) if (spell := self._spellers[column]) else value

    def names(self, keys: Sequence[Row]) -> list[str]:
        spelled = _spelled(self._key_spellers, keys)
        if self.table.bound.mapping.is_keyless:
            return [digest.hex() for digest in _digests(spelled)]
        return [name if len(name) <= _LONGEST_NAME else _digests([name])[0].hex() for name in map(ascii, spelled)]

    def prints(self, rows: Sequence[Row]) -> list[Print]:
        keys = self.table.keys_of(rows)
        if self.table.bound.mapping.is_keyless:
            return [(name, row[-1], row) for name, row in zip(self.names(keys), rows)]
        return list(zip(self.names(keys), _digests(_spelled(self._spellers, rows)), keys))


def printers(source: TableReader, target: SqlReader, tables: dict[str, Table]) -> tuple[Printer, Printer]:
    """For a table and its copy."""
    mapping = source.bound.mapping
    twin = BoundTable(_without_links(mapping), tables, target.database)
    return Printer(source, twin), Printer(TableReader(target, twin, tables), source.bound, is_source=False)


def _without_links(mapping: TableMapping) -> TableMapping:
    """Only the source can work out which parent a row means."""
    stand_in, key = Derived(mapping.columns[0]), mapping.message_class.key
    return replace(mapping, derived={name: own if name in key else stand_in for name, own in mapping.derived.items()})


class Comparison:
    """Takes the prints of both sides. They are dealt into buckets, which go to a private file when they grow large."""

    def __init__(self, *, is_keyless: bool) -> None:
        self._is_keyless = is_keyless
        self._buckets: list[list[list[Print]]] = [[[] for _ in range(_BUCKETS)] for _ in (SOURCE, TARGET)]
        self._bytes = 0
        self._file: sqlite3.Connection | None = None
        self.counts = [0, 0]

    def close(self) -> None:
        if self._file:
            self._file.close()

    def add(self, side: int, prints: Sequence[Print]) -> None:
        buckets = self._buckets[side]
        for each in prints:
            buckets[hash(each[0]) % _BUCKETS].append(each)
        self.counts[side] += len(prints)
        sample = prints[:: len(prints) // 8 + 1]
        self._bytes += len(prints) * (250 + len(pickle.dumps(sample)) // max(1, len(sample)))
        if self._bytes > _BYTES_IN_MEMORY:
            self._spill()

    def _spill(self) -> None:
        if not self._file:
            self._file = sqlite3.connect("")  # which SQLite removes
            self._file.executescript(
                "CREATE TABLE prints (side, bucket, data); CREATE INDEX at ON prints (side, bucket)"
            )
        for side, buckets in enumerate(self._buckets):
            rows = ((side, at, pickle.dumps(own)) for at, own in enumerate(buckets) if own)
            self._file.executemany("INSERT INTO prints VALUES (?, ?, ?)", rows)
            self._buckets[side] = [[] for _ in range(_BUCKETS)]
        self._bytes = 0

    def _bucket(self, side: int, at: int) -> dict[str, tuple[Any, Row]]:
        query = "SELECT data FROM prints WHERE (side, bucket) = (?, ?)"
        stored = (pickle.loads(data) for (data,) in self._file.execute(query, (side, at))) if self._file else ()
        return merged([each for own in (*stored, self._buckets[side][at]) for each in own], is_keyless=self._is_keyless)

    def differences(self, size: int = 4096) -> Iterator[list[Difference]]:
        """In pages. Some are empty, so that none takes long."""
        found: list[Difference] = []
        for at in range(_BUCKETS):
            found += differing(self._bucket(SOURCE, at), self._bucket(TARGET, at), is_keyless=self._is_keyless)
            if self._file or len(found) >= size or at == _BUCKETS - 1:
                whole = len(found) if at == _BUCKETS - 1 else len(found) - len(found) % size
                yield from [found[start : start + size] for start in range(0, whole, size)] or [[]]
                del found[:whole]


def merged(prints: Sequence[Print], *, is_keyless: bool) -> dict[str, tuple[Any, Row]]:
    if not is_keyless:
        return {name: (digest, key) for name, digest, key in prints}
    rows: dict[str, tuple[Any, Row]] = {}
    for name, copies, row in prints:
        rows[name] = (rows[name][0] + copies, row) if name in rows else (copies, row)
    return rows


def differing(
    source: dict[str, tuple[Any, Row]], target: dict[str, tuple[Any, Row]], *, is_keyless: bool
) -> Iterator[Difference]:
    for name, (state, values) in source.items():
        if name not in target or target[name][0] != state:
            yield Difference(DIFFERENT if name in target else MISSING, name, values, state if is_keyless else 1)
    for name in target.keys() - source.keys():
        yield Difference(EXTRA, name, target[name][1], target[name][0] if is_keyless else 1)
