"""Finds the cells of a sheet that are merged into another. A workbook stores them as empty."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.parsers import expat

from restante.runtime.files.grids import Flawed


class Merge(NamedTuple):
    first_line: int
    last_line: int
    columns: range  # from 0
    name: str  # such as A2:A5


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
        self._open: list[Merge] = []  # whose first cell has a value

    def mark(self, line: int, values: list[Any]) -> None:
        """Makes the row's merged cells empty and Flawed. So they count only where a field of a row needs them."""
        while self._ahead and self._ahead[-1].first_line <= line:
            merge = self._ahead.pop()
            if merge.columns.start < len(values) and values[merge.columns.start] != "":
                self._open.append(merge)
        self._open = [merge for merge in self._open if line <= merge.last_line]
        for merge in self._open:
            reason = f"it is one of the merged cells {merge.name}. Unmerge them, and give each its own value"
            covered = merge.columns[1:] if line == merge.first_line else merge.columns
            values += [""] * (covered.stop - len(values))
            values[covered.start : covered.stop] = [Flawed.of("", reason)] * len(covered)
