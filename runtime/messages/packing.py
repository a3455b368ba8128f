"""msgpack in two flavours: users' values, which stay exact, and Restante's own records, which carry a checksum.

Every encoder is configured here. `documents.py` reads the msgpack that other programs send.
"""

import datetime
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zlib import crc32
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgpack
import msgspec

from restante.runtime.messages.structs import Record
from restante.topology.errors import DamagedRecord

Buffer = bytes | memoryview


def _as_plain_text(value: object) -> str:
    """msgspec refuses a subclass of str, which is what SQLAlchemy gives as a table's name."""
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _for_sizing(value: Any) -> object:
    """A Pydantic model's `str` takes ten times as long as packing its fields."""
    extra = getattr(value, "__pydantic_extra__", False)
    if extra is False:
        return str(value)
    own, fields = value.__dict__, type(value).__pydantic_fields__  # a cached property is kept beside the fields
    return own if len(own) == len(fields) else {name: own[name] for name in own if name in fields}, extra


class Notes(NamedTuple):
    """What is stored of a Pydantic model beside its fields. For a message they follow its row, if there are any."""

    unset: Sequence[str] = ()  # the fields that took their default
    extra: dict[str, Any] | None = None
    private: dict[str, Any] | None = None
    variant: str = ""  # its class's name, in a union that has no tag


class Noted(dict[Any, Any]):
    """The stored fields of a Pydantic model that has notes."""

    def __init__(self, fields: Any, notes: Notes) -> None:
        super().__init__(fields)
        self.notes = notes


def named_row(names: Sequence[str], row: Sequence[Any]) -> dict[str, Any]:
    """The fields of a stored message by name, the extra ones included."""
    fields = dict(zip(names, row))
    if len(row) <= len(names):
        return fields
    notes = Notes(*row[len(names)])
    return Noted(fields | (notes.extra or {}), notes._replace(extra=None))


class Concealed:
    """A stored secret. Only its field's shape and a table get at the value."""

    MASK = "**********"

    def __init__(self, value: Any) -> None:
        self._value = value

    def get_secret_value(self) -> Any:
        return self._value

    def __repr__(self) -> str:
        return self.MASK


def masked(stored: Any) -> Any:
    """Stored values as they may be shown."""
    if isinstance(stored, dict):
        return {masked(key): masked(value) for key, value in stored.items()}
    if isinstance(stored, list | tuple | set | frozenset):
        return type(stored)(map(masked, stored))
    return Concealed.MASK if isinstance(stored, Concealed) else stored


_encode = msgspec.msgpack.Encoder(enc_hook=_as_plain_text).encode
_split_array = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
pack_roughly = msgspec.msgpack.Encoder(enc_hook=_for_sizing).encode
"""Packs almost anything, only to estimate its size or to notice a change. These bytes are never stored."""
MAX_NESTING = 100

# Extension codes are part of the stored format. The first are the positions in this list.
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
_LOCAL_TIMES: dict[int, Any] = {7: datetime.datetime, 8: datetime.time}  # with a fold, or a zone that has a name
_COLLECTIONS: dict[int, Any] = {9: tuple, 10: set, 11: frozenset}
_NOTED, _CONCEALED = 12, 13

EXTENDED_TYPES = tuple(kind for kind, _, _ in _EXTENSIONS if kind is not int)
_WRITERS = {kind: (code, write) for code, (kind, write, _) in enumerate(_EXTENSIONS)}
_READERS = {code: read for code, (_, _, read) in enumerate(_EXTENSIONS)}
_CODES = {kind: code for code, kind in (_LOCAL_TIMES | _COLLECTIONS).items()}


def _extend(value: Any) -> Any:
    try:
        code, write = _WRITERS[kind := type(value)]
    except KeyError:
        if isinstance(value, Concealed):
            return msgpack.ExtType(_CONCEALED, pack([value.get_secret_value()]))
        if isinstance(value, Record):
            return _as_builtins(value)
        if not (bases := [base for base in kind.__mro__ if base in _WRITERS]):
            raise TypeError(f"a {kind.__name__} cannot be stored") from None
        code, write = _WRITERS[kind := bases[0]]
    text = write(value)
    if kind in _CODES and (isinstance(zone := value.tzinfo, ZoneInfo) or value.fold):
        name = zone.key if isinstance(zone, ZoneInfo) else None
        code, text = _CODES[kind], f"{text} {value.fold} {name or ''}"
    return tuple.__new__(msgpack.ExtType, (code, text.encode()))  # skips ExtType's slow checks


def _as_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes, memoryview, *EXTENDED_TYPES), enc_hook=_as_plain_text)


def collection(kind: type, items: list[Any]) -> Any:
    """What to pack for a tuple, set or frozenset whose kind no annotation tells."""
    return msgpack.ExtType(_CODES[kind], pack(items))


def noted(fields: dict[Any, Any], notes: Notes) -> Any:
    """What to pack for a model inside a message. It is unpacked as Noted, or for a table as its fields alone."""
    return tuple.__new__(msgpack.ExtType, (_NOTED, pack([fields, notes])))


