"""Columns that a class's own code reads: a before-validator of Pydantic's, or a converter of attrs'.

Such code may have been written for the cell's text, and would then misread a value that was parsed from it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from restante.runtime.files.columns import Column
from restante.runtime.files.notation import TWO_WAYS, Ambiguous
from restante.runtime.messages.shapes.base import Inexact, Misfit, ReadOptions, UnknownField, shown
from restante.runtime.messages.shapes.records import Record
from restante.topology.interposing import interposed


class ValidatedRows:
    """A validator gets its cell's text. What it hands on of that is read as any other cell is, and not by Pydantic."""

    def __init__(self, record: Record, columns: Mapping[str, Column], borrowers: Mapping[str, Column]) -> None:
        """`borrowers` read what a validator has taken from another field's cell, for each field that it can fill."""
        assert record.adapter.validation
        self._record, self._validation = record, record.adapter.validation
        self._columns, self._borrowers = columns, borrowers
        self._row: Mapping[str, Any] = {}
        self._doubt: Misfit | None = None
        self._validator = interposed(record.cls, {name: partial(self._handed_on, name) for name in borrowers})

    def message(self, row: dict[str, Any], how: ReadOptions) -> Any:
        self._row, self._doubt = row, None
        offered = self._record.offer(dict(row), how)
        made = self._record.made(None, self._validation.validated, offered, how.ignores_unknown, self._validator)
        if self._doubt:  # a wrap validator has taken it for a bad value
            raise self._doubt
        return made

    def _handed_on(self, name: str, value: Any) -> Any:
        try:
            if not isinstance(value, str):
                for part in filter(TWO_WAYS.fullmatch, _texts_in(value)):
                    if column := self._reader_of(name, part):
                        column.refuse_two_ways(part)
                return value
            column = self._reader_of(name, text := value.strip())
            return column.value(text) if column else value
        except Misfit as misfit:
            if isinstance(misfit, Ambiguous | Inexact | UnknownField):
                self._doubt = misfit.inside(name)
            raise ValueError(str(misfit)) from None

    def _reader_of(self, name: str, text: str) -> Column | None:
        """None for text that is no part of a cell, its sign aside: that has been rewritten for Pydantic."""
        if not (unsigned := text.lstrip("+-")):
            return None
        if isinstance(own := self._row.get(name), str) and unsigned in own:
            return self._columns[name]
        if own is not None and _digits(unsigned) in _digits(str(own)):
            return self._columns[name] if "," in unsigned else None  # Pydantic has no use for a comma
        cells = [cell for cell in self._row.values() if isinstance(cell, str)]
        if not any(unsigned in cell for cell in cells):
            return None
        if "." in unsigned and any(unsigned.replace(".", ",") in cell for cell in cells):
            raise Ambiguous(text, "it may come from either of two cells. Have the validator make a number of it")
        return self._borrowers[name]


def _digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)


def refuse_two_readings(name: str, convert: Callable[[Any], Any], cells: Sequence[str], column: Column) -> None:
    """A converter gets the parsed value, as from any other input. So it must not make something else of the text."""
    texts = column.texts(cells, has_typed=False)
    for text, value in {text: own for text, own in zip(texts, column.values(cells)) if isinstance(text, str)}.items():
        of_text, of_value = _tried(convert, text), _tried(convert, value)
        if type(of_text) is type(value) and of_text != of_value:
            other = "nothing" if of_value is None else shown(of_value)
            reason = f"its converter makes {shown(of_text)} of that text, and {other} of {shown(value)}"
            misfit = Misfit(text, f"{reason}, which it gets. Have it leave a {type(value).__name__} as it is")
            misfit.position = texts.index(text)
            raise misfit.inside(name)


def _tried(convert: Callable[[Any], Any], value: Any) -> Any:
    with suppress(Exception):  # it was not written for such a value
        return convert(value)
    return None
