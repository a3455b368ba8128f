"""Converts a column of cells to the values of one field. The field's type decides, never the look of a cell."""

import datetime
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from types import NoneType
from typing import Any

from restante.runtime.files.grids import Flawed
from restante.runtime.files.notation import TWO_WAYS, Ambiguous, Notation, clock_time, date_signs, number_signs
from restante.runtime.files.number_formats import Formatted
from restante.runtime.messages.documents import parse_json
from restante.runtime.messages.shapes.base import Misfit, ReadOptions, each
from restante.runtime.messages.shapes.records import Record
from restante.topology.adapters import ABSENT, Field
from restante.topology.annotations import alternatives
from restante.topology.errors import InvalidMessage, brief
from restante.topology.field_types import parts

_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)
_TYPED = "="  # begins the text of a spreadsheet's number or date, where that has to be told from a text
_PARSED = (Decimal, float, int, datetime.datetime, datetime.date, datetime.time, bool)
_TIMES = (datetime.date, datetime.datetime, datetime.time, datetime.timedelta)


def _column_of(cell: str) -> re.Pattern[str]:
    return re.compile(rf"{cell}(?:\n{cell})*+", re.ASCII)


_DIGIT_TO_DIGIT = re.compile(r"\d(?:.*\d)?")
_WHOLE = _column_of(r"-?\d{1,30}+")
_FRACTIONS = {mark: _column_of(rf"-?\d{{1,30}}+(?:[{mark}]\d{{1,30}}+)?+") for mark in ".,"}
_ISO = {
    datetime.date: _column_of(r"\d{4}-\d\d-\d\d"),
    datetime.datetime: _column_of(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d++)?+(?:Z|[-+]\d\d:\d\d)?+"),
}


def _kind(field: Field, forms: frozenset[type], *, is_left_to_right: bool) -> type:
    """What a cell is read as. `list` stands for JSON, and `object` for text that only the field's shape understands."""
    classes = [kind for kind in field.kinds if isinstance(kind, type)]
    others = alternatives(field.annotation, with_literals=False)
    if others and str in classes and all(kind in _PARSED for kind in others):  # its only texts are listed words
        return object
    if is_left_to_right and str in others and others[0] in _PARSED:  # Pydantic would parse the text by itself
        return object
    if Any in field.kinds or str in classes or object in classes:
        return str
    if forms & {list, dict}:
        return list
    return object if str in forms else _parsed_kind(forms)


def _parsed_kind(forms: frozenset[type]) -> type:
    return next((kind for kind in _PARSED if kind in forms), object)


def _or_word(parse: Callable[[str], Any], text: str) -> Any:
    """For a union such as `Decimal | Literal["POA"]`, whose shape would read 1.500 by itself."""
    try:
        return parse(text)
    except Misfit:
        if any(map(str.isalpha, text)) or not any(map(str.isdigit, text)):
            return text
        raise


