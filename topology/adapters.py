"""One adapter for each kind of class with declared fields: dataclasses, Structs, Pydantic and attrs classes.

No other module asks which of these a class is. To support another kind, subclass `Adapter` and list it in `_ADAPTERS`.

Every adapter keeps these rules:
- A class's own code, such as `__post_init__`, runs once, where the message is first made. It never runs on arrival,
  where it could change the values a second time.
- The value of a field is the instance's attribute `Field.attribute`, so callers read whole columns with `attrgetter`.
- What depends only on the class is worked out once, when its adapter is made, and not for each message.
"""

import dataclasses
import inspect
import sys
import types
import typing
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import repeat, starmap
from operator import attrgetter, itemgetter
from typing import Any, cast

import msgspec

from restante.topology import models
from restante.topology.annotations import alternatives, hints_of, resolved
from restante.topology.errors import TopologyError, brief

ABSENT: Any = msgspec.UNSET
"""Stands for the value of a field that was not given."""

_COLLECTIONS = (list, set, frozenset, tuple, Sequence)


@dataclass(frozen=True)
class Field:
    """One field of a class, described in the same way for every kind of class."""

    attribute: str
    name: str  # in frames, files and tables; a Struct may rename its attributes
    annotation: Any
    default: Callable[[], Any] | None  # makes the default value, if there is one
    parameter: str | None  # its name in the class's __init__, or None if that does not take it
    aliases: tuple[str, ...] = ()  # what new input may call it, where the class says so
    fills_itself: bool = False  # it may be left out of new input, and the class then gives it its default

    @cached_property
    def kinds(self) -> tuple[Any, ...]:
        """The alternatives of the annotation other than None."""
        return alternatives(self.annotation)

    @cached_property
    def is_collection(self) -> bool:
        return any((typing.get_origin(kind) or kind) in _COLLECTIONS for kind in self.kinds)

    @property
    def item_kinds(self) -> tuple[Any, ...]:
        """What the field holds, or for a collection what each item holds."""
        if not self.is_collection:
            return self.kinds
        return alternatives(next(iter(typing.get_args(self.kinds[0])), Any))


@dataclass(frozen=True)
class Nesting:
    """How an instance is stored inside a message. By default it is a map of all its fields, with no tag."""

    tag: str | int | None = None  # tells the class from the others of a union
    tag_field: str | None = None
    is_array: bool = False
    omits_defaults: bool = False


