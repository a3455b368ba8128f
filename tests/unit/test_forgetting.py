"""`forget` leaves no byte of an object, or says what is left; and the exchange is not silently wrong afterwards."""

import itertools
import shutil
from pathlib import Path
from unittest import mock

import pytest

from restante import Deletion, Topology
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.forgetting import at_receiver, procedure
from restante.runtime.scheduling.pool import DEFERRAL, FORMATION, PROCESSING, RECEIVING, SENDING, KeyLane
from restante.runtime.store import node, registered_keys
from restante.runtime.store.lmdb_file import LmdbFile
from restante.runtime.store.unformed import Received
from restante.topology.errors import RestanteError, UsageError
from tests.erasing import (
    FIELD,
    KEY,
    LATER,
    SCHEMA,
    Letter,
    Payment,
    Person,
    Reading,
    Seat,
    Visit,
    clinic,
    forget,
    holding,
    running,
    stopped,
)
from tests.support import Customer, Invoice, into_list, shop, shop_schema, status_of
from tests.unit.test_late_filters import customers, keys_in
from tests.unit.test_mixed_deletes import fails_once

LONG = f"{KEY}-" * 80
OTHERS = [Person(f"other-{n}") for n in range(70)]


def applied(run):
    run.publish(*OTHERS, Person(KEY, FIELD), Person(KEY, f"{FIELD} remember"))


def deleted(run):
    applied(run)
    run.publish(Deletion(Person, KEY))


def discarded(run):
    run.publish(Person(KEY, f"{FIELD} bad"))
    run.discard("Person", KEY)


def edited(run):
    run.publish(Person(KEY, f"{FIELD} bad"))
    run.review.edit(*run.stuck("Person", KEY), Person(KEY, FIELD))
    run.review.record("edit", ["desk"], objects=[f"Person {KEY!r}"], before={"note": FIELD})
    run.settle()


def superseded(run):
    run.publish(Visit(KEY, "absent", FIELD), Visit(KEY, None, FIELD))


def filtered(run):
    run.publish(*OTHERS, Person(KEY, f"{FIELD} hidden"))


def cancelled(run):
    run.out.publish(Person(KEY, FIELD), after=LATER)
    run.out.cancel(Person, KEY)


def fired(run):
    run.out.publish(Person(KEY, FIELD), after=LATER)
    run.exchange.now += LATER.total_seconds()
    run.settle()


def fetched(run):
    run.publish(Visit("v", KEY))


def registered(run):
    run.out.register(Person, "other", KEY)
    run.settle()


def unformed(run):
    run.out.register(Person, f"{KEY} broken")
    run.settle()
    run.discard("Person", f"{KEY} broken")


def never_came(run):
    run.publish(Visit("v", f"{KEY} absent"))
    run.discard("Visit", "v")


def asked_for_in_vain(run):
    run.out.publish(Visit("v", KEY))
    without(DEFERRAL)(run)
    without(RECEIVING)(run)
    assert run.review.decide("discard", run.stuck("Visit", "v")).total()


def during_a_resend(run):
    with run.context.node.write() as txn:
        registered_keys.register(txn, KeyLane("erp", "Person", "desk"), ["other"], run.exchange.now)
    without(FORMATION)(run, Person(KEY, FIELD))


def among_many_waiters(run):
    run.publish(*(Visit(f"v{n}", "broken") for n in range(70)), Visit(KEY, "broken", FIELD))
    run.discard("Visit", KEY)


def beside_a_stuck_neighbour(run):
    run.publish(Person("stuck", "bad"), Person(KEY, FIELD))


PATHS = {
    "applied": (applied, "Person", KEY),
    "deleted": (deleted, "Person", KEY),
    "discarded": (discarded, "Person", KEY),
    "edited": (edited, "Person", KEY),
    "superseded": (superseded, "Visit", KEY),
    "filtered": (filtered, "Person", KEY),
    "cancelled": (cancelled, "Person", KEY),
    "fired": (fired, "Person", KEY),
    "fetched": (fetched, "Person", KEY),
    "registered": (registered, "Person", KEY),
    "unformed": (unformed, "Person", f"{KEY} broken"),
    "never came": (never_came, "Person", f"{KEY} absent"),
    "asked for in vain": (asked_for_in_vain, "Person", KEY),
    "during a resend": (during_a_resend, "Person", KEY),
    "among many waiters": (among_many_waiters, "Visit", KEY),
    "beside a stuck neighbour": (beside_a_stuck_neighbour, "Person", KEY),
    "a parent": (lambda run: run.publish(Person(KEY, FIELD), Visit("v", KEY), Visit("w", KEY)), "Person", KEY),
    "a child": (lambda run: run.publish(Person("p"), Visit(KEY, "p", FIELD)), "Visit", KEY),
    "once": (lambda run: run.publish(Payment(KEY, FIELD)), "Payment", KEY),
    "a tombstone": (lambda run: run.publish(Reading(KEY, 1, FIELD), Deletion(Reading, KEY, version=2)), "Reading", KEY),
    "composite": (lambda run: run.publish(Seat("a", 3), Seat(KEY, 3, FIELD)), "Seat", f"{KEY},3"),
    "long": (lambda run: run.publish(Person(LONG, f"{FIELD} remember"), Visit("v", LONG)), "Person", LONG),
}


