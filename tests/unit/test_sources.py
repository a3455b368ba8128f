"""Formers, feeds, scopes and resends."""

import pytest

from restante import DELETED, Deletion, RestanteError, Topology
from restante.runtime.operations.resend import resend
from tests.support import Customer, Invoice, into_list, into_tables, shared_customers, shop, shop_schema


def test_a_former_builds_the_state_at_that_time_and_none_is_no_delete(harness):
    seen, rows = into_list(app := shop()), {1: Customer(1, "old"), 2: DELETED, 3: None, 4: Customer(5)}
    app.sources["erp"].former(Customer)(lambda key: rows[key])
    exchange = harness(app)
    exchange.publisher().register(Customer, 1, 1, 2, 3, 4, 9)
    rows[1] = Customer(1, "new")
    exchange.drain()
    assert sorted(map(repr, seen)) == sorted(map(repr, [Customer(1, "new"), (Customer, 2)]))
    assert {failure.key: failure.attempts for failure in exchange.failures()} == {"3": 1, "4": 1, "9": 5}
    rows.update({key: Customer(key) for key in (3, 4, 9)})
    assert exchange.retry() == 3 and not exchange.drain().unsettled and len(seen) == 5


def test_a_key_that_is_registered_while_it_is_formed_is_formed_again(harness):
    seen, versions = into_list(app := shop()), iter("ab")

    @app.sources["erp"].former(Customer)
    def form(key):
        if (version := next(versions)) == "a":
            exchange.publisher().register(Customer, key)
        return Customer(key, version)

    exchange = harness(app)
    exchange.publisher().register(Customer, 1)
    exchange.drain()
    assert seen == [Customer(1, "a"), Customer(1, "b")]


def test_a_feed_goes_on_from_the_cursor_that_was_stored(harness):
    seen, faults, end = into_list(app := shop()), [2], [4]

    @app.sources["erp"].feed(every=60)
    def pull(cursor):
        for page in range(cursor or 0, end[0]):
            if page in faults:
                raise OSError(faults.pop())
            yield [Customer(page), *[Deletion(Customer, 0)] * (page == 4)], page + 1

    exchange = harness(app)
    exchange.drain()
    end[0] = 5
    exchange.advance(30)
    assert seen == list(map(Customer, range(4)))
    exchange.advance(31)
    assert sorted(map(repr, seen[4:])) == sorted(map(repr, [Customer(4), (Customer, 0)]))


def test_a_feed_gets_back_the_cursor_that_it_yielded(harness):
    cursors = []
    into_list(app := shop())
    app.sources["erp"].feed(name="pull")(lambda cursor: cursors.append(cursor) or [([], ("2026-01-01", 7))])
    harness(app).advance(6)
    assert cursors == [None, ("2026-01-01", 7)]


def test_a_drain_ends_with_the_error_of_a_feed_that_keeps_failing(harness):
    into_list(app := shop())
    app.sources["erp"].feed(name="pages")(lambda cursor: [[Customer(1)]])
    with pytest.raises(RestanteError, match=r"'pages' .* yield a list of messages and a cursor"):
        harness(app).drain()


@pytest.mark.parametrize(("scope", "waiting"), [("source", 1), ("shared", 0)])
def test_the_scope_says_whose_parent_counts(harness, scope, waiting):
    app = Topology("branches")
    app.message(key="id", scope=scope)(Customer)
    app.message(key="id", parents={"customer_id": Customer}, scope="source")(Invoice)
    app.source("erp")
    into_list(app, classes=[Customer, Invoice])
    app.route(app.source("web"), app.receivers["warehouse"])
    exchange = harness(app)
    exchange.publish(Customer(1), Invoice(1, 1), source="erp")
    exchange.publish(Invoice(1, 1), source="web")
    assert exchange.drain().counts("warehouse")["waiting"] == waiting


def with_snapshots(rows, while_forming=lambda key: None):
    app = shop()
    for cls in (Customer, Invoice):
        app.sources["erp"].snapshot(cls)(lambda cls=cls: [key for kind, key in rows if kind is cls])
        app.sources["erp"].former(cls)(lambda key, cls=cls: (rows[cls, key], while_forming(key))[0])
    return app


def test_a_resend_goes_to_one_receiver_and_refills_an_emptied_target(harness, new_db, kind):
    db = new_db(kind, shop_schema())
    rows = {(cls, n): cls(n, n if cls is Invoice else None) for cls in (Invoice, Customer) for n in range(500)}
    seen = into_list(app := into_tables(with_snapshots(rows), db.url), "other")
    exchange = harness(app)
    exchange.publisher().publish_many(rows.values())
    exchange.drain()
    db.script("DELETE FROM invoices; DELETE FROM customers")
    assert resend(exchange._context, "warehouse") == ({"Customer": 500, "Invoice": 500}, ["Line"])
    assert not exchange.drain().unsettled
    assert (db.count("customers"), db.count("invoices"), len(seen)) == (500, 500, 1000)


def test_a_resend_never_overtakes_another_sources_change_of_a_shared_key(harness):
    app, seen = shared_customers()
    source = app.sources["erp"]
    source.snapshot(Customer)(lambda: [1, 2])

    @source.former(Customer)
    def form(key):
        if key == 1:
            exchange.publish(Customer(1, "new"), source="web")
        return Customer(key, "old")

    exchange = harness(app)
    assert resend(exchange._context, "warehouse") == ({"Customer": 2}, ["Customer of web"])
    exchange.drain()
    assert seen == [Customer(1, "new"), Customer(2, "old")]


def test_a_resend_never_overtakes_a_newer_change(harness):
    rows = {(Customer, n): Customer(n, "old") for n in range(3)}

    def change(key):
        if key < 2:
            exchange.publisher().publish_many([Customer(0, "new") if key == 0 else Deletion(Customer, 1)])

    seen = into_list(app := with_snapshots(rows, change))
    exchange = harness(app)
    resend(exchange._context, "warehouse")
    exchange.drain()
    assert sorted(map(repr, seen)) == sorted(map(repr, [Customer(0, "new"), (Customer, 1), Customer(2, "old")]))
