"""Keeps a delete from missing its object where code for the whole message, such as `__post_init__`, rewrites the key.

That code cannot run for a delete, which has no other fields. So each key that it rewrites is noted by its digest, and a
delete of such a key is refused. It is not redirected, since the code may have changed or depend on the other fields.
If it rewrites versions, each delete is refused.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.deletions import as_made
from restante.runtime.messages.frames import Version
from restante.runtime.messages.packing import pack_plain
from restante.runtime.messages.scales import is_older, version_of
from restante.runtime.store import sent_rows
from restante.runtime.store.lmdb_file import LmdbFile
from restante.topology.errors import InvalidMessage, brief

_ANY_SOURCE = ""
_VERSION = "version"  # beside the digests: one version as it was given, and as the class made it


class RewrittenKeys:
    """Of one class, at the inputs that take both its messages and the keys of its deletes as text."""

    def __init__(self, node: LmdbFile, codec: Codec, *, is_msgpack: bool = False) -> None:
        self._node = node
        self._codec = codec
        self._table = f"rewritten keys of {codec.name}"
        self._is_possible = codec.record.adapter.has_class_hook
        fields = map(codec.declared.fields.__getitem__, codec.converters)
        self._names = {field.attribute: (*field.aliases, field.name) for field in fields}
        self._slots = {name: f"part_{at}" for at, name in enumerate(set(chain(*self._names.values())))}
        only_these = msgspec.defstruct(
            "Given",
            [(slot, Any, None) for slot in self._slots.values()],
            rename={slot: name for name, slot in self._slots.items()},
        )
        self._decode = (msgspec.msgpack.Decoder if is_msgpack else msgspec.json.Decoder)(only_these).decode

    def note(self, texts: Sequence[Any], messages: Sequence[Any]) -> None:
        """Comes before the messages are accepted, so that no delete can follow one of them unchecked."""
        found: dict[str, Any] = {}
        for text, message in zip(texts, messages) if self._is_possible else ():
            with suppress(ValueError, InvalidMessage, msgspec.DecodeError):  # no delete could give such a value
                found |= self._rewritten_key(given := self._decode(text), message)
                found |= self._rewritten_version(given, message)
        if found and None in self._look_up(list(found)):
            with self._node.write() as txn:
                sent_rows.put(txn, _ANY_SOURCE, self._table, found)

    def refuse(self, key: Any) -> None:
        """For a key that has been through its fields' own validators."""
        if not self._is_possible:
            return
        (is_rewritten, versions), name = self._look_up([self._digest(key), _VERSION]), self._codec.name
        if is_rewritten:
            raise InvalidMessage(
                f"{name} has made another key of {brief(key)} in a message, so this delete would miss its object; "
                "give the key as that message has it, or publish a Deletion."
            )
        if versions and self._codec.declared.version and self._is_unexplained(*versions):
            raise InvalidMessage(
                f"{name} has changed the version {brief(versions[0])} in a message, and cannot do that for a delete; "
                "change it in a validator of that field alone, or publish a Deletion."
            )

    def _look_up(self, names: Sequence[str]) -> list[Any]:
        with self._node.read() as txn:
            return sent_rows.get(txn, _ANY_SOURCE, self._table, names)

    def _value_in(self, given: Any, attribute: str) -> Any:
        values = (getattr(given, self._slots[name]) for name in self._names[attribute])
        return next((value for value in values if value is not None), None)

    def _rewritten_key(self, given: Any, message: Any) -> dict[str, Any]:
        names = self._codec.declared.key
        parts, made = [self._value_in(given, name) for name in names], [getattr(message, name) for name in names]
        if parts == made or None in parts or (own := list(map(self._as_in_a_delete, names, parts))) == made:
            return {}
        return {self._digest(own[0] if len(own) == 1 else tuple(own)): True}

    def _rewritten_version(self, given: Any, message: Any) -> dict[str, Any]:
        if not (name := self._codec.declared.version) or (value := self._value_in(given, name)) is None:
            return {}
        made = getattr(message, name)
        if [made] == self._codec.fields[name].from_key([value]) or not self._is_unexplained(
            str(value), version_of(made)
        ):
            return {}
        return {_VERSION: (str(value), version_of(made))}

    def _is_unexplained(self, given: str, made: Version) -> bool:
        assert self._codec.declared.version
        own = version_of(self._as_in_a_delete(self._codec.declared.version, given))
        return is_older(own, made) or is_older(made, own)

    def _as_in_a_delete(self, attribute: str, given: Any) -> Any:
        return as_made(self._codec, attribute, self._codec.fields[attribute].from_key([given])[0])

    def _digest(self, key: Any) -> str:
        return hashlib.blake2b(pack_plain(self._codec.keys([key])[0]), digest_size=16).hexdigest()
