"""A receiver asks the source for a parent that nobody has sent."""

from collections import Counter
from dataclasses import dataclass, make_dataclass, replace
from datetime import timedelta
from pathlib import Path

import pytest

from restante import (
    DELETED,
    Defer,
    Deletion,
    Delivery,
    MissingParent,
    Reject,
    Topology,
    TopologyError,
    Unavailable,
)
from restante.runtime.ledger.asking import PATIENT_LOOKS
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.ledger_view import view
from restante.runtime.operations.resend import resend
from restante.runtime.operations.review import Review
from restante.runtime.operations.why import Why
from restante.runtime.scheduling.pool import FORMATION, PROCESSING, SENDING
from restante.testing import Harness
from tests.support import Customer, Invoice, Line, into_list, into_tables, shop, shop_schema


class Erp:
    """The source's objects, and how often each was read."""

    def __init__(self, app, *objects, classes=(Customer, Invoice), source="erp"):
        self.objects = {(type(each), each.id): each for each in objects}
        self.calls, self.error, self.after_reading = Counter(), None, None
        for cls in classes:
            app.sources[source].former(cls)(lambda key, cls=cls: self._form(cls, key))

    def _form(self, cls, key):
        self.calls[cls.__name__, key] += 1
        if self.error:
            raise self.error
        found, (then, self.after_reading) = self.objects.get((cls, key), DELETED), (self.after_reading, None)
        if then:
            then()
        return found


def run_without(harness, *stages):
    """Does all that can be done at this instant while these stages stand still."""
    exchange = harness._exchange
    workers = [worker for worker in exchange.stages if worker.stage not in stages]
    while [result for result in map(exchange.step, workers) if result.again or result.to_wake]:
        pass


def why(harness, cls, key):
    (finding,) = Why(harness._context).about(cls.__name__, [key], ["warehouse"])
    return " ".join(each.sentence for each in (finding, *finding.chain))


def requests_of(harness):
    with view(harness._context, "warehouse") as seen:
        found = dict(seen.ledger.requests.items())
        assert sum(seen.ledger.summary.requests.values()) == len(found)
        return found


def test_parents_are_fetched_in_turn_once_each_and_for_the_asking_receiver_alone(new_db):
    db, app = new_db("sqlite", shop_schema() + "INSERT INTO customers VALUES (0, 'was here')"), shop()
    erp = Erp(app, *map(Customer, range(5)), *(Invoice(n, n % 5) for n in range(50)), Invoice(99, 1))
    other = into_list(app, "other", classes=[Customer, Invoice])
    with Harness(into_tables(app, db.url)) as harness:
        harness.publisher().publish_many(Line(n, n % 50) for n in range(5000))
        harness.advance(0)
        assert harness.counts("warehouse") == {"applied": 5054}
    assert erp.calls == {**{("Invoice", n): 1 for n in range(50)}, **{("Customer", n): 1 for n in range(1, 5)}}
    assert (db.count("lines"), db.count("invoices"), db("SELECT email FROM customers WHERE id = 0"), other) == (
        5000,
        50,
        [("was here",)],
        [],
    )


@pytest.mark.parametrize("children", [1, 5000])
def test_children_of_a_parent_that_does_not_exist_fail_at_once_and_no_delete_is_sent(children):
    erp, seen = Erp(app := shop()), into_list(app)
    with Harness(app) as harness:
        harness.publisher().publish_many(Invoice(n, 7) for n in range(children))
        began = harness.now
        harness.drain()
        assert (harness.counts(), erp.calls, seen) == ({"failed": children}, {("Customer", 7): 1}, [])
        assert harness.now - began < 0.5
        assert {each.error for each in harness.failures()} == {
            "Its parent Customer 7 does not exist at its source 'erp'. It applies by itself if that comes."
        }
        harness.publish(Customer(7))
        harness.drain()
        assert harness.counts() == {"applied": children + 1}


@pytest.mark.parametrize("how", ["a later child", "a retry"])
def test_a_parent_that_did_not_exist_is_asked_for_again(how):
    erp, seen = Erp(app := shop()), into_list(app)
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        harness.advance(3600)
        erp.objects[Customer, 7] = Customer(7)
        harness.retry() if how == "a retry" else harness.publish(Invoice(2, 7))
        harness.advance(0)
        assert (seen[0], erp.calls.total(), harness.failures()) == (Customer(7), 2, [])