def _local_time(kind: Any, text: str) -> Any:
    stamp, fold, zone = text.split(" ", 2)
    fixed = kind.fromisoformat(stamp).replace(fold=int(fold))
    # Where this machine lacks the zone, or has other rules for it, the instant counts.
    with suppress(ZoneInfoNotFoundError):
        if zone and (zoned := fixed.replace(tzinfo=ZoneInfo(zone))).utcoffset() == fixed.utcoffset():
            return zoned
    return fixed


def _restorer(*, is_plain: bool, depth: int = 0, unpackb: Any = msgpack.unpackb) -> Callable[[int, bytes], Any]:
    def restore(code: int, data: bytes) -> Any:
        if code in _READERS:
            return _READERS[code](data.decode())
        if code in _LOCAL_TIMES:
            kind, text = _LOCAL_TIMES[code], data.decode()
            return kind.fromisoformat(text.partition(" ")[0]) if is_plain else _local_time(kind, text)
        if depth >= MAX_NESTING:  # each level takes 40 KB of the C stack
            raise ValueError("collections are nested too deeply")
        inner = _restorer(is_plain=is_plain, depth=depth + 1, unpackb=unpackb)
        items = unpackb(data, strict_map_key=False, ext_hook=inner)
        if code == _NOTED:
            return items[0] if is_plain else Noted(items[0], Notes(*items[1]))
        if code == _CONCEALED:
            return items[0] if is_plain else Concealed(items[0])
        kind = _COLLECTIONS[code]
        return items if is_plain else kind(items)

    return restore


_restore, _restore_plain = _restorer(is_plain=False), _restorer(is_plain=True)


def packer() -> Callable[[Any], bytes]:
    """A function that packs one value after another, for one thread."""
    pack_next: Callable[[Any], bytes] = msgpack.Packer(default=_extend, buf_size=1024).pack
    return pack_next


def pack(value: Any) -> bytes:
    return packer()(value)


def pack_plain(value: Any) -> bytes:
    """The same bytes as `pack` in a third of the time, for what holds no dates, decimals or UUIDs."""
    try:
        return _encode(value)
    except OverflowError:  # an integer beyond 64 bits
        return pack(value)


def pack_plain_rows(rows: Iterable[Any]) -> list[bytes]:
    """As `pack_plain` for each, but raises OverflowError for an integer beyond 64 bits."""
    return list(map(_encode, rows))


def unpack(data: Buffer) -> Any:
    """Arrays come back as tuples, so that keys and records are hashable and never changed in place."""
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, ext_hook=_restore)


def packed_items(data: Buffer) -> Iterator[Buffer]:
    """The items of an array, each still packed."""
    return map(memoryview, _split_array(data))


def unpack_values(data: Buffer) -> Any:
    """Arrays come back as lists, as users expect."""
    return msgpack.unpackb(data, strict_map_key=False, ext_hook=_restore)


def unpack_foreign(data: bytes, most: int) -> Any:
    """As `unpack_values`, for bytes that anyone may have written. Raises OverflowError past `most` values."""
    room = most

    def counted(items: Any) -> Any:
        nonlocal room
        if (room := room - len(items)) < 0:
            raise OverflowError(f"it has more than {most:,} values")
        return items

    def unpackb(data: bytes, **options: Any) -> Any:
        # Skipping proves each length true before memory is reserved for it.
        msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0).skip()
        return msgpack.unpackb(data, list_hook=counted, object_hook=counted, **options)

    return unpackb(data, strict_map_key=False, ext_hook=_restorer(is_plain=False, unpackb=unpackb))


def unpack_rows(payloads: Iterable[Buffer], count: int, *, is_plain: bool = False) -> list[Any]:
    """Many packed values in one call. Plain ones are for tables: every collection is a list, every zone an offset."""
    data = b"".join([b"\xdd" + count.to_bytes(4), *payloads])
    try:
        rows: list[Any] = msgpack.unpackb(data, strict_map_key=False, ext_hook=_restore_plain if is_plain else _restore)
    except (ValueError, TypeError, LookupError, ArithmeticError, OSError) as error:
        raise DamagedRecord(f"The stored message cannot be read ({error!r:.80}); publish it again.") from None
    return rows


def unpack_as(kind: Any, data: Buffer, what: str) -> Any:
    """A checksum shows only that these are the bytes that were written. This shows that they are what is expected."""
    try:
        return msgspec.convert(unpack(data), kind)
    except Exception:
        raise DamagedRecord(f"{what} is not in a form that Restante writes; restore it from a backup.") from None


def seal(data: bytes) -> bytes:
    return crc32(data).to_bytes(4) + data


def unseal(sealed: Buffer, where: str) -> Buffer:
    data = sealed[4:]
    if crc32(data) != int.from_bytes(sealed[:4]) or not data:
        raise DamagedRecord(f"A record in {where} is damaged; restore the data folder from a backup.")
    return data
