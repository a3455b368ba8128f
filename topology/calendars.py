"""Calendars: cron expressions in a time zone, and the instants at which they occur.

cronsim finds the times of day that an expression names. Which instants those are is decided here, because its own
handling of daylight saving depends on how an expression is spelled, and takes every change to be a whole hour.

- An expression that names every hour goes by elapsed time. It occurs in both passes of a repeated hour, and not in a
  skipped one.
- Any other time occurs once: in the first pass if it is repeated, and at the change itself if it is skipped.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from restante.topology.errors import TopologyError, brief, choices

Missed = Literal["latest", "all"]
CALENDAR_FEED = "restante.calendar "  # and then the calendar's name
_FIELDS = "give minute, hour, day of the month, month and day of the week, as in '30 2 * * MON-FRI'"
_SPANS = (7, 12, 31, 24, 60, 60)  # of the fields, from the last
_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
}
_ZONE = "give an IANA time zone, such as tz='Europe/Berlin' or tz='UTC'"


def _zone(role: str, name: object) -> ZoneInfo:
    if name is None:
        raise TopologyError(f"{role} has no tz=; {_ZONE}.")
    name = name.key if isinstance(name, ZoneInfo) else "UTC" if name is UTC else name
    try:
        if isinstance(name, str) and name != "localtime":  # that would differ from machine to machine
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    hint = choices(name, sorted(available_timezones() - {"localtime"}))
    raise TopologyError(f"{role} has tz={brief(name)}; {_ZONE}." + f" {hint}" * hint.endswith("?"))


class Timetable:
    """Instants are seconds since 1970, and occurrences are whole ones."""

    def __init__(self, expression: str, tz: str | tzinfo | None, role: str = "A calendar") -> None:
        self.zone = _zone(role, tz)
        if not isinstance(expression, str):
            raise TopologyError(f"{role} has the expression {brief(expression)}; {_FIELDS}.")
        words = expression.upper().split()
        self.expression = _NICKNAMES.get(" ".join(words), " ".join(words))
        try:
            times = CronSim(self.expression, datetime(2000, 1, 1))
        except CronSimError as error:
            fault = str(error).lower().replace("bad day-of-month", "bad day of the month, or one that its months lack")
            raise TopologyError(f"{role} has the expression {brief(expression)} ({fault}); {_FIELDS}.") from None
        if next(times, None) is None:
            raise TopologyError(f"{role} has the expression {brief(expression)}, which never occurs; correct its days.")
        for word, span in zip(reversed(self.expression.split()), _SPANS):
            if any(int(step) > span for step in re.findall(r"/(\d+)", word)):  # cron would drop the step silently
                raise TopologyError(
                    f"{role} has the expression {brief(expression)}, whose step in {word!r} is longer than its field. "
                    "Each field starts over, so put the step in the next larger one, or declare two calendars."
                )
        self._is_hourly = len(times.hours) == 24

    def local(self, instant: float) -> datetime:
        return datetime.fromtimestamp(instant, self.zone)

    def after(self, instant: float) -> int:
        """The first occurrence that is later."""
        local = self.local(second := math.floor(instant))
        # In the first pass of a repeated hour, the times that have just passed are still to come again.
        repeated = timedelta(seconds=local.replace(fold=1).timestamp() - second)
        times, later = CronSim(self.expression, local.replace(tzinfo=None, fold=0) - repeated), list[int]()
        while True:
            instants = self._instants(next(times))
            later += [each for each in instants if each > second]
            if instants and instants[0] > second:
                return min(later)

    def latest(self, first: int, now: float) -> int:
        """The last occurrence up to `now`, given one that is no later. Its cost does not grow with their number."""
        if self.after(first) > now:
            return first
        return first + bisect_left(range(first, math.floor(now) + 1), True, key=lambda each: self.after(each) > now)

    def _instants(self, time: datetime) -> list[int]:
        """The occurrences of one reading of the zone's clocks."""
        first, second = (int(time.replace(tzinfo=self.zone, fold=fold).timestamp()) for fold in (0, 1))
        if first <= second:
            return [first, second] if self._is_hourly else [first]
        if self._is_hourly:
            return []
        skipped = range(second, first + 1)  # the change lies between the two readings of a skipped time
        return [second + bisect_left(skipped, time, key=lambda each: self.local(each).replace(tzinfo=None))]


@dataclass(frozen=True)
class Calendar:
    function: Callable[[datetime], Any]
    timetable: Timetable
    missed: Missed