@pytest.mark.parametrize(("path", "name", "key"), PATHS.values(), ids=PATHS)
def test_no_byte_is_left_and_the_exchange_goes_on(new_db, path, name, key):
    db = new_db("sqlite", SCHEMA)
    app, seen = clinic(db.url)
    with running(app) as run:
        path(run)
    before = status_of(app).counts("desk")
    assert holding(KEY)
    assert forget(app, name, key).remains == [] and holding("zq-") == []
    assert status_of(app).counts("desk") == before
    with running(app) as run:
        run.publish(Visit("new", "next"), Person("next"), Seat("next", 1))
        assert run.review.actions(1)[0]["objects"] == (name,)
    assert Visit("new", "next") in seen and ("next",) in db("SELECT hall FROM seats")


def test_a_follow_up_is_another_object_and_is_named_until_that_is_forgotten_too():
    app, seen = clinic()
    with running(app) as run:
        run.publish(Person(KEY, f"{FIELD} write"))
    assert Letter(KEY, FIELD) in seen
    (left,) = forget(app, "Person", KEY).remains
    assert left.startswith("post-") and "Forget those objects too" in left
    assert forget(app, "Letter", KEY).remains == [] and holding("zq-") == []


def without(*stages):
    def run_on(run, *messages):
        run.out.publish_many(messages)
        for _ in range(5):
            for worker in run.exchange.stages:
                if worker.stage not in stages:
                    run.exchange.step(worker)
            run.exchange.now += 0.1

    return run_on


OBSTACLES = {
    "accepted": (lambda run: without(SENDING)(run, Person(KEY)), "is on its way"),
    "a child on its way": (
        lambda run: without(RECEIVING)(run, Visit("v", KEY)),
        "Visit 'v', which refers to it, is on",
    ),
    "in the pool": (lambda run: without(DEFERRAL)(run, Person(KEY)), "is unsettled at 'desk'"),
    "in a batch": (lambda run: without(PROCESSING)(run, Person(KEY)), "is unsettled at 'desk'"),
    "failed": (lambda run: run.publish(Person(KEY, "bad")), f"restante errors APP discard Person {KEY}"),
    "a failed child": (lambda run: run.publish(Visit("v", KEY, "bad")), "restante errors APP discard Visit v"),
    "a key like an option": (lambda run: run.publish(Visit("-v", KEY, "bad")), "errors APP discard -- Visit -v"),
    "a child that is leaving": (
        lambda run: (run.publish(Visit("v", KEY)), run.publish(Visit("v", None, "bad"))),
        "Visit 'v', which refers to it, is unsettled",
    ),
    "registered": (lambda run: run.out.register(Person, KEY), "is registered at 'erp'"),
    "scheduled": (lambda run: run.out.publish(Person(KEY), after=LATER), f"scheduled APP cancel Person {KEY}"),
    "a scheduled child": (lambda run: run.out.publish(Visit("v", KEY), after=LATER), "scheduled APP cancel Visit v"),
}


@pytest.mark.parametrize(("path", "text"), OBSTACLES.values(), ids=OBSTACLES)
def test_an_unsettled_message_with_the_key_is_named_with_its_way_out(path, text):
    app, _ = clinic()
    with running(app) as run:
        path(run)
    with pytest.raises(RestanteError, match="cannot be forgotten yet") as refusal:
        forget(app, "Person", KEY)
    assert text in str(refusal.value) and holding(KEY)


