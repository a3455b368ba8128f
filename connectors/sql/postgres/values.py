"""Values on their way to PostgreSQL, as text or plain numbers. One that a column would round or cut is refused."""

import datetime
import math
import re
import struct
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from msgspec.structs import replace

from restante.connectors.sql.json_text import json_text, to_json
from restante.connectors.sql.schema import Column
from restante.runtime.ports.target import Row, UnfitValue
from restante.topology.errors import brief

INTEGERS = ("int2", "int4", "int8")
TEXTS = ("text", "varchar", "bpchar", "citext", "name")
INSTANTS = ("timestamp", "timestamptz", "date")
NATIVE = (*INTEGERS, *TEXTS, "bool", "float4", "float8", "numeric", "bytea")  # psycopg reads these without loss
_TIME = re.compile(
    r"(?:\d{4,}-\d\d-\d\d[ T]?)?(?:(\d\d?:\d\d(?::\d\d)?)(?:\.(\d+))?)? ?(Z|[+-][\d:]+)?( BC)?|-?infinity"
)
_INTERVAL_UNITS = {12: 1, 11: 60, 10: 3600, 3: 86400}  # seconds, by the bit of the modifier that allows the field


def selected(sql: str, column: Column, *, is_typed: bool) -> str:
    """Anything else is read as text, which loses nothing, and for a typed field as text that msgspec can parse."""
    if column.base in NATIVE:
        return sql
    if is_typed and (column.base in INSTANTS or column.base.startswith("_")):
        return f"(to_json({sql}) #>> '{{}}')"
    return f"({sql})::text"


def given(columns: Sequence[Column], first: int = 1) -> tuple[str, list[str]]:
    """SQL for rows that come as a JSON array for each column, with their position in `at`; and for each value."""
    arrays = ", ".join(f"json_array_elements_text(${first + at}::json)" for at in range(len(columns)))
    names = ", ".join(f"c{at}" for at in range(len(columns)))
    # A number that is too large for its column then matches no row, and is still refused when it is stored.
    casts = ["int8" if column.base in INTEGERS else column.cast for column in columns]
    values = [f"given.c{at}::{cast}" for at, cast in enumerate(casts)]
    return f"ROWS FROM ({arrays}) WITH ORDINALITY AS given ({names}, at)", values


def parameters(values: Sequence[Sequence[Any]]) -> list[str]:
    return [to_json(column).decode() for column in values]


def storable(table: str, columns: Sequence[Column], rows: Sequence[Row], same: Sequence[bool]) -> list[Any]:
    """The values by column. `same` says which columns have their type at the source too, and so need no check."""
    values: list[Any] = [*zip(*rows)][: len(columns)]
    for at, (column, own) in enumerate(zip(columns, values)):
        if not _is_storable(own, column, same[at]):
            values[at] = [None if value is None else _stored(value, column, table) for value in own]
    return values


def _is_storable(values: Sequence[Any], column: Column, is_same: bool) -> bool:
    types = set(map(type, values)) - {type(None)}
    if types <= {str} and column.base in TEXTS and not is_same:
        texts = list(filter(None, values))
        return "\0" not in "".join(texts) and not 0 <= column.modifier - 4 < max(map(len, texts), default=0)
    if types == {float}:
        return column.base == "float8" and math.isfinite(sum(filter(None, values)))
    return not types or (types <= {int} and column.base in INTEGERS) or (is_same and types <= {str, bool})


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, datetime.timedelta):
        return f"{value.days} days {value.seconds}.{value.microseconds:06d} seconds"
    if isinstance(value, list | dict):
        return to_json(value).decode()
    return str(value).lower() if isinstance(value, bool) else format(value, "f" * isinstance(value, Decimal))


def _array(items: list[Any], element: Column, table: str) -> str:
    def item(value: Any) -> str:
        if value is None or (isinstance(value, list) and "json" not in element.base):
            return "NULL" if value is None else _array(value, element, table)
        return '"' + _stored(value, element, table).replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "{" + ",".join(map(item, items)) + "}"


