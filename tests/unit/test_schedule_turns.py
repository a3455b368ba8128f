"""A message that is due stays ahead of what is published later for its object, however far firing lags."""

from datetime import timedelta

import pytest

from restante import Deletion
from restante.connectors.sql.outbox import feed
from restante.runtime.operations.why import Why
from restante.runtime.scheduling.pool import DEFERRAL, FORMATION, PROCESSING, RECEIVING, ROUTING, SENDING
from restante.runtime.store import schedule
from tests.unit.test_cancels import ask, run_only, timers
from tests.unit.test_schedule import MINUTE, Note, notes, read


def sleep(exchange, seconds):
    """Time passes while no worker runs."""
    exchange._exchange.now += seconds


def of(key, seen):
    return [getattr(each, "text", "deleted") for each in seen if getattr(each, "id", each) == key]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("way", ["direct", "a row a round", "one round"])
def test_each_message_takes_its_place_by_its_time(harness, new_db, monkeypatch, way, is_stored):
    monkeypatch.setattr(feed, "ROWS_A_ROUND", 1 if way == "a row a round" else 1024)
    db = None if way == "direct" else new_db()
    app, seen = notes(database=db and db.url)
    out, options = (exchange := harness(app)).publisher(), {"db": db and db.connection}
    for minutes in (3, 1, 100):
        out.publish_many([Note(key, f"at {minutes}") for key in (1, 2, 3, 4)], after=minutes * MINUTE, **options)
    if is_stored:
        exchange.drain()
    out.publish(Note(1, "0"), **options)
    out.cancel(Note, 4, **options)
    sleep(exchange, 120)
    out.publish_many([Note(1, "2"), Note(4, "2"), Note(1, "2 again"), Deletion(Note, 2)], **options)
    sleep(exchange, 120)
    out.publish(Note(1, "4"), **options)
    out.publish(Note(1, "past"), after=-10 * MINUTE, **options)
    out.publish(Note(1, "last"), **options)
    exchange.drain()
    assert of(1, seen) == ["0", "at 1", "2", "2 again", "at 3", "4", "past", "last"]
    assert [of(key, seen) for key in (2, 3, 4)] == [["at 1", "deleted", "at 3"], ["at 1", "at 3"], ["2"]]
    assert read(exchange, schedule.counts)["shop", "Note"] == schedule.Counts(fired=6, cancelled=3)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_formed_message_waits_until_the_sql_outbox_has_been_read(harness, new_db, is_cancelled):
    app, seen = notes(database=(db := new_db()).url, priority=9)
    app.sources["shop"].former(Note)(lambda key: Note(key, "formed"))
    out = (exchange := harness(app)).publisher()
    out.publish(Note(1, "scheduled"), after=MINUTE)
    exchange.drain()
    out.register(Note, 1)
    if is_cancelled:
        out.cancel(Note, 1, db=db.connection)
    sleep(exchange, 120)
    exchange.drain()
    assert of(1, seen) == ["scheduled"] * (not is_cancelled) + ["formed"]


def test_a_handlers_message_follows_its_timer_that_was_due(harness):
    app, seen = timers()
    app.message(key="id")(Memo := type("Memo", (Note,), {}))
    app.receivers["desk"].handler(Memo)(lambda memo, ctx: ctx.publish(Note(1, "later")))
    ask(exchange := harness(app), "timer")
    exchange.drain()
    sleep(exchange, 120)
    exchange.publish(Memo(1))
    run_only(exchange, SENDING, ROUTING, RECEIVING, DEFERRAL, PROCESSING)
    run_only(exchange, FORMATION)
    exchange.drain()
    assert seen == ["timer", "later"]


def test_why_gives_the_time_at_which_a_cancel_was_made(harness, new_db):
    out = (exchange := harness(notes(database=(db := new_db()).url)[0])).publisher()
    out.publish(Note(1), after=timedelta(hours=1), db=db.connection)
    out.cancel(Note, 1, db=db.connection)
    sleep(exchange, 7200)
    exchange.drain()
    (finding,) = Why(exchange._context).about("Note", [1], [])
    assert "09:00:00" in finding.text and "cancelled at 2027-01-15 08:00:00" in finding.text