def test_a_follow_up_that_has_not_left_its_pool_and_a_failed_former_are_obstacles():
    app, _ = clinic()
    with running(app) as run:
        run.out.register(Person, "broken")
        run.settle()
        without(FORMATION)(run, Person(KEY, "write"))
    with pytest.raises(RestanteError, match="published by a handler at 'desk'"):
        forget(app, "Letter", KEY)
    with pytest.raises(RestanteError, match="has failed at 'erp'"):
        forget(app, "Person", "broken")


def test_nothing_is_erased_beside_a_cluster_or_without_consent():
    app, _ = clinic()
    with running(app) as run:
        run.publish(Payment(KEY))
        with pytest.raises(RestanteError, match="The cluster is running"):
            forget(app, "Payment", KEY)
    context = stopped(app)
    with pytest.raises(UsageError):
        procedure.forget(
            context, procedure.objects_meant(context, "Payment", KEY, None), mock.Mock(side_effect=UsageError)
        )
    del context
    with running(app) as run:
        assert run.out.publish_many([Payment(KEY)]) == 0


@pytest.mark.parametrize(
    ("messages", "name", "cost"),
    [
        ([Payment(KEY)], "Payment", "A repeat would be applied again"),
        ([Reading(KEY, 2)], "Reading", "An older event of it would be applied"),
        ([Person(KEY, "remember")], "Person", "`ctx.lookup` will give None"),
        ([Person(KEY)], "Person", "A later child waits"),
        ([Person(KEY), Visit("v", KEY)], "Person", "no longer knows its children"),
        ([Visit("v", KEY)], "Person", "It may be fetched and applied again"),
        ([Person("p"), Visit(KEY, "p")], "Visit", "no longer knows its parents"),
        ([Seat(KEY, 1), Deletion(Seat, (KEY, 1))], "Seat", None),
    ],
)
def test_the_operator_hears_what_it_costs(messages, name, cost):
    app, _ = clinic()
    with running(app) as run:
        run.publish(*messages)
    costs = forget(app, name, f"{KEY},1" if name == "Seat" else KEY).costs
    assert cost in " ".join(costs) if cost else costs == []


@pytest.mark.parametrize(("name", "key"), [("Invoice", "10"), ("Customer", "1")])
def test_a_delete_still_waits_for_a_child_that_is_leaving(monkeypatch, name, key):
    monkeypatch.setattr(at_receiver, "_CHILDREN_A_ROUND", 2)
    seen = into_list(app := shop((9, 1, 1)), before=fails_once(Invoice(10, 2)))
    with running(app) as run:
        run.publish(Customer(1), Customer(2), *(Invoice(n, 1) for n in range(5, 11)))
    assert forget(app, name, key).remains == []
    with running(app) as run:
        run.publish(Invoice(10, 2), Deletion(Customer, 1))
    assert seen[-2:] == [Invoice(10, 2), (Customer, 1)]


@pytest.mark.parametrize("was_filtered", [False, True])
def test_a_row_that_leaves_a_filter_is_not_left_behind_in_silence(new_db, was_filtered):
    db = new_db("sqlite", shop_schema())
    with running(app := customers(db, was_filtered)) as run:
        run.publish(Customer(1, "a"), Customer(2, "b"))
    assert "an operator decides" in " ".join(forget(app, "Customer", "1").costs)
    with running(customers(db, True)) as run:
        run.publish(Customer(1), Customer(2))
        assert keys_in(db) == [1]
        assert run.review.retry(Selection(["warehouse"])) == 1
        run.settle()
    assert keys_in(db) == []


def test_each_source_keeps_its_own_object():
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key="id", scope="source", once=True)(Customer)
    app.source("erp")
    seen = into_list(app, classes=[Customer])
    app.route(app.source("web"), app.receivers["warehouse"])

    def publish_at_both():
        with running(app) as run:
            for source, out in run.exchange.publishers.items():
                out.publish(Customer(1, source))
            run.settle()

    publish_at_both()
    with pytest.raises(UsageError, match="add --source"):
        forget(app, "Customer", "1")
    assert forget(app, "Customer", "1", "web").remains == []
    publish_at_both()
    assert sorted(each.email for each in seen) == ["erp", "web", "web"]


def test_the_record_of_a_source_table_is_erased(new_db):
    db, app = new_db("sqlite", SCHEMA), Topology("clinic", data_dir=Path("data").absolute())
    db("INSERT INTO seats VALUES (?, 1, ?), ('other', 1, '')", KEY, FIELD)
    app.message(key=("hall", "number"))(Seat)
    app.source("erp", database=db.url).table(Seat, "seats")
    seen = into_list(app, classes=[Seat])
    with running(app) as run:
        run.settle()
    done = forget(app, "Seat", f"{KEY},1")
    assert "its table has sent the row" in done.costs[0] and (done.remains, holding("zq-")) == ([], [])
    with stopped(app).node.read() as txn:
        assert node.SENT.count(txn) == 1
    db("DELETE FROM seats WHERE hall = ?", KEY)
    with running(app) as run:
        run.settle()
    assert seen[-1] == (Seat, (KEY, 1))


