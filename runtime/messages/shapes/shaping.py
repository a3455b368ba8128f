"""Finds the shape of an annotation."""

import collections.abc as abc
import enum
import typing
from collections.abc import Sequence
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec

from restante.runtime.messages.shapes.base import SCALARS, Shape
from restante.runtime.messages.shapes.containers import AnyShape, CollectionShape, DictShape, TupleShape
from restante.runtime.messages.shapes.models import Model, Root, Validated
from restante.runtime.messages.shapes.records import NamedFields, Record, TypedDictShape
from restante.runtime.messages.shapes.scalars import (
    SCALAR_SHAPES,
    Constrained,
    Derived,
    EnumShape,
    LiteralShape,
    Unsupported,
)
from restante.runtime.messages.shapes.unions import Nullable, UnionShape
from restante.runtime.messages.shapes.variants import Variants
from restante.runtime.messages.shapes.wrapped import EnumValue, MemberLiteral, SecretShape, Textual
from restante.topology.adapters import Adapter, ModelAdapter, find_adapter, message_adapter
from restante.topology.annotations import (
    DERIVABLE,
    hints_of,
    is_secret,
    literal_values,
    options,
    secret_type,
    text_parser,
)
from restante.topology.classes import MessageClass
from restante.topology.models import is_root_model

ANYTHING = AnyShape()
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
_ARRAY_KINDS: dict[Any, tuple[type, ...]] = {
    list: (list,),
    tuple: (tuple,),
    set: (set, frozenset),
    frozenset: (frozenset, set),
    abc.MutableSequence: (list,),
    abc.Sequence: (list, tuple),
    abc.Collection: (list, tuple, set, frozenset),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set, frozenset),
}


def message_shape(declared: MessageClass) -> Record:
    adapter = message_adapter(declared.cls)(declared.cls, list(declared.fields.values()))
    record = _record(adapter, is_message=True)
    _Shaper().complete(record)
    return record


def _record(adapter: Adapter, *, is_message: bool = False) -> Record:
    kind = Model if isinstance(adapter, ModelAdapter) else Validated if adapter.validation else Record
    return kind(adapter, is_message=is_message)


class _Recursive(Shape):
    """Stands for a recursive annotation inside its own definition, where its shape is not finished yet."""

    name = "alias"
    forms = ANYTHING.forms
    shape: Shape

    def store(self, value: Any, depth: int) -> Any:
        return self.shape.store(value, depth)

    def read(self, value: Any, how: Any) -> Any:
        return self.shape.read(value, how)

    def offer(self, value: Any, how: Any) -> Any:
        return self.shape.offer(value, how)


