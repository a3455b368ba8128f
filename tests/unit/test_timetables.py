"""The instants at which cron expressions occur, against a walk over every minute that shares no code with them."""

from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise
from random import Random
from zoneinfo import ZoneInfo

import pytest

from restante import Topology, TopologyError
from restante.topology.calendars import Timetable

EVERY_HOUR = range(24)
EXPRESSIONS = {  # with the minutes, the hours and the days of the week that each names
    "30 2 * * *": ([30], [2], range(7)),
    "0 0 * * *": ([0], [0], range(7)),
    "30 23 * * sat": ([30], [23], [5]),
    "15,45 0-3 * * *": ([15, 45], range(4), range(7)),
    "0 */2 * * *": ([0], range(0, 24, 2), range(7)),
    "*/20 2 * * SUN": ([0, 20, 40], [2], [6]),
    "*/15 * * * *": ([0, 15, 30, 45], EVERY_HOUR, range(7)),
    "10 0-23 * * 0": ([10], EVERY_HOUR, [6]),
}
CHANGES = {  # days on which the clocks changed
    "Europe/Berlin": ["2024-03-31", "2024-10-27"],
    "Australia/Lord_Howe": ["2024-04-07", "2024-10-06"],  # by half an hour
    "America/Havana": ["2024-03-10", "2024-11-03"],  # midnight is skipped, and then repeated
    "America/Santiago": ["2024-04-07", "2024-09-08"],  # back into the day before
    "Antarctica/Troll": ["2024-03-31", "2024-10-27"],  # by two hours
    "Europe/Dublin": ["2024-03-31", "2024-10-27"],  # its winter counts as the saving
    "Pacific/Apia": ["2011-12-30"],  # a whole day is skipped
}


def walk(zone, start, end, minutes, hours, days):
    def is_named(time):
        return time.minute in minutes and time.hour in hours and time.weekday() in days

    highest = None
    for instant in range(start, end, 60):
        time = datetime.fromtimestamp(instant, zone).replace(tzinfo=None)
        highest, reached = highest or time, []
        while highest < time:
            reached.append(highest := highest + timedelta(minutes=1))
        if instant > start and any(map(is_named, [time] if hours is EVERY_HOUR else reached)):
            yield instant


@pytest.mark.parametrize(("tz", "day"), [(tz, day) for tz, days in CHANGES.items() for day in days])
def test_occurrences_through_a_change_of_the_clocks(tz, day):
    middle, zone, random = int(datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()), ZoneInfo(tz), Random(1)
    start, end = middle - 2 * 86400, middle + 2 * 86400
    assert datetime.fromtimestamp(start, zone).utcoffset() != datetime.fromtimestamp(end, zone).utcoffset()
    for expression, fields in EXPRESSIONS.items():
        timetable, expected = Timetable(expression, tz), list(walk(zone, start, end, *fields))
        for before, due in zip([start, *expected], expected):
            for instant in (before, random.uniform(before, due), due - 0.001):
                assert timetable.after(instant) == due, (expression, timetable.local(instant))
        for before, due in list(pairwise(expected))[:: len(expected) // 20 + 1]:
            assert [timetable.latest(expected[0], now) for now in (due - 0.001, due)] == [before, due]


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "2024-03-30 12:00", ["03-31 03:00:00+0200", "04-01 02:30:00+0200"]),
        ("30 2 * * *", "2024-10-26 12:00", ["10-27 02:30:00+0200", "10-28 02:30:00+0100"]),
        ("30 * * * *", "2024-10-27 02:00", ["10-27 02:30:00+0200", "10-27 02:30:00+0100"]),
        ("0 9 L * *", "2024-02-01 00:00", ["02-29 09:00:00+0100", "03-31 09:00:00+0200"]),
        ("0 9 * * MON#1", "2024-02-01 00:00", ["02-05 09:00:00+0100", "03-04 09:00:00+0100"]),
        ("0 9 3 * MON", "2024-02-01 00:00", ["02-03 09:00:00+0100", "02-05 09:00:00+0100"]),
        ("*/20 * * * * *", "2024-02-01 00:00", ["02-01 00:00:20+0100", "02-01 00:00:40+0100"]),
    ],
)
def test_what_the_manual_says(expression, start, expected):
    timetable = Timetable(expression, "Europe/Berlin")
    first = timetable.after(datetime.fromisoformat(start).replace(tzinfo=timetable.zone).timestamp())
    assert [f"{timetable.local(each):%m-%d %H:%M:%S%z}" for each in (first, timetable.after(first))] == expected


@pytest.mark.parametrize(
    ("expression", "options", "text"),
    [
        ("0 2 * * *", {}, "has no tz=; give an IANA time zone"),
        ("0 2 * * *", {"tz": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        *(
            ("0 2 * * *", {"tz": tz}, "give an IANA")
            for tz in ("", "Europe", "../x", "localtime", "+02:00", timezone(timedelta(hours=2)))
        ),
        ("0 2 * *", {"tz": "UTC"}, "wrong number of fields.*give minute, hour"),
        ("@reboot", {"tz": UTC}, "wrong number of fields"),
        ("*/90 * * * *", {"tz": ZoneInfo("Asia/Tokyo")}, "is longer than its field"),
        ("0 24 * * *", {"tz": "UTC"}, "bad hour"),
        ("0 0 2 ? * MON", {"tz": "UTC"}, "bad day of the month"),
        ("0 0 30 2 *", {"tz": "UTC"}, "one that its months lack"),
        ("0 0 */31 2 MON#5", {"tz": "UTC"}, "never occurs"),
        (print, {"tz": "UTC"}, "has the expression <built-in"),
        ("0 2 * * *", {"tz": "UTC", "missed": "none"}, "give 'latest' or 'all'"),
    ],
)
def test_a_wrong_calendar_is_refused_where_it_is_declared(expression, options, text):
    with pytest.raises(TopologyError, match=text):
        Topology("shop").source("erp").cron(expression, **options)


def test_a_calendar_needs_a_name_of_its_own_and_a_function_of_due():
    daily = Topology("shop").source("erp").cron("0 2 * * *", tz="UTC")
    with pytest.raises(TopologyError, match=r"write `def <lambda>\(due\)`"):
        daily(lambda: None)
    daily(lambda due: None)
    with pytest.raises(TopologyError, match="give each its own name="):
        daily(lambda due: None)
