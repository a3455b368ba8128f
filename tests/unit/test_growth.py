"""What is stored, and the work that is done, grow only with what is unsettled."""

import itertools
from dataclasses import dataclass

import pytest

from restante import Deletion, Delivery, Reject, Topology
from restante.runtime.ledger import cycles, filtered_parents, possible_children
from restante.runtime.operations import control
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.ledger_view import view
from restante.runtime.operations.review import Review
from restante.runtime.store import ids, local_pool
from tests.support import Customer, Invoice, Line, into_list, shop


def kept(exchange):
    """How many entries each table of the ledger has, by its stored name, if it has any."""
    with view(exchange._context, "warehouse") as seen:
        sizes = {name: sum(1 for _ in table.items()) for name, table in seen.ledger.tables.items()}
    return {name: size for name, size in sizes.items() if size}


def frame_bytes(exchange):
    with exchange._context.pool("warehouse").read() as txn:
        return sum(map(len, local_pool.FRAMES.values(txn)))


def test_a_failed_message_does_not_keep_its_frame(harness):
    bad, keys = {7, 999, 1500}, {}

    def handle(customer, ctx):
        assert keys.setdefault(customer.id, ctx.idempotency_key) == ctx.idempotency_key
        if customer.id in bad:
            raise Reject("bad")

    app = shop()
    receiver = app.receiver("warehouse", delivery=Delivery.AT_LEAST_ONCE, workers=1)
    receiver.handler(Customer)(handle)
    app.route(app.sources["erp"], receiver)
    exchange = harness(app)
    exchange.publisher().publish_many(Customer(key, f"{key:0300}") for key in range(2000))
    exchange.advance(5)
    assert frame_bytes(exchange) < 3000
    assert [failure.payload["email"] for failure in exchange.failures()] == [f"{key:0300}" for key in sorted(bad)]
    bad.clear()
    exchange.retry()
    exchange.drain()
    assert (exchange.counts(), frame_bytes(exchange)) == ({"applied": 2000}, 0)


def test_frames_are_shed_while_messages_keep_coming(harness):
    def before(customer):
        if not customer.id % 100:
            raise Reject("bad")

    into_list(app := shop(), before=before)
    exchange = harness(app)
    for start in range(0, 6000, 60):
        exchange.publisher().publish_many(Customer(key, "x" * 1000) for key in range(start, start + 60))
        exchange.advance(0.1)
    assert exchange.counts()["failed"] == 60 and frame_bytes(exchange) < 700_000


