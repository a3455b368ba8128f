"""Makes instances of users' classes. A class's own code runs once, where a message is made, and never on arrival."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import starmap
from typing import Any

import msgspec

from restante.topology.classes import Field

ABSENT: Any = msgspec.UNSET
"""In place of the value of a field that was not given."""


@cache
def _struct_allocator() -> Callable[[type, int], Any]:
    """A Struct refuses `object.__new__`, and each of its own constructors calls __post_init__."""
    import ctypes

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)
    return signature(("PyType_GenericAlloc", ctypes.pythonapi))


class Maker:
    """Each row has the values of the class's fields, in their order."""

    def __init__(self, cls: Any, fields: Sequence[Field]) -> None:
        self._cls = cls
        self._fields = fields
        self._attributes = attributes = [field.attribute for field in fields]
        self._is_struct = issubclass(cls, msgspec.Struct)
        parameters = inspect.signature(cls).parameters.values()
        self._is_positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == [
            field.parameter for field in fields
        ]
        members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls) if not name.startswith("__")}
        slots = {name for name, member in members.items() if isinstance(member, types.MemberDescriptorType)}
        self._other_slots = slots.difference(attributes)
        self._has_setters = any(hasattr(members.get(name), "__set__") for name in attributes if name not in slots)
        cached = [name for name, member in members.items() if isinstance(member, cached_property)]
        self._expected = {*attributes, *cached}
        self._new = next(base.__new__ for base in cls.__mro__ if not inspect.isfunction(base.__new__))
        self.has_code = hasattr(cls, "__post_init__") or not (self._is_struct or self._only_assigns())

    def _only_assigns(self) -> bool:
        cls = self._cls
        code = getattr(cls.__init__, "__code__", None)
        return (
            dataclasses.is_dataclass(cls)
            and bool(code and code.co_qualname.startswith("__create_fn__"))  # dataclasses wrote it
            and self._new is cls.__new__
            and (cls.__setattr__ is object.__setattr__ or cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
            and not self._has_setters
        )

    def make_all(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        return list(starmap(self._cls, rows) if self._is_positional else map(self.make, rows))

    def make(self, row: Sequence[Any]) -> Any:
        """A new instance, as its class makes it. A field that __init__ does not take may be ABSENT."""
        pairs = list(zip(self._fields, row))
        made = self._cls(**{field.parameter: value for field, value in pairs if field.parameter})
        for field, value in pairs:
            if not field.parameter and value is not ABSENT:
                object.__setattr__(made, field.attribute, value)
        return made

    def restore_all(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        return list(starmap(self._cls, rows) if self._is_positional and not self.has_code else map(self.restore, rows))

    def restore(self, row: Sequence[Any]) -> Any:
        """An instance with exactly these values."""
        if self._is_positional and not self.has_code:
            return self._cls(*row)
        if self._is_struct and not self.has_code:
            return self.make(row)
        made = _struct_allocator()(self._cls, 0) if self._is_struct else self._new(self._cls)
        assign: Any = msgspec.structs.force_setattr if self._is_struct else object.__setattr__
        for attribute, value in zip(self._attributes, row):
            assign(made, attribute, value)
        return made

    def lost_attribute(self, instance: Any) -> str | None:
        """One that the class's code has set, and that `restore` would not bring back."""
        others = getattr(instance, "__dict__", {}).keys() - self._expected
        others.update(name for name in self._other_slots if hasattr(instance, name))
        if self._has_setters:
            row = [getattr(instance, attribute) for attribute in self._attributes]
            twin = self.restore(row)
            others.difference_update(getattr(twin, "__dict__", ()))
            others.update(name for name, value in zip(self._attributes, row) if [getattr(twin, name)] != [value])
        return min((name for name in others if not name.startswith("__")), default=None)
