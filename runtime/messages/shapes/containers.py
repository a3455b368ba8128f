"""The shapes of lists, sets, tuples and dicts, and of fields that have no fixed type."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from restante.runtime.messages.packing import collection
from restante.runtime.messages.shapes.base import (
    SCALARS,
    Misfit,
    Numeral,
    ReadOptions,
    Shape,
    base_value,
    deeper,
    each,
    plain,
    shown,
    untyped_number,
)

_ARRAYS = (list, tuple, set, frozenset)


class CollectionShape(Shape):
    """A list, a set or a tuple of any length. It takes any of `kinds`, and reads a plain array as the first."""

    forms = frozenset({list})

    def __init__(self, name: str, kinds: tuple[Any, ...], item: Shape) -> None:
        self.name = name
        self._kinds = kinds
        self._item = item

    def store(self, value: Any, depth: int) -> Any:
        if not isinstance(value, self._kinds):
            raise self.expected(value)
        try:
            items = self._item.store_all(list(value), deeper(depth))
        except Misfit as misfit:
            raise misfit.inside(misfit.position) from None
        kind = next(kind for kind in self._kinds if isinstance(value, kind))
        if kind is self._kinds[0] or list not in self._kinds:
            return items
        try:
            return collection(kind, items)
        except ValueError as error:
            raise Misfit(value, f"{error}. Correct the value") from None

    def read(self, value: Any, how: ReadOptions) -> Any:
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

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is not list:
            return plain(value)
        try:
            items = each(self._item.offer, value, how)
        except Misfit as misfit:
            raise misfit.inside(misfit.position) from None
        with suppress(TypeError):
            return self._kinds[0](items) if how.is_strict else items
        return items


class TupleShape(Shape):
    """A tuple with a type for each position, or a NamedTuple."""

    forms = frozenset({list})

    def __init__(self, cls: Any) -> None:
        self.name = cls.__name__
        self._cls = cls
        self._defaults = list(getattr(cls, "_field_defaults", {}).values())
        self.item_shapes: list[Shape] = []

    def store(self, value: Any, depth: int) -> Any:
        if not isinstance(value, tuple):
            raise self.expected(value)
        return self._each("store", value, deeper(depth))

    def read(self, value: Any, how: ReadOptions) -> Any:
        if not isinstance(value, list | tuple):
            raise self.expected(value)
        if 0 < (lacking := len(self.item_shapes) - len(value)) <= len(self._defaults):
            value = [*value, *self._defaults[-lacking:]]
        return tuple.__new__(self._cls, self._each("read", value, how))

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is not list or len(value) != len(self.item_shapes):
            return plain(value)
        items = self._each("offer", value, how)
        return tuple(items) if how.is_strict else items

    def _each(self, method: str, values: Sequence[Any], argument: Any) -> list[Any]:
        if len(values) != len(self.item_shapes):
            raise Misfit(values, f"Expected {len(self.item_shapes)} items, got {len(values)}. Correct the value")
        done: list[Any] = []
        try:
            for shape, value in zip(self.item_shapes, values):
                done.append(getattr(shape, method)(value, argument))
        except Misfit as misfit:
            misfit.position = len(done)
            raise misfit.inside(misfit.position) from None
        return done


class DictShape(Shape):
    """A dict."""

    name = "dict"
    forms = frozenset({dict})

    def __init__(self, key: Shape, value: Shape) -> None:
        self._key = key
        self._value = value

    def store(self, value: Any, depth: int) -> Any:
        if not isinstance(value, Mapping):
            raise self.expected(value)
        inner = deeper(depth)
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

    def read(self, value: Any, how: ReadOptions) -> Any:
        if not isinstance(value, dict):
            raise self.expected(value)
        keys = list(value)
        try:
            if not self._key.as_is.issuperset(map(type, keys)):
                keys = each(self._read_key, keys, how)
            return self._paired(value, keys, self._value.read_all(list(value.values()), how))
        except Misfit as misfit:
            raise misfit.inside(list(value)[misfit.position]) from None

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if not isinstance(value, dict):
            return plain(value)
        keys = typed = list(value)
        with suppress(Misfit):
            typed = each(self._read_key, keys, how._replace(is_new=False, has_base64=False))
        try:
            paired = self._paired(value, typed, each(self._value.offer, value.values(), how))
        except Misfit as misfit:
            raise misfit.inside(keys[misfit.position]) from None
        return paired if how.is_strict else dict(zip(keys, paired.values()))

    def _read_key(self, key: Any, how: ReadOptions) -> Any:
        if isinstance(key, _ARRAYS):
            raise Misfit(key, "a key must be a single value. Use a list of pairs")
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


class AnyShape(Shape):
    """Plain data, whose types are stored with it."""

    name = "Any"
    as_is = SCALARS
    forms = SCALARS | {list, dict}

    def __init__(self) -> None:
        self._items = CollectionShape("list", _ARRAYS, self)
        self._pairs = DictShape(self, self)

    def store(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            return (self._pairs if isinstance(value, Mapping) else self._items).store(value, depth)
        if type(base := base_value(value)) not in SCALARS:
            raise Misfit(
                value, f"a {type(value).__name__} would not arrive as one. Declare its type, or give plain data"
            )
        return base

    def read(self, value: Any, how: ReadOptions) -> Any:
        if not how.has_text or type(value) in SCALARS:
            return value
        if isinstance(value, Numeral):
            return untyped_number(value)
        return (self._pairs if isinstance(value, dict) else self._items).read(value, how)

    def offer(self, value: Any, how: ReadOptions) -> Any:
        return plain(value)
