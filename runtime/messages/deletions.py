"""Keeps a delete from missing its object where a class rewrites its key, as `EmailStr` does with a domain.

A delete has no other fields, so only what a class does to one field alone can be tried on it.
"""

from collections.abc import Sequence
from typing import Any

from restante.runtime.messages.codec import Codec
from restante.topology.errors import InvalidMessage, brief


def as_made(codec: Codec, attribute: str, value: Any) -> Any:
    """What a message has in this field if its input has this value."""
    convert = codec.converters[attribute]
    try:
        return convert(value) if convert else value
    except Exception:  # no such message was made, or the validator needs the other fields
        return value


def refuse_unmade(codec: Codec, keys: Sequence[Any]) -> None:
    """For keys that should be those of messages. A rule that changes its own results says nothing about that."""
    names = codec.declared.key
    for part, name in enumerate(names):
        if codec.converters[name]:
            for position, key in enumerate(keys):
                made = as_made(codec, name, given := key if len(names) == 1 else key[part])
                if made != given and as_made(codec, name, made) == made:
                    raise InvalidMessage(
                        f"{codec.name}.{name} turns {brief(given)} into {brief(made)}, so this delete would miss its "
                        "object; give the key as a message has it.",
                        position,
                    )
