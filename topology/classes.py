"""Message classes: their fields, their key and the parents they refer to."""

import dataclasses
import enum
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from restante.topology.annotations import alternatives, hints_of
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
    parameter: str | None  # of the class's __init__, if that takes the field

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


_COLLECTIONS = (list, set, frozenset, tuple, typing.get_origin(typing.Sequence))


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
    is_row: bool = False  # made for a database's table, whose columns have types where its fields have none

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


def has_fields(cls: type) -> bool:
    """Whether `read_fields` knows this kind of class."""
    return dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct) or hasattr(cls, "__attrs_attrs__")


def read_fields(annotation: Any) -> Iterator[Field]:
    """The fields of a class, or of `Class[arguments]`."""

    def maker(value: Any, factory: Any, absent: Any) -> Callable[[], Any] | None:
        return (lambda: value) if value is not absent else None if factory is absent else factory

    cls, hints = typing.get_origin(annotation) or annotation, hints_of(annotation)
    if issubclass(cls, msgspec.Struct):
        for each in msgspec.structs.fields(cls):
            default = maker(each.default, each.default_factory, msgspec.NODEFAULT)
            yield Field(each.name, each.encode_name, hints[each.name], default, each.name)
    elif dataclasses.is_dataclass(cls):
        for one in dataclasses.fields(cls):
            default = maker(one.default, one.default_factory, dataclasses.MISSING)
            yield Field(one.name, one.name, hints[one.name], default, one.name if one.init else None)
    else:
        absent = sys.modules["attr"].NOTHING
        for own in cls.__attrs_attrs__:
            default = getattr(own.default, "factory", None) or maker(own.default, absent, absent)
            yield Field(own.name, own.name, hints.get(own.name, Any), default, own.alias if own.init else None)


def checked_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise TopologyError(f"The name of {what} is {brief(name)}; give printable text of 1 to {MAX_NAME_BYTES} bytes.")
    return name


def field_names(what: str, names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, tuple | list) else (names,)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TopologyError(f"{what} is {brief(names)}; give a field's name, or a tuple of them.")
    return listed
