"""Compares the rows of one table in two databases, in any order and in bounded memory."""

import hashlib
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table
from restante.connectors.sql.spelling import Speller, speller
from restante.connectors.sql.spool import private_file
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import Row
from restante.topology.tables import Derived, TableMapping

MISSING, DIFFERENT, EXTRA = "missing", "different", "extra"
SOURCE, TARGET = 0, 1
_LONGEST_NAME = 100
_BUCKETS = 256
_BYTES_IN_MEMORY = 16 * 2**20

Fingerprint = tuple[str, Any, Row]
"""A row's name, state and key. The name is equal for equal keys, and the state is a digest of the values.

In a table with no key, the name stands for all the values, the state is the number of copies, and the key is the row.
It is a plain tuple because one is made, and may be pickled, for every row of a table.
"""
RowState = tuple[Any, Row]  # a fingerprint without its name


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


class Fingerprinter:
    """Makes fingerprints that are equal for what counts as equal at both ends."""

    def __init__(self, table: TableReader, twin: BoundTable | None = None, *, is_source: bool = True) -> None:
        self.table = table
        bound = table.bound
        self._spellers: list[Speller | None] = [None] * len(bound.columns)
        if twin:
            source, target = (bound, twin) if is_source else (twin, bound)
            self._spellers = [
                speller(
                    source.table.columns[ours],
                    source.types,
                    target.table.columns[theirs],
                    target.types,
                    is_keyless=bound.mapping.is_keyless,
                )
                for ours, theirs in zip(source.columns, target.columns)
            ]
        self._key_spellers = list(map(dict(zip(bound.columns, self._spellers)).get, bound.key))
        self.respells_keys = any(self._key_spellers)

    def spell(self, column: int, value: Any) -> Any:
        return spell(value) if (spell := self._spellers[column]) else value

    def names(self, keys: Sequence[Row]) -> list[str]:
        spelled = _spelled(self._key_spellers, keys)
        if self.table.bound.mapping.is_keyless:
            return [digest.hex() for digest in _digests(spelled)]
        return [name if len(name) <= _LONGEST_NAME else _digests([name])[0].hex() for name in map(ascii, spelled)]

    def fingerprints(self, rows: Sequence[Row]) -> list[Fingerprint]:
        keys = self.table.keys_of(rows)
        if self.table.bound.mapping.is_keyless:
            return [(name, row[-1], row) for name, row in zip(self.names(keys), rows)]
        return list(zip(self.names(keys), _digests(_spelled(self._spellers, rows)), keys))


def fingerprinters(
    source: TableReader, target: SqlReader, tables: dict[str, Table]
) -> tuple[Fingerprinter, Fingerprinter]:
    """One for a table, and one for its copy."""
    mapping = source.bound.mapping
    twin = BoundTable(_without_links(mapping), tables, target)
    return Fingerprinter(source, twin), Fingerprinter(TableReader(target, twin, tables), source.bound, is_source=False)


def _without_links(mapping: TableMapping) -> TableMapping:
    """Only the source can work out which parent a row means."""
    stand_in, key = Derived(mapping.columns[0]), mapping.message_class.key
    return replace(mapping, derived={name: own if name in key else stand_in for name, own in mapping.derived.items()})


class Comparison:
    """Takes the fingerprints of both sides, and deals them into buckets that spill to a file when they grow large."""

    def __init__(self, *, is_keyless: bool) -> None:
        self._is_keyless = is_keyless
        self._buckets: list[list[list[Fingerprint]]] = [[[] for _ in range(_BUCKETS)] for _ in (SOURCE, TARGET)]
        self._bytes = 0
        self._file: IO[bytes] | None = None
        self._offsets: dict[tuple[int, int], list[int]] = defaultdict(list)  # in the file, by side and bucket
        self.counts = [0, 0]

    def close(self) -> None:
        if self._file:
            self._file.close()

    def add(self, side: int, fingerprints: Sequence[Fingerprint]) -> None:
        buckets = self._buckets[side]
        for each in fingerprints:
            buckets[hash(each[0]) % _BUCKETS].append(each)
        self.counts[side] += len(fingerprints)
        sample = fingerprints[:: len(fingerprints) // 8 + 1]
        self._bytes += len(fingerprints) * (250 + len(pickle.dumps(sample)) // max(1, len(sample)))
        if self._bytes > _BYTES_IN_MEMORY:
            self._spill()

    def _spill(self) -> None:
        file = self._file = self._file or private_file()
        file.seek(0, os.SEEK_END)
        for side, buckets in enumerate(self._buckets):
            for at, bucket in enumerate(buckets):
                self._offsets[side, at].append(file.tell())
                pickle.dump(bucket, file)
            self._buckets[side] = [[] for _ in range(_BUCKETS)]
        self._bytes = 0

    def _bucket(self, side: int, at: int) -> dict[str, RowState]:
        fingerprints: list[Fingerprint] = []
        if self._file:
            for offset in self._offsets[side, at]:
                self._file.seek(offset)
                fingerprints += pickle.load(self._file)
        return merged(fingerprints + self._buckets[side][at], is_keyless=self._is_keyless)

    def differences(self, size: int = 4096) -> Iterator[list[Difference]]:
        """Yields pages. Some are empty, so that the caller gets to do other work in between."""
        found: list[Difference] = []
        for at in range(_BUCKETS):
            found += differing(self._bucket(SOURCE, at), self._bucket(TARGET, at), is_keyless=self._is_keyless)
            if self._file or len(found) >= size or at == _BUCKETS - 1:
                whole = len(found) if at == _BUCKETS - 1 else len(found) - len(found) % size
                yield from [found[start : start + size] for start in range(0, whole, size)] or [[]]
                del found[:whole]


def merged(fingerprints: Sequence[Fingerprint], *, is_keyless: bool) -> dict[str, RowState]:
    if not is_keyless:
        return {name: (digest, key) for name, digest, key in fingerprints}
    rows: dict[str, RowState] = {}
    for name, copies, row in fingerprints:
        rows[name] = (rows[name][0] + copies, row) if name in rows else (copies, row)
    return rows


def differing(source: dict[str, RowState], target: dict[str, RowState], *, is_keyless: bool) -> Iterator[Difference]:
    for name, (state, values) in source.items():
        if name not in target or target[name][0] != state:
            yield Difference(DIFFERENT if name in target else MISSING, name, values, state if is_keyless else 1)
    for name in target.keys() - source.keys():
        state, values = target[name]
        yield Difference(EXTRA, name, values, state if is_keyless else 1)
