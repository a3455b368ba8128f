"""Urgent classes overtake at every stage, nothing starves, and trouble stays where it is."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from restante import Cluster, Delivery, Publisher, Topology
from restante.runtime.ledger.capacity import Capacity
from restante.runtime.operations.status import StatusReader
from restante.runtime.processes.loading import from_factory
from restante.runtime.scheduling import pool
from restante.runtime.scheduling.mailbox import FAIR_TURN
from tests.servers import wait_until
from tests.support import Customer, Invoice, Line, into_list, into_tables, shop, shop_schema, wait_for_count


@dataclass
class Bulk:
    id: int


@dataclass
class Urgent:
    id: int


def two_classes():
    app = Topology("priority")
    erp = app.source("erp")
    for cls, priority in ((Bulk, 1), (Urgent, 9)):
        app.message(key="id", priority=priority)(cls)
        erp.former(cls)(lambda key, cls=cls: cls(key))
    return app, into_list(app, classes=[Bulk, Urgent])


STAGES = [pool.FORMATION, pool.SENDING, pool.ROUTING, pool.RECEIVING, pool.PROCESSING]


@pytest.mark.parametrize("stage", STAGES)
def test_an_urgent_class_overtakes_a_backlog_at_each_stage(harness, stage):
    exchange = harness(two_classes()[0])
    driven, reader = exchange._exchange, StatusReader(exchange._context.app)
    for cls, keys in ((Bulk, range(30_000)), (Urgent, [1])):
        exchange.publisher().register(cls, *keys)
        for worker in [worker for worker in driven.heartbeats if worker.stage in STAGES[: STAGES.index(stage)]]:
            while driven.step(worker).again:
                pass
    assert reader.read().depths[stage, "Bulk"] == 30_000 and reader.read().depths[stage, "Urgent"] == 1
    stages = [pool.DEFERRAL, stage, pool.DEFERRAL] if stage == pool.PROCESSING else [stage]
    for step in stages:
        driven.step(next(worker for worker in driven.heartbeats if worker.stage == step))
    if stage == pool.RECEIVING:
        driven.stages[pool.Worker(stage, "", 0)].finish()
    depths = reader.read().depths
    assert (depths[stage, "Urgent"], depths[stage, "Bulk"]) == (0, 30_000)


def test_one_urgent_message_passes_a_backlog_that_is_being_applied(harness):
    app, seen = two_classes()
    exchange = harness(app)
    driven = exchange._exchange
    exchange.publisher().publish_many(map(Bulk, range(50_000)))
    while not seen:
        for worker in driven.heartbeats:
            driven.step(worker)
    exchange.publish(Urgent(1))
    rounds = 0
    while Urgent(1) not in seen:
        rounds += 1
        for worker in driven.heartbeats:
            driven.step(worker)
    assert rounds <= 3 and len(seen) < 40_000


def test_an_urgent_message_does_not_wait_for_the_batches_that_a_worker_already_has(harness):
    app, seen = two_classes()
    exchange = harness(app)
    driven = exchange._exchange
    *upstream, processing = driven.heartbeats
    for messages in (map(Bulk, range(1000)), [Urgent(1)]):
        exchange.publisher().publish_many(messages)
        for worker in upstream:
            while driven.step(worker).again:
                pass
    driven.step(processing)
    assert seen == [Urgent(1)]


def test_a_bulk_message_gets_its_turn_under_an_endless_urgent_stream(harness):
    app, seen = two_classes()
    exchange, driven = (made := harness(app)), made._exchange
    exchange.publish(Bulk(1))
    for turn in range(len(STAGES) * FAIR_TURN):
        exchange.publisher().publish_many(Urgent(turn * 10_000 + n) for n in range(2000))
        for worker in driven.heartbeats:
            driven.step(worker)
        if Bulk(1) in seen:
            break
    assert Bulk(1) in seen and turn > 1


@pytest.mark.parametrize("phase", range(FAIR_TURN))
def test_urgent_batches_that_pass_use_up_no_fair_turn(harness, monkeypatch, phase):
    monkeypatch.setattr(Capacity, "observe", lambda capacity, report: None)  # so that batches stay small
    seen = into_list(app := shop(priorities=(9, 5, 1)))
    exchange, urgent = harness(app), map(Customer, itertools.count())
    *upstream, processing = (driven := exchange._exchange).heartbeats

    def send(messages):
        exchange.publisher().publish_many(messages)
        for worker in upstream:
            while driven.step(worker).again:
                pass

    for _ in range(phase):
        send([next(urgent)])
        driven.run()
    send(Invoice(n, None) for n in range(4000))
    send([Line(1, 0)])
    for _ in range(10 * FAIR_TURN):
        driven.step(processing)
        for messages in [[next(urgent)] for _ in range(3)] if type(seen[-1]) is Invoice else [[]]:
            send(messages)
    assert Line(1, 0) in seen


def test_a_busy_worker_does_not_get_the_whole_backlog_parked_behind_its_batch(harness):
    seen = into_list(app := shop())
    exchange = harness(app)
    *upstream, _ = (driven := exchange._exchange).heartbeats
    exchange.publisher().publish_many(sent := [Customer(1), Invoice(1, 1), Line(1, 1)])
    for worker in upstream * 5:
        driven.step(worker)
    assert not seen and StatusReader(exchange._context.app).read().total("waiting") == 1
    assert not exchange.drain().unsettled and seen == sent


def test_a_parent_inherits_the_priority_of_its_child(harness):
    seen = into_list(app := shop(priorities=(1, 9, 5)))
    exchange = harness(app)
    exchange.publisher().publish_many([*map(Customer, range(10_000)), Invoice(1, 9_999)])
    exchange.drain()
    assert seen.index(Invoice(1, 9_999)) < 200


def test_a_route_can_turn_priorities_around(harness):
    app, seen = two_classes()
    app.routes.clear()
    app.route(app.sources["erp"], app.receivers["warehouse"], priority={Bulk: 10})
    exchange = harness(app)
    exchange.publish(Urgent(1), Bulk(1))
    exchange.drain()
    assert seen == [Bulk(1), Urgent(1)]


def one_stuck(url):
    app = into_tables(shop(), url)
    into_list(app, "stuck", before=lambda message: (Path("called").touch(), time.sleep(3600)))
    return app


@pytest.mark.slow
def test_a_stuck_receiver_does_not_hold_up_another(new_db):
    db = new_db("sqlite", shop_schema())
    app = from_factory(one_stuck, db.url)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish(Customer(-1))
        wait_until(Path("called").exists)
        out.publish_many(map(Customer, range(100_000)))
        wait_for_count(app, 100_001)
        wait_until(lambda: not cluster.status().is_upstream_moving)
        assert cluster.status().counts("stuck")["queued"] == 100_001
        cluster.stop(at_once=True)
    assert db.count("customers") == 100_001


def one_slow_call():
    def wait_for_the_rest(message):
        if message.id == 10:
            wait_until(Path("release").exists)

    into_list(app := shop(), before=wait_for_the_rest, workers=4, delivery=Delivery.AT_LEAST_ONCE)
    return app


def test_a_slow_call_holds_up_only_itself():
    app = from_factory(one_slow_call)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish_many(map(Customer, range(5000)))
        wait_for_count(app, 4999)
        assert cluster.status().total("applied") == 4999
        Path("release").touch()
        assert cluster.drain().total("applied") == 5000
