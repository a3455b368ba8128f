"""Values as SQLite stores them. One that a column would round or lose is refused."""

import datetime
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from restante.connectors.sql.json_text import json_text
from restante.connectors.sql.schema import Column
from restante.connectors.sql.sqlite.column_types import NUMBER_AFFINITIES, affinity
from restante.runtime.ports.target import Row, UnfitValue
from restante.topology.errors import brief

_INT64 = range(-(2**63), 2**63)
_EXACT_IN_REAL = range(-(2**53), 2**53 + 1)
_NOTHING_TO_DO = {str, bytes, type(None), bool}
_NUMBER = re.compile(r"[ \t-\r]*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?[ \t-\r]*")  # as SQLite reads one


def storable(table: str, columns: Sequence[Column], rows: list[Row]) -> list[Row]:
    if not rows:
        return rows
    values: list[Sequence[Any]] = [*zip(*rows)]
    del values[len(columns) :]
    changed = len(rows[0]) > len(columns)
    for at, column in enumerate(columns):
        kind = affinity(column.type)
        if not _is_storable(values[at], kind):
            values[at] = [_stored(value, kind, f"{table}.{column.name}") for value in values[at]]
            changed = True
    return list(zip(*values)) if changed else rows


def as_stored(value: Any, column: Column) -> Any:
    return _stored(value, affinity(column.type), column.name)


def _is_storable(values: Sequence[Any], kind: str) -> bool:
    types = set(map(type, values))
    if (
        str in types
        and kind in NUMBER_AFFINITIES
        and any(type(one) is str and _NUMBER.fullmatch(one) for one in values)
    ):
        return False
    if not (numeric := types - _NOTHING_TO_DO):
        return True
    if not numeric <= {int, float} or (float in numeric and kind == "TEXT"):
        return False
    numbers = values if types == numeric else [value for value in values if type(value) in numeric]
    if float in numeric and (total := sum(numbers)) != total:
        return False
    span = _EXACT_IN_REAL if kind == "REAL" else _INT64
    return int not in numeric or (span.start <= min(numbers) and max(numbers) < span.stop)


def _stored(value: Any, kind: str, column: str) -> Any:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, datetime.timedelta):
        return msgspec.to_builtins(value)
    if isinstance(value, list | dict):
        return json_text(value, column)
    if type(value) is str and kind in NUMBER_AFFINITIES and _NUMBER.fullmatch(value):
        if _reads_back(value, kind):
            return value
    elif type(value) in _NOTHING_TO_DO:
        return value
    elif kind == "TEXT" or (kind == "BLOB" and (isinstance(value, Decimal) or _is_huge(value))):
        return format(value, "f") if isinstance(value, Decimal) else str(value)
    elif type(value) is float:
        if value == value:
            return value
    elif (exact := Decimal(value)).is_finite() or exact.is_infinite():
        if kind != "REAL" and _INT64.start <= exact < _INT64.stop and exact == int(exact):
            return int(exact)
        if Decimal(repr(float(exact))) == exact:
            return float(exact)
    raise UnfitValue(f"The column {column} cannot hold {brief(value)} exactly; make it a TEXT column.")


def _reads_back(text: str, kind: str) -> bool:
    """Whether the number that SQLite makes of a text is spelled as that text."""
    number = float(text)
    if kind != "REAL" and number.is_integer():
        return len(text) < 21 and text == str(whole := int(Decimal(text))) and whole in _INT64
    return text == repr(number)


def _is_huge(value: Any) -> bool:
    return type(value) is int and value not in _INT64


def same_value(column: str, given: str, declared: str) -> str:
    """SQL for identity: NULL is NULL, case counts, and 1 is not 1.0 where both can be stored."""
    typed = f" AND typeof({column}) = typeof({given})" if affinity(declared) == "BLOB" else ""
    return f"{column} IS {given} COLLATE BINARY{typed}"


def folded(sql: str, column: Column) -> str:
    """SQL for the one spelling of all texts that the column's collation takes for equal."""
    function = "rtrim" if column.collation == "RTRIM" else "lower"
    return f"CASE typeof({sql}) WHEN 'text' THEN {function}({sql}) ELSE {sql} END"
