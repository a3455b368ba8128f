"""The best peer: nats-py on uvloop and JetStream with no fsync, publishing and pulling 1,000 at a time.

In the packed variant each NATS message holds 1,000 objects, so no object has an acknowledgement or state of its own.
"""

import asyncio
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgpack
import nats
import uvloop
from nats.js.api import AckPolicy, ConsumerConfig

from bench import orders
from bench.measure import Go, Result, in_background, measure, spawn
from bench.peers.parking import Parking
from tests.servers import Nats

BATCH = 1000


async def _consume(server: str, url: str, packed: bool, ready: Any) -> None:
    parking = Parking(url)
    if packed:
        parking.db.execute("PRAGMA cache_size = -65536")
    stream = (await nats.connect(server)).jetstream()
    await stream.add_stream(name="orders", subjects=["orders"])
    config = ConsumerConfig(ack_policy=AckPolicy.ALL, max_ack_pending=10 * BATCH, ack_wait=600)
    subscription = await stream.pull_subscribe("orders", "warehouse", config=config)
    ready.set()
    while True:
        with suppress(TimeoutError):
            messages = await subscription.fetch(4 if packed else BATCH, timeout=1)
            if packed:
                for message in messages:
                    parking.apply_in_bulk(msgpack.unpackb(message.data))
            else:
                parking.apply_each([msgpack.unpackb(message.data) for message in messages])
            await messages[-1].ack()


async def publish(go: Go, server: str, workload: orders.Workload, packed: bool = False) -> None:
    stream, objects = (await nats.connect(server)).jetstream(), list(workload.objects())
    pack, pending = msgpack.Packer().pack, []
    go()
    for start in range(0, len(objects), BATCH):
        batch = [(orders.TABLES[type(one)], orders.ROW_OF[type(one)](one)) for one in objects[start : start + BATCH]]
        sent = [await stream.publish_async("orders", pack(body)) for body in ([batch] if packed else batch)]
        for acknowledgement in pending:
            await acknowledgement
        pending = sent
    await asyncio.gather(*pending)


def _consumer(*arguments: Any) -> None:
    uvloop.run(_consume(*arguments))


def publisher(*arguments: Any) -> None:
    uvloop.run(publish(*arguments))


def run(workload: orders.Workload, url: str, folder: Path, packed: bool = False) -> Result:
    ready = spawn.Event()
    with Nats() as server, in_background(_consumer, server.url, url, packed, ready), closing(orders.connect(url)) as db:
        ready.wait(30)
        return measure(workload.size, lambda: orders.landed(db), publisher, server.url, workload, packed)
