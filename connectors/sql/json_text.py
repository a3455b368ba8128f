"""Lists and dicts as the JSON that a column gets."""

import math
import re
from typing import Any

import msgspec

from restante.runtime.ports.target import UnfitValue
from restante.topology.errors import brief

to_json = msgspec.json.Encoder(decimal_format="number").encode
_parse = msgspec.json.Decoder(float_hook=len).decode
_MAY_BE_NO_TEXT = re.compile(rb'[{,]"-?\d[^"]*+":').search  # a key


def json_text(value: Any, column: str) -> str:
    """Raises UnfitValue for a number that JSON lacks, which would be written as null, and for keys as 1 and "1"."""
    if b"null" in (text := to_json(value)) and not _is_finite(value):
        raise UnfitValue(f"The column {column} cannot hold {brief(value)}: JSON has no NaN or infinity.")
    if _MAY_BE_NO_TEXT(text) and to_json(_parse(text)).count(b":") < text.count(b":"):
        raise UnfitValue(f"The column {column} cannot hold {brief(value)}: JSON would write two of its keys alike.")
    return text.decode()


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
