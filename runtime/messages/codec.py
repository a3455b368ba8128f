"""Converts between users' objects and frames. A payload is the msgpack array of an object's field values.

A batch is handled a column at a time, where a column is one field's value in every message. One look at the set of
types in a column usually shows that all of it fits, so that no Python code runs for each value.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from types import NoneType
from typing import Any
from zlib import crc32

from restante.runtime.messages.documents import InvalidField, refusal
from restante.runtime.messages.frames import DELETE, PUT, Frame, Key, Label, ParentColumn, VersionColumn
from restante.runtime.messages.keys import MAX_KEY_BYTES, check_spelling, keys_of, normal_values
from restante.runtime.messages.packing import Buffer, Noted, Notes, named_row, pack_plain_rows, packer, unpack_rows
from restante.runtime.messages.scales import versions_of
from restante.runtime.messages.shapes.base import STORED, Misfit, each
from restante.runtime.messages.shapes.models import Model
from restante.runtime.messages.shapes.shaping import message_shape
from restante.runtime.messages.values import FieldCodec, pack_stored
from restante.topology.annotations import is_secret
from restante.topology.app import Topology
from restante.topology.classes import Link, MessageClass, Ref
from restante.topology.errors import InvalidMessage, MessageTooLarge, TopologyError, brief
from restante.topology.field_types import parts

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_PARENTS = 10_000
_PLAIN = frozenset({NoneType, bool, int, float, str, bytes})
_PLAIN_KEYS = frozenset({int, str, bytes})


class Codecs:
    """The codec of each class of a topology, made on first use."""

    def __init__(self, app: Topology) -> None:
        self.app = app
        self._made: dict[type | str, Codec] = {}

    def __getitem__(self, cls: type | str) -> "Codec":
        if cls not in self._made:
            self._made[cls] = Codec(self.app.message_class(cls), self)
        return self._made[cls]


class Codec:
    """Checks, packs and unpacks the messages of one class."""

    def __init__(self, declared: MessageClass, codecs: Codecs) -> None:
        self.declared = declared
        self.name = declared.name
        self._codecs = codecs
        self.record = message_shape(declared)
        self._model = self.record if isinstance(self.record, Model) else None
        self.may_have_notes = bool(self._model)  # a row may then be one value longer than `field_names`
        self.fields = {
            attribute: FieldCodec(
                self.name,
                field,
                self.record.shapes[field.name],
                is_row=declared.is_row,
                validation=None if attribute in declared.key else self.record.adapter.validation,
            )
            for attribute, field in declared.fields.items()
        }
        self.json_fields = [at for at, field in enumerate(self.fields.values()) if field.holds_json]
        self.field_names = tuple(field.name for field in declared.fields.values())
        links = [(link.fields, codecs.app.message_class(link.parent).name) for link in declared.links]
        indexed = (declared.key, links, bool(declared.find_parents), *(declared.scale or ()))
        links_checksum = f"{crc32(repr(indexed).encode()):x}"
        if self.may_have_notes:  # so that a class of another kind does not take such rows for its own
            links_checksum += "n"
        # The outbox fills in the source and its epoch.
        self.label = Label("", 0, self.name, declared.revision, self.field_names, links_checksum)
        keyed = {*declared.key, *(attribute for link in declared.links for attribute in link.fields)}
        # The fields whose values are normalised, so that equal keys are stored alike. A table's row is left as it is.
        self._keyed = set() if declared.is_row else keyed

    @cached_property
    def has_secrets(self) -> bool:
        return "pydantic" in sys.modules and any(map(is_secret, parts(self.declared.cls, [])))

    @cached_property
    def converters(self) -> dict[str, Callable[[Any], Any] | None]:
        """Of the fields that a delete has."""
        names = filter(None, (*self.declared.key, self.declared.version))
        return {name: self.record.adapter.converter(name) for name in names}

    def frame(self, messages: Sequence[Any]) -> Frame:
        """Checks and packs messages. Raises InvalidMessage with the position of one that does not fit."""
        columns, kinds = {}, {}
        for attribute, codec in self.fields.items():
            column = self._column(codec, messages)
            kinds[attribute] = set(map(type, column))
            if not kinds[attribute] <= codec.shape.as_is:
                column = codec.to_wire(column)
            if attribute in self._keyed and not kinds[attribute] <= codec.shape.as_is & _PLAIN:
                column = normal_values(codec.title, column)
                self._check_spelling(attribute, column)
            columns[attribute] = column
        if self.record.adapter.may_lose(messages):
            try:
                each(self.record.check_attributes, messages, 0)
            except Misfit as misfit:
                raise refusal(self.name, misfit) from None
        is_plain = all(kinds[name] <= codec.shape.as_is & _PLAIN for name, codec in self.fields.items())
        payloads = self._payloads(columns, is_plain=is_plain)
        if self._model and not self._model.adapter.has_only_fields(messages):
            payloads = self._with_notes(self._model, messages, payloads)
        if (size := max(map(len, payloads))) > MAX_MESSAGE_BYTES:
            text = f"A {self.name} has {size:,} bytes, and the limit is 16 MiB; send a link to large content instead."
            raise MessageTooLarge(text, list(map(len, payloads)).index(size))

        def keys_in(what: str, attributes: Sequence[str], *, optional: bool) -> list[Key]:
            first = attributes[0]
            if len(attributes) == 1 and size <= MAX_KEY_BYTES and kinds[first] <= _PLAIN_KEYS:
                if kinds[first] <= self.fields[first].shape.as_is:
                    return columns[first]  # these values are keys already, and none can be too long
            return keys_of(what, [columns[attribute] for attribute in attributes], optional=optional)

        keys = keys_in(f"The key of {self.name}", self.declared.key, optional=False)
        parents: list[ParentColumn] = []
        for link in self.declared.links:
            parent = self._codecs[link.parent]
            if self.declared.fields[link.fields[0]].is_collection:
                parents.append(ParentColumn(None, self._listed_parents(link, columns[link.fields[0]])))
            else:
                what = f"The reference from {self.name} to {parent.name}"
                parents.append(ParentColumn(parent.name, keys_in(what, link.fields, optional=True)))
        if find := self.declared.find_parents:
            found = [self._found_parents(find, message, at) for at, message in enumerate(messages)]
            parents = [ParentColumn(None, found)]
        for name, refs in parents:
            counts = list(map(operator.length_hint, refs)) if name is None else []
            if (most := max(counts, default=0)) > MAX_PARENTS:
                text = f"A {self.name} has {most:,} parents, and the limit is {MAX_PARENTS:,}; split the message."
                raise InvalidMessage(text, counts.index(most))
        frame = Frame(self.label, bytes([PUT]) * len(keys), keys, parents, payloads, list(map(crc32, payloads)))
        if (version := self.declared.version) and (scale := self.declared.scale):
            frame.versions = VersionColumn(scale, versions_of(self.fields[version], columns[version]))
        return frame

    def deletes(self, given: Sequence[Any], versions: Sequence[Any] = ()) -> Frame:
        """A frame that deletes the objects with these keys."""
        count = len(given)
        frame = Frame(self.label, bytes([DELETE]) * count, self.keys(given), [], [b""] * count, [0] * count)
        frame.versions = self._versions_of_deletes(list(versions) or [None] * count)
        return frame

    def _versions_of_deletes(self, given: list[Any]) -> VersionColumn | None:
        """A delete with no version could neither be told from an old one, nor keep an old put from undoing it."""
        version, scale = self.declared.version, self.declared.scale
        for position, value in enumerate(given):
            if version and value is None:
                text = f"{self.name} has version={version!r}, so its delete needs a version too; give it version=."
                raise InvalidMessage(text, position)
            if not version and value is not None:
                text = f"A delete has the version {brief(value)}, but {self.name} has no version=; declare that."
                raise InvalidMessage(text, position)
        if not (version and scale):
            return None
        return VersionColumn(scale, versions_of(field := self.fields[version], field.to_wire(given)))

    def _check_spelling(self, attribute: str, column: list[Any]) -> None:
        if attribute in self.declared.key and not self.declared.is_row:
            check_spelling(self.fields[attribute].title, self.fields[attribute].field.kinds, column)

    def _column(self, codec: FieldCodec, messages: Sequence[Any]) -> list[Any]:
        attribute = codec.field.attribute
        try:
            return self.record.adapter.column(attribute, messages)
        except (AttributeError, KeyError):
            position = next(at for at, message in enumerate(messages) if not hasattr(message, attribute))
            raise InvalidField(f"{codec.title} has no value; set it.", position, codec.field.name) from None

    def _payloads(self, columns: dict[str, list[Any]], *, is_plain: bool) -> list[bytes]:
        if is_plain:
            with suppress(OverflowError, ValueError):
                return pack_plain_rows(zip(*columns.values()))
        try:
            return list(map(packer(), zip(*columns.values())))
        except (TypeError, ValueError):
            for attribute, column in columns.items():
                self.fields[attribute].check_packing(column)
            raise

    def _with_notes(self, model: Model, messages: Sequence[Any], payloads: list[bytes]) -> list[bytes]:
        """Makes each row one value longer whose message has notes."""
        width, pack = len(self.fields), packer()
        start, longer = len(pack([0] * width)) - width, pack([0] * (width + 1))[: -width - 1]
        try:
            notes = each(model.notes, messages, 0)
            packed = each(lambda own, _: any(own) and pack_stored(own, 0, pack), notes, 0)
        except Misfit as misfit:
            raise refusal(self.name, misfit) from None
        return [longer + payload[start:] + own if own else payload for payload, own in zip(payloads, packed)]

    def _listed_parents(self, link: Link, column: list[Any]) -> list[list[tuple[str, Key]]]:
        """The parents of each message, for a field that holds a list of their keys."""
        parent, refs = self._codecs[link.parent], []
        for position, listed in enumerate(unpack_rows(map(packer(), column), len(column), is_plain=True)):
            try:
                keys = parent.keys([key for key in listed or () if key is not None], check=False)
            except InvalidMessage as error:
                raise InvalidMessage(f"In {self.name}.{link.fields[0]}: {error}", position) from None
            refs.append([(parent.name, key) for key in dict.fromkeys(keys)])
        return refs

    def _found_parents(
        self, find: Callable[[Any], Iterable[Ref]], message: Any, position: int
    ) -> list[tuple[str, Key]]:
        """The parents that the class's `parents=` function names for one message."""
        try:
            refs = find(message) or ()
            named = ((self._codecs[cls], key) for cls, key in refs if key is not None)
            return list(dict.fromkeys((parent.name, parent.keys([key])[0]) for parent, key in named))
        except Exception as error:
            reason = error if isinstance(error, InvalidMessage | TopologyError) else repr(error)
            text = f"parents= of {self.name} must return a list of Ref(Class, key), and for {brief(message)}: {reason}"
            raise InvalidMessage(text, position) from error

    def keys(self, given: Sequence[Any], *, check: bool = True) -> list[Key]:
        """Converts keys as users write them, each a value or a tuple of values, to the form that frames hold."""
        names = self.declared.key
        if len(names) == 1:
            columns = [list(given)]
        else:
            for position, key in enumerate(given):
                if not isinstance(key, tuple | list) or len(key) != len(names):
                    raise InvalidMessage(f"{brief(key)} is no key of {self.name}; give a tuple {names}.", position)
            columns = [[key[part] for key in given] for part in range(len(names))]
        if check:
            columns = [self.fields[name].to_wire(column) for name, column in zip(names, columns)]
            for name, column in zip(names, columns):
                self._check_spelling(name, column)
        return keys_of(f"The key of {self.name}", columns)

    def keys_from_target(self, rows: Sequence[Sequence[Any]]) -> list[Key]:
        """The keys of rows as a database returns them, which may be dates or decimals as text."""
        columns = [self.fields[name].from_key(list(part)) for name, part in zip(self.declared.key, zip(*rows))]
        return keys_of(f"The key of {self.name}", columns)

    def key_rows(self, keys: Sequence[Key]) -> list[tuple[Any, ...]]:
        """For each key, the values of its fields."""
        names = self.declared.key
        parts: Iterable[Sequence[Any]] = [keys] if len(names) == 1 else zip(*keys)
        return list(zip(*(self.fields[name].from_key(list(part)) for name, part in zip(names, parts))))

    def typed_keys(self, keys: Sequence[Key]) -> list[Any]:
        """The inverse of `keys`."""
        rows = self.key_rows(keys)
        return [row[0] for row in rows] if len(self.declared.key) == 1 else rows

    def is_current(self, label: Label) -> bool:
        """Whether a frame was made from the class as it is now."""
        return label.schema == self.label.schema

    def rows(self, label: Label, payloads: Sequence[Buffer], *, is_plain: bool) -> list[Any]:
        """Unpacks rows and upgrades them to the current class. A new field takes its default; none is dropped."""
        if not self.is_current(label):
            stored = (named_row(label.fields, row) for row in unpack_rows(payloads, len(payloads)))
            payloads = list(map(packer(), (self._upgraded_row(label.revision, row) for row in stored)))
        rows = unpack_rows(payloads, len(payloads), is_plain=is_plain)
        if self._model and is_plain and max(map(len, rows), default=0) > (width := len(self.fields)):
            for row in rows:
                if len(row) > width and (extra := Notes(*row.pop()).extra):
                    raise InvalidMessage(
                        f"The {self.name} has the extra field {brief(min(extra))}, which no column takes. "
                        "Declare the field, or use a handler."
                    )
        return rows

    def _upgraded_row(self, revision: int, stored: dict[str, Any]) -> list[Any]:
        notes, fields = stored.notes if isinstance(stored, Noted) else Notes(), self._upgraded(revision, stored)
        if not (model := self._model):
            return self._current_row(fields)
        row = self._current_row(
            {name: fields[name] for name in fields if name in model.shapes or not model.allows_extra}
        )
        try:
            notes = model.notes(model.read(Noted(fields, notes), STORED), 0)
        except Misfit as misfit:
            raise refusal(self.name, misfit) from None
        return [*row, notes] if any(notes) else row

    def _upgraded(self, stored: int, fields: dict[str, Any]) -> dict[str, Any]:
        name, declared = self.name, self.declared
        if stored > declared.revision:
            raise InvalidMessage(f"The stored {name} has revision {stored}; run the code that knows it, and retry.")
        for revision in range(stored, declared.revision):
            if revision not in declared.upgrades:
                raise InvalidMessage(
                    f"The stored {name} has revision {revision}; add @app.upgrade({name}, {revision})."
                )
            if not isinstance(fields := declared.upgrades[revision](fields), dict):
                raise InvalidMessage(f"The upgrade of {name} from {revision} returned {brief(fields)}; return a dict.")
        return fields

    def _current_row(self, stored: dict[str, Any]) -> list[Any]:
        if unknown := [name for name in stored if name not in self.field_names]:
            raise InvalidMessage(
                f"The stored {self.name} has the field {unknown[0]!r}, which the class lacks. "
                "Add it, or raise revision= and remove it in an upgrade."
            )
        row = []
        for codec in self.fields.values():
            field = codec.field
            if field.name in stored:
                row += codec.to_wire(codec.from_wire([stored[field.name]]))
            elif field.default:
                row += codec.to_wire([field.default()])
            else:
                raise InvalidMessage(
                    f"The stored {self.name} lacks the field {field.name!r}. "
                    "Give it a default that needs no other field, or raise revision= and add it in an upgrade."
                )
        return row

    def objects(self, rows: list[Any]) -> list[Any]:
        """Messages as they were published. Their classes' code does not run again."""
        values = zip(*(codec.from_wire(list(column)) for codec, column in zip(self.fields.values(), zip(*rows))))
        if not self._model:
            return self.record.adapter.restore_all(values)
        try:
            return self._model.restore_all(values, rows)
        except Misfit as misfit:
            raise InvalidMessage(f"The stored {self.name} no longer fits its class. {misfit.text(self.name)}") from None

    def build(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        """New messages, as their class makes them, from values that have their fields' types."""
        return self.record.adapter.make_all(rows)
