"""Schedules and cancels on their way to the store: from handlers, through the SQL outbox, and from async code."""

import asyncio
from dataclasses import dataclass

import pytest

from restante import AsyncPublisher, Delivery, Reject, Topology, Unavailable
from restante.connectors.sql.outbox import feed
from restante.runtime.faults.calling import Abort
from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.packing import unpack
from restante.runtime.publishing import sql_outbox
from restante.runtime.publishing.calls import merged, share_of_each
from restante.runtime.scheduling.pool import DEFERRAL, FORMATION, PROCESSING, RECEIVING, ROUTING, SENDING, Worker
from restante.runtime.store import schedule
from restante.topology.errors import DamagedRecord
from tests.unit.test_async_publisher import run_exchange
from tests.unit.test_schedule import MINUTE, Note, fill, notes, read


@dataclass
class Request:
    id: int
    steps: str


def timers(database=None, delivery=Delivery.EFFECTIVELY_ONCE, during=lambda request: None, workers=1):
    """A receiver that arms and cancels Note 1 for itself, as each request says."""
    app, seen = Topology("timers"), []
    app.message(key="id")(Request)
    app.message(key="id")(Note)
    desk = app.receiver("desk", database=database, delivery=delivery, workers=workers)
    app.route(app.source("shop"), desk)
    app.route(desk, desk, classes=[Note])

    @desk.handler(Request)
    def obey(request, ctx):
        during(request)
        for step in request.steps.split():
            if step == "raise":
                raise Reject("no")
            ctx.cancel(Note, 1) if step == "cancel" else ctx.publish(Note(1, step), after=MINUTE)

    @desk.handler(Note)
    def hear(note, ctx):
        seen.append(note.text)
        if note.text.startswith("again"):
            ctx.publish(Note(1, note.text.removeprefix("again")), after=MINUTE)

    return app, seen


def ask(exchange, *steps):
    exchange.publisher("shop").publish_many(Request(number, own) for number, own in enumerate(steps))


def run_only(exchange, *stages):
    driven = exchange._exchange
    for _ in range(8):
        for worker in (worker for worker in driven.heartbeats if worker.stage in stages):
            driven.step(worker)


@pytest.mark.parametrize(
    ("calls", "fired"),
    [
        (["a cancel b"], ["b"]),
        (["a", "b cancel"], []),
        (["a", "cancel", "b", "c"], ["b", "c"]),
        (["a", "cancel b raise"], ["a"]),
    ],
)
def test_a_handlers_schedules_and_cancels_keep_their_order_and_need_its_success(harness, calls, fired):
    app, seen = timers()
    ask(exchange := harness(app), *calls)
    exchange.advance(59)
    assert not seen
    exchange.advance(1)
    assert seen == fired


def test_a_chain_of_messages_to_oneself_fires_each_at_its_time(harness):
    app, seen = timers()
    ask(exchange := harness(app), "againagain!")
    exchange.advance(179)
    assert seen == ["againagain!", "again!"]
    exchange.advance(1)
    assert seen[2:] == ["!"]


@pytest.mark.parametrize("stuck_in", ["the target", "a report", "a crash report", "the pool"])
def test_a_handlers_cancel_that_committed_in_time_wins(harness, new_db, stuck_in):
    def die(*_):
        raise Abort

    if stuck_in == "a crash report":
        app, seen = timers(None, Delivery.AT_MOST_ONCE, lambda request: request.steps or die())
    else:
        app, seen = timers(new_db().url)
    ask(exchange := harness(app), "a")
    exchange.advance(30)
    ask(exchange, "cancel", "")
    run_only(exchange, SENDING, ROUTING, RECEIVING, DEFERRAL)
    if stuck_in in ("the target", "a crash report"):
        exchange._exchange.stages[worker := Worker(PROCESSING, "desk", 0)].file_reports = die
        with pytest.raises(Abort):
            run_only(exchange, PROCESSING)
        exchange._exchange.restart(worker)
    else:
        run_only(exchange, PROCESSING, *[DEFERRAL] * (stuck_in == "the pool"))
    exchange._exchange.now += 3600
    run_only(exchange, FORMATION)
    if stuck_in != "the pool":
        exchange._exchange.now += 6
        run_only(exchange, FORMATION)
        assert "a cancel may be in a batch" in exchange._exchange.heartbeats[FORMATION, "desk", 0].problem.text
    exchange.drain()
    assert not seen and read(exchange, schedule.counts)["desk", "Note"].cancelled == 1


