"""Between users' objects and frames. A payload is the msgpack array of an object's field values."""

import inspect
from collections.abc import Iterable, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any
from zlib import crc32

from restante.runtime.frames import DELETE, PUT, Frame, Key, Label, ParentColumn
from restante.runtime.keys import keys_of, normal_values
from restante.runtime.packing import pack, packer
from restante.runtime.values import FieldCodec
from restante.topology.app import Topology
from restante.topology.classes import Link, MessageClass
from restante.topology.errors import InvalidMessage, MessageTooLarge, TopologyError, brief

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_PARENTS = 10_000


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
    def __init__(self, declared: MessageClass, codecs: Codecs) -> None:
        self.declared = declared
        self.name = declared.name
        self._codecs = codecs
        self.fields = {attribute: FieldCodec(self.name, field) for attribute, field in declared.fields.items()}
        self.field_names = tuple(field.name for field in declared.fields.values())
        links = [(link.fields, codecs.app.message_class(link.parent).name) for link in declared.links]
        shape = f"{crc32(repr((declared.key, links, bool(declared.find_parents))).encode()):x}"
        self.label = Label("", 0, self.name, declared.revision, self.field_names, shape)  # the outbox adds the source
        self._keyed = {*declared.key, *(attribute for link in declared.links for attribute in link.fields)}
        parameters = inspect.signature(declared.cls).parameters.values()
        self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == [
            *declared.fields
        ]

    def frame(self, messages: Sequence[Any]) -> Frame:
        """Checks and packs messages. Raises InvalidMessage with the position of one that does not fit."""
        columns = {}
        for attribute, codec in self.fields.items():
            column = codec.to_wire(list(map(attrgetter(attribute), messages)))
            columns[attribute] = normal_values(column) if attribute in self._keyed else column
        payloads = self._payloads(columns)
        keys = keys_of(f"The key of {self.name}", [columns[attribute] for attribute in self.declared.key])
        parents = [self._link_column(link, columns) for link in self.declared.links]
        if self.declared.find_parents:
            parents = [(None, [self._found_parents(message, at) for at, message in enumerate(messages)])]
        for name, refs in parents:
            if name is None and (most := max(map(len, refs))) > MAX_PARENTS:
                text = f"A {self.name} has {most:,} parents, and the limit is {MAX_PARENTS:,}; split the message."
                raise InvalidMessage(text, list(map(len, refs)).index(most))
        return Frame(self.label, bytes([PUT]) * len(keys), keys, parents, payloads, list(map(crc32, payloads)))

    def deletes(self, given: Sequence[Any]) -> Frame:
        count = len(given)
        return Frame(self.label, bytes([DELETE]) * count, self.keys(given), [], [b""] * count, [0] * count)

    def _payloads(self, columns: dict[str, list[Any]]) -> list[bytes]:
        try:
            payloads = list(map(packer(), zip(*columns.values())))
        except (TypeError, ValueError):
            for attribute, column in columns.items():
                for position, value in enumerate(column):
                    try:
                        pack(value)
                    except (TypeError, ValueError) as error:
                        text = f"{self.name}.{attribute} is {brief(value)}: {error}. Correct the value."
                        raise InvalidMessage(text, position) from None
            raise
        if (size := max(map(len, payloads))) > MAX_MESSAGE_BYTES:
            text = f"A {self.name} has {size:,} bytes, and the limit is 16 MiB; send a link to large content instead."
            raise MessageTooLarge(text, list(map(len, payloads)).index(size))
        return payloads

    def _link_column(self, link: Link, columns: dict[str, list[Any]]) -> ParentColumn:
        parent = self._codecs[link.parent]
        if not self.declared.fields[link.fields[0]].is_collection:
            what = f"The reference from {self.name} to {parent.name}"
            return parent.name, keys_of(what, [columns[attribute] for attribute in link.fields], optional=True)
        refs = []
        for position, listed in enumerate(columns[link.fields[0]]):
            try:
                keys = parent.keys([key for key in listed or () if key is not None], check=False)
            except InvalidMessage as error:
                raise InvalidMessage(f"In {self.name}.{link.fields[0]}: {error}", position) from None
            refs.append([(parent.name, key) for key in dict.fromkeys(keys)])
        return None, refs

    def _found_parents(self, message: Any, position: int) -> list[tuple[str, Key]]:
        try:
            refs = self.declared.find_parents(message) or ()  # type: ignore[misc]
            named = ((self._codecs[cls], key) for cls, key in refs if key is not None)
            return list(dict.fromkeys((parent.name, parent.keys([key])[0]) for parent, key in named))
        except Exception as error:
            reason = error if isinstance(error, InvalidMessage | TopologyError) else repr(error)
            text = f"parents= of {self.name} must return a list of Ref(Class, key), and for {brief(message)}: {reason}"
            raise InvalidMessage(text, position) from error

    def keys(self, given: Sequence[Any], *, check: bool = True) -> list[Key]:
        """Keys as users write them, a value or a tuple of values, in the form that frames hold."""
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
        return label[3:6] == self.label[3:6]

    def current_rows(self, label: Label, rows: list[Any]) -> list[Any]:
        """Stored rows as today's class has them. A field that is new takes its default; none is dropped."""
        if self.is_current(label):
            return rows
        return [self._current_row(self._upgraded(label.revision, dict(zip(label.fields, row)))) for row in rows]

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
            if field.name not in stored and not field.default:
                raise InvalidMessage(
                    f"The stored {self.name} lacks the field {field.name!r}. "
                    "Give it a default, or raise revision= and add it in an upgrade."
                )
            row += codec.to_wire([stored[field.name] if field.name in stored else field.default()])  # type: ignore[misc]
        return row

    def objects(self, rows: list[Any]) -> list[Any]:
        values = zip(*(codec.from_wire(list(column)) for codec, column in zip(self.fields.values(), zip(*rows))))
        return self.build(values)

    def build(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        """Objects from values that have their fields' types."""
        return list(starmap(self.declared.cls, rows) if self._positional else map(self._by_keyword, rows))

    def _by_keyword(self, row: Sequence[Any]) -> Any:
        pairs = list(zip(self.declared.fields.values(), row))
        made = self.declared.cls(**{field.attribute: value for field, value in pairs if field.in_init})
        for field, value in pairs:
            if not field.in_init:
                object.__setattr__(made, field.attribute, value)
        return made
