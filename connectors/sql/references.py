"""How the rows of a target's tables refer to each other."""

from collections.abc import Sequence
from typing import NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.topology.databases import quote


class Reference(NamedTuple):
    """Columns by which the rows `c` of one table refer to the rows `t` of another."""

    table: str  # as SQL names it
    columns: Sequence[str]
    parent_columns: Sequence[str]

    @property
    def match(self) -> str:
        pairs = zip(self.columns, self.parent_columns)
        return " AND ".join(f"t.{quote(up)} = c.{quote(down)}" for down, up in pairs)


class ReferringColumn(NamedTuple):
    """A column by which the rows of a mapped table refer to a unique value."""

    bound: BoundTable
    column: str
    reference: Reference