@pytest.mark.parametrize(("first", "second", "fired"), [("a", "cancel", []), ("cancel", "b", ["b"])])
def test_schedules_and_cancels_keep_the_order_of_their_commits_when_a_worker_reports_late(
    harness, new_db, first, second, fired
):
    def die(*_):
        raise Abort

    called = []
    app, seen = timers(new_db().url, during=lambda request: called.append(request.steps), workers=2)
    driven, workers = (exchange := harness(app))._exchange, [Worker(PROCESSING, "desk", number) for number in (0, 1)]
    exchange.advance(1)
    for number, steps in enumerate((first, second)):
        exchange.publisher("shop").publish(Request(number, steps))
        driven.now += 0.2  # so that sending has stopped gathering
        run_only(exchange, SENDING, ROUTING, RECEIVING, DEFERRAL)
    driven.stages[workers[0]].file_reports = die
    with pytest.raises(Abort):
        driven.step(workers[0])
    driven.restart(workers[0])
    driven.step(workers[1])
    assert called == [first, second]
    run_only(exchange, DEFERRAL, FORMATION)
    exchange.advance(61)
    assert seen == fired


def test_a_cancel_wins_although_the_clock_had_been_ahead_before(harness):
    app, seen = timers()
    ask(exchange := harness(app), "a")
    exchange.advance(1)
    exchange._exchange.now += 3600
    exchange.drain()
    exchange._exchange.now -= 3600
    ask(exchange, "b")
    exchange.advance(1)
    ask(exchange, "cancel")
    run_only(exchange, SENDING, ROUTING, RECEIVING, DEFERRAL)
    run_only(exchange, PROCESSING)
    exchange._exchange.now += 7200
    run_only(exchange, FORMATION)
    exchange.drain()
    assert seen == ["a"] and read(exchange, schedule.counts)["desk", "Note"].cancelled == 1


def test_a_slow_handler_holds_up_no_due_message(harness, new_db):
    def dawdle(request):
        if request.steps == "cancel":
            exchange._exchange.now += 3600
            run_only(exchange, FORMATION)

    app, seen = timers(new_db().url, during=dawdle)
    ask(exchange := harness(app), "a")
    exchange.advance(1)
    ask(exchange, "cancel")
    exchange.drain()
    assert seen == ["a"] and read(exchange, schedule.counts)["desk", "Note"].too_late == 1


def with_outbox(harness, db, topology=None, **options):
    app, seen = notes(topology, db.url, **options)
    return (exchange := harness(app)), exchange.publisher(), seen


@pytest.mark.parametrize("rows_a_round", [1, 1024])
def test_rows_keep_their_order_and_a_cancel_that_committed_in_time_wins(
    harness, new_db, kind, rows_a_round, monkeypatch
):
    monkeypatch.setattr(feed, "ROWS_A_ROUND", rows_a_round)
    exchange, out, seen = with_outbox(harness, db := new_db(kind))
    out.publish_many([Note(1), Note(2), Note(3)], after=MINUTE)
    exchange.drain()
    db("BEGIN")
    out.cancel(Note, 3, db=db.connection)
    db("ROLLBACK")
    db("BEGIN")
    out.publish(Note(4), after=MINUTE, db=db.connection)
    out.publish(Note(5), db=db.connection)
    assert [out.cancel(Note, key, db=db.connection) for key in (2, 4)] == [None, None]
    out.publish(Note(2, "anew"), after=MINUTE, db=db.connection)
    db("COMMIT")
    assert out.cancel(Note, 1) is None  # it must not overtake those rows
    exchange._exchange.now += 3600
    exchange.drain()
    assert seen == [Note(5), Note(3), Note(2, "anew")]


def test_a_once_key_that_a_cancel_has_freed_can_be_published_in_the_same_round(harness, new_db):
    exchange, out, seen = with_outbox(harness, db := new_db(), once=True)
    out.publish(Note(1, "later"), after=MINUTE, db=db.connection)
    out.publish(Note(1, "a duplicate"), db=db.connection)
    out.cancel(Note, 1, db=db.connection)
    out.publish(Note(1, "now"), db=db.connection)
    exchange.drain()
    assert seen == [Note(1, "now")] and not read(exchange, schedule.totals)


def test_due_messages_wait_visibly_while_the_database_is_away(harness, new_db, monkeypatch):
    def refuse(*_):
        raise Unavailable("It is away.")

    exchange, out, seen = with_outbox(harness, new_db())
    out.publish(Note(1), after=MINUTE / 60)
    exchange.advance(0.5)
    with monkeypatch.context() as away:
        away.setattr(feed.OutboxFeed, "_has_news", refuse)
        away.setattr(feed.OutboxFeed, "_pull", refuse)
        exchange.advance(2)
        assert "are due, and wait" in exchange._exchange.heartbeats[FORMATION, "shop", 0].problem.text and not seen
    exchange.advance(10)
    assert seen == [Note(1)]


