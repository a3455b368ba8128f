"""The shapes of values that have named fields."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from restante.runtime.messages.shapes.base import (
    Invalid,
    Misfit,
    ReadOptions,
    Shape,
    UnknownField,
    WrongField,
    deeper,
    missing_field,
    plain,
)
from restante.topology.adapters import ABSENT, Adapter, Field, Nesting
from restante.topology.models import AliasPath, Refused, Validation, put


class NamedFields(Shape):
    """A value with named fields. Their shapes are set after construction, since a class may contain itself."""

    forms = frozenset({dict})

    def __init__(self, name: str) -> None:
        self.name = name
        self.shapes: dict[str, Shape] = {}  # by the field's name

    def _refuse_unknown(self, given: Iterable[Any], tag_field: str | None = None) -> None:
        for name in given:
            if name not in self.shapes and (tag_field is None or name != tag_field):
                raise UnknownField(name, self.shapes)

    def offer(self, value: Any, how: ReadOptions) -> Any:
        return self.offered_fields(value, how, None)

    def offered_fields(self, given: Any, how: ReadOptions, own: Validation | None) -> Any:
        """`own` is None for a plain class, which Pydantic reads by the rules of the model around it."""
        assert how.owner
        if not isinstance(given, dict):
            return plain(given)
        paths = own.paths if own else {name: how.owner.inherited_paths(name) for name in self.shapes}
        if own and not own.computed.isdisjoint(given):  # as in the model's own JSON; they are computed again
            given = {name: value for name, value in given.items() if name not in own.computed}
        given = _with_aliases(given, paths) if how.by_name else given
        if own and own.is_free_form:
            return plain(given)
        offered = {}
        for name, places in paths.items():
            found = [path[0] for path in places if len(path) == 1 and path[0] in given]
            if len(found) > 1:
                raise WrongField(found[1], f"The field {{field}} of {{}} is also given as {found[0]!r}; keep one.")
            if found and name in self.shapes and not (own and name in own.free_form):
                is_strict = name in own.strict if own else how.is_strict
                inner = how if is_strict == how.is_strict else how._replace(is_strict=is_strict)
                try:
                    offered[found[0]] = self.shapes[name].offer(given[found[0]], inner)
                except Misfit as misfit:
                    raise misfit.inside(found[0]) from None
            elif found and own and name in own.wrapped:
                self._refuse_unknown_in(name, given[found[0]], how)
        if len(offered) < len(given):
            known = dict.fromkeys(path[0] for places in paths.values() for path in places)
            for name in given:
                # A field under a name that Pydantic does not look for would take its default.
                is_misnamed = name in paths and name not in known
                if name in known or (how.owner.extra in ("allow", "ignore") and not is_misnamed):
                    offered[name] = offered[name] if name in offered else plain(given[name])
                elif is_misnamed or not how.ignores_unknown:
                    raise UnknownField(name, known)
        return offered

    def _refuse_unknown_in(self, name: str, value: Any, how: ReadOptions) -> None:
        try:
            self.shapes[name].offer(value, how)
        except Misfit as misfit:
            if isinstance(misfit, UnknownField):  # the validator may know what to do with any other
                raise misfit.inside(name) from None


def _with_aliases(given: dict[Any, Any], paths: dict[str, tuple[AliasPath, ...]]) -> dict[Any, Any]:
    """Moves each value that is given under its field's own name to where Pydantic looks for it."""
    if not paths.keys() >= given.keys():  # so the input has aliases, or extra fields
        known = {path[0] for places in paths.values() for path in places}
        paths = {name: places for name, places in paths.items() if name not in known}
    moved = {name: value for name, value in given.items() if name not in paths}
    for name in filter(paths.__contains__, given):
        if paths[name][0][0] in moved and len(paths[name][0]) == 1:
            raise WrongField(name, "The field {field} of {} is also given under its alias; keep one.")
        put(moved, paths[name][0], given[name])
    return moved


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
        self._by_alias = {alias: field.name for field in self.fields for alias in field.aliases}
        self.forms = frozenset({list if self._is_array else dict})

    def check_attributes(self, value: Any, depth: int) -> None:
        """Refuses an instance that has an attribute outside its fields, since that would not arrive."""
        if name := self.adapter.lost_attribute(value):
            reason = "only what a field holds is sent. Declare it with field(init=False), or compute it in a property"
            raise Misfit(getattr(value, name), reason).inside(name)

    def store(self, value: Any, depth: int) -> Any:
        if type(value) is not self.cls:
            if isinstance(value, self.cls):
                reason = f"it would arrive as a {self.name}. Give one, or declare a union of tagged classes"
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
        return self.made(value, self.adapter.make, row)

    def made(self, value: Any, make: Callable[..., Any], *arguments: Any) -> Any:
        """Runs the class's own code, and turns what that raises into a Misfit about `value`."""
        try:
            return make(*arguments)
        except Refused as error:
            misfit: Misfit = Invalid(None, error.detail)
            misfit.path = error.path
        except Exception as error:
            misfit = Misfit(value, f"{self.name} refuses these values: {error}")
            if self.adapter.validation:  # the value may hold a secret
                misfit = Invalid(None, f"refuses these values: {type(error).__name__}: {str(error).rstrip('.')}.")
        raise misfit

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if dataclasses.is_dataclass(self.cls) and not how.is_strict:
            return super().offer(value, how)
        return self.read(value, how)  # Pydantic takes only an instance

    def spellings(self, name: str, how: ReadOptions) -> list[str]:
        """What the input may call a field."""
        aliases = [alias for alias, own in self._by_alias.items() if own == name]
        if how.owner and not self.adapter.validation:
            aliases += [path[0] for path in how.owner.inherited_paths(name)]
        return [name, *aliases] if how.is_new else [name]

    def overlap(self, given: dict[Any, Any], how: ReadOptions) -> int:
        """How many of the class's fields are given."""
        return sum(not given.keys().isdisjoint(self.spellings(name, how)) for name in self.shapes)

    def has_required(self, given: dict[Any, Any], how: ReadOptions) -> bool:
        required = (field.name for field in self.fields if not (field.default or field.fills_itself))
        return not any(given.keys().isdisjoint(self.spellings(name, how)) for name in required)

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
        if self._by_alias and how.is_new:
            given = self._without_aliases(given)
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

    def _without_aliases(self, given: dict[Any, Any]) -> dict[Any, Any]:
        named = {}
        for spelling, value in given.items():
            if (name := spelling if spelling in self.shapes else self._by_alias.get(spelling, spelling)) in named:
                raise WrongField(name, "The field {field} of {} is also given under its alias; keep one.")
            named[name] = value
        return named

    def filler(self, field: Field, how: ReadOptions) -> Callable[[], Any]:
        """A function that gives the value of a field that was left out. Raises Misfit if the field is required."""
        if how.is_new and (field.fills_itself or (not field.parameter and (field.default or self.adapter.has_code))):
            return lambda: ABSENT  # the class sets it
        if field.default is None:
            raise missing_field(field.name)
        return field.default


def _is_default(value: Any, field: Field) -> bool:
    """Whether msgspec's `omit_defaults` would leave the value out."""
    if field.default in (list, dict, set):
        return type(value) is field.default and not value
    return field.default is not None and value is field.default()
