"""Notices when a cut would leave a table with no key with too few rows.

Such a table is written by replacing all copies of a row. Columns of another type may make one row of two, as of 1.0 and
1.00, and then the copies of both are replaced. So a cut counts both ends, and is made again with a comparison.
"""

from restante.connectors.sql.capture.cut import Cut
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.reader import Altered
from restante.connectors.sql.target import SyncTarget


class RowCounts:
    def __init__(self) -> None:
        self._surplus: dict[str, int] = {}  # of the target, by class: it may have extra rows, or lack discarded ones
        self._counted: list[tuple[TableRows, int]] = []
        self.suspects: set[str] = set()  # the classes that the next cut is to compare

    def count_source(self, cut: Cut) -> bool:
        """Under the cut's snapshot. Returns whether there is anything to check."""
        tables = (rows for rows in cut.replaced_tables() if rows.mapping.mirror and rows.mapping.mirror.may_merge)
        self._counted = [(rows, rows.table.reader.count(rows.table.bound.table)) for rows in tables]
        return bool(self._counted)

    def check_target(self, target: SyncTarget, compared: list[str]) -> None:
        """Before the commit. The surplus that a comparison leaves is taken for true from then on."""
        now = {rows.codec.name: target.count(rows.mapping) - count for rows, count in self._counted}
        if suspects := {name for name in now if now[name] != self._surplus.get(name, 0) and name not in compared}:
            self.suspects |= suspects
            raise Altered("A table with no key has to be compared.")
        self.suspects = set()
        self._surplus |= now
