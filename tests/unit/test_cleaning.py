"""Settled messages do not stay readable, and cleaning them away changes nothing else."""

import pytest

from restante import Deletion
from restante.runtime.ledger import hints, queueing
from restante.runtime.ledger.queues import ReadyLane
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations import audit, cleaning, control, daily_cleaning
from restante.runtime.operations.daily_cleaning import DAY, WEEK, DailyCleaning
from restante.runtime.store import pool_cleaning
from restante.topology.errors import RestanteError, StoreFull
from tests.erasing import FIELD, KEY, SCHEMA, Person, Reading, Seat, Visit, clinic, holding, running, stopped
from tests.support import status_of


def come_and_go(run):
    """Leaves the key in each kind of hint, and the fields beside a stuck neighbour and in the log of actions."""
    run.publish(Person("stuck", "bad"), Person(KEY, f"{FIELD} remember"), Seat(KEY, 1, FIELD), Seat("stays", 1))
    run.publish(Person(f"{KEY} hidden", "hidden"), Deletion(Seat, (KEY, 1)))
    run.publish(*(Visit(f"v{n}", "stuck") for n in range(70)), Visit(KEY, "stuck", FIELD))
    run.publish(Deletion(Visit, KEY), Deletion(Person, KEY), Deletion(Person, f"{KEY} hidden"))
    run.review.record("edit", ["desk"], objects=["Person 'other'"], before={"note": FIELD})


@pytest.mark.parametrize("is_running", [False, True])
def test_nothing_is_left_of_deleted_objects_and_the_backlog_goes_on(new_db, monkeypatch, is_running):
    monkeypatch.setattr(pool_cleaning, "_WORK_A_SLICE", 10)
    app, seen = clinic(new_db("sqlite", SCHEMA).url)
    app.sources["erp"].formers.clear()  # or a delete would be remembered for a day, against a fetch
    with running(app) as run:
        come_and_go(run)
        assert len(holding(KEY)) > 2
        if is_running:
            cleaning.compact(run.context)
    if not is_running:
        cleaning.compact(stopped(app))
    assert holding("zq-") == [] and audit.damage(stopped(app)) == []
    with running(app) as run:
        assert run.review.actions(1)[0]["objects"] == ("Person 'other'",)
        run.review.edit(*run.stuck("Person", "stuck"), Person("stuck"))
        run.settle()
    assert not status_of(app).unsettled and Visit("v69", "stuck") in seen


def test_a_paused_class_keeps_no_key_of_what_is_settled():
    app, seen = clinic()
    with running(app) as run:
        run.publish(Visit(KEY, "broken"), Visit(KEY, None), Deletion(Visit, KEY), Visit("v", "broken"))
        control.pause(run.context, run.review, ["desk"], "Visit")
        ledger = run.exchange.stages[run.context.layout.deferral("desk")]._loaded.journal.ledger
        queueing.enqueue(
            ledger, ReadyLane("Visit", PUT, 1), [ObjectId.of("Visit", KEY)]
        )  # as a rise in priority leaves
        cleaning.compact(run.context)
        assert holding(KEY) == []
        control.resume(run.context, run.review, ["desk"], "Visit")
        run.publish(Person("broken"))
    assert seen[-1] == Visit("v", "broken")


def test_the_list_of_possible_children_keeps_only_those_that_a_delete_must_wait_for():
    app, seen = clinic()
    app.receivers["desk"].exists(Person)(lambda key, ctx: True)
    with running(app) as run:
        run.publish(Visit("stuck", None, "bad"), Visit(KEY, None), Deletion(Visit, KEY))
        cleaning.compact(run.context)
        assert holding(KEY) == []
        run.publish(Deletion(Person, "p"))
        assert (Person, "p") not in seen
        run.discard("Visit", "stuck")
    assert seen[-1] == (Person, "p")


def test_a_tombstone_stays_without_the_fields():
    app, seen = clinic()
    with running(app) as run:
        run.publish(Reading(KEY, 1, FIELD), Deletion(Reading, KEY, version=3))
        cleaning.compact(run.context)
        assert holding(FIELD) == []
        run.publish(Reading(KEY, 2))
    assert seen[-1] == (Reading, KEY)


def test_space_is_given_back():
    with running(clinic()[0]) as run:
        run.publish(*(Person("same", "x" * 10_000) for _ in range(300)))
        sizes = cleaning.compact(run.context)["node.lmdb"]
    assert sizes.before > 3_000_000 and sizes.after < 300_000


def after(seconds, run, daily=None):
    """Whether the fields are still there when a cluster has run at that time."""
    run.exchange.now += seconds
    daily = daily or DailyCleaning(run.context)
    for _ in range(4):
        daily.advance()
        run.exchange.run()
    return bool(holding(FIELD))


@pytest.fixture
def run():
    with running(clinic()[0]) as run:
        daily_cleaning.begin(run.context)
        run.publish(Person("p", FIELD))
        yield run


def test_it_happens_daily_whatever_the_restarts_and_the_clock(run):
    assert after(DAY / 2, run)
    daily_cleaning.begin(run.context)
    assert not after(DAY / 2, run)
    run.publish(Person("p", FIELD))
    assert after(DAY / 2, run) and not after(-2 * DAY, run)


def test_a_large_store_is_put_off_but_not_for_ever(run, monkeypatch):
    monkeypatch.setattr(daily_cleaning, "LARGE_BYTES", 1)
    assert after(WEEK - DAY, run) and not after(DAY, run)


@pytest.mark.parametrize(
    ("owner", "name", "error"), [(cleaning, "rewrite", StoreFull("no room")), (hints, "drop_settled", KeyError("flaw"))]
)
def test_a_failure_is_logged_and_tried_again_while_messages_flow(run, monkeypatch, caplog, owner, name, error):
    def fail(*_):
        raise error

    daily = DailyCleaning(run.context)
    with monkeypatch.context() as patched:
        patched.setattr(owner, name, fail)
        after(DAY, run, daily)
        with pytest.raises(RestanteError, match=error.args[0]):
            cleaning.compact(run.context)
        run.publish(Person("next"))
    assert "will be tried again" in caplog.text and error.args[0] in caplog.text
    assert status_of(run.context.app).counts("desk")["applied"] == 2
    run.publish(Person("stuck", "bad"), Person("p", FIELD))
    for is_kept in (True, False):
        after(1800, run, daily)
        assert (run.context.pool("desk").path.name in holding(FIELD)) == is_kept
