"""Makes messages from JSON or msgpack. Numbers stay exact, and a field that is unknown or repeated is an error.

There are two ways to read, and both must give the same message for a text. The fast path, `_quickly`, lets msgspec
decode many texts at once, and gives up at the least doubt. The slow path, `message`, takes one text, and says what is
wrong with it.
"""

import datetime
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from operator import attrgetter, itemgetter
from typing import Any
from uuid import UUID

import msgspec

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.documents import (
    MAX_VALUES,
    msgpack_decoder,
    parse_json,
    parse_msgpack,
    refusal,
    rewritten_msgpack,
)
from restante.runtime.messages.packing import MAX_NESTING, Noted, Notes
from restante.runtime.messages.shapes.base import STORED, Misfit, Numeral, ReadOptions, Shape, each, shown
from restante.runtime.messages.shapes.models import Model, Validated
from restante.runtime.messages.shapes.scalars import Scalar
from restante.runtime.messages.shapes.unions import Nullable
from restante.topology.adapters import ABSENT, Field
from restante.topology.errors import InvalidMessage

_READ_ALIKE = (bool, int, str, bytes, Decimal, UUID, datetime.date)  # msgspec reads these just as their shapes do
_encode_json = msgspec.json.Encoder(enc_hook=str).encode
_decode_json = msgspec.json.Decoder(float_hook=len).decode
_decode_object = msgspec.json.Decoder(dict[str, Any], float_hook=Numeral).decode


def _may_be_too_large(whole: bytes, texts: Sequence[Any]) -> bool:
    return len(whole) > MAX_VALUES and max(len(memoryview(text)) for text in texts) > MAX_VALUES


def _decoded_as(shape: Shape) -> Any:
    """The type that msgspec may decode a field as. Any leaves the work to the shape."""
    if isinstance(shape, Nullable):
        return Any if (inner := _decoded_as(shape.inner)) is Any else inner | None
    kind = shape.kind if isinstance(shape, Scalar) else Any
    return int | float if kind is float else kind if kind in _READ_ALIKE else Any


