"""What a class's `version=` field may hold."""

import datetime
import enum
from decimal import Decimal
from typing import Any, NamedTuple

from restante.topology.adapters import Field
from restante.topology.errors import TopologyError


class Measure(enum.StrEnum):
    """The words are stored."""

    NUMBER = "number"
    INSTANT = "datetime"
    DAY = "date"


class Scale(NamedTuple):
    """Only versions of one scale can be compared."""

    field: str  # its name in frames
    measure: str

    def __str__(self) -> str:
        return f"the {self.measure} {self.field!r}"


def _measure_of(kind: Any) -> Measure | None:
    if not isinstance(kind, type) or issubclass(kind, bool | enum.Enum):
        return None
    if issubclass(kind, datetime.date):
        return Measure.INSTANT if issubclass(kind, datetime.datetime) else Measure.DAY
    return Measure.NUMBER if issubclass(kind, int | float | Decimal) else None


def scale_of(owner: str, field: Field) -> Scale:
    """Text is refused, because "10" sorts before "9", and times as text sort by their zones."""
    measures = set(map(_measure_of, field.kinds))
    if len(measures) != 1 or not (measure := measures.pop()):
        kinds = " | ".join(getattr(kind, "__name__", str(kind)) for kind in field.kinds)
        raise TopologyError(
            f"The version field {owner}.{field.attribute} is a {kinds}, which has no safe order; "
            "annotate it as a number, a datetime or a date."
        )
    return Scale(field.name, measure.value)
