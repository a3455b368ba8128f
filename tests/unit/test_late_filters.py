"""A filter that is added later removes the rows that its route had brought, and no others."""

from pathlib import Path

import pytest

from restante import Deletion, Topology
from restante.actors.driven import DrivenExchange
from restante.runtime.ledger import delivered
from restante.runtime.operations import resend
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.scheduling import layout
from restante.runtime.scheduling.pool import ROUTING, SENDING, Worker
from tests.support import Customer, shop_schema, status_of
from tests.unit.test_numbering import run

FOREIGN = "INSERT INTO customers VALUES (100, 'theirs');"


def customers(db, has_filter, scope=None, table="customers", **options):
    app = Topology("shop", data_dir=Path("data").absolute(), **options)
    app.message(key="id", scope=scope)(Customer)
    receiver = app.receiver("warehouse", database=db.url)
    receiver.table(Customer, table)
    app.route(app.source("erp"), receiver, where=(lambda customer: customer.email) if has_filter else None)
    return app


def left_out(*keys):
    return [Customer(key) for key in keys]


def keys_in(db):
    return db.column("SELECT id FROM customers ORDER BY id")


@pytest.mark.parametrize("scope", [None, "source"])
@pytest.mark.parametrize("log_bytes", [1, 10_000, 2**25])
def test_only_the_rows_that_the_route_brought_are_removed(new_db, monkeypatch, scope, log_bytes):
    monkeypatch.setattr(layout, "KEY_LOG_BYTES", log_bytes)
    monkeypatch.setattr(delivered, "_KEYS_A_PAGE", 2)
    db = new_db("sqlite", shop_schema() + FOREIGN)
    run(customers(db, False, scope), *(Customer(key, f"{key}@") for key in range(1, 6)))
    run(customers(db, False, scope), Deletion(Customer, 2), Deletion(Customer, 3))
    run(customers(db, False, scope), Customer(3, "back"))
    db("INSERT INTO customers VALUES (2, 'theirs since')")
    status = run(customers(db, True, scope), *left_out(1, 2, 3, 4, 100, 101))
    assert (keys_in(db), status.unsettled, status.counts("warehouse")["filtered"]) == ([2, 5, 100], 0, 3)


def test_a_marker_that_meets_a_receiver_with_no_filter_is_judged_by_the_same_record(new_db):
    db = new_db("sqlite", shop_schema() + FOREIGN)
    run(customers(db, False), Customer(1, "a"), Customer(2, "b"))
    exchange = DrivenExchange(customers(db, True), Path("data").absolute())
    exchange.publishers["erp"].publish_many([*left_out(1, 100), Customer(3, "c")])
    exchange.step(Worker(SENDING, "", 0))
    exchange.step(Worker(ROUTING, "", 0))
    exchange.close()
    assert not run(customers(db, False)).unsettled and keys_in(db) == [2, 3, 100]


def test_with_no_record_the_operator_decides_about_a_row_that_is_there(new_db, kind):
    db = new_db(kind, shop_schema() + FOREIGN)
    run(customers(db, False, retention=60), Customer(1, "a"))
    app = customers(db, True, retention=60)
    counts = run(app, *left_out(1, 100, 101)).counts("warehouse")
    assert (keys_in(db), counts["failed"], counts["filtered"]) == ([1, 100], 2, 1)
    exchange = DrivenExchange(app, app.data_dir)
    review = Review(exchange.context)
    assert review.retry(Selection(["warehouse"], "Customer", [1])) == 1
    exchange.run()
    assert review.discard(Selection(["warehouse"], error="no record says whether")) == 1
    exchange.run()
    exchange.close()
    assert keys_in(db) == [100] and not status_of(app).unsettled


def test_the_log_of_keys_that_come_again_and_again_stays_short(new_db, harness):
    exchange = harness(customers(new_db("sqlite", shop_schema()), False, max_bytes=2**22))
    for version in range(200):
        exchange.publisher().publish_many(Customer(key, f"{key}/{version}") for key in range(50))
        status = exchange.drain()
    assert 0 < status.receivers["warehouse"].summary.key_logs["Customer"] <= 2**18


def test_after_a_change_of_scope_a_row_from_before_is_not_left_in_silence(new_db):
    db = new_db("sqlite", shop_schema())
    run(customers(db, True), Customer(1, "a"))
    assert run(customers(db, True, "source"), Customer(1)).counts("warehouse")["failed"] == 1


def test_a_resend_that_is_discarded_leaves_the_row_known_as_the_routes(new_db, harness):
    db, email = new_db("sqlite", shop_schema() + FOREIGN), "a"
    (app := customers(db, True)).sources["erp"].former(Customer)(lambda key: Customer(key, email))
    app.sources["erp"].snapshot(Customer)(lambda: [1])
    exchange = harness(app)
    exchange.publish(Customer(1, email))
    exchange.drain()
    email = "theirs"  # which is unique
    resend.resend(exchange._context, "warehouse", None)
    exchange.advance(3600)
    assert Review(exchange._context).discard(Selection(["warehouse"])) == 1
    exchange.publish(Customer(1))
    exchange.drain()
    assert keys_in(db) == [100]


@pytest.mark.parametrize("are_apart", [False, True])
@pytest.mark.parametrize("has_same_filter", [False, True])
def test_a_filter_leaves_the_row_of_a_route_with_another_filter(new_db, harness, are_apart, has_same_filter):
    db = new_db("sqlite", shop_schema())
    app = customers(db, True, "shared")
    app.route(app.source("crm"), app.receivers["warehouse"], where=app.routes[0].where if has_same_filter else None)
    exchange = harness(app)
    exchange.publish(Customer(1, "a"), source="crm")
    exchange.publish(Customer(2, "b"), source="erp")
    if are_apart:
        exchange.drain()
    exchange.publish(*left_out(1, 2), source="erp")
    assert not exchange.drain().unsettled and keys_in(db) == ([] if has_same_filter else [1])


def test_a_row_that_another_table_had_before_the_class_came_to_it_is_not_removed(new_db):
    db = new_db("sqlite", shop_schema() + "CREATE TABLE clients (id int PRIMARY KEY, email text);")
    run(customers(db, True), Customer(1, "a"), Customer(2, "b"))
    db("INSERT INTO clients VALUES (1, 'theirs')")
    app = customers(db, True, table="clients")
    run(app, Customer(2, "again"))
    counts = run(app, *left_out(1, 2)).counts("warehouse")
    assert db.column("SELECT id FROM clients") == [1] and counts["failed"] == 1
