"""Finds the header of a table, and the column of each field."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.documents import Malformed
from restante.runtime.messages.shapes.base import Misfit, ReadOptions
from restante.topology.adapters import Field
from restante.topology.errors import brief, choices
from restante.topology.files import FileOptions

SEARCHED_ROWS = 100  # that are not empty


def _loose(name: str) -> str:
    """Makes `Order ID`, `orderId` and `order_id` equal. Signs such as % stay, since they tell columns apart."""
    name = unicodedata.normalize("NFKC", name).casefold()
    for sign in " \t\n_-.\ufeff":
        name = name.replace(sign, "")
    return name


class Headers:
    """The names under which a file may have the fields of one class."""

    def __init__(self, codec: Codec, options: FileOptions) -> None:
        self._codec = codec
        self._options = options
        # Pydantic reads a name that is also another field's alias as that alias.
        taken = {_loose(alias): field for field in codec.record.fields for alias in field.aliases}
        taken = taken if codec.record.adapter.validation else {}
        names = [
            (name, field)
            for field in codec.record.fields
            for name in (
                [options.columns[field.attribute]]
                if field.attribute in options.columns
                else [
                    *(own for own in (field.name, field.attribute) if taken.get(_loose(own), field) is field),
                    *field.aliases,
                ]
            )
        ]
        self._exact = dict(names)
        self._loose: dict[str, Field | None] = {}  # None where two fields are spelled alike
        for name, field in names:
            self._loose[_loose(name)] = field if self._loose.get(_loose(name), field) is field else None
        self._any_name = re.compile(f"\0(?:{'|'.join(map(re.escape, self._loose))})\0")

    def may_be_in(self, cells: str) -> bool:
        """Whether one of these cells, which are joined by zero bytes, may name a field. It is quick for many rows."""
        return bool(self._any_name.search(_loose(f"\0{cells}\0")))

    def is_repeat(self, row: Sequence[Any], header: Sequence[Any]) -> bool:
        """Whether the row has the header's columns in the header's order, however it spells them."""
        own, other = ([self._field(cell) or _loose(str(cell)) for cell in cells] for cells in (row, header))
        return all(one == two for one, two in zip_longest(own, other, fillvalue=""))

    def _field(self, cell: Any) -> Field | None:
        name = str(cell).strip()
        return self._exact.get(name) or (self._loose.get(_loose(name)) if len(name) < 1000 else None)

    def score(self, row: Sequence[Any]) -> int:
        """How many fields the row names."""
        return len({field.name for field in map(self._field, row) if field})

    def has_key(self, row: Sequence[Any]) -> bool:
        return {field.attribute for field in map(self._field, row) if field} >= set(self._codec.declared.key)

    def positions(self, row: Sequence[Any], line: int) -> dict[str, int]:
        """The column of each field that has one, by the field's name. Raises Malformed if the header does not fit."""
        codec, options = self._codec, self._options
        found: dict[str, int] = {}
        unknown = []
        for at, cell in enumerate(row):
            if not (field := self._field(cell)):
                unknown += [str(cell)] if str(cell).strip() else []
            elif found.setdefault(field.name, at) != at:
                both = f"{brief(row[found[field.name]])} and {brief(cell)}"
                raise Malformed(f"The columns {both} are both {codec.name}.{field.attribute}; keep one.", line)
        if not found:
            raise Malformed(
                f"No row names the fields of {codec.name} ({', '.join(self._exact)}); the first is {brief(row)}. "
                f"Add a header, or give {options.spelled('columns', {'FIELD': 'HEADER'})}, "
                f"{options.spelled('delimiter', 'CHARACTER')} or {options.spelled('encoding', 'NAME')}.",
                line,
            )
        lacking = [field for field in codec.record.fields if field.name not in found]
        if unknown and not options.ignore_unknown:
            hint = choices(unknown[0].lower(), [field.name for field in lacking]) + " " if lacking else ""
            is_free_form = (validation := codec.record.adapter.validation) and validation.is_free_form
            hint += "The model's validator gets only the columns that have a field. " * bool(is_free_form)
            raise Malformed(
                f"{codec.name} has no field for the column {brief(unknown[0])}. {hint}Name its field with "
                f"{options.spelled('columns', {'FIELD': unknown[0][:80]})}, "
                f"or leave it out with {options.spelled('ignore_unknown')}.",
                line,
            )
        for field in lacking:
            if field.attribute in options.columns or not self._is_optional(field):
                raise Malformed(
                    f"The header has no column {brief(options.columns.get(field.attribute, field.name))}, which "
                    f"{codec.name} needs; add it, or give {options.spelled('columns', {field.attribute: 'HEADER'})}.",
                    line,
                )
        return found

    def _is_optional(self, field: Field) -> bool:
        try:
            self._codec.record.filler(field, ReadOptions(is_new=True))
        except Misfit:
            return False
        return True
