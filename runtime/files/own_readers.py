"""Columns that a class's own code reads: a before-validator of Pydantic's, or a converter of attrs'.

Such code may have been written for the cell's text, and would then misread a value that was parsed from it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from restante.runtime.files.columns import Column
from restante.runtime.messages.shapes.base import Invalid, Misfit, ReadOptions, shown
from restante.runtime.messages.shapes.records import Record


def validated(record: Record, given: dict[str, Any], columns: Mapping[str, Column], how: ReadOptions) -> Any:
    """`given` has text for these columns. One that the validators leave as text is parsed, as any other column's is."""
    unparsed = {name for name in columns if isinstance(given.get(name), str)}
    while True:
        try:
            return record.read(dict(given), how)
        except Invalid as refusal:
            named = (name for name in unparsed if refusal.field in record.spellings(name, how))
            if refusal.unparsed is None or (name := next(named, None)) is None:
                raise
            if refusal.unparsed.strip() != given[name]:
                raise
        unparsed.remove(name)
        (given[name],) = columns[name].parsed([given[name]])


def refuse_two_readings(name: str, convert: Callable[[Any], Any], cells: Sequence[str], column: Column) -> None:
    """A converter gets the parsed value, as from any other input. So it must not make something else of the text."""
    texts = column.texts(cells, has_typed=False)
    for text, value in {text: own for text, own in zip(texts, column.values(cells)) if isinstance(text, str)}.items():
        of_text = of_value = None
        with suppress(Exception):  # then it was not written for one of the two
            of_text, of_value = convert(text), convert(value)
        if type(of_text) is type(of_value) and of_text != of_value:
            reason = f"its converter makes {shown(of_text)} of that text, and {shown(of_value)} of {shown(value)}"
            misfit = Misfit(text, f"{reason}, which it gets. Have it leave a {type(value).__name__} as it is")
            misfit.position = texts.index(text)
            raise misfit.inside(name)
