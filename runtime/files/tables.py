"""Makes messages from the rows of a table, a column at a time."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from restante.runtime.files import own_readers
from restante.runtime.files.columns import Column
from restante.runtime.files.content import Batch
from restante.runtime.files.grids import Flawed, Grid, Row, Unsplit, refuse_merged
from restante.runtime.files.headers import Headers
from restante.runtime.files.notation import Notation
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.documents import InvalidField, Malformed, refusal
from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES
from restante.runtime.messages.shapes.base import Misfit, ReadOptions, each
from restante.topology.adapters import ABSENT
from restante.topology.errors import InvalidMessage, TopologyError, brief
from restante.topology.files import FileOptions

Cells = Sequence[Any]


class FlawedCell(InvalidField):
    """The cell's text is not its value, so reading that text again proves nothing."""


def _two_headers(first: int, second: int) -> Malformed:
    text = f"The row is a header, with other columns or another order than that on line {first}"
    return Malformed(f"{text}; give each table a file of its own.", second)


class Table:
    def __init__(self, grid: Grid, headers: Headers, codec: Codec, options: FileOptions, *, is_excerpt: bool) -> None:
        """Raises Malformed if the grid has no header that fits. An excerpt is a row without the rest of its file."""
        self._grid = grid
        self._headers = headers
        self._is_excerpt = is_excerpt
        self._codec = codec
        self._options = options
        self._how = ReadOptions(
            has_text=True, has_base64=True, is_new=True, ignores_unknown=options.ignore_unknown, by_name=True
        )
        self._header = header = max(grid.head, key=lambda row: headers.score(row.cells))
        self._positions = headers.positions(header.cells, header.line)
        self._names = [str(cell) for cell in header.cells]
        below = [row.cells for row in grid.head if row.line > header.line and not is_excerpt]
        if len(below) > 1 and all(len(cells) == len(self._names) + 1 and not cells[-1] for cells in below):
            self._names.append("")  # each row ends with a delimiter
        elif below and not self._names[-1] and all(len(cells) == len(self._names) - 1 for cells in below):
            self._names.pop()  # only the header does
        notation = Notation(options, self._survey, expects_point=grid.delimiter not in (None, ";") and not is_excerpt)
        self._columns = {
            at: Column(codec.record, field, notation, self._how, is_key=field.attribute in codec.declared.key)
            for field in codec.record.fields
            if (at := self._positions.get(field.name)) is not None
        }
        self._by_field = {name: self._columns[at] for name, at in self._positions.items()}
        self._read_row = self._row_reader()
        above = grid.head[: grid.head.index(header)]
        for row in above[:-1]:  # the rows below such a one would be skipped as titles
            if self._is_header(row.cells):
                raise _two_headers(row.line, header.line)
        for row in above:
            self._refuse_data(row)

    def _row_reader(self) -> Callable[[dict[str, Any], ReadOptions], Any]:
        record = self._codec.record
        by_options = Notation(self._options, set, expects_point=False)  # another field's cells are not surveyed
        columns = {field.name: Column(record, field, by_options, self._how, is_key=False) for field in record.fields}
        if not (borrowers := {name: column for name, column in columns.items() if column.is_read_by_class}):
            return record.read
        try:
            return own_readers.ValidatedRows(record, self._by_field, borrowers).message
        except TopologyError as error:
            raise Malformed(str(error)) from None

    def _is_header(self, cells: Cells) -> bool:
        return self._headers.score(cells) > max(1, len(self._columns) // 2)

    def _refuse_data(self, above: Row) -> None:
        """What stands above the header is skipped as a title, which a row of data must not be."""
        if sum(cell != "" for cell in above.cells) > max(1, len(self._columns) // 2):
            try:
                self.messages([above.cells])
            except InvalidMessage:
                return
            text = f"The row reads as a {self._codec.name}, but is above the header on line {self._header.line}"
            raise Malformed(f"{text}; move it below, or remove it.", above.line)

    def batches(self) -> Iterator[Batch]:
        """Raises Malformed for another header, or for rows that stray quotes have merged."""
        for batch in self._below_header():
            cells = chain.from_iterable(batch.rows)
            text = "\0".join(cells if self._grid.delimiter else map(str, cells))
            if self._grid.delimiter and "\n" in text and not self._is_excerpt:
                for line, row in zip(*batch):
                    refuse_merged(self._grid, line, row, len(self._names))
            if not self._headers.may_be_in(text):
                yield batch
            elif kept := [(line, row) for line, row in zip(*batch) if self._is_data(line, row)]:
                yield Batch(*zip(*kept))

    def _is_data(self, line: int, cells: Cells) -> bool:
        if not self._headers.may_be_in("\0".join(map(str, cells))) or not self._is_header(cells):
            return True
        if not self._headers.is_repeat(cells, self._header.cells):
            raise _two_headers(self._header.line, line)
        return False

    def _below_header(self) -> Iterator[Batch]:
        lines: list[int] = []
        rows: list[Cells] = []
        room, (start, _, header) = FULL_BYTES, self._header
        for line, size, cells in self._grid.rows():
            if line > start and cells != header:  # files that were joined repeat it
                lines.append(line)
                rows.append(cells)
                if (room := room - size) <= 0 or len(rows) == MAX_MESSAGES:
                    yield Batch(lines, rows)
                    lines, rows, room = [], [], FULL_BYTES
        if rows:
            yield Batch(lines, rows)

    def _survey(self) -> set[str]:
        signs: set[str] = set()
        with suppress(Malformed):  # it comes again when its row is read, and is no fault of the row that asks
            for _, rows in self.batches():
                if self._grid.delimiter:  # the cells of a row that is too long or short may be in the wrong columns
                    rows = [cells for cells in rows if len(cells) == len(self._names)]
                for at, column in self._columns.items():
                    signs |= column.signs([cells[at] for cells in rows if at < len(cells)])
        return signs

    def messages(self, rows: Sequence[Cells]) -> list[Any]:
        """Raises InvalidMessage with the position of a row that is no message."""
        record, texts = self._codec.record, list(zip(*self._checked(rows)))
        for at, name in enumerate(self._names):
            if not name.strip() and not self._options.ignore_unknown and "".join(texts[at]).strip():
                position = next(position for position, text in enumerate(texts[at]) if text.strip())
                text = f"Column {at + 1} has the value {brief(texts[at][position])} and no header"
                raise InvalidMessage(f"{text}; add one, or give {self._options.spelled('ignore_unknown')}.", position)
        try:
            return self._one_by_one(texts) if record.adapter.has_code else self._by_column(texts)
        except Misfit as misfit:
            raise refusal(self._codec.name, misfit) from None

    def _by_column(self, texts: Sequence[Sequence[str]]) -> list[Any]:
        record, values = self._codec.record, []
        for field in record.fields:
            if (at := self._positions.get(field.name)) is None:
                fill = record.filler(field, self._how)
                values.append([fill() for _ in texts[0]])
            else:
                values.append(self._columns[at].values(texts[at]))
        return record.adapter.make_all(zip(*values))

    def _one_by_one(self, texts: Sequence[Sequence[str]]) -> list[Any]:
        """A class with code of its own gets each row as it would a JSON object, so it fills in and checks by itself."""
        rows = zip(*(self._given(name, texts[at]) for name, at in self._positions.items()))
        given = ({name: value for name, value in zip(self._positions, row) if value is not ABSENT} for row in rows)
        return each(self._read_row, given, self._how)

    def _given(self, name: str, cells: Sequence[str]) -> list[Any]:
        if (column := self._by_field[name]).is_read_by_class:
            return column.texts(cells, has_typed=self._is_excerpt or self._grid.delimiter is None)
        if column.converter:
            own_readers.refuse_two_readings(name, column.converter, cells, column)
        return column.parsed(cells)

    def _checked(self, rows: Sequence[Cells]) -> Sequence[Sequence[str]]:
        """The rows as text, each as wide as the header."""
        width = len(self._names)
        if self._grid.delimiter is None:
            rows = list(map(self._as_text, rows))
            for position, cells in enumerate(rows):
                for name, at in self._positions.items():
                    if isinstance(cell := cells[at], Flawed):
                        raise FlawedCell(
                            f"{self._codec.name}.{name} is {brief(str(cell))}: {cell.reason}.", position, name
                        )
        if set(map(len, rows)) != {width} or Unsplit in set(map(type, rows)):
            for position, cells in enumerate(rows):
                if isinstance(cells, Unsplit):
                    text = 'Text follows a closing quote; put the whole cell in quotes, and write each " in it as "".'
                    raise InvalidMessage(text, position)
                if len(cells) != width:
                    advice = "add those that are missing"
                    if len(cells) > width:
                        advice = (
                            f"remove the rest, or put quotes around a value that has {self._grid.delimiter!r} in it"
                        )
                    if self._grid.delimiter is None:
                        advice = "give each column a header"
                    text = f"The header has {width} cells, and the row {brief(cells)} has {len(cells)}"
                    raise InvalidMessage(f"{text}; {advice}.", position)
        return rows

    def _as_text(self, cells: Cells) -> list[str]:
        """A spreadsheet's row, which ends wherever its last cell happens to be."""
        texts = [self._columns[at].marked(cell) if at in self._columns else str(cell) for at, cell in enumerate(cells)]
        width = len(self._names)
        if self._options.ignore_unknown or not "".join(texts[width:]).strip():
            del texts[width:]
        return texts + [""] * (width - len(texts))

    def column_of(self, error: InvalidMessage) -> str | None:
        at = self._positions.get(error.field or "") if isinstance(error, InvalidField) else None
        return None if at is None else self._names[at].strip()

    def excerpt(self, row: Cells) -> bytes:
        """The header and one row, as CSV."""
        text, delimiter = io.StringIO(), self._grid.delimiter or self._options.delimiter or ","
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
        writer.writerow(self._names)
        if isinstance(row, Unsplit):
            text.write(row[0])
        else:
            writer.writerow(row if self._grid.delimiter else self._as_text(row))
        return text.getvalue().encode(errors="backslashreplace")

    def edited(self, row: Cells, changes: Mapping[str, str]) -> Cells:
        """The row with other text for some fields."""
        (cells,) = map(list, self._checked([row]))
        for name, text in changes.items():
            if name not in self._positions:
                raise InvalidMessage(f"The row has no column for {brief(name)}; give the whole message, with --file.")
            cells[self._positions[name]] = text
        return cells
