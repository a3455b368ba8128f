"""Tasks that each await one `AsyncPublisher.publish` after another, with no cluster running."""

import asyncio
import time
from pathlib import Path

from bench import app, fsyncs
from bench.measure import spawn
from bench.orders import Workload
from restante import AsyncPublisher
from restante.runtime.operations.status import StatusReader


async def _publish(folder: Path, callers: int, size: int) -> tuple[float, float]:
    topology = app.build(str(folder), f"sqlite:///{folder}/target.db", (), ())
    first, *objects = Workload(size).objects()
    stream = iter(objects)

    async def caller() -> None:
        for one in stream:
            await out.publish(one)

    async with AsyncPublisher(topology, "shop") as out:
        await out.publish(first)  # it makes the store
        synced, began = fsyncs.count(), time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(callers)))
        seconds, synced = time.perf_counter() - began, fsyncs.count() - synced
    if (stored := StatusReader(topology).read().total("queued")) != 1 + len(objects):
        raise AssertionError(f"{stored:,} of {1 + len(objects):,} messages are stored.")
    return len(objects) / seconds, synced / len(objects)


def _run(folder: Path, callers: int, size: int) -> tuple[float, float]:
    return asyncio.run(_publish(folder, callers, size))


def rate_and_fsyncs(folder: Path, callers: int, size: int) -> tuple[float, float]:
    """Calls a second, and fsyncs a call. It runs in a new process, where `fsyncs.counted` holds."""
    with spawn.Pool(1) as pool:
        return pool.apply(_run, (folder, callers, size))
