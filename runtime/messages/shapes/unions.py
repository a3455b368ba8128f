"""The shapes of unions."""

from collections.abc import Sequence
from decimal import Decimal
from types import NoneType
from typing import Any

from restante.runtime.messages.shapes.base import (
    SCALARS,
    Inexact,
    Invalid,
    Misfit,
    Numeral,
    ReadOptions,
    Shape,
    TooDeep,
    WrongField,
    plain,
)
from restante.runtime.messages.shapes.records import Record


class Nullable(Shape):
    def __init__(self, inner: Shape) -> None:
        self.inner = inner
        self.name = f"{inner.name} | None"
        self.as_is, self.forms = inner.as_is | {NoneType}, inner.forms | {NoneType}

    def store(self, value: Any, depth: int) -> Any:
        if value is None:
            return None
        if (stored := self.inner.store(value, depth)) is None:
            raise Misfit(value, "it would arrive as None. Give None, or take None out of one of the annotations")
        return stored

    def offer(self, value: Any, how: ReadOptions) -> Any:
        return None if value is None else self.inner.offer(value, how)

    def read(self, value: Any, how: ReadOptions) -> Any:
        return None if value is None else self.inner.read(value, how)

    def read_all(self, values: list[Any], how: ReadOptions) -> list[Any]:
        if self.as_is.issuperset(map(type, values)):
            return values
        present = [at for at, value in enumerate(values) if value is not None]
        try:
            read = iter(self.inner.read_all(list(map(values.__getitem__, present)), how))
        except Misfit as misfit:
            misfit.position = present[misfit.position]
            raise
        return [None if value is None else next(read) for value in values]


class UnionShape(Shape):
    """A union. No two of its options are stored alike, unless they are records with different tags."""

    def __init__(self, options: Sequence[Shape], unusable: Sequence[Shape]) -> None:
        self._options = options
        self._unusable = unusable
        self._tagged = [option for option in options if isinstance(option, Record) and option.tag is not None]
        self.name = " | ".join(option.name for option in options)
        self.as_is = frozenset().union(*(option.as_is for option in options))
        self.forms = frozenset().union(*(option.forms for option in options))

    def store(self, value: Any, depth: int) -> Any:
        if type(value) in self.as_is:
            return value
        stored = self._first("store", self._options, value, depth)
        # Read it back, because an int that the float or Decimal option took could return as the member of an enum.
        if type(stored) in SCALARS and (read := self.read(stored, ReadOptions())) != value and read == read:
            raise self.expected(value)
        return stored

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) in self.as_is:
            return value
        for option in self._tagged:
            if type(value) is option.cls or option.is_tagged_in(value):
                return option.read(value, how)
        untagged = [option for option in self._options if option not in self._tagged or len(self._tagged) == 1]
        if self._tagged and not any(type(value) in option.forms for option in untagged) and type(value) in (dict, list):
            tags = ", ".join(repr(option.tag) for option in self._tagged)
            raise Misfit(value, f"Expected `{self.name}`. Give one of the tags {tags}")
        kinds = {float, Decimal} if isinstance(value, Numeral) else {type(value)}
        return self._first("read", sorted(untagged, key=lambda option: kinds.isdisjoint(option.forms)), value, how)

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if type(value) not in (dict, list):
            return super().offer(value, how)
        fitting = [option for option in self._options if type(value) in option.forms]
        return fitting[0].offer(value, how) if len(fitting) == 1 else plain(value)

    def _first(self, method: str, options: Sequence[Shape], value: Any, argument: Any) -> Any:
        """The result of the first option that takes the value. If none does, raises the most specific error."""
        most_specific = None
        for option in options:
            try:
                return getattr(option, method)(value, argument)
            except Misfit as misfit:
                if misfit.path or isinstance(misfit, Inexact | Invalid | TooDeep | WrongField):
                    raise
                if type(value) in option.forms:
                    most_specific = most_specific or misfit
        if self._unusable and not most_specific:
            names = " | ".join(option.name for option in self._unusable)
            raise Misfit(value, f"once stored, `{names}` cannot be told from the rest of its union. Tag its classes")
        raise most_specific or self.expected(value)
