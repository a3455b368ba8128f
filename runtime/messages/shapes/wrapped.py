"""The shapes of single values that are stored as another type: addresses, paths, secrets and enums' values."""

import enum
import re
from collections.abc import Callable, Sequence
from typing import Any

from restante.runtime.messages.packing import Concealed
from restante.runtime.messages.shapes.base import STORED, Misfit, ReadOptions, Shape, plain
from restante.runtime.messages.shapes.scalars import EnumShape, LiteralShape
from restante.topology.annotations import text_of

_HAS_PASSWORD = re.compile(r"[^/]*//(?:[^/:@]*:[^/@]+@|[^?]*\?(?:.*&)?\w*(?:password|passwd|pwd)=)", re.IGNORECASE)


class Textual(Shape):
    """A class whose instances are made from their text, such as a URL, an IP address or a path."""

    forms = frozenset({str, Concealed})

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def store(self, value: Any, depth: int) -> Any:
        if self.read(text := text_of(value), STORED) != value:
            raise self.expected(value)
        return Concealed(text) if _HAS_PASSWORD.match(text) else text

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(text := value.get_secret_value() if isinstance(value, Concealed) else value) is not str:
            raise self.expected(value)
        try:
            return self._parse(text)
        except ValueError:
            hidden = Concealed(text) if _HAS_PASSWORD.match(text) else text
            raise Misfit(hidden, f"it is no valid `{self.name}`. Correct the value") from None


class SecretShape(Shape):
    """One of Pydantic's secrets. It is marked where it is stored, so that nothing shows it."""

    def __init__(self, cls: Any, inner: Shape) -> None:
        self.name = cls.__name__
        self.forms = inner.forms | {Concealed}
        self._cls = cls
        self._inner = inner

    def store(self, value: Any, depth: int) -> Any:
        if type(value) is not self._cls:
            raise Misfit(Concealed(value), str(self.expected(value)))
        try:
            return Concealed(self._inner.store(value.get_secret_value(), depth))
        except Misfit as misfit:
            raise Misfit(value, str(misfit)) from None

    def read(self, value: Any, how: ReadOptions) -> Any:
        given = value.get_secret_value() if isinstance(value, Concealed | self._cls) else value
        if not how.is_new and given is value and given == Concealed.MASK:
            raise Misfit(value, "that is how a secret is shown. Give its real value, or change other fields with --set")
        try:
            return self._cls(self._inner.read(given, how))
        except Misfit as misfit:
            raise Misfit(Concealed(given), str(misfit)) from None


class EnumValue(Shape):
    """An enum in a model with `use_enum_values`, which holds the value in place of the member."""

    def __init__(self, cls: type[enum.Enum]) -> None:
        self._members = EnumShape(cls)
        self.name, self.forms = self._members.name, self._members.forms

    def store(self, value: Any, depth: int) -> Any:
        if (stored := self.read(value, STORED)) != value:
            raise Misfit(value, "use_enum_values would make that a plain value. Give one, or set validate_default")
        return stored

    def read(self, value: Any, how: ReadOptions) -> Any:
        return self._members.read(value, how).value

    def offer(self, value: Any, how: ReadOptions) -> Any:
        return self._members.offer(value, how) if how.is_strict else plain(value)


class MemberLiteral(Shape):
    """A Literal of enums' members. It is stored as their values."""

    def __init__(self, members: Sequence[enum.Enum]) -> None:
        self._members = {member.value: member for member in members}
        self._values = LiteralShape(list(self._members))
        self.name, self.forms = self._values.name, self._values.forms

    def store(self, value: Any, depth: int) -> Any:
        if (member := self.read(value, STORED)) != value:
            raise Misfit(value, f"Expected {member}. Give that")
        return member.value

    def read(self, value: Any, how: ReadOptions) -> Any:
        return self._members[self._values.store(value.value if isinstance(value, enum.Enum) else value, 0)]

    def offer(self, value: Any, how: ReadOptions) -> Any:
        return super().offer(value, how._replace(is_strict=True))  # Pydantic compares with the members themselves
