"""Delays, each from just before the sender's call to the start of the handler, or to the row being there."""

import asyncio
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nats
import uvloop

from bench import orders
from bench.measure import in_background, spawn
from bench.orders import Customer, Workload
from restante import Cluster, Publisher, Topology
from restante.runtime.processes.loading import from_factory
from tests.servers import Nats, wait_until
from tests.support import Run

WARM_UP = 20
TIMES = "CREATE TABLE times (id INT, seconds REAL)"


@dataclass
class Ping:
    id: int
    sent_at: float


def build(folder: str, url: str) -> Topology:
    app = Topology("latency", data_dir=Path(folder, "data"))
    app.message(key="id", priority=10)(Ping)
    app.message(key="id", priority=1)(Customer)
    app.route(app.source("source"), receiver := app.receiver("receiver", database=url))
    receiver.table(Customer, "customers")

    @receiver.handler(Ping)
    def note(ping: Ping, ctx: Any) -> None:
        ctx.db.execute("INSERT INTO times VALUES (?, ?)", (ping.id, time.monotonic() - ping.sent_at))

    return app


def _prepared(folder: Path) -> tuple[str, Any]:
    orders.create(url := f"sqlite:///{folder}/target.db", orders.SCHEMA + TIMES)
    return url, closing(orders.connect(url))


def _times(db: Any, count: int) -> list[float]:
    wait_until(lambda: orders.landed(db, ["times"]) == count + WARM_UP)
    return [seconds for (seconds,) in db.execute(f"SELECT seconds FROM times WHERE id >= {WARM_UP}")]


def of_restante(folder: Path, count: int) -> list[float]:
    url, opened = _prepared(folder)
    app = from_factory(build, str(folder), url)
    with Cluster(app), Publisher(app, "source") as out, opened as db:
        for number in range(count + WARM_UP):
            out.publish(Ping(number, time.monotonic()))
            time.sleep(0.01)
        return _times(db, count)


async def _consume(server: str, url: str, ready: Any) -> None:
    db, stream = orders.connect(url), (await nats.connect(server)).jetstream()
    await stream.add_stream(name="pings", subjects=["pings"])
    subscription = await stream.pull_subscribe("pings", "receiver")
    ready.set()
    while True:
        with suppress(TimeoutError):
            (message,) = await subscription.fetch(1)
            number, sent_at = message.data.split()
            db.execute("INSERT INTO times VALUES (?, ?)", (int(number), time.monotonic() - float(sent_at)))
            await message.ack()


def _consumer(*arguments: Any) -> None:
    uvloop.run(_consume(*arguments))


def of_jetstream(folder: Path, count: int) -> list[float]:
    async def publish(server: str) -> None:
        stream = (client := await nats.connect(server)).jetstream()
        for number in range(count + WARM_UP):
            await stream.publish("pings", f"{number} {time.monotonic()}".encode())
            await asyncio.sleep(0.01)
        await client.close()

    (url, opened), ready = _prepared(folder), spawn.Event()
    with Nats() as server, in_background(_consumer, server.url, url, ready), opened as db:
        ready.wait(30)
        uvloop.run(publish(server.url))
        return _times(db, count)


def behind_a_backlog(folder: Path, backlog: int) -> list[float]:
    """Urgent messages, one after another, until each is committed, for as long as the backlog lasts."""
    url, opened = _prepared(folder)
    app, workload, delays = from_factory(build, str(folder), url), Workload(), []
    with Publisher(app, "source") as out, opened as db:
        out.publish_many(workload.make(Customer, number) for number in range(backlog))
        with Cluster(app):
            while orders.landed(db, ["customers"]) < 0.95 * backlog:
                out.publish(Ping(len(delays), began := time.monotonic()))
                wait_until(lambda: orders.landed(db, ["times"]) > len(delays), every=0.001)
                delays.append(time.monotonic() - began)
                time.sleep(0.03)
    return delays


def of_following(folder: Path, source_url: str, count: int) -> list[float]:
    """From the commit at the source to the row in a SQLite copy."""
    orders.create(source_url, "CREATE TABLE times (id INT PRIMARY KEY)")
    url, delays = f"sqlite:///{folder}/copy.db", []
    with Run("sync", source_url, url, "--create", "--follow", "--data", folder / "sync"):
        source, copy = orders.connect(source_url), orders.connect(url)
        for number in range(count + WARM_UP):
            began = time.monotonic()
            source.execute(f"INSERT INTO times VALUES ({number + 1})")
            wait_until(lambda: orders.landed(copy, ["times"]) > len(delays), every=0.001)
            delays.append(time.monotonic() - began)
            time.sleep(0.003 * (number % 11))
    return delays[WARM_UP:]
