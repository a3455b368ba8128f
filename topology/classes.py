"""Message classes: their fields, their key and the parents they refer to."""

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from restante.topology.adapters import Field, message_adapter
from restante.topology.errors import TopologyError, brief, choices
from restante.topology.versioning import Scale, scale_of

Names = str | tuple[str, ...]
MAX_NAME_BYTES = 150  # three names share one LMDB key of 511 bytes


class Ref(NamedTuple):
    """One object: a message class, or its name, and a key."""

    cls: type | str
    key: Any


class Deletion(NamedTuple):
    """Asks for the delete of one object. A feed yields it among its messages."""

    cls: type | str
    key: Any
    version: Any = None  # for a class with `version=`, which needs it


class _Deleted(enum.Enum):
    DELETED = "DELETED"


DELETED = _Deleted.DELETED
"""What a former returns for a key whose object no longer exists."""

Parents = Mapping[Any, type | str] | Callable[[Any], Iterable[Ref]]


@dataclass(frozen=True)
class Link:
    """Fields that together hold the key of a parent, or one field that holds a list of such keys."""

    fields: tuple[str, ...]
    parent: type | str


@dataclass(eq=False)
class MessageClass:
    """What `Topology.message` was told about a class."""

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
    is_row: bool = False  # generated for a database's table, so the columns have the types and the fields do not
    version: str | None = None  # the field that orders an object's messages

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields by attribute. They are read on first use, so an annotation may name a class defined later."""
        try:
            return {field.attribute: field for field in message_adapter(self.cls).read_fields(self.cls)}
        except NameError as error:
            raise TopologyError(f"An annotation of {self.name} cannot be resolved: {error}. Import it.") from None

    @cached_property
    def scale(self) -> Scale | None:
        if self.version is None:
            return None
        return scale_of(self.name, self.field(self.version, f"version= of {self.name}"))

    def field(self, attribute: str, role: str) -> Field:
        if attribute not in self.fields:
            raise TopologyError(
                f"{role} names the field {attribute!r}, which {self.name} lacks. {choices(attribute, self.fields)}"
            )
        return self.fields[attribute]


def checked_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise TopologyError(f"The name of {what} is {brief(name)}; give printable text of 1 to {MAX_NAME_BYTES} bytes.")
    return name


def field_names(what: str, names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, tuple | list) else (names,)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TopologyError(f"{what} is {brief(names)}; give a field's name, or a tuple of them.")
    return listed
