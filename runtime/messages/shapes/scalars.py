"""The shapes of single values."""

import datetime
import enum
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any
from uuid import UUID

import msgspec

from restante.runtime.messages.shapes.base import (
    SCALARS,
    STORED,
    Inexact,
    Misfit,
    Numeral,
    ReadOptions,
    Shape,
    base_value,
    list_of,
)
from restante.topology.errors import brief


class Scalar(Shape):
    is_plain = True

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.name = "None" if kind is NoneType else kind.__name__
        self.as_is = self.forms = frozenset({kind})

    def store(self, value: Any, depth: int) -> Any:
        if type(base := base_value(value)) is not self.kind:
            raise self.expected(value)
        return base

    def read(self, value: Any, how: ReadOptions) -> Any:
        if isinstance(value, Numeral):
            raise self.expected(value)
        return self.store(value, 0)


class IntShape(Scalar):
    def read(self, value: Any, how: ReadOptions) -> Any:
        # pandas writes 7 as 7.0 in a column that has gaps. From 2**53 on, such a number may have been rounded.
        if isinstance(value, Numeral) and -(2**53) < value < 2**53 and value == int(value):
            return int(value)
        return super().read(value, how)


class FloatShape(Scalar):
    """A whole number that no float equals stays an int, which the annotation allows."""

    def store(self, value: Any, depth: int) -> Any:
        return base if type(base := base_value(value)) is int else super().store(value, depth)

    def read(self, value: Any, how: ReadOptions) -> Any:
        if isinstance(value, Decimal) and not value.is_snan():
            if math.isinf(near := float(value)) and value.is_finite():
                raise Inexact(value, "no float is that large. Declare the field as a Decimal")
            if not how.has_text and value.is_finite() and Decimal(repr(near)) != value:
                raise Inexact(value, "a float would round it. Declare the field as a Decimal")
            return near
        number = value if type(value) is int else self.store(value, 0)
        return float(number) if abs(number) <= sys.float_info.max and float(number) == number else number


class TextEncoded(Scalar):
    """A type that JSON lacks, and writes as text."""

    def __init__(self, kind: type, example: str) -> None:
        super().__init__(kind)
        self._example = example
        self._column = list_of(kind)

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is self.kind:
            return value
        if type(value) in (str, bytes) and (how.has_base64 if self.kind is bytes else how.has_text):
            return self._parse(value)
        return super().read(value, how)

    def _parse(self, text: Any) -> Any:
        try:
            return msgspec.convert(text, self.kind)
        except (ValueError, msgspec.ValidationError):
            raise Misfit(text, f"Expected `{self.name}`. Write it as in {self._example}") from None

    def read_all(self, values: list[Any], how: ReadOptions) -> list[Any]:
        if how.has_base64 and {str}.issuperset(map(type, values)) and self._is_exact(" ".join(values)):
            with suppress(ValueError, msgspec.ValidationError):
                converted: list[Any] = msgspec.convert(values, self._column)
                return converted
        return super().read_all(values, how)

    def _is_exact(self, text: str) -> bool:
        return True


class DecimalShape(TextEncoded):
    def store(self, value: Any, depth: int) -> Any:
        return Decimal(base) if type(base := base_value(value)) is int else super().store(value, depth)

    def read(self, value: Any, how: ReadOptions) -> Any:
        if isinstance(value, Numeral) or (type(value) is float and how.has_text):
            return Decimal(str(value))
        return super().read(value, how)


_BEYOND_MICROSECONDS = re.compile(r"\.\d{6}0*[1-9]")
_AS_SQL_WRITES = re.compile(
    r"(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:[0-5]\d){0,2})?", flags=re.ASCII
)


class TimeShape(TextEncoded):
    """Refuses a seventh digit of a second. msgspec would round it, which can even change the year."""

    def _is_exact(self, text: str) -> bool:
        return not _BEYOND_MICROSECONDS.search(text)

    def _parse(self, text: Any) -> Any:
        if not isinstance(text, str):
            raise self.expected(text)
        if not self._is_exact(text):
            raise Inexact(text, f"a {self.name} holds six digits of a second. Send six, or declare the field as a str")
        if issubclass(self.kind, datetime.datetime | datetime.time) and _AS_SQL_WRITES.fullmatch(text):
            with suppress(ValueError):
                return self.kind.fromisoformat(text)
        return super()._parse(text)


SCALAR_SHAPES: dict[Any, Scalar] = {
    shape.kind: shape
    for shape in (
        *map(Scalar, (NoneType, bool, str)),
        IntShape(int),
        FloatShape(float),
        DecimalShape(Decimal, "49.90"),
        TextEncoded(bytes, "aGVsbG8= (base64)"),
        TextEncoded(UUID, "123e4567-e89b-12d3-a456-426614174000"),
        TimeShape(datetime.datetime, "2027-01-31T23:59:00Z"),
        TextEncoded(datetime.date, "2027-01-31"),
        TimeShape(datetime.time, "23:59:00"),
        TimeShape(datetime.timedelta, "P1DT30.5S"),
    )
}