def test_the_pool_of_a_receiver_that_has_left_the_topology_is_reached(new_db):
    with running(clinic(new_db("sqlite", SCHEMA).url)[0]) as run:
        applied(run)
    assert forget(clinic()[0], "Person", KEY).remains == [] and holding("zq-") == []


def undecodable(run):
    assert run.out.accept_received(Received("webhook /in", b"\x1f\x8b", None, headers={}))


def stuck_with_the_key(run):
    run.publish(Seat("a", 1, f"bad {KEY}"))


def in_a_file(name):
    def write(run):
        (path := Path("data", name)).parent.mkdir(exist_ok=True)
        path.write_text(KEY)

    return write


REMAINS = {
    "an id": (lambda run: run.out.publish(Seat("a", 1), id=f"order/{KEY}"), "ids that publishers gave"),
    "a field": (stuck_with_the_key, "in frames: unsettled messages of other objects"),
    "a scheduled field": (lambda run: run.out.publish(Seat("a", 1, KEY), after=LATER), "scheduled messages of other"),
    "a memo": (lambda run: run.publish(Seat("a", 1, f"remember {KEY}")), "what handlers remembered of other objects"),
    "a key": (lambda run: run.publish(Seat(KEY, 1)), "records of other objects"),
    "a body": (undecodable, "could not be decoded"),
    "a dropped file": (in_a_file(f"files/{'0' * 32}"), "the copy of a dropped file"),
    "an old store": (in_a_file("store/node.lmdb.bak"), "node.lmdb.bak is not in use"),
    "a replaced store": (in_a_file("store/replaced-1/node.lmdb"), "replaced-1 is not in use"),
    "a longer key": (lambda run: run.publish(Person(f"{KEY}0", "remember")), None),
}


@pytest.mark.parametrize(("path", "text"), REMAINS.values(), ids=REMAINS)
def test_what_is_left_is_named(path, text):
    app, _ = clinic()
    app.sources["erp"].webhook("/in", verify=lambda body, headers: True, at_least_once=True)(
        lambda body, headers: 1 / 0
    )
    with running(app) as run:
        path(run)
        applied(run)
    remains = forget(app, "Person", KEY).remains
    assert len(remains) == (2 if path is stuck_with_the_key else bool(text))  # that one's error quotes it too
    assert not text or text in " ".join(remains)


@pytest.mark.parametrize(("id_", "is_named"), [(41, True), ("c41", True), ("c410", False), (410, False)])
def test_a_number_is_found_in_ids_and_not_taken_for_other_objects(id_, is_named):
    into_list(app := shop())
    with running(app) as run:
        run.out.publish(Customer(41), id=id_)
        run.publish(Customer(5), Invoice(41, 5))
    done = forget(app, "Customer", "41")
    assert (bool(done.remains), done.is_a_number) == (is_named, True)


def test_the_name_of_a_queue_is_not_taken_for_an_object():
    into_list(app := shop())
    with running(app) as run:
        run.publish(Customer(1), Invoice(0, 1))
        without(PROCESSING)(run, *(Invoice(n, 1) for n in range(1, 500)))
    assert forget(app, "Invoice", "0").remains == []


class Killed(BaseException):
    pass


def test_it_finishes_when_it_is_run_again_after_a_kill_at_any_commit():
    app, _ = clinic()
    with running(app) as run:
        run.publish(Person(KEY, f"{FIELD} remember"), Person("stuck", "bad"), Visit("v", KEY))
    shutil.copytree("data/store", "before")
    write = LmdbFile.write
    for commits in itertools.count(0, 2):
        countdown = itertools.count(commits, -1)

        def write_or_die(file, countdown=countdown, **options):
            if not next(countdown):
                raise Killed
            return write(file, **options)

        try:
            with mock.patch.object(LmdbFile, "write", write_or_die):
                forget(app, "Person", KEY)
            break
        except Killed:
            pass
        assert forget(app, "Person", KEY).remains == [] and holding("zq-") == []
        shutil.rmtree("data/store")
        shutil.copytree("before", "data/store")
    assert commits > 10
