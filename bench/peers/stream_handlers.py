"""FastStream on JetStream: a handler call and a transaction for each message, with the same parking table."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Any

import msgpack
import uvloop
from faststream.nats import JStream, NatsBroker, PullSub

from bench import orders
from bench.measure import Result, in_background, measure, spawn
from bench.peers import jetstream
from bench.peers.parking import Parking
from tests.servers import Nats


async def _consume(server: str, url: str, ready: Any) -> None:
    parking, broker = Parking(url), NatsBroker(server, logger=None, apply_types=False)

    async def decode(message: Any) -> Any:
        return msgpack.unpackb(message.body)

    @broker.subscriber(
        "orders", stream=JStream("orders"), durable="warehouse", pull_sub=PullSub(1000, 1), decoder=decode
    )
    async def handle(body: Any) -> None:
        parking.apply_each([body])

    await broker.start()
    ready.set()
    await asyncio.Event().wait()


def _consumer(*arguments: Any) -> None:
    uvloop.run(_consume(*arguments))


def run(workload: orders.Workload, url: str, folder: Path) -> Result:
    ready = spawn.Event()
    with Nats() as server, in_background(_consumer, server.url, url, ready), closing(orders.connect(url)) as db:
        ready.wait(30)
        return measure(workload.size, lambda: orders.landed(db), jetstream.publisher, server.url, workload)
