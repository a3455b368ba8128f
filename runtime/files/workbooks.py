"""Reads a sheet of an xlsx workbook, a row at a time."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from typing import Any

from restante.runtime.files.content import Opener
from restante.runtime.files.grids import Flawed, Grid, Row
from restante.runtime.files.headers import SEARCHED_ROWS, Headers
from restante.runtime.files.merges import Merge, MergedCells, merges_of, with_headings
from restante.runtime.files.number_formats import Formatted
from restante.runtime.messages.documents import Malformed
from restante.topology.errors import brief, choices
from restante.topology.files import FileOptions

_MAX_SHARED_BYTES = 256 * 2**20  # of the parts that are not sheets, which openpyxl holds in memory
_ESCAPED = re.compile(r"_x00[01][\dA-Fa-f]_")  # how xlsx writes a control character


@contextmanager
def _explained() -> Iterator[None]:
    """openpyxl raises whatever its parsers do."""
    try:
        yield
    except (Malformed, OSError):
        raise
    except Exception as error:
        raise Malformed(f"The file is cut short, or is no xlsx workbook ({error!r:.120}); save it again.") from None


def _load(opener: Opener, *, has_formulas: bool = False) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise Malformed("An xlsx file needs openpyxl; install Restante with the extra `excel`.") from None
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
    parts = zipfile.ZipFile(opener()).infolist()
    if sum(part.file_size for part in parts if "/worksheets/" not in part.filename) > _MAX_SHARED_BYTES:
        raise Malformed("The workbook has more than 256 MiB beside its sheets; save the sheet as CSV.")
    return openpyxl.load_workbook(opener(), read_only=True, data_only=not has_formulas, keep_links=False)


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs state too few rows
    return enumerate(sheet.iter_rows(), 1)


def _value(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return Flawed.of(str(value), "the spreadsheet has an error there. Correct the cell")
    if isinstance(value, str):
        return _ESCAPED.sub(lambda code: chr(int(code[0][2:6], 16)), value).replace("\r\n", "\n")
    if type(value) in (int, float) and abs(value) >= 1e15 and float(f"{value:.15g}") == float(value):
        return Flawed.of(str(value), "a spreadsheet keeps 15 digits, so it may be rounded. Enter it as text")
    if type(value) in (int, float) and cell.number_format.lower() not in ("general", "@", ""):
        return Formatted(value, cell.number_format)
    return "" if value is None else value


def _rows(opener: Opener, sheet: Any, merges: Callable[[], Sequence[Merge]]) -> Iterator[Row]:
    from openpyxl.cell.read_only import EMPTY_CELL

    formulas = None
    with _explained():
        merged = MergedCells(merges())
        for line, cells in _numbered(sheet):
            values = list(map(_value, cells))
            # A formula that was never calculated looks like an empty cell. Only a second reading tells them apart.
            blanks = [at for at, cell in enumerate(cells) if cell.value is None and cell is not EMPTY_CELL]
            if blanks := [at for at in blanks if cells[at].data_type == "n"]:
                formulas = formulas or _numbered(_load(opener, has_formulas=True)[sheet.title])
                written = next(own for number, own in formulas if number == line)
                for at in (at for at in blanks if written[at].data_type == "f"):
                    reason = "the formula has no saved result. Open the workbook in a spreadsheet, and save it"
                    values[at] = Flawed.of(str(written[at].value), reason)
            merged.mark(line, values)
            if text := "".join(map(str, values)).strip():
                yield Row(line, len(text), values)


def sheet_of(opener: Opener, options: FileOptions, headers: Headers) -> Grid:
    """The sheet that the options name, or else the only visible one that has the columns of the class's key."""
    with _explained():
        sheets = {sheet.title: sheet for sheet in _load(opener).worksheets}
    if options.sheet is not None and options.sheet not in sheets:
        raise Malformed(f"The workbook has no sheet {brief(options.sheet)}. {choices(options.sheet, sheets)}")
    visible = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    grids = {}
    for name in visible if options.sheet is None else [options.sheet]:
        rows = partial(_rows, opener, sheets[name], cache(partial(merges_of, sheets[name])))
        grids[name] = Grid(rows, None, list(map(with_headings, islice(rows(), SEARCHED_ROWS))))
    fitting = [name for name, grid in grids.items() if any(headers.has_key(row.cells) for row in grid.head)]
    if len(fitting) > 1 or not grids:
        names = ", ".join(map(brief, fitting or sheets))
        raise Malformed(f"The rows may be in any of the sheets {names}; give {options.spelled('sheet', 'NAME')}.")
    return grids[fitting[0]] if fitting else next((grid for grid in grids.values() if grid.head), grids[name])