class Adapter(ABC):
    """Makes the instances of one class from rows. A row has the values of the class's fields, in their order."""

    validation: models.Validation | None = None  # if the class reads its own input

    def __init__(self, cls: Any, fields: Sequence[Field]) -> None:
        self.cls = cls
        self.fields = fields
        self._attributes = attributes = [field.attribute for field in fields]
        parameters = inspect.signature(cls).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._is_positional = positional == [None if field.fills_itself else field.parameter for field in fields]
        members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls) if not name.startswith("__")}
        slots = {name for name, member in members.items() if isinstance(member, types.MemberDescriptorType)}
        self._other_slots = slots.difference(attributes)
        self._has_setters = any(hasattr(members.get(name), "__set__") for name in attributes if name not in slots)
        cached = [name for name, member in members.items() if isinstance(member, cached_property)]
        self._restorable = {*attributes, *cached}
        self._builtin_new = next(base.__new__ for base in cls.__mro__ if not inspect.isfunction(base.__new__))
        self.has_code = self._runs_own_code()
        self._init_restores = self._is_positional and not self.has_code  # calling the class is the quickest way

    @staticmethod
    @abstractmethod
    def recognises(cls: type) -> bool:
        """Whether the class is of this adapter's kind."""

    @staticmethod
    @abstractmethod
    def _declared_fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
        """The fields in their order. `hints` has the resolved annotation of each attribute."""

    @abstractmethod
    def _runs_own_code(self) -> bool:
        """Whether calling the class may do more than assign its arguments to its fields. True is the safe answer."""

    @classmethod
    def read_fields(cls, annotation: Any) -> list[Field]:
        """The fields of a class, or of `Class[arguments]`. Raises NameError if an annotation cannot be resolved."""
        return list(cls._declared_fields(typing.get_origin(annotation) or annotation, hints_of(annotation)))

    def nesting(self) -> Nesting:
        return Nesting()

    def column(self, attribute: str, instances: Sequence[Any]) -> list[Any]:
        """One field's value in each instance. Raises AttributeError or KeyError if one lacks it."""
        return list(map(attrgetter(attribute), instances))

    def converter(self, attribute: str) -> Callable[[Any], Any] | None:
        """What the class does to one field's input, where it can do that without the other fields."""
        return None

    @property
    def has_class_hook(self) -> bool:
        """Whether code may change a field in another way than `converter` does."""
        return self.has_code

    def may_lose(self, instances: Sequence[Any]) -> bool:
        """False if it is plain that none of them has a `lost_attribute`."""
        return self.has_code

    def make(self, row: Sequence[Any]) -> Any:
        """A new instance, for which the class's own code runs. A field that the class can fill may be ABSENT."""
        pairs = list(zip(self.fields, row))
        made = self.cls(**{field.parameter: value for field, value in pairs if field.parameter and value is not ABSENT})
        for field, value in pairs:
            if not field.parameter and value is not ABSENT:
                object.__setattr__(made, field.attribute, value)
        return made

    def make_all(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        return list(starmap(self.cls, rows) if self._is_positional else map(self.make, rows))

    def restore(self, row: Sequence[Any]) -> Any:
        """An instance with exactly these values, for which the class's own code does not run."""
        if self._init_restores:
            return self.cls(*row)
        made, assign = self._builtin_new(self.cls), object.__setattr__
        for attribute, value in zip(self._attributes, row):
            assign(made, attribute, value)
        return made

    def restore_all(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        return list(starmap(self.cls, rows) if self._init_restores else map(self.restore, rows))

    def lost_attribute(self, instance: Any) -> str | None:
        """The name of an attribute that the class's code has set, and that `restore` would not bring back."""
        lost = getattr(instance, "__dict__", {}).keys() - self._restorable
        lost.update(name for name in self._other_slots if hasattr(instance, name))
        if self._has_setters:  # a setter runs in `restore` too, so only a trial shows what comes back
            row = [getattr(instance, attribute) for attribute in self._attributes]
            restored = self.restore(row)
            lost.difference_update(getattr(restored, "__dict__", ()))
            # Lists compare their items by identity first, so a NaN counts as unchanged.
            lost.update(name for name, value in zip(self._attributes, row) if [getattr(restored, name)] != [value])
        return min((name for name in lost if not name.startswith("__")), default=None)


def _default(value: Any, factory: Any, absent: object) -> Callable[[], Any] | None:
    """A field's default as a function. `absent` is the library's marker for a value or factory that was not given."""
    if value is not absent:
        return lambda: value
    return None if factory is absent else factory


class DataclassAdapter(Adapter):
    @staticmethod
    def recognises(cls: type) -> bool:
        return dataclasses.is_dataclass(cls)

    @staticmethod
    def _declared_fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
        for field in dataclasses.fields(cls):
            default = _default(field.default, field.default_factory, dataclasses.MISSING)
            yield Field(field.name, field.name, hints[field.name], default, field.name if field.init else None)

    def _runs_own_code(self) -> bool:
        cls = self.cls
        init = getattr(cls.__init__, "__code__", None)
        is_generated = init is not None and init.co_qualname.startswith("__create_fn__")  # by dataclasses
        return (
            hasattr(cls, "__post_init__")
            or not is_generated
            or self._builtin_new is not cls.__new__
            or (cls.__setattr__ is not object.__setattr__ and not cls.__dataclass_params__.frozen)
            or self._has_setters
        )


class StructAdapter(Adapter):
    @staticmethod
    def recognises(cls: type) -> bool:
        return issubclass(cls, msgspec.Struct)

    @staticmethod
    def _declared_fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
        for field in msgspec.structs.fields(cls):
            default = _default(field.default, field.default_factory, msgspec.NODEFAULT)
            yield Field(field.name, field.encode_name, hints[field.name], default, field.name)

    def _runs_own_code(self) -> bool:
        return hasattr(self.cls, "__post_init__")  # msgspec lets a Struct define neither __init__ nor __new__

    def nesting(self) -> Nesting:
        config = self.cls.__struct_config__
        return Nesting(config.tag, config.tag_field, config.array_like, config.omit_defaults and not config.array_like)

    def restore(self, row: Sequence[Any]) -> Any:
        if not self.has_code:
            return self.cls(*row) if self._is_positional else self.make(row)
        made, assign = _struct_allocator()(self.cls, 0), msgspec.structs.force_setattr
        for attribute, value in zip(self._attributes, row):
            assign(made, attribute, value)
        return made


@cache
def _struct_allocator() -> Callable[[type, int], Any]:
    """CPython's own allocator. A Struct refuses `object.__new__`, and each of its constructors calls __post_init__."""
    import ctypes

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)
    return signature(("PyType_GenericAlloc", ctypes.pythonapi))


_CACHED_HASH = "_attrs_cached_hash"


class AttrsAdapter(Adapter):
    def __init__(self, cls: Any, fields: Sequence[Field]) -> None:
        super().__init__(cls, fields)
        self._caches_hash = _CACHED_HASH in getattr(getattr(cls.__hash__, "__code__", None), "co_names", ())
        self._restorable.add(_CACHED_HASH)
        # With slots, attrs keeps a cached property in a slot that its __getattr__ fills.
        kept = (getattr(vars(base).get("__getattr__"), "__defaults__", None) or () for base in cls.__mro__)
        cached = [name for defaults in kept for each in defaults if isinstance(each, dict) for name in each]
        self._other_slots.difference_update(cached, [_CACHED_HASH])

    @staticmethod
    def recognises(cls: type) -> bool:
        return hasattr(cls, "__attrs_attrs__")

    @staticmethod
    def _declared_fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
        absent = sys.modules["attr"].NOTHING  # attrs is no dependency, but whoever made the class has imported it
        for field in cls.__attrs_attrs__:
            default = getattr(field.default, "factory", None) or _default(field.default, absent, absent)
            parameter = field.alias if field.init else None
            takes_self = getattr(field.default, "takes_self", False)
            yield Field(
                field.name,
                field.name,
                hints.get(field.name, field.type or Any),
                None if takes_self else default,
                parameter,
                aliases=(field.alias,) if field.alias != field.name else (),
                fills_itself=takes_self,
            )

    def _runs_own_code(self) -> bool:
        return True  # its __init__ may call converters and validators

    @property
    def has_class_hook(self) -> bool:
        sees_others = any(getattr(field.converter, "takes_self", False) for field in self.cls.__attrs_attrs__)
        return sees_others or hasattr(self.cls, "__attrs_post_init__") or hasattr(self.cls, "__attrs_init__")

    def converter(self, attribute: str) -> Callable[[Any], Any] | None:
        own = getattr(self.cls.__attrs_attrs__, attribute).converter
        return cast("Callable[[Any], Any] | None", getattr(own, "converter", own))

    def restore(self, row: Sequence[Any]) -> Any:
        made = super().restore(row)
        if self._caches_hash:
            object.__setattr__(made, _CACHED_HASH, None)
        return made


class PydanticDataclassAdapter(Adapter):
    validation: models.Validation

    def __init__(self, cls: Any, fields: Sequence[Field]) -> None:
        super().__init__(cls, fields)
        self.validation = models.Validation(cls)
        self._is_positional = False

    @staticmethod
    def recognises(cls: type) -> bool:
        return models.is_pydantic_dataclass(cls)

    @classmethod
    def read_fields(cls, annotation: Any) -> list[Field]:
        # Pydantic has resolved the annotations, but not the arguments of a generic dataclass.
        origin = typing.get_origin(annotation)
        return list(cls._declared_fields(origin or annotation, hints_of(annotation) if origin else {}))

    @staticmethod
    def _declared_fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
        paths = models.Validation(cls).paths
        for name, info in models.field_infos(cls).items():
            if not info.init_var:
                yield Field(
                    name,
                    name,
                    hints.get(name) or models.annotation_of(info),
                    models.default_of(info),
                    None if info.init is False else name,
                    aliases=tuple(path[0] for path in paths[name] if len(path) == 1 and path[0] != name),
                    fills_itself=not info.is_required(),
                )

    def _runs_own_code(self) -> bool:
        return True

    def converter(self, attribute: str) -> Callable[[Any], Any]:
        return self.validation.of_field(attribute)

    @property
    def has_class_hook(self) -> bool:
        return models.has_class_hook(self.cls)

    def make(self, row: Sequence[Any]) -> Any:
        """Raises Refused, which names the field."""
        given = {name: value for name, value in zip(self._attributes, row) if value is not ABSENT}
        return self.validation.validated(self.validation.by_alias(given))


class ModelAdapter(PydanticDataclassAdapter):
    """A BaseModel. `restore` gives one whose fields are all set, with no extra ones and no private attributes."""

    def __init__(self, cls: Any, fields: Sequence[Field]) -> None:
        super().__init__(cls, fields)
        self._has_setters = False  # its values go straight into __dict__
        slots = vars(sys.modules["pydantic.main"].BaseModel)
        names = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
        self._setters = [slots[name].__set__ for name in names]
        self._all_set = set(self._attributes)

    @staticmethod
    def recognises(cls: type) -> bool:
        return models.is_model(cls)

    def hint(self, attribute: str) -> Any:
        """The annotation of what is no field, such as a private attribute. Any if there is none to be had."""
        for base in self.cls.__mro__:
            if attribute in (own := inspect.get_annotations(base)):
                return resolved(own[attribute], getattr(sys.modules.get(base.__module__), "__dict__", {}))
        return Any

    def column(self, attribute: str, instances: Sequence[Any]) -> list[Any]:
        return list(map(itemgetter(attribute), map(_dict_of, instances)))  # reading a deprecated field would warn

    def may_lose(self, instances: Sequence[Any]) -> bool:
        return bool(self._other_slots) or set(map(len, map(_dict_of, instances))) != {len(self.fields)}

    def has_only_fields(self, instances: Sequence[Any]) -> bool:
        """Whether `restore` alone brings each of them back."""
        return (
            all(map(self._all_set.__eq__, map(attrgetter("__pydantic_fields_set__"), instances)))
            and not any(map(attrgetter("__pydantic_extra__"), instances))
            and not any(map(attrgetter("__pydantic_private__"), instances))
        )

    def restore(self, row: Sequence[Any]) -> Any:
        made = object.__new__(self.cls)
        set_values, set_names, set_extra, set_private = self._setters
        set_values(made, dict(zip(self._attributes, row)))
        set_names(made, self._all_set.copy())
        set_extra(made, {} if self.validation.extra == "allow" else None)
        set_private(made, {} if self.cls.__private_attributes__ else None)
        return made

    def restore_all(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        if self.validation.extra == "allow" or self.cls.__private_attributes__:
            return list(map(self.restore, rows))
        values = list(map(dict, map(zip, repeat(self._attributes), rows)))
        made = list(map(object.__new__, repeat(self.cls, len(values))))
        parts = (values, map(set.copy, repeat(self._all_set)), repeat(None), repeat(None))
        for assign, part in zip(self._setters, parts):
            deque(map(assign, made, part), maxlen=0)  # a loop that runs no Python code
        return made


_dict_of = attrgetter("__dict__")
_ADAPTERS: tuple[type[Adapter], ...] = (
    StructAdapter,
    ModelAdapter,
    PydanticDataclassAdapter,
    DataclassAdapter,
    AttrsAdapter,
)


def find_adapter(cls: type) -> type[Adapter] | None:
    """The adapter for the type of a field, or None if that is no class with declared fields."""
    return next((adapter for adapter in _ADAPTERS if adapter.recognises(cls)), None)


def message_adapter(cls: object) -> type[Adapter]:
    """The adapter for a message class. Raises TopologyError for anything that cannot be one."""
    adapter = find_adapter(cls) if isinstance(cls, type) else None
    if adapter is None:
        raise TopologyError(
            f"{brief(cls)} is no dataclass, msgspec Struct, Pydantic 2 model or attrs class; "
            "put @dataclass below @app.message."
        )
    if isinstance(cls, type) and models.is_root_model(cls):
        raise TopologyError(f"{cls.__name__} is a RootModel, so no field holds its key; make it a field of a message.")
    return adapter
