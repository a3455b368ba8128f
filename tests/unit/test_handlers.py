"""Async handlers, lifespans, rates, remembered ids and follow-ups."""

import os
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from restante import Cluster, Delivery, Publisher, Reject, Retry
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.processes.loading import from_factory
from tests.support import Customer, Invoice, shop, wait_for_count


def with_receiver(**options):
    app = shop()
    receiver = app.receiver("crm", **{"delivery": Delivery.AT_LEAST_ONCE, **options})
    app.route(app.sources["erp"], receiver)
    return app, receiver


def test_async_calls_overlap_up_to_the_limit_and_keep_their_order(harness):
    app, crm = with_receiver(concurrency=8)
    open_now, most, done = set(), [0], []

    async def handle(message, ctx):
        obj = (type(message), message.id)
        assert obj not in open_now and (obj[0] is Customer or Customer(message.customer_id) in done)
        open_now.add(obj)
        most[0] = max(most[0], len(open_now))
        await anyio.sleep(0.001 * (message.id % 3))
        open_now.remove(obj)
        done.append(message)

    crm.handler(Customer)(handle)
    crm.handler(Invoice)(handle)
    exchange = harness(app, raises=True)
    exchange.publisher().publish_many([*(Invoice(n % 20, n % 7, n) for n in range(100)), *map(Customer, range(7))])
    exchange.drain()
    assert 1 < most[0] <= 8 and exchange.counts() == {"applied": 107}
    assert [each.total for each in done if isinstance(each, Invoice) and each.id == 3] == [3, 23, 43, 63, 83]


def test_an_async_call_that_takes_too_long_is_cancelled_and_retried(harness):
    app, crm = with_receiver(timeout=0.05, retry=Retry(attempts=2))

    @crm.handler(Customer)
    async def handle(customer, ctx):
        await anyio.sleep(3600 * (customer.id == 1))

    exchange = harness(app)
    exchange.publish(Customer(1), Customer(2))
    exchange.drain()
    assert [(f.key, f.kind, f.attempts) for f in exchange.failures()] == [("1", "TimeoutError", 2)]


def concurrent(promise):
    app, crm = with_receiver(concurrency=50, delivery=Delivery[promise])

    @crm.lifespan
    async def journal():
        with open("calls", "a", buffering=1) as file:
            yield file
            file.write("closed\n")

    @crm.handler(Customer)
    async def handle(customer, ctx):
        await anyio.sleep(0.002)
        while customer.email == "slow" and not Path("release").exists():
            await anyio.sleep(0.01)
        if customer.email == "fatal":
            os._exit(1)
        ctx.resource.write(f"{customer.id}\n")

    return app


def test_one_slow_async_call_holds_up_no_other_and_the_lifespan_ends_at_the_stop():
    app = from_factory(concurrent, "AT_LEAST_ONCE")
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish_many(Customer(n, "slow" * (n == 3)) for n in range(2000))
        wait_for_count(app, 1999)
        Path("release").touch()
        cluster.drain()
    *calls, last = Path("calls").read_text().split()
    assert sorted(map(int, calls)) == list(range(2000)) and last == "closed"


@pytest.mark.parametrize("promise", ["AT_LEAST_ONCE", "AT_MOST_ONCE"])
def test_an_async_call_that_kills_the_worker_is_told_from_its_neighbours(promise):
    app = from_factory(concurrent, promise)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish_many(Customer(n, "fatal" * (n == 30)) for n in range(200))
        counts = cluster.drain().counts("crm")
    # The last worker has no lifespan to close if the fatal call was the last of all.
    calls = [call for call in Path("calls").read_text().split() if call != "closed"]
    if promise == "AT_LEAST_ONCE":
        assert (counts["applied"], counts["failed"], len(set(calls))) == (199, 1, 199)
    else:
        assert len(calls) == len(set(calls)) >= counts["applied"] == 200 - counts["lost"] >= 100


@pytest.mark.parametrize("is_async", [False, True])
def test_a_rate_holds_over_all_workers(harness, is_async):
    app, crm = with_receiver(rate=50, workers=3)
    times = []

    async def later(customer, ctx):
        times.append(exchange.now)

    crm.handler(Customer)(later if is_async else lambda customer, ctx: times.append(exchange.now))
    exchange = harness(app)
    exchange.publisher().publish_many(map(Customer, range(200)))
    exchange.drain()
    assert len(times) == 200 and 3.9 < times[-1] - times[0] < 4.1
    assert all(after - before > 0.99 for before, after in zip(times, times[50:]))


def test_a_lifespan_that_raises_is_an_outage_and_fails_no_message(harness):
    app, crm = with_receiver(workers=1)
    tries, seen = [], []

    @crm.lifespan
    def connect():
        tries.append(1)
        if len(tries) < 9:
            raise OSError("refused")
        yield "client"

    crm.handler(Customer)(lambda customer, ctx: seen.append(ctx.resource))
    exchange = harness(app)
    exchange.publish(Customer(1), Customer(2))
    exchange.advance(60)
    assert seen == ["client"] * 2 and len(tries) == 9


@dataclass
class Notice:
    id: int


@pytest.mark.parametrize("database", [None, "sqlite", "postgres"])
def test_memos_and_follow_ups_exist_only_for_calls_that_succeeded(harness, new_db, database):
    app, crm = with_receiver(database=database and new_db(database).url, delivery=Delivery.EFFECTIVELY_ONCE)
    app.message(key="id")(Notice)
    notices, found = [], []
    audit = app.receiver("audit", delivery=Delivery.AT_LEAST_ONCE)
    audit.handler(Notice)(lambda notice, ctx: notices.append((notice.id, ctx.source)))
    app.route(crm, audit)

    @crm.handler(Customer)
    def save(customer, ctx):
        ctx.remember({"remote": customer.email})
        ctx.publish(Notice(customer.id))
        if customer.email == "bad":
            raise Reject("bad")

    crm.handler(Customer, on="delete")(lambda key, ctx: found.append(ctx.lookup(Customer, key)))
    exchange = harness(app)
    exchange.publish(Customer(1, "a"), source="erp")
    exchange.crash_before_acknowledging()
    exchange.drain()
    exchange.publish(Customer(2, "bad"), source="erp")
    exchange.drain()
    assert Review(exchange._context).discard(Selection(["crm"])) == 1
    for key in (1, 1, 2):
        exchange.publisher("erp").delete(Customer, key)
    exchange.drain()
    assert notices == [(1, "crm")] and found == [{"remote": "a"}, None, None]


def test_a_follow_up_with_no_route_fails_its_message_and_says_so(harness):
    app, crm = with_receiver()
    crm.handler(Customer)(lambda customer, ctx: ctx.publish(customer))
    exchange = harness(app, raises=True)
    exchange.publish(Customer(1))
    with pytest.raises(Reject, match="No route leads from receiver 'crm'"):
        exchange.drain()