@pytest.mark.parametrize("error", [KeyError("no luck"), Unavailable("no luck"), Reject("no luck")])
def test_a_former_that_raises_is_asked_again_even_after_its_children_have_failed(error):
    erp, seen = Erp(app := shop(), Customer(7)), into_list(app)
    with Harness(app, raises=False) as harness:
        erp.error = error
        harness.publish(Invoice(1, 7), Invoice(2, 7))
        harness.drain()
        assert harness.counts() == {"waiting": 2} and harness.failures() == []
        assert "could not be fetched" in (text := why(harness, Invoice, 1)) and "no luck" in text
        harness.advance(3600)
        assert harness.counts() == {"failed": 2} and erp.calls.total() < 25
        assert all("no luck" in each.error for each in harness.failures())
        erp.error = None
        harness.advance(300)
        assert seen == [Customer(7), Invoice(1, 7), Invoice(2, 7)]


def test_a_former_that_returns_another_object_sends_nothing():
    erp, seen = Erp(app := shop()), into_list(app)
    erp.objects[Customer, 7] = Customer(8)
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        harness.drain()
        assert "keep the key given" in why(harness, Invoice, 1) and seen == []


def test_a_fetched_parent_passes_the_filter(new_db):
    db, app = new_db("sqlite", shop_schema()), shop()
    erp = Erp(app, Customer(1, "shown"), Customer(2, "hidden"))
    with Harness(into_tables(app, db.url, where=lambda each: getattr(each, "email", "") != "hidden")) as harness:
        harness.publish(Invoice(1, 1), Invoice(2, 2))
        harness.advance(3600)
        assert [each.error[:55] for each in harness.failures()] == [
            "Its parent Customer 2 is left out by the route's filter"
        ]
    assert (db.column("SELECT id FROM customers"), db.column("SELECT id FROM invoices")) == ([1], [1])
    assert erp.calls.total() == 2


def test_nothing_is_asked_for_with_ask_off_or_while_it_is_on_its_way():
    erp, seen = Erp(app := shop(), Customer(7)), into_list(app)
    quiet = into_list(app, "quiet", defer=Defer(ask=False))
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        harness.publisher().register(Customer, 7)
        run_without(harness, FORMATION)
        harness.drain()
        assert (erp.calls.total(), seen, quiet) == (1, *[[Customer(7), Invoice(1, 7)]] * 2)
        erp.objects[Customer, 8] = Customer(8)
        harness.publish(Invoice(2, 8))
        harness.drain()
        assert (len(seen), len(quiet), harness.state(Invoice, 2, receiver="quiet")) == (4, 2, "waiting")
    with pytest.raises(TopologyError, match=r"Defer\(ask=\) is 'no'; give True or False"):
        Defer(ask="no")


def test_a_class_that_never_stops_coming_does_not_keep_a_parent_from_being_asked_for():
    Erp(app := shop(), Customer(7))
    into_list(app, defer=Defer(pauses=(1,)))
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        run_without(harness, PROCESSING)
        harness.publish(Customer(1))
        for _ in range(PATIENT_LOOKS + 1):
            harness._exchange.now += 1
            run_without(harness, SENDING)
        assert list(requests_of(harness)) == [("Customer", 7)]


@pytest.mark.parametrize("change", [Customer(7, "new"), Deletion(Customer, 7)])
@pytest.mark.parametrize("when", ["before the read", "after the read"])
def test_a_fetched_parent_never_follows_a_change_that_was_published_meanwhile(change, when):
    erp, seen = Erp(app := shop(), Customer(7, "old")), into_list(app)
    with Harness(app, raises=False) as harness:
        harness.publish(Invoice(1, 7))
        run_without(harness, FORMATION)
        if when == "before the read":
            harness.publish(change)
        else:
            erp.after_reading = lambda: harness.publish(change)
        harness.advance(3600)
        assert Customer(7, "old") not in seen and erp.calls.total() == 1
        assert (seen == [change, Invoice(1, 7)]) == isinstance(change, Customer)


