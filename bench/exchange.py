"""The orders workload through Restante, by each way in and each way out."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from bench import orders, senders
from bench.measure import Go, Result, measure
from bench.orders import Customer, Line, Order, Workload
from restante import Cluster, Publisher, Topology
from restante.runtime.loading import from_factory
from tests.support import Run, app_file, restante


class Way(msgspec.Struct, frozen=True):
    enters: str = "publish_many"  # or publish, register, feed, outbox, http, or listen
    handling: str = "table"  # or batch, or single
    bus: str | None = None
    broker: str = ""  # to listen to


def build(folder: str, url: str, given: Any, sizes: Any) -> Topology:
    way, workload = Way(*given), Workload(*sizes)
    app = Topology("bench", data_dir=Path(folder, "data"), bus=way.bus)
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Order)
    app.message(key="id", parents={"order_id": Order})(Line)
    shop = app.source("shop", database=f"sqlite:///{folder}/shop.db" if way.enters == "outbox" else None, node="hq")
    warehouse = app.receiver("warehouse", database=url, node="depot")
    app.route(shop, warehouse)
    for cls, table in orders.TABLES.items():
        _attach(warehouse, cls, way.handling, orders.upsert(table, "?" if url.startswith("sqlite") else "%s"))
        if way.enters == "register":
            shop.former(cls)(lambda key, cls=cls: workload.make(cls, int(key[2:])))
        if way.enters == "listen":
            shop.listen(way.broker, table, cls)
    if way.enters == "feed":

        @shop.feed(every=0.01)
        def pages(cursor: Any) -> Iterator[Any]:
            if cursor is None and Path(folder, "go").exists():
                yield from ((page, 1) for page in in_pages(workload.objects(), 4000))

    return app


def _attach(warehouse: Any, cls: type, handling: str, statement: str) -> None:
    row_of = orders.ROW_OF[cls]
    if handling == "table":
        warehouse.table(cls, orders.TABLES[cls])
    elif handling == "batch":
        warehouse.handler(cls, batch=True)(lambda many, ctx: ctx.db.cursor().executemany(statement, map(row_of, many)))
    else:
        warehouse.handler(cls)(lambda one, ctx: ctx.db.execute(statement, row_of(one)))


def in_pages(objects: Any, size: int) -> Iterator[list[Any]]:
    stream = iter(objects)
    return iter(lambda: list(islice(stream, size)), [])


def _publish(go: Go, arguments: Any, way: Way, workload: Workload) -> None:
    objects, folder = workload.prepared(), arguments[0]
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
