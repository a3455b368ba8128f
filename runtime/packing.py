"""msgpack in two flavours: users' values, which stay exact, and Restante's own records, which carry a checksum."""

import datetime
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any
from uuid import UUID
from zlib import crc32

import msgpack
import msgspec

from restante.topology.errors import DamagedRecord

Buffer = bytes | memoryview
_encode = msgspec.msgpack.encode

# The position is the msgpack extension code, so it is part of the stored format. datetime must precede date.
_EXTENSIONS: list[tuple[type, Callable[[Any], str], Callable[[str], Any]]] = [
    (Decimal, str, Decimal),
    (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    (UUID, str, UUID),
    (
        datetime.timedelta,
        lambda span: str(span // datetime.timedelta.resolution),
        lambda text: int(text) * datetime.timedelta.resolution,
    ),
    (int, hex, lambda text: int(text, 16)),  # only those beyond 64 bits get here
]
EXTENDED_TYPES = tuple(kind for kind, _, _ in _EXTENSIONS if kind is not int)


def _extend(value: object) -> Any:
    for code, (kind, write, _) in enumerate(_EXTENSIONS):
        if isinstance(value, kind):
            return tuple.__new__(msgpack.ExtType, (code, write(value).encode()))  # skips ExtType's slow checks
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _restore(code: int, data: bytes) -> Any:
    return _EXTENSIONS[code][2](data.decode())


def packer() -> Callable[[Any], bytes]:
    """A function that packs one value after another, for one thread."""
    return msgpack.Packer(default=_extend, buf_size=1024).pack  # type: ignore[no-any-return]


def pack(value: Any) -> bytes:
    return packer()(value)


def pack_plain(value: Any) -> bytes:
    """The same bytes as `pack` in a third of the time, for what holds no dates, decimals or UUIDs."""
    try:
        return _encode(value)
    except OverflowError:  # an integer beyond 64 bits
        return pack(value)


def unpack(data: Buffer) -> Any:
    """Arrays come back as tuples, so that keys and records are hashable and never changed in place."""
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, ext_hook=_restore)


def unpack_values(data: Buffer) -> Any:
    """Arrays come back as lists, as users expect."""
    return msgpack.unpackb(data, strict_map_key=False, ext_hook=_restore)


def unpack_rows(payloads: Iterable[Buffer], count: int) -> list[Any]:
    """Many packed values in one call, as the items of one array."""
    return unpack_values(b"".join([b"\xdd" + count.to_bytes(4), *payloads]))  # type: ignore[no-any-return]


def seal(data: bytes) -> bytes:
    return crc32(data).to_bytes(4) + data


def unseal(sealed: Buffer, where: str) -> Buffer:
    data = sealed[4:]
    if crc32(data) != int.from_bytes(sealed[:4]) or not data:
        raise DamagedRecord(f"A record in {where} is damaged; restore the data folder from a backup.")
    return data
