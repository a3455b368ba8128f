"""The shape of a union of classes that have no msgspec tags."""

from collections.abc import Sequence
from typing import Any, Self

from restante.runtime.messages.packing import Noted
from restante.runtime.messages.shapes.base import SCALARS, Misfit, ReadOptions, Shape, plain
from restante.runtime.messages.shapes.models import Model
from restante.runtime.messages.shapes.records import Record
from restante.topology.adapters import Field
from restante.topology.annotations import literal_values
from restante.topology.errors import brief


class Variants(Shape):
    """A field that is a Literal in each class tells them apart. Pydantic's models need none: their name is noted."""

    forms = frozenset({dict, Noted})

    def __init__(self, records: Sequence[Record], tag_field: str | None) -> None:
        self.records = records
        self.name = " | ".join(record.name for record in records)
        self._tag_field = tag_field
        self._by_class = {record.cls: record for record in records}
        self._by_name = {record.name: record for record in records}
        self._by_tag = {tag: record for record in records for tag in _tags(record.fields, tag_field)}

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self | None:
        """None if the classes could not be told apart once they are stored."""
        for field in records[0].fields:
            tags = [_tags(record.fields, field.name) for record in records]
            if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
                return cls(records, field.name)
        names = {record.name for record in records if isinstance(record, Model)}
        return cls(records, None) if len(names) == len(records) else None

    def store(self, value: Any, depth: int) -> Any:
        if (record := self._by_class.get(type(value))) is None:
            raise self.expected(value)
        if self._tag_field is None and isinstance(record, Model):
            return record.store(value, depth, record.name)
        return record.store(value, depth)

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) in self._by_class:
            return value
        if not isinstance(value, dict):
            raise self.expected(value)
        if isinstance(value, Noted) and value.notes.variant:
            if value.notes.variant not in self._by_name:
                raise Misfit(value, f"Expected `{self.name}`, got `{value.notes.variant}`. Add that to the union")
            return self._by_name[value.notes.variant].read(value, how)
        if len(fitting := self._fitting(value, how)) == 1:
            return fitting[0].read(value, how)
        if self._tag_field:
            tags = ", ".join(brief(tag) for _, tag in self._by_tag)
            raise Misfit(value, f"Expected `{self.name}`. Give {self._tag_field!r} as one of {tags}")
        raise Misfit(value, f"Expected `{self.name}`. Give the fields of just one of them, or add a Literal field")

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if not isinstance(value, dict):
            return plain(value)
        # Pydantic makes the choice. Here it only matters that some class has a field for each value.
        fitting = self._fitting(value, how) or [max(self.records, key=lambda each: each.overlap(value, how))]
        offers = [record.offer(value, how) for record in fitting]
        return offers[0] if len(offers) == 1 else plain(value)

    def _fitting(self, value: dict[Any, Any], how: ReadOptions) -> list[Record]:
        if self._tag_field:
            for record in self.records:
                for name in record.spellings(self._tag_field, how):
                    if type(tag := value.get(name, ())) in SCALARS and self._by_tag.get((type(tag), tag)) is record:
                        return [record]
            return []
        most = max(overlaps := [record.overlap(value, how) for record in self.records])
        best = [record for record, overlap in zip(self.records, overlaps) if overlap == most]
        return [record for record in best if record.has_required(value, how)]


def _tags(fields: Sequence[Field], name: str | None) -> set[tuple[type, Any]]:
    return {(type(tag), tag) for field in fields if field.name == name for tag in literal_values(field.annotation)}
