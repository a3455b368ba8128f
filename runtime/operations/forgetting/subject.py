"""The object that is to be forgotten, and how to recognise it in records and in text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from restante.runtime.ledger.forgetting import is_of
from restante.runtime.messages.frames import FrameIndex, Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import Concealed, pack_plain, unpack
from restante.runtime.store.records import Entry

_SHORTEST_IN_BINARY = 4  # bytes; fewer would be found anywhere


def _spelled(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")


def _as_a_word(text: bytes) -> re.Pattern[bytes]:
    """Finds c-12 in "order/c-12", and not in "c-123"."""

    def like(character: bytes) -> bytes:
        return b"[0-9]" if character.isdigit() else b"[A-Za-z]" if character.isalpha() else b"(?!)"

    return re.compile(b"(?<!%b)%b(?!%b)" % (like(text[:1]), re.escape(text), like(text[-1:])))


def _members(value: object) -> Sequence[object] | None:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, Concealed):
        return [value.get_secret_value()]
    return list(value) if isinstance(value, tuple | list | set | frozenset) else None


class Subject:
    def __init__(self, object_id: ObjectId) -> None:
        self.object_id = object_id
        self.name, self.key, self.title = object_id.name, object_id.key, object_id.title
        self.packed_key = pack_plain(self.key)
        self.packed = pack_plain(self.name) + self.packed_key  # is in every stored id of the object
        self.spelled_title = _spelled(ObjectId.of(self.name, self.key).title)
        self.parts = [_spelled(part) for part in (self.key if isinstance(self.key, tuple) else [self.key])]
        self.texts = [part for part in self.parts if re.search(rb"[^0-9.-]", part)]
        """The parts that are no numbers. Without one, the key means this object only where its class is named."""

    def is_from(self, source: str) -> bool:
        return self.object_id.source in (None, source)

    def is_in_record(self, record: object) -> bool:
        """Whether a stored value holds the object's id, at any depth."""
        if isinstance(record, tuple) and is_of(self.object_id, record):
            return True
        return any(map(self.is_in_record, _members(record) or ()))

    def carriers(self, source: str, name: str, index: FrameIndex) -> Iterator[Key]:
        """The keys of a frame's messages that are the object's own, or that name it as a parent."""
        if not self.is_from(source):
            return
        if name == self.name and self.key in index.keys:
            yield self.key
        for parent, refs in index.parents:
            for key, ref in zip(index.keys, refs) if parent in (self.name, None) else ():
                if ref == self.key if parent else self.is_in_record(ref):
                    yield key

    def taken_out_of(self, page: Entry) -> Entry:
        """For an entry whose value is a list of keys."""
        left = [key for key in page.value if key != self.key]
        return page if len(left) == len(page.value) else Entry(page.number, len(left), left)

    @cached_property
    def _words(self) -> list[re.Pattern[bytes]]:
        return list(map(_as_a_word, self.parts))

    @cached_property
    def _title(self) -> re.Pattern[bytes]:
        return _as_a_word(self.spelled_title)

    def is_in_text(self, text: object) -> bool:
        """Whether it has each part of the key, be that only a number."""
        spelled = _spelled(text)
        return all(word.search(spelled) for word in self._words)

    def is_spelled_in(self, value: object) -> bool:
        """Whether anything in a stored value spells the object's title, or a key that is more than numbers."""
        if (members := _members(value)) is not None:
            if self.texts and len(self.parts) > 1 and set(self.parts) <= set(map(_spelled, members)):
                return True
            return any(map(self.is_spelled_in, members))
        if isinstance(value, bytes):
            with suppress(ValueError, TypeError, LookupError, ArithmeticError):
                if not isinstance(inner := unpack(value), int):  # such as a memo or a cursor
                    return self.is_spelled_in(inner)
            if self._is_in_binary(value):
                return True
        return bool(self._title.search(_spelled(value))) or (bool(self.texts) and self.is_in_text(value))

    def _is_in_binary(self, data: bytes) -> bool:
        """Any byte may stand next to the key there, and a number is not spelled out."""
        if data.isascii() or sum(map(len, self.texts)) < _SHORTEST_IN_BINARY:
            return False
        return all(text in data for text in self.texts)
