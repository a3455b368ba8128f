"""Checks the values of one field against its annotation, a column at a time, and converts them both ways."""

from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Any

import msgspec

from restante.runtime.messages.documents import InvalidField, parse_json, refusal
from restante.runtime.messages.packing import pack
from restante.runtime.messages.shapes.base import (
    STORED,
    Inexact,
    Misfit,
    ReadOptions,
    Shape,
    each,
    list_of,
    plain,
    shown,
)
from restante.runtime.messages.shapes.shaping import ANYTHING
from restante.topology.adapters import Field
from restante.topology.annotations import holds_json
from restante.topology.errors import InvalidMessage
from restante.topology.models import Validation

_FROM_DATABASE = ReadOptions(has_text=True, has_base64=True, is_new=True, by_name=True)


def pack_value(title: str, value: Any) -> bytes:
    """Packs plain data so that `unpack_values` gives it back equal. Raises InvalidMessage for anything else."""
    try:
        return pack_stored(ANYTHING.store(value, 0), 0)
    except Misfit as misfit:
        raise refusal(title, misfit) from None


def pack_stored(stored: Any, depth: int, pack: Callable[[Any], bytes] = pack) -> bytes:
    try:
        return pack(stored)
    except (TypeError, ValueError) as error:
        raise Misfit(stored, f"{error}. Correct the value") from None


class FieldCodec:
    """Each method raises InvalidMessage, with the position, for the first value that does not fit."""

    def __init__(
        self, owner: str, field: Field, shape: Shape, *, is_row: bool = False, validation: Validation | None = None
    ) -> None:
        """With `validation`, `from_key` gives input for that Pydantic class, which does the rest of the reading."""
        self._validation = validation
        self.field = field
        self.shape = shape
        self.holds_json = holds_json(field.annotation)
        self.title = f"{owner}.{field.name if is_row else field.attribute}"

    def to_wire(self, column: list[Any]) -> list[Any]:
        """What to pack for these values. `from_wire` is the inverse."""
        return self._named(self.shape.store_all, column, 0)

    def check_packing(self, stored: list[Any]) -> None:
        self._named(lambda column, depth: each(pack_stored, column, depth), stored, 0)

    def from_wire(self, column: list[Any]) -> list[Any]:
        try:
            return self.shape.read_all(column, STORED)
        except Misfit as misfit:
            text = f"The stored {self.title} no longer fits its annotation. {misfit.text(self.title)}"
            raise InvalidMessage(text, misfit.position) from None

    def _named(self, convert: Callable[[list[Any], int], list[Any]], column: list[Any], depth: int) -> list[Any]:
        try:
            return convert(column, depth)
        except Misfit as misfit:
            raise InvalidField(misfit.text(self.title), misfit.position, self.field.name) from None

    def from_key(self, parts: list[Any]) -> list[Any]:
        """Converts values from a key or a database, which may hold dates, decimals and lists as text."""
        if self.holds_json and not (self._validation and self.field.name in self._validation.json_texts):
            return self._named(lambda column, _: each(self._parsed, column, None), parts, 0)
        if self._validation and not self.shape.as_is.issuperset(map(type, parts)):
            return [self._offered(self._validation, part, position) for position, part in enumerate(parts)]
        return self._read_all(parts)

    def _parsed(self, part: Any, _: None) -> Any:
        if not isinstance(part, str):
            return part
        return self.shape.read(parse_json(part.encode(errors="surrogatepass"), self.title), _FROM_DATABASE)

    def _offered(self, validation: Validation, part: Any, position: int) -> Any:
        if part is None or self.field.name in validation.json_texts:
            return part
        is_free_form = self.field.name in validation.free_form
        how = _FROM_DATABASE._replace(owner=validation, is_strict=self.field.name in validation.strict)
        try:
            if self.shape.forms & {list, dict}:
                if isinstance(part, str | bytes) and type(part) not in self.shape.as_is:
                    with suppress(InvalidMessage):
                        parsed = parse_json(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
                        part = parsed if isinstance(parsed, list | dict) or not is_free_form else part
            elif self.shape.as_is - {NoneType} and not is_free_form:  # no code of the user's makes these
                with suppress(InvalidMessage):
                    return self._read_all([part])[0]
            return plain(part) if is_free_form else self.shape.offer(part, how)
        except Misfit as misfit:
            raise InvalidField(misfit.text(self.title), position, self.field.name) from None

    def _read_all(self, parts: list[Any]) -> list[Any]:
        with suppress(Misfit):
            return self.shape.read_all(parts, _FROM_DATABASE)
        if self.field.kinds == (bool,):  # SQLite and keys hold a bool as 0 or 1
            with suppress(msgspec.ValidationError):
                return list(msgspec.convert(parts, list_of(self.field.annotation), strict=False))
        return [self._from_text(part, position) for position, part in enumerate(parts)]

    def _from_text(self, part: Any, position: int) -> Any:
        try:
            return self.shape.read(part, _FROM_DATABASE)
        except Inexact as misfit:
            reason = f"{misfit}."
        except Misfit as misfit:
            reason = f"{misfit}."
            if isinstance(part, str | bytes) and self.shape.forms & {list, dict}:
                try:
                    text = part.encode(errors="surrogatepass") if isinstance(part, str) else part
                    return self.shape.read(parse_json(text, self.title), _FROM_DATABASE)
                except InvalidMessage as error:
                    reason = str(error)
                except Misfit as inner:
                    reason = inner.text(self.title)
            else:
                with suppress(ValueError, TypeError, msgspec.ValidationError):
                    return msgspec.convert(part, self.field.annotation, strict=False)
                with suppress(InvalidMessage, Misfit):  # a single value in a JSON column
                    return self.shape.read(parse_json(str(part).encode(errors="surrogatepass")), _FROM_DATABASE)
        raise InvalidMessage(f"{self.title} cannot hold {shown(part)}: {reason}", position)
