"""Parses one JSON or msgpack text from outside Restante into plain data.

Such a text is not trusted. Its size and depth are bounded, and what parsers usually settle in silence, such as a
repeated field, is refused. Every reader of such msgpack is configured here; `packing` reads only Restante's own bytes.
"""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import InvalidOperation
from itertools import islice
from typing import Any, NamedTuple

import msgpack
import msgspec

from restante.runtime.messages.packing import MAX_NESTING
from restante.runtime.messages.shapes.base import Misfit, Numeral, TooDeep, WrongField, each
from restante.topology.errors import InvalidMessage, MessageTooLarge

MAX_VALUES = 1_000_000  # in one text; a parsed value may take a hundred times the memory of its bytes
STRING = rb'"(?:[^"\\\n]++|\\.?)*+"?'  # a JSON string; one that is not closed ends with its line
_NEXT_VALUE = re.compile(rb'(?:[^",\[{]++|' + STRING + rb")*+[,\[{]?")
_TOO_MANY = f"The message has more than {MAX_VALUES:,} values; split it, or send a link to large content."
_TOO_DEEP = f"The message is nested more than {MAX_NESTING} levels deep; flatten it."


class InvalidField(InvalidMessage):
    """`field` is the field of the message that is wrong, or that holds what is."""

    def __init__(self, text: str, position: int = 0, field: str | None = None) -> None:
        super().__init__(text, position)
        self.field = field


class Malformed(InvalidMessage):
    """The text is not JSON or msgpack at all. `line` counts from 1."""

    def __init__(self, text: str, line: int = 1) -> None:
        super().__init__(text)
        self.line = line


def refusal(owner: str, misfit: Misfit) -> InvalidField:
    return InvalidField(misfit.text(owner), misfit.position, misfit.field)


class _Members(NamedTuple):
    """An object or map as it was written. A dict would hide a repeated name."""

    pairs: list[tuple[Any, Any]]


class _Flaw(NamedTuple):
    """Stands for a wrong value. The parser cannot tell which field it is in, so `_plain` raises the error."""

    value: Any
    reason: str


def _number(text: str) -> Any:
    if text.lstrip("-").isdigit():
        with suppress(ValueError):  # Python reads no integer of thousands of digits
            return int(text)
    try:
        return Numeral(text)
    except InvalidOperation:
        return _Flaw(text, "that number is too large. Correct the value")


_decode_json = json.JSONDecoder(
    object_pairs_hook=_Members,
    parse_int=_number,
    parse_float=_number,
    parse_constant=lambda text: _Flaw(Numeral(text), "JSON has no such number. Write null, or correct the value"),
).decode


def parse_json(data: bytes, owner: str = "The message") -> Any:
    """Numbers with a fraction or an exponent become Numerals. Raises InvalidMessage."""
    if len(data) > MAX_VALUES and next(islice(_NEXT_VALUE.finditer(data), MAX_VALUES + 1, None), None):
        raise MessageTooLarge(_TOO_MANY)
    try:
        parsed = _decode_json(data.decode())
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except json.JSONDecodeError as error:
        near = f"before {error.doc[error.pos : error.pos + 20]!r}" if error.pos < len(error.doc) else "at its end"
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise Malformed(f"The message is not JSON ({reason}, {near}); correct it.", error.lineno) from None
    except RecursionError:
        raise InvalidMessage(_TOO_DEEP) from None
    return _checked(parsed, owner)


def not_utf8(error: UnicodeDecodeError) -> Malformed:
    before = error.object[max(0, error.start - 30) : error.start].decode(errors="ignore")
    text = f"The byte {error.object[error.start]:#04x} after {before!r} is not UTF-8; encode the text as UTF-8."
    return Malformed(text, error.object.count(b"\n", 0, error.start) + 1)


def _scanner(data: bytes) -> msgpack.Unpacker:
    """For skipping over values. It builds none, so a length that is a lie reserves no memory, and needs no limit."""
    return msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0)


