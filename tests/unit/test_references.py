"""Children wait for parents, and each object's messages keep their order."""

import itertools
import random
from dataclasses import dataclass, field

import pytest

from restante import Defer, Delivery, MissingParent, Publisher, Ref, Reject, Topology
from restante.runtime.ledger.capacity import Capacity
from restante.runtime.operations.root_causes import root_causes
from tests.support import (
    Customer,
    Invoice,
    Line,
    app_file,
    into_list,
    restante,
    shop,
    shop_schema,
    table_shop,
    wait_for_count,
)

FAMILY = [Customer(1), Invoice(1, 1), Line(1, 1)]


@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.parametrize("order", list(itertools.permutations(FAMILY)))
def test_a_child_that_comes_first_is_woken_by_its_parent(harness, new_db, order, workers):
    db = new_db("sqlite", shop_schema())
    exchange = harness(table_shop(db.url, workers))
    for message in order:
        exchange.publish(message)
        exchange.advance(0)  # the clock stands still, so no timer helps
    assert exchange.counts() == {"applied": 3}
    assert db("SELECT * FROM lines") == [(1, 1)]


@pytest.mark.slow
def test_a_waiting_child_outlives_a_kill(new_db, start):
    db = new_db("sqlite", shop_schema())
    file, app = app_file(table_shop, db.url, 8)
    run = start("run", file)
    with Publisher(app, "erp") as out:
        out.publish(Line(1, 1))
        wait_for_count(app, 1, "waiting")
        run.restart()
        out.publish_many([Invoice(1, 1), Customer(1)])
    wait_for_count(app, 3)
    assert db("SELECT * FROM lines") == [(1, 1)]


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_the_size_of_batches_changes_nothing(harness, new_db, monkeypatch, size):
    monkeypatch.setattr(Capacity, "batch_size", lambda *_: size)
    db = new_db("sqlite", shop_schema())
    exchange = harness(table_shop(db.url))
    exchange.publisher().publish_many([Customer(0), Customer(1), *(Invoice(n, n % 2, n) for n in range(1000))])
    exchange.drain()
    assert exchange.counts() == {"applied": 1002}
    assert db("SELECT * FROM invoices ORDER BY id") == [(n, n % 2, n) for n in range(1000)]


@pytest.mark.parametrize("seed", ["1", "2", "3"])
def test_the_hash_seed_changes_nothing(new_db, seed):
    db = new_db("sqlite", shop_schema())
    file, app = app_file(table_shop, db.url)
    with Publisher(app, "erp") as out:
        out.publish_many([Customer(0), Customer(1), *(Invoice(n, n % 2, n) for n in range(1000))])
    assert "Applied 1,002 messages" in restante("run", file, "--drain", env={"PYTHONHASHSEED": seed})
    assert db("SELECT * FROM invoices ORDER BY id") == [(n, n % 2, n) for n in range(1000)]


def test_a_parent_that_never_comes_stops_only_its_child(harness):
    seen = into_list(app := shop())
    exchange = harness(app)
    exchange.publisher().publish_many([Customer(1), *(Invoice(n, 404 if n == 50 else 1) for n in range(100))])
    exchange.advance(0)
    assert exchange.counts() == {"applied": 100, "waiting": 1}
    exchange.advance(3600)
    (failure,) = exchange.failures()
    assert failure.title == "Invoice 50" and "Customer 404 has not arrived" in failure.error
    exchange.publish(Customer(404))
    exchange.retry()
    exchange.drain()
    assert seen.count(Invoice(50, 404)) == 1 and exchange.counts() == {"applied": 102}


def test_a_failed_child_applies_by_itself_when_its_parent_comes(harness):
    into_list(app := shop(), defer=Defer(attempts=2, pauses=(1,)))
    exchange = harness(app)
    exchange.publish(Invoice(1, 1))
    exchange.advance(1.5)
    assert exchange.state(Invoice, 1) == "waiting"
    exchange.advance(1)
    assert exchange.state(Invoice, 1) == "failed"
    exchange.publish(Customer(1))
    exchange.advance(0)
    assert exchange.counts() == {"applied": 2}