def test_a_message_that_falls_due_after_a_fetch_is_handled_although_it_says_the_same():
    Erp(app := shop(), Customer(7, "a"))
    seen = into_list(app, classes=[Customer, Invoice])
    with Harness(app) as harness:
        harness.publisher().publish(Customer(7, "a"), after=timedelta(hours=1))
        harness.publish(Invoice(1, 7))
        harness.drain()
        assert seen == [Customer(7, "a"), Invoice(1, 7)]
        harness.advance(3600)
        harness.drain()
    assert seen[2:] == [Customer(7, "a")]


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_parent_that_is_published_just_after_its_fetch_is_handled_once(is_applied):
    Erp(app := shop(), Customer(7, "a"), Customer(8, "a"))
    seen = into_list(app, classes=[Customer, Invoice])
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7), Invoice(2, 8))
        run_without(harness, *[] if is_applied else [PROCESSING])
        harness.publisher().publish_many([Customer(7, "a"), Customer(8, "b"), Customer(7, "a")])
        harness.drain()
        assert harness.counts() == {"applied": 6, "superseded": 1}
    assert [each.email for each in seen if isinstance(each, Customer) and each.id == 8] == ["a", "b"]
    assert seen.count(Customer(7, "a")) == 2  # it was published twice


@pytest.mark.parametrize("how", ["a resend", "a delete of its parent", "a day"])
def test_the_same_state_is_handled_again_if_the_target_may_have_lost_it(how):
    Erp(app := shop(), Customer(7), Invoice(1, 7))
    app.sources["erp"].snapshot(Invoice)(lambda: [1])
    seen = into_list(app)
    with Harness(app) as harness:
        harness.publish(Line(1, 1))
        harness.drain()
        if how == "a resend":
            resend(harness._context, "warehouse")
        elif how == "a day":
            harness.advance(2 * 86400)
            assert requests_of(harness) == {}
        else:
            harness.publish(Deletion(Customer, 7), Customer(7))
        if how != "a resend":
            harness.publish(Invoice(1, 7))
        harness.drain()
        assert seen.count(Invoice(1, 7)) == 2


