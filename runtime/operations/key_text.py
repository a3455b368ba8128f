"""Keys as people and programs write them on the command line and in URLs."""

import ast
import base64
import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import Any

import msgspec

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.deletions import as_made
from restante.runtime.messages.frames import Key
from restante.runtime.messages.keys import keys_of
from restante.topology.errors import InvalidMessage, UsageError, brief


def parse_key(codec: Codec, text: str, *, is_search: bool = False) -> list[Key]:
    """The keys that a person may mean. A field of no fixed type has several readings.

    It takes 42, ALFKI, 7,2 and ["a,b", 2], and also the spelling of a title, ('a,b', 2). Only a search goes on to less
    literal spellings once one fits, since an action could then hit another object.
    """
    names, keys = codec.declared.key, list[Key]()
    for parts in _spellings(text, len(names)):
        readings = [_readings(codec, name, part, may_be_bytes=True) for name, part in zip(names, parts)]
        with suppress(InvalidMessage):
            keys += [keys_of("The key", [[part] for part in key])[0] for key in product(*readings)]
        if keys and not is_search:
            break
    if not keys:
        example = f", or {json.dumps(names)} if a part has a comma" * (len(names) > 1)
        raise UsageError(f"{brief(text)} is no key of {codec.name}; give {','.join(names)}{example}.")
    return list(dict.fromkeys(keys))


def _spellings(text: str, size: int) -> list[Sequence[Any]]:
    """The ways to take a text for so many parts, the most literal first."""
    bare = [text] if size == 1 else text.split(",")
    found: list[Sequence[Any]] = [bare, [part.strip() for part in bare]]
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if size > 1 and text.startswith("["):
            found = [json.loads(text)]
        elif size > 1 and text.startswith("(") and isinstance(parts := ast.literal_eval(text), tuple):
            found = [parts]
        elif size == 1 and text.startswith(("'", '"', "b'", 'b"')):
            found.append([ast.literal_eval(text)])
    return [parts for parts in found if len(parts) == size]


def key_to_delete(codec: Codec, text: str) -> Any:
    """The one key that a program means. Where a field takes numbers and text, JSON says which; any other text is a
    number only if that is how the number is written."""
    names = codec.declared.key
    parts: Any = [text] if len(names) == 1 else text.split(",")
    is_json = False
    if text.startswith("[") and (len(names) > 1 or _is_loose(codec, names[0])):
        with suppress(ValueError, RecursionError):
            parts, is_json = json.loads(text, parse_float=Decimal), True
    return key_of_parts(codec, parts, is_json=is_json, given=text)


def key_of_parts(codec: Codec, parts: Sequence[Any], *, is_json: bool, given: str) -> Any:
    names = codec.declared.key
    values = [value for name, part in zip(names, parts) for value in _meant(codec, name, part, is_json=is_json)]
    if not len(values) == len(parts) == len(names):
        raise UsageError(f"{brief(given)} is no key of {codec.name}; give {','.join(names)}.")
    values = [as_made(codec, name, value) for name, value in zip(names, values)]
    return values[0] if len(names) == 1 else tuple(values)


def _meant(codec: Codec, attribute: str, part: Any, *, is_json: bool) -> list[Any]:
    if part is None or isinstance(part, list | dict):
        return []
    text = part if isinstance(part, str) else str(part).lower() if isinstance(part, bool) else str(part)
    readings = _readings(codec, attribute, text)
    if len(readings) > 1 and isinstance(part, str) and (is_json or str(readings[0]) != part):
        return readings[1:]
    return readings[:1]


def _is_loose(codec: Codec, attribute: str) -> bool:
    kinds = codec.fields[attribute].field.kinds
    return Any in kinds or len(kinds) > 1


def _readings(codec: Codec, attribute: str, part: Any, *, may_be_bytes: bool = False) -> list[Any]:
    field = codec.fields[attribute]
    guesses = [part]
    if isinstance(part, str) and _is_loose(codec, attribute):
        with suppress(msgspec.DecodeError):
            guesses.insert(0, msgspec.json.decode(part, type=int | float))
        with suppress(ValueError):
            guesses += [base64.b64decode(part, validate=True)] if may_be_bytes and part else []
    readings = []
    for guess in guesses:
        try:
            readings += field.from_key([guess])
        except InvalidMessage:
            continue
    return readings


def key_text(key: Key) -> str:
    """The inverse of `parse_key`."""
    given = key if isinstance(key, tuple) else (key,)
    parts = [base64.b64encode(part).decode() if isinstance(part, bytes) else part for part in given]
    plain = ",".join(map(str, parts))
    is_plain = len(parts) == 1 or (plain.count(",") == len(parts) - 1 and not plain.startswith(("[", "(")))
    return plain if is_plain else json.dumps(parts, default=str)
