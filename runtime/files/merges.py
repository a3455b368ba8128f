"""Finds the cells of a sheet that are merged into another. A workbook stores them as empty."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.parsers import expat

from restante.runtime.files.grids import Flawed, Row


class Merge(NamedTuple):
    first_line: int
    last_line: int
    columns: range  # from 0
    name: str  # such as A2:A5


class Covered(Flawed):
    """It counts as empty until a field needs it."""

    heading: Any = ""  # the value above it, which in a header of several rows names its column


def with_headings(row: Row) -> Row:
    return row._replace(cells=[cell.heading or cell if isinstance(cell, Covered) else cell for cell in row.cells])


def merges_of(sheet: Any) -> list[Merge]:
    """They stand after the rows, and openpyxl leaves them out when it streams."""
    from openpyxl.worksheet.cell_range import CellRange

    merges = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            left, top, right, bottom = CellRange(attributes["ref"]).bounds
            merges.append(Merge(top, bottom, range(left - 1, right), attributes["ref"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return merges


class MergedCells:
    """Follows one reading of a sheet, from its first row down."""

    def __init__(self, merges: Sequence[Merge]) -> None:
        self._ahead = sorted(merges, key=lambda merge: -merge.first_line)
        self._open: dict[Merge, Any] = {}  # those that have a value, with that

    def mark(self, line: int, values: list[Any]) -> None:
        while self._ahead and self._ahead[-1].first_line <= line:
            merge = self._ahead.pop()
            if merge.columns.start < len(values) and values[merge.columns.start] != "":
                self._open[merge] = values[merge.columns.start]
        self._open = {merge: value for merge, value in self._open.items() if line <= merge.last_line}
        for merge, value in self._open.items():
            reason = f"it is one of the merged cells {merge.name}. Unmerge them, and give each its own value"
            covered = merge.columns[1:] if line == merge.first_line else merge.columns
            values += [""] * (covered.stop - len(values))
            values[covered.start : covered.stop] = [Covered.of("", reason)] * len(covered)
            if line > merge.first_line:
                values[covered.start] = first = Covered.of("", reason)
                first.heading = value
