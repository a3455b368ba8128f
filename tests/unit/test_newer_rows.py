"""With version=, an old event does not overwrite a row that has come to the table by another way."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import pytest

from restante import Deletion
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from tests.servers import wait_until
from tests.unit import test_versions
from tests.unit.test_versions import BERLIN, ITEMS, Item, why, with_field

NOON = datetime.datetime(2026, 1, 1, 12, tzinfo=BERLIN)
SECOND = datetime.timedelta(seconds=1)
ROWS = "SELECT id, v, text FROM items ORDER BY id"
tabled = partial(test_versions.tabled, others=())


def errors(exchange):
    return [failure.error for failure in Review(exchange._context).failures(Selection(["warehouse"]))]


def test_rows_from_before_supersede_older_puts_and_deletes(harness, new_db, kind):
    db = new_db(kind, f"{ITEMS}; INSERT INTO items (id, v, text) VALUES (1, 5, 'row'), (2, 5, 'row'), (3, 5, 'row')")
    db("INSERT INTO items (id, v, text) VALUES (4, 5, 'row'), (5, NULL, 'row')")
    exchange = harness(tabled(db))
    for version in (3, 4):
        exchange.publish(Item(1, version), Deletion(Item, 2, version))
        exchange.drain()
    exchange.publish(Item(3, 5, "equal"), Deletion(Item, 4, 6), Item(5, 1, "first"))
    assert not exchange.drain().unsettled
    assert db(ROWS) == [(1, 5, "row"), (2, 5, "row"), (3, 5, "equal"), (5, 1, "first")]
    assert exchange.counts() == {"applied": 3, "superseded": 4}
    assert "with v 5, which superseded its last message, with 4" in why(exchange, 2)


def test_a_row_that_another_program_has_updated_supersedes_too(harness, new_db, kind):
    exchange = harness(tabled(db := new_db(kind, ITEMS)))
    exchange.publish(*(Item(key, 1) for key in range(100)))
    exchange.drain()
    db("UPDATE items SET v = 3 WHERE id < 40")
    exchange.publish(*(Item(key, 2) for key in range(100)))
    exchange.drain()
    assert db("SELECT v, count(*) FROM items GROUP BY v ORDER BY v") == [(2, 60), (3, 40)]


def test_old_events_neither_wait_nor_hold_up_others(harness, new_db, kind):
    db = new_db(kind, f"{ITEMS}; INSERT INTO items VALUES (1, 5, 'row', NULL), (2, 5, 'row', 1), (3, 5, 'row', NULL)")
    exchange = harness(tabled(db, parents={"parent": Item}))
    exchange.publish(Deletion(Item, 1, 4), Item(4, 1, "child", 1), Item(2, 4, parent=99))
    exchange.publish(Item(3, 4, parent=5), Item(5, 1, "cycle", 3))
    assert not exchange.drain().unsettled
    assert db(ROWS) == [(1, 5, "row"), (2, 5, "row"), (3, 5, "row"), (4, 1, "child"), (5, 1, "cycle")]


@pytest.mark.parametrize(
    ("annotation", "column", "cell", "older", "newer"),
    [
        (int, "text", "10", 9, 11),
        (Decimal, "numeric", "9.5", Decimal("9.25"), Decimal(10)),
        (float, "double precision", "0.3", 0.25, 0.5),
        (datetime.date, "date", "2026-01-02", datetime.date(2026, 1, 1), datetime.date(2026, 1, 3)),
        (datetime.datetime, "timestamptz", "2026-01-01 11:00:00+00", NOON - SECOND, NOON + SECOND),
        (datetime.datetime, "text", "2026-01-01T11:00:00Z", NOON - SECOND, NOON + SECOND),
    ],
)
def test_a_column_compares_by_value(harness, new_db, kind, annotation, column, cell, older, newer):
    db = new_db(kind, f"CREATE TABLE items (id int PRIMARY KEY, v {column})")
    db(f"INSERT INTO items VALUES (1, '{cell}'), (2, '{cell}')")
    before, exchange = db.column("SELECT v FROM items"), harness(tabled(db, cls=(cls := with_field(annotation))))
    exchange.publish(cls(1, older), cls(2, newer))
    exchange.drain()
    assert [one == other for one, other in zip(db.column("SELECT v FROM items ORDER BY id"), before)] == [True, False]
    assert exchange.counts() == {"applied": 1, "superseded": 1}


@pytest.mark.parametrize(("cell", "words"), [("2026-01-01 11:00:00", "time zone"), ("soon", "a datetime in ISO 8601")])
def test_a_row_with_no_readable_version_fails_its_message_alone(harness, new_db, kind, cell, words):
    db = new_db(kind, f"CREATE TABLE items (id int PRIMARY KEY, v text); INSERT INTO items VALUES (1, '{cell}')")
    exchange = harness(tabled(db, cls=(cls := with_field(datetime.datetime))))
    exchange.publish(cls(1, NOON), cls(2, NOON))
    exchange.drain()
    (error,) = errors(exchange)
    assert cell in error and "items.v" in error and words in error and db.count("items") == 2


def test_a_trigger_that_restamps_the_version_is_refused(harness, new_db, kind):
    trigger = {
        "sqlite": "CREATE TRIGGER stamp AFTER INSERT ON items BEGIN UPDATE items SET v = 9 WHERE id = 1; END",
        "postgres": "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN IF NEW.id = 1 THEN NEW.v = 9; END IF; RETURN NEW; END'; "
        "CREATE TRIGGER stamp BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION stamp()",
    }
    exchange = harness(tabled(db := new_db(kind, f"{ITEMS}; {trigger[kind]}")))
    exchange.publish(Item(1, 1), Item(2, 1))
    exchange.drain()
    assert ["A trigger changes items.v" in error for error in errors(exchange)] == [True] and db(ROWS) == [(2, 1, "")]


@pytest.mark.parametrize(("event", "first"), [("INSERT", []), ("UPDATE", [(1, 1, "")])])
def test_a_write_that_a_trigger_skips_fails_alone(harness, new_db, kind, event, first):
    trigger = {
        "sqlite": f"CREATE TRIGGER skip BEFORE {event} ON items WHEN NEW.id = 1 BEGIN SELECT RAISE(IGNORE); END",
        "postgres": "CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'; "
        f"CREATE TRIGGER skip BEFORE {event} ON items FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION skip()",
    }
    exchange = harness(tabled(db := new_db(kind, f"{ITEMS}; {trigger[kind]}")))
    for version in range(1, len(first) + 2):
        exchange.publish(Item(1, version), Item(2, version))
        exchange.drain()
    assert ["A trigger has skipped this write" in error for error in errors(exchange)] == [True]
    assert db(ROWS) == [*first, (2, version, "")]


@pytest.mark.parametrize("insert", ["INSERT OR IGNORE", "insert or  replace", "REPLACE"])
def test_a_triggers_conflict_clause_holds_in_sqlite(harness, new_db, insert):
    trigger = f"CREATE TRIGGER mark AFTER UPDATE ON items BEGIN {insert} INTO dirty VALUES (NEW.id); END"
    exchange = harness(tabled(db := new_db("sqlite", f"{ITEMS}; CREATE TABLE dirty (id int PRIMARY KEY); {trigger}")))
    for version in (1, 2, 3):
        exchange.publish(Item(0, version), Item(version, version))
        exchange.drain()
    assert db(ROWS) == [(0, 3, ""), (1, 1, ""), (2, 2, ""), (3, 3, "")] and db.column("SELECT id FROM dirty") == [0]


def test_a_delete_whose_row_a_trigger_keeps_fails_alone(harness, new_db, kind):
    trigger = {
        "sqlite": "CREATE TRIGGER keep BEFORE DELETE ON items WHEN OLD.id = 1 BEGIN SELECT RAISE(IGNORE); END",
        "postgres": "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'; "
        "CREATE TRIGGER keep BEFORE DELETE ON items FOR EACH ROW WHEN (OLD.id = 1) EXECUTE FUNCTION keep()",
    }
    db = new_db(kind, f"{ITEMS}; INSERT INTO items (id, v, text) VALUES (1, 1, ''), (2, 1, ''); {trigger[kind]}")
    exchange = harness(tabled(db))
    exchange.publish(Deletion(Item, 1, 2), Deletion(Item, 2, 2))
    exchange.drain()
    assert ["A trigger has kept this row" in error for error in errors(exchange)] == [True] and db(ROWS) == [(1, 1, "")]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("INSERT INTO items VALUES (2, 5, 'other')", Item(2, 4)),
        ("UPDATE items SET v = 5, text = 'other'", Item(1, 4)),
        ("UPDATE items SET v = 5, text = 'other'", Deletion(Item, 1, 4)),
    ],
)
def test_a_newer_row_that_is_being_committed_wins(harness, new_db, statement, message):
    db = new_db("postgres", f"{ITEMS}; INSERT INTO items VALUES (1, 1)")
    exchange = harness(tabled(db))
    exchange.publish(message)
    with db.connect() as other, ThreadPoolExecutor() as threads:
        other.execute(f"BEGIN; {statement}")

        def commit_when_awaited():
            wait_until(lambda: db("SELECT 1 FROM pg_locks WHERE NOT granted"), every=0.001)
            other.execute("COMMIT")

        committing = threads.submit(commit_when_awaited)
        exchange.drain()
        committing.result()
    assert not exchange.drain().unsettled and db("SELECT v FROM items WHERE text = 'other'") == [(5,)]


def test_a_message_that_waits_is_compared_again(harness, new_db):
    exchange = harness(tabled(db := new_db("sqlite", ITEMS), parents={"parent": Item}))
    exchange.publish(Item(1, 2, parent=99))
    assert exchange.drain().unsettled
    db("INSERT INTO items VALUES (1, 5, 'row', NULL)")
    assert not exchange.drain().unsettled and db(ROWS) == [(1, 5, "row")]


@pytest.mark.parametrize("is_stepwise", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_skipped_put_leaves_no_stale_row_unnoticed_where_its_object_has_left_the_filter(
    harness, new_db, order, is_stepwise
):
    db = new_db("sqlite", f"{ITEMS}; INSERT INTO items (id, v, text) VALUES (1, 1, 'row'), (3, 1, 'row')")
    exchange = harness(tabled(db, where=lambda item: item.text != "closed"))
    for version, text in [(2, "paid"), (3, "closed")][::order]:
        exchange.publish(Item(1, version, text), Item(2, version, text), Item(3, version, "closed"))
        if is_stepwise:
            exchange.drain()
    exchange.drain()
    assert len(errors(exchange)) == (0 if is_stepwise and order == 1 else 1)
    review = Review(exchange._context)
    review.decide("retry", review.chosen(Selection(["warehouse"])))
    assert not exchange.drain().unsettled and db(ROWS) == [(3, 1, "row")]
