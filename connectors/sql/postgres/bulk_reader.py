"""Reads PostgreSQL's tables by ranges of blocks, which takes no index and no sort, and suits a table with no key too.

A position is a row's block and its offset there, as one number. All partitions are read side by side.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, NamedTuple, TypeVar

import psycopg

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk.base import BulkReader, Extent, Span
from restante.connectors.sql.postgres.piping import copied_out
from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.postgres.reader import PostgresReader
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table, listed
from restante.connectors.sql.table_reader import TableReader, page_size
from restante.runtime.ports.target import Row
from restante.topology.errors import UsageError

T = TypeVar("T")
_OFFSETS = 2048  # more than the rows of the largest block
_FIRST_STEP, _LONGEST_STEP = 32 * _OFFSETS, 4096 * _OFFSETS
_PIECE_BYTES = 2 * 2**20
_SLACK = 8  # a piece that turns out so many times larger than planned is given up, and read in smaller ones
_SAMPLE_BLOCKS = 64
_BY_BLOCKS = "SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0"
_SIZES = """
SELECT coalesce(max(blocks), 0), coalesce(sum(blocks), 0)::int8, coalesce(sum(pg_table_size(c.oid)), 0)::int8,
    coalesce(bool_and(amname = 'heap'), true)
FROM pg_class c JOIN pg_am ON pg_am.oid = relam,
    LATERAL (SELECT pg_relation_size(c.oid) / current_setting('block_size')::int) AS each (blocks)
WHERE c.oid = ANY ($1::oid[])"""


class _Piece(NamedTuple, Generic[T]):
    content: T
    fullness: float  # 1 for the size that is aimed at


def _tid(position: int) -> str:
    return f"'({position // _OFFSETS},{position % _OFFSETS})'::tid"


class PostgresBulkReader(BulkReader):
    reader: PostgresReader

    def __init__(self, reader: SqlReader) -> None:
        super().__init__(reader)
        self._steps: dict[str, int] = {}  # by table: the positions in its next piece
        self._page_sizes: dict[str, int] = {}

    def can_share_snapshots(self) -> bool:
        """A pooler may have only one connection, for which a second reader would wait for ever."""
        return self.reader.is_direct()

    @contextmanager
    def snapshot(self, name: str, *, is_followed: bool) -> Iterator[str]:
        with self.reader.snapshot():
            if name:
                self.reader.run(f"SET TRANSACTION SNAPSHOT {literal(name)}")
            yield name or self.reader.run("SELECT pg_export_snapshot()")[0][0]

    def extent(self, table: Table) -> Extent:
        with self.reader.reading(), self.reader.looking_at(table):
            ((longest, blocks, size, has_blocks),) = self.reader.run(_SIZES, [list(table.stores.values())])
            if not has_blocks:
                raise UsageError(f"The table {table.name!r} has an access method of its own, and no blocks of rows.")
            share = min(1, _SAMPLE_BLOCKS / max(1, blocks))
            ((rows,),) = self.reader.run(f"SELECT count(*) FROM {table.own_rows} TABLESAMPLE SYSTEM ({100 * share})")
        return Extent(Span(0, longest * _OFFSETS), int(rows / share), size)

    def _pieces(self, table: Table, span: Span, read: Callable[[str, bool], _Piece[T] | None]) -> Iterator[T]:
        """`read` gets the rows `t` as SQL, and whether it may give up on them. The table is free between two pieces,
        so a migration never waits for the target."""
        start = span.start
        while start < span.end:
            step = self._steps.get(table.name, _FIRST_STEP)
            end = min(start + step, span.end)
            rows = f"{table.own_rows} AS t WHERE t.ctid >= {_tid(start)} AND t.ctid < {_tid(end)}"
            with self.reader.reading(), self.reader.looking_at(table, _BY_BLOCKS):
                piece = read(rows, end - start > 1)
            if piece is None:
                self._steps[table.name] = max(1, (end - start) // (2 * _SLACK))
                continue
            fitting = (end - start) / piece.fullness if piece.fullness else _LONGEST_STEP
            self._steps[table.name], start = max(1, int(min(fitting, _SLACK * step, _LONGEST_STEP))), end
            yield piece.content

    def pages(self, table: TableReader, span: Span) -> Iterator[list[Row]]:
        name = table.bound.table.name

        def read(rows: str, may_give_up: bool) -> _Piece[list[Row]] | None:
            most = 2 * (size := self._page_sizes.get(name, 64))
            page = self.reader.run(f"SELECT {table.stored_terms} FROM {rows}" + f" LIMIT {most}" * may_give_up)
            self._page_sizes[name] = size = page_size(page, size)
            return None if may_give_up and len(page) == most else _Piece(page, len(page) / size)

        return filter(None, self._pieces(table.bound.table, span, read))

    def undecoded(self, bound: BoundTable, span: Span, options: str) -> Iterator[bytes]:
        """Each piece is all that one COPY TO has given."""

        def read(rows: str, may_give_up: bool) -> _Piece[bytes] | None:
            statement = f"COPY (SELECT {listed(bound.columns, 't.')} FROM {rows}) TO STDOUT {options}"
            with self.reader.connected() as connection:
                chunks, taken, size = copied_out(connection, statement), [], 0
                for chunk in chunks:
                    taken.append(chunk)
                    if (size := size + len(chunk)) > _SLACK * _PIECE_BYTES and may_give_up:
                        connection.cancel_safe()
                        with suppress(psycopg.errors.QueryCanceled):
                            sum(map(len, chunks))
                        return None
            return _Piece(b"".join(taken), size / _PIECE_BYTES)

        return self._pieces(bound.table, span, read)

    def digest_kind(self, bound: BoundTable) -> object:
        columns = map(bound.table.columns.__getitem__, bound.columns)
        return self.reader.encoding(), [(each.type, each.base, each.modifier) for each in columns]

    def digests(self, bound: BoundTable) -> Iterator[tuple[int, int]]:
        def read(rows: str, may_give_up: bool) -> _Piece[tuple[int, int]]:
            texts = f"""SELECT ROW({listed(bound.columns, "t.")})::text COLLATE "C" AS text FROM {rows} OFFSET 0"""
            sums = "count(*), sum(hashtextextended(text, 0)), sum(octet_length(text))"
            ((count, total, size),) = self.reader.run(f"SELECT {sums} FROM ({texts}) AS each")
            return _Piece((count, int(total or 0)), (size or 0) / _SLACK / _PIECE_BYTES)

        return self._pieces(bound.table, self.extent(bound.table).span, read)
