"""Calendars in the real stages, through stops, crashes, errors and a clock that jumps."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from unittest import mock

import pytest

from restante import Deletion, RestanteError, Topology
from restante.actors.driven import DrivenExchange
from restante.runtime.faults.calling import Abort
from restante.runtime.operations import calendars
from restante.runtime.operations.calendar_rules import NOW, RESET
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import StatusReader
from restante.runtime.stages.formation import feeds
from restante.testing import Harness
from restante.topology.errors import UsageError
from tests.support import into_list

START = 1_800_000_000  # the fake clock's: 08:00 UTC on 15 January 2027
HOUR, DAY, YEAR = 3600, 86400, 365 * 86400


@dataclass
class Tick:
    at: int


def tick(due):
    return [Tick(int(due.timestamp()) - START)]


def topology(expression="0 * * * *", function=tick, **options):
    app = Topology("clock")
    app.message(key="at")(Tick)
    erp = app.source("erp")
    erp.feed(name="other", every=YEAR)(lambda cursor: None)
    if expression:
        erp.cron(expression, **{"tz": "UTC", "name": "tick", **options})(function)
    return app, into_list(app, classes=[Tick])


class Node:
    """One data folder, on which topologies run one after another. Times are seconds after START."""

    def __init__(self):
        self.exchange, self._seen = None, []

    def start(self, at, *arguments, run=True, **options):
        self.stop()
        app, seen = topology(*arguments, **options)
        self.exchange = DrivenExchange(app, Path("data").absolute())
        self.context, self.exchange.now = self.exchange.context, START + at
        self._seen.append(seen)
        return self.at(at) if run else None

    def stop(self):
        if self.exchange:
            self.exchange.close()

    def at(self, *times):
        """Sets the clock to each time in turn. Returns all that has been applied."""
        for each in times:
            for lag in (0, 0.05):  # sending may gather for a moment
                self.exchange.now = START + each + lag
                self.exchange.run()
        return [message.at for seen in self._seen for message in seen]

    def status(self):
        return StatusReader(self.context.app, self.context.clock).read()

    def order(self, verb):
        calendars.order(self.context, Review(self.context), calendars.Named("erp", "tick"), verb)


@pytest.fixture
def node():
    yield (node := Node())
    node.stop()


def test_the_harness_drives_a_calendar_through_a_change_of_the_clocks():
    calls = []
    app, _ = topology("30 2 27-29 3 *", lambda due: calls.append((due.isoformat(), run.now)), tz="Europe/Berlin")
    with (
        mock.patch("restante.actors.driven._START", datetime(2027, 3, 27, tzinfo=UTC).timestamp()),
        Harness(app) as run,
    ):
        run.advance(3 * DAY)
    times = ["2027-03-27T02:30:00+01:00", "2027-03-28T03:00:00+02:00", "2027-03-29T02:30:00+02:00"]
    assert calls == [(each, datetime.fromisoformat(each).timestamp()) for each in times]


def test_the_harness_raises_what_a_calendar_raises():
    app, _ = topology("@daily", lambda due: 1 / 0)
    with Harness(app) as run, pytest.raises(ZeroDivisionError):
        run.advance(19 * HOUR)  # more tries than the store has slots for readers


def test_nothing_happens_at_a_first_start_or_early(node):
    assert node.start(0) == node.at(HOUR - 0.1) == []
    assert node.at(HOUR, HOUR + 1) == node.start(HOUR + 2) == [HOUR]


def test_missed_occurrences_collapse_quickly_and_that_shows(node, caplog):
    node.start(0, "* * * * * *")
    began = time.process_time()
    assert node.start(30 * YEAR + 0.5, "* * * * * *") == [30 * YEAR]
    assert time.process_time() - began < 2
    assert node.status().calendars[0].left_out == ["2027-01-15 08:00:01+00:00", "2057-01-07 08:00:00+00:00"]
    assert "leaves out its occurrences from 2027-01-15 08:00:01" in caplog.text


def test_all_missed_occurrences_happen_in_order_if_that_is_asked_for(node):
    node.start(0, missed="all")
    assert node.start(50.5 * HOUR, missed="all") == [each * HOUR for each in range(1, 51)]


@pytest.mark.parametrize("change", [{"expression": "30 * * * *"}, {"tz": "Asia/Kolkata"}, {"name": "tock"}])
def test_a_changed_calendar_begins_at_the_present(node, change):
    node.start(0)
    assert node.start(DAY + 2000, **change) == []
    assert len(node.at(DAY + 2000 + HOUR)) == 1


def test_another_spelling_and_another_function_are_no_change(node):
    node.start(0, "0 * * * fri")
    assert node.start(HOUR + 5, " 0  * * * FRI", lambda due: tick(due), missed="all") == [HOUR]


def test_a_calendar_that_comes_back_begins_at_the_present(node, caplog):
    node.start(0)
    node.start(10, None)
    assert "Calendar 'tick' of 'erp' is no longer declared" in caplog.text
    assert node.start(DAY + 10) == []


def test_a_function_that_raises_keeps_its_occurrence_through_restarts(node):
    node.start(0, function=lambda due: 1 / 0)
    assert node.at(HOUR, 2 * HOUR, 3 * HOUR) == []
    (problem,) = node.status().problems
    assert "Calendar 'tick' of 'erp' is failing for 2027-01-15 09:00:00+00:00: ZeroDivisionError" in problem
    assert node.start(5.5 * HOUR) == [HOUR, 5 * HOUR]
    assert node.status().problems == []


def test_a_reset_gives_up_a_failing_occurrence(node):
    node.start(0, function=lambda due: 1 / 0 if due.hour == 9 else tick(due))
    node.at(HOUR, 2.5 * HOUR)
    with pytest.raises(UsageError, match="is failing"):
        node.order(NOW)
    node.order(RESET)
    assert node.status().problems == []
    assert node.at(2.5 * HOUR + 1, 3 * HOUR) == [3 * HOUR]
    assert [each["did"] for each in Review(node.context).actions(9)] == ["reset"]


def test_a_reset_that_is_seen_late_repeats_nothing(node):
    node.start(0)
    node.at(HOUR)
    node.exchange.now -= 1
    node.order(RESET)
    assert node.at(HOUR - 0.5, HOUR + 1, 2 * HOUR) == [HOUR, 2 * HOUR]


def test_a_clock_that_was_years_ahead_is_a_problem_until_a_reset(node):
    node.start(0)
    assert node.at(3 * YEAR, 10, HOUR) == [3 * YEAR]
    (problem,) = node.status().problems
    assert "the clock has gone back" in problem and "reset --source erp --calendar tick" in problem
    node.order(RESET)
    assert node.status().problems == []
    assert node.at(HOUR + 1, 2 * HOUR) == [3 * YEAR, 2 * HOUR]


def test_an_operator_adds_occurrences_and_the_timetable_goes_on(node):
    node.start(0)
    node.at(10)
    node.order(NOW)
    assert node.at(11) == [10]
    node.start(20, run=False)
    node.order(NOW)
    node.exchange.now += 1
    node.order(NOW)
    assert node.start(HOUR + 5) == node.start(HOUR + 6) == [10, 20, 21, HOUR]


@pytest.mark.parametrize("seed", range(5))
def test_each_occurrence_happens_once_through_crashes_and_clock_steps(node, seed):
    random, put = Random(seed), feeds.FEEDS.put

    def maybe_crash():
        if random.random() < 0.2:
            raise Abort

    def function(due):
        assert due.timestamp() <= node.exchange.now
        yield from tick(due)
        maybe_crash()

    node.start(now := 0, function=function, missed="all")
    with mock.patch.object(feeds.FEEDS, "put", lambda *arguments: put(*arguments) or maybe_crash()):
        for _ in range(60):
            with suppress(Abort):
                node.at(now := now + random.uniform(-HOUR, 2 * HOUR))
                continue
            node.start(now, function=function, missed="all", run=False)
    node.start(now, missed="all")
    assert node.at(120 * HOUR) == [each * HOUR for each in range(1, 121)]


async def returns_later(due):
    await asyncio.sleep(0)
    return [Tick(1), Deletion(Tick, 2)]


async def yields_later(due):
    yield Tick(1)
    yield Deletion(Tick, 2)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda due: None, []),
        (lambda due: Tick(1), [Tick(1)]),
        (lambda due: Deletion(Tick, 2), [(Tick, 2)]),
        (returns_later, [Tick(1), (Tick, 2)]),
        (yields_later, [Tick(1), (Tick, 2)]),
    ],
)
def test_what_a_function_may_give(function, expected):
    app, seen = topology(function=function)
    with Harness(app) as run:
        run.advance(HOUR + 1)
        assert run.drain().calendars[0].last == "2027-01-15 09:00:00+00:00"
    assert seen == expected


def fails_at_the_end(due):
    yield from map(Tick, range(20_000))
    raise KeyError("last")


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda due: 0, "returned 0; return or yield"),
        (lambda due: [{}], "is not a message"),
        (fails_at_the_end, "last"),
    ],
)
def test_an_occurrence_that_goes_wrong_publishes_nothing_and_ends_a_drain(function, text):
    app, seen = topology(function=function)
    with Harness(app, raises=False) as run:
        run.advance(HOUR)
        with pytest.raises(RestanteError, match=f"Calendar 'tick' of 'erp' is failing .*{text}"):
            run.drain()
    assert seen == []


def test_a_drain_fires_what_is_due_of_each_calendar_and_waits_for_no_more():
    app, seen = topology(missed="all")
    app.sources["erp"].cron("30 9 * * *", tz="UTC", name="daily")(tick)
    with Harness(app) as run:
        run.drain()
        assert run.now < START + 5
        run._exchange.now = START + 3 * HOUR
        run.drain()
        assert run.now < START + 3 * HOUR + 5
    assert sorted(each.at for each in seen) == [HOUR, 1.5 * HOUR, 2 * HOUR, 3 * HOUR]


def test_a_function_that_outlasts_its_interval_is_followed_by_the_latest_occurrence(node):
    def slow(due):
        node.exchange.now += 2.5 * HOUR * (due.hour == 9)
        return tick(due)

    node.start(0, function=slow)
    assert node.at(HOUR, 3.6 * HOUR) == [HOUR, 3 * HOUR]
