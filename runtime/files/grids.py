"""Rows of cells, and how delimited text is cut into them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

from restante.runtime.files.content import Opener, text_of
from restante.runtime.files.headers import SEARCHED_ROWS, Headers
from restante.runtime.messages.codec import MAX_MESSAGE_BYTES
from restante.runtime.messages.documents import Malformed
from restante.topology.files import FileOptions

_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    size: int  # about its bytes
    cells: Sequence[Any]


class Flawed(str):
    """A cell that holds no usable value. `reason` says why."""

    reason: str

    @classmethod
    def of(cls, text: str, reason: str) -> Self:
        cell = cls(text)
        cell.reason = reason
        return cell


class Unsplit(list[str]):
    """A line whose quotes are wrong, as its one cell."""


class Grid(NamedTuple):
    rows: Callable[[], Iterator[Row]]  # from the start, without the empty ones
    delimiter: str | None  # None for a spreadsheet, whose cells have types
    head: list[Row]  # the first rows, among which is the header
    is_padded: bool = False  # spaces stand around the delimiters


def _rows(opener: Opener, options: FileOptions, delimiter: str, *, is_padded: bool = False) -> Iterator[Row]:
    size, last = 0, ""

    def lines() -> Iterator[str]:
        nonlocal size, last
        while last := text.readline(MAX_MESSAGE_BYTES + 1):
            if not size:  # files that were joined each bring their byte order mark
                last = last.lstrip("\ufeff")
            if (size := size + len(last)) > MAX_MESSAGE_BYTES:
                raise Malformed("The row does not end within 16 MiB; close its quotes, or split it.", line)
            yield last

    csv.field_size_limit(max(csv.field_size_limit(), MAX_MESSAGE_BYTES))
    with text_of(opener, options) as text:
        reader, line = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=is_padded), 1
        while True:
            try:
                for cells in reader:
                    if cells and (cells[0].strip() or "".join(cells).strip()):
                        yield tuple.__new__(Row, (line, size, list(map(str.strip, cells)) if is_padded else cells))
                    line, size = reader.line_num + 1, 0
                return
            except csv.Error:
                if reader.line_num > line or not last:  # so nobody can tell where the next row begins
                    raise Malformed(
                        'A quote (") in this row is not closed where its cell ends; close it.', line
                    ) from None
                yield Row(line, size, Unsplit([last.rstrip("\n")]))
                line, size = line + 1, 0


def delimited(opener: Opener, options: FileOptions, headers: Headers) -> Grid:
    """The delimiter is the one under which a row names the most fields."""
    tried = []
    for delimiter in options.delimiter or _DELIMITERS:
        head: list[Row] = []
        with suppress(Malformed):  # it comes again, if this is the file's delimiter
            for row in islice(_rows(opener, options, delimiter), SEARCHED_ROWS):
                head.append(row)
                if sum(each.size for each in head) > MAX_MESSAGE_BYTES // 16:
                    break
        scores = [headers.score(row.cells) for row in head]
        tried.append((max(scores, default=0), delimiter, head, scores))
    best, delimiter, head, scores = max(tried, key=lambda each: each[0])
    rows = partial(_rows, opener, options, delimiter)
    names = head[scores.index(best)].cells if best else ()
    # Spaces belong to a text, unless the header shows that the file pads its cells.
    is_padded = len(names) > 1 and all(name != name.strip() for name in names[1:-1] or names[1:])
    rows = partial(rows, is_padded=is_padded)
    return Grid(rows, delimiter, list(islice(rows(), len(head) or 1)), is_padded)


def refuse_merged(grid: Grid, line: int, cells: Sequence[str], width: int) -> None:
    """Raises Malformed for a cell whose lines would be whole rows if its two quotes were text."""
    delimiter = grid.delimiter or ""
    is_punctuation = delimiter in ",;" and not grid.is_padded  # as in "Springfield, IL"
    for at, cell in enumerate(cells):
        if "\n" in cell:
            first, *inner, last = cell.replace(f"{delimiter} ", " " if is_punctuation else delimiter).split("\n")
            whole = [text.count(delimiter) + 1 == width for text in inner if text.strip()]
            ends = (at + 1 + first.count(delimiter), last.count(delimiter) + len(cells) - at)
            if ends == (width, width) and 2 * (sum(whole) + 1) > len(whole):
                raise Malformed(
                    f'A quote (") in this row is closed on line {line + len(inner) + 1}, and the lines up to there '
                    'look like rows. If it is text, put its cell in quotes and write it as "". If the lines are one '
                    "cell, save the file as xlsx or with another delimiter.",
                    line,
                )
            line += cell.count("\n")
