"""Dramatiq on Redis, and DBOS on PostgreSQL: a task for each object, with the same parking table."""

import os
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

from bench import orders
from bench.measure import Go, Result, in_background, measure, spawn
from bench.peers.parking import Parking
from tests.servers import Postgres, Redis


def _saver(url: str) -> Any:
    parking, lock = Parking(url), threading.Lock()

    def save(table: str, row: list[Any]) -> None:
        with lock:
            parking.apply_each([(table, row)])

    return save


def _dramatiq(server: str, save: Any) -> Any:
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    return dramatiq.actor(save, actor_name="save", broker=RedisBroker(url=server))


def _dramatiq_worker(server: str, url: str, ready: Any) -> None:
    os.environ["dramatiq_queue_prefetch"] = "1000"  # noqa: SIM112
    import dramatiq

    dramatiq.Worker(_dramatiq(server, _saver(url)).broker, worker_threads=1, worker_timeout=50).start()
    ready.set()
    threading.Event().wait()


def _dramatiq_publisher(go: Go, server: str, workload: orders.Workload) -> None:
    actor, objects = _dramatiq(server, print), list(workload.objects())
    go()
    for one in objects:
        actor.send(orders.TABLES[type(one)], orders.ROW_OF[type(one)](one))


def _dbos_worker(server: str, url: str, ready: Any) -> None:
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": server, "log_level": "ERROR", "run_admin_server": False})
    DBOS.workflow(name="save")(_saver(url))
    DBOS.launch()
    DBOS.register_queue("orders", polling_interval_sec=0.05, worker_concurrency=200)
    ready.set()
    threading.Event().wait()


def _dbos_publisher(go: Go, server: str, workload: orders.Workload) -> None:
    from dbos import DBOSClient

    client, objects = DBOSClient(system_database_url=server), list(workload.objects())
    go()
    for one in objects:
        client.enqueue(
            {"queue_name": "orders", "workflow_name": "save"}, orders.TABLES[type(one)], orders.ROW_OF[type(one)](one)
        )


def _run(worker: Any, publisher: Any, server: str, workload: orders.Workload, url: str) -> Result:
    ready = spawn.Event()
    with in_background(worker, server, url, ready), closing(orders.connect(url)) as db:
        if not ready.wait(60):
            raise RuntimeError("The worker did not start.")
        return measure(workload.size, lambda: orders.landed(db), publisher, server, workload)


def run_dramatiq(workload: orders.Workload, url: str, folder: Path) -> Result:
    with Redis() as server:
        return _run(_dramatiq_worker, _dramatiq_publisher, server.url, workload, url)


def run_dbos(workload: orders.Workload, url: str, folder: Path) -> Result:
    with Postgres() as server:
        return _run(_dbos_worker, _dbos_publisher, server.database(), workload, url)
