"""SQLite's ends of a first copy. A position is a rowid, and a table that has none is one part."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk.base import BulkReader, BulkWriter, Definition, Extent, Span
from restante.connectors.sql.schema import Table, find_name, listed
from restante.connectors.sql.sqlite.connection import VARIABLES
from restante.connectors.sql.sqlite.reader import SqliteReader
from restante.connectors.sql.sqlite.values import storable
from restante.connectors.sql.table_reader import TableReader, page_size, weight_of
from restante.runtime.ports.target import Row, UnfitValue
from restante.topology.databases import Database, quote

_ROWS_A_STATEMENT = 64
_SAMPLE_ROWS = 16
_INDEXES = """
SELECT i.name, sql FROM pragma_index_list($1) AS i JOIN sqlite_master AS m ON m.name = i.name AND type = 'index'
WHERE NOT "unique" ORDER BY m.rowid"""


class SqliteBulkReader(BulkReader):
    @contextmanager
    def snapshot(self, name: str, *, is_followed: bool) -> Iterator[str]:
        # Where a reader holds up the writers, a snapshot is a copy of the whole file.
        with nullcontext() if is_followed and self.reader.holds_up_writers() else self.reader.snapshot():
            yield ""

    def _has_rowids(self, table: Table) -> bool:
        query = "SELECT wr FROM pragma_table_list($1) WHERE schema = 'main'"
        return self.reader.run(query, [table.name]) == [(0,)] and not find_name("_rowid_", table.columns)

    def extent(self, table: Table) -> Extent:
        with self.reader.reading(), self.reader.looking_at(table):
            rows, sample = self.reader.count(table), self.reader.run(f"SELECT * FROM {table.sql} LIMIT {_SAMPLE_ROWS}")
            span = Span(0, min(rows, 1))
            if rows and self._has_rowids(table):
                first, last = (self.reader.run(f"SELECT {end}(_rowid_) FROM {table.sql}") for end in ("min", "max"))
                span = Span(first[0][0], last[0][0] + 1)
        return Extent(span, rows, rows * weight_of(sample) // max(1, len(sample)))

    def pages(self, table: TableReader, span: Span) -> Iterator[list[Row]]:
        own, start, size = table.bound.table, span.start, _SAMPLE_ROWS
        if not self._has_rowids(own):
            yield from table.pages()
            return
        rows = f"FROM {own.sql} AS t WHERE t._rowid_ BETWEEN $1 AND {span.end - 1} ORDER BY t._rowid_"
        while start < span.end:
            with self.reader.reading(), self.reader.looking_at(own):
                page = self.reader.run(f"SELECT {table.stored_terms} {rows} LIMIT $2", [start, size])
                following = self.reader.run(f"SELECT t._rowid_ {rows} LIMIT 1 OFFSET $2", [start, size])
            start, size = following[0][0] if following else span.end, page_size(page, size)
            if page:
                yield page


class _Connection(SqliteReader):
    def insert(self, statement: str, rows: Sequence[Row]) -> None:
        self._connected(lambda connection: connection.executemany(statement, rows))


class SqliteBulkWriter(BulkWriter):
    db: _Connection

    def __init__(self, database: Database) -> None:
        super().__init__(_Connection(database, writable=True))

    @contextmanager
    def loading(self, bound: BoundTable) -> Iterator[None]:
        """While any row lacks its parent, SQLite scans the children for each new one. So the keys of a table that
        refers to itself are checked once, before the commit."""
        table = bound.table
        checks_last = any(key.parent == table.name for key in table.foreign_keys)
        self.db.run(f"PRAGMA foreign_keys = {not checks_last}")
        with self.db.writing():
            yield
            if checks_last and self.db.run("SELECT 1 FROM pragma_foreign_key_check($1) LIMIT 1", [table.name]):
                raise UnfitValue(f"A row of {table.name} has no parent.")

    def load(self, bound: BoundTable, pages: Iterable[list[Row]]) -> int:
        columns, count = [bound.table.columns[name] for name in bound.columns], 0
        # A table's own ON CONFLICT clause may ask to replace or to ignore a row.
        head = f"INSERT OR ABORT INTO {bound.table.sql} ({listed(bound.columns)}) VALUES "
        one, size = f"({', '.join('?' * len(columns))})", max(1, min(_ROWS_A_STATEMENT, VARIABLES // len(columns)))
        for page in pages:
            rows = storable(bound.table.name, columns, page)
            whole = len(rows) - len(rows) % size
            groups = [list(chain.from_iterable(rows[at : at + size])) for at in range(0, whole, size)]
            self.db.insert(head + ", ".join([one] * size), groups)
            self.db.insert(head + one, rows[whole:])
            count += len(rows)
        return count

    def definitions(self, tables: Sequence[Table]) -> list[Definition]:
        """Keys are part of their tables. A plain index refuses no row, and so needs none of them to be off."""
        plain = ((table, index) for table in tables for index in table.indexes if index.columns and not index.partial)
        names = {(table.name, index.name) for table, index in plain}
        return [
            Definition(table.sql, name, sql, f"DROP INDEX {quote(name)}")
            for table in tables
            for name, sql in self.db.run(_INDEXES, [table.name])
            if (table.name, name) in names
        ]

    def has(self, definition: Definition) -> bool:
        return bool(self.db.run("SELECT 1 FROM sqlite_master WHERE type = 'index' AND name = $1", [definition.name]))

    def has_relation(self, table: str) -> bool:
        return any(quote(name) == table for (name,) in self.db.run("SELECT tbl_name FROM sqlite_master"))
