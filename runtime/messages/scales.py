"""Turns the values of a class's `version=` field into numbers, which a ledger can compare without knowing the class."""

import datetime
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from restante.runtime.messages.documents import InvalidField
from restante.runtime.messages.frames import Version
from restante.runtime.messages.shapes.base import shown
from restante.runtime.messages.values import FieldCodec
from restante.topology.versioning import Measure, Scale

_MAX_DIGITS = 100  # a receiver keeps a version for each object
_TOO_LARGE = 10**_MAX_DIGITS
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)


def is_older(version: Version, other: Version) -> bool:
    if isinstance(version, int) and isinstance(other, int):
        return version < other
    return Decimal(version) < Decimal(other)


def version_of(value: Any) -> Version:
    """Raises ValueError, with the way out, for a value that has no safe order."""
    if isinstance(value, datetime.datetime):
        if value.utcoffset() is None:
            raise ValueError("give it a time zone, since local time can repeat")
        return (value - _EPOCH) // _MICROSECOND
    if isinstance(value, datetime.date):
        return value.toordinal()
    if isinstance(value, int) and abs(value) < _TOO_LARGE:
        return int(value)
    if isinstance(value, float | Decimal) and (number := Decimal(str(value))).is_finite():
        if len(text := str(number)) <= _MAX_DIGITS:
            return text
    raise ValueError("give every message one" if value is None else f"give a number of up to {_MAX_DIGITS} digits")


def version_of_cell(scale: Scale, cell: Any) -> Version:
    """For a table's version column, which may be text. Raises ValueError, with the way out."""
    value: Any
    try:
        if scale.measure == Measure.NUMBER:
            value = Decimal(cell) if isinstance(cell, str) else cell
        else:
            instant = datetime.datetime.fromisoformat(cell)
            value = instant.date() if scale.measure == Measure.DAY else instant
    except (ArithmeticError, TypeError, ValueError):
        raise ValueError(f"give it a {scale.measure}{' in ISO 8601' * (scale.measure != Measure.NUMBER)}") from None
    return version_of(value)


def versions_of(field: FieldCodec, column: Sequence[Any]) -> list[Version]:
    """For values that fit their field. Raises InvalidMessage with the position of one that cannot be a version."""
    versions: list[Version] = []
    try:
        versions.extend(map(version_of, column))
    except ValueError as error:
        text = f"{field.title} holds {shown(column[len(versions)])}, which cannot be a version; {error}."
        raise InvalidField(text, len(versions), field.field.name) from None
    return versions


def value_of(field: FieldCodec, scale: Scale, version: Version) -> Any:
    """A value of the field that has this version."""
    value: Any = version
    if scale.measure == Measure.DAY:
        value = datetime.date.fromordinal(int(version))
    elif scale.measure == Measure.INSTANT:
        value = _EPOCH + int(version) * _MICROSECOND
    elif isinstance(version, str):
        value = Decimal(version) if Decimal in field.shape.forms else float(version)
    return field.from_wire([value])[0]


def version_text(scale: Scale, version: Version) -> str:
    """As users write it."""
    if scale.measure == Measure.DAY:
        return datetime.date.fromordinal(int(version)).isoformat()
    if scale.measure == Measure.INSTANT:
        try:
            return (_EPOCH + int(version) * _MICROSECOND).isoformat()
        except OverflowError:  # in UTC it lies outside the calendar
            return f"{version} microseconds from 1970"
    return str(version)
