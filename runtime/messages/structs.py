"""Typed records that are stored as plain msgpack."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

if TYPE_CHECKING:
    from dataclasses import replace as replace  # mypy checks the fields that are given to this one, also for a Struct

    Opaque = object
else:
    from msgspec.structs import replace as replace

    Opaque = Any  # a stored value that `reader` passes on as it is

T = TypeVar("T")


class Record(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Stored as an array of its fields, so their order is part of the format. A new field goes last, with a default."""


def reader(kind: type[T]) -> Callable[[object], T]:
    """A function that makes a `kind` of what `unpack` gave, and raises ValueError if that has another shape.

    A class that msgspec does not know, such as ObjectId, is called with the stored value.
    """
    # msgspec analyses a Struct's types once, and any other type at each call.
    box = msgspec.defstruct("Box", [("value", kind)], array_like=True)
    unbox: Callable[[object], T] = operator.attrgetter("value")
    return lambda stored: unbox(msgspec.convert((stored,), box, dec_hook=operator.call))
