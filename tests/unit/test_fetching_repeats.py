"""A fetch repeats no call that must happen once, swallows no message, and is barred no longer than it has to be."""

from dataclasses import dataclass
from datetime import timedelta

import pytest

from restante import Deletion, Delivery, Reject, Topology
from restante.runtime.operations.review import Review
from restante.testing import Harness
from tests.support import into_list
from tests.unit.test_fetching import Erp

DAY = 86400


@dataclass
class Charge:
    id: int
    version: int = 1


@dataclass
class Receipt:
    id: int
    charge: int = 1


def payments(stored, receiver=None, **options):
    app = Topology("shop")
    app.message(key="id", **options)(Charge)
    app.message(key="id", parents={"charge": Charge})(Receipt)
    app.source("erp")
    Erp(app, stored, classes=[Charge])
    return app, into_list(app, classes=[Charge, Receipt], **receiver or {})


def test_a_fetched_command_that_was_lost_is_not_repeated_by_its_publishing():
    app, seen = payments(Charge(1), {"delivery": Delivery.AT_MOST_ONCE}, once=True)
    with Harness(app, raises=False) as harness:
        harness.publish(Receipt(1))
        harness.crash_before_acknowledging()
        harness.advance(30)
        harness.publish(Charge(1), Receipt(2))
        harness.advance(3600)
    assert seen == [Charge(1)]


def test_a_late_version_does_not_let_a_fetch_repeat_a_lost_call():
    app, seen = payments(Charge(1, 2), {"delivery": Delivery.AT_MOST_ONCE}, version="version")
    with Harness(app, raises=False) as harness:
        harness.publish(Charge(1, 2))
        harness.crash_before_acknowledging()
        harness.advance(30)
        harness.publish(Charge(1, 1), Receipt(1))
        harness.advance(3600)
    assert seen == [Charge(1, 2)]


@pytest.mark.parametrize("first", [Charge(1), Receipt(1)])
def test_a_command_does_not_happen_again_after_its_delete(first):
    app, seen = payments(Charge(1), once=True)
    with Harness(app, raises=False) as harness:
        for messages in ([first], [Deletion(Charge, 1)], [Charge(1)], [Receipt(2)]):
            harness.publish(*messages)
            harness.advance(2 * DAY)
        assert harness.retry() == 1
        harness.advance(3600)
    assert seen.count(Charge(1)) == 1 and (Charge, 1) in seen


def test_a_command_that_another_source_has_scheduled_is_not_fetched_early():
    app, seen = payments(Charge(1), once=True, scope="shared")
    app.route(app.source("web"), app.receivers["warehouse"], classes=[Charge])
    with Harness(app, raises=False) as harness:
        harness.publish(Charge(1, 2), source="web", after=timedelta(hours=1))
        harness.publish(Receipt(1), source="erp")
        harness.advance(3500)
        assert seen == []
        harness.advance(200)
    assert seen == [Charge(1, 2), Receipt(1)]


def test_a_command_whose_delete_is_scheduled_is_fetched():
    app, seen = payments(Charge(1), once=True)
    with Harness(app) as harness:
        harness.publisher().delete(Charge, 1, after=timedelta(days=30))
        harness.publish(Receipt(1))
        harness.drain()
    assert seen == [Charge(1), Receipt(1)]


def test_a_calendars_message_is_handled_although_it_says_what_was_fetched():
    app, seen = payments(Charge(1))
    app.sources["erp"].cron("@hourly", tz="UTC", name="hourly")(lambda due: Charge(1))
    with Harness(app) as harness:
        harness.publish(Receipt(1))
        harness.advance(3660)
    assert seen == [Charge(1), Receipt(1), Charge(1)]


def test_the_fetched_state_is_published_to_some_effect_after_an_edit():
    refused = [Charge(1)]

    def check(message):
        if message in refused:
            raise Reject("no")

    app, seen = payments(Charge(1), {"before": check})
    with Harness(app, raises=False) as harness:
        harness.publish(Receipt(1))
        harness.drain()
        Review(harness._context).edit(*harness.failures(), Charge(1, 9))
        harness.drain()
        refused.clear()
        harness.publish(Charge(1))
        harness.drain()
    assert seen == [Charge(1, 9), Receipt(1), Charge(1)]


def test_a_delete_bars_a_fetch_for_a_day_although_a_child_has_asked_meanwhile():
    app, seen = payments(Charge(1))
    with Harness(app, raises=False) as harness:
        harness.publish(Deletion(Charge, 1), Receipt(1))
        harness.advance(DAY + 60)
        assert seen == [(Charge, 1)]
        harness.publish(Receipt(2))
        harness.drain()
    assert seen[1] == Charge(1) and len(seen) == 4


@pytest.mark.parametrize("version", [2, 9])
def test_a_newer_version_is_fetched_after_a_delete_and_an_older_one_is_not(version):
    app, seen = payments(Charge(1, version), version="version")
    with Harness(app, raises=False) as harness:
        harness.publish(Deletion(Charge, 1, 3))
        harness.advance(2 * DAY)
        harness.publish(Receipt(1))
        harness.advance(3600)
    assert seen[1:] == [Charge(1, 9), Receipt(1)] * (version == 9)


def test_a_retry_fetches_the_version_that_a_tables_filter_had_left_out(new_db):
    db = new_db(
        "sqlite", "CREATE TABLE c (id int PRIMARY KEY, version int); CREATE TABLE r (id int PRIMARY KEY, charge int)"
    )
    app, hidden = payments(Charge(1), version="version")[0], [Charge]
    tables = app.receiver("tables", database=db.url)
    tables.table(Charge, "c")
    tables.table(Receipt, "r")
    app.route(app.sources["erp"], tables, where=lambda each: type(each) not in hidden)
    with Harness(app, raises=False) as harness:
        harness.publish(Receipt(1))
        harness.advance(3600)
        hidden.clear()
        assert harness.retry() == 1
        harness.drain()
    assert db.count("c") == db.count("r") == 1
