"""Deletes, unique values and filters: the waits that are not for a parent."""

import itertools

import pytest

from restante import Deletion, Reject
from tests.support import Customer, Invoice, Line, into_list, into_tables, shop, shop_schema, table_shop

BEFORE = [Customer(1), Customer(2), Invoice(1, 1), Invoice(2, 1), Line(1, 1)]
CHANGES = [Invoice(1, 2), Deletion(Invoice, 2), Deletion(Customer, 1)]


@pytest.mark.parametrize("action", ["RESTRICT", "CASCADE"])
@pytest.mark.parametrize("order", list(itertools.permutations(CHANGES)))
def test_a_parent_is_deleted_after_its_children(harness, new_db, kind, action, order):
    db = new_db(kind, shop_schema(action))
    exchange = harness(table_shop(db.url))
    for messages in (BEFORE, *([change] for change in order)):
        exchange.publisher().publish_many(messages)
        exchange.advance(0)
    assert exchange.counts() == {"applied": 8}
    assert db("SELECT id, customer_id FROM invoices") == [(1, 2)]
    assert db.column("SELECT id FROM customers") == [2] and db.count("lines") == 1


def test_an_urgent_delete_does_not_overtake_the_children_before_it(harness):
    seen = into_list(app := shop(priorities=(10, 1, 1)))
    exchange = harness(app)
    exchange.publisher().publish_many([*BEFORE, *CHANGES])
    exchange.drain()
    assert seen[-1] == (Customer, 1) and len(seen) == 8


@pytest.mark.parametrize("pauses", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("child_at", range(4))
def test_a_delete_followed_by_a_new_version_keeps_the_row(harness, new_db, pauses, child_at):
    db = new_db("sqlite", shop_schema("CASCADE"))
    exchange, messages = harness(table_shop(db.url)), [Customer(1, "v1"), Deletion(Customer, 1), Customer(1, "v3")]
    messages.insert(child_at, Invoice(1, 1))
    for message, pause in zip(messages, [*pauses, True]):
        exchange.publisher().publish_many([message])
        if pause:
            exchange.advance(0)
    exchange.advance(3600)
    assert db("SELECT * FROM customers") == [(1, "v3")] and db.count("invoices") == 1
    assert exchange.counts().keys() <= {"applied", "superseded"}


def test_a_unique_value_waits_until_it_is_given_up(harness, new_db, kind):
    db = new_db(kind, shop_schema())
    exchange = harness(table_shop(db.url))
    exchange.publish(Customer(1, "a"), Customer(2, "b"))
    exchange.drain()
    exchange.publish(Customer(2, "a"))
    exchange.advance(0)
    assert exchange.state(Customer, 2) == "waiting"
    exchange.publish(Customer(1, "c"))
    exchange.advance(0)
    assert db("SELECT * FROM customers ORDER BY id") == [(1, "c"), (2, "a")]


@pytest.mark.parametrize("null", ["", "NOT NULL"])
def test_two_rows_swap_a_unique_value(harness, new_db, kind, null):
    db = new_db(kind, shop_schema("CASCADE").replace("UNIQUE", f"{null} UNIQUE"))
    exchange = harness(table_shop(db.url))
    exchange.publish(Customer(1, "a"), Customer(2, "b"), Invoice(1, 1), Invoice(2, 2))
    exchange.drain()
    exchange.publish(Customer(1, "b"), Customer(2, "a"))
    assert not exchange.drain().unsettled
    assert db("SELECT * FROM customers ORDER BY id") == [(1, "b"), (2, "a")] and db.count("invoices") == 2


@pytest.mark.slow
def test_an_old_version_does_not_come_back_after_its_delete(harness, new_db, kind):
    db = new_db(kind, shop_schema())
    exchange = harness(into_tables(shop(retention=60), db.url))
    exchange.publish(Invoice(1, 1))  # it waits, so the delete is ready first
    exchange.advance(0)
    exchange.publisher().delete(Invoice, 1)
    exchange.advance(86400)
    exchange.publish(Customer(1))
    exchange.redeliver()
    exchange.drain()
    assert db.count("invoices") == 0
    assert exchange.counts() == {"applied": 2, "superseded": 1, "duplicate": 2}


def test_a_delete_with_no_handler_fails_and_says_what_to_declare(harness):
    into_list(app := shop())
    del app.receivers["warehouse"].handlers["Customer", "delete"]
    exchange = harness(app, raises=True)
    exchange.publisher().delete(Customer, 1)
    with pytest.raises(Reject, match="on='delete'"):
        exchange.drain()


def test_a_row_that_leaves_a_filter_is_removed_only_if_the_route_brought_it(harness, new_db, kind):
    db = new_db(kind, shop_schema() + "INSERT INTO customers VALUES (9, 'ours')")
    exchange = harness(into_tables(shop(), db.url, where=lambda message: getattr(message, "email", "") != "out"))
    for messages in ([Customer(1, "in"), Customer(9, "out")], [Customer(1, "out")], [Invoice(1, 1)]):
        exchange.publish(*messages)
        exchange.drain()
    assert db("SELECT * FROM customers") == [(9, "ours")]
    exchange.advance(3600)
    assert "left out by the route's filter" in exchange.failures()[0].error


def test_a_filter_that_raises_fails_one_message_on_one_route(harness, new_db):
    db = new_db("sqlite", shop_schema())
    seen = into_list(app := into_tables(shop(), db.url, where=lambda message: 1 / message.id), "other")
    exchange = harness(app)
    exchange.publisher().publish_many(Customer(n) for n in range(3))
    exchange.drain()
    assert [(f.place, f.title, f.kind) for f in exchange.failures()] == [
        ("warehouse", "Customer 0", "ZeroDivisionError")
    ]
    assert db.count("customers") == 2 and len(seen) == 3
