"""Queues, streams and topics to send to, and a listener that runs in the test's own process."""

import asyncio
import json
import os
import uuid
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path

import aiormq
import confluent_kafka
import nats as nats_client
import pytest

from restante import Topology, Unavailable
from restante.actors.wiring import context_of
from restante.connectors.brokers.consumer import Cursor
from restante.connectors.opening import SourceConnections
from restante.runtime.messages.frames import DELETE
from restante.runtime.messages.packing import pack, unpack_values
from restante.runtime.ports.source import Forked
from tests.servers import wait_until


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

    def __init__(self, server, **settings):
        self.server, self.url, self.queue = server, server.url, f"payments-{uuid.uuid4().hex}"
        self.settings = settings
        self.send([])

    def send(self, items, **headers):
        pairs = [item if isinstance(item, tuple) else (item, uuid.uuid4().hex) for item in items]
        asyncio.run(
            self._send(
                [(body if isinstance(body, bytes) else json.dumps(body).encode(), id_) for body, id_ in pairs], headers
            )
        )


class WithoutId(aiormq.spec.Basic.Properties):
    """aiormq gives an id to each message that has none."""

    message_id = property(lambda _: None, lambda *_: None)


class Rabbit(Broker):
    async def _send(self, pairs, headers):
        async with aiormq.connect(self.url) as connection:
            channel = await connection.channel()
            arguments = {f"x-{name.replace('_', '-')}": value for name, value in self.settings.items()}
            await channel.queue_declare(self.queue, durable=True, arguments=arguments)
            for body, id_ in pairs:
                kind = aiormq.spec.Basic.Properties if id_ else WithoutId
                properties = kind(headers=headers, message_id=id_, delivery_mode=2)
                await channel.basic_publish(body, routing_key=self.queue, properties=properties)


class Stream(Broker):
    retention = "limits"

    async def _send(self, pairs, headers):
        client = await nats_client.connect(self.url)
        jetstream = client.jetstream()
        settings = {"subjects": [self.queue], "retention": self.retention, **self.settings}
        await jetstream.add_stream(name="theirs", duplicate_window=0.1, **settings)
        for body, id_ in pairs:
            await jetstream.publish(
                self.queue, body, headers={**headers, **({"Nats-Msg-Id": id_} if id_ else {})} or None
            )
        await client.close()


class WorkQueue(Stream):
    retention = "workqueue"


class Topic(Broker):
    """librdkafka's own mock cluster, unless $TEST_KAFKA_SERVERS names a real one."""

    def __init__(self, name=None, group="group.protocol=classic"):
        real = os.environ.get("TEST_KAFKA_SERVERS")
        self.producer = confluent_kafka.Producer(
            {"bootstrap.servers": real} if real else {"test.mock.num.brokers": 1, "log_level": 0}
        )
        self.queue = name or f"payments-{uuid.uuid4().hex}"
        (broker, *_) = self.producer.list_topics(self.queue, timeout=10).brokers.values()
        self.url = f"kafka://{broker.host}:{broker.port}?fetch.wait.max.ms=20&{group}"

    async def _send(self, pairs, headers):
        for body, _ in pairs:
            self.producer.produce(self.queue, body, key="one partition", headers=headers)
        self.producer.flush()


def payments(*keys):
    return [{"id": key} for key in keys]


class Reader:
    """Stands in for the store: it keeps what a listener yields, and its cursor. Each `with` is one worker's life."""

    def __init__(self, broker, cursor=None, subject=None, **options):
        self.app = listening(broker.url, subject or broker.queue, "sqlite:///unused.db", options)
        self.cursor, self.commits, self.failed, self.keys, self.ids = cursor, [], [], [], []
        self.problem, self._accepted = "", None

    def __enter__(self):
        self._connections = SourceConnections(self.app.sources["erp"], context_of(self.app))
        (self._feed,) = self._connections.feeds.values()
        self.consumer = self._feed.has_caught_up.__self__
        return self

    def __exit__(self, *_):
        self._connections.close()

    def pull(self, commits=None):
        """Returns whether the listener is well. With `commits`, the store is full after so many."""
        pairs = self._feed.pull(self.cursor)
        try:
            for pulled, cursor in islice(pairs, commits):
                self._store(pulled, cursor)
            next(pairs, None)
        except Unavailable as outage:
            self.problem = str(outage)
            return False
        return True

    def _store(self, pulled, cursor):
        self.cursor, keys = unpack_values(pack(cursor)), []
        for frame, _, ids in pulled.drafts:
            for op, key, id_ in zip(frame.ops, frame.keys, unpack_values(pack(ids))):
                if id_ is None or id_ not in self.ids:
                    keys.append(("delete", key) if op == DELETE else key)
                self.ids.append(id_)
        failed = [error for _, states in pulled.states for error in states.values()]
        self.keys += keys
        self.failed += failed
        if keys or failed:
            self.commits.append(keys + [error.received["body"] for error in failed])

    def catch_up(self):
        wait_until(lambda: self.pull() and self._feed.has_caught_up())
        return self.keys

    def fill(self, count):
        """Stores the listener's own marks and no message, until it holds `count` messages."""

        def is_filled():
            inbox = self.consumer.inbox
            self.pull(commits=int(bool(inbox) and isinstance(inbox[0], Cursor)))
            return self.consumer.in_hand >= count

        wait_until(is_filled)

    def run(self):
        with self:
            return self.catch_up()

    def halt(self):
        """Why the listener halts, which it must."""
        with pytest.raises(Forked) as caught:
            self.catch_up()
        self._accepted = unpack_values(pack(caught.value.cursor))
        return str(caught.value)

    def accept(self):
        self.cursor = self._accepted

    def wait_for_problem(self, text):
        wait_until(lambda: not self.pull() and text in self.problem)