class JsonReader:
    """Reads the messages of one class."""

    def __init__(self, codec: Codec, *, ignore_unknown: bool = False, is_msgpack: bool = False) -> None:
        self._codec = codec
        self._record = record = codec.record
        self._is_msgpack = is_msgpack
        self._how = ReadOptions(has_text=True, has_base64=not is_msgpack, is_new=True, ignores_unknown=ignore_unknown)
        types = list(map(_decoded_as, record.shapes.values()))
        self._is_decoded = [kind not in (Any, int | float, int | float | None) for kind in types]
        self._is_small_and_flat = len(types) < 16 and Any not in types
        # msgspec knows neither aliases nor a Pydantic class's rules.
        self._has_fast_path = not (isinstance(record, Validated) or any(field.aliases for field in record.fields))
        loose = self._struct(
            [(field.attribute, kind, *[ABSENT] * self._is_optional(field)) for field, kind in zip(record.fields, types)]
        )
        self._decode: Callable[[Any], Any] = (
            msgpack_decoder(loose) if is_msgpack else msgspec.json.Decoder(loose, float_hook=Numeral).decode
        )

    def _is_optional(self, field: Field) -> bool:
        return bool(field.default or field.fills_itself or (not field.parameter and self._record.adapter.has_code))

    def _struct(self, fields: list[Any]) -> Any:
        names = {field.attribute: field.name for field in self._record.fields}
        is_strict = not self._how.ignores_unknown
        return msgspec.defstruct(self._codec.name, fields, kw_only=True, rename=names, forbid_unknown_fields=is_strict)

    def shape(self, described: Callable[[Any], Any]) -> Any:
        """A Struct whose JSON schema is that of a message. `described` gives the type to show for an annotation."""
        return self._struct(
            [
                (field.attribute, described(field.annotation), msgspec.field(default_factory=field.default or object))
                if self._is_optional(field)
                else (field.attribute, described(field.annotation))
                for field in self._record.fields
            ]
        )

    def messages(self, texts: Sequence[Any]) -> list[Any]:
        """Raises InvalidMessage with the position of the first text that is no message."""
        if isinstance(self._record, Validated) and (parsed := self._parsed_quickly(texts)) is not None:
            try:
                return each(self._record.read, parsed, self._how)
            except Misfit as misfit:
                raise refusal(self._codec.name, misfit) from None
        with suppress(Exception):  # the slow path says what is wrong, and where
            if self._has_fast_path and (made := self._quickly(texts)) is not None:
                return made
        made = []
        try:
            for text in texts:
                made.append(self.message(text))
        except InvalidMessage as error:
            error.position = len(made)
            raise
        return made

    def _parsed_quickly(self, texts: Sequence[Any]) -> list[dict[str, Any]] | None:
        """What `parse_json` would give for each text, or None if only that can tell."""
        if self._is_msgpack or _may_be_too_large(whole := b"".join(texts), texts):
            return None
        with suppress(ValueError, ArithmeticError, RecursionError, msgspec.DecodeError):
            parsed = list(map(_decode_object, texts))
            is_shallow = all(bytes(text).count(b"[") + bytes(text).count(b"{") <= MAX_NESTING for text in texts)
            if is_shallow and not self._may_repeat(whole, texts, parsed, sum(map(len, parsed))):
                return parsed
        return None

    def _quickly(self, texts: Sequence[Any]) -> list[Any] | None:
        """The messages, or None if only the slow path can tell that the texts are right."""
        whole, record = b"".join(texts), self._record
        if _may_be_too_large(whole, texts):
            return None
        decoded = list(map(self._decode, texts))
        columns = [list(map(attrgetter(field.attribute), decoded)) for field in record.fields]
        absent = [
            column.count(ABSENT) if self._is_optional(field) else 0 for field, column in zip(record.fields, columns)
        ]
        if self._may_repeat(whole, texts, decoded, len(columns) * len(texts) - sum(absent)):
            return None
        for at, (field, shape) in enumerate(zip(record.fields, record.shapes.values())):
            column = columns[at]
            given = [value for value in column if value is not ABSENT] if absent[at] else column
            columns[at] = given if self._is_decoded[at] else shape.read_all(given, self._how)
            if absent[at]:
                read, fill = iter(columns[at]), record.filler(field, self._how)
                columns[at] = [fill() if value is ABSENT else next(read) for value in column]
        return record.adapter.make_all(zip(*columns))

    def _may_repeat(self, whole: bytes, texts: Sequence[Any], decoded: list[Any], fields: int) -> bool:
        """Whether a text may give a field twice. `fields` is how many were decoded, in all the texts together.

        msgspec silently keeps the last of a repeated field, so what it kept is compared with what it was given.
        """
        if self._is_msgpack:
            # The first byte of a small map is 0x80 plus its size.
            if self._is_small_and_flat and sum(map(itemgetter(0), texts)) == 0x80 * len(texts) + fields:
                return False
            return whole != rewritten_msgpack(texts)
        # Each field has one colon, and any other is inside a value. Encoding what was kept writes those again, so a
        # colon that is then missing belonged to a field that was dropped.
        if (colons := whole.count(b":")) == fields:
            return False
        if b"\\" in whole:
            colons += whole.count(b"\\u003a") + whole.count(b"\\u003A")
        kept = list(map(_decode_json, texts)) if self._how.ignores_unknown else decoded
        return colons != _encode_json(kept).count(b":")

    def message(self, text: str | bytes, *, is_new: bool = True, stored: Mapping[str, Any] | None = None) -> Any:
        """Reads one text. Pass `is_new=False` for a message that was made before, so that no __post_init__ runs.

        A model then keeps the private attributes of the `stored` one that it replaces, since no JSON has those.
        """
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else bytes(text)
        name, record, how = self._codec.name, self._record, self._how._replace(is_new=is_new)
        if not isinstance(given := (parse_msgpack if self._is_msgpack else parse_json)(data, name), dict):
            raise InvalidMessage(f"{shown(given)} is not a message; write each {name} as an object with named fields.")
        if isinstance(stored, Noted):
            given = Noted(given, Notes(private=stored.notes.private))
        try:
            if isinstance(record, Validated):
                return record.read(given, how)
            row = record.row(given, how)
        except Misfit as misfit:
            misfit.position = 0
            raise refusal(name, misfit) from None
        try:
            return record.adapter.make(row) if is_new else record.adapter.restore(row)
        except Exception as error:
            raise InvalidMessage(f"{name} refuses these values: {str(error).rstrip('.')}.") from None

    def edited(self, stored: Mapping[str, Any], changes: Mapping[str, bytes]) -> Any:
        """A stored message with new values, each in JSON, for some fields. The others stay exactly as they are."""
        record, how, row = self._record, self._how._replace(is_new=False), []
        for codec in self._codec.fields.values():
            name = codec.field.name
            try:
                if name in changes:
                    row.append(codec.shape.read(parse_json(changes[name], codec.title), how))
                else:
                    row += codec.from_wire([stored[name]]) if name in stored else [record.filler(codec.field, how)()]
            except Misfit as misfit:
                raise refusal(codec.title if name in changes else self._codec.name, misfit) from None
        if not isinstance(record, Model):
            return record.adapter.restore(row)
        notes = stored.notes if isinstance(stored, Noted) else Notes()
        unset = [name for name in record.shapes if name not in changes and (name in notes.unset or name not in stored)]
        extra = {name: value for name, value in stored.items() if name not in record.shapes and record.allows_extra}
        try:
            record.apply(made := record.adapter.restore(row), notes._replace(unset=unset, extra=extra), STORED)
        except Misfit as misfit:
            raise refusal(self._codec.name, misfit) from None
        return made

    def assembled(self, values: Mapping[str, bytes]) -> Any:
        """A new message from the JSON of each field, which is given by the field's own name."""
        fields = {codec.field.name: codec for codec in self._codec.fields.values()}
        given = {name: parse_json(text, fields[name].title) for name, text in values.items()}
        try:
            return self._record.read(given, self._how._replace(by_name=True))
        except Misfit as misfit:
            raise refusal(self._codec.name, misfit) from None
