"""Reads the key of a Kafka record that has no value as the key of an object to delete."""

import json
from decimal import Decimal
from typing import Any

from restante.runtime.messages.codec import Codec
from restante.runtime.operations.key_text import key_of_parts, key_to_delete
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, UsageError, brief


def deletion_of(codec: Codec, key: bytes) -> Deletion:
    """The key is text, as an operator would write it, or JSON: a string, an array, or an object of the key's fields."""
    names = [codec.declared.fields[attribute].name for attribute in codec.declared.key]
    try:
        return Deletion(codec.name, _key(codec, key.decode(), names))
    except (ValueError, RecursionError, UsageError):
        raise InvalidMessage(
            f"A tombstone has the key {brief(key)}, which names no {codec.name}; its key must hold {','.join(names)}, "
            "as text or JSON. Delete the object another way, and discard this."
        ) from None


def _key(codec: Codec, text: str, names: list[str]) -> Any:
    # Control characters are the mark of a binary serializer, whose bytes would name an object that never was.
    if not text or min(text) < "\t":
        raise ValueError(text)
    if text[0] not in '{["':
        return key_to_delete(codec, text)
    parts: Any = json.loads(text, parse_float=Decimal)
    if isinstance(parts, dict):
        own = {alias: field.name for field in codec.declared.fields.values() for alias in field.aliases}
        parts = {name if name in names else own.get(name, name): part for name, part in parts.items()}
        parts = [parts.get(name) for name in names] if len(parts) == len(names) else []
    elif isinstance(parts, str):
        parts = [parts]
    return key_of_parts(codec, parts, is_json=True, given=text)