def test_a_store_that_is_full_of_due_messages_takes_the_rows_that_they_wait_for(harness, new_db):
    exchange, out, seen = with_outbox(harness, db := new_db(), {"max_bytes": 2**20})
    exchange.drain()
    count = fill(out, after=MINUTE)
    out.publish(Note(-1, "x" * 50_000), db=db.connection)
    out.cancel(Note, 0, db=db.connection)
    exchange._exchange.now += 60
    exchange.drain()
    assert [note.id for note in seen] == [-1, *range(1, count)]


def test_a_row_that_comes_again_cancels_no_later_message_and_revives_none(harness, new_db):
    exchange, out, seen = with_outbox(harness, db := new_db(), once=True)
    out.cancel(Note, 1, db=db.connection)
    out.publish(Note(2), after=MINUTE, db=db.connection)
    out.cancel(Note, 2, db=db.connection)
    bodies = db.column("SELECT body FROM restante_outbox")
    out.publish(Note(1), after=MINUTE, db=db.connection)
    exchange.drain()
    for body in bodies:
        db("INSERT INTO restante_outbox (nonce, reader, body) VALUES (7, 'later/shop', ?)", body)
    exchange._exchange.now += 60
    exchange.drain()
    assert seen == [Note(1)]


def test_rows_that_could_not_be_read_keep_their_place_among_schedules_and_cancels(harness, new_db, monkeypatch):
    exchange, out, seen = with_outbox(harness, db := new_db())
    out.publish(Note(1, "before"), after=MINUTE, db=db.connection)
    with monkeypatch.context() as later:
        later.setattr(sql_outbox, "TIMED_FORMAT", 99)
        out.cancel(Note, 1, db=db.connection)
        out.publish_many([Note(2), Note(3), Note(4)], after=MINUTE, db=db.connection)
        out.cancel(Note, 4, db=db.connection)
    out.publish(Note(1, "after"), after=MINUTE, db=db.connection)
    out.cancel(Note, 2, db=db.connection)
    assert exchange.drain().total("failed") == 3
    monkeypatch.setattr(sql_outbox, "TIMED_FORMAT", 99)
    exchange.retry()
    exchange._exchange.now += 60
    exchange.drain()
    assert sorted(seen, key=repr) == [Note(1, "after"), Note(3)]


def test_only_what_has_a_timing_has_a_form_that_earlier_releases_refuse(harness):
    drafter = harness(notes()[0]).publisher().drafter
    drafts = [*drafter.drafts([Note(1)]), *drafter.drafts([Note(1)], None, 5.0), drafter.cancel(Note, [1])]
    assert [unpack(sql_outbox.encode([draft], []))[0] for draft in drafts] == [1, 2, 2]
    for follow_up in drafts[1:]:
        with pytest.raises(DamagedRecord, match="upgrade Restante"):
            FrameView(follow_up.stored()[0])


def test_calls_that_share_a_commit_keep_their_order_and_get_their_own_counts(harness):
    app, seen = notes()
    out = (exchange := harness(app)).publisher()
    due, cancel = exchange.now + 60, out.call_to_cancel(Note, 1)
    calls = [out.call_for(Note(1, text), None, due) for text in "ab"]
    calls += [cancel, cancel, out.call_for(Note(1, "c"), None, due), out.call_for(Note(1, "d"), None)]
    shares = share_of_each(calls, out.commit(merged(calls)))
    assert [share.cancelled for share in shares] == [{}, {}, {0: 2}, {0: 0}, {}, {}]
    exchange.advance(60)
    assert [note.text for note in seen] == ["d", "c"]


def test_async_calls_schedule_and_cancel(tmp_path):
    app, seen = notes({"data_dir": tmp_path / "data"})

    async def publish():
        async with AsyncPublisher(app, "shop") as out:
            many = [Note(key) for key in range(5000)]
            for given in (many[:2], many, iter(many[:2])):
                await out.publish_many(given, after=10**7 * MINUTE)
            await out.publish(Note(1), after=10**7 * MINUTE)
            await out.delete(Note, 1, after=10**7 * MINUTE)
            return await out.cancel(Note, 1)

    assert asyncio.run(publish()) == 5
    run_exchange(app)
    assert not seen
