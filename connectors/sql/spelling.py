"""One spelling for the values of two columns of different kinds, so that equal values compare equal."""

import datetime
import json
from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any
from uuid import UUID

from restante.connectors.sql.column_types import Kind, TypeSystem
from restante.connectors.sql.schema import Column

Speller = Callable[[Any], Any]
_EXACT = Context(prec=100_000)
_CANONICAL = (Kind.BOOLEAN, Kind.BYTES, Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.INSTANT, Kind.UUID)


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


_BY_KIND: dict[Kind, Speller] = {
    **dict.fromkeys((Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT), _number),
    **dict.fromkeys((Kind.TIMESTAMP, Kind.INSTANT, Kind.DATE), _instant),
    Kind.BOOLEAN: _truth,
    Kind.TIME: datetime.time.fromisoformat,
    Kind.JSON: _json,
    Kind.UUID: UUID,
    Kind.PADDED_TEXT: lambda value: _text(value).rstrip(" "),
    Kind.BYTES: lambda value: value if isinstance(value, bytes) else _text(value).encode(),
}


def may_merge(source: Column, source_types: TypeSystem, target: Column, target_types: TypeSystem) -> bool:
    """Whether the target may store one value for two that the source keeps apart, such as 1.0 and 1.00."""
    if source_types is target_types and source_types.stores_alike(source, target):
        return False
    own, other = source_types.neutral(source).kind, target_types.neutral(target).kind
    is_canonical = own is Kind.INTEGER or (source_types.is_enforced and own in _CANONICAL)
    return not (is_canonical or other is Kind.TEXT)


def speller(
    source: Column, source_types: TypeSystem, target: Column, target_types: TypeSystem, *, is_keyless: bool = False
) -> Speller | None:
    """None for columns that store values alike, whose values must then be identical, in type too.

    The target's type decides before the source's. A type that is only declared gives way to one that is enforced.
    """
    if source_types is target_types and source_types.stores_alike(source, target):
        return None
    ends = [(target, target_types), (source, source_types)]
    deciding = [(column, types) for column, types in ends if types.is_enforced] or ends
    kinds = (types.neutral(column).kind for column, types in deciding)
    spell = next((_BY_KIND[kind] for kind in kinds if kind in _BY_KIND), _text)
    # Text keeps 1.0 and 1.00 apart, and with no key they are two rows, each of which is deleted by its own spelling.
    if is_keyless and target_types.neutral(target).kind is Kind.TEXT and spell in (_number, _json):
        spell = _text if source_types.neutral(source).kind in (Kind.DECIMAL, Kind.JSON) else spell

    def tolerant(value: Any) -> Any:
        try:
            return None if value is None else spell(value)
        except (ValueError, TypeError, ArithmeticError, AttributeError):
            return value

    return tolerant
