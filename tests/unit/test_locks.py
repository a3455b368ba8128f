"""A row that someone has locked in PostgreSQL holds up its own message, and those that depend on it."""

from collections import Counter

import pytest

from restante import Deletion, Delivery, Retry
from restante.runtime.stages.processing.patience import Patience
from tests.support import Customer, Invoice, into_tables, shop, shop_schema

LOCK_ROWS = "SELECT FROM customers FOR UPDATE"


@pytest.fixture
def db(new_db):
    return new_db("postgres", shop_schema())


@pytest.fixture
def holder(db, stack):
    """Another program's open transaction."""
    connection = stack.enter_context(db.connect())
    connection.execute("BEGIN")
    return connection


def saving(db, how, workers=1):
    options = {"workers": workers, "retry": Retry(attempts=1)}
    if how == "table":
        return into_tables(shop(), db.url, **options)

    def save(given, ctx):
        for customer in given if how == "batch" else [given]:
            upsert = "INSERT INTO customers VALUES (%s, %s) ON CONFLICT (id) DO UPDATE SET email = excluded.email"
            ctx.db.execute(upsert, [customer.id, customer.email])

    receiver = (app := shop()).receiver("warehouse", database=db.url, **options)
    receiver.handler(Customer, batch=how == "batch")(save)
    app.route(app.sources["erp"], receiver)
    return app


@pytest.mark.parametrize(
    ("how", "workers", "locked"),
    [("table", 1, 200), ("table", 3, 1), ("each", 1, 70), ("each", 2, 1), ("batch", 1, 20)],
)
def test_locked_rows_hold_up_no_others_and_use_no_attempt(harness, db, holder, how, workers, locked):
    db(f"INSERT INTO customers SELECT generate_series(1, {locked})")
    holder.execute(LOCK_ROWS)
    exchange = harness(saving(db, how, workers))
    exchange.publisher().publish_many(Customer(n, f"new{n}") for n in range(locked + 100))
    exchange.advance(0)
    assert exchange.counts() == {"applied": 100, "retrying": locked}
    holder.execute("ROLLBACK")
    exchange.drain()
    assert db.count("customers WHERE email IS NOT NULL") == exchange.counts()["applied"] == locked + 100


def test_a_lock_holds_up_the_delete_of_its_row_and_a_new_child_of_it(harness, db, holder):
    exchange = harness(saving(db, "table"))
    exchange.publisher().publish_many(map(Customer, range(4)))
    exchange.drain()
    holder.execute("SELECT FROM customers WHERE id IN (0, 2) FOR UPDATE")
    exchange.publisher().publish_many([Deletion(Customer, 0), Deletion(Customer, 1), Invoice(2, 2), Invoice(3, 3)])
    exchange.advance(0)
    assert db.column("SELECT id FROM customers ORDER BY id") == [0, 2, 3] and db.column("SELECT id FROM invoices") == [
        3
    ]
    holder.execute("ROLLBACK")
    exchange.drain()
    assert exchange.counts() == {"applied": 8}


def test_a_lock_that_only_the_commit_meets_is_narrowed_to_its_message(harness, new_db, stack):
    db = new_db("postgres", shop_schema("NO ACTION INITIALLY DEFERRED") + "INSERT INTO customers VALUES (0), (1)")
    receiver = (app := shop()).receiver("warehouse", database=db.url, workers=1, retry=Retry(attempts=1))
    insert = "INSERT INTO invoices VALUES (%s, %s)"
    receiver.handler(Invoice)(lambda invoice, ctx: ctx.db.execute(insert, [invoice.id, invoice.customer_id]))
    app.route(app.sources["erp"], receiver)
    stack.enter_context(db.connect()).execute("BEGIN; SELECT FROM customers WHERE id = 1 FOR UPDATE")
    exchange = harness(app)
    exchange.publisher().publish_many(Invoice(n, int(n == 5)) for n in range(10))
    exchange.advance(0)
    assert exchange.counts() == {"applied": 9, "retrying": 1}


@pytest.mark.parametrize("how", ["table", "each"])
def test_a_locked_table_is_an_outage(harness, db, holder, how):
    holder.execute("LOCK customers IN SHARE MODE")
    exchange = harness(saving(db, how))
    exchange.publisher().publish_many(map(Customer, range(100)))
    exchange.advance(0)
    assert exchange.counts() == {"queued": 100}
    holder.execute("ROLLBACK")
    exchange.advance(10)
    assert exchange.counts() == {"applied": 100}


def test_a_call_that_may_not_be_repeated_fails_alone_on_a_lock(harness, db, holder):
    def save(customer, ctx):
        calls[customer.id] += 1
        ctx.db.execute("SELECT FROM customers WHERE id = %s FOR UPDATE NOWAIT", [customer.id])

    calls, app = Counter(), shop()
    receiver = app.receiver("warehouse", database=db.url, delivery=Delivery.UNACKNOWLEDGED, workers=1)
    receiver.handler(Customer)(save)
    app.route(app.sources["erp"], receiver)
    db("INSERT INTO customers VALUES (1)")
    holder.execute(LOCK_ROWS)
    exchange = harness(app)
    exchange.publisher().publish_many(map(Customer, range(3)))
    exchange.advance(10)
    assert calls == {0: 1, 1: 1, 2: 1} and exchange.counts() == {"applied": 2, "failed": 1}


def test_waits_that_run_out_take_a_small_share_of_a_workers_time_and_patience_returns():
    patience, now, waited = Patience(), 0.0, 0.0
    first = patience.seconds(now)
    for _ in range(1000):
        waited += (wait := patience.seconds(now))
        now += wait + 0.1
        patience.ran_out()
    assert waited < now / 8 and patience.seconds(now + 60) == first