def test_an_event_that_happens_once_is_not_repeated_by_its_late_publishing():
    app = Topology("shop")
    app.message(key="id", once=True)(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    app.source("erp")
    Erp(app, Customer(7, "formed"), classes=[Customer])
    seen = into_list(app, classes=[Customer, Invoice])
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        harness.advance(10 * 86400)
        harness.publish(Customer(7, "published"))
        harness.drain()
    assert seen == [Customer(7, "formed"), Invoice(1, 7)]


def test_a_fetch_does_not_undo_a_delete_that_the_former_has_yet_to_see():
    Erp(app := shop(), Customer(7))
    seen = into_list(app)
    with Harness(app) as harness:
        harness.publish(Customer(7), Deletion(Customer, 7))
        harness.drain()
        harness.publish(Invoice(1, 7))
        harness.advance(3600)
        assert seen == [Customer(7), (Customer, 7)]
        assert "Customer 7 has been deleted" in harness.failures()[0].error


def test_a_discarded_parent_is_fetched_only_when_its_child_is_retried():
    def refuse(message):
        if message == Customer(7, "bad"):
            raise Reject("no")

    Erp(app := shop(), Customer(7, "good"))
    seen = into_list(app, before=refuse)
    with Harness(app, raises=False) as harness:
        harness.publish(Customer(7, "bad"), Invoice(1, 7))
        harness.drain()
        Review(harness._context).discard(Selection(["warehouse"]))
        harness.advance(3 * 86400)
        assert seen == [] and "Customer 7 was discarded" in harness.failures()[0].error
        harness.retry()
        harness.drain()
        assert seen == [Customer(7, "good"), Invoice(1, 7)]


def test_a_parent_that_was_lost_is_not_called_for_again():
    Erp(app := shop(), Customer(7))
    seen = into_list(app, delivery=Delivery.AT_MOST_ONCE)
    with Harness(app, raises=False) as harness:
        harness.crash_before_acknowledging()
        harness.publish(Customer(7), Invoice(1, 7))
        harness.advance(3600)
        harness.retry()
        harness.advance(3600)
        assert (seen, harness.counts()["lost"]) == ([Customer(7)], 1)
        assert "was lost in a crash" in harness.failures()[0].error


@pytest.mark.parametrize("exists", [True, False])
def test_a_parent_that_a_handler_misses_is_fetched(exists):
    def need(message):
        if isinstance(message, Line) and Customer(7) not in seen:
            raise MissingParent(Customer, 7)

    erp = Erp(app := shop(), *[Customer(7)] * exists, classes=[Customer])
    seen = into_list(app, classes=[Customer, Line], before=need)
    with Harness(app, raises=False) as harness:
        harness.publisher().publish_many(Line(n, 1) for n in range(3))
        harness.advance(0)
        assert (harness.counts(), erp.calls.total()) == ({"applied": 4} if exists else {"failed": 3}, 1)
        assert all("does not exist at its source" in each.error for each in harness.failures())


def test_a_row_that_was_removed_from_the_target_is_fetched_but_not_for_ever(new_db):
    db, app = new_db("sqlite", shop_schema()), shop()
    erp = Erp(app, Customer(7))
    with Harness(into_tables(app, db.url), raises=False) as harness:
        harness.publish(Customer(7))
        harness.drain()
        db("DELETE FROM customers")
        harness.publish(Invoice(1, 7))
        harness.drain()
        assert (db.count("invoices"), erp.calls.total()) == (1, 1)
        db.script("DELETE FROM invoices; DELETE FROM customers")
        harness.publish(Invoice(2, 7))
        run_without(harness, FORMATION)
        while not db.count("customers"):
            for worker in harness._exchange.stages:
                harness._exchange.step(worker)
        db("DELETE FROM customers")
        harness.advance(3600)
        assert (harness.state(Invoice, 2), erp.calls.total()) == ("failed", 2)


@dataclass
class Account:
    id: int
    version: int


@pytest.mark.parametrize("versions", [(1, 2), (2, 1), (2, 2), (None, 2), (2, None), (None, None)])
def test_of_several_sources_the_newest_version_counts(versions):
    app = Topology("shop")
    app.message(key="id", version="version")(Account)
    app.message(key="id", parents={"customer_id": Account}, scope="shared")(Invoice)
    for source, version in zip(("erp", "web"), versions):
        app.source(source)
        Erp(app, *[Account(7, version)] * bool(version), classes=[Account], source=source)
    seen = into_list(app, classes=[Account, Invoice])
    app.route(app.sources["web"], app.receivers["warehouse"])
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7), source="erp")
        harness.drain()
        if any(versions):
            assert [each for each in seen if isinstance(each, Account)][-1] == Account(7, 2)
            assert seen.count(Account(7, 2)) == seen.count(Invoice(1, 7)) == 1
        else:
            assert "does not exist at its source 'erp' or 'web'" in harness.failures()[0].error


def test_where_keys_are_per_source_only_the_childs_source_is_asked():
    app = Topology("shop")
    app.message(key="id", scope="source")(Customer)
    app.message(key="id", parents={"customer_id": Customer}, scope="source")(Invoice)
    for name in ("erp", "web", "till"):
        app.source(name)
    erp, web = (Erp(app, Customer(7, name), classes=[Customer], source=name) for name in ("erp", "web"))
    seen = into_list(app, classes=[Customer, Invoice])
    for name in ("web", "till"):
        app.route(app.sources[name], app.receivers["warehouse"])
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7), source="web")
        harness.publish(Invoice(2, 7), source="till")
        harness.drain()
        assert harness.counts() == {"applied": 2, "waiting": 1}
    assert (seen, erp.calls.total(), web.calls.total()) == ([Customer(7, "web"), Invoice(1, 7)], 0, 1)


def test_parents_come_from_a_followed_table(new_db, kind):
    source = new_db(
        kind, shop_schema() + "INSERT INTO customers VALUES (1, 'a'), (2, 'b'); INSERT INTO invoices VALUES (5, 2, 0)"
    )
    target, app = new_db("sqlite", shop_schema()), Topology("shop")
    for cls, parents in ((Customer, {}), (Invoice, {"customer_id": Customer}), (Line, {"invoice_id": Invoice})):
        app.message(key="id", parents=parents)(cls)
    erp = app.source("erp", database=source.url)
    erp.table(Customer, "customers")
    erp.table(Invoice, "invoices")
    with Harness(into_tables(app, target.url), raises=False) as harness:
        harness.drain()
        target.script("DELETE FROM invoices; DELETE FROM customers")
        harness.publish(Line(1, 5), Line(2, 6))
        harness.drain()
        assert [each.error[:50] for each in harness.failures()] == [
            "Its parent Invoice 6 does not exist at its source "
        ]
    assert [target.column(f"SELECT id FROM {table}") for table in ("customers", "invoices", "lines")] == [[2], [5], [1]]