@pytest.mark.parametrize("children_each", [1, 300])
@pytest.mark.parametrize("end", ["discarded", "superseded"])
def test_nothing_is_kept_of_children_that_never_got_their_parent(harness, children_each, end):
    into_list(app := shop((1, 9, 9), latest_wins=True))
    exchange = harness(app)
    exchange.publisher().publish_many(Invoice(key, key // children_each) for key in range(600))
    exchange.advance(3600)
    assert kept(exchange).keys() >= {"waiters", "wanted"}
    if end == "discarded":
        Review(exchange._context).discard(Selection(["warehouse"]))
    else:
        exchange.publisher().publish_many(Deletion(Invoice, key) for key in range(600))
    exchange.advance(3600)
    assert kept(exchange) == {}


def test_only_the_newest_filtered_keys_are_kept_and_those_that_a_child_waits_for(harness, monkeypatch):
    monkeypatch.setattr(filtered_parents, "MOST", 100)
    app = shop()
    receiver = app.receiver("warehouse", delivery=Delivery.AT_LEAST_ONCE)
    for cls in (Customer, Invoice):
        receiver.handler(cls)(lambda message, ctx: None)
    app.route(app.sources["erp"], receiver, where=lambda message: isinstance(message, Invoice))
    exchange = harness(app)
    exchange.publish(Invoice(1, 0))
    for start in range(0, 2000, 50):
        exchange.publisher().publish_many(map(Customer, range(start, start + 50)))
        exchange.advance(0.1)
    exchange.advance(3600)
    assert kept(exchange)["left_out"] <= 200
    assert "Customer 0 is left out by the route's filter" in exchange.failures()[0].error


def test_retention_forgets_ids_and_the_keys_of_childless_events(harness):
    into_list(app := shop(retention=60), classes=[Line])
    exchange = harness(app)
    out = exchange.publisher()
    assert all(out.publish(Line(key, 1), id=key) for key in range(20))
    exchange.advance(50)
    assert not out.publish(Line(0, 1), id=0) and exchange.state(Line, 0) == "applied"
    exchange.advance(50)
    exchange.advance(0)
    with exchange._context.node.read() as txn:
        assert (ids.IDS.count(txn), kept(exchange)) == (0, {})
    assert out.publish(Line(0, 1), id=0)


@dataclass
class Entry:
    id: int
    previous: int


def chain():
    app = Topology("books")
    app.message(key="id", parents={"previous": "Entry"})(Entry)
    app.source("erp")
    into_list(app, classes=[Entry])
    return app


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("at_a_time", [200, 6000])
def test_parking_a_chain_takes_steps_in_proportion(harness, monkeypatch, order, at_a_time):
    steps, waiting = itertools.count(), cycles._waiting
    monkeypatch.setattr(cycles, "_waiting", lambda ledger, obj: (next(steps), waiting(ledger, obj))[1])
    exchange, entries = harness(chain()), list(order([Entry(key, key - 1) for key in range(6000)]))
    for start in range(0, len(entries), at_a_time):
        exchange.publisher().publish_many(entries[start : start + at_a_time])
        exchange.advance(0.1)
    assert exchange.counts() == {"waiting": 6000} and next(steps) < 6 * 6000


def test_deletes_among_objects_of_unknown_parents_take_steps_in_proportion(harness, monkeypatch):
    steps, is_pending = itertools.count(), possible_children._is_pending
    monkeypatch.setattr(possible_children, "_is_pending", lambda ledger, obj: (next(steps), is_pending(ledger, obj))[1])
    app = chain()
    (receiver := app.receivers["warehouse"]).exists(Entry)(lambda key, ctx: True)
    receiver.handler(Entry, on="delete", children_first=True)(receiver.handlers.pop(("Entry", "delete")).function)
    exchange = harness(app)
    exchange.publisher().publish_many(Deletion(Entry, key) for key in range(1000))
    assert not exchange.drain().unsettled and next(steps) < 10 * 1000


def test_a_skipped_version_passes_on_only_the_parents_that_the_target_has(harness):
    def before(message):
        if getattr(message, "customer_id", 0):
            raised.append(message.customer_id)
            raise OSError

    raised = []
    into_list(app := shop(latest_wins=True), before=before)
    exchange = harness(app)
    exchange.publisher().publish_many([*map(Customer, range(500)), Invoice(1, 0)])
    exchange.drain()
    exchange.publisher().publish_many(Invoice(1, key) for key in range(1, 500))
    exchange.drain()
    with view(exchange._context, "warehouse") as seen:
        held = seen.ledger.heads.get(("Invoice", 1)).note.former_parents
    # A call that raised may have had its effect. The last is the head's own.
    assert set(held) == {("Customer", key) for key in {0, *raised} - {499}} and len(set(raised)) < 5


def test_a_cycle_that_is_longer_than_one_slice_of_the_search_is_found(harness):
    exchange = harness(chain())
    exchange.publisher().publish_many(Entry(key, (key - 1) % 3000) for key in range(3000))
    exchange.drain()
    assert exchange.counts() == {"failed": 3000}


def test_children_stay_in_their_frames_only_for_a_moment_while_parents_are_on_the_move(harness):
    into_list(app := shop())
    exchange = harness(app)
    control.pause(exchange._context, Review(exchange._context), ["warehouse"], "Customer")
    exchange.publisher().publish_many([Customer(1), *(Invoice(key, 1) for key in range(20_000))])
    exchange.advance(0)
    assert 1024 <= exchange.counts()["waiting"] < 10_000
    exchange.advance(1)
    assert exchange.counts() == {"queued": 1, "waiting": 20_000}
