"""Order across sources, and what clocks and restored backups may not do to it."""

import shutil
from pathlib import Path

import pytest

from restante import Deletion, Delivery, Unavailable
from restante.actors.driven import DrivenExchange
from restante.runtime.operations import control
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import StatusReader
from restante.runtime.scheduling.pauses import LONGEST_ASKED
from restante.runtime.store import local_pool
from tests.support import Customer, Invoice, into_list, into_tables, shared_customers, shop, shop_schema

DAY = 86400
STORE = Path("data/store")


def settle(exchange):
    for _ in range(3):
        exchange.run()
        exchange.now += 1


def run(app, *messages, ahead=0, accept=False):
    """Starts on the data folder, publishes, runs to rest and stops. Returns the status."""
    exchange = DrivenExchange(app, Path("data").absolute())
    try:
        exchange.now += ahead
        for message in messages:
            exchange.publishers["erp"].publish(message)
        settle(exchange)
        if accept:
            control.accept(exchange.context, Review(exchange.context))
            settle(exchange)
        return StatusReader(exchange.context.app).read()
    finally:
        exchange.close()


def restore(pattern):
    for path in Path("backup").glob(pattern):
        (STORE / path.name).unlink()
        shutil.copy(path, STORE)


def bank():
    app, keys = shop(), {}
    receiver = app.receiver("bank", delivery=Delivery.EFFECTIVELY_ONCE)
    receiver.handler(Customer)(lambda customer, ctx: keys.setdefault(ctx.idempotency_key, customer.id))
    app.route(app.sources["erp"], receiver)
    return app, keys


@pytest.mark.parametrize("restored", ["*", "node.*"])
@pytest.mark.parametrize("ahead", [(0, 0), (DAY, 0), (0, DAY)])
def test_no_restore_under_any_clock_makes_a_new_message_look_old(restored, ahead):
    app, keys = bank()
    run(app, Customer(0), ahead=ahead[0])
    shutil.copytree(STORE, "backup")
    run(app, Customer(1), Customer(2), ahead=ahead[1])
    restore(restored)
    status = run(app, Customer(3), Customer(4))
    assert ("was restored from a backup" in " ".join(status.problems)) == (restored == "node.*")
    assert not run(app, Customer(5), accept=True).unsettled
    assert sorted(keys.values()) == [0, 1, 2, 3, 4, 5]


def test_what_a_restored_source_had_sent_already_is_still_a_repeat():
    app, keys = bank()
    exchange = DrivenExchange(app, Path("data").absolute())
    exchange.publishers["erp"].publish(Customer(0))
    exchange.close()
    shutil.copytree(STORE, "backup")
    run(app, Customer(1))
    restore("node.*")
    counts = run(app, Customer(2), accept=True).counts("bank")
    assert (counts["applied"], counts["duplicate"], sorted(keys.values())) == (3, 1, [0, 1, 2])


def test_a_restored_pool_is_noticed_at_once_and_holds_no_delete_for_ever():
    seen = into_list(app := shop())
    run(app, Customer(1), Customer(2))
    shutil.copytree(STORE, "backup")
    run(app, Invoice(1, 2))
    restore("warehouse*")
    assert "its local pool was restored" in run(app).problems[0]
    assert not run(app, Deletion(Customer, 1), accept=True).unsettled and seen[-1] == (Customer, 1)


def test_follow_ups_are_not_dropped_after_a_pool_is_restored():
    app, heard = shop(), []
    first, second = (app.receiver(name, delivery=Delivery.AT_LEAST_ONCE) for name in ("first", "second"))
    first.handler(Customer)(lambda customer, ctx: ctx.publish(Invoice(customer.id, None)))
    second.handler(Invoice)(lambda invoice, ctx: heard.append(invoice.id))
    app.route(app.sources["erp"], first)
    app.route(first, second)
    run(app, Customer(1))
    shutil.copytree(STORE, "backup")
    for key in range(2, 8):
        run(app, Customer(key), ahead=DAY)
    restore("first*")
    run(app, Customer(8), accept=True)
    assert heard == list(range(1, 9))


