"""One payment for each promise and each crash, in a real cluster whose workers really get SIGKILL."""

import logging
import os
import signal
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from restante.actors.cluster import Cluster
from restante.runtime.faults.logs import log
from restante.runtime.processes.loading import from_factory
from restante.runtime.publishing.publisher import Publisher
from restante.topology.app import Topology
from restante.topology.context import Context
from restante.topology.names import fingerprint
from restante.topology.policies import Delivery

NONE, BEFORE, AFTER = CRASHES = ("no crash", "killed before the handler", "killed before the acknowledgement")


@dataclass
class Payment:
    id: int
    cents: int


def build(folder: str) -> Topology:
    log.setLevel(logging.ERROR)  # workers are meant to die here
    app = Topology("lab", data_dir=Path(folder, "data"))
    app.message(key="id")(Payment)
    till = app.source("till")
    for delivery in Delivery:
        for crash in CRASHES:
            receiver = app.receiver(f"{delivery.name}, {crash}", workers=1, delivery=delivery)
            receiver.handler(Payment)(_charger(Path(folder), delivery, crash))
            app.route(till, receiver)
    return app


def _account(folder: Path, delivery: Delivery, crash: str) -> Path:
    """The bank keeps a file for each charge in this folder."""
    (account := folder / "bank" / delivery.name / crash).mkdir(parents=True, exist_ok=True)
    return account


def _charger(folder: Path, delivery: Delivery, crash: str) -> Callable[[Payment, Context], None]:
    def die_once(instant: str) -> None:
        if instant == crash and not (mark := folder / f"{delivery.name} {crash}.killed").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def charge(payment: Payment, ctx: Context) -> None:
        die_once(BEFORE)
        # The bank is not in Restante's transaction. It drops a repeat only if it is given the key.
        key = ctx.idempotency_key if delivery is Delivery.EFFECTIVELY_ONCE else None
        name = fingerprint(key.encode(), 16) if key else uuid.uuid4().hex
        (_account(folder, delivery, crash) / name).touch()
        die_once(AFTER)

    return charge


def run() -> tuple[dict[Delivery, list[int]], int]:
    """The charges under each promise, for each of CRASHES; and how many workers were killed."""
    with tempfile.TemporaryDirectory(prefix="restante-lab-") as folder:
        app = from_factory(build, folder)
        with Cluster(app) as cluster, Publisher(app, "till") as out:
            out.publish(Payment(1, 4900))
            cluster.drain()
        charges = {
            each: [len(os.listdir(_account(Path(folder), each, crash))) for crash in CRASHES] for each in Delivery
        }
        return charges, len(list(Path(folder).glob("*.killed")))
