"""The shapes of values that hold other values: collections, dicts, records, unions, and fields of no fixed type."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from types import NoneType
from typing import Any

import msgspec

from restante.runtime.instances import ABSENT, Maker
from restante.runtime.packing import MAX_NESTING, collection
from restante.runtime.shapes import SCALARS, Inexact, Misfit, Numeral, Reading, Shape, base_value, each, shown
from restante.topology.classes import Field
from restante.topology.errors import choices

_ARRAYS = (list, tuple, set, frozenset)


class TooDeep(Misfit):
    def __init__(self) -> None:
        super().__init__(None, f"is nested more than {MAX_NESTING} levels deep, or contains itself; flatten it")

    def text(self, owner: str) -> str:
        return f"{self.place(owner)} {self}."


class WrongField(Misfit):
    """A record lacks a field, or has one too many. `reason` has {} for the record's place."""

    def __init__(self, name: Any, reason: str) -> None:
        super().__init__(name, reason)

    def text(self, owner: str) -> str:
        return str(self).replace("{}", self.place(owner), 1).replace("{field}", shown(self.value), 1)

    @property
    def field(self) -> str | None:
        return super().field if self.path else str(self.value)


def missing_field(name: str) -> Misfit:
    return WrongField(name, "The field {field} of {} is missing; add it.")