class _Shaper:
    """Remembers the shapes that it has begun, so that recursive annotations end."""

    def __init__(self) -> None:
        self._classes: dict[Any, Shape] = {}
        self._open: list[tuple[Any, _Recursive]] = []  # those being worked on; not all can be hashed
        self._uses_enum_values = False  # as the Pydantic class does whose fields are being worked on

    def complete(self, record: Record) -> None:
        """Gives a record the shapes of its fields."""
        outer = self._uses_enum_values
        if validation := record.adapter.validation:
            self._uses_enum_values = validation.uses_enum_values
        record.shapes = {field.name: self.shape(field.annotation) for field in record.fields}
        if isinstance(record, Model):
            self._uses_enum_values = False
            record.private = {name: self.shape(record.adapter.hint(name)) for name in record.cls.__private_attributes__}
            declared = get_args(record.adapter.hint("__pydantic_extra__"))
            record.extra = self.shape(declared[1] if declared[:1] == (str,) else Any)
        self._uses_enum_values = outer

    def shape(self, annotation: Any) -> Shape:
        if isinstance(annotation, type) and annotation in self._classes:
            return self._classes[annotation]
        for outer, recursive in self._open:
            if outer == annotation:
                return recursive
        self._open.append((annotation, recursive := _Recursive()))
        listed = [option for option in options(annotation) if option is not msgspec.UnsetType]
        shapes = [self._option(option) for option in listed if option is not NoneType] or [SCALAR_SHAPES[NoneType]]
        shape = ANYTHING if ANYTHING in shapes else shapes[0] if len(shapes) == 1 else _union(shapes)
        recursive.shape = Nullable(shape) if NoneType in listed and NoneType not in shape.as_is else shape
        self._open.pop()
        return recursive.shape

    def _option(self, annotation: Any) -> Shape:
        cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if cls is Annotated:
            shape = self.shape(arguments[0])
            for note in arguments[1:]:
                if isinstance(note, msgspec.Meta) and any(getattr(note, limit) is not None for limit in _LIMITS):
                    shape = Constrained(shape, note)
            return shape
        if cls is Any or cls is object:
            return ANYTHING
        if cls is typing.Literal and SCALARS.issuperset(map(type, arguments)):
            return LiteralShape(arguments)
        if cls is typing.Literal and all(isinstance(each, enum.Enum) for each in arguments):
            values = literal_values(annotation)
            if {str, int}.issuperset(map(type, values)) and len(set(values)) == len(values):
                return (
                    LiteralShape(values)
                    if self._uses_enum_values and values == [*arguments]
                    else MemberLiteral(arguments)
                )
        if not isinstance(cls, type):
            return Unsupported(str(annotation))
        if is_secret(cls):
            return SecretShape(cls, self.shape(secret_type(annotation)))
        if parse := text_parser(cls):
            return Textual(cls.__name__, parse)
        if self._uses_enum_values and isinstance(cls, enum.EnumType) and isinstance(_single(cls), EnumShape):
            return EnumValue(typing.cast(Any, cls))
        if cls is tuple and hasattr(annotation, "__args__") and ... not in arguments:
            row = TupleShape(tuple)
            row.item_shapes = list(map(self.shape, arguments))
            return row
        if cls in _ARRAY_KINDS:
            return CollectionShape(cls.__name__, _ARRAY_KINDS[cls], self.shape(arguments[0] if arguments else Any))
        if cls in (dict, abc.Mapping, abc.MutableMapping):
            return DictShape(*map(self.shape, arguments or (Any, Any)))
        return self._with_fields(annotation, cls) or _single(cls)

    def _with_fields(self, annotation: Any, cls: Any) -> Shape | None:
        """The shape of a class with an adapter, a TypedDict or a NamedTuple. None for any other class."""
        if annotation in self._classes:
            return self._classes[annotation]
        shape: TupleShape | NamedFields
        if is_root_model(cls):
            record = _record(ModelAdapter(cls, ModelAdapter.read_fields(cls)))
            root = self._classes[annotation] = Root(record.adapter)
            self.complete(record)
            root.inner, root.forms = record.shapes["root"], record.shapes["root"].forms
        elif (adapter := find_adapter(cls)) and not issubclass(cls, enum.Enum):
            record = self._classes[annotation] = _record(adapter(cls, adapter.read_fields(annotation)))
            self.complete(record)
        elif issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
            hints = hints_of(annotation)
            shape = self._classes[annotation] = TypedDictShape(cls.__name__, _required(cls, hints))
            shape.shapes = {name: self.shape(hint) for name, hint in hints.items()}
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            shape = self._classes[annotation] = TupleShape(cls)
            shape.item_shapes = [self.shape(hints_of(annotation).get(name, Any)) for name in cls._fields]
        return self._classes.get(annotation)


def _required(cls: Any, hints: dict[str, Any]) -> frozenset[str]:
    """The required keys. `__required_keys__` overlooks Required and NotRequired in annotations that are strings."""
    marks = {name: get_origin(hint) for name, hint in hints.items()}
    required = {name for name, mark in marks.items() if mark is typing.Required or name in cls.__required_keys__}
    return frozenset(name for name in required if marks[name] is not typing.NotRequired)


def _single(cls: type) -> Shape:
    if cls in SCALAR_SHAPES:
        return SCALAR_SHAPES[cls]
    if issubclass(cls, enum.Enum):
        member = EnumShape(cls)
        return (
            member if member.forms <= {str, int, NoneType} else Unsupported(cls.__name__, "needs text or whole values")
        )
    base = cls if cls in (bytearray, memoryview) else next((each for each in DERIVABLE if issubclass(cls, each)), None)
    return Derived(cls, base) if base else Unsupported(cls.__name__)


def _union(shapes: Sequence[Shape]) -> Shape:
    """A union without the options that could not be told from another once they are stored."""

    def clashes(one: Shape, other: Shape) -> bool:
        if isinstance(one, Record) and isinstance(other, Record) and None not in (one.tag, other.tag):
            return bool(one.tag == other.tag)
        return bool(one.forms & other.forms) and not one.is_plain

    shapes = list(
        dict.fromkeys(each for one in shapes for each in (one.records if isinstance(one, Variants) else [one]))
    )
    untagged = [one for one in shapes if isinstance(one, Record) and one.tag is None and dict in one.forms]
    if len(untagged) > 1 and (variants := Variants.of(untagged)):
        if not (shapes := [one for one in shapes if one not in untagged]):
            return variants
        shapes.append(variants)
    unusable = [one for one in shapes if any(clashes(one, other) for other in shapes if other is not one)]
    return UnionShape([shape for shape in shapes if shape not in unusable], unusable)
