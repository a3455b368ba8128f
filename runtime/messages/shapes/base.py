"""The interface of a shape, and the errors that say which value does not fit.

The rule of every shape: `read` gives a value that is equal to the one that `store` got, or `store` raises Misfit.
"""

import datetime
from collections.abc import Callable, Iterable
from decimal import Decimal
from types import GenericAlias, NoneType
from typing import Any, NamedTuple, Self
from uuid import UUID

from restante.runtime.messages.packing import EXTENDED_TYPES, MAX_NESTING
from restante.topology.errors import brief, choices
from restante.topology.models import Validation, is_model

SCALARS = frozenset({NoneType, bool, int, float, str, bytes, *EXTENDED_TYPES})

_MAX_EXPONENT = 4300  # Pydantic may turn a number into an int, whose size is that of the exponent


class Numeral(Decimal):
    """A number of JSON with a fraction or an exponent, before its field says what it becomes."""

    __slots__ = ()


class ReadOptions(NamedTuple):
    """How values are to be read, which depends on where they come from."""

    has_text: bool = False  # dates, decimals and the keys of dicts may be written as text
    has_base64: bool = False  # bytes are written as base64
    is_new: bool = False  # instances are made here, so their classes' code runs
    ignores_unknown: bool = False  # a field that the class lacks is dropped, not refused
    by_name: bool = False  # a Pydantic field may be given by its own name, even if the class asks for an alias
    owner: Validation | None = None  # in `offer`: of the nearest Pydantic class around the value
    is_strict: bool = False  # in `offer`: Pydantic will not convert the value, so it must have its type already


STORED = ReadOptions()


def untyped_number(value: Numeral) -> float | Decimal:
    """A float, unless that would lose digits."""
    return float(value) if Decimal(repr(float(value))) == value else Decimal(value)


def plain(value: Any) -> Any:
    """Parsed data with no Numeral in it, for Pydantic."""
    if isinstance(value, Numeral):
        if abs(value.adjusted()) > _MAX_EXPONENT:
            raise Inexact(value, "its exponent is too large. Correct the value")
        return untyped_number(value)
    if type(value) is dict:
        return {key: plain(member) for key, member in value.items()}
    return list(map(plain, value)) if type(value) is list else value


def shown(value: Any) -> str:
    if isinstance(value, Numeral):
        return brief(str(value)).strip("'")
    try:
        return brief(value)
    except ValueError:  # Python does not print an integer of thousands of digits
        return "a value with a very long number"


class Misfit(Exception):
    """A value does not fit. `path` leads to it: each enclosing shape adds its own step, with `inside`."""

    def __init__(self, value: Any, reason: str) -> None:
        super().__init__(reason)
        self.value = value
        self.path: list[str | int] = []
        self.position = 0  # of the value in its column

    def inside(self, step: str | int) -> Self:
        self.path.insert(0, step)
        return self

    def location(self, owner: str) -> str:
        steps = self.path if len(self.path) <= 8 else self.path[:1]
        return owner + "".join(
            f".{step}" if isinstance(step, str) and step.isidentifier() and len(step) < 80 else f"[{shown(step)}]"
            for step in steps
        )

    def text(self, owner: str) -> str:
        return f"{self.location(owner)} is {shown(self.value)}: {self}."

    @property
    def field(self) -> str | None:
        """The field of the message that holds the value."""
        return self.path[0] if self.path and isinstance(self.path[0], str) else None


class Inexact(Misfit):
    """The value is understood, and its type cannot hold all of it."""


class TooDeep(Misfit):
    def __init__(self) -> None:
        super().__init__(None, f"is nested more than {MAX_NESTING} levels deep, or contains itself; flatten it")

    def text(self, owner: str) -> str:
        return f"{self.location(owner)} {self}."


class Invalid(Misfit):
    """A Pydantic class has refused the value. The reason is the rest of a sentence that begins with its location."""

    def text(self, owner: str) -> str:
        return f"{self.location(owner)} {self}"


class WrongField(Misfit):
    """A record lacks a field, or has one too many. In `reason`, {} stands for the record and {field} for the name."""

    def __init__(self, name: Any, reason: str) -> None:
        super().__init__(name, reason)

    def text(self, owner: str) -> str:
        return str(self).replace("{}", self.location(owner), 1).replace("{field}", shown(self.value), 1)

    @property
    def field(self) -> str | None:
        return super().field if self.path else str(self.value)


