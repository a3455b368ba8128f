"""Keys. Values that are equal must be one key, in memory, on disk and in the target."""

import datetime
import decimal
import enum
import hashlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

from restante.runtime.frames import Key
from restante.runtime.packing import pack
from restante.topology.errors import InvalidMessage, brief

MAX_KEY_BYTES = 4096
_PLAIN = frozenset({int, str, bytes, type(None)})
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


def _normal(value: Any) -> Any:
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < MAX_KEY_BYTES:
        return Decimal(format(value.normalize(_EXACT), "f")) if value else Decimal(0)
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        return value.astimezone(datetime.UTC)
    return value


def normal_values(column: list[Any]) -> list[Any]:
    """The values of a key field in one spelling each: decimals without trailing zeros, and instants in UTC."""
    return column if set(map(type, column)) <= _PLAIN else list(map(_normal, column))


def _part(value: Any) -> Key:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, enum.Enum):
        return _part(value.value)
    if isinstance(value, Decimal):
        return str(_normal(value))
    if isinstance(value, datetime.date | datetime.time):
        return _normal(value).isoformat()
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, float) and value == value:
        return value
    raise ValueError(value)


def keys_of(what: str, columns: Sequence[list[Any]], *, optional: bool = False) -> list[Key]:
    """A key for each row of the columns. In an `optional` key, which is a reference, a None part refers to nothing."""
    parts = []
    for column in columns:
        try:
            parts.append(column if set(map(type, column)) <= _PLAIN else list(map(_part, column)))
        except ValueError as error:
            bad = error.args[0]
            position = next(at for at, value in enumerate(column) if value is bad)
            raise InvalidMessage(f"{what} holds {brief(bad)}, which cannot be a key; give another.", position) from None
        if not optional and None in column:
            raise InvalidMessage(f"{what} is None; give every message a key.", column.index(None))
    keys: list[Key] = parts[0] if len(parts) == 1 else list(zip(*parts))
    if optional and len(parts) > 1 and any(None in part for part in parts):
        keys = [None if None in key else key for key in keys]
    if 4 * sum(map(_longest, parts)) > MAX_KEY_BYTES - 64:  # only then is it worth measuring each
        for position, key in enumerate(keys):
            if (size := len(pack(key)) - 3) > MAX_KEY_BYTES:
                raise InvalidMessage(f"{what} has {size:,} bytes, and the limit is 4 KiB; use a shorter key.", position)
    return keys


def _longest(part: list[Key]) -> int:
    try:
        return max(map(len, part), default=0)
    except TypeError:
        return max((len(value) for value in part if type(value) in (str, bytes)), default=9)


def digest(values: Sequence[Any]) -> str:
    """The key of a row in a table that has none."""
    return hashlib.blake2b(repr(tuple(values)).encode(errors="surrogatepass"), digest_size=16).hexdigest()
