"""Reads numbers and dates as people write them. A text that has two readings is settled by an option, or by what the
file's other values show, or it is refused."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property

from restante.runtime.messages.shapes.base import Misfit, Numeral
from restante.topology.files import DAY_FIRST, MONTH_FIRST, FileOptions

_OTHER = {".": ",", ",": "."}
_SPACERS = " '\u2019\u00a0\u202f\u2009"  # these only ever stand between thousands
_NUMBERS = {
    mark: re.compile(
        rf"([-+]?)(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_SPACERS}])\d{{3}}(?:\3\d{{3}})*)"
        rf"([{mark}]\d*)?([eE][-+]?\d{{1,4}})?",
        re.ASCII,
    )
    for mark, other in _OTHER.items()
}
TWO_WAYS = re.compile(r"^[-+]?[1-9]\d{0,2}([.,])\d{3}$", re.ASCII | re.MULTILINE)  # a fraction, or thousands
_SCIENTIFIC = re.compile(r"[-+]?\d+\.\d+[eE][-+]?\d{1,4}", re.ASCII)  # its point cannot stand between thousands
_DAY = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})(?:(?:T|,? +)(.+))?", re.ASCII)
_CLOCK = re.compile(r"(\d\d?)(:\d\d)(:\d\d(?:\.\d+)?)? ?(?:([AP])M)? ?(Z|UTC|[-+][\d:]+)?", re.ASCII | re.IGNORECASE)
_NAMED_MONTHS = [
    layout.replace("%b", month)
    for layout in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
    for month in ("%b", "%B")
]


class Ambiguous(Misfit):
    """The text is a value, and an option has to say which."""


def number_signs(texts: Iterable[str]) -> set[str]:
    """What numbers show of their notation: "decimal ," for 12,5, and also "thousands ." for 1.234,5."""
    signs = set()
    for text in texts:
        readings = [(mark, match) for mark, form in _NUMBERS.items() if (match := form.fullmatch(text))]
        if len(readings) == 1:
            mark, match = readings[0]
            signs.add(f"decimal {mark}")
            if match[3]:
                signs.add(f"thousands {match[3]}")
    return signs


def date_signs(texts: Iterable[str]) -> set[str]:
    """The orders of day and month that these dates prove."""
    days = (match for text in texts if (match := _DAY.fullmatch(text)) and len(match[1]) <= 2 and len(match[4]) == 4)
    return {orders[0] for day in days if len(orders := _orders(int(day[1]), int(day[3]))) == 1}


def _orders(first: int, second: int) -> list[str]:
    readings = ((DAY_FIRST, first, second), (MONTH_FIRST, second, first))
    return [order for order, day, month in readings if 1 <= day <= 31 and 1 <= month <= 12]


class Notation:
    def __init__(self, options: FileOptions, survey: Callable[[], set[str]], *, expects_point: bool) -> None:
        """`survey` gives the signs of the whole file, and is called only if a value needs it.

        `expects_point` says that 1.234 is a fraction unless the file shows otherwise, as in what programs write.
        """
        self.options = options
        self._survey = survey
        self._expects_point = expects_point

    @cached_property
    def _signs(self) -> set[str]:
        return self._survey()

    def decimal_mark(self, seen: str, *, is_whole: bool = False) -> str | None:
        """The decimal mark of a number such as 1,234 that has the mark `seen`, or None if nothing settles it."""
        if self.options.decimal:
            return self.options.decimal
        other = _OTHER[seen]
        is_fraction, is_grouped = f"decimal {seen}" in self._signs, f"decimal {other}" in self._signs
        if is_grouped:  # one stray 12,5 must not multiply each 1.234 by a thousand, so that alone is no proof
            return other if f"thousands {seen}" in self._signs and not is_fraction else None
        return seen if is_fraction or (seen == "." and self._expects_point and not is_whole) else None

    def number(self, text: str, *, is_whole: bool) -> Decimal | int:
        given, text, options = text, text.replace("\u2212", "-"), self.options
        marks = "." if _SCIENTIFIC.fullmatch(text) else options.decimal or ".,"
        if unclear := TWO_WAYS.fullmatch(text):
            if not (marks := self.decimal_mark(seen := unclear[1], is_whole=is_whole) or ""):
                raise Ambiguous(
                    given,
                    f"it is ambiguous. Give {options.spelled('decimal', seen)} if it has three decimals, "
                    f"or {options.spelled('decimal', _OTHER[seen])} if it is {text.replace(seen, '')}",
                )
        for mark in marks:
            if match := _NUMBERS[mark].fullmatch(text):
                sign, whole, spacer, fraction, exponent = match.groups("")
                plain = sign + whole.replace(spacer, "") + fraction.replace(mark, ".") + exponent
                if is_whole and exponent and _is_rounded(plain):
                    raise Misfit(given, "a spreadsheet may have rounded it. Write all its digits")
                return Numeral(plain) if fraction or exponent or len(plain) > 4000 else int(plain)
        under = f" under {options.spelled('decimal', options.decimal)}" if options.decimal else ""
        raise Misfit(given, f"that is not a number{under}. Write only its sign and digits, with no unit or symbol")

    def day(self, text: str) -> str:
        """A date in ISO 8601. A time of midnight is dropped, since spreadsheets add it."""
        day, _, clock = (instant := self.instant(text)).partition("T")
        return instant if clock.strip("0:.") else day

    def instant(self, text: str) -> str:
        """A date and time in ISO 8601. What is not understood stays as it is, for the field's shape to refuse."""
        match, layout = _DAY.fullmatch(text), self.options.dates or ""
        is_iso = match and len(match[1]) == 4 and match[2] == "-"
        layouts = [layout] if "%" in layout and not is_iso else []
        if not match and not layouts:
            layouts = ["%Y%m%d"] if len(text) == 8 and text.isdigit() else _NAMED_MONTHS
        for each in layouts:
            with suppress(ValueError):
                return datetime.strptime(text, each).isoformat()
        if "%" in layout and not is_iso:
            raise Misfit(text, f"it does not fit {self.options.spelled('dates', layout)}. Correct one of them")
        if not match:
            return text
        first, second, third = int(match[1]), int(match[3]), int(match[4])
        if len(match[1]) == 4:
            year, month, day = first, second, third
        elif len(match[4]) == 4:
            is_day_first = self._order(text, first, second) == DAY_FIRST
            year, month, day = (third, second, first) if is_day_first else (third, first, second)
        else:
            example = self.options.spelled("dates", match[2].join(["%d", "%m", "%y"]))
            raise Ambiguous(text, f"a year of two digits is ambiguous. Give the format, such as {example}")
        try:
            return f"{date(year, month, day)}T{clock_time(match[5] or '00:00')}"
        except ValueError:
            raise Misfit(text, f"there is no day {day} in month {month} of {year}. Correct the value") from None

    def _order(self, text: str, first: int, second: int) -> str:
        if self.options.dates:
            return self.options.dates
        orders = _orders(first, second)
        if len(orders) == 2 and first != second:
            if len(orders := [order for order in orders if order in self._signs]) != 1:
                day, month = (self.options.spelled("dates", order) for order in (DAY_FIRST, MONTH_FIRST))
                raise Ambiguous(
                    text, f"it is ambiguous. Give {day} if the day comes first, or {month} if the month does"
                )
        return orders[0] if orders else DAY_FIRST


def _is_rounded(plain: str) -> bool:
    """Whether digits are left to the exponent, as when a spreadsheet shortens a barcode to 4.00638E+12."""
    return int(Decimal(plain).as_tuple().exponent) > 0


def clock_time(text: str) -> str:
    """A time of day in ISO 8601. What is not understood stays as it is."""
    if not (match := _CLOCK.fullmatch(text)):
        return text
    hour, half = int(match[1]), (match[4] or "").upper()
    if half and not 1 <= hour <= 12:
        return text
    hour = hour % 12 + 12 * (half == "P") if half else hour
    return f"{hour:02}{match[2]}{match[3] or ':00'}{(match[5] or '').upper().replace('UTC', 'Z')}"
