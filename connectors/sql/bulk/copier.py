"""What one process of the first copy does. Tables go by the source's names."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk.base import BulkReader, Extent
from restante.connectors.sql.bulk.digests import Digests
from restante.connectors.sql.bulk.journal import Finished, Journal
from restante.connectors.sql.bulk.planning import Part
from restante.connectors.sql.bulk.restoring import Restorer
from restante.connectors.sql.comparison import fingerprinters
from restante.connectors.sql.reader import Altered, Locked
from restante.connectors.sql.schema import Table
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import UnfitValue
from restante.topology.errors import UsageError

_SETBACKS = (UsageError, UnfitValue, ValueError, ArithmeticError, Altered)


class Ends(NamedTuple):
    origin: BoundTable
    twin: BoundTable


class Copier(Restorer):
    """What it cannot do is no error here. The table is then compared, and that names the row or the reason."""

    def __init__(
        self,
        readers: tuple[BulkReader, BulkReader],
        journal: Journal,
        tables: Mapping[str, Ends],
        known: dict[str, Table],
        *,
        is_followed: bool,
    ) -> None:
        super().__init__(journal)
        self._readers, self._source = readers, readers[0]
        self._tables, self._known = tables, known
        self._is_followed = is_followed
        self._snapshot = ExitStack()
        self._table_readers: dict[str, TableReader] = {}
        self._blocked: set[str] = set()  # tables whose every part would wait for the same lock
        # A follower lets the other tables go on without one that a migration keeps locked.
        self._setbacks: tuple[type[Exception], ...] = (*_SETBACKS, Locked) if is_followed else _SETBACKS

    def begin(self, snapshot: str) -> str:
        self._writer.db.run("SELECT 1")  # a server that has no connection left says so now
        return self._snapshot.enter_context(self._source.snapshot(snapshot, is_followed=self._is_followed))

    def end(self) -> None:
        self._snapshot.close()

    def extents(self) -> dict[str, Extent]:
        """Of the tables that the snapshot has as they were surveyed."""
        extents, now = {}, self._source.reader.tables()
        for name, ends in self._tables.items():
            with suppress(*self._setbacks):
                if now.get(name) == (table := ends.origin.table):
                    extents[name] = self._source.extent(table)
        return extents

    def _reader_of(self, name: str) -> TableReader:
        if name not in self._table_readers:
            self._table_readers[name] = TableReader(self._source.reader, self._tables[name].origin, self._known)
        return self._table_readers[name]

    def copy(self, part: Part) -> int | None:
        """Returns how many rows the target has taken, which is all of the part's, or None."""
        origin, twin = self._tables[part.table]
        if part.table in self._blocked:
            return None
        try:
            with self._writer.loading(twin):
                self._journal.hold(twin.table.sql)
                if (rows := self._writer.pipe(self._source, origin, twin, part.span)) is None:
                    rows = self._writer.load(twin, self._source.pages(self._reader_of(part.table), part.span))
                self._journal.note_part(twin.table.sql, Finished(part.span, rows))
        except self._setbacks as error:
            if isinstance(error, Locked):
                self._blocked.add(part.table)
            return None
        return rows

    def is_equal(self, name: str) -> bool:
        target = self._readers[1].reader
        try:
            ends = fingerprinters(self._reader_of(name), target, target.tables())
            return Digests(self._readers, ends).equal_rows() is not None
        except self._setbacks:
            return False
