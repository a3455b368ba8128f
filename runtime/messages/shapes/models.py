"""The shapes of Pydantic's models and dataclasses.

Instances are stored by their attributes' names, as other records are. Aliases matter only for new input.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from restante.runtime.messages.packing import Noted, Notes, noted
from restante.runtime.messages.shapes.base import (
    STORED,
    Misfit,
    ReadOptions,
    Shape,
    WrongField,
    deeper,
    missing_field,
    plain,
)
from restante.runtime.messages.shapes.records import Record
from restante.topology.adapters import Adapter, ModelAdapter
from restante.topology.models import Validation, add_private_defaults


class Validated(Record):
    """A class that makes its new instances itself, from plain data."""

    def __init__(self, adapter: Adapter, *, is_message: bool = False) -> None:
        super().__init__(adapter, is_message=is_message)
        assert adapter.validation
        self.validation: Validation = adapter.validation

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is self.cls or not how.is_new:
            return super().read(value, how)
        if not isinstance(value, dict):
            raise self.expected(value)
        return self.validated(self.offer(value, how), how)

    def validated(self, offered: Any, how: ReadOptions) -> Any:
        return self.made(None, self.validation.validated, offered, how.ignores_unknown)

    def offer(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is dict and not how.by_name and self._as_given.issuperset(zip(value, map(type, value.values()))):
            return value
        return self.offered_fields(value, how._replace(owner=self.validation), self.validation)

    @cached_property
    def _as_given(self) -> frozenset[tuple[Any, type]]:
        """Each name in the input with each type of value that needs no look before Pydantic gets it."""
        paths = self.validation.paths
        return frozenset((paths[name][0][0], kind) for name, shape in self.shapes.items() for kind in shape.as_is)


class Model(Validated):
    """A BaseModel. Beside its fields it may have extra ones and private attributes, and it knows which were set."""

    adapter: ModelAdapter
    extra: Shape  # of each extra field

    def __init__(self, adapter: Adapter, *, is_message: bool = False) -> None:
        super().__init__(adapter, is_message=is_message)
        self.forms = frozenset({dict, Noted})
        self.private: dict[str, Shape] = {}
        self.allows_extra = self.validation.extra == "allow"

    def store(self, value: Any, depth: int, variant: str = "") -> Any:
        stored = super().store(value, depth)
        notes = self.notes(value, depth)._replace(variant=variant)
        if notes.extra:  # beside the fields, where a table's JSON column should have them
            stored, notes = stored | notes.extra, notes._replace(extra=None)
        try:
            return noted(stored, notes) if any(notes) else stored
        except ValueError as error:
            raise Misfit(value, f"{error}. Correct the value") from None

    def notes(self, value: Any, depth: int) -> Notes:
        """What to store of an instance beside its fields."""
        was_set, extra, private = value.__pydantic_fields_set__, value.__pydantic_extra__, value.__pydantic_private__
        unset = [name for name in self.shapes if name not in was_set]
        if not (extra or private):
            return Notes(unset)
        for name in extra or ():
            if name in self.shapes or type(name) is not str or not self.allows_extra:
                raise WrongField(name, "{} cannot have the extra field {field}; rename or remove it.")
        if unknown := (private or {}).keys() - self.private.keys():
            raise WrongField(min(unknown), "{} has not declared the attribute {field}; use PrivateAttr.")
        inner = deeper(depth)
        return Notes(unset, self._each("store", extra, inner), self._each("store", private, inner, self.private))

    def _each(
        self, method: str, values: Mapping[str, Any] | None, argument: Any, shapes: Mapping[str, Shape] | None = None
    ) -> dict[str, Any] | None:
        done = {}
        for name, value in (values or {}).items():
            try:
                done[name] = getattr(self.extra if shapes is None else shapes[name], method)(value, argument)
            except Misfit as misfit:
                raise misfit.inside(name) from None
        return done or None

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is self.cls or how.is_new:
            return super().read(value, how)
        if not isinstance(value, dict):
            raise self.expected(value)
        notes, own = value.notes if isinstance(value, Noted) else Notes(), value
        if value.keys() != self.shapes.keys():
            if self.allows_extra:
                own = {name: each for name, each in value.items() if name in self.shapes}
                notes = notes._replace(extra={name: each for name, each in value.items() if name not in own})
            notes = notes._replace(unset=[*notes.unset, *(self.shapes.keys() - own.keys())])
        made = self.adapter.restore(self.row(own, how))
        if self.private or any(notes):
            self.apply(made, notes, how)
        return made

    def apply(self, made: Any, notes: Notes, how: ReadOptions) -> None:
        """Gives an instance that was just restored what its notes say."""
        made.__pydantic_fields_set__.difference_update(notes.unset)
        if notes.extra:
            if not self.allows_extra:
                self._refuse_unknown(notes.extra)
            made.__pydantic_extra__.update(self._each("read", notes.extra, how))
            made.__pydantic_fields_set__.update(notes.extra)
        if self.private:
            kept = {name: value for name, value in (notes.private or {}).items() if name in self.private}
            made.__pydantic_private__.update(self._each("read", kept, how, self.private) or {})
            add_private_defaults(made)

    def restore_all(self, values: Iterable[Sequence[Any]], rows: Sequence[Sequence[Any]]) -> list[Any]:
        """Messages from their values. A stored row that is longer than those ends with its notes."""
        made, width = self.adapter.restore_all(values), len(self.fields)
        if self.private or max(map(len, rows), default=0) > width:
            for message, row in zip(made, rows):
                if len(row) > width:
                    self.apply(message, Notes(*row[width]), STORED)
                elif self.private:
                    add_private_defaults(message)
        return made


class Root(Shape):
    """A RootModel. It is stored as its one value, whose shape is set after construction."""

    inner: Shape

    def __init__(self, adapter: Adapter) -> None:
        self.name = adapter.cls.__name__
        self.forms = frozenset({list, dict})  # until `inner` is known, which only a recursive model notices
        self._record = Validated(adapter)

    def store(self, value: Any, depth: int) -> Any:
        if type(value) is not self._record.cls:
            raise self.expected(value)
        self._record.check_attributes(value, depth)
        if value.__pydantic_private__:
            name = min(value.__pydantic_private__)
            raise WrongField(name, "{} is a RootModel, so its attribute {field} would not arrive; use a BaseModel.")
        if "root" not in vars(value):
            raise missing_field("root")
        return self.inner.store(value.root, depth)

    def read(self, value: Any, how: ReadOptions) -> Any:
        if type(value) is self._record.cls:
            return value
        if how.is_new:
            return self._record.validated(self.offer(value, how), how)
        return self._record.adapter.restore([self.inner.read(value, how)])

    def offer(self, value: Any, how: ReadOptions) -> Any:
        validation = self._record.validation
        if validation.is_free_form or validation.free_form:
            return plain(value)
        return self.inner.offer(value, how._replace(owner=validation, is_strict=bool(validation.strict)))
