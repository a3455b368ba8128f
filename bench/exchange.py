"""The orders workload through Restante, by each way in and each way out."""

import re
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from bench import orders, senders
from bench.app import Way, build, classes_of, in_pages
from bench.measure import Go, Result, measure
from bench.orders import Workload
from restante import Cluster, Publisher
from restante.runtime.processes.loading import from_factory
from tests.support import Run, app_file, restante


def _publish(go: Go, arguments: Any, way: Way, workload: Workload) -> None:
    objects, folder = workload.prepared(), arguments[0]
    if way.as_models:
        classes = classes_of(way)
        objects = [classes[type(one)](**asdict(one)) for one in objects]
    with Publisher(build(*arguments), "shop") as out:
        go()
        if way.enters == "publish_many":
            out.publish_many(objects)
        elif way.enters == "publish":
            for one in objects:
                out.publish(one)
        elif way.enters == "register":
            for page in in_pages(objects, 10_000):
                for cls in orders.TABLES:
                    out.register(cls, *[one.id for one in page if type(one) is cls])
        elif way.enters == "outbox":
            db = orders.connect(f"sqlite:///{folder}/shop.db")
            for page in in_pages(objects, 1000):
                db.execute("BEGIN IMMEDIATE")
                out.publish_many(page, db=db)
                db.execute("COMMIT")
        else:
            Path(folder, "go").touch()


def run(workload: Workload, url: str, folder: Path, **options: Any) -> Result:
    way = Way(**options)
    arguments = (str(folder), url, msgspec.structs.astuple(way), msgspec.structs.astuple(workload))
    publish: tuple[Any, ...] = (_publish, arguments, way, workload)
    with ExitStack() as stack:
        if way.enters == "outbox":
            orders.create(f"sqlite:///{folder}/shop.db", "")
        if way.enters == "listen":
            publish = (senders.to_broker, senders.prepare(way.broker), workload)
        if way.enters == "http":
            file, _ = app_file(build, *arguments, name=str(folder / "bench_app.py"))
            port = re.findall(r":(\d+)/#", stack.enter_context(Run("run", file, "--http", 0)).output)[0]
            publish = (senders.over_http, int(port), restante("token", file, "shop").strip(), workload)
        else:
            for node in ("depot", "hq") if way.bus else (None,):
                cluster = stack.enter_context(Cluster(from_factory(build, *arguments), node=node))
                if way.bus or way.broker:
                    cluster.drain()  # so that it is connected
        db = stack.enter_context(closing(orders.connect(url)))
        return measure(workload.size, lambda: orders.landed(db), *publish)