def msgpack_item_offsets(body: bytes, most: int) -> Iterator[list[int]]:
    """For an array, the bounds of `most` items at a time: item n lies from offset n to n + 1. Raises Malformed."""
    scanner = _scanner(body)
    try:
        count = scanner.read_array_header()
        for done in range(0, count, most):
            start = scanner.tell()
            yield [start] + [scanner.skip() or scanner.tell() for _ in range(min(count - done, most))]
    except (ValueError, msgpack.UnpackException) as error:
        raise Malformed(f"The array of messages is cut short or broken ({type(error).__name__}).") from None
    if scanner.tell() < len(body):
        raise Malformed("The body must end with its one array of messages.")


def msgpack_decoder(struct: type[msgspec.Struct]) -> Callable[[bytes], Any]:
    """Quicker than `parse_msgpack`, but it keeps the last of a repeated field, which the caller has to rule out."""
    return msgspec.msgpack.Decoder(struct).decode


def rewritten_msgpack(texts: Iterable[bytes]) -> bytes:
    """The texts decoded, encoded again and joined. If that changes no byte, none of them repeats a field."""
    return b"".join(map(msgspec.msgpack.encode, map(msgspec.msgpack.decode, texts)))


def parse_msgpack(data: bytes, owner: str = "The message") -> Any:
    """Raises InvalidMessage."""
    room = MAX_VALUES

    def counted(items: list[Any]) -> list[Any]:
        nonlocal room
        if (room := room - len(items)) < 0:
            raise MessageTooLarge(_TOO_MANY)
        return items

    try:
        _scanner(data).skip()  # proves each length true before memory is reserved for it
        parsed = msgpack.unpackb(
            data,
            strict_map_key=False,
            list_hook=counted,
            object_pairs_hook=lambda pairs: _Members(counted(pairs)),
            ext_hook=lambda code, _: _Flaw(f"extension {code}", "Restante does not know that type. Send plain data"),
            max_array_len=MAX_VALUES,
            max_map_len=MAX_VALUES,
        )
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except msgpack.StackError:
        raise InvalidMessage(_TOO_DEEP) from None
    except (ValueError, msgpack.UnpackException) as error:
        raise Malformed(f"The message is not one msgpack value of a size that is allowed ({error!r:.80}).") from None
    return _checked(parsed, owner)


def _checked(parsed: Any, owner: str) -> Any:
    try:
        return _plain(parsed, 0)
    except Misfit as misfit:
        raise refusal(owner, misfit) from None


def _plain(value: Any, depth: int) -> Any:
    """Turns what the parser built into lists and dicts, and raises Misfit, with the path, for what is wrong."""
    kind = type(value)
    if kind is _Flaw:
        raise Misfit(value.value, value.reason)
    if kind is str and not value.isascii() and _SURROGATE.search(value):
        raise Misfit(value, "it has half of a surrogate pair, as when an emoji is cut in two. Correct the value")
    if kind is msgpack.Timestamp:
        return _instant(value)
    if kind is not list and kind is not _Members:
        return value
    if depth > MAX_NESTING:
        raise TooDeep
    if kind is list:
        try:
            return each(_plain, value, depth + 1)
        except Misfit as misfit:
            raise misfit.inside(misfit.position) from None
    members = {}
    for given, member in value.pairs:
        if isinstance(name := _plain(given, depth + 1), list | dict):
            raise Misfit(name, "a key must be a single value. Use a list of pairs")
        if name in members:
            raise WrongField(name, "The field {field} of {} is given twice; keep one.")
        try:
            members[name] = _plain(member, depth + 1)
        except Misfit as misfit:
            raise misfit.inside(name) from None
    return members


_SURROGATE = re.compile("[\ud800-\udfff]")


def _instant(stamp: Any) -> Any:
    if stamp.nanoseconds % 1000:
        raise Misfit(stamp, "a datetime holds six digits of a second. Send six")
    try:
        return stamp.to_datetime()
    except OverflowError:
        raise Misfit(stamp, "a datetime holds the years 1 to 9999. Correct the value") from None