class Derived(Shape):
    """A subclass of a scalar type, or a bytearray. It is stored as the plain value."""

    def __init__(self, cls: Any, base: Any) -> None:
        self._cls = cls
        self._base = base
        self._plain = SCALAR_SHAPES[bytes if base in (bytearray, memoryview) else base]
        self.name, self.forms = cls.__name__, self._plain.forms

    def store(self, value: Any, depth: int) -> Any:
        return self._plain.store(value, depth)

    def read(self, value: Any, how: ReadOptions) -> Any:
        plain = self._plain.read(value, how)
        if self._base is datetime.datetime:
            return self._cls.combine(plain, plain.timetz())
        if self._base is float and type(plain) is int:
            return plain
        try:
            return self._cls(plain) if how.is_new or self._cls is self._base else self._base.__new__(self._cls, plain)
        except (TypeError, ValueError) as error:
            raise Misfit(value, f"{self.name} refuses it: {error}") from None


class LiteralShape(Shape):
    """A Literal."""

    is_plain = True

    def __init__(self, values: Sequence[Any]) -> None:
        self._allowed = {(type(value), value) for value in values}
        self.name = " | ".join(map(brief, values[:20]))
        self.forms = frozenset(map(type, values))

    def store(self, value: Any, depth: int) -> Any:
        if type(base := base_value(value)) not in self.forms or (type(base), base) not in self._allowed:
            raise Misfit(value, f"Expected one of {self.name}. Correct the value or the annotation")
        return base

    def read(self, value: Any, how: ReadOptions) -> Any:
        return self.store(value, 0)

    def store_all(self, values: list[Any], depth: int) -> list[Any]:
        if self.forms.issuperset(map(type, values)) and self._allowed.issuperset(zip(map(type, values), values)):
            return values
        return super().store_all(values, depth)

    def read_all(self, values: list[Any], how: ReadOptions) -> list[Any]:
        return self.store_all(values, 0)


class EnumShape(Shape):
    """An enum. It is stored as its value."""

    def __init__(self, cls: type[enum.Enum]) -> None:
        self._cls = cls
        self.name = cls.__name__
        self.forms = frozenset(type(member.value) for member in cls.__members__.values())
        self._by_value = {member.value: member for member in cls if type(member.value) in SCALARS}

    def store_all(self, values: list[Any], depth: int) -> list[Any]:
        if {self._cls}.issuperset(map(type, values)):
            return list(map(attrgetter("_value_"), values))
        return super().store_all(values, depth)

    def read_all(self, values: list[Any], how: ReadOptions) -> list[Any]:
        if self.forms.issuperset(map(type, values)) and all(map(self._by_value.__contains__, values)):
            return list(map(self._by_value.__getitem__, values))
        return super().read_all(values, how)

    def store(self, value: Any, depth: int) -> Any:
        member = value if type(value) is self._cls else self.read(base_value(value), STORED)
        if member != value:
            raise Misfit(value, f"Expected `{self.name}`. Give {member}")
        return member.value

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is self._cls:
            return value
        if type(value) in self.forms:
            with suppress(ValueError):
                return self._cls(value)
        values = ", ".join(brief(member.value) for member in list(self._cls)[:20])
        raise Misfit(value, f"Expected `{self.name}`, whose values are {values}. Correct the value")


class Constrained(Shape):
    """A type with the limits of a `msgspec.Meta`."""

    def __init__(self, inner: Shape, limits: msgspec.Meta) -> None:
        self._inner = inner
        self._limits = limits
        self._columns: dict[type, Any] = {}
        self.name, self.forms, self.is_plain = inner.name, inner.forms, inner.is_plain

    def store(self, value: Any, depth: int) -> Any:
        stored = self._inner.store(value, depth)
        self._check(stored if type(stored) in SCALARS else value)
        return stored

    def read(self, value: Any, how: ReadOptions) -> Any:
        self._check(base_value(made := self._inner.read(value, how)))
        return made

    def store_all(self, values: list[Any], depth: int) -> list[Any]:
        return values if self._all_fit(values) else super().store_all(values, depth)

    def read_all(self, values: list[Any], how: ReadOptions) -> list[Any]:
        return values if self._all_fit(values) else super().read_all(values, how)

    def _all_fit(self, values: list[Any]) -> bool:
        if len(kinds := set(map(type, values))) == 1 and kinds <= self._inner.as_is:
            with suppress(ValueError, TypeError, msgspec.ValidationError):
                return bool(msgspec.convert(values, self._column(*kinds)))
        return False

    def _column(self, kind: type) -> Any:
        if kind not in self._columns:
            self._columns[kind] = list_of(Annotated[kind, self._limits])
        return self._columns[kind]

    def _check(self, value: Any) -> None:
        checked = value if type(value) in SCALARS else [None] * len(value)
        try:
            msgspec.convert([checked], self._column(float if float in self.forms else type(checked)))
        except (ValueError, TypeError, OverflowError, msgspec.ValidationError) as error:
            raise Misfit(value, f"{str(error).removesuffix(' - at `$[0]`')}. Correct the value") from None


class Unsupported(Shape):
    """No value fits. Its field may still be left None, or its list empty."""

    def __init__(self, name: str, reason: str = "cannot be stored; use a plain type or a dataclass") -> None:
        self.name = name
        self._reason = reason

    def store(self, value: Any, depth: int) -> Any:
        raise Misfit(value, f"`{self.name}` {self._reason}")

    def read(self, value: Any, how: ReadOptions) -> Any:
        return self.store(value, 0)