def test_shared_keys_apply_in_the_order_of_acceptance(harness):
    app, seen = shared_customers()
    exchange, history = harness(app), [Customer(1, str(version)) for version in range(40)]
    for at, message in enumerate(history):
        exchange.publish(message, source="erp" if at % 3 else "web")
    exchange.drain()
    assert seen == history


def test_a_damaged_frame_holds_the_later_ones_of_every_source_with_its_keys(harness):
    app, seen = shared_customers()
    context = (exchange := harness(app, raises=False))._context
    control.pause(context, Review(context), ["warehouse"], None)
    for source, name in [("erp", "damaged"), ("erp", "older"), ("web", "newer")]:
        exchange.publish(Customer(1, name), source=source)
        exchange.advance(1)
    with context.pool("warehouse").write() as txn:
        local_pool.FRAMES.put(txn, local_pool.ARRIVALS.head(txn, ("erp", "Customer")).number, b"\x02 no frame")
    control.resume(context, Review(context), ["warehouse"], None)
    exchange.advance(2)
    assert not seen and control.accept(context, Review(context)) == 1
    exchange.advance(2)
    assert seen == [Customer(1, "older"), Customer(1, "newer")]


def test_a_filter_leaves_alone_the_rows_that_it_never_delivered(new_db):
    db = new_db("sqlite", shop_schema() + "INSERT INTO customers VALUES (1, NULL);")
    run(into_tables(shop(), db.url, where=lambda message: False), Customer(1))
    assert db.count("customers") == 1


def away_once(seconds):
    outages = [Unavailable(retry_after=seconds)]

    def before(message):
        if outages:
            raise outages.pop()

    return before


def raises_once(message, raised=[]):  # noqa: B006
    if message not in raised:
        raised.append(message)
        raise OSError


@pytest.mark.parametrize("options", [{"rate": 0.5}, {"before": away_once(2)}, {"before": raises_once}])
def test_a_clock_that_is_set_back_holds_no_receiver(harness, options):
    seen = into_list(app := shop(), **options)
    exchange = harness(app)
    exchange.publish(Customer(1), Customer(2), Invoice(1, 9))
    exchange.advance(0)
    exchange._exchange.now -= DAY
    exchange.advance(3)
    assert len(seen) == 2
    exchange.advance(3600)
    assert exchange.state(Invoice, 1) == "failed"


def test_a_clock_that_is_set_back_holds_no_feed_or_former(harness):
    seen, pulls, once = into_list(app := shop()), [], away_once(2)
    app.sources["erp"].feed(every=2, name="pull")(pulls.append)
    app.sources["erp"].former(Customer)(lambda key: once(key) or Customer(key))
    app.sources["erp"].former(Invoice)(lambda key: raises_once(("formed", key)) or Invoice(key, None))
    exchange = harness(app)
    exchange.publisher().register(Customer, 1)
    exchange.publisher().register(Invoice, 1)
    exchange.advance(0)
    exchange._exchange.now -= DAY
    exchange.advance(1)
    assert len(pulls) == 2 and len(seen) == 2


@pytest.mark.parametrize("cleared_by", ["time", "resume"])
def test_an_absurd_pause_is_bounded_and_resume_ends_any(harness, cleared_by):
    seen, once = into_list(app := shop(), before=away_once(1.8e9)), away_once(1.8e9)
    app.sources["erp"].feed(every=DAY, name="pull")(lambda cursor: once(cursor) or [([Customer(2)], 1)] * (not cursor))
    exchange = harness(app)
    exchange.publish(Customer(1))
    exchange.advance(60)
    assert not seen
    if cleared_by == "resume":
        control.resume(exchange._context, Review(exchange._context), ["warehouse"], None)
    exchange.advance(LONGEST_ASKED if cleared_by == "time" else 1)
    assert sorted(customer.id for customer in seen) == [1, 2]
