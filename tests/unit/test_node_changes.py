"""What two nodes say of each other around a late start, a stop, damage and a change of routes."""

from pathlib import Path

import pytest

from restante import Delivery, Publisher, Topology
from restante.runtime.operations import control, prune
from restante.runtime.operations.review import Review
from restante.runtime.store import node
from restante.topology.errors import UsageError
from tests.support import Customer, Invoice, status_of
from tests.unit.test_link import World


def two_nodes(classes=(Customer, Invoice), till_at="branch"):
    app = Topology("shop", data_dir=Path("data").absolute(), bus="nats://unused")
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    till = app.receiver("till", delivery=Delivery.AT_LEAST_ONCE, node=till_at, workers=1)
    for cls in classes:
        till.handler(cls)(lambda message, ctx: None)
    app.route(app.source("erp", node="hq"), till)
    return app


@pytest.fixture
def started(stack):
    def start(app, *messages):
        world = World(app, 0)
        world.odds, context = 0, world.link("hq").context
        stack.callback(world.close)
        Publisher.within(context.app, context.folder, "erp", context.clock).publish_many(messages)
        return world

    return start


def test_a_node_that_comes_late_is_not_complained_of_once_it_has_confirmed(started):
    world = started(app := two_nodes(), Customer(1))
    world.run(7.5, ["hq"])
    assert "is not heard" in world.link("hq").heartbeat.problem.text
    while status_of(app.at("hq")).unsettled:
        world.link("branch").step()
        world.link("hq").step()
    assert not world.link("hq").heartbeat.problem.text


def test_a_source_that_stops_after_its_last_confirmation_leaves_no_backlog_announced(started):
    world = started(app := two_nodes(), Customer(1))
    world.run(2.5, ["hq"])
    while status_of(app.at("hq")).unsettled:
        world.link("branch").step()
        world.link("hq").step()
    world.run(3, ["branch"])
    peer = status_of(app.at("branch")).peers["hq"]
    assert peer.heard_at and not peer.incoming


def test_messages_that_have_no_route_are_not_announced(started):
    (world := started(two_nodes(), Invoice(1, None))).run(0.5, ["hq"])
    world.close()
    started(app := two_nodes([Customer])).run(3)
    assert status_of(app.at("hq")).total("unrouted") == 1 and not status_of(app.at("branch")).peers["hq"].incoming


def test_what_a_receiver_leaves_on_its_old_node_is_named_and_can_be_pruned(started):
    app = two_nodes(till_at="hq")
    app.route(app.sources["erp"], other := app.receiver("other", delivery=Delivery.AT_LEAST_ONCE, node="branch"))
    other.handler(Customer)(lambda message, ctx: None)
    (world := started(app, Invoice(1, 1))).run(0.5)
    world.close()
    context = started(app := two_nodes()).link("hq").context
    assert "1 Invoice are kept for 'till', which has moved" in status_of(app.at("hq")).problems[0]
    assert prune.prune(context) == 1 and not status_of(app.at("hq")).problems


def test_a_damaged_frame_for_another_node_can_be_given_up_and_halts_that(started):
    world = started(app := two_nodes(), Customer(1))
    context, world.down = world.link("hq").context, {"hq"}
    world.run(0.5)
    with context.node.write() as txn:
        (entry,) = node.QUEUES.entries(txn, ("till", "erp", "Customer"))
        node.FRAMES.put(txn, ("erp", "Customer", entry.number), b"damaged")
    world.down = set()
    Publisher.within(context.app, context.folder, "erp", context.clock).publish(Customer(2))
    world.run(1)
    assert "is damaged" in world.link("hq").heartbeat.problem.text and control.accept(context, Review(context)) == 1
    world.run(2)
    assert not status_of(app.at("hq")).unsettled and "is halted" in status_of(app.at("branch")).problems[0]


def test_a_node_with_no_receiver_has_nothing_to_pause(started):
    context = started(two_nodes()).link("hq").context
    with pytest.raises(UsageError, match="no receiver to pause"):
        control.pause(context, Review(context), [], None)


def test_accepting_at_one_receiver_leaves_a_halted_feed_halted(started):
    context = started(two_nodes()).link("branch").context
    with context.node.write() as txn:
        node.FEEDS.put(txn, ("erp", "queue"), node.FeedState(b"", is_forked=True))
    for only, is_halted in ((["till"], True), (None, False)):
        control.accept(context, Review(context), only)
        with context.node.read() as txn:
            assert node.FeedState(*node.FEEDS.get(txn, ("erp", "queue"))).is_forked == is_halted
