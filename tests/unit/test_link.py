"""The link's protocol, from a seed, over a bus that drops, repeats, reorders and goes down."""

import random
from unittest import mock

import pytest

from restante import Publisher
from restante.actors import wiring
from restante.runtime.messages.frames import NodeStream
from restante.runtime.messages.packing import pack, seal, unpack, unseal
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.processes.threads import DrivenThreads
from restante.runtime.scheduling.pool import LINK, Worker
from restante.runtime.stages.link import packets
from restante.runtime.stages.link.wire import Wire
from restante.runtime.store.lmdb_file import LmdbFile
from tests.cluster.test_nodes import SCHEMA, Payment, chain
from tests.support import status_of


class LossyBus:
    largest = 700

    def __init__(self, world, node):
        self.world, self.node = world, node

    @property
    def problem(self):
        return "down" * (self.node in self.world.down)

    def send(self, node, packet, *, is_kept):
        luck, queue = self.world.luck, self.world.queues[node]
        assert len(packet) <= self.largest
        for _ in range((luck.random() >= self.world.odds) + (luck.random() < self.world.odds)):
            queue.insert(
                luck.randint(0, len(queue)) if luck.random() < self.world.odds else len(queue), (self.node, packet)
            )

    def take(self):
        queue = self.world.queues[self.node]
        taken, queue[:5] = queue[:5], []
        return [] if self.problem else taken

    def is_empty(self):
        return not self.world.queues[self.node]

    def reset(self):
        self.world.queues[self.node].clear()

    def acknowledge(self):
        pass

    close = acknowledge


class World:
    def __init__(self, app, seed):
        self.luck, self.now, self.down, self.odds = random.Random(seed), 1.8e9, set(), 0.15
        self.queues, self.stages = {node: [] for node in app.nodes}, {}
        for node in app.nodes:
            context = wiring.context_of(app.at(node))
            context.clock, context.is_durable, context.threads = lambda: self.now, False, DrivenThreads()
            context.open_bus = lambda part: LossyBus(self, part.node)
            context.folder.prepare()
            wiring.prepare(context)
            self.stages |= {
                (node, worker): wiring.build_stage(context, worker, Heartbeat()) for worker in context.layout.workers
            }

    def run(self, seconds, nodes=None):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            for (node, _), stage in list(self.stages.items()) * 3:
                if node in (nodes or self.queues):
                    stage.step()

    def link(self, node):
        return self.stages[node, Worker(LINK, "", 0)]

    def close(self):
        for stage in self.stages.values():
            stage.close()

    def restart(self, name):
        (old := self.stages[name]).close()
        self.stages[name] = wiring.build_stage(old.context, old.worker, Heartbeat())


@pytest.mark.parametrize("seed", range(12))
def test_each_payment_crosses_once_and_in_order(new_db, seed):
    branch, office = new_db("sqlite", SCHEMA), new_db("sqlite", SCHEMA)
    world = World(chain("nats://unused", branch.url, office.url), seed)
    luck, paid, context = world.luck, 0, next(iter(world.stages.values())).context
    out = Publisher.within(context.app, context.folder, "erp", context.clock)
    for _ in range(1500):
        name, choice = luck.choice(list(world.stages)), luck.random()
        if choice < 0.05:
            paid += out.publish_many(Payment(n % 3, n) for n in range(paid, paid + luck.choice((1, 1, 60))))
        elif choice < 0.06:
            world.down = set(luck.choice([(), (), name[:1]]))
        elif choice < 0.08:
            world.restart(name)
        else:
            world.now += 0.05
            world.stages[name].step()
    world.down, world.odds, end = set(), 0, world.now + 120
    while world.now < end and any(status_of(context.app.at(node)).unsettled for node in [*world.queues] * 2):
        world.now += 0.2
        for stage in list(world.stages.values()) * 5:
            stage.step()
    world.close()
    for db in (branch, office):
        assert db.column("SELECT number FROM charges ORDER BY account, rowid") == sorted(
            range(paid), key=lambda n: n % 3
        )


@pytest.mark.slow
@pytest.mark.parametrize("clock", [0, -3600])
def test_a_restored_node_is_noticed_before_it_sends_anything(new_db, clock):
    app = chain("nats://unused", new_db("sqlite", SCHEMA).url, new_db("sqlite", SCHEMA).url)
    store = wiring.context_of(app.at("hq")).folder.node

    def run(*payments, shift=0):
        world = World(app, 0)
        world.odds, world.now = 0, world.now + shift
        context = world.link("hq").context
        Publisher.within(context.app, context.folder, "erp", context.clock).publish_many(payments)
        world.run(25)
        world.close()
        for file in list(LmdbFile._shared.values()):
            file.close()

    run(Payment(1, 1))
    backup = store.read_bytes()
    run(Payment(2, 1), shift=100)
    store.write_bytes(backup)
    run(shift=200 + clock)
    problems = [text for node in app.nodes for text in status_of(app.at(node)).problems]
    assert any("has forgotten messages of Payment" in text for text in problems), problems


STREAM = ("erp", "Payment")


@pytest.mark.parametrize(
    ("packet", "version", "is_kept", "content"),
    [
        (
            packets.Frames(
                receiver="books",
                confirmed=1,
                attempt=2,
                frames=[packets.SentFrame(data=b"frame", previous=3, after={STREAM: 4})],
                previous_writer=5,
                accepted={STREAM: 6},
                unconfirmed=[packets.Unconfirmed(STREAM, number=7, writer=8)],
            ),
            2,
            True,
            (0, "books", 1, 2, ((b"frame", 3, {STREAM: 4}),), 5, {STREAM: 6}, ((STREAM, 7, 8),)),
        ),
        (
            packets.Confirmation("books", NodeStream("erp", 1, "Payment"), packets.message_name(2, 3), 4),
            1,
            True,
            (1, "books", ("erp", 1, "Payment"), 2 * 2**64 + 3, 4),
        ),
        (packets.Alive({("books", "Payment"): 1}), 1, False, (2, {("books", "Payment"): 1})),
        (packets.Finished("books", 1, {STREAM: 2}, last_number=3), 2, False, (3, "books", 1, {STREAM: 2}, 3)),
        (packets.NumbersUsed(epoch=1, number=2), 2, True, (4, 1, 2)),
    ],
)
def test_each_packet_has_the_form_that_other_releases_read(packet, version, is_kept, content):
    wire = Wire(bus := mock.Mock(largest=1000))
    wire.send("branch", packet)
    ((_, data), options) = bus.send.call_args
    sent_version, _, position, total, sealed = unpack(data)
    assert (sent_version, position, total, options) == (version, 0, 1, {"is_kept": is_kept})
    assert unpack(unseal(sealed, "a packet")) == content
    assert wire.receive("hq", data) == packet


@pytest.mark.parametrize("content", [(), (9,), (2,), (4, 1, 2, 3), (1, "books", ("erp",), 0, None), "text"])
def test_a_packet_of_an_unknown_kind_or_shape_is_dropped_with_a_warning(new_db, content):
    world = World(chain("nats://unused", new_db("sqlite", SCHEMA).url, new_db("sqlite", SCHEMA).url), 0)
    link = world.link("hq")
    (sender, *_) = link.context.layout.other_nodes
    world.queues["hq"].append((sender, pack((2, 0, 0, 1, seal(pack(content))))))
    with mock.patch("restante.runtime.stages.link.stage.log") as log:
        link.step()
    world.close()
    log.warning.assert_called_once_with("A packet from the node %r cannot be read, and is dropped.", sender)
