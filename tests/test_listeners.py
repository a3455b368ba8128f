"""Other people's JSON on RabbitMQ, NATS and Kafka."""

import asyncio
import json
import os
import shutil
import uuid
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import aio_pika
import confluent_kafka
import nats as nats_client
import pytest

from restante import Topology
from restante.connectors.brokers.listening import Consumer, Listening, Received
from restante.runtime.codec import Codecs
from restante.runtime.drafts import Drafter
from tests import servers
from tests.conftest import serving
from tests.servers import wait_until
from tests.support import app_file, kill, restante, status_of, wait_for_count, worker_pids


@dataclass
class Payment:
    id: int
    after: int | None = None
    amount: Decimal = Decimal(0)


def listening(url, queue, database, options, max_bytes=2**30):
    app = Topology("listening", data_dir=Path("data").absolute(), max_bytes=max_bytes)
    app.message(key="id", parents={"after": "Payment"})(Payment)
    (erp := app.source("erp")).listen(url, queue, Payment, **options)
    app.route(erp, bank := app.receiver("bank", database=database))
    bank.handler(Payment)(
        lambda payment, ctx: ctx.db.execute("INSERT INTO charges VALUES (?, ?)", (payment.id, str(payment.amount)))
    )
    return app


class Broker:
    """`send` takes bodies, or (body, id) pairs."""

    def __init__(self, server):
        self.server, self.url, self.queue = server, server.url, f"payments-{uuid.uuid4().hex}"
        self.send([])

    def send(self, items, **headers):
        pairs = [item if isinstance(item, tuple) else (item, uuid.uuid4().hex) for item in items]
        asyncio.run(
            self._send(
                [(body if isinstance(body, bytes) else json.dumps(body).encode(), id_) for body, id_ in pairs], headers
            )
        )


class Rabbit(Broker):
    async def _send(self, pairs, headers):
        async with await aio_pika.connect(self.url) as connection:
            channel = await connection.channel()
            self.left = (await channel.declare_queue(self.queue, durable=True)).declaration_result.message_count
            for body, id_ in pairs:
                message = aio_pika.Message(body, headers=headers, message_id=id_, delivery_mode=2)
                await channel.default_exchange.publish(message, self.queue)


class Stream(Broker):
    retention = "limits"

    async def _send(self, pairs, headers):
        client = await nats_client.connect(self.url)
        jetstream = client.jetstream()
        await jetstream.add_stream(name="theirs", subjects=[self.queue], duplicate_window=0.1, retention=self.retention)
        for body, id_ in pairs:
            await jetstream.publish(
                self.queue, body, headers={**headers, **({"Nats-Msg-Id": id_} if id_ else {})} or None
            )
        await client.close()


class WorkQueue(Stream):
    retention = "workqueue"


class Topic(Broker):
    """librdkafka's own mock cluster, unless $TEST_KAFKA_SERVERS names a real one."""

    def __init__(self):
        real = os.environ.get("TEST_KAFKA_SERVERS")
        self._producer = confluent_kafka.Producer(
            {"bootstrap.servers": real} if real else {"test.mock.num.brokers": 1, "log_level": 0}
        )
        self.queue = f"payments-{uuid.uuid4().hex}"
        (broker, *_) = self._producer.list_topics(self.queue, timeout=10).brokers.values()
        self.url = f"kafka://{broker.host}:{broker.port}?session.timeout.ms=6000&heartbeat.interval.ms=500"

    async def _send(self, pairs, headers):
        for body, _ in pairs:
            self._producer.produce(self.queue, body, key="one partition", headers=headers)
        self._producer.flush()


@pytest.fixture(scope="session")
def rabbitmq():
    yield from serving(servers.RabbitMq)


@pytest.fixture(params=["rabbitmq", "nats", "kafka"])
def broker(request):
    if request.param == "kafka":
        return Topic()
    kind, server = {"rabbitmq": (Rabbit, "rabbitmq"), "nats": (Stream, "nats"), "work queue": (WorkQueue, "nats")}[
        request.param
    ]
    return kind(request.getfixturevalue(server))


def only(*names):
    return pytest.mark.parametrize("broker", names, indirect=True)


@pytest.fixture
def deploy(broker, new_db):
    db = new_db("sqlite", "CREATE TABLE charges (id int, amount text)")
    return lambda *more, **options: (*app_file(listening, broker.url, broker.queue, db.url, options, *more), db)


@only("rabbitmq", "nats", "work queue", "kafka")
def test_kills_neither_lose_nor_repeat_nor_reorder(broker, deploy, start):
    file, app, db = deploy()
    broker.send([{"id": 1, "amount": n} for n in range(6000)])
    run = start("run", file)
    for count in (1, 3000):
        wait_until(lambda count=count: status_of(app).total("queued", "waiting", "applied") >= count, every=0.001)
        kill(worker_pids(app)["formation/erp/0"])
    broker.send([{"id": 1, "amount": 6000}])
    wait_for_count(app, 6001)
    run.stop()
    assert "Applied 0 messages" in restante("run", file, "--drain")
    assert db.column("SELECT amount FROM charges ORDER BY rowid") == list(map(str, range(6001)))


