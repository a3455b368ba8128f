"""Masks messages' secrets in the text of errors. A database quotes the row that it refuses, and may cut its values."""

from base64 import b64encode
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from restante.runtime.messages.packing import Concealed

_PIECE = 6  # characters


def _texts(stored: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(stored, Concealed):
        yield from _texts(stored.get_secret_value(), True)
    elif isinstance(stored, dict | list | tuple | set | frozenset):
        for part in stored.items() if isinstance(stored, dict) else stored:
            yield from _texts(part, is_secret)
    elif is_secret and isinstance(stored, bytes):
        yield from (stored.hex(), b64encode(stored).decode(), repr(stored)[2:-1])
    elif is_secret and stored not in (None, ""):
        yield from (str(stored), repr(str(stored))[1:-1])


def without_quotes(text: str, rows: list[Any]) -> str:
    """`rows` are the stored messages that the text may speak of."""
    pieces = {text[at : at + size] for at in range(len(text)) for size in range(1, _PIECE + 1)}
    hidden: set[int] = set()
    for secret in filter(None, _texts(rows)):
        size = min(_PIECE, len(secret))
        if found := pieces.intersection(secret[at : at + size] for at in range(len(secret) - size + 1)):
            hidden.update(at + step for at in range(len(text)) if text[at : at + size] in found for step in range(size))
    runs = groupby(range(len(text)), hidden.__contains__)
    return "".join(Concealed.MASK if is_hidden else "".join(map(text.__getitem__, run)) for is_hidden, run in runs)
