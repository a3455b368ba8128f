"""Requests for parents and their answers cross the bus."""

from dataclasses import replace

import pytest

from restante import (
    Publisher,
)
from restante.runtime.operations.why import Why
from restante.runtime.stages.link import packets
from restante.runtime.store import registered_keys
from tests.support import TABLES, Customer, Invoice, Line, into_list, shop
from tests.unit.test_fetching import Erp
from tests.unit.test_link import World


def two_nodes(where=None, classes=tuple(TABLES)):
    app = shop(bus="nats://unused")
    erp = Erp(app, *map(Customer, range(20)), *(Invoice(n, n % 20) for n in range(200)))
    seen = into_list(app, node="branch", classes=classes)
    app.routes[0] = replace(app.routes[0], where=where)
    return app, erp, seen


def publisher_in(world):
    context = world.link(next(node for node in world.queues if node != "branch")).context
    return Publisher.within(context.app, context.folder, "erp", context.clock)


@pytest.mark.parametrize("seed", range(4))
def test_parents_are_fetched_over_a_bus_that_loses_and_repeats(seed):
    app, erp, seen = two_nodes()
    world = World(app, seed)
    luck, out = world.luck, publisher_in(world)
    for first in range(0, 400, 20):
        out.publish_many(Line(n, n // 2) for n in range(first, first + 20))
        world.restart(luck.choice(list(world.stages)))
        world.run(0.2)
    world.odds, end = 0, world.now + 120
    while len(seen) < 620 and world.now < end:
        world.run(1)
    world.close()
    assert len(seen) == len({(type(each), each.id) for each in seen}) == 620
    assert set(erp.calls.values()) == {1}


def test_another_node_learns_of_an_error_only_its_kind_if_the_route_has_a_filter():
    app, erp, _ = two_nodes(where=lambda message: True)
    world, erp.error = World(app, 0), KeyError("a secret")
    world.odds = 0
    publisher_in(world).publish(Invoice(1, 7))
    world.run(3)
    (finding,) = Why(world.link("branch").context).about("Customer", [7], ["warehouse"])
    world.close()
    assert "KeyError; see the log of node" in finding.text and "secret" not in finding.text


@pytest.mark.parametrize(
    "queue", [("warehouse", "erp", "Line"), ("other", "erp", "Customer"), ("near", "erp", "Customer")]
)
def test_a_node_can_ask_only_for_what_its_routes_would_give_it(queue):
    app, erp, _ = two_nodes(classes=[Invoice, Line])
    into_list(app, "other", node="elsewhere")
    into_list(app, "near")
    world = World(app, 0)
    world.odds, home = 0, app.sources["erp"].node
    for asked in (queue, ("warehouse", "erp", "Customer")):
        world.link("branch")._wire.send(home, packets.Requests(asked, [(1, [7])]))
    world.run(2)
    problem, context = world.link(home)._peers.problem, world.link(home).context
    with context.node.read() as txn:
        assert (registered_keys.lanes(txn), erp.calls) == ({}, {})
    world.close()
    assert "has no route for that" in problem
