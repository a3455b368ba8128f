"""One JSON or msgpack text as plain data. What parsers settle in silence, like a repeated field, is refused."""

import io
import json
import re
from contextlib import suppress
from decimal import InvalidOperation
from itertools import islice
from typing import Any, NamedTuple

import msgpack

from restante.runtime.messages.packing import MAX_NESTING
from restante.runtime.messages.shapes.base import Misfit, Numeral, TooDeep, WrongField, each
from restante.topology.errors import InvalidMessage, MessageTooLarge

MAX_VALUES = 1_000_000  # in one text: parsed, each may take a hundred times its bytes
STRING = rb'"(?:[^"\\\n]++|\\.?)*+"?'  # one that is not closed ends with its line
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
    pairs: list[tuple[Any, Any]]


class _Flaw(NamedTuple):
    """Stands for a value until its place is known."""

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


def parse_msgpack(data: bytes, owner: str = "The message") -> Any:
    room = MAX_VALUES

    def counted(items: list[Any]) -> list[Any]:
        nonlocal room
        if (room := room - len(items)) < 0:
            raise MessageTooLarge(_TOO_MANY)
        return items

    try:
        msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0).skip()  # a false length must not reserve memory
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
    kind = type(value)
    if kind is _Flaw:
        raise Misfit(*value)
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
