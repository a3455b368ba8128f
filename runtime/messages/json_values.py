"""Exact JSON for users' decoders: from a body to plain values, and from those to a message."""

from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from restante.runtime.messages import documents
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.json_messages import JsonReader
from restante.topology.app import Topology
from restante.topology.errors import InvalidMessage, brief

M = TypeVar("M")
_encode = msgspec.json.Encoder(decimal_format="number").encode


def parse_json(body: bytes | str) -> Any:
    """Like `json.loads`, but a number with a fraction is a Decimal, and a repeated field is an error."""
    if not isinstance(body, bytes | str):
        hint = "; a Kafka tombstone has no body, so test for None first" if body is None else ""
        raise InvalidMessage(f"parse_json takes bytes or text, and got {brief(body)}{hint}.")
    return _exact(documents.parse_json(body.encode(errors="surrogatepass") if isinstance(body, str) else body))


def from_json(app: Topology, cls: type[M], fields: Any, *, ignore_unknown: bool = False) -> M:
    """Makes a message of a JSON object, as text or as `parse_json` gave it, by the rules of the HTTP API."""
    try:
        text = fields if isinstance(fields, bytes | str) else _encode(_exact(fields))
    except TypeError as error:
        raise InvalidMessage(f"from_json takes what JSON can hold: {error}.") from None
    message: M = _reader(app, app.message_class(cls).name, ignore_unknown).message(text)
    return message


@lru_cache(1024)
def _reader(app: Topology, name: str, ignore_unknown: bool) -> JsonReader:
    return JsonReader(Codecs(app)[name], ignore_unknown=ignore_unknown)


def _exact(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _exact(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_exact, value))
    if isinstance(value, float):
        raise InvalidMessage(
            f"{value!r} is a float, which may have lost digits; parse with restante.parse_json, or give a Decimal."
        )
    return Decimal(value) if isinstance(value, Decimal) else value
