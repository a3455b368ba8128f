"""Keeps a delete from missing its object where code for the whole message, such as `__post_init__`, rewrites the key.

That code cannot run for a delete, which has no other fields. So each key that it rewrites is noted by its digest, and a
delete of such a key is refused. It is not redirected, since the code may have changed or depend on the other fields.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.deletions import as_made
from restante.runtime.messages.packing import pack_plain
from restante.runtime.store import sent_rows
from restante.runtime.store.lmdb_file import LmdbFile
from restante.topology.errors import InvalidMessage, brief

_ANY_SOURCE = ""


class RewrittenKeys:
    """Of one class, at the inputs that take both its messages and the keys of its deletes as text."""

    def __init__(self, node: LmdbFile, codec: Codec, *, is_msgpack: bool = False) -> None:
        self._node = node
        self._codec = codec
        self._table = f"rewritten keys of {codec.name}"
        self._is_possible = codec.record.adapter.has_class_hook
        self._fields = [codec.declared.fields[attribute] for attribute in codec.declared.key]
        names = dict.fromkeys(name for field in self._fields for name in (*field.aliases, field.name))
        self._slots = {name: f"part_{at}" for at, name in enumerate(names)}
        only_key = msgspec.defstruct(
            "Key",
            [(slot, Any, None) for slot in self._slots.values()],
            rename={slot: name for name, slot in self._slots.items()},
        )
        self._decode = (msgspec.msgpack.Decoder if is_msgpack else msgspec.json.Decoder)(only_key).decode

    def note(self, texts: Sequence[Any], messages: Sequence[Any]) -> None:
        """Comes before the messages are accepted, so that no delete can follow one of them unchecked."""
        if not self._is_possible:
            return
        digests = list(filter(None, map(self._digest_if_rewritten, texts, messages)))
        if new := [each for each, is_known in zip(digests, self._look_up(digests)) if not is_known]:
            with self._node.write() as txn:
                sent_rows.put(txn, _ANY_SOURCE, self._table, dict.fromkeys(new, True))

    def refuse(self, key: Any) -> None:
        """For a key that has been through its fields' own validators."""
        if self._is_possible and self._look_up([self._digest(key)])[0]:
            raise InvalidMessage(
                f"{self._codec.name} has made another key of {brief(key)} in a message, so this delete would miss its "
                "object; give the key as that message has it."
            )

    def _look_up(self, digests: Sequence[str]) -> list[Any]:
        with self._node.read() as txn:
            return sent_rows.get(txn, _ANY_SOURCE, self._table, digests)

    def _digest_if_rewritten(self, text: Any, message: Any) -> str | None:
        made = [getattr(message, field.attribute) for field in self._fields]
        # What cannot be read as a key by itself cannot be the key of a delete either.
        with suppress(InvalidMessage, msgspec.DecodeError):
            found, given = self._decode(text), []
            for field in self._fields:
                values = (getattr(found, self._slots[name]) for name in (*field.aliases, field.name))
                given.append(next((value for value in values if value is not None), None))
            if given != made and None not in given:
                own = list(map(self._as_in_a_delete, self._codec.declared.key, given))
                return self._digest(own[0] if len(own) == 1 else tuple(own)) if own != made else None
        return None

    def _as_in_a_delete(self, attribute: str, given: Any) -> Any:
        return as_made(self._codec, attribute, self._codec.fields[attribute].from_key([given])[0])

    def _digest(self, key: Any) -> str:
        return hashlib.blake2b(pack_plain(self._codec.keys([key])[0]), digest_size=16).hexdigest()
