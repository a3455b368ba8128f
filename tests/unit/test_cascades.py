"""A delete waits for the rows that refer to its object, however tables and handlers are mixed."""

import threading

import pytest

from restante import Deletion, Topology
from tests.servers import wait_until
from tests.support import TABLES, Customer, Invoice, Line, shop, shop_schema

NO_KEYS = """
    CREATE TABLE customers (id bigint PRIMARY KEY, email text);
    CREATE TABLE invoices (id bigint PRIMARY KEY, customer_id int, total int);
    CREATE TABLE lines (id bigint PRIMARY KEY, invoice_id bigint);
"""


def mixed(db, handled, batch=False, where=None):
    """The shop, with handlers for one class and tables for the others."""
    app = shop(priorities=(8, 5, 5))
    receiver = app.receiver("warehouse", database=db.url)
    for cls in TABLES.keys() - {handled}:
        receiver.table(cls, TABLES[cls])

    def save(message, ctx):
        fields = vars(message)
        changes = ", ".join(f"{name} = excluded.{name}" for name in fields)
        values = ", ".join("?" * len(fields))
        upsert = f"INSERT INTO {TABLES[handled]} VALUES ({values}) ON CONFLICT (id) DO UPDATE SET {changes}"
        ctx.db.execute(db.marked(upsert), [*fields.values()])

    def remove(given, ctx):
        for key in given if batch else [given]:
            ctx.db.execute(f"DELETE FROM {TABLES[handled]} WHERE id = {key}")

    if handled:
        receiver.handler(handled)(save)
        receiver.handler(handled, on="delete", batch=batch)(remove)
    app.route(app.sources["erp"], receiver, where=where)
    return app


def play(exchange, *messages):
    exchange.publisher().publish_many(messages)
    exchange.advance(5)


@pytest.mark.parametrize("schema", [shop_schema("CASCADE"), NO_KEYS], ids=["cascade", "no keys"])
@pytest.mark.parametrize(("handled", "batch"), [(Customer, False), (Customer, True), (None, False)])
def test_a_delete_waits_for_the_rows_of_a_childs_table(harness, new_db, kind, schema, handled, batch):
    db, too_large_to_refer_to = new_db(kind, schema), 2**40
    exchange = harness(mixed(db, handled, batch))
    play(exchange, *map(Customer, (1, 2, too_large_to_refer_to)), Invoice(10, 1), Line(100, 10))
    play(exchange, Deletion(Customer, 1), Deletion(Customer, too_large_to_refer_to))
    assert exchange.state(Customer, 1) == "waiting"
    assert db.column("SELECT id FROM customers ORDER BY id") == [1, 2]
    play(exchange, Invoice(10, 2))
    assert db.column("SELECT id FROM customers") == [2] and db.count("lines") == 1
    assert exchange.counts() == {"applied": 8}


@pytest.mark.parametrize("handled", [Customer, None])
def test_a_parent_with_many_rows_does_not_hide_those_of_another(harness, new_db, kind, handled):
    db = new_db(kind, shop_schema("CASCADE"))
    exchange = harness(mixed(db, handled))
    play(exchange, *map(Customer, range(5)), *(Invoice(n, 0) for n in range(1100)), Invoice(5000, 3))
    play(exchange, *(Deletion(Customer, n) for n in range(5)))
    assert db.column("SELECT id FROM customers ORDER BY id") == [0, 3] and db.count("invoices") == 1101


def test_a_row_holds_only_the_parent_of_its_own_source(harness, new_db):
    db, deleted = new_db("sqlite", NO_KEYS), []
    app = Topology("branches")
    app.message(key="id", scope="source")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    receiver = app.receiver("office", database=db.url)
    receiver.table(Invoice, "invoices")
    receiver.handler(Customer)(lambda customer, ctx: None)
    receiver.handler(Customer, on="delete")(lambda key, ctx: deleted.append(ctx.source))
    app.route(app.source("north"), receiver)
    app.route(app.source("south"), receiver, classes=[Customer])
    exchange = harness(app)
    exchange.publish(Customer(1), Invoice(1, 1), source="north")
    exchange.advance(5)
    for source in ("north", "south"):
        exchange.publisher(source).delete(Customer, 1)
    exchange.advance(5)
    assert deleted == ["south"]


@pytest.mark.slow
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "RESTRICT"])
def test_a_row_that_leaves_a_filter_waits_for_what_a_handler_wrote(harness, new_db, kind, action):
    db = new_db(kind, shop_schema("CASCADE").replace("CASCADE", action, 1))
    exchange = harness(mixed(db, Invoice, where=lambda message: getattr(message, "email", None) != "out"))
    play(exchange, Customer(1), Customer(2), Invoice(10, 1))
    play(exchange, Customer(1, "out"), Customer(2, "out"))
    assert db.column("SELECT id FROM customers") == db.column("SELECT customer_id FROM invoices") == [1]
    exchange.advance(3600)
    (failure,) = exchange.failures()
    assert failure.title == "Customer 1" and "invoices" in failure.error


def test_the_delete_goes_ahead_when_the_handlers_row_has_gone(harness, new_db, kind):
    db = new_db(kind, shop_schema("CASCADE"))
    exchange = harness(mixed(db, Invoice))
    play(exchange, Customer(1), Invoice(10, 1))
    play(exchange, Deletion(Customer, 1))
    assert db.count("invoices") == 1
    play(exchange, Deletion(Invoice, 10))
    assert db.count("customers") == 0 and exchange.counts() == {"applied": 4}


def test_a_table_that_was_made_later_or_elsewhere_counts_too(harness, new_db, kind):
    db, notes = new_db(kind, shop_schema("CASCADE")), "notes" if kind == "sqlite" else "other.notes"
    exchange = harness(mixed(db, Invoice))
    play(exchange, Customer(1), Customer(2))
    play(exchange, Deletion(Customer, 2))
    db.script("CREATE SCHEMA other" * (kind == "postgres"))
    db.script(
        f"CREATE TABLE {notes} (about int REFERENCES customers ON DELETE CASCADE); INSERT INTO {notes} VALUES (1)"
    )
    play(exchange, Deletion(Customer, 1))
    assert db.count(notes) == 1 and exchange.state(Customer, 1) == "waiting"


def test_a_child_that_is_committed_during_the_delete_is_not_erased(harness, new_db, stack):
    db = new_db("postgres", shop_schema("CASCADE"))
    exchange = harness(mixed(db, Invoice))
    play(exchange, Customer(1))
    other = stack.enter_context(db.connect())
    other.execute("BEGIN; INSERT INTO invoices VALUES (10, 1, 0)")

    def commit_when_waited_for():
        wait_until(lambda: db.count("pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"))
        other.execute("COMMIT")

    (thread := threading.Thread(target=commit_when_waited_for)).start()
    play(exchange, Deletion(Customer, 1))
    thread.join()
    assert db.count("invoices") == 1


def test_a_delete_is_refused_while_row_security_could_hide_what_it_would_erase(harness, new_db):
    hiding = """INSERT INTO customers VALUES (1); INSERT INTO invoices VALUES (10, 1);
        ALTER TABLE invoices ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"""
    db = new_db("postgres", shop_schema("CASCADE") + hiding)
    exchange = harness(mixed(db, Invoice))
    play(exchange, Deletion(Customer, 1))
    (failure,) = exchange.failures()
    assert "Row security may hide rows of invoices" in failure.error and db.count("customers") == 1