def _stored(value: Any, column: Column, table: str) -> str:
    base = column.base
    if base == "bytea":
        text = as_text(value if isinstance(value, bytes) else as_text(value).encode())
    elif base.startswith("_") and isinstance(value, list):
        return _array(value, replace(column, base=column.element, modifier=column.element_modifier, element=""), table)
    elif isinstance(value, list | dict):
        text = json_text(value, f"{table}.{column.name}")
    elif (
        base in INTEGERS and isinstance(value, bool | float | Decimal) and math.isfinite(value) and value == int(value)
    ):
        text = str(int(value))
    else:
        text = as_text(value)
    if reason := "it is bytes" if isinstance(value, bytes) and base != "bytea" else _loss(value, text, column):
        raise UnfitValue(f"The column {table}.{column.name} ({column.type}) cannot hold {brief(value)}: {reason}.")
    return _as_money(text, column) if base == "money" else text


def _as_money(text: str, column: Column) -> str:
    """Where the decimal mark is another, the server would skip a point as one between thousands."""
    try:
        return format(Decimal(text), f".{column.modifier}f").replace(".", column.decimal_mark)
    except InvalidOperation:  # it is spelled as money already
        return text


def _loss(value: Any, text: str, column: Column) -> str:
    """What the server would change without a word. It refuses other misfits itself."""
    base, modifier = column.base, column.modifier
    if "\0" in text:
        return "PostgreSQL has no NUL in text"
    if base in ("varchar", "bpchar") and 0 <= modifier - 4 < len(text.rstrip(" " * (base == "bpchar"))):
        return "it is too long"
    if base == "interval" and isinstance(value, datetime.timedelta):
        return "" if _keeps_interval(value, modifier) else "it would be rounded"
    if base in ("numeric", "float4", "float8", "money"):
        return "" if _keeps_number(text, column) else "it would be rounded"
    if base in (*INSTANTS, "time", "timetz"):
        if not (parts := _TIME.fullmatch(text)):
            return "write it as in 2027-01-31 23:59:00"
        clock, fraction, zone = parts[1] or "", (parts[2] or "").rstrip("0"), parts[3]
        if len(fraction) > (modifier if modifier >= 0 else 6) or (base == "date" and clock.strip("0:") + fraction):
            return "it would be rounded"
        if zone and not base.endswith("tz"):
            return "its time zone would be dropped"
        if not zone and base.endswith("tz") and isinstance(value, datetime.datetime | datetime.time):
            return "it has no time zone"
    return ""


def _keeps_interval(span: datetime.timedelta, modifier: int) -> bool:
    """The modifier has a bit for each field in its upper half, and the digits of a second in its lower."""
    seconds = next((unit for bit, unit in _INTERVAL_UNITS.items() if modifier >> 16 + bit & 1), 0)
    step = datetime.timedelta(seconds=10 ** -min(6, modifier & 0xFFFF) if seconds == 1 else seconds)
    return not (span % step if step else span)


def _keeps_number(text: str, column: Column) -> bool:
    try:
        exact = Decimal(text)
    except InvalidOperation:
        return True
    if not exact.is_finite() or not exact:
        return True
    if column.base in ("numeric", "money"):
        _, digits, exponent = exact.as_tuple()
        zeros = len(digits) - len(bytes(digits).rstrip(b"\0"))
        scale = column.modifier if column.base == "money" else ((column.modifier - 4) & 0x7FF ^ 1024) - 1024
        return (column.base == "numeric" and column.modifier < 0) or -(int(exponent) + zeros) <= scale
    if column.base == "float8":
        return exact in (Decimal(repr(float(exact))), Decimal(float(exact)))
    single = struct.unpack("f", struct.pack("f", max(-3.4028235e38, min(3.4028235e38, float(exact)))))[0]
    shortest = (near for digits in range(1, 10) if _is_single(near := f"{single:.{digits}g}", single))
    return float(exact) == single or exact == Decimal(next(shortest))


def _is_single(text: str, single: float) -> bool:
    return abs(float(text)) <= 3.4028235e38 and struct.pack("f", float(text)) == struct.pack("f", single)
