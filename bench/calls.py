"""Handlers that wait: many awaited calls at once, and one slow call among quick ones."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from restante import Cluster, Delivery, Publisher, Topology
from restante.runtime.processes.loading import from_factory
from tests.servers import wait_until

CONCURRENCY, AWAITED = 200, 0.02


@dataclass
class Call:
    id: int
    seconds: float


def build(folder: str, is_async: bool) -> Topology:
    app = Topology("calls", data_dir=Path(folder, "data"))
    app.message(key="id")(Call)
    size = {"concurrency": CONCURRENCY} if is_async else {"workers": 4}
    app.route(app.source("source"), api := app.receiver("api", delivery=Delivery.AT_LEAST_ONCE, **size))

    async def later(call: Call, ctx: Any) -> None:
        await anyio.sleep(call.seconds)

    def blocking(call: Call, ctx: Any) -> None:
        time.sleep(call.seconds)
        with open(f"{folder}/ended", "a") as ended:
            ended.write(f"{call.seconds}\n")

    api.handler(Call)(later if is_async else blocking)
    return app


def _seconds(folder: Path, is_async: bool, calls: list[Call]) -> float:
    app = from_factory(build, str(folder), is_async)
    with Cluster(app) as cluster, Publisher(app, "source") as out:
        began = time.perf_counter()
        out.publish_many(calls)
        wait_until(lambda: cluster.status().total("applied") == len(calls), every=0.02)
        return time.perf_counter() - began


def awaited_rate(folder: Path, count: int) -> float:
    return count / _seconds(folder, True, [Call(number, AWAITED) for number in range(count)])


def bare_rate(count: int) -> float:
    async def runner() -> None:
        for _ in range(count // CONCURRENCY):
            await anyio.sleep(AWAITED)

    async def crew() -> None:
        async with anyio.create_task_group() as group:
            for _ in range(CONCURRENCY):
                group.start_soon(runner)

    began = time.perf_counter()
    anyio.run(crew)
    return count / (time.perf_counter() - began)


def share_before_the_slow_one(folder: Path) -> float:
    _seconds(folder, False, [Call(number, 5.0 if number == 100 else 0.001) for number in range(5001)])
    return (folder / "ended").read_text().split().index("5.0") / 5000
