"""One spelling for the values of two columns of different kinds, so that equal values compare equal."""

import datetime
import json
from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any
from uuid import UUID

from restante.connectors.sql.schema import Column
from restante.connectors.sql.sqlite.reflection import affinity

Speller = Callable[[Any], Any]
_EXACT = Context(prec=100_000)


def _number(value: Any) -> Any:
    exact = Decimal(repr(value) if isinstance(value, float) else value)
    return exact.normalize(_EXACT) if exact else Decimal(0)


def _truth(value: Any) -> Any:
    return _number({"t": 1, "true": 1, "f": 0, "false": 0}.get(str(value).lower(), value))


def _instant(value: Any) -> Any:
    instant = datetime.datetime.fromisoformat(value)
    return instant.astimezone(datetime.UTC).replace(tzinfo=None) if instant.tzinfo else instant


def _json(value: Any) -> Any:
    return json.loads(
        str(value), parse_float=_number, parse_int=_number, object_pairs_hook=lambda pairs: sorted(dict(pairs).items())
    )


def _text(value: Any) -> Any:
    return value if isinstance(value, bytes) else format(value, "f" * isinstance(value, Decimal))


_BY_BASE: dict[str, Speller] = {
    **dict.fromkeys(("int2", "int4", "int8", "numeric", "float4", "float8"), _number),
    **dict.fromkeys(("timestamp", "timestamptz", "date"), _instant),
    "bool": _truth,
    "time": datetime.time.fromisoformat,
    "jsonb": _json,
    "uuid": UUID,
    "bpchar": lambda value: _text(value).rstrip(" "),
    "bytea": lambda value: value if isinstance(value, bytes) else _text(value).encode(),
}


def speller(one: Column, other: Column) -> Speller | None:
    """None for columns of one kind, whose values must be identical, in type too."""
    if one.base or other.base:
        if (one.base, one.modifier) == (other.base, other.modifier):
            return None
        spell = _BY_BASE.get(other.base) or _BY_BASE.get(one.base) or _text
    else:
        kinds = {affinity(one.type), affinity(other.type)}
        if len(kinds) == 1:
            return None
        spell = _number if kinds & {"INTEGER", "REAL", "NUMERIC"} else _text

    def tolerant(value: Any) -> Any:
        try:
            return None if value is None else spell(value)
        except (ValueError, TypeError, ArithmeticError, AttributeError):
            return value

    return tolerant
