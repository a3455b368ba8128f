"""Columns that a class's own code reads: a before-validator of Pydantic's, or a converter of attrs'.

Such code may have been written for the cell's text, and would then misread a value that was parsed from it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from restante.runtime.files.columns import Column
from restante.runtime.files.notation import Ambiguous
from restante.runtime.messages.shapes.base import Inexact, Misfit, ReadOptions, UnknownField, shown
from restante.runtime.messages.shapes.records import Record
from restante.topology.interposing import interposed


class ValidatedRows:
    """A validator gets its cell's text. What it hands on of that is read as any other cell is, and not by Pydantic."""

    def __init__(self, record: Record, columns: Mapping[str, Column]) -> None:
        assert record.adapter.validation
        self._record, self._validation = record, record.adapter.validation
        self._columns = columns
        self._row: Mapping[str, Any] = {}
        self._doubt: Misfit | None = None
        self._validator = interposed(record.cls, {name: partial(self._handed_on, name) for name in columns})

    def message(self, row: dict[str, Any], how: ReadOptions) -> Any:
        self._row, self._doubt = row, None
        offered = self._record.offer(dict(row), how)
        made = self._record.made(None, self._validation.validated, offered, how.ignores_unknown, self._validator)
        if self._doubt:  # a wrap validator has taken it for a bad value
            raise self._doubt
        return made

    def _handed_on(self, name: str, value: Any) -> Any:
        """Text that is no part of the cell has been rewritten for Pydantic, and is no longer in the file's notation."""
        cell = self._row.get(name)
        if not (isinstance(value, str) and isinstance(cell, str) and (text := value.strip()) and text in cell):
            return value
        try:
            return self._columns[name].value(text)
        except Misfit as misfit:
            if isinstance(misfit, Ambiguous | Inexact | UnknownField):
                self._doubt = misfit.inside(name)
            raise ValueError(str(misfit)) from None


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
