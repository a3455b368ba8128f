"""A receiver's table from which another inherits, in PostgreSQL."""

from dataclasses import dataclass

import pytest

from restante import Deletion, RestanteError, Topology

ROWS = "SELECT tableoid::regclass::text, id, size FROM items ORDER BY 1, 2, 3"


@dataclass
class Item:
    id: int
    size: int


def inherited(new_db, when, body, **options):
    db = new_db(
        "postgres",
        "CREATE TABLE items (id int PRIMARY KEY, size int); CREATE TABLE heir () INHERITS (items); "
        f"CREATE FUNCTION copy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body}; RETURN NULL; END'; "
        f"CREATE TRIGGER copy {when} ON items FOR EACH ROW EXECUTE FUNCTION copy()",
    )
    app = Topology("shop")
    app.message(key="id", **options)(Item)
    (receiver := app.receiver("warehouse", database=db.url)).table(Item, "items")
    app.route(app.source("erp"), receiver)
    return db, app


def one_after_another(exchange, *groups):
    for messages in groups:
        exchange.publish(*messages)
        exchange.drain()
    return [failure.error for failure in exchange.failures()]


@pytest.mark.parametrize("count", [1, 100])
def test_an_update_that_a_trigger_would_route_beside_its_row_fails(harness, new_db, count):
    db, app = inherited(new_db, "BEFORE INSERT", "INSERT INTO heir VALUES (NEW.*)")
    first, again = [Item(0, 1), Item(-1, 1)], [Item(id, 2) for id in range(count)]
    (error,) = one_after_another(harness(app), first, again, [Deletion(Item, -1)])
    assert "several rows in 'items', from which 'heir' inherits" in error
    assert db(ROWS) == [("heir", 0, 1), *(("heir", id, 2) for id in range(1, count))]


@pytest.mark.parametrize("message", [Item(1, 3), Deletion(Item, 1)])
def test_a_history_is_neither_overwritten_nor_deleted(harness, new_db, message):
    db, app = inherited(new_db, "AFTER UPDATE", "INSERT INTO heir VALUES (OLD.*)")
    db("INSERT INTO items VALUES (1, 1); UPDATE ONLY items SET size = 2")
    (error,) = one_after_another(harness(app), [message])
    assert "several rows" in error and db(ROWS) == [("heir", 1, 1), ("items", 1, 2)]


def test_a_row_that_has_moved_to_an_heir_gets_no_twin(harness, new_db):
    db, app = inherited(new_db, "AFTER DELETE", "INSERT INTO heir VALUES (OLD.*)")
    db("INSERT INTO items VALUES (1, 1); DELETE FROM ONLY items")
    (error,) = one_after_another(harness(app), [Item(1, 2), Item(2, 2)])
    assert "several rows" in error and db(ROWS) == [("heir", 1, 1), ("items", 2, 2)]


def test_versions_are_refused(harness, new_db):
    db, app = inherited(new_db, "AFTER UPDATE", "INSERT INTO heir VALUES (OLD.*)", version="size")
    with pytest.raises(RestanteError, match="'heir' inherits from 'items'"):
        one_after_another(harness(app), [Item(1, 1)])
    assert not db(ROWS)
