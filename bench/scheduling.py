"""What scheduled messages cost while they wait, how fast many land that are due at once, and how late a lone one is."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from bench import footprint, latency, orders
from bench.app import build
from bench.measure import Go, Result, anonymous_bytes, measure
from bench.orders import Customer, Workload
from restante import Cluster, Publisher, Topology
from restante.runtime.processes.loading import from_factory
from tests.servers import wait_until
from tests.support import Run, app_file, status_of

_SCHEDULED_A_SECOND = 20_000  # well below the real rate, so that all are stored before they are due


@dataclass
class Alarm:
    id: int
    due: float


def waiting(folder: Path, counts: Sequence[int]) -> Iterator[tuple[str, str]]:
    """The idle cluster, with each of these numbers of messages in turn."""
    orders.create(url := f"sqlite:///{folder}/target.db")
    file, app = app_file(build, str(folder), url, (), (), name=str(folder / "scheduled_app.py"))
    workload = Workload()
    for first, count in zip([0, *counts], counts):
        with Run("run", file) as run:
            with Publisher(app, "shop") as out:
                customers = (workload.make(Customer, number) for number in range(first, count))
                out.publish_many(customers, after=timedelta(days=30))
            cost = f"{footprint.idle(run)}, at most {anonymous_bytes(run.descendants()) / 1e6:.0f} MB anonymous in one"
            if (found := status_of(app).total("scheduled")) != count:
                raise AssertionError(f"{found:,} of {count:,} messages are scheduled.")
        yield f"A cluster with {count:,} that are not due", cost


def _schedule_all(go: Go, arguments: Any, workload: Workload) -> None:
    objects = workload.prepared()
    with Publisher(build(*arguments), "shop") as out:
        due = time.time() + 1 + workload.size / _SCHEDULED_A_SECOND
        out.publish_many(objects, at=datetime.fromtimestamp(due, UTC))
        Path(arguments[0], "due").write_text(repr(due))
        go()


def at_once(workload: Workload, url: str, folder: Path) -> Result:
    """Timed from the due time."""
    arguments, landed_at = (str(folder), url, (), ()), list[float]()
    with Cluster(from_factory(build, *arguments)), closing(orders.connect(url)) as db:
        due = 0.0

        def landed() -> int:
            nonlocal due
            if not due:
                due = float(Path(folder, "due").read_text())
                if time.time() > due:
                    raise RuntimeError("The messages fell due before the measurement began.")
            count, now = orders.landed(db), time.time()
            if count and now < due:
                raise AssertionError(f"Messages landed {due - now:.3f} s early.")
            landed_at[:] = [now]
            return count

        result = measure(workload.size, landed, _schedule_all, arguments, workload)
    result.seconds = landed_at[0] - due
    return result


def build_alarms(folder: str, url: str) -> Topology:
    app = Topology("alarms", data_dir=Path(folder, "data"))
    app.message(key="id")(Alarm)
    app.route(app.source("source"), receiver := app.receiver("receiver", database=url))

    @receiver.handler(Alarm)
    def note(alarm: Alarm, ctx: Any) -> None:
        ctx.db.execute("INSERT INTO times VALUES (?, ?)", (alarm.id, time.time() - alarm.due))

    return app


def lateness(folder: Path, count: int) -> list[float]:
    """Seconds from the due time to the start of the handler. Each is scheduled when the last has been handled."""
    orders.create(url := f"sqlite:///{folder}/target.db", latency.TIMES)
    app = from_factory(build_alarms, str(folder), url)
    with Cluster(app), Publisher(app, "source") as out, closing(orders.connect(url)) as db:
        for number in range(count + latency.WARM_UP):
            at = datetime.now(UTC) + timedelta(milliseconds=20 + number % 11)
            out.publish(Alarm(number, at.timestamp()), at=at)
            time.sleep(0.05)
            wait_until(lambda sent=number + 1: orders.landed(db, ["times"]) == sent, every=0.005)
        seconds = [each for (each,) in db.execute("SELECT seconds FROM times ORDER BY id")]
    if min(seconds) < 0:
        raise AssertionError(f"A message came {-min(seconds):.6f} s early.")
    return seconds[latency.WARM_UP :]