def test_17_and_28_duplicates_by_a_field_and_exact_numbers(broker, deploy):
    file, app, db = deploy(id="id")
    broker.send(
        [{"id": 1}, {"id": 2}, {"id": 1}, b'{"id": 9007199254740993, "amount": 0.10000000000000000001}', {"id": 2}]
    )
    restante("run", file, "--drain")
    assert db("SELECT * FROM charges") == [(1, "0"), (2, "0"), (2**53 + 1, "0.10000000000000000001")]
    assert status_of(app).total("duplicate") == 2


@only("rabbitmq", "nats")
def test_21_an_id_is_known_long_after_the_brokers_own_window(broker, deploy):
    file, _, db = deploy()
    for pairs in ([({"id": 1}, "a")], [({"id": 1}, "a"), ({"id": 1, "amount": 5}, "b")]):
        broker.send(pairs)
        restante("run", file, "--drain")
    assert db.column("SELECT amount FROM charges") == ["0", "5"]


def test_23_children_are_acknowledged_so_that_their_parent_gets_in(broker, deploy):
    broker.send([*({"id": n, "after": 0} for n in range(1, 2500)), {"id": 0}])
    assert "Applied 2,500 messages" in restante("run", deploy()[0], "--drain")


def test_what_cannot_be_decoded_is_kept_with_its_bytes(broker, deploy):
    file, _, db = deploy()
    broker.send([{"id": 1}, b"\xff<not json>", {"id": 2, "colour": "red"}, {"id": 3}])
    restante("run", file, "--drain", code=3)
    failures = {each["body"]: each for each in restante("errors", file, "show", "--json")["errors"]}
    assert failures.keys() == {"\\xff<not json>", '{"id": 2, "colour": "red"}'}
    restante("errors", file, "edit", "Payment", failures["\\xff<not json>"]["key"], "--file", "-", input='{"id": 4}')
    restante("errors", deploy(ignore_unknown=True)[0], "retry", "--all")
    restante("run", file, "--drain")
    assert db.column("SELECT id FROM charges ORDER BY id") == [1, 2, 3, 4]


def test_18_nothing_is_acknowledged_while_the_store_is_full(broker, deploy, start):
    file, app, db = deploy(2**20)
    restante("pause", file)
    broker.send([{"id": n, "amount": "1" * 1000} for n in range(4000)])
    run = start("run", file)
    run.wait_for("formation/erp/0: node.lmdb holds")
    run.restart()
    assert status_of(app).total("queued") < 4000
    restante("resume", file)
    wait_for_count(app, 4000)
    assert db("SELECT count(*), count(DISTINCT id) FROM charges") == [(4000, 4000)]


def test_traceparent_is_honoured(collector, broker, deploy):
    broker.send([{"id": 1}], traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")
    restante("run", deploy()[0], "--drain")
    assert {span.trace_id.hex() for _, span in collector.spans()} == {"ab" * 16}


@only("rabbitmq", "nats")
def test_a_connection_heals(broker, deploy, start):
    file, app, _ = deploy()
    run = start("run", file)
    broker.send([{"id": 1}])
    wait_for_count(app, 1)
    with broker.server.down():
        wait_until(lambda: status_of(app).problems)
    broker.send([{"id": 2}])
    wait_for_count(app, 2)
    wait_until(lambda: not status_of(app).problems)
    assert "guest:guest" not in run.output and "Traceback" not in run.output


@only("nats")
def test_26_a_streams_numbers_that_are_used_again_are_no_duplicates(broker, deploy):
    file, _, db = deploy()
    for keys in (range(10), range(10, 15)):
        broker.send([({"id": key}, None) for key in keys])
        restante("run", file, "--drain")
        with broker.server.down():
            shutil.rmtree(broker.server.folder / "data")
    assert db.count("charges") == 15


def pulled_without_ids(count, options):
    app = listening("amqp://unused", "payments", "sqlite:///unused.db", options)
    ((name, listener),) = app.sources["erp"].listeners.items()
    with closing(consumer := Consumer(listener, "group")):
        consumer.inbox += [Received(b'{"id": 1}', None, None, None)] * count
        return next(Listening(consumer, name, listener, Drafter(Codecs(app), "erp")).pull(None))[0]


@pytest.mark.parametrize(("options", "failed"), [({}, 1), ({"at_least_once": True}, 0), ({"id": "id"}, 0)])
def test_a_message_with_no_id_needs_the_users_word(options, failed):
    pulled = pulled_without_ids(1, options)
    errors = [str(error) for _, states in pulled.states for error in states.values()]
    assert len(errors) == failed == 1 - len(pulled.drafts) and all("at_least_once=True" in text for text in errors)


def test_equal_messages_with_no_id_fail_apart():
    assert len(pulled_without_ids(2, {}).states[0][1]) == 2
