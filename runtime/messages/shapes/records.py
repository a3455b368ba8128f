"""The shapes of values that have named fields."""

from collections.abc import Callable, Iterable
from typing import Any

from restante.runtime.messages.shapes.base import (
    Misfit,
    ReadOptions,
    Shape,
    WrongField,
    deeper,
    missing_field,
)
from restante.topology.adapters import ABSENT, Adapter, Field, Nesting
from restante.topology.errors import choices


class NamedFields(Shape):
    """A value with named fields. Their shapes are set after construction, since a class may contain itself."""

    forms = frozenset({dict})

    def __init__(self, name: str) -> None:
        self.name = name
        self.shapes: dict[str, Shape] = {}  # by the field's name

    def _refuse_unknown(self, given: Iterable[Any], tag_field: str | None = None) -> None:
        for name in given:
            if name not in self.shapes and (tag_field is None or name != tag_field):
                raise WrongField(name, "{} has no field {field}. " + choices(name, self.shapes))


class TypedDictShape(NamedFields):
    """A TypedDict."""

    def __init__(self, name: str, required: frozenset[str]) -> None:
        super().__init__(name)
        self._required = required

    def store(self, value: Any, depth: int) -> Any:
        return self._each("store", value, deeper(depth), ignores_unknown=False)

    def read(self, value: Any, how: ReadOptions) -> Any:
        return self._each("read", value, how, ignores_unknown=how.ignores_unknown)

    def _each(self, method: str, given: Any, argument: Any, *, ignores_unknown: bool) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise self.expected(given)
        if not ignores_unknown:
            self._refuse_unknown(given)
        if lacking := self._required.difference(given):
            raise missing_field(min(lacking))
        done = {}
        for name in filter(self.shapes.__contains__, given):
            try:
                done[str.__str__(name)] = getattr(self.shapes[name], method)(given[name], argument)
            except Misfit as misfit:
                raise misfit.inside(name) from None
        return done


class Record(NamedFields):
    """An instance of a class that has an adapter.

    With `is_message` it is the message itself, which is always read by its fields' names and has no tag.
    """

    def __init__(self, adapter: Adapter, *, is_message: bool = False) -> None:
        super().__init__(adapter.cls.__name__)
        self.adapter = adapter
        self.cls = adapter.cls
        self.fields = adapter.fields
        nesting = Nesting() if is_message else adapter.nesting()
        self.tag = nesting.tag
        self._tag_field = nesting.tag_field
        self._is_array = nesting.is_array
        self._omits_defaults = nesting.omits_defaults
        self.forms = frozenset({list if self._is_array else dict})

    def check_attributes(self, value: Any, depth: int) -> None:
        """Refuses an instance that has an attribute outside its fields, since that would not arrive."""
        if name := self.adapter.lost_attribute(value):
            reason = "only what a field holds is sent. Declare it with field(init=False), or compute it in a property"
            raise Misfit(getattr(value, name), reason).inside(name)

    def store(self, value: Any, depth: int) -> Any:
        if type(value) is not self.cls:
            if isinstance(value, self.cls):
                reason = f"it would arrive as a {self.name}. Give one, or declare a union of tagged Structs"
                raise Misfit(value, reason)
            raise self.expected(value)
        if self.adapter.has_code:
            self.check_attributes(value, depth)
        stored, inner = {self._tag_field: self.tag} if self._tag_field else {}, deeper(depth)
        for field, shape in zip(self.fields, self.shapes.values()):
            own = getattr(value, field.attribute, ABSENT)
            if (own is ABSENT or self._omits_defaults) and not self._is_array and _is_default(own, field):
                continue
            try:
                stored[field.name] = own if type(own) in shape.as_is else shape.store(own, inner)
            except Misfit as misfit:
                raise (missing_field(field.name) if own is ABSENT else misfit.inside(field.attribute)) from None
        return list(stored.values()) if self._is_array else stored

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is self.cls:  # an upgrade function may return an instance
            return value
        row = self.row(self._named(value, how), how)
        if not how.is_new:
            return self.adapter.restore(row)
        try:
            return self.adapter.make(row)
        except Exception as error:
            raise Misfit(value, f"{self.name} refuses these values: {error}") from None

    def is_tagged_in(self, value: Any) -> bool:
        if self._is_array:
            tags = value[:1] if isinstance(value, list | tuple) else ()
        else:
            tags = [value.get(self._tag_field)] if isinstance(value, dict) else ()
        return any(type(tag) is type(self.tag) and tag == self.tag for tag in tags)

    def _named(self, value: Any, how: ReadOptions) -> dict[Any, Any]:
        """The stored values by field name, whether they were stored as a map or as an array."""
        if not isinstance(value, list | tuple if self._is_array else dict):
            raise self.expected(value)
        if self._tag_field and (self._is_array or self._tag_field in value) and not self.is_tagged_in(value):
            raise Misfit(value, f"Expected `{self.name}`, whose tag is {self.tag!r}. Correct the value")
        if isinstance(value, dict):
            return value
        items = value[1:] if self._tag_field else value
        if len(items) > len(self.fields) and not how.ignores_unknown:
            raise Misfit(value, f"{self.name} has only {len(self.fields)} fields. Correct the value")
        return dict(zip(self.shapes, items))

    def row(self, given: dict[Any, Any], how: ReadOptions) -> list[Any]:
        """The value of each field, in the class's order."""
        if not (how.ignores_unknown or given.keys() <= self.shapes.keys()):
            self._refuse_unknown(given, self._tag_field)
        row = []
        for field, shape in zip(self.fields, self.shapes.values()):
            if (own := given.get(field.name, ABSENT)) is ABSENT:
                own = self.filler(field, how)()
            elif type(own) not in shape.as_is:
                try:
                    own = shape.read(own, how)
                except Misfit as misfit:
                    raise misfit.inside(field.name) from None
            row.append(own)
        return row

    def filler(self, field: Field, how: ReadOptions) -> Callable[[], Any]:
        """A function that gives the value of a field that was left out. Raises Misfit if the field is required."""
        if how.is_new and not field.parameter and (field.default or self.adapter.has_code):
            return lambda: ABSENT  # the class sets it
        if field.default is None:
            raise missing_field(field.name)
        return field.default


def _is_default(value: Any, field: Field) -> bool:
    """Whether msgspec's `omit_defaults` would leave the value out."""
    if field.default in (list, dict, set):
        return type(value) is field.default and not value
    return field.default is not None and value is field.default()
