"""Where a calendar stands, and what it does next. These rules do no I/O.

Invariants:

1. Every occurrence up to `through` has been taken up or left out, and only an operator moves `through` back. So a clock
   that is set back repeats nothing.
2. An occurrence is stored as `owed` before its function is called, and stops being owed in the commit of its messages.
   So neither a crash nor an error lets a later one take its place.
3. Only the calendar's worker writes its position. An operator leaves orders beside it, and `obeyed` counts those off.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from restante.topology.calendars import Calendar, Timetable
from restante.topology.errors import TopologyError

NOW, RESET, REWIND = "now", "reset", "rewind"
_AHEAD_SECONDS = 60.0  # a clock that has gone back by less is waited for in silence


class Order(NamedTuple):
    serial: int
    verb: str  # REWIND is a reset of a calendar that is ahead of the clock
    at: int


class Position(NamedTuple):
    """A calendar's cursor."""

    expression: str
    tz: str
    through: int
    owed: int | None = None
    is_extra: bool = False  # what is owed was asked for by an operator
    last: int | None = None  # the last occurrence whose messages were accepted
    left_out_from: int | None = None  # the first of the last run of occurrences that did not happen
    left_out_until: int | None = None  # and the instant before which that run ended
    obeyed: int = 0

    @classmethod
    def stored(cls, fields: Sequence[Any] | None) -> Self | None:
        return None if fields is None else cls(*fields)

    def without(self, first: int, until: int) -> Self:
        return self._replace(left_out_from=first, left_out_until=until) if first < until else self


def current(calendar: Calendar, stored: Position | None, orders: Sequence[Order], now: float) -> Position:
    """The position under today's declaration, and after operators' resets. A new timetable begins at `now`."""
    timetable, second = calendar.timetable, math.floor(now)
    position = stored or Position(timetable.expression, timetable.zone.key, second)
    if (position.expression, position.tz) != (timetable.expression, timetable.zone.key):
        with suppress(TopologyError):  # the old zone may be unknown by now
            position = position.without(Timetable(position.expression, position.tz).after(position.through), second + 1)
        through = max(position.through, second)
        position = position._replace(expression=timetable.expression, tz=timetable.zone.key, through=through)
    for order in orders:
        if order.serial > position.obeyed and order.verb != NOW:
            position = _reset(timetable, position, order)
    return position


def _reset(timetable: Timetable, position: Position, order: Order) -> Position:
    if order.verb == REWIND:
        return position._replace(through=order.at, owed=None, obeyed=order.serial)
    if position.owed is not None and position.owed > order.at:  # the worker has gone on since the order was given
        return position._replace(obeyed=order.serial)
    first = timetable.after(position.through) if position.owed is None else position.owed
    through = max(position.through, order.at)
    return position.without(first, order.at + 1)._replace(through=through, owed=None, obeyed=order.serial)


def next_due(calendar: Calendar, position: Position, orders: Sequence[Order]) -> float:
    """When there is next something to do. What an operator has asked for does not wait for the clock."""
    if position.owed is not None:
        return -math.inf if position.is_extra else position.owed
    if any(order.serial > position.obeyed for order in orders):
        return -math.inf
    return calendar.timetable.after(position.through)


def take_up(calendar: Calendar, position: Position, orders: Sequence[Order], now: float) -> Position:
    """Makes the next occurrence owed, if it is due and no other is owed."""
    if position.owed is not None:
        return position
    if order := next((each for each in orders if each.serial > position.obeyed), None):
        return position._replace(owed=order.at, is_extra=True, obeyed=order.serial)
    if (first := calendar.timetable.after(position.through)) > now:
        return position
    due = first if calendar.missed == "all" else calendar.timetable.latest(first, now)
    return position.without(first, due)._replace(through=due, owed=due, is_extra=False)


def done(position: Position) -> Position:
    return position._replace(owed=None, last=position.owed)


def is_ahead(calendar: Calendar, position: Position, now: float) -> bool:
    """Whether the clock has gone back, so that an occurrence which it has yet to reach counts as taken up."""
    return position.through - now > _AHEAD_SECONDS and calendar.timetable.after(now) <= position.through
