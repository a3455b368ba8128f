"""Message classes: their fields, their key and the parents they refer to."""

import dataclasses
import enum
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import msgspec

from restante.topology.errors import TopologyError, brief, choices

Names = str | tuple[str, ...]
MAX_NAME_BYTES = 150  # three names share one LMDB key of 511 bytes


class Ref(NamedTuple):
    """One object: a message class, or its name, and a key."""

    cls: type | str
    key: Any


class Deletion(NamedTuple):
    """The delete of one object, where messages are expected: in what a feed yields."""

    cls: type | str
    key: Any


class _Deleted(enum.Enum):
    DELETED = "DELETED"


DELETED = _Deleted.DELETED
"""What a former returns for a key whose object no longer exists."""

Parents = Mapping[Any, type | str] | Callable[[Any], Iterable[Ref]]


@dataclass(frozen=True)
class Field:
    attribute: str
    name: str  # in frames, files and tables; a Struct may rename its attributes
    annotation: Any
    default: Callable[[], Any] | None
    in_init: bool = True

    @cached_property
    def kinds(self) -> tuple[Any, ...]:
        """The alternatives of the annotation other than None."""
        return _alternatives(self.annotation)

    @cached_property
    def is_collection(self) -> bool:
        return any((typing.get_origin(kind) or kind) in _COLLECTIONS for kind in self.kinds)

    @property
    def item_kinds(self) -> tuple[Any, ...]:
        """What the field holds, or for a collection what each item holds."""
        if not self.is_collection:
            return self.kinds
        return _alternatives(next(iter(typing.get_args(self.kinds[0])), Any))


_COLLECTIONS = (list, set, frozenset, tuple, typing.get_origin(typing.Sequence))


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(kind for argument in arguments for kind in _alternatives(argument))
    if origin is typing.Literal:
        return tuple({type(value) for value in arguments if value is not None})
    if isinstance(annotation, typing.NewType):
        return _alternatives(annotation.__supertype__)
    return () if annotation is types.NoneType else (annotation,)


@dataclass(frozen=True)
class Link:
    """Fields that together hold the key of a parent, or one field that holds a list of such keys."""

    fields: tuple[str, ...]
    parent: type | str


@dataclass(eq=False)
class MessageClass:
    cls: type
    name: str
    key: tuple[str, ...]
    links: tuple[Link, ...]
    find_parents: Callable[[Any], Iterable[Ref]] | None
    priority: int
    latest_wins: bool
    once: bool
    scope: str | None
    revision: int
    upgrades: dict[int, Callable[[dict[str, Any]], dict[str, Any]]]  # by the revision that each one reads

    @cached_property
    def fields(self) -> dict[str, Field]:
        """By attribute. Read late, so that annotations may name classes that are defined further down."""
        try:
            return {field.attribute: field for field in read_fields(self.cls)}
        except NameError as error:
            raise TopologyError(f"An annotation of {self.name} cannot be resolved: {error}. Import it.") from None

    def field(self, attribute: str, role: str) -> Field:
        if attribute not in self.fields:
            raise TopologyError(
                f"{role} names the field {attribute!r}, which {self.name} lacks. {choices(attribute, self.fields)}"
            )
        return self.fields[attribute]


@cache
def read_fields(cls: type) -> list[Field]:
    return list(_fields_of(cls))


def _fields_of(cls: type) -> Iterable[Field]:
    def maker(value: Any, factory: Any, absent: Any) -> Callable[[], Any] | None:
        return (lambda: value) if value is not absent else None if factory is absent else factory

    if issubclass(cls, msgspec.Struct):
        for each in msgspec.structs.fields(cls):
            default = maker(each.default, each.default_factory, msgspec.NODEFAULT)
            yield Field(each.name, each.encode_name, each.type, default)
    else:
        hints = typing.get_type_hints(cls, include_extras=True)
        for one in dataclasses.fields(cls):  # type: ignore[arg-type]
            default = maker(one.default, one.default_factory, dataclasses.MISSING)
            yield Field(one.name, one.name, hints[one.name], default, one.init)


def checked_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise TopologyError(f"The name of {what} is {brief(name)}; give printable text of 1 to {MAX_NAME_BYTES} bytes.")
    return name


def field_names(what: str, names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, tuple | list) else (names,)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TopologyError(f"{what} is {brief(names)}; give a field's name, or a tuple of them.")
    return listed
