"""Checks the values of one field against its annotation, a column at a time, and converts them both ways."""

import types
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from restante.runtime.packing import EXTENDED_TYPES
from restante.topology.classes import Field
from restante.topology.errors import InvalidMessage, brief

MAX_NESTING = 100
_KEPT = (bytes, bytearray, memoryview, *EXTENDED_TYPES)  # msgspec would turn these into text
_SCALARS = frozenset({types.NoneType, bool, int, float, str, bytes, *EXTENDED_TYPES})


def _accepted_as_is(annotation: Any) -> frozenset[type]:
    """The types whose every value fits the annotation."""
    if annotation in (Any, object):
        return _SCALARS
    if getattr(annotation, "__metadata__", None) is not None:
        return frozenset()  # it may carry constraints
    is_union = isinstance(annotation, types.UnionType) or getattr(annotation, "_name", None) in ("Optional", "Union")
    return frozenset(kind for kind in (annotation.__args__ if is_union else [annotation]) if kind in _SCALARS)


def exact_number(text: str) -> Any:
    """For a field of no fixed type: a float, unless that would lose digits."""
    exact = Decimal(text)
    if "." not in text and "e" not in text.lower():
        return int(exact)
    return float(exact) if Decimal(repr(float(exact))) == exact else exact


def _too_deep(values: list[Any]) -> bool:
    for _ in range(MAX_NESTING + 1):
        nested = [value for value in values if isinstance(value, dict | list | tuple)]
        if not nested:
            return False
        values = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    return True


class FieldCodec:
    def __init__(self, owner: str, field: Field) -> None:
        self.field = field
        self.title = f"{owner}.{field.attribute}"
        self._as_is = _accepted_as_is(field.annotation)
        self.is_scalar = all(kind in _SCALARS for kind in field.kinds)
        self._column_type: Any = list[field.annotation]  # type: ignore[name-defined]

    def to_wire(self, column: list[Any]) -> list[Any]:
        """Raises InvalidMessage, with the position, for the first value that does not fit."""
        if set(map(type, column)) <= self._as_is:
            return column
        try:
            return self._checked(column)
        except _MISFITS:
            return [self._checked_one(value, position) for position, value in enumerate(column)]

    def _checked(self, column: list[Any]) -> list[Any]:
        if Decimal in self.field.kinds and int not in self.field.kinds:
            column = [Decimal(value) if type(value) is int else value for value in column]
        plain: list[Any] = msgspec.to_builtins(column, builtin_types=_KEPT)
        if _too_deep(plain):
            raise RecursionError
        msgspec.convert(plain, self._column_type, builtin_types=_KEPT)
        if Decimal not in self.field.kinds and float in self.field.kinds and Decimal in map(type, plain):
            raise TypeError("Expected `float`, got `decimal`")  # msgspec would round it
        return plain

    def _checked_one(self, value: Any, position: int) -> Any:
        try:
            return self._checked([value])[0]
        except RecursionError:
            text = f"{self.title} is nested more than {MAX_NESTING} levels deep, or contains itself; flatten it."
        except _MISFITS as error:
            reason = str(error).replace(" - at `$[0]`", "").replace("`$[0]", f"`{self.field.attribute}")
            text = f"{self.title} is {brief(value)}: {reason}. Correct the value or the annotation."
        raise InvalidMessage(text, position)

    def from_wire(self, column: list[Any]) -> list[Any]:
        if set(map(type, column)) <= self._as_is:
            return column
        try:
            return msgspec.convert(column, self._column_type, builtin_types=_KEPT)  # type: ignore[no-any-return]
        except msgspec.ValidationError as error:
            reason = str(error).partition(" - at ")[0]
            raise InvalidMessage(f"The stored {self.title} no longer fits its annotation: {reason}.") from None

    def from_key(self, parts: list[Any]) -> list[Any]:
        """The field's values for those of a key or a database, which may hold dates, decimals and lists as text."""
        if set(map(type, parts)) <= self._as_is:
            return parts
        try:
            return msgspec.convert(parts, self._column_type, strict=False)  # type: ignore[no-any-return]
        except msgspec.ValidationError:
            return [self._from_text(part, position) for position, part in enumerate(parts)]

    def _from_text(self, part: Any, position: int) -> Any:
        try:
            return msgspec.convert(part, self.field.annotation, strict=False)
        except msgspec.ValidationError as error:
            with suppress(msgspec.DecodeError, TypeError):
                return msgspec.json.Decoder(self.field.annotation, float_hook=exact_number).decode(part)
            raise InvalidMessage(f"{self.title} cannot hold {brief(part)}: {error}.", position) from None


_MISFITS = (msgspec.ValidationError, TypeError, ValueError, RecursionError)