@pytest.mark.parametrize(("way_out", "reference"), [("edit", "ABC"), ("resend", "abc")])
def test_a_child_that_spells_its_parents_key_otherwise_fails_by_name(new_db, way_out, reference):
    schema = """CREATE TABLE tags (id text COLLATE NOCASE PRIMARY KEY);
        CREATE TABLE posts (id int PRIMARY KEY, tag text REFERENCES tags);"""
    source, target = new_db("sqlite", schema + "INSERT INTO tags VALUES ('ABC')"), new_db("sqlite", schema)
    tag, post = make_dataclass("Tag", [("id", str)]), make_dataclass("Post", [("id", int), ("tag", str)])
    app = Topology("blog", data_dir=Path("data").absolute())
    app.message(key="id")(tag)
    app.message(key="id", parents={"tag": tag})(post)
    (cms := app.source("cms", database=source.url)).table(tag, "tags")
    (site := app.receiver("site", database=target.url)).table(tag, "tags")
    site.table(post, "posts")
    app.route(cms, site)
    with Harness(app, raises=False) as harness:
        harness.drain()
        target.script("DELETE FROM tags")
        harness.publish(post(1, "abc"))
        harness.drain()
        (failure,), review = harness.failures(), Review(harness._context)
        assert failure.error.startswith("Its parent Tag 'abc' does not exist at its source")
        if way_out == "edit":
            review.edit(failure, post(1, "ABC"))
        else:
            resend(harness._context, "site")
            harness.drain()
            review.retry(Selection(["site"]))
        harness.drain()
    assert (target.column("SELECT id FROM tags"), target.column("SELECT tag FROM posts")) == (["ABC"], [reference])


def test_a_retry_asks_again_for_a_parent_that_the_filter_left_out():
    Erp(app := shop(), Customer(7, "private"))
    seen, hidden = into_list(app, classes=[Customer, Invoice]), ["private"]
    app.routes[0] = replace(app.routes[0], where=lambda each: getattr(each, "email", "") not in hidden)
    with Harness(app, raises=False) as harness:
        harness.publish(Invoice(1, 7))
        harness.advance(3600)
        hidden.clear()
        assert Review(harness._context).retry(Selection(["warehouse"])) == 1
        harness.drain()
    assert seen == [Customer(7, "private"), Invoice(1, 7)]


def test_a_parent_that_has_since_passed_the_filter_is_fetched_if_the_target_loses_it(new_db):
    erp = Erp(app := shop(), Customer(7, "private"))
    into_tables(app, (db := new_db("sqlite", shop_schema())).url)
    app.routes[0] = replace(app.routes[0], where=lambda each: getattr(each, "email", "") != "private")
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        harness.drain()
        erp.objects[Customer, 7] = Customer(7, "open")
        harness.publish(Customer(7, "open"))
        harness.drain()
        db.script("DELETE FROM invoices; DELETE FROM customers")
        harness.publish(Invoice(2, 7))
        harness.drain()
    assert db.column("SELECT id FROM invoices") == [2]


def test_an_event_that_is_scheduled_is_not_fetched_early():
    app = Topology("shop")
    app.message(key="id", once=True)(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    app.source("erp").former(Customer)(lambda key: Customer(key, "formed"))
    seen = into_list(app, classes=[Customer, Invoice])
    with Harness(app, raises=False) as harness:
        harness.publish(Customer(7, "scheduled"), after=timedelta(hours=2))
        harness.publish(Invoice(1, 7))
        harness.advance(7000)
        assert seen == []
        harness.advance(300)
    assert seen == [Customer(7, "scheduled"), Invoice(1, 7)]


def test_the_deletion_of_another_key_is_no_answer():
    erp = Erp(app := shop())
    erp.objects[Customer, 7] = Deletion(Customer, 9)
    into_list(app)
    with Harness(app) as harness:
        harness.publish(Invoice(1, 7))
        harness.drain()
        assert "keep the key given" in why(harness, Invoice, 1)
