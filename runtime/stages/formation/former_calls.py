"""Calls a class's former for the keys of one page, and checks what it returns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from restante.runtime.faults import calling
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import Key
from restante.runtime.ports.source import States, TableFormer
from restante.topology.classes import DELETED, Deletion
from restante.topology.errors import InvalidMessage, Unavailable, brief


class FormerCalls:
    """A user's former takes one key at a time. A table's takes many, and goes on one by one if that fails."""

    def __init__(self, codec: Codec, former: TableFormer, *, takes_many: bool) -> None:
        self._codec = codec
        self._former = former
        self._takes_many = takes_many

    @classmethod
    def of_function(cls, codec: Codec, former: Callable[[Any], Any]) -> "FormerCalls":
        return cls(codec, lambda keys: [calling.call(former, *keys)], takes_many=False)

    def form(
        self, keys: Sequence[Key], states: States, enter: Callable[[int], None], *, is_requested: bool
    ) -> Iterator[None]:
        """Adds the keys that `states` lacks, and yields after each call. Raises Unavailable if the source is away.

        `enter` is told the position of each call's first key.
        """
        codec, most, at = self._codec, len(keys) if self._takes_many else 1, 0
        try:
            typed_keys = codec.typed_keys(keys)
        except InvalidMessage:
            typed_keys, most = [], 1  # the class has changed; each key is tried on its own
        while at < len(keys):
            if keys[at] in states:
                at += 1
                continue
            enter(at)
            try:
                typed = typed_keys[at : at + most] if typed_keys else codec.typed_keys([keys[at]])
                results = self._former(typed)
            except BaseException as raised:
                if isinstance(error := calling.failure(raised), Unavailable):
                    raise error from error.__cause__
                if most > 1:
                    most = 1
                else:
                    states[keys[at]] = error
            else:
                for own, made in zip(typed, results):
                    states[keys[at]] = self._state(own, made, is_requested)
                    at += 1
            yield

    def _state(self, key: Any, made: Any, is_requested: bool) -> Any:
        name, declared = self._codec.name, self._codec.declared
        if type(made) is declared.cls:
            return made
        if made is DELETED and declared.version and not is_requested:
            return InvalidMessage(f"DELETED has no version; return Deletion({name}, key, version=...).")
        if made is DELETED:
            return Deletion(name, key)
        if type(made) is Deletion and made.cls in (name, declared.cls):
            return (
                made
                if self._has_key(made, key)
                else InvalidMessage(f"The Deletion was formed with the key {brief(made.key)}; keep the key given.")
            )
        if self._takes_many and isinstance(made, Exception):
            return made
        return InvalidMessage(f"The former returned {brief(made)}; return a {name} or DELETED.")

    def _has_key(self, deletion: Deletion, key: Any) -> bool:
        try:
            return self._codec.keys([deletion.key]) == self._codec.keys([key])
        except InvalidMessage:
            return False