@pytest.mark.slow
def test_one_failed_parent_is_one_cause_and_one_retry(harness):
    broken = [Customer(1)]

    def check(message):
        if message in broken:
            raise Reject("no such region")

    into_list(app := shop(), before=check)
    exchange = harness(app)
    exchange.publisher().publish_many(
        [Customer(1), *(Invoice(n, 1) for n in range(100)), *(Line(n, n // 10) for n in range(1000))]
    )
    exchange.advance(86400)
    (cause,) = root_causes(exchange._context, ["warehouse"]).largest
    assert (cause.title, cause.holds) == ("Customer 1", 1100)
    broken.clear()
    assert exchange.retry() == 1
    exchange.advance(0)
    assert exchange.counts() == {"applied": 1101}


@dataclass
class Node:
    id: int
    up: int | None


def nodes(url=None):
    app, seen = Topology("tree"), []
    app.message(key="id", parents={"up": "Node"})(Node)
    receiver = app.receiver("copy", database=url, delivery=Delivery.EFFECTIVELY_ONCE)
    receiver.table(Node, "nodes") if url else receiver.handler(Node)(lambda node, ctx: seen.append(node.id))
    app.route(app.source("erp"), receiver)
    return app, seen


CHAIN = [Node(n, n - 1 if n else None) for n in reversed(range(2000))]


@pytest.mark.slow
def test_handlers_get_a_deep_chain_from_its_root(harness):
    app, seen = nodes()
    exchange = harness(app)
    exchange.publisher().publish_many([*CHAIN, Node(-1, -1)])
    exchange.advance(0)
    assert [n for n in seen if n >= 0] == list(range(2000)) and -1 in seen


def test_a_cycle_between_handlers_is_failed_by_name(harness):
    exchange = harness(nodes()[0])
    exchange.publish(Node(1, 2), Node(2, 1), Node(3, 1))
    exchange.advance(0)
    assert exchange.counts() == {"failed": 2, "waiting": 1}
    assert all(
        "Node 1 -> Node 2 -> Node 1" in f.error or "Node 2 -> Node 1 -> Node 2" in f.error for f in exchange.failures()
    )


@pytest.mark.parametrize(
    ("null", "rows"),
    [
        ("", CHAIN),
        ("NOT NULL", [Node(1, 1)]),
        ("", [Node(1, 2), Node(2, 1)]),
        ("NOT NULL", [Node(3, 1), Node(1, 2), Node(2, 1)]),
    ],
    ids=["chain", "own parent", "nullable cycle", "strict cycle"],
)
def test_tables_take_chains_and_cycles(harness, new_db, kind, null, rows):
    db = new_db(kind, f"CREATE TABLE nodes (id int PRIMARY KEY, up int {null} REFERENCES nodes)")
    exchange = harness(nodes(db.url)[0])
    exchange.publisher().publish_many(rows)
    exchange.advance(0)
    assert db("SELECT * FROM nodes ORDER BY id") == sorted((row.id, row.up) for row in rows)
    for row in rows[:50]:
        exchange.publisher().delete(Node, row.id)
    assert not exchange.drain().unsettled and db.count("nodes") == len(rows[50:])


def test_a_cycle_is_applied_although_its_first_row_has_waited_too_long(harness, new_db):
    db = new_db("sqlite", "CREATE TABLE nodes (id int PRIMARY KEY, up int NOT NULL REFERENCES nodes)")
    exchange = harness(nodes(db.url)[0])
    for node in (Node(1, 2), Node(2, 1)):
        exchange.publish(node)
        exchange.advance(3600)
    assert exchange.counts() == {"applied": 2}


def test_an_old_version_that_wakes_does_not_overwrite_a_new_one(harness, new_db, kind):
    db = new_db(kind, shop_schema())
    exchange = harness(table_shop(db.url))
    for message in (Customer(2), Invoice(1, 1, 9), Invoice(1, 2, 10), Customer(1)):
        exchange.publish(message)
        exchange.advance(0)
    assert db("SELECT * FROM invoices") == [(1, 2, 10)]
    assert exchange.counts() == {"applied": 3, "superseded": 1}


def test_an_old_failure_cannot_be_replayed_over_a_new_version(harness, new_db):
    db = new_db("sqlite", shop_schema().replace("total int", "total int CHECK (total <> 9)"))
    exchange = harness(table_shop(db.url))
    exchange.publish(Invoice(1, None, 9))
    exchange.drain()
    assert exchange.state(Invoice, 1) == "failed"
    exchange.publish(Invoice(1, None, 10))
    exchange.drain()
    assert exchange.retry() == 0 and db.column("SELECT total FROM invoices") == [10]


@pytest.mark.parametrize("latest_wins", [False, True])
def test_versions_never_go_back_on_eight_workers(harness, latest_wins):
    seen = into_list(app := shop(latest_wins=latest_wins), workers=8)
    exchange, late = harness(app), list(range(10))
    random.Random(9).shuffle(late)
    for version in range(1, 101):
        exchange.publish(Invoice(1, version % 10, version), *([Customer(late.pop())] if version % 10 == 0 else []))
        exchange.advance(0)
    totals = [message.total for message in seen if isinstance(message, Invoice)]
    assert totals == sorted(set(totals)) and totals[-1] == 100 and (latest_wins or len(totals) == 100)


def test_an_upsert_keeps_children_and_local_columns(harness, new_db, kind):
    db = new_db(kind, shop_schema("CASCADE") + "ALTER TABLE customers ADD COLUMN note text")
    exchange = harness(table_shop(db.url))
    exchange.publish(Customer(1, "old"), *(Invoice(n, 1) for n in range(3)))
    exchange.drain()
    db("UPDATE customers SET note = 'ours'")
    for _ in range(2):
        exchange.publish(Customer(1, "new"))
        exchange.drain()
    assert db("SELECT * FROM customers") == [(1, "new", "ours")] and db.count("invoices") == 3


@dataclass
class Part:
    maker: str
    number: int


@dataclass
class Kit:
    id: int
    maker: str | None = None
    number: int | None = None
    parts: list[tuple[str, int]] = field(default_factory=list)


@pytest.mark.parametrize(
    ("parents", "kit"),
    [
        ({("maker", "number"): Part, "parts": Part}, Kit(1, "a", 1, [("b", 2)])),
        ({"parts": Part}, Kit(1, parts=[("a", 1), ("b", 2), ("a", 1)])),
        (lambda kit: [Ref(Part, ("a", 1)), Ref("Part", ("b", 2))], Kit(1)),
    ],
    ids=["two links", "a list", "a function"],
)
def test_a_child_waits_for_all_its_parents(harness, parents, kit):
    app = Topology("kits")
    app.message(key=("maker", "number"))(Part)
    app.message(key="id", parents=parents)(Kit)
    app.source("erp")
    seen = into_list(app, classes=[Part, Kit])
    exchange = harness(app)
    for message in (kit, Part("b", 2), Part("a", 1)):
        exchange.publish(message)
        exchange.advance(0)
    assert seen == [Part("b", 2), Part("a", 1), kit]


def test_a_parent_that_is_not_routed_is_not_waited_for(harness):
    into_list(app := shop(), "all")
    seen = into_list(app, "billing", [Invoice])
    exchange = harness(app)
    exchange.publish(Invoice(1, 1))
    exchange.drain()
    assert seen == [Invoice(1, 1)] and exchange.counts("all") == {"waiting": 1}


def test_a_row_that_was_there_before_counts_as_a_parent(harness, new_db, kind):
    db = new_db(kind, shop_schema() + "INSERT INTO customers VALUES (1, NULL)")
    exchange = harness(table_shop(db.url))
    exchange.publish(Invoice(1, 1), Invoice(2, 2))
    exchange.advance(0)
    assert db.column("SELECT id FROM invoices") == [1]
    db("INSERT INTO customers VALUES (2, NULL)")
    exchange.advance(2)
    assert exchange.counts() == {"applied": 2}


def test_exists_finds_a_parent_and_may_remember_its_id(harness):
    app, seen = shop(), []
    crm = app.receiver("crm", delivery=Delivery.AT_LEAST_ONCE)
    crm.handler(Customer)(lambda customer, ctx: None)
    crm.handler(Invoice)(lambda invoice, ctx: seen.append(ctx.lookup(Customer, invoice.customer_id)))
    crm.exists(Customer)(lambda key, ctx: key == 1 and not ctx.remember("remote-1"))
    app.route(app.sources["erp"], crm)
    exchange = harness(app)
    exchange.publish(Invoice(1, 1), Invoice(2, 2))
    exchange.drain()
    assert seen == ["remote-1"] and exchange.state(Invoice, 2) == "waiting"


def test_a_handler_that_misses_a_parent_runs_again_when_it_comes(harness):
    def check(message):
        if isinstance(message, Invoice) and Customer(7) not in seen:
            raise MissingParent(Customer, 7)

    seen = into_list(app := shop(), before=check)
    exchange = harness(app)
    exchange.publish(Invoice(1, None))
    exchange.advance(30)
    assert exchange.state(Invoice, 1) == "waiting"
    exchange.publish(Customer(7))
    exchange.advance(0)
    assert seen == [Customer(7), Invoice(1, None)]
