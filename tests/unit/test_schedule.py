"""Scheduled messages in the node's store: when they fire, in which order, and what a cancel does."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from restante import Delivery, InvalidMessage, RestanteError, StoreFull, Topology
from restante.actors import driven
from restante.actors.driven import DrivenExchange
from restante.runtime.messages.trace_marks import Mark
from restante.runtime.operations import control
from restante.runtime.operations.review import Review
from restante.runtime.store import schedule, schedule_sweep
from restante.runtime.store.schedule import Counts, Outcome
from tests.support import into_list

MINUTE = timedelta(minutes=1)
STREAM = ("shop", "Note")


@dataclass
class Note:
    id: int
    text: str = ""


@dataclass
class Memo:
    id: int


def notes(topology=None, database=None, **options):
    """A topology, and the list in which its receiver puts what it gets."""
    app, seen = Topology("later", **topology or {}), []
    app.message(key="id", **options)(Note)
    receiver = app.receiver("desk", delivery=Delivery.AT_LEAST_ONCE)
    receiver.handler(Note)(lambda note, ctx: seen.append(note))
    receiver.handler(Note, on="delete")(lambda key, ctx: seen.append(key))
    app.route(app.source("shop", database=database), receiver)
    return app, seen


def read(exchange, function, *arguments, **options):
    with exchange._context.node.read() as txn:
        return function(txn, *arguments, **options)


def test_a_message_fires_at_its_time_and_holds_up_nothing_before(harness):
    app, seen = notes()
    exchange = harness(app)
    start = exchange.now
    exchange.publish(Note(1, "third"), after=2 * MINUTE)
    exchange.publish(Note(1, "second"), at=datetime.fromtimestamp(start + 60, UTC))
    exchange.publisher().delete(Note, 1, after=2 * MINUTE)
    exchange.publish(Note(1, "fourth"), after=2 * MINUTE)
    exchange.publish(Note(1, "first"))
    exchange.drain()
    exchange.advance(start + 59.999 - exchange.now)
    assert seen == [Note(1, "first")] and read(exchange, schedule.totals) == {STREAM: 4}
    exchange.advance(0.002)
    assert seen[1:] == [Note(1, "second")]
    exchange.advance(3600)
    assert seen[2:] == [Note(1, "third"), 1, Note(1, "fourth")] and not read(exchange, schedule.totals)


def test_a_time_in_the_past_means_at_once(harness):
    app, seen = notes()
    exchange = harness(app)
    exchange.publish(Note(2), after=-MINUTE)
    exchange.publish(Note(1), at=datetime(1900, 1, 1, tzinfo=UTC))
    exchange.publish(Note(3), after=timedelta(days=30))
    start = exchange.now
    exchange.drain()
    assert seen == [Note(2), Note(1)] and exchange.now < start + 60


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"at": datetime(2030, 1, 1)}, "at= is 2030-01-01 00:00:00, which has no time zone"),
        ({"at": 5}, "at= is 5; give a datetime"),
        ({"after": 5}, "after= is 5; give a timedelta"),
        ({"after": timedelta.max}, "not before the year 9999"),
        ({"after": MINUTE, "at": datetime.now(UTC)}, "give only one"),
    ],
)
def test_a_time_that_is_not_clear_is_refused(harness, options, text):
    exchange = harness(notes()[0])
    with pytest.raises(InvalidMessage, match=text):
        exchange.publish(Note(1), **options)


def test_a_clock_that_is_set_back_fires_nothing_early_or_twice(harness):
    app, seen = notes()
    exchange = harness(app)
    exchange.publish(Note(1), after=MINUTE)
    exchange.publish(Note(2), after=2 * MINUTE)
    exchange.advance(61)
    exchange._exchange.now -= 3600
    exchange.advance(3650)
    assert seen == [Note(1)]
    exchange._exchange.now += 10**6
    exchange.advance(0)
    assert seen == [Note(1), Note(2)]


def test_a_cancel_has_one_outcome_which_is_kept_for_a_week(harness):
    app, seen = notes()
    exchange = harness(app)
    start = exchange.now
    exchange.publish(Note(1), Note(1), Note(2), Note(3), after=MINUTE)
    exchange.publish(Note(4), after=timedelta(days=30))
    assert (exchange.cancel(Note, 1), exchange.cancel(Note, 1), exchange.cancel(Note, 9)) == (2, 0, 0)
    exchange.advance(100)
    assert exchange.cancel(Note, 2) == 0 and seen == [Note(2), Note(3)]
    assert [read(exchange, schedule.last_outcome, STREAM, key) for key in (1, 2, 3, 4)] == [
        Outcome("cancelled", start + 60, start),
        Outcome("fired", start + 60, exchange.now),
        Outcome("fired", start + 60),
        None,
    ]
    assert read(exchange, schedule.counts) == {STREAM: Counts(fired=2, cancelled=2, too_late=1)}
    exchange.advance(6 * 86400)
    assert read(exchange, schedule.last_outcome, STREAM, 3)
    exchange.advance(3 * 86400)
    assert not read(exchange, schedule_sweep.has_outcomes) and exchange.cancel(Note, 4) == 1


@pytest.mark.parametrize("once", [False, True])
def test_an_id_stays_known_after_a_cancel_but_a_once_key_is_free_again(harness, once):
    app, seen = notes(once=once)
    out = (exchange := harness(app)).publisher()
    assert out.publish(Note(1, "a"), after=MINUTE, id="a") and not out.publish(Note(1, "a"), after=MINUTE, id="a")
    assert out.publish(Note(1, "b"), after=MINUTE) is not once
    assert out.cancel(Note, 1) == 2 - once and not out.publish(Note(1, "a"), after=MINUTE, id="a")
    assert out.publish(Note(1, "c"), after=MINUTE)
    exchange.advance(60)
    assert seen == [Note(1, "c")] and out.cancel(Note, 1) == 0
    assert out.publish(Note(1, "d"), after=MINUTE) is not once


def test_versions_parents_and_wide_keys_come_through_the_wait(harness):
    @dataclass
    class Part:
        code: str
        size: int
        note_id: int
        revision: int

    app, seen = notes()
    app.message(key=("code", "size"), parents={"note_id": Note}, version="revision")(Part)
    app.receivers["desk"].handler(Part)(lambda part, ctx: seen.append(part))
    exchange, wide = harness(app), "x" * 3000
    parts = [Part(wide, 2**70, 1, 5), Part(wide + "y", 1, 1, 1), Part("old", 1, 1, 1)]
    exchange.publish(*parts, after=MINUTE)
    exchange.publish(Note(1), after=MINUTE + timedelta(seconds=1))
    exchange.publish(newer := Part("old", 1, 1, 2))
    assert exchange.cancel(Part, (wide + "y", 1)) == 1
    exchange.advance(62)
    assert seen[0] == Note(1) and sorted(seen[1:], key=repr) == [newer, parts[0]]


def test_pages_list_in_due_order_and_messages_can_be_brought_forward(harness):
    app, seen = notes()
    exchange = harness(app)
    for key in (3, 1, 2):
        exchange.publish(Note(key), after=key * MINUTE)
    first = read(exchange, schedule.page, most=1)
    rest = read(exchange, schedule.page, after=first[0].slot)
    assert [each.key for each in first + rest] == [1, 2, 3] and read(exchange, schedule.next_due) == exchange.now + 60
    assert read(exchange, schedule.of_object, STREAM, 2) == rest[:1]
    with exchange._context.node.write() as txn:
        assert schedule.bring_forward(txn, rest[::-1], exchange.now) == 2
    exchange.advance(0)
    assert seen == [Note(2), Note(3)] and exchange.cancel(Note, 3) == 0 and exchange.cancel(Note, 1) == 1


def fill(out, **options):
    with pytest.raises(StoreFull, match="cancel scheduled messages"):
        for key in range(1000):
            out.publish(Note(key, "x" * 20_000), **options)
    return key


def test_scheduled_messages_fill_the_store_and_still_fire(harness):
    app, seen = notes({"max_bytes": 2**20})
    exchange = harness(app)
    count = fill(exchange.publisher(), after=MINUTE)
    exchange.advance(70)
    assert [note.id for note in seen] == list(range(count)) and count > 30


def test_a_damaged_record_is_named_and_the_others_fire(harness):
    app, seen = notes()
    exchange = harness(app)
    exchange.publish(Note(1), Note(2), Note(3), after=MINUTE)
    with (context := exchange._context).node.write() as txn:
        key, record = list(schedule.DUE.under(txn, b""))[1]
        schedule.DUE.put_all(txn, [(key, record[:-1] + b"?")])
    assert [each.key for each in read(exchange, schedule.page)] == [1, None, 3]
    exchange.advance(61)
    assert seen == [Note(1), Note(3)] and read(exchange, schedule.last_outcome, STREAM, 2).state == "damaged"
    with pytest.raises(RestanteError, match="Scheduled messages of 'shop' were damaged"):
        exchange.drain()
    control.accept(context, Review(context))
    assert exchange.drain().total("applied") == 2


def run_for(app, folder, seconds, *, later=0):
    """Starts an exchange on a folder, lets time pass, and stops it. Returns the problems that its workers show."""
    with closing(DrivenExchange(app, folder)) as exchange:
        exchange.now += later
        for _ in range(seconds):
            exchange.now += 1
            exchange.run()
        return " ".join(filter(None, (heartbeat.problem.text for heartbeat in exchange.heartbeats.values())))


def test_messages_outlast_an_upgrade_and_a_removed_class(tmp_path):
    app, _ = notes()
    app.message(key="id")(Memo)
    app.receivers["desk"].handler(Memo)(lambda memo, ctx: memos.append(memo))
    with closing(DrivenExchange(app, tmp_path / "data")) as exchange:
        exchange.publishers["shop"].publish_many([Memo(1), Note(1, "old")], after=MINUTE)
    upgraded, seen = notes(revision=2)
    upgraded.upgrade(Note, 1)(lambda fields: {**fields, "text": fields["text"].upper()})
    memos = []
    assert not run_for(upgraded, tmp_path / "data", 1, later=60) and seen == [Note(1, "OLD")]
    assert not run_for(app, tmp_path / "data", 1, later=70) and memos == [Memo(1)]


def test_what_is_overdue_in_a_restored_folder_waits_for_an_operator(tmp_path, monkeypatch):
    (app, seen), data = notes(), tmp_path / "data"
    with closing(DrivenExchange(app, data)) as exchange:
        exchange.publishers["shop"].publish_many([Note(1), Note(2)], after=MINUTE)
    shutil.copytree(data, restored := tmp_path / "restored")
    shutil.copytree(data, early := tmp_path / "early")
    assert not run_for(app, data, 1, later=60) and seen == [Note(1), Note(2)]
    assert not run_for(app, early, 1, later=60) and len(seen) == 4  # it was started before they were due
    monkeypatch.setattr(driven, "_START", driven._START + 100)
    assert "the data folder was restored" in run_for(app, restored, 2) and len(seen) == 4
    with closing(DrivenExchange(app, restored)) as exchange:
        assert exchange.publishers["shop"].cancel(Note, 1) == 1
        control.accept(exchange.context, Review(exchange.context))
    assert not run_for(app, restored, 1) and seen[4:] == [Note(2)]


def test_a_message_in_doubt_lets_no_other_be_overtaken(tmp_path, monkeypatch):
    (app, seen), data = notes(), tmp_path / "data"
    with closing(DrivenExchange(app, data)) as exchange:
        exchange.publishers["shop"].publish(Note(1), after=MINUTE)
    shutil.copytree(data, restored := tmp_path / "restored")
    monkeypatch.setattr(driven, "_START", driven._START + 100)
    with closing(DrivenExchange(app, restored)) as exchange:
        exchange.publishers["shop"].publish(Note(2), after=MINUTE)
        exchange.now += 61
        exchange.publishers["shop"].delete(Note, 2)
    assert "the data folder was restored" in run_for(app, restored, 2)
    assert seen == [Note(2), 2]


def test_the_harness_polls_a_sql_outbox_only_while_something_may_write_to_it(harness, new_db):
    db, app = new_db("sqlite"), Topology("notes")
    app.message(key="id")(Note)
    app.source("erp", database=db.url)

    def publish_next(note):
        if note.id < 3:
            with closing(sqlite3.connect(db.path)) as connection, connection:
                exchange.publisher().publish(Note(note.id + 1), db=connection, after=timedelta(days=30))
        times.append(exchange.now - start)

    times, _ = [], into_list(app, classes=[Note], before=publish_next)
    start = (exchange := harness(app)).now
    exchange.publish(Note(1))
    exchange.advance(365 * 86400)  # which would be 300 million polls
    assert times == pytest.approx([0, 30 * 86400, 60 * 86400], abs=1)


@pytest.mark.parametrize("options", [{}, {"once": True}])
def test_an_id_is_kept_until_its_message_is_due_and_for_the_retention_after_that(harness, options):
    out = (exchange := harness(notes({"retention": 60}, **options)[0])).publisher()
    id_ = None if options else "a"
    assert out.publish(Note(1), after=timedelta(hours=2), id=id_)
    for seconds, is_new in [(7000, False), (230, False), (60, True)]:
        exchange.advance(seconds)
        assert out.publish(Note(1), id=id_) == is_new


def test_a_trace_goes_on_after_the_wait(harness):
    exchange = harness(notes()[0])
    (draft,) = exchange.publisher().drafter.drafts([Note(1)], None, exchange.now + 60)
    draft.frame.traces = {0: (mark := Mark(b"t" * 16, b"p" * 8, 7))}
    exchange.publisher().accept([[draft]])
    exchange.advance(60)
    assert [routed.frame.traces for _, routed in exchange._routed] == [{0: mark}]