class UnknownField(WrongField):
    def __init__(self, name: Any, known: Iterable[Any]) -> None:
        super().__init__(name, "{} has no field {field}. " + choices(name, known))


def missing_field(name: str) -> Misfit:
    return WrongField(name, "The field {field} of {} is missing; add it.")


def deeper(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise TooDeep
    return depth + 1


def each(convert: Callable[[Any, Any], Any], values: Iterable[Any], argument: Any) -> list[Any]:
    """Calls `convert(value, argument)` for each value. A Misfit gets the position of the value that caused it."""
    done = []
    try:
        for value in values:
            done.append(convert(value, argument))
    except Misfit as misfit:
        misfit.position = len(done)
        raise
    return done


def list_of(annotation: Any) -> Any:
    """`list[annotation]`, for an annotation that is known only at run time."""
    return GenericAlias(list, (annotation,))


class Shape:
    """Checks and converts the values of one annotation. The methods that end in `_all` take a whole column."""

    name: str
    is_plain = False  # every value that fits is stored and read unchanged
    as_is: frozenset[type] = frozenset()  # values of these types always fit, and need no conversion
    forms: frozenset[type] = frozenset()  # the types of what `store` returns, once it is unpacked again

    def store(self, value: Any, depth: int) -> Any:
        """What to pack for the value. `depth` counts the collections and records around it."""
        raise NotImplementedError

    def read(self, value: Any, how: ReadOptions) -> Any:
        """The value for what was unpacked or parsed."""
        raise NotImplementedError

    def offer(self, value: Any, how: ReadOptions) -> Any:
        """What to give Pydantic for a part of new input. No instance is made here, since Pydantic makes them.

        Raises Misfit only for what Pydantic would lose in silence: an unknown field, or digits.
        """
        if type(value) in self.as_is:
            return value
        try:
            # A subclass's constructor is the user's code, which Pydantic will run.
            read = self.read(value, how._replace(is_new=False, has_base64=False))
        except Inexact:
            raise
        except Misfit:
            if isinstance(value, Numeral) and int in self.forms:  # Pydantic would take the nearest float's digits
                raise
            if how.is_strict and type(value) is str and bytes in self.forms:
                return value.encode()  # as Pydantic reads JSON
            return plain(value)
        if how.is_strict and not is_model(type(read)):
            return read
        return read if isinstance(value, Numeral) and type(read) in SCALARS else plain(value)

    def store_all(self, values: list[Any], depth: int) -> list[Any]:
        return values if self.as_is.issuperset(map(type, values)) else each(self.store, values, depth)

    def read_all(self, values: list[Any], how: ReadOptions) -> list[Any]:
        return values if self.as_is.issuperset(map(type, values)) else each(self.read, values, how)

    def expected(self, value: Any) -> Misfit:
        got = "float" if isinstance(value, Numeral) else "None" if value is None else type(value).__name__
        return Misfit(value, f"Expected `{self.name}`, got `{got}`. Correct the value or the annotation")


_BASES: dict[type, Callable[[Any], Any]] = {  # datetime must precede date
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
    bytearray: bytes,
    memoryview: bytes,
    Decimal: Decimal,
    datetime.datetime: lambda value: datetime.datetime.combine(value, datetime.datetime.timetz(value)),
    datetime.date: lambda value: datetime.date(value.year, value.month, value.day),
    datetime.time: lambda value: datetime.datetime.combine(datetime.date.min, value).timetz(),
    datetime.timedelta: lambda value: datetime.timedelta(value.days, value.seconds, value.microseconds),
    UUID: lambda value: UUID(int=value.int),
}


def base_value(value: Any) -> Any:
    """For an instance of a subclass of a scalar type, the equal value of that type. Anything else stays as it is."""
    if type(value) in SCALARS or (kind := next((kind for kind in _BASES if isinstance(value, kind)), None)) is None:
        return value
    base = _BASES[kind](value)
    if value != base and base == base:
        raise Inexact(value, f"a plain {kind.__name__} cannot hold all of it. Convert it to one first")
    return base
