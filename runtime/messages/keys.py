"""Normalises keys. Values that are equal must be one key, in memory, on disk and in the target.

So each part of a key is reduced to an int, float, str or bytes with one spelling: 1.0 and True become 1, and a decimal,
UUID or date becomes text.
"""

import datetime
import decimal
import enum
import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from restante.runtime.messages.frames import Key
from restante.runtime.messages.packing import pack, pack_plain_rows
from restante.runtime.messages.shapes.base import Misfit, base_value, shown
from restante.topology.errors import InvalidMessage

MAX_KEY_BYTES = 4096
_PLAIN = frozenset({int, str, bytes, type(None)})
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


def _normal(value: Any) -> Any:
    if isinstance(value, Decimal) and value.is_finite():
        least = value.normalize(_EXACT) if value else Decimal(0)
        return Decimal(format(least, "f")) if abs(least.adjusted()) < MAX_KEY_BYTES else least
    if isinstance(value, datetime.datetime | datetime.time):
        if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
            try:
                return value.astimezone(datetime.UTC)
            except OverflowError:
                raise ValueError(value) from None
        return value.replace(fold=0) if value.fold else value
    return value


def _converted(what: str, convert: Callable[[Any], Any], column: list[Any]) -> list[Any]:
    if _PLAIN.issuperset(map(type, column)):
        return column
    done: list[Any] = []
    try:
        done.extend(map(convert, column))
    except (ValueError, Misfit):
        text = f"{what} holds {shown(column[len(done)])}, which cannot be a key; give another."
        raise InvalidMessage(text, len(done)) from None
    return done


def normal_values(what: str, column: list[Any]) -> list[Any]:
    """The values of a key field in one spelling each: decimals without trailing zeros, and instants in UTC."""
    return _converted(what, _normal, column)


def check_spelling(what: str, kinds: Collection[Any], column: list[Any]) -> None:
    """Refuses a value that would make an ambiguous key in a field whose annotation allows `kinds`.

    A key holds a decimal or a date as text, so the annotation has to say what that text stands for. It must also be
    impossible to give an equal value that is held differently, as the int 1 is beside Decimal(1).
    """
    if _PLAIN.issuperset(map(type, column)):
        return
    has_numbers = not {int, float, bool}.isdisjoint(kinds)
    for position, value in enumerate(column):
        if Any in kinds and not isinstance(value, int | float | str | bytes | None):
            way_out = f"annotate the field as {type(value).__name__}"
        elif has_numbers and isinstance(value, Decimal):
            way_out = "annotate the field as Decimal alone, or give an int"
        elif isinstance(value, datetime.time) and value.utcoffset():
            way_out = "give the time in UTC, or with no zone"
        else:
            continue
        raise InvalidMessage(f"{what} holds {shown(value)}, which cannot be a key there; {way_out}.", position)


def _part(given: Any) -> Key:
    """One field's value as a key holds it. Raises ValueError if it cannot be part of a key."""
    if type(value := base_value(given)) in _PLAIN:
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
        parts.append(_converted(what, _part, column))
        if not optional and None in parts[-1]:
            raise InvalidMessage(f"{what} is None; give every message a key.", parts[-1].index(None))
    keys: list[Key] = parts[0] if len(parts) == 1 else list(zip(*parts))
    if optional and len(parts) > 1 and any(None in part for part in parts):
        keys = [None if None in key else key for key in keys]
    # Most batches are plainly within the limit, even at four bytes a character. The others are measured key by key.
    with suppress(ValueError, OverflowError):
        pack_plain_rows(parts)  # it raises for half a surrogate pair, and for a number that may be very long
        if 4 * sum(map(_longest, parts)) <= MAX_KEY_BYTES - 64:
            return keys
    for position, key in enumerate(keys):
        try:
            size = len(pack(key)) - 3
        except ValueError as error:
            raise InvalidMessage(f"{what} is {shown(key)}: {error}. Give another.", position) from None
        if size > MAX_KEY_BYTES:
            raise InvalidMessage(f"{what} has {size:,} bytes, and the limit is 4 KiB; use a shorter key.", position)
    return keys


def _longest(part: list[Key]) -> int:
    try:
        return max(map(len, part), default=0)
    except TypeError:
        return max((len(value) for value in part if type(value) in (str, bytes)), default=9)


def digest(values: Sequence[Any]) -> str:
    """The key of a row in a keyless table: a hash of all its values."""
    return hashlib.blake2b(repr(tuple(values)).encode(errors="surrogatepass"), digest_size=16).hexdigest()