class Column:
    def __init__(self, record: Record, field: Field, notation: Notation, how: ReadOptions, *, is_key: bool) -> None:
        self._field = field
        self._shape = record.shapes[field.name]
        self._notation = notation
        self._how = how
        self._is_key = is_key
        self._default: Callable[[], Any] | None = None
        with suppress(Misfit):
            self._default = record.filler(field, how)
        self._owner = validation = record.adapter.validation
        is_left_to_right = validation is not None and field.name in validation.left_to_right
        self._kind = kind = _kind(field, self._shape.forms, is_left_to_right=is_left_to_right)
        parsed = _parsed_kind(self._shape.forms) if kind is object else kind
        self._is_number, self._is_date = parsed in (int, float, Decimal), parsed in _ISO
        self._has_fractions = kind is list and any(part in (float, Decimal) for part in parts(field.annotation, []))
        self._is_text = kind is str or (kind is object and str in self._shape.forms)
        # Pydantic would take a number for Unix time, or for seconds.
        is_left_to_pydantic = validation is not None and field.name not in validation.free_form
        self._checks_times = is_left_to_pydantic and kind is not list and not self._shape.forms.isdisjoint(_TIMES)
        self.is_read_by_class = (
            validation is not None and kind is not str and (validation.is_free_form or not is_left_to_pydantic)
        )
        converter = None if validation or kind in (str, list) else record.adapter.converter(field.attribute)
        self.converter = None if isinstance(converter, type) else converter  # bool("no") is no reading of the text
        parsers: dict[type, Callable[[str], Any]] = {
            **dict.fromkeys((int, float, Decimal), partial(notation.number, is_whole=parsed is int)),
            bool: _truth,
            datetime.date: notation.day,
            datetime.datetime: notation.instant,
            datetime.time: clock_time,
        }
        parse = parsers.get(parsed, str)
        self._parse = parse if parsed is kind else partial(_or_word, parse)

    def signs(self, cells: Sequence[Any]) -> set[str]:
        """What these cells show of the file's notation."""
        if not self._is_number and not self._is_date:
            return set()
        texts = {cell.strip() for cell in cells if isinstance(cell, str)}
        if self.is_read_by_class:  # which may take off a unit
            texts = {found[0] for text in texts if (found := _DIGIT_TO_DIGIT.search(text))}
        return number_signs(text for text in texts if not text.isdigit()) if self._is_number else date_signs(texts)

    def marked(self, cell: Any) -> str:
        """As `text`. The class's own code must not take the point of a typed number for one that a person wrote."""
        text = self.text(cell)
        is_typed = self.is_read_by_class and not isinstance(cell, str) and not isinstance(text, Flawed)
        return _TYPED + text if is_typed else text

    def text(self, cell: Any) -> str:
        """A spreadsheet's typed cell, as a text that has one reading. It is Flawed if there is none."""
        if isinstance(cell, Formatted):
            if not self._is_text:
                return self.text(cell.plain())
            reason = f"the text that its format {brief(cell.format)} shows is not certain. Enter it as text"
            return cell.shown() or Flawed.of(str(cell.value), reason)
        if isinstance(cell, Flawed):
            return cell
        if isinstance(cell, float):
            text = repr(cell) if self._kind is float else f"{cell:.15g}"  # further digits are binary noise
            is_unclear = TWO_WAYS.match(text) or self._notation.options.decimal == ","
            return f"{text}E0" if self._is_number and is_unclear and "." in text and "e" not in text else text
        if isinstance(cell, datetime.datetime):
            return cell.isoformat().removesuffix("T00:00:00")
        if isinstance(cell, datetime.timedelta):
            return f"{'-' * (cell.days < 0)}PT{abs(cell).total_seconds():f}S"
        return str(cell).upper() if isinstance(cell, bool) else str(cell)

    def values(self, cells: Sequence[str]) -> list[Any]:
        """The field's values. Raises Misfit, with the position of the cell."""
        return self._converted(
            cells, lambda texts: self._shape.read_all(self._parsed(texts), self._how), self._default or NoneType
        )

    def parsed(self, cells: Sequence[str]) -> list[Any]:
        """What the field's shape has yet to check. ABSENT stands for an empty cell that leaves the default."""
        return self._converted(cells, self._checked_times if self._checks_times else self._parsed, lambda: ABSENT)

    def texts(self, cells: Sequence[str], *, has_typed: bool) -> list[Any]:
        """As `parsed`, for code that reads the text itself. Only 1.234 is settled first, since that looks parsed."""

        def kept(text: str, _: None) -> Any:
            if has_typed and text.startswith(_TYPED):
                return self.value(text.removeprefix(_TYPED))
            is_unclear = self._is_number and "." in text and TWO_WAYS.match(text)
            return str(self._parse(text)) if is_unclear else text

        return self._converted(cells, lambda texts: each(kept, texts, None), lambda: ABSENT)

    def value(self, text: str) -> Any:
        """What to give Pydantic for one cell. It has its type already, so no number is taken for Unix time."""
        (parsed,) = self._parsed([text])
        if self._kind is not list and not self._shape.forms.isdisjoint(_TIMES):
            return self._shape.read(parsed, self._how._replace(is_new=False))
        is_strict = self._kind not in (list, object) or bool(self._owner and self._field.name in self._owner.strict)
        return self._shape.offer(parsed, self._how._replace(owner=self._owner, is_strict=is_strict))

    def refuse_two_ways(self, part: str) -> None:
        """For a text such as 1.234 inside a list or a nested value, which Pydantic reads with a decimal point."""
        if self._has_fractions and "." in part and self._notation.decimal_mark(".") != ".":
            option = self._notation.options.spelled("decimal", ".")
            raise Ambiguous(part, f"{part} in it is ambiguous. Have the validator parse it, or give {option}")

    def _checked_times(self, texts: list[str]) -> list[Any]:
        self._shape.read_all(values := self._parsed(texts), self._how._replace(is_new=False))
        return values

    def _converted(
        self, cells: Sequence[str], convert: Callable[[list[str]], list[Any]], default: Callable[[], Any]
    ) -> list[Any]:
        texts = list(cells if self._kind is str else map(str.strip, cells))
        is_nullable = NoneType in self._shape.forms and not self._is_key
        keeps_empty = self._kind is str and not is_nullable and not self._is_key
        present: Sequence[int] = range(len(texts))
        try:
            if keeps_empty or "" not in texts:
                return convert(texts)
            if not is_nullable and (self._is_key or not self._default):
                misfit = Misfit("", "the cell is empty, and the field needs a value. Fill it in")
                misfit.position = texts.index("")
                raise misfit
            present = [at for at, text in enumerate(texts) if text]
            values = iter(convert([texts[at] for at in present]))
        except Misfit as misfit:
            misfit.position = present[misfit.position]
            raise misfit.inside(self._field.name) from None
        return [next(values) if text else None if is_nullable else default() for text in texts]

    def _parsed(self, texts: list[str]) -> list[Any]:
        if self._kind is list:  # no two messages may share a list
            return each(lambda text, _: _json(text), texts, None)
        values = texts if self._parse is str else self._at_once(texts)
        return each(self._once, texts, {}) if values is None else values

    def _once(self, text: str, known: dict[str, Any]) -> Any:
        if text not in known:
            known[text] = self._parse(text)
        return known[text]

    def _at_once(self, texts: list[str]) -> list[Any] | None:
        """The values of a column that is written plainly throughout, with no Python code for each cell."""
        kind, joined, notation = self._kind, "\n".join(texts), self._notation
        if joined.count("\n") != len(texts) - 1:
            return None
        if kind in _ISO:
            return texts if _ISO[kind].fullmatch(joined) else None
        if kind is int:
            return list(map(int, texts)) if _WHOLE.fullmatch(joined) else None
        mark = notation.options.decimal or ("," if "," in joined else ".")
        if kind not in (float, Decimal) or not _FRACTIONS[mark].fullmatch(joined):
            return None
        if TWO_WAYS.search(joined) and notation.decimal_mark(mark) != mark:
            return None
        if kind is float and max(map(len, texts)) > 15:  # it may be a whole number that no float equals
            return None
        return list(map(kind, texts if mark == "." else joined.replace(",", ".").split("\n")))


def _truth(text: str) -> bool:
    if (truth := _TRUTHS.get(text.casefold())) is None:
        raise Misfit(text, "Expected `bool`. Write true or false, yes or no, or 1 or 0")
    return truth


def _json(text: str) -> Any:
    try:
        return parse_json(text.encode())
    except InvalidMessage:
        raise Misfit(text, 'a list or a nested value must be valid JSON, such as ["a", "b"]. Correct it') from None