def _deeper(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise TooDeep
    return depth + 1


class Items(Shape):
    """A list, a set or a tuple of any length. `kinds` are those that it takes; a stored array means the first."""

    forms = frozenset({list})

    def __init__(self, name: str, kinds: tuple[Any, ...], item: Shape) -> None:
        self.name = name
        self._kinds = kinds
        self._item = item

    def store(self, value: Any, depth: int) -> Any:
        if not isinstance(value, self._kinds):
            raise self.expected(value)
        try:
            items = self._item.store_all(list(value), _deeper(depth))
        except Misfit as misfit:
            raise misfit.inside(misfit.position) from None
        kind = next(kind for kind in self._kinds if isinstance(value, kind))
        if kind is self._kinds[0] or list not in self._kinds:
            return items
        try:
            return collection(kind, items)
        except ValueError as error:
            raise Misfit(value, f"{error}. Correct the value") from None

    def read(self, value: Any, how: Reading) -> Any:
        if not isinstance(value, _ARRAYS):
            raise self.expected(value)
        try:
            items = self._item.read_all(list(value), how)
        except Misfit as misfit:
            raise misfit.inside(misfit.position) from None
        kind = type(value) if list in self._kinds and type(value) in self._kinds else self._kinds[0]
        try:
            return items if kind is list else kind(items)
        except TypeError:
            raise Misfit(value, "a set cannot hold such items. Declare their type, or use a list") from None


class Row(Shape):
    """A tuple with a type for each place, or a NamedTuple."""

    forms = frozenset({list})

    def __init__(self, cls: Any) -> None:
        self.name = cls.__name__
        self._cls = cls
        self._defaults = list(getattr(cls, "_field_defaults", {}).values())
        self.places: list[Shape] = []

    def store(self, value: Any, depth: int) -> Any:
        if not isinstance(value, tuple):
            raise self.expected(value)
        return self._each("store", value, _deeper(depth))

    def read(self, value: Any, how: Reading) -> Any:
        if not isinstance(value, list | tuple):
            raise self.expected(value)
        if 0 < (lacking := len(self.places) - len(value)) <= len(self._defaults):
            value = [*value, *self._defaults[-lacking:]]
        return tuple.__new__(self._cls, self._each("read", value, how))

    def _each(self, method: str, values: Sequence[Any], argument: Any) -> list[Any]:
        if len(values) != len(self.places):
            raise Misfit(values, f"Expected {len(self.places)} items, got {len(values)}. Correct the value")
        try:
            return each(
                lambda pair, given: getattr(pair[0], method)(pair[1], given), zip(self.places, values), argument
            )
        except Misfit as misfit:
            raise misfit.inside(misfit.position) from None


class Pairs(Shape):
    """A dict."""

    name = "dict"
    forms = frozenset({dict})

    def __init__(self, key: Shape, value: Shape) -> None:
        self._key = key
        self._value = value

    def store(self, value: Any, depth: int) -> Any:
        if not isinstance(value, Mapping):
            raise self.expected(value)
        inner = _deeper(depth)
        try:
            keys = self._key.store_all(list(value), inner)
        except Misfit as misfit:
            raise Misfit(value, f"it has the key {shown(misfit.value)}: {misfit}") from None
        if not SCALARS.issuperset(map(type, keys)):
            raise Misfit(value, "its keys must be single values, such as text or numbers. Use a list of pairs")
        try:
            return self._paired(value, keys, self._value.store_all(list(value.values()), inner))
        except Misfit as misfit:
            raise misfit.inside(list(value)[misfit.position]) from None

    def read(self, value: Any, how: Reading) -> Any:
        if not isinstance(value, dict):
            raise self.expected(value)
        keys = list(value)
        try:
            if not self._key.as_is.issuperset(map(type, keys)):
                keys = each(self._read_key, keys, how)
            return self._paired(value, keys, self._value.read_all(list(value.values()), how))
        except Misfit as misfit:
            raise misfit.inside(list(value)[misfit.position]) from None

    def _read_key(self, key: Any, how: Reading) -> Any:
        try:
            return self._key.read(key, how)
        except Misfit:
            if how.has_text and isinstance(key, str):  # JSON writes every key as text
                with suppress(ValueError, ArithmeticError, msgspec.DecodeError):
                    return self._key.read(_number(key), how)
            raise

    def _paired(self, given: Mapping[Any, Any], keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        try:
            paired = dict(zip(keys, values))
        except TypeError:
            raise Misfit(given, "a dict cannot have such keys. Use a list of pairs") from None
        if len(paired) < len(keys):
            last = {key: at for at, key in enumerate(keys)}
            at = next(at for at, key in enumerate(keys) if last[key] != at)
            misfit = Misfit(values[at], f"that key is given twice, also as {shown(list(given)[last[keys[at]]])}")
            misfit.position = at
            raise misfit
        return paired


_number = msgspec.json.Decoder(int | float | bool).decode


class Anything(Shape):
    """Plain data, whose types are stored with it."""

    name = "Any"
    as_is = SCALARS
    forms = SCALARS | {list, dict}

    def __init__(self) -> None:
        self._items = Items("list", _ARRAYS, self)
        self._pairs = Pairs(self, self)

    def store(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            return (self._pairs if isinstance(value, Mapping) else self._items).store(value, depth)
        if type(base := base_value(value)) not in SCALARS:
            raise Misfit(
                value, f"a {type(value).__name__} would not arrive as one. Declare its type, or give plain data"
            )
        return base

    def read(self, value: Any, how: Reading) -> Any:
        if not how.has_text or type(value) in SCALARS:
            return value
        if isinstance(value, Numeral):  # a float, unless that would lose digits
            return float(value) if Decimal(repr(float(value))) == value else Decimal(value)
        return (self._pairs if isinstance(value, dict) else self._items).read(value, how)


class Keyed(Shape):
    """What has named fields. The shapes of those are set later, since a class may hold itself."""

    forms = frozenset({dict})

    def __init__(self, name: str) -> None:
        self.name = name
        self.shapes: dict[str, Shape] = {}  # by the field's name

    def _refuse_unknown(self, given: Iterable[Any], tag_field: str | None = None) -> None:
        for name in given:
            if name not in self.shapes and (tag_field is None or name != tag_field):
                raise WrongField(name, "{} has no field {field}. " + choices(name, self.shapes))


class TypedPairs(Keyed):
    """A TypedDict."""

    def __init__(self, name: str, required: frozenset[str]) -> None:
        super().__init__(name)
        self._required = required

    def store(self, value: Any, depth: int) -> Any:
        return self._each("store", value, _deeper(depth), ignores_unknown=False)

    def read(self, value: Any, how: Reading) -> Any:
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


class Record(Keyed):
    """A dataclass, a Struct or an attrs class. A message itself is read by its fields' names, and has no tag."""

    def __init__(self, cls: type, fields: Sequence[Field], *, is_message: bool = False) -> None:
        super().__init__(cls.__name__)
        self.cls = cls
        self.fields = fields
        self.maker = Maker(cls, fields)
        config = None if is_message else getattr(cls, "__struct_config__", None)
        self.tag = config and config.tag
        self._tag_field = config and config.tag_field
        self._is_array = bool(config and config.array_like)
        self._omits_defaults = bool(config and config.omit_defaults and not self._is_array)
        self.forms = frozenset({list if self._is_array else dict})

    def check_attributes(self, value: Any, depth: int) -> None:
        if name := self.maker.lost_attribute(value):
            reason = "only what a field holds is sent. Declare it with field(init=False), or compute it in a property"
            raise Misfit(getattr(value, name), reason).inside(name)

    def store(self, value: Any, depth: int) -> Any:
        if type(value) is not self.cls:
            if isinstance(value, self.cls):
                reason = f"it would arrive as a {self.name}. Give one, or declare a union of tagged Structs"
                raise Misfit(value, reason)
            raise self.expected(value)
        if self.maker.has_code:
            self.check_attributes(value, depth)
        stored, inner = {self._tag_field: self.tag} if self._tag_field else {}, _deeper(depth)
        for field, shape in zip(self.fields, self.shapes.values()):
            own = getattr(value, field.attribute, ABSENT)
            if (own is ABSENT or self._omits_defaults) and not self._is_array and _is_default(own, field):
                continue
            try:
                stored[field.name] = own if type(own) in shape.as_is else shape.store(own, inner)
            except Misfit as misfit:
                raise (missing_field(field.name) if own is ABSENT else misfit.inside(field.attribute)) from None
        return list(stored.values()) if self._is_array else stored

    def read(self, value: Any, how: Reading) -> Any:
        if type(value) is self.cls:  # from an upgrade
            return value
        row = self.row(self._named(value, how), how)
        if not how.is_new:
            return self.maker.restore(row)
        try:
            return self.maker.make(row)
        except Exception as error:
            raise Misfit(value, f"{self.name} refuses these values: {error}") from None

    def is_tagged_in(self, value: Any) -> bool:
        if self._is_array:
            tags = value[:1] if isinstance(value, list | tuple) else ()
        else:
            tags = [value.get(self._tag_field)] if isinstance(value, dict) else ()
        return any(type(tag) is type(self.tag) and tag == self.tag for tag in tags)

    def _named(self, value: Any, how: Reading) -> dict[Any, Any]:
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

    def row(self, given: dict[Any, Any], how: Reading) -> list[Any]:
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

    def filler(self, field: Field, how: Reading) -> Callable[[], Any]:
        """What gives the value of a field that was left out."""
        if how.is_new and not field.parameter and (field.default or self.maker.has_code):
            return lambda: ABSENT  # the class sets it
        if field.default is None:
            raise missing_field(field.name)
        return field.default


def _is_default(value: Any, field: Field) -> bool:
    """As msgspec's omit_defaults has it."""
    if field.default in (list, dict, set):
        return type(value) is field.default and not value
    return field.default is not None and value is field.default()


class Nullable(Shape):
    def __init__(self, inner: Shape) -> None:
        self.inner = inner
        self.name = f"{inner.name} | None"
        self.as_is, self.forms = inner.as_is | {NoneType}, inner.forms | {NoneType}

    def store(self, value: Any, depth: int) -> Any:
        return None if value is None else self.inner.store(value, depth)

    def read(self, value: Any, how: Reading) -> Any:
        return None if value is None else self.inner.read(value, how)

    def read_all(self, values: list[Any], how: Reading) -> list[Any]:
        if self.as_is.issuperset(map(type, values)):
            return values
        present = [at for at, value in enumerate(values) if value is not None]
        try:
            read = iter(self.inner.read_all(list(map(values.__getitem__, present)), how))
        except Misfit as misfit:
            misfit.position = present[misfit.position]
            raise
        return [None if value is None else next(read) for value in values]


class Either(Shape):
    """A union. No two of its options are stored alike, but for Structs with different tags."""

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
        # An int that the float or the Decimal took could be read as the member of an enum.
        if type(stored) in SCALARS and (read := self.read(stored, Reading())) != value and read == read:
            raise self.expected(value)
        return stored

    def read(self, value: Any, how: Reading) -> Any:
        if type(value) in self.as_is:
            return value
        for option in self._tagged:
            if type(value) is option.cls or option.is_tagged_in(value):
                return option.read(value, how)
        untagged = [option for option in self._options if option not in self._tagged or len(self._tagged) == 1]
        if self._tagged and not any(type(value) in option.forms for option in untagged) and type(value) in (dict, list):
            tags = ", ".join(repr(option.tag) for option in self._tagged)
            raise Misfit(value, f"Expected `{self.name}`. Give one of the tags {tags}")
        return self._first("read", sorted(untagged, key=lambda option: type(value) not in option.forms), value, how)

    def _first(self, method: str, options: Sequence[Shape], value: Any, argument: Any) -> Any:
        telling = None
        for option in options:
            try:
                return getattr(option, method)(value, argument)
            except Misfit as misfit:
                if misfit.path or isinstance(misfit, Inexact | TooDeep | WrongField):
                    raise
                if type(value) in option.forms:
                    telling = telling or misfit
        if self._unusable and not telling:
            names = " | ".join(option.name for option in self._unusable)
            raise Misfit(value, f"once stored, `{names}` cannot be told from the rest of its union. Use tagged Structs")
        raise telling or self.expected(value)
