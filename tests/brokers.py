"""Queues, streams and topics to send to, and a reader of feeds that runs in the test's own process."""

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

from restante import Deletion, Topology, Unavailable
from restante.actors.wiring import context_of, prepare
from restante.connectors.brokers.consumer import Cursor
from restante.connectors.opening import SourceConnections
from restante.runtime.messages.frames import DELETE
from restante.runtime.messages.packing import pack, unpack_values
from restante.runtime.ports.source import Forked, Undecodable
from restante.runtime.store import sent_rows
from tests.servers import wait_until


@dataclass
class Payment:
    id: int
    after: int | None = None
    amount: Decimal = Decimal(0)


def payments_app(database, max_bytes=2**30, source=None):
    """Payments go from the source "erp", whose database is `source`, to the table `charges` in `database`."""
    app = Topology("listening", data_dir=Path("data").absolute(), max_bytes=max_bytes)
    app.message(key="id", parents={"after": "Payment"})(Payment)
    app.route(app.source("erp", database=source), bank := app.receiver("bank", database=database))
    bank.handler(Payment)(
        lambda payment, ctx: ctx.db.execute("INSERT INTO charges VALUES (?, ?)", (payment.id, str(payment.amount)))
    )
    return app


def listening(url, queue, database, options, max_bytes=2**30):
    app = payments_app(database, max_bytes)
    app.sources["erp"].listen(url, queue, Payment, **options)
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
            self.producer.produce(self.queue, body, key="one partition", headers=headers, on_delivery=self._delivered)
        self.producer.flush()

    def _delivered(self, error, message):
        self._partition = message.partition()

    def delete(self, keys):
        """Sends tombstones to the partition that `send` has used, since only a partition keeps an order."""
        for key in keys:
            self.producer.produce(self.queue, None, str(key), partition=self._partition)
        self.producer.flush()


def payments(*keys):
    return [{"id": key} for key in keys]


class FeedReader:
    """Stands in for the store: it keeps what a source's one feed yields, and its cursor.

    Each `with` is one worker's life. Like the store, it drops a message whose id it has seen.
    """

    def __init__(self, app, cursor=None):
        self.app, self.cursor, self.problem = app, cursor, ""
        self.changes = []  # each Payment or Deletion that was kept
        self.keys = []  # the same, as a key or ("delete", key)
        self.ids = []  # of all messages, also of those that were dropped; None for one that has no id
        self.failed, self.failed_names = [], []  # the errors, and the keys under which they are kept
        self.commits = []  # the keys, and then the bodies that failed, of each commit that had any

    def __enter__(self):
        self._context = context_of(self.app)
        if self.app.sources["erp"].database:
            self._context.folder.prepare()
            prepare(self._context)
        self._connections = SourceConnections(self.app.sources["erp"], self._context)
        self._feed = next(iter(self._connections.feeds.values()))  # a source with tables lists its outbox second
        return self

    def __exit__(self, *_):
        self._connections.close()
        for file in self._context.files.values():
            file.close()

    def pull(self, commits=None):
        """Returns whether the feed is well. With `commits`, the store is full after so many."""
        pairs = self._feed.pull(self.cursor)
        try:
            for pulled, cursor in islice(pairs, commits):
                self._store(pulled, cursor)
            next(pairs, None)
        except Unavailable as outage:
            self.problem = str(outage)
            return False
        return True

    def fail_commit(self, *, goes_through):
        """Pulls until messages are offered. Their commit seems to fail, so the feed is not asked for its next pair."""

        def has_failed():
            for pulled, cursor in self._feed.pull(self.cursor):
                has_messages = bool(pulled.drafts) or any(states for _, states in pulled.states)
                if goes_through or not has_messages:
                    self._store(pulled, cursor)
                if has_messages:
                    return True
            return False

        wait_until(has_failed)

    def _store(self, pulled, cursor):
        self.cursor, changes, failed = unpack_values(pack(cursor)), [], {}
        codec = self._context.codecs["Payment"]
        for frame, _, ids in pulled.drafts:
            ids = unpack_values(pack(ids or [None] * len(frame)))
            for op, key, payload, id_ in zip(frame.ops, frame.keys, frame.payloads, ids):
                if id_ is None or id_ not in self.ids:
                    rows = [] if op == DELETE else codec.rows(frame.label, [payload], is_plain=False)
                    changes += codec.objects(rows) if rows else [Deletion(Payment, key)]
                self.ids.append(id_)
        for _, states in pulled.states:
            rows = [state for state in states.values() if isinstance(state, Payment | Deletion)]
            changes += [Deletion(Payment, row.key) if isinstance(row, Deletion) else row for row in rows]
            self.ids += [None] * len(rows)
            failed |= {name: state for name, state in states.items() if isinstance(state, Exception)}
        for name, rows in pulled.sent:
            with self._context.node.write() as txn:
                sent_rows.put(txn, "erp", name, rows)
        keys = [("delete", change.key) if isinstance(change, Deletion) else change.id for change in changes]
        self.changes += changes
        self.keys += keys
        self.failed += failed.values()
        self.failed_names += failed
        if keys or failed:
            bodies = [error.received.body for error in failed.values() if isinstance(error, Undecodable)]
            self.commits.append(keys + bodies)

    def catch_up(self):
        wait_until(lambda: self.pull() and self._feed.has_caught_up())
        return self.keys

    def run(self):
        with self:
            return self.catch_up()


class Reader(FeedReader):
    """The reader of a listener."""

    def __init__(self, broker, cursor=None, subject=None, **options):
        super().__init__(listening(broker.url, subject or broker.queue, "sqlite:///unused.db", options), cursor)
        self._accepted = None

    @property
    def consumer(self):
        return self._feed.has_caught_up.__self__

    def fill(self, count):
        """Stores the listener's own marks and no message, until it holds `count` messages."""

        def is_filled():
            inbox = self.consumer.inbox
            self.pull(commits=int(bool(inbox) and isinstance(inbox[0], Cursor)))
            return self.consumer.in_hand >= count

        wait_until(is_filled)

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
