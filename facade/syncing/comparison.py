"""Compares two databases row by row. Each table is read once on each side, and the rows' digests are sorted on disk."""

import hashlib
import pickle
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from restante.connectors.schema import BoundTable
from restante.connectors.sql_reader import SqlReader, TableReader
from restante.runtime.target import Row
from restante.syncing.spelling import Speller, speller
from restante.topology.tables import TableMapping

MISSING, DIFFERENT, EXTRA = "missing", "different", "extra"
_EXAMPLES = 5
_DIFFERENCES = f"""
INSERT INTO differences
SELECT :name, CASE WHEN target.key IS NULL THEN '{MISSING}' ELSE '{DIFFERENT}' END, source.kept, source.copies
FROM source LEFT JOIN target USING (key) WHERE (source.digest, source.copies) IS NOT (target.digest, target.copies)
UNION ALL SELECT :name, '{EXTRA}', kept, copies FROM target WHERE key NOT IN (SELECT key FROM source)"""


class Difference(NamedTuple):
    kind: str
    values: Row  # the key; for a table that has none, the whole row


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


def _digest(values: Sequence[Any]) -> bytes:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).digest()


def _lowered(value: Any) -> str:
    return str(value).lower()


class Comparison:
    def __init__(self, source: SqlReader, target: SqlReader) -> None:
        self._source = source
        self._target = target
        self._read = 0
        self.progress: Callable[[int], None] = lambda read: None
        self._scratch = sqlite3.connect("")  # a private file, which SQLite removes
        self._scratch.execute("CREATE TABLE differences (name, kind, kept, copies)")

    def close(self) -> None:
        self._scratch.close()

    def compare(self, mapping: TableMapping) -> Result:
        name, scratch = mapping.message_class.name, self._scratch
        ours = BoundTable(mapping, self._source.tables(), self._source.database)
        theirs = BoundTable(mapping, self._target.tables(), self._target.database)
        columns = [
            (ours.table.columns[own], theirs.table.columns[twin]) for own, twin in zip(ours.columns, theirs.columns)
        ]
        spellers = [speller(*pair) for pair in columns]
        rows = self._load("source", self._source, ours, spellers)
        self._load("target", self._target, theirs, spellers)
        scratch.execute(_DIFFERENCES, {"name": name})
        counts = dict(scratch.execute("SELECT kind, sum(copies) FROM differences WHERE name = ? GROUP BY kind", [name]))
        first = f"SELECT kept FROM differences WHERE name = ? AND kind = ? LIMIT {_EXAMPLES}"
        shown = len(mapping.key)
        examples = {
            kind: [pickle.loads(kept)[:shown] for (kept,) in scratch.execute(first, [name, kind])] for kind in counts
        }
        return Result(mapping.table, rows, **counts, examples=examples)

    def differences(self, name: str) -> Iterator[Difference]:
        rows = self._scratch.execute("SELECT kind, kept FROM differences WHERE name = ?", [name])
        return (Difference(kind, pickle.loads(kept)) for kind, kept in rows)

    def _load(self, side: str, reader: SqlReader, bound: BoundTable, spellers: list[Speller | None]) -> int:
        mapping, scratch = bound.mapping, self._scratch
        if side == "target":  # what only the source can work out is of no use here
            plain = {
                name: own._replace(column=bound.columns[0], join=None)
                for name, own in mapping.derived.items()
                if own.join
            }
            bound.mapping = replace(mapping, derived={**mapping.derived, **plain})
        table, count = TableReader(reader, bound, reader.tables()), 0
        key_spellers = list(map(dict(zip(bound.columns, spellers)).get, bound.key))
        if self._source.database.dialect != self._target.database.dialect:  # SQLite folds only ASCII letters
            key_spellers = [_lowered if bound.is_folded(name) else own for name, own in zip(bound.key, key_spellers)]
        scratch.execute("CREATE TABLE unsorted (key, digest, kept, copies)")
        for rows in table.scan():
            spelled = zip(*(map(spell, column) if spell else column for spell, column in zip(spellers, zip(*rows))))
            loaded = []
            for row, values in zip(rows, spelled):
                if mapping.is_bag:
                    loaded.append((_digest(values), b"", pickle.dumps(row), row[-1]))
                else:
                    key = table.key_of(row)
                    alike = [spell(part) if spell else part for spell, part in zip(key_spellers, key)]
                    loaded.append((_digest(alike), _digest(values), pickle.dumps(key), 1))
            scratch.executemany("INSERT INTO unsorted VALUES (?, ?, ?, ?)", loaded)
            count += sum(each[-1] for each in loaded)
            self._read += len(rows)
            self.progress(self._read)
        scratch.execute(f"DROP TABLE IF EXISTS {side}")
        scratch.execute(f"CREATE TABLE {side} (key PRIMARY KEY, digest, kept, copies) WITHOUT ROWID")
        scratch.execute(f"INSERT INTO {side} SELECT key, digest, kept, sum(copies) FROM unsorted GROUP BY key")
        scratch.execute("DROP TABLE unsorted")
        return count
